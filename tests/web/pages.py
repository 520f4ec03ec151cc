"""What a user does on the demo's page."""

import json
import os
import subprocess
import sys

from playwright.sync_api import expect

ENDLESS = "[a-z ]{900}"


def button(page, name):
    return page.get_by_role("button", name=name)


def prompt_box(page):
    return page.get_by_role("textbox", name="Prompt")


def editor(page):
    return page.get_by_label("Text of the constraint")


def headline(page):
    return page.locator("#verdict h2")


def pick(page, example):
    page.locator("#presets").get_by_text(example).click()


def ask(page, kind, constraint=None, prompt="How are you?", budget=900):
    prompt_box(page).fill(prompt)
    page.get_by_role("combobox", name="Constraint").select_option(kind)
    if constraint is not None:
        editor(page).fill(constraint)
    page.get_by_label("Token budget").fill(str(budget))


def replies(page):
    """Waits until they are whole."""
    expect(button(page, "Stop")).to_be_disabled()
    return page.locator(".reply").all_text_contents()


def finish(page, name="Run once"):
    button(page, name).click()
    return replies(page)


def copy(page, language):
    button(page, f"Copy as {language}").click()
    expect(page.locator("#copied")).to_have_text("Copied.")
    return page.evaluate("navigator.clipboard.readText()")


def run_curl(code, **environment):
    """The response."""
    return json.loads(_output(["sh", "-c", code], environment))


def run_python(code, **environment):
    return _output([sys.executable, "-c", code], environment).removesuffix("\n")


def text_of(response):
    return response["output"][0]["content"][0]["text"]


def _output(command, environment):
    return subprocess.check_output(command, env=os.environ | environment, timeout=60).decode()


def record_requests(page):
    """The requests that the page sends from now on, as text."""
    sent = []

    def record(frame):
        if json.loads(frame)["type"] == "response.create":
            sent.append(frame)

    page.on("websocket", lambda socket: socket.on("framesent", record))
    page.reload()
    return sent
