"""Strict CPU stand-ins for what needs a GPU: FlashInfer's compiled modules, fla-core's kernels, and a CUDA graph.

FlashInfer's own Python runs above the first, down to where it would build a module, and believes that it is on an H100.
So every call meets its real signatures, its own checks and its own choice of kernel.
"""

import contextlib
import functools
import sys
from collections import namedtuple
from itertools import pairwise
from types import SimpleNamespace
from unittest.mock import Mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves

from asyncspec.runners.torch.flashinfer.attention import library
from asyncspec.types.plan import PAGE_SIZE

CAUSAL, NHD = 1, 0
PROCESSORS = 132
WAITS_FOR_THE_DEVICE = {"item", "_local_scalar_dense", "is_nonzero", "nonzero", "equal"}

# `lengths` are those of the spans that have queries. `pinned` is the address that the schedule is uploaded from.
Planned = namedtuple("Planned", "backend graph tile splits lengths pinned")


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


def kernel(function):
    """One launch. During a capture it is recorded, and does not run."""

    @functools.wraps(function)
    def launch(*arguments):
        if tape := _get_current_dispatch_mode():
            tape.calls.append((launch, arguments, {}, None))
        else:
            function(*arguments)

    return launch


def assert_vectors(*tensors):
    """The kernels load 16 bytes at a time, and take one type of half precision."""
    assert {tensor.dtype for tensor in tensors} in ({torch.float16}, {torch.bfloat16})
    for tensor in tensors:
        *outer, last = tensor.stride()
        assert last == 1 and len(tensor) and all(step % 8 == 0 for step in [*outer, tensor.storage_offset()])


def assert_indices(*tensors):
    assert all(each.dtype == torch.int32 and each.ndim == 1 and each.is_contiguous() for each in tensors)


