"""Tiny random-weight checkpoints, with tokenizers trained on the spot."""

import copy
import functools
import json

from huggingface_hub import snapshot_download
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM_COMMIT = "12fd25f77366fa6b3b4b768ec3050bf629380bac"  # tests hold figures that were measured on these weights

SPECIAL = ["<|im_start|>", "<|im_end|>", "<|endoftext|>"]
EOS_IDS = [1, 2]
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
RECORD = {"name": "Ada", "age": 36, "tags": ["maths", "notes"], "address": {"city": "London"}, "active": True}
CORPUS = [
    json.dumps(RECORD),
    json.dumps(RECORD, indent=2),
    "The quick brown fox jumps over the lazy dog, and then the dog follows the fox into the forest.",
    "How are you? I am fine, thank you. What is the answer? The answer is null, true or false: 0123456789.",
    "system user assistant arguments think tool_call",
]


@functools.cache
def smollm():
    """Its folder."""
    return snapshot_download(SMOLLM, revision=SMOLLM_COMMIT, allow_patterns=["*.json", "model.safetensors"])


def byte_level_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    return tokenizer


def sentencepiece_tokenizer():
    """As Llama 2's: a leading space, "▁" for spaces, and byte fallback."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    lines = [line for text in CORPUS for line in text.splitlines()]
    trained.train_from_iterator(lines, trainers.BpeTrainer(vocab_size=180, show_progress=False))
    model = json.loads(trained.to_str())["model"]
    pieces = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *model["vocab"]]
    vocab = {piece: token for token, piece in enumerate(pieces)}

    tokenizer = Tokenizer(models.BPE(vocab, [tuple(merge) for merge in model["merges"]], byte_fallback=True))
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return tokenizer


def save_tiny_model(folder, family="llama", *, tokenizer=None, seed=0, max_shard_size="1GB", stacked=False, **config):
    """Writes a checkpoint with two EOS ids and a padded vocabulary, and returns its path.

    With `stacked`, tensors have the names that they have in memory, where one holds all of a layer's experts.
    """
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    defaults = {
        "vocab_size": 448,
        "hidden_size": 64,
        "intermediate_size": 160,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 1024,
        "initializer_range": 0.2,
        "bos_token_id": 0,
        "eos_token_id": EOS_IDS,
        "pad_token_id": None,
    }
    auto = AutoModelForImageTextToText if "vision_config" in config else AutoModelForCausalLM
    if "text_config" in config:
        defaults = {"text_config": defaults | config.pop("text_config")}
    torch.manual_seed(seed)
    model = auto.from_config(AutoConfig.for_model(family, **copy.deepcopy(defaults | config)))
    with torch.no_grad():
        for name, values in model.state_dict().items():
            if name.endswith("A_log"):  # as they start, most heads forget at once, which would hide a wrong state
                values.copy_(torch.linspace(-5, -1, len(values))[torch.randperm(len(values))])
            if name.endswith("conv1d.weight"):
                values.normal_(std=0.5)
            # Biases start at 0 and norms at 1, which would hide a mistake in either.
            if values.ndim == 1 or name.endswith("_bias"):
                values.add_(torch.randn_like(values) * 0.2)
    tensors = model.state_dict()
    if "mtp_num_hidden_layers" in config:  # transformers has no such layer, so a copy of the last stands in
        last = f"model.layers.{model.config.num_hidden_layers - 1}."
        tensors |= {name.replace(last, "mtp.layers.0."): tensors[name].clone() for name in tensors if last in name}
        tensors["mtp.fc.weight"] = torch.zeros(model.config.hidden_size, 2 * model.config.hidden_size)
    model.save_pretrained(folder, state_dict=tensors, max_shard_size=max_shard_size, save_original_format=not stacked)
    (tokenizer or byte_level_tokenizer()).save(str(folder / "tokenizer.json"))
    settings = {"eos_token": SPECIAL[1], "chat_template": CHAT_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return str(folder)
