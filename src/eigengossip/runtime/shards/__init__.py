"""Which rank of a site holds which of a model's columns, and moving columns between them."""
