"""A tokenizer's chat template, and which of a chat's tokens it has the assistant write."""

import copy
import hashlib
import inspect
import json
import re
from bisect import bisect_right
from collections.abc import Mapping
from datetime import date
from functools import cache
from itertools import groupby, takewhile
from operator import eq
from typing import Any, NamedTuple

from jinja2 import TemplateError

from tasks.data.conversations import Chat, Message
from tasks.extras import require

FAILURES = (TemplateError, TypeError, KeyError, IndexError, AttributeError)
"""What a template raises for a chat that it cannot express."""

_MARK = "\ue000"  # a character for private use, which no template writes


class Marked(NamedTuple):
    text: str
    tokens: list[int]
    offsets: list[tuple[int, int]]
    spans: list[range]
    """The stretches of tokens that the assistant writes."""
    turns: list[int] | None
    """Whose each span is. A template's own marks do not tell."""

    def characters(self, span: range) -> slice:
        offsets = self.offsets[span.start : span.stop]
        return slice(offsets[0][0], offsets[-1][1]) if offsets else slice(0, 0)


class Templates:
    """For each of a tokenizer's templates, the one to train with: TRL's marked version, if any.

    Attributes:
        recorded: TRL's version or None, by the hash of the tokenizer's template. A run keeps
            them, so that another release of TRL does not change its tokens.
    """

    def __init__(self, tokenizer: Any, recorded: Mapping[str, str | None]) -> None:
        self.tokenizer, self.recorded = tokenizer, dict(recorded)

    def marked(self, chat: Chat) -> "Template":
        source = self._source(chat)
        if (key := hashlib.sha256(source.encode()).hexdigest()[:16]) not in self.recorded:
            self.recorded[key] = _training_template(self.tokenizer, source)
        return Template(self.tokenizer, self.recorded[key] or source, chat)

    def _source(self, chat: Chat) -> str:
        if not self.tokenizer.chat_template:
            raise ValueError(
                f"the tokenizer of {self.tokenizer.name_or_path} has no chat template; set "
                "model.name to a model for chats, such as HuggingFaceTB/SmolLM2-135M-Instruct"
            )
        return str(self.tokenizer.get_chat_template(tools=chat.tools))


class Template:
    """A template, with the tools and options of one chat."""

    def __init__(self, tokenizer: Any, source: str, chat: Chat) -> None:
        self.tokenizer, self.source = tokenizer, undated(source)
        self.options = {"tools": chat.tools, "chat_template": self.source} | chat.options
        own = inspect.signature(tokenizer.apply_chat_template).parameters
        if taken := chat.options.keys() & own.keys():
            raise ValueError(f"{chat.where} has {min(taken)!r} in chat_template_kwargs; remove it")

    @property
    def has_tools(self) -> bool:
        return bool(re.search(r"\btools\b", self.source))

    def thinking(self) -> "Template":
        """Unless it is told so, a template that can do both takes a thought for the prompt's."""
        changed = copy.copy(self)
        changed.options = {"enable_thinking": True, "thinking": True} | self.options
        return changed

    def render(self, messages: list[Message], **options: Any) -> Any:
        options = {"tokenize": False} | self.options | options
        return self.tokenizer.apply_chat_template(messages, **options)

    def mark(self, messages: list[Message], turns: list[int]) -> Marked:
        """With the template's own marks, or else with those of as many last `turns` as it keeps."""
        text, offsets = self.render(messages), {"return_offsets_mapping": True, "verbose": False}
        if re.search(r"{%-?\s*generation\s*-?%}", self.source):
            masked = {"tokenize": True, "return_dict": True, "return_assistant_tokens_mask": True}
            encoded = self.render(messages, tokenizer_kwargs=offsets, **masked)
            spans, owners = _stretches(encoded["assistant_masks"]), None
        else:
            encoded = self.tokenizer(text, add_special_tokens=False, **offsets)
            ends = [end for _, end in encoded["offset_mapping"]]
            found = (self._reply(messages, turn, text, ends) for turn in reversed(turns))
            spans = list(takewhile(bool, found))[::-1]
            owners = turns[len(turns) - len(spans) :]
        return Marked(text, encoded["input_ids"], encoded["offset_mapping"], spans, owners)

    def _reply(self, messages: list[Message], turn: int, text: str, ends: list[int]) -> range:
        """The tokens that a turn adds to its prompt, if the whole text still has them.

        They reach one past the text's own if none of those ends the reply.
        """
        context, answered = messages[:turn], self.render(messages[: turn + 1])
        content: Any = _MARK
        if isinstance(messages[turn]["content"], list):
            content = [{"type": "text", "text": _MARK}]
        empty = self.render([*context, {"role": "assistant", "content": content}])
        opening, _, closing = empty.rpartition(_MARK)
        asked = self.render(context, add_generation_prompt=True) if context else opening
        # A reply may end in another way once it is not the last.
        if not text.startswith(said := answered.removesuffix(closing)):
            return range(0)
        last = bisect_right(ends, _shared(text, answered))
        if answered.endswith(closing):  # one token more, or the model would never learn to stop
            last = max(last, bisect_right(ends, len(said)) + 1)
        stop = text[len(said) : ends[min(last, len(ends)) - 1]].strip()
        if stop and turn + 1 < len(messages) and _words(messages[turn + 1]).startswith(stop):
            return range(0)  # nothing but the next turn's own words would end it
        return range(bisect_right(ends, _shared(answered, asked)), last)


def _training_template(tokenizer: Any, source: str) -> str | None:
    trl, asked = require("trl", extra="language"), copy.copy(tokenizer)
    asked.chat_template = source  # of several, it would take the default
    try:
        return trl.get_training_chat_template(asked, require_prefix_preservation=False)
    except ValueError:  # it does not know this template
        return None


def _words(message: Message) -> str:
    content = message["content"]
    return str(content if isinstance(content, str) else content[0]["text"]).lstrip()


def _stretches(mask: list[int]) -> list[range]:
    groups = (list(group) for on, group in groupby(range(len(mask)), mask.__getitem__) if on)
    return [range(group[0], group[-1] + 1) for group in groups]


@cache
def undated(template: str) -> str:
    """A template that prints the date would give other tokens when a run resumes tomorrow."""
    call = r"""strftime_now\(\s*(["'])(.*?)\1\s*\)"""
    return re.sub(call, lambda found: json.dumps(date(2025, 1, 1).strftime(found[2])), template)


def common_start(first: str, second: str) -> str:
    return first[: sum(takewhile(bool, map(eq, first, second)))]


def _shared(text: str, other: str) -> int:
    """The length of their common start, less a tag in which they differ, such as <t of <think>."""
    common = common_start(text, other)
    return len(common if common == other else re.sub(r"<[^<>\s]*\Z", "", common))
