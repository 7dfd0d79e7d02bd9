import pytest

from tests.cli import finish, start


@pytest.mark.slow
@pytest.mark.parametrize(
    "framework", ["lightning", "transformers", "accelerate", "lightning_fsdp", "transformers_fsdp"]
)
def test_on_two_ranks(tmp_path, framework):
    process = start(f"{framework} {tmp_path}", 2, module="tests.ema.integrations.on_two_ranks")
    assert finish(process).count("all checks ran") == 2
