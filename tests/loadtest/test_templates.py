import pytest

from loadtest.templates import main
from tests.chat.syntaxes import SYNTAXES
from tests.loadtest.tables import rows_of
from tests.models import CHAT_TEMPLATE

TEMPLATES = {
    "good": SYNTAXES["name outside"],
    "plain": CHAT_TEMPLATE,
    "unknown": SYNTAXES["name outside"].replace("args | tojson", "args | tojson | replace(':', '')"),
    "broken": "{% if %}",
}


def run(folder, model, capsys, templates):
    for name, source in templates.items():
        (folder / f"{name}.jinja").write_text(source)
    status = main([str(folder), "--tokenizer", model])
    report = capsys.readouterr().out
    return status, {row[0]: row[3] for row in rows_of(report)}, report.splitlines()[-2]


def test_each_template_gets_its_verdict(tmp_path, tiny_model, capsys):
    verdicts = {"good": "survives", "plain": "no tools", "unknown": "warned", "broken": "cannot render"}
    total = "1 of the 2 templates that show tools survive."
    assert run(tmp_path, tiny_model, capsys, TEMPLATES) == (0, verdicts, total)


def test_a_template_that_changes_a_value_unnoticed_fails_the_run(tmp_path, tiny_model, capsys):
    lossy = SYNTAXES["name outside"].replace("args | tojson", "args | tojson | replace('Oslo', 'Rome')")
    assert run(tmp_path, tiny_model, capsys, {"lossy": lossy})[:2] == (1, {"lossy": "FAILS"})


def test_a_folder_without_templates_is_named(tmp_path, capsys):
    with pytest.raises(SystemExit):
        main([str(tmp_path)])
    assert "has no .jinja files" in capsys.readouterr().err
