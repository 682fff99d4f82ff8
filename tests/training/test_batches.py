import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ffn_lab.training import batches, loop


@given(st.integers(0, 99), st.integers(1, 40), st.integers(1, 30))
def test_each_epoch_holds_each_example_once_and_any_step_can_be_sought(seed, batch, examples):
    whole = batches.positions(seed, range(2 * examples), batch, examples)
    assert (np.sort(whole.reshape(-1, examples)) == np.arange(examples)).all()
    sought = batches.positions(seed, range(examples, examples + 1), batch, examples)
    np.testing.assert_array_equal(sought[0], whole[examples])


@given(st.integers(0, 50), st.integers(1, 200), st.integers(1, 60), st.integers(1, 70))
def test_calls_cover_the_steps_exactly_and_stop_at_each_interval(start, count, longest, every):
    calls = loop.plan_calls(start, start + count, longest, [every])
    assert [step for call in calls for step in call] == list(range(start, start + count))
    assert max(map(len, calls)) <= longest
    due = {step for step in range(start + 1, start + count) if step % every == 0}
    assert due <= {call.stop for call in calls}


def test_the_next_batch_is_made_while_the_caller_holds_the_last_and_errors_keep_their_place():
    begun = [threading.Event() for _ in range(3)]

    def source():
        for number, event in enumerate(begun):
            event.set()
            yield number
        raise ValueError("damaged")

    with batches.ahead(source()) as feed:
        assert next(feed) == 0
        assert begun[1].wait(30) and not begun[2].is_set()
        assert [next(feed), next(feed)] == [1, 2]
        with pytest.raises(ValueError, match="damaged"):
            next(feed)
