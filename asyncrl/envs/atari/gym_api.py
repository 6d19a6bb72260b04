"""Gymnasium envs with the interfaces of ale-py's `AtariEnv` and `AtariVectorEnv`."""

from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode

from asyncrl.envs.atari import palette, settings
from asyncrl.envs.atari.settings import RAW_SHAPES, Autoreset, parse_settings
from asyncrl.envs.atari.simulator import make_simulator
from asyncrl.envs.kernels.batch import KernelEnvBatch
from asyncrl.envs.kernels.gym_api import KernelVectorEnv, VectorSeed, parse_autoreset_mode
from asyncrl.envs.kernels.simulator import Simulator
from asyncrl.errors import OptionError, make_unknown_name_error
from asyncrl.spec import DONE, TERMINATED, TRUNCATED

_INFO_KEYS = "lives", "episode_frame_number", "frame_number"
_UNSUPPORTED_KEYWORDS = "mode", "difficulty", "continuous", "sound_obs", "batch_size"
_IGNORED_KEYWORDS = "continuous_action_threshold", "num_threads", "thread_affinity_offset"


class AtariEnv(gymnasium.Env):
    """One console on the CPU, with the keyword arguments of `ALE/Pong-v5`."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 30}  # noqa: RUF012

    def __init__(
        self,
        obs_type: str = "rgb",
        max_num_frames_per_episode: int | None = None,
        render_mode: str | None = None,
        **kwargs: Any,
    ) -> None:
        if str(obs_type) not in RAW_SHAPES:
            raise make_unknown_name_error("obs_type", str(obs_type), RAW_SHAPES)
        if render_mode not in (None, "rgb_array"):
            raise make_unknown_name_error("render mode", str(render_mode), ["rgb_array"])
        self._settings = parse_settings(
            _filter_kwargs(kwargs),
            settings.SINGLE_ENV_KEYWORDS,
            obs_type=obs_type,
            max_num_frames_per_episode=max_num_frames_per_episode or settings.MAX_EPISODE_FRAMES,
            autoreset=Autoreset.DISABLED,
            is_single_env=True,
            noop_max=0,
            use_fire_reset=False,
        )
        self._frameskip = self._settings.frameskip  # read by `AtariPreprocessing`
        self._batch = KernelEnvBatch(make_simulator(self._settings), 1, "cpu", None)
        self.observation_space = self._batch.observation_space
        self.action_space = self._batch.action_space
        self.render_mode = render_mode
        self.ale = _AleInterface(self._batch)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        return self._batch.reset(self.np_random, seed is not None)[0], self._get_info()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observations, _, rewards, _ = self._batch.step(np.asarray(action)[None])
        (done_flags,) = self._batch.envs.get_state_field("gym_done_flags")
        terminated, truncated = bool(done_flags & TERMINATED), bool(done_flags & TRUNCATED)
        return observations[0], float(rewards[0]), terminated, truncated, self._get_info()

    def render(self) -> Any:
        return self.ale.getScreenRGB() if self.render_mode else None

    def get_action_meanings(self) -> list[str]:
        return self._settings.actions

    def _get_info(self) -> dict[str, Any]:
        return {key: self._batch.envs.get_state_field(key).item() for key in _INFO_KEYS}


class AtariVectorEnv(KernelVectorEnv):
    """A batch of consoles with ale-py's keyword arguments. On CUDA it returns torch tensors."""

    def __init__(
        self,
        num_envs: int = 1,
        device: str = "cpu",
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        render_mode: str | None = None,
        **kwargs: Any,
    ) -> None:
        mode = parse_autoreset_mode(autoreset_mode)
        defaults = {"reward_clipping": True, "cached_resets": str(device) == "cuda"}
        kwargs = defaults | _filter_kwargs(kwargs)
        valid_keys = [*settings.VECTOR_ENV_KEYWORDS, "obs_type", "cached_resets"]
        self._settings = parse_settings(kwargs, valid_keys, autoreset=Autoreset[mode.name])
        # The emulator implements the mode itself, so that `info` describes the final frame.
        simulator = partial(_make_vector_simulator, self._settings)
        super().__init__(simulator, num_envs, device, render_mode, AutoresetMode.SAME_STEP)
        self.metadata = self.metadata | {"autoreset_mode": mode}

    def reset(
        self, *, seed: VectorSeed = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        return super().reset(seed=seed, options=options)[0], self._get_info()

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        observations, final_observations, rewards, done_flags = self._batch.step(actions)
        info = self._get_info()
        if self._settings.autoreset == Autoreset.SAME_STEP:
            info |= self._build_final_info(final_observations, done_flags & DONE != 0)
        gym_flags = self._batch.envs.get_state_field("gym_done_flags")
        return observations, rewards, gym_flags & TERMINATED != 0, gym_flags & TRUNCATED != 0, info

    def _get_info(self) -> dict[str, Any]:
        return {key: self._batch.envs.get_state_field(key) for key in _INFO_KEYS}


class _AleInterface:
    """The subset of `ale_py.ALEInterface` that the standard Atari wrappers call."""

    def __init__(self, batch: KernelEnvBatch) -> None:
        self._batch = batch

    @property
    def _state(self) -> np.void:
        """A view, which is not stored because a copy of the env would detach it."""
        return self._batch.envs.states[0]

    def lives(self) -> int:
        return int(self._state["lives"])

    def getRAM(self) -> np.ndarray:  # noqa: N802
        return self._state["console"]["ram"].copy()

    def getScreenRGB(self, out: np.ndarray | None = None) -> np.ndarray:  # noqa: N802
        return palette.RGB.take(self._get_palette_indices(), axis=0, out=out)

    def getScreenGrayscale(self, out: np.ndarray | None = None) -> np.ndarray:  # noqa: N802
        return palette.GRAY.take(self._get_palette_indices(), out=out)

    def _get_palette_indices(self) -> np.ndarray:
        console = self._state["console"]
        return console["frame_buffers"][console["front_index"]].view(np.uint8)


def _make_vector_simulator(options: settings.Settings) -> Simulator:
    draw_frame = None if options.obs_type == "ram" else partial(_draw_frame, options.obs_type)
    return replace(make_simulator(options), draw_frame=draw_frame)


def _draw_frame(obs_type: str, observation: np.ndarray) -> np.ndarray:
    """Return the newest frame of `observation` as RGB."""
    frame = observation[-1] if obs_type == settings.STACK else observation
    return frame.copy() if frame.ndim == 3 else np.stack([frame] * 3, axis=-1)


def _filter_kwargs(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Drop the ale-py keywords that have no effect. An unsupported keyword must be None or zero."""
    for key in filter(kwargs.get, _UNSUPPORTED_KEYWORDS):
        raise OptionError(f"the emulator does not support {key}={kwargs[key]!r}; use ale-py")
    dropped_keys = _UNSUPPORTED_KEYWORDS + _IGNORED_KEYWORDS
    return {key: value for key, value in kwargs.items() if key not in dropped_keys}
