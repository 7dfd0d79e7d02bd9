# The first average teaches, with BatchNorm statistics of its own.
defaults:
  - warmup
  - _self_

decay: 0.99
