from hypothesis import given
from hypothesis import strategies as st

from gateway.core.json import count_objects, leaves, nested_deeper

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=3),
)


def walk(value, depth=1):
    """Every value in a value, in order, each with its depth."""
    yield value, depth
    if isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from walk(child, depth + 1)


@given(VALUES)
def test_leaves_come_in_the_order_of_the_text(value):
    assert leaves(value) == [each for each, _ in walk(value) if not isinstance(each, dict | list)]


@given(VALUES)
def test_every_object_is_counted(value):
    assert count_objects(value) == sum(isinstance(each, dict) for each, _ in walk(value))


@given(VALUES, st.integers(0, 5))
def test_only_arrays_and_objects_add_to_the_depth(value, limit):
    depths = [depth for each, depth in walk(value) if isinstance(each, dict | list)]
    assert nested_deeper(value, limit) == (max(depths, default=0) > limit)


def test_a_value_of_any_depth_gives_its_leaves():
    value = "deep"
    for _ in range(10_000):
        value = [value]
    assert leaves((value, 1)) == ["deep", 1]
