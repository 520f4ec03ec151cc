"""The real start-up and core over a runner that keeps a ledger of what each page holds, and checks every read.

What it writes at a position is a hash of all tokens up to there, and the pick follows from that hash. So a reply is
right only if the pages were. A recurrent state is such a hash too, and must equal that of the pages.
"""

import random
import time
from contextlib import ExitStack
from functools import reduce
from itertools import accumulate
from types import SimpleNamespace

from msgspec.structs import replace

from asyncspec.decoding.choice import make_choices
from asyncspec.drafters.cursors import Guess
from asyncspec.engine import loading
from asyncspec.types.config import EngineConfig
from asyncspec.types.events import Logprob
from asyncspec.types.plan import PAGE_SIZE, Picks, pages_for
from asyncspec.types.request import Request, SamplingParams
from asyncspec.types.runner import RunnerInfo
from tests.cores import Scripted
from tests.simulation import CURVES, TOKENIZER, VOCAB, guess_at


def text(seed, length):
    return random.Random(seed).choices(range(1, VOCAB), k=length)


def chain(state, token):
    return hash((state, token)) % 2**64


def right_reply(prompt, length):
    state, reply = reduce(chain, prompt, 0), []
    for _ in range(length):
        reply.append(guess_at(state, 1))
        state = chain(state, reply[-1])
    return reply


class LedgerRunner:
    healthy = True

    def __init__(self, window, *, accuracy=1.0, page_bytes=1, window_page_bytes=1, state_bytes=0, memory=1 << 40):
        window_page_bytes *= bool(window)
        sizes = page_bytes, False, window, window_page_bytes, state_bytes, state_bytes // 4
        self.info = RunnerInfo("ledger", "none", "none", 1 << 17, *sizes)
        self.accuracy, self.memory = accuracy, memory
        self.pages, self.window_pages = {}, {}  # (page, slot): (position, the state before it, the state after it)
        self.live, self.logs, self.saved = {}, {}, {}  # a state is (position, hash), and a log {position: token}
        self.plans, self.faults = [], []
        self.seats = {}
        self.now = 0.0
        self.serving = False  # the start-up profile makes up its contexts

    def cache_bytes(self):
        return self.memory

    def allocate(self, pages, window_pages=0, live_states=0, saved_states=0):
        self.totals = pages, window_pages
        self.live_total, self.saved_total = live_states, saved_states

    def close(self):
        pass

    def recall(self, run):
        kept = self.seats.get(run.seat, [])[: run.kept_pages]
        self.seats[run.seat] = kept + run.pages
        return replace(run, pages=kept + run.pages)

    def forward(self, plan):
        plan = [self.recall(run) for run in plan]
        self.plans.append(plan)
        self.now += CURVES["gpu"](sum(len(run.tokens) for run in plan))
        try:
            assert plan
            written = set()
            self.states = [self.write(run, written) for run in plan]
            for run in plan:  # after all writes, as in a real layer
                self.read(run)
            if self.info.state_bytes:
                self.check_states(plan)
        except Exception as error:  # the engine survives a runner's error, so it is noted here
            self.faults.append(error)
            raise

    def places(self, run, position):
        index, slot = divmod(position, PAGE_SIZE)
        index_in_window = index - len(run.pages) + len(run.window_pages)
        return (run.pages[index], slot), (run.window_pages[index_in_window], slot) if index_in_window >= 0 else None

    def write(self, run, written):
        assert run.tokens
        assert all(0 <= token < VOCAB for token in run.tokens)
        assert len(run.window_pages) <= len(run.pages) == pages_for(run.start + len(run.tokens))
        assert bool(run.window_pages) == bool(self.info.window)
        for pages, total in zip((run.pages, run.window_pages), self.totals, strict=True):
            assert all(0 <= page < total for page in pages)

        state = self.pages[self.places(run, run.start - 1)[0]][2] if run.start else 0
        states, mine = [], set()
        for position, token in enumerate(run.tokens, run.start):
            place, window_place = self.places(run, position)
            before, state = state, chain(state, token)
            self.pages[place] = position, before, state
            mine.add(("page", place[0]))
            if self.info.window:
                self.window_pages[window_place] = self.pages[place]
                mine.add(("window page", window_place[0]))
            states.append(state)
        assert not mine & written
        written |= mine
        return states

    def read(self, run):
        state = 0
        for position in range(run.start + len(run.tokens)):
            place, window_place = self.places(run, position)
            entry = self.pages[place]
            assert not self.serving or entry[:2] == (position, state)
            state = entry[2]
            if self.info.window and position > run.start - self.info.window:
                assert self.window_pages[window_place] == entry or not self.serving

    def check_states(self, plan):
        uses = [run.state for run in plan]
        live, saves = [use.live for use in uses], [saved for use in uses for _, saved in use.saves]
        assert len(set(live)) == len(live)
        assert len(set(saves) - {use.source for use in uses}) == len(saves)
        assert all(0 <= index < self.live_total for index in live)
        assert all(0 <= index < self.saved_total for index in saves)
        for run, states in zip(plan, self.states, strict=True) if self.serving else ():
            assert self.recur(run, run.state) == states[-1]

    def recur(self, run, use):
        end = run.start + len(run.tokens)
        assert use.since <= min(run.start, use.until)
        assert 0 <= end - use.until <= self.log_rows
        assert use.source is None or use.since == run.start
        origin = self.saved[use.source] if use.source is not None else self.live[use.live] if use.since else (0, 0)
        assert origin[0] == use.since
        tokens = [self.logs[use.live][position] for position in range(use.since, run.start)] + run.tokens
        states = list(enumerate(accumulate(tokens, chain, initial=origin[1]), use.since))
        self.live[use.live] = states[use.until - use.since]
        self.logs[use.live] = dict(enumerate(tokens[use.until - use.since :], use.until))
        assert list(use.saves) == sorted(use.saves)
        for position, saved in use.saves:
            assert use.since < position <= use.until
            assert position % PAGE_SIZE == 0
            self.saved[saved] = states[position - use.since]
        return states[-1][1]

    def pick(self, masks):
        return [self.picks(run, states) for run, states in zip(self.plans[-1], self.states, strict=True)].copy

    def picks(self, run, states):
        tokens = []
        for index, row in enumerate(run.rows, len(run.tokens) - len(run.rows)):
            tokens.append(guess_at(states[index], self.accuracy) if row.forced is None else row.forced)
            if run.tokens[index + 1 : index + 2] != tokens[-1:]:
                break
        return Picks(tokens, [Logprob(token, -0.5, []) for token in tokens])


