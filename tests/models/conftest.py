import os

import pytest

from .servers import APIS, Server


@pytest.fixture(autouse=True)
def no_provider_settings(monkeypatch):
    """No test may pick up a developer's key, server or proxy."""
    for name in list(os.environ):
        if name.startswith(("OPENAI_", "ANTHROPIC_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


@pytest.fixture(params=APIS)
def api(request):
    return request.param


@pytest.fixture
def server():
    with Server() as server:
        yield server


@pytest.fixture
async def connect(server):
    """Makes models for `server`, and closes them afterwards."""
    models = []

    def connect(api, *name, **options):
        models.append(server.model(api, *name, **options))
        return models[-1]

    yield connect
    for model in models:
        await model.aclose()


@pytest.fixture
def model(connect, api):
    return connect(api)
