"""`AtariVectorEnv`'s preprocessing for the settings that only ale-py's single env has."""

from typing import Any

import numpy as np
from ale_py import Action, AtariEnv
from gymnasium.spaces import Box

from asyncrl.envs.atari.palette import compute_area_weights
from asyncrl.parallel.heartbeat import worker_context

SEQUENTIAL_KEYWORDS = "mode", "difficulty", "max_episode_steps"


class SequentialAtariEnv:
    """The subset of `AtariVectorEnv` that `AleVecEnv` uses, with same-step autoreset."""

    def __init__(self, num_envs: int, **settings: Any) -> None:
        self._envs = []
        for _ in range(num_envs):
            self._envs.append(_PreprocessedEnv(**settings))
            worker_context.get().send_heartbeat()  # loading a ROM emulates about 200 frames
        self.single_observation_space = Box(0, 255, self._envs[0].stack.shape, np.uint8)
        self.single_action_space = self._envs[0].env.action_space

    def reset(self, seed: np.ndarray) -> tuple[np.ndarray, dict[str, Any]]:
        for env, env_seed in zip(self._envs, seed.tolist(), strict=True):
            env.reset(env_seed)
            worker_context.get().send_heartbeat()
        return self._get_stacks(), self._get_info()

    def step(self, actions: np.ndarray) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        results = [env.step(action) for env, action in zip(self._envs, actions, strict=True)]
        rewards, terminated, truncated = map(np.array, zip(*results, strict=True))
        stacks = final_stacks = self._get_stacks()
        if len(done_rows := np.flatnonzero(terminated | truncated)):
            for row in done_rows:
                self._envs[row].reset()
            stacks = self._get_stacks()
        info = self._get_info() | {"final_obs": final_stacks}
        return stacks, rewards, terminated, truncated, info

    def close(self) -> None:
        self._envs.clear()

    def _get_stacks(self) -> np.ndarray:
        return np.stack([env.stack for env in self._envs])

    def _get_info(self) -> dict[str, Any]:
        return {"lives": np.array([env.env.ale.lives() for env in self._envs])}


class _PreprocessedEnv:
    """One console. A `frameskip` of `(low, high)` is sampled per step, excluding `high`."""

    def __init__(
        self,
        frameskip: int | tuple[int, int],
        max_episode_steps: int | None = None,
        img_height: int = 84,
        img_width: int = 84,
        grayscale: bool = True,
        stack_num: int = 4,
        maxpool: bool = True,
        noop_max: int = 30,
        use_fire_reset: bool = True,
        **settings: Any,
    ) -> None:
        self.env = AtariEnv(frameskip=frameskip, obs_type="ram", **settings)
        ale = self.env.ale
        self._actions = [getattr(Action, name) for name in self.env.get_action_meanings()]
        self._skip_range = (frameskip, frameskip + 1) if isinstance(frameskip, int) else frameskip
        self._max_steps, self._maxpool, self._noop_max = max_episode_steps, maxpool, noop_max
        self._fires_on_reset = use_fire_reset and Action.FIRE in self._actions
        self._get_screen = ale.getScreenGrayscale if grayscale else ale.getScreenRGB
        height, width = ale.getScreenDims()
        self._row_weights = compute_area_weights(img_height, height).astype(np.float32)
        self._column_weights = compute_area_weights(img_width, width).astype(np.float32)
        color_shape = () if grayscale else (3,)
        self.stack = np.zeros((stack_num, img_height, img_width, *color_shape), np.uint8)

    def reset(self, seed: int | None = None) -> None:
        ale = self.env.ale
        self.env.reset(seed=seed)
        noop_count = self.env.np_random.integers(max(self._noop_max, 1))
        for frame in range(max(noop_count, self._fires_on_reset)):
            ale.act(Action.FIRE if self._fires_on_reset and frame == 0 else Action.NOOP)
            if ale.game_over():
                ale.reset_game()
        self._step_count = self.stack[:] = 0
        self._push_frame(self._get_screen())

    def step(self, action: int) -> tuple[float, bool, bool]:
        ale, reward, previous_screen = self.env.ale, 0.0, None
        frame_count = self.env.np_random.integers(*self._skip_range)
        for frame in range(frame_count):
            if self._maxpool and 0 < frame == frame_count - 1:
                previous_screen = self._get_screen()
            reward += ale.act(self._actions[action])
        screen = self._get_screen()
        self._push_frame(screen if previous_screen is None else np.maximum(screen, previous_screen))
        self._step_count += 1
        terminated = ale.game_over(with_truncation=False)
        truncated = ale.game_truncated() or self._step_count == self._max_steps
        return reward, terminated, truncated and not terminated

    def _push_frame(self, screen: np.ndarray) -> None:
        resized = self._column_weights @ screen.T.astype(np.float32) @ self._row_weights.T
        self.stack[:-1] = self.stack[1:]
        self.stack[-1] = resized.T.round()
