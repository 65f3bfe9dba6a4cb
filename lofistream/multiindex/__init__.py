"""Gaussian multi-index models: links, their theory, and the estimators."""
