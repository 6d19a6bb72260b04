"""The built-in algorithms, one per module, and the lookup of `--algo`."""

import importlib

from asyncrl.config import Config
from asyncrl.errors import OptionError, make_unknown_name_error
from asyncrl.learner.legacy_names import reject_legacy_names
from asyncrl.protocols import Algorithm, ProcessGroup
from asyncrl.spec import EnvSpec
from asyncrl.utils.imports import import_class, import_members, is_import_path

ALGORITHMS = ("appo", "impala", "a2c", "apex", "sac", "td3", "es", "cmaes", "muzero")


def resolve_algorithm(name: str) -> type[Algorithm]:
    """Return the class for `name`, which is in `ALGORITHMS` or is `module:Class`."""
    if name in ALGORITHMS:  # imported lazily, because some need Numba
        return getattr(importlib.import_module(f"{__name__}.{name}"), name.capitalize())
    if not is_import_path(name):
        raise make_unknown_name_error("algorithm", name, [*ALGORITHMS, "module:Class"])
    reject_legacy_names(import_members("--algo", name, callable).get(name), "Algorithm")
    cls = import_class("--algo", name, Algorithm, "asyncrl.protocols.Algorithm")
    if missing_methods := sorted(cls.__abstractmethods__):
        raise OptionError(f"--algo {name} must implement {', '.join(missing_methods)}")
    return cls


def create_algorithm(
    cls: type[Algorithm], config: Config, spec: EnvSpec, peers: ProcessGroup, env_count: int
) -> Algorithm:
    """Instantiate `cls`, and check the instance, its actor and its batcher for legacy names."""
    algorithm = cls(config, spec, peers, env_count)
    reject_legacy_names(algorithm, "Algorithm")
    reject_legacy_names(algorithm.actor, "Actor")
    reject_legacy_names(algorithm.batcher, "Feed")
    return algorithm
