import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.core.errors import ConfigError
from gateway.core.yaml import MOST_BYTES, Document, parse_yaml, read_yaml


def complaint(content):
    with pytest.raises(ConfigError) as caught:
        parse_yaml(content, "f")
    return str(caught.value)


def test_words_dates_and_codes_stay_text():
    data = parse_yaml("no: [no, on, 007, 1:30, 2024-01-01, .nan, 1e999, '1']\n404: [True, ~, -3, 1.5]", "f")
    assert data["no"] == ["no", "on", "007", "1:30", "2024-01-01", ".nan", "1e999", "1"]
    assert data["404"] == [True, None, -3, 1.5]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(encoding, newline):
    document = Document("a: é\nb:\n  - |\n    x\n    y\n".replace("\n", newline).encode(encoding), "f")
    assert document.value == {"a": "é", "b": ["x\ny\n"]}
    assert str(document.fault(["b", 0], "here")) == "f:3:5: here"


def test_a_merge_gives_way_to_the_mapping_that_makes_it():
    assert parse_yaml("a: &a {x: 1, y: 2}\nb: {y: 3, <<: *a}", "f")["b"] == {"x": 1, "y": 3}


@pytest.mark.parametrize(
    ("content", "place", "cure"),
    [
        ("a:\n\tb: 1", "f:2:1:", "spaces, not tabs"),
        ("a: 1\nb: 2\na: 3", "f:3:1:", '"a" is already on line 1'),
        ("when: ! has(args.x)", "f:1:7:", "quotes"),
        ("when: !has(args.x)", "f:1:7:", "quotes"),
        ("a: !!python/object/apply:os.getcwd []", "f:1:4:", "tags are not allowed"),
        ("when: a ? b : c", "f:1:13:", "quotes"),
        ("tools: [*]", "f:1:10:", "starts with *"),
        ("tools: [*_order]", "f:1:9:", "quotes"),
        ("summary: {{ args.id }}", "f:1:11:", "quotes"),
        ("a: {key: ${KEY}}", "f:1:11:", '"${NAME}" in quotes'),
        ("a:\xa01\nb: 2", "f:2:2:", "line 1 has a no-break space"),
        ("```yaml\na: 1\n```", "f:1:1:", "backticks"),
        ("a: 1\n---\nb: 2", "f:2:1:", "second document"),
        ("a: &a [*a]", "f:1:8:", "no anchor"),
        (b"a: 1\nb: caf\xe9 au lait\n", "f:2:", "UTF-8"),
        ("[" * 100_000, "f:1:", "nest"),
        ("#" * (MOST_BYTES + 1), "f:", "8 MiB"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_a_slip_is_named_with_its_place_and_cure(content, place, cure):
    assert complaint(content).startswith(place)
    assert cure in complaint(content)


def test_aliases_count_as_what_they_stand_for():
    wide = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12))
    deep = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 2000))
    assert "500,000 keys and values" in complaint(wide)
    assert "8 MiB" in complaint(f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 100}]")
    assert "nested" in complaint(deep)


CAPPED = """
import resource, sys
from pathlib import Path
from gateway.core.errors import ConfigError
from gateway.core.yaml import read_yaml
resource.setrlimit(resource.RLIMIT_DATA, (256 << 20, 256 << 20))
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
for name in sys.argv[1:]:
    try:
        read_yaml(Path(name))
    except ConfigError as error:
        print(error)
"""


def test_the_limits_hold_in_a_process_with_capped_memory_and_time(tmp_path):
    wide, deep, huge = files = [tmp_path / name for name in ("wide", "deep", "huge")]
    wide.write_text("a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 30)))
    deep.write_text("[" * MOST_BYTES)
    with huge.open("wb") as file:
        file.truncate(1 << 30)
    said = subprocess.check_output([sys.executable, "-c", CAPPED, *files], text=True).splitlines()
    assert all(cure in line for cure, line in zip(["aliases expanded", "nest", "8 MiB"], said, strict=True))


@pytest.mark.parametrize("content", ["key: !hunter2", "key: *hunter2", 'key: "hunter2', "key: @hunter2"])
def test_no_message_quotes_a_value(content):
    assert "hunter2" not in complaint(content)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"nope\.yaml: cannot be read: No such file"):
        read_yaml(tmp_path / "nope.yaml")


TEXT = st.text(st.characters(categories=["L", "N", "P", "S"]))
SCALARS = st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.floats(-1e300, 1e300) | TEXT


@given(st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner)))
def test_json_reads_as_itself(value):
    assert parse_yaml(json.dumps(value, ensure_ascii=False), "f") == value
