import csv
import json
import tracemalloc
from contextlib import nullcontext

import networkx as nx
import numpy as np
import pytest
from scipy import io, sparse

import eigengossip as eg


def labelled(corner, delimiter=",", blank=False):
    def write(path, matrix, names=None):
        names = names or range(len(matrix))
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file, delimiter=delimiter)
            writer.writerow([*corner, *names])
            for name, row in zip(names, matrix.tolist(), strict=True):
                writer.writerow([name, *(entry or ("" if blank else 0) for entry in row)])

    return write


LABELLED = {
    "empty-corner.csv": labelled([""]),
    "named-corner.csv": labelled(["from/to"], ";"),
    "blanks.tsv": labelled([""], "\t", blank=True),
}
WRITERS = LABELLED | {
    "plain.txt": np.savetxt,
    "commas.csv": lambda path, matrix: np.savetxt(path, matrix, delimiter=","),
    "numbered.csv": lambda path, matrix: np.savetxt(
        path, matrix, delimiter=",", header=",".join(map(str, range(len(matrix)))), comments=""
    ),
    "dense.npy": np.save,
    "dense.npz": lambda path, matrix: np.savez_compressed(path, W=matrix, seed=3),
    "sparse.npz": lambda path, matrix: sparse.save_npz(path, sparse.coo_array(matrix)),
    "dense.mtx": io.mmwrite,
    "sparse.mtx": lambda path, matrix: io.mmwrite(path, sparse.csr_array(matrix)),
    "lists.json": lambda path, matrix: path.write_text(json.dumps(matrix.tolist())),
}


@pytest.fixture(params=WRITERS)
def saved(request, tmp_path):
    def save(matrix):
        WRITERS[request.param](tmp_path / request.param, matrix)
        return tmp_path / request.param

    return save


def table(graph, weight=None):
    return nx.to_numpy_array(graph, sorted(graph), weight=weight)


@pytest.mark.parametrize("n", [2, 3, 4, 7])
def test_a_stochastic_matrix_is_taken_as_weights(saved, n):
    matrix = np.eye(n) - nx.laplacian_matrix(nx.path_graph(n)).toarray() / 7
    gossip = eg.topology(saved(matrix))
    np.testing.assert_array_equal(gossip.matrix().toarray(), matrix)
    assert "taken as mixing weights" in gossip.notes[0]
    assert gossip.network.names is None


@pytest.mark.parametrize("n", [2, 3, 4, 7])
def test_zeros_and_ones_are_taken_as_adjacency(saved, check, n):
    gossip = eg.topology(saved(table(nx.path_graph(n))))
    check(gossip, nx.path_graph(n))
    assert "taken as adjacency" in gossip.notes[0]


def test_other_numbers_are_taken_as_costs(saved, graph, check):
    gossip = eg.topology(saved(table(graph, "latency")))
    check(gossip, graph, "cost")
    assert "taken as link costs" in gossip.notes[0]


def test_read_as_decides_and_silences_the_notice(saved, graph, check):
    matrix = np.eye(6) - nx.laplacian_matrix(graph, range(6)).toarray() / 8
    gossip = eg.topology(saved(matrix), read_as="Adjacency")
    check(gossip, graph)
    assert (gossip.notes, gossip.network.costs) == ((), {})
    assert set(eg.topology(saved(matrix), read_as="costs").network.costs["cost"]) == {1 / 8}


def test_weights_keep_their_direction(saved):
    matrix = 0.75 * np.eye(5) + 0.25 * np.roll(np.eye(5), 1, axis=1)
    np.testing.assert_array_equal(eg.topology(saved(matrix)).matrix().toarray(), matrix)


def test_broken_weights_are_refused_and_not_taken_as_costs(saved):
    with pytest.raises(ValueError, match=r"column 0 sums to 0\.8"):
        eg.topology(saved(np.full((4, 4), 0.2)))


@pytest.mark.parametrize("write", [*LABELLED.values(), labelled([])])
def test_labels_name_the_nodes(tmp_path, cities, check, write):
    write(tmp_path / "net.csv", table(cities, "latency"), sorted(cities))
    check(eg.topology(tmp_path / "net.csv"), cities, "cost")


