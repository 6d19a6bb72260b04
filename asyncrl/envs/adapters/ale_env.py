"""Atari on ale-py, with the standard preprocessing."""

from statistics import mean
from typing import Any

import numpy as np
from ale_py.vector_env import AtariVectorEnv
from gymnasium.vector import AutoresetMode

from asyncrl.envs import spaces
from asyncrl.envs.adapters.ale_sequential import SEQUENTIAL_KEYWORDS, SequentialAtariEnv
from asyncrl.envs.atari.lives import LifeTracker
from asyncrl.envs.atari.state import HEIGHT, WIDTH
from asyncrl.envs.seeding import to_int31_seeds
from asyncrl.spec import Arrays, EnvSpec, encode_batch_done_flags

_VECTOR_ENV_SETTINGS: dict[str, Any] = {
    "num_threads": 1,  # rollout workers provide the parallelism
    "autoreset_mode": AutoresetMode.SAME_STEP,
    "reward_clipping": False,  # episode returns are unclipped; the learner clips
}
_SCREEN_SETTINGS = {"img_height": HEIGHT, "img_width": WIDTH, "grayscale": False, "stack_num": 1}


class AleVecEnv:
    """`settings` are a result of `resolve_ale_settings`.

    Attributes:
        screens: With `render`, the [B, 210, 160, 3] color screens of the last reset or step, before
            any autoreset. They come from replica consoles that receive the same seeds and actions.
    """

    screens: np.ndarray

    def __init__(
        self,
        env_count: int,
        /,
        life_loss: bool = True,
        life_fire_steps: int = 0,
        render: bool = False,
        **settings: Any,
    ) -> None:
        self._env = _create_vector_env(env_count, settings)
        self._replica = render and _create_vector_env(env_count, settings | _SCREEN_SETTINGS)
        self._lives = LifeTracker(life_loss, life_fire_steps)
        self._leaf = spaces.make_box_leaf(self._env.single_observation_space)
        actions = spaces.get_action_leaves(self._env.single_action_space)
        frameskip = settings["frameskip"]
        frames_per_step = mean(range(*frameskip)) if isinstance(frameskip, tuple) else frameskip
        self.spec = EnvSpec({"obs": self._leaf}, actions, round(frames_per_step), atari=True)

    def reset(self, seeds: np.ndarray, out: Arrays) -> None:
        env_seeds = np.array(to_int31_seeds(seeds))
        stacks, info = self._env.reset(seed=env_seeds)
        self._lives.reset(info["lives"])
        spaces.write_leaf(self._leaf, stacks, out["obs"])
        if self._replica:
            self.screens = self._replica.reset(seed=env_seeds)[0][:, 0]

    def step(self, actions: Arrays, out: Arrays) -> None:
        env_actions = self._lives.override_actions(actions["action"])
        stacks, out["reward"][:], terminated, truncated, info = self._env.step(env_actions)
        life_lost = self._lives.update(info["lives"], terminated | truncated)
        out["done_flags"][:] = encode_batch_done_flags(terminated, truncated, life_lost)
        if truncated.any():
            spaces.write_leaf(self._leaf, info["final_obs"], out["final_obs"])
        spaces.write_leaf(self._leaf, stacks, out["obs"])
        if self._replica:
            stacks, *_, info = self._replica.step(env_actions)
            for row in np.flatnonzero(terminated | truncated):
                stacks[row] = info["final_obs"][row]
            self.screens = stacks[:, 0]

    def close(self) -> None:
        self._env.close()
        if self._replica:
            self._replica.close()


def _create_vector_env(env_count: int, settings: dict[str, Any]) -> Any:
    if isinstance(settings["frameskip"], tuple) or settings.keys() & SEQUENTIAL_KEYWORDS:
        return SequentialAtariEnv(env_count, **settings)
    return AtariVectorEnv(num_envs=env_count, **settings, **_VECTOR_ENV_SETTINGS)
