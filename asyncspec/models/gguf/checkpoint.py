"""A GGUF file, on a disk or on the hub, as a Checkpoint: its metadata stands in for the small files."""

import functools
import glob
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tokenizers

from asyncspec.models.architecture import Architecture
from asyncspec.models.checkpoint import Checkpoint, gguf_files_among
from asyncspec.models.families.registry import read_architecture
from asyncspec.models.gguf.config import MODEL_TYPES, for_transformers, read_config
from asyncspec.models.gguf.model import PART, GgufModel
from asyncspec.models.gguf.names import renamed
from asyncspec.models.gguf.vocabulary import Vocabulary
from asyncspec.models.gguf.weights import open_tensors
from asyncspec.models.tensor import FLOAT_BYTES, Tensors
from asyncspec.types.config import EngineConfig, HubAccess
from asyncspec.types.errors import StartupError, UnsupportedError

_TEMPLATE = "tokenizer.chat_template"
_SAMPLING = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
_SAMPLING |= {name: name for name in ("top_k", "top_p", "min_p")}


class GgufCheckpoint(Checkpoint):
    def __init__(self, name: str, revision: str | None = None, access: HubAccess | None = None) -> None:
        """`name` is a path, or owner/model:TYPE."""
        self.name = name
        self._hub = None
        path = Path(name).expanduser()
        if not path.exists() and name.startswith("hf.co/") and ":" not in name:
            raise StartupError(f"{name} names no one file; add its type, as in {name}:Q4_K_M.")
        if not path.exists() and ":" in name:
            repository, tag = name.removeprefix("hf.co/").rsplit(":", 1)
            path = self._download(repository, tag, revision, access or HubAccess())
        self.folder = path.parent
        self._model = GgufModel(path)
        self.config = read_config(self._model)

    @property
    def identity(self) -> str:
        path = self._model.paths[0]
        return f"{super().identity}/{path.name}" if self._hub else str(path.resolve())

    @property
    def source(self) -> str:
        return str(self.folder)

    @property
    def source_options(self) -> dict[str, Any]:
        return {"gguf_file": self._model.paths[0].name}

    def read_json(self, filename: str) -> dict[str, Any]:
        metadata = self._model.metadata
        if filename == "tokenizer_config.json":
            keys = [key for key in metadata if key == _TEMPLATE or key.startswith(f"{_TEMPLATE}.")]
            templates = {key[len(_TEMPLATE) + 1 :] or "default": self._model.get(key, str) for key in keys}
            return self._vocabulary.special_tokens() | {"chat_template": templates}
        if filename == "generation_config.json":
            sampling = {ours: metadata.get(f"general.sampling.{theirs}") for theirs, ours in _SAMPLING.items()}
            return sampling | {"eos_token_id": self._vocabulary.stop_ids()}
        return {}

    def template_files(self) -> dict[str, Path]:
        return {}

    def built_tokenizer(self) -> tokenizers.Tokenizer:
        return self._vocabulary.tokenizer()

    def weight_files(self) -> list[Path]:
        return self._model.paths

    @contextmanager
    def open_weights(self, config: EngineConfig) -> Iterator[tuple[Architecture, Tensors]]:
        if (kind := self._model.get("general.architecture", str)) not in MODEL_TYPES:
            raise UnsupportedError.lacking(f"the GGUF architecture {kind!r}")
        architecture = self._architecture(config)
        with open_tensors(self._model, architecture) as tensors:
            yield architecture, tensors

    def quantized_tensors(self) -> dict[str, str]:
        types = {name: entry.type.name for name, entry in self._model.entries.items()}
        return {name: kind for name, kind in types.items() if kind not in FLOAT_BYTES}

    def corrections(self, config: EngineConfig) -> dict[str, Any]:
        """transformers reads only some keys, and so loses the scaling of RoPE, among others."""
        if self._model.get("general.architecture", str) not in MODEL_TYPES:
            return {}
        self._architecture(config)
        tensors = {"attention_bias": "blk.0.attn_output.bias", "mlp_bias": "blk.0.ffn_down.bias"}
        biases = {field: True for field, name in tensors.items() if name in self._model.entries}
        return for_transformers(self.config) | biases | {"pad_token_id": None}

    def known_tokens(self) -> list[str]:
        return self._vocabulary.tokens

    def fetch_for_transformers(self) -> None:
        if self._model.paths[1:]:
            raise UnsupportedError("transformers cannot read a split GGUF file; join it with llama-gguf-split --merge")
        if any(".attn_qkv_gate." in name for name in self._model.entries):
            raise UnsupportedError("transformers cannot read its merged attn_qkv_gate tensors; pass --runner native")

    @functools.cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self._model)

    def _architecture(self, config: EngineConfig) -> Architecture:
        try:
            return renamed(read_architecture(self.config, config), self._model)
        except UnsupportedError as obstacle:  # transformers would skip a key that it does not know
            raise StartupError(f"The native runner cannot serve {self.name}: {obstacle}.") from None

    def _download(self, repository: str, tag: str, revision: str | None, access: HubAccess) -> Path:
        from asyncspec.models.hub import Repository

        self._hub = Repository(repository, revision, access)
        self.folder = self._hub.download([])
        cached = (str(path.relative_to(self.folder)) for path in self.folder.rglob("*.gguf"))
        models = _models_among(self._hub.listing or cached)
        tagged = re.compile(rf"(^|[-_./]){re.escape(tag)}([-./]|$)", re.IGNORECASE)
        matches = [tag] if tag in models else [model for model in models if tagged.search(model)]
        if self._hub.failure and not matches:
            raise StartupError(self._hub.failure)
        if len(matches) != 1:
            found = "several GGUF files" if matches else "no GGUF file"
            advice = f"; after the colon, name one of {', '.join(matches or models)}" if models else ""
            raise StartupError(f"{repository} has {found} of type {tag}{advice}.")
        parts = models[matches[0]]
        self._hub.download([glob.escape(part) for part in parts])
        for part in parts:
            self._check_cached([part])
        return self.folder / parts[0]


def _models_among(files: Iterable[str]) -> dict[str, list[str]]:
    """The parts of each, by the name that it would have as one file."""
    models: dict[str, list[str]] = {}
    for file in gguf_files_among(files):
        models.setdefault(PART.sub("", file), []).append(file)
    return {name: [name] if name in parts else parts for name, parts in models.items()}