@pytest.mark.parametrize(
    "text",
    [
        ",a,b,c,d\na,0,1,0,0\nb,1,0,2,0\nc,0,2,0,3\nd,0,0,3,0\n",
        "Latency in ms\n\n,D,C,B,A\na,0,0,1,0\nb,0,2,0,1\n,,,,\nc,3,0,2,0\nd,0,3,0,0\n",
        ",a,b,c,d\na,-,1,inf,n/a\nb,1,-,2,\nc,,2,-,3\nd,,,3,-\n",
        "a,b,c,d\n0,1,0,0\n1,0,2,0\n0,2,0,3\n0,0,3,0\n",
        "a 0 1 0 0\nb 1 0 2 0\nc 0 2 0 3\nd 0 0 3 0\n",
        "  a b c d\na 0 1 0 0\nb 1 0 2 0\nc 0 2 0 3\nd 0 0 3 0\n",
    ],
)
def test_a_typed_table_of_costs_is_read(file, text):
    network = eg.topology(file(text)).network
    assert network.names == tuple("abcd")
    assert network.links.tolist() == [[0, 1], [1, 2], [2, 3]]
    assert network.costs["cost"].tolist() == [1, 2, 3]


def test_numbered_nodes_may_have_a_title_and_remarks(file):
    text = "Our network\n;0;1;2;Notes\n0;0;1,5;0;new\n1;1,5;0;2;\n2;0;2;0;ask Ada\n"
    gossip = eg.topology(file(text))
    assert gossip.network.costs["cost"].tolist() == [1.5, 2]
    assert "remarks and not a node: 'Notes'" in gossip.notes[1]


def test_true_and_false_are_adjacency(file, check):
    text = ",a,b,c\na,False,True,False\nb,True,False,True\nc,False,True,False\n"
    check(eg.topology(file(text)), nx.path_graph("abc"))


def test_nodes_may_be_called_source_and_target(file):
    text = ",source,relay,target\nsource,0,1,0\nrelay,1,0,1\ntarget,0,1,0\n"
    assert eg.topology(file(text)).network.names == ("source", "relay", "target")


@pytest.mark.parametrize(
    "text", ["3/4 1/4\n1/4 3/4\n", "0,75;0,25\n0,25;0,75", "0,75 0,25\n0,25 0,75"]
)
def test_weights_may_be_fractions_or_have_decimal_commas(file, text):
    assert eg.topology(file(text)).matrix().toarray().tolist() == [[0.75, 0.25], [0.25, 0.75]]


def test_one_way_adjacency_is_two_way_unless_directed(tmp_path, check):
    np.save(tmp_path / "net.npy", nx.to_numpy_array(nx.cycle_graph(4, nx.DiGraph)))
    gossip = eg.topology(tmp_path / "net.npy")
    check(gossip, nx.cycle_graph(4))
    assert "made two-way" in gossip.notes[1]
    assert eg.topology(tmp_path / "net.npy", directed=True).matrix()[1, 0] == 0.5


def test_an_archive_may_name_the_nodes(tmp_path, cities, check):
    np.savez(tmp_path / "net.npz", latency=table(cities, "latency"), regions=sorted(cities))
    check(eg.topology(tmp_path / "net.npz"), cities, "cost")


@pytest.mark.parametrize("shape", [np.array, np.transpose])
def test_an_array_of_pairs_is_a_list_of_links(tmp_path, graph, cities, check, shape):
    for expected in (graph, cities):
        np.save(tmp_path / "net.npy", shape(list(expected.edges)))
        check(eg.topology(tmp_path / "net.npy"), expected)


def test_a_stack_of_matrices_is_a_period(tmp_path):
    stack = np.array([np.eye(3), np.full((3, 3), 1 / 3)])
    np.save(tmp_path / "net.npy", stack)
    gossip = eg.topology(tmp_path / "net.npy")
    np.testing.assert_array_equal([gossip.matrix(t).toarray() for t in (2, 3)], stack)


