"""The priority of options, their combinations, and options that an algorithm does not use."""

import sys
from pathlib import Path

import pytest
from helpers import EVERY_BATCH, fit_small_run, read_log

import asyncrl
from asyncrl.config import OnPolicyConfig, OptimizerConfig
from asyncrl.envs.factory import resolve_env
from asyncrl.errors import OptionError
from asyncrl.learner.policy_gradient import PolicyGradient
from asyncrl.runner.resolve_config import resolve_config

GROUPED_ALGORITHM = f"{__name__}:GroupedAlgorithm"


class GroupedAlgorithm(PolicyGradient):
    option_groups = (OnPolicyConfig, OptimizerConfig)

    @staticmethod
    def get_default_options(spec, device):
        return {"n_step": 7}  # outside its groups, but not set by the user

    def gain(self, ratio, advantages):
        return ratio * advantages


def resolve_test_config(core_count=2, env="CartPole-v1", **options):
    options = {"env": env, "device": "cpu"} | options
    return resolve_config(options, resolve_env(env, {}), core_count).config


def test_keywords_override_file_and_file_overrides_preset():
    toml = b'\xef\xbb\xbfenv = "CartPole-v1"\r\nlr = 1\r\ncore-size = 3\r\n'  # with a BOM and CRLF
    Path("options.toml").write_bytes(toml)
    config = asyncrl.fit(config="options.toml", lr=0.02, steps=1, mode="serial").config
    assert (config.lr, config.core_size, config.hidden) == (0.02, 3, resolve_test_config().hidden)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"envs": 8, "rollout": 32, "minibatch": 100}, "try 64 or 128"),
        ({"envs": 8, "rollout": 32, "minibatch": 16, "core": "lstm"}, "try 32 or 64"),
        ({"algo": "ppo"}, "did you mean 'appo'"),
        ({"encoder": "nature"}, "needs images"),
        ({"backend": "native"}, "no native backend"),
        ({"mode": "serial", "workers": 2}, "at most 1"),
        ({"lr_schedule": "linear"}, "needs --steps"),
    ],
)
def test_incompatible_options_are_rejected(options, message):
    with pytest.raises(OptionError, match=message):
        resolve_test_config(**options)


def test_preset_minibatch_adapts_to_user_batch_size():
    assert resolve_test_config(envs=3, rollout=10).minibatch == 30


def test_default_time_limit_applies_only_without_other_limit():
    assert resolve_test_config().seconds == 540
    assert resolve_test_config(target_return=1).seconds is None


@pytest.mark.parametrize("core_count", [1, 2, 6])
def test_auto_mode_uses_every_core(core_count):
    config = resolve_test_config(core_count, env="dmlab_like")
    assert (config.mode, config.workers, config.backend) == ("sync", core_count, "native")


def test_auto_is_a_value_for_options_with_another_default():
    config = resolve_test_config(ray="auto", wandb="auto", mode="auto")
    assert (config.ray, config.wandb, config.mode) == ("auto", "auto", "async")


def test_buffers_that_exceed_memory_are_rejected_with_both_sizes():
    with pytest.raises(OptionError, match=r"need \d+\.\d [GT]B of memory, and \d+\.\d GB is free"):
        asyncrl.fit("dmlab_like", envs=2**16, rollout=1024, device="cpu")
    assert not list(Path().iterdir())


def test_missing_extra_is_reported_before_any_file_is_created(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(OptionError, match=r'pip install "\.\[tensorboard\]"'):
        fit_small_run(tensorboard=True)
    assert not list(Path().iterdir())


def test_options_outside_algorithm_groups_are_named_once_at_start(capsys):
    options = {"replay_size": 5, "simulations": 3, "clip": 0.1, "lr": 0.01, "seed": 1}
    fit_small_run(algo=GROUPED_ALGORITHM, steps=96, **options, **EVERY_BATCH)
    warning = f"Not options of --algo {GROUPED_ALGORITHM}: --replay-size, --simulations"
    lines = capsys.readouterr().out.splitlines()
    assert [index for index, line in enumerate(lines) if "Not options" in line] == [2]
    assert lines[2] == warning
    assert read_log().count(warning) == 1


def test_stored_config_names_no_unused_options(capsys):
    run = fit_small_run(algo=GROUPED_ALGORITHM, steps=32)
    assert asyncrl.fit(config=run.dir / "config.toml").config.n_step == 7
    asyncrl.fit(run_dir=run.dir, steps=64)
    assert "Not options" not in capsys.readouterr().out


@pytest.mark.usefixtures("fake_gpus")
@pytest.mark.parametrize(
    ("options", "expected_backend", "expected_env_count"),
    [
        ({}, "cuda", 1024),
        ({"workers": 2}, "native", 1024),
        ({"backend": "gymnasium"}, "gymnasium", 128),
        ({"algo": "apex"}, "native", 16),
        ({"algo": "apex", "envs": 512}, "cuda", 512),
        ({"algo": "apex", "backend": "cuda"}, "cuda", 16),
        ({"envs": 32}, "native", 32),
    ],
)
def test_gpu_backend_and_env_count_match(options, expected_backend, expected_env_count):
    pytest.importorskip("numba_cuda")
    config = resolve_test_config(env="MiniGrid-Empty-5x5-v0", device="cuda", **options)
    assert (config.backend, config.envs) == (expected_backend, expected_env_count)


@pytest.mark.parametrize(
    ("algo", "name", "value"),
    [
        ("appo", "n_step", 128),
        ("appo", "n_step", 3),  # the default
        ("appo", "reanalysis_workers", 2),
        ("impala", "clip", 0.1),
        ("sac", "entropy", 0.9),
        ("sac", "rotation", 32),
        ("sac", "advantage", "vtrace"),
        ("es", "minibatch", 1),
    ],
)
def test_unread_option_is_named_and_changes_nothing(algo, name, value):
    options = {"env": "Pendulum-v1", "device": "cpu", "algo": algo}
    env = resolve_env("Pendulum-v1", {})
    config, topology, _ = resolve_config(options, env, 2)
    flags = ["--" + name.replace("_", "-")]
    assert resolve_config(options | {name: value}, env, 2) == (config, topology, flags)


class InheritingAlgorithm(GroupedAlgorithm):
    """May read options that its base class does not."""


def test_custom_algorithm_without_own_groups_receives_every_option():
    assert resolve_test_config(algo=f"{__name__}:InheritingAlgorithm", n_step=9).n_step == 9


def test_command_with_unread_options_also_resumes():
    for steps in 32, 64:
        assert fit_small_run(atoms=51, n_step=9, steps=steps).steps == steps
    assert read_log().count("Not options of --algo appo: --atoms, --n-step") == 2


def test_option_of_disabled_feature_is_named():
    fit_small_run(steps=32, core="gru", kl_target=0.5)
    (line,) = [line for line in read_log().splitlines() if "no effect" in line]
    assert line.endswith("--kl-target has no effect without --lr-schedule kl")
