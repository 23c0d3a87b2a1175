import networkx as nx
import numpy as np
import pytest
from brute_force import dense, gain_and_gap
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import eigengossip as eg

BASES = ["ring:9", "line:3", "torus:3x4", "star:6", "tree:10", "hypercube:8", "grid:3x3"]


def by_the_appendix(base, bulk):
    """Factor W, replace the eigenvalues, and multiply out."""
    values, vectors = np.linalg.eigh(base)
    order = np.argsort(-np.abs(values))
    values[order[2:]] = bulk
    return vectors * values @ np.linalg.inv(vectors)


@pytest.mark.parametrize("bulk", [0, 0.3, -0.6])
@pytest.mark.parametrize("spec", ["line:7", "tree:10", "ring:5,weights=max-degree"])
def test_the_matrix_is_that_of_the_appendix(spec, bulk):
    ours, theirs = dense(f"{spec},bulk={bulk}"), by_the_appendix(dense(spec), bulk)
    assert_allclose(np.linalg.eigvalsh(ours), np.linalg.eigvalsh(theirs), atol=1e-12)
    if not spec.startswith("ring"):  # Its second eigenvalue is repeated, so the vector is a choice.
        assert_allclose(ours, theirs, atol=1e-12)


@given(st.sampled_from(BASES), st.floats(-1, 1))
def test_the_gap_is_kept_and_the_analysis_matches_dense_algebra(spec, share):
    base = dense(spec)
    gap = gain_and_gap(base)[1]
    gossip = eg.topology(spec, bulk=share * (1 - gap) ** 0.5)
    matrix, found = dense(gossip), eg.analyze(gossip)
    assert_allclose(matrix.sum(axis=0), 1)
    assert_allclose(matrix @ base, base @ matrix, atol=1e-12)  # They share their eigenvectors.
    assert_allclose([found.noise_gain, found.spectral_gap], gain_and_gap(matrix), atol=1e-10)
    assert (found.spectral_gap, found.method) == (pytest.approx(gap), "closed-form")
    assert gossip.schedule.lowest_entry() == pytest.approx(matrix.min(), abs=1e-14)


@pytest.mark.parametrize("spec", ["ring:200", "line:200"])
def test_negative_entries_are_accepted_and_reported(spec):
    gossip = eg.topology(f"{spec},bulk=0.5")
    assert (dense(gossip) < 0).mean() == pytest.approx(0.18, abs=0.01)
    assert "negative weights" in gossip.notes[-1]
    assert list(eg.analyze(gossip).violations) == ["non-negative"]


def test_a_large_base_never_becomes_dense():
    gossip = eg.topology("ring:100000,bulk=0.9")
    mode = gossip.schedule.mode
    assert np.abs(np.fft.rfft(mode)[1]) == pytest.approx(50_000**0.5)  # All of it is one wave.
    assert eg.analyze(gossip).gap_bound == pytest.approx(eg.analyze("ring:100000").gap_bound)


def test_steps_are_a_power_of_the_new_matrix():
    once = dense("line:6,bulk=-0.4")
    assert_allclose(dense("line:6,bulk=-0.4,steps=3"), once @ once @ once, atol=1e-14)


def test_names_are_kept_and_the_file_holds_it_exactly(tmp_path):
    gossip = eg.topology(nx.path_graph("abcd"), bulk=0.1)
    eg.save_topology(gossip, tmp_path / "flat.json")
    again = eg.topology(tmp_path / "flat.json")
    assert again.network.names == tuple("abcd")
    assert (dense(again) == dense(gossip)).all()


@given(st.sampled_from(BASES), st.floats(0, 1))
def test_any_gain_in_the_range_can_be_asked_for(spec, place):
    base = eg.analyze(spec)
    wanted = base.gap_bound / base.nodes * (base.nodes - 1) ** place
    found = gain_and_gap(dense(eg.same_gap(spec, noise_gain=wanted)))
    assert_allclose(found, [wanted, base.spectral_gap], rtol=1e-8)


@pytest.mark.parametrize("gain", [0.5, 200])
def test_a_gain_outside_the_range_is_refused(gain):
    with pytest.raises(ValueError, match=r"between 2\.42\d+ and 152\.5"):
        eg.same_gap("ring:64", noise_gain=gain)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("ring:8,bulk=0.9", r"from -0\.8047\d+ to 0\.8047\d+, not 0\.9"),
        ("ring:8,bulk=nan", "must be a number"),
        ("ring:8,bulk=high", "must be a number"),
        ("ring:8,bulk", "must be a number"),
        ("line:2,bulk=0", "node count"),
        ("ring:1e8,bulk=0", "node count"),
        ("isolated:4,bulk=0", "gap.* is 0"),
        ("ring:8,weights=max-degree,bulk=0", "gap.* is 0"),
        ("hypercube:16384,bulk=0", "too well linked"),
        ("exponential:8,bulk=0", "is directed"),
        ("equidyn:8,bulk=0", "is random"),
    ],
)
def test_what_cannot_keep_its_gap_is_refused(spec, message):
    with pytest.raises(ValueError, match=message):
        eg.topology(spec)
