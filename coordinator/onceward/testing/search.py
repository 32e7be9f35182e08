"""Hypothesis, set up to be seeded, quiet, and the same under any profile."""

from collections.abc import Callable, Sequence
from typing import TypeVar

try:
    import hypothesis
    from hypothesis import strategies
except ImportError as error:
    raise ImportError("this needs Hypothesis: pip install hypothesis") from error

__all__ = ["pick", "search", "strategies"]

T = TypeVar("T")

_FAR = 7**30


def pick(options: Sequence[T]) -> strategies.SearchStrategy[T]:
    """Any of `options`, evenly, shrinking to the first.

    Near zero Hypothesis favours small numbers, and the constants of whichever modules are imported. A seed
    would then give other cases in another program.
    """
    return strategies.integers(_FAR, _FAR + len(options) - 1).map(lambda at: options[at - _FAR])


def search(
    cases: strategies.SearchStrategy[T], attempt: Callable[[T], object], count: int, seed: int, shrink: bool
) -> None:
    """Try `count` different cases. If one fails, raise what `attempt` raised for the simplest that does."""
    failures: list[AssertionError] = []
    passed: set[str] = set()

    @hypothesis.seed(seed)
    @hypothesis.settings(
        hypothesis.settings.get_profile("default"),
        max_examples=count,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate, *[hypothesis.Phase.shrink] * shrink],
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(cases)
    def run(case: T) -> None:
        hypothesis.assume(repr(case) not in passed)  # different draws can make the same case
        try:
            attempt(case)
        except AssertionError as failure:
            failures.append(failure)
            raise _Found from None
        passed.add(repr(case))

    try:
        run()
    except (_Found, hypothesis.errors.Flaky):  # a failure that real threads do not repeat still counts
        if not failures:
            raise
    if failures:
        raise failures[-1]


class _Found(Exception):
    pass
