"""Small agents, and a way to run code in a process of its own."""

import subprocess
import sys
import textwrap
from contextlib import contextmanager
from pathlib import Path

from onceward import Agent
from onceward.models import Reply, ToolCall
from onceward.testing import ScriptedModel

ROOT = Path(__file__).parents[2]


def calling(*tools, **options):
    """An agent that answers each prompt with one call of each tool, then with "Done."."""

    def script(request):
        if tools and request.messages[-1].role == "user":
            return Reply(calls=[ToolCall(tool.name) for tool in tools])
        return "Done."

    return Agent(ScriptedModel(script), tools=dict.fromkeys(tools), **options)


@contextmanager
def child(code, db):
    """Run `code`, which finds `db`, `calling` and the names of `onceward` at hand."""
    preamble = (
        "import sys\nfrom onceward import *\nfrom tests.embedding.agents import calling\ndb = sys.argv[1]\n"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    arguments = [sys.executable, "-u", "-c", preamble + textwrap.dedent(code), db]
    with subprocess.Popen(arguments, cwd=ROOT, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()
