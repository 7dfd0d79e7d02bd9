"""Chats as tokens, through the tokenizer's template, with the assistant's turns marked."""

import json
import re
import warnings
from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable
from datetime import date
from functools import cache
from itertools import takewhile
from operator import eq
from typing import Any

import numpy as np
import torch
from jinja2 import TemplateError
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

from tasks.data import fingerprints
from tasks.data.batches import InMemory
from tasks.data.text import whole_characters

IGNORED = -100  # by cross-entropy
_ROLES = ("system", "developer", "user", "assistant", "tool")
_MOST_CHARACTERS = 10**6  # in one chat, which is tokenised at once
_MARK = "\ue000"  # a character for private use, which no template writes

Messages = list[dict[str, Any]]


class Chats(InMemory):
    """Some of the chats that lie end to end in `tokens`, each given by its start and its end.

    A batch is (tokens, labels), padded on the right, where a causal model never looks.
    """

    def __init__(self, tokens: Tensor, learned: Tensor, spans: Tensor) -> None:
        super().__init__(spans)
        self.tokens, self.learned, self.spans = tokens, learned, spans

    def __getitem__(self, index: Any) -> tuple[Tensor, ...]:
        parts = [slice(*span) for span in self.spans[index].view(-1, 2).tolist()]
        tokens, learned = (
            pad_sequence([values[part] for part in parts], batch_first=True)
            for values in (self.tokens, self.learned)
        )
        return tokens, tokens.where(learned, IGNORED)

    def subset(self, indices: Tensor) -> "Chats":
        return Chats(self.tokens, self.learned, self.spans[indices])


def tokenise_chats(
    records: Iterable[tuple[str, dict[str, Any]]], field: str, tokenizer: Any, max_length: int
) -> tuple[Chats, np.ndarray]:
    """The chats, and each one's row for the run's record."""
    if not tokenizer.chat_template:
        raise ValueError(
            f"the tokenizer of {tokenizer.name_or_path} has no chat template; set model.name to a "
            "model for chats, such as HuggingFaceTB/SmolLM2-135M-Instruct"
        )
    tokens, learned, spans = array("i"), array("b"), array("q")
    notes, contents = defaultdict(list), []
    for where, record in tqdm(records, "Tokenising", unit=" chats", delay=3, disable=None):
        try:
            ids, marks = _encode(
                where, _messages(where, record[field]), record.get("tools"), tokenizer
            )
        except (TemplateError, TypeError) as error:
            raise ValueError(
                f"{where} does not suit the chat template ({error}); mend it, or use another model"
            ) from None
        if not any(marks[1:]):
            notes["have no turn of the assistant, and are left out"].append(where)
        elif not any(marks[1:max_length]):
            notes[f"reach task.max_length={max_length} before any reply, and are left out"].append(
                where
            )
        else:
            if len(ids) > max_length:
                notes[f"are cut at task.max_length={max_length} tokens"].append(where)
            spans.extend([len(tokens), len(tokens) + min(len(ids), max_length)])
            tokens.extend(ids[:max_length])
            learned.extend(marks[:max_length])
            # Under another system prompt it is still the same chat.
            turns = [turn for turn in record[field] if turn["role"] not in ("system", "developer")]
            written = json.dumps(turns, sort_keys=True).encode()
            encoded = repr((ids[:max_length], marks[:max_length])).encode()
            contents.append(fingerprints.of_bytes([written, encoded]))
    problems = [
        f"{len(at):,} of the chats {note} (the first is {at[0]})" for note, at in notes.items()
    ]
    if len(spans) < 2 * 3:
        raise ValueError("; ".join([*problems, "give 3 or more chats to learn from"]))
    for problem in problems:
        warnings.warn(problem, stacklevel=2)
    chats = Chats(
        torch.frombuffer(tokens, dtype=torch.int32),
        torch.frombuffer(learned, dtype=torch.bool),
        torch.frombuffer(spans, dtype=torch.int64).view(-1, 2),
    )
    return chats, fingerprints.labelled(*np.stack(contents, 1))


