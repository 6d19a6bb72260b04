"""Converts between Gymnasium's nested spaces and flat, named arrays.

In shapes, N is the batch size. Functions that accept tensors import torch only when passed one.
A `device` is a torch device, or None for NumPy arrays.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from gymnasium import spaces

from asyncrl.envs.boxes import has_pixel_range, is_table, select_number_dtype
from asyncrl.errors import OptionError
from asyncrl.spec import Arrays, Leaf, SpacePath
from asyncrl.utils.arrays import cast_values, get_device, get_namespace, to_array, to_numpy

MASK_KEY = "action_mask"  # in a Dict observation or in `info`
NOT_FINITE, OUT_OF_RANGE = "is NaN or infinite", "is outside its space"

_MIN_IMAGE_SIZE = 20  # smaller grids are too small for convolutions, and are encoded as vectors
_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
# A path element is a Tuple index, a Dict's string key, or one of these tags and an integer.
_INTEGER_KEY, _BRANCH = "key", "branch"


def get_observation_leaves(
    space: spaces.Space, root: str = "obs"
) -> tuple[dict[str, Leaf], list[str]]:
    """Return the leaves other than the action mask, and the names of unsupported subspaces."""
    leaves: dict[str, Leaf] = {}
    ignored_keys = []
    for path, subspace in iterate_leaves(space):
        name = _make_field_name(root, path, leaves)
        if path[:1] == (MASK_KEY,):
            continue
        if not _is_array_space(subspace):
            ignored_keys.append(name)
        elif isinstance(subspace, spaces.Box):
            leaves[name] = make_box_leaf(subspace, path)
        elif isinstance(subspace, spaces.MultiBinary):
            leaves[name] = Leaf("numbers", _get_shape(subspace), "float32", path)
        else:
            leaves[name] = _make_bounded_leaf(subspace, path)
    if not leaves:
        raise OptionError(f"the observation space {space} contains no fixed-size array")
    return leaves, ignored_keys


def get_action_leaves(space: spaces.Space) -> dict[str, Leaf]:
    leaves: dict[str, Leaf] = {}
    for path, subspace in iterate_leaves(space):
        if not _is_array_space(subspace):
            raise OptionError(f"an action space must be numeric with a fixed size, not {subspace}")
        leaves[_make_field_name("action", path, leaves)] = _make_bounded_leaf(subspace, path)
    return leaves


def make_box_leaf(box: spaces.Box, path: SpacePath = ()) -> Leaf:
    """Return an observation's leaf. HW, HWC, CHW and stacked HWC or CHW images become HWC."""
    match env_shape := _get_shape(box):
        case (height, width):
            channels = 1
        case (channels, height, width) if channels < width:
            pass
        case (height, width, channels):
            pass
        case (frame_count, height, width, frame_channels) if frame_channels < height:
            channels = frame_count * frame_channels
        case (frame_count, frame_channels, height, width):
            channels = frame_count * frame_channels
        case _:
            height = width = channels = 0
    if min(height, width) < _MIN_IMAGE_SIZE or is_table(box):
        return Leaf("numbers", env_shape, select_number_dtype(box), path)
    shape = height, width, channels
    dtype = "uint8" if box.dtype == np.uint8 and box.high.max() == 255 else "float32"
    env_shape, may_be_table = () if env_shape == shape else env_shape, not has_pixel_range(box)
    return Leaf("image", shape, dtype, path, env_shape=env_shape, may_be_table=may_be_table)


def iterate_leaves(
    space: spaces.Space, path: SpacePath = ()
) -> Iterator[tuple[SpacePath, spaces.Space]]:
    """Yield the path and subspace of each leaf. A OneOf has its branch index and every branch."""
    children: list[tuple[Any, spaces.Space]] = []
    if isinstance(space, spaces.Dict):
        children = [(_to_path_element(key), child) for key, child in space.items()]
    elif isinstance(space, spaces.Tuple):
        children = list(enumerate(space))
    elif isinstance(space, spaces.OneOf):
        branches = [((_BRANCH, index), child) for index, child in enumerate(space.spaces)]
        children = [(0, spaces.Discrete(len(branches))), *branches]
    if not children:
        yield path, space
    for element, child in children:
        yield from iterate_leaves(child, (*path, element))


