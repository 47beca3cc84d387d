import pytest

from tests import operator_samples


@pytest.mark.parametrize("cases", operator_samples.GROUPS, ids=operator_samples.title)
def test_kernels_agree_with_pytorch_on_its_samples(cases):
    operator_samples.check(cases, "sm_90a", 2)
