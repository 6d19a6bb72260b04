"""Measures sampling on Ray clusters that it starts on this machine, on loopback.

    python benchmarks/benchmark_cluster.py [scaling] [traffic]

scaling: Throughput with one to eight nodes, on an env that sleeps 5 or 2 ms per step. The target is
90% of linear scaling at 5 ms. At 2 ms, this machine's cores may be the limit.

traffic: Bytes per step, their transfer rate, and the learner's maximum throughput.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

import gymnasium
import harness
import ray
from ray.cluster_utils import Cluster

from asyncrl.parallel.supervisor import Supervisor
from asyncrl.results.timed_runs import compute_steps_per_second
from asyncrl.runner.cluster.connection import connect_to_ray, restrict_to_loopback
from asyncrl.runner.cluster.sampler_actor import SerializedChunk, SerializedWeights
from asyncrl.runner.factory import create_trainer

NODE_COUNTS, SLEEP_MILLISECONDS = (1, 2, 4, 8), (5, 2)
MIN_EFFICIENCY = 0.9
WARMUP_SECONDS, TIMED_SECONDS, TRANSFER_SECONDS = 4, 18, 4
ENV_NAMES = ("CartPole-v1", "MiniGrid-MemoryS7-v0", "dmlab_like", "ALE/Pong-v5")
BYTES_PER_GIGABIT = 125e6


class DelayedCartPole(gymnasium.Wrapper):
    def __init__(self, milliseconds: float) -> None:
        super().__init__(gymnasium.make("CartPole-v1"))
        self._delay_seconds = milliseconds / 1000

    def step(self, action: Any) -> Any:
        time.sleep(self._delay_seconds)
        return super().step(action)


class ChunkSender:
    def __init__(self, chunk: SerializedChunk) -> None:
        self._chunk = chunk

    def get_chunk(self) -> SerializedChunk:
        return self._chunk


@contextmanager
def start_cluster(node_count: int) -> Iterator[str]:
    """Yield the address of a head node that only learns, with `node_count` one-core nodes."""
    node_options = {"object_store_memory": 400_000_000}
    with restrict_to_loopback():
        cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0} | node_options)
        try:
            for _ in range(node_count):
                cluster.add_node(num_cpus=1, **node_options)
            yield cluster.address
        finally:
            cluster.shutdown()


def measure_training_rate(address: str, milliseconds: float) -> float:
    env, seconds = partial(DelayedCartPole, milliseconds), WARMUP_SECONDS + TIMED_SECONDS
    options = {"envs": 64, "rollout": 16, "device": "cpu"}
    with harness.fit_temporary_run(env, ray=address, seconds=seconds, **options) as run:
        return compute_steps_per_second(harness.read_metrics(run.dir), WARMUP_SECONDS)


def check_scaling() -> bool:
    rates_per_node: dict[float, list[float]] = {delay: [] for delay in SLEEP_MILLISECONDS}
    print("| Nodes |" + "".join(f" {delay} ms | Scaling efficiency |" for delay in rates_per_node))
    for node_count in NODE_COUNTS:
        row = f"| {node_count} |"
        with start_cluster(node_count) as address:
            for delay, rates in rates_per_node.items():
                rates.append(measure_training_rate(address, delay) / node_count)
                row += f" {rates[-1] * node_count:,.0f} | {rates[-1] / rates[0]:.0%} |"
        print(row, flush=True)
    rates = rates_per_node[SLEEP_MILLISECONDS[0]]
    efficiency = min(rates) / rates[0]
    return harness.report_target(efficiency >= MIN_EFFICIENCY, "scaling", f"{efficiency:.0%}")


def profile_preset(env_name: str) -> tuple[SerializedChunk, int, float]:
    """Return one batch, the bytes of the weights, and the learner's steps/s on one core."""
    job = harness.create_job({"env": env_name, "mode": "serial", "device": "cpu"}, core_count=1)
    trainer: Any
    with create_trainer(job, job.create_initial_state(None), Supervisor(print, 60)) as trainer:
        trainer.train_for(1)
        before = trainer.get_progress()
        trainer.train_for(5)
        after = trainer.get_progress()
        chunk = SerializedChunk.from_chunk(trainer.sampler.acquire_chunk())
    busy_seconds = after.busy_seconds["learner"] - before.busy_seconds["learner"]
    weights = SerializedWeights.from_model(trainer.learner.algorithm.actor.model, 0).arrays
    return chunk, sum(a.nbytes for a in weights), (after.steps - before.steps) / busy_seconds


def measure_chunks_per_second(chunk: SerializedChunk) -> float:
    """Fetch `chunk` from another node in sequential calls, and copy it as the learner does."""
    sender: Any = ray.remote(num_cpus=1)(ChunkSender).remote(chunk)
    staging = {name: a.copy() for name, a in ray.get(sender.get_chunk.remote()).arrays.items()}
    start, chunk_count = time.perf_counter(), 0
    while (seconds := time.perf_counter() - start) < TRANSFER_SECONDS:
        for name, array in ray.get(sender.get_chunk.remote()).arrays.items():
            staging[name][...] = array
        chunk_count += 1
    ray.kill(sender)
    return chunk_count / seconds


def report_traffic() -> None:
    profiles = {env_name: profile_preset(env_name) for env_name in ENV_NAMES}
    print("| Env | Bytes up | Bytes down | 1 Gb/s | 10 Gb/s | Ray | Learner |\n|" + "---|" * 7)
    with start_cluster(1) as address, connect_to_ray(address, core_count=0):
        for env_name, (chunk, weight_bytes, learner_rate) in profiles.items():
            step_count = chunk.arrays["reward"][1:].size
            bytes_up = sum(array.nbytes for array in chunk.arrays.values()) / step_count
            bytes_down = weight_bytes / step_count
            link_rate = BYTES_PER_GIGABIT / max(bytes_up, bytes_down)
            ray_rate = step_count * measure_chunks_per_second(chunk)
            values = bytes_up, bytes_down, link_rate, 10 * link_rate, ray_rate, learner_rate
            print(f"| {env_name} |" + "".join(f" {float(f'{v:.3g}'):,.0f} |" for v in values))


def main(parts: tuple[Literal["scaling", "traffic"], ...] = ("scaling", "traffic"), /) -> bool:
    is_met = "scaling" not in parts or check_scaling()
    if "traffic" in parts:
        report_traffic()
    return is_met


if __name__ == "__main__":
    harness.run_benchmark(main, __doc__)
