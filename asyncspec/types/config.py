"""The engine's settings. The command line and the LLM class both end up here."""

import os
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from asyncspec.types.constraint import Backend
from asyncspec.types.errors import StartupError
from asyncspec.types.request import MAX_LOGPROBS

CPU_SEQUENCES, CPU_ROWS = 64, 512  # in a step, by default

_COUNTS = (
    "threads",
    "tensor_parallel_size",
    "max_model_len",
    "max_num_seqs",
    "max_num_batched_tokens",
    "max_waiting_requests",
    "kv_cache_tokens",
    "kv_cache_memory_bytes",
    "num_speculative_tokens",
    "ngram_prompt_lookup_min",
    "ngram_prompt_lookup_max",
)


class HubAccess(Struct, frozen=True):
    """Named as the hub's library takes them. None leaves each to that library's own settings."""

    cache_dir: str | None = None
    token: str | None = None


class EngineConfig(Struct, frozen=True, kw_only=True):
    model: str  # a hub name, a folder, a GGUF file, or owner/model:TYPE
    revision: str | None = None
    tokenizer: str | None = None  # another model's, with its chat template
    tokenizer_revision: str | None = None
    download_dir: str | None = None
    hf_token: str | None = None
    hf_overrides: dict[str, Any] | None = None  # fields of config.json
    trust_remote_code: bool = False
    generation_config: str = "vllm"  # whose sampling defaults: "vllm", "auto" for the model's, or a folder's
    override_generation_config: dict[str, Any] | None = None

    runner: Literal["auto", "native", "torch"] = "auto"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    dtype: Literal["auto", "float32", "float16", "bfloat16"] = "auto"  # of the torch runner
    quantization: Literal["int8", "int4", "none"] = "int8"  # of the native runner; torch heeds only "none"
    threads: int | None = None  # None: the cores this process may use
    gpu_memory_utilization: float = 0.9
    enforce_eager: bool = False
    tensor_parallel_size: int = 1  # ranks that share the model; `threads` is then for each

    max_model_len: int | None = None  # None: the model's own, or what the cache holds
    max_num_seqs: int | None = None  # for these two, None: by the device
    max_num_batched_tokens: int | None = None
    max_waiting_requests: int | None = 256  # None: no limit
    kv_cache_tokens: int | None = None  # None: from the memory available
    kv_cache_memory_bytes: int | None = None  # the most that the cache may take
    enable_prefix_caching: bool = True
    max_logprobs: Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)] = 20
    scheduling_policy: Literal["fcfs", "priority"] = "fcfs"
    hung_step_seconds: float | None = None  # None: a minute, and four times the forecast of the longest step

    speculation: Literal["auto", "fixed", "off"] = "auto"
    speculative_model: str | None = None  # a draft model, beside the drafters that are always there
    num_speculative_tokens: int = 16
    ngram_prompt_lookup_min: int = 1
    ngram_prompt_lookup_max: int = 4

    guided_decoding_backend: Backend = "auto"
    guided_decoding_disable_any_whitespace: bool = False  # these two hold for every request
    guided_decoding_disable_additional_properties: bool = False

    @property
    def hub_access(self) -> HubAccess:
        return HubAccess(os.path.expanduser(self.download_dir or "") or None, self.hf_token or None)

    @property
    def max_sequences(self) -> int:
        return self.max_num_seqs or CPU_SEQUENCES

    @property
    def max_rows(self) -> int:
        return self.max_num_batched_tokens or CPU_ROWS

    @property
    def log_rows(self) -> int:
        """The most rows of a sequence that may have to be run again: its last token's, and a draft's."""
        return 1 if self.speculation == "off" else min(1 + self.num_speculative_tokens, self.max_rows)

    def __post_init__(self) -> None:
        for name in _COUNTS:
            value = getattr(self, name)
            if value is not None and value < 1:
                raise StartupError(f"{name} must be at least 1, not {value}.")
        if self.ngram_prompt_lookup_min > self.ngram_prompt_lookup_max:
            raise StartupError("ngram_prompt_lookup_min must not exceed ngram_prompt_lookup_max.")
        if self.hung_step_seconds is not None and not self.hung_step_seconds > 0:
            raise StartupError(f"hung_step_seconds must be above 0, not {self.hung_step_seconds}.")
        if not 0 < self.gpu_memory_utilization <= 1:
            raise StartupError("gpu_memory_utilization must be above 0 and at most 1.")
