import datetime
import gc
import json
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import numpy as np
import psutil
import pydantic
import pytest

from asyncspec import LLM, Constraint, EngineError, RequestError, SamplingParams, StartupError
from tests.models import EOS_IDS, byte_level_tokenizer
from tests.server import running_server, wait_until
from tests.weights.gguf_files import tiny_llama, write_gguf

SETTINGS = {"threads": 1, "quantization": "none", "kv_cache_tokens": 8192}
PROMPTS = ["The quick brown fox", "How are you?", "What is the answer?"]
GREEDY = SamplingParams(temperature=0, max_tokens=12)
ENDLESS = SamplingParams(max_tokens=1000, ignore_eos=True)
HELLO = [{"role": "user", "content": "How are you?"}]
EXAMPLE = """
import sys
from asyncspec import LLM, SamplingParams

TARGET = DRAFT = sys.argv[1]
prompts = ["Hello, my name is", "The capital of France is"]
llm = LLM(model=TARGET, speculative_model=DRAFT, num_speculative_tokens=5, use_v2_block_manager=True)
for output in llm.generate(prompts, SamplingParams(temperature=0.8, top_p=0.95)):
    print(output.prompt, output.outputs[0].text)
"""


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    tame: bool


@pytest.fixture(scope="module")
def llm(tiny_model):
    with LLM(tiny_model, **SETTINGS) as llm:
        yield llm


def texts(outputs):
    return [output.outputs[0].text for output in outputs]


def test_vllms_example_runs_as_a_script_and_exits_cleanly(tiny_model):
    result = subprocess.run([sys.executable, "-c", EXAMPLE, tiny_model], capture_output=True, timeout=120)
    assert result.returncode == 0
    assert result.stdout.startswith(b"Hello, my name is ") and b"\nThe capital of France is " in result.stdout
    notice, *progress = filter(None, result.stderr.decode().splitlines())
    assert notice == "Not needed here, and ignored: use_v2_block_manager."
    assert all(line.startswith("Processed prompts") for line in progress) and "2/2" in progress[-1]


def test_logprobs_are_those_of_transformers_in_vllms_shape(llm, tiny_model):
    import torch
    from transformers import AutoModelForCausalLM

    [output] = llm.generate(PROMPTS[0], SamplingParams(seed=1, min_tokens=16, logprobs=2, prompt_logprobs=2))
    [choice] = output.outputs
    tokens = output.prompt_token_ids + choice.token_ids
    logits = AutoModelForCausalLM.from_pretrained(tiny_model)(torch.tensor([tokens])).logits[0, :-1]
    expected = logits.log_softmax(-1)[:, : byte_level_tokenizer().get_vocab_size()]

    first, *tables = output.prompt_logprobs + choice.logprobs
    assert first is None
    for token, table, row in zip(tokens[1:], tables, expected, strict=True):
        assert table[token].logprob == pytest.approx(row[token].item(), abs=1e-3)
        assert [table[top].rank for top in row.topk(2).indices.tolist()] == [1, 2]
    own = [table[token].logprob for token, table in zip(choice.token_ids, choice.logprobs, strict=True)]
    assert choice.cumulative_logprob == pytest.approx(sum(own))
    assert (output.prompt, output.finished, choice.finish_reason) == (PROMPTS[0], True, "length")


def test_the_class_and_the_server_give_the_same_answers(llm, tiny_model):
    params = SamplingParams(seed=5, temperature=0.8, max_tokens=20, n=2)
    fields = {"model": "", "seed": 5, "temperature": 0.8, "max_tokens": 20, "n": 2}
    with running_server(tiny_model, **SETTINGS) as server:
        completion = server.http.post("/v1/completions", json={"prompt": PROMPTS[0], **fields}).json()
        chat = server.client.chat.completions.create(messages=HELLO, **fields)
    assert [c.text for c in llm.generate(PROMPTS[0], params)[0].outputs] == [c["text"] for c in completion["choices"]]
    assert [c.text for c in llm.chat(HELLO, params)[0].outputs] == [c.message.content for c in chat.choices]


def test_every_form_of_a_prompt_gives_the_same_answer(llm):
    [plain] = llm.generate(PROMPTS[0], GREEDY)
    ids, text = plain.prompt_token_ids, plain.outputs[0].text
    forms = [{"prompt": PROMPTS[0]}, {"prompt_token_ids": ids}, ids, np.array(ids)]
    forms.append({"prompt": PROMPTS[0], "prediction": text, "cache_salt": "mine"})
    assert texts(llm.generate(forms, GREEDY)) == [text] * len(forms)
    for form in forms:
        assert texts(llm.generate(form, GREEDY)) == [text]
    assert llm.generate([]) == []


def test_a_batch_larger_than_the_queue_keeps_its_order_and_each_prompts_params(llm, tiny_model):
    prompts = [f"Number {number}" for number in range(30)]
    params = [SamplingParams(seed=number, max_tokens=1 + number % 7) for number in range(30)]
    with LLM(tiny_model, **SETTINGS, max_num_seqs=2, max_waiting_requests=2) as narrow:
        outputs = narrow.generate(prompts, params)
    assert [output.prompt for output in outputs] == prompts
    assert texts(outputs) == [texts(llm.generate(*one, use_tqdm=False))[0] for one in zip(prompts, params, strict=True)]


