# @package _global_
# A U-Net diffusion model on Fashion-MNIST, sized for a CPU.
defaults:
  - override /model: unet
  - override /task: diffusion
  - override /ema: warmup
  - _self_

task:
  data: fashion_mnist
  samples: 512
  sampling_steps: 8
  eval_batch_size: 64
train:
  steps: 2400
  batch_size: 32
  eval_every: 600
