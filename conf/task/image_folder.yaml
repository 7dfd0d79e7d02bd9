# @package _global_
defaults:
  - /task/digits@task
  - _self_

task:
  data: image_folder
  root: null  # the folder of your pictures
  image_size: 64
  shift: 4
  flip: true
train:
  steps: 2000
  batch_size: 32
  eval_every: 100
