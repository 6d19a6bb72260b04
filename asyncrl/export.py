"""The `asyncrl export` command."""

from collections.abc import Sequence
from typing import Annotated, Literal

import tyro

from asyncrl.cli import handle_command_errors


def export_run(
    run_dir: Annotated[str, tyro.conf.arg(metavar="RUN_DIR")],
    /,
    out: Annotated[str, tyro.conf.arg(metavar="FILE")] = "policy.onnx",
    checkpoint: Literal["latest", "best"] = "latest",
    stacked: bool = False,
    member: Annotated[int | None, tyro.conf.arg(metavar="INT")] = None,
    team: Annotated[str | None, tyro.conf.arg(metavar="NAME")] = None,
    frameskip: Annotated[int | None, tyro.conf.arg(metavar="INT")] = None,
    trust_code: bool = False,
) -> None:
    """Write a run's greedy policy as ONNX, with its preprocessing and its recurrent state.

    Args:
        run_dir: The run directory.
        out: The .onnx file to write.
        checkpoint: best has the highest mean return in training.
        stacked: For Atari, the input is the preprocessed frame stack instead of the RGB screen.
        member: Index of a population member. By default, the best one.
        team: The team whose policy to export, if a multi-agent run has several.
        frameskip: For Atari, that of the env whose screens are the input. By default, the run's.
        trust_code: Import and call the code that the run names, whoever trained it.
    """
    from asyncrl.results.exporting import export

    inputs, outputs = export(
        run_dir, out, checkpoint=checkpoint, stacked=stacked, member=member, team=team,
        frameskip=frameskip, trust_code=trust_code,
    )  # fmt: skip
    print(f"Wrote {out}.")
    name_width = max(map(len, inputs | outputs))
    for direction, fields in {"input": inputs, "output": outputs}.items():
        for name, field in fields.items():
            shape = ", ".join(map(str, ["batch", *field.shape]))
            print(f"  {direction:6}  {name:{name_width}}  {field.dtype:7}  [{shape}]")
    if "state" in inputs:
        print("Start each episode with a state of zeros, then pass next_state back in.")


def main(arguments: Sequence[str] | None = None) -> None:
    with handle_command_errors(interrupt_status=1):
        config = [tyro.conf.FlagCreatePairsOff]
        tyro.cli(export_run, args=arguments, prog="asyncrl export", config=config)


if __name__ == "__main__":
    main()
