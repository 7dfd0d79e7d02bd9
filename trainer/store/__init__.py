"""A run's folder: its files, checkpoints, metrics, loggers and plots."""
