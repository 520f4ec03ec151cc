"""The Runner: a model that transformers loads, under our attention and our sampler."""

import gc
import logging
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from msgspec import Struct
from msgspec.structs import replace
from torch import Tensor
from torch.nn.functional import pad

from asyncspec.models.checkpoint import Checkpoint
from asyncspec.runners.host import available_cores, available_memory
from asyncspec.runners.torch.attention import Backend, Pages
from asyncspec.runners.torch.batch import Batch, Spans
from asyncspec.runners.torch.flashinfer.attention import FlashInferBackend
from asyncspec.runners.torch.flashinfer.trials import proven_attention
from asyncspec.runners.torch.forward import Forward, Inputs
from asyncspec.runners.torch.graphs import Graphs, buckets_for
from asyncspec.runners.torch.layers import find_layers
from asyncspec.runners.torch.model import explaining_failure, load_model
from asyncspec.runners.torch.recurrent.modules import take_over
from asyncspec.runners.torch.recurrent.scans import plain_scan
from asyncspec.runners.torch.recurrent.states import States
from asyncspec.runners.torch.recurrent.trial import proven_kernels
from asyncspec.runners.torch.sampler import Sampler
from asyncspec.runners.torch.sdpa import SdpaBackend
from asyncspec.runners.torch.tables import Changes, Table, upload
from asyncspec.runners.torch.transformers_internals import reserving_no_memory
from asyncspec.runners.torch.weights.precision import describe_weights
from asyncspec.types.config import EngineConfig
from asyncspec.types.errors import StartupError, UnsupportedError
from asyncspec.types.mask import Mask, mask_of
from asyncspec.types.plan import PAGE_SIZE, Picks, Plan, Row, Run, Sampling, StateUse, pages_for
from asyncspec.types.runner import RunnerInfo

logger = logging.getLogger(__name__)

