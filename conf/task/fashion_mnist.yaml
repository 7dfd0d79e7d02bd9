# @package _global_
defaults:
  - /task/digits@task
  - _self_

task:
  data: fashion_mnist
  root: data
  augment: false
train:
  steps: 7200
  batch_size: 64
  eval_every: 400
