"""Workers on the nodes of a batch system, which a site file describes. See docs/batch.md."""
