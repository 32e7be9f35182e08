"""Never run: mypy reads this. Each ignore is an error that it must find."""

from concurrent.futures import Future
from typing import assert_type

from onceward import BlockingCoordinator, BlockingFeed, BlockingSession, Record, TurnResult


def use(coordinator: BlockingCoordinator) -> None:
    session = coordinator.session("s")
    assert_type(session.run("Hi", mode="steer"), TurnResult)
    assert_type(session.run.future("Hi"), Future[TurnResult])
    assert_type(session.fork(), BlockingSession)
    assert_type(session.events(after=1), BlockingFeed)
    assert_type(next(coordinator.events()), Record)
    assert_type(coordinator.resume_all(coordinator.session), list[TurnResult])
    assert_type(coordinator.close.future(), Future[None])
    session.run(17)  # type: ignore[arg-type]
    session.run.future("Hi", mood="steer")  # type: ignore[call-arg]
    BlockingCoordinator("app.db", grace=1)  # type: ignore[call-arg]
