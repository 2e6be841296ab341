"""The console as a user meets it."""

from urllib.parse import unquote

import pytest
from playwright.async_api import Page, expect

expect.set_options(timeout=60_000)

IN_BROWSER = [pytest.mark.asyncio(loop_scope="session"), pytest.mark.timeout(300)]


class Console:
    def __init__(self, page: Page):
        self.page = page
        self.errors, self.requests = [], []
        page.on("pageerror", lambda error: self.errors.append(str(error)))
        page.on("console", lambda line: line.type == "error" and self.errors.append(line.text))
        page.on("request", lambda request: self.requests.append(request.url))
        self.input = page.get_by_label("Message", exact=True)
        self.replies = page.locator(".reply:visible > .markdown")
        self.messages = page.locator(".entries .bubble")
        self.queued = page.locator(".queue .bubble")
        self.sessions = page.get_by_role("list", name="Sessions").get_by_role("link")

    @property
    def session_id(self):
        return unquote(self.page.url.rpartition("#/sessions/")[2])

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def call(self, name):
        return self.page.locator(f".call:has(> summary > .name:text-is('{name}'))")

    async def say(self, text, key="Enter"):
        await self.input.fill(text)
        await self.input.press(key)

    async def status_is(self, text):
        await expect(self.page.locator(".top-bar .status")).to_have_text(text)

    def excuse(self, cause):
        """Chromium logs every failed request as an error, also those that a test brings about."""
        self.errors[:] = [error for error in self.errors if cause not in error]
