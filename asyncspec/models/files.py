"""What is known of a model before its weights are loaded."""

from asyncspec.models.checkpoint import Checkpoint
from asyncspec.models.tokenizer import Tokenizer


class ModelFiles:
    """Quick to read, so that a wrong name, tokenizer or template is refused before an engine starts."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.checkpoint = Checkpoint(name, revision)
        self.tokenizer = Tokenizer(self.checkpoint)
