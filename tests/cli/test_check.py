import sys

import pytest

from tests.support import wiki
from tests.support.policies import SETTINGS, Files, command, with_rules

AS_TYPED = """\
version: "1"
roles:
  no:
    tools:\tget_order_status
  customer: {inherits: no, tools: [cancel_order,\trefund_order]}
rules:
- {name: small, tools: refund_order, when: args.amount < 5, then: Allow}
- {name: cancel, tools: cancel_order, then: ASK, approvers: no, expires: 5 minutes}
tests:
- {roles: customer, call: refund_order, args: {order_id: 1, amount: 1}, expect: Allow}
"""


@pytest.fixture
def check(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *options: command(capsys, "check", *options)


def test_files_pass_as_people_type_and_save_them(tmp_path, check):
    files = Files(tmp_path, AS_TYPED)
    for path in (files.config, files.policy):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    status, output = check()
    assert status == 0
    assert output.startswith("No test reaches: cancel\nOK: policy ")
    assert output.endswith("with 2 roles, 2 rules and 1 test.\n")
    assert check("--strict") == (
        1,
        "No test reaches: cancel\n--strict fails on 0 warnings and 1 untested rule.\n",
    )


def test_more_faults_than_anyone_could_read_are_only_counted(tmp_path, check):
    Files(tmp_path, f"roles: {{}}\nrules: [{'{}, ' * 20_000}]")
    status, output = check()
    assert status == 1
    assert "has 40,000 faults" in output


def test_every_fault_is_reported_at_once_with_its_place(tmp_path, check):
    policy = """\
    roles:
      customer: {tools: "*", inherits: custmer, audit: maybe}
    rules:
      - name: large-refunds
        tools: [cancel_order, refund_ordr]
        when: user.role == "x"
        then: ask
        expires: soon
    """
    Files(tmp_path, policy)
    status, output = check()
    assert status == 1
    assert output.splitlines() == [
        'policy.yaml:2:36: role "customer" names the role "custmer", which does not exist; '
        'did you mean "customer"?',
        'policy.yaml:2:52: roles.customer.audit should be true or false, not "maybe"',
        'policy.yaml:5:27: rule "large-refunds" names the tool "refund_ordr", which does not exist; '
        'did you mean "refund_order"?',
        'policy.yaml:6:11: rules[0].when: user has no field "role"; did you mean "roles"?',
        "policy.yaml:8:14: rules[0].expires should be a length of time, such as 30s, 5m, 1h or 7d, "
        'not "soon"',
        "5 faults.",
    ]


@pytest.mark.parametrize(
    "settings",
    [
        SETTINGS + "lop: {}",
        SETTINGS.replace("tools.py", "missing.py"),
        SETTINGS.replace("model: small", "fallbacks: nothing"),
        SETTINGS.replace("tools:", "    - {user: sam, key: key-of-ada}\ntools:"),
    ],
)
def test_a_fault_in_one_file_does_not_hide_those_in_the_other(tmp_path, check, settings):
    Files(tmp_path, "roles: {customer: {inherits: nobody}}", settings)
    status, output = check()
    assert (status, [line.split(":")[0] for line in output.splitlines()]) == (
        1,
        ["gateway.yaml", "policy.yaml", "2 faults."],
    )


def test_offline_it_starts_no_source_and_needs_no_secret(tmp_path, check):
    settings = SETTINGS.replace("key-of-ada", '"${UNSET_KEY}"') + "  wiki: {mcp: [touch, started]}"
    Files(tmp_path, "roles: {customer: {tools: [search_wiki]}}", settings)
    assert "UNSET_KEY is not set" in check()[1]
    status, output = check("--offline")
    assert status == 0
    assert 'gateway.yaml:8:3: warning: the tools of "wiki" are not checked' in output
    assert not (tmp_path / "started").exists()


def test_a_source_that_is_down_is_a_warning(tmp_path, check):
    Files(tmp_path, "roles: {customer: {tools: [search_wiki]}}", SETTINGS + '  wiki: {mcp: ["false"]}')
    status, output = check()
    assert (status, 'warning: the tools of "wiki" are not checked' in output) == (0, True)


def test_a_draft_can_be_checked_before_it_replaces_the_policy(tmp_path, check):
    Files(tmp_path, AS_TYPED)
    (tmp_path / "draft.yaml").write_text(AS_TYPED.replace("< 5", "> 5"))
    status, output = check("--policy", "draft.yaml")
    assert status == 1
    assert output.startswith("draft.yaml:10:81: test 1 expects allow but gets ask. No rule matches")


def test_a_missing_file_is_named(check):
    assert check() == (1, "gateway.yaml: cannot be read: No such file or directory\n1 fault.\n")


def test_a_mismatch_with_a_remote_source_says_what_it_would_cost(tmp_path, check):
    settings = SETTINGS + f"  wiki: {{mcp: [{sys.executable}, -P, {wiki.__file__}]}}"
    rules = [
        {"name": "limit", "tools": "search_pages", "when": "has(args.limt)", "then": "deny"},
        {"name": "type", "tools": "grow", "when": "args.name == 7", "then": "deny"},
    ]
    Files(tmp_path, {"roles": {"customer": {"tools": ["*", "gone"]}}, "rules": rules}, settings)
    status, output = check()
    assert status == 1
    assert 'warning: role "customer" names the tool "gone"' in output
    assert 'did you mean "limit"? (withheld: search_pages)' in output
    assert "it is text, not a number (withheld: grow)" in output
    assert output.endswith("2 mismatches with remote sources. The policy would run, with 2 tools withheld.\n")


def test_offline_a_providers_key_need_not_be_set(tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("GROQ_API_KEY", raising=False)
    files = Files(tmp_path, with_rules(), SETTINGS.replace('url: "http://127.0.0.1:9/v1"', "provider: groq"))
    assert "GROQ_API_KEY" in command(capsys, "check", files.config)[1]
    assert command(capsys, "check", "--offline", files.config)[0] == 0
