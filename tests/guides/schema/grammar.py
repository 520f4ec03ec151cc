"""A schema's guide, with a token for each byte."""

import json

import numpy as np

from asyncspec.guides.compiler.artifacts import json_grammar
from asyncspec.guides.positions.retry import RetryingGuide
from asyncspec.guides.positions.vocabulary import byte_vocabulary
from asyncspec.guides.schema import prepare

EOS = 256
PUNCTUATION = set(b'",[]{}') | {EOS}
CLOSERS = set(b'"]}') | {EOS}


class Grammar:
    def __init__(self, schema, **options):
        self.prepared = prepare(schema, **options)
        self.first = json_grammar(self.prepared, " ", padded=False).begin(byte_vocabulary())

    def admits(self, value):
        return self.admits_text(json.dumps(value, ensure_ascii=False, separators=(",", ":")))

    def admits_text(self, text):
        """Byte by byte, so that no prefix may be taken for a dead end."""
        position = self.after(text)
        return position is not None and position.can_end

    def after(self, text):
        position = self.first
        for byte in text.encode():
            position = position and position.read(bytes([byte]))
        return position

    def samples(self, random, count, length=300):
        """The texts of random walks, less those that do not end in time. A dead end raises GuideError."""
        walks = (self._walk(random, length) for _ in range(count))
        return [text for text in walks if text is not None]

    def _walk(self, random, length):
        guide, written = RetryingGuide(byte_vocabulary(), self.first), bytearray()
        while len(written) < length:
            allowed = np.flatnonzero(np.unpackbits(guide.mask().view(np.uint8), bitorder="little")).tolist()
            liked = (
                CLOSERS if len(written) > length // 4 else random.choice([PUNCTUATION, set(b"ab01\\"), range(128), ()])
            )
            token = random.choice([token for token in allowed if token in liked] or allowed)
            if token == EOS:
                return written.decode()
            moved = guide.after(token)
            written += bytes([] if moved.retry else [token])
            guide = moved.retry or moved
        return None
