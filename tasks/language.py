"""Fine-tuning a Hugging Face causal language model on text or on chats."""

import hashlib
import math
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from tasks import history
from tasks.data import text
from tasks.data.batches import IGNORED
from tasks.data.chats import ChatReader, Chats
from tasks.data.corpus import Corpus
from tasks.data.notes import listed
from tasks.data.older_runs import OlderChatReader, OlderCorpus
from tasks.data.splits import Splits
from tasks.data.templates import Templates
from tasks.data.text_splits import split_chats, split_text
from tasks.data.tokens import tokenise
from tasks.dataset import DatasetTask
from tasks.measured import Measured
from tasks.models.language import check_length, load_pretrained

_BLOCK = 64


class Language(DatasetTask):
    """Predicts the next token of a text, and reports `loss` and `perplexity`.

    The model is a Hugging Face causal language model. In chats, only the assistant's turns are
    predicted, and the loss is the mean over their tokens.

    Args:
        tokenizer: a model's name on the Hugging Face Hub, or a folder.
        root: a text, JSON Lines, JSON, CSV or Parquet file, or a folder of splits. Without one, the
            Python language reference that ships with Python.
        field: the key of each record's text or chat, if it is none of the usual ones.
        block: tokens in each sample of a text.
        eval_blocks: the most samples or chats in a validation or test split that is not given.
        workers, eval_batch_size: see `DatasetTask`.
        max_length: the tokens at which a chat is cut.

    Raises:
        ValueError: if the file cannot be read as text, is over 2 GB, or has fewer than three
            samples or chats, or if it has chats and the tokenizer has no template.
        OSError: if the tokenizer cannot be loaded.

    Example::

        python -m trainer task=language task.root=notes.txt +ema=warmup
    """

    def __init__(
        self,
        tokenizer: str,
        root: str | None = None,
        field: str | None = None,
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
        self.block, self._tokenizer_name = block, str(tokenizer)
        self._chats: list[Chats] = []
        self._training_templates: Mapping[str, str | None] = {}
        past = history.current()
        self._older_chat_hashes = past.older_chat_hashes
        read, reader_of = (OlderCorpus, OlderChatReader) if past.unchecked else (Corpus, ChatReader)
        field = None if field is None else str(field)
        corpus = None if root is None else read(root, field)
        remarks = [] if corpus else ["The text is the Python reference, since task.root is not set"]
        if corpus and corpus.has_chats:
            if block != _BLOCK:
                warnings.warn("task.block is for text; it is taken as max_length", stacklevel=1)
                max_length = block
            templates = Templates(loaded, past.templates)
            most = min(max_length, loaded.model_max_length)
            reader = reader_of(templates, field, most)
            splits, content = self._read_chats(corpus, reader, eval_blocks)
            self._training_templates = templates.recorded
            reply = splits["train"].first_reply(loaded)
            remarks.append(f"Learned of the first: {reply[:150]!r}{'...' if reply[150:] else ''}")
        else:
            splits, content = self._read_text(corpus, loaded, eval_blocks)
        if corpus and corpus.unread:
            remarks.append(f"Keys that are not read: {listed(sorted(corpus.unread))}")
        self._remarks = remarks
        digest = hashlib.sha256()
        for part in (part for values in content for part in values.view(-1).split(1 << 20)):
            digest.update(part.long().numpy().tobytes())
        self.digest = digest.hexdigest()
        super().__init__(splits, workers, eval_batch_size)

    def _read_chats(
        self, corpus: Corpus, reader: ChatReader, eval_blocks: int
    ) -> tuple[Splits, list[Tensor]]:
        given = {
            split: reader.read(corpus.records(split), _fewest(split, corpus.files))
            for split in corpus.files
        }
        reader.warn()
        self._chats = [read.chats for read in given.values()]
        content = [part for c in self._chats for part in (c.tokens, c.learned, c.spans)]
        return split_chats(given, eval_blocks), content

    def _read_text(
        self, corpus: Corpus | None, tokenizer: Any, eval_blocks: int
    ) -> tuple[Splits, list[Tensor]]:
        files: Mapping[str, Any] = corpus.files if corpus else {"train": ["the reference"]}
        given, block = {}, self.block
        for split, paths in files.items():
            documents = corpus.documents(split) if corpus else text.python_reference()
            tokens, _ = given[split] = tokenise(documents, tokenizer)
            if len(tokens) < (least := _fewest(split, files) * block):
                fix = f"give {least} or more, or lower task.block"
                raise ValueError(f"{paths[0]} has {len(tokens)} tokens; {fix}")
        content = [tokens[: len(tokens) // block * block] for tokens, _ in given.values()]
        return split_text(given, block, eval_blocks), content

    def setup(self, model: nn.Module, context: Any) -> None:
        if self._chats:
            check_length(model, max(int(c.spans.diff().max()) for c in self._chats), "max_length")
        else:
            check_length(model, self.block, "block")
        super().setup(model, context)

    def data_summary(self) -> str:
        summary = super().data_summary()
        if self._chats:
            count = sum(len(chats.tokens) for chats in self._chats)
            learned = sum(int(chats.learned.count_nonzero()) for chats in self._chats)
            summary = summary.replace("samples", f"chats of {count:,} tokens")
            summary += f"; the loss is on the assistant's {learned:,}"
        return "\n".join([summary, *self._remarks])

    def export_metadata(self) -> dict[str, Any]:
        metadata = {
            "tokenizer": self._tokenizer_name,
            "training_templates": dict(self._training_templates),
            "older_chat_hashes": self._older_chat_hashes,
        }
        return {key: value for key, value in metadata.items() if value}

    def prepare(self, batch: Any, position: int | None) -> Any:
        return tuple(part.long() for part in batch)  # they are stored in 32 bits

    def measure(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        tokens, labels = batch[0][:, :-1], batch[-1][:, 1:]  # a text's tokens are its labels
        logits = model(input_ids=tokens, use_cache=False).logits.float()
        losses = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
        losses = losses.view(len(tokens), -1)
        if not self._chats:
            return {"loss": losses.mean(1)}
        return {"loss": losses.sum(1), "tokens": (labels != IGNORED).sum(1)}

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        if not self._chats:
            return super().loss(model, batch)
        measured = self.measure(model, batch)
        return measured["loss"].sum() / measured["tokens"].sum()

    def batch_weight(self, batch: Any) -> Tensor | None:
        return (batch[-1][:, 1:] != IGNORED).sum() if self._chats else None

    def evaluate(self, model: nn.Module, split: str) -> dict[str, float]:
        means = super().evaluate(model, split)
        loss = _for_each_token(means["loss"], means["tokens"]) if self._chats else means["loss"]
        perplexity = math.inf if loss > 700 else math.exp(loss)
        influences = (perplexity * group for group in getattr(loss, "samples", ()))
        return {"loss": loss, "perplexity": Measured(perplexity, *influences)}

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


def _for_each_token(summed: float, tokens: float) -> float:
    """From the means over the chats. A chat is one sample, since its tokens are not independent."""
    loss = summed / tokens
    if isinstance(summed, Measured) and isinstance(tokens, Measured):
        return Measured(loss, (summed.samples[0] - loss * tokens.samples[0]) / tokens)
    return loss


def _fewest(split: str, given: Collection[str]) -> int:
    """The samples that a split needs: its own one, and in training one for each missing split."""
    return 1 + len(history.SPLITS) - len(given) if split == "train" else 1


def _settings_of(model: nn.Module) -> dict[str, Any]:
    """Those of its config that describe the model, and not where or how it was loaded."""
    settings: Any = getattr(getattr(model, "config", None), "to_dict", dict)()
    plain = {k: v for k, v in settings.items() if isinstance(v, int | float | str)}
    return {k: v for k, v in plain.items() if not k.startswith(("_", "transformers_"))}
