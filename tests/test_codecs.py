"""Properties of the lossy codecs."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from gradwire.comm.codecs import BLOCK, CODECS

every_codec = pytest.mark.parametrize("name", CODECS)
MOST_ERROR = {"bf16": 2**-8, "fp16": 2**-11, "2bit": 0.45}
vectors = hnp.arrays("float32", 2 * BLOCK, elements=st.floats(-(2.0**50), 2.0**50, width=32))


def through(name, values):
    """What arrives, and what is left out."""
    codec, left, arrived = CODECS[name], values.clone(), torch.empty_like(values)
    message = codec.encode(left)
    assert (message.dtype, len(message)) == (torch.uint8, codec.nbytes(len(values)))
    codec.decode(message.clone(), arrived)
    return arrived, left


@every_codec
@given(vectors)
def test_nothing_is_lost_the_error_shrinks_and_zero_stays(name, array):
    values = torch.from_numpy(np.array(array))
    arrived, left = through(name, values)
    assert torch.equal(values - arrived, left)
    assert left.double().norm() <= values.double().norm()
    assert not arrived[values == 0].any()


@every_codec
@given(vectors, vectors, st.integers(1, 9))
def test_the_fused_forms_keep_the_bits(name, array, other, ranks):
    codec, total = CODECS[name], torch.from_numpy(np.array(other))
    message, (plain, scaled) = codec.encode(torch.from_numpy(np.array(array))), torch.empty(2, 512)
    codec.decode(message, plain)
    codec.decode_times(message, 1 / ranks, scaled)
    assert torch.equal(scaled, plain * (1 / ranks))
    expected = total + plain
    codec.add_to(message, total)
    assert torch.equal(total, expected)


@every_codec
def test_blocks_of_any_scale_are_equally_exact(name):
    scales = torch.logspace(-15, 15, 31)[:, None]
    values = torch.randn(31, BLOCK, generator=torch.Generator().manual_seed(0)) * scales
    left = through(name, values.flatten())[1].view_as(values)
    assert ((left / scales).norm(dim=1) / (values / scales).norm(dim=1)).max() < 1.2 * MOST_ERROR[
        name
    ]


@every_codec
@pytest.mark.parametrize("odd", [float("inf"), float("-inf"), float("nan")])
def test_what_is_not_finite_shows_and_spares_other_blocks(name, odd):
    values = torch.ones(3, BLOCK)
    values[1, 77] = odd
    arrived = through(name, values.flatten())[0].view_as(values)
    assert arrived.isfinite().all(1).tolist() == [True, False, True]


def test_two_bits_and_a_scale_are_a_fifteenth():
    assert 1 / CODECS["2bit"].ratio(torch.float32) == pytest.approx(15.06, abs=0.01)
    assert CODECS["fp16"].ratio(torch.bfloat16) == CODECS["2bit"].ratio(torch.complex64) == 1
