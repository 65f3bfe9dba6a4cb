"""Runs and sweeps as batch jobs. docs/batch.md is the manual."""

from lofistream.pipeline.batch.state import job_state

__all__ = ["job_state"]
