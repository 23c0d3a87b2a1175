"""Jobs whose nodes come, go and lag: those with ``survive``, or with a time for ``every``.

No node is special. The first rank of each keeps its connections (`overlay`), learns who is there
(`roster`), and decides whose model it goes on with (`membership`). Its other ranks follow.
"""
