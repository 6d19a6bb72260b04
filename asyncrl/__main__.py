"""The installed `asyncrl` command."""

import importlib
import sys

from asyncrl.errors import make_unknown_name_error

_COMMANDS = ("train", "evaluate", "plot", "export", "doctor")
_HELP = """\
usage: asyncrl COMMAND [OPTIONS]

A fast reinforcement-learning trainer for one machine.

commands:
  train     train an agent, or resume a run
  evaluate  evaluate a run's agent, and record a video
  plot      plot learning curves, with seeds grouped
  export    write a run's policy as ONNX
  doctor    check this machine and its install, for a bug report

for example:
  asyncrl train --env CartPole-v1 --target-return 475 --run-dir runs/pole
  asyncrl evaluate runs/pole --video pole.gif
  asyncrl plot runs/pole --out curves.png
  asyncrl export runs/pole --out policy.onnx

Each command has its own --help."""


def main() -> None:
    command, *arguments = sys.argv[1:] or ["--help"]
    if command in ("-h", "--help"):
        print(_HELP)
    elif command in _COMMANDS:
        importlib.import_module(f"asyncrl.{command}").main(arguments)
    else:
        print(f"asyncrl: {make_unknown_name_error('command', command, _COMMANDS)}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
