"""Finds the options that have no effect on a run."""

from collections.abc import Set

from asyncrl.config import COMMON_GROUPS, FIXED, Config, Options
from asyncrl.learner.algorithms import ALGORITHMS, resolve_algorithm
from asyncrl.options import format_flag, get_option_names, get_options_with_trait
from asyncrl.utils.imports import is_import_path


def find_unread_options(config: Config) -> set[str]:
    """Return the options that the algorithm declares that it does not read under `config`."""
    algorithm = resolve_algorithm(config.algo)
    read_names = get_option_names(*COMMON_GROUPS, *algorithm.option_groups)
    return (vars(config).keys() - read_names) | algorithm.get_unused_options(config)


def remove_unread_options(options: Options, unread_names: Set[str]) -> Options:
    """Return `options` without `unread_names`, so that they affect no size or topology.

    Fixed options stay, so that the same command resumes the run. A custom algorithm that only
    inherits its groups keeps all, because it may read more than its base class.
    """
    algo = options.get("algo", Config.algo)
    if algo not in ALGORITHMS and "option_groups" not in vars(resolve_algorithm(algo)):
        return options
    removed_names = unread_names - set(get_options_with_trait(FIXED))
    return {name: value for name, value in options.items() if name not in removed_names}


def describe_unused_options(
    config: Config, unused_flags: list[str], user_names: Set[str]
) -> list[str]:
    """Return warnings about `unused_flags`, and about `user_names` that need a disabled feature."""
    has_builtin_cnn = config.encoder != "mlp" and not is_import_path(config.encoder)
    requirements = [
        ("a --core", config.core != "none", ["core_size"]),
        ("a built-in convolutional --encoder", has_builtin_cnn, ["normalize_pixels"]),
        ("--lr-schedule halving", config.lr_schedule == "halving", ["halving_steps"]),
        ("--lr-schedule kl", config.lr_schedule == "kl", ["kl_target"]),
        ("--policies", config.policies > 1, ["generation_steps"]),
        ("--self-play", config.self_play, ["self_play_steps"]),
        ("--wandb", config.wandb, ["wandb_entity", "wandb_group", "wandb_tags"]),
        ("--eval-seconds", config.eval_seconds, ["eval_episodes"]),
    ]
    warnings = [f"Not options of --algo {config.algo}: {', '.join(unused_flags)}"]
    return (warnings if unused_flags else []) + [
        f"{format_flag(name)} has no effect without {requirement}"
        for requirement, is_met, names in requirements
        for name in names
        if not is_met and name in user_names and format_flag(name) not in unused_flags
    ]
