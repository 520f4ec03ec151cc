"""flash-linear-attention's kernels for the delta rule. pyproject.toml caps its version for this module's sake.

Its row-by-row kernel for Gated DeltaNet wants the states gathered. The one for KDA, below its public function, reads
and writes them where they lie, and skips empty spans, as a graph needs. KDA has a decay for each element of a key, so
with those all equal it is the same rule.
"""

from functools import partial

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor

from asyncspec.runners.torch.recurrent.modules import Terms
from asyncspec.runners.torch.recurrent.scans import Scan
from asyncspec.runners.torch.tables import Ints, upload


class Kernels(Struct, frozen=True):
    """A `Scanner`."""

    device: torch.device
    dtype: torch.dtype  # of the chunked kernel's products
    longest: float  # a span with more rows gets the chunked kernel

    def __call__(self, slots: Ints, lengths: Ints, moves: bool) -> Scan:
        """Each long span is a call of its own, since the chunked kernel would be tuned again for each batch size."""
        long = lengths > self.longest
        cuts = np.flatnonzero(long[:-1] | long[1:]) + 1
        scans: list[Scan] = []
        for own, counts in zip(np.split(slots, cuts), np.split(lengths, cuts), strict=True):
            if counts[0] > self.longest:
                scans.append(partial(_in_chunks, int(own[0]), self.dtype, moves))
            else:
                bounds = upload(np.append(0, counts.cumsum()), np.int64, self.device)
                scans.append(partial(row_by_row, upload(own, np.int64, self.device), bounds, moves))
        return partial(_in_turn, scans, lengths.cumsum()[cuts - 1].tolist()) if len(cuts) else scans[0]


def row_by_row(slots: Tensor, bounds: Tensor, moves: bool, states: Tensor, terms: Terms) -> Tensor:
    """Span `i` is the rows from `bounds[i]` to `bounds[i + 1]`. Any rows after the last span give zeros."""
    from fla.ops.kda.fused_recurrent import fused_recurrent_kda_fwd

    terms = terms._replace(decay=terms.decay[..., None].expand(-1, -1, states.shape[2]))
    output: Tensor = fused_recurrent_kda_fwd(
        *(term.contiguous()[None] for term in terms),
        initial_state=states,
        inplace_final_state=moves,
        cu_seqlens=bounds,
        ssm_state_indices=slots.as_strided((len(slots), len(terms.key)), (1, 0)),  # it takes a slot for each row
        use_qk_l2norm_in_kernel=True,
    )[0]
    return output[0]


def _in_chunks(slot: int, dtype: torch.dtype, moves: bool, states: Tensor, terms: Terms) -> Tensor:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    query, key, value, decay, strength = (term[None] for term in terms)
    output: Tensor
    output, after = chunk_gated_delta_rule(
        query.to(dtype),
        key.to(dtype),
        value.to(dtype),
        decay,
        strength.to(dtype),
        initial_state=states[slot, None],
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    if moves:
        states[slot] = after[0]
    return output[0].float()


def _in_turn(scans: list[Scan], cuts: list[int], states: Tensor, terms: Terms) -> Tensor:
    parts = zip(scans, *(term.tensor_split(cuts) for term in terms), strict=True)
    return torch.cat([scan(states, Terms(*own)) for scan, *own in parts])