class OftenRight(Scripted):
    def __init__(self):
        self.replies = {}

    def guess(self, choice, position):
        token = self.replies[choice][position]
        return [Guess(token if token % 5 else token + 1, 0.8, None)]


class LedgerEngine:
    def __init__(self, monkeypatch, target, draft=None, **settings):
        self.runners = runners = [target, draft] if draft else [target]
        files = SimpleNamespace(checkpoint="target", tokenizer=TOKENIZER)
        self.drafter = OftenRight()
        monkeypatch.setattr(time, "perf_counter", lambda: sum(runner.now for runner in runners))
        monkeypatch.setattr(loading, "load_runner", lambda *_, draft: runners[draft])
        monkeypatch.setattr(loading.ModelFiles, "of", lambda _: SimpleNamespace(checkpoint="", tokenizer=TOKENIZER))
        monkeypatch.setattr(loading, "StoredTable", lambda _: None)
        monkeypatch.setattr(loading, "default_drafters", lambda *_: [] if draft else [self.drafter])
        settings = {"speculation": "fixed", "speculative_model": draft and "draft"} | settings
        config = EngineConfig(model="ledger", **settings)
        self.core, self.info = loading.load_core(config, files, ExitStack())
        self.pools = [self.core.scheduler.pool, *([self.core.speculator.drafters[-1].model.pool] if draft else [])]
        for runner in runners:
            runner.serving, runner.log_rows = True, config.log_rows

    def add(self, prompt, tokens=1, cache_salt="", **params):
        request = Request(prompt, SamplingParams(max_tokens=tokens, seed=0, **params), cache_salt=cache_salt)
        choices = make_choices(request, None, TOKENIZER, self.info.max_model_len)
        for choice in choices:
            self.drafter.replies[choice] = right_reply(prompt, tokens + 1)
            self.core.add(choice)
        return choices

    def step(self):
        outcomes = self.core.step()
        for runner in self.runners:
            for fault in runner.faults:
                raise fault
        for choice, outcome in outcomes.items():
            assert not isinstance(outcome, Exception)
            assert choice.tokens[choice.prompt_length :] == self.drafter.replies[choice][: choice.written]

    def finish(self):
        for _ in range(5000):
            if not self.core.busy:
                break
            self.step()
        assert not self.core.busy
        for pool, runner in zip(self.pools, self.runners, strict=True):
            assert pool.used == 0
            assert not runner.info.window or pool.window_store.used == 0
            assert not runner.info.state_bytes or pool.saved.used == pool.pressure == 0

    def run(self, prompt, tokens=1, **params):
        [choice] = self.add(prompt, tokens, **params)
        self.finish()
        return choice

    def run_at_random(self, chance, seed):
        """Requests that begin alike come, pause and go on."""
        prompts, live, paused = [text(seed, 200)], [], []
        for _ in range(150):
            live = [choice for choice in live if not choice.finish_reason]
            action = chance.random()
            if action < 0.2 and len(live) < 8:
                prompt = chance.choice(prompts)[: chance.randrange(1, 260)] + text(action, chance.choice([0, 1, 50]))
                scored = chance.choice([None, None, None, 0])
                live += self.add(prompt, chance.randrange(1, 90), n=chance.choice([1, 1, 3]), prompt_logprobs=scored)
                prompts.append(live[-1].tokens)
            elif action < 0.25 and live:
                paused.append(live.pop(chance.randrange(len(live))))
                self.core.remove(paused[-1])
            elif action < 0.3 and paused:
                live.append(paused.pop())
                self.core.add(live[-1])
            if self.core.busy:
                self.step()
        self.finish()
