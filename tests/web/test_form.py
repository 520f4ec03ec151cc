"""The request form: its edits, its errors, the keyboard, and the code that it copies."""

import json
import re

from playwright.sync_api import expect

from tests.gateway.doubles import gate_steps
from tests.server import wait_until
from tests.web.pages import (
    ENDLESS,
    ask,
    button,
    copy,
    editor,
    finish,
    headline,
    pick,
    prompt_box,
    record_requests,
    replies,
    run_curl,
    run_python,
    text_of,
)


def test_copied_code_gives_the_pages_text_when_the_seed_is_empty(page):
    pick(page, "Free chat")
    page.get_by_label("Seed").fill("")
    page.get_by_label("Temperature").fill("2")
    ask(page, "regex", "[a-z]{40}")
    before = copy(page, "curl")
    [first] = finish(page)
    assert text_of(run_curl(before)) == first

    _, second = finish(page, "Race")
    assert second != first
    assert text_of(run_curl(copy(page, "curl"))) == second
    assert run_python(copy(page, "Python")) == second


def test_json_is_sent_and_copied_as_typed(page):
    sent = record_requests(page)
    schema = (
        '{"type":"object","properties":{"name":{"enum":[9007199254740993]},"2024":{"const":"\\"]:, é"},'
        '"2023":{"const":true,"default":[1.50,-1E2,null,{},[]]},"__proto__":{"const":null}},'
        '"required":["name","2024","2023","__proto__"]}'
    )
    expected = [("name", 9007199254740993), ("2024", '"]:, é'), ("2023", True), ("__proto__", None)]
    ask(page, "json", schema.replace(',"2', ',\n  "2'))
    [reply] = finish(page)
    assert schema in sent[-1]
    assert [*json.loads(reply).items()] == expected
    assert text_of(run_curl(copy(page, "curl"))) == reply

    ask(page, "tools", '{"type": "function", "function": {"name": "note", "parameters": ' + schema + "}}")
    finish(page)
    assert schema in sent[-1]
    name, arguments = run_python(copy(page, "Python")).split(" ", 1)
    assert name == "note" and [*json.loads(arguments).items()] == expected
    assert arguments in replies(page)[0]


def test_edits_outlive_examples_kinds_reloads_and_a_reset(page):
    original = prompt_box(page).input_value()
    ask(page, "regex", "mine+")
    ask(page, "json", '{"title": "mine"}', prompt="My prompt", budget=77)
    page.get_by_label("Reach a valid ending").check()
    page.get_by_text("Prediction: your own").click()
    page.get_by_role("textbox", name="Prediction").fill("My draft")

    def expect_my_work():
        expect(prompt_box(page)).to_have_value("My prompt")
        expect(editor(page)).to_have_value('{"title": "mine"}')
        expect(page.get_by_role("textbox", name="Prediction")).to_have_value("My draft")
        expect(page.get_by_label("Token budget")).to_have_value("77")
        expect(page.get_by_label("Reach a valid ending")).to_be_checked()

    pick(page, "Tool call")
    expect(prompt_box(page)).to_have_value(re.compile("calendar"))
    pick(page, "Extraction")
    expect_my_work()
    page.reload()
    expect_my_work()
    button(page, "Reset the example").click()
    expect(prompt_box(page)).to_have_value(original)
    button(page, "Undo the reset").click()
    expect_my_work()
    page.get_by_role("combobox", name="Constraint").select_option("regex")
    expect(editor(page)).to_have_value("mine+")


def test_it_asks_before_leaving_with_edits_that_it_cannot_store(page):
    prompt_box(page).click()
    page.evaluate("() => { Storage.prototype.setItem = () => { throw new Error('full'); }; }")
    prompt_box(page).fill("My prompt")
    with page.expect_event("dialog") as asked:
        page.close(run_before_unload=True)
    assert asked.value.type == "beforeunload"
    asked.value.accept()


def test_a_race_runs_after_going_away_and_back(page, server):
    pick(page, "Free chat")
    page.get_by_label("Token budget").fill("5")
    page.goto(f"{server.url}/version")
    page.go_back()
    expect(page.get_by_role("radio", name="Free chat")).to_be_checked()
    expect(editor(page)).to_be_hidden()
    finish(page, "Race")
    expect(headline(page)).to_contain_text("Identical text")


