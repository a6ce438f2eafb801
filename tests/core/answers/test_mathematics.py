import asyncio

import pytest

from agentteam.core.answers import mathematics

pytestmark = pytest.mark.quick


class Ended(BaseException):
    pass


@pytest.mark.parametrize("kind", [mathematics.Undecided, Ended])
def test_whatever_ends_a_background_comparison_reaches_the_caller(kind):
    def comparisons():
        raise kind

    with pytest.raises(kind):
        asyncio.run(asyncio.wait_for(mathematics.in_background(comparisons), 30))
