import pickle
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest

import eigengossip as eg

PIXELS = np.random.default_rng(0).integers(0, 256, (9, 3, 32, 32), np.uint8)
LABELS = np.array([6, 9, 9, 4, 1, 1, 2, 7, 0], np.uint8)
EXPECTED = PIXELS[:6], LABELS[:6], PIXELS[6:], LABELS[6:]


def binary(pixels, labels):
    return np.column_stack([labels, pixels]).tobytes()


def python_2(pixels, labels):
    """The opcodes of the published batches, in which text and pixels are both byte strings."""
    return b"".join(
        [
            b"\x80\x02}(U\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\n",
            b"K\x00\x85U\x01b\x87R(K\x01M" + struct.pack("<H", len(pixels)) + b"M\x00\x0c\x86",
            b"cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb",
            b"\x89T" + struct.pack("<I", pixels.size) + pixels.tobytes() + b"tb",
            b"U\x06labels](" + b"".join(b"K" + bytes([label]) for label in labels) + b"eu.",
        ]
    )


def python_3(protocol, order="C"):
    return lambda pixels, labels: pickle.dumps(
        {"data": np.asarray(pixels, order=order), "labels": labels.tolist()}, protocol
    )


def write(root, encode):
    folder = root / f"cifar-10-batches-{'bin' if encode is binary else 'py'}"
    folder.mkdir(parents=True)
    for index, name in enumerate(["data_batch_1", "data_batch_2", "test_batch"]):
        part = slice(3 * index, 3 * index + 3)
        content = encode(PIXELS[part].reshape(3, -1), LABELS[part])
        (folder / f"{name}{'.bin' if encode is binary else ''}").write_bytes(content)
    return folder


def pack(folder, into):
    return Path(shutil.make_archive(into / "cifar-10-python", "gztar", folder.parent, folder.name))


def test_the_imitation_of_the_published_pickles_is_what_numpy_reads():
    content = python_2(PIXELS.reshape(9, -1), LABELS).replace(b"numpy.core", b"numpy._core")
    batch = pickle.loads(content, encoding="latin-1")
    np.testing.assert_array_equal(batch["data"], PIXELS.reshape(9, -1))
    assert batch["labels"] == LABELS.tolist()


@pytest.mark.parametrize(
    "encode", [binary, python_2, python_3(2), python_3(4), python_3(5), python_3(4, "F")]
)
def test_batches_are_read_loose_or_archived(tmp_path, check_images, encode):
    folder = write(tmp_path / "loose", encode)
    archive = pack(folder, tmp_path / "packed")
    for source in (folder, folder.parent, next(folder.iterdir()), archive, archive.parent):
        check_images(eg.load_data(source), EXPECTED)


def test_an_archive_beside_its_contents_is_one_data_set(tmp_path, check_images):
    pack(write(tmp_path, python_2), tmp_path)
    check_images(eg.load_data(tmp_path), EXPECTED)


def test_an_archive_beside_another_data_set_asks_which(tmp_path, write_idx):
    pack(write(tmp_path / "loose", binary), tmp_path / "root")
    write_idx(tmp_path / "root" / "MNIST" / "raw")
    with pytest.raises(ValueError, match=r"choose one of .*raw, .*cifar-10-python\.tar\.gz"):
        eg.load_data(tmp_path / "root")


def test_a_subset_is_called_one(tmp_path):
    dataset = eg.load_data(write(tmp_path, binary))
    assert dataset.name == "cifar10 (6-image subset)"
    assert "6 of its 50,000" in dataset.notes[0]


@pytest.mark.parametrize("archived", [False, True])
def test_a_pickle_that_asks_to_run_code_is_refused_and_runs_nothing(tmp_path, archived):
    witness = tmp_path / "witness"

    class Touch:
        def __reduce__(self):
            return Path.touch, (witness,)

    folder = write(tmp_path / "loose", lambda *_: pickle.dumps({"data": Touch(), "labels": [0]}))
    with pytest.raises(ValueError, match=r"asks to run pathlib.*refused"):
        eg.load_data(pack(folder, tmp_path) if archived else folder)
    assert not witness.exists()


@pytest.mark.parametrize("encode", [binary, python_2])
@pytest.mark.parametrize("size", [0, 100, -1])
def test_a_truncated_batch_is_named(tmp_path, encode, size):
    path = next(write(tmp_path, encode).glob("data_batch_2*"))
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(ValueError, match=f"{path.name} is truncated"):
        eg.load_data(tmp_path)


@pytest.mark.parametrize("size", [0, 100, 15_000, 25_000])
def test_a_truncated_archive_is_named(tmp_path, size):
    archive = pack(write(tmp_path, binary), tmp_path)
    archive.write_bytes(archive.read_bytes()[:size])
    with pytest.raises(ValueError, match=f"{archive.name} is truncated"):
        eg.load_data(archive)


def test_a_test_batch_alone_is_refused(tmp_path):
    for path in write(tmp_path, binary).glob("data_batch*"):
        path.unlink()
    with pytest.raises(FileNotFoundError, match="add data_batch_1"):
        eg.load_data(tmp_path)
