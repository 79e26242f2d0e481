import pytest

from gateway.config.load import load_config
from gateway.core.errors import ConfigError, SettingError
from tests.support.policies import SETTINGS

SECRET = "sk-hunter2"


@pytest.fixture
def load(tmp_path, monkeypatch):
    def load(text, stand_ins=False, **environment):
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        (tmp_path / "gateway.yaml").write_text(text)
        return load_config(tmp_path / "gateway.yaml", stand_ins=stand_ins)

    return load


@pytest.fixture
def faults(load):
    def faults(text, **environment):
        with pytest.raises(ConfigError) as caught:
            load(text, **environment)
        return [f"{fault.line}:{fault.column}: {fault.message}" for fault in caught.value.faults]

    return faults


def test_paths_start_beside_the_file(load, tmp_path):
    settings = load(SETTINGS).settings
    assert (settings.policy, settings.store.file) == (tmp_path / "policy.yaml", tmp_path / "gateway.db")


def test_a_variable_is_put_in_as_text_and_never_read_as_yaml(load):
    text = SETTINGS.replace("eu", '"${A} $${B} ${NOT_SET_ANYWHERE:-c}"') + "loop:\n  max_rounds: ${N}"
    settings = load(text, A='"}, roles: ${N}', N="7").settings
    assert settings.auth.keys[0].claims == {"region": '"}, roles: ${N} ${B} c'}
    assert settings.loop.max_rounds == 7


def test_every_fault_is_reported_once_with_its_place_and_cure(faults):
    more = "loop:\n  max_round: 3\n  tool_timeout: soon\n  parallel: ${P}\nlimits:\nloop: {}\n"
    assert faults(SETTINGS.replace("models:", "modles:") + more) == [
        '1:1: the file has the unknown key "modles"; did you mean "models"?',
        '9:3: loop has the unknown key "max_round"; did you mean "max_rounds"?',
        '10:17: loop.tool_timeout should be a length of time, such as 30s, 5m, 1h or 7d, not "soon"',
        "11:13: loop.parallel: the environment variable P is not set; set it, or write ${P:-default}",
        "12:1: limits is empty, and should be a mapping of keys to values",
        '13:1: the key "loop" is already on line 8',
    ]


@pytest.mark.parametrize("secret", [SECRET, "${SECRET}"])
@pytest.mark.parametrize(
    "slip",
    [
        'auth: {keys: ["%s"]}',
        'auth: {keys: "%s"}',
        'auth: {keys: [{user: ada, key: ["%s"]}]}',
        'auth: {keys: [{user: ada, key: "%s x"}]}',
        'auth: {keys: [{user: ada, "key:%s"}]}',
        'auth: {keys: [{user: ada, "%s"}]}',
        'auth: {keys: [{user: ada, sha256: "%s"}]}',
        'auth: {keys: [{user: ada, kye: "%s"}]}',
        'store: "postgres://me:%s@db"',
        'models: {a: {url: "ftp://me:%s@host", model: m}}',
        'models: {a: "%s"}',
        'tools: {a: {mcp: "https://me:%s@host"}}',
        'tools: {a: {mcp: "https://host", headers: "Bearer %s"}}',
        'tools: {a: {mcp: "https://host", headers: {"Authorization:Bearer %s"}}}',
        'tools: {a: {mcp: "https://host", headers: {"A:%s": "${NOT_SET_ANYWHERE}"}}}',
        'tools: {a: {mcp: [server], env: {"TOKEN=%s"}}}',
        'models: {a: {headers: {"%s"}}}',
        'models: {a: {headers: {"A:%s", "A:sk-hunter2"}}}',
    ],
)
def test_no_fault_shows_a_secret(faults, slip, secret):
    assert "hunter2" not in "".join(faults(slip % secret, SECRET=SECRET))


def test_a_short_secret_key_is_told_its_least_length(faults):
    assert faults(SETTINGS + f"secret_key: {SECRET}") == [
        "8:13: secret_key should have at least 32 characters"
    ]


def test_a_value_from_the_environment_is_shown_by_its_name(faults):
    [fault] = faults(SETTINGS + "loop:\n  max_rounds: ${N}", N=SECRET)
    assert fault == '9:15: loop.max_rounds should be a whole number, not "${N}"'


def test_a_setting_that_fails_later_still_gets_its_line(load):
    fault = load(SETTINGS).fault(SettingError("no such file", "tools", "orders", "python"))
    assert (fault.line, fault.column, fault.message) == (7, 20, "no such file")


def test_ten_thousand_keys_load(load):
    keys = "".join(f"    - {{user: u{n}, roles: customer, sha256: {n:064x}}}\n" for n in range(10_000))
    settings = load(SETTINGS.replace("tools:", keys + "tools:")).settings
    assert settings.auth.keys[-1].sha256 == f"{9999:064x}"


@pytest.mark.parametrize(
    "section",
    [
        "store: ${UNSET}",
        "store: redis://:${UNSET}@${UNSET}:${UNSET}/0",
        'store: {url: "${UNSET}", password: "${UNSET}"}',
        'webhook: {url: "${UNSET}", secret: "${UNSET}"}',
        'store: {url: "${UNSET}", redis: "${UNSET}"}',
        'store: {url: "${UNSET}", redis: {url: "${UNSET}", sentinels: "${UNSET}"}}',
        'store: {url: "redis://main", sentinels: ["${UNSET}"]}',
        'telemetry: {trace_url: "${UNSET}"}',
        "secret_key: ${UNSET}",
        "public_url: ${UNSET}",
        '  wiki: {mcp: "${UNSET}/mcp", headers: {Authorization: "Bearer ${UNSET}"}}',
    ],
)
def test_a_check_can_do_without_secrets_and_addresses(load, faults, section):
    assert "UNSET is not set" in faults(SETTINGS + section)[0]
    assert load(SETTINGS + section, stand_ins=True).settings.models
