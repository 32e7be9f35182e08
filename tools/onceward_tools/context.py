"""What a running tool knows about its call."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

from onceward_tools.errors import Stopped

if TYPE_CHECKING:
    import typing_extensions

    Deps = typing_extensions.TypeVar("Deps", default=Any)  # lets a bare `ToolContext` pass strict checks
else:
    Deps = TypeVar("Deps")

_NO_DEPS = cast(Any, None)


class ToolContext(Generic[Deps]):
    """Given to a tool that has a parameter of this type. The model never sees that parameter.

    `idempotency_key` is the same on every dispatch of one call. `protected` lists files and folders
    that a tool must never open. Every argument has a default, so a unit test can build one.
    """

    __slots__ = (
        "_on_progress",
        "_sleepers",
        "_stopped",
        "attempt",
        "call_id",
        "deps",
        "idempotency_key",
        "protected",
        "session",
        "workspace",
    )

    def __init__(
        self,
        *,
        call_id: str = "",
        idempotency_key: str = "",
        session: str = "",
        attempt: int = 1,
        deps: Deps = _NO_DEPS,
        workspace: Path | None = None,
        protected: tuple[Path, ...] = (),
        on_progress: Callable[[str], None] | None = None,
    ) -> None:
        self.call_id = call_id
        self.idempotency_key = idempotency_key
        self.session = session
        self.attempt = attempt
        self.deps = deps
        self.workspace = workspace
        self.protected = protected
        self._on_progress = on_progress
        self._stopped = False
        self._sleepers: list[threading.Event] = []

    def __repr__(self) -> str:
        return f"ToolContext(session={self.session!r}, call_id={self.call_id!r}, attempt={self.attempt})"

    def progress(self, text: str) -> None:
        """Show `text` to whoever follows the session. It is neither stored nor sent to the model."""
        if self._on_progress is not None:
            self._on_progress(text)

    @property
    def stopped(self) -> bool:
        """Whether a stop or a timeout has asked this call to end."""
        return self._stopped

    def raise_if_stopped(self) -> None:
        """Raise `Stopped` if this call has been asked to end."""
        if self._stopped:
            raise Stopped

    def wait(self, seconds: float) -> bool:
        """Sleep in a sync tool. Returns True, at once, when the call is asked to end."""
        sleeper = threading.Event()
        # Enlist, then look at the flag; `request_stop` does the reverse. So one always sees the other.
        self._sleepers.append(sleeper)
        try:
            return self._stopped or sleeper.wait(min(seconds, threading.TIMEOUT_MAX))
        finally:
            self._sleepers.remove(sleeper)

    def request_stop(self) -> None:
        """Ask the call to end. Safe from any thread."""
        self._stopped = True
        for sleeper in self._sleepers.copy():
            sleeper.set()
