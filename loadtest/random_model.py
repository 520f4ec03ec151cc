"""A Llama with random weights and a tokenizer that can spell anything, for timings on a machine without a model hub."""

from itertools import chain, islice, product
from string import ascii_lowercase
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM

LLAMA_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}


def save_random_llama(folder: str, shape: dict[str, int], device: str) -> Any:
    """Returns the model, in bfloat16. Its tokens are the 256 bytes, then short words, and last the end of a reply."""
    last = shape["vocab_size"] - 1
    config = AutoConfig.for_model("llama", **shape, eos_token_id=last)
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)  # type: ignore[no-untyped-call]
    model.eval().save_pretrained(folder, max_shard_size="4GB")

    words = ("".join(letters) for size in range(2, 6) for letters in product(ascii_lowercase, repeat=size))
    pieces = islice(chain(sorted(pre_tokenizers.ByteLevel.alphabet()), words), last)
    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>"])
    tokenizer.save(f"{folder}/tokenizer.json")
    return model
