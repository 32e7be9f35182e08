"""Neutral messages, the Model protocol and the provider adapters."""

from onceward.models.protocol import Emit, Message, Model, ModelError, Reply, Request, ToolCall
from onceward_eventlog.values import ImageRef, Opaque, ToolSpec, Usage

__all__ = [
    "Emit",
    "ImageRef",
    "Message",
    "Model",
    "ModelError",
    "Opaque",
    "Reply",
    "Request",
    "ToolCall",
    "ToolSpec",
    "Usage",
]
