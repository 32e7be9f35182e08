import functools
import inspect
import math
import subprocess
import sys
import threading
from pathlib import Path
from typing import Annotated

import pydantic
import pytest

from onceward_tools import NOT_RUN, InvalidArguments, Retry, Stopped, ToolContext, tool


def refund(ctx: ToolContext[dict], order: str, cents: Annotated[int, "In cents."] = 100) -> str:
    """Refund part of an order.

    Only settled orders qualify.

    Args:
        order: The order's id.

    Returns:
        A receipt.
    """
    return f"{ctx.call_id} {order} {cents}"


def test_hints_and_docstring_give_the_schema_and_hide_the_context():
    made = tool(refund)
    assert made.name == "refund"
    assert made.description == (
        "Refund part of an order.\n\nOnly settled orders qualify.\n\nReturns:\n    A receipt."
    )
    assert made.schema == {
        "type": "object",
        "properties": {
            "order": {"type": "string", "description": "The order's id."},
            "cents": {"type": "integer", "description": "In cents.", "default": 100},
        },
        "required": ["order"],
        "additionalProperties": False,
    }
    with pytest.raises(InvalidArguments, match="Unknown key `ctx`"):
        made.check('{"order": "a", "ctx": {}}')


@pytest.mark.parametrize(
    "docstring",
    [
        "Add.\n\n    Args:\n        x: The number.\n    ",
        "Add.\n    Args:\n        x (int): The number.\n    ",
        "Add.\n\n    :param x: The number.\n    ",
        "Add.\n\n    Parameters\n    ----------\n    x : int\n        The number.\n    ",
    ],
)
def test_common_docstring_styles_describe_parameters(docstring):
    def add(x: int): ...

    add.__doc__ = docstring
    assert (tool(add).description, tool(add).schema["properties"]["x"]["description"]) == (
        "Add.",
        "The number.",
    )


@pytest.mark.parametrize(
    ("section", "rest"),
    [
        ("Args:\n    x: The number.", "Never call this twice."),
        ("Args:\n    x: The number.", "Warning:\n    It costs money.\n\nExample:\n    add(1)\n\nAsk first."),
        (":param x: The number.\n:type x: int", ":returns: The sum.\n\nNever call this twice."),
        ("Parameters\n----------\nx : int\n    The number.", "Examples\n--------\n>>> add(1)\n2"),
        ("Parameters\n----------\nx : int\n    The number.", "Never call this twice."),
        ("", "Args:\n    - x: The number."),
        ("", "Args:\n    x - The number."),
        ("", "Parameters\n----------\nx, y : int\n    The numbers."),
    ],
)
def test_the_rest_of_a_docstring_reaches_the_model_as_written(section, rest):
    def add(x: int): ...

    add.__doc__ = "\n\n".join(filter(None, ["Add.", section, rest]))
    assert tool(add).description == f"Add.\n\n{rest}"
    assert tool(add).schema["properties"]["x"].get("description") == ("The number." if section else None)


def test_a_partial_hides_its_fixed_arguments_when_it_is_renamed_or_decorated():
    def balance(user: str, year: int):
        return user, year

    renamed = functools.update_wrapper(functools.partial(balance, "me"), balance)
    decorated = functools.cache(functools.partial(balance, user="me"))
    for made in (tool(renamed), tool(decorated)):
        assert list(made.schema["properties"]) == ["year"]
        assert made.invoke(ToolContext(), made.check('{"year": 1}')) == ("me", 1)


def test_a_tool_stays_callable_and_invoke_passes_the_context_and_defaults():
    made, ctx = tool(refund), ToolContext(call_id="c1")
    arguments = made.check('{"order": "a"}')
    assert arguments == {"order": "a", "cents": 100}
    assert made.invoke(ctx, arguments) == made(ctx, "a") == "c1 a 100"
    assert inspect.signature(made) == inspect.signature(refund)
    assert (made.is_async, made.stoppable, made.needs_approval({}), made.resource({})) == (False,) * 3 + (
        None,
    )


