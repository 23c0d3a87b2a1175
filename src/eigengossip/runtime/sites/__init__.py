"""Tensors between sites, as each rank of a site sees them.

A site's first rank runs the protocol, and carries the bytes of all its ranks. It tells the others
what it has decided, through a Gloo group of the site's own.
"""
