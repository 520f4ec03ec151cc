"""Runs the sampler in this process, or in another with its kernels under Triton's interpreter.

Triton reads TRITON_INTERPRET once, as it is imported, so only a process of its own keeps it from other tests.
"""

import multiprocessing
import os
import warnings
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

import torch

from asyncspec.runners.torch import sampler

CHUNK_ROWS = 5


def interpreting():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _interpret)


def take_steps(vocab_size, steps, device="cpu"):
    """For each (plan, logits, masks), the tokens on the device and the picks."""
    under_test = sampler.Sampler(vocab_size, torch.device(device))
    under_test._chunk = CHUNK_ROWS * vocab_size
    assert (under_test._sample is sampler.plain.sample) != (device == "cuda" or "TRITON_INTERPRET" in os.environ)
    steps = [(plan, logits.to(device), masks) for plan, logits, masks in steps]
    return [(tokens.tolist(), read()) for tokens, read in (under_test.pick(*step) for step in steps)]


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
