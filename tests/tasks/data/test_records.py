"""The same data in each format, as the library that people use for it writes it."""

import json
from pathlib import Path

import datasets
import pandas as pd
import pytest

from tasks.data import records, split_files
from tasks.data.corpus import Corpus
from tasks.language import Language
from tests.helpers import chat
from tests.tasks.data.chatting import calling, learned, trls, user

CHATS = [{"messages": chat(f"{n}, twice", f'é "{2 * n}"')} for n in range(40)]
PAIRS = [{"prompt": f"{n}, twice: ", "completion": f"{2 * n}\nor so"} for n in range(40)]
TEXTS = [{"text": f"{n} and one;\nthat is {n + 1}."} for n in range(40)]


def lines(rows, path):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


WRITERS = {
    "lines.txt": lines,
    "lines.json": lines,
    "array.json": lambda rows, path: path.write_text(json.dumps(rows)),
    "pretty.txt": lambda rows, path: path.write_text(json.dumps(rows, indent=2)),
    "pandas.csv": lambda rows, path: pd.DataFrame(rows).to_csv(path),
    "pandas.tsv": lambda rows, path: pd.DataFrame(rows).to_csv(path, sep="\t", index=False),
    "table.txt": lambda rows, path: pd.DataFrame(rows).to_csv(path, sep="\t", encoding="utf-16"),
    "pandas.parquet": lambda rows, path: pd.DataFrame(rows).to_parquet(path),
    "datasets.csv": lambda rows, path: datasets.Dataset.from_list(rows).to_csv(path),
    "datasets.parquet": lambda rows, path: datasets.Dataset.from_list(rows).to_parquet(path),
    "saved": lambda rows, path: datasets.Dataset.from_list(rows).save_to_disk(path),
}


@pytest.mark.parametrize("rows", [CHATS, PAIRS, TEXTS], ids=["chats", "pairs", "texts"])
def test_each_format_gives_the_same_tokens_and_splits(tiny_lm, tmp_path, rows):
    lines(rows, tmp_path / "clean.jsonl")
    clean = Language(str(tiny_lm), tmp_path / "clean.jsonl")
    for name, write in WRITERS.items():
        write(rows, tmp_path / name)
        task = Language(str(tiny_lm), tmp_path / name)
        assert task.digest == clean.digest, name
        assert task.splits["test"].tensors[0].equal(clean.splits["test"].tensors[0]), name


@pytest.mark.parametrize(
    "start",
    [
        "Conversation\nText, he said, is all.",
        "Notes\nA page has images, text, and tables.\nIt was long, dull, and grey.",
        "Story\nMessages, messages, messages!\nThen he ate, slept, and woke.",
        "# Slang\n| Text | Meaning |\n|---|---|\n| brb | back soon |",
    ],
)
def test_prose_that_begins_like_a_table_is_text(tmp_path, start):
    (file := tmp_path / "a.txt").write_text(f"{start}\nSo it goes on, and on.\nThe end.")
    assert ["".join(each) for each in Corpus(file, None).documents("train")] == [file.read_text()]


@pytest.mark.parametrize("columns", [["text", "id"], ["id", "text"], ["meta", "text", "id"]])
@pytest.mark.parametrize("odd", ["Nice\n", 'He said\n"no"', "def f():\n\treturn 1", "a\n\nb\tc"])
def test_a_tsv_from_pandas_reads_back(tmp_path, columns, odd):
    texts = ['so "good"', odd, "plain"]
    table = pd.DataFrame({"text": texts, "id": 1, "meta": [{"from": "web"}] * 3})
    table[columns].to_csv(file := tmp_path / "a.tsv", sep="\t", index=False)
    assert [record.values["text"] for record in records.read([file], ["text"])] == texts


def test_two_stray_quotes_in_a_tsv_do_not_join_the_rows_between_them(tmp_path):
    texts = ['"Best ever, she said', "fine", 'a screen of 15"']
    (file := tmp_path / "a.tsv").write_text("text\tid\n" + "".join(f"{t}\t1\n" for t in texts))
    assert [record.values["text"] for record in records.read([file], ["text"])] == texts


