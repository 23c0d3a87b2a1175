"""A wrapped model is the model that it was, to PyTorch and to other libraries."""

import io
import subprocess
import sys
import warnings

import numpy as np
import pytest
from jobs import FSDP, on_sites, outcomes, results

torch = pytest.importorskip("torch")
egt = pytest.importorskip("eigengossip.torch")
nn, dist, SGD = torch.nn, torch.distributed, torch.optim.SGD


def size(value):
    torch.save(value, file := io.BytesIO())
    return file.tell()


def test_parameters_keep_their_own_memory(tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")

    def work(rank):
        model = nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 301), nn.Linear(301, 301))

        def looks():
            places = [(p.data_ptr(), p.untyped_storage().nbytes()) for p in model.parameters()]
            return places, list(model.state_dict()), size(model[0].state_dict())

        before = looks()
        for name in "dsgd", "tracking", "diloco,every=1,compress=int8":
            optimizer = egt.GossipOptimizer(
                torch.compile(model), SGD(model.parameters()), "ring:2", algorithm=name
            )
            model(torch.randn(3)).sum().backward()
            optimizer.step()
            assert looks() == before
        safetensors.save_model(model, path := tmp_path / f"{rank}.safetensors")
        return len(safetensors.load_file(path))

    assert results(work, 2) == [6, 6]


def test_a_frozen_base_is_neither_sent_nor_saved_but_checked():
    def work(rank):
        from eigengossip.runtime.transport.peers import Peers

        sent, start = [], Peers.start
        Peers.start = lambda self, t, *a, **k: sent.append(t.nbytes) or start(self, t, *a, **k)
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(500, 500).requires_grad_(False), nn.Linear(500, 1))
        optimizer = egt.GossipOptimizer(model, SGD(model[1].parameters()), "ring:2")
        optimizer.load_state_dict(state := optimizer.state_dict())
        model[0].bias.add_(1)
        with pytest.raises(ValueError, match=r"frozen parameter 0\.bias has other values"):
            optimizer.load_state_dict(state)
        return sum(sent), size(state)

    assert np.max(results(work, 2)) < 20_000


def test_parameters_that_change_outside_the_optimiser_are_saved():
    def work(_):
        def built():
            torch.manual_seed(0)
            model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(3)))
            model[1].requires_grad_(False)
            return model, egt.GossipOptimizer(model, SGD(model[0].parameters()), "ring:1")

        (model, optimizer), (fresh, resumed) = built(), built()
        for teacher_or_critic in model[1:]:
            teacher_or_critic.weight.data.add_(1)
        resumed.load_state_dict(optimizer.state_dict())
        torch.testing.assert_close(fresh.state_dict(), model.state_dict())

    results(work, 1)


