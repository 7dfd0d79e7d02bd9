# One pass over the weights on a CPU too, where that counts for a large model with small batches.
defaults:
  - adamw
  - _self_

fused: true
