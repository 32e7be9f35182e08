"""A transaction being decided.

A decision reads `draft.state` and the `World`, adds events and asks for work. The runtime commits the
events against that very state, and only then starts the work. If the commit is refused, it catches up and
decides again on a new draft.
"""

import zlib
from collections.abc import Callable, Collection
from typing import Protocol

from msgspec import Struct

from onceward.core.fold import fold
from onceward.core.state import Call, State
from onceward_eventlog.events import Event, SessionConfigured
from onceward_eventlog.values import Bounds

# The keys of work that is not a call's. A call's work goes by the call's id.
ASK = "ask"
CAPTURE = "capture"


class Backoff(Protocol):
    @property
    def attempts(self) -> int: ...
    @property
    def backoff(self) -> float: ...
    @property
    def max_backoff(self) -> float: ...


class Rule(Struct, frozen=True):
    """What the agent's code says about one call."""

    invalid: str | None = None
    arguments: object = None  # checked, with defaults filled in; only ever compared here
    gated: bool = False
    resource: str | None = None  # None is not serial; "" conflicts with every serial call
    idempotent: bool = False
    reconciles: bool = False
    writes: bool = False
    retry: Backoff | None = None


class Policy(Struct, frozen=True):
    """What decisions need to know of an agent."""

    config: SessionConfigured
    budget: Bounds
    commands: frozenset[str]
    model_retry: Backoff
    max_concurrent_calls: int
    context_window: int | None
    check_output: Callable[[str], str | None] | None  # gives the problem, if any


class World(Struct):
    """What the runtime knows that the log does not."""

    me: str
    policy: Policy | None  # None in a process that only watches and controls
    rule: Callable[[Call], Rule]
    alive: Callable[[str], bool]  # asked of other owners only
    busy: Collection[str]  # the keys of this coordinator's work in flight
    lingering: tuple[Call, ...]  # recorded as unknown, yet known to be running here still
    worked_ms: int
    closing: bool
    calls_here: Callable[[], Collection[Call]] = tuple  # those in `busy`, which a rival may have settled


class Ask(Struct, frozen=True):
    token: int
    number: int
    summarise: int = 0  # how many messages to summarise; 0 to ask for a reply
    limit_chars: int = 0


class Dispatch(Struct, frozen=True):
    call: Call


class Reconcile(Struct, frozen=True):
    call: Call


class Capture(Struct, frozen=True):
    token: int
    since: str | None


Work = Ask | Dispatch | Reconcile | Capture


class Draft:
    __slots__ = ("blobs", "done", "events", "state", "token", "wake_ms", "work", "world")

    def __init__(self, state: State, world: World) -> None:
        self.state = state
        self.world = world
        self.events: list[Event] = []
        self.blobs: dict[str, bytes] = {}
        self.token: int | None = None  # that the log must find in force
        self.work: dict[str, Work] = {}
        self.done: set[str] = set()  # work whose result this draft records
        self.wake_ms: int | None = None

    def add(self, event: Event) -> None:
        self.state = fold(self.state, event)
        self.events.append(event)

    def holds(self, token: int) -> bool:
        """The fence: whether the holder of `token` may write. The log checks it again as it commits."""
        if token != self.state.token:
            return False
        if self.token is None:
            self.token = token
        return True

    def busy(self, key: str) -> bool:
        return key in self.work or (key in self.world.busy and key not in self.done)

    def reached(self, worked_ms: int) -> bool:
        """Whether that time has come. If not, ask to decide again when it does."""
        if self.world.worked_ms >= worked_ms:
            return True
        self.wake_ms = worked_ms if self.wake_ms is None else min(self.wake_ms, worked_ms)
        return False

    def after_backoff(self, policy: Backoff, failures: int) -> int:
        """When to try again. The jitter comes from the log, so that sessions spread out without a die."""
        jitter = zlib.crc32(f"{self.state.key}{self.state.seq}".encode()) / 2**32
        seconds = min(policy.backoff * 2.0 ** min(failures, 60), policy.max_backoff) * (1 - jitter / 4)
        return self.world.worked_ms + int(seconds * 1000)
