"""Writes a model with the shape of Qwen3.5-0.8B and random weights, for timings where its own cannot be had.

It magnifies rounding errors, so it says nothing of quality. llama.cpp's converter takes the folder, with --no-mtp.
gpu_speed.py's random Llama is made here too.
"""

import argparse
import json
import math
from collections.abc import Iterator
from itertools import chain, islice, product
from string import ascii_lowercase
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

LLAMA_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
QWEN3_5_0_8B = {
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "max_position_embeddings": 262144,
    "rope_theta": 1e7,
    "tie_word_embeddings": True,
}
# llama.cpp's converter takes only the tokenizers that it knows, by the ids that they give to a text.
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def save_random_llama(folder: str, shape: dict[str, int], device: str) -> Any:
    """Returns the model, in bfloat16. Its tokens are the 256 bytes, then short words, and last the end of a reply."""
    last = shape["vocab_size"] - 1
    model = _random_model(AutoConfig.for_model("llama", **shape, eos_token_id=last), device)
    model.save_pretrained(folder, max_shard_size="4GB")

    pieces = islice(chain(sorted(pre_tokenizers.ByteLevel.alphabet()), _words()), last)
    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>"])
    tokenizer.save(f"{folder}/tokenizer.json")
    return model


def save_random_hybrid(folder: str, shape: dict[str, Any]) -> None:
    """In bfloat16. Short words fill up the tokenizer, so that a server leaves out no part of the head."""
    lent = AutoTokenizer.from_pretrained(TOKENIZER)
    described = json.loads(lent.backend_tokenizer.to_str())
    vocab = described["model"]["vocab"]
    unused = (word for word in _words() if word not in vocab)
    vocab.update(zip(unused, range(len(vocab), shape["vocab_size"]), strict=False))
    PreTrainedTokenizerFast(  # type: ignore[no-untyped-call]
        tokenizer_object=Tokenizer.from_str(json.dumps(described)),
        chat_template=lent.chat_template,
        eos_token=lent.eos_token,
    ).save_pretrained(folder)

    model = _random_model(AutoConfig.for_model("qwen3_5_text", **shape, eos_token_id=lent.eos_token_id), "cpu")
    for name, values in model.state_dict().items():
        if name.endswith("dt_bias"):  # transformers' own makes most heads forget at once; Mamba starts with these steps
            values.uniform_(math.log(0.001), math.log(0.1))
        if name.endswith("conv1d.weight"):
            values.normal_(std=0.5)
    model.save_pretrained(folder)


def _random_model(config: Any, device: str) -> Any:
    torch.manual_seed(0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()  # type: ignore[no-untyped-call]


def _words() -> Iterator[str]:
    return ("".join(letters) for size in range(2, 6) for letters in product(ascii_lowercase, repeat=size))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m loadtest.random_model", description=__doc__)
    parser.add_argument("folder")
    save_random_hybrid(parser.parse_args().folder, QWEN3_5_0_8B)


if __name__ == "__main__":
    main()
