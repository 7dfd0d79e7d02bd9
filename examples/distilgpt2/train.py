"""Fine-tunes distilgpt2 with Hugging Face's Trainer, and leaves 16 checkpoints in `run`.

The callback is here only for comparison: it tracks the averages that are then rebuilt.
"""

from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from ema.integrations.transformers import EMACallback

NAME, DECAYS = "distilbert/distilgpt2", [0.95, 0.98]

tokenizer = AutoTokenizer.from_pretrained(NAME, pad_token="<|endoftext|>")
lines = dict.fromkeys("\n".join(topics.values()).splitlines())  # the topics repeat each other
tokens = torch.tensor(tokenizer("\n".join(lines), verbose=False).input_ids)
blocks = tokens[: len(tokens) // 64 * 64].view(-1, 64)
blocks = blocks[torch.randperm(len(blocks), generator=torch.Generator().manual_seed(0))]
torch.save({"val": blocks[:96].clone(), "test": blocks[96:192].clone()}, "held_out.pt")

arguments = TrainingArguments(
    "run",
    max_steps=240,
    save_steps=15,
    save_only_model=True,
    per_device_train_batch_size=4,
    learning_rate=3e-4,
    lr_scheduler_type="constant",
    report_to="none",
)
trainer = Trainer(
    AutoModelForCausalLM.from_pretrained(NAME),
    arguments,
    train_dataset=[{"input_ids": block, "labels": block} for block in blocks[192:]],
    processing_class=tokenizer,
)
trainer.add_callback(callback := EMACallback(trainer, decay=DECAYS))
trainer.train()
for decay in DECAYS:
    callback.save_model(f"live-{decay}", f"ema-{decay}")
