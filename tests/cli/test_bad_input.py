"""Whatever a key of either file holds, `gateway check` passes it or says on which line it is wrong."""

import json
import re

import pytest
from hypothesis import given, settings

from gateway.config.settings import Settings
from gateway.policy.file import PolicyFile
from gateway.policy.rules import Rule
from tests.support.policies import Files, command
from tests.support.spoiled import spoiled

URL = "http://127.0.0.1:9"
CLIENT = {"token_url": f"{URL}/token", "client_id": "gateway", "client_secret": "secret"}
SETTINGS = {
    "policy": "policy.yaml",
    "secret_key": "s" * 32,
    "store": {"url": "postgresql://gateway@127.0.0.1:9/gateway", "redis": "redis://127.0.0.1:9"},
    "models": {
        "assistant": {
            "url": URL,
            "api": "responses",
            "cache_markers": False,
            "price": {"input": 1, "cache_write": 2},
        }
    },
    "auth": {
        "keys": [{"user": "ada", "roles": ["customer"], "key": "key-of-ada"}],
        "jwt": {"issuer": URL, "audience": "gateway", "client_id": "console"},
        "personal_keys": {"enabled": True, "lifetime": "7d", "per_person": 3},
    },
    "tools": {
        "orders": {"python": "tools.py", "writes": ["cancel_*"], "timeouts": {"refund_*": "1m"}},
        "files": {
            "http": {
                "read_file": {
                    "url": f"{URL}/{{path}}",
                    "parameters": {"properties": {"path": {"type": "string"}}, "required": ["path"]},
                }
            },
            "multi_segment": ["path"],
            "oauth": CLIENT | {"exchange": True, "params": {"audience": "files"}},
        },
        "wiki": {
            "mcp": f"{URL}/mcp",
            "prefix": "wiki_",
            "oauth": CLIENT | {"per_user": True, "authorize_url": URL, "revoke_url": URL, "list_as": "ada"},
        },
    },
    "tool_search": {"embeddings": "assistant"},
    "loop": {"tools_shown": 20},
    "limits": {"result_kept": "1KiB"},
    "retention": {"ledger": "30d"},
    "telemetry": {"ledger": True, "trace_url": f"{URL}/{{trace_id}}"},
    "cors_origins": [URL],
    "public_url": URL,
    "console": {"session": "1h"},
    "webhook": {"url": URL, "format": "slack"},
}
ORDER = {"tool": "get_order_status", "args": {"order_id": "args.order_id"}}
POLICY = {
    "version": 1,
    "roles": {
        "customer": {
            "tools": ["*_order*"],
            "limits": {"cost": "5/day"},
            "shared_limits": {"tokens": "9/30d"},
        },
        "supervisor": {"inherits": ["customer"], "audit": True},
    },
    "labels": {"untrusted": {"tools": ["get_order_status"], "client_tools": ["*"]}},
    "hide": [
        {"tools": ["get_order_status"], "roles": ["customer"], "keys": ["ssn"], "patterns": [r"\d{16}"]}
    ],
    "rules": [
        {
            "name": "large",
            "tools": ["refund_order"],
            "roles": ["customer"],
            "let": {"order": ORDER, "left": "order.total - args.amount"},
            "when": 'left < 0 || "untrusted" in conversation.labels',
            "then": "ask",
            "approvers": ["supervisor"],
            "approver_when": "approver.id != user.id",
            "quorum": 2,
            "summary": "Only {{ left }} is left.",
            "via": ["console"],
            "expires": "1h",
            "wait": "5s",
        },
        {
            "name": "confirm",
            "tools": ["cancel_order"],
            "lookup": ORDER,
            "then": "ask",
            "remember": "conversation",
        },
        {"name": "shell", "client_tools": ["shell"], "then": "deny", "reason": "No.", "mode": "watch"},
        {"name": "reads", "tools": ["get_order_status"], "then": "allow", "repeatable": True},
    ],
    "redact": ["card"],
    "words": {"always": ["immer"], "polite": ["bitte"], "labelled": "Gelesen: {labels}."},
    "tests": [
        {
            "roles": ["customer"],
            "call": "refund_order",
            "args": {"order_id": 1, "amount": 5},
            "lookups": {"order": {"total": 40}},
            "conversation": {"calls": [{"tool": "get_order_status"}], "typed": "Hi", "always": ["confirm"]},
            "approver": {"roles": ["supervisor"]},
            "expect": "ask",
            "quorum": 2,
        },
        {"roles": ["customer"], "call": "shell", "client": True, "expect": "allow", "watched": ["shell"]},
    ],
}


@pytest.fixture
def files(tmp_path):
    return Files(tmp_path, json.dumps(POLICY), json.dumps(SETTINGS))


def test_the_samples_are_sound_and_have_every_section_and_every_key_of_a_rule(files, capsys):
    status, output = command(capsys, "check", "--offline", files.config)
    assert status == 0, output
    assert set(SETTINGS) == set(Settings.model_fields)
    assert set(POLICY) == set(PolicyFile.model_fields)
    assert set().union(*POLICY["rules"]) == set(Rule.model_fields)


@pytest.mark.parametrize("name", ["config", "policy"])
def test_a_generated_file_passes_or_has_a_fault_that_names_its_place(files, capsys, name):
    @settings(max_examples=200)
    @given(spoiled(SETTINGS if name == "config" else POLICY))
    def check(content):
        getattr(files, name).write_text(json.dumps(content, indent=1))
        status, output = command(capsys, "check", "--offline", files.config)
        placed = re.search(r"\.yaml:\d+:\d+: (?!warning)|: cannot be read: ", output)
        assert (status, bool(placed), "OK: policy" in output) in [(0, False, True), (1, True, False)], output

    check()
