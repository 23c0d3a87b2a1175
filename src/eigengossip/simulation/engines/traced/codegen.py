"""Machine code for one tile of a traced round. LLVM takes some tens of milliseconds for it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils

from eigengossip.core.arrays import LINE_BYTES
from eigengossip.core.simd import STRIP_BYTES, horizontal_sum, multiply_add, splat
from eigengossip.simulation.engines.traced.layout import PRODUCTS, Layout

_INT, _INT32 = ir.IntType(64), ir.IntType(32)
_VISIT = ir.LiteralStructType([_INT32] * 4 + [_INT] * 2)  # `program.OPERATION`
_LINES = range(0, STRIP_BYTES, LINE_BYTES)
_AHEAD, _FLUSH_TO_ZERO = 2, 0x8000  # the rows by which inputs are fetched early; a bit of MXCSR
_ARITHMETIC = {"add": "fadd", "subtract": "fsub", "multiply": "fmul", "divide": "fdiv"}


class Shape(NamedTuple):
    """The sizes that are compiled in.

    Attributes
    ----------
    in_bytes
        Whether the features are bytes.
    terms, more
        How many terms every sum has at least, and whether any has more.
    """

    dtype: np.dtype[Any]
    outputs: int
    features: int
    batch_size: int
    in_bytes: bool
    terms: int = 0
    more: bool = False


class Arguments(NamedTuple):
    """Those of the function. All are integers, and all but the first two are addresses."""

    tile: Any
    count: Any  # of the visits
    visits: Any
    slots: Any
    weights: Any
    blocks: Any  # the address of each input, and then of each stored result
    numbers: Any
    scratch: Any
    features: Any
    next_features: Any
    residuals: Any
    parts: Any


class _Visit(NamedTuple):
    """A row, its own slot, and the range of the terms of its sums."""

    slot: Any
    row: Any
    first: Any
    last: Any


class Compiled(NamedTuple):
    """A function's address, which is valid for as long as its owner lives."""

    address: int
    owner: Any


@lru_cache(256)
def compiled(layout: Layout, shape: Shape) -> Compiled:
    """Return the function for a layout, which takes the `Arguments`."""
    module = ir.Module()
    kind = ir.FunctionType(ir.VoidType(), [_INT] * len(Arguments._fields))
    _Writer(ir.Function(module, kind, "tile"), layout, shape).write()
    machine = binding.Target.from_default_triple().create_target_machine(
        binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten(), jit=True
    )
    owner = binding.create_mcjit_compiler(binding.parse_assembly(str(module)), machine)
    owner.finalize_object()
    return Compiled(owner.get_function_address("tile"), owner)


