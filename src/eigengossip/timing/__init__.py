"""How long a round takes on real links."""
