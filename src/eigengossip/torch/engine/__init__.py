"""All nodes of a run on one device."""
