from pathlib import Path

import pytest
from flax import nnx

import jcomposer
from jcomposer.storage import locate
from jcomposer.storage.credentials import without_secrets
from tests.support import StopAt, tiny

SECRET = "s3cr3t-0f-th3-us3r"


class Notify(jcomposer.Callback):
    def __init__(self, api_key=None, retries: int = 0):
        pass


class Fetched(nnx.Linear):
    def __init__(self, rngs, url=None, hub_token=None):
        super().__init__(6, 3, rngs=rngs)


@pytest.mark.parametrize(
    "settings",
    [
        *(
            {name: SECRET}
            for name in ("apiKey", "accessToken", "aws_secret_access_key", "DB_PASSWORD", "client-secret")
        ),
        {"headers": {"X-Api-Key": SECRET, "Authorization": f"Basic {SECRET}"}},
        *({name: SECRET} for name in ("openai_key", "key", "jwt", "auth_header", "bot_token")),
        {"auth": ["me", SECRET], "api_keys": [SECRET], "headers": [["Authorization", f"Basic {SECRET}"]]},
        {"note": f"see https://me:{SECRET}@a.org/b"},
        {"key": f"hf_AbCd{SECRET}"},
        *({"command": f"curl {login}me:{SECRET} https://a.org"} for login in ("-u ", "-sSu", "--user '")),
        {"command": f"wget --password {SECRET} a.org", "other": f"curl -H 'Authorization: Bearer {SECRET}' a.org"},
        {"database": f"host=db password={SECRET}"},
        {"urls": [f"postgres://me:{SECRET}@db/rows", f"https://hooks.slack.com/services/{SECRET}"]},
        {"anything": f"{SECRET}-from-the-environment"},
    ],
)
def test_a_secret_is_known_by_its_name_or_its_look(settings, monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", f"{SECRET}-from-the-environment")
    assert SECRET not in str(without_secrets(settings))


def test_settings_that_only_resemble_secrets_stay():
    settings = {"eos_token": "end", "fim_token": "<fim>", "prefix_token": 7, "input_key": "x", "use_auth": True}
    settings |= {"token": "$TOKEN", "prompt": "Is https://a.org/?b=c safe?", "bypass": "all", "my:Token": {"size": 1}}
    settings |= {
        "pool_token": "cls",
        "n_pass": 1,
        "commands": ["curl -u me:$PASSWORD a.org", "docker run -u 1000:1000 image"],
        "class_index": {"pass": 0, "secret": 1},
        "target_key": "labels_2024_a",
    }
    assert without_secrets(settings) == settings


def test_no_file_of_a_run_holds_a_secret_and_it_resumes_under_a_new_one():
    def config(secret, *callbacks):
        model = {f"{__name__}:Fetched": {"url": f"https://me:{secret}@files.invalid/a", "hub_token": secret}}
        callbacks = [{f"{__name__}:Notify": {"api_key": secret}}, *callbacks]
        return tiny(model=model, callbacks=callbacks, run_name="run", max_duration="2ba", save_interval="1ba")

    jcomposer.train(config(SECRET, StopAt(1)))
    assert jcomposer.train(config(f"{SECRET}-renewed")).state.step == 2
    assert not [path for path in Path().rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]


def test_an_error_in_the_config_quotes_no_secret():
    with pytest.raises(jcomposer.ConfigError, match="retries") as caught:
        jcomposer.train(tiny(callbacks=[{f"{__name__}:Notify": {"api_key": SECRET, "retries": SECRET}}]))
    assert SECRET not in str(caught.value)


@pytest.mark.parametrize(
    ("url", "value"), [("https://a.org/$PART/b", SECRET), ("$PART", f"https://a.org/{SECRET}?x=1")]
)
def test_a_variable_in_a_url_is_shown_by_its_name(url, value, monkeypatch):
    monkeypatch.setenv("PART", value)
    shown = str(place := locate(url, "load_path"))
    assert SECRET not in shown and locate(shown, "load_path") == place


def test_a_saved_url_that_has_lost_its_query_is_not_read():
    saved = without_secrets("https://a.org/get?file=b.txt", lost_query="?***")
    with pytest.raises(jcomposer.ConfigError, match="without its query"):
        locate(saved, "files")


def test_two_globs_are_no_header():
    settings = {"freeze": {"weights": ["model.embed_tokens.*", "model.layers.0.*"]}}
    assert without_secrets(settings) == settings
