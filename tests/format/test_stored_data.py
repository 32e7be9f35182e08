import json
import re
import shutil
from pathlib import Path

import attrs
import pytest

from onceward.testing import verify
from onceward_eventlog import schema
from onceward_eventlog.codec import EVENT_TYPES
from tests.format.make import finish
from tests.turns.support import rows

HERE = Path(__file__).parent
FORMATS = [HERE / f"format-{number}.db" for number in range(1, len(schema.FORMATS) + 1)]


@pytest.mark.anyio
@pytest.mark.parametrize("stored", FORMATS, ids=lambda path: path.stem)
async def test_each_format_opens_verifies_and_resumes_with_the_same_request(db, stored):
    shutil.copy(stored, db)
    assert verify(db).problems == []
    result, request = await finish(db)
    assert (result.status, [call.name for call in result.unknown]) == ("completed", ["hang"])
    assert request == json.loads(stored.with_suffix(".request.json").read_text())
    assert verify(db).problems == []


def test_the_latest_format_holds_every_event_type(db):
    shutil.copy(FORMATS[-1], db)
    assert {row["type"] for row in rows(db)} == EVENT_TYPES.keys()


def test_the_manual_lists_every_event_with_its_fields():
    page = (HERE.parent.parent / "docs" / "format.md").read_text(encoding="utf-8")
    listed = {
        tag: re.findall(r"\w+", fields)
        for tag, fields in re.findall(r"^\| `([A-Z]\w+\.\w+)` \|([^|]*)", page, re.M)
    }
    assert listed == {tag: list(attrs.fields_dict(kind)) for tag, kind in EVENT_TYPES.items()}