def _messages(where: str, messages: Any) -> Messages:
    """Templates print whatever they are given, and pass over roles that they do not know."""
    for message in messages if isinstance(messages, list) and messages else [messages]:
        if not isinstance(message, dict) or "role" not in message or message is messages:
            example = '[{"role": "user", "content": "..."}, ...]'
            raise ValueError(f"{where} has {json.dumps(message):.60}; write a chat as {example}")
        if message["role"] not in _ROLES:
            raise ValueError(f"{where} has the role {message['role']!r}; use {', '.join(_ROLES)}")
        content = message.get("content")
        if isinstance(content, list) and content and all(map(_is_text, content)):
            message["content"] = "".join(part["text"] for part in content)
        elif content is None and message.get("tool_calls"):
            message["content"] = ""
        elif not isinstance(content, str):
            raise ValueError(f"{where} has the content {json.dumps(content):.40}; give a string")
    return messages


def _is_text(part: Any) -> bool:
    return (
        isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
    )


def _encode(
    where: str, messages: Messages, tools: Any, tokenizer: Any
) -> tuple[list[int], list[bool]]:
    """The tokens, and for each whether the assistant writes it."""
    template = _undated(tokenizer.get_chat_template(tools=tools))

    def render(turns: Messages, **options: Any) -> Any:
        fixed = {"tools": tools, "chat_template": template, "tokenize": False}
        return tokenizer.apply_chat_template(turns, **fixed | options)

    text = whole_characters(where, render(messages))
    if len(text) > _MOST_CHARACTERS:
        raise ValueError(f"{where} has over {_MOST_CHARACTERS:,} characters; shorten or remove it")
    if _drops_tool_calls(render, messages):
        raise TemplateError("it leaves out tool calls")
    if re.search(r"{%-?\s*generation\s*-?%}", template):
        own = {"return_dict": True, "return_assistant_tokens_mask": True, "verbose": False}
        marked = render(messages, tokenize=True, **own)
        return marked["input_ids"], marked["assistant_masks"]
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    ends = [end for _, end in encoded["offset_mapping"]]
    marks = [False] * len(ends)
    for index in (n for n, message in enumerate(messages) if message["role"] == "assistant"):
        start, said, end = _reply(render, messages, index, text)
        # At least one token after the words, or the model would never learn to stop.
        last = min(max(bisect_right(ends, end), bisect_right(ends, said) + 1), len(ends))
        for position in range(bisect_right(ends, start), last):
            marks[position] = True
    return encoded["input_ids"], marks


def _drops_tool_calls(render: Callable[..., str], messages: Messages) -> bool:
    silent = [{key: v for key, v in message.items() if key != "tool_calls"} for message in messages]
    try:
        return any(m.get("tool_calls") for m in messages) and render(silent) == render(messages)
    except TemplateError:  # it misses them
        return False


def _reply(
    render: Callable[..., str], messages: Messages, index: int, text: str
) -> tuple[int, int, int]:
    """In the whole chat's text: where a turn starts, where its words end, and where it ends.

    Some templates write the last turn in a way of their own, or drop earlier turns' thoughts, so
    the chat up to a turn need not be the start of the whole.
    """
    asked = render(messages[:index], add_generation_prompt=True) if index else ""
    answered, words = render(messages[: index + 1]), messages[index]["content"]
    marked = [*messages]
    marked[index] = messages[index] | {"content": words.rstrip() + _MARK}

    def after_the_words(real: str, turns: Messages) -> str:
        return real[len(real) - _shared(real[::-1], render(turns)[::-1]) :]

    rest = after_the_words(text, marked)
    said = len(text) - len(rest)  # 0 if the template leaves the words out
    start = _shared(text, asked) if index else max(said - len(words.strip()), 0)
    if text.startswith(answered) and (said or messages[index].get("tool_calls")):
        return start, max(start, said), len(answered)
    if not said:
        raise TemplateError("it leaves out a reply")
    closing = after_the_words(answered, marked[: index + 1])
    return start, max(start, said), said + _shared(rest, closing)


@cache
def _undated(template: str) -> str:
    """A template that prints the date would give other tokens when a run resumes tomorrow."""
    call = r"""strftime_now\(\s*(["'])(.*?)\1\s*\)"""
    return re.sub(call, lambda found: json.dumps(date(2025, 1, 1).strftime(found[2])), template)


def _shared(first: str, second: str) -> int:
    """The length of their common start."""
    return sum(takewhile(bool, map(eq, first, second)))
