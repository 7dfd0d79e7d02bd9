import pytest

from tests.cli import finish, start


@pytest.mark.slow
@pytest.mark.parametrize("sharding", ["", "_fsdp"])
@pytest.mark.parametrize("framework", ["lightning", "transformers", "accelerate"])
def test_on_two_ranks(tmp_path, framework, sharding):
    process = start(
        f"{framework}{sharding} {tmp_path}", 2, module="tests.ema.integrations.on_two_ranks"
    )
    assert finish(process).count("all checks ran") == 2


@pytest.mark.slow
def test_a_reference_for_trl_on_two_ranks(tmp_path):
    process = start(f"trl {tmp_path}", 2, module="tests.ema.integrations.on_two_ranks")
    assert finish(process).count("all checks ran") == 2
