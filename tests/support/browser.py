"""Real Chromium. A page's error, or a request that leaves loopback, fails the test."""

from contextlib import asynccontextmanager

from playwright.async_api import async_playwright

from tests.support.tools import program

_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@asynccontextmanager
async def chromium(**options):
    path, faults = program("chromium", "install Debian's chromium"), []
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=path, args=_QUIET)
        page = await (await browser.new_context(**options)).new_page()
        page.set_default_timeout(20_000)
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.on("console", lambda said: "Content Security Policy" in said.text and faults.append(said.text))
        page.on("request", lambda sent: sent.url.startswith("http://127.0.0.1:") or faults.append(sent.url))
        yield page
        await browser.close()
    assert faults == []


async def sign_in(page, url, token):
    await page.goto(url)
    await page.get_by_label("Token").fill(token)
    async with page.expect_navigation():
        await page.keyboard.press("Enter")
