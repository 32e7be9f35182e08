"""Durable LLM agent sessions in your own process, on one SQLite file."""

from onceward.runtime.agent import Agent
from onceward.runtime.blocking import BlockingCoordinator, BlockingFeed, BlockingSession
from onceward.runtime.budget import Budget
from onceward.runtime.commands import CommandContext, command
from onceward.runtime.coordinator import Coordinator
from onceward.runtime.errors import (
    AgentRequired,
    BadSetting,
    CoordinatorClosed,
    LimitExceeded,
    NotFound,
    OncewardError,
    OwnershipLost,
    SessionBusy,
)
from onceward.runtime.feed import Feed
from onceward.runtime.handles import CallHandle, Seal, StepHandle
from onceward.runtime.session import Session
from onceward.runtime.views import Approval, TurnResult, View
from onceward_eventlog.errors import LogError
from onceward_eventlog.reader import Record
from onceward_tools import NOT_RUN, Image, OutcomeUnknown, Retry, Stopped, ToolContext, ToolError, tool

__all__ = [
    "NOT_RUN",
    "Agent",
    "AgentRequired",
    "Approval",
    "BadSetting",
    "BlockingCoordinator",
    "BlockingFeed",
    "BlockingSession",
    "Budget",
    "CallHandle",
    "CommandContext",
    "Coordinator",
    "CoordinatorClosed",
    "Feed",
    "Image",
    "LimitExceeded",
    "LogError",
    "NotFound",
    "OncewardError",
    "OutcomeUnknown",
    "OwnershipLost",
    "Record",
    "Retry",
    "Seal",
    "Session",
    "SessionBusy",
    "StepHandle",
    "Stopped",
    "ToolContext",
    "ToolError",
    "TurnResult",
    "View",
    "command",
    "tool",
]
