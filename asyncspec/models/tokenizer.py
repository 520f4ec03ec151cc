"""Text to token ids, and each id's bytes. A reply's text is exactly the bytes of its tokens, joined."""

import json
import logging
import re
from collections.abc import Iterable
from typing import Any

import tokenizers

from asyncspec.models.checkpoint import Checkpoint
from asyncspec.types.errors import RequestError, StartupError, first_line

logger = logging.getLogger(__name__)

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_NEEDS_TRUST = "it is Python code, which runs only with --trust-remote-code (trust_remote_code=True in Python)"


class Tokenizer:
    """Built on `tokenizers` alone, since importing transformers and torch takes seconds and hundreds of megabytes."""

    def __init__(
        self, checkpoint: Checkpoint, model: Checkpoint | None = None, *, trust_remote_code: bool = False
    ) -> None:
        """`model` is the one that it serves, if that is another."""
        model = model or checkpoint
        self.backend = checkpoint.built_tokenizer() or _load_backend(checkpoint, trust_remote_code)
        self.backend.no_truncation()
        self.backend.no_padding()
        self.config = checkpoint.read_json("special_tokens_map.json") | checkpoint.read_json("tokenizer_config.json")
        if not isinstance(known := model.text_config.get("vocab_size"), int | None):
            raise StartupError(f"vocab_size in config.json of {model.name} is not a whole number.")
        self.pieces = _pieces(self.backend)[:known]  # the model knows no others
        self.vocab_size = len(self.pieces)
        added = self.backend.get_added_tokens_decoder()
        self.eos_ids = self._find_eos_ids(checkpoint, model)  # the main one first
        specials = [token for token, entry in added.items() if entry.special and token < self.vocab_size]
        self.special_ids = frozenset([*self.eos_ids, *specials])

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        """Releases the GIL, so a long text can be encoded on another thread."""
        try:
            text.encode()
        except UnicodeEncodeError:
            raise RequestError("The text holds a lone surrogate, which is not valid Unicode.") from None
        ids: list[int] = self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids

    def decode(self, tokens: Iterable[int]) -> str:
        return b"".join(self.pieces[token] for token in tokens).decode(errors="replace")

    def check_ids(self, tokens: Iterable[int], param: str) -> None:
        for token in tokens:
            if not 0 <= token < self.vocab_size:
                raise RequestError(f"{param} holds token id {token}; ids run from 0 to {self.vocab_size - 1}.", param)

    def special_token(self, role: str) -> str | None:
        """The text of "bos_token", "eos_token" and the like."""
        entry = self.config.get(role)
        text: str | None = entry["content"] if isinstance(entry, dict) else entry
        return text

    def specials_in(self, text: str) -> frozenset[int]:
        """The special tokens, EOS aside, whose text stands in this one."""
        data, others = text.encode(), self.special_ids.difference(self.eos_ids) if text else ()
        return frozenset(token for token in others if self.pieces[token] in data)

    def _find_eos_ids(self, *checkpoints: Checkpoint) -> list[int]:
        found: list[Any] = [self.backend.token_to_id(self.special_token("eos_token") or "")]
        for checkpoint in checkpoints:
            for config in checkpoint.read_json("generation_config.json"), checkpoint.config, checkpoint.text_config:
                ids = config.get("eos_token_id")
                found += ids if isinstance(ids, list) else [ids]
        eos_ids = [token for token in dict.fromkeys(found) if token is not None and 0 <= token < self.vocab_size]
        if not eos_ids:
            raise StartupError(f"{checkpoints[-1].name} names no end-of-sequence token.")
        return eos_ids


def _load_backend(checkpoint: Checkpoint, trust_remote_code: bool) -> tokenizers.Tokenizer:
    path = checkpoint.folder / "tokenizer.json"
    classes = checkpoint.read_json("tokenizer_config.json").get("auto_map")
    has_code = "AutoTokenizer" in classes if isinstance(classes, dict) else bool(classes)
    failure = None
    if has_code and trust_remote_code:
        try:
            return _from_transformers(checkpoint.source, trust_remote_code=True, **checkpoint.source_options)
        except Exception as error:  # the model's code may raise anything
            failure = first_line(error)
    backend: tokenizers.Tokenizer
    try:
        if path.is_file():
            backend = tokenizers.Tokenizer.from_file(str(path))
        else:  # transformers converts the older formats
            backend = _from_transformers(str(checkpoint.folder), trust_remote_code=False)
    except Exception as error:  # `tokenizers` raises plain Exception
        cause = failure or (_NEEDS_TRUST if has_code and not path.is_file() else first_line(error))
        raise StartupError(f"The tokenizer of {checkpoint.name} cannot be read: {cause}.") from None
    if failure:
        logger.warning("The tokenizer of %s is read without its code: %s.", checkpoint.name, failure)
    return backend


def _from_transformers(source: str, **options: Any) -> tokenizers.Tokenizer:
    from transformers import AutoTokenizer

    loaded = AutoTokenizer.from_pretrained(source, **options)
    backend = getattr(loaded, "backend_tokenizer", None)
    if not isinstance(backend, tokenizers.Tokenizer):
        raise ValueError(f"{type(loaded).__name__} has no fast backend, and only those of the tokenizers library work")
    return backend


def _pieces(backend: tokenizers.Tokenizer) -> list[bytes]:
    """Each id's bytes, for byte-level BPE and for SentencePiece. An unused id has none."""
    decoder = json.loads(backend.decoder.__getstate__()) if backend.decoder else {}
    kinds = {part.get("type") for part in decoder.get("decoders", [decoder])}
    if "ByteLevel" in kinds:
        to_bytes = _byte_level_piece
    elif kinds & {"Metaspace", "ByteFallback", "Replace"}:
        to_bytes = _sentencepiece_piece
    else:
        raise StartupError("The tokenizer is neither byte-level BPE nor SentencePiece.")

    by_id = {token: to_bytes(text) for text, token in backend.get_vocab(with_added_tokens=False).items()}
    for token, entry in backend.get_added_tokens_decoder().items():
        by_id[token] = to_bytes(entry.content) if to_bytes is _sentencepiece_piece else entry.content.encode()
    return [by_id.get(token, b"") for token in range(max(by_id) + 1)]


# Byte-level BPE spells a printable byte as itself, and the others, in order, as the characters from U+0100.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_FROM_BYTE_LEVEL = {256 + rank: byte for rank, byte in enumerate(_UNPRINTABLE)}


def _byte_level_piece(text: str) -> bytes:
    try:
        return text.translate(_FROM_BYTE_LEVEL).encode("latin-1")
    except UnicodeEncodeError:  # a marker that sits in the vocabulary as plain text
        return text.encode()


def _sentencepiece_piece(text: str) -> bytes:
    byte = _BYTE_TOKEN.fullmatch(text)
    return bytes.fromhex(byte[1]) if byte else text.replace("▁", " ").encode()
