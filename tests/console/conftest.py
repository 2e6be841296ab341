import shutil
from contextlib import AsyncExitStack
from functools import partial

import pytest
import pytest_asyncio
from console_agents import desk, shop
from console_kit import Console
from playwright.async_api import async_playwright
from support.services import NotInstalled

from perdure.server import create_app, serving

CHROMIUMS = ("chromium", "chromium-browser", "google-chrome")

# Starting Chromium is dear, so the tests share one, and with it an event loop.
fixture = partial(pytest_asyncio.fixture, loop_scope="session")


@pytest.fixture(autouse=True)
def settings(monkeypatch, effects):
    monkeypatch.setenv("EFFECTS", str(effects.folder))
    monkeypatch.delenv("PERDURE_API_KEYS", raising=False)


@fixture(scope="session")
async def browser():
    if not (program := next(filter(None, map(shutil.which, CHROMIUMS)), None)):
        NotInstalled(f"The console's tests need one of {', '.join(CHROMIUMS)} on PATH.").skip_unless_ci()
    async with (
        async_playwright() as playwright,
        await playwright.chromium.launch(executable_path=program, args=["--disable-gpu"]) as launched,
    ):
        yield launched


@fixture
async def stack(perdure_local):
    async with perdure_local(shop, desk, drain_seconds=1) as client:
        yield client


@fixture
async def host(stack):
    """`url = await host()` serves the console until the test ends."""
    async with AsyncExitStack() as exits:
        yield lambda **options: exits.enter_async_context(serving(create_app(stack, **options), port=0))


@fixture
async def visit(browser, host):
    """`console = await visit(url)` opens a tab. It must log no error, and ask nothing of other origins."""
    tabs = []

    async def open_tab(url, **options):
        options.setdefault("viewport", {"width": 800, "height": 500})
        page = await browser.new_page(reduced_motion="reduce", **options)
        page.set_default_timeout(60_000)
        tabs.append((console := Console(page), url.partition("#")[0].rstrip("/")))
        await page.goto(url)
        return console

    yield open_tab
    for console, base in tabs:
        await console.page.close()
        assert console.errors == []
        assert [url for url in console.requests if url != base and not url.startswith(f"{base}/")] == []


@fixture
async def console(visit, host):
    """A new chat with the shop."""
    opened = await visit(await host(temporal_ui="http://temporal.test"))
    await opened.page.get_by_role("radio", name="shop").check()
    return opened
