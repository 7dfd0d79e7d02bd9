"""Other projects' checkpoints. Only `ema.read_checkpoint` and `ema.Checkpoint` are public."""
