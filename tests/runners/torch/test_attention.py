"""Both back ends against dense attention, over ragged spans and scattered pages."""

import os
import random
import sysconfig
from collections import namedtuple

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from asyncspec.runners.torch.attention import Layer, Pages
from asyncspec.runners.torch.batch import Spans, ints
from asyncspec.runners.torch.flashinfer import Bucket, FlashInferBackend, new_workspace, why_unusable
from asyncspec.runners.torch.sdpa import SdpaBackend
from asyncspec.runners.torch.tables import Changes, Table
from asyncspec.types.plan import pages_for
from tests.runners.torch.stand_ins import dense_attention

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
    backend = FlashInferBackend(LAYERS, torch.float16, new_workspace(LAYERS, [], CPU))

    @settings(max_examples=25)
    @given(extents=EXTENTS)
    @example(extents=[(15, 1), (16, 1), (0, 32)])
    def check(extents):
        assert_dense(backend, layer, extents, torch.float16, 2e-3)

    check()


def test_the_workspace_holds_a_large_bucket_of_many_kv_heads(gpu_stand_ins):
    layer, bucket = Layer(32, 32, 128, 128, scale=1.0), Bucket(512, 65)
    workspace = new_workspace([layer], [bucket], CPU)
    spans = [Span(0, 8, [0])] * 64 + [Span(1, 0, [0])]
    FlashInferBackend([layer], torch.float16, workspace, bucket, 65).plan(joined(spans))
    with pytest.raises(AssertionError):
        FlashInferBackend([layer], torch.float16, workspace[: 128 * 2**20], bucket, 65).plan(joined(spans))


def test_flashinfer_can_find_the_ninja_of_an_environment_that_was_not_activated(gpu_stand_ins, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert why_unusable([Layer(4, 2, 64, 64, 0.125)], torch.float16, torch.device("cpu")) is None
    assert os.get_exec_path() == [str(tmp_path), sysconfig.get_path("scripts")]
