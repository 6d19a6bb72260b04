"""Aggregates the numeric entries of `info`, and reports their sums to the supervisor."""

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from asyncrl.parallel.heartbeat import InfoSums, worker_context
from asyncrl.utils.arrays import to_numpy

INFO_PREFIX, FINAL_INFO_PREFIX = "info/", "final_info/"  # metrics of all steps, and of last steps

_SCALAR_TYPES = {bool, int, float, *(np.dtype(code).type for code in "?bhilqBHILQefd")}
_REPORT_INTERVAL_SECONDS = 0.25
_MAX_DEPTH = 4  # of nested dicts, which may be cyclic


class InfoAggregator:
    """Collects values by metric name. `excluded_keys` are neither aggregated nor reported."""

    def __init__(self, excluded_keys: Iterable[str]) -> None:
        self._excluded_keys = set(excluded_keys)
        self._values: dict[str, dict[Any, list[Any]]] = defaultdict(lambda: defaultdict(list))
        self._non_numeric_keys: set[str] = set()
        self._send_message = worker_context.get().send_message
        self._step_count, self._next_report_time = 0, 0.0

    def add_infos(self, prefix: str, infos: Iterable[Mapping], depth: int = 0) -> None:
        """Add the `infos` of single envs to the metrics whose names start with `prefix`."""
        values, excluded_keys = self._values[prefix], self._excluded_keys
        for info in infos:
            for key, value in info.items():
                if type(value) in _SCALAR_TYPES:
                    values[key].append(value)
                elif key in excluded_keys or value is None:
                    continue
                elif isinstance(value, dict) and depth < _MAX_DEPTH:
                    self.add_infos(f"{prefix}{key}/", [value], depth + 1)
                elif is_scalar(value):
                    values[key].append(value.item())
                else:
                    self._non_numeric_keys.add(f"{INFO_PREFIX}{prefix.partition('/')[2]}{key}")

    def add_batch(self, prefix: str, info: Mapping, row_mask: Any, depth: int = 0) -> None:
        """Add the rows of a vector env's `info` that the boolean [B] `row_mask` selects.

        By Gymnasium's convention, `info["_key"]` marks the rows that have `key`.
        """
        for key, value in info.items():
            if key in self._excluded_keys or (str(key).startswith("_") and key[1:] in info):
                continue
            if isinstance(value, dict) and depth < _MAX_DEPTH:
                self.add_batch(f"{prefix}{key}/", value, row_mask, depth + 1)
            elif getattr(value, "shape", None) == row_mask.shape and _is_numeric(value):
                self._add_rows(prefix, key, value, row_mask, info.get(f"_{key}", True))
            else:
                self._add_batch_value(prefix, key, value, row_mask, depth)

    def end_step(self) -> None:
        """Report every `_REPORT_INTERVAL_SECONDS`, and at steps 1, 2, 4, ... for short runs."""
        if not self._values:
            return
        self._step_count += 1
        if self._step_count.bit_count() > 1 and time.monotonic() < self._next_report_time:
            return
        self._next_report_time, sums = time.monotonic() + _REPORT_INTERVAL_SECONDS, {}
        for prefix, values_by_key in self._values.items():
            for key, values in values_by_key.items():
                array = np.array(values, np.float64)
                if len(finite := array[np.isfinite(array)]):
                    sums[f"{prefix}{key}"] = float(finite.sum()), len(finite)
        if sums or self._non_numeric_keys:
            self._send_message(InfoSums(sums, sorted(self._non_numeric_keys)))
        self._values.clear()
        self._non_numeric_keys.clear()

    def _add_rows(self, prefix: str, key: Any, values: Any, row_mask: Any, is_present: Any) -> None:
        self._values[prefix][key] += to_numpy(values)[row_mask & to_numpy(is_present)].tolist()

    def _add_batch_value(
        self, prefix: str, key: Any, value: Any, row_mask: Any, depth: int
    ) -> None:
        """Add a `value` that describes the whole batch."""
        self.add_infos(prefix, [{key: value}], depth)


def is_scalar(value: Any) -> bool:
    """Return whether `value` is a number, or a numeric array or tensor with one element."""
    has_one_element = getattr(value, "shape", None) in ((), (1,))
    return type(value) in _SCALAR_TYPES or (has_one_element and _is_numeric(value))


def _is_numeric(array: Any) -> bool:
    return getattr(array.dtype, "kind", "f") in "biuf"  # a torch dtype has no `kind`
