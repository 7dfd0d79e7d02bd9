"""Chats of every kind, and what a template has learned of them."""

import copy
import re
from functools import cache
from pathlib import Path

import tokenizers
import transformers
import trl

from tasks.data.chats import ChatReader
from tasks.data.records import Record
from tasks.data.templates import Templates

FOLDER = Path(trl.__file__).parent / "chat_templates"
NAMES = sorted(file.stem for file in FOLDER.glob("*.jinja"))


def trls(name):
    return (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


@cache
def tokenizer_for(template):
    """It has a token for each byte, and for each of the template's control words."""
    alphabet = ["<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.add_tokens(sorted(set(re.findall(r"<[|/]?\w+\|?>", template))))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def sequences(template, record, max_length=99_999):
    """Each one's text, with what is learned between the signs ⟦ and ⟧."""
    tokenizer = tokenizer_for(template)
    record = record if isinstance(record, dict) else {"messages": record}
    reader = ChatReader(Templates(tokenizer, {}), None, max_length)
    chats = reader.read([Record("line 1", copy.deepcopy(record))], fewest=1).chats
    reader.warn()
    texts = []
    for start, end in chats.spans.tolist():
        values, counts = chats.learned[start:end].unique_consecutive(return_counts=True)
        parts = map(tokenizer.decode, chats.tokens[start:end].split(counts.tolist()))
        texts.append("".join(f"⟦{p}⟧" if v else p for v, p in zip(values, parts, strict=True)))
    return texts[::-1]


def learned(template, record, **options):
    """The stretches of text that the loss is on, in the order of their turns."""
    return re.findall(r"(?s)⟦(.*?)⟧", "".join(sequences(template, record, **options)))


def user(text):
    return {"role": "user", "content": text}


def reply(text, **more):
    return {"role": "assistant", "content": text, **more}


def calling(*cities, **more):
    calls = [
        {
            "id": f"call0000{number}",
            "type": "function",
            "function": {"name": "weather", "arguments": f'{{"city": "{city}"}}'},
        }
        for number, city in enumerate(cities)
    ]
    return reply(None, tool_calls=calls, **more)


def result(text, number=0):
    return {"role": "tool", "content": text, "tool_call_id": f"call0000{number}"}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Its name."}}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Now.", "parameters": CITY}}
]

# A text that is to be learned begins with SAY, and any other with CTX.
CHATS = {
    "plain": [user("CTX1"), reply("SAY1")],
    "turns": [
        user("CTX1"),
        reply("SAY1"),
        user("CTX2"),
        reply("SAY2"),
        user("CTX3"),
        reply("SAY3"),
    ],
    "system": {"system": "CTX0", "messages": [user("CTX1"), reply("SAY1")]},
    "weights": [
        *(user("CTX1"), reply("SAY1", weight=1), user("CTX2"), reply("CTX3", weight=0)),
        *(user("CTX4"), reply("SAY2")),
    ],
    "parts": [user(parts("CTX1", "CTX2")), reply(parts("SAY1", "SAY2"))],
    "call": {"tools": TOOLS, "messages": [user("CTX1"), calling("SAY1")]},
    "tools": {
        "tools": TOOLS,
        "messages": [
            *(user("CTX1"), calling("SAY1"), result("CTX2"), reply("SAY2")),
            *(user("CTX3"), reply("SAY3")),
        ],
    },
    "parallel": {
        "tools": TOOLS,
        "messages": [
            *(user("CTX1"), calling("SAY1", "SAY2"), result("CTX2"), result("CTX3", 1)),
            reply("SAY3"),
        ],
    },
    "thought": [user("CTX1"), reply("SAY2", reasoning_content="SAY1")],
    "inline": [user("CTX1"), reply("<think>SAY1</think>SAY2")],
    "empty thought": [user("CTX1"), reply("<think>\n\n</think>\n\nSAY1")],
    "some thought": [
        *(
            user("CTX1"),
            reply("<b>SAY1</b>"),
            user("CTX2"),
            reply("SAY3", reasoning_content="SAY2"),
        ),
        *(user("CTX3"), reply("<answer>SAY4</answer>")),
    ],
    "thoughts": [
        *(user("CTX1"), reply("SAY2", reasoning_content="SAY1")),
        *(user("CTX2"), reply("SAY4", reasoning_content="SAY3")),
    ],
    "agent": {
        "tools": TOOLS,
        "messages": [
            *(user("CTX1"), calling("SAY2", reasoning_content="SAY1"), result("CTX2")),
            reply("SAY4", reasoning_content="SAY3"),
        ],
    },
}
