"""Test your own agent: a scripted model, and crash and replay checks."""

from onceward.testing.crashes import Scenario, check_crash_safety
from onceward.testing.replay import Divergence, Replay, replay
from onceward.testing.scripted import ScriptedModel
from onceward.testing.soak import SoakReport, soak
from onceward.testing.verify import Report, verify

__all__ = [
    "Divergence",
    "Replay",
    "Report",
    "Scenario",
    "ScriptedModel",
    "SoakReport",
    "check_crash_safety",
    "replay",
    "soak",
    "verify",
]
