"""Pickled averages, version 2. docs/formats.md describes them.

A pickle holds the user's objects and the versioned state, and names none of the engine's classes.
Version 1 held the engine itself; it is opened through stand-ins and converted.
"""

import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import torch

from ema import schedules, state
from ema.engine import live
from ema.engine.status import Status
from ema.engine.tracking import Tracker
from ema.settings import Settings

VERSION = 2
_KEY = "_ema_pickle"
_STATUS = ("stored", "copied", "removed")


def dump(tracker: Tracker, progress: state.Progress, status: Status) -> dict[str, Any]:
    """The attributes that stand for the engine in a pickle."""
    record = _record(tracker.live.source(), tracker, progress, tracker.shadows.stacks)
    return {_KEY: record} | {f"_{name}": getattr(status, name) for name in _STATUS}


def _record(source: Any, tracker: Any, progress: Any, stacks: Mapping[str, Any]) -> dict[str, Any]:
    # Cloned, because pickle would write a whole pack once for each view of it.
    saved = state.encode(tracker, progress, stacks, progress.loaded, lambda _, view: view.clone())
    return {
        "version": VERSION,
        "source": source,
        "state": saved,
        "schedules": {n: s for n, s in progress.schedules.items() if not saved["schedules"][n]},
        "device": tracker.device,
        "buffers": sorted(tracker.buffers),
        "masks": sorted(tracker.masks),
    }


def load(attributes: dict[str, Any]) -> tuple[Tracker, state.Progress, Status]:
    """Takes the engine out of an average's unpickled attributes."""
    record = attributes.pop(_KEY) if _KEY in attributes else _from_version_1(attributes)
    if record["version"] != VERSION:
        raise ValueError(
            f"the pickled average has version {record['version']}; upgrade ema-trainer"
        )
    saved = record["state"]
    averages = list(saved["averages"].values())
    source, settings = live.from_source(record["source"]), Settings(**saved["settings"])
    tracker = Tracker(source, len(averages), settings, None)
    tracker.device, tracker.aliases = record["device"], saved["aliases"]
    tracker.buffers, tracker.masks = set(record["buffers"]), set(record["masks"])
    with torch.inference_mode(False):
        tracker.shadows.stacks = {n: torch.stack([a[n] for a in averages]) for n in averages[0]}
    named = {
        name: schedules.decode(fields) if fields else record["schedules"][name]
        for name, fields in saved["schedules"].items()
    }
    status = {name: attributes.pop(f"_{name}") for name in _STATUS if f"_{name}" in attributes}
    progress = state.Progress(named, saved["step"], saved["pending"], saved["copied"])
    return tracker, progress, Status(**status)


class _StandIn:
    """Keeps what an object of version 1's engine was pickled with."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments


def register_version_1_modules() -> None:
    """Version 1 names classes in modules that no longer exist."""
    for name, classes in {
        "ema.bank": ["Bank"],
        "ema.entries": ["Entry"],
        "ema.live": ["ModelLive", "TreeLive", "ListLive", "OptimizerLive"],
        "ema.swap": ["Swap"],
        "ema.tracking": ["Tracker"],
    }.items():
        sys.modules[name] = module = ModuleType(name)
        vars(module).update({kind: type(kind, (_StandIn,), {}) for kind in classes})


def _from_version_1(attributes: dict[str, Any]) -> dict[str, Any]:
    tracker, progress = attributes.pop("_tracker"), attributes.pop("_progress")
    attributes.pop("_live", None)
    # Pickled inside applied(), an average may have been exchanged with the raw weights.
    for swap in map(vars, attributes.pop("_swaps")):
        for name, raw in swap["_lent"].items():
            held = next(value for value in tracker.bank.rows[name] if value.equal(raw))
            held.copy_(swap["_homes"][name])
    return _record(_version_1_source(tracker.live), tracker, progress, tracker.bank.rows)


def _version_1_source(old: Any) -> dict[str, Any]:
    fields = vars(old)
    match type(old).__name__:
        case "TreeLive":
            return {"tree": old.arguments[0]}
        case "ListLive":
            return {"tensors": fields["_refs"], "named": fields["_named"]}
        case "OptimizerLive":
            inner = fields["_inner"]
            return {"optimizer": old.arguments[0], "model": inner and inner.model}
    return {"model": old.model}
