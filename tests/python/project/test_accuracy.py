"""The accuracy rule can fail, also where one norm over a whole output would not see the fault."""

import pytest
import torch

from accuracy import FLOATS, assert_accurate


@pytest.mark.parametrize("overflows", [slice(1), slice(None)], ids=["once", "everywhere"])
@pytest.mark.parametrize("lost", [torch.inf, torch.nan])
def test_zeros_fail_where_pytorchs_own_fp16_overflows(overflows, lost):
    exact = torch.randn(64) * 300
    own = exact.half()
    own[overflows] = lost
    assert_accurate(exact.half(), own, exact)
    with pytest.raises(AssertionError, match=r"output errs by 1\.00e\+00"):
        assert_accurate(torch.zeros_like(own), own, exact)


@pytest.mark.parametrize("dtype", FLOATS)
def test_one_zeroed_element_among_millions_fails(dtype):
    exact = torch.randn(2048, 1024)
    exact[5, 7] = 0.1 if dtype == torch.float32 else 0.25  # too small to take the norm over its limit
    own = exact.to(dtype)
    assert_accurate(own, own, exact)
    zeroed = own.clone()
    zeroed[5, 7] = 0
    with pytest.raises(AssertionError, match=rf"element {5 * 1024 + 7} of output is 0\.0"):
        assert_accurate(zeroed, own, exact)
