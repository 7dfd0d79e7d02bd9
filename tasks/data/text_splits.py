"""The splits of chats, of documents, and of one long text, where the user has not made them."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tasks import history, randomness
from tasks.data import fingerprints
from tasks.data.batches import InMemory
from tasks.data.chats import Read
from tasks.data.holdout import Indices, Rule, Samples, divide
from tasks.data.splits import Splits
from tasks.history import SPLITS

_FEWEST_DOCUMENTS = 30  # fewer could not spare whole ones

Texts = Mapping[str, tuple[Tensor, list[int]]]
"""For each split that was given, its tokens and the ends of its documents."""


def split_chats(given: Mapping[str, Read], most: int) -> Splits:
    rows = {split: read.rows for split, read in given.items()}
    order = torch.randperm(len(rows["train"]), generator=randomness.generator("split")).numpy()
    rule = Rule(partial(_last, rows, order, most), most=most, groups=given["train"].groups)
    splits = Splits()
    for split, chosen in divide(rows, rule).items():
        splits[split] = given.get(split, given["train"]).chats.subset(torch.from_numpy(chosen))
    return splits


def split_text(given: Texts, length: int, most: int) -> Splits:
    """Blocks of tokens."""
    past, (tokens, ends) = history.current(), given["train"]
    # A text that earlier training split by its windows stays so, since only those were recorded.
    earlier = {past.source.split_by, *(record.split_by for record in past.records)}
    by_windows = past.older_format or earlier & {"end", "position"}
    if len(ends) >= _FEWEST_DOCUMENTS and len(tokens) >= 10 * length and not by_windows:
        return _by_document(given, length, most)
    return _from_the_end(given, length, most)


def _by_document(given: Texts, length: int, most: int) -> Splits:
    documents = {
        name: np.split(tokens.numpy(), ends[:-1]) for name, (tokens, ends) in given.items()
    }
    rows = {name: fingerprints.labelled(fingerprints.of_bytes(d)) for name, d in documents.items()}
    lengths = np.diff(given["train"][1], prepend=0)
    by_position = partial(_last, rows, np.arange(len(lengths)), most)
    rule = Rule(by_position, lengths=lengths, least=length, most=most * length)
    splits = Splits()
    for name, chosen in divide(rows, rule).items():
        source = documents.get(name, documents["train"])
        windows = _windows(torch.from_numpy(np.concatenate([source[n] for n in chosen])), length)
        if not len(windows):
            fix = "add text, or lower task.block"
            raise ValueError(f"the {name} split has under {length} tokens; {fix}")
        splits[name] = InMemory(windows if name in given else windows[:most])
    return splits


def _from_the_end(given: Texts, length: int, most: int) -> Splits:
    """Held out in one piece, since neighbouring windows give each other away."""
    windows = {name: _windows(tokens, length) for name, (tokens, _) in given.items()}
    rows = {name: fingerprints.labelled(fingerprints.of_rows(b)) for name, b in windows.items()}
    rule = Rule(partial(_untrained_end, rows, windows["train"], most), "end")
    splits = Splits()
    for name, chosen in divide(rows, rule).items():
        splits[name] = InMemory(_taken(windows.get(name, windows["train"]), chosen))
    return splits


def _untrained_end(given: Samples, windows: Tensor, most: int) -> Indices:
    """The last windows, less those that share tokens with any that the initial weights learned."""
    indices, missing = _last(given, np.arange(len(windows)), most), _missing(given)
    if not (sources := history.current().source.records) or not missing:
        return indices
    # Text that is put in front shifts every window, so each offset is tried.
    first, length = len(indices["train"]) - 1, windows.shape[1]
    shifted = np.lib.stride_tricks.sliding_window_view(windows[first:].flatten().numpy(), length)
    trained = np.concatenate([source.trained for source in sources])
    starts = np.flatnonzero(np.isin(fingerprints.of_bytes(shifted), trained))
    touched = first + np.concatenate([starts, starts + length - 1]) // length
    held = np.setdiff1d(np.arange(first + 1, len(windows)), touched)
    indices |= dict(zip(missing, np.array_split(held, len(missing)), strict=True))
    return indices | {"train": np.setdiff1d(np.arange(len(windows)), held)}


def _windows(tokens: Tensor, length: int) -> Tensor:
    return tokens[: len(tokens) // length * length].view(-1, length)


def _taken(windows: Tensor, indices: np.ndarray) -> Tensor:
    """Without a copy of the whole text, if they are in a row."""
    in_a_row = (np.diff(indices) == 1).all()
    return windows[indices[0] : indices[-1] + 1] if in_a_row else windows[torch.from_numpy(indices)]


def _last(given: Samples, order: np.ndarray, most: int) -> Indices:
    """The missing splits are the end of the training samples in this order."""
    held, missing = min(most, max(1, len(order) // 10)), _missing(given)
    parts = np.split(order, [-count * held for count in range(len(missing), 0, -1)])
    whole = {name: np.arange(len(rows)) for name, rows in given.items()}
    return whole | dict(zip(["train", *missing], parts, strict=True))


def _missing(given: Samples) -> list[str]:
    return [name for name in SPLITS if name not in given]
