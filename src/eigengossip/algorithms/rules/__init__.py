"""What is mixed, and what is done with it. Each rule is an `Algorithm` by itself."""
