"""Real DeepSpeed and FSDP2 on two CPU ranks. Each module here runs its `check_` functions."""

import pytest

from tests.cli import finish, start


@pytest.mark.slow
@pytest.mark.parametrize("checks", ["zero_loop", "zero_lightning", "zero_transformers", "views"])
def test_on_two_ranks(tmp_path, checks):
    process = start(f"{checks} {tmp_path}", 2, module="tests.ema.sharded")
    assert finish(process).count("all checks ran") == 2
