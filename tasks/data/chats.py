"""Chats, and prompts with completions, as a dataset of tokens of which the replies are learned."""

import warnings
from array import array
from collections.abc import Iterable
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

from tasks import history
from tasks.data import conversations, fingerprints, replies
from tasks.data.batches import IGNORED, InMemory
from tasks.data.conversations import PAIR_KEYS, Chat, Completion
from tasks.data.notes import Notes
from tasks.data.older_identities import Aliases
from tasks.data.records import Record
from tasks.data.replies import Encoded
from tasks.data.templates import Templates


class Chats(InMemory):
    """Some of the chats that lie end to end in `tokens`, each given by its start and its end.

    A batch is (tokens, labels), padded on the right, where a causal model never looks.
    """

    def __init__(self, tokens: Tensor, learned: Tensor, spans: Tensor) -> None:
        super().__init__(spans)
        self.tokens, self.learned, self.spans = tokens, learned, spans

    def __getitem__(self, index: Any) -> tuple[Tensor, ...]:
        parts = [slice(*span) for span in self.spans[index].view(-1, 2).tolist()]
        tokens, learned = (
            pad_sequence([values[part] for part in parts], batch_first=True)
            for values in (self.tokens, self.learned)
        )
        return tokens, tokens.where(learned, IGNORED)

    def first_reply(self, tokenizer: Any) -> str:
        tokens, labels = self[0]
        return str(tokenizer.decode(tokens[labels != IGNORED].tolist()))

    def subset(self, indices: Tensor) -> "Chats":
        return Chats(self.tokens, self.learned, self.spans[indices])


class Read(NamedTuple):
    chats: Chats
    rows: np.ndarray
    """Each one's, for the run's record."""
    groups: np.ndarray | None
    """The hash of the longest chat that begins with each, which would give its replies away."""


class ChatReader:
    """Tokenises the records of one split after another.

    Args:
        field: the key of each record's chat, or None for the usual ones.
    """

    def __init__(self, templates: Templates, field: str | None, max_length: int) -> None:
        self._templates, self._field, self._max_length = templates, field, max_length
        self._notes = Notes("chats")
        self._first: dict[type, str] = {}
        self._longest: dict[int, tuple[int, int]] = {}
        """For the hash of each beginning, the length and the hash of its longest chat."""
        past = history.current()
        self._has_aliases = past.older_chat_hashes
        self._aliases = Aliases([*past.records, *past.source.records] if self._has_aliases else [])

    def read(self, records: Iterable[Record], fewest: int) -> Read:
        tokens, learned, spans = array("i"), array("b"), array("q")
        contents, places, count = [], [], 0
        for record in tqdm(records, "Tokenising", unit=" chats", delay=3, disable=None):
            identity, whole = self._encoded(record)
            sequences = self._cut(whole, record.where)
            for ids, marks in sequences:
                spans.extend([len(tokens), len(tokens) + len(ids)])
                tokens.extend(ids)
                learned.extend(marks)
                contents.append(fingerprints.of_bytes([identity, repr((ids, marks)).encode()]))
                places.append(count)
            count += bool(sequences)
        if count < fewest:
            raise self._notes.error(f"give {fewest} or more chats to learn from")
        chats = Chats(
            torch.frombuffer(tokens, dtype=torch.int32),
            torch.frombuffer(learned, dtype=torch.bool),
            torch.frombuffer(spans, dtype=torch.int64).view(-1, 2),
        )
        identities, labels = np.stack(contents, 1)
        rows = fingerprints.labelled(self._aliases.applied(identities), labels, places)
        return Read(chats, rows, self._groups(identities))

    def warn(self) -> None:
        """Of all that was left out or cut."""
        self._notes.warn()

    def _encoded(self, record: Record) -> tuple[bytes, list[Encoded]]:
        """What decides its split, and its sequences."""
        if not (keys := conversations.keys_of(record, self._field)):
            problem = f"{record.where} has the keys {[*record.values]}, and no chat like the first"
            raise ValueError(f"{problem}; mend it or remove it")
        chat = conversations.read(record, keys, self._notes)
        self._first.setdefault(type(chat), record.where)
        if len(self._first) > 1:
            raise ValueError(
                f"{self._first[Chat]} would get the chat template, and {self._first[Completion]} "
                "would not; give every prompt and completion a system, which may be empty"
            )
        if isinstance(chat, Completion):
            return chat.identity, [replies.of_completion(chat, self._templates.tokenizer)]
        identity = chat.identity
        self._add_beginnings(chat, identity)
        if self._has_aliases and keys != PAIR_KEYS:
            self._aliases.add(identity, record.values[keys[0]])
        return identity, list(replies.of_chat(chat, self._templates.marked(chat), self._notes))

    def _add_beginnings(self, chat: Chat, identity: bytes) -> None:
        identities = chain([identity], (each.identity for each in chat.beginnings))
        whole, *hashes = fingerprints.of_bytes(identities).tolist()
        beginnings = set(hashes) - {whole}
        for each in beginnings:
            self._longest[each] = max(self._longest.get(each, (0, 0)), (len(beginnings), whole))

    def _groups(self, identities: np.ndarray) -> np.ndarray | None:
        longest = [self._longest.get(each, (0, each))[1] for each in identities.tolist()]
        if not self._has_aliases:
            return np.array(longest, np.uint64)
        if longest != identities.tolist():  # regrouped, they would score what was trained on
            warnings.warn(
                "some chats begin with others, and the initial weights come from a run that split "
                "those apart, so the scores may be too good; score on new chats, as val and test",
                stacklevel=1,
            )
        return None

    def _cut(self, sequences: list[Encoded], where: str) -> list[Encoded]:
        most, limit = self._max_length, f"task.max_length={self._max_length}"
        cut = [Encoded(ids[:most], marks[:most]) for ids, marks in sequences]
        kept = [sequence for sequence in cut if any(sequence.learned[1:])]
        if not any(any(marks[1:]) for _, marks in sequences):
            self._notes.add("have no reply to learn, and are left out", where)
        elif not kept:
            self._notes.add(f"reach {limit} before any reply, and are left out", where)
        elif cut != sequences:
            self._notes.add(f"are cut at {limit} tokens", where)
        if len(kept) > 1:
            self._notes.add("count as several, since the template rewrites earlier replies", where)
        return kept
