_target_: trainer.lr.cosine
steps: ${train.steps}
warmup: 100
final: 0  # as a share of the optimizer's lr
