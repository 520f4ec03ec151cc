"""Driving a real core by hand, and drafters for testing it."""

import asyncio
import random
from collections import namedtuple
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from fractions import Fraction

from asyncspec.decoding.choice import make_choices
from asyncspec.drafters.cursors import Guess
from asyncspec.drafters.drafter import Drafter
from asyncspec.drafters.sources.model import ModelDrafter
from asyncspec.drafters.speculator import Speculator
from asyncspec.engine.core import Core
from asyncspec.engine.loading import load_core
from asyncspec.guides.compiler.cache import GuideCompiler
from asyncspec.models.files import ModelFiles
from asyncspec.scheduling.pages import PagePool
from asyncspec.scheduling.scheduler import Scheduler
from asyncspec.scheduling.states import StatePool
from asyncspec.scheduling.window import WindowPool
from asyncspec.types.config import EngineConfig
from asyncspec.types.request import Request, SamplingParams


@dataclass
class Reply:
    """Equal when everything that speculation must not change is equal."""

    tokens: list = field(default_factory=list)
    text: str = ""
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list | None = None
    outcome: tuple | None = None
    events: list = field(default_factory=list, compare=False, repr=False)

    def add(self, event):
        assert len(event.sources) == len(event.tokens)
        self.events.append(event)
        self.tokens += event.tokens
        self.text += event.text
        self.logprobs += event.logprobs or []
        if self.prompt_logprobs is None:
            self.prompt_logprobs = event.prompt_logprobs
        if event.finish:
            self.outcome = event.finish.reason, event.finish.stop_reason, event.finish.completion_tokens

    @property
    def finish(self):
        return self.events[-1].finish


class Rig:
    """One loaded model, under as many fresh cores as a test wants."""

    def __init__(self, model, cleanup, **settings):
        files = ModelFiles(model)
        self.tokenizer = files.tokenizer
        config = EngineConfig(model=model, **{"threads": 1, "kv_cache_tokens": 4096} | settings)
        self.loaded, self.info = load_core(config, files, cleanup)
        self.model_drafters = [one for one in self.loaded.speculator.drafters if isinstance(one, ModelDrafter)]
        self.compiler = GuideCompiler(self.tokenizer, "auto")
        cleanup.callback(self.compiler.close)
        self.loop = cleanup.enter_context(asyncio.Runner())

    def core(self, drafters=None, *, pages=256, rows=512, sequences=64, speculation="fixed", guesses=5, **limits):
        """`drafters` take the place of the usual ones, but for a draft model."""
        config = EngineConfig(model="", speculation=speculation, num_speculative_tokens=guesses)
        usual = self.loaded.speculator.drafters
        speculator = Speculator(config, usual if drafters is None else [*drafters, *self.model_drafters])
        scheduler = Scheduler(self.pool(pages, **limits), self.loaded.scheduler.costs, sequences, rows)
        return Core(self.loaded.runner, scheduler, speculator)

    def pool(self, pages, idle=None, request_limit=None):
        if window := self.info.runner.window:
            window_pages = min(pages, self.loaded.scheduler.pool.window_store.total)
            return WindowPool(pages, idle, window, window_pages, request_limit)
        if saved := self.info.saved_states:
            return StatePool(pages, idle, self.info.live_states, min(pages // 3, saved), None, request_limit)
        return PagePool(pages, idle, request_limit)

    def request(self, prompt="How are you?", prediction=(), cache_salt="", committed=(), **params):
        tokens = self.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        params = SamplingParams(**{"seed": 0, "max_tokens": 40} | params)
        return Request(tokens, params, list(prediction), cache_salt, list(committed))

    def choices(self, request, group=None):
        constraint = request.params.structured_outputs
        guide = constraint and self.loop.run(self.compiler.compile(constraint))
        return make_choices(request, guide, self.tokenizer, self.info.max_model_len, group)

    def run(self, core, requests, stagger=0, overlap=False):
        """Every choice's reply, in order. With `stagger`, a choice arrives every so many steps."""
        replies = {choice: Reply() for request in requests for choice in self.choices(request)}
        unsent, steps = list(replies), 0
        while unsent or core.busy:
            while unsent and (not stagger or not core.busy or steps % stagger == 0):
                core.add(unsent.pop(0))
                if stagger:
                    break
            for choice, outcome in core.step(lambda: overlap).items():
                if isinstance(outcome, Exception):
                    raise outcome
                replies[choice].add(outcome)
            steps += 1
        assert core.scheduler.pool.used == 0
        assert not any(drafter.model.pool.used for drafter in self.model_drafters)
        return list(replies.values())

    def baseline(self, *requests):
        """Each request alone, with speculation off and nothing cached."""
        return [reply for request in requests for reply in self.run(self.core(speculation="off"), [request])]


@contextmanager
def open_rig(model, **settings):
    with ExitStack() as cleanup:
        yield Rig(model, cleanup, **settings)


class Scripted(Drafter):
    """A drafter whose guesses depend only on the choice and the position in its output."""

    source = "suffix"

    def start(self, choice):
        return ScriptedCursor(self, choice, choice.written)


class ScriptedCursor(namedtuple("ScriptedCursor", "drafter choice position")):
    def guess(self, allows):
        return self.drafter.guess(self.choice, self.position)

    def after(self, token):
        return self._replace(position=self.position + 1)

    def learn(self, token):
        pass


class Oracle(Scripted):
    """Knows the baselines' tokens, and goes on past their end. Right with the given chance."""

    def __init__(self, rig, requests, accuracy=1.0):
        self.random = random.Random(0)
        self.accuracy = accuracy
        self.outputs = {id(request): [reply.tokens for reply in rig.baseline(request)] for request in requests}

    def guess(self, choice, position):
        output = self.outputs[id(choice.rules.request)][choice.index]
        return [Guess(output[position % len(output)] + (self.random.random() > self.accuracy), 0.9, None)]


class Junk(Scripted):
    def __init__(self):
        self.random = random.Random(0)

    def guess(self, choice, position):
        while True:
            token = self.random.choice([1, 2, -1, 447, 10**12, 7.0, None, *self.random.sample(range(300), 20)])
            chance = self.random.choice([0.0, 0.5, 1.0, 1, 7.0, float("nan"), Fraction(1, 3)])
            yield Guess(token, chance, self.random.choice([None, float("nan")]))


class Raising(Drafter):
    """Its own cursor. Any call may raise."""

    source = "suffix"

    def __init__(self):
        self.random = random.Random(0)

    def start(self, *_):
        if self.random.random() < 0.2:
            raise RuntimeError("A drafter failed.")
        return self

    def guess(self, _):
        self.start(None)
        return [Guess(70, 0.1, "unsteady")]

    after = learn = expected_chance = prepare = forget = start
