"""A model's files, in a folder or on the Hugging Face hub."""

import glob
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tokenizers
from msgspec.structs import asdict

from asyncspec.models.architecture import Architecture
from asyncspec.models.families.registry import read_architecture
from asyncspec.models.overrides import overridden
from asyncspec.models.quantized.methods import converter
from asyncspec.models.safetensors import open_files, open_tensors
from asyncspec.models.tensor import FLOAT_BYTES, Tensors
from asyncspec.types.config import EngineConfig, HubAccess
from asyncspec.types.errors import StartupError

_SMALL_FILES = ["*.json", "*.jinja", "*.model", "merges.txt"]
_VOCABULARIES = ["tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json"]
_INDEX = ".index.json"
_SAFETENSORS = ["model.safetensors", "model.safetensors" + _INDEX]
_PICKLES = ["pytorch_model.bin", "pytorch_model.bin" + _INDEX]


class Checkpoint:
    """Fetches the small files at once, and the weights only when asked, so that a refusal is quick.

    All come from the commit that `revision` names at construction.
    """

    overrides: Mapping[str, Any] = {}

    def __init__(
        self, name: str, revision: str | None = None, access: HubAccess | None = None, *, needs_config: bool = True
    ) -> None:
        self.name = name
        self.folder = Path(os.path.expanduser(name))
        self._hub = None
        if not self.folder.is_dir():
            from asyncspec.models.hub import Repository  # the hub's client is slow to import

            self._hub = Repository(name, revision, access or HubAccess())
            self.folder = self._hub.download(_SMALL_FILES)
        if needs_config:
            self._check_cached(["config.json"])
        self._check_cached(_VOCABULARIES)
        self.config = self.read_json("config.json")
        if needs_config and not any(map(self._exists, _SAFETENSORS + _PICKLES)):
            self._refuse_gguf_files()
        if needs_config and not self.config:
            raise StartupError(f"{name} has no config.json, so it is not a transformers checkpoint.")

    @property
    def text_config(self) -> dict[str, Any]:
        """The language model's settings, which a multimodal checkpoint keeps apart."""
        return self.config | self._object_in(self.config, "text_config", "config.json")

    @property
    def quantization(self) -> Any:
        """The quantization_config, unchecked, or None."""
        return self.config.get("quantization_config") or self.text_config.get("quantization_config")

    @property
    def revision(self) -> str | None:
        """The commit, or None for a folder."""
        return self._hub.revision if self._hub else None

    @property
    def identity(self) -> str:
        """The same for each way to name the model, and for each of its revisions."""
        return self._hub.name.lower() if self._hub else str(self.folder.resolve())

    @property
    def source(self) -> str:
        """For transformers, with `source_options`. It fetches a hub model's code and other files itself."""
        return self.name if self._hub else str(self.folder)

    @property
    def source_options(self) -> dict[str, Any]:
        if not self._hub:
            return {}
        return {"revision": self.revision, "local_files_only": bool(self._hub.failure), **asdict(self._hub.access)}

    def override(self, fields: dict[str, Any]) -> None:
        self.overrides, self.config = fields, overridden(self.config, fields)

    def read_json(self, filename: str) -> dict[str, Any]:
        """The file's object, or an empty one if there is no such file."""
        path = self.folder / filename
        return read_json(path, self.name) if path.is_file() else {}

    def template_files(self) -> dict[str, Path]:
        """By the template's name."""
        files = {path.stem: path for path in self.folder.glob("additional_chat_templates/*.jinja")}
        return files | ({"default": self.folder / "chat_template.jinja"} if self._has("chat_template.jinja") else {})

    def built_tokenizer(self) -> tokenizers.Tokenizer | None:
        """None if it is in the usual files."""
        return None

    @contextmanager
    def open_weights(self, config: EngineConfig) -> Iterator[tuple[Architecture, Tensors]]:
        """Raises UnsupportedError if the kernels cannot take the model."""
        architecture = read_architecture(self.config, config)
        with open_tensors(self.weight_files(), architecture, converter(self.quantization), self.name) as tensors:
            yield architecture, tensors

    def quantized_tensors(self) -> dict[str, str] | None:
        """The type of each matrix that the files do not hold as plain floats. None if they are not safetensors."""
        if not self.quantization:
            return {}
        with open_files(self.weight_files(), self.name) as found:
            types = {name: str(tensor.dtype) for name, tensor in found.items() if len(tensor.shape) > 1}
        return {name: kind for name, kind in types.items() if kind not in FLOAT_BYTES} if found else None

    def weight_files(self) -> list[Path]:
        """The safetensors files, fetched. There are none if the weights have another format."""
        if named := self.config.get("transformers_weights"):
            self._check_cached([named])
            return self._fetch_first([named]) if ".safetensors" in named else []
        self._check_cached(_SAFETENSORS + _PICKLES)
        return self._fetch_first(_SAFETENSORS[::-1])  # an index may name model.safetensors among others

    def corrections(self, config: EngineConfig) -> dict[str, Any]:
        """Fields to set in the config that transformers reads."""
        return {}

    def known_tokens(self) -> list[str]:
        """The text of each id, if the weights' file has it."""
        return []

    def fetch_for_transformers(self) -> None:
        """The weights that transformers will choose, so that their download shows and fails as any other."""
        named = self.config.get("transformers_weights")
        choices = [named] if named else _SAFETENSORS + _PICKLES
        self._check_cached(choices)
        self._fetch_first(choices)

    def _refuse_gguf_files(self) -> None:
        names = self._hub.listing if self._hub else (path.name for path in self.folder.glob("*.gguf"))
        if found := gguf_files_among(names):
            choice = f"{self.name}:Q4_K_M" if self._hub else self.folder / found[0]
            raise StartupError(f"{self.name} holds GGUF files; choose one, as in {choice}.")

    def _fetch_first(self, choices: list[str]) -> list[Path]:
        """The first of these files that exists, or its shards if it is an index. A stale index yields to the next."""
        options = [self._shards_of(name) for name in choices if self._exists(name)]
        names = next((names for names in options if all(map(self._exists, names))), options[0] if options else [])
        if self._hub and not all(map(self._has, names)):
            self._hub.download([glob.escape(name) for name in names])
        for name in names:
            self._check_cached([name])
            if not self._has(name):
                raise StartupError(f"{self.name} has no {name}.")
        return [self.folder / name for name in names]

    def _shards_of(self, filename: str) -> list[str]:
        if not filename.endswith(_INDEX):
            return [filename]
        return sorted(set(map(str, self._object_in(self.read_json(filename), "weight_map", filename).values())))

    def _check_cached(self, choices: list[str]) -> None:
        """Without the hub, snapshot_download may return a partial folder. One of these files must be in it."""
        if self._hub and self._hub.failure and not any(map(self._has, choices)):
            raise StartupError(self._hub.failure)

    def _object_in(self, parent: dict[str, Any], key: str, filename: str) -> dict[str, Any]:
        if not isinstance(found := parent.get(key) or {}, dict):
            raise StartupError(f"{key} in {filename} of {self.name} is not an object.")
        return found

    def _exists(self, filename: str) -> bool:
        return self._has(filename) or bool(self._hub and filename in self._hub.listing)

    def _has(self, filename: str) -> bool:
        return (self.folder / filename).is_file()


def read_json(path: Path, owner: str) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except OSError as error:
        raise StartupError(f"{path.name} of {owner} cannot be read: {error.strerror}.") from None
    except (ValueError, TypeError) as error:
        raise StartupError(f"{path.name} of {owner} is not a JSON object: {error}.") from None


def gguf_files_among(names: Iterable[str]) -> list[str]:
    """In order, and without the mmproj files, which hold a model's half for images."""
    return sorted(name for name in names if name.endswith(".gguf") and "mmproj" not in name)
