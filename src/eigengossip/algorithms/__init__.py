"""Algorithms: a rule, composed with an optimiser, a timing, a codec and an outer step.

An algorithm steps arrays of shape ``(rows, d)`` and reaches other nodes only through its `Round`,
so it cannot tell whether it holds every node or one.
"""
