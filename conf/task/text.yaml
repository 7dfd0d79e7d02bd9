# @package _global_
defaults:
  - override /model: encoder
  - override /optimizer: adamw_fused
  - _self_

task:
  _target_: tasks.text.TextClassification
  tokenizer: ${model.name}
  root: null  # your table
  field: text
  label: label
  max_length: 512
  workers: 0
  eval_batch_size: 32
model:
  name: distilbert/distilbert-base-uncased  # for model=lora too
train:
  steps: 500
  batch_size: 16
  eval_every: 50
  log_every: 10
  clip: 1
checkpoint:
  every: 100
