defaults:
  - warmup
  - _self_

strategy: state_dict
