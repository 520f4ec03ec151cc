"""A model's files, in a folder or on the Hugging Face hub."""

import json
from pathlib import Path
from typing import Any

from asyncspec.types.errors import StartupError

_SMALL_FILES = ["*.json", "*.jinja", "*.model", "merges.txt"]
_WEIGHTS = ["model*.safetensors"]


class Checkpoint:
    """Fetches the small files at once, and the weights only when asked, so that a refusal is quick."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name = name
        self.revision = revision
        self.folder = self._fetch(_SMALL_FILES)
        self.config = self.read_json("config.json")
        if not self.config:
            raise StartupError(f"{name} has no config.json, so it is not a transformers checkpoint.")

    @property
    def source(self) -> str:
        """For transformers, which fetches a hub model's code and other files itself."""
        return str(self.folder) if Path(self.name).expanduser().is_dir() else self.name

    def read_json(self, filename: str) -> dict[str, Any]:
        """The file's object, or an empty one if there is no such file."""
        path = self.folder / filename
        return read_json(path, self.name) if path.is_file() else {}

    def weight_files(self) -> list[Path]:
        folder = self._fetch(_WEIGHTS)
        index = self.read_json("model.safetensors.index.json").get("weight_map", {})
        files = [folder / name for name in sorted(set(index.values())) or ["model.safetensors"]]
        for file in files:
            if not file.is_file():
                raise StartupError(f"{self.name} has no {file.name}.")
        return files

    def _fetch(self, patterns: list[str]) -> Path:
        folder = Path(self.name).expanduser()
        if folder.is_dir():
            return folder

        from huggingface_hub import snapshot_download
        from huggingface_hub.utils.tqdm import tqdm

        class Progress(tqdm):
            def __init__(self, *args: Any, **options: Any) -> None:
                super().__init__(*args, **options | {"delay": 1})  # type: ignore[no-untyped-call]  # silent if cached

        try:
            return Path(
                snapshot_download(self.name, revision=self.revision, allow_patterns=patterns, tqdm_class=Progress)
            )
        except Exception as error:  # the hub raises its own errors, its HTTP client's, and OSError
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            raise StartupError(f"{self.name} is not a folder, and the hub did not supply it: {cause}.") from None


def read_json(path: Path, owner: str) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except OSError as error:
        raise StartupError(f"{path.name} of {owner} cannot be read: {error.strerror}.") from None
    except (ValueError, TypeError) as error:
        raise StartupError(f"{path.name} of {owner} is not a JSON object: {error}.") from None