def test_a_tsv_without_quoting_keeps_its_quotes_and_its_rows(tmp_path):
    texts = ['"Best ever, she said', '"Jaws" is good', 'a screen of 15"', '"so"']
    (file := tmp_path / "a.tsv").write_text("text\tid\n" + "".join(f"{t}\t1\n" for t in texts))
    assert [record.values["text"] for record in records.read([file], ["text"])] == texts
    file.write_text(file.read_text() + "Total")
    assert [record.values["text"] for record in records.read([file], ["text"])][:-1] == texts
    pd.DataFrame({"text": [*texts, "two\nlines"]}).to_csv(file, sep="\t")
    assert [record.values["text"] for record in records.read([file], ["text"])][:-1] == texts


def test_a_table_in_a_txt_file_with_a_title_and_a_long_first_cell(tmp_path):
    table = pd.DataFrame({"prompt": ["a\n" * 99_999], "completion": ["b"]})
    (file := tmp_path / "a.txt").write_text("My pairs\n" + table.to_csv(index=False))
    assert Corpus(file, None).has_chats


def test_a_null_in_parquet_is_an_empty_cell(tmp_path):
    pd.DataFrame({"text": [None, "a"]}).to_parquet(file := tmp_path / "a.parquet")
    assert list(Corpus(file, None).documents("train")) == [["a"]]


def test_a_missing_completion_is_counted(tiny_lm, tmp_path):
    lines([*PAIRS, {"prompt": "a", "completion": None}], file := tmp_path / "pairs.jsonl")
    with pytest.warns(UserWarning, match="1 of the chats have no reply.*line 41"):
        assert "Learned of the first: '" in Language(str(tiny_lm), file).data_summary()


def test_chats_that_differ_only_in_their_weights_share_a_split(tiny_lm, tmp_path):
    twice = [chat(str(n), "a", "b", "c") for n in range(60) for _ in range(2)]
    for messages in twice[::2]:
        messages[1]["weight"] = 0
    lines(twice, file := tmp_path / "chats.jsonl")
    train, _, test = (
        {tuple(split[n][0][0].tolist()) for n in range(len(split))}
        for split in Language(str(tiny_lm), file).splits.values()
    )
    assert test and not train & test


def test_prompts_get_the_template_all_or_none(tiny_lm, tmp_path):
    rows = [PAIRS[0] | {"system": "s"}, *PAIRS[1:]]
    lines(rows, file := tmp_path / "pairs.jsonl")
    with pytest.raises(ValueError, match=r"line 1 would get the chat template.*line 2 would not"):
        Language(str(tiny_lm), file)
    pd.DataFrame(rows).to_csv(file := tmp_path / "pairs.csv")
    assert "chats" in Language(str(tiny_lm), file).data_summary()


def test_other_keys_are_named(tiny_lm, tmp_path):
    lines([*CHATS, CHATS[0] | {"weight": 2}], file := tmp_path / "chats.jsonl")
    assert "not read: 'weight'" in Language(str(tiny_lm), file).data_summary()
    lines([{"instruction": "a", "output": "b"}], file)
    with pytest.raises(ValueError, match="name them prompt and completion"):
        Language(str(tiny_lm), file)
    lines([*TEXTS, *CHATS], file)
    with pytest.raises(ValueError, match="line 41 is a chat, among plain texts"):
        Language(str(tiny_lm), file)


def test_a_call_does_not_get_the_other_calls_arguments_from_arrow(tmp_path):
    calls = [{"function": {"name": "f", "arguments": {key: 1}}} for key in "ab"]
    rows = [
        {"messages": [user("a"), calling() | {"content": "", "tool_calls": [c]}]} for c in calls
    ]
    datasets.Dataset.from_list(rows).to_parquet(file := tmp_path / "calls.parquet")
    assert [record.values for record in records.read([file], ["messages"])] == rows
    datasets.Dataset.from_list(rows).to_json(tmp_path / "calls.jsonl")
    datasets.Dataset.from_list(rows).to_csv(tmp_path / "calls.csv")
    for name in ("calls.jsonl", "calls.csv"):
        first = next(records.read([tmp_path / name], ["messages"]))
        assert '"arguments": {"a": 1}}' in learned(trls("qwen2_5"), first.values)[0]


