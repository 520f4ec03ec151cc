"""The Runner: transformers' model code, our attention, our sampler."""

import gc
import logging
from collections.abc import Callable, Sequence

import numpy as np
import torch
from msgspec import Struct
from msgspec.structs import replace
from torch import Tensor
from torch.nn.functional import pad

from asyncspec.models.checkpoint import Checkpoint
from asyncspec.runners.host import available_cores, available_memory
from asyncspec.runners.torch import flashinfer
from asyncspec.runners.torch.attention import Backend, PagedPass, Pages, call_model
from asyncspec.runners.torch.batch import Batch, Spans
from asyncspec.runners.torch.graphs import Graphs, buckets_for
from asyncspec.runners.torch.layers import find_layers
from asyncspec.runners.torch.model import explaining_failure, load_model
from asyncspec.runners.torch.precision import describe_weights
from asyncspec.runners.torch.sampler import Sampler
from asyncspec.runners.torch.sdpa import SdpaBackend
from asyncspec.runners.torch.tables import Changes, Table, upload
from asyncspec.runners.torch.tuning import optimize_modules
from asyncspec.types.config import EngineConfig
from asyncspec.types.errors import StartupError
from asyncspec.types.mask import Mask, mask_of
from asyncspec.types.plan import PAGE_SIZE, Picks, Plan, Row, Run, Sampling, pages_for
from asyncspec.types.runner import RunnerInfo

logger = logging.getLogger(__name__)

_GPU_MARGIN_BYTES = 2**30  # for what a trial step misses: CUDA graphs and FlashInfer's buffers, a draft model's too
_COSTLIEST_SAMPLING = Sampling(temperature=1.0, top_p=0.9, repetition_penalty=1.1, logprobs=1)


class _Picked(Struct):
    """The latest step's picks, to which the next may refer."""

    batch: Batch
    tokens: Tensor  # of its scored rows, on the device
    picks: list[Picks] = []  # once they have been read


