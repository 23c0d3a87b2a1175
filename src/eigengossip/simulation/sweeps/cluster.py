"""Sweeps on a Dask cluster."""

import threading
import warnings
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from typing import Any

from eigengossip.simulation.sweeps import worker

try:
    from distributed import Client, KilledWorker, WorkerPlugin
except ImportError as error:
    raise ImportError(
        "A scheduler needs Dask; install the extra dask, as in pip install 'eigengossip[dask]'."
    ) from error

_CONNECT_SECONDS = 10


class _Delivery(WorkerPlugin):
    """The scheduler hands this to each worker once, and to any that joins or restarts later."""

    def __init__(self, parcel: worker.Parcel) -> None:
        self.name, self._parcel = f"eigengossip-{parcel.sweep}", parcel

    def setup(self, worker: Any) -> None:
        ended = self._ended = threading.Event()
        self._parcel.open(lambda: not ended.is_set())

    def teardown(self, worker: Any) -> None:
        self._ended.set()
        _forget(self._parcel.sweep)


def _forget(sweep: str) -> None:
    worker.held.pop(sweep, None)


@contextmanager
def serving(scheduler: Any, parcel: worker.Parcel) -> Iterator[Executor]:
    """Yield an executor on a client or an address, whose workers hold the enclosed problem."""
    with ExitStack() as stack:
        client = (
            stack.enter_context(_connect(scheduler)) if isinstance(scheduler, str) else scheduler
        )
        _require_package(client)
        if not client.nthreads():
            warnings.warn("The scheduler has no workers yet, so the sweep waits.", stacklevel=2)
        delivery = _Delivery(parcel)
        client.register_plugin(delivery)
        try:
            yield client.get_executor(pure=False)
        except KilledWorker as error:
            raise OSError(
                "One run killed several workers in turn, perhaps for want of memory; give them "
                "more, and run again."
            ) from error
        finally:
            if client.status == "running":
                with suppress(OSError):  # A scheduler that is gone has dropped the plugin too.
                    client.unregister_worker_plugin(delivery.name)


def _require_package(client: Any) -> None:
    """Refuse a cluster that cannot unpickle a job, which Dask's scheduler does too."""

    def installed() -> bool:  # It is local, so that it travels by value.
        return find_spec("eigengossip") is not None

    found = {"the scheduler": client.run_on_scheduler(installed)}
    found |= {f"the worker {address}": it for address, it in client.run(installed).items()}
    if lacking := [place for place, it in found.items() if not it]:
        raise OSError(
            f"eigengossip is not installed on {' or '.join(lacking[:3])} of the Dask cluster; "
            "install it for the scheduler and for every worker."
        )


def _connect(address: str) -> Any:
    try:
        return Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise OSError(
            f"No Dask scheduler answers at {address}; check the address, which looks like "
            "tcp://HOST:8786, or start one with 'dask scheduler'."
        ) from error
