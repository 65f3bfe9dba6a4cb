"""Generators: rows that workers compute from a recipe, seeds and row numbers."""
