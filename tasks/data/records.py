"""The records of JSON Lines, JSON, CSV and Parquet files, and of folders that `datasets` saved."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from tasks.data import split_files, text
from tasks.extras import require

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")

_TABLE_SUFFIXES = (".csv", ".tsv")
_STARTS_AS_JSON = re.compile(r'\s*(\[\s*)*\{\s*"')
_STARTS_AS_A_RECORD = re.compile(r"""\{["']\w+["']\s*:""")
_SEPARATORS = ",;\t|"
_MOST_TITLE_LINES = 20
_CHUNK = 1000  # records


class Record(NamedTuple):
    where: str
    """Its place, for messages."""
    values: dict[str, Any]

    def lacks(self, key: str, setting: str) -> ValueError:
        fix = f"add it, or set {setting} to one of {[*self.values]}"
        return ValueError(f"{self.where} has no {key!r}; {fix}")


def read(paths: Iterable[Path], keys: Collection[str]) -> Iterator[Record]:
    """`keys` are those that may be asked for. They are found in any letter case."""
    spelling = {_folded(key): key for key in keys}
    for path in paths:
        if path.is_dir() or path.suffix.lower() == ".parquet":
            records = _of_arrow(path, spelling)
        else:
            records = _of_json(path) if is_json(path) else _of_table(path, spelling)
        if (first := next(records, None)) is None:
            raise ValueError(f"{path} is empty; give a file with data in it")
        for where, values in chain([first], records):
            named = {spelling.get(_folded(key), key): value for key, value in values.items()}
            yield Record(where, named | {key: values[key] for key in keys if key in values})


def has_records(path: Path, headers: Collection[Collection[str]]) -> bool:
    """Under any name, a file does if it is JSON, or a table with one of these sets of columns."""
    if path.is_dir() or path.suffix.lower() in (".parquet", *_TABLE_SUFFIXES) or is_json(path):
        return True
    if (found := _header(path, {_folded(key) for keys in headers for key in keys})) is None:
        return False
    start, separator, names = found
    if not any({*map(_folded, names)} >= {*map(_folded, header)} for header in headers):
        return False
    # A line of prose may have such words too, but the lines below it then have other shapes.
    rows = list(islice(_split(path, start + 1, separator), _CHUNK))
    if len(names) == 1:
        return bool(rows) and "".join(rows[0]).startswith("[{")
    return sum(len(row) == len(names) for row in rows) > 0.9 * len(rows)


def is_json(path: Path) -> bool:
    """Also if it is only meant to be, so that it is refused and not learned as a text."""
    if path.suffix.lower() in JSON_SUFFIXES:
        return True
    start = [line[:100] for _, line in islice(text.lines(path), 4)]
    if _STARTS_AS_JSON.match("".join(start)):
        return True
    records = [line for line in start if _STARTS_AS_A_RECORD.match(line)]
    return len(records) > 1 and path.suffix.lower() not in _TABLE_SUFFIXES  # whose cells may be so


def _folded(key: str) -> str:
    return key.strip().casefold()


def _of_json(path: Path) -> Iterator[Record]:
    """Each record is parsed alone. As a table, it would get the others' keys and number types."""
    for where, value in _json_values(path):
        if isinstance(value, list):  # a chat without a key
            value = {"messages": value}
        if not isinstance(value, dict):
            raise ValueError(f'{where} is no object; write each record as {{"text": "..."}}')
        if value and all(isinstance(cell, dict) and "0" in cell for cell in value.values()):
            raise ValueError(f"{path} has columns, and no records; save it with orient='records'")
        yield Record(where, value)


def _json_values(path: Path) -> Iterator[tuple[str, Any]]:
    start = [line.strip() for _, line in islice(text.lines(path), 2)]
    if not start:
        return
    if start[0].endswith(("}", "]")) and (len(start) > 1 or start[0].startswith("{")):
        for number, line in text.lines(path):
            yield f"{path}, line {number}", _parsed(path, line, number)
        return
    whole = _parsed(path, "\n".join(line for _, line in text.lines(path, blank=True)), 1)
    for number, value in enumerate(whole if isinstance(whole, list) else [whole], start=1):
        yield f"{path}, record {number}", value


def _parsed(path: Path, written: str, line: int) -> Any:
    try:
        return json.loads(written)
    except (ValueError, RecursionError) as error:
        line, cause = line + getattr(error, "lineno", 1) - 1, getattr(error, "msg", error)
        fix = "write one object on each line, or one array of objects"
        raise ValueError(f"{path}, line {line} is not JSON ({cause}); {fix}") from None


def _of_table(path: Path, keys: Collection[str]) -> Iterator[Record]:
    pandas = require("pandas", extra="language")
    if (header := _header(path, keys)) is None:
        return
    start, separator, names = header
    if twice := [key for key in keys if [*map(_folded, names)].count(key) > 1]:
        raise ValueError(f"{path} has two columns called {twice[0]!r}; rename one")
    lines = _Lines(path, start)
    quoting = csv.QUOTE_NONE if _is_unquoted(path, start, separator) else csv.QUOTE_MINIMAL
    # Only this engine refuses a quote that ends inside a cell.
    options = {"engine": "python", "dtype": object, "na_filter": False, "skip_blank_lines": False}
    try:
        chunks = pandas.read_csv(
            lines, sep=separator, quoting=quoting, header=None, chunksize=_CHUNK, **options
        )
        rows = (row for chunk in chunks for row in chunk.itertuples(index=False, name=None))
        for number, row in enumerate(rows, start):
            cells = [cell if isinstance(cell, str) else "" for cell in row]
            # Files that were joined repeat their header.
            if any(map(str.strip, cells)) and cells != names:
                yield Record(f"{path}, row {number}", dict(zip(names, cells, strict=True)))
    except (pandas.errors.ParserError, csv.Error) as error:
        wide = re.search(r"Expected (\d+) fields in line (\d+), saw (\d+)", str(error))
        if wide:
            problem = f"row {start + int(wide[2]) - 1} has {wide[3]} cells for {wide[1]} columns"
        else:
            problem = f"line {lines.number} or one before it has a stray quote"
        fix = f'put a text that has {separator!r} or " between quotes, and write each " in it twice'
        raise ValueError(f"{path}, {problem}; {fix}") from None


def _header(path: Path, keys: Collection[str]) -> tuple[int, str, list[str]] | None:
    """The number, separator and cells of the first line that names the most keys."""
    csv.field_size_limit(split_files.MAX_BYTES)  # for every reader from here on, pandas' too
    candidates = [
        (number, separator, _cells(line, separator))
        for number, line in islice(text.lines(path), _MOST_TITLE_LINES)
        for separator in _SEPARATORS
    ]
    if not candidates:
        return None

    def rank(candidate: tuple[int, str, list[str]]) -> tuple[int, ...]:
        number, _, cells = candidate
        return len({*map(_folded, cells)} & {*keys}), sum(map(bool, cells)) > 1, -number, len(cells)

    return max(candidates, key=rank)


def _is_unquoted(path: Path, start: int, separator: str) -> bool:
    """A TSV often is. Read with quoting, it then fails, or its cells take in whole rows."""
    if separator != "\t":
        return False
    rows, takes_in_rows = _split(path, start, separator, strict=True), False
    try:
        tabs = len(next(rows)) - 1
        for row in rows:
            if len(lines := "\t".join(row).split("\n")) == 1:
                continue
            if any(line.count("\t") != tabs or line.startswith("\t") for line in lines):
                return False  # a text of several lines, which only quoting allows
            takes_in_rows = True
    except csv.Error:
        return True
    # The shape fits both ways, so a doubled quote decides.
    return takes_in_rows and not any('""' in line for _, line in text.lines(path))


def _split(path: Path, start: int, separator: str, strict: bool = False) -> Iterator[list[str]]:
    """The rows from this line on, to tell a file's kind by."""
    lines = (line + "\n" for number, line in text.lines(path) if number >= start)
    return csv.reader(lines, delimiter=separator, strict=strict)


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line[:10_000]], delimiter=separator), [])


