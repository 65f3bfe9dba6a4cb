"""What can be asked of a model once it is fitted: diagnostics, training and baselines."""
