# DiffusionNFT's acting policy: the decay rises along a line.
strategy: rollout
schedule:
  _target_: ema.Linear
  start: 0
  end: 0.5
  steps: 500
