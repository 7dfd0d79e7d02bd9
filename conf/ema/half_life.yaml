# A constant decay, by its half-life in samples, so that it holds across batch sizes.
# The average's name gives that half-life in updates.
strategy: state_dict
half_life: 4000
