"""The console in real Chromium."""

import signal

from playwright.async_api import expect

from tests.support.browser import chromium, sign_in

MARKUP = "<img src=x onerror=alert(1)>\"'></td><script>alert(2)</script>{{7*7}}"


async def test_an_operator_signs_in_filters_opens_a_call_and_watches_the_tail(home, tmp_path):
    proxy = await home.serve_stdio()
    alice, admin = await proxy.client(path="/mcp?session=run-1"), await home.token("ops", "--scope", "admin")
    await alice.tools()
    await alice.call("store_memory", text="Ada prefers tabs")
    wanted = await alice.call("echo", text="12 Rue Haute", password="hunter2")
    async with chromium() as page:
        await sign_in(page, f"{proxy.base}/ui/calls?upstream=main", "wrong")
        await expect(page.get_by_role("alert")).to_contain_text("unknown, expired or revoked")
        await page.get_by_label("Token").fill(f" Bearer {admin} ")
        await page.keyboard.press("Enter")
        await expect(page.locator("tbody th")).to_have_text(["echo"])

        await page.get_by_role("link", name="Clear").click()
        await expect(page.locator("tbody th")).to_have_text(["echo", "store_memory"])
        await page.wait_for_load_state()
        await page.keyboard.type("/rue haute\n")
        await expect(page.get_by_text("1 call matches")).to_be_visible()
        assert page.url == f"{proxy.base}/ui/calls?q=rue+haute"

        await page.get_by_role("link", name="echo").click()
        await expect(page.locator(".frame").first).to_contain_text('"password": "[masked]"')
        await expect(page.locator(".steps")).to_contain_text("store_memory")
        async with page.expect_download() as receipt:
            await page.get_by_role("link", name="Download the receipt").click()
        await (await receipt.value).save_as(tmp_path / "receipt")
        key = (await home.run("key", "show")).out
        assert wanted.call_id in (await home.run("verify", tmp_path / "receipt", "--key", key)).out
        await page.get_by_role("button", name="Reveal credentials").click()
        await expect(page.locator(".frame").first).to_contain_text("hunter2")
        await page.get_by_role("link", name="Session timeline").click()
        await expect(page.locator(".steps li b")).to_have_text(["store_memory", "echo"])

        await page.goto(f"{proxy.base}/ui/calls?tool=echo")
        await page.get_by_role("link", name="Live tail").click()
        await page.wait_for_load_state()
        await alice.call("about")
        await alice.call("echo", text="later")
        await expect(page.locator("tbody th")).to_have_text(["echo", "echo"], timeout=20_000)

        await page.get_by_role("button", name="Sign out").click()
        await expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
        await sign_in(page, f"{proxy.base}/ui/calls?live=1", admin)
        await home.run("token", "revoke", home.leaves("token")[-1]["token"])
        await expect(page.get_by_role("heading", name="Sign in")).to_be_visible(timeout=20_000)
    assert [leaf["of"] for leaf in home.leaves("reveal")] == [wanted.call_id]


async def test_markup_stays_text_on_every_page_and_none_is_wider_than_a_phone(home):
    proxy = await home.serve_stdio()
    token = await home.token(MARKUP, "--name", MARKUP)
    caller = await proxy.client(token=token)
    caller.headers |= {"X-Audit-Session": MARKUP}
    await caller.tools()
    await caller.call("add_tool", name=MARKUP)
    await caller.tools()
    await caller.call("store_memory", text=MARKUP, topic=MARKUP)
    await caller.call("remember_fact", subject=MARKUP, predicate="says", value=MARKUP, source=MARKUP)
    await caller.call(MARKUP, text=MARKUP + "\u202e" + "x" * 500)

    async with chromium(viewport={"width": 360, "height": 700}, color_scheme="dark") as page:

        async def check():
            await page.wait_for_load_state()
            assert MARKUP in await page.locator("main").text_content(), page.url
            assert await page.locator("main img, main script").count() == 0
            assert await page.evaluate("document.documentElement.scrollWidth") <= 360, page.url

        async def follow(name):
            async with page.expect_navigation():
                await page.get_by_role("link", name=name, exact=True).first.click()
            await check()

        await sign_in(page, f"{proxy.base}/ui", await home.token("ops", "--scope", "admin"))
        await check()
        for name in ("Tools", "Tokens", "Memory", MARKUP, "History", "Calls", MARKUP):
            await follow(name)
        assert "\\u202e" in await page.locator(".frame").first.text_content()
        await follow("Session timeline")
        await follow("List its calls")
        await page.get_by_role("searchbox").fill(MARKUP)
        async with page.expect_navigation():
            await page.keyboard.press("Enter")
        await check()
        await expect(page.get_by_role("searchbox")).to_have_value(MARKUP)


async def test_one_tenant_cannot_open_anothers_call(home):
    proxy = await home.serve_stdio()
    own, theirs = [await (await proxy.client(name)).call("echo", text=f"{name}'s") for name in ("alice", "bob")]
    async with chromium() as page:
        await sign_in(page, f"{proxy.base}/ui/calls/{own.call_id}", await home.token("alice", "--scope", "audit"))
        await expect(page.locator(".frame").first).to_contain_text("alice's")
        assert (await page.goto(f"{proxy.base}/ui/calls/{theirs.call_id}")).status == 404
        assert "bob" not in await page.content()


async def test_the_link_that_demo_leaves_signs_in_and_is_in_no_request(home):
    demo = await home.spawn("demo", "--ui")
    while "#key=" not in (link := (await demo.stdout.readline()).decode()):
        assert link
    async with chromium() as page:
        urls = []
        page.on("request", lambda sent: urls.append(sent.url))
        await page.goto(link.strip())
        await expect(page.locator(".ranking").first).to_contain_text("refund_order")
        await page.get_by_role("link", name="Memory", exact=True).first.click()
        await page.get_by_role("link", name="alice").click()
        await page.get_by_role("searchbox").fill("refunds")
        await page.keyboard.press("Enter")
        await expect(page.locator(".entries")).to_contain_text("score")
        assert not any("mcpa_" in url for url in [page.url, *urls])
    demo.send_signal(signal.SIGINT)
    assert await demo.wait() == 0
