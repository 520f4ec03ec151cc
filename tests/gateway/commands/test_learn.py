import codecs
import json
import re
import signal
import subprocess
import sys
import zlib

import pytest
from msgspec.structs import replace

from asyncspec import LLM, SamplingParams
from asyncspec.drafters.replay import tokens_a_step
from asyncspec.drafters.sources.learning import LearningDrafter
from asyncspec.drafters.sources.likeliest import LikeliestTable, contexts_of
from asyncspec.drafters.stored import StoredTable, opened_to_learn
from asyncspec.models.files import ModelFiles
from asyncspec.models.kept import FOLDER_VARIABLE
from gateway.commands.cli import main
from gateway.commands.learn import lesson
from gateway.commands.learn.flags import read_learn_flags
from tests.gateway.process import started
from tests.runners.cpu.helpers import copy_model
from tests.server import PATIENCE

FLAGS = ["--threads", "1", "--max-num-seqs", "4"]
TEXTS = ["The", "How are"]
PROMPTS = [f"What is {number}?" for number in range(40)]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def learn(tiny_model, monkeypatch, capsys):
    """Runs the command for so many tokens, whatever the machine's speed. Returns what it printed."""
    generate = lesson.Lesson._generate

    def learn(*flags, tokens=2000, model=tiny_model):
        goal = [StoredTable(ModelFiles(model)).tokens + tokens]

        async def until_enough(self, request):
            if goal and self._stored.tokens > goal[0] and goal.pop():
                signal.raise_signal(signal.SIGTERM)
            return await generate(self, request)

        monkeypatch.setattr(lesson.Lesson, "_generate", until_enough)
        monkeypatch.setattr(sys, "argv", ["asyncspec", "learn", model, "--minutes", "1", *FLAGS, *map(str, flags)])
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code if isinstance(exit.value.code, str) else "".join(capsys.readouterr())

    return learn


@pytest.fixture
def stored(tiny_model):
    """A table that knows one context."""
    with opened_to_learn(ModelFiles(tiny_model)) as stored:
        stored.table.add(contexts_of([70])[0], [(71, 1.0)])
        stored.tokens = 1234
        stored.save()
    return stored


def answers(model):
    with LLM(model, threads=1, speculation="fixed", num_speculative_tokens=3) as llm:
        outputs = llm.generate(TEXTS, SamplingParams(temperature=0, max_tokens=100), use_tqdm=False)
    choices = [output.outputs[0] for output in outputs]
    return [choice.token_ids for choice in choices], sum(
        sum(choice.speculation.accepted.values()) for choice in choices
    )


def test_the_command_ends_in_its_time_and_a_server_finds_its_table(tiny_model, cache):
    command = [sys.executable, "-m", "gateway", "learn", tiny_model, "--minutes", "0.02", *FLAGS]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, check=True)
    [path] = cache.glob("*.learnt")
    assert "Learning:" in done.stderr
    tokens = re.match(rf"Learnt from ([\d,]+) tokens, \1 in all. Saved in {path}\n", done.stdout)[1]
    with started(tiny_model) as process:
        assert process.summary["Learnt"] == f"{tokens} tokens, in {path}"


def test_a_table_speeds_up_what_it_learnt_and_changes_no_answer(learn, tiny_model, tmp_path, monkeypatch):
    """A random model's texts have nothing in common, so it learns the very replies that it is then asked for."""
    monkeypatch.setattr(lesson, "_REPLY", replace(lesson._REPLY, temperature=0))
    monkeypatch.setattr(lesson, "_is_held_out", lambda prompt: prompt == "The ")
    lines = [json.dumps({"prompt": prompt}) for prompt in (*TEXTS, "The ")]
    (path := tmp_path / "prompts.jsonl").write_text("\n".join(lines))
    before, accepted_before = answers(tiny_model)
    assert "On 1 held-out replies" in learn("--prompts", path)
    after, accepted = answers(tiny_model)
    assert after == before
    assert accepted > accepted_before + 30


def test_a_replay_counts_the_steps_that_a_table_saves(rig):
    reply, table = list(range(100, 140)), LikeliestTable(4096)
    for token in reply:
        table.add(contexts_of([token])[0], [(token + 1, 1.0)])
    gains = [
        tokens_a_step([(*rig.choices(rig.request()), reply)], [LearningDrafter(given)], 3) for given in (None, table)
    ]
    assert gains == [1, 40 / 11]  # the first token alone, and then four a step


