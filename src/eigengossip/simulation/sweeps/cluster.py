"""Sweeps on a Dask cluster."""

import threading
import warnings
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from typing import Any

from eigengossip.simulation.sweeps.worker import Payload, loaded

try:
    from distributed import Client, KilledWorker, Security, WorkerPlugin
except ImportError as error:
    raise ImportError(
        "A scheduler needs Dask; install the extra dask, as in pip install 'eigengossip[dask]'."
    ) from error

_CONNECT_SECONDS = 10


class _ProblemPlugin(WorkerPlugin):
    """The scheduler hands this to each worker once, and to any that joins or restarts later."""

    def __init__(self, payload: Payload, client: str) -> None:
        self.name, self._payload = f"eigengossip-{payload.sweep}@{client}", payload

    def setup(self, worker: Any) -> None:
        ended = self._ended = threading.Event()
        self._payload.load(lambda: not ended.is_set())

    def teardown(self, worker: Any) -> None:
        self._ended.set()
        loaded.pop(self._payload.sweep, None)


@contextmanager
def serving(scheduler: Any, payload: Payload) -> Iterator[Executor]:
    """Yield an executor on a client or an address, whose workers have loaded the payload."""
    with ExitStack() as stack:
        client = (
            stack.enter_context(_connect(scheduler)) if isinstance(scheduler, str) else scheduler
        )
        _require_package(client)
        if not client.nthreads():
            warnings.warn("The scheduler has no workers yet, so the sweep waits.", stacklevel=2)
        _drop_abandoned(client)
        plugin = _ProblemPlugin(payload, client.id)
        client.register_plugin(plugin)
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
                    client.unregister_worker_plugin(plugin.name)


def _drop_abandoned(client: Any) -> None:
    """Free the problems of sweeps that were killed before they could do so."""

    def abandoned(dask_scheduler: Any) -> list[str]:
        ours = (name for name in dask_scheduler.worker_plugins if name.startswith("eigengossip-"))
        clients = {name: name.partition("@")[2] for name in ours}
        return [name for name, it in clients.items() if it and it not in dask_scheduler.clients]

    for name in client.run_on_scheduler(abandoned):
        with suppress(ValueError):  # Another sweep has just dropped it.
            client.unregister_worker_plugin(name)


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
    security, encrypted = Security(), address.startswith("tls://")
    if security.require_encryption and not encrypted:
        raise OSError(f"Dask is set to require encryption; give tls://HOST:PORT, not {address}.")
    if encrypted and not security.get_connection_args("client")["ssl_context"]:
        raise OSError(
            f"{address} needs a certificate; set DASK_CONFIG to a file that gives Dask the "
            "client's cert and the ca-file."
        )
    try:
        return Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise OSError(
            f"No Dask scheduler answers at {address}; check the address, which looks like "
            "tcp://127.0.0.1:8786 or tls://HOST:8786, and any certificate; or start one for this "
            "machine with 'dask scheduler --host 127.0.0.1 --dashboard-address 127.0.0.1:8787'."
        ) from error
