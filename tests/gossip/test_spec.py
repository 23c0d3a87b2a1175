import pytest
from hypothesis import given
from hypothesis import strategies as st

import eigengossip as eg
from eigengossip.gossip.building.spec import FAMILIES


@pytest.mark.parametrize(
    ("spec", "says"),
    [
        ("rnig:8", "did you mean ring"),
        ("moebius:8", "choose from ring, line"),
        ("hypercube:100", "use hypercube:64 or hypercube:128"),
        ("ring", "needs a size, as in ring:64"),
        ("ring:-4", "needs a size"),
        ("ring:4.5", "needs a size"),
        ("ring:4x4", "needs a size"),
        ("ring:0", "from 1 to"),
        ("ring:1e12", "from 1 to"),
        ("torus:200", "give both sides"),
        ("ring:8,colour=red", "Unknown option"),
        ("ring:8,line:8", "spaces between topologies"),
        ("ring:8,drop=0.1,drop=0.2", "twice"),
        ("ring:8,drop=1.5", "at most 1"),
        ("ring:8,drop=nan", "at most 1"),
        ("ring:8,drop", "drop must be a number"),
        ("ring:8,steps", "steps must be a whole number"),
        ("ring:8,steps=0", "steps must be a whole number"),
        ("ring:8,steps=2,drop=0.1", "several steps"),
        ("ring:8,chebyshev", "add steps"),
        ("ring:8,steps=2,chebyshev=maybe", "true or false"),
        ("ring:8,local-steps=0", "local_steps must be"),
        ("ring:8,weights=best", "Unknown weights"),
        ("ring:8,seed=-1", "seed must be"),
        ("isolated:4,steps=2,chebyshev", "disconnected"),
        ("regular:9,degree=3", "No graph on 9 nodes"),
        ("regular:4,degree=4", "No graph on 4 nodes"),
        ("geometric:9,radius=-1", "radius must be"),
        ("circulant:9,offsets=1;2", "joined by"),
        ("one-peer-exp:6,directed=false", "power of two"),
        ("base:6,degree=0", "degree must be"),
        ("equistatic:9,degree=3", "even degree"),
        ("equidyn:1", "at least 2"),
        ("equidyn:8,theta=0", "above 0"),
        ("circulant:9,offsets", "joined by"),
    ],
)
def test_a_bad_spec_gets_one_sentence_that_says_what_to_do(spec, says):
    with pytest.raises(ValueError, match=says) as caught:
        eg.topology(spec)
    message = str(caught.value)
    assert message.endswith(".")
    assert "\n" not in message
    assert ". " not in message


def test_a_missing_file_is_not_taken_for_a_family(tmp_path):
    with pytest.raises(FileNotFoundError, match="There is no file"):
        eg.topology(str(tmp_path / "network.gml"))


def test_a_graph_too_large_for_memory_is_refused_before_it_is_built():
    with pytest.raises(MemoryError, match="GB of memory"):
        eg.topology("complete:10000000").matrix()


@pytest.mark.parametrize("spec", ["Torus:4X4", " torus: 4 x 4 ", "torus:16", "torus:4x4,"])
def test_case_and_spaces_do_not_matter(spec):
    assert (eg.topology(spec).matrix() != eg.topology("torus:4x4").matrix()).nnz == 0


def test_an_option_in_the_spec_outranks_the_argument():
    gossip = eg.topology("ring:8,steps=2", steps=5, local_steps=3)
    assert (gossip.steps.count, gossip.name) == (2, "ring:8,steps=2,local-steps=3")


@pytest.mark.parametrize("options", [{"drop": 0.5, "seed": 2}, {"directed": True}])
def test_a_name_is_a_spec_for_the_same_gossip(options):
    gossip = eg.topology("ring:8", **options)
    assert (eg.topology(gossip.name).matrix(3) != gossip.matrix(3)).nnz == 0


OPTIONS = st.sampled_from(
    [
        *("weights=max-degree", "weights=best-constant", "weights=lazy", "steps=2", "chebyshev"),
        *("drop=0.5", "drop=1", "local-steps=2", "largest-component", "directed", "seed=1"),
        *("degree=1", "degree=2", "theta=1", "offsets=2+4"),
    ]
)


@pytest.mark.parametrize("family", FAMILIES)
@given(n=st.sampled_from([1, 2, 3, 4, 9, 16]), options=st.lists(OPTIONS, max_size=2, unique=True))
def test_any_spec_is_refused_in_words_or_gives_sound_numbers(family, n, options):
    try:
        gossip = eg.topology(",".join([f"{family}:{n}", *options]))
    except ValueError as error:
        refusal = str(error)
    else:
        refusal, analysis = None, eg.analyze(gossip)
        assert gossip.matrix(1).sum(axis=0) == pytest.approx(1)
        assert 0 <= analysis.spectral_gap <= 1
        assert analysis.noise_gain >= 0
    assert refusal is None or refusal.endswith(".")
