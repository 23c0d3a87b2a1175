"""Decentralized algorithms, as arithmetic around ``mix``.

An algorithm steps arrays of shape ``(rows, d)`` and reaches other nodes only through ``mix``, so it
cannot tell whether it holds every node or one.
"""
