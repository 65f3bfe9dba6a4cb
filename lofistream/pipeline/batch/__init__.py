"""Runs and sweeps as batch jobs. docs/batch.md is the manual."""
