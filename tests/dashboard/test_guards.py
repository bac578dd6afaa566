import asyncio
import os
import signal
import subprocess
import sys

import httpx
import pytest
from psycopg.conninfo import conninfo_to_dict

import dtpg
from dtpg.dashboard import create_app, guards, serve
from tests.dashboard.conftest import PAGES, Visitor
from tests.support.postgres import ordinary_role

TOKEN = "a long token, with ø"
WRITES = (
    "/instances",
    "/instance",
    "/entities",
    "/entity",
    "/schedules",
    "/limits",
    "/dead-letters",
)
START = {"action": "start", "name": "order"}


def test_without_a_token_only_a_loopback_host_is_answered(visitor):
    for host in ("localhost", "LOCALHOST:1", "127.0.0.1:8082", "[::1]:8082"):
        assert visitor.get("/", headers={"Host": host}).status_code == 200, host
    for host in ("shop.example", "localhost.example:8082", "127.0.0.1.example", "[", "0.0.0.0"):
        for path in ("/", "/metrics", "/instances"):
            response = visitor.get(path, headers={"Host": host})
            assert (response.status_code, "DTPG_DASHBOARD_TOKEN" in response.text) == (403, True)


def test_without_a_token_what_a_proxy_passes_on_is_refused(visitor):
    assert visitor.get("/", headers={"X-Forwarded-For": "127.0.0.1"}).status_code == 403


def test_without_a_token_another_machine_is_refused_whatever_host_it_names(url):
    async def status():
        in_process = httpx.ASGITransport(create_app(url), client=("192.0.2.1", 1))
        async with httpx.AsyncClient(transport=in_process) as client:
            return (await client.get("http://localhost/")).status_code

    assert asyncio.run(status()) == 403


