"""Run directories of checkpoint format 1, which fixtures/create_runs.py wrote, remain usable."""

import json
import shutil
from collections import Counter
from pathlib import Path

import onnxruntime
import pytest
import torch
from create_runs import RUN_OPTIONS, compute_actions, compute_greedy_returns, get_trust_option
from helpers import load_learner_state, mark_slow, read_metrics
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.testing import assert_close

import asyncrl
from asyncrl.artifacts.checkpoint import FORMAT_VERSION, restore_actor, select_member
from asyncrl.artifacts.run_directory import RunDirectory
from asyncrl.results.exporting import export
from asyncrl.results.plots import plot
from asyncrl.utils.torch_private import tree_leaves

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures/format1"
EXPECTED = json.loads((FIXTURE_DIRECTORY / "expected.json").read_text())


@pytest.fixture(params=RUN_OPTIONS)
def stored_run(request):
    """Return the path of a copy, which has the run's name."""
    return Path(shutil.copytree(FIXTURE_DIRECTORY / request.param, request.param))


def load_raw_checkpoint(run_directory):
    """Return the contents of the latest checkpoint, without migration."""
    return torch.load(max(run_directory.glob("checkpoints/step-*.pt")), weights_only=True)


def count_leaves(state):
    """Return the multiset of the tensors and scalars in `state`, independent of their names."""
    return Counter(
        (leaf.dtype, leaf.shape, leaf.numpy().tobytes()) if torch.is_tensor(leaf) else leaf
        for leaf in tree_leaves(state)
    )


def test_every_stored_run_is_covered():
    names = {path.name for path in FIXTURE_DIRECTORY.iterdir() if path.is_dir()}
    assert names == RUN_OPTIONS.keys() == EXPECTED.keys()


def test_actions_and_returns_equal_those_of_release(stored_run):
    expected, env_name = EXPECTED[stored_run.name], RUN_OPTIONS[stored_run.name]["env"]
    actual = {
        "greedy_actions": compute_actions(stored_run, env_name, greedy=True),
        "sampled_actions": compute_actions(stored_run, env_name, greedy=False),
        "returns": compute_greedy_returns(stored_run),
    }
    # Discrete actions must be equal. Rounding of continuous values depends on the processor.
    assert_close(actual, expected, rtol=1e-5, atol=1e-5)


def test_best_checkpoint_loads(stored_run):
    if read_metrics(stored_run)[-1]["episodes"]:
        assert asyncrl.load(stored_run, "best", **get_trust_option(stored_run))
    else:
        with pytest.raises(asyncrl.OptionError, match="has no return yet"):
            asyncrl.load(stored_run, "best")


def test_resume_without_new_steps_preserves_tensors_and_counters(stored_run):
    before, migrated_state = load_raw_checkpoint(stored_run), load_learner_state(stored_run)
    asyncrl.fit(run_dir=stored_run, **get_trust_option(stored_run))
    after = load_raw_checkpoint(stored_run)
    assert (before["format"], after["format"]) == (1, FORMAT_VERSION)
    assert count_leaves(migrated_state) == count_leaves(before["learner"])
    for key, value in migrated_state.items():
        assert count_leaves(after["learner"][key]) >= count_leaves(value), key
    for key in "steps", "episodes", "recent_returns":
        assert after["learner"][key] == before["learner"][key]
    assert after["restarts"] == before["restarts"]
    assert after["seconds"] >= before["seconds"]
    assert all(after["cost"][name] >= total for name, total in before["cost"].items())
    assert after["config"].items() >= before["config"].items()


def test_resume_trains_further_and_keeps_metrics(stored_run):
    before, records = select_member(RunDirectory(stored_run).load()), read_metrics(stored_run)
    steps = before.steps * 3 // 2  # includes a replay warm-up or a whole generation
    run = asyncrl.fit(run_dir=stored_run, steps=steps, **get_trust_option(stored_run))
    after = select_member(RunDirectory(stored_run).load())
    assert (run.stopped_by, run.restarts) == ("steps", 0)
    assert after.steps == read_metrics(stored_run)[-1]["steps"] >= steps
    assert read_metrics(stored_run)[: len(records)] == records
    parameters = [list(restore_actor(saved).model.parameters()) for saved in (before, after)]
    assert not all(map(torch.equal, *parameters, strict=True))


@pytest.mark.parametrize(
    "stored_run",
    [name if name == "appo" else mark_slow(name) for name in RUN_OPTIONS],
    indirect=True,
)
def test_export_writes_loadable_onnx_file(stored_run):
    teams = RunDirectory(stored_run).load().spec.teams
    for team_name in [team.name for team in teams] or [None]:
        export(stored_run, "policy.onnx", team=team_name, **get_trust_option(stored_run))
        assert onnxruntime.InferenceSession("policy.onnx").get_outputs()


def test_plot_draws_stored_metrics(stored_run):
    (axes,) = plot(stored_run, "curve.svg", x="steps", y="steps_per_s").axes
    assert axes.lines[0].get_ydata()[-1] == read_metrics(stored_run)[-1]["steps_per_s"]


@pytest.mark.parametrize("stored_run", ["appo"], indirect=True)
def test_tensorboard_continues_without_repeating_records(stored_run):
    (event_file,) = (stored_run / "tensorboard").iterdir()
    event_file.rename(event_file.with_name("events.out.tfevents.0"))  # first, on any system clock
    asyncrl.fit(run_dir=stored_run, steps=1088)
    events = EventAccumulator(str(stored_run / "tensorboard")).Reload().Scalars("steps")
    steps = [record["steps"] for record in read_metrics(stored_run)]
    assert [event.step for event in events] == steps == [32, 1024, 1056, 1088]


@pytest.mark.parametrize("stored_run", ["custom_encoder"], indirect=True)
def test_migration_keeps_weight_names_of_custom_encoder(stored_run):
    def get_custom_weights(weights, prefix):
        return {k.removeprefix(prefix): v for k, v in weights.items() if k.startswith(prefix)}

    raw, migrated = load_raw_checkpoint(stored_run)["learner"], load_learner_state(stored_run)
    expected = get_custom_weights(raw["model"], "trunks.0.encoder.first.module.")
    actual = get_custom_weights(migrated["model"], "trunks.0.encoder.input_layer.module.")
    assert {"first.parts.0.weight", "later.0.weight"} < actual.keys()
    assert_close(actual, expected, rtol=0, atol=0)
