"""One model from checkpoints, against ``averaged()`` and against the files' own contents."""

import json
import shutil
from pathlib import Path

import pytest
import stored_sites
from jobs import FSDP, on_sites
from site_jobs import egt, nn, torch

from eigengossip.cli import main

load_file = pytest.importorskip("safetensors.torch").load_file
FIXTURES = Path(__file__).parents[1] / "fixtures"


def unpack(name, folder):
    shutil.unpack_archive(FIXTURES / f"{name}.tar.xz", folder, filter="data")


class Mixed(nn.Module):
    """It has tied, 16-bit and frozen parameters, and buffers with and without a mean."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Embedding(7, 6), nn.Linear(6, 7)
        self.last.weight, self.norm = self.first.weight, nn.BatchNorm1d(6)
        self.last.bias.requires_grad_(False)
        self.register_buffer("mask", torch.tensor([0, -torch.inf]))

    def forward(self, tokens):
        return self.last(self.norm(self.first(tokens))).square().mean()


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")

    def work(site, rank, sites):
        from torch.distributed.fsdp import fully_shard

        torch.manual_seed(0)
        model = Mixed()
        if site == 0 and FSDP == "fsdp":
            fully_shard(model)
        local = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.1)
        options = {"algorithm": "diloco,every=4,delay=2", "survive": True}
        optimizer = egt.GossipOptimizer(model, local, "ring:3", site=site, sites=sites, **options)
        torch.manual_seed(site)
        for t in range(1, 22):
            model(torch.randint(7, (5,))).backward()
            optimizer.step(), optimizer.zero_grad()
            if t in (10, 21):
                egt.save_checkpoint(folder / str(site), optimizer)
        with optimizer.averaged():
            state = model.state_dict().items()
            return {
                k: (it.full_tensor() if hasattr(it, "to_local") else it).tolist() for k, it in state
            }

    return folder, on_sites(work, [2, 1, 1])[0]


@pytest.fixture
def folders(job, tmp_path):
    return [shutil.copytree(job[0] / str(site), tmp_path / str(site)) for site in range(3)]


def test_it_equals_averaged(job, folders, tmp_path, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(
            [
                "merge",
                *map(str, folders[::-1]),
                "-o",
                str(out := tmp_path / "m.safetensors"),
                "--json",
            ]
        )
    printed = capsys.readouterr()
    assert json.loads(printed.out)["rounds"] == {"0": 21, "1": 21, "2": 21}
    assert "no frozen parameters" in printed.err
    merged = load_file(out)
    assert merged.keys() == job[1].keys() - {"last.bias"}
    for name, it in merged.items():
        torch.testing.assert_close(it, torch.tensor(job[1][name]), rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("harm", ["behind", "damaged", "a shard", "missing"])
def test_a_site_without_a_late_checkpoint_is_named_and_left_out(harm, folders, tmp_path):
    site = 0 if harm == "a shard" else 2
    path = max(folders[site].rglob("round-21.pt"))
    if harm == "damaged":
        path.write_bytes(path.read_bytes()[:-99])
    else:
        path.unlink()
    if harm == "a shard" and FSDP != "fsdp":
        pytest.skip("This PyTorch cannot shard on a CPU.")
    others = folders[:site] + folders[site + 1 :]
    found = egt.merge(others if harm == "missing" else folders, tmp_path / "all.safetensors")
    egt.merge(others, tmp_path / "others.safetensors")
    assert (tmp_path / "all.safetensors").read_bytes() == (
        tmp_path / "others.safetensors"
    ).read_bytes()
    assert (found.missing if harm == "missing" else found.left_out) == (site,)
    assert f"Site {site} is {'missing' if harm == 'missing' else '11 rounds behind'}" in str(
        found.notes
    )


def test_the_model_of_a_minority_is_left_out_though_it_has_more_rounds(folders, tmp_path):
    (path,) = folders[2].rglob("round-21.pt")
    saved = torch.load(path)
    saved["optimizer"]["gossip"] |= {"rounds": 22, "company": [2], "term": 0, "work": 30}
    torch.save(saved, path)
    for path in folders[0].rglob("round-21.pt"), folders[1].rglob("round-21.pt"):
        for each in path:
            saved = torch.load(each)
            saved["optimizer"]["gossip"]["company"] = [0, 1]
            torch.save(saved, each)
    found = egt.merge(folders, tmp_path / "m.safetensors")
    assert (found.merged, found.left_out) == ((0, 1), (2,))


def test_bad_input_writes_nothing(folders, tmp_path):
    unpack("sites-v3", tmp_path)
    (empty := tmp_path / "empty").mkdir()
    for given, name, words in [
        ([tmp_path / "nowhere"], "m.safetensors", "does not exist"),
        ([*folders, empty], "m.safetensors", "has no checkpoint"),
        (folders, "m", "Only Trainer's checkpoints make a folder"),
        ([folders[0], tmp_path / "unlike/0/site-1"], "m.safetensors", "of different jobs"),
    ]:
        with pytest.raises((ValueError, OSError), match=words):
            egt.merge(given, tmp_path / name)
        assert not (tmp_path / name).exists()


@pytest.mark.parametrize("kinds", stored_sites.KINDS)
@pytest.mark.parametrize("version", [2, 3, 4, 5])
def test_checkpoints_of_each_release_merge_alike_however_they_are_sharded(version, kinds, tmp_path):
    unpack(f"sites-v{version}", tmp_path)
    for case in range(len(stored_sites.CASES)):
        folder = tmp_path / kinds / str(case)
        found = egt.merge(folder, tmp_path / "m.safetensors")
        assert found.rounds == dict.fromkeys(range(3), stored_sites.STOP)
        models = []
        for site in sorted(folder.glob("site-*")):
            ranks = [
                torch.load(it)["optimizer"]["gossip"] for it in sorted(site.rglob("round-8.pt"))
            ]
            shards = zip(*(it["parameters"] for it in ranks), strict=True)
            models.append([*ranks[0]["model"].values()] or list(map(torch.cat, shards)))
        for name, it in load_file(found.out).items():
            due = sum(model[int(name[-1])] for model in models) / 3
            torch.testing.assert_close(it, due, rtol=1e-14, atol=1e-15)
    assert egt.merge(folder / "site-0", found.out).missing == (1, 2)


def test_the_first_release_merges(tmp_path):
    found = egt.merge(FIXTURES / "ranks-v1", tmp_path / "m.safetensors")
    models = [
        torch.load(it)["optimizer"]["gossip"]["model"] for it in FIXTURES.glob("ranks-v1/*/*")
    ]
    for name, it in load_file(found.out).items():
        torch.testing.assert_close(it, sum(model[name] for model in models) / 3, check_dtype=False)
