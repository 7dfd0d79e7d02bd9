"""A program that follows a release's docs keeps working: nothing that they show may go.

A change that CHANGELOG.md has an upgrade step for is also made in interface.json.
"""

import json

import pytest

from tests.cli import ROOT
from tests.released import interface

RELEASED = json.loads((ROOT / "tests/released/interface.json").read_text())


def breaks(before, after):
    """The ways in which a call that fitted the signature `before` could fail on `after`."""
    old, new = ([tuple(p.split(", ", 2)) for p in s or []] for s in (before, after))
    old_positions, new_positions = ([p for p in s if "POSITIONAL" in p[1]] for s in (old, new))
    if [p[1:] for p in new_positions[: len(old_positions)]] != [p[1:] for p in old_positions]:
        yield "the positional parameters changed"
    for index, parameter in enumerate(old):
        if parameter[1] == "KEYWORD_ONLY" and parameter not in new:
            yield f"{parameter[0]} changed"
        if parameter[1] == "POSITIONAL_OR_KEYWORD" and parameter not in new[index : index + 1]:
            yield f"{parameter[0]} changed"
        if parameter[1] == "VAR_KEYWORD" and all(p[1] != "VAR_KEYWORD" for p in new):
            yield "further options are no longer taken"
    for name, kind, default in set(new[len(old_positions) :]) - set(old):
        if default == "required" and not kind.startswith("VAR"):
            yield f"{name} is now required"


def test_names_and_signatures():
    broken = {
        name: problems
        for name, before in RELEASED["names"].items()
        if (problems := list(breaks(before, interface.signature_at(name))))
    }
    assert not broken


@pytest.mark.parametrize(
    ("after", "kept"),
    [
        (lambda a, b=1, c=2, *, k=0, new=3: None, True),
        (lambda a, *, k=0: None, False),
        (lambda a, c=1, *, k=0: None, False),
        (lambda a, b=2, *, k=0: None, False),
        (lambda a, b=1: None, False),
        (lambda a, b=1, *, k=0, new: None, False),
    ],
)
def test_a_changed_signature_is_noticed(after, kept):
    before = interface.signature(lambda a, b=1, *, k=0: None)
    assert any(breaks(before, interface.signature(after))) != kept


@pytest.mark.slow
def test_config_keys_targets_and_their_values():
    today = interface.configs()
    assert not RELEASED["options"].keys() - today["options"].keys()
    for choice, values in RELEASED["options"].items():
        before = RELEASED["default config"] | values
        after = today["default config"] | today["options"][choice]
        assert {key: after.get(key, "gone") for key in before} == before, choice


def test_commands_and_their_flags():
    for command, flags in RELEASED["flags"].items():
        assert set(flags) <= set(interface.flags(command)), command
