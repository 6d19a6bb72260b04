"""Validates the tensors that an env returns, without waiting for their device."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from asyncrl.envs import spaces
from asyncrl.spec import FINAL_PREFIX, Leaf
from asyncrl.utils.arrays import to_array


class Violation(NamedTuple):
    step: int
    field: str
    cause: str  # a predicate for `field`


class DeferredValidator:
    """Queues the value checks of `spaces.write_leaf` on `device`, for `pop_first_violation`."""

    def __init__(self, observations: dict[str, Leaf], device: torch.device) -> None:
        self._bounds = {
            name: [to_array(bound, device) for bound in leaf.bounds]
            for name, leaf in observations.items()
            if leaf.kind == "categories"
        }
        self._checks: list[tuple[Violation, Tensor]] = []  # each with a mask of the invalid rows

    def write_leaf(
        self, step: int, field: str, leaf: Leaf, values: Any, out: Tensor, row_mask: Any = True
    ) -> None:
        """Write the valid rows of `values` that the [N] `row_mask` selects to the [N, ...] `out`.

        An invalid row keeps its previous value, because the actor runs before the violation is
        reported, and an out-of-range category would fail an assertion in a kernel.
        """
        stored = torch.empty_like(out)
        batch = spaces.copy_leaf(leaf, values, stored)
        if leaf.kind == "categories":
            low, high = self._bounds[field.removeprefix(FINAL_PREFIX)]
            flat = batch.reshape(len(out), -1)
            cause, is_valid = spaces.OUT_OF_RANGE, ((flat >= low) & (flat <= high)).all(1)
        elif spaces.is_float_leaf(leaf):
            cause, is_valid = spaces.NOT_FINITE, stored.view(len(out), -1).isfinite().all(1)
        else:  # a uint8 image
            cause, is_valid = "", out.new_ones(len(out), dtype=torch.bool)
        self.add_check(Violation(step, field, cause), ~is_valid & row_mask)
        if spaces.may_lose_values(leaf, batch):
            violation = Violation(step, field, spaces.describe_lossy_cast(leaf, batch))
            self.add_check(violation, ~spaces.is_stored_exactly(leaf, batch, stored) & row_mask)
        is_written = (is_valid & row_mask).view(-1, *[1] * len(leaf.shape))
        torch.where(is_written, stored, out, out=out)

    def add_check(self, violation: Violation, is_invalid: Tensor) -> None:
        """Report `violation` if the [N] `is_invalid` has a true element."""
        self._checks.append((violation, is_invalid))

    def pop_first_violation(self) -> Violation | None:
        """Synchronize, and return the first violation since the previous call."""
        if not self._checks:
            return None
        violations, masks = zip(*self._checks, strict=True)
        self._checks.clear()
        has_failed = torch.stack(masks).any(1).tolist()
        return violations[has_failed.index(True)] if any(has_failed) else None
