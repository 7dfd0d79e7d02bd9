"""The options that decide what an average's values are, and that its state therefore carries."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

import torch

from ema.checks import check_count, some

_DTYPES = {"float32": torch.float32, "float64": torch.float64, "bfloat16": torch.bfloat16}


@dataclass
class Settings:
    every: int = 1
    start: int = 0
    dtype: Any = None
    include: Sequence[str] | None = None
    exclude: Sequence[str] | None = None
    check_finite: bool = False
    buffers: str | None = None  # None where the strategy tracks no buffers
    sync_every: int | None = None

    def __post_init__(self) -> None:
        self.every = check_count(self.every, "every", least=1)
        self.start = check_count(self.start, "start", least=0)
        if self.sync_every is not None:
            self.sync_every = check_count(self.sync_every, "sync_every", least=1)
        self.dtype = _DTYPES.get(self.dtype, self.dtype)
        if self.dtype not in (None, *_DTYPES.values()):
            raise ValueError(
                f"dtype is {self.dtype}; keep averages in {', '.join(_DTYPES)}, "
                "and cast what weights() returns if you need another type"
            )
        self.include, self.exclude = _globs(self.include), _globs(self.exclude)

    def encode(self) -> dict[str, Any]:
        return asdict(self) | {"dtype": self.dtype and str(self.dtype).removeprefix("torch.")}

    def restored(self, saved: Mapping[str, Any], syncs: bool) -> "Settings":
        """The saved settings, less those that only another strategy has."""
        buffers = self.buffers and (saved["buffers"] or self.buffers)
        sync_every = saved["sync_every"] if syncs else None
        return replace(Settings(**saved), buffers=buffers, sync_every=sync_every)

    def admits(self, names: Collection[str]) -> bool:
        """Whether a tensor that goes by these names passes `include` and `exclude`."""
        included = self.include is None or _matches(self.include, names)
        return included and not _matches(self.exclude or (), names)

    def check_globs(self, names: Collection[str]) -> None:
        for option, globs in (("include", self.include), ("exclude", self.exclude)):
            for glob in globs or ():
                if not _matches([glob], names):
                    raise ValueError(
                        f"{option} has {glob!r}, which matches nothing; the names are {some(names)}"
                    )


def _globs(globs: Sequence[str] | None) -> list[str] | None:
    if globs is None:
        return None
    return [str(glob) for glob in globs] if isinstance(globs, list | tuple | set) else [str(globs)]


def _matches(globs: Sequence[str], names: Collection[str]) -> bool:
    return any(fnmatchcase(name, glob) for glob in globs for name in names)
