"""Data sets by name: one that is embedded, and three that are downloaded once and checked."""

import os
from importlib.metadata import distribution
from pathlib import Path
from typing import NamedTuple

import numpy as np

from eigengossip.problems.data.dataset import Raw

_TIMEOUT_SECONDS = 15


class Download(NamedTuple):
    """Where a data set is published, and the MD5 checksum of each of its files."""

    url: str
    files: dict[str, str]


DOWNLOADS = {
    "mnist": Download(
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        {
            "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
            "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
            "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
        },
    ),
    "fashion-mnist": Download(
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        {
            "train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
            "t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79",
            "t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310",
        },
    ),
    "cifar10": Download(
        "https://www.cs.toronto.edu/~kriz/",
        {"cifar-10-python.tar.gz": "c58f30108f718f92721af3b95e74349a"},
    ),
}
NAMES = ("digits", *DOWNLOADS)


def digits() -> Raw:
    """Return scikit-learn's 1,797 digits of 8 by 8 pixels. Importing it would take a second."""
    path = distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
    table = np.loadtxt(str(path), np.uint8, delimiter=",")
    return Raw("digits", (table[:, :-1].reshape(-1, 8, 8), table[:, -1].astype(int)), scale=16)


def fetch(name: str) -> list[Path]:
    """Return a data set's files, downloading those that are not cached yet.

    ``EIGENGOSSIP_CACHE`` moves the cache. With ``EIGENGOSSIP_MIRROR``, files come from
    ``MIRROR/name/file`` instead of the publisher.
    """
    import pooch

    url, files = DOWNLOADS[name]
    if mirror := os.environ.get("EIGENGOSSIP_MIRROR"):
        url = f"{mirror.rstrip('/')}/{name}/"
    folder = Path(os.environ.get("EIGENGOSSIP_CACHE") or pooch.os_cache("eigengossip")) / name
    download = pooch.HTTPDownloader(timeout=_TIMEOUT_SECONDS)
    instead = f"put {', '.join(files)} in a folder and give that as the data (--data FOLDER)"
    try:
        return [
            Path(pooch.retrieve(url + file, f"md5:{checksum}", file, folder, downloader=download))
            for file, checksum in files.items()
        ]
    except OSError as error:
        raise OSError(
            f"Could not download {name} from {url} into {folder} ({type(error).__name__}); "
            f"{instead}."
        ) from None
    except ValueError:
        raise ValueError(
            f"A file of {name} from {url} failed its checksum and was discarded; "
            f"try again, or {instead}."
        ) from None
