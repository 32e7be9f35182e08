import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import anyio
import pytest

from onceward import Agent, Coordinator
from onceward.models import Reply, ToolCall
from onceward.testing import ScriptedModel
from tests.cli.app import echo

NASTY = "</title></pre><script>document.write('ran')</script><img src=x onerror=\"alert(1)\">"


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def nasty_report(onceward, folder):
    onceward("run", "app.py:coder", f"save {json.dumps({'path': 'a&b.txt', 'text': NASTY})}", "-s", NASTY)
    for prompt in (
        f"fail {NASTY}\x1b",
        f"echo {json.dumps({'text': NASTY})};; pay {json.dumps({'to': NASTY})}",
    ):
        onceward("run", "app.py", prompt, "-c")
    onceward("send", NASTY, "--id", NASTY)
    assert onceward("report").code == 0
    return folder / "onceward-report.html"


def test_the_page_is_self_contained_and_markup_stays_text(nasty_report):
    page = Page(nasty_report.read_text(encoding="utf-8"))
    assert not page.tags & {"script", "img", "link"}
    assert f"+{NASTY}" in page.text and "a&b.txt" in page.text and "\\x1b" in page.text
    links = {value for name, value in page.attributes if name in ("href", "src")}
    assert links and links == {f"#{value}" for name, value in page.attributes if name == "id"}


def test_the_page_tells_of_crashes_and_waits(onceward, hanging, folder):
    child = hanging()
    child.kill()
    child.wait()
    onceward("report", "r.html")
    assert 'class="badge abandoned"' in (folder / "r.html").read_text(encoding="utf-8")
    onceward("resume", "app.py")
    call = onceward("run", "app.py", "hang", "-c", "--json").json["approvals"][0]["call_id"]
    onceward("decline", call, "--resume", "app.py")
    onceward("report", "r.html")
    source = (folder / "r.html").read_text(encoding="utf-8")
    assert {"unknown", "crash", "waiting", "model"} == set(re.findall(r'<i class="(\w+)" style', source))
    assert "Unknown outcomes1" in Page(source).text and "asked for (repeat), and declined" in source


def test_a_report_overwrites_no_other_file(onceward, folder):
    onceward("send", "hi", "-s", "s")
    onceward("report", "app.py").refused(1, "not a report")
    onceward("report", "onceward.db").refused(1, "not a report")
    assert onceward("report", "r.html").code == 0


def chromium(page, folder):
    """The page as the browser holds it once loaded, after a screenshot of it."""
    browser = shutil.which("chromium") or pytest.skip("needs chromium")
    quiet = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags = [
        "--headless",
        *quiet.split(),
        "--disable-component-update",
        f"--user-data-dir={folder / 'profile'}",
    ]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")
    shot = folder / "shot.png"
    command = [browser, *flags, f"--screenshot={shot}", "--dump-dom", page.as_uri()]
    dom = subprocess.run(command, capture_output=True, check=True, encoding="utf-8").stdout
    assert shot.stat().st_size > 10_000  # a blank page is smaller
    return dom


@pytest.mark.slow
def test_a_browser_shows_markup_as_text(nasty_report, folder):
    page = Page(chromium(nasty_report, folder))
    assert not page.tags & {"script", "img"} and f"{NASTY} · Onceward" in page.text


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_ten_thousand_steps_make_a_page_that_opens(onceward, folder):
    def script(request):
        call = ToolCall("echo", '{"text": "abc ", "times": 500}')
        return Reply(calls=[call]) if len(request.messages) < 2 * 9_999 else "The end."

    async def record():
        async with Coordinator("onceward.db", Agent(ScriptedModel(script), tools=[echo])) as coordinator:
            await coordinator.session("long").run("Go.")

    anyio.run(record)
    assert onceward("report").code == 0
    page = folder / "onceward-report.html"
    assert page.stat().st_size < 15_000_000
    dom = chromium(page, folder)
    assert "Steps 9,951 to 10,000" in dom and "The end." in dom and dom.count(' open=""') == 1
