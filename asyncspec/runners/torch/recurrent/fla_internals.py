"""flash-linear-attention's kernel for the delta rule. pyproject.toml caps its version for this module's sake.

Its kernel for Gated DeltaNet wants the states gathered, and its public functions have no way to name slots. The one for
KDA reads and writes them where they lie, and skips empty spans, as a graph needs. KDA has a decay for each element of
a key, so with those all equal it is the same rule.
"""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from asyncspec.runners.torch.recurrent.modules import Terms
from asyncspec.runners.torch.recurrent.scans import Scan
from asyncspec.runners.torch.tables import Ints, upload


def kernel_scan(device: torch.device, slots: Ints, lengths: Ints, moves: bool) -> Scan:
    bounds = np.append(0, lengths.cumsum())
    return partial(launch, upload(slots, np.int64, device), upload(bounds, np.int64, device), moves)


def launch(slots: Tensor, bounds: Tensor, moves: bool, states: Tensor, terms: Terms) -> Tensor:
    """Span `i` is the rows from `bounds[i]` to `bounds[i + 1]`. Any rows after the last span give zeros."""
    from fla.ops.kda.fused_recurrent import fused_recurrent_kda_fwd

    terms = terms._replace(decay=terms.decay[..., None].expand(-1, -1, states.shape[2]))
    output: Tensor = fused_recurrent_kda_fwd(
        *(term.contiguous()[None] for term in terms),
        initial_state=states,
        inplace_final_state=moves,
        cu_seqlens=bounds,
        ssm_state_indices=slots.as_strided((len(slots), terms.key.shape[0]), (1, 0)),  # it takes a slot for each row
        use_qk_l2norm_in_kernel=True,
    )[0]
    return output[0]
