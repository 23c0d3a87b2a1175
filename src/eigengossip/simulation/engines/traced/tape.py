"""Tracers for rows of parameters, which record what is done with them.

Anything that is not elementwise, or a product with a sparse matrix, raises an error. Narrow arrays,
such as a weight for each node, are real, and are computed as the step is recorded.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NoReturn, TypeAlias

import numpy as np
from scipy import sparse

from eigengossip.algorithms.round import Handle, Message, Round
from eigengossip.algorithms.rows import Rows
from eigengossip.algorithms.traffic import Edges
from eigengossip.core.arrays import Array
from eigengossip.gossip.mixing import Mixing

#: A name, a number of rows, the positions of the operands, and which number or matrix it uses.
Operation: TypeAlias = tuple[str, int, tuple[int, ...], int]

_MOST_OPERATIONS = 400
_UFUNCS = {"add", "subtract", "multiply", "divide", "maximum", "minimum"}
_UFUNCS |= {"negative", "absolute", "sqrt", "sign"}


@dataclass
class Tape:
    """One round's operations on rows of some width. They hold none of its numbers or matrices."""

    width: int
    dtype: np.dtype[Any]
    operations: list[Operation] = field(default_factory=list)
    numbers: list[float] = field(default_factory=list)
    matrices: dict[Mixing, int] = field(default_factory=dict)

    def record(self, name: str, rows: int, *operands: int, which: int = 0) -> "Traced":
        """Append an operation, and return its result."""
        if (position := len(self.operations)) > _MOST_OPERATIONS:
            raise NotImplementedError
        self.operations.append((name, rows, operands, which))
        return Traced(self, position, rows)

    def operand(self, value: Any, rows: int) -> int:
        """Return the position of traced rows, of a number, or of a number for each row."""
        if type(value) is Traced and value.tape is self and value.rows == rows:
            return value.position
        first = len(self.numbers)
        if isinstance(value, float | int) or np.size(value) == 1:
            self.numbers.append(value if isinstance(value, float | int) else np.ravel(value).item())
            return self.record("number", rows, which=first).position
        if value.shape != (rows, 1):
            raise NotImplementedError
        self.numbers += value.ravel().tolist()
        return self.record("column", rows, which=first).position


def _untraceable(*arguments: Any, **options: Any) -> NoReturn:
    raise NotImplementedError


def _operator(name: str, *, reflected: bool = False) -> Callable[..., "Traced"]:
    def apply(self: "Traced", other: Any) -> "Traced":
        operands = self.position, self.tape.operand(other, self.rows)
        return self.tape.record(name, self.rows, *(operands[::-1] if reflected else operands))

    return apply


def _in_place(operator: Callable[..., "Traced"]) -> Callable[..., "Traced"]:
    def apply(self: "Traced", other: Any) -> "Traced":
        self.position = operator(self, other).position
        return self

    return apply


class Traced:
    """The result of an operation on a `Tape`, with a part of the interface of a NumPy array."""

    __slots__ = "position", "rows", "tape"
    ndim, device = 2, "cpu"

    def __init__(self, tape: Tape, position: int, rows: int) -> None:
        self.tape, self.position, self.rows = tape, position, rows

    shape = property(lambda self: (self.rows, self.tape.width))
    dtype = property(lambda self: self.tape.dtype)
    itemsize = property(lambda self: self.tape.dtype.itemsize)
    nbytes = property(lambda self: self.rows * self.tape.width * self.itemsize)

    def __len__(self) -> int:
        return self.rows

    def __neg__(self) -> "Traced":
        return self.tape.record("negative", self.rows, self.position)

    def __abs__(self) -> "Traced":
        return self.tape.record("absolute", self.rows, self.position)

    def __truediv__(self, other: Any) -> "Traced":
        return _operator("divide")(self, other) if type(other) is Traced else self * (1 / other)

    def __pow__(self, power: float) -> "Traced":
        if power == 0.5:
            return self.tape.record("sqrt", self.rows, self.position)
        if power not in (1, 2, 3, 4):
            raise NotImplementedError
        return self.copy() if power == 1 else self * self ** (power - 1)

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("multiply")
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __rtruediv__ = _operator("divide", reflected=True)
    __iadd__, __isub__ = _in_place(__add__), _in_place(__sub__)
    __imul__, __itruediv__ = _in_place(__mul__), _in_place(__truediv__)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method != "__call__" or options or ufunc.__name__ not in {*_UFUNCS, "square"}:
            return NotImplemented
        if ufunc is np.square:
            return self * self
        operands = [self.tape.operand(each, self.rows) for each in inputs]
        return self.tape.record(ufunc.__name__, self.rows, *operands)

    __array__ = __array_function__ = __bool__ = __eq__ = __ne__ = __iter__ = _untraceable

    def __getitem__(self, index: Any) -> Any:
        """Take some rows by their numbers, or all columns, or some only to multiply them by 0."""
        if isinstance(index, np.ndarray) and index.ndim == 1 and index.dtype.kind == "i":
            listed = np.arange(len(index)), index % self.rows, np.ones(len(index))
            return self.times(_matrix((len(index), self.rows), *listed))
        rows, columns = index
        if rows != slice(None) or not isinstance(columns, slice):
            raise NotImplementedError
        if (taken := range(self.tape.width)[columns]) == range(self.tape.width):
            return self
        return _Unread(np.zeros((self.rows, len(taken)), self.dtype))

    def copy(self) -> "Traced":
        """Return the same values."""
        return Traced(self.tape, self.position, self.rows)

    def astype(self, dtype: Any, copy: bool = True) -> "Traced":
        """Return the rows in the type that they have."""
        if dtype != self.dtype:
            raise NotImplementedError
        return self.copy() if copy else self

    def clip(self, least: Any, most: Any) -> "Traced":
        """Return the rows within two bounds."""
        return _operator("minimum")(_operator("maximum")(self, least), most)

    def rounded_to_bfloat16(self) -> "Traced":
        """Return the nearest numbers of 8 significant bits."""
        return self.tape.record("bfloat16", self.rows, self.position)

    def times(self, mixing: Mixing, name: str = "product") -> "Traced":
        """Return ``mixing @ self``. A ``correction`` sums the differences from each row's value."""
        if mixing.direct.shape[1] != self.rows:
            raise NotImplementedError
        if mixing.rank:
            into, out_of, diagonal = _factors(mixing)
            mixed = self.times(into).times(out_of)
            if diagonal is None:
                return mixed + self.times(Mixing.of(mixing.direct))
            return mixed + diagonal * self if diagonal.any() else mixed
        tape, matrices = self.tape, self.tape.matrices
        sent = tape.record("copy", self.rows, self.position).position
        return tape.record(name, mixing.n, sent, which=matrices.setdefault(mixing, len(matrices)))


