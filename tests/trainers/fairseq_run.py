"""fairseq-train on a tiny translation model, with an EMA and saves at epoch ends and at steps."""

import os
import sys
import tempfile
from contextlib import chdir
from copy import deepcopy
from pathlib import Path
from unittest import mock

WORDS = "abcd"
OPTIONS = """. --source-lang x --target-lang y --dataset-impl raw --cpu --num-workers 0
    --arch lstm --encoder-embed-dim 4 --decoder-embed-dim 4 --decoder-out-embed-dim 4
    --share-decoder-input-output-embed --optimizer adam --lr 0.05 --batch-size 2
    --max-epoch 2 --save-interval-updates 6 --store-ema --ema-decay 0.9"""


def import_fairseq():
    import dataclasses

    # fairseq's files predate torch's safe loader.
    os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"
    import torch  # noqa: F401

    # Compiled, and imported for a data format that this run does not use.
    sys.modules.setdefault("bitarray", mock.MagicMock())

    # Python 3.11 refuses the unhashable dataclass defaults that fairseq and Hydra 1.0 use.
    original = dataclasses.dataclass

    def hashable(cls=None, **options):
        if cls is None:
            return lambda cls: hashable(cls, **options)
        cls = original(cls, **options)
        if cls.__hash__ is None:
            cls.__hash__ = object.__hash__
        return cls

    with mock.patch("dataclasses.dataclass", hashable):
        import fairseq
        import fairseq_cli.train  # noqa: F401
    return fairseq


def write_corpus():
    """The loader reads the dictionaries too, from the relative folder in the checkpoint."""
    lines = [f"{first} {second}\n" for first in WORDS for second in WORDS[:2]]
    for language in "xy":
        Path(f"dict.{language}.txt").write_text("".join(f"{word} 1\n" for word in WORDS))
        for split in ("train", "valid"):
            Path(f"{split}.x-y.{language}").write_text("".join(lines))


def write(folder):
    fairseq = import_fairseq()
    from fairseq.trainer import Trainer
    from fairseq_cli.train import cli_main

    saves = []
    save = Trainer.save_checkpoint

    def record(trainer, filename, extra_state):
        save(trainer, filename, extra_state)
        step = trainer.get_num_updates()
        weights = deepcopy(trainer.get_model().state_dict())
        saves.append((Path(filename).name, step, (step + 3) // 4, weights))

    def pairs(indices, *args, **kwargs):
        return [indices[start : start + 2] for start in range(0, len(indices), 2)]

    with (
        tempfile.TemporaryDirectory() as data,
        chdir(data),
        mock.patch.object(sys, "argv", ["train", *OPTIONS.split(), "--save-dir", str(folder)]),
        mock.patch.object(Trainer, "save_checkpoint", record),
        # The compiled batcher is built for another Python.
        mock.patch("fairseq.data.data_utils.batch_by_size", pairs),
    ):
        write_corpus()
        cli_main()
    return {"version": fairseq.__version__}, saves


def load(path):
    fairseq = import_fairseq()
    with tempfile.TemporaryDirectory() as data, chdir(data):
        write_corpus()
        (model,), _ = fairseq.checkpoint_utils.load_model_ensemble([str(path)])
    return model.state_dict()


if __name__ == "__main__":
    from common import main

    main(write, load)
