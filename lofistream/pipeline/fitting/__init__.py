"""Fitting a job, with a run folder or without, and saying what was found."""
