# Lowers the rate when the raw weights' validation metric has stopped improving.
_target_: torch.optim.lr_scheduler.ReduceLROnPlateau
factor: 0.3
patience: 2  # evaluations without a gain that it lets pass
