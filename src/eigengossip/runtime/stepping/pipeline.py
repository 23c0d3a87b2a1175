"""Exchanges chunk by chunk, with so few under way that they take little memory."""

from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NoReturn

import torch
from torch import Tensor

from eigengossip.algorithms.parts.codecs import Codec, decoded
from eigengossip.algorithms.round import Handle, Message, Round, Start
from eigengossip.algorithms.rows import Rows, State, empty, shifted, window
from eigengossip.algorithms.traffic import Edges
from eigengossip.runtime.shards.columns import Access, Chunk, Columns
from eigengossip.runtime.transport.exchange import Exchange, plus
from eigengossip.runtime.transport.messenger import Slot


@dataclass
class Work:
    """One message of a round, with what is done to each of its chunks.

    Attributes
    ----------
    state
        The state of its columns, which is complete again after `commit`.
    gains
        Whether a chunk is replaced by what it gains, and not by its next values.
    """

    x: Columns
    slot: Slot
    chunks: Sequence[Chunk]
    access: Access
    start: Start
    state: State
    gains: bool = False
    _next: State = field(default_factory=dict)

    def state_of(self, chunk: Chunk) -> State:
        """Return a chunk's part of the state."""
        return {key: self.x.fetched(self._part(it, chunk)) for key, it in self.state.items()}

    def store(self, chunk: Chunk, state: State) -> None:
        """Keep what has become of a chunk's state."""
        for key, values in state.items():
            if key not in self._next:
                self._next[key] = self._memory(key, values, state)
            self._part(self._next[key], chunk).copy_(values, non_blocking=True)

    def commit(self) -> None:
        """Leave in the state only what the chunks have stored."""
        self.state.clear()
        self.state |= self._next

    def _part(self, entry: Tensor, chunk: Chunk) -> Tensor:
        return entry[:, shifted(chunk.own, self.chunks[0].own.start)]

    def _memory(self, key: str, like: Tensor, kept: State) -> Tensor:
        """Return memory for an entry of the state. A new entry reuses that of a dropped one."""
        old, shape = self.state, (len(like), self.chunks[-1].own.stop - self.chunks[0].own.start)
        taken = set(map(id, self._next.values()))
        free = (it for name, it in old.items() if name not in kept and id(it) not in taken)
        for it in [old[key]] if key in old else free:
            if (it.shape, it.dtype) == (shape, like.dtype):
                return it
        return self.x.empty(shape, like.dtype)


class Pipeline:
    """Exchanges some messages, a window of chunks at a time, or all ``at_once``.

    At a sharded site, all ranks take part.
    """

    def __init__(self, exchange: Exchange, works: Sequence[Work], *, at_once: bool = False) -> None:
        self._exchange, self._works, self._at_once = exchange, works, at_once
        self._x, self._slot = works[0].x, works[0].slot
        self._fault: Exception | None = None

    def steps(self) -> Generator[None, None, None]:
        """Start the first window, yield, and finish all."""
        exchange, x = self._exchange, self._x
        with ExitStack() as stack:
            for work in self._works:
                stack.enter_context(exchange.with_gateway(work.slot))
            waiting = ((work, chunk) for work in self._works for chunk in work.chunks)
            most = self._window()
            under_way = deque(self._start(*it, first=True) for it in islice(waiting, most))
            yield
            while under_way:
                # An all-reduce hands its slices out well before it waits for those of the others.
                for slot, _ in islice(under_way, (most + 1) // 2):
                    self._attempt(slot.run_second_step)
                under_way.popleft()[1]()
                under_way.extend(self._start(*it, first=False) for it in islice(waiting, 1))
        if x.round_robin:
            exchange.peers.raise_on_all(self._fault, self._slot.name)
        for work in self._works:
            work.commit()
            exchange.concluded(work.slot)
        # The host may read the state now, and the training may reuse the memory of the messages.
        if x.device.type == "cuda" and (x.offload or self._slot.background):
            torch.cuda.current_stream(x.device).synchronize()

    def _window(self) -> int:
        x, slot, count = self._x, self._slot, sum(len(it.chunks) for it in self._works)
        if count == 1 or self._at_once or slot.idle:
            return count if self._at_once else 1
        site, copies = self._exchange.peers.local, self._exchange.copies(slot) + x.gathers
        ranks = site.size if site and slot.own else 1
        return window(x.model_width, copies * x.dtype.itemsize, ranks)

    def _start(self, work: Work, chunk: Chunk, *, first: bool) -> tuple[Slot, Handle]:
        values, state = work.access.read(chunk), work.state_of(chunk)
        slot = work.slot.of_chunk(chunk.number, self._x.layout_of(chunk), first=first)
        now = ChunkRound(self._exchange, slot, values if work.gains else None)
        handle = self._attempt(lambda: work.start(values, state, now))

        def finish() -> None:
            if (result := self._attempt(handle)) is not None:
                work.store(chunk, state)
                result = torch.sub(result, values, out=values) if work.gains else result
            work.access.write(chunk, decoded(values) if result is None else result)

        return slot, finish

    def _attempt(self, call: Callable[[], Any]) -> Any:
        """Put a fault off while the site's other ranks need this one's part of their chunks."""
        try:
            return None if self._fault else call()
        except Exception as fault:
            if not self._x.round_robin:
                raise
            self._fault = fault
            return None


class ChunkRound(Round):
    """The round of one chunk. It works in place on any tensor but the one to be ``kept``."""

    overlaps = True

    def __init__(self, exchange: Exchange, slot: Slot, kept: Tensor | None) -> None:
        place = slot.round, exchange.traffic, slot.layout
        super().__init__(None, 0.0, unavailable, unavailable, 0.0, *place)
        self._exchange, self._slot, self._kept = exchange, slot, kept

    @property
    def exchanges(self) -> bool:
        """False in a local step."""
        return self._slot.turn is not None

    @property
    def edges(self) -> Edges:
        """The links of this rank."""
        return self._exchange.traffic.edges(self.index, self._exchange.peers.rank)

    def plus(self, a: Rows, b: Message, factor: float = 1, *, into: Rows | None) -> Rows:
        """Return ``a + factor b``, in one pass."""
        if into is None or into is self._kept or into.dtype != a.dtype:
            into = empty(a, a.dtype)
        return plus(a, b, factor, into)

    def start_mix(self, message: Rows) -> Handle:
        """Start to overwrite a row with this rank's row of ``W @ message``."""
        return self._exchange.start_mix(self._slot, self._writable(message))

    def start_adding(self, x: Rows, message: Message) -> Handle:
        """Start to add this rank's row of ``W @ message - message`` to x."""
        add = self._exchange.start_adding(self._slot, message)
        return lambda: add(self._writable(x))

    def start_correction(self, message: Message) -> Handle:
        """Start a `correction`."""
        add = self._exchange.start_adding(self._slot, message)
        return lambda: add(torch.zeros_like(decoded(message)))

    def start_swap(self, message: Message) -> Handle:
        """Start a `swap`."""
        return self._exchange.start_swap(self._slot, message)

    def start_mean(self, v: Rows, codec: Codec) -> Handle:
        """Start a compressed all-reduce."""
        return self._exchange.start_mean(self._slot, v, codec)

    def _writable(self, x: Tensor) -> Tensor:
        return empty(x, x.dtype).copy_(x) if x is self._kept else x


def unavailable(*arguments: Any) -> NoReturn:
    """Stand for what only the simulator's round can do."""
    raise NotImplementedError
