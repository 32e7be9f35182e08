import sys
import time
from pathlib import Path

import psutil

from onceward_tools import McpServer

SERVER = Path(__file__).with_name("mcp_server.py")


def stdio_server(folder, **options):
    return McpServer.stdio(sys.executable, SERVER, folder, "stdio", **options)


def ledger(folder):
    path = folder / "ledger"
    return path.read_text().split() if path.exists() else []


def eventually(condition):
    """Poll for a change in another process, which has no event to wait on."""
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
