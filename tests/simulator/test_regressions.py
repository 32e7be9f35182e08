"""Schedules that once broke an invariant."""

import pytest

from onceward.testing.simulator import play

SCRIPTS = {
    "a dead process's call takes no room from one asked before it": """
        set concurrent 1
        replies gated+pay
        A run
        wait 0.5
        A crash
    """,
    "an ousted call that still runs here takes room": """
        set concurrent 1
        replies late+hang
        A run
        wait 0.5
        C takeover
        A takeover
    """,
    "a serial call waits for one that still runs here, though a rival has settled it": """
        replies slow text serial
        A run
        wait 0.5
        B takeover
        A takeover
    """,
    "an input is sent, withdrawn and sent again in one commit": """
        set disk slow
        A run
        A send only
        A withdraw
        A run again
    """,
}
SCRIPTS |= {
    f"a session is deleted under a {verb}": f"""
        A run
        wait 1
        A pause after read
        A {verb}
        B delete
        wake
    """
    for verb in ("fork", "copy")
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_regression(name):
    assert all(story.at_rest for story in play(SCRIPTS[name]).stories.values())
