import copy
import json
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn


def ones(dtype=torch.float32, size=3):
    model = nn.Linear(size, size, bias=False).to(dtype)
    nn.init.ones_(model.weight)
    return model


def net():
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 2))


def snapshot(model):
    return copy.deepcopy(model.state_dict())


def assert_same(first, second, path=""):
    """Bit-equality of any nested state."""
    if isinstance(first, dict):
        assert first.keys() == second.keys(), path
        for key in first:
            assert_same(first[key], second[key], f"{path}/{key}")
    elif isinstance(first, list | tuple):
        assert len(first) == len(second), path
        for index, (a, b) in enumerate(zip(first, second, strict=True)):
            assert_same(a, b, f"{path}/{index}")
    elif isinstance(first, torch.Tensor):
        assert first.dtype == second.dtype and torch.equal(first, second), path
    elif hasattr(first, "shape"):
        assert (first == second).all(), path
    else:
        assert first == second, path


def train_step(model, optimizer, inputs=None):
    optimizer.zero_grad()
    model(torch.randn(8, 4) if inputs is None else inputs).square().mean().backward()
    optimizer.step()


CHAT_TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'assistant' %}A:{{ m.content }}<end>"
    "{% else %}Q:{{ m.content }}?{% endif %}{% endfor %}{% if add_generation_prompt %}A:{% endif %}"
)


def chat(*contents):
    return [{"role": ("user", "assistant")[n % 2], "content": c} for n, c in enumerate(contents)]


def save_tiny_lm(folder, width=16, layers=2):
    """A GPT-2 with its embeddings tied, a byte tokenizer, a text and some chats."""
    import tokenizers
    import transformers

    alphabet = ["<end>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="<end>", chat_template=CHAT_TEMPLATE
    ).save_pretrained(folder)
    sizes = {"n_embd": width, "n_layer": layers, "n_head": 2, "n_positions": 64}
    config = transformers.GPT2Config(vocab_size=257, bos_token_id=0, eos_token_id=0, **sizes)
    torch.manual_seed(0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    (folder / "text.txt").write_text("".join(f"{n} and one is {n + 1}.\n" for n in range(300)))
    chats = [
        chat(*[f"{n} twice", str(2 * n), "and?", "é" * (n % 5)][: 2 + n % 2 * 2]) for n in range(60)
    ]
    (folder / "chats.jsonl").write_text("".join(json.dumps({"messages": c}) + "\n" for c in chats))
    return folder


def save_pictures(root, count, classes=("blue", "green", "red"), start=0):
    """Small pictures that all differ, in which one colour is a little stronger for each class."""
    for channel, name in enumerate(classes):
        Path(root, name).mkdir(parents=True, exist_ok=True)
        for index in range(start, start + count):
            pixels = np.random.default_rng([channel, index]).integers(0, 200, (7, 10, 3), np.uint8)
            pixels[..., channel % 3] += 40
            Image.fromarray(pixels).save(Path(root, name, f"{index}.png"))


def save_tiny_encoder(folder, kind="Bert", width=16):
    """A masked language model, which lacks a classifier's pooler, and a table of reviews."""
    import tokenizers
    import transformers

    moods = {"good": "happy", "fine": "happy", "bad": "sad", "poor": "sad", "odd": "unsure"}
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "very", *moods, *map(str, range(10))]
    inner = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "[UNK]")
    )
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    inner.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    special = {"pad_token": "[PAD]", "unk_token": "[UNK]", "model_max_length": 16}
    names = {"model_input_names": ["input_ids", "attention_mask"]}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **special, **names)
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": width, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"hidden_dim" if kind == "DistilBert" else "intermediate_size": width}
    config = getattr(transformers, f"{kind}Config")(
        vocab_size=len(words), max_position_embeddings=18, pad_token_id=0, **sizes
    )
    config.initializer_range = 0.2  # so that a frozen base passes something on
    torch.manual_seed(0)
    transformers.AutoModelForMaskedLM.from_config(config).save_pretrained(folder)
    rows = [
        f"{'very ' * (n % 3)}{word} {' '.join(str(n))},{mood}\n"
        for n in range(30)
        for word, mood in moods.items()
    ]
    (folder / "reviews.csv").write_text("text,label\n" + "".join(rows))
    return folder