def test_groups_that_share_a_folder_get_their_own_back(tmp_path):
    def work(rank):
        egt.join()
        group = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][rank // 2]
        model = nn.ParameterList([torch.full((1,), float(rank // 2))])
        optimizer = egt.GossipOptimizer(model, SGD(model.parameters()), "ring:2", group=group)
        egt.save_checkpoint(tmp_path, optimizer)
        dist.barrier()
        model[0].data.fill_(9)
        egt.load_checkpoint(tmp_path, optimizer)
        return model[0].item()

    assert results(work, 4) == [0, 0, 1, 1]


@pytest.mark.skipif(FSDP != "fsdp", reason="FSDP2 needs a later PyTorch on a CPU")
def test_like_shards_gossip_in_a_group_and_a_model_may_be_sharded_after_wrapping():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    def stepped(model, optimizer, slope):
        before = model.bias.full_tensor()
        (slope * model(torch.zeros(3)).sum()).backward()
        optimizer.step()
        return (model.bias.full_tensor() - before).tolist()

    def in_a_group(rank):
        egt.join()
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("across", "within"))
        model = fully_shard(nn.Linear(3, 3), mesh=mesh["within"])
        with pytest.raises(ValueError, match="FSDP would all-reduce"):
            egt.GossipOptimizer(model, SGD(model.parameters()), "ring:4")
        optimizer = egt.GossipOptimizer(
            model, SGD(model.parameters(), 1), "ring:2", group=mesh["across"].get_group()
        )
        return stepped(model, optimizer, rank // 2)

    def afterwards(site, rank, sites):
        model = nn.Linear(3, 3)
        optimizer = egt.GossipOptimizer(
            model, SGD(model.parameters(), 1), "ring:2", site=site, sites=sites
        )
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
        optimizer.param_groups[0]["params"] = list(model.parameters())  # as Accelerate does
        return stepped(model, optimizer, site)

    for found in results(in_a_group, 4), on_sites(afterwards, [2, 2]):
        np.testing.assert_allclose(found, -0.5, atol=1e-6)


def test_a_sparse_all_reduce_is_refused_unless_it_survives_and_then_it_converges():
    def work(rank):
        torch.manual_seed(0)
        noise, curvatures = torch.randn(1024).exp(), torch.rand(1024) ** 2
        (x,) = model = nn.ParameterList([torch.zeros(1024)])
        arguments = model, SGD(model.parameters(), 1.0), "complete:3"
        algorithm = "all-reduce,outer=mixed,compress=top-k:0.01"
        with pytest.raises(ValueError, match="is unstable"):
            egt.GossipOptimizer(*arguments, algorithm=algorithm)
        optimizer = egt.GossipOptimizer(*arguments, algorithm=algorithm, survive=True)
        torch.manual_seed(rank + 1)
        for _ in range(400):
            x.grad = curvatures * x.detach() + noise * torch.randn(1024)
            optimizer.step()
        optimizer.close()
        return ((curvatures * x**2).mean() / (noise**2).mean()).item()

    assert max(results(work, 3)) < 10


@pytest.mark.parametrize(
    ("rule", "survive", "refused"),
    [("diloco", False, False), ("all-reduce", False, False), ("all-reduce", True, True)],
)
def test_a_high_outer_rate_on_a_complete_graph_converges_or_is_refused(rule, survive, refused):
    """Unless all nodes hold the same bits, a mixed step would amplify their rounding errors."""

    def work(rank):
        (x,) = model = nn.ParameterList([torch.zeros(64)])
        algorithm = f"{rule},every=2,outer=auto,outer-lr=2,outer-momentum=0.5"
        optimizer = egt.GossipOptimizer(
            model, SGD(model.parameters(), 0.01), "complete:3", algorithm=algorithm, survive=survive
        )
        torch.manual_seed(rank)
        for _ in range(200):
            x.grad = x.detach() + torch.randn(64)
            optimizer.step()
        return x.detach().abs().max().item()

    for found in outcomes(work, 3):
        assert "outer=local, or an outer-lr below 1.5" in str(found) if refused else found < 1


def test_an_unstable_pair_is_refused():
    def work(rank):
        model = nn.Linear(1, 1)
        local, unstable = SGD(model.parameters(), 0.1), "dsgd,outer=mixed,outer-lr=2"
        with pytest.raises(ValueError, match=r"is unstable on ring:2.*use outer=local"):
            egt.GossipOptimizer(model, local, "ring:2", algorithm=unstable)

    results(work, 2)


def test_unequal_learning_rates_bring_a_warning():
    def work(rank):
        model = nn.Linear(1, 1)
        optimizer = egt.GossipOptimizer(model, SGD(model.parameters(), 0.1), "ring:2")
        with warnings.catch_warnings(action="error"):
            for _ in range(70):
                optimizer.step()
        optimizer.param_groups[0]["lr"] /= 1 + 9 * rank
        with pytest.warns(UserWarning, match=f"on rank {1 - rank}. A node's data count") as said:
            [optimizer.step() for _ in range(130)]
        return len(said)

    assert results(work, 2) == [1, 1]


def test_the_runtime_loads_neither_numba_nor_the_simulator():
    code = "import sys; from eigengossip.torch import GossipOptimizer; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert "eigengossip.runtime.optimizer" in loaded.stdout.split()
    assert not {"numba", "eigengossip.simulation", "eigengossip.problems"} & set(
        loaded.stdout.split()
    )
