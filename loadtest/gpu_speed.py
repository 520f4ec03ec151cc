"""Times plain decoding of a random model with the shape of Llama 3 8B, beside `generate` and the bandwidth limit.

It needs a GPU with 32 GB and 16 GB of room in the temporary folder, and downloads nothing.
"""

import asyncio
import random
import tempfile
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import AutoConfig, AutoModelForCausalLM

from asyncspec.engine.driver import Engine
from asyncspec.types.config import EngineConfig
from asyncspec.types.plan import PAGE_SIZE
from asyncspec.types.request import Request, SamplingParams
from loadtest.table import number, table
from loadtest.torch_speed import Timing, time_engine, time_generate

LLAMA_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
SEQUENCES = (1, 8, 64)
PROMPT_TOKENS = 128
OUTPUT_TOKENS = 128


def compare(shape: dict[str, int], device: Any, bandwidth: float) -> str:
    """`bandwidth` is in bytes a second."""
    chance = random.Random(0)
    batches = [[chance.choices(range(shape["vocab_size"]), k=PROMPT_TOKENS) for _ in range(n)] for n in SEQUENCES]
    with tempfile.TemporaryDirectory() as folder:
        weight_bytes, peer_rates = _save_and_time_peer(folder, shape, device, batches)
        torch.cuda.empty_cache()
        engine = Engine(EngineConfig(model=folder, runner="torch", device=device, speculation="off"))
        rates = asyncio.run(_time_ours(engine, batches))

    runner = engine.info.runner
    context_bytes = runner.page_bytes / PAGE_SIZE * (PROMPT_TOKENS + OUTPUT_TOKENS / 2)
    rows = [["Sequences", "asyncspec tokens/s", "generate tokens/s", "Limit tokens/s", "Share of the limit"]]
    for count, rate, peer_rate in zip(SEQUENCES, rates, peer_rates, strict=True):
        limit = count * bandwidth / (weight_bytes + count * context_bytes)
        rows.append([str(count), number(rate), number(peer_rate), number(limit), f"{rate / limit:.0%}"])
    return f"{runner.hardware}, {runner.precision}, {bandwidth / 1e9:,.0f} GB/s\n\n{table(rows)}"


def _save_and_time_peer(
    folder: str, shape: dict[str, int], device: str, batches: list[list[list[int]]]
) -> tuple[int, list[float]]:
    """Also returns the bytes of the weights that every step reads: all but the embeddings."""
    config = AutoConfig.for_model("llama", **shape)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)  # type: ignore[no-untyped-call]
    model.eval().save_pretrained(folder, max_shard_size="4GB")
    tokenizer = Tokenizer(models.BPE({f"t{token}": token for token in range(shape["vocab_size"])}, []))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(f"{folder}/tokenizer.json")

    model.generation_config.eos_token_id = None
    time_generate(model, batches[0], max_new_tokens=8)
    rates = [_steady_rate([time_generate(model, prompts, max_new_tokens=OUTPUT_TOKENS)]) for prompts in batches]
    return sum(weight.nbytes for weight in model.parameters()) - model.get_input_embeddings().weight.nbytes, rates


async def _time_ours(engine: Engine, batches: list[list[list[int]]]) -> list[float]:
    params = SamplingParams(temperature=0, max_tokens=OUTPUT_TOKENS, ignore_eos=True)
    try:
        return [
            _steady_rate(await asyncio.gather(*(time_engine(engine, Request(prompt, params)) for prompt in prompts)))
            for prompts in batches
        ]
    finally:
        await engine.close()


def _steady_rate(timings: list[Timing]) -> float:
    """Tokens a second while every sequence is decoding: from when all have started until one finishes."""
    start, end = max(timing.arrivals[0] for timing in timings), min(timing.arrivals[-1] for timing in timings)
    tokens = sum(start < arrival <= end for timing in timings for arrival in timing.arrivals)
    return tokens / (end - start) if tokens else float("nan")


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("torch finds no NVIDIA GPU.")
    gpu = torch.cuda.get_device_properties(0)
    transfers = 2 * gpu.memory_clock_rate * 1000  # a second: the clock is in kHz, and both of its edges carry data
    print(compare(LLAMA_8B, "cuda", transfers * gpu.memory_bus_width / 8))


if __name__ == "__main__":
    main()
