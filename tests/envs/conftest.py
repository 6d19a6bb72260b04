from contextlib import ExitStack, closing

import pytest

from asyncrl.envs.factory import resolve_env
from asyncrl.envs.seeding import generate_seeds
from asyncrl.spec import allocate_arrays


@pytest.fixture
def start_envs():
    """Yield a function that returns a reset `VecEnv` and its step buffer."""
    with ExitStack() as stack:

        def start_vec_env(env, backend="auto", env_count=2, **kwargs):
            resolved_env = resolve_env(env, kwargs)
            make_envs = resolved_env.backends[resolved_env.select_backend(backend, False)]
            envs = stack.enter_context(closing(make_envs(env_count)))
            arrays = allocate_arrays(resolved_env.spec.fields, env_count)
            envs.reset(generate_seeds(0, env_count), arrays)
            return envs, arrays

        yield start_vec_env
