"""Keeps a `SamplerActor` on every Ray node that has CPUs, as nodes join and leave."""

import logging
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, cast

import cloudpickle
import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from asyncrl.errors import RunError
from asyncrl.parallel.heartbeat import (
    HeartbeatMonitor,
    PolledTimer,
    WorkerContext,
    WorkerFailure,
    WorkerMessage,
)
from asyncrl.parallel.pickling import PickledCallable
from asyncrl.parallel.supervisor import Supervisor
from asyncrl.runner.cluster.connection import CLOSE_TIMEOUT_SECONDS, call_head
from asyncrl.runner.cluster.sampler_actor import EnvAssignment, SamplerActor
from asyncrl.runner.job import TrainingJob

_POLL_INTERVAL_SECONDS = 1.0
_SLOW_START_SECONDS = 60.0
_ACTOR_CLOSE_TIMEOUT_SECONDS = 3.0

log = logging.getLogger("asyncrl")


@dataclass(eq=False)
class Node:
    node_id: str
    name: str
    worker_count: int
    actor: Any
    pending_call: Any  # an object reference, or None
    monitor: HeartbeatMonitor
    context: WorkerContext  # each reply counts as a heartbeat
    is_ready: bool = False
    start_timer: PolledTimer | None = field(
        default_factory=PolledTimer
    )  # until ready, or warned of
    assignment: EnvAssignment | None = None
    confirmed_assignment: EnvAssignment | None = None  # from its last reply
    policy_version: int = -1  # the last one sent to it
    busy_seconds: dict[str, float] = field(default_factory=dict)


class NodePool:
    def __init__(self, job: TrainingJob, supervisor: Supervisor) -> None:
        self.nodes: dict[str, Node] = {}
        self._config, self._supervisor = job.config, supervisor
        self._can_share_gpu = job.can_share_gpu
        make_envs = cast(PickledCallable, job.make_envs).unpickle()
        self._pickled_job = cloudpickle.dumps(replace(job, make_envs=make_envs))
        self._excluded_ids: set[str] = set()
        self._next_poll_time = 0.0
        self._call_head = partial(call_head, on_poll=supervisor.poll_workers)

    def poll_nodes(self) -> None:
        """Remove the actors of lost or unresponsive nodes, and start actors on new nodes."""
        if time.monotonic() < self._next_poll_time:
            return
        alive = self._call_head(_get_alive_nodes)
        self._next_poll_time = time.monotonic() + _POLL_INTERVAL_SECONDS
        for node in list(self.nodes.values()):
            timeout = node.monitor.check_timeout() if node.is_ready and node.pending_call else None
            if cause := timeout if node.node_id in alive else "has left the cluster":
                self._restart_actor(node, cause)
            elif (timer := node.start_timer) and timer.poll_seconds() > _SLOW_START_SECONDS:
                node.start_timer = None
                log.warning("Waiting for %s; other jobs may be using its CPUs", node.name)
        for node_id in alive.keys() - self.nodes.keys() - self._excluded_ids:
            self.nodes[node_id] = self._call_head(partial(self._start_actor, alive[node_id]))

    def handle_message(self, node: Node, message: WorkerMessage) -> None:
        try:
            self._supervisor.forward_message(node.name, message)
        except RunError as error:  # it has exceeded the restart limit
            self._exclude_node(node, str(error))

    def handle_call_error(self, node: Node, error: RayError) -> None:
        cause = getattr(error, "cause", None)
        is_sampling = node.assignment and node.confirmed_assignment == node.assignment
        if isinstance(cause, RunError) and is_sampling:
            raise RunError(f"on {node.name}: {cause}")  # an env error, as on one machine
        failed_to_start = not node.is_ready and node.node_id in self._call_head(_get_alive_nodes)
        if isinstance(error, RayTaskError) or failed_to_start:
            self._exclude_node(node, str(cause if isinstance(cause, RunError) else error).rstrip())
        else:
            self._restart_actor(node, "was lost")

    def close(self) -> None:
        with suppress(RunError):
            call_head(self._stop_actors, timeout_seconds=CLOSE_TIMEOUT_SECONDS)

    def _stop_actors(self) -> None:
        with suppress(RayError):  # killing an actor would not close its envs
            calls = [node.actor.close.remote() for node in self.nodes.values() if node.assignment]
            ray.wait(calls, num_returns=len(calls), timeout=_ACTOR_CLOSE_TIMEOUT_SECONDS)
        for node in self.nodes.values():
            ray.kill(node.actor)

    def _start_actor(self, node_info: dict[str, Any]) -> Node:
        node_id, resources, config = node_info["NodeID"], node_info["Resources"], self._config
        cpu_count, has_gpu = int(resources["CPU"]), config.device == "cuda" and "GPU" in resources
        has_learner = node_id == ray.get_runtime_context().get_node_id()
        has_gpu &= self._can_share_gpu or not has_learner
        worker_count = config.workers or max(1, cpu_count - 1 - has_learner)  # 1 for inference
        actor = ray.remote(SamplerActor).options(
            num_cpus=min(cpu_count, worker_count + 1),
            num_gpus=int(has_gpu),
            scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False),
        ).remote()  # fmt: skip
        statistics, context = self._supervisor.env_statistics, WorkerContext()
        call = actor.initialize.remote(self._pickled_job, sys.path, has_gpu, statistics)
        name = f"node {node_id[:8]} at {node_info['NodeManagerAddress']}"
        monitor = HeartbeatMonitor(context.heartbeat, config.stall_seconds)
        return Node(node_id, name, worker_count, actor, call, monitor, context)

    def _restart_actor(self, node: Node, cause: str) -> None:
        """The next `poll_nodes` starts a new actor if the node is still in the cluster."""
        self._remove_node(node)
        if node.assignment:
            self.handle_message(node, WorkerFailure(cause, "the sampler"))

    def _exclude_node(self, node: Node, reason: str) -> None:
        """An unhealthy node ends the run only if it is the last one."""
        self._remove_node(node)
        self._excluded_ids.add(node.node_id)
        if not self.nodes:
            raise RunError(f"on {node.name}: {reason}")
        log.warning(
            "Not using %s: %s", node.name, reason.splitlines()[-1], extra={"details": reason}
        )

    def _remove_node(self, node: Node) -> None:
        self.nodes.pop(node.node_id, None)
        self._call_head(partial(ray.kill, node.actor))


def _get_alive_nodes() -> dict[str, dict[str, Any]]:
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU", 0) >= 1]
    return {node["NodeID"]: node for node in nodes}
