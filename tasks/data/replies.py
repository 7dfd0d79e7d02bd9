"""The tokens of a chat with its replies marked, and the check that those marks are right.

Each chat is rendered a second time as a probe, with a tag added to every text. The learned tokens
must then hold the tag of each reply, thought and call exactly once, and no other.
"""

import json
import re
from bisect import bisect_left
from collections.abc import Iterator
from typing import Any, NamedTuple

from tasks.data.conversations import Chat, Completion, Message
from tasks.data.notes import Notes
from tasks.data.spellings import DUMPED, TAG, Spelling, Tags, reasoning_and_texts, spellings
from tasks.data.templates import FAILURES, Marked, Template
from tasks.data.tokens import special_tokens

_FIX = "change the chat, or use a model whose template can express it"


class Encoded(NamedTuple):
    tokens: list[int]
    learned: list[bool]


def of_chat(chat: Chat, template: Template, notes: Notes) -> Iterator[Encoded]:
    """One sequence, unless the template rewrites a reply once others follow, as by dropping its
    reasoning. Such a reply is learned from the chat as far as that reply.
    """
    if chat.tools and not template.has_tools:
        notes.add("have tools, whose list the chat template leaves out", chat.where)
    remaining, inline = chat.learned, False
    while remaining:
        rendering, turns = _first_right(chat, template, remaining)
        yield rendering.encoded(turns)
        remaining = remaining[: -len(turns)]
        inline |= rendering.spelling.thought != "key"
    if inline and any("reasoning_content" in message for message in chat.messages):
        note = "have reasoning that the chat template has no key for, so it is put in <think> tags"
        notes.add(note, chat.where)


def of_completion(pair: Completion, tokenizer: Any) -> Encoded:
    """The prompt has the tokens that it has when the model is used, which is without the rest."""
    texts = [pair.prompt, pair.prompt + pair.completion, pair.completion]
    prompt, whole, alone = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
    reply = whole[len(prompt) :] if whole[: len(prompt)] == prompt else alone
    start = special_tokens(tokenizer)[0] + prompt
    tokens = start + reply + _end_of_text(tokenizer)
    return _encoded(tokens, [range(len(start), len(tokens))] if reply else [])


def _first_right(
    chat: Chat, template: Template, turns: list[int]
) -> tuple["_Rendering", list[int]]:
    """The chat up to the last of the turns, and as many of the last ones as are right in it."""
    messages, faults, errors = chat.messages[: turns[-1] + 1], [], []
    for spelling in spellings(messages, template.source):
        try:
            rendering = _Rendering(template, spelling, messages, turns)
        except FAILURES as error:
            errors.append(f"{error!s:.200}; {_FIX}")
            continue
        for first in range(len(turns) - rendering.most_turns, len(turns)):
            if not (found := rendering.faults(turns[first:])):
                return rendering, turns[first:]
        faults.append(found)
    cause = min(faults, key=len)[0] if faults else errors[0]
    name = template.tokenizer.name_or_path
    raise ValueError(f"{chat.where} does not suit the chat template of {name}: {cause}")


