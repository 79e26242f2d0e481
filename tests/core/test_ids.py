import random

from gateway.core.ids import random_hex, rising_hex


def test_a_tool_that_seeds_the_shared_generator_makes_no_id_repeat():
    ids = set()
    for _ in range(2):
        random.seed(1)
        ids.add(random_hex(8))
    assert len(ids) == 2


def test_rising_ids_sort_by_time_and_differ_within_one_moment():
    ids = [rising_hex(at, 6) for at in (0.0, 0.016, 1_800_000_000.0, 1_800_000_000.001)]
    assert sorted(ids) == ids
    assert rising_hex(1.0, 6) != rising_hex(1.0, 6)
