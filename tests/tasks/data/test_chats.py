"""Which tokens of a chat are learned, in each of its forms."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from tasks import Context
from tasks.history import History, following
from tasks.language import Language
from tasks.models.language import causal_lm
from tests.cli import ROOT
from tests.helpers import CHAT_TEMPLATE, chat, save_tiny_lm
from tests.tasks.data.chatting import (
    CHATS,
    TOOLS,
    calling,
    learned,
    parts,
    reply,
    result,
    sequences,
    trls,
    user,
)
from trainer.store import splits
from trainer.store.run import Run

TWO_TURNS = chat("Say hi", "hi", "Say hi again", "hi there")  # "hi" is in "<think>" too
COPY = "{# which TRL does not know #}"


@pytest.mark.parametrize("name", ["llama3", "gemma", "qwen2_5", "phi3", "gptoss", "cohere"])
def test_a_plain_template_gives_the_mask_of_its_marked_version(name):
    ours = learned(trls(name).rstrip("\n") + COPY, TWO_TURNS)
    assert ours == learned(trls(f"{name}_training"), TWO_TURNS) and len(ours) == 2
    assert "Say" not in "".join(ours)


def test_a_reply_that_the_template_rewrites_is_learned_in_a_sequence_of_its_own():
    messages = chat("a", "<think>hm</think>hi", "b", "hi")
    with pytest.warns(UserWarning, match="1 of the chats count as several"):
        first, second = sequences(trls("qwen3") + COPY, messages)
    assert first.endswith("assistant\n⟦<think>\nhm\n</think>\n\nhi<|im_end|>\n⟧")
    assert "assistant\nhi<|im_end|>" in second and second.count("⟦") == 1


@pytest.mark.parametrize("name", ["deepseek_r1_distill", "qwen3_5_nothink"])
def test_a_thought_in_the_content_is_learned(name):
    (text,) = sequences(trls(name), chat("Is it?", "<think>Hm.</think>No."))
    assert re.search(r"⟦(<think>)?Hm.\s*</think>\s*No.<", text)


def test_a_thought_that_has_no_key_in_the_template_is_put_in_tags():
    with pytest.warns(UserWarning, match="put in <think> tags"):
        assert learned(CHAT_TEMPLATE, CHATS["thought"]) == ["<think>\nSAY1\n</think>\n\nSAY2<end>"]


@pytest.mark.filterwarnings("ignore:.*whose list the chat template leaves out")
@pytest.mark.parametrize("name", ["qwen2_5", "deepseekv3"])
@pytest.mark.parametrize("ending", ["", COPY])
def test_arguments_get_the_form_that_the_template_takes(name, ending):
    assert '{"city": "SAY1"}' in learned(trls(name) + ending, CHATS["call"])[0]


@pytest.mark.parametrize(("name", "end"), [("glm4_7", "<|observation|>"), ("olmo3_instruct", "|>")])
def test_it_learns_to_stop_after_a_call_and_after_the_last_reply(name, end):
    call, *_, last = learned(trls(name) + COPY, CHATS["tools"])
    assert call.endswith(end) and last.endswith("SAY3</s>")


def test_tools_that_the_template_does_not_list_are_counted():
    with pytest.warns(UserWarning, match="whose list the chat template leaves out"):
        learned(trls("deepseekv3"), CHATS["call"])


def test_marks_that_take_in_the_question_are_refused():
    marked = "{% generation %}" + CHAT_TEMPLATE + "{% endgeneration %}"
    with pytest.raises(ValueError, match="marks do not set apart the words of turn"):
        learned(marked, TWO_TURNS)


def test_text_parts_are_joined_as_the_template_does_or_by_a_line_break():
    messages = [user(parts("Read this", "Question?")), reply(parts("b"))]
    assert sequences(CHAT_TEMPLATE, messages) == ["Q:Read this\nQuestion??A:⟦b<end>⟧"]
    own = CHAT_TEMPLATE.replace(
        "Q:{{ m.content }}", "{{ m.content | map(attribute='text') | join('+') }}"
    )
    assert sequences(own, messages) == ["Read this+Question??A:⟦b<end>⟧"]


SYSTEM = {"role": "system", "content": "s"}
SHAREGPT = [{"from": f, "value": v} for f, v in (("system", "s"), ("human", "a"), ("gpt", "b"))]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [SYSTEM, *chat("a", "b")]},
        {"messages": [SYSTEM, *chat("a", "b", "unanswered")], "system": "s"},
        {"messages": chat("a", "b"), "system": "s", "text": "Q:s?Q:a?A:b", "prompt": "a"},
        {"messages": json.dumps([SYSTEM, *chat("a", "b")])},
        {"messages": repr([SYSTEM, *chat("a", "b")]).replace("}, {", "}\n {")},
        {"messages": repr([SYSTEM, *chat("a", "b")]).replace("}, {", "} {")},
        {"text": json.dumps(SHAREGPT)},
        {"conversations": SHAREGPT},
        {"prompt": [SYSTEM, user("a")], "completion": [reply("b")]},
        {"prompt": [SYSTEM, user("a")], "completion": "b"},
        {"prompt": "a", "completion": "b", "system": "s"},
    ],
)
def test_each_form_gives_the_same_chat(record):
    assert sequences(CHAT_TEMPLATE, record) == ["Q:s?Q:a?A:⟦b<end>⟧"]


def test_the_tools_of_sharegpt_and_of_openais_older_form():
    function, asked = {"name": "weather", "arguments": {"city": "Oslo"}}, user("a")
    listed = [tool["function"] for tool in TOOLS]
    turns = zip(
        ("human", "function_call", "observation", "gpt"),
        ("a", json.dumps(function), '{"sky": 1}', "b"),
        strict=True,
    )
    older = [asked, reply(None, function_call=function), result({"sky": 1}), reply("b")]
    usual, *others = (
        sequences(trls("qwen2_5"), record)
        for record in (
            {
                "tools": TOOLS,
                "messages": [asked, calling("Oslo"), result('{"sky": 1}'), reply("b")],
            },
            {
                "tools": json.dumps(listed),
                "conversations": [{"from": f, "value": v} for f, v in turns],
            },
            {"functions": listed, "messages": older},
        )
    )
    assert others == [usual, usual]


def test_only_the_completion_is_learned():
    assert sequences("", {"prompt": "2+2=", "completion": 4}) == ["2+2=⟦4</s>⟧"]
    route = '[{"from": "Oslo"}]'
    assert learned("", {"prompt": "Route:", "completion": route}) == [f"{route}</s>"]
    turns = {"prompt": chat("a", "b", "c"), "completion": [reply("d")]}
    assert sequences(CHAT_TEMPLATE, turns) == ["Q:a?A:b<end>Q:c?A:⟦d<end>⟧"]


def test_a_records_options_reach_the_template():
    record = {"messages": chat("a", "b"), "chat_template_kwargs": {"mood": "calm"}}
    assert sequences("{{ mood }}" + CHAT_TEMPLATE, record) == ["calmQ:a?A:⟦b<end>⟧"]
    with pytest.raises(ValueError, match="'max_length' in chat_template_kwargs"):
        sequences(CHAT_TEMPLATE, record | {"chat_template_kwargs": {"max_length": 1}})


def test_an_unknown_key_of_a_turn_is_named():
    with pytest.warns(UserWarning, match="have 'loss' in a turn"):
        learned(CHAT_TEMPLATE, [user("a"), reply("b", loss=False)])


@pytest.mark.filterwarnings("ignore:.*count as several")
def test_a_template_that_puts_nothing_between_turns():
    joining = "{% for m in messages %}{{ m.content }}{% endfor %}"
    assert sequences(joining, chat("a", "b", "c", "d")) == ["a⟦b</s>⟧", "abc⟦d</s>⟧"]


def test_a_template_that_escapes_replies_and_has_no_system():
    escaping = CHAT_TEMPLATE.replace("A:{{ m.content }}", "A:{{ m.content | tojson }}")
    escaping = escaping.replace("{% else %}", "{% elif m.role == 'user' %}")
    messages = [SYSTEM | {"content": ""}, *chat("a", '"b"\nc')]
    assert learned(escaping, messages) == [json.dumps('"b"\nc') + "<end>"]


def test_langchains_arguments():
    messages = [user("a"), reply("", tool_calls=[{"name": "f", "args": {"x": 1}, "id": "1"}])]
    assert '"arguments": {"x": 1}' in learned(trls("qwen2_5"), messages)[0]


def test_a_run_that_starts_from_an_older_one_knows_its_chats(cli):
    shutil.copytree(ROOT / "tests/fixtures/0.4.0/runs", ".", dirs_exist_ok=True)
    older, file = splits.load(Run(Path("weights")))[0], Path("weights.jsonl")
    new = (json.dumps({"messages": chat(f"{n}?", "no")}) + "\n" for n in range(9))
    chats = [json.loads(line) for line in file.read_text().splitlines()]
    for turn in (turn for each in chats for turn in each["messages"]):
        turn["weight"] = 1
    copies = (json.dumps(each) + "\n" for each in chats)
    file.write_text("".join([*new, *copies]) + file.read_text())
    line = "task=language model.name=lm task.root=weights.jsonl train.steps=1"
    record = splits.load(cli.train("run", f"{line} train.init_from=weights"))[0]
    assert set(older.trained) <= set(record.samples["train"][:, 0])
    assert len({content for rows in record.samples.values() for content in rows[:, 0]}) == 9 + len(
        chats
    )
    assert "warning" not in cli("resume run train.steps=2")


@pytest.mark.parametrize("older", [True, False], ids=["older", "new"])
def test_runs_that_start_from_exports_score_no_chat_that_was_trained_on(cli, older):
    shutil.copytree(ROOT / "tests/fixtures/0.4.0/runs", ".", dirs_exist_ok=True)
    line = "task=language model.name=lm task.root=weights.jsonl train.steps=1"
    run = Run(Path("weights")) if older else cli.train("first", line)

    def lines_by_split(run):
        return {split: set(rows[:, 2]) for split, rows in splits.load(run)[0].samples.items()}

    first = lines_by_split(run)
    for name, export in [("second", "folder"), ("third", "file.safetensors")]:
        cli(f"export {run} -o {export}")
        run = cli.train(name, f"{line} train.init_from={export}")
        assert "warning" not in cli(f"resume {name} train.steps=2")
        assert lines_by_split(run) == first


def test_a_subclass_with_its_own_metadata_keeps_its_splits(cli, monkeypatch):
    monkeypatch.setattr(Language, "export_metadata", lambda _: {})
    test_runs_that_start_from_exports_score_no_chat_that_was_trained_on(cli, older=False)


def test_older_weights_keep_chats_apart_from_their_beginnings(tiny_lm, tmp_path):
    chats = [chat(f"{n}?", "a", "more", "b")[:end] for n in range(40) for end in (2, 4)]
    (file := tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"messages": c}) for c in chats))
    older, heir = History(unchecked=True), History(older_chat_hashes=True)
    with following(older):
        Language(tiny_lm, file, field="messages")
    with following(heir), pytest.warns(UserWarning, match="some chats begin with others"):
        Language(tiny_lm, file)
    for split, rows in older.found[0].samples.items():
        assert heir.found[0].samples[split][:, 2].tolist() == rows[:, 2].tolist()


def test_a_chat_shares_its_split_with_its_beginnings(cli, tiny_lm):
    """They all open alike, which must not put them all in one split."""
    whole = [chat("hi", "hi", f"{n}?", "a", "more", "b") for n in range(40)]

    def conversations_by_split(name, chats, more=""):
        Path(f"{name}.jsonl").write_text("".join(json.dumps({"messages": c}) + "\n" for c in chats))
        line = f"task=language model.name={tiny_lm} task.root={name}.jsonl train.steps=1 {more}"
        samples = splits.load(cli.train(name, line))[0].samples
        return {
            split: {chats[place][2]["content"] for place in rows[:, 2] if len(chats[place]) > 2}
            for split, rows in samples.items()
        }

    each_turn = [c[:end] for c in whole for end in (2, 4, 5, 6)]
    assert conversations_by_split("turns", each_turn) == conversations_by_split("whole", whole)
    assert "warning" not in cli("resume turns train.steps=2")
    before = conversations_by_split("before", [c[:4] for c in whole])
    assert conversations_by_split("longer", each_turn, "train.init_from=before") == before


def test_a_prompt_that_is_another_whole_chat_resumes(cli, tiny_lm):
    chats = [chat(f"{n}?", "a", "more", "b") for n in range(15)]
    pairs = [{"prompt": c[:n], "completion": c[n : 2 * n]} for c in chats for n in (1, 2)]
    Path("pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    cli.train("run", f"task=language model.name={tiny_lm} task.root=pairs.jsonl train.steps=1")
    assert "warning" not in cli("resume run train.steps=2")


def test_a_chat_that_the_assistant_opens():
    assert learned(CHAT_TEMPLATE, [reply("Hello"), *chat("Hi", "Yes?")]) == [
        "Hello<end>",
        "Yes?<end>",
    ]


def test_the_date_is_the_same_on_any_day():
    dated = CHAT_TEMPLATE.replace("<end>", "{{ strftime_now(' %Y') }}")
    assert learned(dated, chat("a", "b")) == ["b 2025"]


def test_a_long_chat_is_cut_with_a_warning():
    with pytest.warns(UserWarning, match=r"1 of the chats are cut at task.max_length=14"):
        assert learned(CHAT_TEMPLATE, chat("a", "0123456789"), max_length=14) == ["01234567"]
    with pytest.raises(
        ValueError, match=r"1 of the chats reach task.max_length=5 before any reply"
    ):
        learned(CHAT_TEMPLATE, chat("a long question", "b"), max_length=5)


@pytest.mark.parametrize(
    ("messages", "part"),
    [
        ([{"speaker": "human", "value": "a"}], "write a chat as"),
        ("a text", "write a chat as"),
        ('[{"role": "user", ', "not JSON"),
        ([user("a"), calling("Oslo")], "leaves out the tool calls of turn 2"),
        ([user("a"), reply(None, tool_calls=[{}])], "has the tool call {}"),
        ([user("a"), reply(None, tool_calls=[{"name": "f", "arguments": "{a"}])], "not JSON"),
        ([user("a"), reply(None, tool_calls=[{"name": "f", "with": 1}])], "call that key"),
        ([user("a"), reply("b", weight=0.5)], "the weight 0.5; give 0 or 1"),
        ([], "write a chat as"),
        ([{"role": "narrator", "content": "a"}], "the role 'narrator'"),
        (chat("a", None), "the content null"),
        (chat("a", [{"type": "image"}]), "give a string"),
        (chat("a", "\ud83d"), "half of a character"),
    ],
)
def test_a_bad_chat_is_refused_by_its_line(tiny_lm, tmp_path, messages, part):
    lines = [json.dumps({"messages": each}) for each in (TWO_TURNS, messages, TWO_TURNS)]
    (file := tmp_path / "chats.jsonl").write_text("\n".join(lines))
    with pytest.raises(ValueError, match=rf"line 2 .*{part}"):
        Language(str(tiny_lm), str(file))


def test_a_model_without_a_template():
    with pytest.raises(ValueError, match=r"has no chat template; set model.name"):
        learned("", TWO_TURNS)


def test_a_run_keeps_its_training_template_and_exports_the_models_own_template(cli, monkeypatch):
    tokenizer = transformers.AutoTokenizer.from_pretrained(save_tiny_lm(Path("lm")))
    tokenizer.chat_template = trls("glm4_7")
    tokenizer.save_pretrained("lm")
    run = cli.train(
        "run", "task=language model.name=lm task.root=lm/chats.jsonl task.max_length=64"
    )
    # As another release of TRL may:
    monkeypatch.setattr("trl.get_training_chat_template", lambda *_, **__: None)
    assert cli.json("evaluate run")["val"]["loss"] == run.summary()["best"]["value"]
    cli("export run -o out")
    assert transformers.AutoTokenizer.from_pretrained("out").chat_template == trls("glm4_7")


def assert_transformers_loss(name, file, marked_template):
    task, model = Language(name, str(file), "messages", eval_batch_size=3), causal_lm(name).eval()
    task.setup(model, Context(torch.device("cpu"), seed=0, batch_size=4))
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "right"
    by_tokens = {
        tuple(tokenizer.apply_chat_template(messages, return_dict=True)["input_ids"]): messages
        for messages in (json.loads(line)["messages"] for line in file.read_text().splitlines())
    }
    held_out = task.splits["val"]
    batch = task.prepare(held_out[torch.arange(len(held_out))], None)
    theirs = tokenizer.apply_chat_template(
        [by_tokens[tuple(held_out[n][0][0].tolist())] for n in range(len(held_out))],
        chat_template=marked_template,
        return_assistant_tokens_mask=True,
        return_dict=True,
        return_tensors="pt",
        padding=True,
    )
    theirs.pop("token_type_ids", None)  # transformers 4 gives them, and GPT-2 would embed them
    labels = theirs["input_ids"].where(theirs.pop("assistant_masks").bool(), -100)
    assert batch[1].equal(labels) and not theirs["attention_mask"].all()
    with torch.no_grad():
        expected = pytest.approx(model(**theirs, labels=labels).loss.item(), rel=1e-5)
        assert task.loss(model, batch).item() == expected
        assert task.evaluate(model, "val")["loss"] == expected


def test_the_mask_and_the_loss_are_those_of_transformers(tiny_lm):
    reply = "{{ m.content }}<end>"
    marked = CHAT_TEMPLATE.replace(reply, "{% generation %}" + reply + "{% endgeneration %}")
    assert_transformers_loss(str(tiny_lm), tiny_lm / "chats.jsonl", marked)


@pytest.mark.slow
def test_the_same_on_smollm(tiny_lm):
    marked = (
        "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face"
        "<|im_end|>\n{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}"
        "{% set rest = m.content + '<|im_end|>\n' %}{% if m.role == 'assistant' %}"
        "{% generation %}{{ rest }}{% endgeneration %}{% else %}{{ rest }}{% endif %}{% endfor %}"
    )
    assert_transformers_loss("HuggingFaceTB/SmolLM2-135M-Instruct", tiny_lm / "chats.jsonl", marked)
