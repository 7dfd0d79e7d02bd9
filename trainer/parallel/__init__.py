"""Ranks, devices and sharding. `ranks` imports no torch, and every stage may use it."""
