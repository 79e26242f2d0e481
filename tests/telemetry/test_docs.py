import json
import logging
import re

import pytest
import yaml
from pydantic import ValidationError

from gateway.config.settings import TelemetrySettings
from gateway.core.records import ApprovalRecord, Outcome
from gateway.telemetry import names
from gateway.telemetry.logs import JsonFormatter, log_call
from tests.support.docs import ROOT, blocks

PAGE = "docs/telemetry.md"


def test_the_settings_load_and_link_to_a_trace():
    settings = TelemetrySettings(**yaml.safe_load(blocks(PAGE, "yaml")[0])["telemetry"])

    assert settings.link("abc") == "http://localhost:16686/trace/abc"
    assert TelemetrySettings().link("abc") is None


@pytest.mark.parametrize("url", ["javascript:alert('{trace_id}')", "http://localhost:16686/trace"])
def test_a_link_that_leads_to_no_trace_is_refused(url):
    with pytest.raises(ValidationError, match="should be a URL such as"):
        TelemetrySettings(trace_url=url)


def test_the_log_line_has_the_fields_of_a_real_one(records, caplog):
    caplog.set_level(logging.INFO, "gateway")
    approval = ApprovalRecord(id="K7M2QX4D", summary="", expires_at=0)
    log_call(records.call(records.trace(), rule="large-refunds", approval=approval))

    assert list(json.loads(JsonFormatter().format(caplog.records[0]))) == list(
        json.loads(blocks(PAGE, "json")[0])
    )


def test_every_attribute_and_outcome_is_described():
    described = set(re.findall(r"`([\w.]+)`", (ROOT / PAGE).read_text()))
    attributes = {value for name, value in vars(names).items() if name.isupper() and isinstance(value, str)}

    assert {name for name in attributes if "." in name} - {names.TOKEN_TYPE} <= described
    assert set(Outcome) <= described
