"""The job that every product does: one scripted model, one tool and one stopwatch.

A runner gets the job as JSON in its first argument, works in the current folder and prints a line of JSON.
This module's imports count towards every product's start-up time, so they stay few.
"""

import json
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

DATABASE = "bench.db"
LEDGER = "ledger"
Message = dict[str, Any]
PROMPT: Message = {"role": "user", "text": "go"}


class Job:
    options: tuple[str, ...] = ()  # the product's configuration
    sessions = 1
    steps = 1  # model calls in each session; all but the last ask for tools
    calls = 1  # tool calls in each step
    result_bytes = 200
    cap_seconds = 60.0  # after this long the model ends each turn at its next call
    resume = False
    die_in_model = 0  # the step in which to be killed
    die_in_tool = 0
    ledger = False  # whether each run of the tool leaves a line in a file
    count_syncs = False  # needs syncs.c preloaded
    watch_loop = False  # Onceward only
    server = ""  # Temporal only

    def __init__(self) -> None:
        for name, value in json.loads(sys.argv[1]).items():
            if not hasattr(Job, name):
                raise SystemExit(f"a job has no setting {name!r}")
            setattr(self, name, value)
        self.names = [f"session-{number}" for number in range(self.sessions)]
        self._asked_at: list[float] = []
        self._results = 0
        self._figures: dict[str, Any] = {}

    def model(self, items: int, items_a_step: int = 0) -> list[dict[str, int]]:
        """The next calls' arguments, given the history's length. An empty list ends the turn."""
        self._asked_at.append(now := time.time())
        finished, left_over = divmod(items - 1, items_a_step or 1 + self.calls)
        if left_over:
            raise RuntimeError(f"a history of {items} items lacks a call or a result")
        step = finished + 1
        if step == self.die_in_model:
            _die()
        if step >= self.steps or now - self._asked_at[0] > self.cap_seconds:
            return []
        return [{"step": step, "position": position} for position in range(self.calls)]

    def tool(self, step: int, position: int) -> str:
        if self.ledger:
            with open(LEDGER, "a") as ledger:
                print(step, position, file=ledger)
        if step == self.die_in_tool:
            _die()
        self._results += 1
        return os.urandom(self.result_bytes // 2).hex()

    def reply(self, history: list[Message]) -> Message:
        """The model's answer, for products that have no message types of their own."""
        calls = self.model(len(history))
        return {"role": "assistant", "text": "" if calls else "done", "calls": calls}

    def result(self, call: dict[str, int]) -> Message:
        return {"role": "tool", "id": call_id(call), "text": self.tool(**call)}

    @contextmanager
    def timed(self) -> Iterator[None]:
        """Goes round the turns, from sending the prompts to having the answers. Opening stays outside."""
        syncs, began = self._syncs(), time.perf_counter()
        yield
        self._figures = {"seconds": time.perf_counter() - began, "syncs": self._syncs() - syncs}

    def report(self, **more: float) -> None:
        print(json.dumps({"asked_at": self._asked_at, "results": self._results} | self._figures | more))

    def _syncs(self) -> int:
        if not self.count_syncs:
            return 0
        import ctypes

        return int(ctypes.CDLL(None).syncs_so_far())


def call_id(call: dict[str, int]) -> str:
    return "call_{step}_{position}".format_map(call)


def _die() -> None:
    import signal

    signal.raise_signal(signal.SIGKILL)
