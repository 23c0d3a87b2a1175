"""Corpora give their text or their tokens, however they are stored."""

import gzip
import json
import zlib

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_equal
from pyarrow import parquet

from eigengossip.problems.data.text import read_corpus

DOCUMENTS = ["ash and elm", 'an "oak"\nor a yew', "érable\u2028松"]
TEXT = "".join(f"{it}\n\n" for it in DOCUMENTS).encode()
TOKENS = np.random.default_rng(0).zipf(1.2, 5001).clip(0, 50256)


def lines(column="text", end="\n", **options):
    rows = [json.dumps({"id": k, column: it}, **options) for k, it in enumerate(DOCUMENTS)]
    return end.join(rows) + end


def table(**columns):
    sink = pa.BufferOutputStream()
    parquet.write_table(pa.table(columns), sink)
    return sink.getvalue().to_pybytes()


def zstd(content):
    return pa.compress(content, "zstd", asbytes=True)


def read(folder, name, content):
    (folder / name).write_bytes(content)
    return read_corpus(folder / name)


TEXTS = {
    "plain.txt": TEXT,
    "packed.txt.gz": gzip.compress(TEXT),
    "frames.zst": zstd(TEXT[:9]) + zstd(TEXT[9:]),
    "records.jsonl": lines().encode(),
    "RECORDS.JSONL": lines("Text", "\r\n\r\n", ensure_ascii=False).encode("utf-8-sig"),
    "code.jsonl.zst": zstd(lines("content").encode()),
    "c4.json.gz": gzip.compress(lines().encode()),
    "train.parquet": table(id=[1, 2, 3, 4], text=[*DOCUMENTS, None]),
    "train.parquet.gz": gzip.compress(table(text=DOCUMENTS)),
}


@pytest.mark.parametrize("name", TEXTS)
def test_each_form_gives_the_same_text(name, tmp_path):
    corpus = read(tmp_path, name, TEXTS[name])
    assert (corpus.runs[0].tobytes(), corpus.of_bytes) == (TEXT, True)


def test_a_long_text_is_tokenized_whole_in_documents_that_end_with_a_line(tmp_path):
    text, documents = "ash and elm\r\n\n" * 200_000 + "oak", []
    (tmp_path / "long.txt").write_bytes(text.encode("utf-8-sig"))
    read_corpus(tmp_path / "long.txt", lambda batch: documents.extend(batch) or np.zeros(1))
    assert "".join(documents) == text
    assert {it[-1] for it in documents[:-1]} == {"\n"}


@pytest.mark.parametrize("form", ["<u2", "<u4", "llm.c", "npy"])
def test_tokens_are_mapped(form, tmp_path):
    path = tmp_path / ("train.npy" if form == "npy" else "train.bin")
    if form == "npy":
        np.save(path, TOKENS)
    elif form == "llm.c":
        header = np.array([20240520, 1, len(TOKENS), *[0] * 253], "<i4")
        path.write_bytes(header.tobytes() + TOKENS.astype("<u2").tobytes())
    else:
        TOKENS.astype(form).tofile(path)
    corpus = read_corpus(path)
    assert_equal(corpus.runs[0], TOKENS)
    assert isinstance(corpus.runs[0], np.memmap)
    assert corpus.vocabulary == 50257


def test_a_folder_of_tables_leaves_its_description_out(tmp_path):
    (tmp_path / "README.md").write_text("About these data")
    (tmp_path / "dataset_info.json").write_text('{"features": 1}')
    (tmp_path / "train.parquet").write_bytes(TEXTS["train.parquet"])
    corpus = read_corpus(tmp_path)
    assert corpus.runs[0].tobytes() == TEXT
    assert "Only 1 of the 3 files" in corpus.notes[0]


NOISE = np.random.default_rng(0).bytes(200_000)
BAD = {
    "image.png": (b"\x89PNG\r\n\x1a\n\0\0\0\r" + NOISE, "binary file"),
    "windows.txt": (TEXT.decode().encode("utf-16"), "UTF-16; give UTF-8"),
    "weights.bin": (NOISE, "holds no tokens"),
    "odd.bin": (b"\1\0\1", "holds no tokens"),
    "false.parquet": (b"PAR1" + zlib.compress(TEXT) + b"PAR1", "truncated or damaged"),
    "cut.jsonl.gz": (TEXTS["c4.json.gz"][:-12], "truncated or damaged"),
    "cut.txt.zst": (zstd(NOISE.hex().encode())[:-999], "truncated or damaged"),
    "prompts.jsonl": (lines("prompt").encode(), "no column called text, but id, prompt"),
    "numbers.parquet": (table(text=[1, 2]), "int64 for its text"),
    "broken.jsonl": (lines().encode() + b"{", "Line 4 of"),
}


@pytest.mark.parametrize("name", BAD)
def test_what_is_no_corpus_is_refused_with_the_cause(name, tmp_path):
    with pytest.raises(ValueError, match=BAD[name][1]):
        read(tmp_path, name, BAD[name][0])
