"""The Python API of `asyncrl export`: writes a greedy policy and its preprocessing as ONNX."""

import json
import logging
import warnings
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor, nn

from asyncrl.artifacts.checkpoint import Checkpoint, restore_actor, select_team
from asyncrl.artifacts.trust import require_trusted_env
from asyncrl.envs import spaces
from asyncrl.envs.factory import make_original_env, resolve_env
from asyncrl.envs.resolved_env import ResolvedEnv
from asyncrl.envs.wrappers.layers import is_vector_env
from asyncrl.envs.wrappers.normalization import has_observation_statistics
from asyncrl.errors import OptionError, RunError, require_extra
from asyncrl.evaluation.agent import load_checkpoint
from asyncrl.evaluation.atari_actor import AtariActor, get_action_repeat
from asyncrl.evaluation.evaluator import resolve_checkpoint_env
from asyncrl.protocols import Actor
from asyncrl.spec import ACTION_MASK, Field, Schema, allocate_arrays
from asyncrl.utils.files import atomic_write, validate_output_path
from asyncrl.utils.tensors import as_tensors
from asyncrl.utils.torch_setup import configure_torch, preserve_torch_state

_OPSET_VERSION = 18
_TRACE_BATCH_SIZE = 2  # torch would specialize a size of 1 as a constant

log = logging.getLogger("asyncrl")


@preserve_torch_state()
def export(
    run_dir: str | Path,
    out: str | Path,
    *,
    checkpoint: str = "latest",
    stacked: bool = False,
    member: int | None = None,
    team: str | None = None,
    frameskip: int | None = None,
    trust_code: bool = False,
    env: str | Callable[..., Any] | None = None,
) -> tuple[Schema, Schema]:
    """Write the greedy policy in `run_dir` to the ONNX file `out`.

    The parameters are the flags of `asyncrl export`. In addition, `env` replaces the run's env if
    that cannot be imported.

    Returns:
        The shapes and dtypes of the inputs and of the outputs, without the batch dimension.
    """
    for module in ("onnx", "onnxscript", "onnxruntime"):
        require_extra("export", module, "export")
    out = validate_output_path(out, [".onnx"])
    configure_torch(1, 0, "fp32")
    loaded = load_checkpoint(run_dir, checkpoint, member, trust_code)
    if not trust_code:
        require_trusted_env(loaded, run_dir, env)
    team_checkpoint = select_team(loaded, team)
    if stacked and not team_checkpoint.spec.atari:
        raise OptionError("--stacked is only for Atari")
    if stacked and frameskip is not None:
        raise OptionError("--frameskip is for screens, so it cannot be combined with --stacked")
    action_repeat = get_action_repeat(team_checkpoint, frameskip)
    schema = _get_observation_schema(loaded, team, env, stacked)
    actor: Any = restore_actor(team_checkpoint)
    if team_checkpoint.spec.atari:
        screen_shape = None if stacked else schema["obs"].shape
        actor = AtariActor(team_checkpoint, actor, screen_shape, action_repeat)
    policy = ExportedPolicy(team_checkpoint, actor, schema)
    if loaded.config.algo == "muzero":
        log.warning("The file contains the policy network without MCTS, so returns may be lower")
    program = _trace_policy(policy.eval())
    program.model.metadata_props.update(env=loaded.config.env, steps=str(loaded.steps))
    if has_observation_statistics(loaded.env_statistics):
        program.model.metadata_props["env_statistics"] = json.dumps(loaded.env_statistics)
        log.warning(
            "The input is the wrapped env's observation: normalize it with the env_statistics in "
            "the file's metadata"
        )
    with atomic_write(out) as temporary_path:
        program.save(temporary_path, external_data=False)
        return policy.input_schema, _validate_onnx_file(temporary_path, policy)


