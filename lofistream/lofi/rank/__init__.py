"""Choosing a filter's rank, and testing its directions. `vetting` is the way in."""
