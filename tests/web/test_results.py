"""What the page says of a reply and of a race."""

import json
import re
from itertools import pairwise

import jsonschema
import pytest
from playwright.sync_api import expect

from tests.gateway.doubles import gate_steps
from tests.server import wait_until
from tests.web.pages import (
    ask,
    button,
    copy,
    finish,
    headline,
    prompt_box,
    record_requests,
    replies,
    run_python,
)

SCHEMA = {
    "properties": {"customer": {"enum": ["Ada", "Kim"]}, "paid": {"type": "boolean"}},
    "required": ["customer", "paid"],
}
DICTATED = "0123456789" * 12  # a choice of one, so that every guess holds

# Time passes only as steps arrive. `window.costs` has the milliseconds of a step in each run, and of one pause.
SCRIPTED_TIME = """
let now = 0, run;
performance.now = () => now;
window.WebSocket = class extends WebSocket {
  constructor(...given) {
    super(...given);
    this.addEventListener("message", ({ data }) => {
      const { trace, sequence_number } = JSON.parse(data);
      if (trace) now += trace.steps.length * costs[run] + (run === "auto" && sequence_number === 7 ? costs.pause : 0);
    });
  }
  send(text) {
    run = JSON.parse(text).speculation ?? run;
    super.send(text);
  }
};
"""


def test_a_race_is_fair_and_gives_the_same_valid_text_in_fewer_steps(page):
    frames = record_requests(page)
    ask(page, "json", json.dumps(SCHEMA))
    page.get_by_label("Temperature").fill("1")
    page.get_by_label("Seed").fill("")
    finish(page, "Race")
    off, on = finish(page, "Race")

    assert off == on
    jsonschema.validate(json.loads(on), SCHEMA)
    expect(page.locator("#verdict")).to_contain_text("Identical text")
    expect(page.locator(".validity")).to_have_text(["✓ Valid"] * 2)

    sent = [json.loads(frame) for frame in frames]
    assert [message.pop("speculation") for message in sent] == ["off", "auto"] * 2
    assert len({message.pop("cache_salt") for message in sent}) == 4
    assert sent[2] | {"stream_id": ""} == sent[3] | {"stream_id": ""} and sent[2]["seed"] != sent[0]["seed"]

    plain, quick = page.locator(".lane").all()
    tokens = plain.locator(".step > span").count()
    assert plain.locator(".step").count() > quick.locator(".step").count()
    assert quick.locator(".step > span").count() == tokens
    assert quick.locator(".forced").count() > 0
    steps = quick.locator(".step").count()
    expect(quick.locator(".note")).to_contain_text(f"Tokens: {tokens} · Steps: {steps} ·")
    assert float(quick.locator(".stride").text_content()) == pytest.approx(tokens / steps, abs=0.0501)  # one decimal


def test_a_race_gets_a_ratio_only_where_its_times_support_one(page):
    page.add_init_script(SCRIPTED_TIME)
    page.reload()

    def race(off, auto, pause=0):
        page.evaluate("(costs) => (window.costs = costs)", {"off": off, "auto": auto, "pause": pause})
        finish(page, "Race")
        return headline(page).text_content().removesuffix(" ✓ Identical text")

    ask(page, "choice", DICTATED)
    ratio = float(re.fullmatch(r"([\d.]+). as fast with speculation", race(10, 40))[1])
    slow, fast = map(float, page.locator(".rate").all_text_contents())
    assert slow == pytest.approx(100, abs=2) and ratio == pytest.approx(fast / slow, abs=0.1) and ratio > 2
    assert race(10, 40 * ratio) == "About as fast with speculation"
    assert race(10, 80 * ratio).startswith("0.5")
    assert race(10, 2) == "Too uneven to compare"  # no step gets quicker by checking guesses
    assert race(10, 40, pause=3000) == "Too uneven to compare"
    assert race(0.1, 0.4) == "Too short to compare"

    ask(page, "regex", "[!-~]{100}")
    page.get_by_label("Temperature").fill("2")
    assert race(10, 7, pause=3000) == "Little to guess here"
    expect(page.locator("#verdict")).not_to_contain_text("against")  # such times say nothing of speculation

    ask(page, "choice", "Yes\nNo")
    assert {race(300, auto) for auto in (100, 300, 900)} == {"Too short to compare"}
    expect(page.locator(".rate")).to_have_text(["\N{EN DASH}"] * 2)


