"""The rounds of one rank: when they are taken, and how their messages travel in chunks."""
