"""One machine: a disk, a clock, and the processes on it. It plays a script, heals, and checks."""

import inspect
import logging
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from random import Random

from attrs import define

from onceward.runtime.handles import StepHandle
from onceward.testing.disk import Commit, Disk, is_simulated
from onceward.testing.ledger import Ledger
from onceward.testing.simulator.audit import Audit
from onceward.testing.simulator.cast import is_reply
from onceward.testing.simulator.moves import Caller
from onceward.testing.simulator.process import Process, Trap
from onceward.testing.story import CallStory

_MAX_CALLBACKS = 200_000
_HEALING_SECONDS = 120
_HEALING_ROUNDS = 10
_SLEEP_SECONDS = 3600
_SETTING = re.compile(
    r"lock (on|off)|disk (fast|slow)|output (text|int)|(order|window) \d+|(concurrent|checkpoints) [1-9]\d*"
    r"|budget (none|(steps|(session_)?tokens|(hard_|session_)?seconds):[1-9]\d*)"
)


@define
class Setup:
    lock: str = "on"  # with it "off", every other coordinator passes for dead
    disk: str = "fast"
    order: int = 0  # seeds the interleaving
    budget: str = "none"  # or such as "steps:2"
    window: int = 0
    output: str = "text"
    concurrent: int = 64
    checkpoints: int = 200  # events between two


