"""Pipeline files, whole runs and run folders."""
