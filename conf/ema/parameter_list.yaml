defaults:
  - warmup
  - _self_

strategy: parameter_list
