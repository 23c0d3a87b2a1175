"""The noise gains of gossip and of algorithms: exact where that is quick, and else estimated."""
