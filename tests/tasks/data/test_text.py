import codecs
import json

import pytest

from tasks.data import text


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
    assert text.read_documents(file, "text") == (["\n".join(lines)] if ending == ".txt" else lines)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"text": "a"}\n\n{"text": ', "line 3 is not JSON"),
        (b'{"body": "a"}', "task.field.*body"),
        (b"\n\xe9", "line 2 is not UTF-8"),
        (b"", "empty"),
        (b'{"text": ""}', "empty"),
    ],
)
def test_bad_text(tmp_path, content, message):
    (tmp_path / "data.jsonl").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        text.read_documents(tmp_path / "data.jsonl", "text")