@pytest.mark.anyio
async def test_methods_partials_and_callable_objects_become_tools():
    class Counter:
        async def add(self, step: int, unit: str = "m"):
            """Add."""
            return f"{step}{unit}"

        __call__ = add

    fixed = tool(functools.partial(Counter().add, unit="km"))
    for made, expected in [(tool(Counter().add), "2m"), (tool(Counter(), name="add"), "2m"), (fixed, "2km")]:
        assert (made.name, made.description, made.is_async, made.stoppable) == ("add", "Add.", True, True)
        assert await made.invoke(ToolContext(), made.check('{"step": 2}')) == expected
    with pytest.raises(InvalidArguments, match="Unknown key `unit`"):
        fixed.check('{"step": 2, "unit": "m"}')
    with pytest.raises(TypeError, match=r"tool\(instance.method\)"):
        tool(Counter.add)


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are lazy from 3.14")
def test_lazy_annotations_may_name_types_that_only_a_checker_sees():
    @tool
    def count(ctx: ToolContext[Database], table: str) -> Rows: ...  # noqa: F821

    assert list(count.schema["properties"]) == ["table"]


def test_a_callable_object_needs_a_name():
    class Search:
        def __call__(self, query: str): ...

    with pytest.raises(ValueError, match="name="):
        tool(Search())


def test_parameters_may_have_any_name():
    @tool(approval=lambda self: self == 1)
    def odd(self: int, ctx: str, build: int, given: int, title: str, properties: int):
        return ctx

    arguments = odd.check('{"self": 1, "ctx": "mine", "build": 1, "given": 1, "title": "", "properties": 1}')
    assert odd.invoke(ToolContext(), arguments) == odd(**arguments) == "mine"
    assert odd.needs_approval(arguments)


def test_arguments_cut_at_any_byte_are_refused():
    @tool
    def write(path: str = "a", content: str = ""): ...

    text = '{"path": "a.txt", "content": "x}\\"y"}'
    for end in range(len(text)):
        with pytest.raises(InvalidArguments):
            write.check(text[:end])
    assert write.check(text)["content"] == 'x}"y'


def test_empty_text_is_accepted_only_when_there_are_no_parameters():
    @tool
    def now(ctx): ...

    assert now.check("") == now.check(" ") == now.check("{}") == {}
    with pytest.raises(InvalidArguments, match="Expected `object`"):
        now.check("null")


def test_policy_functions_take_any_of_the_arguments_by_name():
    made = tool(
        approval=lambda cents: cents > 100,
        serial=lambda **arguments: Path(arguments["order"]),
        reconcile=lambda order, ctx: NOT_RUN if ctx.attempt == 1 else order,
    )(refund)
    small, large = made.check('{"order": "a"}'), made.check('{"order": "b", "cents": 101}')
    assert [made.needs_approval(small), made.needs_approval(large)] == [False, True]
    assert [made.resource(small), made.resource(large)] == ["a", "b"]
    assert not made.reconcile.is_async
    assert [made.reconcile.invoke(ToolContext(attempt=n), small) for n in (1, 2)] == [NOT_RUN, "a"]
    assert tool(refund, serial=True).resource(small) == ""
    assert tool(refund, idempotent=True, retry=4).retry == Retry(attempts=4)
    assert not tool(refund, read_only=True).idempotent


def test_a_policy_function_that_raises_gives_the_cautious_answer(caplog):
    made = tool(refund, approval=lambda: 1 / 0, serial=lambda: 1 / 0)
    assert (made.needs_approval({}), made.resource({})) == (True, "")
    assert "ZeroDivisionError" in caplog.text


async def lookup(order): ...


