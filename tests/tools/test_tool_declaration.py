from __future__ import annotations

import threading
from dataclasses import dataclass
from datetime import date
from enum import Enum
from functools import partial, wraps
from typing import Annotated, Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator
from pydantic import AfterValidator, BaseModel, Field

from perdure.context import ToolContext, current_tool_context
from perdure.errors import ConfigurationError, ToolCallError
from perdure.policies import Approval
from perdure.tools import INHERIT, RESERVED_NAMES, FunctionTool, Tool, as_tool, tool


class Size(Enum):
    SMALL = "small"
    LARGE = "large"


class Line(BaseModel, strict=True):
    size: Size
    due: date
    parts: list[Line] = []


@dataclass
class Address:
    city: str


@tool
def order(
    lines: list[Line],
    to: Address,
    count: Annotated[int, Field(gt=0)],
    note: str | None,
    speed: Literal["slow", "fast"] = "slow",
):
    return lines, to, count, note, speed


GOOD = {"lines": [{"size": "small", "due": "2030-01-02"}], "to": {"city": "Oslo"}, "count": 2}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


async def test_arguments_become_the_hinted_types():
    line = Line(size=Size.SMALL, due=date(2030, 1, 2))
    assert await order.execute({**GOOD, "count": "2"}) == ([line], Address("Oslo"), 2, None, "slow")


def test_the_schema_is_valid_and_accepts_what_validation_accepts():
    Draft202012Validator.check_schema(order.parameters)
    assert Draft202012Validator(order.parameters).is_valid(GOOD)
    assert not Draft202012Validator(order.parameters).is_valid({**GOOD, "count": 0})
    assert order.parameters["required"] == ["lines", "to", "count"]


def test_every_wrong_field_is_named():
    with pytest.raises(ToolCallError) as raised:
        order.validate({"lines": [{"size": "huge", "due": "2030-01-02"}], "count": 0, "colour": "red"})
    for field in ("lines.0.size:", "to: Field required", "count:", "colour:"):
        assert field in str(raised.value)


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(exclude_categories=())),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)


@settings(derandomize=True, database=None, deadline=None)
@given(st.dictionaries(st.sampled_from([*order.parameters["properties"], "other"]), json_values, max_size=2))
def test_whatever_a_model_writes_is_valid_or_a_tool_call_error(changes):
    try:
        valid = order.validate({**GOOD, **changes})
    except ToolCallError as error:
        assert str(error).startswith("Invalid arguments for order")
    else:
        assert valid["count"] > 0
        assert "other" not in changes


def test_a_validator_that_crashes_is_a_tool_call_error_without_its_text():
    @tool
    def look_up(key: Annotated[str, AfterValidator(lambda key: {}["private"])]): ...

    with pytest.raises(ToolCallError, match=r"raised KeyError$"):
        look_up.validate({"key": "a"})


async def test_the_body_cannot_change_the_recorded_arguments():
    arguments = {"data": {"items": [1]}}

    def wipe(data):
        data["items"].clear()

    await tool(wipe).execute(arguments)
    await Tool.from_schema("wipe", "", {"type": "object"}, wipe).execute(arguments)
    assert arguments == {"data": {"items": [1]}}


@pytest.mark.parametrize(
    "section",
    [
        "Args:\n    city: Where to\n        look.",
        "Parameters\n----------\ncity : str\n    Where to look.",
        ":param city: Where to look.",
    ],
)
def test_descriptions_come_from_any_docstring_style(section):
    def weather(city: str): ...

    weather.__doc__ = f"Get the weather.\n\nIt is never wrong.\n\n{section}\n"
    made = tool(weather)
    assert made.description == "Get the weather.\n\nIt is never wrong."
    assert made.parameters["properties"]["city"] == {"type": "string", "description": "Where to look."}


async def test_fields_and_names_that_pydantic_keeps_for_itself_work():
    @tool
    def odd(
        schema: str,
        _id: int,
        model_config: Annotated[int | None, Field(default_factory=lambda: 4)],
        sender: Annotated[str, Field(alias="from")],
        limit: int | None = Field(5, description="At most."),
    ):
        return schema, _id, model_config, sender, limit

    assert await odd.execute({"schema": "s", "_id": 1, "from": "me"}) == ("s", 1, 4, "me", 5)
    assert odd.parameters["properties"]["limit"]["description"] == "At most."


async def test_postponed_hints_find_local_classes():
    class Point(BaseModel):
        x: int

    @tool
    def plot(point: Point) -> NotDefined:  # noqa: F821
        return point

    assert await plot.execute({"point": {"x": 1}}) == Point(x=1)


async def test_a_method_binds_to_each_instance_and_stays_callable():
    @dataclass
    class Till:
        total: int

        @tool
        async def add(self, amount: int):
            return self.total + amount

    assert list(Till(0).add.parameters["properties"]) == ["amount"]
    assert (await Till(1).add.execute({"amount": 1}), await Till(5).add(1)) == (2, 6)
    assert await tool(Till(7).add.function).execute({"amount": 1}) == 8
    with pytest.raises(ConfigurationError, match="from an instance"):
        Till.add.check()


