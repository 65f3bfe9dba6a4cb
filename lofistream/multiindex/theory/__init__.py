"""What can be known of a link with no data."""
