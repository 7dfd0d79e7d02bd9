"""The splits and classes that a task must keep: those of its run, or of its initial weights."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from tasks import Task
from tasks.history import History, Source
from trainer import console
from trainer.errors import UserError
from trainer.parallel import ranks
from trainer.store import metadata, splits
from trainer.store.checkpoints import Checkpoints
from trainer.store.run import Run


def for_training(run: Run, task: dict[str, Any], init_from: str | None) -> History:
    """`task` is its settings. Without a checkpoint a run starts over, on today's data."""
    if Checkpoints(run).exist():
        return of_run(run)
    new = History(older_format=run.older_format, unchecked=run.unchecked)
    if run.older_format or not init_from:
        return new
    path = Path(init_from).expanduser()
    if earlier := source_run(path):
        found = metadata.of_run(earlier) | metadata.of_splits(earlier)
        theirs = _data_of(earlier.config().task, earlier.launch_folder())
        records, same = splits.load(earlier), theirs == _data_of(task, Path.cwd())
    else:
        found, records, same = metadata.read(path), [], False
    source = Source(
        records,
        split_by=found.get("split_by", "content"),
        sizes=found.get("split_sizes", {}),
        given=found.get("given_splits", ()),
        classes=found.get("label_names", ()),
        same_settings=same,
    )
    is_ours = "split_by" in found
    older = found.get("older_chat_hashes", is_ours and found.get("run_version", 0) < 4)
    return replace(new, source=source, older_chat_hashes=older, preprocessing=found)


def of_run(run: Run) -> History:
    kept = run.read_json("model.json").get("metadata", {})
    return History(
        records=splits.load(run),
        classes=kept.get("label_names", ()),
        older_format=run.older_format,
        unchecked=run.unchecked,
        older_chat_hashes=kept.get("older_chat_hashes", False),
        templates=kept.get("training_templates", {}),
        preprocessing=kept,
    )


def source_run(path: Path) -> Run | None:
    """The run, if the path is a run's folder or one of its files of best weights."""
    is_best = path.match("checkpoints/best-*.pt")
    folder = path.parents[1] if is_best else path
    return Run(folder) if (folder / "run.json").exists() else None


def check_for_training(history: History) -> None:
    sizes = [[len(rows) for rows in record.samples.values()] for record in history.found]
    if any(theirs != sizes for theirs in ranks.on_all(lambda: sizes)):
        raise UserError("the ranks have different data; seed whatever makes or changes its samples")
    if added := _added(history):
        raise UserError(
            f"the data has changed since this run began: {added} new; "
            "to train on them too, start a new run with train.init_from"
        )


def check_for_scoring(run: Run, task: Task, history: History) -> None:
    if added := _added(history):
        console.warn(f"{added} new since {run} began, and left out of its splits")
    if history.found and not history.records:  # an older run recorded only sizes and a digest
        before, now = Checkpoints(run).newest_task_state(), task.state_dict()
        if any(before.get(key) != now.get(key) for key in before.keys() & {"sizes", "digest"}):
            raise UserError(
                f"the data has changed since {run} began, so its test samples may be ones that it "
                "was trained on; put the data back"
            )


def _added(history: History) -> str:
    count = sum(record.left_out for record in history.found)
    return {0: "", 1: "1 sample is"}.get(count, f"{count:,} samples are")


def _data_of(task: dict[str, Any], launched: Path) -> tuple[Any, Any]:
    root = task.get("root")
    return task.get("data"), root and (launched / Path(str(root)).expanduser()).resolve()
