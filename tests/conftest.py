import gc
import os
import secrets
from pathlib import Path

import pytest
from hypothesis import settings

# Tests run side by side, so each has one core unless it asks for more.
os.environ |= {"OMP_NUM_THREADS": "1", "OMP_WAIT_POLICY": "passive"}
gc.set_threshold(50_000)  # Each full collection would walk through all of PyTorch.
# PyTorch's store asks for the name of each address that it connects to. No query may go out.
os.environ["RES_OPTIONS"] = "attempts:0"
# No test reads or makes the key of whoever runs it.
os.environ["EIGENGOSSIP_KEY"] = secrets.token_hex(32)
settings.register_profile("quick", max_examples=30, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def data():
    """The folder of outside data: `mnist`, `cifar-10-batches-bin` and `networks`."""
    if not (folder := os.environ.get("EIGENGOSSIP_DATA")):
        pytest.skip("EIGENGOSSIP_DATA is not set")
    return Path(folder)


@pytest.fixture(scope="session")
def fashion_mnist():
    """Where Debian's dataset-fashion-mnist package puts its files."""
    folder = Path("/usr/share/datasets/fashion-mnist")
    if not folder.is_dir():
        pytest.skip("dataset-fashion-mnist is not installed")
    return folder


@pytest.fixture(autouse=True)
def _chunk_size(monkeypatch):
    """Let the simulator cut as the ranks do, if their chunks are made small."""
    if chunk := os.environ.get("EIGENGOSSIP_TEST_CHUNK"):
        monkeypatch.setattr("eigengossip.algorithms.rows.CHUNK", int(chunk))
