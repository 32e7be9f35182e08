"""Finds and ends the processes of one shell call, from this process or after it has died."""

import os
import sys
from collections import defaultdict
from contextlib import suppress

import psutil


def end_processes(marker: str) -> int:
    """Kill what has the variable `marker`, with its descendants and sessions. Returns how many.

    No pid is ever stored: each process is recognised by what it is now, and psutil checks its start
    time again before it signals. A command has a session of its own, so that holds nobody else.
    """
    killed: set[psutil.Process] = set()
    # Until a pass finds nothing new, because a process may have forked since the last one.
    while found := _find(marker) - killed:
        for process in found:
            with suppress(psutil.Error):
                process.kill()
        killed |= found
    return len(killed)


def _find(marker: str) -> set[psutil.Process]:
    children, sessions = defaultdict(list), defaultdict(list)
    session_of, waiting = {}, []
    own_session = _session(os.getpid())
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            session_of[pid] = _session(pid)
            if session_of[pid] == own_session:
                continue
            process = psutil.Process(pid)
            with process.oneshot():
                if process.status() == psutil.STATUS_ZOMBIE:
                    continue
                children[process.ppid()].append(process)
            sessions[session_of[pid]].append(process)
            if marker in process.environ():
                waiting.append(process)
    found = set()
    while waiting:
        found.add(process := waiting.pop())
        waiting += sessions.pop(session_of[process.pid], [])
        waiting += [child for child in children.pop(process.pid, []) if _born_after(child, process)]
    return found


def _born_after(child: psutil.Process, parent: psutil.Process) -> bool:
    # On Windows an orphan keeps the pid of its dead parent, which may be someone else's by now.
    return sys.platform != "win32" or child.create_time() >= parent.create_time()


def _session(pid: int) -> int:
    return pid if sys.platform == "win32" else os.getsid(pid)
