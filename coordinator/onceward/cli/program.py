"""The list of commands, and the one place where an exception becomes a line and an exit code."""

import os
import sys
import traceback
from collections.abc import Sequence

import click

from onceward import OncewardError
from onceward.cli import checks, controls, demo, doctor, reading, report, turns, upkeep
from onceward.cli.exits import Exit, Refusal
from onceward.cli.terminal import Stream
from onceward_tools import describe

_SECTIONS = {
    "Run an agent": [demo.demo, turns.run, turns.chat, turns.resume],
    "Steer a session, from any process": [
        controls.send,
        controls.withdraw,
        controls.approve,
        controls.decline,
        controls.stop,
        controls.resolve,
    ],
    "Look": [reading.sessions, reading.show, reading.log, reading.search, reading.diff, report.report],
    "Change history or files": [upkeep.fork, turns.compact, controls.exclude, turns.undo],
    "Look after the database": [doctor.doctor, upkeep.backup, upkeep.export, upkeep.import_, upkeep.delete],
    "Check": [checks.verify, checks.replay, checks.soak],
}


class _Sectioned(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, commands in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(f"{it.name:8}", it.get_short_help_str(100)) for it in commands])


@click.group(
    cls=_Sectioned,
    commands=[command for commands in _SECTIONS.values() for command in commands],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="--db, --session and --json go after the command. APP is file.py:agent or module:agent.",
)
@click.version_option(package_name="onceward", message="onceward %(version)s")
def onceward() -> None:
    """Durable LLM agent sessions on one SQLite file. No tool call is dispatched twice."""


def execute(arguments: Sequence[str] | None) -> int:
    try:
        # On Windows click would expand `*`, `~` and variables inside a prompt.
        return int(
            onceward.main(arguments, "onceward", standalone_mode=False, windows_expand_args=False) or 0
        )
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message())
        return Exit.OK
    except Exception as error:
        if os.environ.get("ONCEWARD_DEBUG"):
            Stream(sys.stderr).block(traceback.format_exc())
        message, code = _explain(error)
        if message:
            Stream(sys.stderr).line(("error: ", "red"), message)
        return code


def _explain(error: BaseException) -> tuple[str, Exit]:
    match error:
        case BaseExceptionGroup():
            return _explain(error.exceptions[0])
        case Refusal():
            return str(error), error.code
        case click.Abort():
            return "", Exit.INTERRUPTED
        case BrokenPipeError():
            return "", Exit.ERROR  # as click does with one that is not in a group
        case click.NoSuchOption(option_name="--db" | "--session" | "-s" | "--json" as name) if (
            error.ctx and error.ctx.parent is None
        ):
            return f"{name} goes after the command: onceward COMMAND {name}", Exit.USAGE
        case click.UsageError():
            path = error.ctx.command_path if error.ctx else "onceward"
            message = error.format_message()
            stop = "" if message.endswith((".", "?")) else "."
            return f"{message}{stop} See `{path} --help`.", Exit.USAGE
        case ValueError():
            return str(error), Exit.USAGE
        case OSError() if error.filename:
            return f"{error.filename}: {error.strerror}", Exit.ERROR
        case OncewardError() | OSError():
            return str(error), Exit.ERROR
    return f"{describe(error)} (set ONCEWARD_DEBUG=1 for the traceback)", Exit.ERROR