def test_a_second_run_at_once_is_refused(learn, tiny_model):
    with opened_to_learn(ModelFiles(tiny_model)) as stored:
        assert f"Another asyncspec learn is writing to {stored.path}" in learn()


def test_each_name_of_a_folder_finds_its_table(stored, tiny_model, tmp_path, monkeypatch):
    (tmp_path / "link").symlink_to(tiny_model)
    monkeypatch.chdir(tiny_model)
    assert {StoredTable(ModelFiles(name)).tokens for name in (".", f"{tiny_model}/", str(tmp_path / "link"))} == {1234}


def test_a_user_without_a_home_can_serve_and_is_told_how_to_learn(learn, tiny_model, monkeypatch, caplog):
    for name in FOLDER_VARIABLE, "HOME", "XDG_CACHE_HOME":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    assert answers(tiny_model)[0] and not caplog.messages
    assert f"set {FOLDER_VARIABLE} to another folder" in learn()


def test_a_run_goes_on_from_the_last(learn, stored, tiny_model):
    assert "Going on from 1,234 tokens." in learn(tokens=100)
    later = StoredTable(ModelFiles(tiny_model))
    assert later.tokens > 1334
    assert 71 in dict(later.table.get(contexts_of([70])[0])[1])


def test_serving_writes_nothing(tiny_model, cache):
    answers(tiny_model)
    assert not cache.exists()


def test_a_held_out_prompt_is_never_learnt_from(learn, tmp_path, monkeypatch):
    (path := tmp_path / "prompts.txt").write_text("\n".join(PROMPTS))
    generate, kinds = lesson.Lesson._request, {}

    def noting(self, prompt, params):
        kinds.setdefault(prompt[0].content, set()).add(params.logprobs is not None)
        return generate(self, prompt, params)

    monkeypatch.setattr(lesson.Lesson, "_request", noting)
    report = learn("--prompts", path, tokens=12_000)
    assert sorted(kinds) == sorted(PROMPTS)
    assert {frozenset(kind) for kind in kinds.values()} == {frozenset([True]), frozenset([False])}
    assert f"On {sum(kind == {False} for kind in kinds.values())} held-out replies" in report


def test_prompts_that_cannot_be_answered_are_left_out_unless_all_are(learn, tmp_path):
    (path := tmp_path / "prompts.txt").write_text("Hello\n" + "x y " * 2000)
    assert re.search("Prompts that were left out: 1. The first: The prompt has", learn("--prompts", path, tokens=500))
    path.write_text("x y " * 2000)
    assert "No prompt can be answered. The prompt has" in learn("--prompts", path)


def test_a_model_without_a_template_continues_first_words(learn, tiny_model, tmp_path):
    model = copy_model(tiny_model, tmp_path / "base")
    (model / "tokenizer_config.json").write_text("{}")
    assert "Learnt from" in learn(model=str(model), tokens=300)
    (path := tmp_path / "prompts").write_text("Once\nTwice")
    assert "Learnt from" in learn("--prompts", path, model=str(model), tokens=300)
    path.write_text(json.dumps({"messages": [{"role": "user", "content": text} for text in "ab"]}))
    assert "No prompt can be answered. This model has no chat template" in learn("--prompts", path, model=str(model))


@pytest.mark.parametrize(
    "data",
    [
        "Hi\nÉté\n".encode(),
        codecs.BOM_UTF8 + "\r\n  Hi \r\n\r\nÉté".encode(),
        codecs.BOM_UTF8 + b'{"input": "Hi"}\n' + codecs.BOM_UTF8 + '{"input": "Été"}'.encode(),
        "\n".join(
            json.dumps({"messages": [{"role": "user", "content": text}, {"role": "assistant", "content": "Yes"}]})
            for text in ("Hi", "Été")
        ).encode(),
        b"".join(
            json.dumps({"messages": [{"role": "user", "content": text}], "n": 2}).encode() + b"\r\n"
            for text in ("Hi", "Été")
        ),
        "\n".join(
            json.dumps({"custom_id": text, "body": {"messages": [{"role": "user", "content": text}]}})
            for text in ("Hi", "Été")
        ).encode(),
    ],
)
def test_prompts_are_read_as_people_save_them(tmp_path, data):
    (path := tmp_path / "prompts").write_bytes(data)
    config, _ = read_learn_flags(["--prompts", str(path)])
    assert [message.content for [message] in config.prompts] == ["Hi", "Été"]


