"""Which matrix each gossip step uses, and how a round combines its steps."""
