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
    """For each of a tokenizer's templates, the one to train with: TRL's marked twin, if it has one.

    Attributes:
        twins: by the hash of the tokenizer's template, or None where there is none. A run records
            them, so that another version of TRL does not change its tokens.
    """

    def __init__(self, tokenizer: Any, twins: Mapping[str, str | None]) -> None:
        self.tokenizer, self.twins = tokenizer, dict(twins)

    def as_before(self, chat: Chat) -> "Template":
        """For a run of format 3 or older."""
        return Template(self.tokenizer, self._source(chat), chat, stops_calls=False)

    def marked(self, chat: Chat) -> "Template":
        source = self._source(chat)
        if (key := hashlib.sha256(source.encode()).hexdigest()[:16]) not in self.twins:
            self.twins[key] = _twin(self.tokenizer, source)
        return Template(self.tokenizer, self.twins[key] or source, chat)

    def _source(self, chat: Chat) -> str:
        if not self.tokenizer.chat_template:
            raise ValueError(
                f"the tokenizer of {self.tokenizer.name_or_path} has no chat template; set "
                "model.name to a model for chats, such as HuggingFaceTB/SmolLM2-135M-Instruct"
            )
        return str(self.tokenizer.get_chat_template(tools=chat.tools))


class Template:
    """A template, with the tools and options of one chat.

    With `stops_calls`, the token that follows a tool call is learned like that after a reply.
    """

    def __init__(self, tokenizer: Any, source: str, chat: Chat, stops_calls: bool = True) -> None:
        self._stops_calls = stops_calls
        self.tokenizer, self.source = tokenizer, _undated(source)
        self.options = {"tools": chat.tools, "chat_template": self.source} | chat.options
        taken = inspect.signature(tokenizer.apply_chat_template).parameters if chat.options else ()
        for name in (name for name in chat.options if name in taken):
            raise ValueError(f"{chat.where} has {name!r} in chat_template_kwargs; remove it")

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
        """With the template's own marks, or else with those that `_reply` finds for `turns`."""
        text, offsets = self.render(messages), {"return_offsets_mapping": True, "verbose": False}
        if re.search(r"{%-?\s*generation\s*-?%}", self.source):
            masked = {"tokenize": True, "return_dict": True, "return_assistant_tokens_mask": True}
            encoded = self.render(messages, tokenizer_kwargs=offsets, **masked)
            spans, owners = _stretches(encoded["assistant_masks"]), None
        else:
            encoded = self.tokenizer(text, add_special_tokens=False, **offsets)
            ends = [end for _, end in encoded["offset_mapping"]]
            spans, owners = [self._reply(messages, turn, text, ends) for turn in turns], turns
        return Marked(text, encoded["input_ids"], encoded["offset_mapping"], spans, owners)

    def _reply(self, messages: list[Message], index: int, text: str, ends: list[int]) -> range:
        """A turn's tokens, which reach past the text's if none of those ends it."""
        try:
            start, said, end = self._places(messages, index, text)
        except FAILURES:  # the check refuses a reply that has none
            return range(0)
        # At least one token after what it says, or the model would never learn to stop.
        last = max(bisect_right(ends, end), bisect_right(ends, max(start, said)) + 1)
        return range(bisect_right(ends, start), last)

    def _places(self, messages: list[Message], index: int, text: str) -> tuple[int, int, int]:
        """In the whole chat's text: where a turn starts, where its words end, and where it ends.

        Some templates write the last turn in a way of their own, or drop earlier turns' thoughts,
        so the chat up to a turn need not be the start of the whole.
        """
        asked = self.render(messages[:index], add_generation_prompt=True) if index else ""
        answered, message = self.render(messages[: index + 1]), messages[index]
        start, calls = _shared(text, asked), message.get("tool_calls")
        if calls and self._stops_calls:
            closing = self.render([*messages[:index], {"role": "assistant", "content": _MARK}])
            said = answered.removesuffix(closing.rpartition(_MARK)[2])
            if text.startswith(said):
                has_own_end = said == answered and not closing.endswith(_MARK)
                return start, len(said) - has_own_end, _shared(text, answered)
        marked = [*messages]
        marked[index] = message | {"content": _ending_in_the_mark(message["content"])}

        def after_the_words(real: str, turns: list[Message]) -> str:
            return real[len(real) - _shared(real[::-1], self.render(turns)[::-1]) :]

        rest = after_the_words(text, marked)
        words_end = len(text) - len(rest)  # 0 if the template leaves the words out
        if not index and isinstance(message["content"], str):
            start = max(words_end - len(message["content"].strip()), 0)
        if text.startswith(answered) and (words_end or calls):
            return start, words_end, len(answered)
        if not words_end:
            raise TemplateError("it leaves out a reply")
        closing = after_the_words(answered, marked[: index + 1])
        return start, words_end, words_end + _shared(rest, closing)


def _twin(tokenizer: Any, source: str) -> str | None:
    trl, asked = require("trl", extra="language"), copy.copy(tokenizer)
    asked.chat_template = source  # of several, it would take the default
    try:
        return trl.get_training_chat_template(asked, require_prefix_preservation=False)
    except ValueError:  # it does not know this template
        return None


def _stretches(mask: list[int]) -> list[range]:
    groups = (list(group) for on, group in groupby(range(len(mask)), mask.__getitem__) if on)
    return [range(group[0], group[-1] + 1) for group in groups]


def _ending_in_the_mark(content: Any) -> Any:
    if isinstance(content, str):
        return content.rstrip() + _MARK
    return [*content[:-1], content[-1] | {"text": _ending_in_the_mark(content[-1]["text"])}]


@cache
def _undated(template: str) -> str:
    """A template that prints the date would give other tokens when a run resumes tomorrow."""
    call = r"""strftime_now\(\s*(["'])(.*?)\1\s*\)"""
    return re.sub(call, lambda found: json.dumps(date(2025, 1, 1).strftime(found[2])), template)


def _shared(first: str, second: str) -> int:
    """The length of their common start."""
    return sum(takewhile(bool, map(eq, first, second)))
