import random

import pytest
import tokenizers
import transformers
from tokenizers import models, normalizers, pre_tokenizers, processors, trainers

from tasks.data import text, tokens

((PROSE,),) = text.python_reference()
_DRAWS = random.Random(0)
TEXTS = [
    PROSE[:30_000],
    "".join(_DRAWS.choices(["日本", "語", "の", "😀", "é", "12", "。"], k=9000)),
    "".join(_DRAWS.choices(["def", " ", " " * 7, "\n", "\n\n", "\t", "x"], k=9000)),
    "short",
    "a" * 5000,
]


def trained(kind):
    """Tokenizers that work as GPT-2's, Llama 2's and T5's do."""
    inner = tokenizers.Tokenizer(models.Unigram() if kind == "unigram" else models.BPE())
    trainer = trainers.UnigramTrainer if kind == "unigram" else trainers.BpeTrainer
    options = {"vocab_size": 600, "special_tokens": ["<s>", "</s>"], "show_progress": False}
    if kind == "bytes":
        inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    elif kind == "unsplit":
        inner.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
    else:
        inner.pre_tokenizer, options["unk_token"] = pre_tokenizers.Metaspace(), "<s>"
    lines = [each[at : at + 50] for each in TEXTS[:4] for at in range(0, len(each), 50)]
    inner.train_from_iterator(lines, trainer(**options))
    template = {"bytes": "$A", "unsplit": "<s> $A", "unigram": "$A </s>"}[kind]
    specials = [(name, inner.token_to_id(name)) for name in ("<s>", "</s>")]
    inner.post_processor = processors.TemplateProcessing(template, special_tokens=specials)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>")


@pytest.mark.parametrize("kind", ["bytes", "unsplit", "unigram"])
def test_pieces_give_the_tokens_of_whole_documents(monkeypatch, kind):
    monkeypatch.setattr(tokens, "PIECE", 700)
    monkeypatch.setattr(tokens, "_BATCH", 3000)
    tokenizer = trained(kind)
    expected = [t for whole in TEXTS for t in (*tokenizer(whole).input_ids, tokenizer.eos_token_id)]
    for documents in ([[whole] for whole in TEXTS], [whole.splitlines(True) for whole in TEXTS]):
        assert tokens.tokenise(documents, tokenizer)[0].tolist() == expected
    assert max(len(piece.text) for piece in tokens._pieces([TEXTS[0]], tokenizer)) < 2500
