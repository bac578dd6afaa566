"""In real Chromium. Any script error or breach of the content security policy fails a test."""

import shutil
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect, sync_playwright
from starlette.applications import Starlette
from starlette.responses import HTMLResponse
from starlette.routing import Route

import dtpg
from dtpg.dashboard import create_app
from tests.dashboard.conftest import PAGES, served
from tests.support import unavailable

expect.set_options(timeout=20_000)


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
    if program is None:
        unavailable("Chromium is not on PATH: install the package chromium")
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=program)
        yield launched
        launched.close()


@pytest.fixture
def address(mounted):
    """Under a prefix, where a wrong link shows."""
    with served(mounted("/ops")) as root:
        yield f"{root}/ops"


@pytest.fixture
def page(browser):
    problems = []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", problems.append)
        page.on("console", lambda m: "Content Security" in m.text and problems.append(m.text))
        page.on("request", lambda r: "//127.0.0.1:" in r.url or problems.append(r.url))
        yield page
    assert problems == []


def test_an_order_is_started_answered_and_seen_to_end(hub, address, page):
    async def approval(ctx, _):
        return await ctx.wait_for_external_event("approved")

    hub.serve(approval)
    page.goto(address)
    page.get_by_role("link", name="Instances", exact=True).click()
    page.get_by_role("button", name="Start").click()
    dialog = page.locator(":popover-open")
    dialog.get_by_label("Orchestration").fill("approval")
    dialog.get_by_label("Input").fill("tea")
    dialog.get_by_role("button", name="Start").click()
    expect(dialog.get_by_role("alert")).to_contain_text("needs double quotes")
    expect(dialog.get_by_label("Orchestration")).to_have_value("approval")
    dialog.get_by_label("Input").fill('"tea"')
    dialog.get_by_role("button", name="Start").click()

    expect(page.locator("#input pre")).to_have_text('"tea"')
    page.get_by_role("button", name="Raise event").click()
    dialog.get_by_label("Event").fill("approved")
    dialog.get_by_label("Data").fill("42")
    dialog.get_by_role("button", name="Raise event").click()
    expect(page.locator("#output pre")).to_have_text("42")
    expect(page.get_by_role("button", name="Purge")).to_be_visible()
    assert "done" not in page.url


def test_a_page_updates_itself_and_keeps_what_is_being_typed(hub, address, page):
    page.goto(address)
    page.get_by_label("Filter by name").fill("half a wo")
    hub.start("misspelled")
    expect(page.locator("tr.unhosted")).to_contain_text("misspelled")
    expect(page.locator("nav .alarm")).to_have_text("1")
    expect(page.get_by_label("Filter by name")).to_have_value("half a wo")
    expect(page.get_by_label("Filter by name")).to_be_focused()

    page.context.set_offline(True)
    expect(page.locator("#offline")).to_contain_text("out of date")


def test_users_text_stays_text_on_every_page(hub, address, page):
    text = """"'></pre></title><img id=bad src=x>{{7*7}}/../?#&%"""

    def fail(ctx, _):
        raise ValueError(text)

    async def order(ctx, _):
        ctx.set_custom_status(text)
        ctx.send_event(f"missing {text}", text, data=text)
        await ctx.call_entity(dtpg.EntityInstanceId(text, text), text, text)
        await ctx.wait_for_external_event(text)
        await ctx.call_activity(text, input=text)

    worker = dtpg.Worker(name=text)
    worker.add_orchestrator(order, name=text)
    worker.add_activity(fail, name=text)
    worker.add_entity(lambda ctx, value: ctx.set_state(value), name=text)
    hub.host(worker)
    hub.start(text, text, instance_id=text, version=text, tags={text: text})
    hub.client.raise_orchestration_event(text, text, data=text)
    hub.client.create_schedule(text, text, cron="@yearly")
    hub.client.set_limit("activity", text, concurrency=5)
    hub.wait(text)

    for path in (
        *PAGES,
        f"/instances?{urlencode({'q': text, 'name': text, 'version': text})}",
        f"/instance?{urlencode({'id': text})}",
        f"/instance?{urlencode({'id': f'missing {text}'})}",
        f"/entity?{urlencode({'id': f'@{text}@{text}'})}",
    ):
        page.goto(address + path)
        assert "<img id=bad" in page.locator("main").inner_text(), path
        assert page.locator("main img, #bad").count() == 0, path

    page.goto(f"{address}/schedules")
    page.get_by_role("button", name="Delete").click()
    page.locator(":popover-open").get_by_role("button", name="Delete").click()
    expect(page.locator("main")).to_contain_text("No schedules yet")


def test_the_theme_follows_the_system_until_it_is_chosen(address, page):
    def is_dark():
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        return int(colour.removeprefix("rgb(").partition(",")[0]) < 128

    page.goto(address)
    assert not is_dark()
    page.emulate_media(color_scheme="dark")
    assert is_dark()
    page.get_by_role("button", name="Switch between").click()
    page.reload()
    assert not is_dark()


def test_a_form_on_another_port_starts_nothing(hub, address, page):
    form = HTMLResponse(
        f'<form method="post" action="{address}/instances"><input name="name" value="order">'
        '<button name="action" value="start">Go</button></form>'
    )
    with served(Starlette(routes=[Route("/", lambda _: form)])) as elsewhere:
        page.goto(elsewhere)
        page.get_by_role("button").click()
        expect(page.locator("body")).to_contain_text("another site")
    assert hub.count("instances") == 0


def test_signing_in_and_acting_need_no_script(hub, browser):
    hub.start("order", instance_id="a")
    with (
        served(create_app(hub.url, token="open sesame")) as address,
        browser.new_context(java_script_enabled=False) as context,
    ):
        page = context.new_page()
        page.goto(f"{address}/instance?id=a")
        page.get_by_label("Dashboard token").fill("open sesame")
        page.get_by_role("button", name="Sign in").click()
        page.get_by_role("button", name="Terminate").click()
        page.locator("#dialog-terminate").get_by_role("button", name="Terminate").click()
        expect(page.locator("h1")).to_contain_text("Terminated")
