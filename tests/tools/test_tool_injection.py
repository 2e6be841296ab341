# ruff: noqa: B008
from __future__ import annotations

import asyncio
import sqlite3
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import asynccontextmanager, closing, contextmanager
from itertools import count
from typing import Annotated

import dishka
import fastapi
import litestar
import pytest
from dishka import FromDishka
from litestar.di import NamedDependency, Provide

from perdure.context import ToolContext
from perdure.errors import ConfigurationError, ToolCallError
from perdure.injection import Depends, Inject, Providers
from perdure.principal import Principal
from perdure.tools import Tool, tool


class Database:
    pass


@pytest.mark.parametrize("depends", [Depends, fastapi.Depends])
async def test_providers_nest_take_the_context_and_run_once_per_call(depends):
    numbers = count()

    async def number():
        return next(numbers)

    def label(context: ToolContext, n=depends(number)):
        return f"{context.user_id}{n}"

    @tool
    def show(
        text: Annotated[str, depends(label)],
        db: Annotated[Database, depends()],
        same=depends(number),
        fresh=depends(number, use_cache=False),
    ):
        return text, same, fresh, type(db)

    context = ToolContext(principal=Principal("t", "ada"))
    assert show.parameters["properties"] == {}
    assert [await show.execute({}, context) for _ in "12"] == [
        ("ada0", 0, 1, Database),
        ("ada2", 2, 3, Database),
    ]


@pytest.mark.parametrize("fails", [False, True])
async def test_every_kind_of_resource_closes_in_reverse_order(fails):
    log = []

    def generator(name="generator"):
        try:
            yield name
        finally:
            log.append(name)

    async def async_generator(name="async generator"):
        try:
            yield name
        finally:
            log.append(name)

    class Manager:
        async def __aenter__(self):
            return "class"

        async def __aexit__(self, *details):
            log.append("class")

    @tool
    async def work(
        a=Depends(generator),
        b=Depends(async_generator),
        c=Depends(lambda: contextmanager(generator)("manager")),
        d=Depends(lambda: asynccontextmanager(async_generator)("async manager")),
        e=Depends(Manager),
    ):
        log.append([e, d, c, b, a])
        if fails:
            raise KeyError

    (outcome,) = await asyncio.gather(work.execute({}), return_exceptions=True)
    assert isinstance(outcome, KeyError) == fails
    assert log[0] == log[1:] == ["class", "async manager", "manager", "async generator", "generator"]


async def test_a_shared_object_that_a_function_returns_stays_open():
    with closing(sqlite3.connect(":memory:")) as shared:
        resource = closing(shared)
        work = tool(lambda db: db, name="work", dependencies={"db": lambda: resource})
        assert await work.execute({}) is resource
        assert shared.execute("select 1").fetchone() == (1,)


async def test_a_provider_sees_the_error_and_cannot_swallow_it():
    seen = []

    def transaction():
        try:
            yield
        except ZeroDivisionError as error:
            seen.append(error)

    with pytest.raises(ZeroDivisionError) as raised:
        await tool(lambda tx=Depends(transaction): 1 / 0, name="divide").execute({})
    assert seen == [raised.value]


async def test_a_failing_provider_closes_the_earlier_ones_and_the_body_never_runs():
    log = []

    def first():
        try:
            yield
        finally:
            log.append("closed")

    work = tool(lambda a=Depends(first), b=Depends(lambda: 1 / 0): log.append("ran"), name="work")
    with pytest.raises(ZeroDivisionError):
        await work.execute({})
    assert log == ["closed"]


async def test_a_sync_provider_and_body_share_a_thread_that_then_ends():
    def connect():
        with closing(sqlite3.connect(":memory:")) as db:
            yield db

    @tool
    def query(db: sqlite3.Connection = Depends(connect)):
        return db.execute("select 7").fetchone(), threading.current_thread()

    row, thread = await query.execute({})
    await asyncio.to_thread(thread.join, 30)
    assert (row, thread.is_alive()) == ((7,), False)


@pytest.mark.parametrize("slow", ["provider", "body"])
async def test_a_timed_out_thread_keeps_its_resources_until_it_returns(slow):
    log, started, release, closed = [], threading.Event(), threading.Event(), threading.Event()

    def step(name):
        if name == slow:
            started.set()
            release.wait(30)
        log.append(name)

    def resource():
        step("provider")
        yield
        log.append("closed")
        closed.set()

    running = asyncio.create_task(tool(lambda r=Depends(resource): step("body"), name="work").execute({}))
    await asyncio.to_thread(started.wait, 30)
    running.cancel()
    await asyncio.wait([running])
    assert "closed" not in log
    release.set()
    await asyncio.to_thread(closed.wait, 30)
    assert log == (["provider", "body", "closed"] if slow == "body" else ["provider", "closed"])


