import json
import shutil

import pytest

from tests.web.firefox import CONTROL, ENTER, running_firefox
from tests.web.pages import run_curl, text_of

pytestmark = pytest.mark.slow
IDLE = "#stop[aria-disabled=true]"
READY = "#race[aria-disabled=false]"


@pytest.fixture
def firefox(tmp_path):
    path = shutil.which("firefox") or shutil.which("firefox-esr")
    if not path:
        pytest.skip("This test needs Firefox on PATH.")
    with running_firefox(path, tmp_path) as firefox:
        yield firefox


def test_a_race_its_copied_code_and_the_way_back_work_in_firefox(firefox, server):
    firefox.goto(server.url)
    schema = '{"enum": [{"name": 9007199254740993, "2024": 1}]}'
    firefox.fill("[name=constraint]", schema)
    firefox.click("#race")
    firefox.wait_for(IDLE)
    off, on = firefox.read(".reply")
    assert off == on and json.loads(on) == {"name": 9007199254740993, "2024": 1}
    assert firefox.read(".validity") == ["✓ Valid"] * 2
    assert firefox.read(".badge") == ["✓ Identical text"]

    firefox.click("#curl")
    assert text_of(run_curl(*firefox.read("#snippet", "value"))) == on

    firefox.click("#presets label:last-of-type")
    firefox.fill("[name=budget]", "5")
    firefox.goto(f"{server.url}/version")
    firefox.back()
    firefox.wait_for(READY)
    firefox.fill("[name=prompt]", "Hi")
    firefox.press(CONTROL + ENTER, " ")
    firefox.wait_for(".badge.good")
    assert firefox.read("[name=prompt]:focus", "value") == ["Hi "]

    firefox.click("#presets label:first-of-type")
    assert firefox.read("[name=constraint]", "value") == [schema]
    assert not firefox.errors
