"""A vector env of tensors that never waits for its device, and a detector of code that does."""

from contextlib import contextmanager

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

_READS = {
    "__array__", "__bool__", "__float__", "__index__", "__int__", "cpu", "item", "masked_select",
    "nonzero", "numpy", "tolist",
}  # fmt: skip


class TransferRecorder(TorchFunctionMode):
    """Lists the calls that would copy between the host and a GPU, if the tensors were on one."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = function.__name__
        is_upload = name in ("tensor", "as_tensor", "asarray") and not torch.is_tensor(args[0])
        is_indexing = name in ("__getitem__", "__setitem__")
        if name in _READS or is_upload or (is_indexing and _needs_host(args[1])):
            self.calls.append(name)
        return function(*args, **kwargs or {})


def _needs_host(index):
    is_mask = any(getattr(leaf, "dtype", None) == torch.bool for leaf in tree_leaves(index))
    return is_mask or isinstance(index, list | np.ndarray)


@contextmanager
def forbid_cuda_synchronization():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


class StaggeredEnv(VectorEnv):
    """Env i's episodes have `length + i` steps. Env 1 terminates, and the others are truncated.

    Args:
        mask_location: `observation`, `info` or None.
        is_mixed: Add a category, an image and a continuous action.
        fault: The field that is invalid in env 0 from `fault_step` on, or `raise`.
    """

    def __init__(
        self, num_envs, device="cpu", mode=AutoresetMode.SAME_STEP, length=2, mask_location=None,
        is_mixed=False, fault=None, fault_step=3,
    ):  # fmt: skip
        self.num_envs, self.metadata, self.mode = num_envs, {"autoreset_mode": mode}, mode
        self.mask_location, self.is_mixed = mask_location, is_mixed
        self.fault, self.fault_step, self.step_count = fault, fault_step, 0
        observations = {"position": spaces.Box(-99, 99, (2,))}
        actions = {"move": spaces.Discrete(3, start=1)}
        if is_mixed:
            observations["parity"] = spaces.Discrete(2, start=5)
            observations["pixels"] = spaces.Box(0, 255, (3, 20, 20), np.uint8)
            actions["force"] = spaces.Box(2, 4, (2,))
        if mask_location == "observation":
            observations["action_mask"] = spaces.MultiBinary(3)
        self.single_observation_space = spaces.Dict(observations)
        self.single_action_space = spaces.Dict(actions)
        self.indices, self.length = torch.arange(num_envs, device=device), length
        self.choices = torch.arange(3, device=device)
        self.ages, self.totals = self.indices * 0, self.indices * 0.0
        self.done = self.indices < 0

    def reset(self, *, seed=None, options=None):
        reset_mask = options["reset_mask"] if options else True
        self.reset_rows(torch.as_tensor(reset_mask, device=self.ages.device))
        return self.observe()

    def step(self, actions):
        self.step_count += 1
        if self.fault == "raise" and self.step_count == self.fault_step:
            raise ZeroDivisionError
        rewards = actions["move"] + (actions["force"].sum(1) if self.is_mixed else 0.0)
        self.ages += 1  # in place, as a simulator reuses its buffers
        self.totals += rewards / 10
        if self.mode == AutoresetMode.NEXT_STEP:
            self.reset_rows(self.done)
        self.done = done = self.ages == self.length + self.indices
        observations, info = self.observe()
        if self.mode == AutoresetMode.SAME_STEP:
            position = torch.where(done[:, None], observations["position"], torch.nan)
            final_obs = observations | {"position": self.corrupt("final_obs", position, torch.nan)}
            final = {"final_obs": final_obs, "final_info": info | {"age": self.ages.clone()}}
            self.reset_rows(done)
            observations, info = self.observe()
            info |= final
        terminates = self.indices == 1
        rewards = self.corrupt("reward", rewards, torch.nan)
        return observations, rewards, done & terminates, done & ~terminates, info

    def reset_rows(self, row_mask):
        self.ages *= ~row_mask
        self.totals *= ~row_mask

    def observe(self):
        position = torch.stack([self.ages.float(), self.totals], 1)
        observations = {"position": self.corrupt("position", position, torch.inf)}
        if self.is_mixed:
            observations["parity"] = self.corrupt("parity", 5 + self.ages % 2, 1000)
            observations["pixels"] = self.ages.byte().view(-1, 1, 1, 1).expand(-1, 3, 20, 20)
        log = {"total": self.totals.sum(), "step": self.step_count, "name": "text"}
        info = {"age": self.ages, "even": self.totals * 1, "_even": self.indices % 2 == 0}
        if self.mask_location:
            target = info if self.mask_location == "info" else observations
            target["action_mask"] = self.choices != self.ages[:, None] % 3
        return observations, info | {"log": log}

    def corrupt(self, field, values, invalid_value):
        if field != self.fault or self.step_count < self.fault_step:
            return values
        is_first = (self.indices == 0).view(-1, *[1] * (values.dim() - 1))
        return torch.where(is_first, invalid_value, values)
