"""What is done with runs afterwards: reading weights, export, post-hoc search, compare."""
