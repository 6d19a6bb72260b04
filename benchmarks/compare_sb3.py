"""Times apex, sac and td3 against Stable-Baselines3's DQN, SAC and TD3.

Both use asyncrl's defaults for the layers, the envs, the minibatch and the replay ratio. Stable-
Baselines3 runs in the interpreter --python, with one thread and with one per core; the higher rate
is reported.
"""

import json
import subprocess
import sys
from statistics import median

from harness import fit_temporary_run, read_metrics, run_benchmark

from asyncrl.config import Config
from asyncrl.results.timed_runs import compute_steps_per_second
from asyncrl.utils.hardware import get_allowed_core_count

TASKS = {  # the env and Stable-Baselines3's class, by --algo
    "apex": ("CartPole-v1", "DQN"),
    "sac": ("Pendulum-v1", "SAC"),
    "td3": ("Pendulum-v1", "TD3"),
}

SB3_PROGRAM = """
import json, sys, time, torch, stable_baselines3 as sb3
from stable_baselines3.common.env_util import make_vec_env

class_name, env, env_count, thread_count, seconds, options = json.loads(sys.argv[1])
torch.set_num_threads(thread_count)
model = getattr(sb3, class_name)("MlpPolicy", make_vec_env(env, env_count), device="cpu", **options)
batch_size = env_count * options["train_freq"]
model.learn(options["learning_starts"] + 2 * batch_size)
first_step, start = model.num_timesteps, time.perf_counter()
while time.perf_counter() - start < seconds:
    model.learn(batch_size, reset_num_timesteps=False, log_interval=None)
print((model.num_timesteps - first_step) / (time.perf_counter() - start))
"""


def measure_asyncrl_rate(algo: str, env: str, seconds: float) -> tuple[float, Config]:
    with fit_temporary_run(env, algo=algo, device="cpu", seconds=seconds + 2) as run:
        records = [r for r in read_metrics(run.dir) if "value_loss" in r]  # after the warm-up
    return compute_steps_per_second(records), run.config


def measure_sb3_rate(python: str, class_name: str, config: Config, seconds: float) -> float:
    options = {
        "policy_kwargs": {"net_arch": list(config.hidden)},
        "batch_size": config.minibatch,
        "buffer_size": config.replay_size,
        "learning_starts": config.replay_warmup,
        "train_freq": config.rollout,
        "gradient_steps": round(config.batch_size * config.replay_ratio / config.minibatch),
    }
    rates = []
    for thread_count in {1, get_allowed_core_count()}:
        request = json.dumps([class_name, config.env, config.envs, thread_count, seconds, options])
        rates.append(float(subprocess.check_output([python, "-c", SB3_PROGRAM, request])))
    return max(rates)


def main(
    python: str = sys.executable,
    algos: tuple[str, ...] = tuple(TASKS),
    seconds: float = 6,
    repeats: int = 3,
) -> None:
    for algo in algos:
        (env, class_name), rate_pairs = TASKS[algo], []
        for _ in range(repeats):
            rate, config = measure_asyncrl_rate(algo, env, seconds)
            rate_pairs.append((rate, measure_sb3_rate(python, class_name, config, seconds)))
        rate, sb3_rate = map(median, zip(*rate_pairs, strict=True))
        rates = f"{algo} {rate:,.0f} steps/s, {class_name} {sb3_rate:,.0f}"
        print(f"{rates}: {rate / sb3_rate:.2f} times", flush=True)


if __name__ == "__main__":
    run_benchmark(main, __doc__)