@dataclass
class _Unread:
    """Some columns, as in ``0 * x[:, :1]``, whose values must not matter."""

    zeros: Array
    __array__ = __array_ufunc__ = __bool__ = __eq__ = _untraceable

    def __mul__(self, other: Any) -> Array:
        return self.zeros if other == 0 else NotImplemented

    __rmul__ = __mul__


class TracedRound(Round):
    """A round that records what is done with traced rows, and does the rest."""

    def __init__(self, now: Round, mixing: Mixing) -> None:
        assert now.traffic
        vars(self).update(vars(now))
        self._mixing, self._gossip = mixing, now.traffic.gossip
        self._of_arrays, self.multiply, self.uniform = now.multiply, self._times, _untraceable

    @property
    def edges(self) -> Edges:
        """The links that this round uses."""
        return _TracedEdges(*super().edges)

    def start_correction(self, message: Message) -> Handle:
        """Start a `correction`."""
        rows = self._send(message)
        if self._gossip.doubly_stochastic:
            if type(rows) is Traced and not self._mixing.rank:
                return lambda: rows.times(_hollow(self._mixing), "correction")
            rows = rows - rows[np.zeros(len(rows), int)]
        return lambda: self._times(rows) - rows

    def _times(self, rows: Rows) -> Rows:
        if type(rows) is not Traced:
            return self._of_arrays(rows)
        return rows.copy() if self._mixing is self._gossip.identity else rows.times(self._mixing)


class _TracedEdges(Edges):
    def sum(self, values: Rows, *, weighted: bool = False) -> Rows:
        count = len(self.owners)
        weights = self.weights if weighted else np.ones(count)
        matrix = _matrix((self.rows, count), self.owners, np.arange(count), weights)
        return (
            values.times(matrix)
            if type(values) is Traced
            else (matrix @ values).astype(values.dtype)
        )


def _matrix(shape: tuple[int, int], *entries: Array) -> Mixing:
    """Return the same object for the same rows, columns and weights, as that is compiled once."""
    return _from_bytes(shape, np.array(entries, float).tobytes())


@lru_cache(16)
def _from_bytes(shape: tuple[int, int], entries: bytes) -> Mixing:
    *places, weights = np.frombuffer(entries).reshape(3, -1)
    return Mixing.of(sparse.csr_array((weights, np.array(places, int)), shape))


@lru_cache(16)
def _hollow(mixing: Mixing) -> Mixing:
    """Return a matrix without its diagonal."""
    return Mixing.of((mixing.direct - sparse.diags_array(mixing.direct.diagonal())).tocsr())


@lru_cache(4)
def _factors(mixing: Mixing) -> tuple[Mixing, Mixing, Array | None]:
    """Return the two factors of a low rank, and the rest if that is a diagonal."""
    into, out_of = (Mixing.of(sparse.csr_array(it)) for it in (mixing.right.T, mixing.left))
    diagonal = np.array_equal(*mixing.direct.nonzero())
    return into, out_of, mixing.direct.diagonal()[:, None] if diagonal else None
