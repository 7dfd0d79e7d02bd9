"""Reading text and JSON Lines files as editors really save them, a line at a time."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

MAX_BYTES = 2 * 10**9

_JSON_LINES = (".jsonl", ".ndjson", ".json")
_SURROGATE = re.compile("[\ud800-\udfff]")

Document = Iterable[str]
"""A text, as strings that follow each other with nothing between them."""


def read_documents(file: str, field: str) -> Iterator[Document]:
    """A text file is one document, less its blank lines. JSON Lines has one on each line."""
    path = _checked(file)
    lines, empty = _lines(path), ValueError(f"{path} is empty; give a file with text in it")
    if (first := next(lines, None)) is None:
        raise empty
    if path.suffix.lower() not in _JSON_LINES and not _is_record(first[1], field):
        yield chain([first[1]], ("\n" + line for _, line in lines))
        return
    texts = filter(None, (_field(f"{path}, line {n}", s, field) for n, s in chain([first], lines)))
    if (text := next(texts, None)) is None:
        raise empty
    yield from ([each] for each in chain([text], texts))


def holds_chats(file: str, field: str) -> bool:
    """Whether its first record has a list there."""
    _, line = next(_lines(_checked(file)), (0, ""))
    return _is_record(line, field) and isinstance(json.loads(line)[field], list)


def read_records(file: str, field: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each line's place, for messages, and its object, which has the field."""
    for number, line in _lines(path := _checked(file)):
        yield (where := f"{path}, line {number}"), _record(where, line, field)


def whole_characters(where: str, text: str) -> str:
    if not text.isascii() and (half := _SURROGATE.search(text)):
        raise ValueError(
            f"{where} has {json.dumps(half[0])}, which is half of a character such as an emoji; "
            "remove it, or add its other half"
        )
    return text


def python_reference() -> list[Document]:
    from pydoc_data.topics import topics

    # Topics repeat each other's paragraphs, which would put training text in the test split.
    paragraphs = (paragraph for topic in topics.values() for paragraph in topic.split("\n\n"))
    return [["\n".join(dict.fromkeys(" ".join(paragraph.split()) for paragraph in paragraphs))]]


def _checked(file: str) -> Path:
    path = Path(file).expanduser()
    if not path.is_file():
        raise ValueError(f"{path} is no file; set task.root to a text or JSON Lines file")
    if (size := path.stat().st_size) > MAX_BYTES:
        raise ValueError(
            f"{path} has {size / 1e9:.1f} GB, and the limit is {MAX_BYTES / 1e9:.0f} GB, "
            "since all its tokens are kept in memory; give a part of it"
        )
    return path


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """Those that are not blank, with their numbers."""
    with path.open("rb") as start:
        encoding = json.detect_encoding(start.read(4))
    not_text = ValueError(f"{path} is not UTF-8 text; save the file as UTF-8")
    # Bytes that are not UTF-8 become surrogates, so that the error can give their line.
    with path.open(encoding=encoding, errors="surrogateescape") as file:
        try:
            for number, raw in enumerate(file, start=1):
                if not raw.isascii() and _SURROGATE.search(raw):
                    raise ValueError(f"{path}, line {number} is not UTF-8; save the file as UTF-8")
                if "\0" in raw:
                    raise not_text
                if (line := raw.removesuffix("\n").lstrip("\ufeff")).strip():
                    yield number, line
        except UnicodeError:
            raise not_text from None


def _is_record(line: str, field: str) -> bool:
    try:
        return line.lstrip().startswith("{") and field in json.loads(line)
    except ValueError:
        return False


def _record(where: str, line: str, field: str) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except ValueError as error:
        raise ValueError(f"{where} is not JSON ({error}); write one object on each line") from None
    if not isinstance(record, dict):
        raise ValueError(f'{where} is no object; write {{"{field}": "..."}} on each line')
    if field not in record:
        raise ValueError(
            f"{where} has no {field!r}; add it, or set task.field to one of {[*record]}"
        )
    return record


def _field(where: str, line: str, field: str) -> str:
    if not isinstance(text := _record(where, line, field)[field], str):
        raise ValueError(f"{where} has {json.dumps(text):.40} for {field!r}; give a string")
    return whole_characters(where, text)
