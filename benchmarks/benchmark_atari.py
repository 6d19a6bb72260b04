"""Times the Atari emulator on random actions, including preprocessing and resets.

    python benchmarks/benchmark_atari.py    # on one core, against ale-py's AtariVectorEnv
    python benchmarks/benchmark_atari.py pong --device cuda --envs 4096 --envs-per-warp 4

GAMES are ROM names, such as ms_pacman. --envs defaults to 16, or 16,384 on CUDA. On the CPU it
measures process time, which other programs barely affect.
"""

import time
from contextlib import closing
from statistics import median
from typing import Literal

import gymnasium
import numpy as np
import torch
from compare_atari import NAMESPACES, validate_games
from harness import run_benchmark

from asyncrl.envs.atari.games import GAMES, get_env_id
from asyncrl.envs.atari.settings import Settings
from asyncrl.envs.atari.simulator import make_simulator

CPU_ENV_COUNT, GPU_ENV_COUNT = 16, 16_384
CPU_ROUND_COUNT, CPU_STEPS_PER_ROUND = 10, 30
GPU_WARMUP_STEPS, GPU_STEPS = 40, 10  # in the warm-up the consoles diverge, as they do in training


def measure_cpu_rates(game: str, env_count: int) -> np.ndarray:
    """Return the emulator's and ale-py's steps/s. They alternate, so that both see equal load."""
    env_ids = [f"{namespace}/{get_env_id(game)}" for namespace in NAMESPACES]
    emulator, reference = (gymnasium.make_vec(i, env_count, num_threads=1) for i in env_ids)
    seconds = np.zeros(2)
    with closing(emulator), closing(reference):
        emulator.action_space.seed(0)
        emulator.reset(seed=0)
        reference.reset(seed=0)
        for _ in range(CPU_ROUND_COUNT):
            action_batches = [emulator.action_space.sample() for _ in range(CPU_STEPS_PER_ROUND)]
            for index, envs in enumerate((emulator, reference)):
                start = time.process_time()
                for actions in action_batches:
                    envs.step(actions)
                seconds[index] += time.process_time() - start
    return env_count * CPU_ROUND_COUNT * CPU_STEPS_PER_ROUND / seconds


def measure_gpu_frame_rate(game: str, env_count: int, envs_per_warp: int | None = None) -> float:
    from asyncrl.envs.kernels.cuda import CudaKernelEnv, allocate_cuda_tensors  # needs an extra

    settings = Settings(
        game, repeat_action_probability=0.25, cached_resets=True, channels_last=True
    )
    envs = CudaKernelEnv(make_simulator(settings), env_count, envs_per_warp=envs_per_warp)
    tensors = allocate_cuda_tensors(envs.spec.fields, env_count)
    envs.reset(np.arange(env_count, dtype=np.uint64), tensors)
    for step_count in GPU_WARMUP_STEPS, GPU_STEPS:
        start = time.perf_counter()
        for _ in range(step_count):
            tensors["action"].random_(len(settings.actions))
            envs.step(tensors, tensors)
        torch.cuda.synchronize()
    return env_count * GPU_STEPS * settings.frameskip / (time.perf_counter() - start)


def report_cpu_rates(games: tuple[str, ...], env_count: int) -> None:
    print(f"{'steps/s':18}{'emulator':>10}{'ale-py':>10}{'ratio':>8}")
    rows, row_format = [], "{:18}{:10,.0f}{:10,.0f}{:8.1f}"
    for game in games:
        rate, reference_rate = measure_cpu_rates(game, env_count)
        rows.append((rate, reference_rate, rate / reference_rate))
        print(row_format.format(game, *rows[-1]), flush=True)
    print(row_format.format("median", *np.median(rows, 0)))


def report_gpu_rates(games: tuple[str, ...], env_count: int, envs_per_warp: int | None) -> None:
    rates = []
    for game in games:
        rates.append(measure_gpu_frame_rate(game, env_count, envs_per_warp))
        print(f"{game:18}{rates[-1]:12,.0f} frames/s", flush=True)
    print(f"{'median':18}{median(rates):12,.0f} frames/s")


def main(
    games: tuple[str, ...] = tuple(GAMES),
    /,
    device: Literal["cpu", "cuda"] = "cpu",
    envs: int | None = None,
    envs_per_warp: int | None = None,
) -> None:
    validate_games(games)
    if device == "cpu":
        report_cpu_rates(games, envs or CPU_ENV_COUNT)
    else:
        report_gpu_rates(games, envs or GPU_ENV_COUNT, envs_per_warp)


if __name__ == "__main__":
    run_benchmark(main, __doc__)
