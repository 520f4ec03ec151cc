"""A prepared schema in llguidance itself, with a token for each byte."""

import json

import llguidance

from asyncspec.guides.schema import prepare

EOS = 256
PUNCTUATION = set(b'",[]{}') | {EOS}
CLOSERS = set(b'"]}') | {EOS}


class Bytes:
    eos_token_id = EOS
    bos_token_id = None
    special_token_ids = (EOS,)
    tokens = (*(bytes([byte]) for byte in range(256)), b"<eos>")

    def __call__(self, text):
        return list(text if isinstance(text, bytes) else text.encode())


TOKENIZER = llguidance.LLTokenizer(llguidance.TokenizerWrapper(Bytes()))


class Grammar:
    def __init__(self, schema, **options):
        self.prepared = prepare(schema, **options)
        grammar = llguidance.LLMatcher.grammar_from_json_schema(self.prepared.schema, {"whitespace_flexible": False})
        self.first = llguidance.LLMatcher(TOKENIZER, grammar, log_level=0)
        assert not self.first.is_error(), self.first.get_error()

    def admits(self, value):
        return self.admits_text(json.dumps(value, ensure_ascii=False, separators=(",", ":")))

    def admits_text(self, text):
        matcher = self.first.deep_copy()
        return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()

    def samples(self, random, count, length=300):
        """The texts of random walks, less those that do not end in time."""
        walks = (self._walk(random, length) for _ in range(count))
        return [text for text in walks if text is not None]

    def _walk(self, random, length):
        matcher, written = self.first.deep_copy(), bytearray()
        while len(written) < length:
            allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
            assert not matcher.is_error(), matcher.get_error()
            liked = (
                CLOSERS if len(written) > length // 4 else random.choice([PUNCTUATION, set(b"ab01\\"), range(128), ()])
            )
            token = random.choice([token for token in allowed if token in liked] or allowed)
            if token == EOS:
                return written.decode()
            matcher.consume_token(token)
            written.append(token)
        return None
