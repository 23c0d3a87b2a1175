"""The messages between two sites. Any change to them raises `VERSION`.

They arrive in order, except that one with a payload of tensors may be overtaken by those without.
"""

from typing import Annotated, TypeAlias

from msgspec import Meta, Struct

from eigengossip.runtime.protocol.roster import Roster, Text
from eigengossip.runtime.protocol.version import Count, ModelVersion

VERSION = 4
#: The stage of a site that is about to step. Building the optimiser is stage 1, and a load adds 1.
READY = 2**30

Seconds = Annotated[float, Meta(ge=0, le=1e9)]
Sample = Annotated[tuple[float, ...], Meta(max_length=2**10)]
#: The incarnations of a message's sender and receiver. Once either has changed, it is dropped.
Incarnations: TypeAlias = tuple[Count, Count]
#: Which of a round's exchanges it is: the numbers of the fragment, of the algorithm's message, of
#: the chunk, and of the step that this takes.
Key: TypeAlias = tuple[Count, Count, Count, Count]


class Typed(Struct, frozen=True, array_like=True, tag=True):
    """Travels as a list that begins with the name of its class."""


class Rates(Struct, frozen=True, array_like=True):
    """A step's learning rates, as factors of those that the optimiser was built with.

    ``lag`` is the number of rounds by which the site's own schedule is off.
    """

    round: Count
    lag: Count
    factors: tuple[float, ...]


class Telemetry(Struct, frozen=True, array_like=True):
    """How a site's training is going, for `status`.

    Attributes
    ----------
    time, stepped
        When this was taken, and when its latest step ended, both by the site's calendar clock.
    speed, waiting
        Lately: its own steps a second, and the share of its time in which it waited for messages.
    checkpoint
        The round and the time of the latest.
    links
        The latency to each neighbour, and the bits a second.
    weights
        A sample of its model.
    cure
        The options of the algorithm that would hide its waiting, if the links are the cause.
    """

    time: float
    stepped: float | None
    rounds: Count
    speed: float
    waiting: float
    learning_rate: float
    bytes_sent: Count
    metrics: dict[Text, float]
    checkpoint: tuple[Count, float] | None
    links: dict[Count, tuple[float, float]]
    weights: Sample
    cure: Text


class Record(Struct, frozen=True, array_like=True):
    """What a site tells all others of itself, as a router does in a link-state advertisement.

    Attributes
    ----------
    sequence, process
        A count that rises with each change, and a random name for this run of the site's program.
    incarnation, parent
        A random name for its model, which changes when that is replaced, and the name of the model
        that it was copied from.
    address, settings
        Where it says that it is reached, if anywhere, and its starting hyperparameters.
    links, relayed
        The round trip to each site to which it is connected, and the relay to each other neighbour.
    paired
        The incarnations with which it exchanges.
    stage, running, stalled
        How far its start has come, whether that is over, and whether it has not stepped for long.
    collective, purpose, tree
        The number of its latest collective call, what that is for while it lasts, and the pairs of
        child and parent among those who take part, once they are known.
    notes, heterogeneity
        What its training thread has published, and how far its data differ from a neighbour's.
    replaces, left
        The latest other process that has claimed its site's number, and whether it has left.
    poll, telemetry
        The latest poll for the status that it has answered, and its answer.
    """

    site: Count
    sequence: Count
    process: Count
    incarnation: Count
    address: Text
    settings: Text
    parent: Count = 0
    links: dict[Count, Seconds] = {}
    relayed: dict[Count, Count] = {}
    paired: frozenset[Count] = frozenset()
    stage: Count = 0
    running: bool = False
    stalled: bool = False
    collective: Count = 0
    purpose: Text = ""
    tree: tuple[tuple[Count, Count], ...] | None = None
    notes: dict[Text, Sample] = {}
    heterogeneity: Annotated[float, Meta(ge=0, le=1)] = 0.0
    replaces: Count = 0
    left: bool = False
    poll: Count = 0
    telemetry: Telemetry | None = None

    @property
    def waits(self) -> bool:
        """Whether it is waiting for the others to come to a collective call."""
        return bool(self.purpose) and self.tree is None


