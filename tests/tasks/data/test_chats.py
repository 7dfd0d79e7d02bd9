"""Which tokens of a chat are learned, against templates that mark their replies themselves."""

import json
import re
from pathlib import Path

import pytest
import torch
import transformers
import trl

from tasks import Context
from tasks.data.chats import tokenise_chats
from tasks.language import Language
from tasks.models.language import causal_lm
from tests.helpers import CHAT_TEMPLATE, chat

TEMPLATES = Path(trl.__file__).parent / "chat_templates"
TWO_TURNS = chat("Say hi", "hi", "Say hi again", "hi there")  # "hi" is in "<think>" too


@pytest.fixture
def learned(tiny_lm):
    """The stretches of a chat's text that are learned under a template."""

    def under(template, messages=TWO_TURNS, max_length=9999):
        tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_lm)
        tokenizer.chat_template, tokenizer.bos_token = template, "<end>"
        tokenizer.add_tokens(re.findall(r"<[|/]?\w+\|?>", template))
        records = [("line", {"messages": json.loads(json.dumps(messages))})] * 3
        tokens, labels = tokenise_chats(records, "messages", tokenizer, max_length)[0][0]
        pairs = zip(tokens[0].tolist(), labels[0].tolist(), strict=True)
        text = "".join(tokenizer.convert_ids_to_tokens(t) if t == k else "§" for t, k in pairs)
        return [part.replace("Ġ", " ").replace("Ċ", "\n") for part in text.split("§") if part]

    return under


def trls(name):
    return (TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", ["llama3", "gemma", "qwen2_5", "phi3", "gptoss", "cohere"])
def test_a_plain_template_gives_the_mask_of_its_marked_twin(learned, name):
    ours = learned(trls(name))
    assert ours == learned(trls(f"{name}_training")) and len(ours) == 2
    assert "Say" not in "".join(ours)


def test_a_template_that_rewrites_earlier_turns(learned):
    messages = chat("a", "<think>hm</think>hi", "b", "hi")
    last = "<think>\n\n</think>\n\nhi<|im_end|>\n"
    assert learned(trls("qwen3"), messages) == ["hi<|im_end|>\n", last]


def test_a_tool_call_is_learned_and_its_result_is_not(learned):
    call = {"type": "function", "function": {"name": "weather", "arguments": {"in": "Oslo"}}}
    messages = chat("Weather?", "It is sunny.")
    messages[1:1] = [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "SUN"},
    ]
    for name in ("qwen2_5", "qwen3", "gptoss"):
        first, second = learned(trls(name), messages)
        assert "Oslo" in first and "It is sunny." in second and "SUN" not in first + second


def test_a_chat_that_the_assistant_opens(learned):
    messages = [{"role": "assistant", "content": "Hello"}, *chat("Hi", "Yes?")]
    assert learned(CHAT_TEMPLATE, messages) == ["Hello<end>", "Yes?<end>"]


def test_the_date_is_the_same_on_any_day(learned):
    dated = CHAT_TEMPLATE.replace("<end>", "{{ strftime_now(' %Y') }}")
    assert learned(dated, chat("a", [{"type": "text", "text": "b"}])) == ["b 2025"]


def test_a_long_chat_is_cut_with_a_warning(learned):
    with pytest.warns(UserWarning, match=r"3 of the chats are cut at task.max_length=14"):
        assert learned(CHAT_TEMPLATE, chat("a", "0123456789"), max_length=14) == ["01234567"]
    with pytest.raises(
        ValueError, match=r"3 of the chats reach task.max_length=5 before any reply"
    ):
        learned(CHAT_TEMPLATE, chat("a long question", "b"), max_length=5)


@pytest.mark.parametrize(
    ("messages", "part"),
    [
        ([{"from": "human", "value": "a"}], "write a chat as"),
        ("a text", "write a chat as"),
        ([*chat("a"), {"role": "assistant", "tool_calls": [{}]}], "leaves out tool calls"),
        ([], "write a chat as"),
        ([{"role": "Assistant", "content": "a"}], "the role 'Assistant'"),
        (chat("a", None), "the content null"),
        (chat("a", [{"type": "image"}]), "give a string"),
        (chat("a", "\ud83d"), "half of a character"),
    ],
)
def test_a_bad_chat_is_refused_by_its_line(tiny_lm, tmp_path, messages, part):
    lines = [json.dumps({"messages": each}) for each in (TWO_TURNS, messages, TWO_TURNS)]
    (file := tmp_path / "chats.jsonl").write_text("\n".join(lines))
    with pytest.raises(ValueError, match=rf"line 2 .*{part}"):
        Language(str(tiny_lm), str(file), "messages")


def test_a_model_without_a_template(learned):
    with pytest.raises(ValueError, match=r"has no chat template; set model.name"):
        learned("")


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
