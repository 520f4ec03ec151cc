"""What the penalties need to know of each seat's prompt and output. A step's cost is that of what it changes."""

from itertools import chain

import numpy as np
import torch
from torch.nn.functional import pad

from asyncspec.runners.torch.batch import ints
from asyncspec.runners.torch.tables import Ints, upload
from asyncspec.types.plan import Run


class History:
    """`counts` is int32 [lines, vocabulary]: twice a token's count in the output, plus 1 if it is in the prompt.

    Only a seat with penalties has a line. It keeps the line until it picks without them.
    """

    def __init__(self, vocab_size: int, device: torch.device) -> None:
        self.counts = torch.zeros((0, vocab_size), dtype=torch.int32, device=device)
        self._seats: dict[int, tuple[int, list[int]]] = {}  # the line, and the output, from which to take tokens back
        self._free: list[int] = []

    def release(self, seat: int) -> None:
        if held := self._seats.pop(seat, None):
            self._free.append(held[0])

    def update(self, runs: list[Run], seats: list[int]) -> list[int]:
        """Brings the seats up to the first row of their runs, and returns their lines."""
        lines: list[int] = []
        prompts: dict[int, list[int]] = {}
        dropped: dict[int, list[int]] = {}
        for run, seat in zip(runs, seats, strict=True):
            line, output = self._seats.get(seat) or self._take(seat)
            if not run.kept_output:
                prompts[line] = run.prompt
                output.clear()
            elif run.kept_output < len(output):
                dropped[line] = output[run.kept_output :]
                del output[run.kept_output :]
            elif run.kept_output > len(output):
                raise ValueError("A run keeps more than its seat has.")
            output += run.output
            lines.append(line)

        device = self.counts.device
        if prompts:
            self.counts.index_fill_(0, upload([*prompts], np.int64, device), 0)
            places = self._places([*prompts], [*prompts.values()])
            self.counts.view(-1).index_fill_(0, upload(places, np.int64, device), 1)
        if dropped:
            self._add(self._places([*dropped], [*dropped.values()]), -2)
        self._add(self._places(lines, [run.output for run in runs]), 2)
        return lines

    def _take(self, seat: int) -> tuple[int, list[int]]:
        if not self._free:
            lines = len(self.counts)
            self.counts = pad(self.counts, (0, 0, 0, max(lines, 1)))
            self._free += range(lines, len(self.counts))
        self._seats[seat] = self._free.pop(), []
        return self._seats[seat]

    def _places(self, lines: list[int], tokens: list[list[int]]) -> Ints:
        """Indices into the flattened counts. A prompt may have ids that the model knows and the tokenizer does not."""
        flat, vocab_size = ints(chain.from_iterable(tokens)), self.counts.shape[1]
        places: Ints = ints(lines).repeat(ints(map(len, tokens))) * vocab_size + flat
        return places[(flat >= 0) & (flat < vocab_size)]

    def _add(self, places: Ints, amount: int) -> None:
        amounts = self.counts.new_full((len(places),), amount)
        self.counts.view(-1).index_add_(0, upload(places, np.int64, self.counts.device), amounts)
