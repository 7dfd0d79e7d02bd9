"""Updating averages on the host while the GPU goes on training."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from ema.torch_private import foreach_copy_


def suits(live: torch.device, average: torch.device) -> bool:
    return live.type == "cuda" and average.type == "cpu"


class Offload:
    """Copies the live tensors to pinned memory on a side stream, then runs a job in a thread."""

    def __init__(self, live: Mapping[str, Tensor]) -> None:
        self.copies = {
            name: torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)
            for name, tensor in live.items()
        }
        self._lists: dict[torch.device, tuple[list[Tensor], list[Tensor]]]
        self._lists = defaultdict(lambda: ([], []))
        for name, tensor in live.items():
            self._lists[tensor.device][0].append(self.copies[name])
            self._lists[tensor.device][1].append(tensor)
        self._streams = {d: torch.get_device_module(d).Stream(d) for d in self._lists}
        self._worker = ThreadPoolExecutor(1, "ema-offload")

    def start(self, job: Callable[[], None]) -> Future[None]:
        """The previous job must have ended, since it reads the copies."""
        events = {}
        for device, (copies, tensors) in self._lists.items():
            backend, side = torch.get_device_module(device), self._streams[device]
            training = backend.current_stream(device)
            side.wait_stream(training)
            with backend.stream(side):
                foreach_copy_(copies, tensors, non_blocking=True)
                events[device] = copied = backend.Event()
                copied.record(side)
            training.wait_event(copied)  # its next kernel may change a weight or a buffer

        def after_the_copy() -> None:
            for device, event in events.items():
                torch.get_device_module(device).set_device(device)  # a new thread is on GPU 0
                event.synchronize()
            job()

        return self._worker.submit(after_the_copy)
