import asyncio
import re

import uvicorn
from console_kit import IN_BROWSER
from playwright.async_api import expect
from starlette.applications import Starlette
from starlette.routing import Mount
from support.kit import until

from perdure import ChatMessage, FinalStep, Memory, Principal, TaskStep
from perdure.server import create_app

pytestmark = IN_BROWSER

LONG_ID = 2**53 + 1  # JavaScript would round it.


async def test_calls_are_approved_edited_and_denied_in_the_chat_and_in_the_inbox(console, effects):
    page = console.page
    await console.say(f"refund {LONG_ID} 22 33")
    await console.status_is("Needs approval")
    cards = page.get_by_role("article")
    await expect(cards).to_have_count(3)
    await cards.filter(has_text=str(LONG_ID)).get_by_role("button", name="Approve").click()
    await effects.seen(f"refund {LONG_ID}")

    await page.get_by_role("link", name="Approvals 2").click()
    await expect(page.get_by_role("heading", name="Approvals")).to_be_focused()
    await cards.filter(has_text='"order": 22').get_by_role("button", name="Edit").click()
    for text, complaint in {"{": "not JSON", '{"order": "many"}': "order"}.items():
        await page.get_by_label("Arguments").fill(text)
        await console.button("Approve with edits").click()
        await expect(cards.get_by_role("alert")).to_contain_text(complaint)
    await page.get_by_label("Arguments").fill('{"order": 23}')
    await console.button("Approve with edits").click()
    console.excuse("400")
    await expect(cards).to_have_count(1)
    await console.button("Deny").click()
    await page.keyboard.type("Too late\n")
    await expect(page.get_by_text("Nothing is waiting")).to_be_visible()

    await page.go_back()
    await expect(console.replies).to_have_text(["Result: The call was denied: Too late"])
    await console.call("refund").nth(1).locator("summary").click()
    await expect(console.call("refund").nth(1)).to_contain_text(re.compile('instead.*"order": 23', re.S))
    assert effects.lines() == [f"refund {LONG_ID}", "refund 23"]


async def test_with_keys_the_console_asks_for_one_and_keeps_it_for_the_tab_only(visit, host, stack):
    ann = Principal("acme", "ann")
    console = await visit(await host(api_keys={"key-of-ann": ann}))
    page = console.page
    await page.get_by_label("API key").fill("wrong")
    await page.keyboard.press("Enter")
    await expect(page.get_by_text("did not accept")).to_be_visible()
    await page.keyboard.type("key-of-ann\n")
    await console.say("hello")
    await expect(console.replies).to_have_text(["echo hello"])
    await page.reload()
    await expect(console.replies).to_have_text(["echo hello"])
    assert len(await stack.sessions(principal=ann)) == 1
    assert "key-of-ann" not in str([await page.context.storage_state(), console.requests])
    await console.button("Forget the key").click()
    await expect(page.get_by_label("API key")).to_be_visible()
    console.excuse("401")


async def test_on_a_phone_and_under_a_prefix_long_sessions_and_lists_come_in_pages(visit, stack):
    steps = [
        step
        for turn in map(str, range(40))
        for step in (
            TaskStep(turn_id=turn, task=f"question {turn}"),
            FinalStep(turn_id=turn, model_message=ChatMessage("assistant", f"{'x' * 200} answer {turn}")),
        )
    ]
    await stack.session("shop", id="a/b #1", memory=Memory(steps=steps)).info()
    for _ in range(30):
        await stack.session("shop", memory=Memory(steps=steps[2:4])).info()
    app = Starlette(routes=[Mount("/ai", create_app(stack))])
    server = uvicorn.Server(
        uvicorn.Config(app, port=0, log_config=None, ws="none", timeout_graceful_shutdown=1)
    )
    running = asyncio.create_task(server.serve())
    try:
        await until(lambda: server.started)
        url = f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}/ai"
        console = await visit(url, viewport={"width": 375, "height": 700}, is_mobile=True, has_touch=True)
        await console.button("Menu").tap()
        await expect(console.sessions).to_have_count(30)
        await console.button("Show more").tap()
        await console.sessions.filter(has_text="question 0").tap()
        await expect(console.sessions).to_have_count(0)
        await expect(console.page.get_by_text("answer 39")).to_be_in_viewport()
        await console.input.fill("hello")
        await console.button("Send").tap()
        await expect(console.replies.get_by_text("echo hello")).to_be_in_viewport()
        assert await console.page.locator(".scroller").evaluate("box => box.scrollWidth") <= 375
        assert await console.messages.count() < 40
        await console.button("Show earlier").tap()
        await expect(console.messages).to_have_count(41)
        await console.page.goto("about:blank")
    finally:
        server.should_exit = True
        await running
