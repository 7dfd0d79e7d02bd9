# A constant decay given in samples, so that it holds across batch sizes.
strategy: state_dict
half_life: 4000