class Prefill:
    """The `fa2` or `fa3` module. It asserts what the real one reads unchecked."""

    ragged_run = None

    def __init__(self, backend, plans):
        self.backend, self.plans = backend, plans

    def plan(self, floats, ints, pinned, query_bounds, page_bounds, lengths, rows, spans, heads, kv_heads, *rest):
        page_size, graph, size, _, causal, _, *fa2_options = rest
        assert _get_current_dispatch_mode() is None, "plan must stay outside a capture"
        assert causal and page_size == PAGE_SIZE and 1 <= spans <= rows
        assert_indices(query_bounds, page_bounds, lengths)
        assert all(len(bounds) == spans + 1 and bounds[0] == 0 for bounds in (query_bounds, page_bounds))
        queries = query_bounds.diff()
        assert (queries >= 0).all() and (queries <= lengths).all()
        assert torch.equal(-(-lengths // PAGE_SIZE), page_bounds.diff())
        tile, splits = 128, False
        if self.backend == "fa2":  # the tile and the room that scheduler.cuh arrives at
            group, splits = heads // kv_heads, not fa2_options[1]
            typical = (rows - spans + 1) * group if graph else rows * group // spans
            tile = 128 if typical > 64 and size < 256 else 64 if typical > 16 else 16
            tiles = max(2 * PROCESSORS // kv_heads, -(-rows * group // tile) + spans - 1 if graph else 0)
            assert not splits or heads * -(-tiles * tile // group) * (size + 1) * 4 + 32 <= floats.nbytes
            assert 13 * tiles + 8 * rows + 256 <= ints.nbytes == pinned.nbytes
        ints[: 4 * spans].view(torch.int32).copy_(lengths)  # a replay sees a new plan only through such buffers
        self.plans.append(Planned(self.backend, graph, tile, splits, queries[queries > 0].tolist(), pinned.data_ptr()))
        return [self.backend, heads, kv_heads]

    @kernel
    def paged_run(self, _, ints, info, query, keys, values, query_bounds, page_bounds, pages, last_lengths, out, *rest):
        _, mask_mode, layout, window_left, _, *extra = rest
        softcap, scale = extra[8:10] if self.backend == "fa2" else extra[4:6]
        assert (mask_mode, layout) == (CAUSAL, NHD) and len(query) == query_bounds[-1]
        assert info == [self.backend, query.shape[1], keys.shape[2]] and keys.shape[1] == PAGE_SIZE
        assert query.shape[2] == keys.shape[3] and query.shape[2] in (64, 128, 192, 256)
        assert keys.stride() == values.stride() and out.is_contiguous()
        assert_vectors(query, keys, values, out)
        assert_indices(query_bounds, page_bounds, pages, last_lengths)
        for span, last_length in enumerate(last_lengths.tolist()):
            own = pages[page_bounds[span] : page_bounds[span + 1]]
            assert len(own) and own.min() >= 0 and own.max() < len(keys) and 1 <= last_length <= PAGE_SIZE
            length = (len(own) - 1) * PAGE_SIZE + last_length
            assert length == ints.view(torch.int32)[span]  # FA2 reads the first of these, and FA3 the second
            if len(asking := query[query_bounds[span] : query_bounds[span + 1]]):
                seen = (part[own].flatten(0, 1)[:length] for part in (keys, values))
                found = dense_attention(asking, *seen, scale, window_left + 1, softcap)
                out[query_bounds[span] : query_bounds[span + 1]] = found


def _normed(inputs, weight, epsilon, offset):
    assert weight.shape == inputs.shape[-1:]
    inputs = inputs.double()
    return inputs / (inputs.square().mean(-1, keepdim=True) + epsilon).sqrt() * (weight.double() + offset)


def _add_and_norm(inputs, residual, weight, epsilon, offset):
    assert_vectors(inputs, residual, weight)
    assert inputs.ndim == 2 and inputs.shape == residual.shape and inputs.data_ptr() != residual.data_ptr()
    total = inputs.double() + residual
    residual.copy_(total)
    inputs.copy_(_normed(total, weight, epsilon, offset))


def _gated(out, inputs, activation):
    assert_vectors(out, inputs)
    assert out.is_contiguous() and inputs.is_contiguous()
    gate, up = inputs.double().chunk(2, -1)
    out.copy_(activation(gate) * up)


class Small:
    """The modules of the norms, the activations, RoPE and the cache write."""

    @kernel
    def rmsnorm(self, out, inputs, weight, epsilon, pdl):
        assert_vectors(out, inputs, weight)
        assert inputs.ndim in (2, 3)
        out.copy_(_normed(inputs, weight, epsilon, 0))

    @kernel
    def gemma_rmsnorm(self, out, inputs, weight, epsilon, pdl):
        assert_vectors(out, inputs, weight)
        assert inputs.ndim == 2
        out.copy_(_normed(inputs, weight, epsilon, 1))

    @kernel
    def fused_add_rmsnorm(self, inputs, residual, weight, epsilon, pdl):
        _add_and_norm(inputs, residual, weight, epsilon, 0)

    @kernel
    def gemma_fused_add_rmsnorm(self, inputs, residual, weight, epsilon, pdl):
        _add_and_norm(inputs, residual, weight, epsilon, 1)

    @kernel
    def silu_and_mul(self, out, inputs, pdl):
        _gated(out, inputs, lambda x: x * x.sigmoid())

    @kernel
    def gelu_tanh_and_mul(self, out, inputs, pdl):
        _gated(out, inputs, lambda x: x / 2 * (1 + ((2 / torch.pi) ** 0.5 * (x + 0.044715 * x**3)).tanh()))

    @kernel
    def apply_rope_pos_ids_cos_sin_cache(self, query, key, query_out, key_out, table, positions, interleave):
        assert_vectors(query, key, query_out, key_out)
        assert_indices(positions)
        assert table.dtype == torch.float32 and table.is_contiguous() and positions.min() >= 0 and not interleave
        assert len(query) == len(key) == len(positions) and table.shape[1] <= query.shape[2] == key.shape[2]
        turn, width = torch.complex(*table[positions, None].chunk(2, -1)), table.shape[1]
        for part, out in (query, query_out), (key, key_out):
            turned = torch.complex(*part[..., :width].float().chunk(2, -1)) * turn
            out.copy_(torch.cat([turned.real, turned.imag, part[..., width:]], -1))

    @kernel
    def append_paged_kv_cache(
        self, key, value, sequences, positions, keys, values, pages, bounds, last_lengths, layout
    ):
        assert_vectors(key, value, keys, values)
        assert_indices(sequences, positions, pages, bounds, last_lengths)
        assert layout == NHD and len(bounds) == len(last_lengths) + 1 and keys.stride() == values.stride()
        assert len(key) == len(sequences) == len(positions) and key.shape[1:] == value.shape[1:] == keys.shape[2:]
        if key.shape[2] not in (64, 128, 256, 512):
            raise RuntimeError(f"Unsupported head_dim: {key.shape[2]}")
        entries = bounds[sequences] + positions // PAGE_SIZE
        assert positions.min() >= 0 and (entries < bounds[sequences + 1]).all()
        keys[pages[entries], positions % PAGE_SIZE], values[pages[entries], positions % PAGE_SIZE] = key, value


def fused_recurrent_kda_fwd(
    *terms, initial_state, inplace_final_state, cu_seqlens, ssm_state_indices, use_qk_l2norm_in_kernel
):
    """The real one runs only under Triton's interpreter, in a process of its own; test_hybrids.py does that too."""
    assert use_qk_l2norm_in_kernel and all(each.is_contiguous() for each in [*terms, initial_state, cu_seqlens])
    out = torch.zeros_like(terms[2])
    _delta_rule(out, terms, initial_state, inplace_final_state, cu_seqlens, ssm_state_indices)
    return out, None


def chunk_gated_delta_rule(query, key, value, decay, strength, *, initial_state, output_final_state, **options):
    assert_vectors(query.contiguous(), key.contiguous(), value.contiguous())
    assert len(query) == len(initial_state) == 1 and output_final_state and options == {"use_qk_l2norm_in_kernel": True}
    out, after, rows = torch.empty_like(value), initial_state.clone(), value.shape[1]
    terms = query, key, value, decay[..., None], strength
    _delta_rule(out, terms, after, True, torch.tensor([0, rows]), torch.zeros(1, rows, dtype=torch.int64))
    return out, after


@kernel
def _delta_rule(out, terms, states, moves, bounds, slots):
    query, key, value, decay, strength = (term[0].double() for term in terms)
    query, key = (part.repeat_interleave(value.shape[1] // key.shape[1], 1) for part in (query, key))
    query, key = (part / (part.square().sum(-1, keepdim=True) + 1e-6).sqrt() for part in (query, key))
    assert len(bounds) == len(slots) + 1 and (bounds.diff() >= 0).all() and slots.min() >= 0
    for span, (first, end) in enumerate(pairwise(bounds.tolist())):
        state = states[slots[span, 0]].double()
        for row in range(first, end):
            state *= decay[row, :, :, None].exp()
            error = value[row] - (key[row, :, None] @ state)[:, 0]
            state += key[row, :, :, None] * (strength[row, :, None] * error)[:, None]
            out[0, row] = (query[row, :, None] @ state)[:, 0] / key.shape[2] ** 0.5
            if moves:
                states[slots[span, row - first]] = state


class Event:
    """The device is as slow as it can be: it reaches an event only when the host waits for that."""

    waits = 0

    def __init__(self, enable_timing):
        self.queued = False

    def record(self, stream):
        self.queued = True

    def query(self):
        return not self.queued

    def synchronize(self):
        Event.waits += 1
        self.queued = False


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


def install(monkeypatch, folder):
    """Returns `modules`, FlashInfer's recipe for each one that it has loaded, and `plans`. Its files go in `folder`."""
    flashinfer, record = library(), SimpleNamespace(modules={}, plans=[])
    jit, prefill = flashinfer.jit, flashinfer.prefill

    def load(recipe):
        record.modules[recipe.name] = recipe
        if recipe.name.startswith("batch_prefill"):
            return Prefill("fa3" if "sm90" in recipe.name else "fa2", record.plans)
        return Small()

    monkeypatch.setattr(jit.core.JitSpec, "build_and_load", load)
    for module, name in [
        (prefill, "get_batch_prefill_module"),
        (flashinfer.norm, "get_norm_module"),
        (flashinfer.activation, "get_act_and_mul_module"),
        (flashinfer.rope, "get_rope_module"),
        (flashinfer.page, "get_page_module"),
    ]:
        monkeypatch.setattr(module, name, functools.cache(getattr(module, name).__wrapped__))
    monkeypatch.setattr(jit.env, "FLASHINFER_JIT_DIR", folder / "built")
    monkeypatch.setattr(jit.env, "FLASHINFER_GEN_SRC_DIR", folder / "generated")
    monkeypatch.setenv("FLASHINFER_CUDA_ARCH_LIST", "9.0a")
    monkeypatch.setattr(jit.core.current_compilation_context, "TARGET_CUDA_ARCHS", {(9, "0a")})
    monkeypatch.setattr(flashinfer.utils, "is_sm90a_supported", lambda device: True)

    def unpinned_empty(*shape, pin_memory=False, **options):
        return torch.empty(*shape, **options)

    cuda = SimpleNamespace(device=contextlib.nullcontext, Event=Event, current_stream=Mock(), is_initialized=bool)
    monkeypatch.setattr(prefill, "torch", SimpleNamespace(**vars(torch) | {"cuda": cuda, "empty": unpinned_empty}))
    monkeypatch.setattr(Event, "waits", 0)

    monkeypatch.setattr("asyncspec.runners.torch.runner._wants_flashinfer", lambda device: True)
    monkeypatch.setattr("asyncspec.runners.torch.runner._wants_fla", lambda device: True)
    for name in "fla.ops.kda.fused_recurrent", "fla.ops.gated_delta_rule":
        monkeypatch.setitem(sys.modules, name, sys.modules[__name__])
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda mode: None)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph", lambda graph, pool, capture_error_mode: graph)
    monkeypatch.setattr(Graph, "replays", 0)
    return record