def has_branches(path: SpacePath) -> bool:
    """Return whether `path` enters a branch of a OneOf space."""
    return any(isinstance(element, tuple) and element[0] == _BRANCH for element in path)


def select_leaf(leaf: Leaf, samples: Sequence[Any]) -> Sequence[Any]:
    """Return the value of `leaf` in each of the nested `samples`.

    In an inactive OneOf branch, that is the lowest category, or zeros.
    """
    if leaf.path and has_branches(leaf.path):
        return [_select_branch_leaf(leaf, sample) for sample in samples]
    for element in leaf.path:
        key = element[1] if isinstance(element, tuple) else element
        samples = [sample[key] for sample in samples]
    return samples


def write_leaf(leaf: Leaf, values: Any, out: Any) -> None:
    """Validate `values`, and write them to `out` in the stored layout.

    Args:
        leaf: Describes one row.
        values: N rows in the env's layout, as a sequence, an array or a tensor.
        out: [N, *leaf.shape] array or tensor. Tensor values stay on the device.

    Raises:
        ValueError: The shape or a value is invalid. The message is a predicate for a field name.
    """
    batch = copy_leaf(leaf, values, out)
    if is_float_leaf(leaf):
        is_finite = np.isfinite(out) if isinstance(out, np.ndarray) else out.isfinite()
        if not is_finite.all():
            raise ValueError(NOT_FINITE)
    if leaf.kind == "categories":
        flat, (low, high) = to_numpy(batch).reshape(len(batch), -1), leaf.bounds
        if not ((flat >= low) & (flat <= high)).all():
            raise ValueError(OUT_OF_RANGE)
    if may_lose_values(leaf, batch) and not is_stored_exactly(leaf, batch, out).all():
        raise ValueError(describe_lossy_cast(leaf, batch))


def is_float_leaf(leaf: Leaf) -> bool:
    return leaf.dtype in ("float32", "float64")


def may_lose_values(leaf: Leaf, batch: Any) -> bool:
    """Return whether `leaf` is stored as integers, and the array or tensor `batch` is not."""
    if is_float_leaf(leaf) or leaf.kind == "mask":
        return False
    return batch.dtype != getattr(get_namespace(get_device(batch)), leaf.dtype)


def is_stored_exactly(leaf: Leaf, batch: Any, stored: Any) -> Any:
    """Return the [N] mask of the rows of `batch` that `copy_leaf` wrote to `stored` unchanged."""
    if leaf.env_shape:
        batch = _to_channel_planes(leaf, batch).swapaxes(1, 2)
    return (batch.reshape(len(stored), -1) == stored.reshape(len(stored), -1)).all(1)


def describe_lossy_cast(leaf: Leaf, batch: Any) -> str:
    dtype = str(batch.dtype).removeprefix("torch.")
    return f"has {dtype} values that {leaf.dtype}, the dtype of its space, cannot represent"


def copy_leaf(leaf: Leaf, values: Any, out: Any) -> Any:
    """Like `write_leaf`, but validate only the shape. Return `values` in their original dtype."""
    is_array = isinstance(out, np.ndarray)
    expected_shape = leaf.env_shape or leaf.shape
    try:
        batch = to_array(values, None if is_array else out.device)
    except ValueError:  # the rows differ in shape
        shapes = sorted({np.shape(value) for value in values} - {expected_shape})
        if expected_shape or shapes != [(1,)]:
            raise ValueError(f"has shape {shapes[-1]}, not {expected_shape}") from None
        batch = np.hstack(values)[:, None]
    if batch.shape[:1] != (len(out),):
        raise ValueError(f"is not a batch of {len(out)}")
    if batch.shape[1:] == (1,) and not expected_shape:  # envs often wrap a scalar in an array
        batch = batch[:, 0]
    if batch.shape[1:] != expected_shape:
        raise ValueError(f"has shape {tuple(batch.shape[1:])}, not {expected_shape}")
    if is_array and batch.dtype.kind == "c":
        raise ValueError(describe_lossy_cast(leaf, batch))
    if not leaf.env_shape:
        out[...] = batch
    elif is_array:
        from asyncrl.envs.interleave import get_interleave_kernel  # Numba is slow to import

        planes = np.ascontiguousarray(_to_channel_planes(leaf, batch), out.dtype)
        get_interleave_kernel(leaf.shape[2])(planes, out.reshape(len(out), -1))
    else:
        out[...] = to_stored_layout(leaf, batch)
    return batch


