"""EnvPool's C++ implementations of Gymnasium envs."""

import warnings
from math import ceil
from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec as GymnasiumSpec

from asyncrl.envs import spaces
from asyncrl.envs.atari.games import get_env_id
from asyncrl.envs.atari.lives import LifeTracker
from asyncrl.envs.seeding import to_int31_seeds
from asyncrl.envs.validation import CONVERSION_ERRORS
from asyncrl.errors import OptionError, make_unknown_name_error, require_extra
from asyncrl.spec import (
    ACTION_MASK,
    FINAL_PREFIX,
    Arrays,
    EnvSpec,
    allocate_arrays,
    encode_batch_done_flags,
)

# The packages whose ids EnvPool reimplements. Another env under such an id is not EnvPool's task.
_ORIGINAL_MODULES = "gymnasium.envs.", "minigrid."


def create_gymnasium_pool(
    spec: EnvSpec, gym_spec: GymnasiumSpec, kwargs: dict[str, Any], env_count: int
) -> EnvPoolVecEnv:
    """Return the equivalent of `gymnasium.make(gym_spec, **kwargs)`, or raise `OptionError`."""
    task, entry_point = gym_spec.id, str(gym_spec.entry_point)
    config = _get_default_config(task)
    if gym_spec.additional_wrappers or not entry_point.startswith(_ORIGINAL_MODULES):
        raise _make_unsupported_error(task, "a custom entry point or additional wrappers")
    # An id's keywords that EnvPool lacks, such as FrozenLake's `map_name`, are part of the task.
    settings = {key: value for key, value in gym_spec.kwargs.items() if key in config}
    if gym_spec.max_episode_steps:
        settings["max_episode_steps"] = gym_spec.max_episode_steps
    if entry_point.startswith("minigrid."):
        # Both the reward and the time limit depend on `max_steps`, and it depends on the layout.
        for key in sorted(kwargs.keys() - {"max_steps"}):
            raise _make_unsupported_error(task, f"{key}={kwargs[key]!r}")
        kwargs = {"max_episode_steps": kwargs["max_steps"]} if kwargs else {}
    return EnvPoolVecEnv(spec, task, settings | kwargs)


def create_atari_pool(spec: EnvSpec, ale_settings: dict[str, Any], env_count: int) -> EnvPoolVecEnv:
    """Return the equivalent of `AleVecEnv(env_count, **ale_settings)`, or raise `OptionError`."""
    settings = dict(ale_settings)
    task, frame_skip = get_env_id(settings.pop("game")), settings.pop("frameskip")
    if isinstance(frame_skip, tuple):
        raise _make_unsupported_error(task, "a random frameskip")
    if not settings.pop("maxpool", True):
        raise _make_unsupported_error(task, "maxpool=False")
    if settings.get("noop_max") == 0:
        settings["noop_max"] = 1  # with 0, EnvPool samples billions of no-ops
    lives = LifeTracker(settings.pop("life_loss", True), settings.pop("life_fire_steps"))
    max_steps = ceil(settings.pop("max_num_frames_per_episode") / frame_skip)
    settings |= {"frame_skip": frame_skip, "max_episode_steps": max_steps}
    return EnvPoolVecEnv(spec, task, settings, lives)


class EnvPoolVecEnv:
    """Creates its pool in `reset`, because EnvPool accepts seeds only at construction."""

    def __init__(
        self,
        spec: EnvSpec,
        task: str,
        settings: dict[str, Any],
        lives: LifeTracker | None = None,
    ) -> None:
        for key in sorted(settings.keys() - _get_default_config(task).keys()):
            raise _make_unsupported_error(task, f"{key}={settings[key]!r}")
        self.spec, self._task, self._settings, self._lives = spec, task, settings, lives
        self._pool: Any = None
        self._validate_spaces()

    def reset(self, seeds: np.ndarray, out: Arrays) -> None:
        self._pool = self._create_pool(to_int31_seeds(seeds))
        observations, info = self._pool.reset()
        if self._lives:
            self._lives.reset(info["lives"])
        self._write_observations(observations, info, out)

    def step(self, actions: Arrays, out: Arrays) -> None:
        env_actions = np.array(spaces.to_env_actions(self.spec.actions, actions))
        if self._lives:
            env_actions = self._lives.override_actions(env_actions)
        observations, out["reward"][:], terminated, truncated, info = self._pool.step(env_actions)
        self._write_observations(observations, info, out)
        if len(done_rows := np.flatnonzero(is_done := terminated | truncated)):
            # Without an explicit reset, EnvPool would use the next step for it.
            observations, reset_info = self._pool.reset(done_rows.astype(np.int32))
            initial = {name: out[name][done_rows] for name in self.spec.observations}
            self._write_observations(observations, reset_info, initial)
            for name, values in initial.items():
                out[FINAL_PREFIX + name][done_rows] = out[name][done_rows]
                out[name][done_rows] = values
            if self._lives:
                info["lives"][done_rows] = reset_info["lives"]
        life_lost = self._lives.update(info["lives"], is_done) if self._lives else False
        out["done_flags"][:] = encode_batch_done_flags(terminated, truncated, life_lost)

    def close(self) -> None:
        self._pool = None

    def _create_pool(self, seeds: list[int]) -> Any:
        import envpool

        with warnings.catch_warnings(action="ignore"):  # it warns of its own spaces' precision
            pool = envpool.make_gymnasium(
                self._task, num_envs=len(seeds), num_threads=1, env_seed=seeds, **self._settings
            )
            pool.action_space, pool.observation_space  # noqa: B018  (cached on first access)
        return pool

    def _validate_spaces(self) -> None:
        """Reset a pool of one env, so that a mismatch is reported before the workers start."""
        try:
            pool = self._create_pool([0])
        except TypeError, ValueError, RuntimeError:
            raise _make_unsupported_error(self._task, f"the values {self._settings}") from None
        if spaces.get_action_leaves(pool.action_space) != self.spec.actions:
            raise _make_unsupported_error(self._task, "this action space")
        observations, info = pool.reset()
        try:
            self._write_observations(observations, info, allocate_arrays(self.spec.step_fields, 1))
        except CONVERSION_ERRORS:
            raise _make_unsupported_error(self._task, "this observation space") from None

    def _write_observations(self, observations: Any, info: dict[str, Any], out: Arrays) -> None:
        for name, leaf in self.spec.observations.items():
            if name == ACTION_MASK and not leaf.path:
                values = info[spaces.MASK_KEY]
            elif leaf.path and isinstance(observations, np.ndarray):
                values = observations[:, *leaf.path]  # EnvPool returns a Tuple as an array
            else:
                values = spaces.select_leaf(leaf, [observations])[0]
            spaces.write_leaf(leaf, values, out[name])


def _get_default_config(task: str) -> dict[str, Any]:
    require_extra("--backend envpool", "envpool", "envpool")
    import envpool

    if task not in envpool.list_all_envs():
        raise make_unknown_name_error("EnvPool task", task, envpool.list_all_envs())
    return envpool.make_spec(task).config._asdict()


def _make_unsupported_error(task: str, feature: str) -> OptionError:
    return OptionError(f"EnvPool's {task} does not support {feature}; use --backend gymnasium")
