"""A table of texts and labels, as tokens and classes."""

import json
import re
import warnings
from array import array
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any
from unicodedata import normalize

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tasks.data import fingerprints, records, text
from tasks.data.batches import InMemory
from tasks.data.holdout import Rule, divide
from tasks.data.notes import Notes
from tasks.data.splits import Splits, by_position

_NUMBER = re.compile(r"[+-]?(0|[1-9]\d{0,14})(\.\d+|,\d\d?)?([eE][+-]\d\d?)?", re.ASCII)
_NO_NUMBER = re.compile(r"n/?a|nan|null|-?inf|#.*", re.IGNORECASE)  # as R or a spreadsheet has it
_LIST = re.compile(r"""\[['"\d].*\]""", re.DOTALL)  # as a table's cell holds one
_FEW_CLASSES = 12
_CHUNK = 256  # texts that are tokenised at once
_CHARACTERS_PER_TOKEN = 100  # more than any text has, so that a huge one is cut before it costs

Pairs = list[tuple[str, str]]


class Texts(InMemory):
    """Some of the texts that lie end to end in `tokens`, each given by its start and its end.

    A batch is (the model's inputs by name, labels), padded to its longest text.
    """

    def __init__(
        self, tokens: Tensor, spans: Tensor, labels: Tensor, classes: list[str], tokenizer: Any
    ) -> None:
        super().__init__(spans, labels)
        self.tokens, self.classes = tokens, classes
        self._side = tokenizer.padding_side
        self._pad = tokenizer.pad_token_id

    @property
    def lengths(self) -> Tensor:
        return self.tensors[0].diff()

    def __getitem__(self, index: Any) -> tuple[Any, ...]:
        spans, labels = super().__getitem__(index)
        texts = [self.tokens[start:end].long() for start, end in spans.view(-1, 2).tolist()]
        ones = [torch.ones_like(each) for each in texts]
        inputs = {
            "input_ids": pad_sequence(texts, True, self._pad, self._side),
            "attention_mask": pad_sequence(ones, True, 0, self._side),
        }
        return inputs, labels.view(-1)


def read_texts(
    files: Mapping[str, Sequence[Path]], field: str, label: str, tokenizer: Any, max_length: int
) -> tuple[Splits, list[str]]:
    """The splits, whose `classes` are the labels' names in order, and the columns left unread."""
    columns = next(records.read(files["train"], (field, label))).values
    notes = Notes("rows")
    given = {split: list(_pairs(split, files[split], field, label, notes)) for split in files}
    if len(given["train"]) < 3:
        raise notes.error("give 3 or more texts with a label")
    given = {split: pairs for split, pairs in given.items() if pairs}  # as a benchmark's test set
    classes = _classes(given, label)
    numbers = {name: number for number, name in enumerate(classes)}
    rows, encoded = {}, {}
    for split, pairs in given.items():
        texts, labels = [each for each, _ in pairs], [numbers[name] for _, name in pairs]
        # Copies share a split, and many tokenizers see no difference in case or in spaces.
        contents = fingerprints.of_bytes(_plain(each).casefold().encode() for each in texts)
        rows[split] = fingerprints.labelled(contents, labels)
        encoded[split] = (*_tokenise(texts, tokenizer, max_length), torch.tensor(labels))
    rule = Rule(lambda: by_position(given), each_class=True)
    splits = Splits()
    for split, indices in divide(rows, rule, classes).items():
        tokens, spans, targets = encoded.get(split, encoded["train"])
        splits[split] = Texts(tokens, spans[indices], targets[indices], classes, tokenizer)
    notes.warn()
    return splits, [name for name in columns if name.strip() and name not in (field, label)]


def _pairs(
    split: str, paths: Sequence[Path], field: str, label: str, notes: Notes
) -> Iterator[tuple[str, str]]:
    for number, record in enumerate(records.read(paths, (field, label))):
        if not number and field not in record.values:
            raise record.lacks(field, "task.field")
        if not number and label not in record.values and split != "test":
            raise record.lacks(label, "task.label")
        where, written = record.where, record.values.get(field)
        if isinstance(written, list | dict):
            raise ValueError(f"{where} has {json.dumps(written):.40} for {field!r}; give a string")
        written = "" if written is None else text.whole_characters(where, str(written)).strip()
        if not (name := _name(where, record.values.get(label))):
            notes.add("have no label, and are left out", where)
        elif not written:
            notes.add("have no text, and are left out", where)
        else:
            yield written, name


def _name(where: str, label: Any) -> str:
    """A number has one name, however it is written."""
    if isinstance(label, list | dict) or _LIST.fullmatch(str(label)):
        raise ValueError(f"{where} has the label {json.dumps(label):.40}; give each text one label")
    if label is None or label != label:  # the second is NaN
        return ""
    name = _plain(text.whole_characters(where, str(label)))
    if not _NUMBER.fullmatch(name):
        return name
    if not (number := float(name.replace(",", "."))).is_integer():
        problem = f"{where} has the label {name}, which is an amount or several classes"
        raise ValueError(f"{problem}; give each text one whole number or name")
    return str(int(number))


def _plain(written: str) -> str:
    return " ".join(normalize("NFKC", written).split())


def _classes(given: Mapping[str, Pairs], label: str) -> list[str]:
    names = sorted({name for pairs in given.values() for _, name in pairs})
    _check_spellings(names)
    trained, rows = Counter(name for _, name in given["train"]), len(given["train"])
    if len(trained) < 2:
        raise ValueError(f"every text to train on has the label {min(trained)!r}; give 2 or more")
    if len(trained) > max(rows / 2, _FEW_CLASSES):
        problem = f"the column {label!r} has {len(trained):,} values in {rows:,} rows"
        raise ValueError(f"{problem}; set task.label to the column of classes")
    if rare := [repr(name) for name in names if trained[name] < 3]:
        problem = f"under 3 texts to train on have the label {' or '.join(rare[:4])}"
        warnings.warn(f"{problem}; look for a slip or a row of totals, or add texts", stacklevel=1)
    return sorted(names, key=float) if all(map(_NUMBER.fullmatch, names)) else names


def _check_spellings(names: list[str]) -> None:
    spellings: dict[str, str] = {}
    for name in names:
        if (other := spellings.setdefault(name.casefold().rstrip(".").lstrip("0"), name)) != name:
            raise ValueError(f"the labels {other!r} and {name!r} are nearly the same; use one")
    words = [name for name in names if not _NUMBER.fullmatch(name)]
    if words and len(words) < len(names) and all(map(_NO_NUMBER.fullmatch, words)):
        raise ValueError(f"the labels are numbers but for {words[0]!r}; fill or empty those cells")


def _tokenise(texts: list[str], tokenizer: Any, max_length: int) -> tuple[Tensor, Tensor]:
    """The tokens as int32, and each text's start and end."""
    tokens, ends, remaining = array("i"), [0], iter(texts)
    while chunk := [
        each[: _CHARACTERS_PER_TOKEN * max_length] for each in islice(remaining, _CHUNK)
    ]:
        for ids in tokenizer(chunk, truncation=True, max_length=max_length)["input_ids"]:
            tokens.extend(ids or [tokenizer.pad_token_id])
            ends.append(len(tokens))
    spans = np.stack([ends[:-1], ends[1:]], 1)
    return torch.frombuffer(tokens, dtype=torch.int32), torch.from_numpy(spans)
