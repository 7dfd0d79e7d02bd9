"""An average's saved state: version 1, or 2 with fragments. docs/formats.md describes it."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from ema import schedules
from ema.checkpoints import fitting, layouts
from ema.checks import check_count, some
from ema.engine.entries import Entry
from ema.engine.shadows import Shadows
from ema.engine.tracking import Tracker
from ema.engine.transfer import converted
from ema.fragments import Fragment, decoded, is_encoded
from ema.schedules import Schedule
from ema.settings import Settings


@dataclass
class Progress:
    schedules: dict[str, Schedule]
    step: int = 0
    # Each average's product of the decays that `every` or pooling has not applied yet.
    pending: list[float] = field(default_factory=list)
    # The loaded copies of unaveraged tensors. They stand in for the live ones until the next
    # update, so that the state alone gives the right weights in a fresh model.
    loaded: dict[str, Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.pending = self.pending or [1.0] * len(self.schedules)


class Strategy(NamedTuple):
    """What loading needs to know of the average that a state is loaded into."""

    wants: Callable[[Entry], bool]
    acts: bool
    default_decay: Schedule
    keep_settings: bool


Commit: TypeAlias = Callable[[], Progress]


def save(
    tracker: Tracker, progress: Progress, entries: Mapping[str, Entry], raw: Mapping[int, Tensor]
) -> dict[str, Any]:
    """`raw` has, by `id`, the true values of buffers that are swapped out."""

    def keep(name: str, value: Tensor) -> Any:
        return entries[name].saved(value) if entries else value.to("cpu", copy=True)

    stacks = tracker.shadows.stacks
    copied = {
        name: raw.get(id(entry.tensor), entry.local)
        for name, entry in entries.items()
        if tracker.settings.buffers
        and name not in stacks
        and (entry.buffer or not entry.averageable)
    }
    return encode(tracker, progress, stacks, copied | progress.loaded, keep)


def encode(
    tracker: Tracker,
    progress: Progress,
    stacks: Mapping[str, Tensor],
    copied: Mapping[str, Tensor],
    keep: Callable[[str, Tensor], Any],
) -> dict[str, Any]:
    """The state's layout. `keep` makes the copy of each tensor that goes into it."""
    saved: dict[str, Any] = {
        "format": layouts.OWN_FORMAT,
        "version": layouts.OWN_VERSION,
        "step": progress.step,
        "settings": tracker.settings.encode(),
        "schedules": {name: schedules.encode(s) for name, s in progress.schedules.items()},
        "pending": list(progress.pending),
        "averages": {
            average: {name: keep(name, stack[index]) for name, stack in stacks.items()}
            for index, average in enumerate(progress.schedules)
        },
        "copied": {name: keep(name, value) for name, value in copied.items()},
        "aliases": dict(tracker.aliases),
    }
    if any(is_encoded(value) for each in saved["averages"].values() for value in each.values()):
        saved["version"] = layouts.WITH_FRAGMENTS
    return saved


