import json
import re
import subprocess
import sys

import jsonschema_rs
import pytest

from gateway.config.load import load_config
from gateway.core.yaml import read_yaml
from gateway.testing import call
from tests.support.chat import Chat, results
from tests.support.docs import ROOT
from tests.support.policies import command
from tests.support.running import Running


def key_in(output):
    return re.search(r"gw-\S+", output)[0]


def fits(schema, data):
    return jsonschema_rs.is_valid(json.loads((ROOT / "schemas" / schema).read_text()), data)


def test_what_it_writes_passes_the_check_and_serves(tmp_path, capsys, model, monkeypatch):
    monkeypatch.setenv("MODEL_URL", model.url)
    path = tmp_path / "new" / "gateway.yaml"
    key = key_in(command(capsys, "init", path.parent)[1])
    assert key not in path.read_text()
    assert command(capsys, "check", path, "--strict")[0] == 0

    model.script(call("add_note", text="Buy milk"), "Saved.", call("delete_note", number=1))
    with Running(path) as gateway:
        chat = Chat(gateway.client(api_key=key))
        assert chat.say("Note this").content == "Saved."
        assert chat.say("Delete it").content.startswith("Delete note 1?")
        chat.say("yes")
    assert results(model.requests[-1]) == ["Saved as note 1.", "Deleted."]


def test_each_config_gets_a_secret_key_of_its_own_that_only_its_owner_can_read(tmp_path, capsys):
    paths = [tmp_path / name / "gateway.yaml" for name in "ab"]
    for path in paths:
        command(capsys, "init", path.parent)
    assert len({load_config(path).settings.secret_key.get_secret_value() for path in paths}) == 2
    assert paths[0].stat().st_mode & 0o077 == 0


def test_it_overwrites_nothing(tmp_path, capsys):
    (tmp_path / "tools.py").write_text("mine")
    status, output = command(capsys, "init", tmp_path)
    assert (status, "tools.py: exists already" in output) == (1, True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_the_line_of_a_new_key_lets_its_holder_in(tmp_path, capsys):
    command(capsys, "init", tmp_path)
    _, output = command(capsys, "keys", "new", "--user", "Kim: #1", "--roles", "member")
    path = tmp_path / "gateway.yaml"
    path.write_text(path.read_text().replace("\ntools:", f"{output.splitlines()[-1]}\ntools:"))
    with Running(path) as gateway:
        assert [model.id for model in gateway.client(api_key=key_in(output)).models.list()] == ["assistant"]


@pytest.mark.parametrize("name", ["gateway.json", "policy.json"])
def test_the_committed_schemas_are_current(tmp_path, capsys, name):
    command(capsys, "init", "--schemas", tmp_path)
    current = (ROOT / "schemas" / name).read_text() == (tmp_path / "schemas" / name).read_text()
    assert current, "run `gateway init --schemas` at the root of the repository"


def test_the_schemas_take_the_examples_and_catch_a_typo():
    for path in [*ROOT.glob("policies/*.yaml"), ROOT / "gateway/cli/starter/policy.yaml"]:
        assert fits("policy.json", read_yaml(path).value), path
    assert fits("policy.json", {"roles": {"a": None}, "rules": [{"name": "a", "then": "ask", "via": "chat"}]})
    assert not fits("policy.json", {"roles": {}, "rules": [{"name": "a", "then": "ask", "approver": "b"}]})

    settings = read_yaml(ROOT / "gateway/cli/starter/gateway.yaml").value
    assert fits("gateway.json", settings | {"loop": {"max_rounds": "${ROUNDS}", "tool_timeout": "5s"}})
    assert not fits("gateway.json", settings | {"loop": {"max_rounds": "many"}})


def test_every_file_is_written_even_if_nobody_reads_the_output(tmp_path):
    command = [sys.executable, "-u", "-m", "gateway", "init", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        process.stdout.close()
    assert {"gateway.yaml", "policy.yaml", "tools.py", "schemas"} == {
        path.name for path in tmp_path.iterdir()
    }
