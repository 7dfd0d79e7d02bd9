"""Writing an average of saved checkpoints, and saying what went into it."""

import re
import signal
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ema
from trainer import console
from trainer.errors import Interrupted, UserError, blaming

Arguments = dict[str, Any]
"""For `ema.average_checkpoints`."""

_SCHEDULES = {"decay": ema.Constant, "sigma_rel": ema.Power, "half_life": ema.HalfLife}
_FILES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")


def scheduled(values: Mapping[str, list[float]], last: int | None) -> dict[str, Arguments]:
    """By name, the averages for these values of `decay`, `sigma_rel` and `half_life`."""
    found = {}
    for kind, listed in values.items():
        for value in listed:
            with blaming(f"--{kind.replace('_', '-')}"):
                name = f"{kind.replace('half_', 'half-')} {value:.12g}"
                found[name] = {"schedule": _SCHEDULES[kind](value), "last": last}
    return found


def plain(
    last: int | None, anneal: str | None, coefficients: list[float] | None = None
) -> dict[str, Arguments]:
    """By name, the average that needs no steps."""
    kind = "the blend" if coefficients else f"{anneal} annealing" if anneal else "the mean"
    name = "the last checkpoint" if last == 1 else f"{kind} of the last {last}" if last else kind
    return {name: {"last": last, "anneal": anneal, "coefficients": coefficients}}


def write(name: str, arguments: Arguments, output: Path) -> None:
    average = ema.average_checkpoints(**arguments)
    _print_coefficients(average)
    check_own(average.paths)
    opening = save(average, output)
    cause = "" if "schedule" in arguments else " (from rounding alone)"
    console.say(f"Predicted error: {average.error:.4f}{cause}")
    console.say(f"Wrote {name} to {output}{opening}")


def save(average: ema.posthoc.CheckpointAverage, path: Path) -> str:
    """Returns what to add, if anything, about opening it."""
    if (run := _run_of(average.paths[-1])) and path.suffix not in _FILES:
        return f"\nOpen it with {_export(average, run, path).format(path)}"
    with console.ProgressBar(0, unit="weight", scaled=True) as bar:

        def progress(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        average.save(path, progress)
    return ""


def check_own(paths: list[Path]) -> None:
    """Our own checkpoints have checksums."""
    for path in filter(_run_of, paths):
        from trainer.store import checkpoints  # here, as it takes long to import

        if damage := checkpoints.damage(path):
            raise UserError(f"{path} is damaged ({damage}); leave it out")


@contextmanager
def as_a_command() -> Iterator[None]:
    """The library's errors name our flags, and a stopped command deletes what it has begun."""

    def stop(number: int, _: object) -> None:
        raise Interrupted(number)

    before = signal.signal(signal.SIGTERM, stop)
    try:
        yield
    except ValueError as error:
        raise UserError(re.sub(r"`(\w+)`", r"--\1", str(error))) from None
    finally:
        signal.signal(signal.SIGTERM, before)


def _print_coefficients(average: ema.posthoc.CheckpointAverage) -> None:
    steps = [f"{step:,}" for step in average.steps or []] or ["unknown"] * len(average.paths)
    columns = map(str, average.paths), steps, (f"{value:.4f}" for value in average.coefficients)
    rows = [[*row, ""] for row in zip(*columns, strict=True)]
    console.say(f"{console.table(['checkpoint', 'step', 'coefficient', ''], rows)}\n")
    for note in average.notes:
        console.say(note)


def _run_of(checkpoint: Path) -> Path | None:
    run = checkpoint.absolute().parent.parent
    return run if (run / "run.json").is_file() and (checkpoint / "state.pt").is_file() else None


def _export(average: ema.posthoc.CheckpointAverage, folder: Path, path: Path) -> str:
    """A library's folder is written by that library, so this builds the run's model."""
    from trainer.runs.export import write_folder
    from trainer.runs.weights import Weights
    from trainer.store.run import Run

    weights = Weights(run := Run(folder), run.config())
    state = weights.exported(weights.read("raw")[2] | average.weights)
    return write_folder(weights, state, path.resolve(), dtype=None, merge=False, origin={})
