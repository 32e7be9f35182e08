import json
import os
import signal
import socket
import subprocess
import sys
import threading
from types import SimpleNamespace

import anyio
import pytest

from onceward_tools import Image, InvalidArguments, McpServer, OutcomeUnknown, ToolContext, ToolError
from onceward_tools.mcp_values import ServerSchema
from tests.tools.support import SERVER, eventually, gone, ledger, stdio_server

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX signals and descriptors")
TOKEN = {"Authorization": "Bearer right"}


def run(tool, **arguments):
    return anyio.run(tool.invoke, ToolContext(), arguments)


class HttpHost:
    """Holds the port, so that the server can be killed and started again at the same URL."""

    def __init__(self, folder):
        self.folder = folder
        self.socket = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self.socket.getsockname()[1]}/mcp"
        self.start()

    def start(self):
        descriptor = self.socket.fileno()
        command = [sys.executable, SERVER, self.folder, str(descriptor)]
        self.process = subprocess.Popen(command, pass_fds=[descriptor])

    def kill(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    host = HttpHost(tmp_path_factory.mktemp("http"))
    yield host
    host.kill()
    host.socket.close()


@pytest.fixture(scope="module")
def servers(host, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stdio")
    with stdio_server(folder) as stdio, McpServer.http(host.url, headers=TOKEN) as http:
        yield {"stdio": (stdio, folder), "http": (http, host.folder)}


@pytest.fixture(params=["stdio", "http"])
def remote(request, servers):
    server, folder = servers[request.param]
    (folder / "ledger").unlink(missing_ok=True)
    return SimpleNamespace(server=server, tool=server.tool, effects=lambda: ledger(folder))


def test_every_page_is_listed_under_names_that_providers_accept(remote):
    tools = {each.name: each for each in remote.server.tools()}
    assert len(tools) == 16
    assert (tools["pay"].description, tools["pay"].schema["required"]) == ("Pay.", ["cents"])
    assert run(tools["a_b"]) == "a_b {}"
    assert run(tools["a_b_2e7336dc"]) == "a.b {}"
    assert max(map(len, tools)) == 64


@pytest.mark.anyio
async def test_a_call_runs_once_from_either_backend(remote):
    pay = (await remote.server.atools())[0]
    arguments = pay.check('{"cents": 5, "ctx": "theirs"}')
    assert await pay.invoke(ToolContext(), arguments) == 'pay {"cents": 5, "ctx": "theirs"}'
    assert await pay(cents=6) == 'pay {"cents": 6}'
    assert remote.effects() == ["pay", "pay"]


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        ('{"cents": "5"}', "`cents`: '5' is not of type 'integer'"),
        ('{"cents": 0}', "minimum"),
        ('{"cents": 1, "more": 1}', "'more' was unexpected"),
        ("{}", "'cents' is a required"),
        ('{"cents": 1', "Not valid JSON"),
        ("[]", "object"),
        ("", "empty"),
    ],
)
def test_arguments_are_checked_against_the_servers_schema(servers, raw, message):
    with pytest.raises(InvalidArguments, match=message):
        servers["stdio"][0].tool("pay").check(raw)


def test_a_reference_in_a_schema_is_never_fetched(tmp_path):
    (tmp_path / "x.json").write_text('{"type": "integer"}')
    schema = ServerSchema({"properties": {"x": {"$ref": (tmp_path / "x.json").as_uri()}}})
    with pytest.raises(InvalidArguments, match="cannot be applied"):
        schema.parse('{"x": 1}')


def test_a_pattern_that_python_cannot_read_is_left_to_the_server():
    schema = ServerSchema({"properties": {"name": {"pattern": r"^\p{L}+$"}, "code": {"pattern": "^[A-Z]$"}}})
    assert schema.parse('{"name": "Zoë", "code": "A"}') == {"name": "Zoë", "code": "A"}
    with pytest.raises(InvalidArguments, match="does not match"):
        schema.parse('{"code": "a"}')


def test_a_price_is_a_multiple_of_a_cent():
    schema = ServerSchema({"properties": {"price": {"multipleOf": 0.01}}})
    assert schema.parse('{"price": 19.99}') == {"price": 19.99}
    with pytest.raises(InvalidArguments, match=r"19\.999 is not a multiple of 0\.01"):
        schema.parse('{"price": 19.999}')


