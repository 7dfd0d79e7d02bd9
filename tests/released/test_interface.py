"""A program written against a release keeps working: nothing that it could name may go."""

import json

import pytest

from tests.cli import ROOT
from tests.released import interface

RELEASES = sorted(ROOT.glob("tests/fixtures/*/interface.json"))
# Each has its upgrade step in CHANGELOG.md.
CHANGED = {
    "task=image_folder": {"task.image_size": None, "task.shift": 0, "task.flip": False},
    "task=language": {"task.field": None},
}
CHANGED_DEFAULTS = {
    "EMACallback": {"apply_to, KEYWORD_ONLY, ()": "apply_to, KEYWORD_ONLY, None"},
    "Language": {"field, POSITIONAL_OR_KEYWORD, 'text'": "field, POSITIONAL_OR_KEYWORD, None"},
}


@pytest.fixture(scope="module")
def today():
    return interface.describe()


@pytest.fixture(params=RELEASES, ids=lambda file: file.parent.name)
def released(request):
    return json.loads(request.param.read_text())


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


def upgraded(name, signature):
    changed = CHANGED_DEFAULTS.get(name.rpartition(".")[2], {})
    return [changed.get(parameter, parameter) for parameter in signature or []]


def test_names_and_signatures(released, today):
    assert not released["names"].keys() - today["names"].keys()
    broken = {
        name: problems
        for name, before in released["names"].items()
        if (problems := list(breaks(upgraded(name, before), today["names"][name])))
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


def test_config_keys_targets_and_their_values(released, today):
    assert not released["options"].keys() - today["options"].keys()
    for choice, values in released["options"].items():
        before = released["default config"] | values | CHANGED.get(choice, {})
        after = today["default config"] | today["options"][choice]
        assert {key: after.get(key, "gone") for key in before} == before, choice


def test_commands_and_their_flags(released, today):
    for command, flags in released["flags"].items():
        assert set(flags) <= set(today["flags"][command]), command
