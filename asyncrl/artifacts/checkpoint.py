"""Checkpoints, which contain tensors and built-in types and never pickled code."""

import io
import zipfile
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from asyncrl.artifacts.migrations import migrate_checkpoint
from asyncrl.config import Config, Options
from asyncrl.envs.callables import EnvDescription
from asyncrl.errors import OptionError, RunError, make_unknown_name_error
from asyncrl.learner.factory import get_algorithm_class
from asyncrl.learner.legacy_names import reject_legacy_names
from asyncrl.learner.multi_agent import get_team_config, get_team_weights
from asyncrl.learner.pbt import get_member_config
from asyncrl.models.actor_critic import remove_critic_weights
from asyncrl.protocols import Actor, LearnerState
from asyncrl.spec import EnvSpec, EnvStatistics
from asyncrl.utils.files import write_atomically
from asyncrl.utils.torch_private import tree_leaves

FORMAT_VERSION = 2


class CorruptCheckpointError(RunError):
    pass


@dataclass(frozen=True)
class Checkpoint:
    config: Config
    auto_resolved_options: Options  # selected for the machine, not by the user
    spec: EnvSpec
    learner: LearnerState
    # These three are totals over all training sessions of the run.
    seconds: float = 0.0
    restarts: int = 0
    cost: dict[str, Any] = field(default_factory=dict)
    env_statistics: EnvStatistics = field(default_factory=dict)
    env_description: EnvDescription = field(default_factory=dict)
    source_format: int = FORMAT_VERSION  # of the file that it was loaded from

    @property
    def steps(self) -> int:
        return self.learner["steps"]

    def save(self, path: Path) -> None:
        tensors = [leaf for leaf in tree_leaves(self.learner) if isinstance(leaf, Tensor)]
        if not all(tensor.isfinite().all() for tensor in tensors):
            raise RunError(f"the weights are not finite at step {self.steps:,}; try a lower --lr")
        dataclasses = {"config": asdict(self.config), "spec": asdict(self.spec)}
        contents = io.BytesIO()
        torch.save({"format": FORMAT_VERSION, **vars(self), **dataclasses}, contents)
        contents.seek(0)
        if names := torch.serialization.get_unsafe_globals_in_checkpoint(contents):
            raise RunError(
                f"the state_dict of {self.config.algo} may contain only tensors and built-in "
                f"types, because a checkpoint with {', '.join(sorted(names))} cannot be loaded"
            )
        write_atomically(path, contents.getvalue())

    @classmethod
    def load(cls, path: Path) -> Checkpoint:
        try:
            with zipfile.ZipFile(path) as archive:  # torch does not verify the checksums
                if archive.testzip():
                    raise zipfile.BadZipFile
            data = torch.load(path, map_location="cpu", weights_only=True)
            version = data.pop("format")
        except Exception as error:  # torch raises many exception types for a corrupt archive
            raise CorruptCheckpointError(f"{path} is corrupt ({type(error).__name__})") from error
        if version > FORMAT_VERSION:
            raise RunError(f"{path} has format {version}, from a newer asyncrl; upgrade to open it")
        data = migrate_checkpoint(data, version) | {"source_format": version}
        data |= {"config": Config(**data["config"]), "spec": EnvSpec.from_dict(data["spec"])}
        return cls(**data)


def select_member(checkpoint: Checkpoint, member: int | None = None) -> Checkpoint:
    """Return a single-policy checkpoint with only the weights of `member`, by default the best."""
    config, state = checkpoint.config, checkpoint.learner
    if config.policies == 1:
        if member is not None:
            raise OptionError("--member needs a run with --policies")
        return _replace_weights(checkpoint, state["model"])
    if member is not None and not 0 <= member < config.policies:
        raise OptionError(f"--member must be from 0 to {config.policies - 1}, not {member}")
    member_state = state["members"][state["best_member"] if member is None else member]
    checkpoint = replace(checkpoint, config=get_member_config(config, member_state["factors"]))
    return _replace_weights(checkpoint, member_state["model"])


def select_team(checkpoint: Checkpoint, name: str | None = None) -> Checkpoint:
    """Return a single-agent checkpoint with the policy of the team `name`."""
    names = [team.name for team in checkpoint.spec.teams]
    if not names:
        if name is not None:
            raise OptionError("--team needs a run on a multi-agent env")
        return checkpoint
    if name is None and len(names) > 1:
        raise OptionError(f"this run has several policies; specify --team {' or '.join(names)}")
    if name not in (None, *names):
        raise make_unknown_name_error("team", str(name), names)
    team = checkpoint.spec.teams[index := names.index(name or names[0])]
    config, spec = get_team_config(checkpoint.config, team), team.spec
    weights = get_team_weights(checkpoint.learner["model"], index)
    if config.critic == "central":  # inference needs neither the critic nor the global state
        config, spec = replace(config, critic="shared"), spec.without_global_state()
        weights = remove_critic_weights(weights)
    return _replace_weights(replace(checkpoint, config=config, spec=spec), weights)


def restore_actor(checkpoint: Checkpoint, device: Any = "cpu") -> Actor:
    """Create the fp32 actor of a single-member `checkpoint`, without any self-play opponents."""
    spec, weights = checkpoint.spec, checkpoint.learner["model"]
    config = replace(checkpoint.config, device=device, precision="fp32", self_play=0)
    with torch.random.fork_rng(devices=[]):
        actor = get_algorithm_class(config, spec).make_actor(config, spec)
    reject_legacy_names(actor, "Actor")
    if checkpoint.config.self_play:
        weights = {name: weights[name] for name in actor.model.state_dict()}
    actor.model.load_state_dict(weights)
    return actor


def _replace_weights(checkpoint: Checkpoint, weights: dict[str, Tensor]) -> Checkpoint:
    state = LearnerState(steps=checkpoint.steps, episodes=0, recent_returns=[], model=weights)
    return replace(checkpoint, learner=state)
