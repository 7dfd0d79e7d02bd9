# @package _global_
defaults:
  - override /model: causal_lm
  - _self_

task:
  _target_: tasks.language.Language
  tokenizer: ${model.name}
  root: null
  field: null
  block: 64
  eval_blocks: 16
  workers: 0
  eval_batch_size: 8
train:
  steps: 100
  batch_size: 2
  eval_every: 25
  log_every: 5
  clip: 1
checkpoint:
  every: 50
