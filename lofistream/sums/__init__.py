"""Statistics: sums over rows of a function of features."""
