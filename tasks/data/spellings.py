"""The ways to hand one chat to a template, since each takes only some and ignores the others."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any, Literal

from tasks.data.conversations import INSTRUCTING, REASONING_KEYS, Message

Kind = Literal["words", "reasoning", "tool calls"]
Thought = Literal["key", "tags", "closing tag"]
Parts = Literal["as given", "joined", "listed"]

TAG = re.compile(r"qzx(\d+)xzq")
"""What a probe adds to each text of a chat. It has only what no template would escape or trim."""
DUMPED = re.compile(rf"""'{TAG.pattern}':|\\"{TAG.pattern}\\"|qzxpartxzq""")
"""In a probe's text: arguments as Python prints them or escaped twice, or a part's own syntax."""

_THOUGHT = re.compile(r"\s*<think>(.*?)</think>(.*)", re.DOTALL)


class Tags(list[tuple[int, Kind]]):
    """For each tag of a probe, its turn and what it lengthens."""

    def new(self, turn: int, kind: Kind) -> str:
        self.append((turn, kind))
        return f"qzx{len(self) - 1}xzq"


@dataclass(frozen=True)
class Spelling:
    thought: Thought
    """Under its own key, or in the content: between <think> tags, or before the closing one."""
    string_arguments: bool
    parts: Parts

    def of(self, messages: list[Message], tags: Tags | None = None) -> list[Message]:
        """With `tags` it is a probe: the same chat, with each text lengthened by a tag."""
        return [self._spelled(message, turn, tags) for turn, message in enumerate(messages)]

    def _spelled(self, message: Message, turn: int, tags: Tags | None) -> Message:
        def tagged(text: str, kind: Kind) -> str:
            return text if tags is None else text.rstrip() + tags.new(turn, kind)

        spelled = {key: value for key, value in message.items() if key != "reasoning_content"}
        reasoning, texts = reasoning_and_texts(message)
        may_be_empty = "tool_calls" in message or message["role"] in INSTRUCTING
        if any(map(str.strip, texts)) or not may_be_empty:
            texts = [tagged(text, "words") for text in texts]
        reasoning = reasoning and tagged(reasoning, "reasoning")
        if self.thought == "key":
            spelled |= dict.fromkeys(REASONING_KEYS if reasoning else (), reasoning)
        elif self.thought == "tags" and tags is None and "reasoning_content" not in message:
            texts = _texts(message)  # as it was written
        elif self.thought == "tags" and has_thought(message):
            texts[0] = f"<think>\n{reasoning.strip()}\n</think>\n\n{texts[0]}"
        elif has_thought(message):
            texts[0] = f"{reasoning.strip()}</think>{texts[0]}"
        if self.parts == "listed" or (self.parts == "as given" and len(texts) > 1):
            sign = {} if tags is None else {"qzxpartxzq": ""}
            spelled["content"] = [{"type": "text", "text": text} | sign for text in texts]
        else:
            spelled["content"] = "\n".join(texts)
        if "tool_calls" in message:
            spelled["tool_calls"] = [self._call(call, turn, tags) for call in message["tool_calls"]]
        return spelled

    def _call(self, call: Message, turn: int, tags: Tags | None) -> Message:
        arguments: Any = call["function"]["arguments"]
        if tags is not None:
            arguments = arguments | {tags.new(turn, "tool calls"): "x"}
        if self.string_arguments:
            arguments = json.dumps(arguments, ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}


def spellings(messages: list[Message], template: str) -> Iterator[Spelling]:
    """Those that differ for this chat, the most usual first."""
    thoughts: list[Thought] = ["key"]
    if any(map(has_thought, messages)):
        thoughts = ["tags", "closing tag"]
        if re.search("|".join(REASONING_KEYS), template):
            thoughts.insert(0, "key")
    strings = [False, True] if any("tool_calls" in message for message in messages) else [False]
    parts: list[Parts] = ["as given", "listed"]
    if any(isinstance(message["content"], list) for message in messages):
        parts.insert(1, "joined")
    for part, thought, is_string in product(parts, thoughts, strings):
        yield Spelling(thought, is_string, part)


def reasoning_and_texts(message: Message) -> tuple[str, list[str]]:
    texts = _texts(message)
    if message["role"] != "assistant" or "reasoning_content" in message:
        return message.get("reasoning_content", ""), texts
    if found := _THOUGHT.fullmatch(texts[0]):
        return found[1].strip(), [found[2].lstrip(), *texts[1:]]
    return "", texts


def has_thought(message: Message) -> bool:
    """An empty one in the content counts too."""
    return reasoning_and_texts(message) != ("", _texts(message))


def _texts(message: Message) -> list[str]:
    return [content] if isinstance(content := message["content"], str) else [*content]
