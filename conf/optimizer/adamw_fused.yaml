# Fused on any device; `adamw` is so on a CPU and on CUDA.
defaults:
  - adamw
  - _self_

fused: true
