"""Registers the built-in envs with Gymnasium, in the namespace `asyncrl`."""

import gymnasium

from asyncrl.envs.atari.games import GAMES, get_env_id
from asyncrl.envs.minigrid.catalog import TASKS


def _register_simulator(name: str, simulator: str, **kwargs: str) -> None:
    gymnasium.register(
        f"asyncrl/{name}",
        entry_point="asyncrl.envs.kernels.gym_api:KernelEnv",
        vector_entry_point="asyncrl.envs.kernels.gym_api:KernelVectorEnv",
        kwargs={"simulator": simulator, **kwargs},
    )


_register_simulator("dmlab_like", "asyncrl.envs.maze:make_simulator")
for _task in TASKS:
    _register_simulator(_task, "asyncrl.envs.minigrid.simulator:make_simulator", task=_task)
for _game in GAMES:
    gymnasium.register(
        f"asyncrl/{get_env_id(_game)}",
        entry_point="asyncrl.envs.atari.gym_api:AtariEnv",
        vector_entry_point="asyncrl.envs.atari.gym_api:AtariVectorEnv",
        kwargs={
            "game": _game,
            "repeat_action_probability": 0.25,
            "full_action_space": False,
            "frameskip": 4,
            "max_num_frames_per_episode": 108_000,
        },
    )
