"""ESPnet's language-model task on a tiny recurrent network."""

import sys
import tempfile
from contextlib import chdir
from importlib.metadata import version
from pathlib import Path
from unittest import mock

# Imported for audio and phonemes, which this run does not use.
UNUSED = "librosa numba g2p_en jamo jaconv tacotron_cleaner tacotron_cleaner.cleaners"
OPTIONS = """--token_list tokens --token_type word --lm seq_rnn --lm_conf unit=4 --lm_conf nlayers=1
    --train_data_path_and_name_and_type text,text,text --train_shape_file shape
    --valid_data_path_and_name_and_type text,text,text --valid_shape_file shape
    --batch_type unsorted --batch_size 2 --max_epoch 3 --optim adam --optim_conf lr=0.05
    --keep_nbest_models 3
    --num_workers 0 --use_tensorboard false --use_matplotlib false --num_att_plot 0"""


def import_task():
    for name in UNUSED.split():
        sys.modules.setdefault(name, mock.MagicMock())
    sys.modules["transformers"] = None  # optional, and it would probe the stand-ins above
    from espnet2.tasks.lm import LMTask

    return LMTask


def write(folder):
    task = import_task()
    with tempfile.TemporaryDirectory() as data, chdir(data):
        Path("tokens").write_text("<blank>\n<unk>\na\nb\n<sos/eos>\n")
        Path("text").write_text("".join(f"u{i} a b {'ab'[i % 2]}\n" for i in range(8)))
        Path("shape").write_text("".join(f"u{i} 3\n" for i in range(8)))
        task.main(cmd=[*OPTIONS.split(), "--output_dir", str(folder)])
    saves = [(f"{n}epoch.pth", 4 * n, n, load(folder / f"{n}epoch.pth")) for n in (1, 2, 3)]
    return {"version": version("espnet")}, saves


def load(path):
    task = import_task()
    model, _ = task.build_model_from_file(model_file=path)
    return model.state_dict()


if __name__ == "__main__":
    from common import main

    main(write, load)
