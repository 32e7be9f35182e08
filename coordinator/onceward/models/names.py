"""Models by name, for a command line or a settings file."""

from onceward.models.anthropic_messages import AnthropicMessages
from onceward.models.openai_chat import OpenAIChat
from onceward.models.openai_responses import OpenAIResponses
from onceward.models.protocol import Model

_ADAPTERS: dict[str, type[OpenAIChat | OpenAIResponses | AnthropicMessages]] = {
    "openai": OpenAIChat,
    "openai-chat": OpenAIChat,
    "openai-responses": OpenAIResponses,
    "anthropic": AnthropicMessages,
}


def model_from_name(name: str, base_url: str | None = None) -> Model:
    """The model that `PROVIDER:NAME` names, such as `openai:gpt-5-mini`. NAME may itself hold colons."""
    provider, _, model = name.partition(":")
    if provider not in _ADAPTERS or not model.strip():
        raise ValueError(f"{name!r} is not PROVIDER:NAME, with PROVIDER one of {', '.join(_ADAPTERS)}")
    return _ADAPTERS[provider](model, base_url=base_url)
