import hashlib
import json
import struct

import numpy as np
import pytest
from sklearn.datasets import load_digits

import eigengossip as eg
from eigengossip.problems.data.named import DOWNLOADS


@pytest.fixture
def provenance(data):
    return json.loads((data / "provenance.json").read_text())


def idx_checksums(dataset):
    """Return the MD5 of each array when written as an IDX file again."""
    for split, examples in (("train", dataset.train), ("t10k", dataset.test)):
        for kind, array in (("images", examples.stored), ("labels", examples.targets)):
            header = struct.pack(f">I{array.ndim}I", 0x800 + array.ndim, *array.shape)
            digest = hashlib.md5(header + array.astype(np.uint8).tobytes()).hexdigest()
            yield f"{split}-{kind}-idx{array.ndim}-ubyte.gz", digest


def listed(entry, key):
    return {name: file[key] for name, file in entry["files"].items()}


def test_mnist_is_read_byte_for_byte(data, provenance):
    mnist = eg.load_data(data / "mnist")
    assert dict(idx_checksums(mnist)) == listed(provenance["mnist"], "decompressed_md5")
    assert np.bincount(mnist.train.targets).tolist() == provenance["mnist"]["train_histogram"]
    assert mnist.test.features().max() == 1


def test_fashion_mnist_has_its_published_size_balance_and_mean(fashion_mnist):
    fashion = eg.load_data(fashion_mnist)
    assert (fashion.train.stored.shape, len(fashion.test)) == ((60_000, 28, 28), 10_000)
    assert np.bincount(fashion.train.targets).tolist() == [6000] * 10
    assert fashion.train.stored.mean() / fashion.train.scale == pytest.approx(0.286, abs=1e-3)


def test_the_cifar_subset_is_balanced_and_has_the_colours_of_the_whole(data):
    cifar = eg.load_data(data / "cifar-10-batches-bin")
    assert np.bincount(cifar.train.targets).tolist() == [1000] * 10
    assert np.bincount(cifar.test.targets).tolist() == [100] * 10
    means = cifar.train.stored.mean(axis=(0, 2, 3)) / cifar.train.scale
    np.testing.assert_allclose(means, [0.4914, 0.4822, 0.4465], atol=0.005)


def test_downloads_use_the_published_addresses_and_checksums(provenance):
    for name in ("mnist", "fashion-mnist"):
        entry = provenance[name.replace("-", "_")]
        assert DOWNLOADS[name].url in entry["mirrors"]
        assert DOWNLOADS[name].files == listed(entry, "official_gz_md5")
    url, files = DOWNLOADS["cifar10"]
    official = provenance["cifar10"]["official_python"]
    assert {url + file: md5 for file, md5 in files.items()} == {official["url"]: official["md5"]}


def test_the_default_is_every_one_of_scikit_learns_digits():
    digits, original = eg.load_data(), load_digits()
    rows = [
        np.column_stack([part.features(), part.targets]) for part in (digits.train, digits.test)
    ]
    expected = np.column_stack([original.data / 16, original.target])
    assert sorted(np.concatenate(rows).tolist()) == sorted(expected.tolist())
