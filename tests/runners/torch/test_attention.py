"""Both back ends against dense attention, over ragged spans and scattered pages."""

import os
import random
import sysconfig
from collections import namedtuple
from types import SimpleNamespace

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from asyncspec.runners.torch import sdpa
from asyncspec.runners.torch.attention import Layer, Pages
from asyncspec.runners.torch.batch import Spans, ints
from asyncspec.runners.torch.flashinfer.attention import FlashInferBackend
from asyncspec.runners.torch.flashinfer.trials import proven_attention
from asyncspec.runners.torch.graphs import buckets_for
from asyncspec.runners.torch.sdpa import SdpaBackend
from asyncspec.runners.torch.tables import Changes, Table
from asyncspec.types.plan import pages_for
from tests.runners.torch.stand_ins import PROCESSORS, Event, dense_attention

CPU = torch.device("cpu")
EXTENTS = st.lists(st.tuples(st.integers(0, 70), st.integers(1, 20)), min_size=1, max_size=6)  # (start, length)
LAYERS = [
    Layer(10, 2, 64, 64, scale=0.125),
    Layer(2, 2, 64, 64, scale=0.3, window=17, softcap=2.0),
    Layer(4, 1, 64, 64, scale=0.125, window=1),
]


Span = namedtuple("Span", "start length pages")


def joined(spans):
    starts, lengths, pages = zip(*spans, strict=True)
    seats, table = ints(range(3 * len(spans), 0, -3)), Table(CPU)
    table.apply(Changes.of(seats, [0] * len(spans), pages))
    return Spans(seats, ints(starts), ints(lengths), table)


def assert_dense(backend, layer, extents, dtype, tolerance):
    torch.manual_seed(0)
    count = sum(pages_for(start + length) for start, length in extents)
    free = random.Random(0).sample(range(count), count)
    spans = [Span(start, length, [free.pop() for _ in range(pages_for(start + length))]) for start, length in extents]
    pages = Pages.empty(count, layer, dtype, CPU)
    halves = pages.keys.normal_(), pages.values.normal_()
    for span in spans:
        for half in halves:  # what a failed request could have left there
            half[span.pages[-1], (span.start + span.length - 1) % 16 + 1 :] = torch.nan
    queries = [torch.randn(span.length, layer.heads, layer.key_size, dtype=dtype) for span in spans]
    sinks = torch.randn(layer.heads) if layer.sinks else None

    backend.plan(joined(spans))
    found = backend.attend(layer, torch.cat(queries), pages, sinks)

    for span, query, output in zip(spans, queries, found.split([span.length for span in spans]), strict=True):
        seen = (half[span.pages].flatten(0, 1)[: span.start + span.length] for half in halves)
        expected = dense_attention(query, *seen, layer.scale, layer.window, layer.softcap, sinks)
        torch.testing.assert_close(output.double(), expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("layer", [*LAYERS, Layer(6, 2, 24, 16, scale=0.2, window=40, sinks=True)])
@settings(max_examples=25)
@given(extents=EXTENTS)
@example(extents=[(5, 300), (0, 256), (600, 1)])
def test_sdpa_equals_dense_attention(layer, extents):
    assert_dense(SdpaBackend([layer], torch.float32, CPU), layer, extents, torch.float32, 1e-5)


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.slow
def test_the_flashinfer_adapter_equals_dense_attention(gpu_stand_ins, layer):
    backend = FlashInferBackend(LAYERS, torch.float16, CPU)

    @settings(max_examples=25)
    @given(extents=EXTENTS)
    @example(extents=[(15, 1), (16, 1), (0, 32)])
    @example(extents=[(40, 1), (3, 64), (20, 65), (7, 2)])
    @example(extents=[(0, 70)])
    def check(extents):
        assert_dense(backend, layer, extents, torch.float16, 2e-3)

    check()


def test_sdpa_never_lets_torch_choose_cudnn_and_leaves_the_switch_as_it_was(monkeypatch):
    allowed, attention = [], sdpa.scaled_dot_product_attention

    def watched(*arguments, **options):
        allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return attention(*arguments, **options)

    monkeypatch.setattr(sdpa, "scaled_dot_product_attention", watched)
    assert_dense(SdpaBackend(LAYERS, torch.float32, CPU), LAYERS[0], [(5, 1), (0, 20)], torch.float32, 1e-5)
    assert allowed == [False, False]
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("kind", [SdpaBackend, FlashInferBackend])
def test_the_host_prepares_as_much_for_a_long_context_as_for_a_short_one(gpu_stand_ins, monkeypatch, kind):
    backend, from_numpy = kind(LAYERS, torch.float16, CPU), torch.from_numpy

    def prepared(context):
        spans, sizes = joined([Span(context, length, [0] * pages_for(context + length)) for length in (1, 8)]), []
        with monkeypatch.context() as patch:
            patch.setattr(torch, "from_numpy", lambda values: sizes.append(values.size) or from_numpy(values))
            patch.setattr(spans.pages, "host", SimpleNamespace(shape=spans.pages.device.shape))  # no page to read
            backend.plan(spans)
        return sum(sizes)

    assert prepared(20_000) == prepared(32) > 0


def test_a_plan_neither_waits_for_the_upload_of_the_last_one_nor_overwrites_it(gpu_stand_ins):
    backend, spans = FlashInferBackend(LAYERS[:1], torch.float16, CPU), joined([Span(3, 1, [0])])
    for each in backend, backend.for_graph(1, torch.zeros(1, dtype=torch.int32)):
        Event.waits = 0
        each.plan(spans)
        each.plan(spans)
        assert Event.waits == 0
        each.plan(spans)
        first, second, third = (plan.pinned for plan in gpu_stand_ins.plans[-3:])
        assert first == third != second and Event.waits == 1


@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(32, 8, 128), (18, 18, 256), (4, 1, 256), (64, 2, 64)])
def test_the_workspaces_hold_every_bucket_of_a_large_gpu(gpu_stand_ins, heads, kv_heads, size):
    backend = FlashInferBackend([Layer(heads, kv_heads, size, size, scale=1.0)], torch.float16, CPU)
    for tokens in buckets_for(16384, 4096):
        backend.for_graph(tokens, torch.zeros(tokens, dtype=torch.int32)).plan(joined([Span(0, 1, [0])] * tokens))
    for plan in gpu_stand_ins.plans:
        assert (plan.backend, plan.tile) == ("fa2", 16 if heads <= 16 * kv_heads else 64)
        assert plan.splits or len(plan.lengths) * heads >= 16 * 2 * PROCESSORS  # never where a processor would idle


def test_flashinfer_can_find_the_ninja_of_an_environment_that_was_not_activated(gpu_stand_ins, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    proven_attention([Layer(4, 2, 64, 64, 0.125)], torch.float16, CPU)
    assert os.get_exec_path() == [str(tmp_path), sysconfig.get_path("scripts")]
