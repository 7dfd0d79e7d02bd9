"""Chats in the forms that people write them, turned into one."""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from tasks.data.notes import Notes
from tasks.data.records import Record
from tasks.data.text import whole_characters

Message = dict[str, Any]

CHAT_KEYS = ("messages", "conversations", "conversation")
PAIR_KEYS = ("prompt", "completion")
FURTHER_KEYS = ("system", "tools", "functions", "chat_template_kwargs")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
INSTRUCTING = ("system", "developer")

_ROLES = (*INSTRUCTING, "user", "assistant", "tool")
_OTHER_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model", "function_call"), "assistant"),
    **dict.fromkeys(("function", "observation", "function_response", "ipython"), "tool"),
}
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_KNOWN = {"role", "content", "weight", "tool_calls", "tool_call_id", "name", *REASONING_KEYS}
_ANY_ROLE = "|".join([*_ROLES, *_OTHER_ROLES])
_AS_A_STRING = re.compile(
    rf"""\s*(\{{\s*["']messages["']\s*:\s*)?\[\s*\{{"""
    rf""".*?["'](role|from)["']\s*:\s*["']({_ANY_ROLE})["']""",
    re.DOTALL,
)
# Outside strings, NumPy leaves out an array's commas, and wraps one that is inside another.
_STRING_OR_NUMPYS = re.compile(
    r"""('(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")|(?<=})(\s+)(?={)|array\(|,\s*dtype=\w+\)"""
)
_MOST_CHARACTERS = 10**6  # in one chat, which is tokenised at once


@dataclass(frozen=True)
class Chat:
    where: str
    messages: list[Message]
    """A content is a string or a list of strings, and a call's arguments are a dict."""
    learned: list[int]
    """The indices of the replies that the loss is on."""
    tools: Any = None
    options: dict[str, Any] = field(default_factory=dict)
    """For the template, such as `reasoning_effort`."""

    @property
    def identity(self) -> bytes:
        """What decides its split. With another system prompt, thought or weight it is the same."""
        said = []
        for message in self.messages:
            turn = {"role": message["role"], "content": "".join(message["content"])}
            if calls := message.get("tool_calls"):
                turn["calls"] = [call["function"] for call in calls]
            if message["role"] not in INSTRUCTING:
                said.append(turn)
        return json.dumps(said, sort_keys=True).encode()

    @property
    def beginnings(self) -> Iterator["Chat"]:
        """The chat as far as each of its turns, to tell its identity there."""
        return (replace(self, messages=self.messages[:end]) for end in range(len(self.messages)))


@dataclass(frozen=True)
class Completion:
    """A prompt and its completion as plain text, which no template is put around."""

    where: str
    prompt: str
    completion: str

    @property
    def identity(self) -> bytes:
        return json.dumps([self.prompt, self.completion]).encode()


def is_chat(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, str) and bool(_AS_A_STRING.match(value)))


def keys_of(record: Record, given: str | None) -> tuple[str, ...]:
    """Those that hold its chat, if it has one."""
    values = record.values
    if given:
        return (
            (given,) if given in values and (given in CHAT_KEYS or is_chat(values[given])) else ()
        )
    for key in CHAT_KEYS:
        if values.get(key) not in (None, ""):
            return (key,)
    if values.keys() >= {*PAIR_KEYS} and any(values[key] is not None for key in PAIR_KEYS):
        return PAIR_KEYS
    return ("text",) if is_chat(values.get("text")) else ()


