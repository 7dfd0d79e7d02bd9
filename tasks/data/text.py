"""Reading text and JSON Lines files as editors really save them."""

import json
import re
from pathlib import Path

_JSON_LINES = (".jsonl", ".ndjson", ".json")


def read_documents(file: str, field: str) -> list[str]:
    """A text file is one document, less its blank lines. JSON Lines has one on each line."""
    path = Path(file).expanduser()
    if not path.is_file():
        raise ValueError(f"{path} is no file; set task.root to a text or JSON Lines file")
    # Not splitlines(): it also cuts at characters that JSON strings may hold.
    numbered = enumerate(re.split(r"\r\n|\r|\n", _decode(path)), start=1)
    lines = [(n, line) for n, raw in numbered if (line := raw.lstrip("\ufeff")).strip()]
    documents = ["\n".join(line for _, line in lines)]
    if path.suffix.lower() in _JSON_LINES or (lines and _is_record(lines[0][1], field)):
        documents = [_field(f"{path}, line {n}", line, field) for n, line in lines]
    if not any(documents):
        raise ValueError(f"{path} is empty; give a file with text in it")
    return list(filter(None, documents))


def python_reference() -> list[str]:
    from pydoc_data.topics import topics

    # Topics repeat each other's paragraphs, which would put training text in the test split.
    paragraphs = (paragraph for topic in topics.values() for paragraph in topic.split("\n\n"))
    return ["\n".join(dict.fromkeys(" ".join(paragraph.split()) for paragraph in paragraphs))]


def _decode(path: Path) -> str:
    content = path.read_bytes()
    try:
        decoded = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line} is not UTF-8; save the file as UTF-8") from None
    if "\0" in decoded:
        raise ValueError(f"{path} is not UTF-8 text; save the file as UTF-8")
    return decoded


def _is_record(line: str, field: str) -> bool:
    try:
        return line.lstrip().startswith("{") and field in json.loads(line)
    except ValueError:
        return False


def _field(where: str, line: str, field: str) -> str:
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
    if not isinstance(record[field], str):
        raise ValueError(
            f"{where} has {json.dumps(record[field]):.40} for {field!r}; give a string"
        )
    return record[field]