def test_a_coroutine_that_nobody_would_await_is_no_result():
    made = tool(refund, reconcile=lambda order: lookup(order))
    with pytest.raises(TypeError, match="returned a coroutine"):
        made.reconcile.invoke(ToolContext(), {"order": "a"})
    assert tool(refund, reconcile=lookup).reconcile.is_async


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"retry": 3}, "retry needs idempotent=True"),
        ({"retry": 0, "idempotent": True}, "1 or more"),
        ({"retry": True, "idempotent": True}, "whole number"),
        ({"idempotent": "no"}, "True or False"),
        ({"timeout": 0}, "more than zero"),
        ({"timeout": math.nan}, "finite"),
        ({"timeout": "5"}, "number of seconds"),
        ({"name": "a b"}, "ASCII letters"),
        ({"name": "a" * 65}, "1 to 64"),
        ({"approval": "always"}, "True, False or a function"),
        ({"approval": lambda amount: True}, "'amount', which is not an argument .there are: order, cents"),
        ({"approval": lambda ctx: True}, "no context"),
        ({"approval": lookup}, "not async"),
        ({"serial": lambda *args: 1}, "by name"),
        ({"reconcile": True}, "must be a function"),
        ({"aproval": True}, "no option 'aproval'"),
    ],
)
def test_a_bad_option_fails_at_definition(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tool(**options)(refund)


def untyped(x): ...
def variadic(*x: int): ...
def keywords(**x: int): ...
def positional(x: int, /): ...
def unwritable(x: threading.Thread): ...
def unresolved(x: "Missing"): ...  # noqa: F821
def unenforced(x: int = pydantic.Field(gt=0)): ...
def generator():
    yield


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (untyped, "tool 'untyped': 'x': it needs a type hint"),
        (variadic, "'x' is variadic"),
        (keywords, "'x' is variadic"),
        (positional, "'x' is positional-only"),
        (unwritable, "'x': a model cannot write"),
        (unresolved, "'Missing' is not defined"),
        (unenforced, "msgspec.Meta"),
        (generator, "generator"),
        (lambda: None, "name="),
        ("refund", "takes a function"),
        (tool(refund), "a tool already"),
    ],
)
def test_an_unsupported_function_fails_at_definition(function, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tool(function)


@pytest.mark.parametrize("options", [{"attempts": 1.5}, {"backoff": -1}, {"max_backoff": math.inf}])
def test_a_bad_retry_policy_is_refused(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        Retry(**options)


def test_a_stop_wakes_every_waiting_thread_and_is_seen_afterwards():
    ctx, woken = ToolContext(), []
    assert ctx.wait(0) is False
    ctx.raise_if_stopped()
    threads = [
        threading.Thread(target=lambda: woken.append(ctx.wait(math.inf)), daemon=True) for _ in range(8)
    ]
    for thread in threads:
        thread.start()
    ctx.request_stop()
    for thread in threads:
        thread.join()
    assert woken == [True] * 8
    assert ctx.stopped and ctx.wait(math.inf)
    with pytest.raises(Stopped):
        ctx.raise_if_stopped()


def test_a_context_reports_progress_and_never_shows_deps():
    seen = []
    ctx = ToolContext(deps={"key": "SECRET"}, on_progress=seen.append)
    ctx.progress("half")
    ToolContext().progress("nobody listens")
    assert seen == ["half"]
    assert "SECRET" not in repr(ctx)


def test_a_plain_tool_loads_nothing_heavy():
    code = """
import sys
from onceward_tools import tool
@tool
def add(a: int):
    "Add."
assert not {"anyio", "docstring_parser", "mcp", "pydantic", "onceward"} & set(sys.modules)
from onceward_tools import McpServer
McpServer.stdio("server")
assert "mcp" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
def test_a_type_checker_sees_through_the_decorator(tmp_path):
    pytest.importorskip("mypy")
    here = Path(__file__).parent
    command = [sys.executable, "-m", "mypy", "--cache-dir", tmp_path, here / "types_only.py"]
    done = subprocess.run(command, cwd=here.parent.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
