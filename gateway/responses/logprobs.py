"""The logprobs of a response's text. Reasoning and calls have no place for theirs."""

import codecs
from collections import deque

from asyncspec.chat.parser import ReplyParser
from asyncspec.models.tokenizer import Tokenizer
from asyncspec.types.events import Logprob
from gateway.openai.logprobs import TokenLogprob, token_logprobs


class MessageLogprobs:
    """A token belongs to the text if any of it falls there. So does the stop token, unless calls come between."""

    def __init__(self, tokenizer: Tokenizer, parser: ReplyParser, skip_special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._parser = parser
        self._skipped = tokenizer.special_ids if skip_special_tokens else ()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._length = 0  # of the raw reply, in characters
        self._waiting: deque[tuple[int, int, Logprob]] = deque()  # with where each starts and ends
        self._taken: list[TokenLogprob] = []

    def add(self, logprobs: list[Logprob]) -> None:
        for logprob in logprobs:
            start = self._length
            if logprob.token not in self._skipped:
                self._length += len(self._decoder.decode(self._tokenizer.pieces[logprob.token]))
            self._waiting.append((start, self._length, logprob))

    def take(self) -> list[TokenLogprob]:
        """Those of the text that the parser has given since the last call."""
        return self._take_until(self._parser.content_end)

    def whole(self) -> list[TokenLogprob]:
        if not self._parser.calls:
            self._take_until(self._length + 1)
        return self._taken

    def _take_until(self, limit: int) -> list[TokenLogprob]:
        parser, found = self._parser, []
        first = parser.content_end - len(parser.content) if parser.content or not parser.reasoning else self._length
        while self._waiting and self._waiting[0][0] < limit:
            start, end, logprob = self._waiting.popleft()
            if start >= first or end > first:
                found.append(logprob)
        entries = token_logprobs(self._tokenizer, found)
        self._taken += entries
        return entries