def test_a_matrix_market_pattern_keeps_nodes_without_links(file):
    text = "%%MatrixMarket matrix coordinate pattern symmetric\n4 4 2\n2 1\n3 2 "
    network = eg.topology(file(text, "net.mtx")).network
    assert (network.n, network.links.tolist()) == (4, [[0, 1], [1, 2]])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", ",a,b,c,d\na,0,1,0,0\nb,1,0,1,0\nc,0,1,0,1\n", r"different labels \(d\)"),
        ("a.csv", ",a,b,c\na,0,1,0\nb,1,0,1\nc,0,1,0\nTotal,1,2,1\n", r"labels \(Total\)"),
        ("a.csv", ",a,b,c\na,0,1,0\nb,1,0,1\nx,0,1,0\n", "different labels"),
        ("a.txt", "0 1 0 0\n1 0 1\n0 1 0 1\n0 0 1 0\n", "line 2: the row has 3 entries, not 4"),
        ("a.txt", "0 1 0 0\n1 0 l 0\n0 1 0 1\n0 0 1 0\n", "line 2: 'l' is not a number"),
        ("a.txt", "0 1 0 0 1\n1 0 1 0 0\n0 1 0 1 0\n", "5 columns but is not a square"),
        ("a.txt", "0.5 0.5 0\n0.5 0 0.5\n", "no row or column is missing"),
        ("a.txt", "0 5 -1 2\n5 0 3 2\n-1 3 0 4\n2 2 4 0\n", r"\(0, 2\) of the matrix is -1"),
        ("a.mtx", "%%MatrixMarket matrix coordinate real general\n3 3 2\n1 2 1\n", "Truncated"),
        ("a.mtx", "%%MatrixMarket matrix coordinate real general\n3 4 1\n1 2 1\n", "shape"),
        ("a.mtx", "%%MatrixMarket matrix coordinate real general\n9999999999 9 0\n", "limit"),
        ("a.mtx", "%%MatrixMarket matrix coordinate real general\n1 1 1\n1 1 0,5", "plain numbers"),
        ("a.mtx", "1 2\n2 3\n", "not valid Matrix Market"),
        ("a.npy", "0 1\n1 0\n", "damaged"),
    ],
)
def test_a_bad_matrix_file_is_refused_with_its_cause(file, name, text, message):
    with pytest.raises(ValueError, match=message):
        eg.topology(file(text, name))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": np.eye(3), "b": np.eye(3)}, r"several matrices \(a, b\)"),
        ({"a": np.ones(3)}, "no matrix"),
        ({"a": np.zeros((0, 2), int)}, "one row and one column"),
        ({"a": np.eye(3, dtype=object)}, "Python objects"),
    ],
)
def test_an_archive_without_one_plain_matrix_is_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "net.npz", **arrays)
    with pytest.raises(ValueError, match=message):
        eg.topology(tmp_path / "net.npz")


@pytest.mark.parametrize("form", ["%.18e", "%d"])
def test_a_large_matrix_of_plain_numbers_is_read_as_one_with_a_header(form, tmp_path):
    upper = np.triu(np.random.default_rng(0).integers(0, 9, (80, 80)), 1)
    np.savetxt(plain := tmp_path / "plain.csv", upper + upper.T, form, ",")
    header = ",".join(map(str, range(80)))
    (headed := tmp_path / "headed.csv").write_text(f"{header}\n{plain.read_text()}")
    first, second = eg.topology(plain), eg.topology(headed)
    assert (first.matrix() != second.matrix()).nnz == 0
    np.testing.assert_equal(first.network.costs["cost"], upper[upper > 0])
    np.testing.assert_equal(second.network.costs["cost"], upper[upper > 0])


@pytest.mark.parametrize(("label", "fits"), [("", True), ("n{},", False)])
def test_a_matrix_is_refused_before_its_cells_fill_the_memory(label, fits, file, monkeypatch):
    monkeypatch.setattr("eigengossip.core.limits.free_memory", lambda: 80 * 1700**2)
    row = ["0"] * 1699
    lines = (label.format(k) + ",".join([*row[: k - 1], "1", *row[k - 1 :]]) for k in range(1700))
    path = file("\n".join(lines), "large.csv")
    tracemalloc.start()
    with nullcontext() if fits else pytest.raises(MemoryError, match="full matrix"):
        eg.topology(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (40 if fits else 4) * 1700**2
