"""Data sets by name, from a folder, from a file or from arrays."""
