"""The engine under every strategy: finding the live tensors, updating and swapping. Not public."""
