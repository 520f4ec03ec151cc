"""From a constraint to a guide: off the event loop, within limits, and once for all the requests that have it."""

import asyncio
from collections import Counter, OrderedDict
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

import msgspec

from asyncspec.guides.compiler.artifacts import BuildInput
from asyncspec.guides.compiler.compiled import CompiledConstraint
from asyncspec.guides.compiler.sandbox import Limits, Sandbox
from asyncspec.guides.positions.vocabulary import adds_leading_space, model_vocabulary
from asyncspec.models.tokenizer import Tokenizer
from asyncspec.types.constraint import Backend, Constraint
from asyncspec.types.errors import RequestError


class GuideCompiler:
    def __init__(self, tokenizer: Tokenizer, default_backend: Backend, limits: Limits | None = None) -> None:
        self._tokenizer = tokenizer
        self._default_backend = default_backend
        self._limits = limits or Limits()
        self._leading_space = adds_leading_space(tokenizer)
        self._sandbox = Sandbox(self._limits)
        self._threads = ThreadPoolExecutor(2, "asyncspec-guides")
        self._vocabulary = self._threads.submit(model_vocabulary, tokenizer)  # while the model loads
        # All three are keyed by the constraint as JSON. The cache holds sizes in bytes too, least recently used first.
        self._cache: OrderedDict[bytes, tuple[CompiledConstraint, int]] = OrderedDict()
        self._compiling: dict[bytes, asyncio.Task[CompiledConstraint]] = {}
        self._waiters: Counter[bytes] = Counter()

    async def compile(self, constraint: Constraint) -> CompiledConstraint:
        """Raises RequestError, or an error of load. The work stops once every request that waits is cancelled."""
        key = self._encode(constraint)
        if key in self._cache:
            self._cache.move_to_end(key)
            return self._cache[key][0]
        if key not in self._compiling:
            self._compiling[key] = asyncio.create_task(self._compile(key))
        self._waiters[key] += 1
        try:
            return await asyncio.shield(self._compiling[key])
        finally:
            self._waiters[key] -= 1
            if not self._waiters[key]:
                del self._waiters[key]
                self._compiling.pop(key).cancel()

    def close(self) -> None:
        self._sandbox.close()
        self._threads.shutdown(wait=False)

    def _encode(self, constraint: Constraint) -> bytes:
        try:
            encoded = msgspec.json.encode(constraint)
        except RecursionError:
            raise RequestError("The constraint is nested too deeply.") from None
        except (TypeError, ValueError) as error:
            raise RequestError(f"The constraint is not plain JSON: {error}.") from None
        if len(encoded) > self._limits.constraint_bytes:
            raise RequestError(
                f"The constraint has {len(encoded)} bytes; the limit is {self._limits.constraint_bytes}."
            )
        return encoded

    async def _compile(self, key: bytes) -> CompiledConstraint:
        loop = asyncio.get_running_loop()
        constraint, build_input = await loop.run_in_executor(self._threads, self._build_input, key)
        artifacts, size = await self._sandbox.build_artifacts(build_input)
        markers = self._tokenizer.specials_in(constraint.marker_text)
        compiled = await loop.run_in_executor(
            self._threads, lambda: CompiledConstraint(constraint, artifacts, self._vocabulary.result(), markers)
        )
        self._cache[key] = compiled, size + len(key)
        limits = self._limits
        while len(self._cache) > limits.cached_guides or sum(n for _, n in self._cache.values()) > limits.cached_bytes:
            self._cache.popitem(last=False)
        return compiled

    def _build_input(self, key: bytes) -> tuple[Constraint, BuildInput]:
        """The constraint is decoded anew, so that a caller who changes a schema later cannot change a cached guide."""
        try:
            constraint = msgspec.json.decode(key, type=Constraint)
        except (msgspec.ValidationError, RecursionError) as error:
            raise RequestError(f"The constraint is not valid: {error}.") from None
        outlines = self._for_outlines if (constraint.backend or self._default_backend) == "outlines" else None
        return constraint, BuildInput(constraint, self._leading_space, outlines)

    @cached_property
    def _for_outlines(self) -> tuple[list[bytes], list[int]]:
        tokenizer = self._tokenizer
        pieces = [b"" if token in tokenizer.special_ids else piece for token, piece in enumerate(tokenizer.pieces)]
        return pieces, tokenizer.eos_ids
