# @package _global_
defaults:
  - override /model: gan
  - override /optimizer: adam_gan
  - _self_

task:
  _target_: tasks.gan.GAN
  data: digits
  root: data
  image_size: null
  latent: 32
  samples: 2048
  components: 32
  workers: 0
  eval_batch_size: 512
train:
  steps: 6000
  batch_size: 64
  eval_every: 500
  log_every: 100
