"""One SDK client on one event loop, and the streams read through it.

Requests go through the SDK's `post` as ready bytes, and events come back as plain JSON. Its typed methods
walk the whole history on every request and build a class for every chunk, which is most of a step's cost.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import anyio
import anyio.to_thread

from onceward.models.endpoint import Endpoint, Provider
from onceward.models.faults import provider_fault, unusable
from onceward.models.protocol import ModelError
from onceward.models.reader import Reader
from onceward_eventlog.values import Usage

_CONNECT_SECONDS = 10


class Connection:
    """Opens on first use. Once retired, it closes when its last stream ends."""

    def __init__(self, provider: Provider, endpoint: Endpoint, provider_tools: object) -> None:
        self.endpoint = endpoint
        self.fingerprint = ""
        self._provider_tools = provider_tools
        self._provider = provider
        self._client: Any = None
        self._opening = anyio.Lock(fast_acquire=True)
        self._users = 0
        self._retired = False

    @asynccontextmanager
    async def use(self) -> AsyncIterator[None]:
        self._users += 1
        try:
            async with self._opening:
                if self._client is None:
                    # The import takes up to a second, which neither the host's loop nor a stop waits for.
                    opened = await anyio.to_thread.run_sync(self._open, abandon_on_cancel=True)
                    self._sdk, self._client, self.fingerprint = opened
            yield
        finally:
            self._users -= 1
            await self._close_if_unused()

    async def retire(self) -> None:
        self._retired = True
        await self._close_if_unused()

    async def _close_if_unused(self) -> None:
        if self._retired and not self._users and self._client is not None:
            with anyio.CancelScope(shield=True):
                await self._client.close()

    def _open(self) -> tuple[Any, Any, str]:
        package = self._provider.package
        try:
            sdk = self._provider.load()
            import httpx2
        except ImportError as error:
            problem = f"the {package} package is missing or too old ({error})"
            raise unusable(f"{problem}: pip install --upgrade {package}") from None
        try:
            client = getattr(sdk, self._provider.client_class)(
                base_url=self.endpoint.url,
                api_key=self.endpoint.key or "unused",
                default_query=self.endpoint.query,
                # The SDK's own choice would close itself on whichever loop happens to collect it.
                http_client=sdk.DefaultAsyncHttpxClient(),
                max_retries=0,  # the coordinator retries, and logs each attempt
                timeout=httpx2.Timeout(None, connect=_CONNECT_SECONDS),  # it also times silence
            )
        except Exception as error:  # the proxy and certificate settings are read here
            raise unusable(f"cannot set up the {package} client: {error}") from None
        return sdk, client, self.endpoint.fingerprint(self._provider_tools)

    async def stream(self, path: str, body: bytes, reader: Reader) -> None:
        """Post `body` and feed the events to `reader`, until its reply has ended."""
        import httpx2

        headers: dict[str, object] = {} if self.endpoint.key else {"authorization": self._sdk.omit}
        options = {"headers": headers | self.endpoint.headers}
        try:
            response = await self._client.post(
                path, cast_to=httpx2.Response, content=body, options=options, stream=True
            )
            try:
                await _read(httpx2.EventSource(response, max_event_size=None), reader)
            finally:
                with anyio.CancelScope(shield=True):
                    await response.aclose()
        except self._sdk.APIStatusError as error:
            raise provider_fault(error.body, error.status_code, error.response.headers, Usage()) from None
        except httpx2.SSEError as error:
            raise unusable(f"{self.endpoint.host} sent no stream; check base_url. {error}") from None
        except (self._sdk.APIConnectionError, httpx2.RequestError, OSError) as error:
            if not reader.ended:
                cause = error.__cause__ if isinstance(error, self._sdk.APIError) else error
                unsent = isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout)
                reason = str(cause or error) or type(cause).__name__
                message = f"the connection to {self.endpoint.host} failed: {reason}"
                raise ModelError(message, usage=Usage() if unsent else None) from None
        if not reader.ended:
            raise ModelError("the stream closed before the reply ended")


async def _read(events: Any, reader: Reader) -> None:
    # The loop is left by cancelling it and never by `break` or `raise`, which would leave the HTTP
    # library's nested generators to the garbage collector.
    failure: Exception | None = None
    with anyio.CancelScope() as scope:
        async for event in events:
            if failure is not None:
                continue
            try:
                reader.read(event.data)
            except Exception as error:
                failure = error
                scope.cancel()
            if reader.ended:
                scope.deadline = min(scope.deadline, anyio.current_time() + reader.linger_seconds)
    if failure is not None:
        raise failure
