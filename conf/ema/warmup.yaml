# min(decay, (1 + n) / (offset + n)): suits a run of any length.
strategy: state_dict
schedule:
  _target_: ema.Warmup
  offset: 10
decay: 0.999
