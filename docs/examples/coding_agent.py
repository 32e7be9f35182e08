"""A coding agent fixes a failing test, is killed inside its shell call, resumes, and is undone.

    pip install psutil
    python docs/examples/coding_agent.py

It needs git and no key: the model is a script. For a real one, give `Agent` another `model`.
"""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from onceward import Agent, Coordinator
from onceward.models import Reply, ToolCall
from onceward.testing import ScriptedModel
from onceward_tools import workspace_tools

PRICES = """\
def total(prices):
    return sum(prices[1:])
"""
TEST = """\
import os, time, unittest
from prices import total

class Total(unittest.TestCase):
    def test_total(self):
        print("testing", flush=True)
        time.sleep(float(os.environ.get("TEST_SECONDS", 0)))
        self.assertEqual(total([1, 2, 3]), 6)
"""
RUN_TESTS = f'"{sys.executable}" -B -m unittest'


def call(name, **arguments):
    return Reply(calls=[ToolCall(name, json.dumps(arguments))])


def script(request):
    results = [message.text for message in request.messages if message.role == "tool"]
    if len(results) == 0:
        return call("read", path="prices.py")
    if len(results) == 1:
        return call("edit", path="prices.py", old="prices[1:]", new="prices")
    if "Exit code" not in results[-1]:
        return call("shell", command=RUN_TESTS)
    return Reply(text="The test passes now." if "Exit code 0" in results[-1] else "The test still fails.")


def open_coordinator(folder):
    agent = Agent(
        model=ScriptedModel(script),
        instructions="You fix bugs. Run the tests before you answer.",
        tools=workspace_tools(allow_edits=True, allow_shell=True),
        workspace=folder / "project",
    )
    return Coordinator(folder / "agent.db", agent)


async def work(folder):
    """The first process. It shows the output of its commands until it is killed."""
    async with open_coordinator(folder) as coordinator:
        session = coordinator.session("fix")
        events = session.events()
        await session.send("Fix the failing test.")
        async for record in events:
            if record.type == "Tool.Progress":
                print(record.event.text, end="", flush=True)


async def main(folder):
    project = folder / "project"
    project.mkdir()
    (project / "prices.py").write_text(PRICES)
    (project / "test_prices.py").write_text(TEST)

    slow_tests = os.environ | {"TEST_SECONDS": "60"}
    with subprocess.Popen(
        [sys.executable, __file__, folder], env=slow_tests, stdout=subprocess.PIPE
    ) as first:
        first.stdout.readline()
        first.kill()
    print("Killed the agent while its tests were running.")

    async with open_coordinator(folder) as coordinator:
        session = coordinator.session("fix")
        result = await session.resume()
        print("Outcome unknown:", *(unknown.name for unknown in result.unknown))
        # The model asks for the same command again, and such a repeat waits for a person.
        while result.status == "waiting":
            for approval in result.approvals:
                print("Approving a second run of the tests.")
                await session.approve(approval.call_id)
            result = await session.resume()
        print(f"{result.status}: {result.text}")
        print(await session.diff())
        await session.undo()
    print("After undo:", (project / "prices.py").read_text(), sep="\n")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        asyncio.run(work(Path(sys.argv[1])))
    else:
        with tempfile.TemporaryDirectory() as temporary:
            asyncio.run(main(Path(temporary)))