async def test_partials_decorated_functions_and_callable_objects_are_tools():
    async def send(text: str, account: str):
        return text, account

    @wraps(send)
    def logged(*args, **kwargs):
        return send(*args, **kwargs)

    class Greeter:
        async def __call__(self, size: Size):
            return size

    fixed = as_tool(partial(send, account="ours"))
    assert await fixed.execute({"text": "hi"}) == ("hi", "ours")
    with pytest.raises(ToolCallError, match="account"):
        fixed.validate({"text": "hi", "account": "theirs"})
    assert await as_tool(logged).execute({"text": "a", "account": "b"}) == ("a", "b")
    assert await as_tool(Greeter()).execute({"size": "large"}) is Size.LARGE


async def test_a_sync_body_runs_in_a_thread_and_sees_the_context():
    @tool
    def where(context: ToolContext | None = None):
        return threading.current_thread(), context, current_tool_context()

    context = ToolContext(call_id="c1")
    thread, *contexts = await where.execute({}, context)
    assert thread is not threading.current_thread()
    assert contexts == [context, context]
    assert where.parameters["properties"] == {}
    with pytest.raises(ConfigurationError):
        current_tool_context()


@pytest.mark.parametrize("error", [StopIteration, SystemExit])
async def test_a_sync_body_can_neither_hang_nor_end_the_event_loop(error):
    @tool
    def fail():
        raise error

    with pytest.raises(RuntimeError, match=error.__name__):
        await fail.execute({})


def unresolved(value: Missing): ...  # noqa: F821


def streams():
    yield


@pytest.mark.parametrize(
    ("function", "options", "cause"),
    [
        (lambda *rest: 0, {"name": "t"}, "parameter 'rest'"),
        (lambda **rest: 0, {"name": "t"}, "parameter 'rest'"),
        (lambda first, /: 0, {"name": "t"}, "positional-only"),
        (unresolved, {}, "parameter 'value'.*'Missing' is not defined"),
        (streams, {}, "return one result"),
        (Tool, {}, "an instance of Tool"),
        ("refund", {}, "a function"),
        (lambda: 0, {}, "'<lambda>'"),
        *[(lambda: 0, {"name": name}, "1 to 64") for name in ("", "a b", "é", "a\n", "x" * 65)],
        *[(lambda: 0, {"name": name}, "reserved") for name in sorted(RESERVED_NAMES)],
        (lambda: 0, {"name": "t", "timeout": 0}, "timeout must be above zero"),
        (lambda: 0, {"name": "t", "max_output_chars": 1.5}, "whole number"),
        (lambda: 0, {"name": "t", "retry": 3}, "RetryPolicy"),
        (lambda: 0, {"name": "t", "idempotent": "no"}, "True or False"),
        (lambda: 0, {"name": "t", "needs_approval": "manager"}, "needs_approval"),
        (lambda: 0, {"name": "t", "timout": 1}, "no option 'timout'"),
    ],
)
def test_a_bad_declaration_names_its_cause(function, options, cause):
    with pytest.raises(ConfigurationError, match=cause):
        tool(function, **options)


def test_built_in_tools_can_have_reserved_names():
    assert FunctionTool(lambda: 0, name="load_skill").definition.name == "load_skill"


def test_options_inherit_unless_set_under_either_spelling():
    made = tool(name="t", tool_timeout=None, max_tool_output_chars=9)(lambda: 0)
    assert (made.timeout, made.max_output_chars, made.redact_errors) == (None, 9, INHERIT)


def test_each_form_of_needs_approval_becomes_an_approval():
    rules = {False: None, True: Approval(), bool: Approval(when=bool), Approval(role="a"): Approval(role="a")}
    assert {rule: tool(lambda: 0, name="t", needs_approval=rule).approval for rule in rules} == rules


async def test_a_subclass_needs_only_attributes_and_run():
    class Weather(Tool):
        parameters = CITY

        def __init__(self):
            self.name = "weather"

        def run(self, arguments, context):
            return arguments["city"], current_tool_context() is context

    Weather().check()
    assert await Weather().execute({"city": "Oslo"}) == ("Oslo", True)
    with pytest.raises(ToolCallError, match="'city' is a required property"):
        await Weather().execute({})
    with pytest.raises(ConfigurationError, match="define `run"):
        type("Idle", (Tool,), {"name": "idle"})().check()


async def test_a_ready_schema_is_enforced_deeply():
    schema = {"type": "object", "properties": {"stops": {"type": "array", "items": CITY}}}
    route = Tool.from_schema(name="route", description="", parameters=schema, function=lambda **given: given)
    assert route.parameters == schema
    assert await route.execute({"stops": []}) == {"stops": []}
    with pytest.raises(ToolCallError, match=r"stops\.0\.city: 1 is not of type 'string'"):
        route.validate({"stops": [{"city": 1}]})
    with pytest.raises(ToolCallError, match="'stps' was unexpected"):
        route.validate({"stps": []})


def test_a_reference_to_another_document_is_not_followed(tmp_path):
    (tmp_path / "any.json").write_text("{}")
    schema = {"type": "object", "$ref": (tmp_path / "any.json").as_uri()}
    with pytest.raises(ToolCallError, match="which is not in it"):
        Tool.from_schema("t", "", schema, lambda: 0).validate({})


@pytest.mark.parametrize(
    ("schema", "cause"),
    [({"type": "string"}, "type is 'object'"), ({"type": "object", "required": "a"}, r"at \$\.required")],
)
def test_a_bad_ready_schema_names_its_fault(schema, cause):
    with pytest.raises(ConfigurationError, match=cause):
        Tool.from_schema("t", "", schema, lambda: 0)
