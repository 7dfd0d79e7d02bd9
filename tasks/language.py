"""Fine-tuning a Hugging Face causal language model on text or on chats."""

import hashlib
import math
import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tasks.data import text
from tasks.data.chats import IGNORED, Chats, tokenise_chats
from tasks.data.text_splits import split_chats, split_text
from tasks.data.tokens import tokenise
from tasks.dataset import DatasetTask
from tasks.models.language import load_pretrained

_BLOCK = 64


class Language(DatasetTask):
    """Predicts the next token of a text, and reports `loss` and `perplexity`.

    The model is a Hugging Face causal language model. In chats, only the assistant's turns are
    predicted, and the loss is the mean over their tokens.

    Args:
        tokenizer: a model's name on the Hugging Face Hub, or a folder.
        root: a text or JSON Lines file; without one, the Python language reference that ships with
            Python.
        field: the key of the text, or of a chat's list of messages, in JSON Lines.
        block: tokens in each sample of a text.
        eval_blocks: the most blocks or chats in the validation split, and in the test split.
        workers, eval_batch_size: see `DatasetTask`.
        max_length: the tokens at which a chat is cut.

    Raises:
        ValueError: if the file cannot be read as text, is over 2 GB, or has fewer than three
            blocks or chats, or if it has chats and the tokenizer has no template.
        OSError: if the tokenizer cannot be loaded.

    Example::

        python -m trainer task=language task.root=notes.txt +ema=warmup
    """

    __chats: Chats | None = None
    __tokenizer_name: str | None = None

    def __init__(
        self,
        tokenizer: str,
        root: str | None = None,
        field: str = "text",
        block: int = _BLOCK,
        eval_blocks: int = 16,
        workers: int = 0,
        eval_batch_size: int = 8,
        *,
        max_length: int = 2048,
    ) -> None:
        if block < 2 or eval_blocks < 1 or max_length < 2:
            raise ValueError("block and max_length must be 2 or more, and eval_blocks 1 or more")
        loaded = load_pretrained("AutoTokenizer", tokenizer)
        self.block, self.__tokenizer_name = block, str(tokenizer)
        if root is not None and text.holds_chats(str(root), field):
            if block != _BLOCK:
                warnings.warn("task.block is for text; it is taken as max_length", stacklevel=1)
                max_length = block
            most = min(max_length, loaded.model_max_length)
            chats, rows = tokenise_chats(text.read_records(str(root), field), field, loaded, most)
            self.__chats, content = chats, [chats.tokens, chats.learned, chats.spans]
            splits = split_chats(chats, rows, eval_blocks)
        else:
            documents = (
                text.python_reference() if root is None else text.read_documents(str(root), field)
            )
            tokens, ends = tokenise(documents, loaded)
            if len(tokens) < 3 * block:
                fix = f"give {3 * block} or more, or lower task.block"
                raise ValueError(f"{root} has {len(tokens)} tokens; {fix}")
            content = [tokens[: len(tokens) // block * block]]
            splits = split_text(tokens, ends, block, eval_blocks)
        digest = hashlib.sha256()
        for part in (part for values in content for part in values.view(-1).split(1 << 20)):
            digest.update(part.long().numpy().tobytes())
        self.digest = digest.hexdigest()
        super().__init__(splits, workers, eval_batch_size)

    def setup(self, model: nn.Module, context: Any) -> None:
        limit = getattr(getattr(model, "config", None), "max_position_embeddings", None) or math.inf
        if self.__chats is None and self.block > limit:
            raise ValueError(f"block is {self.block}; this model reads at most {limit} tokens")
        if self.__chats is not None and (longest := int(self.__chats.spans.diff().max())) > limit:
            problem = f"a chat has {longest} tokens, and this model reads at most {limit}"
            raise ValueError(f"{problem}; set task.max_length={limit}")
        super().setup(model, context)

    def data_summary(self) -> str:
        if self.__chats is None:
            return super().data_summary()
        count, learned = len(self.__chats.tokens), int(self.__chats.learned.count_nonzero())
        chats = super().data_summary().replace("samples", "chats")
        return f"{chats} of {count:,} tokens; the loss is on the assistant's {learned:,}"

    def export_metadata(self) -> dict[str, Any]:
        return {"tokenizer": self.__tokenizer_name} if self.__tokenizer_name else {}

    def prepare(self, batch: Any, position: int | None) -> Any:
        stored = isinstance(batch, list | tuple) and getattr(batch[0], "dtype", None) == torch.int32
        return tuple(part.long() for part in batch) if stored else batch  # else a subclass's own

    def measure(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        tokens, labels = batch[0][:, :-1], batch[-1][:, 1:]  # a text's tokens are its labels
        logits = model(input_ids=tokens, use_cache=False).logits.float()
        losses = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
        losses = losses.view(len(tokens), -1)
        if self.__chats is None:
            return {"loss": losses.mean(1)}
        return {"loss": losses.sum(1), "tokens": (labels != IGNORED).sum(1)}

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        if self.__chats is None:
            return super().loss(model, batch)
        measured = self.measure(model, batch)
        # Every token of the batch counts alike, whichever chat and rank it is in.
        tokens = self.context.total(measured["tokens"].sum()) / self.context.world_size
        return measured["loss"].sum() / tokens

    def evaluate(self, model: nn.Module, split: str) -> dict[str, float]:
        means = super().evaluate(model, split)
        loss = means["loss"] / (1 if self.__chats is None else means["tokens"])
        return {"loss": loss, "perplexity": math.inf if loss > 700 else math.exp(loss)}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"digest": self.digest, "model": _settings_of(self.model)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["digest"] != self.digest:
            raise ValueError("the text or its tokenizer changed since the checkpoint; put it back")
        before, now = state.get("model", {}), _settings_of(self.model)
        for key in sorted(before.keys() & now.keys()):  # a newer transformers may have more
            if before[key] != now[key]:
                change = f"{key} from {before[key]} to {now[key]}"
                raise ValueError(f"the model's config.json has changed {change}; put it back")
        super().load_state_dict(state)


def _settings_of(model: nn.Module) -> dict[str, Any]:
    """Those of its config that describe the model, and not where or how it was loaded."""
    settings: Any = getattr(getattr(model, "config", None), "to_dict", dict)()
    plain = {k: v for k, v in settings.items() if isinstance(v, int | float | str)}
    return {k: v for k, v in plain.items() if not k.startswith(("_", "transformers_"))}
