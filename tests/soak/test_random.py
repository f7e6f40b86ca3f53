import pytest

from .draws import PROBLEMS_IN_A_SERIES, SERIES, attempt

pytestmark = pytest.mark.soak


@pytest.mark.parametrize("series", range(SERIES))
def test_random_problems(series):
    for index in range(PROBLEMS_IN_A_SERIES):
        attempt(series, index)
