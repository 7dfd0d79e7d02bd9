# Warm-up, stable, decay: a constant rate that falls linearly at the end.
_target_: trainer.lr.wsd
steps: ${train.steps}
warmup: 100
decay_share: 0.2  # of the steps
final: 0  # as a share of the optimizer's lr
