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


def split_text(given: Texts, block: int, most: int) -> Splits:
    """Blocks of tokens."""
    past, (tokens, ends) = history.current(), given["train"]
    # A text that earlier training split by its blocks stays so, since only those were recorded.
    earlier = {past.source.split_by, *(record.split_by for record in past.records)}
    by_blocks = past.older_format or earlier & {"end", "position"}
    if len(ends) >= _FEWEST_DOCUMENTS and len(tokens) >= 10 * block and not by_blocks:
        return _by_document(given, block, most)
    return _from_the_end(given, block, most)


def _by_document(given: Texts, block: int, most: int) -> Splits:
    documents = {
        name: np.split(tokens.numpy(), ends[:-1]) for name, (tokens, ends) in given.items()
    }
    rows = {name: fingerprints.labelled(fingerprints.of_bytes(d)) for name, d in documents.items()}
    lengths = np.diff(given["train"][1], prepend=0)
    by_position = partial(_last, rows, np.arange(len(lengths)), most)
    rule = Rule(by_position, lengths=lengths, least=block, most=most * block)
    splits = Splits()
    for name, chosen in divide(rows, rule).items():
        source = documents.get(name, documents["train"])
        blocks = _blocks(torch.from_numpy(np.concatenate([source[n] for n in chosen])), block)
        if not len(blocks):
            raise ValueError(f"the {name} split has under {block} tokens; add text, or lower block")
        splits[name] = InMemory(blocks if name in given else blocks[:most])
    return splits


def _from_the_end(given: Texts, block: int, most: int) -> Splits:
    """Held out in one piece, since neighbouring blocks give each other away."""
    blocks = {name: _blocks(tokens, block) for name, (tokens, _) in given.items()}
    rows = {name: fingerprints.labelled(fingerprints.of_rows(b)) for name, b in blocks.items()}
    rule = Rule(partial(_untrained_end, rows, blocks["train"], most), "end")
    splits = Splits()
    for name, chosen in divide(rows, rule).items():
        splits[name] = InMemory(_taken(blocks.get(name, blocks["train"]), chosen))
    return splits


def _untrained_end(given: Samples, blocks: Tensor, most: int) -> Indices:
    """The last blocks, less those that share tokens with any that the initial weights learned."""
    indices, missing = _last(given, np.arange(len(blocks)), most), _missing(given)
    if not (sources := history.current().source.records) or not missing:
        return indices
    # Text that is put in front shifts every block, so each offset is tried.
    first, block = len(indices["train"]) - 1, blocks.shape[1]
    windows = np.lib.stride_tricks.sliding_window_view(blocks[first:].flatten().numpy(), block)
    trained = np.concatenate([source.trained for source in sources])
    starts = np.flatnonzero(np.isin(fingerprints.of_bytes(windows), trained))
    touched = first + np.concatenate([starts, starts + block - 1]) // block
    held = np.setdiff1d(np.arange(first + 1, len(blocks)), touched)
    indices |= dict(zip(missing, np.array_split(held, len(missing)), strict=True))
    return indices | {"train": np.setdiff1d(np.arange(len(blocks)), held)}


def _blocks(tokens: Tensor, block: int) -> Tensor:
    return tokens[: len(tokens) // block * block].view(-1, block)


def _taken(blocks: Tensor, indices: np.ndarray) -> Tensor:
    """Without a copy of the whole text, if they are in a row."""
    in_a_row = (np.diff(indices) == 1).all()
    return blocks[indices[0] : indices[-1] + 1] if in_a_row else blocks[torch.from_numpy(indices)]


def _last(given: Samples, order: np.ndarray, most: int) -> Indices:
    """The missing splits are the end of the training samples in this order."""
    held, missing = min(most, max(1, len(order) // 10)), _missing(given)
    parts = np.split(order, [-count * held for count in range(len(missing), 0, -1)])
    whole = {name: np.arange(len(rows)) for name, rows in given.items()}
    return whole | dict(zip(["train", *missing], parts, strict=True))


def _missing(given: Samples) -> list[str]:
    return [name for name in SPLITS if name not in given]
