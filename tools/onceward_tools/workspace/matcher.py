"""The script behind `grep`. It has a process of its own, since nothing can interrupt a regex in a thread.

Reads a job as JSON, and prints the matching lines and the files that it could not search.
"""

import faulthandler
import json
import os
import re
import sys

_MAX_LINE_CHARACTERS = 300


def main() -> None:
    job = json.load(sys.stdin)
    # Ends this process even in the middle of a match, and even if the host has died.
    faulthandler.dump_traceback_later(job["seconds"] + 1, exit=True)
    try:
        pattern = re.compile(job["pattern"], re.IGNORECASE if job["ignore_case"] else 0)
    except (re.error, OverflowError, RecursionError) as error:
        sys.exit(f"The pattern is not a valid regular expression: {error}.")
    found: list[str] = []
    skipped = []
    for path in job["paths"]:
        lines = _lines(path, job["max_file_bytes"])
        if lines is None:
            skipped.append(path)
        for number, line in enumerate(lines or (), 1):
            if len(found) < job["count"] and (match := pattern.search(line)):
                found.append(f"{path}:{number}:{_around(line, match.start())}")
        if len(found) == job["count"]:
            break
    json.dump([found, skipped], sys.stdout)


def _lines(path: str, max_bytes: int) -> list[str] | None:
    try:
        if os.path.getsize(path) > max_bytes:
            return None
        with open(path, encoding="utf-8-sig") as file:
            text = file.read()
    except (OSError, UnicodeDecodeError):
        return None
    return None if "\0" in text else text.removesuffix("\n").split("\n") if text else []


def _around(line: str, position: int) -> str:
    start = max(0, min(position - _MAX_LINE_CHARACTERS // 3, len(line) - _MAX_LINE_CHARACTERS))
    end = start + _MAX_LINE_CHARACTERS
    return "[...]" * (start > 0) + line[start:end] + "[...]" * (end < len(line))


if __name__ == "__main__":
    main()
