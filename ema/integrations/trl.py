"""What the Trainer's callback must know of TRL's trainers. It needs no import of TRL."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# Where a trainer notes the step whose weights vLLM has. It sends them again only at another step.
_SENT_STEPS = ("_last_loaded_step", "_last_vllm_sync_step")
_LONG_AGO = -(10**9)  # some send them only every so many steps


def check_reference(trainer: Any) -> None:
    """Refuse a trainer that would not use an average in `ref_model`, or would write to it."""
    args, name = trainer.args, type(trainer).__name__
    if not hasattr(trainer, "ref_model"):
        raise ValueError(f"{name} has no reference model; drop reference=True")
    if getattr(args, "beta", None) == 0:
        raise ValueError(f"{name} uses no reference model with beta=0; set beta above 0")
    for setting in ("sync_ref_model", "precompute_ref_log_probs"):
        if getattr(args, setting, False):
            raise ValueError(f"{setting}=True cannot go with an average as the reference; drop it")


def check_selecting_the_reference(trainer: Any) -> None:
    """The trainers that have this setting, such as DPO's, score the gap to the reference."""
    if hasattr(trainer.args, "precompute_ref_log_probs"):
        raise ValueError(
            f"{trainer.args.metric_for_best_model} compares the reference with itself, and never "
            "changes; set metric_for_best_model to the raw weights' metric or another average's"
        )


@contextmanager
def other_weights(trainer: Any) -> Iterator[None]:
    """A separate engine that generates gets the model's weights anew, inside this and after it."""
    _forget_sent_weights(trainer)
    try:
        yield
    finally:
        _forget_sent_weights(trainer)


def _forget_sent_weights(trainer: Any) -> None:
    vars(trainer).update({name: _LONG_AGO for name in _SENT_STEPS if name in vars(trainer)})