@pytest.mark.parametrize(
    ("data", "flags", "cause"),
    [
        (b"Hi", ["--minutes", "0"], "--minutes must be a number above 0"),
        (b"Hi", ["--minutes", "nan"], "--minutes must be a number above 0"),
        (b" \n", [], "has no prompts"),
        ("Hi".encode("utf-16"), [], "is not UTF-8 text"),
        (b'{"prompt": "Hi"}\n\n{"text": "Hi"}', [], "Line 3 of .* has neither messages nor a prompt"),
        ("Hi".encode("utf-16-le"), [], "is not UTF-8 text"),
        (b'[\n"Hi"\n]', [], "Line 1 of .* is not one JSON object"),
        (b'{"prompt": "Hi"', [], "Line 1 of .* is not one JSON object"),
        (None, [], "cannot be read: No such file"),
    ],
)
def test_bad_input_is_refused_by_its_cause(learn, tmp_path, cache, data, flags, cause):
    if data:
        (tmp_path / "prompts").write_bytes(data)
    assert re.search(cause, learn("--prompts", tmp_path / "prompts", *flags))
    assert not cache.exists()


def test_a_folder_that_cannot_be_written_is_refused_before_any_work(learn, cache):
    cache.write_text("a file")
    assert f"set {FOLDER_VARIABLE} to another folder" in learn()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: b"", "damaged"),
        (lambda data: data[:-1], "damaged"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "damaged"),
        (lambda data: data[:66] + zlib.compress(bytes(1 << 26), 1), "damaged"),
        (lambda data: data[:40] + b"?" + data[41:], "for another tokenizer"),
        (lambda data: data.replace(b"version 1", b"version 2"), "from a later release"),
    ],
)
def test_a_damaged_or_foreign_table_is_a_warning(stored, tiny_model, caplog, change, cause):
    stored.path.write_bytes(change(stored.path.read_bytes()))
    with LLM(tiny_model, threads=1) as llm:
        assert llm.generate("The", use_tqdm=False)[0].finished
    assert caplog.messages == [f"The learnt table {stored.path} is not used, since it is {cause}."]


def test_a_table_full_of_nonsense_changes_no_answer(stored, tiny_model):
    expected, _ = answers(tiny_model)
    for token in range(400):
        row = [(3, float("nan")), (4, -1.0), (5, float("inf"))] if token % 2 else [(2**32 - 1, 9.0), (4, 0.5)]
        stored.table.add(contexts_of([token])[0], row)
    stored.save()
    assert answers(tiny_model)[0] == expected


def test_a_damaged_table_is_replaced_but_not_a_foreign_one(learn, stored, tiny_model):
    data = stored.path.read_bytes()
    for foreign in data.replace(b"version 1", b"version 2"), data[:40] + bytes([data[40] ^ 1]) + data[41:]:
        stored.path.write_bytes(foreign)
        assert f"Move {stored.path} away" in learn()
        assert stored.path.read_bytes() == foreign
    stored.path.write_bytes(b"junk")
    learn(tokens=100)
    assert StoredTable(ModelFiles(tiny_model)).tokens > 100


def test_version_1_is_read_as_it_was_written(stored, tiny_model):
    """The bytes are spelt out, so that a change of the format cannot go unnoticed."""
    header, body = stored.path.read_bytes()[:66], bytearray(8 + 34 * 2**20)
    context = (70 + 2) * 0x9E3779B97F4A7C15 % 2**64
    at = 8 + 34 * (context >> 44)
    body[:2], body[at : at + 34] = b"\xd2\x04", context.to_bytes(8, "little") + b"\1\0G" + bytes(15) + b"\0<" + bytes(6)
    assert header.hex() == (b"asyncspec learnt table, version 1\n").hex() + stored._digest().hex()
    assert zlib.decompress(stored.path.read_bytes()[66:]) == body
