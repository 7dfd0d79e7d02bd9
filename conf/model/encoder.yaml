# @package _global_
model:
  _target_: tasks.models.language.encoder
  name: distilbert/distilbert-base-uncased
  dtype: float32
recipe:
  lr: 5e-5
