"""What is known of a model before its weights are loaded."""

import os
from typing import Self

from asyncspec.models.checkpoint import Checkpoint
from asyncspec.models.tokenizer import Tokenizer
from asyncspec.types.config import EngineConfig
from asyncspec.types.errors import StartupError


class ModelFiles:
    """Quick to read, so that a wrong name, tokenizer or template is refused before an engine starts."""

    def __init__(
        self, name: str, revision: str | None = None, *, tokenizer: str | None = None, trust_remote_code: bool = False
    ) -> None:
        self.checkpoint = open_checkpoint(name, revision)
        own = tokenizer in (None, name)
        if str(tokenizer).endswith(".json") and os.path.isfile(os.path.expanduser(str(tokenizer))):
            raise StartupError(f"--tokenizer takes a model or a folder, so give the folder that holds {tokenizer}.")
        self.tokenizer_files = self.checkpoint if own else open_checkpoint(str(tokenizer), needs_config=False)
        self.tokenizer = Tokenizer(self.tokenizer_files, self.checkpoint, trust_remote_code=trust_remote_code)
        if not own:
            self._check_fit(str(tokenizer))

    @classmethod
    def of(cls, config: EngineConfig) -> Self:
        return cls(
            config.model, config.revision, tokenizer=config.tokenizer, trust_remote_code=config.trust_remote_code
        )

    def _check_fit(self, name: str) -> None:
        """Converters rename markers and pad the vocabulary, so only most of the tokens need agree."""
        model, backend = self.checkpoint, self.tokenizer.backend
        if (size := backend.get_vocab_size(with_added_tokens=False)) > self.tokenizer.vocab_size:
            raise StartupError(f"The tokenizer {name} has {size} tokens, and {model.name} {self.tokenizer.vocab_size}.")
        tokens = model.known_tokens()[:size]
        if 2 * sum(text != backend.id_to_token(token) for token, text in enumerate(tokens)) > len(tokens):
            raise StartupError(f"The tokenizer {name} is not that of {model.name}: most of their tokens differ.")


def open_checkpoint(name: str, revision: str | None = None, *, needs_config: bool = True) -> Checkpoint:
    """Any file counts as GGUF, since Ollama's have no suffix."""
    path = os.path.expanduser(name)
    if os.path.isdir(path) or not (
        os.path.isfile(path) or ":" in name or name.endswith(".gguf") or name.startswith("hf.co/")
    ):
        return Checkpoint(name, revision, needs_config=needs_config)
    from asyncspec.models.gguf.checkpoint import GgufCheckpoint  # the gguf package is slow to import

    return GgufCheckpoint(name, revision)
