_target_: torch.optim.SGD
lr: 0.05
momentum: 0.9
weight_decay: 0