@pytest.mark.parametrize("rows", [CHATS, TEXTS], ids=["chats", "texts"])
def test_given_splits_are_used_whole(tiny_lm, tmp_path, rows):
    parts = {"train": rows[:30], "validation": rows[30:36], "test": rows[36:]}
    split = datasets.DatasetDict({k: datasets.Dataset.from_list(v) for k, v in parts.items()})
    split.save_to_disk(tmp_path / "saved")
    (hub := tmp_path / "hub" / "data").mkdir(parents=True)
    for name, part in split.items():
        for n in (0, 1):
            part.shard(2, n).to_parquet(hub / f"{name}-0000{n}-of-00002.parquet")
    tasks = [Language(str(tiny_lm), tmp_path / name, eval_blocks=1) for name in ("saved", "hub")]
    sizes = [len(dataset) for dataset in tasks[0].splits.values()]
    assert tasks[0].digest == tasks[1].digest
    assert sizes == ([30, 6, 4] if rows is CHATS else [10, 2, 1])


def test_a_missing_split_comes_from_the_training_text(tiny_lm, tmp_path):
    (tmp_path / "train.txt").write_text("".join(f"{n:07}\n" for n in range(160)))
    (tmp_path / "Test.txt").write_text("".join(f"{n:07}\n" for n in range(200, 240)))
    (tmp_path / "more.txt").write_text("a")
    with pytest.warns(UserWarning, match="also has more.txt, which is not read"):
        task = Language(str(tiny_lm), tmp_path)
    assert task.data_summary() == "18 train, 2 val, 5 test samples"


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["reviews.csv"], "no file called train.*reviews.csv"),
        (["train.csv", "train.jsonl"], "train.csv and train.jsonl for the train split"),
        (["train.csv", "test.csv.gz"], "test.csv.gz cannot be read as it is; unpack it"),
        (["train.csv", "data/train.csv"], "for the train split; keep one"),
        (["train/a.csv", "train.csv"], "for the train split; keep one"),
        (["train-00000-of-00003.csv"], "has 1 of the 3 shards"),
        (["train.csv", "val.csv", "validation.csv"], "for the val split; keep one"),
    ],
)
def test_a_folder_whose_splits_cannot_be_told(tmp_path, names, message):
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    with pytest.raises(ValueError, match=message):
        split_files.find(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.parquet", "not at all", "is damaged"),
        ("a.xlsx", "", "save its sheet as CSV"),
        ("a.csv", "text,id\na,1\nb, c,2\n", "row 3 has 3 cells for 2 columns"),
        ("a.csv", 'text,id\na,1\n"b" c,2\n', "line 3 or one before it has a stray quote"),
        ("a.csv", 'text,id\n"a,1\nb,2\n', "stray quote"),
        ("a.csv", "text,Text\na,b\n", "two columns called 'text'"),
        ("a.txt", f"# chats\n{json.dumps(CHATS[0])}\n{json.dumps(CHATS[1])}", "line 1 is not JSON"),
        ("a.txt", f"{CHATS[0]}\n{CHATS[1]}", "line 1 is not JSON"),
        ("a.jsonl", json.dumps({"text": json.dumps(CHATS[0])}), "write a chat as"),
        ("a.csv", "text\n", "is empty"),
        ("a.csv", "Reviews,\nbody,id\na,1", r"has the keys \['body', 'id'\]"),
        ("a.json", '{"text": {"0": "a"}}', "orient='records'"),
        ("a.json", '[\n{"text": "a"},\n{"text": }\n]', "line 3 is not JSON"),
    ],
)
def test_a_bad_file(tiny_lm, tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(ValueError, match=message):
        Language(str(tiny_lm), tmp_path / name)
