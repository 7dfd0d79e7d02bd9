# @package _global_
# The control for "EMA beats raw": with a cosine schedule the raw weights settle by themselves.
defaults:
  - override /lr_schedule: cosine
  - override /task: fashion_mnist
  - override /ema: warmup
