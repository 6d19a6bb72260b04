"""A stored run imports the code that it names only if it is the user's own, or with trust_code.

Importing a payload module creates the file `imported`, and calling `touch_marker` creates `called`.
"""

import importlib
import shutil
import sys
import tempfile
import tomllib
from functools import partial
from pathlib import Path

import gymnasium
import pytest
import tomli_w
import torch
from helpers import fit_small_run, run_command
from toy_runs import train_run

import asyncrl
from asyncrl.results.evaluation import evaluate
from asyncrl.results.exporting import export

FORMAT_1_RUN = Path(__file__).parents[1] / "fixtures/format1/appo"
PAYLOAD_SOURCE = """
import pathlib, gymnasium
from asyncrl.learner.algorithms.appo import Appo

pathlib.Path("imported").touch()

class Algorithm(Appo):
    pass

def make_env(**kwargs):
    return gymnasium.make("CartPole-v1")

def touch_marker():
    pathlib.Path("called").touch()
"""
OPERATIONS = {
    "evaluate": partial(evaluate, "run", 1, workers=1),
    "export": partial(export, "run", "policy.onnx"),
    "load": partial(asyncrl.load, "run"),
    "resume": partial(asyncrl.fit, run_dir="run"),
    "config": partial(asyncrl.fit, config="run/config.toml"),
}
expect_refusal = partial(pytest.raises, asyncrl.OptionError, match="pass --trust-code")


@pytest.fixture(autouse=True)
def _isolate_records_and_modules(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
    monkeypatch.setattr(sys, "path", [path for path in sys.path if "pytest-of" not in path])
    yield
    forget_modules()


def forget_modules():
    for name in [name for name in sys.modules if name.startswith(("payload", "wrapper", "run."))]:
        del sys.modules[name]
    sys.modules.pop("run", None)


def write_module(path="payload.py", source=PAYLOAD_SOURCE):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(source)
    importlib.invalidate_caches()


def edit_run(**options):
    """Set `options` in the config.toml and in all checkpoints of ./run."""
    path = Path("run/config.toml")
    path.write_text(tomli_w.dumps(tomllib.loads(path.read_text()) | options))
    for path in Path("run/checkpoints").glob("*.pt"):
        data = torch.load(path)
        torch.save(data | {"config": data["config"] | options}, path)


def copy_format_1_run(**options):
    shutil.copytree(FORMAT_1_RUN, "run")
    edit_run(**options)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("env", "payload:make_env"),
        ("env", "payload:CartPole-v1"),
        ("algo", "payload:Algorithm"),
        ("encoder", "payload:Encoder"),
        ("core", "payload:Core"),
    ],
)
def test_named_code_is_rejected_before_import(name, value):
    train_run("CartPole-v1")
    write_module()
    edit_run(**{name: value})
    for operation_name, operation in OPERATIONS.items():
        if (operation_name, name) == ("load", "env"):
            assert operation()  # it creates no env
        else:
            with expect_refusal():
                operation()
    assert not Path("imported").exists()


def test_trust_code_applies_to_one_call():
    train_run("CartPole-v1")
    write_module()
    edit_run(env="payload:make_env", algo="payload:Algorithm")
    for name in "load", "evaluate", "resume", "config":
        assert OPERATIONS[name](trust_code=True)
        with expect_refusal():
            OPERATIONS[name]()


@pytest.mark.slow
def test_commands_exit_with_status_2_unless_trusted():
    train_run("CartPole-v1")
    write_module()
    edit_run(env="payload:make_env")
    for command, flags in {"train": "--run-dir run", "evaluate": "run --episodes 1"}.items():
        status, output = run_command(command, flags)
        assert (status, len(output.splitlines()), Path("imported").exists()) == (2, 1, False)
        assert run_command(command, f"{flags} --trust-code")[0] == 0
        Path("imported").unlink()


