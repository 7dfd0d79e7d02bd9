"""Reading checkpoints a block at a time, and laying out a new one like them. No model is needed."""
