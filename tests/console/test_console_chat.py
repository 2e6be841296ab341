import re

from console_agents import MARKUP
from console_kit import IN_BROWSER
from playwright.async_api import expect

from perdure.server import create_app, serving

pytestmark = IN_BROWSER


async def test_a_chat_shows_markdown_reasoning_and_usage_and_can_be_forked_and_deleted(console, stack):
    page = console.page
    await console.say("document")
    await expect(page.locator(".usage")).to_have_text("42 tokens")
    await console.status_is("Idle")
    answer = console.replies
    await expect(answer.get_by_role("heading")).to_have_text("Plan")
    await expect(answer.locator("p").first).to_have_text("Some bold, a < b & a link, and a later one.")
    await expect(answer.get_by_role("link", name="later one")).to_have_attribute(
        "rel", re.compile("noopener")
    )
    await expect(answer.locator("ol > li > ul")).to_have_text("nested")
    await expect(answer.get_by_role("cell")).to_have_text(["Teapot", "40"])
    assert await answer.locator("pre").text_content() == "one = 1\n\ntwo = 2"
    await expect(page.get_by_text("Let me think.")).to_be_hidden()
    await page.get_by_text("Reasoning", exact=True).click()
    await expect(page.get_by_text("Let me think.")).to_be_visible()
    await expect(page.get_by_role("link", name="Temporal")).to_have_attribute(
        "href", re.compile(f"^http://temporal.test/namespaces/.+/workflows/.*{console.session_id}")
    )

    await console.say("again")
    await expect(page.locator(".usage")).to_have_text("84 tokens")
    await expect(page.locator("#announcer")).to_have_text("echo again")
    original = console.session_id
    await console.button("Fork from here").first.click()
    await expect(console.sessions).to_have_count(2)
    await expect(console.messages).to_have_text(["document"])
    await console.button("Delete").click()
    await page.get_by_role("dialog").get_by_role("button", name="Delete").click()
    await expect(console.sessions).to_have_count(1)
    assert [session.id for session in await stack.sessions()] == [original]


async def test_no_text_is_lost_or_doubled_by_a_reload_a_server_restart_or_a_retry(visit, stack, effects):
    """Each check is made in mid-stream, since the finished step would repair a fault."""
    async with serving(create_app(stack), port=0) as url:
        console = await visit(url)
        await console.say("hold one two three four")
        await expect(console.replies).to_have_text(["one"])
        effects.open("one")
        await expect(console.replies).to_have_text(["one two"])
        await console.page.reload()
        await expect(console.replies).to_have_text(["one two"])
    await expect(console.page.get_by_text("Reconnecting")).to_be_visible()
    effects.open("two")
    async with serving(create_app(stack), port=int(url.rpartition(":")[2])):
        await expect(console.replies).to_have_text(["one two three"])
        await expect(console.page.get_by_text("Reconnecting")).to_be_hidden()
        effects.open("three")
        await expect(console.replies).to_have_text(["one two three four"])
        effects.open("four")
        await console.status_is("Idle")

        await console.say("flaky")
        await expect(console.replies).to_have_text(["one two three four end", "wrong words"])
        effects.open("fail")
        await expect(console.replies).to_have_text(["one two three four end", "right words"])
        await console.page.goto("about:blank")
    console.excuse("net::ERR_")


async def test_a_turn_can_be_stopped_resumed_and_steered_while_other_messages_queue(console, effects):
    page = console.page
    await console.say("hold wait")
    await expect(console.replies).to_have_text(["wait"])
    await console.button("Stop").click()
    await console.status_is("Stopped")
    await expect(page.get_by_text("Cut short")).to_be_visible()
    effects.open("wait")
    await console.button("Resume").click()
    await expect(console.replies).to_have_text(["wait", "wait end"])
    await console.status_is("Idle")

    await console.say("scan")
    await expect(console.call("scan")).to_contain_text("Shelf 1 of 2")
    await console.say("later")
    await expect(console.queued).to_have_text(["later"])
    await console.say("instead", "Control+Enter")
    await expect(console.queued).to_have_text(["later", "instead"])
    await page.reload()
    await expect(console.queued).to_have_text(["later", "instead"])
    await expect(console.call("scan").get_by_role("progressbar")).to_have_js_property("value", 0.5)
    await console.button("Stop").click()
    await console.status_is("Stopping")
    effects.open("scanned")
    await console.button("Resume").click()
    await expect(console.replies).to_have_text(["wait", "wait end", "echo instead", "echo later"])
    await expect(console.messages).to_have_text(["hold wait", "scan", "instead", "later"])
    await expect(console.queued).to_have_count(0)
    await expect(page.get_by_text("Steered the turn")).to_have_count(1)
    await expect(page.get_by_text("Cut short")).to_have_count(1)


async def test_failures_sub_agents_and_handoffs_look_the_same_live_and_after_a_reload(console, effects):
    page = console.page

    async def check_twice(locator, text):
        await expect(locator).to_contain_text(text)
        await page.reload()
        await expect(locator).to_contain_text(text)

    await console.say("fail")
    await check_twice(page.locator(".failure"), "ModelAuthErrorThe provider refused the key.")
    await console.button("Resume").click()
    await expect(console.replies).to_have_text(["echo fail"])
    await expect(page.locator(".failure")).to_have_count(0)

    await console.say("delegate")
    nested = console.call("finder").locator(".call")
    await check_twice(nested, "Shelf 1 of 2")
    effects.open("scanned")
    await expect(nested).to_contain_text("Done")
    await console.status_is("Idle")
    await page.reload()
    for name in ("finder", "crash"):
        await console.call(name).locator("> summary").press("Enter")
    await expect(nested).to_contain_text("Done")
    await expect(console.call("crash")).to_contain_text(re.compile("Failed.*the till is jammed"))

    await page.get_by_role("link", name="New chat").click()
    await page.get_by_role("radio", name="desk").check()
    await console.say("transfer")
    await check_twice(page.locator(".handoff"), "desk handed over to billing: It is about money.")


async def test_markup_from_a_model_or_a_tool_stays_text_and_a_huge_result_is_shown_in_parts(console):
    page = console.page
    await console.say(f"repeat {MARKUP}")
    await expect(console.replies).to_have_text([f"Result: {MARKUP}"])
    await console.call("repeat").locator("summary").click()
    await expect(console.call("repeat").locator("pre").last).to_have_text(MARKUP)

    links = "[a](javascript:void(0)) [b](/health) ![c](https://example.com/c.png) <ann@example.com>"
    await console.say(f"say {MARKUP}\n\n{links}")
    await expect(console.replies.nth(1)).to_have_text(f"{MARKUP}a b Image: c ann@example.com")
    addresses = await console.replies.locator("a").evaluate_all("links => links.map(link => link.href)")
    assert addresses == ["https://example.com/c.png", "mailto:ann@example.com"]
    await expect(page.locator("main :is(script, img)")).to_have_count(0)
    assert await page.evaluate("() => window.ran") is None

    await console.say("flood")
    await expect(console.replies).to_have_count(3)
    flood = console.call("repeat").last
    await flood.locator("summary").click()
    await flood.get_by_role("button", name="Show more").click()
    await expect(flood.locator(".clipped")).to_contain_text("120,000 of 5,000,000 characters")
    async with page.expect_download() as download:
        await flood.get_by_role("button", name="Download").click()
    assert (await (await download.value).path()).read_text() == "0123456789" * 500_000
