"""Neural Low-Degree Filtering: filters, lifts, the readout and the fitted model."""
