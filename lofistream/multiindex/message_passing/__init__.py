"""Approximate message passing (AMP), for a known link."""
