"""Batched A2C: one update per short rollout of all envs.

With `rotation`, groups of envs supply longer rollouts round-robin, as in CuLE (Dalton et al.,
2020). Their older steps come from older weights, which IMPALA's V-trace corrects.
"""

import math
from dataclasses import replace

from asyncrl.config import Config, Options
from asyncrl.learner.algorithms.impala import Impala
from asyncrl.spec import EnvSpec

_VECTOR_DEFAULTS: Options = {"envs": 64, "rollout": 4, "rotation": 4}
_IMAGE_DEFAULTS: Options = {"envs": 40, "rollout": 4, "rotation": 5, "lr": 7e-4}
_CUDA_IMAGE_DEFAULTS = _IMAGE_DEFAULTS | {"envs": 1200, "rollout": 1, "rotation": 20}


class A2c(Impala):
    @staticmethod
    def get_default_options(spec: EnvSpec, device: str) -> Options:
        image_defaults = _CUDA_IMAGE_DEFAULTS if device == "cuda" else _IMAGE_DEFAULTS
        defaults = image_defaults if spec.has_images else _VECTOR_DEFAULTS
        return Impala.get_default_options(spec, device) | defaults

    @staticmethod
    def resolve_config(config: Config, spec: EnvSpec, user_options: Options) -> Config:
        if "minibatch" not in user_options:
            config = replace(config, minibatch=config.batch_size)
        if "rotation" not in user_options:
            config = replace(config, rotation=math.gcd(config.rotation, config.envs))
        return Impala.resolve_config(config, spec, user_options)
