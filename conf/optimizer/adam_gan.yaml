# With less momentum than usual, since each network's target keeps moving.
_target_: torch.optim.Adam
lr: 1e-3
betas: [0.5, 0.999]
