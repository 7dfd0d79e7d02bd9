# @package _global_
model:
  _target_: tasks.models.language.lora
  name: distilbert/distilgpt2
  dtype: float32
  rank: 8
  alpha: 16
  modules: all-linear
recipe:
  lr: 1e-3