def test_errors_name_their_control_and_stand_beside_it_until_it_is_edited(page):
    budget = page.get_by_label("Token budget")
    page.get_by_label("Reach a valid ending").check()
    for control, request, message in [
        (editor(page), ("json", '{"type": '), "Constraint: This is not JSON"),
        (editor(page), ("json", "[" * 5000 + "]" * 5000), "Constraint: This is not JSON: it is nested"),
        (editor(page), ("json", "null"), "Constraint: A JSON schema is an object"),
        (editor(page), ("regex", " "), "Constraint: It is empty"),
        (editor(page), ("regex", "(a"), "Constraint: .*unclosed"),
        (editor(page), ("tools", "[]"), "Constraint: Give a tool"),
        (editor(page), ("tools", '[{"name": "a"}, {}]'), "Constraint: .*`name` in tool 2"),
        (editor(page), ("grammar", "start: x\nx[max_tokens=3]: /a+/"), "Constraint: .* max_tokens="),
        (prompt_box(page), ("regex", "a", ""), "Prompt: "),
        (prompt_box(page), ("regex", "a", "fox " * 3000), "Prompt: .*context length"),
        (budget, ("regex", "a", "Hi", 0), "Token budget: "),
        (budget, ("regex", "[0-9]{50}", "Hi", 3), "Token budget: “Reach a valid ending” needs at least"),
    ]:
        ask(page, *request)
        expect(page.locator(".error:not(:empty)")).to_have_count(0)
        finish(page)
        expect(control).to_have_accessible_description(re.compile(f"^{message}"))
        expect(control).to_be_focused()
    ask(page, "regex", "a")
    assert finish(page) == ["a"]


def test_no_old_result_or_snippet_stays_beside_a_new_error_or_example(page):
    def spoil(text, name):
        editor(page).fill(text)
        expect(page.locator("#stale")).to_be_visible()
        finish(page, name)

    for change, title in [
        (lambda: spoil("{", "Race"), "That did not work"),
        (lambda: spoil("{", "Copy as curl"), "That did not work"),
        (lambda: spoil('{"type": "int"}', "Send 12 at once"), "That did not work"),
        (lambda: pick(page, "Tool call"), "Press Race"),
    ]:
        ask(page, "json", '{"const": "old"}')
        finish(page)
        copy(page, "curl")
        change()
        expect(headline(page)).to_have_text(title)
        assert not any(replies(page))
        expect(page.locator("#snippet")).to_be_hidden()
        expect(page.locator("#copied")).to_be_empty()


def test_another_example_ends_the_race_that_is_running(page, server, monkeypatch):
    ask(page, "regex", ENDLESS)
    with gate_steps(monkeypatch, server) as steps:
        button(page, "Race").click()
        wait_until(lambda: steps.arrivals)
        pick(page, "Free chat")
        assert replies(page) == ["", ""]
    server.wait_until_idle()
    expect(headline(page)).to_have_text("Press Race")


def test_typing_goes_on_after_ctrl_enter(page, server, monkeypatch):
    ask(page, "choice", "yes")
    prompt_box(page).fill("Hi")
    with gate_steps(monkeypatch, server):
        page.keyboard.press("Control+Enter")
        page.keyboard.press("Space")
        expect(headline(page)).to_have_text("Racing…")
    assert replies(page) == ["yes", "yes"]
    expect(prompt_box(page)).to_have_value("Hi ")

    ask(page, "regex", "(a")
    prompt_box(page).press("Control+Enter")
    expect(headline(page)).to_have_text("That did not work")
    expect(prompt_box(page)).to_be_focused()


def test_the_keyboard_alone_picks_an_example_races_and_stops(page, server, monkeypatch):
    page.keyboard.press("Tab")
    page.keyboard.press("ArrowRight")
    expect(page.get_by_role("combobox", name="Constraint")).to_have_value("tools")

    ask(page, "regex", ENDLESS)
    page.get_by_role("radio", name="Tool call").focus()
    with gate_steps(monkeypatch, server):
        for key in "Tab", "Enter", "Space", "Tab", "Enter":  # Race starts, and then it and Run once are off
            page.keyboard.press(key)
        expect(page.locator(".validity")).to_have_text(["Running…", ""])
        for key in "Tab", "Enter":
            page.keyboard.press(key)
        expect(headline(page)).to_have_text("Stopped")
    expect(button(page, "Stop")).to_be_focused()
    server.wait_until_idle()