_GPU_MARGIN_BYTES = 2**30  # for what a trial step misses: the graphs' buffers, and a draft model's step
_TRIAL_ROWS = 1024  # enough to fill a chunk of the sampler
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
            # One block for all weights could not give back the memory of those that are replaced by joined ones.
            with reserving_no_memory():
                self._model, max_positions = load_model(checkpoint, config, self._device, ranks)
            precision, weight_bytes = describe_weights(self._model, checkpoint)
            with torch.inference_mode():
                recurrence = take_over(self._model)
                self._layers = find_layers(self._model)
                self._dtype: torch.dtype = self._model.dtype
                self._backend = self._choose_backend()
                fla = proven_kernels(recurrence, self._dtype) if recurrence and _wants_fla(self._device) else None
                self._states: States | None = None
                if recurrence:
                    self._states = States(recurrence, fla or partial(plain_scan, recurrence), self._dtype, config)
                fast = isinstance(self._backend, FlashInferBackend)
                self._forward = Forward(self._model, self._layers, max_positions, flashinfer=fast, sharded=ranks > 1)

        self._embeddings: int = self._model.config.get_text_config().vocab_size
        self._buckets = buckets_for(config.max_rows, config.max_sequences)
        self.kernels = ("FlashInfer" if fast else "SDPA") + ", FLA" * bool(fla)
        self._wants_graphs = not config.enforce_eager and bool(fla or not recurrence)
        self._graphs: Graphs | None = None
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
            state_bytes=self._states.state_bytes if self._states else 0,
            log_bytes=self._states.log_bytes if self._states else 0,
            on_gpu=on_gpu,
            queues=on_gpu,
            chains=on_gpu,
        )

    def cache_bytes(self) -> int:
        return self._gpu_cache_bytes() if self.info.on_gpu else available_memory() // 2

    def allocate(self, pages: int, window_pages: int = 0, live_states: int = 0, saved_states: int = 0) -> None:
        try:
            self._create_pages(pages)
            if self._states:
                self._states.create(live_states, saved_states)
        except RuntimeError:  # torch's out-of-memory error, on the CPU and on a GPU
            states = f" and {live_states + saved_states} states" if self._states else ""
            raise StartupError(f"A cache of {pages * PAGE_SIZE} tokens{states} does not fit in memory.") from None
        if isinstance(self._backend, FlashInferBackend) and self._wants_graphs:
            try:
                self._graphs = self._capture(self._backend, pages)
            except torch.OutOfMemoryError:
                raise StartupError(
                    "The CUDA graphs do not fit beside the cache; lower gpu_memory_utilization."
                ) from None
        self._warm_up(2, 2)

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
        if self._states:
            self._states.check(batch.uses)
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
        """[scored rows, vocabulary], with the larger of the model's vocabulary and the tokenizer's."""
        self._pages.apply(replace(batch.pages, seats=batch.seats + 1))  # the first seat is for padding
        batch = batch.short_first()
        spans, tokens = Spans(batch.seats + 1, batch.starts, batch.lengths, self._pages), self._tokens(batch)
        if self._embeddings < self._vocab_size:  # an id out of range would fail the whole batch, or the whole GPU
            tokens = tokens.clamp(max=self._embeddings - 1)
        uses = self._states.begin(batch.uses) if self._states and batch.uses else None
        hidden = self._graphs.run(spans, tokens, uses) if self._graphs else None
        if hidden is not None and self._forward.head:
            logits = self._forward.head(hidden.index_select(0, upload(batch.scored, np.int64, self._device)))
        else:
            self._backend.plan(spans)
            indices = upload(np.concatenate([*spans.locate(), batch.scored]), np.int64, self._device)
            positions, slots, scored = indices.tensor_split([len(tokens), 2 * len(tokens)])
            mix = self._states.plan(uses) if self._states and uses else None
            logits = self._forward.logits(Inputs(self._backend, mix, tokens, positions, slots), scored)
        missing = self._vocab_size - logits.shape[1]
        return pad(logits, (0, missing), value=torch.finfo(logits.dtype).min) if missing > 0 else logits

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
        self._model = self._graphs = self._states = self._step = self._last = None
        self._backend = SdpaBackend([], self._dtype, self._device)
        self._sampler = Sampler(self._vocab_size, torch.device("cpu"))
        self._forward.close()
        gc.collect()  # a transformers model has reference cycles
        torch.cuda.empty_cache()

    def _choose_backend(self) -> Backend:
        if _wants_flashinfer(self._device):
            logger.info("Trying FlashInfer, which compiles its kernels for some minutes on first use.")
            try:
                return proven_attention(self._layers, self._dtype, self._device)
            except UnsupportedError as obstacle:
                logger.warning("Attention uses SDPA, without CUDA graphs, because %s.", obstacle)
        return SdpaBackend(self._layers, self._dtype, self._device)

    def _hardware(self) -> str:
        threads = torch.get_num_threads()
        cpu = f"cpu, {threads} thread{'s' * (threads > 1)}"
        processor = torch.cuda.get_device_name() if self._device.type == "cuda" else cpu
        return f"{processor}, {self.kernels}"

    def _gpu_cache_bytes(self) -> int:
        """What is left beside the largest step. Its trial samples only some rows, since the sampler works in chunks."""
        tokens = self._config.max_rows
        sampled = min(tokens, _TRIAL_ROWS)
        self._create_pages(0)
        torch.cuda.reset_peak_memory_stats()
        self._warm_up(tokens, sampled)
        step = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        allowed = int(total * self._config.gpu_memory_utilization) - (total - free)
        # With prompt logprobs, every row has logits. Gathering them from the ranks, or padding them, makes copies.
        copies = 1 + 2 * self._sharded + (self._embeddings < self._vocab_size)
        logits = copies * (tokens - sampled) * max(self._embeddings, self._vocab_size) * self._dtype.itemsize
        graphs = step * self._buckets[-1] // tokens  # they have a pool of their own
        return max(0, allowed - step - logits - graphs - _GPU_MARGIN_BYTES)

    @torch.inference_mode()
    def _create_pages(self, count: int) -> None:
        """Page `count` is the scratch page, for padding and warming up."""
        self._scratch, self._graphs = count, None
        self._pages.apply(Changes.of([0], [0], [[count]]))
        self._forward.cache = [Pages.empty(count + 1, layer, self._dtype, self._device) for layer in self._layers]

    @torch.inference_mode()
    def _capture(self, backend: FlashInferBackend, pages: int) -> Graphs | None:
        if not self._forward.head:
            logger.warning("This model runs without CUDA graphs, since its head cannot be run apart from its layers.")
            return None
        # Sequences share pages, so the lists can add up to more than the cache holds. A padding span has one page.
        longest = min(pages + 1, pages_for(self.info.max_positions))
        page_lists = torch.zeros(self._buckets[-1] * longest, dtype=torch.int32, device=self._device)
        backends: dict[int, Backend] = {size: backend.for_graph(size, page_lists) for size in self._buckets}
        try:
            return Graphs(self._forward.hidden, backends, self._pages, 0, self._states)
        except torch.OutOfMemoryError:  # other ranks may have captured, and all must use graphs or none
            raise
        except RuntimeError as error:
            logger.warning("This model runs without CUDA graphs, since it cannot be captured: %s", error)
            return None

    def _warm_up(self, tokens: int, sampled: int) -> None:
        """One step on the scratch page, in as many runs as the context needs. It samples in the costliest way."""
        plan = []
        for first in range(0, tokens, self.info.max_positions):
            length = min(tokens - first, self.info.max_positions)
            rows = [Row(0)] * min(length, sampled - first)
            pages = [self._scratch] * pages_for(length)
            state = StateUse(self._states.scratch, 0, length - 1) if self._states else None
            plan.append(Run([0] * length, 0, pages, rows, _COSTLIEST_SAMPLING, prompt=[0], state=state, teaches=True))
        self.forward(plan)
        mask = mask_of([0], self._vocab_size)
        self.pick([[mask] * len(run.rows) for run in plan])()
        self._last = None  # every rank warms up, but from now on only the first picks


def _wants_fla(device: torch.device) -> bool:
    return device.type == "cuda"


def _wants_flashinfer(device: torch.device) -> bool:
    return device.type == "cuda"
