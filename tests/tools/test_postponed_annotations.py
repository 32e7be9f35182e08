from __future__ import annotations

import dataclasses
import enum
from typing import TYPE_CHECKING

from onceward_tools import ToolContext, tool
from onceward_tools import ToolContext as Context

if TYPE_CHECKING:
    from sqlite3 import Connection


def test_local_types_resolve_and_types_for_checkers_alone_need_not():
    class Unit(enum.Enum):
        KM = "km"

    @dataclasses.dataclass
    class Leg:
        unit: Unit
        then: Leg | None = None

    def build():
        @tool(timeout=1)
        def travel(context: ToolContext[Connection], leg: Leg) -> Connection:
            return context.deps, leg

        return travel

    travel = build()
    arguments = travel.check('{"leg": {"unit": "km", "then": {"unit": "km"}}}')
    assert travel.invoke(ToolContext(deps=1), arguments) == (1, Leg(Unit.KM, Leg(Unit.KM)))


def test_the_context_is_recognised_under_another_name():
    @tool
    def who(context: Context | None = None):
        return context.session

    assert who.invoke(ToolContext(session="s"), who.check("")) == "s"
