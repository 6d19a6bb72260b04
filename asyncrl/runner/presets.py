"""Default options by env, which the user's options override."""

from asyncrl.config import Config, Options
from asyncrl.envs.factory import MAZE_ENV_NAME
from asyncrl.envs.minigrid import catalog as minigrid
from asyncrl.spec import EnvSpec

_IMAGES: Options = {
    "encoder": "cnn", "envs": 32, "minibatch": 256, "epochs": 2, "lr": 5e-4,
    "max_grad_norm": 4.0, "recenter_returns": True,
}  # fmt: skip
_VECTORS: Options = {"encoder": "mlp", "hidden": (64, 64), "core": "none"}
_DISCRETE_ACTIONS: Options = {
    "envs": 32, "minibatch": 256, "epochs": 4, "lr": 1e-3, "recenter_returns": True,
}  # fmt: skip
# A higher initial learning rate shrinks the action std to save control costs before any reward.
_CONTINUOUS_ACTIONS: Options = {
    "activation": "tanh", "envs": 16, "rollout": 128, "minibatch": 512, "epochs": 8, "lr": 1e-4,
    "lr_schedule": "kl", "gae_lambda": 0.9, "entropy": 0.0,
}  # fmt: skip
# Discrete observations are often partial, and a recurrent core costs little when they are not.
_DISCRETE_OBSERVATIONS: Options = {"core": "lstm", "core_size": 64, "recenter_returns": False}
# With low entropy, self-play soon repeats a few games and never visits other positions.
_SELF_PLAY: Options = {
    "hidden": (256, 256), "envs": 128, "minibatch": 1024, "epochs": 2, "entropy": 0.1,
    "gae_lambda": 0.6, "recenter_returns": False,
}  # fmt: skip
_ATARI: Options = {
    "encoder": "cnn", "core": "none", "normalize_pixels": True, "envs": 32, "rollout": 64,
    "minibatch": 256, "epochs": 4, "lr": 1.5e-3, "lr_schedule": "halving", "gae_lambda": 0.93,
    "halving_steps": 450_000, "value_weight": 0.25, "entropy": 0.01, "reward_clip": 1.0,
}  # fmt: skip
# Truncations are frequent only until the goal is found, and its reward needs the full horizon.
_MINIGRID: Options = {
    "encoder": "mlp", "hidden": (128,), "core_size": 64, "envs": 128, "minibatch": 1024,
    "epochs": 4, "lr": 3e-3, "entropy": 0.01, "adapt_gamma": False,
}  # fmt: skip
# With rewards this sparse, a batch needs many envs to contain any.
_MAZE: Options = {
    "encoder": "cnn", "envs": 256, "lr": 1e-3, "gae_lambda": 0.8, "value_weight": 0.1,
    "max_grad_norm": 4.0,
}  # fmt: skip

# A GPU runs large batches in little more time than small ones.
_KERNEL_ENVS_ON_GPU: Options = {"envs": 1024, "minibatch": 4096}
_ATARI_ON_GPU: Options = {"envs": 128, "rollout": 32, "minibatch": 512}
_ATARI_EMULATED_ON_GPU: Options = {
    "envs": 1024, "rollout": 16, "minibatch": 2048, "halving_steps": 2_000_000,
}  # fmt: skip


def get_preset(
    env: str, spec: EnvSpec, device: str, backend: str, self_play: bool = False
) -> Options:
    """`device` and `backend` must not be `auto`."""
    has_gpu = device == "cuda"
    kernel_sizes = _KERNEL_ENVS_ON_GPU if has_gpu and backend in ("cuda", "native") else {}
    if env == MAZE_ENV_NAME:
        return _MAZE | kernel_sizes
    if spec.atari:
        on_gpu = _ATARI_EMULATED_ON_GPU if backend == "cuda" else _ATARI_ON_GPU
        return _ATARI | (on_gpu if has_gpu else {})
    if spec.observations == minigrid.SPEC.observations:
        return _MINIGRID | (kernel_sizes if env in minigrid.TASKS else {})
    return _get_preset_for_spaces(spec, self_play)


def limit_gamma(time_limit: int | None, defaults: Options) -> Options:
    """Keep the horizon within `time_limit` steps, or bootstrapped values can diverge."""
    if not time_limit:
        return {}
    max_gamma = max(0.5, round(1 - 2 / time_limit, 3))
    return {"gamma": min(defaults.get("gamma", Config.gamma), max_gamma)}


def _get_preset_for_spaces(spec: EnvSpec, self_play: bool) -> Options:
    if spec.has_images:
        return _IMAGES
    if any(leaf.kind == "numbers" for leaf in spec.actions.values()):
        preset = _VECTORS | _CONTINUOUS_ACTIONS
    else:
        preset = _VECTORS | _DISCRETE_ACTIONS | (_SELF_PLAY if self_play else {})
    is_discrete = all(leaf.kind != "numbers" for leaf in spec.observations.values())
    return preset | (_DISCRETE_OBSERVATIONS if is_discrete else {})
