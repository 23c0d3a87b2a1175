"""Files, tables, digests, and numbers for people to read."""
