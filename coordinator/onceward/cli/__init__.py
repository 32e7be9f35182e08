"""The `onceward` command: a thin skin over the public API."""

import sys
from collections.abc import Sequence
from typing import NoReturn


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    from onceward.cli.program import execute

    sys.exit(execute(arguments))
