"""Neutral messages, the Model protocol and the provider adapters."""

from onceward.models.anthropic_messages import AnthropicMessages
from onceward.models.names import model_from_name
from onceward.models.openai_chat import OpenAIChat
from onceward.models.openai_responses import OpenAIResponses
from onceward.models.protocol import Emit, Message, Model, ModelError, Reply, Request, ToolCall
from onceward_eventlog.values import ImageRef, Opaque, ToolSpec, Usage

__all__ = [
    "AnthropicMessages",
    "Emit",
    "ImageRef",
    "Message",
    "Model",
    "ModelError",
    "Opaque",
    "OpenAIChat",
    "OpenAIResponses",
    "Reply",
    "Request",
    "ToolCall",
    "ToolSpec",
    "Usage",
    "model_from_name",
]
