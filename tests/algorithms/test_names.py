import pickle
from dataclasses import dataclass

import pytest

import eigengossip as eg
from eigengossip.algorithms.momentum import Momentum
from eigengossip.algorithms.names import algorithms


@dataclass(frozen=True)
class Own(eg.Algorithm):
    inner_steps: int
    rate: float = 0.5

    def step(self, x, gradient, state, now):
        return x, state


class Heavier(Momentum):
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
        ("dsgd,beta=0.5", "dsgd has no options"),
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
        ("momentum,momentum,beta=0.9", "Two algorithms are called momentum"),
        (Momentum, "instance of Algorithm"),
        (None, "instance of Algorithm"),
    ],
)
def test_bad_algorithms_are_refused(given, message):
    with pytest.raises(ValueError, match=message):
        algorithms(given)
