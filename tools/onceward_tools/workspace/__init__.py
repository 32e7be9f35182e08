"""A folder for an agent to work in: snapshots of it, and tools that read and change it."""

from collections.abc import Mapping
from typing import Any

from onceward_tools.definition import Tool
from onceward_tools.policy import check_flag, check_seconds

__all__ = ["workspace_tools"]


def workspace_tools(
    *,
    allow_edits: bool = False,
    allow_shell: bool = False,
    shell_timeout: float = 600,
    shell_env: Mapping[str, str] | None = None,
) -> list[Tool[..., Any]]:
    """The tools `read`, `glob`, `grep`, `write`, `edit` and `shell`, for an agent that has a workspace.

    Args:
        allow_edits: `write` and `edit` run without approval.
        allow_shell: `shell` runs without approval. It is no sandbox.
        shell_timeout: Seconds after which a command is ended.
        shell_env: Variables for commands, on top of the host's own less its keys and tokens.
    """
    # Imported here, so that taking snapshots does not load them.
    from onceward_tools.workspace.search import glob, grep
    from onceward_tools.workspace.shell import shell_tool
    from onceward_tools.workspace.text import editing_tools, read

    check_flag("allow_edits", allow_edits)
    check_flag("allow_shell", allow_shell)
    check_seconds("shell_timeout", shell_timeout)
    shell = shell_tool(approval=not allow_shell, seconds=shell_timeout, extra_env=dict(shell_env or {}))
    return [read, glob, grep, *editing_tools(approval=not allow_edits), shell]
