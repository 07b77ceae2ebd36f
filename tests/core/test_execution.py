import time

import pytest

from polypsight.core.execution import map_in_order


@pytest.mark.parametrize("workers", [1, 3])
def test_map_in_order_bounds_read_ahead_and_yields_results_before_an_error(workers):
    consumed, results = [], []

    def generate_items():
        for item in range(30):
            consumed.append(item)
            yield item
        raise OSError("late")

    def delay_item(item):
        time.sleep(0.003 * (item % 3 == 0))
        return item

    with pytest.raises(OSError, match="late"):
        for result in map_in_order(delay_item, generate_items(), workers):
            assert len(consumed) - len(results) <= 2 * workers + 1
            results.append(result)
    assert results == list(range(30))
