"""The report: one page on a run or a sweep. docs/report.md describes it."""
