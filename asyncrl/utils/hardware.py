"""The cores and the memory that a run may use."""

import math
import resource
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUP_ROOT = Path("/sys/fs/cgroup")


def get_allowed_core_count(cgroup_root: Path = _CGROUP_ROOT) -> int:
    """Return the cores that this process may use, under its affinity and any cgroup quota."""
    core_count = len(psutil.Process().cpu_affinity()) if psutil.LINUX else psutil.cpu_count() or 1
    return max(1, math.floor(min([core_count, *_read_cpu_quotas(cgroup_root)])))


def get_available_memory(cgroup_root: Path = _CGROUP_ROOT) -> int:
    """Return the available bytes, under the cgroup limit of any container or batch job."""
    limits = [
        *_read_limits(cgroup_root, "", "memory.max"),
        *_read_limits(cgroup_root, "memory", "memory.limit_in_bytes"),
    ]
    used_bytes = psutil.Process().memory_info().rss
    free_bytes = [int(values[0]) - used_bytes for _, values in limits]
    return max(0, min([psutil.virtual_memory().available, *free_bytes]))


def get_free_address_space() -> int:
    """Return the bytes that this process may still map under `ulimit -v` and `ulimit -d`."""
    usage = psutil.Process().memory_info()
    used_bytes = {resource.RLIMIT_AS: usage.vms, resource.RLIMIT_DATA: getattr(usage, "data", 0)}
    limits = [(resource.getrlimit(kind)[0], used) for kind, used in used_bytes.items()]
    free_bytes = [limit - used for limit, used in limits if limit != resource.RLIM_INFINITY]
    return max(0, min(free_bytes, default=sys.maxsize))


def _read_cpu_quotas(cgroup_root: Path) -> Iterator[float]:
    for _, (quota, period) in _read_limits(cgroup_root, "", "cpu.max"):
        yield int(quota) / int(period)
    for directory, (quota,) in _read_limits(cgroup_root, "cpu", "cpu.cfs_quota_us"):
        yield int(quota) / int((directory / "cpu.cfs_period_us").read_text())


def _read_limits(
    cgroup_root: Path, controller: str, file_name: str
) -> Iterator[tuple[Path, list[str]]]:
    """Yield each enclosing cgroup that sets a limit, with its values. In v2, `controller` is ""."""
    for line in Path("/proc/self/cgroup").read_text().splitlines() if psutil.LINUX else []:
        _, controllers, cgroup = line.split(":", 2)
        if controller in controllers.split(","):
            for ancestor in Path(cgroup), *Path(cgroup).parents:
                path = cgroup_root / controller / ancestor.relative_to("/") / file_name
                values = path.read_text().split() if path.exists() else ["max"]
                if values[0] not in ("max", "-1"):
                    yield path.parent, values
