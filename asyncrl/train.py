"""python -m asyncrl.train"""

import ast
import sys
import textwrap
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from asyncrl.cli import handle_command_errors
from asyncrl.errors import OptionError

_USAGE_HEADER = """\
asyncrl train --env dmlab_like                        learn a maze from pixels
asyncrl train --env CartPole-v1 --target-return 475   any Gymnasium id
asyncrl train --env my_module:make_env --steps 500000 a custom env
asyncrl train --run-dir runs/NAME                     resume a run
Only --env is required. Ctrl-C saves and stops. --help-all explains the flags:"""


def main(arguments: Sequence[str] | None = None) -> None:
    with handle_command_errors(interrupt_status=0):  # entered before any slow import
        from asyncrl.runner.api import fit

        arguments = sys.argv[1:] if arguments is None else arguments
        if {"-h", "--help"} & set(arguments):
            print(format_usage())
        else:
            fit(**parse_arguments(["--help"] if "--help-all" in arguments else arguments))


def format_usage() -> str:
    """Return one screen of help that lists every flag."""
    from asyncrl import config
    from asyncrl.options import format_flag, get_option_names

    sections: dict[str, list[type]] = {
        "run": [config.RunConfig, config.StopConfig],
        "machine": [config.TopologyConfig],
        "agents": [config.PopulationConfig, config.MultiAgentConfig],
        "track": [config.TrackingConfig],
        "network": [config.ModelConfig],
        "learn": [config.OptimizerConfig, config.OnPolicyConfig],
        "replay": [config.Config],
    }
    lines, listed = [_USAGE_HEADER], set[str]()
    for title, groups in sections.items():
        names = [name for name in get_option_names(*groups) if name not in listed]
        listed.update(names)
        flags = " ".join(map(format_flag, names + ["config", "trust_code"] * (title == "run")))
        lines += textwrap.wrap(
            flags,
            80,
            initial_indent=f"{title:8}",
            subsequent_indent=" " * 8,
            break_on_hyphens=False,
        )
    return "\n".join(lines)


def parse_arguments(arguments: Sequence[str]) -> dict[str, Any]:
    """Return only the options that `arguments` set, which override any file or preset."""
    from dataclasses import dataclass

    import tyro

    from asyncrl.config import Config
    from asyncrl.options import format_flag
    from asyncrl.utils.option_hints import get_option_hint

    @dataclass(frozen=True)
    class Flags(Config):
        config: str | None = None
        """A TOML file with these options as keys. Flags override it."""
        trust_code: bool = False
        """Import and call the code that a stored run names, whoever trained it."""

    dict_parser = tyro.constructors.PrimitiveConstructorSpec(
        nargs="*",
        metavar="KEY=VALUE ...",
        instance_from_str=lambda tokens: dict(map(_parse_key_value, tokens)),
        is_instance=lambda value: isinstance(value, dict),
        str_from_instance=lambda value: [f"{key}={item}" for key, item in value.items()],
    )
    int_parser = tyro.constructors.PrimitiveConstructorSpec(
        nargs=1,
        metavar="INT",
        instance_from_str=lambda tokens: _parse_int(tokens[0]),
        is_instance=lambda value: isinstance(value, int),
        str_from_instance=lambda value: [str(value)],
    )
    registry = tyro.constructors.ConstructorRegistry()
    registry.primitive_rule(lambda info: dict_parser if info.type == dict[str, Any] else None)
    registry.primitive_rule(lambda info: int_parser if info.type is int else None)
    tokens = [token for argument in arguments for token in _expand_literal(argument)]
    names = [token[2:].partition("=")[0].replace("-", "_") for token in tokens if token[:2] == "--"]
    for name in names:
        if hint := get_option_hint(name.removeprefix("no_")):
            raise OptionError(f"unknown flag {format_flag(name)}; {hint}")
    flags = tyro.cli(
        Flags, args=tokens, prog="asyncrl train", description=Config.__doc__, registry=registry
    )
    if names.count("env_kwargs") > 1:
        raise OptionError("specify --env-kwargs once, followed by all its KEY=VALUE pairs")
    names = [name.removeprefix("no_") for name in names]
    return {name: value for name, value in vars(flags).items() if name in names}


def _expand_literal(argument: str) -> list[str]:
    """A wandb sweep agent passes Python literals, as in --hidden=[64, 64] or --tensorboard=True."""
    flag, _, text = argument.partition("=")
    value = _parse_literal(text) if flag.startswith("--") else None
    if isinstance(value, bool):
        return [flag if value else f"--no-{flag[2:]}"]
    if isinstance(value, dict):
        return [flag, *(f"{key}={item!r}" for key, item in value.items())]
    return [flag, *map(str, value)] if isinstance(value, list) else [argument]


def _parse_int(text: str) -> int:
    """Also accept scientific notation, such as 1e6."""
    if not float(text).is_integer():
        raise ValueError(f"{text} is not an integer")
    return int(text) if text.isdigit() else int(float(text))


def _parse_key_value(token: str) -> tuple[str, Any]:
    key, separator, text = token.partition("=")
    if not key or not separator:
        raise OptionError(f"--env-kwargs takes KEY=VALUE, not {token!r}")
    return key, _parse_literal(text)


def _parse_literal(text: str) -> Any:
    with suppress(ValueError, SyntaxError, TypeError):
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    return text


if __name__ == "__main__":
    main()
