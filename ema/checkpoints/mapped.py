"""A file of `torch.save` whose tensors are found in it, and not read."""

from pathlib import Path
from typing import Any

from torch import Tensor

from ema import unpickling
from ema.checkpoints import archives
from ema.checkpoints.errors import refusing_damage
from ema.checkpoints.lazy import FileTensor, LazyTensor, MemoryTensor, meta_like


class MappedFile:
    """`content` is what was saved. Its tensors take memory only if they are touched."""

    def __init__(self, path: Path) -> None:
        self.path, self._address = path, None
        self._distinct: dict[object, LazyTensor] = {}
        self._unfound: set[int] = set()  # the addresses of storages

        def note_address(storage: Any, _: str) -> Any:
            if storage.nbytes():
                self._unfound.add(storage.data_ptr())
            return storage

        with refusing_damage(path):
            self.content = unpickling.load(path, note_address if archives.can_map(path) else None)
        if self._unfound:  # torch maps the file in one piece
            with path.open("rb") as file:
                self._address = min(self._unfound) - archives.first_storage(file)

    def lazy(self, tensor: Tensor) -> LazyTensor:
        """A plain tensor of `content`. Tied ones give one object."""
        new: LazyTensor = MemoryTensor(self.path, tensor.detach())
        if self._address is not None:
            new = FileTensor(self.path, meta_like(tensor), tensor.data_ptr() - self._address)
        place = (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        self._unfound.discard(tensor.untyped_storage().data_ptr())
        return self._distinct.setdefault(place, new)

    def all_found(self) -> bool:
        """Whether `lazy` has been given a tensor of each of the file's storages."""
        return not self._unfound
