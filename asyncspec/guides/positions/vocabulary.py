"""The tokens that a guide chooses among: a model's, or plain bytes."""

from collections.abc import Callable, Collection
from functools import cache, cached_property, lru_cache

from llguidance import LLTokenizer, TokenizerWrapper

from asyncspec.guides.signals import Signal
from asyncspec.models.tokenizer import Tokenizer
from asyncspec.types.mask import Mask, mask_of


class Vocabulary:
    """Tokens and their bytes. It also has the attributes and the `__call__` that llguidance wants of a tokenizer."""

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
        self._slices = slices
        self.starting_with = lru_cache(maxsize=256)(self._starting_with)
        self.tokens_along = lru_cache(maxsize=256)(self._tokens_along)
        self.tokens_running_past = lru_cache(maxsize=16)(self._tokens_running_past)
        self.with_markers = lru_cache(maxsize=4)(self._with_markers)

    @cached_property
    def llguidance(self) -> LLTokenizer:
        wrapper = TokenizerWrapper(self)
        wrapper.tokens = [*self.tokens, *(f"<{signal.rule}>".encode() for signal in Signal)]
        wrapper.special_token_ids = [*self.special_token_ids, *range(self.size, len(wrapper.tokens))]
        return LLTokenizer(wrapper, eos_token=self.eos_ids, slices=self._slices)

    def __call__(self, data: bytes) -> list[int]:
        return self.tokenize(data)

    def tokenize(self, data: bytes) -> list[int]:
        """Ordinary tokens whose bytes are exactly `data`: the tokenizer's own, unless it would alter the text."""
        tokens = self._encode(data.decode(errors="replace"))
        exact = b"".join([self.tokens[token] for token in tokens]) == data
        if exact and all(self.tokens[token] in self._text_ids for token in tokens):
            return tokens
        return self.tokenize_by_byte(data)

    def tokenize_by_byte(self, data: bytes) -> list[int]:
        """A byte that has no token is left out."""
        return [token for byte in data if (token := self._byte_ids[byte]) is not None]

    def mask_forcing(self, token: int) -> Mask:
        """The mask that allows only `token`. Forcing the first EOS id allows every EOS id."""
        return self.eos_mask if token == self.eos_token_id else mask_of([token], self.size)

    def _with_markers(self, markers: frozenset[int]) -> "Vocabulary":
        """One in which these special tokens are their text, so a grammar need not know which markers are tokens."""
        special_ids = set(self.special_token_ids) - markers
        return Vocabulary(self.tokens, self.eos_ids, special_ids, self._encode, self._slices) if markers else self

    def _tokens_along(self, data: bytes) -> list[int]:
        """The ordinary tokens that are a start of `data`, or that start with it."""
        return [t for piece, t in self._text_ids.items() if piece.startswith(data) or data.startswith(piece)]

    def _starting_with(self, data: bytes) -> Mask:
        return mask_of((token for token, piece in enumerate(self.tokens) if piece.startswith(data)), self.size)

    def _tokens_running_past(self, byte: int) -> list[int]:
        """The tokens in which `byte` is followed by more bytes."""
        return [token for token, piece in enumerate(self.tokens) if byte in piece[:-1]]


def model_vocabulary(tokenizer: Tokenizer) -> Vocabulary:
    # SentencePiece adds a space at the start of a text, but a guide encodes text from the middle of a reply. So encode
    # a dummy character first, and drop its tokens together with that space.
    dummy_char = "\x02" if adds_leading_space(tokenizer) else ""
    skipped = len(tokenizer.encode(dummy_char))

    def encode(text: str) -> list[int]:
        tokens: list[int] = tokenizer.backend.encode(dummy_char + text, add_special_tokens=False).ids
        return [token for token in tokens[skipped:] if token < tokenizer.vocab_size]  # the model may lack some

    vocabulary = Vocabulary(tokenizer.pieces, tokenizer.eos_ids, tokenizer.special_ids, encode)
    _ = vocabulary.llguidance  # now, so that the first request need not wait for it
    return vocabulary


def adds_leading_space(tokenizer: Tokenizer) -> bool:
    return tokenizer.decode(tokenizer.encode("a")) == " a"


@cache
def byte_vocabulary() -> Vocabulary:
    """Token `b` is byte `b`. It is for work on text alone, which must not depend on any model's tokens."""
    pieces = [*(bytes([byte]) for byte in range(256)), b"<end>"]
    return Vocabulary(pieces, [256], [256], lambda text: list(text.encode()), slices=[])
