"""Tokenising in pieces, with the tokens that each whole document would give.

A tokenizer needs over a hundred bytes for each character that it is given at once.
"""

from array import array
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from tasks.data.text import Document

PIECE = 1 << 15  # characters
_BATCH = 1 << 19
_CONTEXT = 256  # no token reaches further than this across a cut


class _Piece(NamedTuple):
    text: str
    repeated: int | None  # how many of its tokens the piece before had; None for a first piece
    last: bool


def tokenise(documents: Iterable[Document], tokenizer: Any) -> tuple[Tensor, list[int]]:
    """All documents' tokens as int32, and where each document ends, after its end-of-text token."""
    before, after = special_tokens(tokenizer)
    after += [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    tokens, ends = array("i"), []
    pieces = (piece for document in documents for piece in _pieces(document, tokenizer))
    with tqdm(desc="Tokenising", unit=" tokens", unit_scale=True, delay=3, disable=None) as bar:
        for batch in _batches(pieces):
            encoded = _encode(tokenizer, [piece.text for piece in batch])
            for piece, found in zip(batch, encoded, strict=True):
                tokens.extend(before + found if piece.repeated is None else found[piece.repeated :])
                if piece.last:
                    tokens.extend(after)
                    ends.append(len(tokens))
            bar.update(len(tokens) - bar.n)
    return torch.frombuffer(tokens, dtype=torch.int32) if tokens else torch.empty(0), ends


def _encode(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
    return tokenizer(texts, **options)["input_ids"]


def special_tokens(tokenizer: Any) -> tuple[list[int], list[int]]:
    """What the tokenizer puts before and after a text."""
    marked, (bare,) = tokenizer("a")["input_ids"], _encode(tokenizer, ["a"])
    start = next(n for n in range(len(marked) + 1) if marked[n : n + len(bare)] == bare)
    return marked[:start], marked[start + len(bare) :]


def _pieces(document: Document, tokenizer: Any) -> Iterator[_Piece]:
    """Each begins with the end of the one before, since many tokenizers treat a start specially."""
    text, repeated = "", None
    for part in document:
        for at in range(0, len(part), PIECE):
            text += part[at : at + PIECE]
            if len(text) > PIECE + 2 * _CONTEXT and (found := _cut(text, tokenizer)):
                cut, count = found
                yield _Piece(text[:cut], repeated, last=False)
                text, repeated = text[cut - _CONTEXT :], count
    yield _Piece(text, repeated, last=True)


def _cut(text: str, tokenizer: Any) -> tuple[int, int] | None:
    """A place near the end that no token crosses, and the count of tokens in the context before."""
    places = range(len(text) - _CONTEXT, len(text) - 2 * _CONTEXT, -1)
    for at in sorted(places, key=lambda at: not text[at].isspace()):  # between words, if it can
        left = text[at - _CONTEXT : at]
        alone, joined = _encode(tokenizer, [left, left + text[at : at + _CONTEXT]])
        if joined[: len(alone)] == alone:
            return at, len(alone)
    return None


def _batches(pieces: Iterable[_Piece]) -> Iterator[list[_Piece]]:
    batch: list[_Piece] = []
    size = 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece.text) + 16  # a short text costs more than its characters
        if size >= _BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
