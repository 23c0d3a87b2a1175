"""A surviving job on the fake network, disturbed as a seed decides.

``python tests/fake_jobs.py SEED`` replays a case, and prints what each site has logged.
"""

import sys
from collections import Counter, defaultdict
from itertools import combinations, count
from random import Random
from typing import NamedTuple

from fake_network import Network, Process

from eigengossip.runtime.protocol.events import Task
from eigengossip.runtime.protocol.facts import Facts
from eigengossip.runtime.protocol.messages import READY
from eigengossip.runtime.protocol.roster import Roster
from eigengossip.runtime.protocol.state import Job
from eigengossip.runtime.protocol.version import ModelVersion

TIMEOUT, KEY = 2.0, (0, 0, 0, 0)
GRAPHS = {
    "ring": lambda n: {(k, k + 1) for k in range(n - 1)} | {(0, n - 1)},
    "line": lambda n: {(k, k + 1) for k in range(n - 1)},
    "star": lambda n: {(0, k) for k in range(1, n)},
    "complete": lambda n: set(combinations(range(n), 2)),
    "hypercube": lambda n: {
        (a, b) for a, b in combinations(range(n), 2) if (a ^ b).bit_count() == 1
    },
}
FAULTS = "kill", "kill", "power", "freeze", "freeze", "split", "split", "one way", "reset", "nan"


class Model(NamedTuple):
    """A number that is averaged, and a bit for each step of any site that has gone into it."""

    x: float
    steps: int


class Message(NamedTuple):
    """A model on its way, with the count that a codec's two ends must agree on."""

    name: int
    model: Model
    earlier: int


class Site(Process):
    """Uses the protocol as `GossipOptimizer` does."""

    def __init__(self, case, site, address):
        n, graph = case.command(site)
        addresses = [*case.addresses[:site], address, *case.addresses[site + 1 : n]]
        roster = Roster(tuple(addresses), tuple(sorted(GRAPHS[graph](n))), f"{graph}:{n}")
        facts, policy = Facts.of({"the topology": roster.digest}), (True, True, case.by_clock)
        job = Job(
            site, roster, facts, case.network.timeout, *policy, join_facts=Facts.of({"seed": 0})
        )
        super().__init__(case.network, job, ModelVersion(0, 0, site, frozenset(range(n))), address)
        self.case, self.model, self.step_times = case, Model(0.0, 0), [0.0]
        self.shared = defaultdict(int)
        self.start(self.train())

    def train(self):
        case, protocol = self.case, self.protocol
        membership = protocol.membership
        yield protocol.agree(1, case.least, 3600)
        if (saved := case.saved.get(self.site)) and not membership.outdates(saved[1]):
            self.model = saved[0]
            membership.replace_model(saved[1])
        yield protocol.agree(2, 1, 0)
        yield case.step
        yield protocol.agree(READY, 1, 0)
        self.late = self.network.now > case.end
        while self.network.now < case.end:
            yield case.step * (case.speeds[self.site] if protocol.state.paired else 0.3)
            if case.delayed:
                yield from self.collect()
            self.offer()
            if not case.delayed:
                yield from self.collect()
            membership.stepped(membership.version.rounds + 1)
            self.step_times.append(self.network.now)
            yield membership.sync_models()
            if membership.version.rounds % case.save_every == 0 and self.finite():
                case.saved[self.site] = self.model, membership.version
        self.finite()
        mean = yield from self.mean()
        yield from self.collect()
        yield protocol.leave(protocol.state.stall_timeout)
        return mean

    def finite(self):
        if self.model.x != self.model.x:
            self.protocol.membership.invalidate()
        return self.protocol.state.heartbeat.finite

    def offer(self):
        case, state = self.case, self.protocol.state
        case.gradients += (gradient := case.random.uniform(-1, 1))
        self.model = Model(self.model.x + gradient, self.model.steps | 1 << len(case.steps))
        case.steps.append(self.network.now)
        self.finite()
        bridged = {sum(it) - self.site for it in state.directory.view.bridges if self.site in it}
        partners = sorted(bridged.union(state.job.overlay.neighbours[self.site]))
        weights = dict.fromkeys(partners, 1 / (1 + len(partners)))
        t = self.protocol.membership.version.rounds
        self.protocol.exchanges.announce(KEY[:2], t)
        for it in (begun := self.protocol.exchanges.begin(KEY, t, weights)):
            it.sent = Message(next(case.names), self.model, self.shared[it.pairing.number])
        self.protocol.exchanges.send(KEY, {it.link.site: it.sent for it in begun}, learning_rate=0)

    def collect(self):
        for it in (yield self.protocol.exchanges.collect(KEY, "a step")):
            own, theirs = it.sent, it.payload
            assert own.earlier == theirs.earlier, "a codec's two ends differ"
            assert theirs.model.x == theirs.model.x, "a model that is not finite has spread"
            self.shared[it.pairing.number] = own.earlier + 1
            flow = min(it.weight, it.answer.weight) * (theirs.model.x - own.model.x)
            self.model = Model(self.model.x + flow, self.model.steps | theirs.model.steps)
            pairing = it.link.id, frozenset(it.pairing.incarnations)
            self.case.counted[pairing][self].append(({own.name, theirs.name}, flow))
        self.protocol.exchanges.conclude(KEY[:2])
        self.case.reached[self.site] |= self.model.steps

    def mean(self):
        """Return the sites that met, and their mean, by one pass up their tree and one down."""
        collectives = self.protocol.collectives
        number, tree = yield collectives.enter_collective("the mean")
        tree = dict(tree)
        above = [tree[self.site]] if self.site in tree else []
        below = [child for child, parent in tree.items() if parent == self.site]

        def swap(phase, receivers, senders):
            posted = {site: dict(known) for site in receivers}
            collectives.post(tag := 2 * number + phase, posted)
            for theirs in (yield collectives.fetch(tag, posted, senders, "the mean", 100)).values():
                known.update(theirs)

        known = {self.site: self.model.x}
        for step in (0, [], below), (0, above, []), (1, [], above), (1, below, []):
            yield from swap(*step)
        collectives.leave_collective()
        return known

    def perform(self, task):
        membership = self.protocol.membership
        if task is Task.SEND_STATE:
            self.finite()
            membership.send_state((), self.model)
            return
        own, finite = self.model, self.finite()
        _, self.model = membership.take_state()
        self.case.taken.append((self, own if finite else None, self.model, self.network.now))


