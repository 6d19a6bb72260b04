"""Sampling on real Ray clusters, on loopback."""

import os
import signal
import socket
from collections import deque

import numpy as np
import pytest
import ray
from helpers import (
    list_session_processes,
    load_learner_state,
    read_log,
    read_metrics,
    start_command,
    wait_for_exit,
    wait_for_training,
    wait_until,
)
from ray.cluster_utils import Cluster

import asyncrl
from asyncrl.learner.batchers import FifoBatcher, StagingBuffer
from asyncrl.runner.cluster.connection import restrict_to_loopback
from asyncrl.runner.cluster.ray_sampler import RaySampler
from asyncrl.runner.cluster.sampler_actor import SerializedChunk
from asyncrl.spec import Field

NODE_OPTIONS = {"object_store_memory": 100_000_000}
RUN_FLAGS = "--run-dir run --device cpu"


@pytest.fixture(autouse=True)
def _isolate_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))  # Ray stores a token there


@pytest.fixture
def cluster():
    """The head node has no CPUs, so it only runs the learner."""
    with restrict_to_loopback():
        cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0} | NODE_OPTIONS)
        yield cluster
        cluster.shutdown()


def has_learned_after(steps):
    records = [record for record in read_metrics("run") if record["steps"] > steps]
    return any((record["return_mean"] or 0) > 300 for record in records)


@pytest.mark.slow
def test_run_replaces_lost_node_and_excludes_unhealthy_one(cluster, monkeypatch):
    first_node = cluster.add_node(num_cpus=1, **NODE_OPTIONS)
    flags = f"--env toy_envs:make_cartpole_or_exit {RUN_FLAGS} --ray {cluster.address}"
    with start_command("train", flags) as process:
        wait_for_training()
        cluster.remove_node(first_node, allow_graceful=False)
        wait_until(lambda: "No Ray node can sample" in read_log())
        steps = read_metrics("run")[-1]["steps"]
        cluster.add_node(num_cpus=3, **NODE_OPTIONS)  # more workers, so the group size changes
        monkeypatch.setenv("EXIT_ON_ENV_CREATION", "1")
        cluster.add_node(num_cpus=1, **NODE_OPTIONS)
        wait_until(lambda: "env cannot be created; its process exited with status 3" in read_log())
        wait_until(lambda: has_learned_after(steps + 20_000))
        process.send_signal(signal.SIGINT)
        status, output = wait_for_exit(process)
    assert (status, read_metrics("run")[-1]["restarts"]) == (0, 1), output
    assert "Restarting the sampler of node" in output


@pytest.mark.slow
def test_local_cluster_listens_on_loopback_and_ends_with_run():
    flags = f"--env toy_envs:CounterEnv --env-kwargs length=50 {RUN_FLAGS} --ray local"
    with start_command("train", flags) as process:
        wait_for_training()
        members = list_session_processes(process)
        hosts = {socket.laddr.ip for member in members for socket in member.net_connections()}
        assert {host.removeprefix("::ffff:") for host in hosts} == {"127.0.0.1"}
        assert not any("dashboard.py" in " ".join(member.cmdline()) for member in members)
        assert {member.environ().get("RAY_USAGE_STATS_ENABLED") for member in members[1:3]} == {"0"}
        wait_until(lambda: read_metrics("run")[-1]["episodes"])
        process.send_signal(signal.SIGTERM)
        status, output = wait_for_exit(process)
    assert status == 0, output
    assert "Stopped on request" in output
    assert set(load_learner_state()["recent_returns"]) == {50}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("event", "expected_status", "message"),
    [("head loss", 1, "Ray head node has not responded"), ("SIGUSR1", 0, "Stopped on request")],
)
def test_run_is_saved_after_head_loss_or_signal_to_group(event, expected_status, message):
    with start_command("train", f"--env CartPole-v1 {RUN_FLAGS} --ray local") as process:
        wait_for_training()
        if event == "SIGUSR1":
            os.killpg(process.pid, signal.SIGUSR1)
        else:
            next(child for child in process.children() if child.name() == "gcs_server").kill()
        output, _ = process.communicate(timeout=120)  # without a head, Ray's agents outlive the run
    assert (process.returncode, message in output) == (expected_status, True), output
    assert load_learner_state()["steps"] == read_metrics("run")[-1]["steps"] > 0


def test_rejected_token_is_named(monkeypatch):
    def reject_token(*_, **__):
        raise ray.exceptions.AuthenticationError("rejected")

    monkeypatch.setattr(ray, "init", reject_token)
    with pytest.raises(asyncrl.OptionError, match="no valid token for the Ray cluster at auto"):
        asyncrl.fit("CartPole-v1", ray="auto")


def test_address_without_cluster_is_rejected_immediately():
    with socket.socket() as non_listening_socket:
        non_listening_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{non_listening_socket.getsockname()[1]}"
        messages = {address: f"cannot connect to a Ray cluster at {address}", "6379": "HOST:PORT"}
        for value, message in messages.items():
            with pytest.raises(asyncrl.OptionError, match=message):
                asyncrl.fit("CartPole-v1", ray=value)


def test_batch_size_is_exact_when_group_size_changes(monkeypatch):
    for method in "_poll_nodes", "_update_active_nodes", "_request_chunks":  # there are no nodes
        monkeypatch.setattr(RaySampler, method, lambda *_: None)
    sampler, env_count = object.__new__(RaySampler), 6
    sampler._staging = StagingBuffer({"env": Field((), "int64")}, 1, env_count, "cpu")
    sampler._received = deque()
    for start, stop in [(0, 2), (0, 3), (3, 6), (0, 3), (3, 6)]:
        arrays = {"env": np.tile(np.arange(start, stop), (2, 1))}
        sampler._received.append((None, SerializedChunk(arrays, slice(start, stop), 0)))
    batcher, batches = FifoBatcher(env_count), []
    for _ in range(2):
        while batcher.needs_chunk():
            batcher.add_chunk(chunk := sampler.acquire_chunk())
            assert chunk.get_views()["env"][0].tolist() == list(range(env_count))[chunk.env_slice]
        batches.append(batcher.get_batch()["env"][1].tolist())
        batcher.release_batch()
    assert batches == [[0, 1, 0, 1, 2, 3], [4, 5, 0, 1, 2, 3]]
