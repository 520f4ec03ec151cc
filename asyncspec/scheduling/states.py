"""The pool for a runner with states. A sequence has the live state of its seat, and a cache hit needs a saved one.

A state is as large as hundreds of pages, so one is saved only where a hit is likely: after the prompt's preamble, at a
fork, where the prompt parts from others, near the end of the prompt, and near the end of the sequence.
"""

from bisect import bisect_left
from collections.abc import Iterable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from asyncspec.scheduling.pages import PagePool, page_digest
from asyncspec.scheduling.sequence import S, Sequence
from asyncspec.scheduling.store import PageStore
from asyncspec.types.plan import PAGE_SIZE, Plan, Run, StateUse
from asyncspec.types.runner import RunnerInfo

_REWRITTEN = 8  # tokens at a prompt's end that a template may write otherwise in the next turn


class _State(Struct):
    """Where a sequence's state stands, and the saved states that it holds."""

    likely_hits: set[int]  # positions
    position: int = 0
    fork: int = 0
    source: int | None = None  # that its next run begins with
    saving: list[tuple[int, int]] = []  # as in StateUse, of runs that have yet to prove good
    trailing: tuple[int, int] | None = None  # at its last page boundary, since any page may be its last


class StatePool(PagePool):
    stateful = True

    def __init__(
        self,
        total: int,
        keep_idle: int | None,
        live: int,
        saved: int,
        keep_saved: int | None = None,
        request_limit: int | None = None,
    ) -> None:
        super().__init__(total, keep_idle, request_limit)
        self.seats = live
        self.saved = PageStore(saved, keep_saved)
        self._store.on_evict = self.saved.forget
        self._for_hits = min(keep_saved or saved, saved // 2)  # saved states that trailing ones leave alone
        self._states: dict[Sequence, _State] = {}

    @property
    def pressure(self) -> int:
        return max(self.used, self.total * self._seated // self.seats)

    def filled_bytes(self, info: RunnerInfo) -> tuple[int, int]:
        states = self._seated * (info.state_bytes + info.log_bytes) + self.saved.filled * info.state_bytes
        return super().filled_bytes(info)[0], states

    def shrink(self, sequence: Sequence, tokens: int) -> None:
        """`tokens` is 0, or no less than those that are settled: a state cannot move back."""
        if not tokens and (state := self._states.pop(sequence, None)):
            self._drop_source(state)
            for _, saved in state.saving:
                self.saved.drop(saved)
            if state.trailing:
                self._offer(sequence, *state.trailing)
        super().shrink(sequence, tokens)

    def reuse(self, sequence: Sequence) -> int:
        """Goes as far as the last cached page that has a saved state at its end."""
        cached, state = self._cached(sequence), self._state(sequence)
        stop = next((index + 1 for index in reversed(cached) if page_digest(sequence, index) in self.saved), None)
        if cached:  # a fork just past a hit is only where the last turn's prompt ended
            hit = cached.start if not stop and state.source is not None else stop
            state.fork = 0 if hit == cached.stop - 1 else cached.stop * PAGE_SIZE
        if not stop:
            return 0
        self._drop_source(state)
        state.position, state.source = stop * PAGE_SIZE, self.saved.share(page_digest(sequence, stop - 1))
        return self._skip(sequence, range(cached.start, stop))

    def leader(self, sequence: S, others: Iterable[S]) -> S:
        """The leader then saves its state where they part."""
        for other in others:
            if other is sequence or other.computed < sequence.computed:
                continue
            pages = range(other.computed // PAGE_SIZE, min(sequence.reusable, other.settled) // PAGE_SIZE)
            if common := _in_common(sequence, other, pages):
                self._state(other).likely_hits.add((pages.start + common) * PAGE_SIZE)
                return other
        return sequence

    def next_page(self, sequence: Sequence) -> None:
        """A page without a state is not worth waiting for."""

    def plan(self, runs: Mapping[S, Run]) -> Plan:
        plan = [replace(run, state=self._use(sequence, run)) for sequence, run in runs.items()]
        for sequence in runs:  # only now, or another run of this plan could save over it
            self._drop_source(self._states[sequence])
        return plan

    def publish(self, sequence: Sequence, since: int) -> None:
        """Also the states that its runs have saved."""
        self._merge_pages(sequence, since)
        state = self._state(sequence)
        for position, saved in state.saving:
            if state.trailing:
                self.saved.drop(state.trailing[1])
            state.trailing = position, saved
            if position == state.fork or position in state.likely_hits:
                self._offer(sequence, position, saved)
                state.trailing = None
        state.saving.clear()

    @property
    def _seated(self) -> int:
        return self._seats - len(self._free_seats)

    def _state(self, sequence: Sequence) -> _State:
        if sequence not in self._states:
            likely = sequence.preamble, sequence.prompt_length - _REWRITTEN
            self._states[sequence] = _State({position - position % PAGE_SIZE for position in likely})
        return self._states[sequence]

    def _use(self, sequence: Sequence, run: Run) -> StateUse:
        assert run.seat is not None
        state, saves = self._state(sequence), []
        since, until = state.position, min(run.start + len(run.tokens), sequence.settled)
        state.position = until
        if (last := until - until % PAGE_SIZE) > since:
            likely = {state.fork, *state.likely_hits}
            for position in sorted({last, *likely}):
                if since < position <= last and (saved := self._room(state, position in likely)) is not None:
                    saves.append((position, saved))
            state.saving += saves
        return StateUse(run.seat, since, until, state.source, tuple(saves))

    def _room(self, state: _State, likely: bool) -> int | None:
        """Where to save a state. The trailing copy is overwritten, or a batch's renewals would evict every idle one."""
        if state.trailing:
            (_, saved), state.trailing = state.trailing, None
            return saved
        return self.saved.take() if self.saved.free > (0 if likely else self._for_hits) else None

    def _offer(self, sequence: Sequence, position: int, saved: int) -> None:
        self.saved.name(saved, page_digest(sequence, position // PAGE_SIZE - 1))
        self.saved.drop(saved)

    def _drop_source(self, state: _State) -> None:
        if state.source is not None:
            self.saved.drop(state.source)
            state.source = None


def _in_common(one: Sequence, other: Sequence, pages: range) -> int:
    """How many of these pages the two share. Most share none, so the first is tried alone."""

    def differs(index: int) -> bool:
        return page_digest(one, index) != page_digest(other, index)

    return 0 if not pages or differs(pages.start) else bisect_left(pages, True, key=differs)