def test_results_keep_text_images_and_structured_content(remote):
    caption, image, note = run(remote.tool("picture"))
    assert (caption, image) == ("A chart", Image(b"\x89PNG\r\n\x1a\npixels", "image/png"))
    assert note.startswith("[image left out")
    assert run(remote.tool("structured")) == '{"total": 3}'


def test_a_result_that_breaks_its_output_schema_is_still_returned(remote):
    assert run(remote.tool("off_schema")) == "off_schema {}"


@pytest.mark.parametrize(
    ("name", "message"),
    [("fail", "Card declined"), ("refuse", "No such account"), ("mismatch", "differ"), ("ask", "more input")],
)
def test_a_refusal_is_an_error_and_the_call_is_never_sent_again(remote, name, message):
    with pytest.raises(ToolError, match=message):
        run(remote.tool(name))
    assert remote.effects() == [name]


def policy(server):
    tools = server.tools()[:3]
    return {each.name: (each.idempotent, each.read_only, each.needs_approval({})) for each in tools}


def test_hints_are_believed_only_from_a_trusted_server(host, servers):
    assert policy(servers["http"][0]) == dict.fromkeys(["pay", "look", "put"], (False, False, True))
    with McpServer.http(host.url, headers=TOKEN, trusted=True, prefix="x_") as server:
        assert policy(server) == {
            "x_pay": (False, False, True),
            "x_look": (True, True, False),
            "x_put": (True, False, True),
        }


def test_a_tools_own_options_override_the_servers(host):
    with McpServer.http(host.url, headers=TOKEN, approval=False, timeout=7) as server:
        plain = server.tool("pay")
        gated = server.tool("pay", name="charge", approval=lambda cents, ctx: ctx is None and cents > 9)
        with pytest.raises(ValueError, match="no tool 'py'; it has: pay, look"):
            server.tool("py")
    assert (plain.timeout, plain.is_async, plain.stoppable) == (7, True, False)
    assert not plain.needs_approval({"cents": 10})
    assert gated.name == "charge"
    assert [gated.needs_approval({"cents": cents}) for cents in (9, 10)] == [False, True]


@pytest.mark.anyio
async def test_cancelling_a_call_tells_the_server_and_leaves_other_calls_alone(remote):
    hang, pay = remote.tool("hang"), remote.tool("pay")
    progress = []
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(hang.invoke, ToolContext(on_progress=progress.append), {})
        await anyio.to_thread.run_sync(eventually, lambda: progress)
        await pay(cents=1)
        tasks.cancel_scope.cancel()
    eventually(lambda: "cancelled" in remote.effects())
    await pay(cents=1)
    assert progress == ["started"]
    assert remote.effects() == ["hang", "pay", "cancelled", "pay"]


def test_a_server_that_dies_mid_call_gives_unknown_and_is_restarted_with_its_children_ended(servers):
    server, folder = servers["stdio"]
    child = int(run(server.tool("spawn")))
    pay = server.tool("pay")
    with pytest.raises(OutcomeUnknown):
        run(server.tool("die"))
    assert run(pay, cents=1) == 'pay {"cents": 1}'
    assert ledger(folder)[-3:] == ["spawn", "die", "pay"]
    eventually(lambda: gone(child))


def test_a_server_that_died_while_idle_is_restarted_once_with_no_unknown(servers):
    look = servers["stdio"][0].tool("look")
    first = json.loads(run(look))["pid"]
    os.kill(first, signal.SIGKILL)
    eventually(lambda: gone(first))
    pids = []

    async def ask():
        pids.append(json.loads(await look())["pid"])

    async def ask_together():
        async with anyio.create_task_group() as tasks:
            for _ in range(5):
                tasks.start_soon(ask)

    anyio.run(ask_together)
    assert pids == [pids[0]] * 5
    assert pids[0] != first


def test_an_http_disconnect_gives_unknown_and_the_next_call_reconnects(host, servers):
    server, folder = servers["http"]
    pay = server.tool("pay")
    with pytest.raises(OutcomeUnknown):
        run(server.tool("die"))
    host.kill()
    host.start()
    run(pay, cents=1)
    assert ledger(folder)[-2:] == ["die", "pay"]


