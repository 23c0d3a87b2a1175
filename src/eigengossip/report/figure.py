"""A figure that shows itself in a notebook, where Matplotlib's own needs pyplot to."""

import io

from matplotlib import figure


class Figure(figure.Figure):
    """A Matplotlib figure."""

    def _repr_png_(self) -> bytes:
        self.savefig(file := io.BytesIO(), format="png", dpi=120)
        return file.getvalue()
