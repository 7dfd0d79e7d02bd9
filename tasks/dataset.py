"""Tasks that learn from fixed train, validation and test sets."""

import itertools
import signal
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from tasks import randomness
from tasks.base import Context, Task
from tasks.data.batches import InMemory, fetch, to_device
from tasks.data.splits import complete_splits
from tasks.history import SPLITS
from tasks.measured import Measured


class DatasetTask(Task):
    """A task on fixed train, validation and test sets.

    A subclass gives `measure`; order, ranks, workers and exact resume come from here.

    Args:
        data: one map-style dataset, or `{"train": ..., "val": ..., "test": ...}`. A missing split
            is about a tenth of the training set, chosen by the samples' content. A dataset with a
            `collate(samples)` makes its own batches, as ragged samples need.
        workers: loader processes. The batches are the same with any number.
        eval_batch_size: samples for each rank in one evaluation pass.

    Attributes:
        splits: the three datasets by name, from construction on.
        position: the number of training batches drawn so far, which each checkpoint saves.

    Raises:
        ValueError: if a split is empty, has another name, or is not map-style.

    Example:
        >>> import torch, tasks
        >>> class Regression(tasks.DatasetTask):
        ...     def measure(self, model, batch):
        ...         inputs, targets = batch
        ...         return {"loss": (model(inputs) - targets).square().mean(1)}
        >>> task = Regression(torch.utils.data.TensorDataset(torch.ones(20, 1), torch.zeros(20, 1)))
        >>> task.setup(torch.nn.Identity(), tasks.Context(torch.device("cpu"), 0, batch_size=4))
        >>> task.evaluate(task.model, "val")
        {'loss': 1.0}
    """

    def __init__(self, data: Any, workers: int = 0, eval_batch_size: int = 256) -> None:
        if workers < 0 or eval_batch_size < 1:
            raise ValueError("workers must be 0 or more, and eval_batch_size 1 or more")
        self.splits = complete_splits(data)
        self.workers, self.eval_batch_size = workers, eval_batch_size
        self.position = 0

    @abstractmethod
    def measure(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        """Compute the metrics of each sample in a batch.

        Both `loss` and `evaluate` call it, each in its own mode: training mode with gradients for
        the one, and eval mode without them for the other.

        Args:
            model: the model, in training perhaps in a DDP or compiled wrapper: only call it.
            batch: what `prepare` returned.

        Returns:
            Each metric, `loss` among them, as one value for each sample.
        """

    def prepare(self, batch: Any, position: int | None) -> Any:
        """Finish a batch on the device, for example by normalising or augmenting it.

        Called on every batch before the model sees it, in the training process and never in a
        loader worker. It runs in the mode of the hook that drew the batch: `batches`,
        `calibration_batches` or `evaluate`.

        Args:
            batch: the collated samples, on `context.device`.
            position: the number of a training or calibration batch, from 0; None in evaluation.

        Returns:
            The batch that `measure` and `loss` get.
        """
        return batch

    def epoch_size(self) -> int | None:
        return len(self.splits["train"])

    def data_summary(self) -> str:
        return ", ".join(f"{len(self.splits[name]):,} {name}" for name in SPLITS) + " samples"

    def loss(self, model: nn.Module, batch: Any) -> Any:
        return self.measure(model, batch)["loss"].mean()

    def batches(self) -> Iterator[Any]:
        stream = _Stream(self._source_of_batches(), self.context)
        positions = itertools.count(self.position)
        for batch in self.__loaded(stream, positions, self.workers):
            self.position += 1
            yield self.prepare(self._on_device(batch), self.position - 1)

    def calibration_batches(self, count: int) -> Iterator[Any]:
        stream = _Stream(self._source_of_batches(), self.context)
        return (self.prepare(self._on_device(stream[n]), n) for n in range(count))

    def evaluate(self, model: nn.Module, split: str) -> dict[str, float]:
        source = _Evaluated(dataset := self._scored(split), split)
        shares = [s.tolist() for s, _ in _shares(len(dataset), self.eval_batch_size, self.context)]
        # Workers take a while to start, and have nothing to do for tensors or a single batch.
        workers = 0 if isinstance(dataset, InMemory) else min(self.workers, len(shares) - 1)
        ahead = zip(shares, self.__loaded(source, shares, workers), strict=True)

        def measured(indices: Tensor) -> dict[str, Tensor]:
            foreseen, batch = next(ahead, (None, None))
            if foreseen != indices.tolist():  # a subclass's `mean_over` may deal them otherwise
                batch = source[indices.tolist()]
            return self.measure(model, self.prepare(self._on_device(batch), None))

        return self._metrics_over(len(dataset), measured)

    def _metrics_over(
        self, count: int, measured: Callable[[Tensor], dict[str, Tensor]]
    ) -> dict[str, float]:
        means, rows = self._rows_over(count, measured)
        metrics: dict[str, float] = {}
        for name, mean in means.items():
            values = rows[name].flatten()
            # A subclass's `mean_over` may weigh the samples otherwise.
            is_their_mean = torch.isclose(values.mean(), torch.as_tensor(mean).double())
            metrics[name] = Measured(mean, values) if is_their_mean else float(mean)
        return metrics

    def _rows_over(
        self, count: int, measured: Callable[[Tensor], dict[str, Tensor]]
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """What `mean_over` gives, and each sample's own values, on every rank."""
        tables: dict[str, Tensor] = {}
        seen = torch.zeros(count, dtype=torch.float64)

        def noted(indices: Tensor) -> dict[str, Tensor]:
            found = measured(indices)
            seen[indices] = 1
            for name, values in found.items():
                if values.shape[:1] == indices.shape:  # else `mean_over` refuses it
                    if name not in tables:
                        tables[name] = seen.new_zeros(count, *values.shape[1:])
                    tables[name][indices] = values.detach().cpu().double()
            return found

        means = self.mean_over(count, noted)
        ranks = self.context.total(seen)  # a rank without a share repeats another's sample
        rows = {name: self.context.total(table) for name, table in tables.items()}
        return means, {n: t / ranks.view(-1, *[1] * (t.ndim - 1)) for n, t in rows.items()}

    def mean_over(
        self, count: int, measured: Callable[[Tensor], dict[str, Tensor]]
    ) -> dict[str, Tensor]:
        """Average per-sample values over all ranks, counting each sample once.

        It serves `evaluate` and its overrides, and every rank must call it.

        Args:
            count: the number of samples.
            measured: given a tensor of sample indices, returns values by name, with one row for
                each index.

        Returns:
            The means by name, in float64 on the CPU, the same on every rank.

        Raises:
            ValueError: if a value does not have one row for each sample.
        """
        context = self.context
        sums: dict[str, Any] = defaultdict(int)
        for indices, own in _shares(count, self.eval_batch_size, context):
            for name, values in measured(indices).items():
                if values.shape[:1] != (len(indices),):
                    raise ValueError(
                        f"{name} has shape {tuple(values.shape)}; give one value for each sample, "
                        "as a loss does with reduction='none'"
                    )
                sums[name] += values[:own].cpu().double().sum(0)
        return {name: context.total(total) / count for name, total in sums.items()}

    def state_dict(self) -> dict[str, Any]:
        return {"position": self.position, "sizes": {n: len(d) for n, d in self.splits.items()}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["sizes"] != (sizes := self.state_dict()["sizes"]):
            raise ValueError(
                f"the data changed from {state['sizes']} samples to {sizes}; put it back"
            )
        self.position = state["position"]

    def __loaded(self, source: Any, keys: Iterable[Any], workers: int) -> Iterable[Any]:
        if not workers:
            return map(source.__getitem__, keys)
        return DataLoader(
            source,
            batch_size=None,
            sampler=keys,
            num_workers=workers,
            pin_memory=self.context.device.type == "cuda",
            worker_init_fn=_leave_signals_to_the_trainer,
            generator=torch.Generator(),  # or starting it would draw from the global one
        )

    def _source_of_batches(self) -> Any:
        return self.splits["train"]

    def _scored(self, split: str) -> Any:
        return self.splits[split]

    def _on_device(self, batch: Any) -> Any:
        if (device := self.context.device).type == "cpu":
            return batch
        return to_device(batch, device)


class _Stream(Dataset[Any]):
    """Batch n of shuffled epochs laid end to end: a function of the seed and n alone."""

    def __init__(self, dataset: Any, context: Context) -> None:
        self.dataset, self.seed, self.rank = dataset, context.seed, context.rank
        self.stride, self.size = context.batch_size, context.batch_size // context.world_size
        self._epoch, self._order = -1, torch.empty(0)

    def __getitem__(self, n: int) -> Any:
        at, parts = n * self.stride + self.rank * self.size, []
        end = at + self.size
        while at < end:
            epoch, offset = divmod(at, len(self.dataset))
            if epoch != self._epoch:
                shuffle = randomness.generator(self.seed, "epoch", epoch)
                self._epoch, self._order = (
                    epoch,
                    torch.randperm(len(self.dataset), generator=shuffle),
                )
            parts.append(self._order[offset : offset + end - at])
            at += len(parts[-1])
        return fetch(self.dataset, torch.cat(parts), randomness.derive(self.seed, n, self.rank))


class _Evaluated(Dataset[Any]):
    """The batch of a split's samples at some indices."""

    def __init__(self, dataset: Any, split: str) -> None:
        self.dataset, self.split = dataset, split

    def __getitem__(self, indices: list[int]) -> Any:
        return fetch(self.dataset, torch.tensor(indices), randomness.derive(self.split, indices[0]))


def _shares(count: int, size: int, context: Context) -> Iterator[tuple[Tensor, int]]:
    """This rank's indices for each evaluation pass, and how many of them count."""
    for indices in torch.arange(count).split(size * context.world_size):
        own = indices.tensor_split(context.world_size)[context.rank]
        # A rank with no share still runs the model: under FSDP the others wait for it.
        yield own if len(own) else indices[:1], len(own)


def _leave_signals_to_the_trainer(_: int) -> None:
    # Ctrl-C and schedulers signal every process, but the step in progress still needs its batch.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
