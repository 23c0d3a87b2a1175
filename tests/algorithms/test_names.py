import pickle
from dataclasses import dataclass

import pytest

import eigengossip as eg
from eigengossip.algorithms.presets import algorithms
from eigengossip.algorithms.rules.quasi_global import QuasiGlobal


@dataclass(frozen=True)
class Own(eg.Algorithm):
    inner_steps: int
    rate: float = 0.5

    def step(self, x, gradient, state, now):
        return x, state


class Heavier(QuasiGlobal):
    pass


def names(given):
    return [algorithm.name for algorithm in algorithms(given)]


def test_a_name_rebuilds_its_algorithm_and_so_does_a_pickle(spec):
    (algorithm,) = algorithms(spec)
    assert algorithm.name == spec
    assert pickle.loads(pickle.dumps(algorithm)) == algorithm


def test_options_belong_to_the_algorithm_before_them():
    found = names("dsgd, choco,top-k=0.01,gamma=0.05 ,tracking,momentum,beta=0.5,")
    assert found == ["dsgd", "choco,top-k=0.01,gamma=0.05", "tracking", "momentum,beta=0.5"]


def test_spelling_order_and_defaults_do_not_change_a_name():
    found = names(["Exact_Diffusion", "momentum,beta=0.9", "CHOCO,gamma=0.1,top_k=0.5"])
    assert found == ["exact-diffusion", "momentum", "choco,top-k=0.5,gamma=0.1"]


def test_a_subclass_is_named_after_itself_and_its_fields():
    found = names([Own(2), "dsgd", Own(2, rate=0.1), Heavier(0.99)])
    assert found == ["Own,inner-steps=2", "dsgd", "Own,inner-steps=2,rate=0.1", "Heavier,beta=0.99"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("traking", "did you mean tracking"),
        ("", "No algorithm was given"),
        ([], "No algorithm was given"),
        ("beta=0.5", "Unknown algorithm"),
        ("dsgd,beta=0.5", "Unknown option of dsgd"),
        ("momentum,betta=0.5", "did you mean beta"),
        ("momentum,beta=", "beta must be a number"),
        ("momentum,beta=1", "beta must be below 1"),
        ("momentum,beta=high", "beta must be a number"),
        ("quasi-global,beta=-0.1", "beta must be a number"),
        ("momentum,beta=0.1,beta=0.2", "sets beta twice"),
        ("adam,beta2=1", "beta2 must be below 1"),
        ("adam,epsilon=0", "epsilon must be a number above 0"),
        ("choco,top-k=10", "top-k must be a number above 0 and at most 1"),
        ("choco,random-k=0", "random-k must be a number above 0"),
        ("choco,bits=1", "bits must be a whole number from 2 to 8"),
        ("choco,gamma=nan", "gamma must be"),
        ("choco,bits=4,top-k=0.1", "one compressor"),
        ("local-sgd,every=2.5", "every must be a whole number"),
        ("dsgd,optimizer=lion", "Unknown optimizer"),
        ("dsgd,optimizer=adamw,beta=0.5", "Unknown option of dsgd"),
        ("momentum,optimizer=adam", "write dsgd,optimizer=adam"),
        ("bfloat16,compress=int4", "write dsgd,compress=int4"),
        ("dsgd,compress=int3", "Unknown codec"),
        ("dsgd,compress=int4:2", "takes no number"),
        ("dsgd,compress=top-k:2", "share of top-k must be a number above 0 and at most 1"),
        ("dsgd,every=0", "every must be a whole number"),
        ("dsgd,every=3,fragments=4", "set every=4 or more"),
        ("diloco,delay=51", "needs every=51 or more"),
        ("dsgd,outer-lr=0.5", "no outer step"),
        ("diloco,outer=global", "Unknown outer rule"),
        ("diloco,outer-momentum=1", "outer-momentum must be below 1"),
        ("diloco,outer-lr=0", "outer-lr must be a number above 0"),
        ("bfloat16,gamma=0.5", "gamma is for gossip with"),
        ("all-reduce,compress=int4,gamma=0.5", "gamma is for gossip with"),
        ("overlap,compress=int4", "use dsgd,compress=int4,delay=1"),
        ("overlap,delay=1", "does not go with delay, as it sends"),
        ("tracking,outer=local", "does not go with outer"),
        ("exact-diffusion,every=2", "does not go with every"),
        ("push-sum,every=2,fragments=2", "one mass"),
        ("choco,compress=int4", "codes its own messages"),
        ("quasi-global,optimizer=adam", "its own momentum"),
        ("relaysum,compress=int8", "relays sums"),
        ("momentum,momentum,beta=0.9", "Two algorithms are called momentum"),
        (QuasiGlobal, "instance of Algorithm"),
        (None, "instance of Algorithm"),
    ],
)
def test_bad_algorithms_are_refused(given, message):
    with pytest.raises(ValueError, match=message):
        algorithms(given)


def test_keys_have_one_spelling_and_one_order_in_text_and_in_python():
    name = "diloco,beta2=0.95,every=25,outer-lr=0.5,compress=top-k:0.01,fragments=4,delay=5"
    written = (
        "DiLoCo,delay=5,compress=Top_K,Outer_LR=0.5,fragments=4,every=25,beta2=0.95,outer=auto"
    )
    built = eg.algorithm("diloco,every=3", every=25, fragments=4, delay=5, compress="top-k:1e-2")
    assert names(written) == names(eg.algorithm(built, beta2=0.95, outer_lr=0.5)) == [name]


def test_an_algorithm_of_ones_own_takes_the_keys():
    assert eg.algorithm(own := Own(2)) is own
    assert (
        eg.algorithm(own, every=4, optimizer="adam").name
        == "Own,inner-steps=2,optimizer=adam,every=4"
    )
