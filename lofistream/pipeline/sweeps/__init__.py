"""Sweeps: one pipeline over a grid of settings."""
