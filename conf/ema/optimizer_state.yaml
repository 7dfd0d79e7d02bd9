defaults:
  - warmup
  - _self_

strategy: optimizer_state