async def test_nearer_providers_win_and_binding_leaves_the_original_alone():
    @tool(dependencies={"a": "tool"})
    def which(a: str, b: str, c: str, other: Annotated[str, Inject("c")], d: str):
        return a, b, c, other, d

    skill, worker = Providers(dict.fromkeys("ab", "skill")), Providers(dict.fromkeys("abc", lambda: "worker"))
    bound = which.with_providers(skill).bind(worker)
    assert await bound.execute({"d": "model"}) == ("tool", "skill", "worker", "worker", "model")
    assert (list(bound.parameters["properties"]), list(which.parameters["properties"])) == (
        ["d"],
        list("bcd"),
    )


def test_a_model_cannot_supply_an_injected_parameter():
    def pay(ctx: ToolContext, user: str, role: Annotated[str, Inject()] | None = None, **rest): ...

    def typed(ctx: ToolContext, user: str, role: Annotated[str, Inject()] | None = None): ...

    schema = {
        "type": "object",
        "properties": {"user": {}},
        "required": ["user"],
        "additionalProperties": True,
    }
    for made in (tool(typed), Tool.from_schema("pay", "", schema, pay)):
        bound = made.bind(Providers({"user": lambda ctx: ctx.user_id}))
        assert (bound.parameters["properties"], bound.validate({})) == ({}, {})
        for name in ("ctx", "user", "role"):
            with pytest.raises(ToolCallError, match=name):
                bound.validate({name: "admin"})


async def test_a_type_without_a_schema_waits_for_the_worker_to_provide_it():
    @tool
    def query(sql: str, db: Database):
        return db

    query.check()
    assert list(query.parameters["properties"]) == ["sql"]
    assert isinstance(await query.bind(Providers({"db": Database})).execute({"sql": ""}), Database)
    with pytest.raises(ConfigurationError, match="Tool 'query', parameter 'db': a model cannot write"):
        query.bind(Providers())


async def test_an_injected_hint_need_not_exist_at_run_time():
    @tool
    def query(db: OnlyForTypeCheckers = Depends(lambda: 1)):  # noqa: F821
        return db

    assert await query.execute({}) == 1


def wants_header(token: str = fastapi.Header()): ...
def wants_query(page: int = fastapi.Query(1)): ...
def injects(db: Annotated[Database, Inject()]): ...
def from_dishka(db: FromDishka[Database]): ...


@pytest.mark.parametrize(
    ("function", "dependencies", "cause"),
    [
        (injects, {}, "parameter 'db': nothing provides it"),
        (injects, {"db": lambda url: 0}, "parameter 'db', provider <lambda>, parameter 'url'"),
        (injects, {"db": lambda pool: 0, "pool": lambda db: 0}, "in a circle"),
        (injects, {"db": wants_header}, "ctx.request"),
        (injects, {"db": wants_query}, "parameter 'page'"),
        (from_dishka, {}, r"Worker\(container="),
        (lambda db=Depends(): 0, {}, "Depends needs a function"),
    ],
)
def test_a_dependency_that_cannot_be_resolved_is_named_when_binding(function, dependencies, cause):
    with pytest.raises(ConfigurationError, match=f"Tool 'work'.*{cause}"):
        tool(function, name="work").bind(Providers(dependencies))


@pytest.mark.parametrize("kind", [litestar.Request, litestar.Request[int, int, dict], fastapi.Request])
def test_a_request_parameter_points_to_the_context(kind):
    def handler(request): ...

    handler.__annotations__["request"] = kind
    with pytest.raises(ConfigurationError, match=r"ctx\.request"):
        tool(handler)


async def test_litestar_providers_work_and_keep_their_cache():
    numbers, log = count(), []

    def session(settings):
        yield settings
        log.append("closed")

    @tool
    def work(session: NamedDependency[int], ticket: int):
        return session, ticket

    dependencies = {
        "settings": Provide(lambda: next(numbers), use_cache=True, sync_to_thread=False),
        "ticket": Provide(lambda: next(numbers), sync_to_thread=True),
        "session": Provide(session),
    }
    bound = work.bind(Providers(dependencies))
    assert [await bound.execute({}) for _ in "12"] == [(0, 1), (0, 2)]
    assert log == ["closed"] * 2


@pytest.mark.parametrize("make_container", [dishka.make_container, dishka.make_async_container])
async def test_dishka_opens_one_request_scope_per_call(make_container):
    closed = []

    class Services(dishka.Provider):
        context = dishka.from_context(ToolContext, scope=dishka.Scope.REQUEST)

        @dishka.provide(scope=dishka.Scope.REQUEST)
        def database(self, context: ToolContext) -> Iterator[Database]:
            yield Database()
            closed.append(context.call_id)

    @tool
    async def work(db: FromDishka[Database], same: Annotated[Database, Inject()]):
        assert db is same
        return db

    bound = work.bind(Providers(container=make_container(Services())))
    first, second = [await bound.execute({}, ToolContext(call_id=call)) for call in "ab"]
    assert first is not second
    assert closed == ["a", "b"]
    with pytest.raises(ConfigurationError, match="The container does not provide it"):
        work.bind(Providers(container=make_container(dishka.Provider())))


def test_declaring_tools_imports_no_framework():
    names = "{'fastapi', 'litestar', 'dishka', 'mcp', 'jsonschema'}"
    declare = "from perdure.tools import tool; tool(lambda a: 0, name='t').check()"
    code = f"import sys; {declare}; print({names} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
