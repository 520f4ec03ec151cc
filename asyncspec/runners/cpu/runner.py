"""The Runner protocol on the C++ kernels."""

import os
import time
from collections.abc import Callable, Sequence

from tqdm import tqdm

from asyncspec.models.checkpoint import Checkpoint
from asyncspec.runners.cpu._native import Runner, instruction_sets
from asyncspec.runners.cpu.packed_cache import CacheEntry
from asyncspec.runners.cpu.weights import Weights
from asyncspec.runners.host import available_cores, available_memory
from asyncspec.types.config import EngineConfig
from asyncspec.types.errors import StartupError
from asyncspec.types.events import Logprob
from asyncspec.types.mask import Mask
from asyncspec.types.plan import Picks, Plan, Row, Run, Sampling, StateUse
from asyncspec.types.runner import RunnerInfo

INSTRUCTION_SET_VARIABLE = "ASYNCSPEC_INSTRUCTION_SET"
WORTH_SECONDS = 3.0  # of packing; what takes longer is kept on disk
_CACHE_SHARE = 0.5  # of the available memory; the rest is for guides, a draft model and the machine's other work


class NativeRunner:
    healthy = True

    def __init__(self, checkpoint: Checkpoint, config: EngineConfig, vocab_size: int) -> None:
        """Raises UnsupportedError if the kernels cannot take the model."""
        instruction_set = _choose_instruction_set()
        threads = config.threads or available_cores()
        quantized = config.quantization != "none"
        with checkpoint.open_weights(config) as (architecture, tensors):
            weights = Weights(architecture, tensors, config.quantization)
            _check_room(weights.bytes, checkpoint.name)
            layers = len(architecture.layers)

            def build(fills: bool) -> Runner:
                with tqdm(desc=f"Loading {checkpoint.name}", total=layers, unit="layer", leave=False, delay=0.2) as bar:
                    return Runner(
                        architecture, weights, fills, quantized, vocab_size, instruction_set, threads, bar.update
                    )

            try:
                if config.quantization == "int4":
                    self._native = _cached(build, CacheEntry(checkpoint, weights, instruction_set))
                else:
                    self._native = build(True)
            except MemoryError:
                raise StartupError(f"There is too little memory for the weights of {checkpoint.name}.") from None
            except (OSError, RuntimeError) as error:
                raise StartupError(f"{checkpoint.name} could not be loaded: {str(error).rstrip('.')}.") from None
        self.info = RunnerInfo(
            name="native",
            hardware=f"{instruction_set}, {threads} thread{'s' * (threads > 1)}",
            precision=weights.precision if quantized else "float32",
            max_positions=architecture.max_positions,
            page_bytes=self._native.page_bytes(),
            weight_bytes=sum(matrix.size for matrix in self._native.matrices()),
            window=architecture.window,
            window_page_bytes=self._native.window_page_bytes(),
            state_bytes=self._native.state_bytes(),
            log_bytes=self._native.log_row_bytes() * config.log_rows,
            queues=True,
        )
        self._log_rows = config.log_rows
        self._wants_logprobs: list[bool] = []  # of each run of the step

    def cache_bytes(self) -> int:
        return int(available_memory() * _CACHE_SHARE)

    def allocate(self, pages: int, window_pages: int = 0, live_states: int = 0, saved_states: int = 0) -> None:
        info = self.info
        try:
            self._native.allocate(pages, window_pages, live_states, saved_states, self._log_rows)
        except (MemoryError, TypeError):  # TypeError means that a count overflows a C++ int
            size = pages * info.page_bytes + window_pages * info.window_page_bytes
            size += (live_states + saved_states) * info.state_bytes + live_states * info.log_bytes
            raise StartupError(f"There is no room for a cache of {size:,} bytes.") from None
        state = StateUse(live=0, since=0, until=1) if info.state_bytes else None
        self.forward([Run([0], 0, [0], [Row(key=0)], Sampling(), window_pages=[0] if info.window else [], state=state)])
        self.pick([[None]])()

    def forward(self, plan: Plan) -> None:
        self._wants_logprobs = [run.sampling.logprobs is not None for run in plan]
        self._native.forward(plan)

    def pick(self, masks: Sequence[Sequence[Mask | None]]) -> Callable[[], list[Picks]]:
        runs = zip(self._native.pick(masks), self._wants_logprobs, self._native.likeliest, strict=True)
        found = [
            Picks([pick[0] for pick in picks], [Logprob(*pick) for pick in picks] if wants_logprobs else [], likeliest)
            for picks, wants_logprobs, likeliest in runs
        ]
        return lambda: found

    def abort(self, reason: str) -> None:
        """A step waits for no other process."""

    def close(self) -> None:
        vars(self).pop("_native", None)


def _cached(build: Callable[[bool], Runner], entry: CacheEntry) -> Runner:
    if entry.is_current():
        runner = build(False)
        if entry.read_into(runner.matrices()):
            return runner
        del runner
    started = time.monotonic()
    runner = build(True)
    if time.monotonic() - started > WORTH_SECONDS:
        entry.write(runner.matrices())
    return runner


def _check_room(needed: int, name: str) -> None:
    """Memory is taken only as it is written, so without this check the system would kill the process instead."""
    if needed > (room := available_memory()):
        raise StartupError(f"The weights of {name} need {needed / 1e9:.1f} GB of memory, and {room / 1e9:.1f} is free.")


def _choose_instruction_set() -> str:
    runnable = instruction_sets()
    chosen = os.environ.get(INSTRUCTION_SET_VARIABLE, "").strip().lower() or runnable[0]
    if chosen not in runnable:
        raise StartupError(f"{INSTRUCTION_SET_VARIABLE} is {chosen}, but this CPU runs {', '.join(runnable)}.")
    return chosen
