"""What the provider adapters share: settings, one client for each event loop, and errors without secrets."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

from anyio.lowlevel import current_token

from onceward.models.connection import Connection
from onceward.models.endpoint import Endpoint, Provider, check_url
from onceward.models.protocol import Emit, ModelError, Reply, Request
from onceward.models.reader import Reader
from onceward.models.wire import Json, encode, well_formed
from onceward_eventlog.values import ToolSpec

_MAX_ERROR_CHARS = 1000
_REFUSED_OPTIONS = {
    **dict.fromkeys(
        ("messages", "input", "previous_response_id", "conversation"), "the log holds the history"
    ),
    **dict.fromkeys(("system", "instructions"), "use Agent(instructions=)"),
    **dict.fromkeys(("stream", "background", "n"), "each step streams one reply"),
    **dict.fromkeys(("timeout", "max_retries"), "the coordinator times and retries model calls"),
    **dict.fromkeys(("headers", "default_headers", "betas", "organization", "project"), "use extra_headers="),
    **dict.fromkeys(("default_query", "extra_query"), "put the query in base_url="),
    "auth_token": "use api_key=",
}
# A summary is plain text, and nothing will follow on from its prompt.
_NOT_FOR_SUMMARIES = ("tools", "response_format", "text", "output_config", "cache_control")


class Adapter(ABC):
    """A model behind a provider's streaming API."""

    _api: ClassVar[str]
    _provider: ClassVar[Provider]
    _path: ClassVar[str]
    _defaults: ClassVar[Json]

    def __init__(
        self,
        model: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        extra_headers: Mapping[str, str] | None = None,
        extra_body: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        """Nothing is imported, read from the environment or sent until the first request.

        `options` and `extra_body` go into each request's body as they are. None removes a default.
        """
        if not isinstance(model, str) or not model.strip():
            raise ValueError("model must be the provider's name for a model")
        if base_url is not None:
            check_url(base_url, "base_url")
        self._headers = dict(extra_headers or {})
        if not all(isinstance(text, str) for text in (api_key or "", *self._headers.values())):
            raise TypeError("api_key and the values of extra_headers must be strings")
        self._options = _checked({**self._defaults, **options, **(extra_body or {})})
        self._model = model
        self._base_url = base_url
        self._api_key = api_key
        # A client's sockets belong to the loop that opened them.
        self._connections: WeakKeyDictionary[object, Connection] = WeakKeyDictionary()

    @property
    def name(self) -> str:
        return f"{self._api}:{self._model}"

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._model!r})"

    async def respond(self, request: Request, emit: Emit) -> Reply:
        """Make one streamed attempt."""
        connection = self._connection()
        try:
            async with connection.use():
                emit()  # opening was not the server's silence
                origin = f"{self.name}@{connection.endpoint.host}#{connection.fingerprint}"
                reader = self._reader(emit)
                await connection.stream(self._path, self._body(request, origin), reader)
                return reader.reply(origin, request.tools)
        except ModelError as error:
            message = well_formed(" ".join(connection.endpoint.redact(str(error)).split()))
            failure = ModelError(
                f"{self.name}: {message[:_MAX_ERROR_CHARS]}",
                error.kind,
                retry_after=error.retry_after,
                usage=error.usage,
            )
        raise failure  # outside the handler, so that it is not chained to an error that holds the key

    async def aclose(self) -> None:
        """Close this event loop's client, once its streams have ended. A later request opens another."""
        if connection := self._connections.pop(current_token().native_token, None):
            await connection.retire()

    def _connection(self) -> Connection:
        loop = current_token().native_token
        if loop not in self._connections:
            endpoint = Endpoint(self._provider, self._base_url, self._api_key, self._headers)
            # Reasoning is bound to the provider's tools too, and the log does not see those change.
            self._connections[loop] = Connection(self._provider, endpoint, self._options.get("tools"))
        return self._connections[loop]

    def _body(self, request: Request, origin: str) -> bytes:
        dropped = _NOT_FOR_SUMMARIES if request.purpose == "summary" else ()
        body = {name: value for name, value in self._options.items() if name not in dropped}
        if tools := [*map(self._tool, request.tools), *body.pop("tools", ())]:
            body["tools"] = tools
        else:  # providers refuse these without tools
            body.pop("tool_choice", None)
            body.pop("parallel_tool_calls", None)
        return encode({"model": self._model, "stream": True, **body, **self._prompt(request, origin, body)})

    @abstractmethod
    def _tool(self, tool: ToolSpec) -> Json: ...

    @abstractmethod
    def _prompt(self, request: Request, origin: str, options: Json) -> Json:
        """The body's fields for the instructions and the history."""

    @abstractmethod
    def _reader(self, emit: Emit) -> Reader: ...


def _checked(options: Json) -> Json:
    checked = {}
    for name, value in options.items():
        if name in _REFUSED_OPTIONS:
            raise ValueError(f"{name}= cannot be set on a model: {_REFUSED_OPTIONS[name]}")
        try:
            if value is not None:
                checked[name] = json.loads(json.dumps(value, allow_nan=False))
        except (TypeError, ValueError) as error:
            raise TypeError(f"{name}= must be JSON data: {error}") from None
    return checked
