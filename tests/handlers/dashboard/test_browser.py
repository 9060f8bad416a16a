"""The pages as a person sees them, in Chromium."""

import re
import threading
from functools import partial
from queue import SimpleQueue

import pytest
from beam_agent.handlers import history
from playwright.sync_api import expect, sync_playwright

from beam_agent import Agent
from beam_agent._runtime import bridge as _bridge
from beam_agent.testing import call

from .conftest import HOSTILE, model, serving

expect.set_options(timeout=20_000)


@pytest.fixture(scope="module")
def browser(chromium):
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking"]
        yield playwright.chromium.launch(executable_path=chromium, args=quiet)


@pytest.fixture
def page(browser):
    """Any script error, blocked resource or request to another host fails the test."""
    faults = []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line))
        page.on("request", lambda r: r.url.startswith("http://127.0.0.1") or faults.append(r.url))
        yield page
    assert faults == []


def table(page, name):
    rows = page.get_by_role("table", name=name).locator("tbody tr")
    return rows.evaluate_all("rows => rows.map(r => [...r.cells].map(c => c.innerText.trim()))")


def tiles(page):
    lines = (text.strip().split("\n") for text in page.locator(".tile").all_inner_texts())
    return {label: rest for label, *rest in lines}


def test_the_overview_has_the_known_figures(page, site):
    page.goto(site)
    shown = tiles(page)
    assert shown["Runs"] == ["104", "102 ok"] and shown["Failed"] == ["2", "1.9% of runs"]
    assert shown["Tokens in"] == ["10,700", "1,070 out"] and shown["Cost"][0] == "$0.214"
    assert sorted(table(page, "Failures by type")) == [
        ["max_iterations_reached", "", "1"],
        ["verification_failed", "", "1"],
    ]
    assert table(page, "Rejections by guardrail") == [["max_iterations", "", "1"]]
    assert table(page, "Detached handlers")[0][:3] == [HOSTILE, "ZeroDivisionError", "1"]
    timed = ["timed", "100", "0", "50 s", "95 s", "99 s", "99 ms", "10,000", "1,000", "$0.20"]
    assert table(page, "Agents")[0] == timed

    page.get_by_role("link", name="timed").click()
    page.wait_for_url(re.compile("agent=timed"))
    assert tiles(page)["Duration p50"] == ["50 s", "p95 95 s · p99 99 s"]
    assert tiles(page)["Overhead p50"] == ["50 ms", "p95 95 ms · p99 99 ms"]
    chart = page.get_by_role("img", name="Runs over time")
    expect(chart.locator(".ok rect")).to_have_attribute("height", "100.00%")
    expect(chart.locator("title", has_text="ok: 100")).to_have_count(1)


def test_runs_are_paged_and_filtered(page, site):
    page.goto(f"{site}/runs?agent=timed")
    first = table(page, "Runs")
    page.get_by_role("link", name="Older").click()
    page.wait_for_url(re.compile("before="))
    assert [row[4] for row in first + table(page, "Runs")] == [f"{n} s" for n in range(100, 0, -1)]
    expect(page.get_by_role("link", name="Older")).to_have_count(0)

    page.get_by_label("Agent").select_option("")
    page.get_by_label("Status").select_option("failed")
    page.get_by_role("button", name="Apply").click()
    page.wait_for_url(re.compile("status=failed"))
    assert [(row[1], row[3]) for row in table(page, "Runs")] == [
        ("articles pipeline", "stage_failed"),
        (HOSTILE, "verification_failed"),
        ("boss", "max_iterations_reached"),
    ]


