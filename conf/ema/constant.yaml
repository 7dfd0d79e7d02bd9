# The same decay at every step.
strategy: state_dict
schedule:
  _target_: ema.Constant
decay: 0.99
