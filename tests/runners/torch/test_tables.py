import torch
from hypothesis import given
from hypothesis import strategies as st

from asyncspec.runners.torch.batch import ints
from asyncspec.runners.torch.tables import Changes, Table

CHANGE = st.tuples(
    st.floats(0, 1), st.sampled_from([0, 1, 3, 1023, 1024])
)  # the share that is kept; how many are added


@given(st.lists(st.dictionaries(st.sampled_from([0, 1, 63, 64, 200]), CHANGE, min_size=1), max_size=6))
def test_a_table_holds_what_plain_lists_would(steps):
    table, lists = Table(torch.device("cpu")), {}
    for number, step in enumerate(steps):
        kept = [int(share * len(lists.get(seat, []))) for seat, (share, _) in step.items()]
        added = [[10_000 * number + seat + at for at in range(count)] for seat, (_, count) in step.items()]
        table.apply(Changes.of(list(step), kept, added))
        lists |= {seat: lists.get(seat, [])[:old] + new for seat, old, new in zip(step, kept, added, strict=True)}

        gathered = table.gather(ints(lists), ints(map(len, lists.values())))
        assert gathered.tolist() == [value for values in lists.values() for value in values]
        assert all(table.host[seat, : len(values)].tolist() == values for seat, values in lists.items())
