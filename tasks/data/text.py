"""Text files as editors really save them, a line at a time."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

_SURROGATE = re.compile("[\ud800-\udfff]")

Document = Iterable[str]
"""A text, as strings that follow each other with nothing between them."""


def document(path: Path) -> Document:
    """The whole file, less its blank lines."""
    for count, (_, line) in enumerate(lines(path)):
        yield "\n" + line if count else line


def lines(path: Path, blank: bool = False) -> Iterator[tuple[int, str]]:
    """With their numbers, and without their ends."""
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
                if (line := raw.removesuffix("\n").lstrip("\ufeff")).strip() or blank:
                    yield number, line
        except UnicodeError:
            raise not_text from None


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
