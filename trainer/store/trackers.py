"""The loggers that `loggers` can name. Each library's own environment variables set it up."""

import os
import re
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

from PIL.Image import Image

from tasks import randomness
from trainer import console
from trainer.config.instantiate import instantiate, locate
from trainer.errors import UserError, describe, suggest

_PROJECT = "ema-trainer"
_LONGEST_GROUP, _LONGEST_JOB_TYPE = 128, 64  # W&B's limits, which are below MLflow's


class Logger(Protocol):
    """Records one of the weights. All get the same tags, so that their curves overlay."""

    def scalars(self, step: int, values: Mapping[str, float]) -> None: ...

    def picture(self, step: int, name: str, image: Image) -> None: ...

    def close(self, status: str) -> None: ...


class Tracker:
    """The loggers of one entry of `loggers`. After a failure, they are only closed."""

    def __init__(self, label: str, make: Callable[..., Logger]) -> None:
        self._label, self._make, self._failed = label, make, False
        self._loggers: dict[str, Logger] = {}

    def open(self, weights: str, **facts: Any) -> None:
        if not self._failed:
            with self._guarded():
                self._loggers[weights] = self._make(weights=weights, **facts)

    def log(self, weights: str, call: Callable[[Logger], None]) -> None:
        if not self._failed:
            with self._guarded():
                call(self._loggers[weights])

    def close(self, status: str) -> None:
        for logger in self._loggers.values():
            with self._guarded():
                logger.close(status)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        states = randomness.get_states()  # what a tracker draws must not change the training
        try:
            yield
        except (Exception, SystemExit) as error:
            if not self._failed:
                cause = describe(error).splitlines()[0][:300]
                console.warn(
                    f"the logger {self._label} failed, and training goes on without it ({cause})"
                )
            self._failed = True
        finally:
            randomness.set_states(states)


class MLflow:
    """One MLflow run, which a tag finds again."""

    def __init__(
        self, folder: Path, weights: str, record_id: str, settings: Mapping[str, Any]
    ) -> None:
        # By default it would retry for four minutes, while training waits.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "3")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "20")
        import mlflow

        self._client, self._entities = mlflow.MlflowClient(), mlflow.entities
        client, tags = self._client, {"ema_trainer_id": record_id}
        experiment = os.environ.get("MLFLOW_EXPERIMENT_ID") or self._experiment_id()
        found = client.search_runs([experiment], f"tags.ema_trainer_id = '{record_id}'")
        name = _shortened(f"{folder.name} {weights}", _LONGEST_GROUP)
        run = found[0] if found else client.create_run(experiment, tags=tags, run_name=name)
        self._id = run.info.run_id
        client.update_run(self._id, status="RUNNING")
        # MLflow's parameters cannot change, so only config.yaml shows what a resume changed.
        params = {
            _key(k): str(v)[:6000] for k, v in settings.items() if _key(k) not in run.data.params
        }
        client.log_batch(self._id, params=[self._entities.Param(*pair) for pair in params.items()])
        client.log_artifact(self._id, str(folder / "config.yaml"))
        # A resume repeats the steps after its checkpoint, and MLflow would keep both points.
        history = (client.get_metric_history(self._id, key) for key in run.data.metrics)
        self._logged = {(point.key, point.step) for points in history for point in points}

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        now, metric = int(time.time() * 1000), self._entities.Metric
        points = [metric(_key(tag), float(value), now, step) for tag, value in values.items()]
        self._client.log_batch(self._id, [p for p in points if (p.key, step) not in self._logged])

    def picture(self, step: int, name: str, image: Image) -> None:
        self._client.log_image(self._id, image, f"{_key(name)}/{step:010d}.png")

    def close(self, status: str) -> None:
        self._client.set_terminated(self._id, {"interrupted": "KILLED"}.get(status, status.upper()))

    def _experiment_id(self) -> str:
        from mlflow.exceptions import MlflowException

        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
        if self._client.get_experiment_by_name(name) is None:
            with suppress(MlflowException):  # another job of the sweep was quicker
                return self._client.create_experiment(name)
        found: Any = self._client.get_experiment_by_name(name)
        return found.experiment_id


class WandB:
    """One Weights & Biases run, in a group with those of the other weights."""

    def __init__(
        self, folder: Path, weights: str, record_id: str, settings: Mapping[str, Any]
    ) -> None:
        import wandb

        self._wandb = wandb
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", _PROJECT),
            dir=os.environ.get("WANDB_DIR", folder),
            id=record_id,
            name=_shortened(f"{folder.name} {weights}", _LONGEST_GROUP),
            group=os.environ.get("WANDB_RUN_GROUP", _shortened(folder.name, _LONGEST_GROUP)),
            job_type=_shortened(weights, _LONGEST_JOB_TYPE),
            resume="allow",
            reinit="create_new",
            settings=wandb.Settings(console="off", quiet=True, login_timeout=30),
        )
        self._run.config.update(dict(settings), allow_val_change=True)
        # W&B's own step cannot go back, and a resumed run's does.
        self._run.define_metric("*", step_metric="step")

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log({"step": step, **values})

    def picture(self, step: int, name: str, image: Image) -> None:
        self._run.log({"step": step, name: self._wandb.Image(image)})

    def close(self, status: str) -> None:
        self._run.finish(exit_code=int(status != "finished"))


_BUILT_IN = {"mlflow": "MLflow", "wandb": "WandB"}


def find(entries: list[Any]) -> list[Tracker]:
    """A name that cannot work is refused, before any time is spent."""
    distinct = [
        entry for n, entry in enumerate(entries) if entry not in ["tensorboard", *entries[:n]]
    ]
    return list(map(_tracker, distinct))


def _tracker(entry: Any) -> Tracker:
    target = entry if isinstance(entry, dict) else {"_target_": entry}
    if (label := target["_target_"]) in _BUILT_IN:
        if not find_spec(label):
            fix = f"pip install '.[{label}]' in ema-trainer's folder, or pip install {label}"
            raise UserError(f"loggers has {label}, which is not installed; {fix}")
        target = {**target, "_target_": f"{__name__}.{_BUILT_IN[label]}"}
    elif not re.search(r"[.:]", label):
        raise UserError(f"loggers has {label}, which is no logger; {suggest(label, _BUILT_IN)}")
    locate("loggers", target["_target_"])

    def make(**facts: Any) -> Logger:
        return instantiate("loggers", target, facts=facts)

    return Tracker(label, make)


def _shortened(name: str, most: int) -> str:
    """Its two ends, around a checksum that keeps different names apart."""
    if len(name) <= most:
        return name
    middle = f"~{zlib.crc32(name.encode()):08x}~"
    end = (most - len(middle)) // 2
    return f"{name[:end]}{middle}{name[-end:]}"


def _key(name: str) -> str:
    """MLflow refuses other characters."""
    return re.sub(r"[^\w./ -]", "_", name)
