"""``python -m eigengossip``."""

from eigengossip.cli import main

main()
