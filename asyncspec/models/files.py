"""What is known of a model before its weights are loaded."""

from typing import Self

from asyncspec.models.checkpoint import Checkpoint
from asyncspec.models.tokenizer import Tokenizer
from asyncspec.types.config import EngineConfig


class ModelFiles:
    """Quick to read, so that a wrong name, tokenizer or template is refused before an engine starts."""

    def __init__(self, name: str, revision: str | None = None, *, trust_remote_code: bool = False) -> None:
        self.checkpoint = Checkpoint(name, revision)
        self.tokenizer = Tokenizer(self.checkpoint, trust_remote_code=trust_remote_code)

    @classmethod
    def of(cls, config: EngineConfig) -> Self:
        return cls(config.model, config.revision, trust_remote_code=config.trust_remote_code)
