"""What the device returns, and the picks that it means.

The results are int32 [scored rows, words]. A row has its pick, or -1 if no token is possible, and whether that differs
from the draft. With logprobs there follow pairs of a token and its logprob's bits: the pick, and then the alternatives.
"""

from collections.abc import Callable

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from asyncspec.runners.torch.sampler.inputs import Inputs, Words
from asyncspec.runners.torch.tables import ranges, upload
from asyncspec.types.events import Logprob
from asyncspec.types.plan import LIKELIEST, Picks, Plan


def new_results(inputs: Inputs) -> Tensor:
    pairs = 1 + int(inputs.rows["logprobs"].max(initial=-1))
    return inputs.words.new_empty((len(inputs.rows), 2 + 2 * pairs))


def report_asked_tokens(plan: Plan, inputs: Inputs, logits: Tensor, results: Tensor) -> None:
    """Puts a run's `logprob_tokens` in place of its likeliest alternatives. Few ask, so each run has its own pass."""
    for index, run in enumerate(plan) if results.shape[1] > 2 else ():
        if run.sampling.logprob_tokens and run.rows:
            first = int(inputs.scored.searchsorted(inputs.run_rows[:index].sum()))
            rows = slice(first, first + len(run.rows))
            tokens = upload(run.sampling.logprob_tokens, np.int32, logits.device)
            pairs = results[rows, 4 : 4 + 2 * len(tokens)]
            pairs[:, ::2] = tokens
            pairs[:, 1::2] = logits[rows].log_softmax(1, dtype=torch.float32)[:, tokens].view(torch.int32)


def find_likeliest(plan: Plan, inputs: Inputs, logits: Tensor, size: int) -> Callable[[list[Picks]], list[Picks]]:
    """Starts on the rows that teach, `size` at a time. What it returns waits for them, and adds them to the picks."""
    teaching = [run.teaches for run in plan]
    if not any(teaching) or not len(taught := np.flatnonzero(np.repeat(teaching, inputs.run_rows)[inputs.scored])):
        return lambda picks: picks
    parts = []
    for rows in torch.split(upload(taught, np.int64, logits.device), size):
        probabilities = logits[:, : inputs.vocab_size].index_select(0, rows).softmax(1, dtype=torch.float32)
        top = probabilities.topk(min(LIKELIEST, inputs.vocab_size))
        parts.append(torch.stack([top.indices.int(), top.values.view(torch.int32)]))
    wait = download(torch.cat(parts, 1))

    def teach(picks: list[Picks]) -> list[Picks]:
        tokens, bits = wait()
        found = dict(
            zip(inputs.scored[taught].tolist(), map(zip, tokens.tolist(), bits.view("f4").tolist()), strict=True)
        )
        for index, end in enumerate(inputs.run_rows.cumsum().tolist()):
            if teaching[index]:
                rows = range(end - len(plan[index].rows), end)
                picks[index] = replace(picks[index], likeliest=[list(found.get(row, ())) for row in rows])
        return picks

    return teach


def download(results: Tensor) -> Callable[[], Words]:
    """Starts the copy to the host. What it returns waits for the device's work up to here, and for none after it."""
    if not results.is_cuda:
        return lambda: results.numpy()
    host = torch.empty(results.shape, dtype=results.dtype, pin_memory=True).copy_(results, non_blocking=True)
    copied = torch.cuda.current_stream(results.device).record_event()

    def wait() -> Words:
        copied.synchronize()
        return host.numpy()

    return wait


def read_picks(inputs: Inputs, results: Words) -> list[Picks]:
    rows, run_rows = inputs.all_rows, inputs.run_rows
    tokens, differs = rows["forced"].copy(), rows["forced"] != rows["guess"]
    tokens[inputs.scored], differs[inputs.scored] = results[:, 0], results[:, 1]
    firsts = run_rows.cumsum() - run_rows
    stops = np.append(differs.nonzero()[0], len(rows))
    lengths = np.minimum(stops[stops.searchsorted(firsts)] + 1 - firsts, run_rows)
    reached = ranges(firsts, lengths)
    if (tokens[reached] < 0).any():
        raise ValueError("No token is possible: a mask is empty, or the model's logits are not numbers.")

    flat, bounds = tokens.tolist(), zip(firsts.tolist(), (firsts + lengths).tolist(), strict=True)
    picks = [Picks(flat[first:end], []) for first, end in bounds]
    if len(reported := reached[rows["logprobs"][reached] >= 0]):
        entries = _logprobs(results[inputs.scored.searchsorted(reported), 2:], rows["logprobs"][reported])
        for run, entry in zip((firsts.searchsorted(reported, "right") - 1).tolist(), entries, strict=True):
            picks[run].logprobs.append(entry)
    return picks


def _logprobs(pairs: Words, wanted: Words) -> list[Logprob]:
    """An alternative with token -1 stands for a logit of minus infinity, which is not reported."""
    tokens, values = pairs[:, ::2], pairs[:, 1::2].view(np.float32)
    ends = 1 + ((tokens[:, 1:] >= 0) & (np.arange(tokens.shape[1] - 1) < wanted[:, None])).sum(1)
    return [
        Logprob(ids[0], logprobs[0], [*zip(ids[1:end], logprobs[1:end], strict=True)])
        for ids, logprobs, end in zip(tokens.tolist(), values.tolist(), ends.tolist(), strict=True)
    ]
