# @package _global_
defaults:
  - /task/digits@task
  - _self_

task:
  data: image_folder
  root: null  # the folder of your pictures
  image_size: null  # that of the pretrained or initial weights, or else 64
  shift: 0  # a shifted or mirrored picture may be of another class, so these are yours to set
  flip: false
train:
  steps: 2000
  batch_size: 32
  eval_every: 100
