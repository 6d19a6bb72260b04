"""The tensor storage equals the NumPy storage, stays on its device, and is used when it fits."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import FrameStackObservation
from helpers import create_test_trainer, mark_slow, wait_until
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map
from toy_envs import NoiseEnv

from asyncrl.config import ReplayConfig
from asyncrl.envs.factory import resolve_env
from asyncrl.learner.replay import buffer, storage
from asyncrl.learner.replay.sequence_buffer import SequenceBuffer
from asyncrl.learner.replay.storage import ArrayStorage, TensorStorage, allocate_storage
from asyncrl.spec import TERMINATED, TRUNCATED, Field, allocate_arrays
from asyncrl.utils.arrays import to_numpy

GB = 10**9
GB_SCHEMA = {"obs": Field((GB,), "uint8")}
TARGET_FIELDS = {"policy": Field((4,), "float32")}
CONFIG = ReplayConfig(envs=4, rollout=8, replay_size=320, n_step=3, priority=0.5, minibatch=16)
OPTIONS = {"replay_warmup": 0, "replay_ratio": 2, "replay_size": 100, "minibatch": 16}
MUZERO_OPTIONS = OPTIONS | {"algo": "muzero", "simulations": 4, "unroll": 3, "priority": 0.5}
CONTINUOUS_ACTIONS = spaces.Box(-1, 1, (2,))


def create_image_space(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


def make_stacked_env(frame_shape=(24, 24), depth=4, **options):
    env = NoiseEnv(create_image_space(*frame_shape), length=11, **options)
    return FrameStackObservation(env, depth)


ENVS = {
    "vector_with_mask": partial(NoiseEnv, length=5, masked="info"),
    "gray_stack": make_stacked_env,
    "rgb_stack": partial(make_stacked_env, (24, 24, 3), 2),
    "one_frame_stack": partial(make_stacked_env, depth=1),
    "not_a_stack": partial(
        NoiseEnv, spaces.Dict(image=create_image_space(4, 24, 24), code=spaces.Discrete(3)), None, 7
    ),
}


class CheckedStorage(TensorStorage):
    """Rejects duplicate rows in a write, whose result on a GPU is nondeterministic."""

    def write(self, name, rows, values):
        assert len(np.unique(rows)) == rows.size
        super().write(name, rows, values)


def force_tensor_storage(monkeypatch):
    def allocate(schema, capacity, device, activation_bytes):
        return CheckedStorage(schema, capacity, device)

    monkeypatch.setattr(buffer, "allocate_storage", allocate)


def collect_chunks(env, count):
    """Return the spec, and the arrays of consecutive chunks with random policy targets."""
    chunks, rng = [], np.random.default_rng(0)
    with create_test_trainer(env, algo="apex", **OPTIONS) as (learner, sampler):
        for _ in range(count):
            chunk = sampler.acquire_chunk()
            arrays = {name: view.numpy().copy() for name, view in chunk.get_views().items()}
            chunks.append(arrays | {"policy": rng.random((9, 4, 4), np.float32)})
            chunk.release()
    return learner.algorithm.spec, chunks


def exercise_replay(spec, chunks, device):
    """Add each chunk, then sample and update the buffer. Return everything that was read."""
    replay, results = SequenceBuffer(CONFIG, spec, 4, TARGET_FIELDS, 4, device), []
    rng = np.random.default_rng(0)
    for chunk in chunks:
        replay.add_steps(
            np.arange(4), {k: torch.tensor(v, device=device) for k, v in chunk.items()}
        )
        rows = replay.sample_indices(rng.random((2, 16)))
        replay.update_priorities(rows, rng.random(32))
        unique_rows = replay.get_unique_rows(rows[:8])
        targets = {"policy": rng.random((len(unique_rows), 4), np.float32)}
        replay.update_targets(unique_rows, targets, replay.insertion_id - 1)
        results.append((rows, replay.get_transitions(rows), replay.get_sequences(rows)))
    return results


@pytest.mark.parametrize("env_name", ENVS)
def test_tensor_storage_returns_same_batches_as_array_storage(env_name, device, monkeypatch):
    spec, chunks = collect_chunks(ENVS[env_name], 14)  # every ring wraps around
    assert any((chunk["done_flags"][1:] == TRUNCATED).any() for chunk in chunks)
    for chunk in chunks:
        chunk["done_flags"][:, 0] = TERMINATED * (chunk["done_flags"][:, 0] > 0)
    expected = exercise_replay(spec, chunks, "cpu")
    force_tensor_storage(monkeypatch)
    actual = exercise_replay(spec, chunks, device)
    assert_close(tree_map(to_numpy, actual), expected, rtol=0, atol=0)
    for tensor in actual[-1][1].steps.values():
        assert tensor.device.type == device
        assert tensor.is_contiguous()


@pytest.mark.parametrize("color_count", [1, 3])
def test_is_shifted_detects_change_of_any_byte(color_count, device):
    frames = np.random.default_rng(0).integers(256, size=(2, 4 * color_count), dtype=np.uint8)
    next_stack = frames[:, color_count:]
    changes = np.eye(next_stack.size, dtype=np.uint8).reshape(-1, *next_stack.shape)
    stacks = np.tile(frames[:, :-color_count], (len(changes), 1, 1))
    expected = changes[:, :, -color_count:].any((1, 2))  # only the newest frame may differ
    for backend in ArrayStorage({}, 0), TensorStorage({}, 0, device):
        arguments = backend.convert(stacks), backend.convert(next_stack ^ changes), color_count
        assert np.array_equal(backend.is_shifted(*arguments), expected)


@pytest.mark.parametrize(
    ("env", "options"),
    [
        (make_stacked_env, {"algo": "apex"}),
        (ENVS["vector_with_mask"], {"algo": "apex", "policies": 2}),
        (partial(NoiseEnv, actions=CONTINUOUS_ACTIONS), {"algo": "sac"}),
        (partial(NoiseEnv, actions=CONTINUOUS_ACTIONS), {"algo": "td3", "priority": 0.5}),
        (ENVS["vector_with_mask"], MUZERO_OPTIONS),
        mark_slow(make_stacked_env, MUZERO_OPTIONS),
        mark_slow("mpe2.simple_adversary_v3:parallel_env", {"algo": "apex"}),
    ],
    ids=["apex", "population", "sac", "td3", "muzero", "muzero_images", "teams"],
)
def test_training_gives_identical_state_with_either_storage(env, options, monkeypatch):
    def train():
        with create_test_trainer(env, seed=1, **OPTIONS | options) as (learner, sampler):
            for _ in range(8):
                learner.run_iteration(sampler)
        assert learner.algorithm.version > 8
        return [leaf for leaf in tree_leaves(learner.state_dict()) if torch.is_tensor(leaf)]

    expected = train()
    force_tensor_storage(monkeypatch)
    assert_close(train(), expected, rtol=0, atol=0)


@pytest.mark.slow
def test_reanalysis_worker_reads_and_updates_tensor_storage(device, monkeypatch):
    force_tensor_storage(monkeypatch)
    options = MUZERO_OPTIONS | {"reanalysis": 1, "reanalysis_workers": 1, "replay_size": 4000}
    with create_test_trainer(ENVS["vector_with_mask"], **options, device=device) as trainer:
        learner, sampler = trainer
        learner.run_iteration(sampler)
        algorithm, reanalyzer = learner.algorithm, learner.algorithm._reanalyzer
        # No further step is collected, so only the worker can store this policy.
        algorithm.actor.model.heads.bias.data[-4:] = torch.tensor([0.0, 40, 80, 120])
        monkeypatch.setattr(algorithm.actor, "act", create_zero_policy)
        batches, threshold = [], algorithm._prefetch_count  # the first request has the old weights
        wait_until(
            lambda: (
                batches.append(algorithm.sample_batch(1)[1])
                or reanalyzer.delegated_count > threshold
            )
        )
    policies, observations = batches[-1].steps["policy"][:, 0], batches[-1].first_observations
    best_actions = (observations["obs.action_mask"] * torch.arange(1, 5, device=device)).argmax(1)
    assert (policies.gather(1, best_actions[:, None]) > 0.99).all()


def create_zero_policy(step):
    """Replace the learner's search, so that its targets differ from the worker's."""
    return {"policy": step["state"].new_zeros(len(step["state"]), 4)}, step["state"]


def test_replay_keeps_observations_on_fake_gpu(monkeypatch):
    def record_host_transfer(tensor):
        host_transfers.append((tensor.dtype, tensor.shape))
        return np.ones(tensor.shape, bool)

    host_transfers, spec = [], resolve_env(partial(make_stacked_env, masked="info"), {}).spec
    set_gpu_memory(monkeypatch, free_gb=8, total_gb=8)
    monkeypatch.setattr(storage, "to_numpy", record_host_transfer)
    arrays = allocate_arrays(spec.fields | TARGET_FIELDS, 9 * 4)
    chunk = {name: array.reshape(9, 4, *array.shape[1:]) for name, array in arrays.items()}
    chunk["done_flags"][[0, 5]] = TRUNCATED
    with FakeTensorMode():  # it rejects mixed devices, synchronization and data-dependent shapes
        for name in chunk.keys() - {"reward", "done_flags"}:
            chunk[name] = torch.from_numpy(chunk[name]).to("cuda")
        replay = SequenceBuffer(CONFIG, spec, 4, TARGET_FIELDS, 4, "cuda")
        replay.add_steps(np.arange(4), chunk)
        rows = replay.sample_indices(np.full((1, 8), 0.5))
        for policies in torch.zeros(8, 4, device="cuda"), np.zeros((8, 4), np.float32):
            replay.update_targets(rows, {"policy": policies}, replay.insertion_id)
        transitions, sequences = replay.get_transitions(rows), replay.get_sequences(rows)
    assert host_transfers == [(torch.bool, (8 * 4,))]
    observations = sequences.first_observations, sequences.next_observations
    gathered = transitions.steps, transitions.next_observations, sequences.steps["policy"]
    assert all(tensor.is_cuda for tensor in tree_leaves([observations, gathered]))


def set_gpu_memory(monkeypatch, free_gb, total_gb):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda *_: (free_gb * GB, total_gb * GB))


@pytest.mark.parametrize(
    ("free_gb", "total_gb", "activation_gb", "available_gb"),
    [(5, 6, 0, 3), (24, 80, 0, 4), (24, 80, 3, 1)],
)
def test_allocate_storage_leaves_reserve_free(
    free_gb, total_gb, activation_gb, available_gb, monkeypatch, caplog
):
    set_gpu_memory(monkeypatch, free_gb, total_gb)
    monkeypatch.setattr(storage, "allocate_arrays", lambda *_: {})
    allocate = partial(allocate_storage, device="cuda", activation_bytes=activation_gb * GB)
    with FakeTensorMode():
        assert isinstance(allocate(GB_SCHEMA, available_gb), TensorStorage)
        assert not caplog.messages
        assert isinstance(allocate(GB_SCHEMA, available_gb + 1), ArrayStorage)
    (message,) = caplog.messages
    assert f"its {available_gb + 1}.0 GB could not" in message
    assert f"({available_gb}.0 GB is available" in message


def test_allocate_storage_uses_host_after_out_of_memory_error(monkeypatch, caplog):
    def fail_allocation(*_):
        set_gpu_memory(monkeypatch, free_gb=1, total_gb=8)
        raise torch.OutOfMemoryError

    set_gpu_memory(monkeypatch, free_gb=8, total_gb=8)
    monkeypatch.setattr(storage, "allocate_tensors", fail_allocation)
    assert isinstance(allocate_storage(TARGET_FIELDS, 1000, "cuda", 0), ArrayStorage)
    (message,) = caplog.messages
    assert "its 16.0 kB could not be allocated on the GPU (0 bytes is available" in message


@pytest.mark.gpu
@pytest.mark.parametrize("fits", [True, False])
@pytest.mark.parametrize("options", [{"algo": "apex"}, MUZERO_OPTIONS], ids=["apex", "muzero"])
def test_gpu_training_uses_gpu_storage_if_it_fits(options, fits, monkeypatch, caplog):
    options = OPTIONS | options | {"device": "cuda"}
    with create_test_trainer(make_stacked_env, **options) as (learner, sampler):
        if not fits:
            set_gpu_memory(monkeypatch, free_gb=1, total_gb=8)
        for _ in range(4):
            learner.run_iteration(sampler)
    assert learner.algorithm.version > 0
    observations = learner.algorithm.batcher.replay.get_observations(np.arange(4))["obs"]
    assert observations.is_cuda if fits else isinstance(observations, np.ndarray)
    assert caplog.text.count("replay buffer is in host memory") == (not fits)


@pytest.mark.gpu
def test_tensor_storage_addresses_more_than_4_gib():
    schema, capacity = {"obs": Field((84 * 84, 1), "uint8")}, 700_000
    if torch.cuda.mem_get_info()[0] < 6 * GB:
        pytest.skip("needs 6 GB of free GPU memory")
    tensors, rows = TensorStorage(schema, capacity, "cuda"), np.arange(999, capacity, 1000)
    frames = torch.randint(256, (len(rows), 84 * 84, 1), dtype=torch.uint8, device="cuda")
    tensors.write("obs", rows, frames)
    assert torch.equal(tensors.read(["obs"], rows)["obs"], frames)
    assert torch.equal(tensors._tensors["obs"][-1], frames[-1])
