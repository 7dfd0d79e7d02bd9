"""Fine-tuning a Hugging Face encoder to classify texts."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from tasks.base import Context
from tasks.data import notes, split_files
from tasks.data.labelled_texts import read_texts
from tasks.dataset import DatasetTask
from tasks.models.language import check_length, load_pretrained, padding_id


class TextClassification(DatasetTask):
    """Classifies the texts of a table by cross-entropy, and reports `loss` and `accuracy`.

    The model is called with `input_ids` and `attention_mask`, and gives logits.

    Args:
        tokenizer: a model's name on the Hugging Face Hub, or a folder.
        root: a CSV, JSON, JSON Lines or Parquet file, or a folder of splits.
        field, label: the columns of the texts and of their labels, in any letter case. Labels are
            names or whole numbers.
        max_length: the tokens at which a text is cut, unless the tokenizer's limit is lower.
        workers, eval_batch_size: see `DatasetTask`.

    Raises:
        ValueError: if the table cannot be read, is over 2 GB, or has fewer than two classes.
        OSError: if the tokenizer cannot be loaded.

    Example::

        python -m trainer task=text task.root=reviews.csv +ema=warmup
    """

    def __init__(
        self,
        tokenizer: str,
        root: str | None,
        field: str = "text",
        label: str = "label",
        max_length: int = 512,
        workers: int = 0,
        eval_batch_size: int = 32,
    ) -> None:
        if root is None:
            raise ValueError("give a table of texts and labels, as in task.root=reviews.csv")
        files = split_files.find(root)
        loaded = load_pretrained("AutoTokenizer", tokenizer)
        loaded.pad_token_id = padding_id(loaded)
        if max_length <= (special := loaded.num_special_tokens_to_add()):
            raise ValueError(f"max_length is {max_length}; use more than {special}")
        self.max_length = min(max_length, loaded.model_max_length)
        self._tokenizer_name = str(tokenizer)
        splits, self._unread = read_texts(files, str(field), str(label), loaded, self.max_length)
        super().__init__(splits, workers, eval_batch_size)
        self.classes: list[str] = splits["train"].classes

    def model_arguments(self) -> dict[str, Any]:
        return {"num_classes": len(self.classes), "label_names": self.classes}

    def setup(self, model: nn.Module, context: Context) -> None:
        check_length(model, max(int(s.lengths.max()) for s in self.splits.values()), "max_length")
        super().setup(model, context)

    def data_summary(self) -> str:
        texts = super().data_summary().replace("samples", "texts")
        summary = f"{texts} of {len(self.classes)} classes: {notes.listed(self.classes)}"
        if cut := sum(int((s.lengths == self.max_length).sum()) for s in self.splits.values()):
            summary += f"\n{cut:,} of them are cut at {self.max_length} tokens"
        if self._unread:
            summary += f"\nColumns that are not read: {notes.listed(self._unread)}"
        return summary

    def export_metadata(self) -> dict[str, Any]:
        tokens = {"tokenizer": self._tokenizer_name, "max_length": self.max_length}
        return {"label_names": self.classes} | tokens

    def measure(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        inputs, labels = batch
        outputs = model(**inputs)
        logits = getattr(outputs, "logits", outputs).float()
        if logits.shape != (len(labels), len(self.classes)):
            problem = f"the model gives shape {tuple(logits.shape)} for {len(self.classes)} classes"
            raise ValueError(f"{problem}; use model=encoder or model=lora")
        loss = F.cross_entropy(logits, labels, reduction="none")
        return {"loss": loss, "accuracy": logits.argmax(1) == labels}
