"""Scoring a grid of rebuilt averages."""

import ema
from trainer import console
from trainer.config.schema import Config
from trainer.runs import grid
from trainer.runs.weights import Weights
from trainer.store.metrics import select
from trainer.store.run import Run


def search(run: Run, config: Config, decays: list[float], widths: list[float]) -> None:
    weights = Weights(run, config)
    rebuilt, task = weights.rebuild(ema.Constant(0)), weights.evaluator.task
    step, (raw_step, raw) = rebuilt.step, weights.newest_raw(rebuilt)
    if raw_step != step:
        problem = f"the last snapshot is of step {step}, so the averages end there"
        console.warn(f"{problem}; the raw weights are of step {raw_step}")
    schedules = grid.schedules(config.ema, step, decays, widths)
    rows = [grid.raw_row(raw_step, weights.score(raw, "val")["val"])]
    bar = console.ProgressBar(len(schedules), unit="average")
    for done, (name, schedule) in enumerate(schedules.items(), start=1):
        rebuilt = weights.rebuild(schedule, step)
        val = weights.score(weights.finished(rebuilt.weights), "val")["val"]
        rows.append(grid.row(name, schedule, rebuilt, val))
        bar.update()
        bar.note(done, f"{name}: val {task.metric} {console.number(val[task.metric])}")
    bar.close()

    eligible = {row["weights"]: row["val"][task.metric] for row in rows if row["reliable"]}
    winner = select(eligible, task.direction)
    state = raw
    if winner in schedules:
        state = weights.finished(weights.rebuild(schedules[winner], step).weights)
    test = weights.score(state, "test")["test"]
    _print(rows, winner, test, raw_step if winner == "raw" else step)
    if active := run.active_average():
        console.say(
            f"Training read {active}. These are other averages of the weights that it led to, and "
            "do not tell which decay would train best; that takes a run for each."
        )
    try:
        grid.save(run, task, step, rows, winner, test)
    except OSError as error:
        console.warn(f"the table is not saved in {run} ({error.strerror})")
        return
    console.say(f"Plot:    {run}/posthoc.png")
    console.say(f"Export:  {run.command('export')} --weights posthoc -o model.safetensors")


def _print(rows: list[grid.Row], winner: str, test: dict[str, float], step: int) -> None:
    def cells(row: grid.Row) -> list[str]:
        note = "<- selected" * (row["weights"] == winner)
        note = note if row["reliable"] else "cannot be rebuilt"
        fit = f"{row['length']:,.0f}", f"{row['error']:.4f}"
        return [row["weights"], *fit, *map(console.number, row["val"].values()), note]

    header = ["weights", "length", "predicted error", *(f"val {name}" for name in test), ""]
    scores = ", ".join(f"{name} {console.number(value)}" for name, value in test.items())
    console.say(f"\n{console.table(header, list(map(cells, rows)))}\n")
    console.say(f"{winner} at step {step} on test: {scores}")
