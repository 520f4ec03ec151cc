"""The real core, scheduler and planner over a model that only takes time, on a clock that only it advances."""

import random
import time
from types import SimpleNamespace

from asyncspec.decoding.choice import make_choices
from asyncspec.drafters.cursors import Guess
from asyncspec.drafters.sources.model import ModelDrafter
from asyncspec.drafters.sources.model_passes import DraftModel
from asyncspec.drafters.speculator import Speculator
from asyncspec.engine.core import Core
from asyncspec.engine.profiling import measure_costs
from asyncspec.scheduling.pages import PagePool
from asyncspec.scheduling.scheduler import Scheduler
from asyncspec.types.config import EngineConfig
from asyncspec.types.events import Logprob
from asyncspec.types.plan import Picks
from asyncspec.types.request import Request, SamplingParams
from asyncspec.types.runner import RunnerInfo
from tests.cores import Scripted

VOCAB = 1000
PAGES = 4096
TOKENIZER = SimpleNamespace(
    vocab_size=VOCAB, eos_ids=[0], special_ids=frozenset(), pieces=[b"x"] * VOCAB, check_ids=lambda *_: None
)

# Seconds for a step of so many rows.
CURVES = {
    "cpu": lambda rows: max(0.014, 0.003 * rows),
    "gpu": lambda rows: max(0.010, 0.00004 * rows) + 0.00001 * rows,
    "jump": lambda rows: 0.030 if rows == 1 else max(0.042, 0.004 * rows),  # a float32 BLAS
    # Each row wakes a quarter of the experts, and a step reads those that are awake.
    "mixture": lambda rows: max(0.004 + 0.024 * (1 - 0.75**rows), 0.0008 * rows),
}


def truth(key):
    return 1 + key % (VOCAB - 1)


def guess_at(key, accuracy):
    return truth(key) if (key >> 32) / 2**32 < accuracy else truth(key + 1)


class SimulatedRunner:
    info = RunnerInfo("simulated", "none", "none", 1 << 20, 1)
    healthy = True

    def __init__(self, clock, curve, accuracy=1.0):
        self.clock, self.curve, self.accuracy = clock, curve, accuracy
        self.seconds = 0.0
        self.noise = random.Random(0)

    def forward(self, plan):
        self.plan = plan
        seconds = self.curve(sum(len(run.tokens) for run in plan)) * self.noise.uniform(0.95, 1.05)
        self.seconds += seconds
        self.clock.now += seconds

    def pick(self, masks):
        return [self.picks(run) for run in self.plan].copy

    def picks(self, run):
        tokens = []
        for row, drafted in zip(run.rows, [*run.tokens[len(run.tokens) - len(run.rows) + 1 :], None], strict=False):
            tokens.append(guess_at(row.key, self.accuracy))
            if tokens[-1] != drafted:
                break
        return Picks(tokens, [Logprob(token, -0.5, []) for token in tokens])


class SimulatedDrafter(Scripted):
    """Claims the same chance whatever its accuracy, so only calibration can tell. Now and then it has no guess."""

    def __init__(self, accuracy):
        self.accuracy = accuracy

    def guess(self, choice, position):
        key = choice.row(position - choice.written, None).key
        return [Guess(guess_at(key, self.accuracy), 0.5, None)] if key % 8 else []


class Simulation:
    def __init__(self, monkeypatch, curve, *, accuracy=0.0, model=None, at_start=None, **settings):
        """`model` is a draft model's cost, as a share of the target's, and its accuracy.

        `at_start` is the curve that the start-up profile meets, if it is another.
        """
        self.now = 0.0
        monkeypatch.setattr(time, "perf_counter", lambda: self.now)
        config = EngineConfig(model="simulated", **settings)
        rows = config.max_rows
        self.runner = SimulatedRunner(self, at_start or CURVES[curve])
        self.drafter = SimulatedDrafter(accuracy)
        drafters = [self.drafter]
        if model:
            self.small = SimulatedRunner(self, lambda rows: model[0] * CURVES[curve](rows), model[1])
            costs = measure_costs(self.small, PAGES, 0, rows, VOCAB)
            drafters.append(ModelDrafter(DraftModel(self.small, PagePool(PAGES), costs, rows)))
        costs = measure_costs(self.runner, PAGES, 0, rows, VOCAB)
        scheduler = Scheduler(PagePool(PAGES), costs, config.max_sequences, rows)
        self.core = Core(self.runner, scheduler, Speculator(config, drafters))
        self.runner.curve = CURVES[curve]
        self.requests = 0
        self.go_on = False

    def add(self, prompt=20, tokens=60):
        self.requests += 1
        params = SamplingParams(max_tokens=tokens, seed=self.requests)
        [choice] = make_choices(Request([1] * prompt, params, cache_salt=str(self.requests)), None, TOKENIZER, 1 << 20)
        self.core.add(choice)
        return choice

    def throughput(self, clients, requests=None):
        """Tokens a second, with each client sending its next request when its last has ended."""
        unsent = requests or max(20, clients)
        started, before, live = self.now, self.core.totals.generation_tokens, 0
        while unsent or live:
            while unsent and live < clients:
                self.add()
                unsent, live = unsent - 1, live + 1
            live -= sum(bool(event.finish) for event in self.core.step(lambda: self.go_on).values())
        return (self.core.totals.generation_tokens - before) / (self.now - started)
