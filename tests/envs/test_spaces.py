"""Every fixed-size space, as an observation space and as an action space."""

import io
from dataclasses import asdict
from enum import StrEnum
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import create_test_trainer
from hypothesis import given, settings
from hypothesis import strategies as st
from toy_envs import CounterEnv, NoiseEnv

from asyncrl.envs.factory import resolve_env
from asyncrl.envs.spaces import (
    count_mask_entries,
    expand_mask,
    flatten_mask,
    get_action_leaves,
    get_observation_leaves,
    make_box_leaf,
    select_leaf,
    to_env_action_values,
    to_env_actions,
    to_stored_layout,
    write_leaf,
)
from asyncrl.errors import OptionError, RunError
from asyncrl.spec import EnvSpec, Leaf

FLOAT_BOUNDS = [(-1, 1), (0.1, 0.3), (-np.inf, np.inf), (5, np.inf), (-np.inf, -2), (2, 2)]
IMAGE_SHAPES = [(20, 21), (20, 21, 3), (2, 20, 21), (2, 21, 20, 3), (2, 3, 20, 22)]
MIXED_ACTION_SPACE = spaces.Dict(
    [
        ("z", spaces.Discrete(2)),
        ("aim", spaces.Box(-1, 1, (2,))),
        ("a", spaces.MultiDiscrete([1, 2])),
    ]
)

deterministic_settings = partial(settings, derandomize=True, deadline=None, database=None)
small_shapes = st.lists(st.integers(1, 3), max_size=3).map(tuple)


@st.composite
def box_spaces(draw, shapes):
    dtype = draw(st.sampled_from(["float32", "float64", "uint8", "int16", "int64", "bool"]))
    integer_bounds = [(0, 1)] if dtype == "bool" else [(0, 255), (3, 7)]
    bounds = draw(st.sampled_from(FLOAT_BOUNDS if "float" in dtype else integer_bounds))
    return spaces.Box(*bounds, draw(shapes), dtype)


@st.composite
def multi_discrete_spaces(draw):
    shape = draw(small_shapes.filter(len))
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    return spaces.MultiDiscrete(rng.integers(1, 5, shape), start=rng.integers(-2, 3, shape))


def nested_spaces(box_shapes):
    leaf_spaces = st.one_of(
        box_spaces(box_shapes),
        st.builds(spaces.Discrete, st.integers(1, 5), start=st.integers(-3, 3)),
        multi_discrete_spaces(),
        st.builds(spaces.MultiBinary, small_shapes.filter(len)),
    )

    def make_dict_space(keys, subspaces):
        return spaces.Dict(list(zip(keys, subspaces, strict=False)))

    def container_spaces(subspaces):
        children = st.lists(subspaces, min_size=1, max_size=3)
        keys = st.sampled_from([["a", "b", "a.b"], ["b", "a", "0"], [0, 1, 5]])
        dict_spaces = st.builds(make_dict_space, keys, children)
        return children.map(spaces.Tuple) | children.map(spaces.OneOf) | dict_spaces

    return st.recursive(leaf_spaces, container_spaces, max_leaves=6)


observation_spaces = nested_spaces(small_shapes | st.sampled_from(IMAGE_SHAPES))
action_spaces = nested_spaces(small_shapes)


def flatten_sample(sample):
    if isinstance(sample, dict | tuple):
        children = sample.values() if isinstance(sample, dict) else sample
        return [value for child in children for value in flatten_sample(child)]
    return np.ravel(sample).astype("float32").tolist()


@deterministic_settings(max_examples=150)
@given(action_spaces, st.integers(0, 99))
def test_env_actions_are_in_action_space_for_arrays_and_tensors(space, seed):
    leaves, rng = get_action_leaves(space), np.random.default_rng(seed)
    actions = {
        name: rng.integers(np.reshape(leaf.counts, leaf.shape), size=(5, *leaf.shape))
        if leaf.kind == "categories"
        else rng.normal(0, 2, (5, *leaf.shape)).astype("float32")
        for name, leaf in leaves.items()
    }
    assert [space.contains(action) for action in to_env_actions(leaves, actions)] == [True] * 5
    for name, leaf in leaves.items():
        actual = to_env_action_values(leaf, torch.tensor(actions[name])).numpy()
        expected = to_env_action_values(leaf, actions[name])
        np.testing.assert_array_equal(actual, expected, strict=True)


