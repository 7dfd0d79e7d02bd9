"""What a task asks of a run: a teacher, a reference, an average that acts, or phases."""

import glob
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import nn

import ema
from tasks import Needs, Task
from trainer.errors import UserError
from trainer.parallel.runtime import batch_norms
from trainer.train.averaging import Averaging

_ACTING = "+ema=rollout_linear or +ema=rollout"


def check(task: Task, parallel: str | None, has_averages: bool, starts_trained: bool) -> None:
    """Refuse a run that cannot give the task what it needs, before the model is built."""
    needs, name = task.needs, type(task).__name__
    if not isinstance(needs, Needs):
        raise UserError(f"{name}.needs is no tasks.Needs; give your own attribute another name")
    # The submodules of a sharded model cannot be called apart from it.
    needs_whole_model = needs.phases or needs.averaged_part
    modes = [mode for mode in task.parallel_modes if mode != "fsdp" or not needs_whole_model]
    if parallel and parallel not in modes:
        fix = ", or ".join([*(f"train.parallel={mode}" for mode in modes), "one process"])
        raise UserError(f"{name} cannot run with train.parallel={parallel}; use {fix}")
    if needs.acting and not has_averages:
        raise UserError(f"{name} needs an average that acts; add {_ACTING}")
    if needs.teacher and not has_averages:
        raise UserError(f"{name} needs an average as its teacher; add +ema=teacher")
    if needs.trained and not starts_trained:
        raise UserError(f"{name} needs a model that is trained already; add train.init_from=RUN")


def context_fields(
    task: Task, model: nn.Module, averaging: Averaging, acting: Callable[[], Any]
) -> dict[str, Any]:
    """The fields of the task's context that come from averages."""
    name, needs, averages = type(task).__name__, task.needs, averaging.averages
    acts = averages is not None and averages.acts
    if needs.acting and not acts:
        raise UserError(f"{name} needs an average that acts, and none does; use {_ACTING}")
    fields: dict[str, Any] = {"acting": acting if acts else _NothingActs(name)}
    if needs.teacher and averages is not None:
        fields["teacher"] = averages.view()
        copies_buffers = averages.trainable_only or averaging.settings.buffers == "copy"
        if copies_buffers and any(norm.training for norm in batch_norms(model)):
            fix = "for its own, use ema.strategy=state_dict and ema.buffers=average"
            warnings.warn(f"the teacher has the live BatchNorm statistics; {fix}", stacklevel=1)
    if averaging.reference is not None:
        fields["reference"] = averaging.reference.view()
    return fields


def frozen_copy(model: nn.Module) -> ema.Average:
    """The present weights and buffers. It shares the frozen weights, such as LoRA's base."""
    frozen = [glob.escape(name) for name, p in model.named_parameters() if not p.requires_grad]
    return ema.StateDictEMA(model, decay=1, exclude=frozen or None)


class _NothingActs:
    """Stands in for `context.acting`, and warns once."""

    def __init__(self, task: str) -> None:
        self._task, self._warned = task, False

    def __call__(self) -> AbstractContextManager[None]:
        if not self._warned:
            self._warned = True
            problem = f"no average acts, so {self._task} gets the raw weights from acting()"
            warnings.warn(f"{problem}; for an average, use +ema=rollout", stacklevel=2)
        return nullcontext()
