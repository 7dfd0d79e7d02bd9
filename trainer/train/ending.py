"""What a finished run delivers, and how that compares with its raw weights."""

from typing import Any

from ema.posthoc import candidates
from trainer import console
from trainer.errors import UserError
from trainer.parallel import ranks
from trainer.store import sample_scores
from trainer.store.metrics import select
from trainer.train import gains
from trainer.train.evaluation import plain
from trainer.train.monitor import Monitor
from trainer.train.state import AUTO, RAW


def results(monitor: Monitor, auto: str | None) -> dict[str, Any]:
    """The summary's last keys. `auto` names a search's winner. The model's weights are lost."""
    state, task = monitor.state, monitor.state.task
    step, leader, tested = state.progress.step, monitor.leader(), monitor.tested
    last: dict[str, Any] = {
        name: {"weights": name, "step": step, **m} for name, m in monitor.metrics.items()
    }
    searched = {}
    if auto:  # it is found at the last step, but may end before it
        last[AUTO]["step"] = candidates.split(auto)[1] or step
        searched = {AUTO: auto, "auto_step": last[AUTO]["step"]}
    best, best_raw = state.progress.best, state.progress.best_of.get(RAW)
    delivered, on_test = _scored(monitor, best, last) or (last[leader], tested[leader])
    found: dict[str, Any] = {"delivered": delivered, "selected": leader, "metrics": monitor.metrics}
    if not (averages := [name for name in last if name != RAW]):
        return found

    minus_raw = {name: gains.differences(tested[name], tested[RAW], task) for name in averages}
    raw_won = delivered["weights"] == RAW
    earlier_raw = (delivered, on_test) if raw_won else _scored(monitor, best_raw, last)
    judged = delivered
    if raw_won:  # then the verdict is on the runner-up
        if auto and candidates.split(auto)[0] == RAW:
            averages.remove(AUTO)
        name = select({n: last[n]["val"][task.metric] for n in averages}, task.direction)
        judged, on_test = last[name], tested[name]
    verdict = {"weights": judged["weights"], "step": judged["step"]}
    verdict["minus_raw"] = gains.differences(on_test, tested[RAW], task)
    if earlier_raw and earlier_raw[0]["step"] < step:
        found["best_raw"] = earlier_raw[0]
        verdict["minus_best_raw"] = gains.differences(on_test, earlier_raw[1], task)
        tested = tested | {sample_scores.BEST_RAW: dict(earlier_raw[1])}
    samples = {n: {m: gains.samples_of(s) for m, s in each.items()} for n, each in tested.items()}
    ranks.on_main(lambda: sample_scores.save(monitor.checkpoints.run, samples))
    return found | searched | {"minus_raw": minus_raw, "verdict": verdict}


def _scored(
    monitor: Monitor, best: dict[str, Any] | None, last: dict[str, Any]
) -> tuple[dict[str, Any], gains.Scores] | None:
    """The row and the test scores of best weights, if they can be had."""
    if best is None:
        return None
    name, row = best["weights"], {"weights": best["weights"], "step": best["step"]}
    if best["step"] == monitor.state.progress.step:
        return last[name], monitor.tested[name]
    try:
        monitor.load_best(best)
    except UserError as error:
        console.warn(f"{error}, so {name} of step {best['step']} is not scored on test")
        return None
    val, test = monitor.evaluator.score("val"), monitor.evaluator.measure("test")
    return row | {"val": val, "test": plain(test)}, test
