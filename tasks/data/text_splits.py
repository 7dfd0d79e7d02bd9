"""The splits of chats, of documents, and of one long text."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from tasks import history, randomness
from tasks.data import fingerprints
from tasks.data.batches import InMemory
from tasks.data.chats import Chats
from tasks.data.holdout import Indices, Rule, divide
from tasks.data.splits import Splits
from tasks.history import SPLITS

_FEWEST_DOCUMENTS = 30  # fewer could not spare whole ones


def split_chats(chats: Chats, rows: np.ndarray, most: int) -> Splits:
    order = torch.randperm(len(chats), generator=randomness.generator("split")).numpy()
    chosen = divide({"train": rows}, Rule(partial(_last, order, most), most=most))
    return Splits({name: chats.subset(torch.from_numpy(each)) for name, each in chosen.items()})


def split_text(tokens: Tensor, ends: list[int], block: int, most: int) -> Splits:
    """Blocks of tokens. `ends` are those of the text's documents."""
    past = history.current()
    # A text that earlier training split by its blocks stays so, since only those were recorded.
    earlier = {past.source.split_by, *(record.split_by for record in past.records)}
    by_blocks = past.older_format or earlier & {"end", "position"}
    if len(ends) >= _FEWEST_DOCUMENTS and len(tokens) >= 10 * block and not by_blocks:
        return _by_document(tokens, ends, block, most)
    return _from_the_end(tokens, block, most)


def _by_document(tokens: Tensor, ends: list[int], block: int, most: int) -> Splits:
    lengths = np.diff(ends, prepend=0)
    documents = np.split(tokens.numpy(), ends[:-1])
    rows = fingerprints.labelled(fingerprints.of_bytes(documents))
    by_position = partial(_last, np.arange(len(ends)), most)
    rule = Rule(by_position, lengths=lengths, least=block, most=most * block)
    splits = Splits()
    for name, chosen in divide({"train": rows}, rule).items():
        blocks = _blocks(torch.from_numpy(np.concatenate([documents[n] for n in chosen])), block)
        if not len(blocks):
            raise ValueError(f"the {name} split has under {block} tokens; add text, or lower block")
        splits[name] = InMemory(blocks if name == "train" else blocks[:most])
    return splits


def _from_the_end(tokens: Tensor, block: int, most: int) -> Splits:
    """Held out in one piece, since neighbouring blocks give each other away."""
    blocks = _blocks(tokens, block)
    rule = Rule(partial(_untrained_end, blocks, most), "end")
    chosen = divide({"train": fingerprints.labelled(fingerprints.of_rows(blocks))}, rule)
    return Splits({name: InMemory(_taken(blocks, each)) for name, each in chosen.items()})


def _untrained_end(blocks: Tensor, most: int) -> Indices:
    """The last blocks, less those that share tokens with any that the initial weights learned."""
    indices = _last(np.arange(len(blocks)), most)
    if not (sources := history.current().source.records):
        return indices
    # Text that is put in front shifts every block, so each offset is tried.
    first, block = len(indices["train"]) - 1, blocks.shape[1]
    windows = np.lib.stride_tricks.sliding_window_view(blocks[first:].flatten().numpy(), block)
    trained = np.concatenate([source.trained for source in sources])
    starts = np.flatnonzero(np.isin(fingerprints.of_bytes(windows), trained))
    touched = first + np.concatenate([starts, starts + block - 1]) // block
    val, test = np.array_split(np.setdiff1d(np.arange(first + 1, len(blocks)), touched), 2)
    return {"train": np.setdiff1d(np.arange(len(blocks)), [*val, *test]), "val": val, "test": test}


def _blocks(tokens: Tensor, block: int) -> Tensor:
    return tokens[: len(tokens) // block * block].view(-1, block)


def _taken(blocks: Tensor, indices: np.ndarray) -> Tensor:
    """Without a copy of the whole text, if they are in a row."""
    in_a_row = (np.diff(indices) == 1).all()
    return blocks[indices[0] : indices[-1] + 1] if in_a_row else blocks[torch.from_numpy(indices)]


def _last(order: np.ndarray, most: int) -> Indices:
    held = min(most, max(1, len(order) // 10))
    return dict(zip(SPLITS, np.split(order, [-2 * held, -held]), strict=True))
