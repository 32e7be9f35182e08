"""Test your own agent: a scripted model, and crash and replay checks."""

from onceward.testing.scripted import ScriptedModel

__all__ = ["ScriptedModel"]
