"""A GGUF file's tokenizer, built with the `tokenizers` library so that it gives llama.cpp's ids."""

import re
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from asyncspec.models.gguf.model import GgufModel
from asyncspec.models.gguf.splits import SPLITS, Split
from asyncspec.types.errors import StartupError

_SPACE = "▁"
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# A file names one or two stop tokens, and often not the one that ends a turn. llama.cpp knows the others by their text.
_STOPS = {
    *("<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<|return|>"),
    *("<|call|>", "<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>"),
}


class Vocabulary:
    def __init__(self, model: GgufModel) -> None:
        self._model = model
        self.tokens: list[str] = self._get("tokens", list[str], [])
        self._types: list[int] = self._beside_tokens("token_type", list[int], TokenType.NORMAL)
        self._kind = self._get("model", str, "none")
        usual = {"unknown": 0, "bos": 1, "eos": 2} if self._kind == "llama" else {}
        ids = {
            role: self._get(f"{role}_token_id", int, usual.get(role, -1)) for role in (*_ROLES.values(), "eot", "eom")
        }
        self._ids = {role: token for role, token in ids.items() if 0 <= token < len(self.tokens)}

    def special_tokens(self) -> dict[str, str]:
        return {name: self.tokens[self._ids[role]] for name, role in _ROLES.items() if role in self._ids}

    def stop_ids(self) -> list[int]:
        known = {text: token for token, text in enumerate(self.tokens) if text in _STOPS}
        if "<|return|>" in known:  # in gpt-oss this ends only a part of the turn
            known.pop("<|end|>", None)
        return [*(self._ids[role] for role in ("eos", "eot", "eom") if role in self._ids), *known.values()]

    def tokenizer(self) -> Tokenizer:
        vocab = {text: token for token, text in enumerate(self.tokens) if self._types[token] != TokenType.UNUSED}
        if not vocab:
            raise self._unusable("has no tokens")
        if self._kind in ("llama", "gemma4"):
            tokenizer, adds_bos = self._sentencepiece(vocab), True
        elif self._kind == "gpt2" and (split := SPLITS.get(self._get("pre", str, ""))):
            tokenizer, adds_bos = self._byte_level(vocab, split), split.adds_bos
        else:
            what = f"pre-tokenizer {self._get('pre', str, 'default')!r}" if self._kind == "gpt2" else repr(self._kind)
            raise self._unusable(f"is unknown here ({what})")
        tokenizer.add_tokens(self._markers(vocab))
        adds = {"bos": self._get("add_bos_token", bool, adds_bos) or self._kind == "gemma4"}
        adds["eos"] = self._get("add_eos_token", bool, False)
        added = {role: self._ids[role] for role in adds if adds[role] and role in self._ids}
        sequence = [part for part in ("bos", "$A", "eos") if part in {"$A", *added}]
        specials = [{"id": role, "ids": [token], "tokens": [self.tokens[token]]} for role, token in added.items()]
        tokenizer.post_processor = processors.TemplateProcessing(single=sequence, special_tokens=specials)
        return tokenizer

    def _byte_level(self, vocab: dict[str, int], split: Split) -> Tokenizer:
        tokenizer = Tokenizer(models.BPE(vocab, self._stated_merges(vocab), ignore_merges=split.whole_words))
        if self._get("normalizer.nfc", bool, False):
            tokenizer.normalizer = normalizers.NFC()
        steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in split.patterns]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [*steps, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
        )
        tokenizer.decoder = decoders.ByteLevel()
        return tokenizer

    def _sentencepiece(self, vocab: dict[str, int]) -> Tokenizer:
        merges = self._stated_merges(vocab) if self._kind == "gemma4" else self._merges_by_score(vocab)
        tokenizer = Tokenizer(models.BPE(vocab, merges, byte_fallback=True))
        encoding: list[Any] = [normalizers.Replace(" ", _SPACE)]
        decoding: list[Any] = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        if self._kind == "gemma4":
            tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n+"), "isolated")
        elif self._get("add_space_prefix", bool, True):
            encoding.append(normalizers.Prepend(_SPACE))
            decoding.append(decoders.Strip(" ", 1, 0))
        tokenizer.normalizer, tokenizer.decoder = normalizers.Sequence(encoding), decoders.Sequence(decoding)
        return tokenizer

    def _stated_merges(self, vocab: dict[str, int]) -> list[tuple[str, str]]:
        """The first half may itself be a space."""
        halves = ((merge[:1], *merge[1:].partition(" ")) for merge in self._get("merges", list[str]))
        pairs = ((start + rest, right) for start, rest, _, right in halves)
        return [(left, right) for left, right in pairs if left in vocab and right in vocab and left + right in vocab]

    def _merges_by_score(self, vocab: dict[str, int]) -> list[tuple[str, str]]:
        """SentencePiece joins the two neighbours that make the token of the highest score, and of equals the first.

        Real scores are equal only among runs of spaces, where the first pair has the longest left half.
        """
        scores = self._beside_tokens("scores", list[float], 0.0)
        if len({score for score, kind in zip(scores, self._types, strict=False) if kind == TokenType.NORMAL}) == 1:
            raise self._unusable("has the same score for every token, so it has lost the order of its merges")
        pairs = [
            (text[:cut], text[cut:])
            for text in vocab
            for cut in range(1, min(len(text), 256))
            if text[:cut] in vocab and text[cut:] in vocab
        ]
        return sorted(pairs, key=lambda pair: (-scores[vocab[pair[0] + pair[1]]], -len(pair[0])))

    def _markers(self, vocab: dict[str, int]) -> list[AddedToken]:
        """The tokens that are found in a text before it is split. Those of Phi-3 take the whitespace after them."""
        stops = set(self.stop_ids())
        phi3 = re.search("phi-?3", self._model.get("general.name", str, "").lower())
        markers = []
        for text, token in vocab.items():
            special = self._types[token] in (TokenType.CONTROL, TokenType.UNKNOWN) or token in stops
            if text and (special or self._types[token] == TokenType.USER_DEFINED or text == "</s>"):  # even in Qwen
                strips = bool(phi3) and text not in ("<unk>", "<s>", "<|endoftext|>")
                markers.append(AddedToken(text, special=special, normalized=False, rstrip=strips))
        return markers

    def _unusable(self, cause: str) -> StartupError:
        advice = "pass --tokenizer with the model that the file was made from"
        return StartupError(f"The tokenizer of {self._model.paths[0].name} {cause}; {advice}.")

    def _beside_tokens(self, key: str, kind: Any, default: object) -> list[Any]:
        values: list[Any] = self._get(key, kind, [default] * len(self.tokens))
        if len(values) < len(self.tokens):
            raise self._model.inconsistent(f"tokenizer.ggml.{key} is shorter than its list of tokens")
        return values

    def _get(self, key: str, kind: Any, *default: Any) -> Any:
        return self._model.get(f"tokenizer.ggml.{key}", kind, *default)
