"""The protocol between sites, as a state machine with no I/O.

It knows nothing of sockets, threads, tensors or the clock, so tests run it on a fake network.
`machine.Protocol` is its entry point.
"""
