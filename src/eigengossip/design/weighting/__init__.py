"""The best weights on given links."""