def test_a_gateway_error_gives_unknown(servers):
    with pytest.raises(OutcomeUnknown):
        run(servers["http"][0].tool("put"))


def test_a_refused_token_is_named_by_status_and_never_quoted(host):
    server = McpServer.http(host.url + "?key=SECRET", headers={"Authorization": "Bearer SECRET"})
    with server, pytest.raises(ConnectionError, match="HTTP 401") as caught:
        server.tools()
    assert "SECRET" not in f"{caught.value} {server!r}"


def test_a_server_gets_no_provider_keys_and_closing_ends_its_tree_and_its_calls(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "SECRET")
    outcomes = []

    def hang():
        with pytest.raises(OutcomeUnknown) as caught:
            run(tools["hang"])
        outcomes.append(caught.value)

    with stdio_server(tmp_path, env={"BAD_SCHEMA": "1"}, cwd=tmp_path) as server:
        with pytest.warns(UserWarning, match="'bad' is left out: its schema is invalid"):
            tools = {each.name: each for each in server.tools()}
        seen = json.loads(run(tools["look"]))
        child = int(run(tools["spawn"]))
        caller = threading.Thread(target=hang)
        caller.start()
        eventually(lambda: "hang" in ledger(tmp_path))
    caller.join()
    assert "SECRET" not in seen["env"].values()
    assert seen["env"]["BAD_SCHEMA"] == "1"
    assert os.path.samefile(seen["cwd"], tmp_path)
    assert outcomes
    eventually(lambda: gone(seen["pid"]) and gone(child))
    with pytest.raises(ToolError, match="is closed"):
        run(tools["pay"], cents=1)


APP = """
import json, sys, anyio
from onceward_tools import McpServer
server = McpServer.stdio(sys.executable, *sys.argv[1:], "stdio")
print(json.loads(anyio.run(server.tool("look")))["pid"], anyio.run(server.tool("spawn")), flush=True)
sys.stdin.read()
"""


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["exit", "kill", "kill with the server stuck"])
def test_no_process_outlives_the_host(tmp_path, ending):
    command = [sys.executable, "-c", APP, SERVER, tmp_path]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as app:
        server, child = map(int, app.stdout.readline().split())
        if "stuck" in ending:
            os.kill(server, signal.SIGSTOP)
        if ending == "exit":
            assert app.communicate() == (b"", b"")
        else:
            app.kill()
    eventually(lambda: gone(server) and gone(child))


@pytest.mark.slow
def test_a_call_to_a_server_that_cannot_restart_is_an_error_not_unknown(tmp_path):
    script = tmp_path / "server.py"
    script.write_text(SERVER.read_text())
    with McpServer.stdio(sys.executable, script, tmp_path, "stdio") as server:
        pay, die = server.tool("pay"), server.tool("die")
        script.write_text("")
        with pytest.raises(OutcomeUnknown):
            run(die)
        with pytest.raises(ToolError, match="The call was not sent"):
            run(pay, cents=1)
        script.write_text(SERVER.read_text())
        run(pay, cents=1)
    assert ledger(tmp_path) == ["die", "pay"]


@pytest.mark.slow
def test_an_endless_listing_is_refused(tmp_path):
    with (
        stdio_server(tmp_path, env={"ENDLESS": "1"}) as server,
        pytest.raises(ConnectionError, match="pages"),
    ):
        server.tools()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["./no-such-server"], "no such program: ./no-such-server"),
        (["sh", "-c", "exit 3"], "standard error"),
        (["sh", "-c", "cat >/dev/null"], "no answer within start_timeout"),
    ],
)
def test_a_server_that_cannot_start_says_why(command, message):
    server = McpServer.stdio(*command, start_timeout=0.2 if "answer" in message else 60)
    with server, pytest.raises(ConnectionError, match=message):
        server.tools()


@pytest.mark.parametrize(
    "options",
    [{"prefix": "a b"}, {"trusted": "no"}, {"approval": "no"}, {"timeout": 0}, {"env": {"KEY": None}}],
)
def test_bad_options_are_refused_before_anything_starts(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        McpServer.stdio("server", **options)


def test_a_missing_sdk_gives_the_fix(monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    with pytest.raises(ImportError, match=r"pip install mcp"):
        McpServer.stdio("server").tools()
