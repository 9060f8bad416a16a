import asyncio
from http.client import HTTPConnection
from urllib.parse import quote

import aiohttp
import pytest
from beam_agent.handlers import history
from beam_agent.handlers.dashboard import formats, queries
from beam_agent.handlers.dashboard.server import serve

from beam_agent import Agent, Guardrails, Usage
from beam_agent.testing import FunctionModel, ScriptedModel, call
from tests.support.checks import add
from tests.support.stores import sql

from .conftest import HOSTILE, serving


def fetch(site, path="/", method="GET", **headers):
    connection = HTTPConnection(site.removeprefix("http://"))
    try:
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read().decode(), response.headers
    finally:
        connection.close()


def test_it_listens_on_loopback_and_only_reads(site):
    assert site.startswith("http://127.0.0.1:")
    assert [fetch(site, "/runs", method)[0] for method in ("POST", "PUT", "DELETE")] == [405] * 3
    assert "default-src 'none'" in fetch(site)[2]["Content-Security-Policy"]


def test_a_foreign_host_is_refused(site):
    ours = "localhost:9", "127.0.0.1", "[::1]:80", "LOCALHOST"
    foreign = "example.com", "127.0.0.1.example.com", "192.0.2.1", "", "a:b:c"
    assert [fetch(site, Host=host)[0] for host in ours] == [200] * 4
    assert [fetch(site, Host=host)[0] for host in foreign] == [403] * 5


@pytest.mark.parametrize(
    ("path", "status", "says"),
    [
        ("/?range=soon", 400, "range is a number and a unit"),
        ("/?range=0s", 400, "range is"),
        ("/runs?status=great", 400, "status is one of"),
        ("/runs?before=" + "9" * 30 + ":x", 400, "before is"),
        ("/runs?agent=a%00b", 400, "control characters"),
        ("/?" + quote(HOSTILE, safe="") + "=1", 400, "is no parameter"),
        ("/runs/gone", 404, "no such run"),
        ("/runs/%00", 404, "no such run"),
        ("/nowhere", 404, "no such page"),
        ("/?range=1s", 200, "Overview"),
        ("/?range=9999d", 200, "Failures by type"),
        ("/runs?agent=&status=&range=+1h", 200, "Older"),
        ("/runs?error=" + quote(HOSTILE), 200, "Nothing matches"),
        ("/?agent=articles", 200, "Only pipelines match"),
        ("/?agent=nobody", 200, "Nothing matches"),
        ("/?agent=" + quote(HOSTILE), 200, "verification_failed"),
    ],
)
def test_any_address_gets_a_page_or_a_clear_message(site, path, status, says):
    got, text, _ = fetch(site, path)
    assert got == status and says in text and "<img src=x" not in text


async def test_any_other_address_needs_a_token(sqlite_url):
    for host in "0.0.0.0", "", "::", "dashboard.example":
        with pytest.raises(ValueError, match="needs a token"):
            await serve(sqlite_url, host=host).__aenter__()


async def test_a_token_is_given_once_and_leaves_the_address(sqlite_url):
    history.attach(sqlite_url).detach()
    jar = aiohttp.CookieJar(unsafe=True)
    async with (
        serve(sqlite_url, token="sésame", allowed_hosts=["ops.example:443"]) as site,
        aiohttp.ClientSession(site, cookie_jar=jar) as http,
    ):

        async def status(path, **headers):
            async with http.get(path, headers=headers) as response:
                return response.status, str(response.url.relative())

        assert await status("/") == (401, "/")
        assert (await status("/?token=guess"))[0] == 401
        assert await status("/", Authorization="Bearer sésame", Host="ops.example") == (200, "/")
        assert await status("/runs?token=sésame&range=1h") == (200, "/runs?range=1h")
        assert await status("/steps") == (200, "/steps")


def test_a_database_that_goes_away_and_returns(relay):
    history.attach(relay.url).detach()
    with serving(relay.url) as site:
        relay.cut()
        status, text, _ = fetch(site)
        assert status == 503 and "out of reach" in text
        relay.up = True
        assert fetch(site)[0] == 200


def test_a_database_that_freezes_and_thaws(relay):
    history.attach(relay.url).detach()
    with serving(f"{relay.url}&timeout=1") as site:
        relay.freeze()
        assert fetch(site)[0] == 503
        relay.thaw()
        assert fetch(site)[0] == 200


async def test_lost_cancelled_and_overlong_runs_are_shown_for_what_they_are(
    sqlite_url, monkeypatch
):
    monkeypatch.setattr(queries, "MAX_ROWS", 10)
    stuck = Agent(FunctionModel(lambda _: asyncio.Event().wait()))
    looping = ScriptedModel([call("add", a=1, b=2)], usage=Usage(), repeat=True)
    with history.attach(sqlite_url):
        tasks = [asyncio.create_task(stuck.run("go")) for _ in range(2)]
        await Agent(looping, tools=[add], guardrails=Guardrails(max_iterations=20)).run("go")
        tasks[0].cancel()
        await asyncio.wait(tasks[:1])
    tasks[1].cancel()
    sql(sqlite_url, "UPDATE beam_agent_history SET seen_ms = 0")
    ids = dict(sql(sqlite_url, "SELECT status, run_id FROM beam_agent_history WHERE kind = 'run'"))
    with serving(sqlite_url) as site:
        assert "Nothing matches" in fetch(site, "/runs?status=running")[1]
        assert ids["running"] in fetch(site, "/runs?status=lost")[1]
        assert "end was never recorded" in fetch(site, f"/runs/{ids['running']}")[1]
        assert "status cancelled" in fetch(site, f"/runs/{ids['cancelled']}")[1]
        assert "more steps than one page" in fetch(site, f"/runs/{ids['failed']}")[1]
        assert "1 lost" in fetch(site)[1]


def test_figures_keep_their_size_and_unknown_is_no_zero():
    durations = [formats.duration(ms) for ms in (None, 0.0123, 999.6, 90_000, 600_000, 9e6)]
    assert durations == ["—", "0.0123 ms", "1 s", "90 s", "10 min", "2.5 h"]
    amounts = [formats.money(usd) for usd in (None, 0, 0.0000123, 0.5, 0.9999, 1234.5)]
    assert amounts == ["—", "$0.00", "$0.0000123", "$0.50", "$1.00", "$1,234.50"]
    assert [formats.short(n) for n in (2.5, 999_999, 1500)] == ["2.5", "1M", "1.5k"]
    assert formats.percent(1, 10**6) == "<0.1%"