class World:
    def __init__(self, reached: Counter[str]) -> None:
        self.reached = reached
        self.disk, self.ledger, self.setup = Disk(), Ledger(), Setup()
        self.folders: defaultdict[str, set[str]] = defaultdict(set)  # workspaces, by session key
        self.audit = Audit(self)
        self.now = self.slept = 0.0
        self.order, self.ids = Random(0), Random(0)
        self.processes: dict[str, Process] = {}
        self.replies: list[str] = []
        self.sent: list[tuple[str, str]] = []
        self.handles: dict[str, list[StepHandle]] = {}
        self.done: set[CallStory] = set()  # calls that had their effect
        self.dark = False  # the power has just failed
        self.torn: tuple[Process, Commit] | None = None  # the commit that it failed in
        self._callbacks = 0

    def seems_alive(self, owner: str) -> bool:
        alive = (it.me == owner and not (it.dead or it.released) for it in self.processes.values())
        return self.setup.lock == "on" and any(alive)

    def perform(self, line: str) -> None:
        """One line of a script. Unless it ends in `&`, all that can happen at this instant then does."""
        match line.removesuffix("&").split():
            case ["set", name, value] if _SETTING.fullmatch(f"{name} {value}"):
                setattr(self.setup, name, type(getattr(self.setup, name))(value))
                self.order.seed(self.setup.order)
            case ["replies", *replies] if all(map(is_reply, replies)):
                self.replies += replies
            case ["wait", seconds] if seconds.replace(".", "", 1).isdecimal():
                self._run(float(seconds))
            case ["sleep"]:
                self.reached["fault clock jump"] += 1
                self.slept += _SLEEP_SECONDS
            case ["blackout"]:
                self.reached["fault power"] += 1
                self._cut_power()
            case ["spoil"]:
                self.reached["fault spoilt checkpoints"] += 1
                self.disk.reader.query("UPDATE checkpoints SET state = substr(state, 1, 40)")
            case ["wake"]:
                for process in self.processes.values():
                    process.paused = False
            case [name, fault, when, point] if ":" not in name and Trap(fault, when, point).can_spring():
                self._process(name).traps.append(Trap(fault, when, point))
            case [name, "crash" | "pause" | "close" as fault] if ":" not in name:
                self._strike(name, fault)
            case [name, verb, *words] if _is_move(verb, words):
                name, _, session = name.partition(":")
                self.reached[f"move {verb}"] += 1
                self._ask(self._process(name), session or "main", verb, *words)
            case _:
                raise ValueError(f"cannot read the line {line!r}")
        if not line.endswith("&"):
            self._run(0)

    def _process(self, name: str) -> Process:
        """A move by a process that is not running starts it."""
        if name not in self.processes:
            self.processes[name] = Process(self, name)
        return self.processes[name]

    def _ask(self, process: Process, session: str, verb: str, *words: str) -> None:
        request = partial(getattr(Caller(process, session), verb), *words)
        process.ask(session, " ".join([f"{process.name}:{session}", verb, *words]), request)

    def _strike(self, name: str, fault: str) -> None:
        if process := self.processes.get(name):
            self.reached[f"fault {fault}"] += 1
            if fault == "crash":
                self._bury(process)
            elif fault == "pause":
                process.paused = True
            else:
                process.closing.set()

    def _bury(self, process: Process) -> None:
        self.audit.check_cache(process)
        del self.processes[process.name]
        process.bury()

    def _cut_power(self) -> None:
        for process in list(self.processes.values()):
            self._bury(process)
        self.disk.cut_power(self.order.choice((0, 1, self.order.random())))
        if self.torn and self.disk.holds(self.torn[1]):
            self.audit.committed(*self.torn)
        self.dark, self.torn = False, None
        self.ledger.compare(self.disk.reader)

    def _run(self, seconds: float, until: Callable[[], object] = lambda: False) -> None:
        end = self.now + seconds
        while True:
            awake = [process for process in self.processes.values() if not process.paused]
            gap = min((process.loop.fire_timers() for process in awake), default=math.inf)
            if ready := [process for process in awake if process.loop.ready]:
                self._burst(self.order.choice(ready))
            elif until():
                return
            elif self.now + gap > end:
                self.now = end
                return
            else:
                self.now += max(gap, 1e-9)  # or rounding could leave a timer for ever almost due

    def _burst(self, process: Process) -> None:
        for _ in range(self.order.choice((1, 4, 16))):
            if process.paused or process.dead or not process.loop.ready:
                break
            self._callbacks += 1
            process.loop.step()
        if self.dark:
            self._cut_power()
        elif process.dead:
            self._bury(process)
        self.ledger.require(self._callbacks < _MAX_CALLBACKS, "liveness", f"{process.name} spins")
        self.ledger.check()

    def heal(self) -> None:
        """Stop the faults. Every turn must then end, every caller get an answer, and a new prompt run."""
        for process in self.processes.values():
            process.paused = False
            process.traps.clear()
        # First with no help, as a new caller's commits could hide a lost wake-up.
        self._run(_HEALING_SECONDS, until=lambda: not self._under_way())
        self.ledger.require(not self._under_way(), "liveness", f"{self._under_way()} never finished")
        for _ in range(_HEALING_ROUNDS):
            if not self._unfinished():
                break
            self._each("finish", [story.name for story in self.ledger.stories.values() if not story.at_rest])
            self._run(2, until=lambda: not self._unfinished())
        self.ledger.require(not self._unfinished(), "liveness", f"{self._unfinished()} never finished")
        self.replies.clear()
        self.setup.lock = "on"  # rivals that take each other for dead may fail a turn, though they end it
        self._each("prove", [story.name for story in self.ledger.stories.values() if not story.deleted])

    def _each(self, verb: str, sessions: list[str]) -> None:
        healer = self._process("A")
        before = set(healer.requests)
        for session in sessions:
            self._ask(healer, session, verb)
        self._run(_HEALING_SECONDS, until=lambda: healer.requests.keys() <= before)
        self.ledger.require(healer.requests.keys() <= before, "liveness", f"{self._unfinished()} is stuck")
        self.ledger.check()

    def _under_way(self) -> str:
        """What must finish by itself. A step that an outside engine began may wait for that engine."""
        living = {process.me for process in self.processes.values()}
        left = [f"the close of {it.name}" for it in self.processes.values() if it.closing.is_set()]
        for story in self.ledger.stories.values():
            owned = story.owned and story.claim and story.claim.owner in living
            if owned and not story.deleted and story.name not in self.handles:
                left.append(f"a step of {story.name}")
        for process in self.processes.values():
            left += [f"`{move}`" for name, move in process.requests.values() if name not in self.handles]
        return ", ".join(left)

    def _unfinished(self) -> str:
        left = [f"session {story.name}" for story in self.ledger.stories.values() if not story.at_rest]
        left += [f"`{move}`" for process in self.processes.values() for _, move in process.requests.values()]
        return ", ".join(left + ["a tool"] * self.audit.tools_are_running)

    def check(self) -> None:
        self.audit.check_results_are_recorded()
        for process in self.processes.values():
            self.audit.check_cache(process)
        self.ledger.conclude(self.disk)


def _is_move(verb: str, words: list[str]) -> bool:
    move = None if verb.startswith("_") else vars(Caller).get(verb)
    return move is not None and len(words) < len(inspect.signature(move).parameters)


class _Surprises(logging.Handler):
    """A decision that raises with no caller waiting shows only in the diagnostic log."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__()
        self._ledger = ledger

    def emit(self, record: logging.LogRecord) -> None:
        if record.exc_info and "a commit failed" in record.getMessage():
            error = record.exc_info[1]
            expected = is_simulated(error) or "shutting down" in str(error)
            self._ledger.require(expected, "no-surprise", f"a decision raised {error!r}")


@contextmanager
def opened(reached: Counter[str]) -> Iterator[World]:
    logger = logging.getLogger("onceward")
    level, propagate = logger.level, logger.propagate
    world = World(reached)
    logger.addHandler(surprises := _Surprises(world.ledger))
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield world
    finally:
        logger.removeHandler(surprises)
        logger.setLevel(level)
        logger.propagate = propagate
        for process in world.processes.values():
            process.bury()
        world.disk.close()
