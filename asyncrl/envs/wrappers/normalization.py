"""Gymnasium's `NormalizeObservation` and `NormalizeReward`, in their single and vector forms."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, VectorWrapper
from gymnasium.wrappers import NormalizeObservation, NormalizeReward, vector

from asyncrl.envs.wrappers.layers import get_layer_stacks, get_layers, has_sub_env_attribute
from asyncrl.errors import OptionError
from asyncrl.spec import EnvStatistics

# The wrappers' attributes that contain a `RunningMeanStd`.
_OBSERVATION_ATTRIBUTE, _REWARD_ATTRIBUTE = "obs_rms", "return_rms"
_WRAPPER_CLASSES = {
    _OBSERVATION_ATTRIBUTE: (NormalizeObservation, vector.NormalizeObservation),
    _REWARD_ATTRIBUTE: (NormalizeReward, vector.NormalizeReward),
}


class WrapperStatistics:
    """Makes corresponding wrappers of `envs` share one `RunningMeanStd`, to save and restore it.

    Statistics are keyed by the attribute and the wrapper's index in its env, as in `obs_rms.0`.
    """

    def __init__(self, envs: Sequence[Any]) -> None:
        self._wrappers: dict[str, list[Any]] = defaultdict(list)
        self._moments: dict[str, Any] = {}
        for layers in (layers for env in envs for layers in get_layer_stacks(env)):
            for attribute in _WRAPPER_CLASSES:
                for index, wrapper in enumerate(_select_wrappers(layers, attribute)):
                    key = f"{attribute}.{index}"
                    self._wrappers[key].append(wrapper)
                    moments = self._moments.setdefault(key, getattr(wrapper, attribute))
                    setattr(wrapper, attribute, moments)

    @property
    def is_empty(self) -> bool:
        return not self._moments

    def to_dict(self) -> EnvStatistics:
        return {
            key: {name: np.asarray(getattr(x, name)).tolist() for name in ("mean", "var", "count")}
            for key, x in self._moments.items()
        }

    def restore(self, statistics: EnvStatistics) -> None:
        for key in statistics.keys() & self._moments.keys():
            moments, saved = self._moments[key], statistics[key]
            moments.mean, moments.var = np.array(saved["mean"]), np.array(saved["var"])
            moments.count = saved["count"]

    def freeze(self, statistics: EnvStatistics) -> None:
        """Restore `statistics`, and stop updating them. Wrappers without an entry still update.

        Raises:
            OptionError: If the envs lack a `NormalizeObservation` that `statistics` has.
        """
        if has_observation_statistics(statistics.keys() - self._moments.keys()):
            raise OptionError(
                "this run was trained with a NormalizeObservation wrapper, which the env lacks"
            )
        self.restore(statistics)
        for key in statistics:
            for wrapper in self._wrappers.get(key, ()):
                wrapper.update_running_mean = False


class RawRewards:
    """Records the rewards that enter the innermost `NormalizeReward` of `env_count` envs.

    `envs` are single or vector envs.
    """

    def __init__(self, envs: Sequence[Any], env_count: int) -> None:
        self._totals = np.zeros(env_count)
        innermost_wrappers = {
            id(wrapper): wrapper
            for env in envs
            for layers in get_layer_stacks(env)
            for wrapper in _select_wrappers(layers, _REWARD_ATTRIBUTE)[-1:]
        }
        wrappers = list(innermost_wrappers.values())
        for index, wrapper in enumerate(wrappers):
            is_vector = isinstance(wrapper, VectorWrapper)
            recorder = _VectorRewardRecorder if is_vector else _SingleRewardRecorder
            wrapper.env = recorder(wrapper.env)
            wrapper.env.totals = self._totals.reshape(len(wrappers), -1)[index]

    def pop(self) -> np.ndarray:
        """Return the [env_count] sums since the previous call; an outer wrapper may skip frames."""
        totals = self._totals.copy()
        self._totals[:] = 0
        return totals


class _RewardRecorder:
    env: Any
    totals: np.ndarray

    def step(self, action: Any, /) -> Any:
        result = self.env.step(action)
        self.totals += result[1]
        return result


class _SingleRewardRecorder(_RewardRecorder, gymnasium.Wrapper):
    pass


class _VectorRewardRecorder(_RewardRecorder, VectorWrapper):
    pass


def has_reward_normalization(env: Any) -> bool:
    return bool(_select_wrappers(get_layer_stacks(env)[0], _REWARD_ATTRIBUTE))


def has_observation_statistics(keys: Iterable[str]) -> bool:
    return any(key.startswith(_OBSERVATION_ATTRIBUTE) for key in keys)


def reject_subprocess_wrappers(name: str, env: Any) -> None:
    """Raise `OptionError` if the vector env `env` has normalizing wrappers in other processes."""
    for layer in get_layers(env):
        for attribute, (cls, _) in _WRAPPER_CLASSES.items():
            if isinstance(layer, AsyncVectorEnv) and has_sub_env_attribute(layer, attribute):
                raise OptionError(
                    f"{name}: the statistics of {cls.__name__} inside an AsyncVectorEnv cannot be "
                    "saved; return a single env or a SyncVectorEnv"
                )


def _select_wrappers(layers: list[Any], attribute: str) -> list[Any]:
    return [layer for layer in layers if isinstance(layer, _WRAPPER_CLASSES[attribute])]
