import gzip
import struct

import numpy as np
import pytest


@pytest.fixture
def images():
    """Training images and labels, then test images and labels, as in a tiny MNIST."""
    pixels = np.random.default_rng(0).integers(0, 200, (16, 5, 4), np.uint8)
    labels = np.arange(16, dtype=np.uint8) % 4
    return pixels[:12], labels[:12], pixels[12:], labels[12:]


@pytest.fixture
def write_idx(images):
    def write(folder, suffix="", spell=str):
        folder.mkdir(parents=True, exist_ok=True)
        for split, array in zip(["train", "train", "t10k", "t10k"], images, strict=True):
            name = f"{split}-{'images-idx3' if array.ndim == 3 else 'labels-idx1'}-ubyte"
            content = struct.pack(f">I{array.ndim}I", 0x800 + array.ndim, *array.shape)
            content += array.tobytes()
            path = folder / f"{spell(name)}{suffix}"
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(gzip.compress(content) if suffix else content)
        return folder

    return write


@pytest.fixture(scope="session")
def check_images():
    def compare(dataset, arrays):
        splits = zip((dataset.train, dataset.test), arrays[::2], arrays[1::2], strict=True)
        for examples, pixels, labels in splits:
            assert examples.stored.shape == pixels.shape
            np.testing.assert_array_equal(
                examples.features(float), pixels.reshape(len(pixels), -1) / 255
            )
            assert [int(dataset.classes[number]) for number in examples.targets] == labels.tolist()

    return compare
