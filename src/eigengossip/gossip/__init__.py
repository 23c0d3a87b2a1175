"""Who talks to whom, with what weights, in each round."""
