# @package _global_
model:
  _target_: tasks.models.language.causal_lm
  name: distilbert/distilgpt2
  dtype: float32
recipe:
  lr: 1e-4
