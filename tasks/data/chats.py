"""Chats, and prompts with completions, as a dataset of tokens of which the replies are learned."""

from array import array
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

from tasks.data import conversations, fingerprints, replies
from tasks.data.batches import InMemory
from tasks.data.conversations import Chat, Completion
from tasks.data.notes import Notes
from tasks.data.records import Record
from tasks.data.templates import Templates

IGNORED = -100  # by cross-entropy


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

    def subset(self, indices: Tensor) -> "Chats":
        return Chats(self.tokens, self.learned, self.spans[indices])


class ChatReader:
    """Tokenises the records of one split after another.

    Args:
        field: the key of each record's chat, or None for the usual ones.
        as_before: whether to read them as a run of format 3 or older did.
    """

    def __init__(
        self, templates: Templates, field: str | None, max_length: int, as_before: bool = False
    ) -> None:
        self._templates, self._field = templates, field
        self._max_length, self._as_before = max_length, as_before
        self._notes = Notes("chats")

    def read(self, records: Iterable[Record], fewest: int) -> tuple[Chats, np.ndarray]:
        """The chats, and each one's row for the run's record."""
        tokens, learned, spans = array("i"), array("b"), array("q")
        contents, places, count = [], [], 0
        for record in tqdm(records, "Tokenising", unit=" chats", delay=3, disable=None):
            chat = self._chat(record)
            sequences = self._cut(list(self._sequences(chat)), record.where)
            for ids, marks in sequences:
                spans.extend([len(tokens), len(tokens) + len(ids)])
                tokens.extend(ids)
                learned.extend(marks)
                contents.append(fingerprints.of_bytes([chat.identity, repr((ids, marks)).encode()]))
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
        return chats, fingerprints.labelled(identities, labels, places)

    def warn(self) -> None:
        """Of all that was left out or cut."""
        self._notes.warn()

    def _chat(self, record: Record) -> Chat | Completion:
        if not (keys := conversations.keys_of(record, self._field)):
            raise record.lacks(self._field or "messages", "task.field")
        if self._as_before:
            return conversations.read_as_before(record, keys[0])
        return conversations.read(record, keys, self._notes)

    def _sequences(self, chat: Chat | Completion) -> Iterator[replies.Sequence]:
        if isinstance(chat, Completion):
            yield replies.of_completion(chat, self._templates.tokenizer)
        elif self._as_before:
            yield replies.of_chat_as_before(chat, self._templates.as_before(chat))
        else:
            yield from replies.of_chat(chat, self._templates.marked(chat), self._notes)

    def _cut(self, sequences: list[replies.Sequence], where: str) -> list[replies.Sequence]:
        most, limit = self._max_length, f"task.max_length={self._max_length}"
        cut = [replies.Sequence(ids[:most], marks[:most]) for ids, marks in sequences]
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