@pytest.mark.parametrize(
    ("kind", "constraint", "pattern"),
    [
        ("regex", "[0-9]{3}-[a-c]{2}\n", r"\d{3}-[a-c]{2}"),
        ("choice", " red \n\ngreen\n", "red|green"),
        ("grammar", None, r"Customer:\w+Wants:a(refund|replacement)"),
        ("tools", '{"type": "function", "name": "wave"}', r'\{"name":"wave","arguments":\{\}\}'),
        (
            "tools",
            '[{"type": "function", "function": {"name": "nod", "parameters": '
            '{"properties": {"times": {"const": 2}}, "required": ["times"], "type": "object"}}}]',
            r'\{"name":"nod","arguments":\{"times":2(\.0+)?\}\}',
        ),
    ],
)
def test_each_kind_of_constraint_is_obeyed(page, kind, constraint, pattern):
    ask(page, kind, constraint)
    [reply] = finish(page)
    assert re.fullmatch(pattern, "".join(reply.split()))
    expect(page.locator(".validity")).to_have_text("✓ Valid")
    expect(headline(page)).to_have_text("Done")
    expect(page.locator("#warnings li")).to_have_count(0)


def test_every_example_runs_and_a_cut_reply_says_so(page):
    for example in page.locator("#presets label").all():
        example.click()
        page.get_by_label("Token budget").fill("3")
        finish(page)
        expect(page.locator(".validity")).to_have_text("✕ Cut short")
        expect(headline(page)).to_have_text("Cut short")
        expect(page.locator("#warnings")).to_contain_text("by the Token budget, after 3 tokens")

    ask(page, "regex", "[0-9]{2000}", prompt="7" * 980, budget=2000)
    finish(page)
    expect(page.locator("#warnings")).to_contain_text("by the server's limit")


def test_a_tool_with_a_keyword_that_is_not_enforced_is_not_called_valid(page):
    page.get_by_label("Reach a valid ending").check()
    for keyword, value in ("type", {"type": "int"}), ("m..imum", {"type": "integer", "minimum": 5, "maximum": 1}):
        parameters = {"type": "object", "properties": {"count": value}, "required": ["count"]}
        ask(page, "tools", json.dumps({"name": "order", "parameters": parameters}), budget=80)
        finish(page)
        expect(page.locator(".validity")).to_have_text("⚠ See the warnings")
        expect(page.locator("#warnings")).to_contain_text(re.compile(f"#/properties/count/{keyword} .* not enforced"))


def test_a_tool_that_the_server_left_out_is_named(page):
    page.get_by_label("Reach a valid ending").check()
    ask(page, "tools", '[{"type": "web_search"}, {"type": "custom", "name": "say"}]', budget=80)
    [reply] = finish(page)
    expect(page.locator("#warnings")).to_contain_text("The web_search tool was left out")
    assert run_python(copy(page, "Python")) == f"say {json.loads(reply)['arguments']['input']}"


def test_values_that_the_budget_forced_are_named(page):
    def use_the_least_budget():
        page.get_by_label("Token budget").fill("1")
        finish(page)
        page.get_by_label("Token budget").fill(re.search(r"at least (\d+)", page.inner_text("#settings-error"))[1])

    page.get_by_label("Reach a valid ending").check()
    use_the_least_budget()
    assert json.loads(finish(page, "Race")[1])["product_name"] == ""
    expect(page.locator(".validity")).to_have_text(["⚠ Valid, but forced"] * 2)
    expect(page.locator("#warnings li")).to_have_text([re.compile("forced, .* Token budget: .*/requested_action")])

    ask(page, "regex", "[a-z]+ [0-9]+")
    use_the_least_budget()
    finish(page)
    expect(headline(page)).to_have_text("Done, with forced values")
    expect(page.locator("#warnings")).to_contain_text("Token budget: the reply")


