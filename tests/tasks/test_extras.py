import sys

import pytest


@pytest.mark.parametrize(
    ("module", "task", "extra"),
    [("gymnasium", "ppo", "rl"), ("transformers", "language", "language")],
)
def test_a_missing_extra_says_what_to_install(cli, monkeypatch, module, task, extra):
    monkeypatch.setitem(sys.modules, module, None)
    assert f"pip install '.[{extra}]'" in cli.fails(f"task={task}")