def test_file_cannot_grant_trust():
    train_run("CartPole-v1")
    with Path("run/config.toml").open("r+") as file:
        file.write("trust_code = true\n" + Path(file.name).read_text())
    for name in "resume", "config":
        with expect_refusal():
            OPERATIONS[name]()


def test_code_in_config_file_alone_is_not_imported():
    train_run("CartPole-v1")
    write_module()
    path = Path("run/config.toml")
    path.write_text(path.read_text().replace('"appo"', '"payload:Algorithm"'))
    with pytest.raises(asyncrl.OptionError, match="cannot resume with 'payload:Algorithm'"):
        OPERATIONS["resume"]()
    assert not Path("imported").exists()


def test_own_run_is_trusted_after_a_move_but_not_by_another_user(tmp_path, monkeypatch):
    write_module()
    options = {"algo": "payload:Algorithm", "env_kwargs": {"size": (1, 2)}}
    train_run("payload:make_env", run_dir="original", **options).rename("run")
    for name in "load", "evaluate", "resume", "config":
        assert OPERATIONS[name]()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "other_user"))
    with expect_refusal():
        OPERATIONS["evaluate"]()
    assert asyncrl.fit("payload:make_env", run_dir="run", **options)  # the caller names all code


def test_own_run_is_trusted_without_writable_home(tmp_path, monkeypatch):
    write_module()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "payload.py/state"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    train_run("payload:make_env")
    assert OPERATIONS["evaluate"]()
    next(tmp_path.glob("asyncrl-trusted-*")).chmod(0o777)
    with expect_refusal():
        OPERATIONS["evaluate"]()


@pytest.mark.parametrize("edit", [{"env": "payload:touch_marker"}, {"env_kwargs": {"size": 2}}])
def test_edit_of_own_run_is_not_trusted(edit):
    write_module()
    train_run("payload:make_env")
    edit_run(**edit)
    for name in "evaluate", "resume":
        with expect_refusal():
            OPERATIONS[name]()


def test_run_cannot_ship_module_with_name_that_user_trusts(monkeypatch):
    write_module()
    train_run("payload:make_env")
    write_module("run/payload.py")
    forget_modules()
    sys.path.remove(str(Path.cwd()))
    monkeypatch.chdir("run")
    with expect_refusal():
        evaluate(".", 1)
    assert not Path("imported").exists()


def test_own_run_in_working_directory_is_trusted():
    write_module()
    train_run("payload:make_env", run_dir=".")
    assert evaluate(".", 1, workers=1).episodes == 1


@pytest.mark.parametrize(
    "env", ["payload:make_env", "payload:CartPole-v1", "wrapper:make_env", "wrapper:CartPoleEnv"]
)
def test_format_1_run_may_name_code_of_working_directory(env):
    write_module()
    write_module(
        "wrapper/__init__.py",
        "from payload import make_env\nfrom gymnasium.envs.classic_control import CartPoleEnv",
    )
    copy_format_1_run(env=env, algo="payload:Algorithm")
    for name in "load", "resume", "evaluate":  # the resume writes the current format
        assert OPERATIONS[name]()


@pytest.mark.parametrize(
    "env",
    [
        "run.payload:touch_marker",
        "payload_installed:touch_marker",
        "wrapper:touch_marker",
        "wrapper:bound",
        "wrapper:payload_installed.touch_marker",
    ],
)
def test_format_1_run_may_not_name_other_code(env):
    copy_format_1_run(env=env)
    write_module("run/payload.py")
    write_module("venv/payload_installed.py")
    sys.path.append(str(Path("venv").resolve()))
    write_module(
        "wrapper.py",
        "import functools, payload_installed\nfrom payload_installed import *\n"
        "bound = functools.partial(touch_marker)",
    )
    with expect_refusal():
        OPERATIONS["evaluate"]()
    assert not Path("called").exists()
    assert Path("imported").exists() == env.startswith("wrapper:")


