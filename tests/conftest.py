import os
import socket

# Tests run side by side, and bit-equality across processes needs one thread count.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["GLOO_SOCKET_IFNAME"] = next(n for _, n in socket.if_nameindex() if n.startswith("lo"))

import pytest
import torch

from tests.cli import Cli

torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """The command line, run in this process from an empty folder."""
    monkeypatch.chdir(tmp_path)
    return Cli(monkeypatch, capsys)


@pytest.fixture(scope="session")
def tiny_lm(tmp_path_factory):
    """A folder with a two-layer GPT-2, its embeddings tied, and a byte tokenizer."""
    import tokenizers
    import transformers

    folder = tmp_path_factory.mktemp("model")
    alphabet = ["<end>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<end>").save_pretrained(
        folder
    )
    sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 64}
    config = transformers.GPT2Config(vocab_size=257, bos_token_id=0, eos_token_id=0, **sizes)
    torch.manual_seed(0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    (folder / "text.txt").write_text("".join(f"{n} and one is {n + 1}.\n" for n in range(300)))
    return folder
