"""A strict provider on loopback that speaks all three APIs.

    with Server(Answer(Call("refund", '{"order": "17"}')), Answer("Done.")) as server:
        agent = Agent(model=server.model("chat"), ...)       # or base_url=server.url("chat")
        ...
        assert server.requests[1].atoms[-1] == ("result", "call_1", "refunded")

It refuses unpaired calls, empty messages, broken arguments and altered or foreign reasoning with a 400,
and then also fails the test when the block is left.
"""

import json
import select
import threading
from collections import deque
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from onceward.models import AnthropicMessages, OpenAIChat, OpenAIResponses

from .formats import FORMATS, USAGE, Invalid, check_calls, error_event, require

ADAPTERS = {"chat": OpenAIChat, "responses": OpenAIResponses, "messages": AnthropicMessages}
APIS = tuple(ADAPTERS)
KEY = "sk-test-5b1e0c7d9a"
_PATHS = {"/v1/chat/completions": "chat", "/v1/responses": "responses", "/v1/messages": "messages"}


def Call(name, arguments="{}", id="call_1"):
    return "call", id, name, arguments


def Thought(text):
    """Reasoning, which the server signs."""
    return "thought", text


def Search(id="search_1"):
    """A call that the provider runs itself. `Found` is its result."""
    return "search", id


def Found(id="search_1"):
    return "found", id


class Answer:
    """A streamed reply of text, `Call`s and `Thought`s.

    `ending` is stop, calls, length, refusal, pause or a provider's own word. After `at` events (a slice
    index), a `fault` happens: "close" ends the body cleanly, "drop" cuts the connection, "stall" goes quiet
    until `Server.release` is set, and an (error code, message) pair is sent as an error event.
    """

    def __init__(self, *parts, ending=None, usage=USAGE, fault=None, at=None):
        self.parts = [("text", part) if isinstance(part, str) else part for part in parts]
        self.ending = ending or ("calls" if any(part[0] == "call" for part in self.parts) else "stop")
        self.usage, self.fault, self.at = usage, fault, at


@dataclass
class Response:
    """Any HTTP response. `body` is bytes or JSON data."""

    status: int
    body: object = b""
    _: KW_ONLY
    headers: dict = field(default_factory=dict)


def Refusal(status, code="", message="Refused.", headers=None):
    return Response(status, {"error": {"type": code, "message": message}}, headers=headers or {})


def Stream(events):
    """A stream of given bytes or events."""
    body = events if isinstance(events, bytes) else b"".join(map(_frame, events))
    return Response(200, body, headers={"Content-Type": "text/event-stream"})


@dataclass
class Received:
    api: str
    path: str
    headers: dict
    raw: bytes
    body: dict
    atoms: list
    client_port: int
    sent: list = field(default_factory=list)  # the atoms of the answer, with their signatures


class Server:
    """Gives each request the next of `script`: an `Answer`, a `Response`, or a function of the `Received`.

    When the script is used up, `default` is given.
    """

    def __init__(self, *script, default=None):
        self.script = deque(script)
        self.default = default
        self.requests = []
        self.refused = []
        self.stalled, self.release, self.hung_up = threading.Event(), threading.Event(), threading.Event()
        self._http = _Http(("127.0.0.1", 0), _Handler)
        self._http.owner = self
        self.host = f"127.0.0.1:{self._http.server_port}"

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.release.set()
        self._http.shutdown()
        self._http.server_close()
        assert not self.refused, f"the server refused a request: {self.refused}"

    def play(self, *script):
        self.script.extend(script)

    def url(self, api):
        return f"http://{self.host}" + ("" if api == "messages" else "/v1")

    def model(self, api, name="test-model", **options):
        return ADAPTERS[api](name, **{"base_url": self.url(api), "api_key": KEY, **options})

    def sign(self, request, before, text):
        """Ties a thought to the server, model and key, and on Messages to everything before it too."""
        bound = [self.host, request.api, request.body["model"], request.headers.get("authorization"), text]
        if request.api == "messages":
            prefix = [atom[2] if atom[0] == "call" else atom for atom in before if atom[0] != "thought"]
            bound += [request.body.get("system"), request.body.get("tools"), prefix]
        return sha256(ascii(bound).encode()).hexdigest()[:24] + "+/=="

    def check(self, request):
        require(request.body.get("stream") is True, "this server only streams")
        require(request.body.get("tools") != [], "tools is empty")
        require("tool_choice" not in request.body or "tools" in request.body, "tool_choice without tools")
        atoms = request.atoms = FORMATS[request.api][0](request.body)
        check_calls(atoms)
        for at, (kind, *rest) in enumerate(atoms):
            if kind == "thought":
                require(rest[1] == self.sign(request, atoms[:at], rest[0]), "invalid signature")


def _frame(event):
    name = f"event: {event['type']}\n" if isinstance(event, dict) and "type" in event else ""
    return f"{name}data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode()


class _Http(ThreadingHTTPServer):
    request_queue_size = 128


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with suppress(ConnectionError):
            super().handle()
        self.server.owner.hung_up.set()

    def do_POST(self):
        server = self.server.owner
        raw = self.rfile.read(int(self.headers["Content-Length"]))
        api = _PATHS.get(self.path.partition("?")[0])
        if api is None:
            return self.respond(Refusal(404, "not_found_error", f"No route for {self.path}"))
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Received(api, self.path, headers, raw, json.loads(raw.decode()), [], self.client_address[1])
        server.requests.append(request)
        try:
            server.check(request)
            step = server.script.popleft() if server.script else server.default
            require(step, "the script is used up")
        except (Invalid, LookupError, TypeError) as error:
            server.refused.append(repr(error))
            step = Refusal(400, "invalid_request_error", str(error))
        step = step(request) if callable(step) else step
        return self.respond(step) if isinstance(step, Response) else self.stream(server, request, step)

    def respond(self, response):
        body = response.body if isinstance(response.body, bytes) else json.dumps(response.body).encode()
        self.begin(response.status, {"Content-Type": "application/json", **response.headers})
        self.chunks([body, b""] if body else [b""])

    def stream(self, server, request, answer):
        for part in answer.parts:
            signature = [server.sign(request, request.atoms + request.sent, part[1])] * (part[0] == "thought")
            request.sent.append((*part, *signature))
        events = FORMATS[request.api][1](request.sent, answer.ending, answer.usage)
        head = events[: answer.at]
        self.begin(200, {"Content-Type": "text/event-stream"})
        self.chunks(map(_frame, head))
        if answer.fault == "drop" or (answer.fault == "stall" and not self.stall(server)):
            self.close_connection = True
            return
        if answer.fault == "stall":
            self.chunks(map(_frame, events[len(head) :]))
        elif isinstance(answer.fault, tuple):
            self.chunks([_frame(error_event(request.api, *answer.fault))])
        self.chunks([b""])

    def stall(self, server):
        """Whether the stall ended by release, and not by the client hanging up."""
        server.stalled.set()
        while not server.release.is_set():
            if select.select([self.connection], [], [], 0.005)[0]:
                return False
        return True

    def begin(self, status, headers):
        self.send_response(status)
        for name, value in {**headers, "Transfer-Encoding": "chunked"}.items():
            self.send_header(name, value)
        self.end_headers()

    def chunks(self, pieces):
        self.wfile.write(b"".join(b"%x\r\n%s\r\n" % (len(piece), piece) for piece in pieces))
