import subprocess
import sys


def test_rollout_worker_does_not_import_torch():
    modules = "asyncrl.sampler.rollout_worker, asyncrl.parallel.process, asyncrl.parallel.pickling"
    code = f"import sys, {modules}; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
