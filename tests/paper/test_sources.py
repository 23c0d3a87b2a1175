import numpy as np
import pytest

import eigengossip as eg
from eigengossip.paper import sources

ALL = ["cifar10", "fashion-mnist", "mnist"]


@pytest.fixture(autouse=True)
def nothing_installed(monkeypatch, tmp_path):
    monkeypatch.setattr(sources, "_DEBIAN_DATA", tmp_path / "absent")


def idx_folder(folder, count):
    """Write a data set that can be told by its number of examples."""
    folder.mkdir(parents=True)
    for part in ("train", "t10k"):
        for name, shape in [("images-idx3", (count, 2, 2)), ("labels-idx1", (count,))]:
            header = bytes([0, 0, 8, len(shape)]) + np.array(shape, ">u4").tobytes()
            body = (np.arange(np.prod(shape)) % 2).astype(np.uint8).tobytes()
            (folder / f"{part}-{name}-ubyte").write_bytes(header + body)
    return folder


def names(needed, given):
    return [data.name for data in sources.load(needed, given, quick=True).values()]


def test_torchvisions_root_serves_each_experiment_and_subsets_say_so(tmp_path):
    idx_folder(tmp_path / "MNIST" / "raw", 10)
    idx_folder(tmp_path / "FashionMNIST" / "raw", 20)
    assert names(ALL, tmp_path) == [
        "digits (1,438 examples)",
        "Fashion-MNIST (a subset of 20 images)",
        "MNIST (a subset of 10 images)",
    ]


def test_data_that_stand_in_keep_their_own_name(tmp_path):
    mnist, letters = idx_folder(tmp_path / "mnist", 10), idx_folder(tmp_path / "emnist", 30)
    assert names(["cifar10"], mnist) == ["MNIST (a subset of 10 images)"]
    assert names(ALL[1:], [letters, mnist]) == [
        "emnist (30 examples)",
        "MNIST (a subset of 10 images)",
    ]


def test_two_unknown_folders_are_ambiguous(tmp_path):
    with pytest.raises(ValueError, match="Cannot tell which experiments"):
        names(ALL, [idx_folder(tmp_path / "a", 10), idx_folder(tmp_path / "b", 10)])


def test_real_data_are_labelled_by_their_size(data):
    found = sources.load(["mnist", "cifar10"], data, quick=False)
    assert found["mnist"].name == "MNIST"
    assert found["cifar10"].name == "CIFAR-10 (a subset of 10,000 images)"


def test_examples_get_length_one_and_a_blank_stays_blank():
    x = np.array([[3.0, 4.0], [0.0, 0.0], [0.0, -2.0]])
    data = eg.load_data((x, [0, 1, 0], x, [0, 1, 0]))
    scaled = sources.unit_length(data)
    for examples in (scaled.train, scaled.test):
        np.testing.assert_allclose(examples.features(), [[0.6, 0.8], [0, 0], [0, -1]])
    np.testing.assert_array_equal(data.train.features(), x)
