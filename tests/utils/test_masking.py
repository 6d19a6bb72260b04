import json

import pytest

from asyncrl.utils.masking import SecretMasker, mask_distinct_values, mask_secrets

SECRET = "Zq7madeUp41x"


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ({"token": "a"}, {"token": "***"}),
        ({"password": 1234}, {"password": "***"}),
        (
            {"servers": [{"apiKey": "abc", "port": 80}]},
            {"servers": [{"apiKey": "***", "port": 80}]},
        ),
        ({"auth": ("user", "abc")}, {"auth": "***"}),
        ({"HF_TOKEN": "abc", "openai_key": SECRET}, {"HF_TOKEN": "***", "openai_key": "***"}),
        ({"headers": [("X-Api-Key", "abc")]}, {"headers": [["X-Api-Key", "***"]]}),
        ({"token": SECRET, "path": f"/a/{SECRET}"}, {"token": "***", "path": "/a/***"}),
        ("https://user:a@b@host/path", "https://***@host/path"),
        ("redis://:a/b+c@host:1", "redis://***@host:1"),
        ("https://abc@host", "https://***@host"),
        (
            "https://host/a?level=2&access_token=abc&b=1",
            "https://host/a?level=2&access_token=***&b=1",
        ),
        ("https://host/a?sig=abc", "https://host/a?sig=***"),
        ("Server=a;Pwd=abc;Port=1", "Server=a;Pwd=***;Port=1"),
        ("Authorization: Basic abc", "Authorization: ***"),
        ("simulator --password abc --port 1", "simulator --password *** --port 1"),
        (["--env-kwargs", "token=abc", "size=3"], ["--env-kwargs", "token=***", "size=3"]),
        (["--env-kwargs", "token=two words"], ["--env-kwargs", "token=***"]),
        (["--env-kwargs", "password=1,b;c"], ["--env-kwargs", "password=***"]),
        (["a", "--api-key", "abc"], ["a", "--api-key", "***"]),
        ("--env_kwargs={'a': {'secret': 'b c'}}", "--env_kwargs={'a': {'secret': ***}}"),
        ({"login": "hf_" + "a" * 34}, {"login": "***"}),
    ],
)
def test_secret_is_masked(value, expected):
    assert mask_secrets(value) == expected


def test_ordinary_options_are_unchanged():
    options = {
        "max_tokens": 8, "pad_token_id": 0, "tokenizer": "gpt2", "obs_key": "image", "num_keys": 3,
        "use_auth": True, "token": None, "keyboard": "QWERTY1", "author": "someone",
        "url": "https://host:80/users/@name?level=2", "flags": ["max_tokens=8", "key=image"],
        "info_key": "episode_success_rate", "reward_per_token": 0.0001, "cookie_count": [[1, 2]],
        "num_secrets": 3, "auth_mode": "random", "arguments": ["sig=0.125"],
    }  # fmt: skip
    assert mask_secrets(options) == options


def test_text_loses_known_secrets_and_url_credentials_but_not_source_code():
    masker = SecretMasker({"login": {"password": f"{SECRET}/\\"}, "url": "ftp://me:hunter22@host"})
    text = f"{json.dumps(SECRET + '/' + chr(92))} {SECRET}%2F%5C hunter22 http://a:b@c?token=d"
    assert masker.mask_text(text) == '"***" *** *** http://***@c?token=***'
    assert masker.mask_text("token = get_token(key=KEY1)") == "token = get_token(key=KEY1)"


def test_masked_values_stay_distinct():
    labels = mask_distinct_values("env_kwargs.token", ["a", "b", "a", None], SecretMasker())
    assert labels == ["*** #1", "*** #2", "*** #1", None]
