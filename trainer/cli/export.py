"""Write a run's weights to a file for plain PyTorch, or to a folder that their library opens."""

from pathlib import Path

from trainer import console
from trainer.cli.arguments import WEIGHTS_HELP, run_parser
from trainer.errors import UserError

_FILES = (".safetensors", ".pt", ".pth")
_OTHER_FILES = (".bin", ".ckpt", ".gguf", ".h5", ".npz", ".onnx", ".pkl", ".safetensor", ".zip")


def main(arguments: list[str]) -> None:
    parser = run_parser("export", __doc__)
    parser.add_argument("--weights", metavar="NAME", help=WEIGHTS_HELP)
    where = "a .safetensors or .pt file, or a new folder for timm, transformers, PEFT or diffusers"
    parser.add_argument("-o", "--output", required=True, type=Path, help=where)
    parser.add_argument("--merge", action="store_true", help="fold LoRA's adapters into the model")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--force", action="store_true", help="replace an existing output")
    options = parser.parse_intermixed_args(arguments)

    run, output = options.run, options.output.expanduser().resolve()
    is_file = output.suffix in _FILES
    if not is_file and output.suffix.lower() in _FILES + _OTHER_FILES:
        raise UserError(f"-o is {options.output}; end it in .safetensors or .pt, or name a folder")
    if is_file and options.merge:
        raise UserError(f"--merge writes a folder, and -o is {options.output}; drop its ending")

    from trainer.store import outputs

    outputs.check(options.output, "-o", [run], replace=options.force)
    if output.exists() and output.is_file() != is_file:
        kind = "file" if output.is_file() else "folder"
        raise UserError(f"-o is {options.output}, which is a {kind}; choose another name")

    from trainer.cli.overrides import asks_to_recompute, for_scoring
    from trainer.runs import export
    from trainer.runs.weights import Weights

    weights = Weights(run, for_scoring(run, options.overrides))
    name, step, state = weights.read(options.weights)
    if asks_to_recompute(options.overrides):
        state = weights.recomputed(state)
    state, origin = weights.exported(state), {"weights": name, "step": step}
    part = f"the {weights.part} of " if weights.part else ""
    said = f"Wrote {part}{name} at step {step} to {options.output}"
    if is_file:
        export.write_file(weights, state, output, options.dtype, origin)
    else:
        opening = export.write_folder(weights, state, output, options.dtype, options.merge, origin)
        said += f"\nOpen it with {opening.format(options.output)}"
    if name != "raw" and any(".lora_A." in key for key in state):
        said += "\nIts LoRA factors are each averaged, as they were scored; their product is not."
    console.say(said)