class _Rendering:
    def __init__(
        self, template: Template, spelling: Spelling, messages: list[Message], turns: list[int]
    ) -> None:
        self._messages, self._tags, self._tokenizer = messages, Tags(), template.tokenizer
        self.spelling = spelling
        if reasoning_and_texts(messages[-1])[0]:
            template = template.thinking()
        self._real = template.mark(spelling.of(messages), turns)
        self._probe = template.mark(spelling.of(messages, self._tags), turns)
        if DUMPED.search(self._probe.text):
            raise TypeError("it prints a call's arguments or a text's parts in Python's syntax")
        self._owners = self._find_owners() if self._probe.turns is None else self._probe.turns
        self.most_turns = len(turns) if self._probe.turns is None else max(1, len(self._owners))

    def encoded(self, turns: list[int]) -> Encoded:
        tokens, spans = self._real.tokens, self._spans(self._real, turns)
        if any(span.stop > len(tokens) for span in spans):  # the template does not end it
            tokens = tokens + _end_of_text(self._tokenizer)
        return _encoded(tokens, spans)

    def faults(self, turns: list[int]) -> list[str]:
        """What would be wrong if the spans of these turns were learned."""
        if len(self._real.spans) != len(self._probe.spans):
            return [f"its marks change with the length of a turn; {_FIX}"]
        shown = {int(number) for number in TAG.findall(self._probe.text)}
        learned = [int(number) for number in TAG.findall(self._learned(self._probe, turns))]
        present = {self._tags[number][0] for number in shown}
        found = []
        for number, (turn, kind) in enumerate(self._tags):
            role = self._messages[turn]["role"]
            what = f"the {kind} of turn {turn + 1} ({role})"
            # In the context, a reply may be shortened, as it is when the model is used.
            may_go = role == "assistant" and turn not in turns and turn in present
            if number not in shown and not may_go:
                found.append(f"it leaves out {what}; {_FIX}")
            elif learned.count(number) != (turn in turns):
                found.append(f"its marks do not set apart {what}; {_FIX}")
            elif kind == "reasoning" and turn in turns and self._is_late(number, learned):
                found.append(f"it puts {what} after the rest of it; {_FIX}")
        return found or self._altered(turns) or self._unbalanced(turns)

    def _is_late(self, number: int, learned: list[int]) -> bool:
        earlier = learned[: learned.index(number)]
        return any(self._tags[other][0] == self._tags[number][0] for other in earlier)

    def _altered(self, turns: list[int]) -> list[str]:
        """A tag shows only that the end of a text is there."""
        learned, found = _squeezed(self._learned(self._real, turns)), []
        for turn in turns:
            reasoning, texts = reasoning_and_texts(message := self._messages[turn])
            names = [call["function"]["name"] for call in message.get("tool_calls", ())]
            pieces = re.split("</?think>", "<think>".join([reasoning, *texts, *names]))
            if not all(_is_in(piece, learned) for piece in pieces):
                found.append(f"it leaves out a part of turn {turn + 1} (assistant); {_FIX}")
        return found

    def _unbalanced(self, turns: list[int]) -> list[str]:
        """A template may open or close a thought by itself, where the content does that too."""
        text, found = self._probe.text, []
        tags = [(self._tags[int(tag[1])][0], tag.end()) for tag in TAG.finditer(text)]
        for turn in turns:
            reasoning, texts = reasoning_and_texts(self._messages[turn])
            if "think>" in "".join([reasoning, *texts]):  # then they are its own words
                continue
            own = [end for owner, end in tags if owner == turn]
            start = max((end for _, end in tags if end < own[0]), default=own[0])
            marks = "".join(re.findall("</?think>", text[start : own[-1]]))
            if marks not in ("", "<think></think>", "" if reasoning else "</think>"):
                found.append(f"it gives turn {turn + 1} (assistant) the tags {marks}; {_FIX}")
        return found

    def _find_owners(self) -> list[int]:
        """A span is of the reply whose tag it holds. Without one, it closes or opens a reply."""
        tags = list(TAG.finditer(self._probe.text))
        places, turns = [tag.start() for tag in tags], [self._tags[int(t[1])][0] for t in tags]
        owners = []
        for characters in map(self._probe.characters, self._probe.spans):
            start, stop = (bisect_left(places, at) for at in (characters.start, characters.stop))
            near = [*turns[start:stop], *turns[start - 1 : start], *turns[stop : stop + 1]]
            owners.append(next((n for n in near if self._messages[n]["role"] == "assistant"), -1))
        return owners

    def _spans(self, marked: Marked, turns: list[int]) -> list[range]:
        owned = zip(marked.spans, self._owners, strict=True)
        return [span for span, owner in owned if owner in turns]

    def _learned(self, marked: Marked, turns: list[int]) -> str:
        return "\n".join(marked.text[marked.characters(s)] for s in self._spans(marked, turns))


def _encoded(tokens: list[int], spans: list[range]) -> Encoded:
    learned = set().union(*spans)
    return Encoded(tokens, [position in learned for position in range(len(tokens))])


def _end_of_text(tokenizer: Any) -> list[int]:
    return [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]


def _is_in(piece: str, squeezed: str) -> bool:
    escaped = json.dumps(piece.strip(), ensure_ascii=False)[1:-1]  # as a template may write it
    return _squeezed(piece) in squeezed or _squeezed(escaped) in squeezed


def _squeezed(text: str) -> str:
    return "".join(text.split())
