"""What an optimiser, a codec and an outer step have in common."""

from eigengossip.algorithms.options import changed


class Part:
    """A part of an algorithm. If it has options, make it a frozen dataclass."""

    @property
    def built_in(self) -> bool:
        """Whether it comes with this package."""
        return type(self).__module__.startswith("eigengossip.")

    def __str__(self) -> str:
        options = " ".join(f"{key}={value}" for key, value in changed(self).items())
        return type(self).__name__ + f"({options})" * bool(options)
