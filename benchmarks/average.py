"""The `average` command against mergekit, on eight bf16 checkpoints of a Llama, as whole commands.

The optional argument multiplies the model's 162 million parameters. mergekit pins other versions of
our dependencies, so install it in an environment of its own, and put `mergekit-yaml` on the PATH.
"""

import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open

from benchmarks.timing import print_header, print_row

COUNT, ROUNDS = 8, 3
# A child's peak starts at its parent's size, so a small process stands between.
LAUNCHER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=sys.stderr)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def save_checkpoints(folder: Path, scale: float) -> int:
    """Returns the number of parameters."""
    width = 64 * round(12 * scale**0.4)
    layers = round((162e6 * scale - 64000 * width) / (16 * width**2))
    api: Any = transformers
    shape = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    config = api.LlamaConfig(num_attention_heads=width // 64, **shape)
    model = api.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for index in range(1, COUNT + 1):
        for parameter in model.parameters():
            parameter.data.add_(torch.randn_like(parameter), alpha=0.002)
        model.save_pretrained(folder / f"checkpoint-{100 * index}", max_shard_size="2GB")
    return model.num_parameters()


def measure(command: list[Any]) -> tuple[float, float]:
    """Seconds, and the peak of resident memory in MB."""
    began = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", LAUNCHER, *command], capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stderr[-2000:])
    return time.perf_counter() - began, int(done.stdout) * 1024 / 1e6


def share_exact(output: Path, run: Path) -> float:
    """The share of one layer's weights that are the true mean, rounded once."""

    def layer(folder: Path) -> torch.Tensor:
        name, files = "model.layers.0.mlp.up_proj.weight", folder.glob("*.safetensors")
        opened: list[Any] = [safe_open(file, "pt") for file in files]
        return next(file.get_tensor(name) for file in opened if name in set(file.keys()))

    mean = torch.stack([layer(checkpoint).double() for checkpoint in run.iterdir()]).mean(0)
    return float((layer(output) == mean.bfloat16()).double().mean())


def main() -> None:
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as name:
        run, output, recipe = Path(name, "run"), Path(name, "out"), Path(name, "merge.yaml")
        parameters = save_checkpoints(run, float(sys.argv[1]) if sys.argv[1:] else 1)
        models = [{"model": str(path), "parameters": {"weight": 1}} for path in run.iterdir()]
        types = {"dtype": "float32", "out_dtype": "bfloat16"}
        recipe.write_text(json.dumps({"merge_method": "linear", "models": models, **types}))
        commands: dict[str, list[Any]] = {
            "`import torch`": [sys.executable, "-c", "import torch"],
            "`average`": [sys.executable, "-m", "trainer", "average", run, "-o", output],
        }
        if mergekit := shutil.which("mergekit-yaml"):
            commands["mergekit"] = [mergekit, recipe, output, "--no-copy-tokenizer"]
        else:
            print("mergekit's row skipped: mergekit-yaml is not on the PATH")
        taken: dict[str, list[tuple[float, float]]] = {label: [] for label in commands}
        exact = dict.fromkeys(commands, "")
        for label, command in [*commands.items()] * ROUNDS:
            taken[label].append(measure(command))
            if output.exists():
                exact[label] = f"{share_exact(output, run):.1%}"
                shutil.rmtree(output)
    medians = {k: list(map(statistics.median, zip(*v, strict=True))) for k, v in taken.items()}
    ours = medians["`average`"]
    columns = "seconds", "peak MB", "time over ours", "memory over ours", "rounded once"
    print_header(f"{parameters / 1e6:,.0f}M parameters", *columns)
    for label, (seconds, peak) in medians.items():
        ratios = f"{seconds / ours[0]:.2f}", f"{peak / ours[1]:.2f}"
        print_row(label, f"{seconds:.1f}", f"{peak:,.0f}", *ratios, exact[label])


if __name__ == "__main__":
    main()
