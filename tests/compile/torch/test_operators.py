import pytest

from tests import operator_samples


@pytest.mark.parametrize("cases", operator_samples.GROUPS, ids=operator_samples.title)
@pytest.mark.parametrize("as_weights", [False, True])
def test_the_table_agrees_with_pytorch_on_its_samples(cases, as_weights):
    operator_samples.check(cases, "cpu", 2 if as_weights else 4, as_weights)
