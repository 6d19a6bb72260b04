"""Converts the contents of older checkpoint formats to the current one."""

import re
from typing import Any

from asyncrl.spec import GLOBAL_STATE

# A weight that only a built-in `Encoder` has. The group is that encoder's path.
_FORMAT_1_ENCODER = re.compile(
    r"((?:(?!module\.)\w+\.)*)first\.(?:parts\.\d+\.(?:dense\.weight|table)|dense\.weight)"
)
_FORMAT_1_ENCODER_NAMES = {
    r"first\.parts\.(\d+)\.stack\.": r"input_layer.encoders.\1.conv_net.",
    r"first\.parts\.": "input_layer.encoders.",
    r"first\.": "input_layer.",
    r"later\.": "hidden_layers.",
}
_FORMAT_1_OTHER_NAMES = {
    r"\bdistribution\.parts(?=\.\d+\.log_std$)": "distribution.components",
    r"^inputs\.parts(?=\.\d+\.(count|mean|variance|scale|shift)$)": "inputs.encoders",
}
_FORMAT_1_REWARD_STATS = re.compile(r"scale\.rewards\.(count|mean|variance|scale|shift)")
# What format 1 runs were trained with, for the options that they do not store.
_FORMAT_1_OPTIONS = {
    "scale_invariant": False,
    "adapt_gamma": False,
    "importance_exponent": 0.4,
    "evaluation_exploration": "scheduled",
    "value_support": "squashed",
}
_FORMAT_1_CMA_NAMES = {"spread": "sigma", "white_path": "sigma_path", "path": "covariance_path"}


def migrate_checkpoint(data: dict[str, Any], version: int) -> dict[str, Any]:
    """Return `data`, the contents of a checkpoint of format `version`, in the current format."""
    if version < 2:
        data = _rename_keys(data, {"automatic": "auto_resolved_options"})
        data |= {"spec": _migrate_spec(data["spec"]), "learner": _migrate_state(data["learner"])}
        data["config"] = _migrate_config(data["config"], data["spec"])
    return data


def _migrate_config(config: dict[str, Any], spec: dict[str, Any]) -> dict[str, Any]:
    config = {**config, **_FORMAT_1_OPTIONS, "normalize_rewards": config["algo"] == "muzero"}
    if spec["atari"]:
        config["env_kwargs"] = config["env_kwargs"] | {"protocol_version": 1}
    return config


def _migrate_spec(spec: dict[str, Any]) -> dict[str, Any]:
    observations = {
        re.sub(r"^(team\d+/)?world\b", rf"\1{GLOBAL_STATE}", name): leaf
        for name, leaf in spec["observations"].items()
    }
    teams = [team | {"spec": _migrate_spec(team["spec"])} for team in spec["teams"]]
    return spec | {"observations": observations, "teams": teams}


def _migrate_state(state: Any) -> Any:
    """Descend through the states of teams, population members and optimizers."""
    if isinstance(state, list):
        return list(map(_migrate_state, state))
    if not isinstance(state, dict):
        return state
    if "white_path" in state:
        return _rename_keys(state, _FORMAT_1_CMA_NAMES)
    if {"earned", "version"} <= state.keys():
        state = _rename_keys(state, {"earned": "replay_credit"})
    if "scale.rewards.count" in (model := dict(state.get("model", {}))):  # MuZero
        matches = filter(None, map(_FORMAT_1_REWARD_STATS.fullmatch, state["model"]))
        state = state | {"model": model, "reward_stats": {m[1]: model.pop(m[0]) for m in matches}}
    state = _rename_keys(state, _map_weight_names([key for key in state if isinstance(key, str)]))
    return {key: _migrate_state(value) for key, value in state.items()}


def _map_weight_names(names: list[str]) -> dict[str, str]:
    """Return the current name of each weight. Those of users' modules do not change."""
    patterns = _FORMAT_1_OTHER_NAMES.copy()
    for match in filter(None, map(_FORMAT_1_ENCODER.fullmatch, names)):
        for old, new in _FORMAT_1_ENCODER_NAMES.items():
            patterns[f"^{re.escape(match[1])}{old}"] = match[1] + new
    new_names = dict(zip(names, names, strict=True))
    for pattern, replacement in patterns.items():
        new_names = {old: re.sub(pattern, replacement, new) for old, new in new_names.items()}
    return new_names


def _rename_keys(data: dict[str, Any], new_names: dict[str, str]) -> dict[str, Any]:
    return {new_names.get(key, key): value for key, value in data.items()}
