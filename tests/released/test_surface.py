"""Nothing that was released disappears, and no documented default changes. Additions pass.

surface.txt holds the surface of commit 6a57623. The readers use only what a user has (imports from `asyncspec`,
commands and HTTP), so they work on any layout of the code.

To record the next release, add what a reader cannot discover (a new route, variable, load tool, hidden flag or chat
option) to that reader, name the new commit above, and run this in a checkout of it:

    python -m tests.released.test_surface

Whatever the diff of surface.txt removes belongs in the changelog.
"""

import sys
import tempfile
from pathlib import Path

import pytest

from tests.models import save_tiny_model
from tests.released import commands, library, server, surface

READERS = {
    library.exports: [],
    library.options: [],
    library.outputs: [],
    commands.serve_command: [],
    server.variables: [],
    server.routes: [],
    server.request_fields: [],
    server.request_defaults: [],
    server.reply_fields: [],
    server.metrics: [],
    server.process_metrics: [pytest.mark.skipif(sys.platform != "linux", reason="they are read from /proc")],
    server.replicas: [pytest.mark.slow],
    commands.serve_application: [pytest.mark.slow],
    commands.load_tools: [],
    commands.torch_load_tools: [pytest.mark.slow],
    commands.locust: [pytest.mark.slow],
    commands.load_tool_variables: [pytest.mark.slow],
}


@pytest.mark.parametrize("read", [pytest.param(read, marks=marks, id=read.__name__) for read, marks in READERS.items()])
def test_what_was_released_is_still_there(read, tiny_model):
    gone = surface.missing(surface.load()[read.__name__], read(tiny_model))
    if gone:
        pytest.fail("\n".join(["Released, and now gone or changed:", *gone]), pytrace=False)


def test_every_recorded_section_has_items_and_a_reader():
    recorded = surface.load()
    assert [*recorded] == [read.__name__ for read in READERS]
    assert all(recorded.values())


def test_removals_and_changed_defaults_are_named_and_additions_pass():
    recorded = {"f()": {"a", "a#1", "b=1"}, "g()": {"c"}}
    assert surface.missing(recorded, {"f()": {"a=0", "a#1", "b=1", "new"}, "g()": {"c"}, "h()": {"d"}}) == []
    assert surface.missing(recorded, {"f()": {"a", "a#2", "b=2"}}) == ["f() -> a#1", "f() -> b=1", "g() -> c"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        model = save_tiny_model(Path(folder))
        surface.save({read.__name__: read(model) for read in READERS})
