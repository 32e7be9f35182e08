"""Test your own agent: a scripted model, and crash and replay checks."""

from onceward.testing.replay import Divergence, Replay, replay
from onceward.testing.scripted import ScriptedModel
from onceward.testing.verify import Report, verify

__all__ = ["Divergence", "Replay", "Report", "ScriptedModel", "replay", "verify"]
