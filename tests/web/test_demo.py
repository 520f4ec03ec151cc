import json
import os
import re
import subprocess
import sys

import jsonschema
import pytest
from playwright.sync_api import expect

from tests.server import running_server

KEY = "a key, with/odd+characters"
ENDLESS = "[a-z ]{900}"


def press(page, name):
    page.get_by_role("button", name=name).click()


def finish(page, name="Run once"):
    """Presses a button, and returns the replies once they are whole."""
    press(page, name)
    expect(page.get_by_role("button", name="Stop")).to_be_disabled()
    return page.locator(".reply").all_text_contents()


def ask(page, kind, constraint=None, prompt="How are you?", budget=900):
    page.get_by_role("textbox", name="Prompt").fill(prompt)
    page.get_by_role("combobox", name="Constraint").select_option(kind)
    if constraint is not None:
        page.get_by_label("Text of the constraint").fill(constraint)
    page.get_by_label("Token budget").fill(str(budget))


def test_a_race_is_fair_and_gives_the_same_valid_text_in_fewer_steps(visit, server):
    page = visit(server)
    sent = []
    page.on("websocket", lambda socket: socket.on("framesent", lambda frame: sent.append(json.loads(frame))))
    page.reload()
    page.get_by_label("Reach a valid ending").check()
    page.get_by_label("Temperature").fill("1")
    page.get_by_label("Seed").fill("")
    finish(page, "Race")
    off, on = finish(page, "Race")

    assert off == on
    jsonschema.validate(json.loads(on), json.loads(page.get_by_label("Text of the constraint").input_value()))
    expect(page.locator("#verdict")).to_contain_text(re.compile(r"\d\.\d.*Identical text"))
    expect(page.locator(".validity")).to_have_text(["✓ Valid"] * 2)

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


@pytest.mark.parametrize(
    ("kind", "constraint", "pattern"),
    [
        ("regex", "[0-9]{3}-[a-c]{2}\n", r"\d{3}-[a-c]{2}"),
        ("choice", " red \n\ngreen\n", "red|green"),
        ("grammar", None, r"Customer:\w+Wants:a(refund|replacement)"),
        ("tools", '{"type": "function", "name": "wave"}', r'\{"name":"wave","arguments":\{\}\}'),
    ],
)
def test_each_kind_of_constraint_is_obeyed(page, kind, constraint, pattern):
    ask(page, kind, constraint)
    [reply] = finish(page)
    assert re.fullmatch(pattern, "".join(reply.split()))
    expect(page.locator(".validity")).to_have_text("✓ Valid")


def test_every_example_runs_and_a_cut_reply_says_so(page):
    for example in page.locator("#presets label").all():
        example.click()
        page.get_by_label("Token budget").fill("3")
        finish(page)
        expect(page.locator(".validity")).to_have_text("✕ Cut short by the budget")


def test_a_prediction_is_marked_as_the_source_of_its_tokens(page):
    ask(page, "regex", "[a-z]{60}")
    [reply] = finish(page)
    page.get_by_text("Prediction: your own").click()
    page.get_by_role("textbox", name="Prediction").fill(reply)
    assert finish(page, "Race") == [reply, reply]
    assert page.locator(".reply .prediction").count() > 0


def test_errors_appear_beside_their_field_until_it_is_edited(page):
    editor = page.get_by_label("Text of the constraint")
    for kind, constraint, message in ("json", '{"type": ', "not JSON"), ("regex", "(a", "unclosed|regex"):
        ask(page, kind, constraint)
        finish(page)
        expect(editor).to_have_accessible_description(re.compile(message))
        expect(editor).to_be_focused()
    ask(page, "regex", "a", prompt="fox " * 3000)
    expect(editor).to_have_accessible_description("")
    finish(page)
    expect(page.get_by_role("textbox", name="Prompt")).to_have_accessible_description(re.compile("context length"))
    ask(page, "regex", "a")
    assert finish(page) == ["a"]


def test_markup_in_a_reply_stays_text(page):
    markup = '<img src=x onerror="alert(1)"><b>&amp;</b>'
    ask(page, "choice", markup)
    assert finish(page) == [markup]
    assert page.locator(".reply :not(span)").count() == 0


def test_the_keyboard_alone_picks_an_example_races_and_stops(page, server):
    page.keyboard.press("Tab")
    page.keyboard.press("ArrowRight")
    expect(page.get_by_role("combobox", name="Constraint")).to_have_value("tools")

    ask(page, "regex", ENDLESS)
    page.get_by_role("radio", name="Tool call").focus()
    for key in "Tab", "Enter", "Enter":  # to Race, which hands the focus to Stop
        page.keyboard.press(key)
    expect(page.locator("#verdict")).to_contain_text("Stopped")
    expect(page.get_by_role("button", name="Race")).to_be_focused()
    server.wait_until_idle()


def test_the_charts_follow_the_server_under_load(page):
    ask(page, "regex", "[a-z ]{300}")
    peaks = page.locator("figure small")
    expect(peaks.first).to_have_text("peak 0")
    while page.locator("figure small", has_text=re.compile(r"peak 0(\.0)?$")).count():  # until a scrape falls in a run
        finish(page, "Send 12 at once")
        expect(page.locator("#verdict")).to_contain_text("12 requests in")
    assert 1 <= int(peaks.first.text_content().removeprefix("peak ")) <= 12


def test_it_asks_for_the_key_and_its_copied_code_gives_the_same_reply(visit, tiny_model):
    with running_server(tiny_model, api_key=KEY) as server:
        page = visit(server)
        for key, status in ("wrong", "refused that key"), (KEY, "Connected to"):
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")
            expect(page.locator("#connection")).to_contain_text(status)

        schema = '{"enum": ["it\'s true", "null \\" $HOME"], "deprecated": false, "default": null}'
        ask(page, "json", schema, prompt='It\'s `true`, "$HOME" \\n\né🦊')
        page.get_by_label("Temperature").fill("1")
        [reply] = finish(page)

        def run_copy(button, command):
            press(page, button)
            expect(page.locator("#copied")).to_have_text("Copied.")
            code = page.evaluate("navigator.clipboard.readText()")
            assert KEY not in code
            environment = os.environ | {"ASYNCSPEC_API_KEY": KEY}
            return subprocess.check_output([*command, code], env=environment, text=True, timeout=60)

        assert json.loads(run_copy("Copy as curl", ["sh", "-c"]))["output"][0]["content"][0]["text"] == reply
        assert run_copy("Copy as Python", [sys.executable, "-c"]) == f"{reply}\n"


def test_it_says_when_the_connection_drops_and_reconnects(visit, tiny_model):
    with running_server(tiny_model) as server:
        page = visit(server)
        expect(page.locator("#connection")).to_contain_text("Connected to")
    expect(page.locator("#connection")).to_contain_text("Connection lost")
    expect(page.get_by_role("button", name="Race")).to_be_disabled()
    with running_server(tiny_model, port=server.port):
        ask(page, "choice", "back")
        assert finish(page) == ["back"]


def test_it_fits_a_phone_and_follows_the_colour_scheme(page):
    page.set_viewport_size({"width": 320, "height": 640})
    ask(page, "regex", "[a-z]{120}")
    finish(page, "Race")
    expect(page.locator("#verdict")).to_be_in_viewport()
    assert page.evaluate("document.documentElement.scrollWidth") <= 320

    def brightness(scheme):
        page.emulate_media(color_scheme=scheme)
        return int(re.search(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0])

    assert brightness("dark") < 50 and brightness("light") > 200
