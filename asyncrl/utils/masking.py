"""Masks the secrets in options and text that may leave this machine."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any
from urllib.parse import quote

MASK = "***"

_MIN_SECRET_NUMBER = 1000  # a PIN has at least four digits
_MIN_LITERAL_LENGTH = 6  # a shorter secret would also match unrelated text
_SECRET_WORD = re.compile(
    r"\w*(token|secret|password|passwd|passphrase|credentials?)|(tokens|secrets|passwords)"
    r"|pass|pwd?|o?auth|authorization|bearer|cookies?|creds|dsn|jwt|pat|sig|signature|webhook"
    r"|(api|access|app|auth|encryption|licen[cs]e|private|secret|ssh)keys?"
)
_PLAIN_NAME = re.compile(r"[a-z]{,15}([_./][a-z]{1,15}\d?)*")  # as in obs_key=front_camera
_METADATA_WORDS = {"type", "mode", "method", "file", "path", "dir"}  # as in auth_mode=basic
_URL_CREDENTIALS = re.compile(r"(?<=://)[^\s/?#]+(?=@)|(?<=://)[^\s/:@]*:(?!\d+/)[^\s@]+(?=@)")
_TOKEN_FORMATS = re.compile(
    r"(?<![A-Za-z0-9])(hf_[A-Za-z0-9]{20,}|(gh[opsu]_|github_pat_|glpat-|sk-|xox[abp]-|wandb_v1_)"
    r"[\w-]{20,}|A[KS]IA[A-Z0-9]{16}|eyJ[\w-]+\.[\w-]+\.[\w-]+)|(?<=Bearer )[\w.~+/=-]{8,}"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----[^-]+"
)
_QUERY_NAME = re.compile(r"[?&]([\w.-]+)=")
_ASSIGNED_NAME = re.compile(  # name=, 'name':, a header's name:, or --flag
    r"(?<![\w.-])([\w.-]+)(?:['\"]?\s*=|['\"]\s*:)\s*|^([\w-]+):\s+|(?<!\S)--([\w-]+)\s+(?!-)"
)
_ASSIGNED_VALUE = re.compile(
    r"'(\\.|[^'\\])*'|\"(\\.|[^\"\\])*\"|[(\[{].*[)\]}]|((Basic|Bearer|Token) )?[^\s&;,'\"]+"
)


class SecretMasker:
    """Masks the secrets in `sources`, such as options, wherever they appear again.

    A secret is the value of a name such as `token`, `password` or `api_key` at any depth, a URL's
    credentials, or a string in a well-known token format.
    """

    def __init__(self, *sources: Any) -> None:
        secrets: set[str] = set()
        _mask_value(sources, secrets)
        secrets = {secret for secret in secrets if len(secret) >= _MIN_LITERAL_LENGTH}
        forms = {form for s in secrets for form in (s, repr(s)[1:-1], quote(s, safe=""))}
        self._literals = sorted(forms, key=len, reverse=True)

    def mask_text(self, text: str) -> str:
        """Mask free text such as a traceback, in which `key=len` is not a secret."""
        return _mask_patterns(self._mask_literals(text), _QUERY_NAME, set())

    def mask_value(self, value: Any) -> Any:
        """Return a masked copy of options, a command's arguments, or any value in them."""
        return _mask_value(self._mask_literals(value), set())

    def _mask_literals(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {self._mask_literals(k): self._mask_literals(v) for k, v in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self._mask_literals, value))
        for literal in self._literals if isinstance(value, str) else ():
            value = value.replace(literal, MASK)
        return value


def mask_secrets(value: Any) -> Any:
    """Return a copy of `value` without its secrets. Tuples become lists."""
    return SecretMasker(value).mask_value(value)


def mask_distinct_values(name: str, values: Sequence[Any], masker: SecretMasker) -> list[Any]:
    """Mask several values of the option `name`, and number the masked ones to keep them distinct.

    A hash would also do that, but a password can be recovered from its hash.
    """
    numbers: dict[str, int] = {}
    labels = []
    for value in values:
        (label,) = masker.mask_value({name: value}).values()
        if repr(label) != repr(value):
            label = f"{label} #{numbers.setdefault(repr(value), len(numbers) + 1)}"
        labels.append(label)
    return labels


def _mask_value(value: Any, secrets: set[str], name: Any = "") -> Any:
    """Return the masked `value` of the key `name`, and add what was masked to `secrets`."""
    if _is_secret(str(name), value):
        secrets.update(_iterate_strings(value))
        return MASK
    if isinstance(value, Mapping):
        return {_mask_value(k, secrets): _mask_value(v, secrets, k) for k, v in value.items()}
    if isinstance(value, list | tuple):  # an item may follow its name: a pair, or a flag's value
        return [
            _mask_value(item, secrets, previous if _is_item_name(previous, len(value)) else "")
            for previous, item in pairwise(["", *value])
        ]
    if not isinstance(value, str):
        return value
    key, _, text = value.partition("=")
    if re.fullmatch(r"[\w.-]+", key) and text and _is_secret(key, _parse_number(text)):
        secrets.update(_iterate_strings(text.strip("'\"")))  # a KEY=VALUE argument has no delimiter
        return f"{key}={MASK}"
    return _mask_patterns(value, _ASSIGNED_NAME, secrets)


def _parse_number(text: str) -> int | float | str:
    if re.fullmatch(r"-?[0-9]*\.[0-9]+|-?[0-9.]+e-[0-9]+", text):
        with suppress(ValueError):
            return float(text)
    return int(text) if re.fullmatch(r"[0-9]{1,18}", text) else text


def _is_item_name(item: Any, item_count: int) -> bool:
    pattern = r"[\w-]+" if item_count == 2 else r"--[\w-]+"
    return isinstance(item, str) and bool(re.fullmatch(pattern, item))


def _is_secret(name: str, value: Any) -> bool:
    if not name or not _can_be_secret(value):
        return False
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
    if not words or words[-1] in _METADATA_WORDS:
        return False
    if isinstance(value, int):  # password=1234, but not max_tokens=4096 or eos_token_id=50256
        words = [] if words[-1] == "tokens" else [words[-1], "".join(words[-2:])]
    elif words[-1] == "key" and isinstance(value, str) and not _PLAIN_NAME.fullmatch(value):
        return True
    return any(map(_SECRET_WORD.fullmatch, [*words, *map("".join, pairwise(words))]))


def _can_be_secret(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_can_be_secret, value))
    if isinstance(value, int):
        return value >= _MIN_SECRET_NUMBER
    return not (value is None or isinstance(value, float))


def _iterate_strings(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _iterate_strings(item)
    else:
        yield from (str(value), str(value).rpartition(" ")[2])  # also without a scheme, as Basic


def _mask_patterns(text: str, name_pattern: re.Pattern[str], secrets: set[str]) -> str:
    """Mask URL credentials, token formats, and the secret values that follow `name_pattern`."""
    for pattern in _URL_CREDENTIALS, _TOKEN_FORMATS:
        for found in pattern.finditer(text):
            secrets.update((found[0], found[0].rpartition(":")[2]))
        text = pattern.sub(MASK, text)
    position = 0
    while name := name_pattern.search(text, position):
        position = name.end()
        if match := _ASSIGNED_VALUE.match(text, position):
            value = match[0].strip("'\"")
            if _is_secret("".join(name.groups("")), _parse_number(value)):
                secrets.update(_iterate_strings(value))
                text = text[:position] + MASK + text[match.end() :]
    return text
