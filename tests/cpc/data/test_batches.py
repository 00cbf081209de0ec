import numpy as np
import pytest

from jaxcpc.data.arrays import Arrays
from jaxcpc.data.batches import Batches, hold_out, prefetch

SOURCE = Arrays([np.full(5 + n % 3, n) for n in range(24)])


def batches(**options):
    return Batches(SOURCE, np.arange(24), seed=0, size=4, window=6, **options)


def test_an_epoch_shows_each_example_once_in_a_new_order():
    seen = np.array([batches().read(step, range(4)).inputs[:, 0] for step in range(12)])
    first, second = seen.reshape(2, 24).tolist()
    assert sorted(first) == sorted(second) == list(range(24))
    assert first != second


def test_hosts_read_their_own_rows_of_the_same_batch():
    whole, parts = batches().read(7, range(6)), [batches().read(7, range(n, n + 3)) for n in (0, 3)]
    np.testing.assert_array_equal(whole.inputs, np.vstack([part.inputs for part in parts]))
    assert whole.lengths[4:].tolist() == [0, 0]


def test_a_grouped_batch_holds_at_most_two_groups():
    for step in range(12):
        batch = batches(groups=np.arange(24) % 4).read(step, range(4))
        np.testing.assert_array_equal(batch.groups, batch.inputs[:, 0] % 4)
        assert len(set(batch.groups)) <= 2


@pytest.mark.parametrize(("share", "size", "held"), [(0.25, 2, 6), (0.05, 4, 4), (0.05, 16, 0)])
def test_validation_takes_a_whole_batch_or_nothing(share, size, held):
    kept, out = hold_out(SOURCE, share, seed=0, size=size, window=6)
    assert len(out) == held
    assert sorted([*kept, *out]) == list(range(24))


def test_prefetch_keeps_order_stays_a_few_ahead_and_passes_errors_on():
    started = []
    reader = prefetch(lambda n: started.append(n) or 6 // (3 - n), range(100))
    assert [next(reader) for _ in range(3)] == [2, 3, 6]
    with pytest.raises(ZeroDivisionError):
        next(reader)
    assert len(started) <= 8