def to_stored_layout(leaf: Leaf, values: Any) -> Any:
    """Convert an array or tensor in the env's layout to [N, *leaf.shape] in `leaf.dtype`."""
    if leaf.env_shape:
        values = _to_channel_planes(leaf, values).swapaxes(1, 2)
    return cast_values(values.reshape(-1, *leaf.shape), leaf.dtype)


def _to_channel_planes(leaf: Leaf, images: Any) -> Any:
    """Convert an [N, *leaf.env_shape] array or tensor to [N, channels, pixels]."""
    if len(leaf.env_shape) == 4 and leaf.env_shape[3] < leaf.env_shape[1]:
        images = images.swapaxes(3, 4).swapaxes(2, 3)
    return images.reshape(images.shape[0], leaf.shape[2], -1)


def to_env_actions(leaves: dict[str, Leaf], actions: Arrays) -> list[Any]:
    """Convert [N, ...] arrays of policy `actions` to N elements of the env's action space."""
    return _unflatten({leaf.path: _split_rows(leaf, actions[key]) for key, leaf in leaves.items()})


def to_vector_env_actions(
    leaves: dict[str, Leaf], actions: Arrays, device: Any, constants: dict[str, tuple]
) -> Any:
    """Convert [N, ...] policy `actions` to one element of a vector env's action space on `device`.

    `constants` contains each leaf's `get_action_constants` for the device of `actions`.
    """
    columns = {
        leaf.path: [to_array(to_env_action_values(leaf, actions[name], constants[name]), device)]
        for name, leaf in leaves.items()
    }
    return _unflatten(columns)[0]


def get_action_constants(leaf: Leaf, device: Any) -> tuple:
    """Return the [leaf.size] low, high, offset and scale of an action on `device`."""
    constants = leaf.bounds + leaf.action_scale
    return constants if device is None else tuple(to_array(c, device) for c in constants)


def to_env_action_values(leaf: Leaf, values: Any, constants: tuple = ()) -> Any:
    """Convert an array or tensor of policy actions to the env's: [N, *leaf.shape] `leaf.dtype`.

    Passing the leaf's `constants` avoids copying them to the device of `values`.
    """
    flat = values.reshape(-1, leaf.size)
    low, high, offset, scale = constants or get_action_constants(leaf, get_device(values))
    if leaf.kind == "categories":
        flat = flat + low
    else:
        flat = (offset + scale * flat).clip(low, high)
        if np.dtype(leaf.dtype).kind != "f":
            flat = flat.round()
    return cast_values(flat, leaf.dtype).reshape(-1, *leaf.shape)


def get_mask_size(actions: dict[str, Leaf]) -> int:
    """Return the size of the stored mask, which has an entry for each policy output."""
    return sum(map(_count_outputs, actions.values()))


def count_mask_entries(actions: dict[str, Leaf]) -> int:
    """Return the size of the env's mask, which has no entries for continuous actions."""
    return sum(sum(leaf.counts) for leaf in actions.values() if leaf.kind == "categories")


def flatten_mask(
    actions: dict[str, Leaf], mask: Any, batch_shape: tuple[int, ...] = (), device: Any = None
) -> Any:
    """Convert the env's `mask` to boolean [*batch_shape, get_mask_size(actions)] on `device`.

    `mask` is one array for all discrete actions, or is nested like the action space.
    """
    if isinstance(mask, Mapping) or (isinstance(mask, tuple) and not np.isscalar(mask[0])):
        discrete_leaves = (leaf for leaf in actions.values() if leaf.kind == "categories")
        mask = tuple(select_leaf(leaf, [mask])[0] for leaf in discrete_leaves)
    flat = _concatenate_mask(mask, batch_shape, device) != 0
    if (size := flat.shape[-1]) != (expected_size := count_mask_entries(actions)):
        raise ValueError(f"has {size} entries, and the actions have {expected_size} choices")
    return expand_mask(actions, flat)


