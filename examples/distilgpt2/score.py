"""Prints a model's loss on the text that train.py held out: `score.py FOLDER [val|test]`."""

import sys

import torch
from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
blocks = torch.load("held_out.pt")[sys.argv[2] if sys.argv[2:] else "val"]
with torch.no_grad():
    losses = [model(batch, labels=batch).loss for batch in blocks.split(8)]
print(f"loss {torch.stack(losses).mean():.4f}")