@deterministic_settings(max_examples=150)
@given(observation_spaces, st.integers(0, 99))
def test_write_leaf_stores_every_observed_value(space, seed):
    space.seed(seed)
    observation, (leaves, ignored_keys) = space.sample(), get_observation_leaves(space)
    stored_values = []
    for leaf in leaves.values():
        out = np.zeros((1, *leaf.shape), leaf.dtype)
        write_leaf(leaf, select_leaf(leaf, [observation]), out)
        stored_values += out.astype("float32").flatten().tolist()
    for value in flatten_sample(observation):
        stored_values.remove(value)
    assert not ignored_keys
    assert not stored_values or "OneOf" in repr(space)  # inactive branches are padding


@deterministic_settings(max_examples=25)
@given(observation_spaces, action_spaces)
def test_any_spaces_train_and_spec_round_trips(observation_space, action_space):
    env = partial(NoiseEnv, observation_space, action_space, length=5)
    with create_test_trainer(env, envs=2, previous_action=True) as (learner, sampler):
        learner.run_iteration(sampler)
        assert (learner.steps, learner.episodes.count) == (16, 2)
    spec, file = resolve_env(env, {}).spec, io.BytesIO()
    torch.save(asdict(spec), file)
    assert EnvSpec.from_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True)) == spec


@pytest.mark.parametrize(
    ("shape", "to_hwc"),
    [
        ((24, 32), lambda image: image[..., None]),
        ((24, 32, 3), lambda image: image),
        ((3, 24, 32), lambda image: np.moveaxis(image, 0, 2)),
        ((4, 24, 32, 3), lambda image: np.concatenate(image, 2)),
        ((4, 3, 24, 32), lambda image: np.moveaxis(np.concatenate(image), 0, 2)),
    ],
)
def test_images_in_any_layout_are_stored_as_hwc(shape, to_hwc):
    box = spaces.Box(0, 255, shape, np.uint8)
    leaf, images = make_box_leaf(box), [box.sample(), box.sample()]
    stored = np.zeros((2, *leaf.shape), leaf.dtype)
    write_leaf(leaf, images, stored)
    assert (leaf.kind, leaf.dtype) == ("image", "uint8")
    assert np.array_equal(stored, [to_hwc(image) for image in images])
    assert np.array_equal(stored, to_stored_layout(leaf, np.array(images)))
    tensor = torch.zeros(stored.shape, dtype=torch.uint8)
    write_leaf(leaf, torch.tensor(np.array(images)), tensor)
    assert np.array_equal(tensor, stored)


def test_make_box_leaf_stores_non_pixel_bytes_as_float():
    assert make_box_leaf(spaces.Box(0, 1, (24, 24), np.uint8)).dtype == "float32"


@pytest.mark.parametrize(
    ("low", "high", "expected"),
    [
        (2, 6, [2, 4, 6]),
        (5, np.inf, [5, 6, 7]),
        (-np.inf, np.inf, [-1, 0, 1]),
        (np.finfo("float32").min, np.finfo("float32").max, [-1, 0, 1]),
    ],
)
def test_to_env_actions_scales_to_bounded_and_unbounded_boxes(low, high, expected):
    leaves = get_action_leaves(spaces.Box(low, high, ()))
    assert to_env_actions(leaves, {"action": np.float32([-1, 0, 1])}) == expected


def test_write_leaf_accepts_scalars_mixed_with_size_one_arrays():
    leaf, out = Leaf("numbers", (), "float32"), np.zeros(2, "float32")
    write_leaf(leaf, [10.0, np.array([-0.5])], out)
    assert out.tolist() == [10, -0.5]
    with pytest.raises(ValueError, match=r"has shape \(3,\), not \(\)"):
        write_leaf(leaf, [10.0, np.zeros(3)], out)


