"""How a run of format 3 knew a chat, so that its weights are never scored on their own chats."""

import json
from collections.abc import Iterable

import numpy as np

from tasks.data import fingerprints
from tasks.data.conversations import Message
from tasks.history import Record


def older_identity(turns: list[Message]) -> bytes:
    """It had every key of the turns in it. Runs have stored its hash, so it may not change."""
    said = [joined(turn) for turn in turns if turn["role"] not in ("system", "developer")]
    return json.dumps(said, sort_keys=True).encode()


def joined(turn: Message) -> Message:
    """With its content as one string, as such a run had it."""
    if isinstance(content := turn.get("content") or "", list):
        content = "".join(part["text"] for part in content)
    return turn | {"content": content}


class Aliases:
    """Gives a chat and all of its copies the older hash of one of them, and so its older split."""

    def __init__(self, records: Iterable[Record]) -> None:
        self._trained: set[int] = set()
        self._known: set[int] = set()
        for record in records:
            self._trained.update(record.trained.tolist())
            self._known.update(record.inherited.tolist())
            for rows in record.samples.values():
                self._known.update(rows[:, 0].tolist())
        self._aliases: dict[int, int] = {}

    def add(self, identity: bytes, turns: list[Message]) -> None:
        try:
            new, older = fingerprints.of_bytes([identity, older_identity(turns)]).tolist()
        except (TypeError, KeyError, AttributeError):  # a form that no older run could read
            return
        hashes = {older, self._aliases.get(new, older)} | ({new} & self._known)
        # If one copy was trained on, none may be scored. Unless a record tells, the likeliest has
        # the middle hash, since the lowest hashes test and the highest validate.
        likely = hashes & self._trained or hashes & self._known or hashes
        self._aliases[new] = min(likely, key=lambda each: abs(each - 2**63))

    def applied(self, hashes: np.ndarray) -> np.ndarray:
        return np.array([self._aliases.get(each, each) for each in hashes.tolist()], np.uint64)
