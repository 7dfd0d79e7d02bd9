import codecs
import json

import pytest

from tasks.data import split_files
from tasks.data.corpus import Corpus


def read(file):
    return ["".join(document) for document in Corpus(file, None).documents("train")]


@pytest.mark.parametrize("ending", [".txt", ".jsonl"])
@pytest.mark.parametrize(
    "save",
    [
        lambda s: s.encode(),
        lambda s: codecs.BOM_UTF8 + s.encode(),
        lambda s: s.replace("\n", "\r\n").encode(),
        lambda s: ("\n" + s.replace("\n", "\n \n\n")).encode(),
        lambda s: s.rstrip().encode("utf-16"),
    ],
)
def test_text_as_editors_save_it(tmp_path, ending, save):
    lines = ["déjà vu", "one\u2028line"]
    written = (
        lines if ending == ".txt" else [json.dumps({"text": s}, ensure_ascii=False) for s in lines]
    )
    (file := tmp_path / f"data{ending}").write_bytes(save("\n".join(written) + "\n"))
    assert read(file) == (["\n".join(lines)] if ending == ".txt" else lines)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"text": "a"}\n\n{"text": ', "line 3 is not JSON"),
        (b'{"body": "a"}', "body.*task.field"),
        (b"\n\xe9", "line 2 is not UTF-8"),
        (b'{"text": "a"}\n{"text": "cut \\ud83d"}', r"line 2 has .\\ud83d., which is half"),
        ("a".encode("utf-16") + b"\x00\xd8b\x00", "not UTF-8"),
        (b"", "empty"),
        (b'{"text": ""}', "empty"),
    ],
)
def test_bad_text(tmp_path, content, message):
    (tmp_path / "data.jsonl").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read(tmp_path / "data.jsonl")


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "big.txt").open("wb") as file:
        file.truncate(split_files.MAX_BYTES + 10**8)
    with pytest.raises(ValueError, match=r"2\.1 GB, and the limit is 2 GB"):
        read(tmp_path / "big.txt")
