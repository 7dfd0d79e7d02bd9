"""Classifying the texts of a table."""

import json
from pathlib import Path

import datasets
import pandas as pd
import pytest
import torch
import transformers

from tasks.models import language as models
from tasks.text import TextClassification
from tests.cli import SHORT, finish, start
from tests.helpers import assert_same, save_tiny_encoder
from trainer.store.run import Run

REVIEWS = Path("encoder/reviews.csv")
TEXT = f"task=text model.name=encoder task.root={REVIEWS} optimizer.lr=0.01"


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return save_tiny_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture
def table(encoder):
    return pd.read_csv(encoder / "reviews.csv")


def read(encoder, root, **settings):
    task = TextClassification(str(encoder), root, **settings)
    return task.classes, [split[torch.arange(len(split))] for split in task.splits.values()]


def assert_pipeline_agrees(cli, run, base):
    cli(f"export {run} -o out")
    task = TextClassification(base, REVIEWS)
    inputs, labels = task.splits["test"][torch.arange(len(task.splits["test"]))]
    pipeline = transformers.pipeline("text-classification", "out", truncation=True, top_k=None)
    written = {tuple(pipeline.tokenizer(t)["input_ids"]): t for t in pd.read_csv(REVIEWS)["text"]}
    pairs = zip(*inputs.values(), strict=True)
    texts = [written[tuple(ids[mask.bool()].tolist())] for ids, mask in pairs]
    chances = [
        next(each["score"] for each in answer if each["label"] == task.classes[label])
        for answer, label in zip(pipeline(texts), labels, strict=True)
    ]
    scores = run.summary()["delivered"]["test"]
    assert -torch.tensor(chances).log().mean().item() == pytest.approx(scores["loss"], abs=1e-4)
    assert len(pipeline(["very " * 99, "odd"], batch_size=2)) == 2
    return scores


@pytest.mark.parametrize(
    ("kind", "model"),
    [
        ("Bert", "encoder"),
        ("Bert", "lora"),
        *(
            pytest.param(kind, "lora", marks=pytest.mark.slow)
            for kind in ("DistilBert", "Roberta", "DebertaV2", "ModernBert")
        ),
    ],
)
def test_the_pipeline_gives_the_runs_scores(cli, kind, model):
    save_tiny_encoder(Path("encoder"), kind)
    run = cli.train("run", f"{TEXT} model={model} +ema=warmup train.steps=60")
    assert "of 3 classes: 'happy', 'sad', 'unsure'" in cli.output
    assert assert_pipeline_agrees(cli, run, "encoder")["accuracy"] > 0.65  # a guess gets 0.4
    assert cli.json("evaluate run --weights out")["test"] == pytest.approx(
        run.summary()["delivered"]["test"], abs=1e-4
    )


def test_a_decoder_without_a_padding_token(cli, tiny_lm):
    save_tiny_encoder(Path("encoder"))
    run = cli.train("run", f"{TEXT} model=lora model.name={tiny_lm} task.max_length=64")
    assert_pipeline_agrees(cli, run, str(tiny_lm))


def test_it_resumes_exactly_and_goes_on_to_other_classes(cli):
    save_tiny_encoder(Path("encoder"))
    line = f"{TEXT} +ema=warmup"
    straight, run = cli.train("straight", line), cli.train("run", f"{line} train.steps=20")
    cli("resume run train.steps=30")
    assert run.rows() == straight.rows()
    with REVIEWS.open("a") as file:
        file.writelines(f"{n} {n},angry\n" for n in range(9))
    assert "'angry' is new" in cli.fails("evaluate run")
    cli.train("more", f"{line} train.init_from=run")
    assert "Known classes keep their rows; new are 'angry'" in cli.output


@pytest.mark.slow
def test_on_two_ranks(cli):
    save_tiny_encoder(Path("encoder"), "DistilBert")
    line = f"-m {SHORT} {TEXT} +ema=auto model=encoder,lora train.parallel=ddp,fsdp"
    assert "whole model" not in finish(start(line, ranks=2))
    runs = Run.find(Path("outputs"))
    assert len(runs) == 4
    for run in runs:
        logged = run.summary()["metrics"]["auto"]["test"]
        assert cli.json(f"evaluate {run} --weights auto")["test"] == pytest.approx(logged, abs=1e-4)


def test_a_batch_is_padded_to_its_longest_text(encoder):
    train = TextClassification(str(encoder), encoder / "reviews.csv").splits["train"]
    inputs, _ = train[torch.tensor([0, 5])]
    assert inputs["attention_mask"].tolist() == [[1, 1, 1, 1, 0], [1] * 5]


@pytest.mark.parametrize(
    "save",
    [
        lambda table: table.to_csv(sep=";", index=False, lineterminator="\r\n").encode("utf-8-sig"),
        lambda table: table.rename(columns=str.upper).to_csv(sep="\t").encode("utf-16"),
        lambda table: b"Text,,\nAll of them, 2026\n\n" + table.to_csv().encode() + b",,\n,,\n",
        lambda table: (table[:9].to_csv(index=False) + table[9:].to_csv(index=False)).encode(),
        lambda table: table.map(" {} ".format).to_csv(quoting=1).replace("\n", "\n\n").encode(),
    ],
)
def test_a_table_as_a_spreadsheet_saves_it(encoder, table, tmp_path, save):
    (file := tmp_path / "saved.csv").write_bytes(save(table))
    assert_same(read(encoder, file), read(encoder, encoder / "reviews.csv"))


