from functools import partial
from types import ModuleType

import numpy as np
import pytest

import eigengossip as eg
from eigengossip.io.fingerprints import fingerprint

SOURCE = """
from functools import cache, partial
from logging import getLogger
from types import SimpleNamespace
from numpy import cos as wave, int64
RATE = 1
CONFIG, COUNT, TOP, LOG = SimpleNamespace(decay=6), int64(7), partial(max, 8), getLogger("mine")
@cache
def helper(x):
    LOG.info("called")
    return x + RATE, CONFIG.decay, COUNT, TOP, wave
class Mine:
    scale = 2
    def step(self, x, power=3):
        return [helper(v) ** power * self.scale - 4 for v in x]
"""


def instance(source):
    namespace = {"__name__": "user"}
    exec(source, namespace)
    return namespace["Mine"]()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("RATE = 1", "RATE = 5"),
        ("x + RATE", "x - RATE"),
        ("= 2", "= 5"),
        ("=3", "=5"),
        ("- 4", "- 5"),
        ("=6", "=5"),
        ("(7)", "(5)"),
        ("max, 8", "min, 8"),
        ("cos as", "exp as"),
    ],
)
def test_an_edit_to_a_users_code_changes_it(old, new):
    assert fingerprint(instance(SOURCE)) != fingerprint(instance(SOURCE.replace(old, new)))


def test_comments_and_line_numbers_do_not():
    assert fingerprint(instance(SOURCE)) == fingerprint(instance("# Mine.\n\n" + SOURCE))


def test_values_that_differ_have_different_ones():
    loop = []
    loop.append(loop)
    values = [
        *(
            None,
            0,
            1,
            1.5,
            "1",
            b"1",
            [],
            [[]],
            [1, 2],
            [[1], 2],
            ["12"],
            ["1", "2"],
            {1: 2},
            [3, loop],
        ),
        *(
            np.zeros(4),
            np.zeros((2, 2)),
            np.zeros(4, np.int64),
            np.arange(4.0),
            np.arange(4.0)[::-1],
        ),
        *(np.sin, np.cos, partial(max, 1), partial(max, 2), partial(min, 1)),
    ]
    assert len(set(map(fingerprint, values))) == len(values)


def test_an_edit_to_another_of_the_users_modules_changes_it():
    def user_of(scale):
        settings = ModuleType("settings")
        settings.SCALE = scale
        return eval("lambda t: settings.SCALE * t", {"__name__": "user", "settings": settings})

    assert fingerprint(user_of(1)) == fingerprint(user_of(1)) != fingerprint(user_of(2))


def test_a_network_counts_with_the_units_of_its_links(tmp_path):
    found = []
    for unit in "ms", "ms", "us":
        (tmp_path / "links.csv").write_text(f"from,to,rtt\na,b,3 {unit}\nb,c,4 ms\na,c,no route")
        found.append(fingerprint(eg.topology(tmp_path / "links.csv")))
    assert found[0] == found[1] != found[2]
