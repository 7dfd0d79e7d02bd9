"""onmt_train on a tiny translation model. Its moving average stays off: it replaces the weights."""

import os
import sys
import tempfile
from contextlib import chdir
from copy import deepcopy
from pathlib import Path
from unittest import mock

CONFIG = """
data: {corpus_1: {path_src: text, path_tgt: text}}
src_vocab: vocab
tgt_vocab: vocab
vocab_size_multiple: 1
word_vec_size: 4
hidden_size: 4
layers: 1
optim: adam
learning_rate: 0.05
batch_size: 2
bucket_size: 8
num_workers: 0
train_steps: 12
save_checkpoint_steps: 4
seed: 1
"""


def import_onmt():
    # OpenNMT's files predate torch's safe loader.
    os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"
    # Large packages that are imported for features that this run does not use.
    for name in ("spacy", "fasttext", "ctranslate2"):
        sys.modules.setdefault(name, mock.MagicMock())
    import onmt

    return onmt


def write(folder):
    onmt = import_onmt()
    from onmt.bin.train import main
    from onmt.models.model_saver import ModelSaver

    saves = {}
    save = ModelSaver.save

    def record(saver, step, **options):
        save(saver, step, **options)
        saves[step] = (f"model_step_{step}.pt", step, None, deepcopy(saver.model.state_dict()))

    argv = ["train", "-config", "config.yaml", "-save_model", str(folder / "model")]
    with (
        tempfile.TemporaryDirectory() as data,
        chdir(data),
        mock.patch.object(sys, "argv", argv),
        mock.patch.object(ModelSaver, "save", record),
    ):
        Path("config.yaml").write_text(CONFIG)
        Path("vocab").write_text("a\t1\nb\t1\nc\t1\n")
        Path("text").write_text("a b\nb c\nc a\nb a\n")
        main()
    return {"version": onmt.__version__}, list(saves.values())


def load(path):
    import_onmt()
    from onmt.model_builder import load_test_model
    from onmt.opts import translate_opts
    from onmt.utils.parse import ArgumentParser

    parser = ArgumentParser()
    translate_opts(parser)
    _, model, _ = load_test_model(parser.parse_args(["-model", str(path), "-src", "unused"]))
    return model.state_dict()


if __name__ == "__main__":
    from common import main

    main(write, load)