class TorchRunner:
    healthy = True

    def __init__(
        self, checkpoint: Checkpoint, config: EngineConfig, vocab_size: int, device: str, ranks: int = 1
    ) -> None:
        """With several `ranks`, it holds one shard of the model, and every rank must make the same calls."""
        self._config = config
        self._vocab_size = vocab_size
        self._device = torch.device(device)
        torch.set_num_threads(config.threads or available_cores())
        with explaining_failure(checkpoint):
            self._model, max_positions = load_model(checkpoint, config, self._device, ranks)
            precision, weight_bytes = describe_weights(self._model, checkpoint)
            with torch.inference_mode():
                optimize_modules(self._model)
                self._layers = find_layers(self._model)

        self._dtype: torch.dtype = self._model.dtype
        self._embeddings: int = self._model.config.get_text_config().vocab_size
        self._buckets = buckets_for(config.max_rows, config.max_sequences)
        self._workspace: Tensor | None = None  # None unless attention uses FlashInfer
        self._backend = self._choose_backend()
        self.attention = "SDPA" if self._workspace is None else "FlashInfer"
        self._graphs: Graphs | None = None
        self._cache: list[Pages] = []
        self._sharded = ranks > 1
        self._pages = Table(self._device)
        self._sampler = Sampler(vocab_size, self._device)
        self._step: tuple[Plan, Batch, Tensor] | None = None  # between forward and pick
        self._last: _Picked | None = None
        on_gpu = self._device.type == "cuda"
        token_size = sum(layer.kv_heads * (layer.key_size + layer.value_size) for layer in self._layers)
        self.info = RunnerInfo(
            name="torch",
            hardware=self._hardware(),
            precision=precision,
            max_positions=max_positions,
            weight_bytes=weight_bytes,
            page_bytes=PAGE_SIZE * token_size * self._dtype.itemsize,
            on_gpu=on_gpu,
            queues=on_gpu,
            chains=on_gpu,
        )

    def cache_bytes(self) -> int:
        return self._gpu_cache_bytes() if self.info.on_gpu else available_memory() // 2

    def allocate(self, pages: int, window_pages: int = 0) -> None:
        try:
            self._create_pages(pages)
        except RuntimeError:  # torch's out-of-memory error, on the CPU and on a GPU
            raise StartupError(f"A cache of {pages * PAGE_SIZE} tokens does not fit in memory.") from None
        if self._workspace is not None and not self._config.enforce_eager:
            try:
                self._graphs = self._capture(self._workspace, pages)
            except torch.OutOfMemoryError:
                raise StartupError(
                    "The CUDA graphs do not fit beside the cache; lower gpu_memory_utilization."
                ) from None
        self._warm_up(2)

    def forward(self, plan: Plan) -> None:
        self.start(plan, self.make_batch(plan))

    def make_batch(self, plan: Plan) -> Batch:
        """Raises ValueError for an index out of range, which on a GPU would read stray memory or end the process."""
        self._step = None
        batch, ids = Batch.of(plan), max(self._embeddings, self._vocab_size)
        ends, pages = batch.starts + batch.lengths, batch.pages
        bad = (batch.starts < 0) | (batch.lengths < 1) | (ends > self.info.max_positions)
        if bad.any() or any(len(run.rows) > len(run.tokens) for run in plan):
            raise ValueError("A run is empty, lies outside the model's context, or has more rows than tokens.")
        known = len(self._last.batch.seats) if self._last else 0
        if batch.tokens.min() < -known or batch.tokens.max() >= ids:
            raise ValueError("A run has a token outside the vocabulary.")
        outside = (pages.values < 0) | (pages.values > self._scratch)
        if (pages.kept + pages.added != -(-ends // PAGE_SIZE)).any() or outside.any() or batch.seats.min() < 0:
            raise ValueError("A run's pages do not match its length, or lie outside the cache.")
        if self._last and (chained := batch.tokens < 0).any():
            last = self._last.batch
            final_tokens = last.lengths.cumsum()[~batch.tokens[chained]] - 1
            if not np.isin(final_tokens, last.scored).all():
                raise ValueError("A run has a token outside the vocabulary, or refers to a run without a pick.")
            batch.tokens[chained] = ~last.scored.searchsorted(final_tokens)
        return batch

    def start(self, plan: Plan, batch: Batch) -> None:
        self._step = plan, batch, self.compute(batch)

    @torch.inference_mode()
    def compute(self, batch: Batch) -> Tensor:
        seats = batch.seats + 1  # the first is for padding
        self._pages.apply(replace(batch.pages, seats=seats))
        spans, tokens = Spans(seats, batch.starts, batch.lengths, self._pages), self._tokens(batch)
        logits = self._graphs.run(spans, tokens, batch.scored) if self._graphs else None
        if logits is None:
            self._backend.plan(spans)
            inputs = upload(np.concatenate([*spans.locate(), batch.scored]), np.int64, self._device)
            logits = self._logits(self._backend, tokens, *inputs.tensor_split([len(tokens), 2 * len(tokens)]))
        return logits

    @torch.inference_mode()
    def pick(self, masks: Sequence[Sequence[Mask | None]]) -> Callable[[], list[Picks]]:
        assert self._step, "pick follows forward"
        (plan, batch, logits), self._step = self._step, None
        tokens, read = self._sampler.pick([self._resolved(run) if run.output else run for run in plan], logits, masks)
        last = self._last = _Picked(batch, tokens)

        def remember() -> list[Picks]:
            last.picks = read()
            return last.picks

        return remember

    def _tokens(self, batch: Batch) -> Tensor:
        tokens = upload(batch.tokens, np.int64, self._device)
        if batch.tokens.min() >= 0:
            return tokens
        if self._last:  # only the first rank picks
            picked = self._last.tokens.index_select(0, (~tokens).clamp_(min=0))
            tokens = torch.where(tokens < 0, picked, tokens).clamp_(min=0)  # logits that are not numbers pick -1
        if self._sharded:
            torch.distributed.broadcast(tokens, 0)
        return tokens

    def _resolved(self, run: Run) -> Run:
        """By now the previous picks have been read, so the sampler need not know of references to them."""
        if run.output[-1] >= 0 or not self._last:
            return run
        return replace(run, output=run.output[:-1] + self._last.picks[~run.output[-1]].tokens)

    def abort(self, reason: str) -> None:
        """A step waits for no other process."""

    def close(self) -> None:
        self._model = self._graphs = self._workspace = self._step = self._last = None
        self._backend = SdpaBackend([], self._dtype, self._device)
        self._cache = []
        gc.collect()  # a transformers model has reference cycles
        torch.cuda.empty_cache()

    def _logits(self, backend: Backend, tokens: Tensor, positions: Tensor, slots: Tensor, scored: Tensor) -> Tensor:
        """[scored rows, vocabulary], with the larger of the model's vocabulary and the tokenizer's."""
        if self._embeddings < self._vocab_size:  # an id out of range would fail the whole batch, or the whole GPU
            tokens = tokens.clamp(max=self._embeddings - 1)
        attend = PagedPass(backend, self._layers, self._cache, slots)
        logits = call_model(self._model, tokens, positions, scored, attend)
        missing = self._vocab_size - logits.shape[1]
        return pad(logits, (0, missing), value=torch.finfo(logits.dtype).min) if missing > 0 else logits

    def _choose_backend(self) -> Backend:
        if _wants_flashinfer(self._device):
            logger.info("Trying FlashInfer, which compiles its kernels for some minutes on first use.")
            reason = flashinfer.why_unusable(self._layers, self._dtype, self._device)
            if reason is None:
                self._workspace = flashinfer.new_workspace(self._layers, self._buckets, self._device)
                return flashinfer.FlashInferBackend(self._layers, self._dtype, self._workspace)
            logger.warning("Attention uses SDPA, without CUDA graphs, because %s.", reason)
        return SdpaBackend(self._layers, self._dtype, self._device)

    def _hardware(self) -> str:
        threads = torch.get_num_threads()
        cpu = f"cpu, {threads} thread{'s' * (threads > 1)}"
        processor = torch.cuda.get_device_name() if self._device.type == "cuda" else cpu
        return f"{processor}, {self.attention}"

    def _gpu_cache_bytes(self) -> int:
        torch.cuda.reset_peak_memory_stats()
        self._create_pages(0)
        self._warm_up(self._config.max_rows)
        step = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        allowed = int(total * self._config.gpu_memory_utilization) - (total - free)
        # A step's memory counts twice, because the CUDA graphs have their own pool.
        return max(0, allowed - 2 * step - _GPU_MARGIN_BYTES)

    @torch.inference_mode()
    def _create_pages(self, count: int) -> None:
        """Page `count` is the scratch page, for padding and warming up."""
        self._scratch = count
        self._pages.apply(Changes.of([0], [0], [[count] * pages_for(self._buckets[-1].tokens)]))
        self._cache = [Pages.empty(count + 1, layer, self._dtype, self._device) for layer in self._layers]

    @torch.inference_mode()
    def _capture(self, workspace: Tensor, pages: int) -> Graphs | None:
        # Sequences share pages, so the lists can add up to more than the cache holds.
        longest = max(min(pages, pages_for(self.info.max_positions)), pages_for(self._buckets[-1].tokens))
        backends: dict[flashinfer.Bucket, Backend] = {
            bucket: flashinfer.FlashInferBackend(self._layers, self._dtype, workspace, bucket, bucket.spans * longest)
            for bucket in self._buckets
        }
        logits = torch.empty(self._buckets[-1].tokens, max(self._embeddings, self._vocab_size), device=self._device)
        try:
            return Graphs(self._logits, backends, logits, self._pages, 0)
        except torch.OutOfMemoryError:  # other ranks may have captured, and all must use graphs or none
            raise
        except RuntimeError as error:
            logger.warning("This model runs without CUDA graphs, since it cannot be captured: %s", error)
            return None

    def _warm_up(self, tokens: int) -> None:
        """One step on the scratch page, with every row sampled in the costliest way."""
        tokens = min(tokens, self.info.max_positions)
        pages = [self._scratch] * pages_for(tokens)
        self.forward([Run([0] * tokens, 0, pages, [Row(0)] * tokens, _COSTLIEST_SAMPLING, prompt=[0])])
        self.pick([[mask_of([0], self._vocab_size)] * tokens])()
        self._last = None  # every rank warms up, but from now on only the first picks


def _wants_flashinfer(device: torch.device) -> bool:
    return device.type == "cuda"
