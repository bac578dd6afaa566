import traceback
from pathlib import Path

import pytest

from dtpg.gateway.config import load_config
from dtpg.model.errors import ConfigurationError
from dtpg.settings import Settings, load_settings

URL = "postgresql://app:s3cr3t@db/shop"


def dotenv(text, encoding="utf-8"):
    Path(".env").write_bytes(text.encode(encoding))


def refusal(*arguments):
    with pytest.raises(ConfigurationError) as caught:
        load_settings(*arguments)
    assert "s3cr3t" not in "".join(traceback.format_exception(caught.value))
    assert caught.value.__context__ is None
    return str(caught.value)


def test_each_source_beats_the_ones_below_it(monkeypatch):
    dotenv("DATABASE_URL=dbname=a")
    assert load_settings().conninfo == "dbname=a"
    dotenv("DTPG_DATABASE_URL=dbname=b\nDATABASE_URL=dbname=a")
    assert load_settings().conninfo == "dbname=b"
    monkeypatch.setenv("DATABASE_URL", "dbname=c")
    assert load_settings().conninfo == "dbname=c"
    monkeypatch.setenv("DTPG_DATABASE_URL", "dbname=d")
    assert load_settings().conninfo == "dbname=d"
    assert load_settings("dbname=e").conninfo == "dbname=e"


def test_an_empty_variable_counts_as_unset(monkeypatch):
    monkeypatch.setenv("DTPG_DATABASE_URL", "")
    monkeypatch.setenv("DTPG_LISTEN_URL", "")
    monkeypatch.setenv("DATABASE_URL", URL)
    assert (load_settings().conninfo, load_settings().listen_conninfo) == (URL, None)


def test_no_url_names_the_variable_to_set():
    assert "Set DATABASE_URL" in refusal()


def test_an_empty_argument_does_not_fall_back_to_the_environment(monkeypatch):
    monkeypatch.setenv("DATABASE_URL", URL)
    assert "is empty" in refusal("")


@pytest.mark.parametrize(
    ("typed", "conninfo"),
    [
        ("postgres://app:s3cr3t@db/shop", URL),
        ("postgresql+psycopg2://app:s3cr3t@db/shop", URL),
        ("PostgreSQL://app:s3cr3t@db/shop", URL),
        (f"  {URL}\r\n", URL),
        (f'"{URL}"', URL),
        ("postgresql+asyncpg://app:s3cr3t@db/shop?ssl=require", f"{URL}?sslmode=require"),
        ("host=db password='a://b'", "host=db password='a://b'"),
    ],
)
def test_a_url_is_read_as_people_have_it(typed, conninfo):
    assert load_settings(typed).conninfo == conninfo


@pytest.mark.parametrize("url", ["mysql://app:s3cr3t@db/shop", "sqlite:///shop.db", f"jdbc:{URL}"])
def test_a_url_of_another_kind_is_refused(url):
    assert "not a PostgreSQL URL" in refusal(url)


@pytest.mark.parametrize(
    "text",
    [
        f"\ufeffDATABASE_URL={URL}",
        f"DEBUG=1\r\nDATABASE_URL={URL}\r\nDTPG_UNKNOWN=1\r\n",
        f'DATABASE_URL="{URL}"',
        f"export DATABASE_URL='{URL}'",
        f"# Café\n\nDATABASE_URL = {URL}  # the shop\n",
        f"database_url={URL}",
        f"CALL_TIMEOUT=never\nLISTEN_URL=other\nDATABASE_URL={URL}",
    ],
)
def test_dotenv_is_read_as_people_save_it(text):
    dotenv(text)
    assert (load_settings().conninfo, load_settings().listen_conninfo) == (URL, None)


@pytest.mark.parametrize("spell", [str.upper, str.lower])
@pytest.mark.parametrize("value", ["77", "not for dtpg"])
def test_an_applications_own_variables_are_never_dtpgs(monkeypatch, spell, value):
    defaults = load_settings(URL)
    names = [spell(name) for name in Settings.model_fields if name != "database_url"]
    dotenv("".join(f"{name}={value}\n" for name in names) + f"DATABASE_URL={URL}")
    assert load_settings() == defaults
    for name in names:
        monkeypatch.setenv(name, value)
    assert load_settings() == defaults


def test_an_applications_own_variable_does_not_replace_dtpgs():
    dotenv("DTPG_POLL_INTERVAL=2\nPOLL_INTERVAL=600")
    assert load_settings(URL).poll_interval == 2


def test_an_applications_own_token_is_not_the_gateways():
    def config():
        listening = {"host": "localhost", "port": 0, "tls_cert": None, "tls_key": None}
        return load_config(**listening, hubs=[], database_url=URL, insecure=False, drain_timeout=1)

    dotenv("TOKEN=the-token-of-a-chat-bot\nHUBS=north,south\nDTPG_TOKEN=something-else-again")
    assert (config().token, config().hubs) == ("", {"default": (URL, "dtpg")})
    dotenv("DTPG_GATEWAY_TOKEN=the-token-of-the-gateway\nTOKEN=the-token-of-a-chat-bot")
    assert config().token == "the-token-of-the-gateway"


def test_a_dotenv_in_another_encoding_is_named():
    dotenv(f"DATABASE_URL={URL}", "utf-16")
    assert ".env is not UTF-8" in refusal()


def test_a_configured_listen_url_goes_only_with_the_configured_database(monkeypatch):
    monkeypatch.setenv("DATABASE_URL", URL)
    monkeypatch.setenv("DTPG_LISTEN_URL", "postgres://direct/shop")
    assert load_settings().listen_conninfo == "postgresql://direct/shop"
    assert load_settings(URL).listen_conninfo == "postgresql://direct/shop"
    assert load_settings("dbname=other").listen_conninfo is None
    assert load_settings("dbname=other", listen_url="dbname=x").listen_conninfo == "dbname=x"


def test_durations_come_from_the_environment_beside_an_argument(monkeypatch):
    monkeypatch.setenv("DTPG_POLL_INTERVAL", "0.25")
    assert load_settings(URL).poll_interval == 0.25


@pytest.mark.parametrize("value", ["0", "-1", "nan", "inf", "30s"])
def test_a_duration_must_be_a_positive_number(monkeypatch, value):
    monkeypatch.setenv("DATABASE_URL", URL)
    monkeypatch.setenv("DTPG_CALL_TIMEOUT", value)
    assert refusal().startswith("DTPG_CALL_TIMEOUT must be a positive number of seconds")


@pytest.mark.parametrize(
    ("variable", "value", "rule"),
    [
        ("DTPG_CALL_TIMEOUT", "99999999", "at most 2000000"),
        ("DTPG_TRANSACTION_POOL_SIZE", "2.5", "a positive whole number"),
        ("DTPG_PAYLOAD_BUDGET_MIB", "1GB", "a positive whole number"),
    ],
)
def test_a_wrong_number_is_refused_with_its_rule(variable, value, rule):
    dotenv(f"{variable}={value}")
    assert refusal(URL) == f"{variable} must be {rule}."


def test_printed_settings_hide_the_password():
    settings = load_settings(URL, listen_url=URL)
    assert "s3cr3t" not in f"{settings!r} {settings} {settings.model_dump_json()}"
