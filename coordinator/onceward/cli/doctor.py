"""`onceward doctor`: the settings in force, the database's durability, and what needs a person."""

import os
import sqlite3
from contextlib import closing
from pathlib import Path

import attrs
import click
from click.core import ParameterSource
from msgspec import Struct

from onceward import Agent, BadSetting, Budget, LogError
from onceward.cli import advice
from onceward.cli.apps import App, app_argument, app_options
from onceward.cli.exits import Exit, Refusal
from onceward.cli.invocation import EVERY, Invocation, command
from onceward.cli.text import count
from onceward.runtime.budget import ENV_PREFIX
from onceward_eventlog.reader import Reader

_DB_SOURCES = {ParameterSource.COMMANDLINE: "--db", ParameterSource.ENVIRONMENT: "ONCEWARD_DB"}
_NOT_SETTINGS = ("model", "instructions", "tools", "commands", "budget")
_SYNCHRONOUS = ("OFF", "NORMAL", "FULL", "EXTRA")


class Setting(Struct):
    name: str
    value: object
    source: str


class Ailing(Struct):
    session: str
    status: str
    needs: list[advice.Need]


class Findings(Struct):
    settings: list[Setting] = []
    sqlite: dict[str, object] = {}
    database_exists: bool = True
    sessions: int = 0
    attention: list[Ailing] = []
    problems: list[str] = []


@command(session=None)
@app_argument
@app_options
async def doctor(cli: Invocation, app: App) -> Exit:
    """Check the settings, and list the sessions that need you."""
    findings, agent = Findings(), None
    source = click.get_current_context().get_parameter_source("db")
    findings.settings.append(
        Setting("db", cli.db, _DB_SOURCES.get(source or ParameterSource.DEFAULT, "default"))
    )
    if app.given:
        try:
            async with app.load(cli) as (agent, _):
                findings.settings += _of_agent(agent, app)
        except (Refusal, ValueError) as error:
            findings.problems.append(str(error))
    _read_budget(findings, agent.budget if agent else Budget())
    code = Exit.USAGE if findings.problems else Exit.OK
    bug = has_wal_reset_bug(sqlite3.sqlite_version_info)
    findings.sqlite = {"version": sqlite3.sqlite_version, "wal_reset_bug": bug}
    try:
        await _examine(cli, findings)
    except LogError as error:
        findings.problems.append(str(error))
        code = code or Exit.ERROR
    if cli.as_json:
        cli.out.json(findings)
    else:
        _print(cli, findings)
    for problem in findings.problems:
        cli.err.line(("error: ", "red"), problem)
    return code


def has_wal_reset_bug(version: tuple[int, int, int]) -> bool:
    """SQLite fixed it in 3.51.3, and took the fix back to two older branches."""
    return version < {(3, 44): (3, 44, 6), (3, 50): (3, 50, 7)}.get(version[:2], (3, 51, 3))


def _of_agent(agent: Agent, app: App) -> list[Setting]:
    settings = [
        Setting("model", agent.model.name, "--model" if app.model else "agent"),
        Setting("tools", list(agent.tools_by_name), "agent"),
        Setting("commands", list(agent.commands_by_name), "agent"),
    ]
    for field in attrs.fields(Agent):
        if field.init and field.name not in _NOT_SETTINGS:
            value = getattr(agent, field.name)
            settings.append(Setting(field.name, value, "default" if value == field.default else "agent"))
    return settings


def _read_budget(findings: Findings, own: Budget) -> None:
    settings = {
        ENV_PREFIX + name.upper(): Setting(f"budget.{name}", value, "default" if value is None else "agent")
        for name, value in attrs.asdict(own).items()
    }
    for variable, text in os.environ.items():  # one at a time, so that every bad one is named
        try:
            values = [
                value for value in attrs.astuple(Budget.from_env({variable: text})) if value is not None
            ]
        except BadSetting as error:
            findings.problems.append(str(error))
            values = ["unreadable"]
        if variable in settings:
            settings[variable] = Setting(settings[variable].name, values[0], variable)
    findings.settings += settings.values()


async def _examine(cli: Invocation, findings: Findings) -> None:
    findings.database_exists = Path(cli.path).exists()
    if not findings.database_exists:
        return
    async with cli.open() as coordinator:
        with closing(Reader(coordinator.path)) as reader:
            [(journal,)], [(synchronous,)], [(fullfsync,)] = (
                reader.query(f"PRAGMA {name}") for name in ("journal_mode", "synchronous", "fullfsync")
            )
        findings.sqlite.update(
            journal_mode=journal, synchronous=_SYNCHRONOUS[synchronous], fullfsync=bool(fullfsync)
        )
        for info in await coordinator.sessions(limit=EVERY):
            findings.sessions += 1
            if info.unknown or info.status not in ("idle", "running"):
                view = await coordinator.session(info.name).view(limit=1)
                findings.attention.append(Ailing(info.name, view.status, advice.needs(cli, view)))


def _print(cli: Invocation, findings: Findings) -> None:
    out, facts = cli.out, findings.sqlite
    rows = [(it.name, (it.source, "dim"), _shown(it.value)) for it in findings.settings]
    out.table(("SETTING", "SOURCE", "VALUE"), rows)
    out.line()
    out.line((f"SQLite {facts['version']}", "bold"))
    if "journal_mode" in facts:
        durability = f"journal_mode={facts['journal_mode']}, synchronous={facts['synchronous']}"
        out.line(f"  Each commit is synced to disk: {durability}, fullfsync={_shown(facts['fullfsync'])}.")
    if facts["wal_reset_bug"]:
        out.line("  This version has the WAL-reset bug, and Onceward guards against it.")
        out.line("  Let no other program write to the file, or checkpoint it, while Onceward runs.")
    out.line()
    if not findings.database_exists:
        out.line(f"{cli.db} does not exist yet; `onceward run` makes it.")
    elif "journal_mode" in facts:
        out.line((f"{count(findings.sessions, 'session')}, {len(findings.attention)} to see to", "bold"))
    for ailing in findings.attention:
        out.line()
        out.line((ailing.session, "bold"))
        advice.tell(out, ailing.needs, "  ")


def _shown(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, list):
        return ", ".join(value[:6]) + f" and {len(value) - 6} more" * (len(value) > 6) or "none"
    return "not set" if value is None else str(value)
