# The plain mean of all steps after `start`.
strategy: state_dict
schedule:
  _target_: ema.Uniform
