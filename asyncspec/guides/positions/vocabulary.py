"""The tokens that a guide chooses among: a model's, or plain bytes."""

from collections.abc import Callable, Collection
from functools import cache, lru_cache

from llguidance import LLTokenizer, TokenizerWrapper

from asyncspec.models.tokenizer import Tokenizer
from asyncspec.types.mask import Mask, mask_of


class Vocabulary:
    """Its attributes and its call are also what llguidance asks of a tokenizer."""

    bos_token_id = None

    def __init__(
        self,
        pieces: list[bytes],
        eos_ids: list[int],
        special_ids: Collection[int],
        encode: Callable[[str], list[int]],
        slices: list[str] | None = None,
    ) -> None:
        self.tokens = pieces
        self.size = len(pieces)
        self.eos_ids = eos_ids
        self.eos_token_id = eos_ids[0]
        self.special_token_ids = list(special_ids)
        self._encode = encode
        self._text_ids = {piece: token for token, piece in enumerate(pieces) if piece and token not in special_ids}
        self._byte_ids = [self._text_ids.get(bytes([byte])) for byte in range(256)]
        self.eos_mask = mask_of(eos_ids, self.size)
        self.full_mask = mask_of(range(self.size), self.size)
        self.llguidance = LLTokenizer(TokenizerWrapper(self), eos_token=eos_ids, slices=slices)
        self.containing = lru_cache(maxsize=16)(self._containing)

    def __call__(self, data: bytes) -> list[int]:
        return self.spell(data)

    def spell(self, data: bytes) -> list[int]:
        """Ordinary tokens whose bytes are exactly `data`: the tokenizer's own, unless it would alter the text."""
        tokens = self._encode(data.decode(errors="replace"))
        exact = b"".join([self.tokens[token] for token in tokens]) == data
        if exact and all(self.tokens[token] in self._text_ids for token in tokens):
            return tokens
        return self.spell_by_byte(data)

    def spell_by_byte(self, data: bytes) -> list[int]:
        """A byte that has no token is left out."""
        return [token for byte in data if (token := self._byte_ids[byte]) is not None]

    def forcing(self, token: int) -> Mask:
        """The mask where `token` is forced. One EOS id stands for all."""
        return self.eos_mask if token == self.eos_token_id else mask_of([token], self.size)

    def special_id(self, text: str) -> int | None:
        piece = text.encode()
        return next((t for t in self.special_token_ids if self.tokens[t] == piece and t not in self.eos_ids), None)

    def _containing(self, byte: int) -> list[int]:
        """The tokens that hold `byte` before their end."""
        return [token for token, piece in enumerate(self.tokens) if byte in piece[:-1]]


def model_vocabulary(tokenizer: Tokenizer) -> Vocabulary:
    # A reply's text is mid-stream, where SentencePiece adds no space. So put a character first, to take that space.
    decoy = "\x02" if adds_leading_space(tokenizer) else ""
    skipped = len(tokenizer.encode(decoy))

    def encode(text: str) -> list[int]:
        tokens: list[int] = tokenizer.backend.encode(decoy + text, add_special_tokens=False).ids
        return tokens[skipped:]

    return Vocabulary(tokenizer.pieces, tokenizer.eos_ids, tokenizer.special_ids, encode)


def adds_leading_space(tokenizer: Tokenizer) -> bool:
    return tokenizer.decode(tokenizer.encode("a")) == " a"


@cache
def byte_vocabulary() -> Vocabulary:
    """Token `b` is byte `b`. For questions about text, which no model's tokens should affect."""
    pieces = [*(bytes([byte]) for byte in range(256)), b"<end>"]
    return Vocabulary(pieces, [256], [256], lambda text: list(text.encode()), slices=[])
