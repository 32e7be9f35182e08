"""Keys, URLs, options and names."""

import importlib
import logging
import subprocess
import sys
import traceback
from base64 import b64encode

import pytest

from onceward.models import AnthropicMessages, OpenAIChat, OpenAIResponses, model_from_name
from onceward.models.endpoint import Endpoint
from onceward.models.protocol import ModelError
from onceward.models.providers import ANTHROPIC, OPENAI

from .asking import ask, failure
from .servers import ADAPTERS, KEY, Answer, Refusal, Thought

pytestmark = pytest.mark.anyio

LOOPBACK = "http://127.0.0.1:9/v1"  # for models that are never asked


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def package(api):
    return "anthropic" if api == "messages" else "openai"


def test_importing_and_constructing_load_no_sdk():
    code = (
        f"import sys, onceward.models as m; m.OpenAIChat('a', base_url='{LOOPBACK}');"
        f"m.AnthropicMessages('a', base_url='{LOOPBACK}');"
        "print({'openai', 'anthropic', 'httpx2', 'pydantic'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize("too_old", [False, True])
async def test_a_missing_sdk_gives_the_command_that_installs_it(model, package, monkeypatch, too_old):
    importlib.import_module(package)
    monkeypatch.setitem(sys.modules, "httpx2" if too_old else package, None)  # old ones come without it
    error = await failure(model)
    assert error.kind == "fatal"
    assert str(error).endswith(f": pip install --upgrade {package}")


@pytest.mark.parametrize(
    ("provider", "variable"), [(OPENAI, "OPENAI_API_KEY"), (ANTHROPIC, "ANTHROPIC_API_KEY")]
)
def test_a_missing_key_names_its_variable(provider, variable):
    with pytest.raises(ModelError, match=f"^no API key: set {variable} or pass api_key=$") as caught:
        Endpoint(provider, None, None, {})
    assert caught.value.kind == "fatal"


async def test_a_server_given_by_url_needs_no_key(server, connect, api):
    server.play(Answer("Hi"))
    await ask(connect(api, api_key=None))
    assert not {"authorization", "x-api-key"} & server.requests[0].headers.keys()


async def test_the_environment_is_read_at_first_use(server, connect, api, package, monkeypatch):
    from_environment, keyless = connect(api, api_key=None), connect(api, api_key="")
    monkeypatch.setenv(f"{package.upper()}_API_KEY", KEY + "\n")
    server.play(Answer("Hi"), Answer("Hi"))
    await ask(from_environment)
    await ask(keyless)
    assert [request.headers.get("authorization") for request in server.requests] == [f"Bearer {KEY}", None]


def test_the_url_can_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", LOOPBACK)
    assert Endpoint(OPENAI, None, None, {}).url == LOOPBACK


@pytest.mark.parametrize("where", ["key", "header", "password", "query"])
async def test_a_secret_is_sent_but_never_shown_even_if_the_server_echoes_it(
    server, connect, api, where, caplog
):
    secret = "hunter2-b7c1"
    basic = b64encode(f"me:{secret}".encode()).decode()
    settings = {
        "key": {"api_key": secret},
        "header": {"extra_headers": {"Authorization": f"Token {secret}"}},
        "password": {"base_url": server.url(api).replace("//", f"//me:{secret}@")},
        "query": {"base_url": f"{server.url(api)}?key={secret}"},
    }[where]
    model = connect(api, **settings)

    def echo(request):
        return f"Bad: {request.path} {request.headers['authorization']} {secret}"

    server.play(
        Answer(Thought("Hm"), "Hi"),
        lambda request: Refusal(401, secret, echo(request)),
        lambda request: Refusal(401, "", "x" * 980 + secret),
        lambda request: Answer("Hi", fault=("api_error", echo(request)), at=1),
    )
    with caplog.at_level(logging.DEBUG if where != "query" else logging.WARNING):
        shown = [model.name, repr(model), repr(await ask(model))]
        for _ in range(3):
            error = await failure(model)
            assert error.__context__ is None
            shown += traceback.format_exception(error)
    request = server.requests[0]
    assert (basic if where == "password" else secret) in request.path + request.headers["authorization"]
    for text in (*shown, caplog.text):
        assert secret[:6] not in text
        assert basic not in text


async def test_headers_that_the_sdk_takes_from_the_environment_are_blanked_too(
    server, model, package, monkeypatch
):
    monkeypatch.setenv(f"{package.upper()}_CUSTOM_HEADERS", "X-Gate: hunter2\nAuthorization: Bearer hunter3")
    server.play(
        lambda request: Refusal(401, "", f"{request.headers['x-gate']} {request.headers['authorization']}")
    )
    assert str(await failure(model)).endswith("HTTP 401: [redacted] [redacted] [redacted]")


@pytest.mark.parametrize("key", ["sk-top\nsecret", "sk-top\u2026secret"])
async def test_a_key_that_cannot_be_sent_is_refused_without_being_quoted(connect, api, key):
    error = await failure(connect(api, api_key=key))
    assert error.kind == "fatal"
    assert "sk-top" not in str(error)


@pytest.mark.parametrize(
    "url",
    ["", "127.0.0.1:9/v1", "ftp://me:hunter2@127.0.0.1", "http://me:hunter2/x@127.0.0.1", "http://[hunter2"],
)
def test_a_bad_url_is_refused_without_being_quoted(url):
    with pytest.raises(ValueError, match="base_url must be") as caught:
        OpenAIChat("m", base_url=url)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_options_that_cannot_work_are_refused_at_once(api):
    for options, error, message in [
        ({"stream": False}, ValueError, "stream="),
        ({"max_retries": 3}, ValueError, "the coordinator"),
        ({"system": "Hi"}, ValueError, "instructions="),
        ({"default_headers": {}}, ValueError, "extra_headers="),
        ({"http_client": object()}, TypeError, "http_client= must be JSON"),
        ({"temperature": float("nan")}, TypeError, "temperature= must be JSON"),
        ({"api_key": b"key"}, TypeError, "api_key"),
    ]:
        with pytest.raises(error, match=message):
            ADAPTERS[api]("m", base_url=LOOPBACK, **options)


@pytest.mark.parametrize(
    ("given", "adapter", "name"),
    [
        ("openai:qwen3:8b", OpenAIChat, "openai-chat:qwen3:8b"),
        ("openai-chat:a", OpenAIChat, "openai-chat:a"),
        ("openai-responses:a", OpenAIResponses, "openai-responses:a"),
        ("anthropic:a", AnthropicMessages, "anthropic:a"),
    ],
)
def test_models_by_name(given, adapter, name):
    model = model_from_name(given, base_url=LOOPBACK)
    assert (type(model), model.name) == (adapter, name)


@pytest.mark.parametrize("given", ["gpt-5", "google:gemini", "openai:", ""])
def test_a_bad_name_lists_the_choices(given):
    with pytest.raises(ValueError, match="openai, openai-chat, openai-responses, anthropic"):
        model_from_name(given, base_url=LOOPBACK)


async def test_a_client_that_cannot_be_set_up_is_a_fatal_error(model, monkeypatch, tmp_path):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "absent.pem"))
    error = await failure(model)
    assert error.kind == "fatal"
    assert "cannot set up" in str(error)
