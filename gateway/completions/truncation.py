"""`truncate_prompt_tokens`: a long prompt is cut to fit, where it would otherwise be refused."""

from typing import Literal

from msgspec import Struct

from asyncspec.types.errors import RequestError
from asyncspec.types.request import SamplingParams
from gateway.http.service import Service


class Truncation(Struct, frozen=True):
    limit: int  # -1: what leaves room for the reply
    side: Literal["left", "right"]  # that loses tokens

    def __post_init__(self) -> None:
        if self.limit < 1 and self.limit != -1:
            raise RequestError("truncate_prompt_tokens must be at least 1, or -1.", "truncate_prompt_tokens")

    def characters(self, service: Service) -> slice:
        """As much of a text as could be kept, so that the rest need not be tokenized."""
        context = service.engine.info.max_model_len
        most = service.longest_token * (context if self.limit == -1 else min(self.limit, context))
        return slice(-most, None) if self.side == "left" else slice(most)

    def apply(self, service: Service, tokens: list[int], params: SamplingParams, *, has_added: bool) -> list[int]:
        """With `has_added`, the tokenizer has put its special tokens around the text, and those stay."""
        context = service.engine.info.max_model_len
        limit = context - (params.max_tokens or 1) if self.limit == -1 else self.limit
        if limit < 1:
            message = f"max_tokens leaves no room for a prompt in the model's context of {context} tokens."
            raise RequestError(message, "max_tokens")
        if len(tokens) <= limit:
            return tokens
        added = service.tokenizer.encode("", add_special_tokens=True) if has_added else []
        if len(added) > limit:
            added = []
        head = sum(map(int.__eq__, added, tokens))
        text, room = tokens[head : len(tokens) - len(added) + head], limit - len(added)
        return added[:head] + (text[len(text) - room :] if self.side == "left" else text[:room]) + added[head:]
