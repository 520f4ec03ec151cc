"""What the default model means to write arrives whole."""

import json

import pytest

from asyncspec import LLM, Constraint, SamplingParams

pytestmark = pytest.mark.slow
both_backends = pytest.mark.parametrize("backend", ["llguidance", "outlines"])

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
POSITIVE = {"type": "number", "exclusiveMinimum": 0}
SET = {"type": "array", "uniqueItems": True}
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
COPIES = [
    ('{"mass": 5.97e24}', {"mass": POSITIVE}),
    ('{"mass": 9.1e-31}', {"mass": POSITIVE}),
    ('{"id": 9223372036854775807}', {"id": INTEGER | {"maximum": 2**63 - 1}}),
    ('{"tags": ["red", "green", "blue"]}', {"tags": SET | {"items": STRING, "minItems": 2}}),
    (json.dumps({"days": DAYS[:5]}), {"days": SET | {"items": {"enum": DAYS}}}),
    ('{"name": "Kim", "age": 30, "city": "Oslo"}', {"city": STRING, "name": STRING, "age": INTEGER}),
    ('{"fax": null}', {"fax": STRING | {"nullable": True}}),
    ('{"apples": 3, "pears": 4}', None),
]


@pytest.fixture(scope="module")
def llm():
    with LLM("HuggingFaceTB/SmolLM2-360M-Instruct") as llm:
        yield llm


def params(**constraint):
    return SamplingParams(temperature=0, max_tokens=100, structured_outputs=Constraint(**constraint))


def user(text):
    return {"role": "user", "content": text}


@both_backends
def test_a_number_that_would_run_on_ends_and_says_so(llm, backend):
    schema = {"type": "object", "properties": {"a": INTEGER}, "required": ["a"]}
    [output] = llm.chat([{"role": "system", "content": ""}, user("How are you?")], params(json=schema, backend=backend))
    assert output.outputs[0].finish_reason == "stop"
    assert len(str(json.loads(output.outputs[0].text)["a"])) == 40
    assert [(steering.cause, steering.pointer) for steering in output.guide.steered] == [("digits", "/a")]


@both_backends
@pytest.mark.parametrize(("text", "properties"), COPIES)
def test_a_copied_value_is_unchanged(llm, backend, text, properties):
    members = {"properties": properties} if properties else {"additionalProperties": INTEGER, "minProperties": 2}
    constraint = {"json": {"type": "object", **members}, "backend": backend}
    [output] = llm.chat([user(f"Repeat this JSON exactly: {text}")], params(**constraint))
    assert json.loads(output.outputs[0].text) == json.loads(text)
    assert (output.guide.backend, output.guide.notes, output.guide.steered) == (backend, [], [])


@both_backends
@pytest.mark.parametrize("line", [r'{"w": "a\/b"}', r'{"w": "caf\u00e9"}'])
def test_an_escape_is_continued(llm, backend, line):
    schema = {"type": "object", "properties": {"w": STRING}, "required": ["w"]}
    [output] = llm.generate(f"{line}\n" * 5, params(json=schema, backend=backend))
    assert output.outputs[0].text == line


def test_a_terminal_leaves_its_ending(llm):
    [output] = llm.chat([user("Say only this word: tested")], params(grammar='start: STEM "ed"\nSTEM: /[a-z]+/'))
    assert output.outputs[0].text == "tested"


@both_backends
def test_a_character_without_a_token_is_written_as_an_escape(llm, backend):
    [output] = llm.generate("JSON:", params(json={"const": "x\U00050000"}, backend=backend))
    assert json.loads(output.outputs[0].text) == "x\U00050000"


def test_a_repeat_in_a_set_is_named_and_the_reply_still_ends(llm):
    schema = {"type": "object", "properties": {"tags": SET | {"items": STRING}}}
    [output] = llm.chat([user('Repeat this JSON exactly: {"tags": ["red", "blue", "red"]}')], params(json=schema))
    assert json.loads(output.outputs[0].text)["tags"][:2] == ["red", "blue"]
    assert [(steering.cause, steering.pointer) for steering in output.guide.steered] == [("repeat", "/tags/2")]


def test_a_rating_out_of_bounds_is_not_led_on_to_an_exponent(llm):
    schema = {"type": "object", "properties": {"t": {"type": "number", "minimum": 1, "maximum": 5}}, "required": ["t"]}
    for prompt in "Rate the movie Titanic out of 10 in JSON.", 'Repeat this JSON exactly: {"t": 0.5}':
        assert len(llm.chat([user(prompt)], params(json=schema))[0].outputs[0].text) < 25


def test_the_budget_does_not_add_a_digit_to_a_finished_number(llm):
    items = {"type": "object", "properties": {"x": INTEGER}, "required": ["x"]}
    schema = {"type": "object", "properties": {"a": {"type": "array", "items": items}}, "required": ["a"]}
    short = SamplingParams(
        temperature=0, max_tokens=16, structured_outputs=Constraint(json=schema, finish_within_budget=True)
    )
    [output] = llm.chat([user('Repeat this JSON exactly: {"a": [{"x": 12}, {"x": 34}, {"x": 56}]}')], short)
    assert json.loads(output.outputs[0].text) == {"a": [{"x": 12}]}
    assert [steering.pointer for steering in output.guide.steered] == ["/a"]


@pytest.mark.parametrize("parser", [None, "hermes"])
def test_with_tools_and_a_format_the_model_calls_and_then_answers_in_the_format(parser):
    city = {"type": "object", "properties": {"city": STRING}, "required": ["city"]}
    weather = {"name": "get_weather", "description": "Get the current weather in a city.", "parameters": city}
    report = {"type": "object", "properties": {"city": STRING, "celsius": INTEGER}, "required": ["city", "celsius"]}
    tools, messages = [{"type": "function", "function": weather}], [user("What is the weather in Oslo?")]
    with LLM("HuggingFaceTB/SmolLM2-360M-Instruct", tool_call_parser=parser, kv_cache_tokens=2048) as llm:
        calling = llm.chat(messages, params(json=report), tools=tools)[0].outputs[0].message
        [call] = calling.tool_calls
        assert json.loads(call.function.arguments) == {"city": "Oslo"}
        messages += [calling, {"role": "tool", "tool_call_id": call.id, "content": "Snow, -3 C."}]
        answer = llm.chat(messages, params(json=report), tools=tools)[0].outputs[0].message
    assert json.loads(answer.content) == {"city": "Oslo", "celsius": -3}
