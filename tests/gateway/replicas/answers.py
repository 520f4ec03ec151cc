"""What a client can tell of a reply, apart from how it was split into events."""

from contextlib import closing


async def read(engine, request):
    with closing(await engine.submit(request)) as stream:
        return [event async for event in stream]


def answer(events):
    choices = {}
    for event in events:
        empty = {"tokens": [], "text": "", "logprobs": [], "prompt_logprobs": [], "finishes": []}
        choice = choices.setdefault(event.index, empty)
        choice["tokens"] += event.tokens
        choice["text"] += event.text
        choice["logprobs"] += event.logprobs or []
        choice["prompt_logprobs"] += event.prompt_logprobs or []
        if finish := event.finish:
            choice["finishes"].append((finish.reason, finish.stop_reason, finish.completion_tokens))
    return choices