class _Writer:
    """Writes a loop over visits. A visit loops over the outputs, and takes a strip line by line."""

    def __init__(self, function: ir.Function, layout: Layout, shape: Shape) -> None:
        self._layout, self._shape, size = layout, shape, shape.dtype.itemsize
        self._b = ir.IRBuilder(function.append_basic_block())
        self._given = Arguments(*function.args)
        self._real = ir.FloatType() if size == 4 else ir.DoubleType()
        self._line = ir.VectorType(self._real, LINE_BYTES // size)
        self._strip, self._row_bytes = STRIP_BYTES // size, shape.outputs * STRIP_BYTES
        self._places = {value: value for value in range(layout.inputs)}
        self._places |= {value: k for k, value in enumerate(layout.stored, layout.inputs)}

    def write(self) -> None:
        b = self._b
        with self._without_subnormals(), cgutils.for_range(b, self._given.count) as loop:
            visit = self._load(self._at(self._given.visits, loop.index, 32), _VISIT)
            kind, _, *fields = (b.zext(b.extract_value(visit, k), _INT) for k in range(6))
            for phase in range(len(self._layout.phases)):
                with b.if_then(b.icmp_unsigned("==", kind, _INT(phase))):
                    self._visit(phase, _Visit(*fields))
        b.ret_void()

    @contextmanager
    def _without_subnormals(self) -> Iterator[None]:
        """On x86, flush them to 0. They are slow there, and a momentum decays into them."""
        if not binding.get_process_triple().startswith("x86"):
            yield
            return
        b, (old, new) = self._b, (self._b.alloca(_INT32) for _ in range(2))
        self._intrinsic("x86.sse.stmxcsr", ir.VoidType(), old)
        b.store(b.or_(b.load(old), _INT32(_FLUSH_TO_ZERO)), new)
        self._intrinsic("x86.sse.ldmxcsr", ir.VoidType(), new)
        yield
        self._intrinsic("x86.sse.ldmxcsr", ir.VoidType(), old)

    def _visit(self, phase: int, visit: _Visit) -> None:
        """Write a phase for one row. What all its outputs share is found before their loop."""
        b, layout, shape = self._b, self._layout, self._shape
        own = [value for value, it in layout.phase_of.items() if it == phase]
        read = {operand for value in own for operand in layout.operations[value][2]} | set(own)
        rows = {value: self._row(value, visit.row) for value in self._places}
        constants = {value: self._constant(value, visit.row) for value in read}
        count = shape.terms if layout.phases[phase].matrix is not None else 0
        terms = [self._term(b.add(visit.first, _INT(k))) for k in range(count)]
        examples = [self._at(_INT(k), visit.row, shape.batch_size) for k in range(shape.batch_size)]
        features = self._features(self._given.features, examples)
        next_features = self._features(self._given.next_features, examples)

        def compute(line: int, offset: Any, residuals: list[Any]) -> Any:
            """Write one line of each value, and return that of x."""

            def in_scratch(value: int, slot: Any) -> Any:
                return self._at(b.add(slot, offset), _INT(layout.scratch[value]), self._row_bytes)

            @cache
            def found(value: int) -> Any:
                name, _, operands, _ = layout.operations[value]
                if layout.phase_of.get(value, phase) < phase:
                    return self._load(in_scratch(value, self._slot(visit.slot)))
                if name == "input":
                    return self._load(b.add(rows[value], offset))
                if name == "gradient":
                    return self._sum(zip(residuals, features[line], strict=True))
                if name in PRODUCTS:
                    centre = found(operands[0]) if name == "correction" else None
                    return self._product(partial(in_scratch, operands[0]), centre, terms, visit)
                return constants[value] or self._elementwise(name, *map(found, operands))

            results = {value: found(value) for value in own}  # before any input is overwritten
            for value, result in results.items():
                if value in layout.scratch:
                    self._store(result, in_scratch(value, self._slot(visit.slot)))
                if value in layout.stored:
                    self._store(result, b.add(rows[value], offset))
            for value in layout.streamed[phase::2]:
                ahead = self._at(b.add(rows[value], offset), _INT(_AHEAD), self._row_bytes)
                hint = b.inttoptr(ahead, cgutils.voidptr_t), *map(_INT32, (0, 3, 1))
                self._intrinsic("prefetch.p0", ir.VoidType(), *hint)
            return results.get(layout.x)

        def unpadded(line: int, offset: Any, residuals: list[Any]) -> Any:
            """Put 0 back beyond the last feature, whatever the arithmetic has made of it."""
            first = shape.features // self._strip * self._strip + line // shape.dtype.itemsize
            real = [first + k < shape.features for k in range(self._line.count)]
            x = self._load(address := b.add(rows[layout.x], offset))
            x = b.select(ir.VectorType(ir.IntType(1), len(real))(real), x, self._all(0))
            self._store(x, address)
            return x

        self._each_line(compute, examples, next_features)
        if layout.x in own:
            with b.if_then(
                b.icmp_unsigned("==", self._given.tile, _INT(shape.features // self._strip))
            ):
                self._each_line(unpadded, examples, next_features)

    def _each_line(
        self, write: Callable[..., Any], examples: list[Any], features: dict[int, list[Any]]
    ) -> None:
        """Write a loop over a row. If that gives x, score it on the features of some examples."""
        b, given, shape = self._b, self._given, self._shape
        with cgutils.for_range(b, _INT(shape.outputs)) as loop:
            places = [self._at(loop.index, it, shape.outputs) for it in examples]
            residuals = [self._number(given.residuals, it) for it in places]
            lines = {
                it: write(it, self._at(_INT(it), loop.index, STRIP_BYTES), residuals)
                for it in _LINES
            }
            for k, place in enumerate(places) if lines[0] else ():
                score = self._sum((x, features[line][k]) for line, x in lines.items())
                self._store(
                    horizontal_sum(b, score), self._at(given.parts, place, shape.dtype.itemsize)
                )

    def _elementwise(self, name: str, u: Any, v: Any = None) -> Any:
        b = self._b
        match name:
            case "copy":
                return u
            case "negative":
                return b.fneg(u)
            case "absolute" | "sqrt":
                form = f"v{self._line.count}f{8 * self._shape.dtype.itemsize}"
                return self._intrinsic(f"{name.replace('absolute', 'fabs')}.{form}", self._line, u)
            case "maximum" | "minimum":
                wins = b.fcmp_ordered(">" if name == "maximum" else "<", u, v)
                return b.select(b.or_(wins, b.fcmp_unordered("uno", u, u)), u, v)
            case "sign":
                below = b.select(b.fcmp_ordered("<", u, self._all(0)), self._all(-1), u)
                return b.select(b.fcmp_ordered(">", u, self._all(0)), self._all(1), below)
            case "bfloat16":
                words, singles = (
                    ir.VectorType(it, self._line.count) for it in (_INT32, ir.FloatType())
                )
                bits = b.bitcast(b.fptrunc(u, singles), words)
                odd = b.and_(b.lshr(bits, words(16)), words(1))
                bits = b.and_(b.add(b.add(bits, odd), words(0x7FFF)), words(-(2**16)))
                return b.fpext(b.bitcast(bits, singles), self._line)
        return getattr(b, _ARITHMETIC[name])(u, v, flags=["contract"])

    def _product(
        self, address: Callable[[Any], Any], centre: Any, terms: list[Any], visit: _Visit
    ) -> Any:
        """Return a weighted sum of slots, or of their differences from a centre."""
        b = self._b

        def loaded(weight: Any, slot: Any) -> tuple[Any, Any]:
            values = self._load(address(slot))
            return weight, b.fsub(values, centre) if centre else values

        total = self._sum(loaded(*term) for term in terms) or self._all(0)
        if not self._shape.more:
            return total
        before, start = b.block, b.add(visit.first, _INT(len(terms)))
        head, body, after = (b.append_basic_block() for _ in range(3))
        b.branch(head)
        b.position_at_end(head)
        index, running = b.phi(_INT), b.phi(self._line)
        b.cbranch(b.icmp_unsigned("<", index, visit.last), body, after)
        b.position_at_end(body)
        steps = b.add(index, _INT(1)), self._sum([loaded(*self._term(index))], running)
        for phi, initial, step in zip((index, running), (start, total), steps, strict=True):
            phi.add_incoming(initial, before)
            phi.add_incoming(step, body)
        b.branch(head)
        b.position_at_end(after)
        return running

    def _sum(self, pairs: Any, total: Any = None) -> Any:
        for u, v in pairs:
            total = multiply_add(self._b, u, v, total) if total else self._b.fmul(u, v)
        return total

    def _term(self, index: Any) -> tuple[Any, Any]:
        slot = self._b.zext(self._load(self._at(self._given.slots, index, 4), _INT32), _INT)
        return self._number(self._given.weights, index), self._slot(slot)

    def _slot(self, slot: Any) -> Any:
        return self._at(self._given.scratch, slot, len(self._layout.scratch) * self._row_bytes)

    def _row(self, value: int, row: Any) -> Any:
        block = self._load(self._at(self._given.blocks, _INT(self._places[value]), 8), _INT)
        index = self._at(row, self._given.tile, self._layout.operations[value][1])
        return self._at(block, index, self._row_bytes)

    def _constant(self, value: int, row: Any) -> Any:
        name, _, _, first = self._layout.operations[value]
        if name in ("number", "column"):
            return self._number(self._given.numbers, self._at(_INT(first), row, name == "column"))
        return None

    def _features(self, table: Any, examples: list[Any]) -> dict[int, list[Any]]:
        """Return each line of each example's strip."""
        b, size = self._b, self._shape.dtype.itemsize if self._shape.in_bytes else 1
        kind = ir.VectorType(ir.IntType(8), self._line.count) if self._shape.in_bytes else None

        def loaded(example: Any, line: int) -> Any:
            values = self._load(
                self._at(b.add(table, _INT(line // size)), example, STRIP_BYTES // size), kind
            )
            return b.uitofp(values, self._line) if kind else values

        return {line: [loaded(example, line) for example in examples] for line in _LINES}

    def _number(self, array: Any, index: Any) -> Any:
        address = self._at(array, index, self._shape.dtype.itemsize)
        return splat(self._b, self._load(address, self._real), self._line.count)

    def _all(self, number: Any) -> Any:
        return self._line(float(number))

    def _intrinsic(self, name: str, result: Any, *arguments: Any) -> Any:
        kind = ir.FunctionType(result, [it.type for it in arguments])
        declared = cgutils.get_or_insert_function(self._b.module, kind, f"llvm.{name}")
        return self._b.call(declared, arguments)

    def _at(self, start: Any, index: Any, stride: int) -> Any:
        return self._b.add(start, self._b.mul(index, _INT(int(stride))))

    def _load(self, address: Any, kind: Any = None) -> Any:
        return self._b.load(self._b.inttoptr(address, (kind or self._line).as_pointer()), align=1)

    def _store(self, value: Any, address: Any) -> None:
        self._b.store(value, self._b.inttoptr(address, value.type.as_pointer()), align=1)