def expand_mask(actions: dict[str, Leaf], mask: Any) -> Any:
    """Insert True for each continuous output into `mask`, a boolean array or tensor.

    Its last axis grows from `count_mask_entries(actions)` to `get_mask_size(actions)`.
    """
    if all(leaf.kind == "categories" for leaf in actions.values()):
        return mask
    xp, segments = get_namespace(get_device(mask)), []
    for leaf in actions.values():
        size = _count_outputs(leaf)
        if leaf.kind == "categories":
            segments.append(mask[..., :size])
            mask = mask[..., size:]
        else:
            segments.append(xp.ones((*mask.shape[:-1], size), dtype=xp.bool, device=mask.device))
    return xp.concatenate(segments, -1)


def _is_array_space(space: spaces.Space) -> bool:
    return isinstance(space, _ARRAY_SPACES) and 0 not in _get_shape(space)


def _get_shape(space: spaces.Space) -> tuple[int, ...]:
    return tuple(map(int, space.shape or ()))


def _make_bounded_leaf(space: Any, path: SpacePath) -> Leaf:
    """Return the leaf of an action or a discrete observation."""
    kind: Literal["numbers", "categories"] = "categories"
    if isinstance(space, spaces.Box):
        kind, low, high = "numbers", space.low, space.high
    elif isinstance(space, spaces.MultiBinary):
        low, high = np.zeros(space.shape, int), np.ones(space.shape, int)
    else:
        counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
        low, high = space.start, space.start + (counts.astype(np.int64) - 1)
    bounds = tuple(np.ravel(low).tolist()), tuple(np.ravel(high).tolist())
    return Leaf(kind, _get_shape(space), space.dtype.name, path, *bounds)


def _to_path_element(key: Any) -> Any:
    """Convert a Dict `key` to built-in types; a checkpoint with an enum could not be loaded."""
    if isinstance(key, str):
        return "".join(key)
    if isinstance(key, int | np.integer):
        return _INTEGER_KEY, int(key)
    raise OptionError(f"the keys of a Dict space must be strings or integers, not {key!r}")


def _make_field_name(root: str, path: SpacePath, leaves: dict[str, Leaf]) -> str:
    name = root
    for element in path:
        tag, key = element if isinstance(element, tuple) else (None, element)
        name += f".{_BRANCH}{key}" if tag == _BRANCH else f".{key}"
    while name in leaves:  # the key "a.b" collides with the key "b" inside "a"
        name += "_"
    return name


def _select_branch_leaf(leaf: Leaf, sample: Any) -> Any:
    for element in leaf.path:
        tag, key = element if isinstance(element, tuple) else (None, element)
        if tag != _BRANCH:
            sample = sample[key]
        elif sample[0] == key:
            sample = sample[1]
        elif leaf.low:
            return np.reshape(leaf.low, leaf.shape)
        else:
            return np.zeros(leaf.env_shape or leaf.shape, leaf.dtype)
    return sample


def _unflatten(columns: dict[SpacePath, list[Any]]) -> list[Any]:
    """Build N nested samples from N values of each leaf."""
    if () in columns:
        return columns[()]
    elements: list[Any] = list(dict.fromkeys(path[0] for path in columns))
    children = [
        _unflatten({path[1:]: column for path, column in columns.items() if path[0] == element})
        for element in elements
    ]
    rows = list(zip(*children, strict=True))
    if has_branches(tuple(elements)):
        return [(index, branches[index]) for index, *branches in rows]
    if elements[0] == 0:
        return rows
    keys = [element[1] if isinstance(element, tuple) else element for element in elements]
    return [dict(zip(keys, row, strict=True)) for row in rows]


def _split_rows(leaf: Leaf, values: np.ndarray) -> list[Any]:
    """Convert [N, ...] policy actions to N env actions: ints for Discrete, otherwise arrays."""
    if leaf.kind == "categories" and not leaf.shape:
        return (values + int(leaf.low[0]) if leaf.low[0] else values).tolist()
    rows = to_env_action_values(leaf, values)
    return list(rows) if leaf.shape else [np.asarray(row) for row in rows]


def _concatenate_mask(mask: Any, batch_shape: tuple[int, ...], device: Any) -> Any:
    if isinstance(mask, tuple):  # Gymnasium's mask for a MultiDiscrete space is a tuple of arrays
        children = [_concatenate_mask(child, batch_shape, device) for child in mask]
        return get_namespace(device).concatenate(children, -1)
    return to_array(mask, device).reshape(*batch_shape, -1)


def _count_outputs(leaf: Leaf) -> int:
    return sum(leaf.counts) if leaf.kind == "categories" else leaf.size
