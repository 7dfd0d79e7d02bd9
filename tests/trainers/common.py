"""The command line of the NAME_run.py scripts, which drive other trainers' own code.

    python NAME_run.py write FOLDER
    python NAME_run.py load PATH OUT.safetensors

`write` also leaves FOLDER.json, the distinct saves in order, and FOLDER.safetensors, their
float64 mean. Where requirements/NAME.txt exists, its first lines say how to install the library.
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file


def mean(states):
    """The plain mean, with the last value of each whole-number tensor."""
    return {
        name: torch.stack([state[name].double() for state in states]).mean(0)
        if last.is_floating_point()
        else last
        for name, last in states[-1].items()
    }


def store(state, path):
    # safetensors refuses tied and strided tensors.
    save_file({name: value.detach().contiguous().clone() for name, value in state.items()}, path)


def main(write, load):
    """`write(folder)` returns facts about its run and a (path, step, epoch, weights) per save."""
    match sys.argv[1:]:
        case ["write", name]:
            folder = Path(name).resolve()
            folder.mkdir(parents=True)
            torch.manual_seed(0)
            facts, saves = write(folder)
            rows = [{"path": str(p), "step": step, "epoch": epoch} for p, step, epoch, _ in saves]
            assert all((folder / row["path"]).exists() for row in rows), rows
            text = json.dumps({**facts, "checkpoints": rows}, indent=2)
            Path(f"{folder}.json").write_text(text + "\n")
            store(mean([weights for *_, weights in saves]), f"{folder}.safetensors")
        case ["load", path, out]:
            store(load(Path(path).resolve()), out)
        case _:
            sys.exit(__doc__)
