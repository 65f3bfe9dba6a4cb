"""Tables with named columns, as sources."""
