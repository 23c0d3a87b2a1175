"""The files of a sweep."""
