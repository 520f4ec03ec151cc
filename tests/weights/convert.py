"""A program that runs llama.cpp's converter on many checkpoints: convert.py LLAMA_CPP FOLDER...

Each folder gets plain.gguf, with its projections apart, and fused.gguf. Of a tokenizer they have only the tokens.
"""

import json
import sys
from pathlib import Path


def main(source, *folders):
    sys.path[:0] = [f"{source}/gguf-py", source]  # the converter needs its own, newer, gguf package
    import gguf
    from conversion import ModelBase, ModelType, get_model_architecture, get_model_class

    for folder in map(Path, folders):
        kind = get_model_class(get_model_architecture(ModelBase.load_hparams(folder, False), ModelType.TEXT))
        kind.set_vocab = list_tokens
        kind.no_mtp = "mtp_num_hidden_layers" not in (folder / "config.json").read_text()
        stacks = gguf.MODEL_TENSOR.FFN_GATE_UP_EXP in gguf.MODEL_TENSORS[kind.model_arch]
        for name, options in [("plain", {}), ("fused", {"fuse_qkv": True, "fuse_gate_up_exps": stacks})]:
            model = kind(folder, gguf.LlamaFileType.ALL_F32, folder / f"{name}.gguf", eager=True, **options)
            if not options:
                model._SHARED_INPUT_MERGES = ()
            elif kind.model_arch == gguf.MODEL_ARCH.QWEN3NEXT:
                keep_whole(model, "in_proj_qkvz.weight")
            model.write()


def list_tokens(model):
    """transformers counts them."""
    vocab = json.loads((model.dir_model / "tokenizer.json").read_text())["model"]["vocab"]
    model.gguf_writer.add_token_list(sorted(vocab, key=vocab.get))


def keep_whole(model, suffix):
    """As Qwen3-Next's first files did."""
    usual = model.modify_tensors
    model.modify_tensors = lambda data, name, layer: (
        [(model.map_tensor_name(name), data)] if name.endswith(suffix) else usual(data, name, layer)
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
