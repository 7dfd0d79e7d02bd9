"""Keeping the shadow weights matched to a model that changes under it."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from ema.checks import some
from ema.engine.entries import Entry, identity
from ema.engine.live import Live
from ema.engine.plan import Place
from ema.engine.shadows import Shadows
from ema.settings import Settings


class Tracker:
    """Decides which live tensors are averaged, and follows them through casts and renames."""

    def __init__(self, live: Live, count: int, settings: Settings, device: Any) -> None:
        self.live, self.settings = live, settings
        self.device = None if device is None else torch.empty(0, device=device).device
        self.aliases: dict[str, str] = {}  # a tied weight's further names, to its first
        self.buffers: set[str] = set()
        self._identities: dict[Hashable, str] = {}
        self.masks: set[str] = set()  # tensors that were not finite when first seen
        self.views: dict[int, Any] = {}  # by average, what its views keep; freed with the model
        self.revision = 0  # goes up whenever the averages get other values
        self.use(Shadows(count))

    def use(self, shadows: Shadows) -> None:
        self.shadows, views = shadows, self.views

        def release() -> None:
            shadows.release()
            views.clear()

        self.live.on_freed = release
        self.live.forget()

    def scan(self) -> tuple[dict[str, Entry], dict[str, list[str]]]:
        """Each live tensor under its first name, and all the names that it has."""
        if self.live.freed:
            raise RuntimeError(
                "the averaged parameters no longer exist: their model was freed or replaced them. "
                "Keep a reference to the model, and pass the model instead of its parameters"
            )
        entries: dict[str, Entry] = {}
        names: dict[str, list[str]] = {}
        firsts: dict[Hashable, str] = {}
        for name, entry in self.live.scan().items():
            first = firsts.setdefault(identity(entry.tensor), name)
            names.setdefault(first, []).append(name)
            if first == name or entry.tensor.requires_grad > entries[first].tensor.requires_grad:
                entries[first] = entry
        return entries, names

    def refresh(self, wants: Callable[[Entry], bool]) -> dict[str, Entry]:
        """Bind the shadow weights to the model as it is now. Returns each live tensor once."""
        entries, names = self.scan()
        try:
            stacks = self._carry_over(entries, names)
            for name, entry in entries.items():
                if entry.trainable and not entry.averageable and wants(entry):
                    self._refuse_unless_excluded(names[name])
            tracked = {
                name: entry
                for name, entry in entries.items()
                if entry.averageable
                and (name in stacks or (wants(entry) and self._admits(entry, names[name])))
            }
            self.shadows.stacks = stacks
            self.shadows.bind(
                {name: entry.local for name, entry in tracked.items()},
                {name: self.place(entry, stacks.get(name)) for name, entry in tracked.items()},
            )
        except Exception:  # a device that is out of memory, too
            self.live.forget()  # or the next update would pass the cheap test and go on
            raise
        self.aliases = {alias: first for first, (_, *rest) in names.items() for alias in rest}
        self.buffers = {name for name, entry in entries.items() if entry.buffer}
        self._identities = {identity(entry.tensor): name for name, entry in tracked.items()}
        return entries

    def tracks(self, tensor: Tensor) -> bool:
        """Whether this live tensor was averaged at the last `refresh`."""
        return identity(tensor) in self._identities

    def _refuse_unless_excluded(self, names: list[str]) -> None:
        if self.settings.admits(names):
            raise ValueError(
                f"{names[0]} is trained, but is sparse or of a tensor subclass that cannot be "
                f"averaged; leave it out with exclude={names[0]!r}"
            )

    def _admits(self, entry: Entry, names: list[str]) -> bool:
        if not self.settings.admits(names) or names[0] in self.masks:
            return False
        if not entry.tensor.requires_grad and not entry.is_finite():
            self.masks.add(names[0])  # a mask: any average of infinities is NaN
            return False
        return True

    def _carry_over(
        self, entries: Mapping[str, Entry], names: Mapping[str, list[str]]
    ) -> dict[str, Tensor]:
        """The existing stacks under their tensors' present names."""
        old, stacks, taken = self.shadows.stacks, {}, set()
        for name, entry in entries.items():
            # By name first; else by memory, as when an adapter or parametrization renames it.
            known = [self.aliases.get(alias, alias) for alias in names[name]]
            known.append(self._identities.get(identity(entry.tensor), ""))
            if (before := next((n for n in known if n in old), None)) is None:
                continue
            had, has = old[before].shape[1:], entry.local.shape
            if had == has:
                untied = before in taken
                stacks[name] = old[before].clone() if untied else old[before]
                taken.add(before)
            elif not entry.buffer:
                raise ValueError(
                    f"{name} changed shape from {tuple(had)} to {tuple(has)}; "
                    "create the average after resizing or sharding the model"
                )
        lost = [name for name in old if name not in taken and name not in entries]
        if lost and not stacks:
            raise ValueError(
                f"the averaged tensors ({some(lost)}) are all gone; start a new average"
            )
        return stacks

    def place(self, entry: Entry, stack: Tensor | None = None) -> Place:
        tensor, dtype = entry.local, self.settings.dtype
        # Rounding would spoil frozen weights and constants, so only trained tensors are narrowed.
        narrowed = stack is not None and stack.dtype == dtype
        narrowable = narrowed or not (entry.buffer or entry.frozen)
        if dtype is None or tensor.is_complex() or not narrowable:
            kinds = [
                torch.float32,
                dtype or torch.float32,
                torch.float32 if stack is None else stack.dtype,
            ]
            dtype = tensor.dtype if tensor.element_size() > 1 else torch.float32
            for kind in kinds:
                dtype = torch.promote_types(dtype, kind)
        return Place(self.device or tensor.device, dtype)
