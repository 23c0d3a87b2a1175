"""Networks and gossip in files."""
