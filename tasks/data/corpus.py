"""What the files of a language task hold: plain text, records of documents, or chats."""

import json
from collections.abc import Iterator
from pathlib import Path

from tasks.data import conversations, records, split_files, text
from tasks.data.conversations import CHAT_KEYS, FURTHER_KEYS, PAIR_KEYS
from tasks.data.records import Record

_HEADERS = (PAIR_KEYS, *([key] for key in CHAT_KEYS))


class Corpus:
    """Its first record tells its form.

    Args:
        field: the key of the text or chat in each record, or None for the usual ones.
        as_before: whether to read it as a run of format 3 or older did, which knew only JSON Lines.

    Attributes:
        files: by split.
        chat_keys: the keys that hold the first chat, or none if it has no chats.
        unread: the first record's other keys.
    """

    def __init__(self, root: str, field: str | None, as_before: bool = False) -> None:
        self.files, self._field, self._as_before = split_files.find(root), field, as_before
        self.chat_keys: tuple[str, ...] = ()
        self.unread: list[str] = []
        if self._has_records(self.files["train"][0]):
            first = next(self.records("train"))
            if not as_before or isinstance(first.values.get(str(field)), list):
                self.chat_keys = conversations.keys_of(first, field)
            used = (*self.chat_keys, *FURTHER_KEYS) if self.chat_keys else (field or "text",)
            self.unread = [key for key in first.values if key not in used and key.strip()]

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
        return records.read(paths, [*keys, *FURTHER_KEYS])

    def _has_records(self, path: Path) -> bool:
        if not self._as_before:
            return records.has_records(path, [[self._field]] if self._field else _HEADERS)
        _, line = next(text.lines(path), (0, ""))
        is_record = line.lstrip().startswith("{") and json.dumps(self._field) in line
        return is_record or path.suffix.lower() in records.JSON_SUFFIXES

    def _text(self, record: Record) -> str:
        where, key = record.where, self._field or "text"
        if key not in record.values and self._field:
            raise record.lacks(key, "task.field")
        if key not in record.values:
            raise ValueError(
                f"{where} has the keys {[*record.values]}; name them prompt and completion to "
                "learn answers, or messages for a chat, or set task.field to a plain text's key"
            )
        if not self._as_before and conversations.keys_of(record, self._field):
            raise ValueError(
                f"{where} is a chat, among plain texts; give only one of the two kinds"
            )
        if not isinstance(written := record.values[key], str):
            raise ValueError(f"{where} has {json.dumps(written):.40} for {key!r}; give a string")
        return text.whole_characters(where, written)
