"""Containers, other systems, and files from someone else."""

import bz2
import gzip
import lzma
import os
import subprocess
import sys
import tarfile
import zipfile
from xml.etree import ElementTree

import networkx as nx
import numpy as np
import pytest

import eigengossip as eg
from eigengossip.core import limits
from eigengossip.io import files

COMPRESSORS = {".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}
V2 = "memory.max", "memory.current", "inactive_file"
V1 = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"


@pytest.mark.parametrize(
    ("line", "folder", "names"),
    [
        ("0::/", "", V2),
        ("0::/slurm/job/step", "slurm/job", V2),
        ("4:memory:/docker/out-of-sight", "memory", V1),
    ],
)
def test_free_memory_is_what_the_container_has_left(line, folder, names, tmp_path, monkeypatch):
    active = names[2].replace("inactive", "active")
    for where, limit in (line.split(":/")[1], "max"), (folder, 10**8):
        (group := tmp_path / "sys/fs/cgroup" / where).mkdir(parents=True, exist_ok=True)
        (group / names[0]).write_text(f"{limit}\n")
        (group / names[1]).write_text("30000000\n")
        (group / "memory.stat").write_text(f"anon 5\n{names[2]} 6000000\n{active} 4000000\n")
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(f"5:cpu,cpuacct:/\n{line}\n")
    monkeypatch.setattr(limits._room_in_cgroups, "__defaults__", (tmp_path,))
    assert limits.free_memory() == 8 * 10**7
    with pytest.raises(MemoryError, match=r"0\.1 GB is free"):
        eg.simulate("ring:100000", rounds=1, step_size=0.1)


@pytest.mark.parametrize("suffix", COMPRESSORS)
@pytest.mark.parametrize("read", [eg.topology, eg.load_data, eg.read_links])
def test_a_compressed_file_is_refused_past_the_limit(read, suffix, tmp_path, monkeypatch):
    (path := tmp_path / f"rows.csv{suffix}").write_bytes(COMPRESSORS[suffix](b"0,1\n" * 300))
    monkeypatch.setattr(files, "MAX_UNPACKED", 1199)
    with pytest.raises(ValueError, match="unpacks to more than 1,199 bytes"):
        read(path)
    monkeypatch.setattr(files, "MAX_UNPACKED", 1200)
    assert len(files.text_of(path)) == 1200


def test_so_are_archives(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_UNPACKED", 1000)
    np.savez_compressed(tmp_path / "zeros.npz", np.zeros((40, 40)))
    (tmp_path / "cifar").mkdir()
    with tarfile.open(tmp_path / "cifar/cifar-10-binary.tgz", "w:gz") as archive:
        archive.add(__file__, "data_batch_1.bin")
    for read, name in (eg.topology, "zeros.npz"), (eg.load_data, "cifar"):
        with pytest.raises(ValueError, match="unpacks to more than"):
            read(tmp_path / name)
    with (
        zipfile.ZipFile(tmp_path / "other.npz", "w", zipfile.ZIP_BZIP2) as archive,
        archive.open("w.npy", "w") as member,
    ):
        np.save(member, np.eye(2))
    with pytest.raises(ValueError, match="save plain arrays"):
        eg.topology(tmp_path / "other.npz")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the address space")
def test_four_gigabytes_are_refused_in_a_tenth_of_one(tmp_path):
    (path := tmp_path / "line.txt.gz").write_bytes(gzip.compress(b"0" * 2**24) * 256)
    script = f"""
import psutil, resource, eigengossip as eg
eg.topology("ring:4"), eg.load_data
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 10**8, -1))
eg.topology({str(path)!r})
"""
    said = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "unpacks to more than 1,073,741,824 bytes" in said or "Unpacking" in said


def test_only_a_flag_or_an_argument_names_a_scheduler(tmp_path):
    (path := tmp_path / "study.toml").write_text('topologies = "ring:4"\nlr = 0.1\n')
    found = eg.load_experiment(path, scheduler="tcp://127.0.0.1:1")
    assert (found["executor"], found["step_size"]) == ("tcp://127.0.0.1:1", 0.1)
    for where in "", "[cluster]\n":
        path.write_text(f'topologies = "ring:4"\n{where}Scheduler = "tcp://127.0.0.1:1"\n')
        with pytest.raises(ValueError, match="give that as --scheduler"):
            eg.load_experiment(path)


@pytest.mark.filterwarnings("ignore:Glyph")
@pytest.mark.parametrize("name", ["a\x01b", "a\x1b[2J", "a\uffff"])
def test_xml_is_valid_or_refused(name, tmp_path):
    for graph in nx.Graph([(name, "b")]), nx.Graph([("a", "b", {name: 2.0})]):
        with pytest.raises(ValueError, match="GraphML cannot hold"):
            eg.save_topology(graph, tmp_path / "graph.graphml")
    assert not list(tmp_path.iterdir())
    eg.plot_spectrum(eg.topology("ring:4", name=name), tmp_path / "spectrum.svg")
    assert ElementTree.parse(tmp_path / "spectrum.svg").getroot().tag.endswith("svg")


@pytest.mark.slow
def test_a_fingerprint_is_the_same_in_another_process():
    script = """
from dataclasses import dataclass
from eigengossip import Algorithm, Round
from eigengossip.io.fingerprints import fingerprint
@dataclass(frozen=True)
class Mine(Algorithm):
    beta: float = 0.9
    def step(self, x, gradient, state, now: Round):
        return super().step(x) in {"a", "b", "c"}
print(fingerprint(Mine()))
"""
    found = {
        subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": it}
        )
        for it in "12"
    }
    assert len(found) == 1


@pytest.mark.slow
def test_a_lone_process_needs_no_hash_store(monkeypatch):
    dist = pytest.importorskip("torch.distributed")
    from eigengossip.torch import join

    monkeypatch.delattr(dist, "HashStore")
    join()
    assert dist.get_world_size() == 1
    dist.destroy_process_group()
