"""The machine as a coordinator uses it. The simulator swaps this, and nothing else."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TypeVar

from onceward.core.state import State
from onceward.runtime import loading
from onceward.runtime.threads import Threads
from onceward_eventlog.writer import Writer

if TYPE_CHECKING:
    from onceward_tools.workspace.snapshots import Snapshots

T = TypeVar("T")


class Liveness(Protocol):
    def alive(self, owner: str) -> bool: ...
    def close(self) -> None: ...


class Workers(Protocol):
    async def run(self, kind: str, function: Callable[[], T]) -> T: ...
    async def until(self, holds: Callable[[], bool], seconds: float) -> None: ...
    def on_loop(self, function: Callable[[], object]) -> None: ...
    def close(self) -> None: ...


class Host:
    tick_seconds = 0.02  # how often a busy coordinator looks at deadlines and at other processes
    suspension_seconds = 60.0  # a longer gap between ticks is a sleeping machine, and is not charged

    def random_hex(self, digits: int) -> str:
        return os.urandom(digits // 2).hex()

    def workers(self) -> Workers:
        return Threads()

    def writer(self, path: Path) -> Writer:
        return Writer(path)

    def liveness(self, folder: Path, me: str) -> Liveness:
        from onceward.runtime.owners import Owners

        return Owners(folder, me)

    def snapshots(self, store: Path, key: str) -> "Snapshots":
        from onceward_tools.workspace.snapshots import Snapshots

        return Snapshots(store, key)

    def checkpoint_due(self, state: State, checkpoint_seq: int) -> bool:
        return loading.checkpoint_due(state, checkpoint_seq)
