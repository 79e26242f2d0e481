"""Generated bad input: a sound value with a few of its parts replaced or removed."""

import copy

from hypothesis import strategies as st

ODD_TEXTS = ["", " ", "\x00", "é\u202e", "*", "[", "{{", "${", "-1", "1e999", "9" * 30, "x" * 5000]


def slots_in(value):
    """Every place in a value, as its container and its key."""
    for key in value if isinstance(value, dict) else range(len(value) if isinstance(value, list) else 0):
        yield value, key
        yield from slots_in(value[key])


@st.composite
def spoiled(draw, sound):
    """The wrong values include the sound one's own parts, which get past a check of the type alone."""
    parts = [parent[key] for parent, key in slots_in(sound)]
    names = sorted({key for _, key in slots_in(sound) if isinstance(key, str)})
    scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(ODD_TEXTS)
    wrong = st.recursive(
        scalars | st.sampled_from(parts).map(copy.deepcopy),
        lambda inner: (
            st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(names), inner, max_size=2)
        ),
        max_leaves=3,
    )
    value = copy.deepcopy(sound)
    for _ in range(draw(st.integers(1, 2))):
        slots = list(slots_in(value))
        if not slots:
            break
        parent, key = slots[draw(st.integers(0, len(slots) - 1))]
        if draw(st.integers(0, 4)):
            parent[key] = draw(wrong)
        else:
            del parent[key]
    return value
