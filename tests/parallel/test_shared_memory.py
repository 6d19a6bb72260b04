import shutil
import subprocess
import sys

import pytest
from helpers import read_metrics


@pytest.mark.slow
def test_buffers_may_be_larger_than_dev_shm():
    unshare = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount = "mount -t tmpfs -o size=64m tmpfs /dev/shm"
    if not shutil.which("unshare") or subprocess.run([*unshare, mount]).returncode:
        pytest.skip("needs a mount namespace")
    flags = "--env dmlab_like --device cpu --mode async --envs 384 --hidden 8 --core none --steps 1"
    train = f"{sys.executable} -m asyncrl.train --run-dir run {flags}"  # 525 MB of frames
    subprocess.run([*unshare, f"{mount} && TMPDIR=/dev/shm {train}"], check=True)
    assert read_metrics("run")[-1]["steps"] == 384 * 32
