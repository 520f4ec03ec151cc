"""Runs the sampler in this process, or in another with its kernels under Triton's interpreter. Likewise fla-core's.

Triton reads TRITON_INTERPRET once, as it is imported, so only a process of its own keeps it from other tests.
"""

import multiprocessing
import os
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import torch

from asyncspec.runners.torch import sampler

CHUNK_ROWS = 5
# Apart from the other packages, since transformers would import it, for seconds, in every process with such a model.
FLA = Path(sys.prefix, "fla")


def interpreting():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _interpret)


def take_steps(vocab_size, steps, device="cpu"):
    """For each (plan, logits, masks), the tokens on the device and the picks."""
    under_test = sampler.Sampler(vocab_size, torch.device(device))
    under_test._chunk = CHUNK_ROWS * vocab_size
    assert (under_test._sample is sampler.plain.sample) != (device == "cuda" or "TRITON_INTERPRET" in os.environ)
    steps = [(plan, logits.to(device), masks) for plan, logits, masks in steps]
    return [(tokens.tolist(), read()) for tokens, read in (under_test.pick(*step) for step in steps)]


def hybrid_logprobs(folder, texts, chunks):
    """For a process that interprets. Spans of more than four rows get the chunked kernel."""
    sys.path.append(str(FLA))
    warnings.simplefilter("ignore", UserWarning)  # that it finds no GPU
    import triton
    from fla.ops.common import chunk_delta_h

    from asyncspec.runners.torch import runner
    from asyncspec.runners.torch.recurrent import trial
    from tests.runners.torch.driving import paged_logprobs, start

    chunk_delta_h.range = lambda count: map(triton.language.to_tensor, range(count))  # as in compiled code
    tune = triton.runtime.Autotuner
    tune.prune_configs, tune._bench = lambda self, options: self.configs[:1], lambda *given, **options: [0]
    tune.check_disk_cache = lambda self, key, configs, choose: choose()
    sampler._wants_triton, runner._wants_fla, trial._LONGEST = lambda device: False, lambda device: True, 4
    under_test = start(folder, dtype="float16")
    return under_test._states._scanner, paged_logprobs(under_test, texts, chunks)


def _interpret():
    os.environ["TRITON_INTERPRET"] = "1"
    import triton.language as tl
    from triton.runtime import interpreter

    from asyncspec.runners.torch.sampler import kernels

    torch.set_num_threads(1)
    warnings.simplefilter("ignore", RuntimeWarning)  # NumPy's, about infinities that the kernels mean to have
    sampler._wants_triton = lambda device: True
    # Its checks for overflow are slow, and assert nothing outside debug mode.
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)
    # The interpreter patches the language again at every call of a function, which takes most of its time.
    for function in kernels.summarise, tl.sum:
        interpreter._patch_lang(function.fn)
    interpreter._patch_lang = lambda function: SimpleNamespace(restore=lambda: None)
