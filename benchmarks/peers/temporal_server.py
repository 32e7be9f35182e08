"""Temporal's development server, on loopback and with its version checks off."""

import os
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from peers.workload import DATABASE

HOST = "127.0.0.1"
TUNING = (
    "--sqlite-pragma=journal_mode=WAL",
    "--dynamic-config-value=system.enableActivityEagerExecution=true",
    "--dynamic-config-value=history.transferProcessorMaxPollRPS=10000",  # 20 a second otherwise
)


@contextmanager
def serving(folder: Path, *, tuned: bool) -> Iterator[str]:
    """Yields the address of a healthy server that keeps its database in `folder`."""
    with socket.create_server((HOST, 0)) as spare:
        port = spare.getsockname()[1]
    address = f"{HOST}:{port}"
    # The user's own Temporal settings could name a real cluster.
    env = {name: value for name, value in os.environ.items() if not name.startswith("TEMPORAL_")}
    quiet = {"env": env | {"TEMPORAL_VERSION_CHECK_DISABLED": "1"}, "cwd": folder}
    quiet |= {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    start = ["temporal", "server", "start-dev", "--headless", f"--ip={HOST}", f"--port={port}"]
    start += [f"--db-filename={DATABASE}", "--dynamic-config-value=frontend.enableServerVersionCheck=false"]
    health = ["temporal", "operator", "cluster", "health", "--disable-config-file", f"--address={address}"]
    with subprocess.Popen([*start, *(TUNING if tuned else ())], **quiet) as server:
        try:
            deadline = time.monotonic() + 30
            while subprocess.run(health, **quiet).returncode:
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError("Temporal's development server did not start")
                time.sleep(0.1)
            yield address
        finally:
            server.kill()
