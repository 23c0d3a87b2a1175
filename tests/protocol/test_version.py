"""Whose model prevails."""

from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from eigengossip.runtime.protocol.version import ModelVersion

small = st.integers(0, 4)
versions = st.builds(ModelVersion, small, small, small, st.frozensets(small), small, st.booleans())
TRAINED = ModelVersion(10, 30, 0, frozenset({0, 1, 2}), term=5, lineage="abc-1")


@given(versions, versions)
def test_of_two_sites_exactly_one_prevails_and_both_agree_whether_they_fit(a, b):
    b = replace(b, site=a.site + 1)
    assert a.prevails(b) != b.prevails(a)
    assert a.fits(b) == b.fits(a)


def test_a_majority_prevails_over_more_work_but_an_old_checkpoint_does_not():
    lone = replace(TRAINED, rounds=5000, work=5020, site=1, members=frozenset({1}))
    assert replace(TRAINED, term=7).prevails(lone)
    assert replace(TRAINED, term=4, majority=True).prevails(lone)
    assert lone.prevails(replace(TRAINED, term=6))  # which was saved just before its site died
    assert lone.prevails(replace(TRAINED, term=1, majority=True))  # which has resumed from long ago


def test_lineages_are_strangers_once_each_has_had_a_majority_or_if_their_addresses_differ():
    assert not TRAINED.related(replace(TRAINED, lineage="abc-2"))
    assert TRAINED.related(replace(TRAINED, lineage="abc-2", term=0))
    assert not TRAINED.related(replace(TRAINED, lineage="xyz-2", term=0))
    assert TRAINED.related(replace(TRAINED, lineage="xyz-2", work=0))
    assert TRAINED.related(replace(TRAINED, lineage=""))  # as an earlier release has saved it
