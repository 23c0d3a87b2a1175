"""The look that all figures share, and saving them."""

import io
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from eigengossip.io.files import NOT_XML, PathLike, replacing

if TYPE_CHECKING:
    from matplotlib.axis import Axis
    from matplotlib.figure import Figure

FORMATS = (".png", ".pdf", ".svg")
WIDTH = 7.0  # inches: the text width of a two-column paper
# Okabe and Ito's colours stay apart under colour blindness, and the markers do in grey print.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#555555")
_MARKERS = "os^Dv"
_MOST_COLUMNS = 4  # of a legend
#: The style of a target or a forecast.
DASHED: dict[str, Any] = {"color": "black", "linestyle": (0, (3, 2)), "linewidth": 0.8}
_STYLE: Any = {
    "font.size": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": "medium",
    "axes.grid": True,
    "axes.axisbelow": True,
    "errorbar.capsize": 2,
    "grid.color": "0.92",
    "lines.linewidth": 1.2,
    "lines.markersize": 3,
    "pdf.fonttype": 42,  # Publishers refuse Type 3 fonts.
    "savefig.dpi": 200,
}


def check_format(path: PathLike) -> None:
    """Refuse a file name that names no format of figure."""
    if Path(path).suffix.lower() not in FORMATS:
        raise ValueError(
            f"Cannot tell a figure's format from {path}; end it in .png, .pdf or .svg."
        )


def look(index: int) -> dict[str, Any]:
    """Return the colour and the marker of a series."""
    return {"color": _COLOURS[index % len(_COLOURS)], "marker": _MARKERS[index % len(_MARKERS)]}


@contextmanager
def drawing(height: float, path: PathLike | None, width: float = WIDTH) -> Iterator["Figure"]:
    """Yield an empty figure, and then save it if there is a path."""
    import matplotlib as mpl

    from eigengossip.report.figure import Figure

    if path is not None:
        check_format(path)
    with mpl.rc_context(_STYLE):
        figure = Figure((width, height), layout="constrained")
        yield figure
    if path is not None:
        save(figure, path)


def save(figure: "Figure", path: PathLike) -> None:
    """Write a figure in the format of its suffix."""
    with replacing(path) as scratch:
        scratch.write_bytes(rendered(figure, scratch.suffix[1:].lower(), {}))


def rendered(figure: "Figure", kind: str, settings: dict[str, Any]) -> bytes:
    """Return a figure as the bytes of a file, under further settings of Matplotlib's."""
    import matplotlib as mpl

    with mpl.rc_context(_STYLE | settings), io.BytesIO() as file:
        figure.savefig(file, format=kind)
        content = file.getvalue()
    if kind == "svg":
        return NOT_XML.sub("\N{REPLACEMENT CHARACTER}", content.decode()).encode()
    return content


def add_legend(
    figure: "Figure",
    entries: Sequence[tuple[str, dict[str, Any]]],
    is_math: Callable[[str], bool] = lambda text: False,
) -> None:
    """Put labels, plain text as a rule, below the panels, and grow the figure to hold them."""
    from matplotlib.lines import Line2D

    handles, blanks = [Line2D([], [], **style) for _, style in entries], [" "] * len(entries)
    for most in range(_MOST_COLUMNS, 0, -1):
        rows = math.ceil(len(entries) / most)
        layout: dict[str, Any] = {"ncols": math.ceil(len(entries) / rows), "columnspacing": 1.2}
        legend = figure.legend(handles, blanks, loc="outside lower center", frameon=False, **layout)
        for text, (label, _) in zip(legend.get_texts(), entries, strict=True):
            text.set(text=label, parse_math=is_math(label))
        box = legend.get_window_extent()
        if box.width <= 0.97 * figure.bbox.width or rows == len(entries):
            break
        legend.remove()
    figure.set_figheight(figure.get_figheight() + box.height / figure.dpi)


def shortened(name: str, most: int = 70) -> str:
    """Leave out the middle of a name that would not fit."""
    half = most // 2
    return name if len(name) <= most else f"{name[:half]}\N{HORIZONTAL ELLIPSIS}{name[1 - half :]}"


def plain_ticks(axis: "Axis") -> None:
    """Label a logarithmic axis in ordinary numbers, as densely as its range allows."""
    from matplotlib.ticker import AutoLocator, LogLocator, NullFormatter, NullLocator

    low, high = axis.get_view_interval()
    if high > 300 * low or high < 1e-3 or high > 1e6:
        return
    if high < 4 * low:
        axis.set_major_locator(AutoLocator())
        axis.set_minor_locator(NullLocator())
    else:
        axis.set_major_locator(LogLocator(subs=(1, 2, 3, 5, 7) if high < 12 * low else (1, 2, 5)))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(NullFormatter())


def counting_ticks(axis: "Axis", unit: str | None) -> None:
    """Label a logarithmic axis of counts, with prefixes such as k and M if they have a unit."""
    from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

    low, high = axis.get_view_interval()
    if high < 30 * low:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axis.set_major_formatter(EngFormatter(unit) if unit else "{x:,.10g}")
    axis.set_minor_formatter(NullFormatter())


def gain_label(gain: float | None, name: str = "Q") -> str:
    """Return ``Q = ...`` for a legend."""
    if gain is None:
        return f"no {name}"
    return f"{name} = " + ("\N{INFINITY}" if gain == float("inf") else f"{round(gain, 12):.3g}")
