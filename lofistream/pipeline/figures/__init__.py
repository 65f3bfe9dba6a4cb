"""Every plot, as a function from numbers to a figure. Nothing here reads rows."""
