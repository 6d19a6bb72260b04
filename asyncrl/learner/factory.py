"""Creates a run's learner, with the population and multi-agent wrappers that it needs."""

from asyncrl.config import Config
from asyncrl.learner.algorithms import create_algorithm
from asyncrl.learner.learner import Learner
from asyncrl.learner.multi_agent import get_member_algorithm_class
from asyncrl.learner.pbt import Population
from asyncrl.protocols import Algorithm, ProcessGroup
from asyncrl.spec import EnvSpec


def get_algorithm_class(config: Config, spec: EnvSpec) -> type[Algorithm]:
    """Return the outermost algorithm. Default options and option groups come from `config.algo`."""
    return Population if config.policies > 1 else get_member_algorithm_class(config, spec)


def create_learner(config: Config, spec: EnvSpec, peers: ProcessGroup, env_shard: slice) -> Learner:
    """Create the learner of the rank that samples the global env indices `env_shard`."""
    cls, env_count = get_algorithm_class(config, spec), env_shard.stop - env_shard.start
    return Learner(config, create_algorithm(cls, config, spec, peers, env_count), peers, env_shard)
