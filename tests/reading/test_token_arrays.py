"""The kernels that lay out a step's arrays, against `MicroBatch`'s plain NumPy."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import stepfeed as sf
from stepfeed.batching.micro_batch import attention_arguments
from stepfeed.collate.arrays import TokenArrays


@given(
    st.lists(st.integers(1, 48), min_size=1, max_size=30),
    st.sampled_from([1, 3]),
    st.sampled_from([None, [48, 96]]),
)
def test_segments_and_positions_of_packed_rows(lengths, round_to, widths):
    layout = sf.Layout(96, packed=True, round_to=round_to, widths=widths, count_multiple=2)
    micro_batches = sf.plan_step(lengths, layout)[0]
    for micro, data in zip(micro_batches, TokenArrays(micro_batches).finish(), strict=True):
        for name, expected in attention_arguments(micro.boundaries).items():
            assert np.array_equal(data[name], expected)
