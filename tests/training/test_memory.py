import pytest

from osic_jax.training.memory import Sizes, choose_plan

SIZES = Sizes(state=3, gradients=1, encoder=1, decoder=0)


@pytest.mark.parametrize(
    ("asked", "memory", "expected"),
    [
        ((None, None), 60, (False, 1)),
        ((None, None), 11, (False, 2)),
        ((None, None), 8, (True, 1)),
        ((None, None), 7, (True, 2)),
        ((None, None), 1, (True, 8)),
        ((False, None), 8, (False, 4)),
        ((None, 1), 11, (True, 1)),
        ((True, 4), 60, (True, 4)),
        ((False, 1), 1, (False, 1)),
    ],
)
def test_the_quickest_plan_that_fits_and_what_was_asked_wins(asked, memory, expected):
    assert choose_plan(asked, 8, SIZES, memory)[:2] == expected
