import functools
import json
import shutil
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from asyncspec.models.files import open_checkpoint
from asyncspec.runners.cpu.runner import NativeRunner
from asyncspec.types.config import EngineConfig
from asyncspec.types.plan import PAGE_SIZE, Row, Run, Sampling, StateUse

PAGES = 64
CHUNK = 7  # tokens
ARTICLE = (
    "<|im_start|>user\nWho was Ada Lovelace? Reply in JSON.<|im_end|>\n<|im_start|>assistant\n"
    '{"name": "Ada Lovelace", "born": 1815, "summary": "An English mathematician who wrote notes on a mechanical '
    'computer, and saw that it could work on more than numbers."}<|im_end|>'
)


def native_runner(model, *, vocab_size=None, quantization="int8", threads=1, **settings):
    checkpoint = open_checkpoint(str(model))
    config = EngineConfig(model=str(model), quantization=quantization, threads=threads, **settings)
    runner = NativeRunner(checkpoint, config, vocab_size or checkpoint.text_config["vocab_size"])
    runner.allocate(PAGES, PAGES, PAGES, PAGES)
    return runner


def step(runner, plan, masks=None):
    """Gives a runner with a window no more window pages than it needs, and a run without a state its first page's."""
    if runner.info.state_bytes:
        uses = [run.state or StateUse(run.pages[0], run.start, run.start + len(run.tokens)) for run in plan]
        plan = [replace(run, state=use) for run, use in zip(plan, uses, strict=True)]
    if window := runner.info.window:
        plan = [replace(run, window_pages=run.pages[max(0, run.start + 1 - window) // PAGE_SIZE :]) for run in plan]
    runner.forward(plan)
    return runner.pick(masks or [[None] * len(run.rows) for run in plan])()


def pages_for(length, pages=range(PAGES)):
    return list(pages[: -(-length // PAGE_SIZE)])


def scoring_run(tokens, begin, end, top, pages=range(PAGES)):
    """Asks for the logprobs that follow each of tokens[begin:end]."""
    rows = [Row(key=0, forced=token) for token in [*tokens, 0][begin + 1 : end + 1]]
    return Run(tokens[begin:end], begin, pages_for(end, pages), rows, Sampling(logprobs=top))


def native_logprobs(runner, tokens, vocab_size):
    """[position][token]"""
    table = np.full((len(tokens), vocab_size), np.nan)
    for position in range(0, len(tokens), CHUNK):
        (picks,) = step(runner, [scoring_run(tokens, position, min(position + CHUNK, len(tokens)), vocab_size)])
        for row, logprob in zip(table[position:], picks.logprobs, strict=False):
            pairs = np.fromiter(logprob.top, [("token", int), ("value", float)])
            row[pairs["token"]] = pairs["value"]
    return table


def mean_kl(expected, actual):
    return (np.exp(expected) * (expected - actual)).sum(-1).mean()


def logprobs_of(model, tokens, vocab_size=448, quantization="none"):
    return native_logprobs(native_runner(model, quantization=quantization), tokens, vocab_size)


def reference_model(model):
    """A function from tokens to transformers' float32 logits, [position][token]."""
    import torch
    from transformers import AutoModelForCausalLM

    reference = AutoModelForCausalLM.from_pretrained(str(model), dtype=torch.float32, attn_implementation="eager")
    torch.set_num_threads(1)  # its threads spin, which is very slow on a busy machine

    @functools.cache
    def logits_of(tokens):
        with torch.no_grad():
            return reference(torch.tensor([tokens])).logits[0].numpy()

    return lambda tokens: logits_of(tuple(tokens))


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(300, size=count).tolist()


def copy_model(model, folder, *, without=(), **changes):
    """Copies a checkpoint, with changes to its config.json."""
    folder = Path(shutil.copytree(model, folder, dirs_exist_ok=True))
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: config[key] for key in config if key not in without}))
    return folder
