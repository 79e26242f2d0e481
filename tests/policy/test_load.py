import copy

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway import Gateway
from gateway.config.load import load_config
from gateway.core.errors import ConfigError
from gateway.core.yaml import Document, parse_yaml
from gateway.policy.catalog import Catalog
from gateway.policy.load import review_policy
from gateway.testing import serve
from gateway.tools.toolbox import Toolbox
from tests.support.docs import ROOT, blocks
from tests.support.office import Office
from tests.support.policies import BOOKSTORE, EXAMPLES, SETTINGS, Files, facts, with_rules
from tests.support.spoiled import slots_in

POLICY = (ROOT / "policies/bookstore.yaml").read_text()


@pytest.mark.parametrize("path", sorted((ROOT / "policies").glob("*.yaml")), ids=lambda path: path.stem)
def test_an_example_is_flawless_and_its_tests_reach_every_rule(tmp_path, path):
    files = Files(
        tmp_path, path.read_text(), SETTINGS.replace("[customer]", "[]"), EXAMPLES.get(path.stem, BOOKSTORE)
    )
    review = files.review(Office().tools if path.stem == "office-assistant" else ())
    assert (review.faults, review.failures, review.warnings, review.untested) == ([], [], [], [])


def test_a_policy_that_fails_its_own_test_is_not_loaded(tmp_path):
    with pytest.raises(ConfigError, match="expects allow but gets ask"):
        Files(tmp_path, POLICY.replace("<= 20", "<= 10")).load()


def test_an_unknown_tool_is_no_fault_while_its_source_may_be_down(tmp_path):
    wiki = SETTINGS + '  wiki: {mcp: "http://127.0.0.1:9/mcp", prefix: wiki_}'
    test = {"roles": "customer", "call": "wiki_find", "expect": "allow"}
    files = Files(tmp_path, {"roles": {"customer": {"tools": "wiki_find"}}, "tests": [test]}, wiki)
    assert files.load().grant(("customer",)).allows_tool("wiki_find")
    files.policy.write_text("roles: {customer: {tools: cancel_ordr}}")
    with pytest.raises(ConfigError, match="cancel_ordr"):
        files.load()


def test_of_a_thousand_rules_a_call_meets_only_its_own(tmp_path):
    rules = ({"tools": "refund_order", "when": f"args.amount == {n}", "then": "deny"} for n in range(1000))
    policy = Files(tmp_path, with_rules(*rules)).load()
    assert policy.decide(facts(amount=999)).rule == "r999"
    assert policy.judge(facts("cancel_order")) == []


WORDS = [
    "name",
    "tools",
    "roles",
    "then",
    "when",
    "lookup",
    "args",
    "url",
    "key",
    "keys",
    "allow",
    "ask",
    "*",
    "[",
    "{{",
    "${",
    "${X}",
    "5m",
    "1/s",
    "\x00",
    "args.x",
    "0",
]
SCALARS = (
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(WORDS) | st.text(max_size=5)
)
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(WORDS), inner), max_leaves=4
)


@st.composite
def with_wrong_values(draw, text):
    data = [copy.deepcopy(parse_yaml(text, "sample"))]
    for _ in range(draw(st.integers(1, 3))):
        found = list(slots_in(data))
        parent, key = found[draw(st.integers(0, len(found) - 1))]
        parent[key] = draw(VALUES)
    return yaml.dump(data[0], Dumper=yaml.CSafeDumper).encode()


@st.composite
def with_slips(draw, text):
    start = draw(st.integers(0, len(text)))
    slip = draw(st.binary(max_size=3) | st.text("\t\n -:#&*!|>'\"{}[],?<%", max_size=3).map(str.encode))
    return text.encode()[:start] + slip + text.encode()[start + draw(st.integers(0, 20)) :]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    files = Files(tmp_path_factory.mktemp("site"), POLICY)
    config = load_config(files.config)
    return config, Catalog(config.settings, Toolbox(config.settings).tools)


@settings(max_examples=400)
@given(content=with_wrong_values(POLICY) | with_slips(POLICY))
def test_any_policy_file_decides_calls_or_has_named_faults(site, content):
    config, catalog = site
    try:
        policy = review_policy(Document(content, "policy.yaml"), config, catalog).passed().policy
    except ConfigError as error:
        assert_located(error, "policy.yaml", content)
    else:
        decision = policy.decide(facts(amount=1))
        assert decision.rule in {rule.name for rule in policy.rules} or decision.effect == "ask"
        assert bool(decision.asks) is (decision.effect == "ask")
        assert bool(decision.reason) is (decision.effect == "deny")


def assert_located(error, name, content):
    assert error.faults
    for fault in error.faults:
        assert fault.file.endswith(name)
        assert 1 <= fault.line <= len(content.decode(errors="replace").splitlines()) + 2
        assert fault.message


@settings(max_examples=400)
@given(data=st.data())
def test_any_settings_file_loads_or_has_named_faults(site, data):
    sample = blocks("docs/configuration.md", "yaml")[0]
    path = site[0].path.with_name("generated.yaml")
    content = data.draw(with_wrong_values(sample) | with_slips(sample))
    path.write_bytes(content)
    try:
        assert load_config(path, stand_ins=True).settings.models
    except ConfigError as error:
        assert_located(error, path.name, content)


def test_a_start_logs_the_warnings_of_the_check(tmp_path, caplog):
    with serve(Gateway.from_file(Files(tmp_path, with_rules({"tools": "refnd_*", "then": "allow"})).config)):
        assert caplog.text.count("matches no tool") == 1
