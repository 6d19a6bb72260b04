"""Aggregates the tensors in a vector env's `info`, without waiting for their device."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from asyncrl.envs.info_stats import FINAL_INFO_PREFIX, InfoAggregator, is_scalar
from asyncrl.parallel.heartbeat import InfoSums
from asyncrl.utils.arrays import to_array


class DeviceInfoAggregator(InfoAggregator):
    """Takes tensors as row masks. A masked value becomes NaN, which no metric includes."""

    def __init__(self, excluded_keys: Iterable[str]) -> None:
        super().__init__(excluded_keys)
        self._tensors: dict[str, list[Tensor]] = defaultdict(list)

    def report_tensors(self) -> None:
        """Synchronize, and report the sums of the tensors since the previous call."""
        if not self._tensors:
            return
        totals = []
        for tensors in self._tensors.values():
            values = torch.cat(tensors).double()
            is_finite = values.isfinite()
            totals.append(torch.stack([values.where(is_finite, 0), is_finite.double()]).sum(1))
        pairs = zip(self._tensors, torch.stack(totals).tolist(), strict=True)
        sums = {name: (total, int(count)) for name, (total, count) in pairs if count}
        self._tensors.clear()
        self._send_message(InfoSums(sums, []))

    def _add_rows(self, prefix: str, key: Any, values: Any, row_mask: Any, is_present: Any) -> None:
        if is_present is not True:
            row_mask = row_mask & to_array(is_present, row_mask.device)
        values = to_array(values, row_mask.device)
        self._tensors[f"{prefix}{key}"].append(torch.where(row_mask, values, torch.nan))

    def _add_batch_value(
        self, prefix: str, key: Any, value: Any, row_mask: Any, depth: int
    ) -> None:
        is_final = prefix.startswith(FINAL_INFO_PREFIX)
        is_on_device = isinstance(value, Tensor) and value.device == row_mask.device
        if not (is_scalar(value) and (is_final or is_on_device)):
            super()._add_batch_value(prefix, key, value, row_mask, depth)
            return
        if not is_on_device:  # a fill takes the number as a kernel argument, without a copy
            number = value.item() if hasattr(value, "item") else value
            value = row_mask.new_full((), float(number), dtype=torch.float64)
        is_counted = row_mask.any(0, keepdim=True) if is_final else row_mask.new_ones(1)
        self._add_rows(prefix, key, value.reshape(1), is_counted, is_present=True)
