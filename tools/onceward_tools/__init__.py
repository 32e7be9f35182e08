"""Declare tools, check the arguments that a model writes for them, and render what they return."""

from typing import TYPE_CHECKING

from onceward_tools.context import ToolContext
from onceward_tools.definition import Tool, tool
from onceward_tools.errors import NOT_RUN, InvalidArguments, OutcomeUnknown, Stopped, ToolError
from onceward_tools.image import Image
from onceward_tools.policy import Retry
from onceward_tools.results import Rendered, describe, render
from onceward_tools.shape import Shape

__all__ = [
    "NOT_RUN",
    "Image",
    "InvalidArguments",
    "McpServer",
    "OutcomeUnknown",
    "Rendered",
    "Retry",
    "Shape",
    "Stopped",
    "Tool",
    "ToolContext",
    "ToolError",
    "describe",
    "render",
    "tool",
    "workspace_tools",
]

if TYPE_CHECKING:
    from onceward_tools.mcp import McpServer
    from onceward_tools.workspace import workspace_tools
else:

    def __getattr__(name):
        # Plain import statements, so that freezers such as PyInstaller find these modules.
        if name == "McpServer":
            from onceward_tools.mcp import McpServer

            return McpServer
        if name == "workspace_tools":
            from onceward_tools.workspace import workspace_tools

            return workspace_tools
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
