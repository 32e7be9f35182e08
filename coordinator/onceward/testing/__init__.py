"""Test your own agent: a scripted model, and crash and replay checks."""

from onceward.testing.scripted import ScriptedModel
from onceward.testing.verify import Report, verify

__all__ = ["Report", "ScriptedModel", "verify"]
