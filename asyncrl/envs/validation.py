"""The base of the adapters of users' envs, which reports the outputs that violate their spec."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from asyncrl.envs import spaces
from asyncrl.envs.info_stats import InfoAggregator
from asyncrl.envs.wrappers.action_masks import add_mask_to_info
from asyncrl.envs.wrappers.normalization import RawRewards, WrapperStatistics
from asyncrl.errors import OptionError, RunError
from asyncrl.parallel.heartbeat import EnvStatisticsUpdate, worker_context
from asyncrl.spec import RAW_REWARD, Arrays, EnvSpec, EnvStatistics, Leaf
from asyncrl.utils.arrays import get_device, to_array

CONVERSION_ERRORS = (ValueError, LookupError, TypeError)
MASK_MISSING_AT_RESET = "is in info after a step but not after reset; return it from reset too"
REWARD_LEAF = Leaf("numbers", (), "float32")

_STATISTICS_INTERVAL_STEPS = 64  # not seconds, so that equal seeds give equal checkpoints


class ValidatingAdapter:
    """The base of the `VecEnv`s over users' envs. It owns `env_count` results of `make_env`.

    An adapter sends a heartbeat after each call of an env, so that many slow envs do not time out.
    Its errors name the env, the step and the field.
    """

    _excluded_info_keys: tuple[str, ...] = (spaces.MASK_KEY,)

    def __init__(
        self, name: str, make_env: Callable, spec: EnvSpec, env_count: int, shard_size: int = 1
    ) -> None:
        """`shard_size` is the `num_envs` of vector envs."""
        self.spec, self._name, self._step_count = spec, name, 0
        self._context = worker_context.get()
        self._info_aggregator = InfoAggregator(self._excluded_info_keys)
        self._envs = []
        for _ in range(env_count):
            self._envs.append(add_mask_to_info(make_env(), spec))
            self._context.send_heartbeat()
        require_distinct_envs(name, self._envs)
        self._statistics = WrapperStatistics(self._envs)
        self._statistics.restore(self._context.env_statistics or {})
        self._reports_statistics = not self._statistics.is_empty
        self._raw_rewards = RawRewards(self._envs, env_count * shard_size)

    def freeze_statistics(self, statistics: EnvStatistics) -> None:
        """Load `statistics` into the envs' normalizing wrappers, for evaluation."""
        self._statistics.freeze(statistics)
        self._reports_statistics = False

    def close(self) -> None:
        with ExitStack() as stack:  # closes every env, even if one raises
            for env in self._envs:
                stack.callback(env.close)

    def _end_step(self, out: Arrays) -> None:
        self._info_aggregator.end_step()
        if self.spec.normalizes_reward:
            out[RAW_REWARD][...] = to_array(self._raw_rewards.pop(), get_device(out[RAW_REWARD]))
        step = self._step_count  # short runs report at steps 1, 2, 4, ...
        if self._reports_statistics and not (step % _STATISTICS_INTERVAL_STEPS and step & step - 1):
            statistics = self._statistics.to_dict()
            self._context.send_message(EnvStatisticsUpdate(statistics))
            if self._context.env_statistics is not None:  # for the envs that replace failed ones
                self._context.env_statistics.update(statistics)

    def _write_rewards(self, rewards: Any, out: Arrays) -> None:
        try:
            spaces.write_leaf(REWARD_LEAF, rewards, out["reward"])
        except CONVERSION_ERRORS as error:
            raise self._make_error("reward", error) from None

    def _make_error(self, field: str, cause: str | Exception, step: int | None = None) -> RunError:
        """`cause` is a predicate for `field`, or one of `CONVERSION_ERRORS`."""
        step = self._step_count if step is None else step
        if not isinstance(cause, str | ValueError):
            cause = "is missing or of the wrong type"
        return RunError(f"env {self._name}, step {step}: {field} {cause}")


def require_distinct_envs(name: str, envs: Sequence[Any]) -> None:
    if len({id(getattr(env, "unwrapped", env)) for env in envs}) < len(envs):
        raise OptionError(f"{name} returns the same env each time; it must create a new one")
