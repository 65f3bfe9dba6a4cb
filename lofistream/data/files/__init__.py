"""Files that other programs wrote, as sources."""
