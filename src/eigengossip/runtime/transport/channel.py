"""A connection between two nodes that either may lose at any moment.

Gloo does not wake a wait whose message was cut off midway, and a thread that wakes while Python
exits aborts the process. So threads wait only for a few bytes, which closing always interrupts.
"""

import json
import math
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from queue import SimpleQueue
from time import monotonic
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from eigengossip.core.striping import NEAR
from eigengossip.runtime.transport.streams import Gauge, KeepAlive, stripes, units

#: What travels as JSON. Its ``kind`` says what it is about.
Note: TypeAlias = dict[str, Any]

_NOTE_BYTES, _NOTES_AHEAD = 2**16, 32
_NOTES, _TENSORS, _NOTHING = 2, 3, 4  # tags
_LEAST_RATE = 10**4  # bytes a second, below which a stream counts as stuck


class Channel:
    """Notes that arrive in order, each with any tensors. One with tensors may be overtaken.

    Notes have a stream of their own, so heartbeats pass a large message. The channel ends when the
    other node closes it, or sends no note for ``timeout`` seconds.

    Attributes
    ----------
    ending
        Why it has ended, in words that follow "which", or None while it is open.
    heard_at
        When the last note came.
    """

    def __init__(self, groups: list[Any], latency: float, timeout: float, most_bytes: int) -> None:
        self.gauge, self._timeout, self._most_bytes = Gauge(latency), timeout, most_bytes
        self.ending: str | None = None
        self.heard_at = monotonic()
        self._groups, self._other, self._lock = groups, 1 - groups[0].rank(), threading.RLock()
        # An operation ends with its handle, so that is kept until the other node has confirmed it.
        self._notes, self._parcels = deque[Any](), deque[tuple[list[Any], int, float]]()
        self._heard = self._confirmed = 0
        self._arriving = SimpleQueue[tuple[Note, list[Tensor], list[Any], list[Any]] | None]()
        self._threads: list[threading.Thread] = []

    @property
    def delivered(self) -> bool:
        """Whether no tensor that was posted is still on its way."""
        return bool(self.ending or not self._parcels)

    def open(self, deliver: Callable[[Note, list[Tensor]], None]) -> None:
        """Start to receive. The last note that is delivered is of the kind ``end``."""
        self._threads = [
            threading.Thread(target=work, args=(deliver,), daemon=True)
            for work in (self._listen, self._unpack)
        ]
        for thread in self._threads:
            thread.start()

    def post(self, note: Note, tensors: Sequence[Tensor] = ()) -> None:
        """Send without waiting. The tensors are contiguous, on the host, and must not change."""
        forms = [(str(it.dtype).removeprefix("torch."), it.shape) for it in tensors]
        with self._lock, suppress(RuntimeError):  # The listener will tell of it.
            if self.ending:
                return
            text = json.dumps([note, forms, self._heard]).encode()
            if len(text) + 4 > _NOTE_BYTES:
                raise ValueError(f"{len(forms):,} tensors are too many for one message; join them.")
            frame = np.frombuffer(bytearray(len(text).to_bytes(4) + text), np.uint8)
            self._notes.append(self._groups[0].send([torch.from_numpy(frame)], self._other, _NOTES))
            if tensors:
                works = [
                    group.send([span], self._other, _TENSORS)
                    for group, spans in self._stripes(tensors)
                    for span in spans
                ]
                self._parcels.append((works, sum(it.nbytes for it in tensors), monotonic()))

    def close(self, ending: str) -> None:
        """Cut the connection. A wait that times out is how Gloo is made to do that."""
        with self._lock:
            if self.ending:
                return
            self.ending = ending
            for group in self._groups:
                with suppress(RuntimeError):
                    work = group.recv([torch.empty(1)], self._other, _NOTHING)
                    work.wait(timedelta(milliseconds=1))

    def join(self, seconds: float) -> bool:
        """Wait for its threads to end, and return whether they have."""
        for thread in set(self._threads) - {threading.current_thread()}:
            thread.join(seconds)
        return not any(thread.is_alive() for thread in self._threads)

    def _listen(self, deliver: Callable[[Note, list[Tensor]], None]) -> None:
        def opened(frame: Tensor) -> tuple[Tensor, Any]:
            return frame, self._groups[0].recv([frame], self._other, _NOTES)

        keep_alive = KeepAlive(self._groups[1:]) if 2 * self.gauge.latency > NEAR else None
        try:
            frames = deque(map(opened, torch.empty(_NOTES_AHEAD, _NOTE_BYTES, dtype=torch.uint8)))
            while True:
                frame, work = frames.popleft()
                work.wait(timedelta(seconds=self._timeout))
                self.heard_at, content = monotonic(), frame.numpy()
                text = content[4 : 4 + int.from_bytes(content[:4].tobytes())].tobytes()
                note, forms, heard = json.loads(text)
                self._take(note, forms, heard, deliver)
                with suppress(RuntimeError):  # Notes that have arrived are still read.
                    frames.append(opened(frame))
        except (RuntimeError, IndexError):
            silent = monotonic() - self.heard_at >= self._timeout
            self.close(f"was silent for {self._timeout:g} s" if silent else "closed its connection")
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            self.close(f"sent what no real one would ({error})")
        finally:
            self._arriving.put(None)
            if keep_alive:
                keep_alive.stop()

    def _take(self, note: Note, forms: list[Any], heard: int, deliver: Callable[..., None]) -> None:
        with self._lock:
            self._heard += 1
            for _ in range(heard - self._confirmed):
                self._notes.popleft()
            self._confirmed = heard
            if note["kind"] == "receipt":
                _, size, posted = self._parcels.popleft()
                self.gauge.add(size, monotonic() - posted)
        if not forms:
            deliver(note, [])
            return
        shaped = [(list(map(abs, shape)), getattr(torch, dtype)) for dtype, shape in forms]
        if (size := sum(math.prod(s) * dtype.itemsize for s, dtype in shaped)) > self._most_bytes:
            raise ValueError(f"{size:,} bytes")
        tensors, works, lasts = [torch.empty(s, dtype=dtype) for s, dtype in shaped], [], []
        for group, spans in self._stripes(tensors):
            works += [group.recv([span], self._other, _TENSORS) for span in spans]
            lasts.append(works[-1])
        self._arriving.put((note, tensors, works, lasts))

    def _unpack(self, deliver: Callable[[Note, list[Tensor]], None]) -> None:
        try:
            while arriving := self._arriving.get():
                note, tensors, _, lasts = arriving
                limit = 20 * self._timeout + sum(it.nbytes for it in tensors) / _LEAST_RATE
                for work in lasts:
                    work.wait(timedelta(seconds=limit))
                deliver(note, tensors)
                self.post({"kind": "receipt"})
                del arriving, tensors, lasts, _
        except RuntimeError:
            pass
        finally:
            self.close("closed its connection")
            self._threads[0].join()
            self._groups, self._notes, self._parcels = [], deque(), deque()
            deliver({"kind": "end"}, [])

    def _stripes(self, tensors: Sequence[Tensor]) -> list[tuple[Any, list[Tensor]]]:
        """Return each stream's part of a message, which ends with a byte to wait for."""
        parts = stripes(tensors, 0, units(tensors), len(self._groups) - 1)
        return [
            (group, [*spans, torch.empty(1, dtype=torch.uint8)])
            for group, spans in zip(self._groups[1:], parts, strict=False)
        ]
