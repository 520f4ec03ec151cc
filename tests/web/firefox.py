"""A stock Firefox, driven over WebDriver BiDi. Playwright needs either its own build or commands that ESR lacks."""

import itertools
import json
import subprocess
from contextlib import contextmanager

from websockets.sync.client import connect

from tests.server import PATIENCE, wait_until

CONTROL, ENTER = "\ue009", "\ue007"  # WebDriver's names for these keys


class Firefox:
    def __init__(self, socket):
        self.errors = []  # that scripts threw
        self._socket = socket
        self._ids = itertools.count()
        self._call("session.new", capabilities={})
        self._call("session.subscribe", events=["log.entryAdded"])
        self._tab = self._call("browsingContext.create", type="tab")["context"]

    def goto(self, url):
        self._call("browsingContext.navigate", context=self._tab, url=url, wait="complete")

    def back(self):
        self._call("browsingContext.traverseHistory", context=self._tab, delta=-1)

    def read(self, selector, name="textContent"):
        """A property of each element that matches."""
        script = f"JSON.stringify([...document.querySelectorAll({json.dumps(selector)})].map((each) => each.{name}))"
        return json.loads(self._evaluate(script)["value"])

    def wait_for(self, selector):
        wait_until(lambda: self.read(selector))

    def click(self, selector):
        self.wait_for(selector := f"{selector}:not([aria-disabled=true])")
        found = f"document.querySelector({json.dumps(selector)})"
        node = self._evaluate(f"{found}.scrollIntoView({{block: 'center'}}), {found}")
        origin = {"type": "element", "element": {"sharedId": node["sharedId"]}}
        move = {"type": "pointerMove", "x": 0, "y": 0, "origin": origin}
        self._perform("pointer", [move, {"type": "pointerDown", "button": 0}, {"type": "pointerUp", "button": 0}])

    def press(self, *chords):
        """Each chord is a string of keys that are held together."""
        kinds = "keyDown", "keyUp"
        self._perform("key", [{"type": kind, "value": key} for chord in chords for kind in kinds for key in chord])

    def fill(self, selector, text):
        self.click(selector)
        self.press(f"{CONTROL}a", *text)

    def _perform(self, device, actions):
        source = {"type": device, "id": device, "actions": actions}
        self._call("input.performActions", context=self._tab, actions=[source])

    def _evaluate(self, script):
        answer = self._call("script.evaluate", expression=script, target={"context": self._tab}, awaitPromise=False)
        assert answer["type"] == "success", answer
        return answer["result"]

    def _call(self, method, **params):
        number = next(self._ids)
        self._socket.send(json.dumps({"id": number, "method": method, "params": params}))
        while (message := json.loads(self._socket.recv(PATIENCE))).get("id") != number:
            if message.get("params", {}).get("type") == "javascript":
                self.errors.append(message["params"]["text"])
        assert message["type"] == "success", message
        return message["result"]


@contextmanager
def running_firefox(path, profile):
    command = [path, "--headless", "--no-remote", "--profile", profile, "--remote-debugging-port", "0"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            address = profile / "WebDriverBiDiServer.json"
            wait_until(lambda: address.exists() and address.read_text().strip().endswith("}"))
            port = json.loads(address.read_text())["ws_port"]
            with connect(f"ws://127.0.0.1:{port}/session", proxy=None, open_timeout=PATIENCE) as socket:
                yield Firefox(socket)
        finally:
            process.terminate()
