"""Fine-tuning a Hugging Face causal language model on a text or JSON Lines file."""

import hashlib
import math
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from tasks.data import text
from tasks.data.splits import InMemory
from tasks.data.tokens import tokenise
from tasks.dataset import DatasetTask
from tasks.models.language import load_pretrained


class Language(DatasetTask):
    """Predicts the next token of a text, and reports `loss` and `perplexity`.

    The model is a Hugging Face causal language model. The last blocks of the text are held out.

    Args:
        tokenizer: a model's name on the Hugging Face Hub, or a folder.
        root: a text or JSON Lines file; without one, the Python language reference that ships with
            Python.
        field: the key of the text in JSON Lines.
        block: tokens in each sample.
        eval_blocks: the most samples in the validation split, and in the test split.
        workers, eval_batch_size: see `DatasetTask`.

    Raises:
        ValueError: if the file cannot be read as text, is over 2 GB, or has fewer than three
            blocks of tokens.
        OSError: if the tokenizer cannot be loaded.

    Example::

        python -m trainer task=language task.root=notes.txt +ema=warmup
    """

    def __init__(
        self,
        tokenizer: str,
        root: str | None = None,
        field: str = "text",
        block: int = 64,
        eval_blocks: int = 16,
        workers: int = 0,
        eval_batch_size: int = 8,
    ) -> None:
        if block < 2 or eval_blocks < 1:
            raise ValueError("block must be 2 or more, and eval_blocks 1 or more")
        documents = (
            text.python_reference() if root is None else text.read_documents(str(root), field)
        )
        tokens = tokenise(documents, load_pretrained("AutoTokenizer", tokenizer))
        if len(tokens) < 3 * block:
            raise ValueError(
                f"{root} has {len(tokens)} tokens; give {3 * block} or more, or lower task.block"
            )
        blocks = tokens[: len(tokens) // block * block].view(-1, block)
        digest = hashlib.sha256()
        for part in blocks.view(-1).split(1 << 20):
            digest.update(part.long().numpy().tobytes())
        self.block, self.digest = block, digest.hexdigest()
        # Held out from the end in one piece, since neighbouring blocks give each other away.
        held = min(eval_blocks, max(1, len(blocks) // 10))
        splits = zip(
            ("train", "val", "test"),
            blocks.split([len(blocks) - 2 * held, held, held]),
            strict=True,
        )
        super().__init__({name: InMemory(part) for name, part in splits}, workers, eval_batch_size)

    def setup(self, model: nn.Module, context: Any) -> None:
        limit = getattr(getattr(model, "config", None), "max_position_embeddings", None)
        if limit and self.block > limit:
            raise ValueError(f"block is {self.block}; this model reads at most {limit} tokens")
        super().setup(model, context)

    def prepare(self, batch: Any, position: int | None) -> tuple[Tensor]:
        return (batch[0].long(),)

    def measure(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        (tokens,) = batch
        logits = model(input_ids=tokens[:, :-1], use_cache=False).logits.float()
        losses = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), reduction="none")
        return {"loss": losses.view(len(tokens), -1).mean(1)}

    def evaluate(self, model: nn.Module, split: str) -> dict[str, float]:
        loss = super().evaluate(model, split)["loss"]
        return {"loss": loss, "perplexity": math.inf if loss > 700 else math.exp(loss)}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"digest": self.digest}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["digest"] != self.digest:
            raise ValueError("the text or its tokenizer changed since the checkpoint; put it back")
        super().load_state_dict(state)