class _Lines(io.TextIOBase):
    """A file from its header on, which knows how far pandas has read it."""

    def __init__(self, path: Path, start: int) -> None:
        self._lines, self.number = islice(text.lines(path, blank=True), start - 1, None), 0

    def readline(self, _: int = -1) -> str:  # type: ignore[override]
        if (found := next(self._lines, None)) is None:
            return ""
        self.number, line = found
        return line + "\n"


def _of_arrow(path: Path, keys: Collection[str]) -> Iterator[Record]:
    from pyarrow import ArrowException

    try:
        rows = (row for part in _datasets(path) for row in _rows(part, keys))
        for number, values in enumerate(rows, start=1):
            yield Record(f"{path}, row {number}", values)
    except (ArrowException, OSError, json.JSONDecodeError) as error:
        cause = str(error).splitlines()[0]
        raise ValueError(f"{path} is damaged ({cause:.120}); save it again") from None


def _datasets(path: Path) -> Iterator[Any]:
    datasets = require("datasets", extra="language")
    if path.is_dir():
        yield datasets.load_from_disk(str(path.resolve()))
        return
    from pyarrow import Table, parquet

    # In batches, since `load_dataset` would leave a copy in its cache.
    with parquet.ParquetFile(path) as file:
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        split_files.check_size(path, sum(group.total_byte_size for group in groups))
        for batch in file.iter_batches(_CHUNK):
            yield datasets.Dataset(Table.from_batches([batch]), fingerprint="unused")


def _rows(dataset: Any, keys: Collection[str]) -> Iterator[dict[str, Any]]:
    """Other columns are only named, since one may need a decoder, as pictures do."""
    wanted = [name for name in dataset.column_names if _folded(name) in keys]
    others = dict.fromkeys(name for name in dataset.column_names if name not in wanted)
    features = dataset.features
    for row in dataset.with_format(None, columns=wanted):
        yield others | {name: _as_written(value, features[name]) for name, value in row.items()}


def _as_written(value: Any, feature: Any) -> Any:
    """Arrow gives each object the keys of all the others, as nulls, and numbers a class."""
    if isinstance(value, dict) and isinstance(feature, Mapping):
        return {key: _as_written(v, feature[key]) for key, v in value.items() if v is not None}
    if isinstance(value, list) and hasattr(feature, "feature"):
        return [_as_written(item, feature.feature) for item in value]
    if hasattr(feature, "int2str"):
        return feature.int2str(value) if value is not None and value >= 0 else None
    return value