def test_leaf_path_stores_enum_key_as_str():
    key = StrEnum("Key", ["speed"]).speed
    (leaf,) = get_action_leaves(spaces.Dict({key: spaces.Discrete(2)})).values()
    assert [type(element) for element in leaf.path] == [str]


@pytest.mark.parametrize("space", [spaces.Text(3), spaces.Dict(a=spaces.Tuple([]))], ids=str)
def test_get_action_leaves_rejects_space_without_fixed_size(space):
    with pytest.raises(OptionError, match="fixed size"):
        get_action_leaves(space)


@pytest.mark.parametrize(
    "mask",
    [
        np.int8([0, 1, 1, 0, 1]),
        [False, True, True, False, True],
        (0, 1, 1, 0, 1),
        {"a": (np.int8([1]), np.int8([0, 1])), "aim": None, "z": np.int8([0, 1])},
    ],
)
def test_flatten_mask_accepts_flat_or_nested_and_allows_continuous_actions(mask):
    leaves = get_action_leaves(MIXED_ACTION_SPACE)
    assert flatten_mask(leaves, mask).tolist() == [0, 1, 1, 1, 1, 0, 1]


def test_conversions_export_with_dynamic_batch_size():
    leaves = get_action_leaves(MIXED_ACTION_SPACE)
    image_leaf = make_box_leaf(spaces.Box(0, 255, (2, 20, 21, 3), np.uint8))
    rng = np.random.default_rng(0)

    class Conversions(torch.nn.Module):
        def forward(self, actions, images, masks):
            return (
                to_env_action_values(leaves["action.aim"], actions),
                to_stored_layout(image_leaf, images),
                expand_mask(leaves, masks),
            )

    def sample_inputs(batch_size):
        return (
            rng.normal(0, 2, (batch_size, 2)).astype("float32"),
            rng.integers(256, size=(batch_size, *image_leaf.env_shape), dtype="uint8"),
            rng.random((batch_size, count_mask_entries(leaves))) < 0.5,
        )

    example, inputs = tuple(map(torch.tensor, sample_inputs(2))), sample_inputs(5)
    dynamic_shapes = [{0: torch.export.Dim("batch")}] * 3
    program = torch.export.export(Conversions(), example, dynamic_shapes=dynamic_shapes)
    outputs = program.module()(*map(torch.tensor, inputs))
    for actual, expected in zip(outputs, Conversions()(*inputs), strict=True):
        np.testing.assert_array_equal(actual.numpy(), expected, strict=True)


@pytest.mark.parametrize("mask_location", ["observation", "info"])
def test_training_respects_nested_mask_of_mixed_action(mask_location):
    class NestedMaskEnv(CounterEnv):
        action_space = spaces.Tuple([spaces.Box(-1, 1, (2,)), spaces.Discrete(3)])
        if mask_location == "observation":
            mask_space = spaces.Tuple([spaces.MultiBinary(1), spaces.MultiBinary(3)])
            observation_space = spaces.Dict(
                step_count=CounterEnv.observation_space, action_mask=mask_space
            )

        def reset(self, **kwargs):
            return self.attach_mask(super().reset(**kwargs)[0])

        def step(self, action):
            if action[1] != self.count[0]:
                raise RunError(f"action {action[1]} is masked")
            step_count, *results, _ = super().step(action)
            observation, info = self.attach_mask(step_count)
            return observation, *results, info

        def attach_mask(self, step_count):
            mask = {"action_mask": (None, np.arange(3) == step_count)}
            if mask_location == "observation":
                return {"step_count": step_count} | mask, {}
            return step_count, mask

    with create_test_trainer(NestedMaskEnv, core="lstm") as (learner, sampler):
        for _ in range(3):
            learner.run_iteration(sampler)
        assert learner.episodes.return_mean == 3
