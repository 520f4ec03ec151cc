"""What an operator sees: the model list, the log and the metrics."""

import logging

import asyncspec
from tests.gateway.wire import chat, log_lines, scrape
from tests.server import running_server, wait_until


def test_the_served_names_and_the_version_are_listed(tiny_server):
    assert [model.id for model in tiny_server.client.models.list()] == ["tiny", "org/alias"]
    assert tiny_server.client.models.retrieve("org/alias").max_model_len == 1024
    assert chat(tiny_server).json()["model"] == "tiny"
    assert tiny_server.http.get("/version").json() == {"version": asyncspec.__version__}


def test_an_empty_served_name_means_the_models_own(tiny_model):
    with running_server(tiny_model, served_model_names=[""]) as server:
        assert chat(server, model="").json()["model"] == tiny_model


def test_each_request_logs_one_line_without_its_text(tiny_server, caplog):
    caplog.set_level(logging.INFO, "asyncspec")
    secret = [{"role": "user", "content": "swordfish"}]
    responses = [
        chat(tiny_server, messages=secret, guided_choice=["swordfish"], max_tokens=20),
        chat(tiny_server, messages=secret, stream=True),
        chat(tiny_server, messages=[{"role": "swordfish"}]),
        chat(tiny_server, model="swordfish\nid=forged"),
    ]
    wait_until(lambda: len(caplog.messages) >= 4)
    lines = log_lines(caplog)
    assert [(line["id"], int(line["status"])) for line in lines] == [
        (response.headers["x-request-id"], response.status_code) for response in responses
    ]
    assert int(lines[0]["completion_tokens"]) == responses[0].json()["usage"]["completion_tokens"]
    assert "swordfish" not in caplog.text


def test_the_metrics_move_by_what_a_reply_reports(tiny_server):
    tiny_server.wait_until_idle()
    before = scrape(tiny_server)
    reply = chat(tiny_server, guided_regex="The quick brown fox [0-9]{5}", max_tokens=40).json()
    after = scrape(tiny_server)

    figures = reply["metrics"]["speculative_decoding"]
    expected = {
        "prompt_tokens_total": reply["usage"]["prompt_tokens"],
        "generation_tokens_total": reply["usage"]["completion_tokens"],
        "prefix_cache_hits_total": reply["usage"]["prompt_tokens_details"]["cached_tokens"],
        "spec_decode_num_drafts_total": figures["num_spec_steps"],
        "spec_decode_num_draft_tokens_total": figures["num_draft_tokens"],
        "spec_decode_num_accepted_tokens_total": figures["num_accepted_draft_tokens"],
        "spec_decode_num_accepted_tokens_by_source_total forced": figures["accepted_by_source"]["forced"],
        "requests_total /v1/chat/completions 200": 1,
        "time_to_first_token_seconds_count": 1,
        "request_time_per_output_token_seconds_count": 1,
        "e2e_request_latency_seconds_count": 1,
    }
    assert {name: after[name] - before.get(name, 0) for name in expected} == expected
    assert after["num_requests_running"] == after["kv_cache_usage_perc"] == after["spec_decode_draft_length"] == 0
