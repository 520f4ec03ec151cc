"""Strict CPU stand-ins for the two things that need a GPU: FlashInfer's compiled kernel, and a CUDA graph.

FlashInfer's own Python wrapper runs above the first, so every call meets its real signatures and its own checks.
"""

import contextlib
from types import SimpleNamespace
from unittest.mock import Mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves

from asyncspec.types.plan import PAGE_SIZE

CAUSAL, NHD = 1, 0
WAITS_FOR_THE_DEVICE = {"item", "_local_scalar_dense", "is_nonzero", "nonzero", "equal"}


def dense_attention(query, keys, values, scale, window=None, softcap=None, sinks=None):
    """One sequence in float64, all [tokens, heads, size]. The queries are its last positions."""
    keys, values = (part.double().repeat_interleave(query.shape[1] // keys.shape[1], 1) for part in (keys, values))
    scores = torch.einsum("qhd,khd->hqk", query.double(), keys) * scale
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    distance = torch.arange(len(keys) - len(query), len(keys))[:, None] - torch.arange(len(keys))
    weights = scores.exp() * ((distance >= 0) & (distance < (window or len(keys))))
    total = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.double().exp()[:, None, None])
    return torch.einsum("hqk,khd->qhd", weights / total, values)


class Kernel:
    """The compiled `fa2` module. It asserts what the real one reads unchecked."""

    def __init__(self, backend, q_dtype, kv_dtype, out_dtype, index_dtype, key_size, value_size, *variant):
        assert backend == "fa2" and index_dtype == torch.int32
        assert q_dtype == kv_dtype == out_dtype and q_dtype in (torch.float16, torch.bfloat16)
        assert key_size == value_size and key_size in (64, 128, 192, 256)

    @staticmethod
    def plan(floats, ints, pinned, query_bounds, page_bounds, lengths, rows, spans, heads, kv_heads, *rest):
        page_size, graph, size, _, causal, _, *_ = rest
        assert _get_current_dispatch_mode() is None, "plan must stay outside a capture"
        assert causal and page_size == PAGE_SIZE and 1 <= spans <= rows
        for bounds in query_bounds, page_bounds:
            assert bounds.dtype == torch.int32 and len(bounds) == spans + 1 and bounds[0] == 0
        assert (query_bounds.diff() >= 0).all() and (query_bounds.diff() <= lengths).all()
        assert floats.dtype == torch.uint8 and len(floats) >= 128 * 2**20
        if graph:  # as PrefillPlanImpl in scheduler.cuh reserves it, at the largest tile
            group = heads // kv_heads
            tiles = -(-rows * group // 128) + spans - 1
            assert heads * -(-tiles * 128 // group) * (size + 1) * 4 + 32 <= len(floats)
        ints[:4].view(torch.int32)[0] = query_bounds[-1]  # a replay sees a new plan only through this buffer
        return [heads, kv_heads]

    def paged_run(self, *arguments):
        if tape := _get_current_dispatch_mode():
            tape.calls.append((self.paged_run, arguments, {}, None))
            return
        _, ints, heads, query, keys, values, query_bounds, page_bounds, pages, last_lengths, out, *rest = arguments
        _, mask_mode, layout, window_left, *_ = rest
        softcap, scale = rest[11:13]
        assert (mask_mode, layout) == (CAUSAL, NHD)
        assert len(query) == query_bounds[-1] == ints[:4].view(torch.int32)[0]
        assert query.shape[1] == heads[0] and keys.shape[1:] == (PAGE_SIZE, heads[1], query.shape[2])
        assert query.stride(-1) == 1 and keys.stride() == values.stride() and keys.is_contiguous()
        assert pages.dtype == last_lengths.dtype == torch.int32
        for span, last_length in enumerate(last_lengths.tolist()):
            own = pages[page_bounds[span] : page_bounds[span + 1]]
            assert len(own) and own.min() >= 0 and own.max() < len(keys) and 1 <= last_length <= PAGE_SIZE
            rows = slice(query_bounds[span], query_bounds[span + 1])
            seen = (part[own].flatten(0, 1)[: (len(own) - 1) * PAGE_SIZE + last_length] for part in (keys, values))
            out[rows] = dense_attention(query[rows], *seen, scale, window_left + 1, softcap)


class Graph(TorchDispatchMode):
    """Replays the recorded operators on the recorded tensors. As on a GPU, none of the caller's Python runs again."""

    replays = 0

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if operator.overloadpacket.__name__ in WAITS_FOR_THE_DEVICE:
            raise RuntimeError("called a synchronizing CUDA operation")
        result = operator(*arguments, **options or {})
        self.calls.append((operator, arguments, options or {}, result))
        return result

    def replay(self):
        Graph.replays += 1
        with _disable_current_modes():
            for operator, arguments, options, result in self.calls:
                for old, new in zip(tree_leaves(result), tree_leaves(operator(*arguments, **options)), strict=True):
                    if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)


def install(monkeypatch):
    from flashinfer import prefill

    def unpinned_empty(*shape, pin_memory=False, **options):
        return torch.empty(*shape, **options)

    cuda = SimpleNamespace(device=contextlib.nullcontext, Event=Mock(), current_stream=Mock(), is_initialized=bool)
    monkeypatch.setattr(prefill, "torch", SimpleNamespace(**vars(torch) | {"cuda": cuda, "empty": unpinned_empty}))
    monkeypatch.setattr(prefill, "get_batch_prefill_module", Kernel)
    monkeypatch.setattr(prefill, "device_support_pdl", lambda device: False)

    monkeypatch.setattr("asyncspec.runners.torch.runner._wants_flashinfer", lambda device: True)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda mode: None)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph", lambda graph, pool, capture_error_mode: graph)
    monkeypatch.setattr(Graph, "replays", 0)
