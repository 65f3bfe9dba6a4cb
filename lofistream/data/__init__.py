"""Sources of rows, and the writing of stores."""
