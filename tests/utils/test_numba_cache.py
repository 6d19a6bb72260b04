"""Training from an installation and a home directory in which no cache can be created."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import asyncrl

TRAINING_SCRIPT = """
import pkgutil, gymnasium, numpy as np, asyncrl

def make_planar_image_env():
    space = gymnasium.spaces.Box(0, 255, (3, 36, 36), np.uint8)
    env = gymnasium.make("CartPole-v1")
    return gymnasium.wrappers.TransformObservation(env, lambda _: space.low, space)

for package in "asyncrl.learner", "asyncrl.models":
    for module in pkgutil.walk_packages(pkgutil.resolve_name(package).__path__, f"{package}."):
        pkgutil.resolve_name(module.name)
options = {"mode": "serial", "envs": 4, "steps": 500, "replay_size": 4096, "run_dir": "run"}
run = asyncrl.fit(make_planar_image_env, algo="apex", **options)
print(asyncrl.__file__, run.stopped_by)
"""


@pytest.mark.slow
def test_training_needs_no_writable_cache_directory(tmp_path):
    # A file in place of each directory prevents writes, which permissions do not for root.
    package = tmp_path / "asyncrl"
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(asyncrl.__file__).parent, package, ignore=ignore)
    for path in package.rglob("__init__.py"):
        path.with_name("__pycache__").touch()
    (tmp_path / "home").touch()
    environment = {"PATH": os.environ["PATH"], "HOME": str(tmp_path / "home")}
    command = sys.executable, "-c", TRAINING_SCRIPT
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert result.stdout.endswith(f"{package / '__init__.py'} steps\n"), result.stderr
    assert Path("run/curve.png").exists()
