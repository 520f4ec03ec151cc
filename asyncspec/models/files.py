"""What is known of a model before its weights are loaded."""

import os
from typing import Any, Self

from msgspec.structs import asdict

from asyncspec.models.checkpoint import Checkpoint
from asyncspec.models.tokenizer import Tokenizer
from asyncspec.types.config import EngineConfig, HubAccess
from asyncspec.types.errors import StartupError


class ModelFiles:
    """Quick to read, so that a wrong name, tokenizer or template is refused before an engine starts."""

    def __init__(self, model: str, **settings: Any) -> None:
        """`settings` are fields of EngineConfig."""
        config = EngineConfig(model=model, **settings)
        name, revision, access = config.tokenizer or model, config.tokenizer_revision, config.hub_access
        self.checkpoint = open_checkpoint(model, config.revision, access)
        self.checkpoint.override(config.hf_overrides or {})
        if config.tokenizer and name.endswith(".json") and os.path.isfile(os.path.expanduser(name)):
            raise StartupError(f"--tokenizer takes a model or a folder, so give the folder that holds {name}.")
        own = name == model and revision in (None, config.revision)
        self.tokenizer_files = self.checkpoint if own else open_checkpoint(name, revision, access, needs_config=False)
        self.tokenizer = Tokenizer(self.tokenizer_files, self.checkpoint, trust_remote_code=config.trust_remote_code)
        if not own:
            self._check_fit(name)

    @classmethod
    def of(cls, config: EngineConfig) -> Self:
        return cls(**asdict(config))

    def _check_fit(self, name: str) -> None:
        """Converters rename markers and pad the vocabulary, so only most of the tokens need agree."""
        model, backend = self.checkpoint, self.tokenizer.backend
        if (size := backend.get_vocab_size(with_added_tokens=False)) > self.tokenizer.vocab_size:
            raise StartupError(f"The tokenizer {name} has {size} tokens, and {model.name} {self.tokenizer.vocab_size}.")
        tokens = model.known_tokens()[:size]
        if 2 * sum(text != backend.id_to_token(token) for token, text in enumerate(tokens)) > len(tokens):
            raise StartupError(f"The tokenizer {name} is not that of {model.name}: most of their tokens differ.")


def open_checkpoint(
    name: str, revision: str | None = None, access: HubAccess | None = None, *, needs_config: bool = True
) -> Checkpoint:
    """Any file counts as GGUF, since Ollama's have no suffix."""
    path = os.path.expanduser(name)
    if os.path.isdir(path) or not (
        os.path.isfile(path) or ":" in name or name.endswith(".gguf") or name.startswith("hf.co/")
    ):
        return Checkpoint(name, revision, access, needs_config=needs_config)
    from asyncspec.models.gguf.checkpoint import GgufCheckpoint  # the gguf package is slow to import

    return GgufCheckpoint(name, revision, access)
