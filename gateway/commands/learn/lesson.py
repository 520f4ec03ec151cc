"""Has the model write, and adds the likeliest tokens of all that it writes to a table."""

import math
import random
import zlib
from collections.abc import Iterator
from contextlib import closing
from itertools import cycle

import msgspec

from asyncspec.chat.conversation import ChatOptions, Conversation
from asyncspec.chat.messages import Message
from asyncspec.drafters.sources.likeliest import REPLY_START, contexts_after
from asyncspec.drafters.stored import StoredTable
from asyncspec.types.errors import RequestError, StartupError
from asyncspec.types.plan import LIKELIEST
from asyncspec.types.request import Request, SamplingParams
from gateway.commands.learn.flags import Prompt
from gateway.http.service import Service

_OPENINGS = (
    "What|What is|What are|How|How do I|How many|Why|Who|When|Where|Which|Can you|Could you|Is|Are|Do|Does|Should|"
    "I|I need|I have|My|We|Please|Write|Write a|Explain|Describe|Give me|List|Tell me|Create|Imagine|Compare|Suppose|"
    "If|A|The|In|Solve|Find|Calculate|Translate|Summarize|Rewrite|Suggest|Help me|Implement|Name|Plan"
)
_PROMPT = SamplingParams(max_tokens=48, stop="\n", logprobs=LIKELIEST)
_REPLY = SamplingParams(max_tokens=128, temperature=0.5, logprobs=LIKELIEST)
_HELD_OUT_REPLY = SamplingParams(max_tokens=128, temperature=0)
_HELD_OUT_SHARE, _MOST_HELD_OUT = 16, 24  # one prompt in so many, by its hash, so that no run ever learns from it


class Lesson:
    def __init__(self, service: Service, stored: StoredTable, prompts: list[Prompt]) -> None:
        assert stored.table
        self.held_out: list[tuple[Request, list[int]]] = []
        self.refused: dict[bytes, str] = {}  # why, for each of the operator's prompts that was
        self._service, self._stored, self._table = service, stored, stored.table
        self._set_aside: set[bytes] = set()
        self._holds_out = not all(map(_is_held_out, prompts)) if prompts else True
        self._given: Iterator[Prompt] | None = cycle(random.sample(prompts, len(prompts))) if prompts else None
        self._usable = {_name(prompt) for prompt in prompts if not (self._holds_out and _is_held_out(prompt))}

    async def write(self) -> None:
        """One sequence after another, until it is cancelled. Raises StartupError if no prompt can be answered."""
        while self._usable or not self._given:
            try:
                prompt = next(self._given) if self._given else await self._own_prompt()
            except RequestError as error:
                raise StartupError(f"The model cannot write prompts; give --prompts. {error}") from None
            if (name := _name(prompt)) in self.refused:
                continue
            try:
                if not (self._holds_out and _is_held_out(prompt)):
                    await self._generate(self._request(prompt, _REPLY))
                elif len(self._set_aside) < _MOST_HELD_OUT and name not in self._set_aside:
                    self._set_aside.add(name)
                    request = self._request(prompt, _HELD_OUT_REPLY)
                    self.held_out.append((request, await self._generate(request)))
            except RequestError as error:
                if not self._given:  # the next one would be refused too
                    raise StartupError(f"The model cannot answer its own prompts; give --prompts. {error}") from None
                self.refused[name] = str(error)
                self._usable.discard(name)
        raise StartupError(f"No prompt can be answered. {next(iter(self.refused.values()))}")

    async def _own_prompt(self) -> Prompt:
        """A chat model writes a user's turn when given its first words. Any other continues them."""
        opening = random.choice(_OPENINGS.split("|"))
        if not self._service.chat.for_tools:
            return opening
        begun = Conversation([Message("user", opening)], ChatOptions(continue_final_message=True), _PROMPT)
        tokenizer = self._service.tokenizer
        tokens = await self._generate(
            msgspec.structs.replace(self._service.chat.prepare(begun).request, params=_PROMPT)
        )
        text = tokenizer.decode([token for token in tokens if token not in tokenizer.special_ids])
        return [Message("user", (opening + text).strip())]

    def _request(self, prompt: Prompt, params: SamplingParams) -> Request:
        chat = self._service.chat
        if isinstance(prompt, str):
            return Request(chat.tokenizer.encode(prompt, add_special_tokens=True), params)
        if not chat.for_tools and len(prompt) == 1 and isinstance(prompt[0].content, str):
            return self._request(prompt[0].content, params)
        # A model that reasons would seldom get as far as its answer, so half of the replies start there.
        options = ChatOptions(chat_template_kwargs={"enable_thinking": False} if _hash(prompt) >> 31 else None)
        return Request(chat.prepare(Conversation(prompt, options)).request.prompt, params)

    async def _generate(self, request: Request) -> list[int]:
        """Learns from each position that has logprobs, but for the first, whose row is the prompt's."""
        tokens: list[int] = []
        contexts = REPLY_START
        with closing(await self._service.engine.submit(request)) as stream:
            async for event in stream:
                for index, token in enumerate(event.tokens):
                    if event.logprobs and tokens:
                        row = [(likely, math.exp(logprob)) for likely, logprob in event.logprobs[index].top]
                        for context in contexts:
                            self._table.add(context, row)
                        self._stored.tokens += 1
                    tokens.append(token)
                    contexts = contexts_after(contexts, token)
        return tokens


def _name(prompt: Prompt) -> bytes:
    return msgspec.json.encode(prompt)


def _hash(prompt: Prompt) -> int:
    return zlib.crc32(_name(prompt))


def _is_held_out(prompt: Prompt) -> bool:
    return _hash(prompt) % _HELD_OUT_SHARE == 0
