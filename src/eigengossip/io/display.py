"""Numbers and tables for people: in a terminal, a page or a notebook."""

import math
from collections.abc import Iterable, Mapping
from html import escape
from typing import Any

_SPANS = ((2 * 86400, 86400, "days"), (7200, 3600, "h"), (120, 60, "min"), (1, 1, "s"))


def figure(value: float | None, error: float | None = None, digits: int = 4) -> str:
    """Format a number, to the precision of its error if it has one. A missing one is a dash.

    >>> figure(0.301234, 0.00042), figure(0.0, 0.7), figure(12345.6), figure(None)
    ('0.30123 ± 0.00042', '0.00 ± 0.70', '12,346', '-')
    """
    if value is None or math.isnan(value):
        return "-"
    if not error or not math.isfinite(error) or not math.isfinite(value):
        return f"{value:,.0f}" if 10**digits <= abs(value) < 1e9 else f"{value:.{digits}g}"
    if not 1e-4 <= abs(value or error) < 1e6:
        return f"{value:.2e} ± {error:.0e}"
    places = min(max(0, 1 - math.floor(math.log10(float(f"{error:.1e}")))), 6)
    return f"{value:.{places}f} ± {error:.{places}f}"


def duration(seconds: float, error: float | None = None) -> str:
    """Format a time in a unit that suits it. An endless one is a dash.

    >>> duration(0.01234), duration(200, 31), duration(math.inf)
    ('12.3 ms', '3.33 ± 0.52 min', '-')
    """
    if not math.isfinite(seconds):
        return "-"
    _, size, unit = next((span for span in _SPANS if seconds >= span[0]), (0, 0.001, "ms"))
    return f"{figure(seconds / size, error and error / size, 3)} {unit}"


def volume(size: float) -> str:
    """Format a number of bytes.

    >>> volume(2.6e10), volume(12)
    ('26 GB', '12 B')
    """
    power = min(int(math.log10(max(size, 1) * 1.0005) // 3), 5)
    return f"{figure(size / 1000**power, digits=3)} {' kMGTP'[power].strip()}B"


def money(dollars: float) -> str:
    """Format dollars. Endless ones are a dash.

    >>> money(12345.6), money(3.5), money(0.00123)
    ('$12,346', '$3.50', '$0.0012')
    """
    if not math.isfinite(dollars):
        return "-"
    return "$" + format(dollars, ",.0f" if dollars >= 100 else ".2f" if dollars >= 0.1 else ".2g")


def html_table(rows: Iterable[Mapping[str, Any]], *remarks: str) -> str:
    """Return rows of numbers and text as HTML, in which text stays text.

    A column whose name ends in ``_error`` or ``_stderr`` joins the one that it is the error of.
    """
    listed = list(rows)
    errors = {
        key: next((name for name in (f"{key}_error", f"{key}_stderr") if name in listed[0]), "")
        for key in (listed[0] if listed else ())
    }
    keys = [key for key in errors if key not in errors.values()]

    def cell(row: Mapping[str, Any], key: str) -> str:
        if (value := row[key]) is None or isinstance(value, float):
            return figure(value, row.get(errors[key]))
        return escape(str(value))

    head = "".join(f"<th>{escape(key.replace('_', ' '))}</th>" for key in keys)
    lines = ("".join(f"<td>{cell(row, key)}</td>" for key in keys) for row in listed)
    body = "".join(f"<tr>{line}</tr>" for line in lines)
    below = "".join(f"<p>{escape(remark)}</p>" for remark in remarks)
    # Jupyter would take dollar signs in a name for mathematics.
    return (
        '<div class="tex2jax_ignore mathjax_ignore">'
        f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>{below}</div>"
    )


def picked(record: object, keys: str) -> dict[str, Any]:
    """Return some attributes of a result, as a row."""
    return {key: getattr(record, key) for key in keys.split()}
