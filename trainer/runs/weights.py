"""Getting any of a run's weights back, and scoring them."""

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import nn

import ema
from ema.posthoc import candidates
from ema.schedules import Schedule, decode
from tasks import Task
from tasks.history import History
from trainer import console
from trainer.config.schema import Config
from trainer.errors import UserError, as_config_error
from trainer.parallel.runtime import Runtime
from trainer.runs import adapters, snapshots
from trainer.store import checkpoints, pickles
from trainer.store.metrics import curves, end_of, select
from trainer.store.run import Run
from trainer.train import build, data_history
from trainer.train.evaluation import Evaluator
from trainer.train.frozen_base import filled_in
from trainer.train.needs import frozen_copy
from trainer.train.state import AUTO, RAW, load_into

State = dict[str, Any]


class Weights:
    """Reading needs the model's builder only for a frozen base, and the data only to recompute."""

    def __init__(self, run: Run, config: Config, stand_in: nn.Module | None = None) -> None:
        """With a `stand_in`, the frozen base comes from that model, and no code of the run runs."""
        self.run, self.config, self._stand_in = run, config, stand_in

    def read(self, name: str | None) -> tuple[str, int, State]:
        """The name that `name` stands for, the step, and a complete state dict."""
        if name is None and self.run.summary().get("status") != "finished":
            console.warn(f"{self.run} has not finished, so these are its best weights so far")
        name = name or "best"
        if name.partition(":")[0] == "best":
            return self._best(name.partition(":")[2])
        if name == "posthoc":
            name = self.run.read_json("posthoc.json").get("selected", name)
            if name == RAW:
                return RAW, *self.newest_raw()
        if candidates.split(name)[1] and not name.startswith("posthoc"):
            return self._evaluated(name)
        if name in ("last", "selected") and name not in curves(self.run.rows(), "ema", "decay"):
            name = self._selected()
        if name == AUTO and self.config.ema.search:
            if not self.run.summary().get(AUTO):
                raise UserError(f"{self.run} has not found auto yet; {self.run.command('resume')}")
            return self._best(AUTO)
        if name.startswith("posthoc") and name not in self.run.summary().get("metrics", ()):
            return name, *self._rebuilt(name)
        saved = self._checkpoint
        step, state = saved["progress"]["step"], self._raw
        if name == RAW:
            return name, step, state
        averages = saved.get("ema", {}).get("averages", {})
        if name not in averages:
            known = ", ".join(self._names(averages))
            raise UserError(f"--weights is {name}; this run has {known}")
        return name, step, self.finished(_overlay(state, name, saved))

    def newest_raw(self, rebuilt: ema.posthoc.Rebuilt | None = None) -> tuple[int, State]:
        """The raw weights of the last snapshot, or the checkpoint's if that snapshot lacks them."""
        if self._has_evaluation_weights():  # a snapshot has those that it trains at
            return self.read(RAW)[1:]
        with suppress(UserError):
            if (rebuilt := rebuilt or self.rebuild(ema.Constant(0))).reliable:
                return rebuilt.step, rebuilt.weights
        return self.read(RAW)[1:]

    def rebuild(self, schedule: Schedule, step: int | None = None) -> ema.posthoc.Rebuilt:
        if not self.config.ema.snapshot_every:
            raise UserError(f"{self.run} has no snapshots; use +ema=posthoc or ema.snapshot_every")
        rebuilt = snapshots.rebuild(self.run, schedule, step, lambda: self.fresh_model)
        base = filled_in(rebuilt.references, lambda: self.fresh_model)
        return replace(rebuilt, weights=rebuilt.weights | base, references={})

    def finished(self, averaged: State) -> State:
        """Averaged weights as they are scored: with fresh statistics, if the run asks for them."""
        if self.config.ema.buffers != "recompute" or self._stand_in is not None:
            return averaged
        return self.recomputed(averaged)

    def recomputed(self, state: State) -> State:
        self._load(state)
        self.evaluator.recompute_statistics(self.config.ema.recompute_batches)
        buffers = self.evaluator.model.named_buffers()
        return state | {k: v.to("cpu", copy=True) for k, v in buffers if k in state}

    def score(self, state: State, *splits: str) -> dict[str, dict[str, float]]:
        self._load(state)
        return {split: self.evaluator.score(split) for split in splits}

    def measure(self, state: State, split: str) -> dict[str, float]:
        self._load(state)
        return self.evaluator.measure(split)

    @cached_property
    def history(self) -> History:
        return data_history.of_run(self.run)

    @cached_property
    def evaluator(self) -> Evaluator:
        config, run, history = self.config, self.run, replace(self.history, found=[])
        with run.as_launched():
            task = build.build_task(config, run, runtime := Runtime(config.train), history)
            model = build.build_model(config, run, build.facts_of(task))[0]
            more = self._teacher_and_reference(task, runtime.place(model))
            build.set_up(task, model, config, run, runtime.device, **more)
            data_history.check_for_scoring(run, task, history)
        return Evaluator(task, runtime)

    def _teacher_and_reference(self, task: Task, model: nn.Module) -> dict[str, nn.Module]:
        """The last checkpoint's teacher and reference, since a task may evaluate with them."""
        found, needs = {}, task.needs
        if needs.teacher:
            first = next(iter(self._checkpoint["ema"]["averages"]))
            load_into(model, _overlay(self._raw, first, self._checkpoint))
            found["teacher"] = frozen_copy(model.get_submodule(needs.averaged_part)).view()
        if needs.reference:
            initial = next(iter(self._checkpoint["reference"]["averages"].values()))
            load_into(model, self._raw | initial)
            found["reference"] = frozen_copy(model).view()
        return found

    def exported(self, state: State) -> State:
        """Only the task's `averaged_part`, under its own names."""
        if not self.part:
            return state
        prefix = f"{self.part}."
        return {key.removeprefix(prefix): v for key, v in state.items() if key.startswith(prefix)}

    @property
    def part(self) -> str:
        return self.run.read_json("model.json").get("part", "")

    def new_model(self, facts: dict[str, Any] | None = None) -> nn.Module:
        """The run's model as it is built, on the CPU. An older run needs its data for this."""
        if self._stand_in is not None:
            return self._stand_in
        if facts is None:
            facts = self.run.read_json("model.json").get("facts")
        with self.run.as_launched():
            build.prepare_process(self.config, self.run, torch.device("cpu"))
            if facts is None:
                runtime, history = Runtime(self.config.train), replace(self.history, found=[])
                facts = build.facts_of(build.build_task(self.config, self.run, runtime, history))
            return build.build_model(self.config, self.run, facts)[0]

    @cached_property
    def fresh_model(self) -> nn.Module:
        """A new model that is never changed, from which the frozen base is read."""
        return self.new_model()

    def metadata(self, ask_task: bool) -> dict[str, Any]:
        """The task's `export_metadata`. An older run has not kept it, but can `ask_task`."""
        if "metadata" in (card := self.run.read_json("model.json")):
            moved = {"tokenizer": self.config.task.get("tokenizer")}
            return {key: moved.get(key) or value for key, value in card["metadata"].items()}
        return self.evaluator.task.export_metadata() if ask_task else {}

    def _load(self, state: State) -> None:
        adapters.fit_rank(self.evaluator.model, state)
        load_into(self.evaluator.model, state)

    @cached_property
    def _checkpoint(self) -> State:
        if (latest := checkpoints.Checkpoints(self.run).latest()) is None:
            raise UserError(f"{self.run} has no checkpoint yet; run {self.run.command('resume')}")
        unneeded = ("optimizer", "lr_schedule", "phases", "recorder")
        saved = checkpoints.load_shared(latest, {}, without=unneeded)
        return filled_in(saved, self.new_model)

    @property
    def _raw(self) -> State:
        return ema.unwrapped_state_dict(self._checkpoint["model"])

    def _names(self, averages: Iterable[str]) -> list[str]:
        """What `--weights` may be."""
        names = [RAW, *averages]
        if self.config.ema.search:
            names.append(AUTO)
        names += ["best", "last", "best:NAME"]
        if self.config.ema.snapshot_every:
            names.append("posthoc")
        return names

    def _selected(self) -> str:
        if "selected" in (summary := self.run.summary()):
            return summary["selected"]
        if not (lines := curves(self.run.rows(), "val", summary.get("metric", ""))):
            raise UserError(
                f"{self.run} has selected nothing{_cause(summary)}; give --weights NAME"
            )
        name = select({name: line[max(line)] for name, line in lines.items()}, summary["direction"])
        console.warn(f"{self.run} has not finished; {name} led at its last evaluation")
        return name

    def _best(self, name: str) -> tuple[str, int, State]:
        if not (best := (summary := self.run.summary()).get("best")):
            raise UserError(f"{self.run} has no best weights{_cause(summary)}; give --weights NAME")
        if name:
            best = self._best_of(name, summary)
        path = self.run.path / "checkpoints" / best["file"]
        try:
            with pickles.refusing_damage(path):
                state = pickles.load(path)
        except UserError as error:
            raise UserError(f"{error}; use other --weights, such as last") from None
        pickles.refuse_objects(state, path)
        state = self._without_nan(best["weights"], filled_in(state, self.new_model))
        return best["weights"], end_of(best["weights"], best["step"], summary), state

    def _evaluated(self, searched: str) -> tuple[str, int, State]:
        """Best weights under the name that a search gives them, such as raw@400."""
        name, step = candidates.split(searched)
        if (best := self._best(name))[1] != step:
            problem = f"{searched} is not kept, as {name} was best at step {best[1]}"
            raise UserError(f"{problem}; use best:{name}, or search again with posthoc")
        return best

    def _has_evaluation_weights(self) -> bool:
        return checkpoints.Checkpoints(self.run).exist() and "training" in self._checkpoint

    def _best_of(self, name: str, summary: State) -> State:
        kept = summary.get("best_of", {}) | {summary["best"]["weights"]: summary["best"]}
        if name not in kept:
            raise UserError(
                f"--weights is best:{name}; this run kept the best of {', '.join(kept)}"
            )
        line = curves(self.run.rows(), "val", summary["metric"]).get(name, {})
        earlier = {str(step): value for step, value in line.items() if step <= kept[name]["step"]}
        if earlier and (step := int(select(earlier, summary["direction"]))) != kept[name]["step"]:
            console.warn(f"{name} was better at step {step}, whose weights were not kept")
        return kept[name]

    def _rebuilt(self, name: str) -> tuple[int, State]:
        searched = self.run.read_json("posthoc.json")
        row = {row["weights"]: row for row in searched.get("results", [])}.get(name, {})
        kind, step = candidates.split(name)
        with as_config_error("--weights"), self.run.as_launched():
            saved = row.get("schedule")
            schedule = decode(saved) if saved else self._schedule_named(kind)
        # In version 1 all rows end at the search's step.
        rebuilt = self.rebuild(schedule, row.get("step", searched["step"]) if saved else step)
        if not rebuilt.reliable:
            error = f"predicted error {rebuilt.error:.2g}"
            if not row:
                raise UserError(f"{name} cannot be rebuilt ({error}); use a longer average")
            if not math.isclose(rebuilt.error, row["error"] or math.inf, rel_tol=0.05):
                problem = "the snapshots have changed since the search"
                console.warn(
                    f"{problem}, and so has {name} ({error}); score it again with evaluate"
                )
            elif name != searched["selected"]:
                console.warn(f"{name} is what the search scored, but is approximate ({error})")
        return rebuilt.step, self.finished(self._without_nan(name, rebuilt.weights))

    def _without_nan(self, name: str, state: State) -> State:
        """Only a buffer may hold NaN, which some use for "not set"."""
        for key, value in state.items():
            is_float = torch.is_tensor(value) and value.is_floating_point()
            if is_float and value.isnan().any() and key not in self._checkpoint["buffers"]:
                raise UserError(f"{key} is not finite in {name}; use other --weights")
        return state

    def _schedule_named(self, name: str) -> Schedule:
        if (schedule := snapshots.schedule_named(self.config.ema, name)) is None:
            fix = "or name an average such as posthoc-ema-0.99 or posthoc-power-0.1"
            raise UserError(f"--weights is {name}; run {self.run.command('posthoc')} first, {fix}")
        return schedule


def _cause(summary: State) -> str:
    cause = "no score was finite" if "metrics" in summary else "it has no evaluation yet"
    return f" ({summary.get('error', cause)})"


def _overlay(state: State, name: str, saved: State) -> State:
    """`state` with the tensors of the checkpoint's average of that name."""
    average = {key: saved["ema"]["averages"][name][own] for key, own in saved["averaged"].items()}
    if lost := average.keys() - state.keys():
        problem = f"the model's state dict has no {min(lost)}"
        raise UserError(f"{problem}, so the average cannot be laid over it; use --weights best")
    for key in [key for key, value in average.items() if not value.isfinite().all()]:
        if key not in saved["buffers"]:
            raise UserError(f"{key} is not finite in {name}; use other --weights")
        console.warn(f"the buffer {key} is not finite in {name}, so the raw one stands in")
        del average[key]
    return state | average
