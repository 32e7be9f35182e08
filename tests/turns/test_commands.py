import anyio
import pytest

from onceward import Budget, command
from tests.turns.support import agent_of, opened, outcomes, rows, until

pytestmark = pytest.mark.anyio


@command
def echo(ctx, text):
    return text


@command(name="code-review")
async def review(ctx, text):
    await ctx.prompt(f"Review {text}")


@command
async def broken(ctx, text):
    await ctx.prompt("never sent")
    raise ValueError("no")


@command
async def hang(ctx, text):
    await ctx.prompt("never sent")
    await anyio.sleep_forever()


def commanding(*more, **options):
    return agent_of(lambda request: "answer", commands=[echo, review, broken, hang, *more], **options)


@pytest.mark.parametrize(
    ("text", "status", "said", "prompts"),
    [
        ("/echo  two words\n", "completed", "two words", []),
        ("/echo", "completed", "", []),
        ("/code-review\nsrc", "completed", "answer", ["Review src"]),
        ("/broken", "failed", "", []),
        ("/etc/passwd is what?", "completed", "answer", ["/etc/passwd is what?"]),
        ("/", "completed", "answer", ["/"]),
    ],
)
async def test_a_command_ends_its_turn_and_the_next_prompt_runs_normally(db, text, status, said, prompts):
    agent = commanding()
    async with opened(db, agent) as session:
        result = await session.run(text)
        assert (result.status, result.text, len(agent.model.requests)) == (status, said, len(prompts))
        assert (await session.run("next")).text == "answer"
    assert agent.model.saw("user") == [*prompts, "next"]


async def test_a_stop_interrupts_a_command_even_at_its_last_moment(db):
    @command
    async def stops_itself(ctx, text):
        await controller.stop()

    agent = commanding(stops_itself)
    async with opened(db, agent) as session, opened(db) as controller:
        assert (await session.run("/stops_itself")).status == "interrupted"
        await session.send("/hang")
        await until(session, "Tool.Admitted", 2)
        await session.stop()
        assert (await session.resume()).status == "interrupted"
        assert (await session.run("next")).text == "answer"
    assert agent.model.saw() == ["next"]


async def test_a_command_cut_off_by_a_crash_is_not_run_again(db):
    async with opened(db, commanding()) as session:
        await session.send("/hang")
        await until(session, "Tool.Admitted")
    async with opened(db, commanding()) as session:
        assert (await session.resume()).status == "failed"
    assert (outcomes(db), len(rows(db, "Tool.Admitted"))) == (["unknown"], 1)


async def test_a_spent_session_runs_commands_but_not_their_prompts(db):
    async with opened(db, commanding(budget=Budget(session_tokens=1))) as session:
        statuses = [(await session.run(text)).status for text in ("hi", "/echo", "/code-review")]
    assert statuses == ["completed", "completed", "over_budget"]


def test_a_command_must_take_a_context_and_text():
    def alone(ctx):
        pass

    with pytest.raises(TypeError, match="ctx, text"):
        command(alone)
