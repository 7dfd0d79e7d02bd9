"""A constant rate with `+ema=auto`, against cosine, WSD and Schedule-Free, with and without it.

`python -m benchmarks.rivals [FOLDER [TASK...]]` keeps its runs in FOLDER, and goes on from those
that are there. Averaging changes no training, so one run gives a recipe's raw and averaged scores.

Every row tunes its rate alike, on seed 0's validation score: it tries three rates a factor of 3
apart, and more while the best is at an end. Then it runs that rate with the other seeds.
"""

import pydoc_data.topics
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.posthoc import FASHION_MNIST
from benchmarks.timing import print_header, print_row
from ema.posthoc import intervals
from trainer.store import sample_scores
from trainer.store.run import Run

SEEDS = 0, 1, 2
RATES = 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1, 3e-1
FIRST_RATES = 3e-3, 1e-2, 3e-2
RECIPES = {  # each warms up for 100 steps
    "constant": ["lr_schedule.warmup=100"],
    "cosine": ["lr_schedule=cosine"],
    "WSD": ["lr_schedule=wsd"],
    "Schedule-Free": ["optimizer=schedule_free"],
}
TASKS = {
    "fashion": [
        *("task=fashion_mnist", f"task.root={FASHION_MNIST}"),
        *("train.steps=3600", "train.eval_every=600", "ema.snapshot_every=150"),
    ],
    "language": [
        *("task=language", "model.name=gpt", "task.root=topics.txt", "task.eval_blocks=512"),
        *("task.eval_batch_size=64", "train.batch_size=16", "checkpoint.every=1200"),
        *("train.steps=1200", "train.eval_every=200", "ema.snapshot_every=50"),
    ],
}


def save_language_task(folder: Path) -> None:
    """An untrained GPT-2 of two layers that reads bytes, and Python's own help texts."""
    import tokenizers
    import torch
    import transformers

    paragraphs = "\n\n".join(pydoc_data.topics.topics.values()).split("\n\n")
    text = "\n\n".join(dict.fromkeys(paragraphs))  # the topics repeat each other
    (folder / "topics.txt").write_text(text, encoding="utf-8")
    alphabet = ["<end>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<end>")
    tokenizer.save_pretrained(folder / "gpt")
    settings: dict[str, Any] = {"n_positions": 64, "n_embd": 64, "n_layer": 2, "n_head": 4}
    settings |= dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
    config = transformers.GPT2Config(vocab_size=257, bos_token_id=0, eos_token_id=0, **settings)
    torch.manual_seed(0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder / "gpt")


def trained(folder: Path, task: str, recipe: str, rate: float, seed: int) -> Run:
    run = Run(folder / f"{task}-{recipe}-{rate}-{seed}")
    if run.summary().get("status") != "finished":
        settings = [*TASKS[task], *RECIPES[recipe], f"optimizer.lr={rate}", f"seed={seed}"]
        command = [sys.executable, "-m", "trainer", "+ema=auto", *settings]
        command.append(f"hydra.run.dir={run.path.name}")
        subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
    return run


def tuned(folder: Path, task: str, recipe: str, weights: str) -> float:
    def loss(rate: float) -> float:
        return trained(folder, task, recipe, rate, 0).summary()["metrics"][weights]["val"]["loss"]

    tried = set(FIRST_RATES)
    while True:
        place = RATES.index(best := min(sorted(tried), key=loss))
        if (neighbours := set(RATES[max(place - 1, 0) : place + 2])) <= tried:
            return best
        tried |= neighbours


def minus(ours: list[Run], weights: str, baseline: list[Run], metric: str) -> intervals.Difference:
    """Minus the baseline's `auto`, paired over the seeds and the test samples."""
    pairs = [
        (sample_scores.load(a, weights, metric), sample_scores.load(b, "auto", metric))
        for a, b in zip(ours, baseline, strict=True)
    ]
    return intervals.over_seeds([float((a[0] - b[0]).mean()) for a, b in pairs], pairs)


def main() -> None:
    folder = Path(sys.argv[1] if sys.argv[1:] else "outputs/rivals")
    folder.mkdir(parents=True, exist_ok=True)
    for task in sys.argv[2:] or TASKS:
        if task == "language" and not (folder / "gpt").exists():
            save_language_task(folder)
        rows = [(recipe, weights) for recipe in RECIPES for weights in ("raw", "auto")]
        rates = {row: tuned(folder, task, *row) for row in rows}
        runs = {r: [trained(folder, task, r[0], rates[r], seed) for seed in SEEDS] for r in rows}
        metrics = ["loss", "accuracy"] if task == "fashion" else ["loss"]
        columns = (text for m in metrics for text in (f"test {m}", "minus constant with auto"))
        print_header(task, "weights", "rate", *columns)
        for (recipe, weights), own in runs.items():
            cells: list[object] = []
            for metric in metrics:
                scores = [run.summary()["metrics"][weights]["test"][metric] for run in own]
                cells.append(f"{statistics.mean(scores):.4f} ± {statistics.stdev(scores):.4f}")
                cells.append(minus(own, weights, runs["constant", "auto"], metric))
            print_row(recipe, weights, rates[recipe, weights], *cells)


if __name__ == "__main__":
    main()
