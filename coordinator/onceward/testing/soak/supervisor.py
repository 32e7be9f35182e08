"""Forks the workers and signals them. It has no thread and no open database until the last one is dead."""

import os
import random
import signal
import sys
import time
import traceback
from collections import Counter
from pathlib import Path

import anyio
import msgspec

import onceward.runtime.owners  # noqa: F401  (so that no worker spends its life importing)
from onceward.testing.soak import DATABASE, SoakReport
from onceward.testing.soak.judge import judge
from onceward.testing.soak.worker import Worker
from onceward.testing.verify import verify

_SIGNAL_GAP_SECONDS = 0.12  # at most
_PAUSE_SHARE = 0.3
_FAILURES_TO_GIVE_UP = 5


class _Supervisor:
    def __init__(self, folder: Path, seed: int) -> None:
        self._folder, self._chance = folder, random.Random(seed)
        self._paused: dict[int, bool] = {}  # by the pid of each child. Until we reap it, the pid is ours
        self.kills = self.pauses = 0
        self.problems: list[str] = []

    def run(self, kills: int, processes: int) -> None:
        try:
            while self.kills < kills and len(self.problems) < _FAILURES_TO_GIVE_UP:
                while len(self._paused) < processes:
                    self._fork()
                time.sleep(self._chance.uniform(0, _SIGNAL_GAP_SECONDS))
                self._signal(self._chance.choice(list(self._paused)))
        finally:
            for pid in list(self._paused):
                self._kill(pid)

    def _signal(self, pid: int) -> None:
        roll = self._chance.random()
        if self._paused[pid] and roll < 0.8:  # it wakes, perhaps to find its step taken
            os.kill(pid, signal.SIGCONT)
            self._paused[pid] = False
        elif roll < _PAUSE_SHARE:
            os.kill(pid, signal.SIGSTOP)
            self._paused[pid] = True
            self.pauses += 1
        elif self._kill(pid):
            self.kills += 1
            print(self.kills, flush=True)

    def _fork(self) -> None:
        seed, parent = self._chance.getrandbits(64), os.getpid()
        if pid := os.fork():
            self._paused[pid] = False
            return
        try:
            os.dup2(2, 1)  # or our caller would wait on the pipe for as long as a worker lives
            anyio.run(Worker(self._folder, seed).work, lambda: os.getppid() == parent)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def _kill(self, pid: int) -> bool:
        os.kill(pid, signal.SIGKILL)
        del self._paused[pid]
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        if code != -signal.SIGKILL:
            self.problems.append(f"a worker ended by itself, with status {code}; see standard error")
        return code == -signal.SIGKILL


def main(folder: Path, kills: int, processes: int, seed: int) -> None:
    started = time.monotonic()
    anyio.run(anyio.sleep, 0)  # imports the backend, once for all workers
    supervisor = _Supervisor(folder, seed)
    supervisor.run(kills, processes)
    problems = supervisor.problems
    try:
        problems += anyio.run(Worker(folder, seed).drain)
    except Exception as error:
        problems.append(f"the sessions could not be finished: {error!r}")
    verified = verify(folder / DATABASE)
    counts, violations = judge(folder) if verified.ok else (Counter[str](), verified.problems)
    report = SoakReport(
        kills=supervisor.kills,
        pauses=supervisor.pauses,
        takeovers=counts["takeovers"],
        recoveries=counts["recoveries"],
        turns=counts["turns"],
        effects=counts["effects"],
        unknown=counts["unknown"],
        events=verified.events,
        seconds=time.monotonic() - started,
        problems=problems + violations,
    )
    print(msgspec.json.encode(report).decode(), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
