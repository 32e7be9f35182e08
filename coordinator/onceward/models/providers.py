"""The two SDKs."""

from types import ModuleType

from onceward.models.endpoint import Provider


def _openai() -> ModuleType:
    import openai

    return openai


def _anthropic() -> ModuleType:
    import anthropic

    return anthropic


OPENAI = Provider(
    package="openai",
    load=_openai,
    client_class="AsyncOpenAI",
    default_url="https://api.openai.com/v1",
    url_variable="OPENAI_BASE_URL",
    key_variables=("OPENAI_API_KEY",),
)
ANTHROPIC = Provider(
    package="anthropic",
    load=_anthropic,
    client_class="AsyncAnthropic",
    default_url="https://api.anthropic.com",
    url_variable="ANTHROPIC_BASE_URL",
    key_variables=("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
)
