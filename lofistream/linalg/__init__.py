"""Solvers. They see products and matrices, never rows."""
