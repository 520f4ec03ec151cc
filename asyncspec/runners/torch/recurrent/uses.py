"""The `StateUse` of each run of a plan, as arrays."""

import numpy as np
from msgspec import Struct
from msgspec.structs import astuple

from asyncspec.runners.torch.tables import Ints
from asyncspec.types.plan import Plan


class Uses(Struct, frozen=True):
    live: Ints
    since: Ints
    until: Ints
    sources: Ints  # -1 for none
    starts: Ints
    ends: Ints
    stops: Ints  # [runs, the most saves of a run]: the position of each save, and -1 for the rest
    saved: Ints  # likewise, its saved state

    @classmethod
    def of(cls, plan: Plan) -> "Uses":
        """Leaves out a run without one."""
        runs = [(run, run.state) for run in plan if run.state]
        numbers = [
            (use.live, use.since, use.until, -1 if use.source is None else use.source, run.start, len(run.tokens))
            for run, use in runs
        ]
        live, since, until, sources, starts, lengths = np.array(numbers, np.int64).reshape(-1, 6).T
        saving = {index: use.saves for index, (_, use) in enumerate(runs) if use.saves}
        saves = np.full((len(runs), max(map(len, saving.values()), default=1), 2), -1, np.int64)
        for index, pairs in saving.items():
            saves[index, : len(pairs)] = pairs
        return cls(live, since, until, sources, starts, starts + lengths, saves[..., 0], saves[..., 1])

    def __getitem__(self, runs: Ints) -> "Uses":
        return Uses(*(each[runs] for each in astuple(self)))

    @property
    def settled(self) -> Ints:
        """How far the log alone takes each state."""
        return np.minimum(self.until, self.starts)

    def fit(self, live_states: int, saved_states: int, log_rows: int) -> bool:
        """Whether they keep to the rules of `StateUse`, as far as those can be told from one plan."""
        since, until, saved = self.since, self.until, self.saved
        on_the_way = (since[:, None] < self.stops) & (self.stops <= until[:, None])
        rules = [
            (self.live >= 0) & (self.live < live_states),
            (since >= 0) & (since <= self.settled) & (until <= self.ends),
            (self.starts - since <= log_rows) & (self.ends - until <= log_rows),
            (self.sources == -1) | ((self.sources >= 0) & (self.sources < saved_states) & (since == self.starts)),
            (self.stops == -1) | (on_the_way & (saved >= 0) & (saved < saved_states)),
        ]
        return all(rule.all() for rule in rules)