def test_a_prediction_is_marked_as_the_source_of_its_tokens(page):
    ask(page, "regex", "[a-z]{60}")
    [reply] = finish(page)
    page.get_by_text("Prediction: your own").click()
    page.get_by_role("textbox", name="Prediction").fill(reply)
    assert finish(page, "Race") == [reply, reply]
    assert page.locator(".reply .prediction").count() > 0


def test_markup_in_a_reply_stays_text(page):
    markup = '<img src=x onerror="alert(1)"><b>&amp;</b>'
    ask(page, "choice", markup)
    assert finish(page) == [markup]
    assert page.locator(".reply :not(span)").count() == 0


def test_all_twelve_show_with_the_charts_in_view(page, server, monkeypatch):
    ask(page, "regex", "[a-z ]{20}")
    for width, height in (1280, 720), (375, 667), (320, 568):
        page.set_viewport_size({"width": width, "height": height})
        with gate_steps(monkeypatch, server) as steps:
            button(page, "Send 12 at once").click()
            expect(page.locator(".validity")).to_have_text(["Running…"] * 12)
            assert hidden(page, ".lane, figure, #stop") == []
            steps.open()
            texts = replies(page)
        assert len(texts) == 12 and len(set(texts)) == 1 and len(texts[0]) == 20
        expect(headline(page)).to_contain_text("12 requests in")
        assert hidden(page, "#verdict, .lane, figure") == []


def test_the_charts_follow_the_server_under_load(page, server, monkeypatch):
    ask(page, "choice", DICTATED)
    expect(page.locator("figure b")).to_have_text(["0", "0", "0.0"])
    written = server.engine.stats().generation_tokens
    with gate_steps(monkeypatch, server) as steps:
        button(page, "Send 12 at once").click()
        wait_until(lambda: steps.arrivals)
        while (stats := server.engine.stats()).draft_length < 1 or stats.generation_tokens < written + 12:
            arrivals = steps.arrivals
            steps.let_pass(1)
            wait_until(lambda before=arrivals: steps.arrivals > before)
        expect(page.locator("figure small")).to_have_text([re.compile("peak [1-9]")] * 3)
    assert 1 <= int(page.locator("figure small").first.text_content().removeprefix("peak ")) <= 12


def test_a_race_fits_a_phone_and_follows_the_colour_scheme(page, server, monkeypatch):
    ask(page, "regex", "[a-z]{120}")
    for width, height in (320, 568), (375, 667), (667, 375):
        page.set_viewport_size({"width": width, "height": height})
        prompt_box(page).scroll_into_view_if_needed()
        with gate_steps(monkeypatch, server):
            button(page, "Race").click()
            assert hidden(page, ".lane, #stop") == []
        replies(page)
        assert hidden(page, "#verdict, .lane .well") == []
        assert page.evaluate("document.documentElement.scrollWidth") <= width

        for figures in page.locator("dl").all():
            figures.locator("dd").evaluate_all("(all) => all.forEach((dd) => (dd.textContent = '10.0 s'))")
            boxes = [figure.bounding_box() for figure in figures.locator("div").all()]
            assert all(left["x"] + left["width"] + 4 < right["x"] for left, right in pairwise(boxes))
            assert figures.evaluate("(dl) => dl.scrollWidth <= dl.clientWidth")

    def brightness(scheme):
        page.emulate_media(color_scheme=scheme)
        return int(re.search(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0])

    assert brightness("dark") < 50 and brightness("light") > 200


def hidden(page, selector):
    """The elements that are partly off the screen, or under something else."""
    script = """(all) => all.filter((each) => {
      const { left, right, top, bottom } = each.getBoundingClientRect();
      return [top + 1, bottom - 1].some((y) => !each.contains(document.elementFromPoint((left + right) / 2, y)));
    }).map((each) => each.outerHTML.slice(0, 80))"""
    assert page.locator(selector).count()
    return page.locator(selector).evaluate_all(script)
