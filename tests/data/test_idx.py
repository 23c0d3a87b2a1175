import pytest

import eigengossip as eg


@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize("given", ["", "MNIST", "MNIST/raw", "MNIST/raw/train-images-idx3-ubyte{}"])
def test_any_level_of_a_torchvision_folder_is_read(
    tmp_path, write_idx, images, check_images, suffix, given
):
    write_idx(tmp_path / "MNIST" / "raw", suffix)
    dataset = eg.load_data(tmp_path / given.format(suffix))
    check_images(dataset, images)
    assert (dataset.name, dataset.notes) == ("MNIST", ())


@pytest.mark.parametrize(
    "spell",
    [str, str.upper, lambda name: name.replace("-idx", ".idx"), lambda name: f"{name}/{name}"],
    ids=["official", "upper case", "unpacked with dots", "a folder each"],
)
def test_the_files_are_found_as_archivers_name_them(
    tmp_path, write_idx, images, check_images, spell
):
    check_images(eg.load_data(write_idx(tmp_path, spell=spell)), images)


def test_gzipped_twins_and_hidden_files_do_no_harm(tmp_path, write_idx, images, check_images):
    write_idx(write_idx(tmp_path), ".gz")
    (tmp_path / "._train-images-idx3-ubyte").write_bytes(b"left by a file manager")
    check_images(eg.load_data(tmp_path), images)


def test_training_files_alone_get_a_test_split(tmp_path, write_idx):
    for path in write_idx(tmp_path).glob("t10k*"):
        path.unlink()
    dataset = eg.load_data(tmp_path)
    assert (len(dataset.train), len(dataset.test)) == (10, 2)


@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize("size", [0, 3, 9, 40, -1])
def test_a_truncated_file_is_named(tmp_path, write_idx, suffix, size):
    path = write_idx(tmp_path, suffix) / f"train-images-idx3-ubyte{suffix}"
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(ValueError, match=f"{path.name} is .*get it again"):
        eg.load_data(tmp_path)


def test_a_missing_file_is_named(tmp_path, write_idx):
    (write_idx(tmp_path) / "t10k-labels-idx1-ubyte").unlink()
    with pytest.raises(FileNotFoundError, match="lacks t10k-labels-idx1-ubyte"):
        eg.load_data(tmp_path)


def test_labels_of_another_split_are_refused(tmp_path, write_idx):
    labels = (write_idx(tmp_path) / "t10k-labels-idx1-ubyte").read_bytes()
    (tmp_path / "train-labels-idx1-ubyte").write_bytes(labels)
    with pytest.raises(ValueError, match="12 examples but targets of shape"):
        eg.load_data(tmp_path)


def test_a_folder_of_two_data_sets_asks_which(tmp_path, write_idx):
    for name in ("MNIST", "FashionMNIST"):
        write_idx(tmp_path / name / "raw")
    with pytest.raises(ValueError, match=r"choose one of .*FashionMNIST"):
        eg.load_data(tmp_path)


def test_an_empty_folder_says_what_it_should_hold(tmp_path):
    with pytest.raises(FileNotFoundError, match="train-images-idx3-ubyte"):
        eg.load_data(tmp_path)
