# A power-function average whose width is sigma_rel of the run so far.
strategy: state_dict
sigma_rel: 0.05