def read(record: Record, keys: tuple[str, ...], notes: Notes) -> Chat | Completion:
    where, values = record
    written = json.dumps([values.get(key) for key in (*keys, *FURTHER_KEYS)], ensure_ascii=False)
    if len(whole_characters(where, written)) > _MOST_CHARACTERS:
        raise ValueError(f"{where} has over {_MOST_CHARACTERS:,} characters; shorten or remove it")
    system, tools = values.get("system"), _tools(where, values)
    if keys != PAIR_KEYS:
        context, turns = [], _turns(where, values[keys[0]])
    else:
        prompt, completion = (_side(where, key, values[key]) for key in keys)
        is_plain = isinstance(prompt, str) and isinstance(completion, str)
        if is_plain and "system" not in values and not tools:
            return Completion(where, prompt, completion)
        context, turns = _as_turns(where, "user", prompt), _as_turns(where, "assistant", completion)
    if any(
        turn.get("tool_calls", ()) is None for turn in context + turns if turn["role"] == "user"
    ):
        context, turns, tools = map(_without_nulls, (context, turns, tools))
    start = len(context)
    turns = context + turns
    learned = [n for n in range(start, len(turns)) if _is_learned(where, turns[n])]
    if system and (first := {"role": "system", "content": system}) != turns[0]:
        turns, learned = [first, *turns], [index + 1 for index in learned]
    for key in sorted({key for turn in turns for key, v in turn.items() if v is not None} - _KNOWN):
        notes.add(f"have {key!r} in a turn, which only the chat template gets", where)
    messages = [_message(where, turn) for turn in turns]
    _link_results(messages)
    options = _decoded(where, "chat_template_kwargs", values.get("chat_template_kwargs") or {})
    if not isinstance(options, dict):
        raise ValueError(f"{where} has {json.dumps(options):.40} as options; give an object")
    return Chat(where, messages, learned, tools, options)


def _without_nulls(value: Any) -> Any:
    """For a chat that was once in Arrow, and got the keys of all other turns, calls and tools."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _decoded(where: str, what: str, value: Any) -> Any:
    """A table's cell holds a structure as JSON, or as Python or NumPy prints it."""
    if not isinstance(value, str):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        listed = _STRING_OR_NUMPYS.sub(
            lambda found: "," if found[2] else found[1] or "", value.strip()
        )
        return json.loads(json.dumps(ast.literal_eval(listed)))
    raise ValueError(f"{where} has {value!r:.40} for {what}, which is not JSON; write it as JSON")


def _side(where: str, key: str, value: Any) -> Any:
    if is_chat(value) or isinstance(value, str):
        return _decoded(where, key, value) if is_chat(value) else value
    if value is None:
        return ""
    if isinstance(value, int | float):
        return json.dumps(value)
    raise ValueError(f"{where} has {json.dumps(value):.40} for {key!r}; give a string or turns")


def _as_turns(where: str, role: str, side: Any) -> list[Message]:
    return [{"role": role, "content": side}] if isinstance(side, str) else _turns(where, side)


def _turns(where: str, value: Any) -> list[Message]:
    """With OpenAI's keys and roles, also for ShareGPT's."""
    is_encoded = isinstance(value, str) and value.lstrip().startswith("[")
    turns = _decoded(where, "its chat", value) if is_encoded else value
    for turn in turns if isinstance(turns, list) and turns else [turns]:
        if turn is turns or not isinstance(turn, dict) or not turn.keys() & {"role", "from"}:
            example = '[{"role": "user", "content": "..."}, ...]'
            raise ValueError(f"{where} has {json.dumps(turn):.60}; write a chat as {example}")
    return [_turn(where, turn) for turn in turns]


def _turn(where: str, given: Message) -> Message:
    renamed = {} if given.get("role") else {"from": "role", "value": "content"}
    turn = given | {new: given.get(old, given.get(new)) for old, new in renamed.items()}
    turn = {key: value for key, value in turn.items() if key not in renamed}
    name = str(turn["role"]).strip().lower()
    if (role := _OTHER_ROLES.get(name, name)) not in _ROLES:  # which a template would pass over
        raise ValueError(f"{where} has the role {turn['role']!r}; use {', '.join(_ROLES)}")
    if name == "function_call":
        turn["tool_calls"] = turn.pop("content", None)
    if turn.get("function_call"):
        turn["tool_calls"] = turn.pop("function_call")
    return turn | {"role": role}


