"""Write a run's weights under the model's own names, for plain PyTorch."""

from pathlib import Path

from trainer import console
from trainer.cli.arguments import WEIGHTS_HELP, run_parser
from trainer.errors import UserError


def main(arguments: list[str]) -> None:
    parser = run_parser("export", __doc__)
    parser.add_argument("--weights", metavar="NAME", help=WEIGHTS_HELP)
    parser.add_argument("-o", "--output", required=True, type=Path, help="a .safetensors or .pt")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"])
    options = parser.parse_intermixed_args(arguments)

    from trainer.analysis import export
    from trainer.analysis.weights import Weights
    from trainer.cli.overrides import for_scoring

    run, output = options.run, options.output.expanduser().resolve()
    if output.suffix not in (".safetensors", ".pt", ".pth"):
        raise UserError(f"-o is {options.output}; end it in .safetensors or .pt")
    if output.is_relative_to(run.path / "checkpoints") or output.parent == run.path / "snapshots":
        raise UserError(f"-o is {options.output}, among the run's own files; choose another folder")

    name, step, state = Weights(run, for_scoring(run, options.overrides)).read(options.weights)
    export.write(state, output, options.dtype, {"weights": name, "step": str(step)})
    console.say(f"Wrote {name} at step {step} to {options.output}")
