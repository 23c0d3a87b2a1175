"""Sites on emulated links, with and without faults."""