class Hello(Typed, frozen=True):
    """Each end's first message.

    ``job`` is a digest of all that must be the same on both. If new sites may join the job,
    ``join_digest`` is a digest of all that but the topology, and the roster is sent too.
    """

    site: Count
    process: Count
    job: Text
    settings: Text
    version: ModelVersion
    join_digest: Text = ""
    roster: Roster | None = None


class Accept(Typed, frozen=True):
    """The higher site is willing to use this link, or the lower one has chosen it."""


class RosterUpdate(Typed, frozen=True):
    """The sender has taken up another roster."""

    roster: Roster


class StatusRequest(Typed, frozen=True):
    """In place of `Hello`: the caller is no site, and wants a `StatusReport`."""


class StatusReport(Typed, frozen=True):
    """All that a site knows of its job. A record with an earlier ``poll`` is of a silent site."""

    site: Count
    poll: Count
    roster: Roster
    records: tuple[Record, ...]
    algorithm: Text
    elastic: bool
    by_clock: bool


class DataPositions(Typed, frozen=True):
    """The next position in some lanes of a data set."""

    data: Text
    lanes: dict[Count, Count]


class Refusal(Typed, frozen=True):
    """The link is not wanted. If the jobs differ, the sender's facts show in what."""

    reason: Text
    facts: dict[str, tuple[str, str]] | None = None


class Heartbeat(Typed, frozen=True):
    """What changes too often for a `Record`.

    Attributes
    ----------
    acks
        The sites that are known to have reached the sender's term.
    turns, finite
        How many exchanges it has started, and whether its model is fit to be sent.
    progress
        A Lamport clock of steps and arriving bytes, which stands still only if the whole job does.
    stepping
        The step that is under way, if one is: how often it has started from a state, and the round.
    rates
        The learning rates of its latest step.
    """

    version: ModelVersion
    acks: frozenset[Count] = frozenset()
    turns: Count = 0
    finite: bool = True
    progress: Count = 0
    stepping: tuple[Count, Count] | None = None
    rates: Rates | None = None


class Records(Typed, frozen=True):
    """Records that may be news to the receiver."""

    records: tuple[Record, ...]


class PairRequest(Typed, frozen=True):
    """The lower site asks to pair, and says whether the two were present together a moment ago."""

    incarnations: Incarnations
    knows: bool


class PairReply(Typed, frozen=True):
    """The higher site's answer: the two are paired, or else its model prevails."""

    incarnations: Incarnations
    paired: bool


class StateRequest(Typed, frozen=True):
    """Asks for the receiver's model."""


class StateTransfer(Typed, frozen=True):
    """A model, with the name, type and shape of each tensor of its payload. None is a refusal."""

    tensors: tuple[tuple[Text, Text, tuple[Count, ...]], ...] | None
    version: ModelVersion
    incarnation: Count
    recent: frozenset[Count]
    collective: Count


class Offer(Typed, frozen=True):
    """One site's half of an exchange, which counts if, and only if, the other sends its half.

    By the clock, it also has the sender's steps a second, and a sample of its latest gradients. In
    an all-reduce it has a digest of the ``owners`` of the slices, which must be equal in both.
    """

    incarnations: Incarnations
    key: Key
    round: Count
    weight: Annotated[float, Meta(ge=-1e9, le=1e9)]
    work: Count
    learning_rate: float
    speed: Annotated[float, Meta(ge=0)] = 0.0
    gradient: Sample = ()
    owners: Count = 0


class Decline(Typed, frozen=True):
    """The sender will not answer an offer."""

    incarnations: Incarnations
    key: Key
    round: Count


class Ready(Typed, frozen=True):
    """The sender has begun to receive the transfer of some tag."""

    tag: Count


class Data(Typed, frozen=True):
    """The tensors of the transfer of some tag."""

    tag: Count


class Leave(Typed, frozen=True):
    """The sender's last message, which overtakes no other."""


Message: TypeAlias = (
    Hello
    | Accept
    | RosterUpdate
    | StatusRequest
    | StatusReport
    | DataPositions
    | Refusal
    | Heartbeat
    | Records
    | PairRequest
    | PairReply
    | StateRequest
    | StateTransfer
    | Offer
    | Decline
    | Ready
    | Data
    | Leave
)