class ExportedPolicy(nn.Module):
    """An actor with its observation preprocessing and action scaling, as one traceable module."""

    def __init__(
        self, checkpoint: Checkpoint, actor: Actor | AtariActor, observation_schema: Schema
    ) -> None:
        super().__init__()
        self._spec, self._actor = checkpoint.spec, actor
        self.model = actor.model  # registers the parameters
        self.input_schema, self.output_names = dict(observation_schema), list(self._spec.actions)
        if checkpoint.config.previous_reward:
            self.input_schema["reward"] = Field((), "float32")
        if actor.state_size:
            self.input_schema["state"] = Field((actor.state_size,), "float32")
            self.output_names.append("next_state")

    def forward(self, values: list[Tensor]) -> list[Tensor]:
        """Map [B, ...] `values` in `input_schema` order to the [B, ...] `output_names`.

        The actions are greedy members of the env's action space. A zero state starts an episode.
        """
        inputs, spec = dict(zip(self.input_schema, values, strict=True)), self._spec
        zeros = torch.zeros(values[0].shape[0])
        step = {"reward": inputs.get("reward", zeros), "done_flags": zeros.to(torch.uint8)}
        step["state"] = inputs.get("state", zeros[:, None][:, :0])
        for name, leaf in spec.observations.items():
            if isinstance(self._actor, AtariActor) and self._actor.screen_stack:
                step[name] = inputs[name]
            elif name == ACTION_MASK:
                step[name] = spaces.expand_mask(spec.actions, inputs[name].bool())
            else:
                step[name] = spaces.to_stored_layout(leaf, inputs[name])
        records, state = self._actor.act(step, greedy=True)
        actions = [spaces.to_env_action_values(v, records[k]) for k, v in spec.actions.items()]
        return [*actions, state] if self._actor.state_size else actions


def _get_observation_schema(
    checkpoint: Checkpoint, team: str | None, env: str | Callable[..., Any] | None, stacked: bool
) -> Schema:
    """Return each observation leaf's shape and dtype as the original env produces it."""
    spec, config = select_team(checkpoint, team).spec, checkpoint.config
    if spec.atari:
        atari_env = resolve_env(env or config.env, config.env_kwargs)  # also registers a custom id
        if not stacked:
            return {"obs": Field(_get_observation_space(atari_env).shape or (), "uint8")}
    leaves = spec.observations
    schema = {name: Field(v.env_shape or v.shape, v.dtype) for name, v in leaves.items()}
    if ACTION_MASK in schema:
        schema[ACTION_MASK] = Field((spaces.count_mask_entries(spec.actions),), "int8")
    if spec.atari:
        return schema
    try:  # a checkpoint records only the storage dtypes
        resolved_env = resolve_checkpoint_env(checkpoint, env)
    except OptionError:
        log.warning("%s is unavailable, so the inputs have their stored dtypes", config.env)
        return schema
    subspaces = dict(spaces.iterate_leaves(_get_observation_space(resolved_env, team)))
    for name, leaf in leaves.items():
        # A mask that is nested, or in `info`, has no subspace of its own.
        has_subspace = leaf.path in subspaces and (name != ACTION_MASK or leaf.path)
        if has_subspace and leaf.dtype != "float64":  # the space may understate the precision
            schema[name] = Field(schema[name].shape, np.dtype(subspaces[leaf.path].dtype).name)
    return schema


def _get_observation_space(resolved_env: ResolvedEnv, team: str | None = None) -> gymnasium.Space:
    with closing(make_original_env(resolved_env.make_original)) as env:
        if teams := resolved_env.spec.teams:
            agent_name = next(t.agents[0] for t in teams if team in (None, t.name))
            agent = next(agent for agent in env.possible_agents if str(agent) == agent_name)
            return env.observation_space(agent)
        return env.single_observation_space if is_vector_env(env) else env.observation_space


def _trace_policy(policy: ExportedPolicy) -> Any:
    """Return the `ONNXProgram` of `policy`, with a dynamic batch size."""
    inputs = list(as_tensors(allocate_arrays(policy.input_schema, _TRACE_BATCH_SIZE)).values())
    dynamic_shapes = ([{0: torch.export.Dim("batch")}] * len(inputs),)
    previous_log_level = logging.root.manager.disable
    logging.disable(logging.ERROR)  # the exporter warns about its internals and optional packages
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            # Given a module, `torch.onnx.export` would silently fall back to a static batch size.
            graph = torch.export.export(policy, (inputs,), dynamic_shapes=dynamic_shapes)
            return torch.onnx.export(
                graph, input_names=list(policy.input_schema), output_names=policy.output_names,
                dynamic_shapes=dynamic_shapes, opset_version=_OPSET_VERSION, verbose=False,
            )  # fmt: skip
    except Exception as error:  # an untraceable custom module can raise any exception type
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise RunError(f"this network cannot be exported: {reason}") from error
    finally:
        logging.disable(previous_log_level)


def _validate_onnx_file(path: Path, policy: ExportedPolicy) -> Schema:
    """Run the file at a batch size other than the traced one, and return its output schema."""
    import onnxruntime

    try:
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        inputs = allocate_arrays(policy.input_schema, _TRACE_BATCH_SIZE + 1)
        outputs = zip(policy.output_names, session.run(policy.output_names, inputs), strict=True)
    except Exception as error:  # onnxruntime's exceptions have no common base class
        raise RunError(f"onnxruntime cannot run this network: {error}") from error
    return {name: Field(output.shape[1:], output.dtype.name) for name, output in outputs}
