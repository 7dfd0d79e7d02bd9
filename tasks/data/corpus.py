"""What the files of a language task hold: plain text, records of documents, or chats."""

import json
from collections.abc import Iterator
from pathlib import Path

from tasks.data import conversations, records, split_files, text
from tasks.data.conversations import CHAT_KEYS, FURTHER_KEYS, PAIR_KEYS
from tasks.data.records import Record

_HEADERS = (PAIR_KEYS, *([key] for key in (*CHAT_KEYS, "text")))


class Corpus:
    """Its first record tells whether it has chats.

    Args:
        field: the key of the text or chat in each record, or None for the usual ones.

    Attributes:
        files: by split.
        unread: the other keys of the records so far.
    """

    def __init__(self, root: str, field: str | None) -> None:
        self.files, self._field = split_files.find(root), field
        self.unread: set[str] = set()
        has_records = self._has_records(self.files["train"][0])
        self.has_chats = has_records and bool(self._chat_keys(next(self.records("train"))))

    def records(self, split: str) -> Iterator[Record]:
        return self._records(self.files[split])

    def documents(self, split: str) -> Iterator[text.Document]:
        """A text file is one document. A file of records has one in each."""
        for path in self.files[split]:
            if self._has_records(path):
                found: Iterator[text.Document] = (
                    [each] for each in map(self._text, self._records([path])) if each
                )
            else:
                found = iter([text.document(path)] if next(text.lines(path), None) else [])
            if (first := next(found, None)) is None:
                raise ValueError(f"{path} is empty; give a file with text in it")
            yield first
            yield from found

    def _records(self, paths: list[Path]) -> Iterator[Record]:
        keys = [self._field] if self._field else [*CHAT_KEYS, *PAIR_KEYS, "text"]
        for record in records.read(paths, [*keys, *FURTHER_KEYS]):
            chat = self._chat_keys(record)
            used = (*chat, *FURTHER_KEYS) if chat else (self._field or "text",)
            self.unread.update(key for key in record.values if key not in used and key.strip())
            yield record

    def _has_records(self, path: Path) -> bool:
        return records.has_records(path, [[self._field]] if self._field else _HEADERS)

    def _chat_keys(self, record: Record) -> tuple[str, ...]:
        return conversations.keys_of(record, self._field)

    def _text(self, record: Record) -> str:
        where, key = record.where, self._field or "text"
        if self._chat_keys(record):
            raise ValueError(
                f"{where} is a chat, among plain texts; give only one of the two kinds"
            )
        if key not in record.values and self._field:
            raise record.lacks(key, "task.field")
        if key not in record.values:
            raise ValueError(
                f"{where} has the keys {[*record.values]}; name them prompt and completion to "
                "learn answers, or messages for a chat, or set task.field to a plain text's key"
            )
        if not isinstance(written := record.values[key], str | None):
            raise ValueError(f"{where} has {json.dumps(written):.40} for {key!r}; give a string")
        return text.whole_characters(where, written or "")