class Case:
    """A job, its faults, and what is needed to judge it."""

    def __init__(
        self,
        seed,
        n=None,
        *,
        faults=None,
        graph=None,
        seconds=None,
        listening=None,
        timeout=TIMEOUT,
    ):
        self.random = random = Random(seed)
        large = {999: 64, 499: 32, 249: 16, 749: 16}.get(seed % 1000, 8 if seed % 40 == 0 else 0)
        self.n = n = n or large or random.choice([2, 2, 3, 3, 3, 3, 4, 4, 5])
        self.graph = graph or random.choice([it for it in GRAPHS if n < 9 or it != "complete"])
        drawn = {random.randrange(n), *(k for k in range(n) if random.random() < 0.75)}
        listening = listening or drawn
        self.addresses = [f"host-{k}" if k in listening else "" for k in range(n)]
        self.by_clock, self.delayed = random.random() < 0.3, random.random() < 0.5
        self.step, self.save_every = random.choice([0.5, 1.0]), random.choice([1, 4, 10**6])
        self.speeds = [random.uniform(1, 2 if self.by_clock else 1.2) for _ in range(n)]
        self.least = random.choice([1, n // 2 + 1, n])
        speeds = random.choice([0.01, 0.05]), random.choice([0.05, 0.8])
        self.network = Network(seed, timeout, *speeds, grid=0.05 * (n > 8))
        self.steps, self.names, self.gradients = [], count(), 0.0
        self.saved, self.taken, self.sites = {}, [], []
        self.counted = defaultdict(lambda: defaultdict(list))
        self.reached, self.history, self.faults, self.calm = [0] * n, [], [], 0.0
        for site in range(n):
            late = random.random() < 0.1 and faults != 0
            self._at(random.uniform(0, 7 if late else 0.3), self.start, site)
        for _ in range(random.randint(1, 4) if faults is None else faults):
            self.strike(
                random.choice(FAULTS), random.uniform(0.2, 7), random.choice([0.5, 1.5, 4, 12])
            )
        self._seconds = seconds

    @property
    def end(self):
        """When sites stop: mostly after there has been time to heal, and now and then before."""
        return self._seconds or self.calm + (-2 if self.hasty else 7 + self.n / 4)

    @property
    def hasty(self):
        return self.calm > 4 and int(self.calm * 1000) % 4 == 0

    def command(self, site):
        """Return how many sites one lists, and its graph."""
        return self.n, self.graph

    def start(self, site):
        old, address = self.network.processes.get(site), self.addresses[site]
        if old and (old.alive or old.result):
            return
        others = any(it for k, it in enumerate(self.addresses) if k != site)
        if old and address and others and self.random.random() < 0.2:
            address += "-moved"
            self.faults.append(f"site {site} moves")
        self.sites.append(Site(self, site, address))

    def strike(self, kind, when, seconds, site=None, part=None):
        """Bring about a fault, and its end."""
        network, random = self.network, self.random
        site = random.randrange(self.n) if site is None else site
        part = part or {site, *random.sample(range(self.n), random.randrange((self.n + 1) // 2))}
        pairs = [(a, b) for a in part for b in range(self.n) if b not in part]
        pairs += [pair[::-1] for pair in pairs] if kind == "split" else []
        self.faults.append(
            f"{kind} {part if kind in ('split', 'one way') else site} at {when:.2f} for {seconds}"
        )

        def begin():
            process = network.processes.get(site)
            if kind in ("split", "one way"):
                network.cut(pairs, down=True)
                network.after(seconds, lambda: network.cut(pairs, down=False))
            elif kind == "reset" and network.ways:
                network.reset(random.choice(list(network.ways.values())))
            elif not (process and process.alive):
                return
            elif kind in ("kill", "power"):
                network.kill(process, silently=kind == "power")
                network.after(seconds, self.start, site)
            elif kind == "freeze":
                network.freeze(process, True)
                network.after(seconds, network.freeze, process, False)
            elif kind == "nan":
                process.model = process.model._replace(x=float("nan"))

        self._at(when, begin)
        self.calm = max(self.calm, when + seconds)

    def run(self):
        """Run it to its end, and check it."""
        for second in range(1, round(self.end) + 200):
            over = self.network.run(second)
            self.history.append(tuple(self.reached))
            waiting = [it for it in self.sites if it.alive]
            # A start waits for sites that have finished meanwhile, until its own limit.
            if over or (
                second > self.end + 20 and all(it.protocol.state.own.stage == 1 for it in waiting)
            ):
                break
        else:
            raise AssertionError(f"sites {[it.site for it in waiting]} wait for ever")
        self.check_the_mean()
        self.check_the_majority()
        self.check_the_end()
        return self

    def check_the_mean(self):
        """Only the last exchange before a link breaks, or a model is replaced, may be one-sided."""
        replaced, bound = {site for site, *_ in self.taken}, 0.0
        for (link, _), ends in self.counted.items():
            shorter, longer = sorted([*ends.values(), []][:2], key=len)
            assert [(names, -flow) for names, flow in shorter] == longer[: len(shorter)], (
                "the two ends differ"
            )
            if extra := longer[len(shorter) :]:
                assert len(extra) == 1, "several exchanges have counted at one end alone"
                assert link in self.network.broken or replaced
                bound += abs(extra[0][1])
        if len(self.sites) == self.n and not self.taken:
            total = sum(it.model.x for it in self.sites)
            assert not abs(total - self.gradients) > bound + 1e-9, "the mean has moved"
        self.drift = bound

    def check_the_majority(self):
        """Work that a majority went on with for some seconds gives way only to a majority's own.

        Those are a timeout, in which it still counts on the sites that it lost, and a few terms.
        """
        for site, own, taken, when in self.taken:
            had = self.majority_had(when + 1)
            if (
                own
                and (lost := had & own.steps & ~taken.steps)
                and not had & taken.steps & ~own.steps
            ):
                first, last = (self.steps[it.bit_length() - 1] for it in (lost & -lost, lost))
                span = self.network.timeout + 3 + self.n / 2
                assert last - first < span, f"site {site.site} has given up a majority's work"

    def majority_had(self, when):
        """Return the steps that had reached most sites by some time."""
        at_least = [-1] + [0] * self.n
        for steps in self.history[: int(when)][-1]:
            for k in range(self.n, 0, -1):
                at_least[k] |= at_least[k - 1] & steps
        return at_least[self.n // 2 + 1]

    def check_the_end(self):
        """Given time to heal, all whose start was over in time take part in one mean."""
        texts = [text for it in self.sites for _, text in it.log] + [
            str(it.error) for it in self.sites
        ]
        for it in self.sites:
            expected = "was frozen", "no neighbour has a better", "of another job"
            assert not it.error or any(words in str(it.error) for words in expected), it.error
        self.healed = not (self.hasty or any(it.error for it in self.sites))
        self.healed &= not any("of another job" in text for text in texts)
        self.healed &= sum("moves" in it for it in self.faults) < sum(map(bool, self.addresses))
        if self.healed and all(it.alive or it.result for it in self.network.processes.values()):
            ends = self.network.processes.values()
            assert all(it.result for it in ends), "a site has not come to the end"
            means = {it.site: it.result for it in ends if not it.late}
            assert all(it.keys() >= means.keys() for it in means.values()), "they end apart"

    def tally(self):
        kinds = Counter(fault.split()[0] for fault in self.faults if "moves" not in fault)
        return kinds + Counter(cases=1, healed=self.healed, models_taken=len(self.taken))

    def _at(self, when, *call):
        self.network.after(when, *call)
        self.calm = max(self.calm, when)


if __name__ == "__main__":
    case = Case(int(sys.argv[1]))
    try:
        case.run()
    finally:
        print({key: it for key, it in vars(case).items() if isinstance(it, int | float | str)})
        print(case.addresses, case.faults, f"end at {case.end:.2f}", sep="\n")
        for when, text in sorted(line for site in case.sites for line in site.log):
            print(f"{when:6.2f} {text}")
        for site in case.sites:
            print(
                site.site,
                site.result,
                site.error,
                site.protocol.state.own,
                site.protocol.membership.version,
            )
