"""Paged attention on FlashInfer. Its prefill wrapper serves chunks, decodes and uneven drafts in one ragged batch."""

import os
import shutil
import sysconfig
from typing import Any

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor

from asyncspec.runners.torch.attention import Layer, Pages
from asyncspec.runners.torch.batch import Spans, ints
from asyncspec.runners.torch.sdpa import SdpaBackend
from asyncspec.runners.torch.tables import Changes, Ints, Table
from asyncspec.types.plan import PAGE_SIZE

_HEAD_SIZES = (64, 128, 192, 256)
_MIN_WORKSPACE_BYTES = 128 * 2**20
_LARGEST_TILE = 128  # pairs of a query and a head


class Bucket(Struct, frozen=True):
    """The batch size that one CUDA graph is captured for."""

    tokens: int
    spans: int


class FlashInferBackend:
    """With a bucket, its metadata stays at fixed addresses, so that a captured graph follows each new plan."""

    def __init__(
        self, layers: list[Layer], dtype: torch.dtype, workspace: Tensor, bucket: Bucket | None = None, pages: int = 0
    ) -> None:
        """`pages` bounds the total length of a bucket's page lists."""
        self._dtype = dtype
        self._wrappers = {layer: _wrapper(workspace, bucket, pages) for layer in set(layers)}

    def plan(self, spans: Spans) -> None:
        # FlashInfer reads these three on the host. It uploads them asynchronously, so a step must not reuse them.
        page_counts = spans.page_counts
        query_bounds, page_bounds = (_int32(np.append(0, each.cumsum())) for each in (spans.lengths, page_counts))
        last_page_lengths = _int32((spans.starts + spans.lengths - 1) % PAGE_SIZE + 1)
        pages = spans.pages.gather(spans.seats, page_counts)
        for layer, wrapper in self._wrappers.items():
            wrapper.plan(
                qo_indptr=query_bounds,
                paged_kv_indptr=page_bounds,
                paged_kv_indices=pages,
                paged_kv_last_page_len=last_page_lengths,
                num_qo_heads=layer.heads,
                num_kv_heads=layer.kv_heads,
                head_dim_qk=layer.key_size,
                page_size=PAGE_SIZE,
                causal=True,
                sm_scale=layer.scale,
                window_left=-1 if layer.window is None else layer.window - 1,
                logits_soft_cap=layer.softcap,
                q_data_type=self._dtype,
            )

    def attend(self, layer: Layer, query: Tensor, pages: Pages, sinks: Tensor | None) -> Tensor:
        output: Tensor = self._wrappers[layer].run(query.contiguous(), (pages.keys, pages.values))
        return output


def new_workspace(layers: list[Layer], buckets: list[Bucket], device: torch.device) -> Tensor:
    """Under a graph, every tile of queries keeps float32 partial results here, which can outgrow the usual size."""
    size = _MIN_WORKSPACE_BYTES
    for layer in set(layers):
        for bucket in buckets:
            rows = bucket.tokens * layer.heads + (bucket.spans + 1) * _LARGEST_TILE * layer.kv_heads
            size = max(size, rows * (layer.value_size + 1) * 4)
    return torch.zeros(size, dtype=torch.uint8, device=device)


def why_unusable(layers: list[Layer], dtype: torch.dtype, device: torch.device) -> str | None:
    """Why FlashInfer cannot serve these layers, if it cannot. The first trial compiles kernels for minutes."""
    if dtype not in (torch.float16, torch.bfloat16):
        return "FlashInfer takes only float16 and bfloat16"
    for layer in layers:
        if layer.key_size not in _HEAD_SIZES or layer.value_size != layer.key_size:
            return f"FlashInfer lacks heads with keys of size {layer.key_size} and values of size {layer.value_size}"
        if layer.sinks:
            return "FlashInfer's kernel lacks attention sinks"
    if not shutil.which("ninja"):  # FlashInfer runs it by name, and our environment may not have been activated
        os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
    try:
        agrees = all(_agrees_with_sdpa(layer, dtype, device) for layer in set(layers))
    except ImportError as error:
        return f"FlashInfer, of the cuda extra, is not installed ({error})"
    except Exception as error:  # most often there is no nvcc to compile with
        return f"FlashInfer failed its trial ({str(error).strip().partition(chr(10))[0]})"
    return None if agrees else "FlashInfer's result differed from SDPA's in a trial"


def _agrees_with_sdpa(layer: Layer, dtype: torch.dtype, device: torch.device) -> bool:
    generator = torch.Generator(device).manual_seed(0)
    spans = Spans(ints([0, 1, 2]), ints([0, 17, 14]), ints([20, 1, 4]), Table(device))
    spans.pages.apply(Changes.of(spans.seats, [0, 0, 0], [[3, 1], [0, 2], [5, 4]]))
    cache_shape = (6, PAGE_SIZE, layer.kv_heads, layer.key_size)
    query, keys, values = (
        torch.randn(shape, generator=generator, dtype=dtype, device=device)
        for shape in [(25, layer.heads, layer.key_size), cache_shape, cache_shape]
    )
    query /= layer.scale * layer.key_size**0.5  # scores of about 1, which half precision holds well
    outputs = []
    for backend in (
        FlashInferBackend([layer], dtype, new_workspace([], [], device)),
        SdpaBackend([layer], dtype, device),
    ):
        backend.plan(spans)
        outputs.append(backend.attend(layer, query, Pages(keys, values), None))
    return torch.allclose(outputs[0], outputs[1], atol=0.05, rtol=0.05)


def _wrapper(workspace: Tensor, bucket: Bucket | None, pages: int) -> Any:
    from flashinfer import BatchPrefillWithPagedKVCacheWrapper

    if bucket is None:
        return BatchPrefillWithPagedKVCacheWrapper(workspace, kv_layout="NHD", backend="fa2")
    return BatchPrefillWithPagedKVCacheWrapper(
        workspace,
        kv_layout="NHD",
        backend="fa2",
        use_cuda_graph=True,
        qo_indptr_buf=workspace.new_zeros(bucket.spans + 1, dtype=torch.int32),
        paged_kv_indptr_buf=workspace.new_zeros(bucket.spans + 1, dtype=torch.int32),
        paged_kv_indices_buf=workspace.new_zeros(pages, dtype=torch.int32),
        paged_kv_last_page_len_buf=workspace.new_zeros(bucket.spans, dtype=torch.int32),
    )


def _int32(values: Ints) -> Tensor:
    return torch.from_numpy(values.astype(np.int32))