def test_seeds_make_replies_repeatable(llm, tiny_model):
    with LLM(tiny_model, **SETTINGS, seed=7) as one, LLM(tiny_model, **SETTINGS, seed=7) as other:
        outputs = one.generate([PROMPTS[0]] * 3)
        assert texts(outputs) == texts(other.generate([PROMPTS[0]] * 3))
    assert len(set(texts(outputs))) == 3
    assert texts(llm.generate(PROMPTS[0], SamplingParams(seed=outputs[2].seed))) == texts(outputs[2:])


async def test_it_works_inside_a_running_loop_and_from_many_threads(llm):
    with ThreadPoolExecutor() as pool:
        threaded = [texts(outputs)[0] for outputs in pool.map(lambda prompt: llm.generate(prompt, GREEDY), PROMPTS)]
    assert threaded == texts(llm.generate(PROMPTS, GREEDY))


def test_output_type_gives_values_of_that_type(llm):
    from outlines.types import CFG, JsonSchema, Regex

    def generate(output_type):
        params = SamplingParams(seed=3, max_tokens=400, logit_bias=dict.fromkeys(EOS_IDS, 100))
        return texts(llm.generate(PROMPTS, params, output_type=output_type))

    for form in Pet, Pet.model_json_schema(), JsonSchema(Pet):
        assert all(Pet.model_validate_json(text) for text in generate(form))
    assert set(generate(Literal["yes, sure", "no (never)"])) <= {"yes, sure", "no (never)"}
    assert set(generate(Literal[1.5, "a b"])) <= {"1.5", "a b"}
    assert set(generate("#" + Regex("[ab]").exactly(2))) <= {"#aa", "#ab", "#ba", "#bb"}
    assert set(generate(CFG('start: "(" ("x" | "y") ")"'))) <= {"(x)", "(y)"}
    assert all(datetime.time.fromisoformat(text) for text in generate(datetime.time))
    assert all(text.lstrip("+-").isdigit() for text in generate(int))


def test_a_schema_may_be_given_as_text(llm):
    constraint = Constraint(json=json.dumps(Pet.model_json_schema()))
    [text] = texts(llm.generate(PROMPTS[0], SamplingParams(seed=0, max_tokens=400, structured_outputs=constraint)))
    assert Pet.model_validate_json(text)


def test_a_chat_reply_has_its_tool_calls_and_goes_back_in_as_history(llm):
    tools = [{"type": "function", "function": {"name": "adopt", "parameters": Pet.model_json_schema()}}]
    params = SamplingParams(seed=0, max_tokens=400)
    [output] = llm.chat(HELLO, params, tools=tools, tool_choice="required", parallel_tool_calls=False)
    message = output.outputs[0].message
    [call] = message.tool_calls
    assert call.function.name == "adopt" and Pet.model_validate_json(call.function.arguments)

    history = [*HELLO, message, {"role": "tool", "tool_call_id": call.id, "content": "Adopted."}]
    short, long = llm.chat([HELLO, history], GREEDY)
    assert "adopt" not in short.prompt
    assert '"name": "adopt"' in long.prompt and "Adopted." in long.prompt


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.generate(PROMPTS, [GREEDY]), "3 prompts and 1 sampling_params"),
        (lambda llm: llm.generate({"prompt": "a", "multi_modal_data": {}}), "multi_modal_data"),
        (lambda llm: llm.generate([None]), "one of prompt and prompt_token_ids"),
        (lambda llm: llm.generate([10**6]), "token id 1000000"),
        (lambda llm: llm.generate("a", SamplingParams(max_tokens=2.5)), "max_tokens"),
        (lambda llm: llm.generate("a", output_type=object()), "output_type"),
        (
            lambda llm: llm.generate("a", SamplingParams(structured_outputs=Constraint(regex="a")), output_type=Pet),
            "not both",
        ),
        (lambda llm: llm.chat([{"role": "robot", "content": "a"}]), "robot"),
        (lambda llm: llm.chat(HELLO, tool=[]), "unknown field `tool`"),
    ],
)
def test_bad_input_is_refused_by_name(llm, call, message):
    with pytest.raises(RequestError, match=message):
        call(llm)


@pytest.mark.parametrize(
    ("text", "params", "cause"),
    [
        ("fox " * 5000, ENDLESS, "maximum context length"),
        ("a", SamplingParams(logit_bias={10**6: 1}), "token id 1000000"),
        ("a", SamplingParams(structured_outputs=Constraint(regex="(")), "regex"),
    ],
    ids=["length", "token", "constraint"],
)
def test_the_first_bad_prompt_is_pointed_out_before_any_step(llm, text, params, cause):
    texts, each = [*PROMPTS * 20, text, "fox " * 5000], [*[ENDLESS] * 60, params, ENDLESS]
    before = llm.stats()
    for call, batch in (llm.generate, texts), (llm.chat, [[{"role": "user", "content": one}] for one in texts]):
        with pytest.raises(RequestError, match=cause) as refusal:
            call(batch, each)
        assert str(refusal.value).startswith("Prompt at index 60: ")
    assert (llm.stats().steps, llm.stats().prompt_tokens) == (before.steps, before.prompt_tokens)


