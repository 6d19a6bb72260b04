"""Rejects custom classes that define a legacy member name, which nothing would call."""

from asyncrl.errors import OptionError

# The current names, by the interface or base class that has the member. CHANGELOG.md lists them.
CURRENT_NAMES = {
    "Algorithm": {
        "defaults": "get_default_options", "settle": "resolve_config", "feed": "batcher",
        "tunable": "mutable_hyperparameters", "retune": "set_hyperparameters",
        "is_for_one_agent": "single_agent_only", "start_helpers": "start_workers",
    },
    "OffPolicy": {
        "draw": "sample_batch", "look_ahead": "compute_targets",
        "cycle": "policy_update_interval", "normalizers": "iterate_normalizers",
    },
    "Evolution": {"generation_seed": "get_generation_seed"},
    "Actor": {"prepare": "on_weights_updated", "finish": "evaluate_final_observation"},
    "OffPolicyActor": {"choose": "select_actions"},
    "Feed": {
        "wants_chunk": "needs_chunk", "add": "add_chunk", "batch": "get_batch",
        "batch_done": "release_batch", "own_envs": "get_local_env_indices",
    },
}  # fmt: skip
_ATTRIBUTES = {"feed", "tunable", "is_for_one_agent", "cycle"}  # the others are methods


def reject_legacy_names(component: object, interface: str) -> None:
    """Raise an `OptionError` with the current name of each legacy member of `component`.

    Args:
        component: A class or an instance. A class's members include the attributes that its methods
            assign to `self`, so it can be checked before its constructor runs.
        interface: The key in `CURRENT_NAMES` that applies even if it is not a base class.
    """
    cls = component if isinstance(component, type) else type(component)
    assigned = (vars(base).get("__static_attributes__", ()) for base in cls.__mro__)
    members = {*dir(cls), *_ATTRIBUTES & set(dir(component)).union(*assigned)}
    bases = [base.__name__ for base in cls.__mro__]
    names = {k: v for base in (interface, *bases) for k, v in CURRENT_NAMES.get(base, {}).items()}
    if changes := [f"rename {old} to {new}" for old, new in names.items() if old in members]:
        if interface != "Feed" and interface not in bases:
            changes.append(f"derive from asyncrl.protocols.{interface}")
        raise OptionError(f"{cls.__name__} uses legacy names; {', '.join(changes)}")