def test_the_keyboard_leads_from_a_failure_to_its_waterfall(page, site):
    def tab_to(selector):
        for _ in range(40):
            page.keyboard.press("Tab")
            if page.locator(f"{selector}:focus").count():
                with page.expect_navigation():
                    return page.keyboard.press("Enter")
        pytest.fail(f"{selector} can't be reached")

    page.goto(site)
    tab_to("a[href*=max_iterations_reached]")
    tab_to("tbody a")
    rows = table(page, "Waterfall")
    assert [row[0] for row in rows] == [
        *("run boss", "model large", "policy retried", "model large", "tool helper"),
        *("run helper", "model small", "verification"),
        *("model large", "tool add", "model large", "tool add", "compression", "model large"),
        "rejection max_iterations",
    ]
    assert (rows[1][3], rows[3][3]) == ("server_error", "100 in, 10 out · attempt 2")
    assert (rows[12][3], rows[14][3]) == ("7 → 4 messages", "4 against a limit of 4")
    depths = page.locator("tbody th").evaluate_all(
        "ths => ths.map(t => t.querySelectorAll('i').length)"
    )
    assert depths[4:9] == [1, 2, 3, 3, 1]


def test_models_tools_and_stages_are_totalled(page, site):
    page.goto(f"{site}/steps")
    models = {row[0]: row[3:5] + row[7:] for row in table(page, "Models")}
    assert models == {
        "small": ["102", "0", "10,200", "1,020", "$0.204"],
        "large": ["5", "1", "400", "40", "$0.008"],
        HOSTILE: ["1", "0", "100", "10", "$0.002"],
    }
    assert {row[0]: row[3] for row in table(page, "Tools")} == {"add": "2", "helper": "1"}
    assert {row[0]: row[3:5] + row[7:8] for row in table(page, "Stages")}["articles / draft"] == [
        "1",
        "0",
        "100",
    ]
    expect(page.locator("main img")).to_have_count(0)


def test_an_empty_page_says_what_to_do_and_then_follows_a_run_live(page, sqlite_url):
    go = threading.Event()

    def wait():
        go.wait(60)

    agent = Agent(model(call("wait"), "done"), name="slow", tools=[wait])
    with history.attach(sqlite_url), serving(sqlite_url) as site:
        page.goto(f"{site}/runs")
        expect(page.locator("main")).to_contain_text("history.attach(")
        _bridge.Job(partial(agent.run, "go"), SimpleQueue())
        expect(page.locator("tbody .status")).to_have_text("running")
        expect(page.get_by_label("Agent")).to_contain_text("slow")
        link = page.locator("tbody a")
        link.focus()
        go.set()
        expect(page.locator("tbody .status")).to_have_text("ok")
        expect(link).to_be_focused()
    expect(page.get_by_role("status")).to_have_text("Not updating")
    page.get_by_role("button", name="Pause").click()
    expect(page.get_by_role("status")).to_have_text("Paused")


LEAST_CONTRAST = """() => {
    const light = (colour) => colour.match(/[\\d.]+/g).slice(0, 3).map((v) => v / 255)
        .map((v) => (v <= 0.04045 ? v / 12.92 : ((v + 0.055) / 1.055) ** 2.4))
        .reduce((sum, v, i) => sum + v * [0.2126, 0.7152, 0.0722][i], 0.05);
    const behind = (node, colour = getComputedStyle(node).backgroundColor) =>
        colour === "rgba(0, 0, 0, 0)" ? behind(node.parentElement) : colour;
    return Math.min(...[...document.body.querySelectorAll(":not(svg, svg *)")].map((node) => {
        const ratio = light(getComputedStyle(node).color) / light(behind(node));
        return Math.max(ratio, 1 / ratio);
    }));
}"""


@pytest.mark.parametrize("known", ["sqlite"], indirect=True)
def test_text_is_legible_in_light_and_dark_and_fits_a_phone(page, site):
    page.set_viewport_size({"width": 390, "height": 800})
    backgrounds = set()
    for path in "/", "/runs", "/runs/timed-001", "/steps":
        page.goto(site + path)
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        for scheme in "light", "dark":
            page.emulate_media(color_scheme=scheme)
            assert page.evaluate(LEAST_CONTRAST) >= 4.5
            backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2
    expect(page.get_by_role("columnheader", name="Calls").first).to_be_in_viewport(ratio=1)
