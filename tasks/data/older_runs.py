"""Language data as a run of format 3 or older read it, since such a run must find it unchanged.

That run has accepted the data already, so nothing is checked. Nothing here may change.
"""

import json
import re
from bisect import bisect_right
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from tasks.data import records, text
from tasks.data.chats import ChatReader
from tasks.data.conversations import Message
from tasks.data.corpus import Corpus
from tasks.data.older_identities import joined, older_identity
from tasks.data.records import Record
from tasks.data.replies import Encoded
from tasks.data.templates import common_start, undated

_MARK = "\ue000"


class OlderCorpus(Corpus):
    """Only JSON Lines has records, and only a list is a chat."""

    def _has_records(self, path: Path) -> bool:
        _, line = next(text.lines(path), (0, ""))
        with suppress(ValueError):
            if line.lstrip().startswith("{") and self._field in json.loads(line):
                return True
        return path.suffix.lower() in records.JSON_SUFFIXES

    def _chat_keys(self, record: Record) -> tuple[str, ...]:
        key = str(self._field)
        return (key,) if isinstance(record.values.get(key), list) else ()


class OlderChatReader(ChatReader):
    """Every reply is learned, under the tokenizer's own template."""

    def _encoded(self, record: Record) -> tuple[bytes, list[Encoded]]:
        if (key := str(self._field)) not in record.values:
            raise record.lacks(key, "task.field")
        turns, tools = record.values[key], record.values.get("tools")
        encoded = _encode(list(map(joined, turns)), tools, self._templates.tokenizer)
        return older_identity(turns), [encoded]


def _encode(messages: list[Message], tools: Any, tokenizer: Any) -> Encoded:
    template = undated(tokenizer.get_chat_template(tools=tools))

    def render(turns: list[Message], **options: Any) -> Any:
        fixed = {"tools": tools, "chat_template": template, "tokenize": False}
        return tokenizer.apply_chat_template(turns, **fixed | options)

    if re.search(r"{%-?\s*generation\s*-?%}", template):
        own = {"return_dict": True, "return_assistant_tokens_mask": True, "verbose": False}
        marked = render(messages, tokenize=True, **own)
        return Encoded(marked["input_ids"], marked["assistant_masks"])
    whole = render(messages)
    encoded = tokenizer(whole, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    ends = [end for _, end in encoded["offset_mapping"]]
    marks = [False] * len(ends)
    for index in (n for n, message in enumerate(messages) if message["role"] == "assistant"):
        start, said, end = _reply(render, messages, index, whole)
        last = min(max(bisect_right(ends, end), bisect_right(ends, said) + 1), len(ends))
        for position in range(bisect_right(ends, start), last):
            marks[position] = True
    return Encoded(encoded["input_ids"], marks)


def _reply(
    render: Callable[..., str], messages: list[Message], index: int, whole: str
) -> tuple[int, int, int]:
    """In the whole chat's text: where a turn starts, where its words end, and where it ends."""
    asked = render(messages[:index], add_generation_prompt=True) if index else ""
    answered, words = render(messages[: index + 1]), messages[index]["content"]
    marked = [*messages]
    marked[index] = messages[index] | {"content": words.rstrip() + _MARK}

    def after_the_words(real: str, turns: list[Message]) -> str:
        return common_start(real[::-1], render(turns)[::-1])[::-1]

    rest = after_the_words(whole, marked)
    said = len(whole) - len(rest)  # 0 if the template leaves the words out
    start = len(common_start(whole, asked)) if index else max(said - len(words.strip()), 0)
    if whole.startswith(answered) and (said or messages[index].get("tool_calls")):
        return start, max(start, said), len(answered)
    closing = after_the_words(answered, marked[: index + 1])
    return start, max(start, said), said + len(common_start(rest, closing))
