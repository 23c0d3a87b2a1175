"""Ways to train across sites. Each takes a site's model and optimiser, and yields those to use."""

import logging
import time
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

from benchmarks.support.wan import addresses
from eigengossip.torch import GossipOptimizer


@contextmanager
def ddp(site, n, model, local, port):
    dist.init_process_group("gloo", f"tcp://{addresses(1, port)[0]}", rank=site, world_size=n)
    wrapped = nn.parallel.DistributedDataParallel(model)
    wrapped.register_comm_hook(None, fp16_compress_hook)
    yield wrapped, local
    dist.barrier()
    dist.destroy_process_group()


@contextmanager
def ours(site, n, model, local, port, *, gossip="complete", **options):
    sites = addresses(n, port)
    optimizer = GossipOptimizer(model, local, f"{gossip}:{n}", site=site, sites=sites, **options)
    yield model, optimizer
    optimizer.close()


@contextmanager
def lighthouse(port, least, **options):
    """Run torchft's coordinator, at the address of site 0."""
    from torchft._torchft import LighthouseServer

    server = LighthouseServer(addresses(1, port)[0], min_replicas=least, **options)
    yield
    server.shutdown()


@contextmanager
def torchft(site, n, model, local, port, *, every, delay, rate=0.7, momentum=0.9, timeout=60):
    """Streaming DiLoCo, which goes on with any number of sites."""
    from torchft import Manager, ProcessGroupGloo
    from torchft.checkpointing.pg_transport import PGTransport
    from torchft.local_sgd import DiLoCo

    *others, local = local if isinstance(local, list) else [local]
    for other in others:  # It watches one optimiser, with which the others then step.
        local.register_step_pre_hook(lambda *_, other=other: other.step())

    def load(state):
        model.load_state_dict(state["model"])
        local.load_state_dict(state["local"])

    logging.disable(logging.ERROR)
    host, wait = addresses(n)[site].partition(":")[0], timedelta(seconds=timeout)
    store = dist.TCPStore(host, port + 100, is_master=True, wait_for_workers=False)
    group = ProcessGroupGloo(wait)
    manager = Manager(
        group,
        load,
        lambda: {"model": model.state_dict(), "local": local.state_dict()},
        min_replica_size=1,
        use_async_quorum=False,
        timeout=wait,
        rank=0,
        world_size=1,
        store_addr=host,
        store_port=store.port,
        lighthouse_addr=f"http://{addresses(1, port)[0]}",
        replica_id=str(site),
        hostname=host,
        checkpoint_transport=PGTransport(group, wait, torch.device("cpu")),
        init_sync=False,
    )
    outer = torch.optim.SGD(model.parameters(), rate, momentum, nesterov=True)
    options = {"fragment_sync_delay": delay, "use_bucketization": True, "pin_memory": False}
    with DiLoCo(manager, [model], local, outer, every, **options):
        yield model, local
    time.sleep(2)  # for the slowest site to finish
    manager.shutdown()
