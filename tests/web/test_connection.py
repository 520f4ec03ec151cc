"""The page and its server: keys, proxies, silence and loss."""

import re

import pytest
from playwright.sync_api import expect

from tests.gateway.doubles import gate_steps
from tests.server import running_server, wait_until
from tests.web.pages import ask, button, copy, finish, headline, replies, run_curl, run_python, text_of
from tests.web.proxy import proxy_for

KEY = "a key, with/odd+characters"
WATCH = """() => {
  const status = document.querySelector("#connection");
  new MutationObserver(() => (window.blamed = true)).observe(status, { childList: true });
  const { send } = WebSocket.prototype;
  WebSocket.prototype.send = function (text) {
    window.answered = new Promise((resolve) => this.addEventListener("message", () => resolve()));
    send.call(this, text);
  };
}"""


@pytest.fixture
def proxy(server, tmp_path):
    with proxy_for(server, tmp_path) as proxy:
        yield proxy


def test_it_works_with_a_key_under_a_prefix_on_https_and_so_does_its_copied_code(visit, tiny_model, tmp_path):
    with running_server(tiny_model, api_key=KEY) as server, proxy_for(server, tmp_path) as proxy:
        page = visit(proxy)
        for key, status in ("wrong", "refused that key"), (KEY, "Connected to"):
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")
            expect(page.locator("#connection")).to_contain_text(status)

        schema = '{"enum": ["it\'s true", "null \\" $HOME"], "deprecated": false, "default": null}'
        ask(page, "json", schema, prompt='It\'s `true`, "$HOME" \\n\né🦊')
        page.get_by_label("Temperature").fill("1")
        [reply] = finish(page)
        expect(page.locator("figure b").first).to_have_text("0")

        shell, python = copy(page, "curl"), copy(page, "Python")
        assert KEY not in shell + python + page.evaluate("JSON.stringify([sessionStorage, localStorage])")
        assert f"{proxy.url}v1" in shell and f"{proxy.url}v1" in python
        trust = {"CURL_CA_BUNDLE": proxy.certificate, "SSL_CERT_FILE": proxy.certificate}
        assert text_of(run_curl(shell, ASYNCSPEC_API_KEY=KEY, **trust)) == reply
        assert run_python(python, ASYNCSPEC_API_KEY=KEY, **trust) == reply
        assert not proxy.strays


@pytest.fixture
def frozen(visit, server, proxy, monkeypatch):
    """A page whose server has been silent for ten seconds, in the middle of a race."""
    page = visit(proxy, clock=True)
    ask(page, "regex", "[a-z]{60}")
    with gate_steps(monkeypatch, server) as steps:
        button(page, "Race").click()
        steps.let_pass(5)
        expect(page.locator(".reply").first).not_to_be_empty()
        proxy.freeze()
    page.clock.run_for(10_000)
    expect(headline(page)).to_have_text("The server is not answering")
    return page


def test_it_says_when_the_server_freezes_and_goes_on_when_it_thaws(frozen, proxy):
    expect(frozen.locator("#connection.bad")).to_contain_text("not answering")
    expect(frozen.locator(".validity").first).to_have_text("No answer")
    frozen.clock.run_for(60_000)
    expect(frozen.locator("figure b").first).to_have_text("\N{EN DASH}")

    proxy.thaw()
    off, on = replies(frozen)
    assert off == on and len(on) == 60
    expect(frozen.locator("#connection.good")).to_contain_text("Connected to")
    expect(frozen.locator(".ratio")).to_have_count(0)


def test_stop_needs_no_answer_from_a_frozen_server(frozen, proxy):
    finish(frozen, "Stop")
    expect(headline(frozen)).to_have_text("Stopped")
    expect(button(frozen, "Race")).to_be_disabled()
    proxy.thaw()
    expect(button(frozen, "Race")).to_be_enabled()


def test_a_socket_that_stays_dead_is_replaced(frozen, proxy):
    proxy.thaw_new_connections()
    wait_until(lambda: frozen.clock.run_for(1000) or "The connection dropped" in frozen.inner_text("#verdict"))
    ask(frozen, "choice", "back")
    assert finish(frozen) == ["back"]


def test_a_long_step_and_the_queue_behind_it_are_not_taken_for_a_freeze(visit, server, monkeypatch):
    page = visit(server, clock=True)
    ask(page, "choice", "late")
    with gate_steps(monkeypatch, server) as steps:
        button(page, "Send 12 at once").click()
        wait_until(lambda: steps.arrivals)
        page.evaluate(WATCH)
        for _ in range(15):
            page.clock.run_for(1000)
            page.evaluate("window.answered")  # so that the page's clock does not outrun the server
        expect(headline(page)).to_have_text("12 requests at once…")
        assert not page.evaluate("window.blamed")
    assert replies(page) == ["late"] * 12


def test_a_crowd_that_is_partly_refused_says_how_many_were_served(visit, tiny_model, monkeypatch):
    with running_server(tiny_model, max_lanes=5) as server:
        page = visit(server)
        ask(page, "choice", "yes")
        with gate_steps(monkeypatch, server):
            button(page, "Send 12 at once").click()
            expect(page.locator(".validity.bad")).to_have_count(7)
        assert replies(page) == ["yes"] * 5 + [""] * 7
        expect(page.locator("#verdict")).to_contain_text(re.compile("5 of 12 requests.*5 busy lanes", re.DOTALL))


def test_it_says_when_the_connection_drops_and_reconnects(visit, tiny_model):
    with running_server(tiny_model) as server:
        page = visit(server)
        expect(page.locator("#connection")).to_contain_text("Connected to")
    expect(page.locator("#connection")).to_contain_text("Connection lost")
    expect(page.get_by_role("button", name="Race")).to_be_disabled()
    with running_server(tiny_model, port=server.port):
        ask(page, "choice", "back")
        assert finish(page) == ["back"]
