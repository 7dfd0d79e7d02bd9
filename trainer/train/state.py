"""Everything that a run changes as it trains, and what a checkpoint holds of it."""

from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import nn

import ema
from ema.sharding import reshard
from tasks import Needs, Task, randomness
from tasks.history import Record
from trainer.config.schema import Train
from trainer.errors import as_config_error
from trainer.parallel import ranks
from trainer.parallel.runtime import Runtime
from trainer.train import evaluation_weights
from trainer.train.averaging import Averaging
from trainer.train.frozen_base import FrozenBase, filled_in
from trainer.train.groups import Group
from trainer.train.optimizers import Phase

RAW, AUTO = "raw", "auto"


@dataclass
class Progress:
    step: int = 0
    """Steps taken, each of which is a turn of every phase. A skipped batch is not one."""
    skipped: int = 0
    failures_in_a_row: int = 0
    pending_metrics: list[dict[str, float]] = field(default_factory=list)
    """The loss and other figures of each optimizer step since the last training row."""
    diagnostics: dict[str, float] = field(default_factory=dict)
    """The task's figures for the next training row, which a resumed task may have lost."""
    best: dict[str, Any] | None = None
    """The step, name, value and file of the best weights on validation so far."""
    best_of: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The same for raw and for each average."""
    acted: bool = False
    """Whether the task has used an acting average."""

    @property
    def best_files(self) -> list[str]:
        return sorted({best["file"] for best in (self.best, *self.best_of.values()) if best})


@dataclass
class TrainState:
    settings: Train
    runtime: Runtime
    task: Task
    model: nn.Module
    phases: list[Phase]
    averaging: Averaging
    facts: dict[str, Any]
    """What the task told the model's builder."""
    records: list[Record]
    """Which samples are in each split."""
    groups: list[Group]
    base: FrozenBase
    progress: Progress = field(default_factory=Progress)

    @cached_property
    def needs(self) -> Needs:
        return self.task.needs

    @property
    def names(self) -> list[str]:
        """The weights that each evaluation scores."""
        averages = self.averaging.averages
        return [RAW, *averages.names] if averages else [RAW]

    @property
    def active(self) -> str | None:
        """The average that training reads, if any. Another decay would have changed the run."""
        if (averages := self.averaging.averages) is None:
            return None
        switches, acted = self.averaging.settings.switch_every, self.progress.acted
        is_read = self.needs.teacher or self.needs.acting or acted or switches
        return averages.names[0] if is_read else None

    @property
    def has_evaluation_weights(self) -> bool:
        return any(phase.has_evaluation_weights for phase in self.phases)

    def update_averages(self) -> None:
        if self.needs.teacher or self.needs.phases:  # these are called without DDP's broadcast
            self.runtime.share_buffers(self.model)
        averages, recorder = self.averaging.averages, self.averaging.recorder
        if averages is not None and self.progress.step % self.needs.steps_per_update == 0:
            averages.update()
        if recorder is not None:
            recorder.update()

    def acting(self) -> AbstractContextManager[None]:
        self.progress.acted = True
        return self.averaging.applied()

    def shared_state(self) -> dict[str, Any]:
        """What is the same on every rank, or sharded over them."""
        if self.runtime.parallel == "ddp" and not ranks.IS_MAIN:  # rank 0 saves it all
            return {"model": {}, "progress": asdict(self.progress)}
        reshard(self.model)
        phases = {phase.name: phase.state_dict(self.model) for phase in self.phases}
        buffers = dict(self.model.named_buffers(remove_duplicate=False))
        shared = {
            "model": self.model.state_dict(),
            "buffers": list(ema.unwrapped_state_dict(buffers)),
            "averaged": _averaged_names(self.model, self.averaging.averages),
            **phases.get("", {"phases": phases}),  # a sole optimizer is at the top level
            "scaler": self.runtime.scaler.state_dict(),
            "progress": asdict(self.progress),
            **{key: part.state_dict() for key, part in self.averaging.stateful.items()},
        }
        return self.base.left_out(shared)

    def rank_state(self) -> dict[str, Any]:
        device = self.runtime.device
        return {"task": self.task.state_dict(), "random": randomness.get_states(device)}

    def load(self, shared: dict[str, Any], own: dict[str, Any]) -> None:
        shared = filled_in(shared, lambda: self.model)
        with as_config_error("cannot resume: the model's code or data changed", RuntimeError):
            self.model.load_state_dict(shared["model"])
            evaluation_weights.put_back(self.model, shared.get("training", {}))
        with as_config_error("cannot resume"):
            saved = shared.get("phases", {"": shared})
            wanted = {*(phase.name for phase in self.phases), *self.averaging.stateful}
            if missing := wanted - saved.keys() - shared.keys():
                lacking = min(missing) or "optimizer for the whole model"
                raise ValueError(f"the task has changed, and the checkpoint has no {lacking}")
            for phase in self.phases:
                phase.load_state_dict(self.model, saved[phase.name], shared.get("ema"))
            self.runtime.scaler.load_state_dict(shared["scaler"])
            for key, part in self.averaging.stateful.items():
                part.load_state_dict(shared[key])
            self.task.load_state_dict(own["task"])
        self.progress = Progress(**shared["progress"])
        if "random" in own:
            randomness.set_states(own["random"], self.runtime.device)
        else:  # saved at another world size
            context = self.task.context
            seed = randomness.derive(context.seed, self.progress.step, context.rank)
            randomness.seed_all(seed, self.runtime.device)


def _averaged_names(model: nn.Module, averages: ema.Average | None) -> dict[str, str]:
    """From the model's names to the averages', which differ if a strategy takes only a part."""
    averaged = averages.named_tensors() if averages else []
    known = {_memory(tensor): name for name, tensor in averaged}
    own: dict[str, Any] = dict(model.named_parameters(remove_duplicate=False))
    own |= model.named_buffers(remove_duplicate=False)
    found = {name: known[_memory(t)] for name, t in own.items() if _memory(t) in known}
    matched = set(found.values())
    # An averaged tensor that the model lacks keeps its name, so that an export refuses it.
    unmatched = {name: name for name, _ in averaged if name not in matched}
    return unmatched | ema.unwrapped_state_dict(found)


def _memory(tensor: torch.Tensor) -> object:
    """The same for a parameter and its detached copy in a state dict."""
    plain = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided
    return (tensor.data_ptr(), tensor.shape, tensor.stride()) if plain else id(tensor)


def load_into(model: nn.Module, state: dict[str, Any]) -> None:
    plain = ema.unwrapped_state_dict(own := model.state_dict())
    # Snapshots hold tensors only, so any other entry stays as the model has it.
    others = {key: value for key, value in plain.items() if not isinstance(value, torch.Tensor)}
    real_names = dict(zip(plain, own, strict=True))
    with as_config_error("the weights no longer fit the run's model", RuntimeError):
        model.load_state_dict({real_names.get(k, k): v for k, v in (others | state).items()})
