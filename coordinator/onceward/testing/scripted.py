"""A model that follows a script."""

import inspect
from collections.abc import Awaitable, Callable, Sequence

from onceward.models.protocol import Emit, ModelError, Reply, Request

Script = Callable[[Request], Reply | str | Awaitable[Reply | str]]


class ScriptedModel:
    """Answers with `script(request)`: a `Reply` or a string. It may be async, and may raise `ModelError`.

    A list of replies is a script too. The request's count of assistant messages picks the entry, so that
    it gives the same answer after a crash.
    """

    def __init__(self, script: Script | Sequence[Reply | str], *, name: str = "scripted") -> None:
        if isinstance(script, str | Reply):
            raise TypeError("a script is a function or a list of replies; put a single reply in a list")
        self.name = name
        self._script = script if callable(script) else _in_order(list(script))

    async def respond(self, request: Request, emit: Emit) -> Reply:
        answer = self._script(request)
        reply = await answer if type(answer) is not Reply and inspect.isawaitable(answer) else answer
        if isinstance(reply, str):
            reply = Reply(reply)
        if not isinstance(reply, Reply):
            raise TypeError(f"a script must return a Reply or a str, not {type(reply).__name__}")
        if reply.text:
            emit(reply.text)
        return reply


def _in_order(replies: list[Reply | str]) -> Script:
    def script(request: Request) -> Reply | str:
        answered = sum(message.role == "assistant" for message in request.messages)
        if answered >= len(replies):
            raise ModelError(f"the script has only {len(replies)} replies", "fatal")
        return replies[answered]

    return script
