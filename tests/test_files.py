import bz2
import csv
import gzip
import json
import lzma
import math
from pathlib import Path

import numpy as np
import pytest

from eigengossip.io import files

COMPRESSORS = {".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}


def test_a_write_that_is_interrupted_leaves_the_old_file_alone(tmp_path):
    def rows():
        yield [1]
        raise KeyboardInterrupt

    files.write_text(tmp_path / "out.csv", "old")
    with pytest.raises(KeyboardInterrupt):
        files.write_csv(tmp_path / "out.csv", ["new"], rows())
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"out.csv": "old\n"}


def test_writing_makes_the_folders_on_the_way(tmp_path):
    files.write_text(tmp_path / "a" / "b" / "out.txt", "é")
    assert (tmp_path / "a" / "b" / "out.txt").read_text(encoding="utf-8") == "é\n"


def test_writing_over_a_folder_is_refused(tmp_path):
    with pytest.raises(IsADirectoryError, match="is a folder"):
        files.write_text(tmp_path, "text")


def test_json_has_null_for_what_is_not_finite_and_plain_numbers_for_numpy():
    value = {"a": (math.inf, np.float32("nan")), "b": np.array([1.5, -np.inf]), "c": np.int64(3)}
    assert json.loads(files.strict_json(value)) == {"a": [None, None], "b": [1.5, None], "c": 3}


def test_csv_text_cannot_act_as_a_formula_and_numbers_are_untouched(tmp_path):
    row = ["@sum", "a,b", -0.1, np.float64(2.5), math.nan, None]
    files.write_csv(tmp_path / "out.csv", ["=1+1"], [row])
    header, cells = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    assert (header, cells) == (["'=1+1"], ["'@sum", "a,b", "-0.1", "2.5", "", ""])
    assert [files.unguarded(cell) for cell in (header[0], "'t Zand")] == ["=1+1", "'t Zand"]


@pytest.mark.parametrize(
    ("name", "suffix"), [("a.CSV", ".csv"), ("a.b.mtx.GZ", ".mtx"), ("a9a.bz2", ""), ("a", "")]
)
def test_the_suffix_ignores_case_and_compression(name, suffix):
    assert files.suffix_of(Path(name)) == suffix


@pytest.mark.parametrize("suffix", ["", *COMPRESSORS])
def test_lines_lose_the_byte_order_mark_and_any_line_ending(tmp_path, suffix):
    path = tmp_path / f"a.txt{suffix}"
    path.write_bytes(COMPRESSORS.get(suffix, bytes)("\ufeffé\r\nb\rc".encode()))
    assert list(files.lines_of(path)) == ["é\n", "b\n", "c"]


@pytest.mark.parametrize("suffix", COMPRESSORS)
@pytest.mark.parametrize("part", [slice(None, -9), slice(2, None)])
def test_a_damaged_compressed_file_is_named(tmp_path, suffix, part):
    (tmp_path / f"a{suffix}").write_bytes(COMPRESSORS[suffix](b"1 2\n" * 50)[part])
    with pytest.raises(ValueError, match=f"a{suffix} is truncated or damaged"):
        list(files.lines_of(tmp_path / f"a{suffix}"))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_refused(tmp_path, encoding):
    (tmp_path / "a.txt").write_text("Zürich", encoding=encoding)
    with pytest.raises(ValueError, match="save it again as UTF-8"):
        list(files.lines_of(tmp_path / "a.txt"))


@pytest.mark.parametrize(("name", "save"), [("a.npy", np.save), ("a.npz", np.savez_compressed)])
def test_arrays_are_read_whole_or_not_at_all(tmp_path, name, save):
    path = tmp_path / name
    save(path, np.arange(5))
    assert [array.tolist() for array in files.arrays_of(path).values()] == [[0, 1, 2, 3, 4]]
    content = path.read_bytes()
    for size in range(0, len(content), 7):
        path.write_bytes(content[:size])
        with pytest.raises(ValueError, match="damaged"):
            files.arrays_of(path)