def test_a_write_from_another_site_changes_nothing(hub, visitor):
    for headers in (
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
        {"Origin": "https://shop.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
    ):
        for path in WRITES:
            assert visitor.post(path, data=START, headers=headers).status_code == 403
    assert visitor.get("/instances", params=START).status_code == 200
    assert hub.count("instances") == 0

    for headers in ({"Sec-Fetch-Site": "same-origin"}, {"Origin": str(visitor.base_url)}):
        assert visitor.post("/instances", data=START, headers=headers).status_code == 200
    assert hub.count("instances") == 2


def test_read_only_refuses_every_write_and_offers_none(hub, visit):
    visitor = visit(create_app(hub.url, read_only=True))
    hub.start("order", instance_id="a")
    hub.client.set_limit("activity", "ship", concurrency=1)
    hub.client.create_schedule("nightly", "order", cron="@daily")
    for path in WRITES:
        assert visitor.post(path, data=START).status_code == 403
    for path in (*PAGES, "/instance?id=a", "/entity?id=@a@b"):
        assert 'method="post"' not in visitor.page(path)
    assert hub.count("instances") == 1


def test_with_a_token_nothing_is_shown_or_done_without_it(hub, visit, monkeypatch):
    monkeypatch.setenv("DTPG_DASHBOARD_TOKEN", TOKEN)
    visitor = visit(create_app(hub.url))
    for path in (*PAGES, "/metrics", "/payload", "/instance?id=a"):
        assert visitor.get(path).status_code == 401
    for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer"}):
        assert visitor.post("/instances", data=START, headers=headers).status_code == 401
    assert "not the token" in visitor.post("/", data={"token": "wrong"}).text
    assert (hub.count("instances"), len(visitor.cookies)) == (0, 0)

    scraper = {"Authorization": f"Bearer {TOKEN}".encode(), "Host": "shop.example"}
    assert "dtpg_up 1" in visitor.get("/metrics", headers=scraper).text


def test_signing_in_keeps_the_link_and_gives_a_cookie_that_expires(hub, visit, monkeypatch):
    visitor = visit(create_app(hub.url, token=TOKEN, read_only=True))
    hub.start("order", instance_id="a")
    response = visitor.post("/instance?id=a", data={"token": f" {TOKEN}\n"})
    assert (response.status_code, response.url.raw_path) == (200, b"/instance?id=a")
    cookie = response.history[0].headers["set-cookie"]
    assert "HttpOnly" in cookie
    assert "SameSite=lax" in cookie
    assert "long token" not in cookie + response.text

    [(name, value)] = visitor.cookies.items()
    visitor.cookies.clear()
    assert visitor.get("/", headers={"Cookie": f"{name}=9{value}"}).status_code == 401
    monkeypatch.setattr(guards, "SESSION_SECONDS", -1)
    signed_in = visitor.post("/", data={"token": TOKEN}, follow_redirects=False)
    expired = signed_in.headers["set-cookie"].partition(";")[0]
    assert visitor.get("/", headers={"Cookie": expired}).status_code == 401


def test_listening_beyond_loopback_needs_a_token(url, closed_port):
    for host in ("0.0.0.0", ""):
        with pytest.raises(dtpg.ConfigurationError, match="DTPG_DASHBOARD_TOKEN"):
            serve(url, host=host, port=closed_port)
    with pytest.raises(dtpg.ConfigurationError, match="token is empty"):
        serve(url, host="0.0.0.0", port=closed_port, token=" ")


def test_a_taken_port_is_named(url, closed_port):
    with pytest.raises(dtpg.ConfigurationError, match=f"port {closed_port}"):
        serve(url, port=closed_port)


def test_serve_prints_its_loopback_address_and_ends_on_a_signal(url):
    command = [sys.executable, "-c", "import dtpg.dashboard as d; d.serve(port=0)"]
    environment = os.environ | {"DATABASE_URL": url}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            address = process.stdout.readline().split()[-1]
            assert address.startswith("http://127.0.0.1:")
            with Visitor(address) as visitor:
                assert "No routes yet" in visitor.page("/")
        finally:
            process.terminate()
        assert process.wait(10) in (0, -signal.SIGTERM)


def test_every_answer_forbids_foreign_and_inline_content(visitor):
    refused = visitor.get("/", headers={"Host": "shop.example"})
    others = ("/metrics", "/instance?id=none", "/nothing", "/static/icon.svg")
    for response in (refused, *map(visitor.get, (*PAGES, *others))):
        policy = response.headers["content-security-policy"]
        assert policy.startswith("default-src 'none'")
        assert "frame-ancestors 'none'" in policy
        assert "unsafe" not in policy
        assert response.headers["x-content-type-options"] == "nosniff"


def test_no_password_reaches_a_page_or_the_log(visit, closed_port, caplog):
    visitor = visit(create_app(f"postgresql://shop:hunter2@127.0.0.1:{closed_port}/shop"))
    page, metrics = visitor.get("/"), visitor.page("/metrics")
    assert page.status_code == 503
    assert f"Cannot reach PostgreSQL at 127.0.0.1:{closed_port}" in page.text
    assert [line for line in metrics.splitlines() if line[0] != "#"] == ["dtpg_up 0.0"]
    assert "Cannot reach" in caplog.text
    assert "hunter2" not in page.text + metrics + caplog.text


def test_a_monitor_role_sees_every_page_and_changes_nothing(direct_url, hub, visit):
    hub.start("order", instance_id="a")
    with ordinary_role(direct_url) as (role, role_url):
        hub.rows("select dtpg.grant_access(%s, 'monitor')", role)
        visitor = visit(create_app(role_url))
        password = conninfo_to_dict(role_url)["password"]
        for path in (*PAGES, "/instance?id=a", "/entity?id=@a@b", "/payload?id=a&part=input"):
            assert password not in visitor.page(path)
        assert "dtpg_up 1" in visitor.page("/metrics")
        assert visitor.post("/instances", data=START).status_code == 403


def test_it_works_mounted_under_a_prefix_and_without_its_lifespan(mounted, visit):
    visitor = visit(mounted("/ops/dtpg", token=TOKEN))
    assert visitor.get("/ops/dtpg/static/dashboard.css").status_code == 200
    assert visitor.get("/ops/dtpg/metrics").status_code == 401
    signed_in = visitor.post("/ops/dtpg/", data={"token": TOKEN})
    assert "Path=/ops/dtpg;" in signed_in.history[0].headers["set-cookie"]
    assert "Routing map" in visitor.page("/ops/dtpg")
    started = visitor.post("/ops/dtpg/instances", data=START)
    assert (started.status_code, started.url.path) == (200, "/ops/dtpg/instance")
