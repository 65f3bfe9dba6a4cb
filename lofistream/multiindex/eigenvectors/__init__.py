"""The spectral estimators: with a known link's optimal weights, and with learned ones."""