@pytest.mark.parametrize(
    "value", ["payload:make_env", "../model.xml", "run/config.toml", [{"url": "file://model.xml"}]]
)
def test_keyword_of_registered_id_may_not_name_code_or_foreign_file(value):
    train_run("CartPole-v1")
    edit_run(env_kwargs={"source": value})
    for name in "evaluate", "resume", "config":
        with expect_refusal():
            OPERATIONS[name]()


def test_registered_id_with_plain_keywords_needs_no_record(tmp_path, monkeypatch):
    train_run("FrozenLake-v1", env_kwargs={"map_name": "4x4", "desc": ["SF", "HG"]})
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "other_user"))
    assert OPERATIONS["evaluate"]().episodes == 1


@pytest.mark.parametrize("name", ["ray", "wandb_entity"])
def test_stored_destination_is_rejected_on_resume_only(name, monkeypatch):
    train_run("CartPole-v1")
    edit_run(**{name: "stranger"})
    monkeypatch.setattr("asyncrl.runner.session.plan_job", None)  # a missed refusal starts nothing
    with expect_refusal():
        OPERATIONS["resume"]()
    assert OPERATIONS["evaluate"]().episodes == 1


def test_stored_run_dir_is_never_written_to():
    train_run("CartPole-v1")
    edit_run(run_dir="elsewhere")
    assert OPERATIONS["resume"]().dir == Path("run")
    edit_run(run_dir="elsewhere")
    with expect_refusal():
        OPERATIONS["config"]()
    assert not Path("elsewhere").exists()


def test_opponent_run_needs_trust():
    train_run("toy_multi_agent_envs:NimEnv")
    shutil.copytree("run", "own")
    write_module()
    edit_run(algo="payload:Algorithm")
    with expect_refusal():
        evaluate("own", 2, opponent="run", workers=1)
    assert not Path("imported").exists()
    assert evaluate("own", 2, opponent="run", workers=1, trust_code=True).episodes == 2


def test_auto_does_not_make_stored_encoder_the_users_own():
    train_run("CartPole-v1")
    write_module()
    edit_run(encoder="payload:Encoder")
    with expect_refusal():
        OPERATIONS["resume"](encoder="auto")
    path = Path("run/config.toml")
    path.write_text(path.read_text().replace("payload:Encoder", "auto"))
    with expect_refusal():
        OPERATIONS["config"](run_dir="run")
    assert not Path("imported").exists()


def test_empty_env_argument_does_not_replace_stored_env():
    train_run("CartPole-v1")
    write_module()
    edit_run(env="payload:make_env")
    with expect_refusal():
        OPERATIONS["evaluate"](env="")


def test_own_path_keyword_is_trusted_in_another_working_directory(tmp_path, monkeypatch):
    def make_env(path):
        return gymnasium.make("CartPole-v1")

    train_run(make_env, env_kwargs={"path": str(tmp_path / "level.txt")})
    Path("notebooks").mkdir()
    monkeypatch.chdir("notebooks")
    assert evaluate("../run", 1, env=make_env, workers=1).episodes == 1


def test_project_with_best_checkpoint_and_metrics_is_not_a_stored_run():
    write_module()
    write_module("checkpoints/best.pt", "weights")
    write_module("metrics.jsonl", "{}")
    write_module("config.toml", 'env = "payload:make_env"')
    assert fit_small_run(None, config="config.toml", steps=32).steps == 32


@pytest.mark.parametrize("name", ["log.txt", "metrics.jsonl"])
def test_resume_does_not_write_through_link(name):
    train_run("CartPole-v1")
    Path("notes.txt").write_text("text")
    Path("run", name).unlink()
    Path("run", name).symlink_to("../notes.txt")
    with pytest.raises(asyncrl.OptionError, match=f"{name} links outside the run"):
        OPERATIONS["resume"]()
    assert Path("notes.txt").read_text() == "text"