def test_numbers_are_labels_in_their_order_however_they_are_written(encoder, table, tmp_path):
    stars = table.assign(stars=table["label"].map({"happy": -1, "sad": 2, "unsure": 10}))
    stars.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    stars.astype({"stars": float}).to_csv(tmp_path / "b.csv", sep=";", decimal=",")
    for name in ("a.jsonl", "b.csv"):
        classes, batches = read(encoder, tmp_path / name, label="Stars")
        assert classes == ["-1", "2", "10"]
        assert_same(batches, read(encoder, encoder / "reviews.csv")[1])


def test_a_datasets_class_names_and_its_test_split_without_labels(encoder, table, tmp_path):
    rows = datasets.Dataset.from_pandas(table).class_encode_column("label")
    hidden = datasets.Dataset.from_dict({"text": ["a"], "label": [-1]}, features=rows.features)
    datasets.DatasetDict(train=rows, test=hidden).save_to_disk(tmp_path)
    with pytest.warns(UserWarning, match="1 of the rows have no label"):
        assert_same(read(encoder, tmp_path), read(encoder, encoder / "reviews.csv"))


def test_copies_in_another_letter_case_share_a_split(encoder, table, tmp_path):
    copies = table.assign(text=table["text"].str.upper())
    pd.concat([table, copies]).to_csv(tmp_path / "a.csv")
    twice, once = (read(encoder, file)[1] for file in (tmp_path / "a.csv", encoder / "reviews.csv"))
    assert_same([labels for _, labels in twice], [labels.repeat(2) for _, labels in once])


def test_a_competitions_folder(encoder, table, tmp_path):
    table.assign(reply="b").to_csv(tmp_path / "train.csv", index=False)
    table[["text"]].to_csv(tmp_path / "test.csv", index=False)
    with pytest.warns(UserWarning, match="150 of the rows have no label"):
        assert "not read: 'reply'" in TextClassification(str(encoder), tmp_path).data_summary()


def test_a_classifiers_rows_follow_their_names(encoder, tmp_path):
    (first := models.encoder(str(encoder), ["a", "b"])).save_pretrained(tmp_path)
    head = models.encoder(str(tmp_path), ["b", "c"]).classifier
    assert head.weight[0].equal(first.classifier.weight[1]) and not head.weight[1].any()


def test_a_model_or_a_task_that_does_not_suit(cli, tiny_lm):
    save_tiny_encoder(Path("encoder"))
    assert "add task=text" in cli.fails(f"task.root={REVIEWS}")
    language = f"task=language task.root={tiny_lm}/text.txt task.block=8 train.steps=1"
    assert "is an encoder" in cli.fails(f"{language} model.name=encoder")
    cli.train("run", f"{language} model=lora model.name={tiny_lm}")
    cli("export run -o adapter")
    message = cli.fails(f"{language} model=lora model.name=adapter")
    assert f"model.name={tiny_lm} train.init_from=adapter" in message
    assert "use model.name=encoder" in cli.fails(f"{TEXT} model=lora train.init_from=encoder")


def test_a_text_or_a_label_that_reads_as_missing_is_kept(encoder, tmp_path):
    (file := tmp_path / "a.csv").write_text("text,label\nNA,None\nb,None\nc,None\nnull,NA\n")
    with pytest.warns(UserWarning, match="under 3 texts to train on have the label 'NA';"):
        assert read(encoder, file)[0] == ["NA", "None"]


def test_a_label_is_the_same_in_any_form_of_unicode(encoder, tmp_path):
    labels = ["caf\u00e9", "cafe\u0301", "1", "\uff11", "1.0E+00"] * 3
    rows = "".join(f"{n},{label}\n" for n, label in enumerate(labels))
    (file := tmp_path / "a.csv").write_text(f"text,label\n{rows}", encoding="utf-8")
    assert read(encoder, file)[0] == ["1", "caf\u00e9"]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["a", "b", "A"], "'A' and 'a' are nearly the same"),
        (["a", "b", "a."], "'a' and 'a.' are nearly the same"),
        ([0, 1, "NA"], "numbers but for 'NA'"),
        (["a", "a", "a"], "every text to train on has the label 'a'"),
        ([1, 2, 2.5], "line 3 has the label 2.5"),
        ([["a"], ["b"], ["a"]], "give each text one label"),
        (["['a']", "['a', 'b']"], "give each text one label"),
        (range(40), "has 40 values in 40 rows; set task.label"),
        (["a", "b", None], "1 of the rows have no label.*give 3 or more"),
    ],
)
def test_bad_labels(encoder, tmp_path, labels, message):
    rows = (json.dumps({"text": str(n), "label": label}) for n, label in enumerate(labels))
    (file := tmp_path / "a.jsonl").write_text("\n".join(rows))
    with pytest.raises(ValueError, match=message):
        read(encoder, file)


def test_other_columns_are_offered(encoder, table, tmp_path):
    table.set_axis(["review", "mood"], axis=1).to_csv(tmp_path / "a.csv", sep=";", index=False)
    with pytest.raises(ValueError, match=r"set task.field to one of \['review', 'mood'\]"):
        read(encoder, tmp_path / "a.csv")
