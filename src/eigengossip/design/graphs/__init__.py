"""The best links, with or without costs."""
