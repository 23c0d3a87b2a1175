import numpy as np
import pytest
from brute_force import dense, gain_and_gap
from hypothesis import given
from hypothesis import strategies as st

from eigengossip.paper import growth


@given(st.integers(0, 7), st.integers(-2, 2), st.floats(-1, 1))
def test_a_known_order_is_recovered_beside_a_lower_one(power, log_power, shift):
    nodes = np.geomspace(1e4, 1e6, 9)
    values = 3 * nodes**power * (np.log(nodes) + shift) ** log_power * (1 + 10 / nodes)
    assert growth.fit(nodes, values, (10**4, 10**6)) == pytest.approx([power, log_power], abs=0.1)


def test_figure_1_matches_dense_eigenvalues():
    rows = [row for row in growth.figure1().rows if row["nodes"] <= 256]
    assert {row["family"] for row in rows} == {"line", "ring", "torus", "hypercube"}
    for row in rows:
        gain, gap = gain_and_gap(dense(f"{row['family']}:{row['nodes']}"))
        assert (row["noise_gain"], row["gap_bound"]) == pytest.approx((gain, (1 - gap) / gap))


@pytest.mark.parametrize(
    ("table", "quantity", "log_power"), [(growth.table1, "theorem-1", -2), (growth.table2, "Q", -1)]
)
def test_only_the_hypercubes_gain_is_below_its_printed_order(table, quantity, log_power):
    """With d dimensions its eigenvalues have a variance near 1/d, which is then about Q."""
    result = table()
    (loose,) = (row for row in result.findings if row["verdict"] != "agrees")
    assert (loose["quantity"], loose["family"]) == (quantity, "hypercube")
    assert loose["log_power"].value == pytest.approx(log_power, abs=0.1)
    assert max(row["nodes"] for row in result.rows) >= 10**6


def test_the_rings_constants_are_those_of_its_expansion():
    last = {row["quantity"]: row for row in growth.table2().rows if row["family"] == "ring"}
    assert last["Q"]["over_printed"] == pytest.approx(1 / 8, rel=1e-4)
    assert last["1/p"]["over_printed"] == pytest.approx(3 / (8 * np.pi**2), rel=1e-4)