def prepare(
    saved: Mapping[str, Any],
    tracker: Tracker,
    progress: Progress,
    strategy: Strategy,
) -> Commit:
    """Check a state completely, and return the function that loads it."""
    entries, _ = tracker.scan()
    own, keep_settings = progress.schedules, strategy.keep_settings
    if isinstance(saved, Mapping) and layouts.is_own(saved.get("ema")):
        saved = saved["ema"]  # as in an optimizer's state dict
    if not layouts.is_own(saved):
        saved, progress = _from_foreign(saved, tracker, progress, entries, keep_settings)
    if missing := [key for key in layouts.OWN_KEYS if key not in saved]:
        raise ValueError(f"the state is incomplete: it lacks {some(missing)}")
    settings = tracker.settings.restored(saved["settings"], strategy.acts)
    if keep_settings:
        saved, progress = _with_own_settings(saved, settings, tracker.settings, own), Progress(own)
        settings = tracker.settings
    step = check_count(saved["step"], "the state's step", least=0)
    restored = Progress(_schedules(saved["schedules"], progress), step, list(saved["pending"]))
    own_names = fitting.rename_to_fit(
        [*next(iter(saved["averages"].values())), *saved["copied"]], [*entries, *tracker.aliases]
    )

    def fitted(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        named = {own_names.get(name, name): value for name, value in tensors.items()}
        named = {tracker.aliases.get(name, name): decoded(value) for name, value in named.items()}
        wholes = {n: v.like if isinstance(v, Fragment) else v for n, v in named.items()}
        fitting.check_fit(wholes, {name: entry.like for name, entry in entries.items()})
        return {name: entries[name].part_of(value) for name, value in named.items()}

    averages, copied = (
        [fitted(saved["averages"][n]) for n in restored.schedules],
        fitted(saved["copied"]),
    )
    needed = _needed(tracker, settings, entries, strategy.wants) | averages[0].keys()
    for average in averages:
        if lacking := sorted(needed - average.keys() - copied.keys()):
            raise ValueError(f"the state lacks {some(lacking)}; it is of another model or strategy")
    if not settings.buffers and (extra := [n for n in averages[0] if entries[n].buffer]):
        raise ValueError(f"the state averages buffers ({some(extra)}); load it into StateDictEMA")
    _warn_of_replaced(tracker.settings, settings, own, restored.schedules, strategy.default_decay)

    def commit() -> Progress:
        tracker.settings = settings
        tracker.masks = set(copied)
        tracker.use(Shadows(len(averages)))  # frees the old averages before the new ones are made
        with torch.inference_mode(False):
            for name in averages[0]:
                stack = torch.stack([average[name] for average in averages])
                place = tracker.place(entries[name], stack)
                tracker.shadows.stacks[name] = converted(stack, *place)
        restored.loaded = {name: value.clone() for name, value in copied.items()}
        return restored

    return commit


def _with_own_settings(
    saved: Mapping[str, Any], theirs: Settings, ours: Settings, own: Mapping[str, Schedule]
) -> dict[str, Any]:
    """The state with its averages under our names, which then go on with our schedules."""
    for option in ("include", "exclude", "buffers"):
        if (before := getattr(theirs, option)) != getattr(ours, option):
            raise ValueError(f"the state has {option}={before!r}, and so other tensors; use that")
    names = list(saved["averages"])
    others = [name for name in names if name not in own]
    unmatched = [name for name in own if name not in names]
    others = others if names[1:] else names * len(unmatched)
    if unmatched and len(others) != len(unmatched):
        raise ValueError(f"the state has {some(names)}; give as many decays, or use those names")
    in_order = dict(zip(unmatched, others, strict=False))
    sources = [in_order.get(name, name) for name in own]
    pending = dict(zip(names, saved["pending"], strict=False))
    return {
        **saved,
        "schedules": dict.fromkeys(own),
        "averages": {n: saved["averages"][s] for n, s in zip(own, sources, strict=True)},
        "pending": [pending.get(source, 1.0) for source in sources],
    }


def _warn_of_replaced(
    ours: Settings,
    theirs: Settings,
    own: dict[str, Schedule],
    loaded: dict[str, Schedule],
    default: Schedule,
) -> None:
    """Only settings that differ from their defaults are worth a warning."""
    defaults, after = Settings(buffers="average").encode(), theirs.encode()
    changes = [
        f"{option} from {before!r} to {after[option]!r}"
        for option, before in ours.encode().items()
        if before not in (defaults[option], after[option], None)
    ]
    if own != loaded and list(own.values()) != [default]:
        changes.insert(0, f"decay from {own} to {loaded}")
    if changes:
        warnings.warn(
            f"the loaded state changes {', '.join(changes)}; "
            "to keep yours, create the average with keep_settings=True",
            stacklevel=7,
        )


def _needed(
    tracker: Tracker,
    settings: Settings,
    entries: Mapping[str, Entry],
    wants: Callable[[Entry], bool],
) -> set[str]:
    """The tensors that this model would average under the saved settings."""
    names = {name: [name] for name in entries}
    for alias, first in tracker.aliases.items():
        names[first].append(alias)
    return {
        name
        for name, entry in entries.items()
        if entry.averageable
        and name not in tracker.masks
        and (bool(settings.buffers) if entry.buffer else wants(entry))
        and settings.admits(names[name])
    }


def _schedules(saved: Mapping[str, Any], progress: Progress) -> dict[str, Schedule]:
    restored = {}
    for name, fields in saved.items():
        if fields is not None:
            restored[name] = schedules.decode(fields)
        elif name in progress.schedules:
            restored[name] = progress.schedules[name]
        else:
            raise ValueError(
                f"the state's {name} has a custom schedule, whose code is not saved; "
                f"create the average with decay={{{name!r}: your_schedule}}"
            )
    return restored


def _from_foreign(
    saved: Mapping[str, Any],
    tracker: Tracker,
    progress: Progress,
    entries: Mapping[str, Entry],
    keep_settings: bool,
) -> tuple[dict[str, Any], Progress]:
    """Another library's state as ours. Every average of this object goes on from it."""
    try:
        found = layouts.recognise(saved)
    except layouts.UndecidedError as error:
        fix = "pass the averaged weights alone, as {'ema': weights}"
        raise ValueError(f"the state is unclear: {error.problem}; {fix}") from None
    if found.weights is None:
        raise ValueError("the state holds plain weights and no average; load it into the model")
    weights = fitting.fit(found, found.weights, tracker.live.entries())
    weights = {tracker.aliases.get(k, k): v for k, v in weights.items() if isinstance(v, Tensor)}
    named, start = progress.schedules, tracker.settings.start
    if found.schedule is not None and len(named) == 1:
        ((name, before),) = named.items()
        name = (
            schedules.default_name(found.schedule)
            if name == schedules.default_name(before)
            else name
        )
        named, start = {name: found.schedule}, found.start
    elif found.step is None:  # warming up again would forget the loaded average
        named, start = {name: schedules.warmed_up(s) for name, s in named.items()}, 0
    going_on = progress.schedules if keep_settings else named
    if found.step is None and any(s(1) < s(10**6) for s in going_on.values()):
        warnings.warn(
            f"the {found.format} state has no step count, so the schedule starts again and soon "
            "forgets the loaded average; use a constant decay",
            stacklevel=7,
        )
    stacks = tracker.shadows.stacks
    live = {name: entries[name].as_shard(entries[name].local) for name in stacks}
    average = {name: weights.get(name, live[name]) for name in stacks}
    unaveraged = [name for name in entries if name in tracker.buffers and name not in stacks]
    copied = {name: weights.get(name, entries[name].tensor) for name in unaveraged}
    ours: dict[str, Any] = {
        "step": found.step or 0,
        "settings": tracker.settings.encode() | {"start": start},
        "schedules": dict.fromkeys(named),
        "pending": [],
        "averages": dict.fromkeys(named, average),
        "copied": copied if tracker.settings.buffers else {},
    }
    return ours, Progress(named)