def _is_learned(where: str, turn: Message) -> bool:
    if turn["role"] != "assistant":
        return False
    if (weight := turn.get("weight")) not in (None, 0, 1):
        raise ValueError(f"{where} has the weight {json.dumps(weight):.20}; give 0 or 1")
    return weight != 0


def _message(where: str, turn: Message) -> Message:
    message = {key: value for key, value in turn.items() if value is not None and key != "weight"}
    thoughts = [thought for key in REASONING_KEYS if (thought := message.pop(key, None))][:1]
    if calls := _listed(where, "tool_calls", message.pop("tool_calls", None)):
        message["tool_calls"] = [_call(where, call) for call in calls]
    content = message.get("content", "" if calls or thoughts else None)
    if isinstance(content, list) and content and all(map(_is_part, content)):
        thoughts += [part["thinking"] for part in content if not _is_text(part)]
        texts = [part["text"] for part in content if _is_text(part)]
        content = texts if len(texts) > 1 else "".join(texts)
    elif message["role"] == "tool" and not isinstance(content, str | None):
        content = json.dumps(content, ensure_ascii=False)
    elif not isinstance(content, str):
        raise ValueError(f"{where} has the content {json.dumps(content):.40}; give a string")
    if not all(isinstance(thought, str) for thought in thoughts):
        raise ValueError(f"{where} has the reasoning {json.dumps(thoughts[0]):.40}; give a string")
    if (reasoning := "\n".join(thoughts)).strip():
        message["reasoning_content"] = reasoning
    return message | {"content": content}


def _is_text(part: Any) -> bool:
    return _is_part(part) and part["type"] == "text"


def _is_part(part: Any) -> bool:
    kind = part.get("type") if isinstance(part, dict) else None
    return kind in ("text", "thinking") and isinstance(part.get(kind), str)


def _listed(where: str, what: str, value: Any) -> list[Any]:
    value = _decoded(where, what, value or [])
    return value if isinstance(value, list) else [value]


def _call(where: str, call: Any) -> Message:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        example = '{"function": {"name": "...", "arguments": {...}}}'
        raise ValueError(f"{where} has the tool call {json.dumps(call):.40}; write it as {example}")
    given: Any = next(filter(None, map(function.get, _ARGUMENT_KEYS)), {})
    unknown = function.keys() - {"name", "id", "type", "index"}
    if unknown and unknown.isdisjoint(_ARGUMENT_KEYS):  # which may hold its arguments
        problem = f"{where} has a tool call with {min(unknown)!r} and no arguments"
        raise ValueError(f'{problem}; call that key arguments, or add "arguments": {{}}')
    if not isinstance(arguments := _decoded(where, "a call's arguments", given), dict):
        raise ValueError(f"{where} has the arguments {json.dumps(arguments):.40}; give an object")
    named = {"id": call["id"]} if call.get("id") else {}
    return named | {
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }


def _link_results(messages: list[Message]) -> None:
    """Some templates print the name of the tool that a result is from, which OpenAI leaves out."""
    waiting: list[Message] = []
    for message in messages:
        if message["role"] != "tool":
            waiting = list(message.get("tool_calls", ()))
        elif waiting:
            same = (call for call in waiting if call.get("id") == message.get("tool_call_id"))
            waiting.remove(call := next(same, waiting[0]))
            message.setdefault("name", call["function"]["name"])


def _tools(where: str, values: dict[str, Any]) -> list[Any] | None:
    tools = _listed(where, "tools", values.get("tools") or values.get("functions"))
    tools = [_decoded(where, "a tool", tool) for tool in tools]
    if not all(isinstance(tool, dict) for tool in tools):
        raise ValueError(f"{where} has the tools {json.dumps(tools):.40}; give their JSON schemas")
    return [t if "function" in t else {"type": "function", "function": t} for t in tools] or None
