import hashlib
import socket
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler
from types import SimpleNamespace

import pytest

import eigengossip as eg
from eigengossip.problems.data.named import DOWNLOADS


@pytest.fixture(autouse=True)
def mirror(tmp_path, monkeypatch, write_idx):
    """A server on loopback with a tiny MNIST, whose checksums stand in for the real ones."""
    folder = write_idx(tmp_path / "served" / "mnist", ".gz")
    requests = []

    class Handler(SimpleHTTPRequestHandler):
        def __init__(self, *arguments):
            super().__init__(*arguments, directory=folder.parent)

        def log_message(self, *_):
            requests.append(self.path)

    files = {path.name: hashlib.md5(path.read_bytes()).hexdigest() for path in folder.iterdir()}
    monkeypatch.setitem(DOWNLOADS, "mnist", DOWNLOADS["mnist"]._replace(files=files))
    monkeypatch.setenv("EIGENGOSSIP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.chdir(tmp_path)
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        monkeypatch.setenv("EIGENGOSSIP_MIRROR", f"http://127.0.0.1:{server.server_port}/")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield SimpleNamespace(folder=folder, requests=requests, cache=tmp_path / "cache" / "mnist")
        server.shutdown()


def test_a_named_data_set_is_downloaded_once(mirror, images, check_images):
    for name in ("mnist", "MNIST"):
        check_images(eg.load_data(name), images)
    assert sorted(mirror.requests) == sorted(
        f"/mnist/{path.name}" for path in mirror.folder.iterdir()
    )


def test_a_damaged_file_in_the_cache_is_downloaded_again(mirror, images, check_images):
    eg.load_data("mnist")
    (mirror.cache / "t10k-images-idx3-ubyte.gz").write_bytes(b"damaged")
    check_images(eg.load_data("mnist"), images)
    assert mirror.requests[4:] == ["/mnist/t10k-images-idx3-ubyte.gz"]


def test_a_file_that_fails_its_checksum_is_not_kept(mirror):
    (mirror.folder / "train-images-idx3-ubyte.gz").write_bytes(b"something else")
    with pytest.raises(ValueError, match="failed its checksum"):
        eg.load_data("mnist")
    assert not (mirror.cache / "train-images-idx3-ubyte.gz").exists()


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("Fashion_MNIST", "/fashion-mnist/train-images-idx3-ubyte.gz"),
        ("CIFAR-10", "/cifar10/cifar-10-python.tar.gz"),
    ],
)
def test_a_file_that_the_server_lacks_is_reported(mirror, name, path):
    with pytest.raises(OSError, match=r"Could not download .*--data FOLDER"):
        eg.load_data(name)
    assert set(mirror.requests) == {path}


def test_without_a_network_the_message_says_how_to_give_a_folder(monkeypatch):
    with socket.socket() as closed:  # bound, so nobody else has the port, but not listening
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("EIGENGOSSIP_MIRROR", f"http://127.0.0.1:{closed.getsockname()[1]}")
        with pytest.raises(
            OSError, match=r"train-images-idx3-ubyte\.gz.* in a folder.*--data FOLDER"
        ):
            eg.load_data("mnist")


def test_a_folder_of_the_same_name_is_used_instead_of_a_download(
    tmp_path, mirror, write_idx, images, check_images
):
    write_idx(tmp_path / "mnist")
    check_images(eg.load_data("mnist"), images)
    assert not mirror.requests


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(FileNotFoundError, match="digits, mnist, fashion-mnist, cifar10"):
        eg.load_data("minst")