@pytest.mark.parametrize("kind", ["folder", "gguf"])
def test_the_tokenizer_agrees_with_the_engine(kind, tiny_model, tmp_path):
    metadata, tensors = tiny_llama("Q8_0")
    with_bos = metadata | {"tokenizer.ggml.add_bos_token": True, "tokenizer.ggml.bos_token_id": 0}
    model = tiny_model if kind == "folder" else write_gguf(tmp_path / "model.gguf", with_bos, tensors)
    with LLM(model, threads=1, kv_cache_tokens=1024) as llm:
        tokenizer = llm.get_tokenizer()
        [plain], [chat] = llm.generate("Zoë's fox", GREEDY), llm.chat(HELLO, GREEDY)
        assert tokenizer.encode("Zoë's fox") == tokenizer("Zoë's fox").input_ids == plain.prompt_token_ids
        assert (plain.prompt_token_ids[0] == tokenizer.bos_token_id) == (kind == "gguf")
        assert tokenizer.decode(plain.prompt_token_ids, skip_special_tokens=True) == "Zoë's fox"
        assert tokenizer.apply_chat_template(HELLO, tokenize=False, add_generation_prompt=True) == chat.prompt
        [ended] = llm.generate("a", SamplingParams(logit_bias={tokenizer.eos_token_id: 100}))
        assert (ended.outputs[0].token_ids, ended.outputs[0].finish_reason) == ([tokenizer.eos_token_id], "stop")

        tokenizer.add_tokens(["Zoë"])
        assert llm.generate("Zoë's fox", GREEDY)[0].prompt_token_ids == plain.prompt_token_ids


def test_ctrl_c_ends_the_batch_and_leaves_the_model_usable(llm):
    def interrupt():
        wait_until(lambda: llm.stats().running)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    before = llm.stats().generation_tokens
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        llm.generate(PROMPTS * 20, ENDLESS)
    wait_until(lambda: llm.stats().pages_used == 0)
    assert llm.stats().generation_tokens - before < 30_000
    assert llm.generate(PROMPTS[0], GREEDY)[0].finished


def test_closing_fails_a_running_batch_and_later_calls(tiny_model):
    llm = LLM(tiny_model, **SETTINGS)
    with ThreadPoolExecutor() as pool:
        batch = pool.submit(llm.generate, PROMPTS * 20, ENDLESS)
        wait_until(lambda: llm.stats().running)
        llm.close()
        assert isinstance(batch.exception(60), EngineError)
    with pytest.raises(EngineError, match="closed"):
        llm.generate("a")


@pytest.mark.parametrize(
    ("value", "on"), [(None, False), (False, False), ("", False), ("think", True), (True, True), ("qwen3", True)]
)
def test_only_a_true_reasoning_parser_turns_it_on(tiny_model, value, on):
    with LLM(tiny_model, **SETTINGS, reasoning_parser=value) as llm:
        message = llm.chat(HELLO, GREEDY)[0].outputs[0].message
    assert (bool(message.reasoning_content), bool(message.content)) == (on, not on)


def test_a_chat_template_may_be_a_path(tiny_model, tmp_path):
    (tmp_path / "own.jinja").write_text("Said: {{ messages[0].content }}")
    with LLM(tiny_model, **SETTINGS, chat_template=tmp_path / "own.jinja") as llm:
        assert llm.chat(HELLO, GREEDY)[0].prompt == "Said: How are you?"
        assert llm.get_tokenizer().apply_chat_template(HELLO, tokenize=False) == "Said: How are you?"


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"chat_template": "{% if %}"}, StartupError, "error on line 1"),
        ({"chat_template": "missing.jinja"}, StartupError, "cannot be read"),
        ({"chat_template": 7}, StartupError, "chat_template must be text"),
        ({"max_model_len": 10**6}, StartupError, "max_model_len"),
        ({"seed": [1]}, TypeError, "seed"),
    ],
)
def test_a_refused_start_leaves_nothing_running(tiny_model, options, error, message):
    before = set(psutil.Process().children())
    with pytest.raises(error, match=message) as refusal:
        LLM(tiny_model, **SETTINGS, **options)
    assert set(psutil.Process().children()) <= before, refusal  # held, so that no collection hides a leak


def test_a_collected_llm_leaves_no_thread(tiny_model):
    before = set(threading.enumerate())
    llm = LLM(tiny_model, **SETTINGS)
    llm.generate(PROMPTS, use_tqdm=False)
    started = [thread for thread in set(threading.enumerate()) - before if "tqdm" not in type(thread).__module__]
    assert started
    del llm
    gc.collect()
    wait_until(lambda: not any(thread.is_alive() for thread in started))
