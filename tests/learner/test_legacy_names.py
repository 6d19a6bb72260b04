"""A custom class with a legacy member name is rejected before the run starts."""

import sys
from pathlib import Path
from types import ModuleType

import pytest
from helpers import list_workers
from toy_algorithms import HillClimbing
from toy_multi_agent_envs import NimEnv

import asyncrl
from asyncrl.learner.algorithms.apex import Apex
from asyncrl.learner.algorithms.appo import Appo
from asyncrl.learner.batchers import FifoBatcher
from asyncrl.learner.legacy_names import CURRENT_NAMES
from asyncrl.models.actor_critic import PolicyActor
from asyncrl.models.q_network import QActor

CHANGELOG = Path(__file__).parents[2] / "CHANGELOG.md"


@pytest.fixture
def fit_custom(monkeypatch):
    """Return a function that trains an algorithm class as `--algo custom:Custom`."""
    module = ModuleType("custom")
    monkeypatch.setitem(sys.modules, "custom", module)

    def fit(cls, env="CartPole-v1", **options):
        module.Custom = cls
        defaults = {"device": "cpu", "mode": "async", "steps": 1, "envs": 4, "hidden": (4,)}
        return asyncrl.fit(env, algo="custom:Custom", **defaults | options)

    return fit


@pytest.fixture
def assert_rejected(fit_custom):
    def check(cls, message, **options):
        workers = list_workers()
        with pytest.raises(asyncrl.OptionError, match=message):
            fit_custom(cls, **options)
        assert not list(Path().iterdir())
        assert list_workers() == workers

    return check


def create_algorithm_class(owner, member_name):
    """Return an algorithm in which the component that derives from `owner` has `member_name`."""

    def add_member(base):
        return type("Legacy", (base,), {member_name: None})

    class WithActor(Appo):
        make_actor = add_member(PolicyActor)

    class WithOffPolicyActor(Apex):
        make_actor = add_member(QActor)

    class WithBatcher(Appo):
        def __init__(self, config, spec, peers, env_count):
            super().__init__(config, spec, peers, env_count)
            self.batcher = add_member(FifoBatcher)(env_count)

    return {
        "Algorithm": add_member(Appo),
        "OffPolicy": add_member(Apex),
        "Evolution": add_member(HillClimbing),
        "Actor": WithActor,
        "OffPolicyActor": WithOffPolicyActor,
        "Feed": WithBatcher,
    }[owner]


@pytest.mark.parametrize(
    ("owner", "old", "new"),
    [(owner, *pair) for owner, names in CURRENT_NAMES.items() for pair in names.items()],
)
def test_legacy_name_is_rejected_and_in_changelog(assert_rejected, owner, old, new):
    assert_rejected(create_algorithm_class(owner, old), f"^Legacy .* rename {old} to {new}$")
    assert f"| `{owner}` | `{old}` | `{new}` |" in CHANGELOG.read_text()


@pytest.mark.parametrize("options", [{"policies": 2}, {"env": NimEnv}], ids=["population", "teams"])
def test_actor_without_base_class_is_rejected_inside_wrappers(assert_rejected, options):
    class StandaloneActor:
        def __init__(self, config, spec):
            actor = PolicyActor(config, spec)
            self.model, self.fields, self.state_size = actor.model, actor.fields, actor.state_size

        def prepare(self): ...

        def finish(self, step): ...

    class Custom(Appo):
        make_actor = StandaloneActor

    message = "prepare to on_weights_updated, rename finish to .*, derive from .*protocols.Actor"
    assert_rejected(Custom, message, **options)


def test_algorithm_without_base_class_is_rejected(assert_rejected):
    class Standalone:
        @staticmethod
        def settle(config, spec, chosen): ...

    assert_rejected(
        Standalone, "rename settle to resolve_config, derive from .*protocols.Algorithm"
    )


def test_class_is_checked_before_its_constructor_runs(assert_rejected):
    class Custom(Appo):
        def __init__(self, config, spec, peers, envs):
            super().__init__(config, spec, peers, envs)
            self.feed = [self.feed]  # would raise AttributeError

    assert_rejected(Custom, "rename feed to batcher")


def test_dynamic_instance_attribute_is_rejected(assert_rejected):
    class Custom(Appo):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            vars(self).update(tunable=("lr",))

    assert_rejected(Custom, "rename tunable to mutable_hyperparameters")


def test_legacy_names_of_other_interfaces_are_allowed(fit_custom):
    class Custom(Appo):
        add = batch = choose = cycle = finish = None

    assert fit_custom(Custom, mode="serial").steps > 0


def test_instance_attributes_may_have_names_of_legacy_methods(fit_custom):
    class Custom(Appo):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.defaults = self.batcher.batch = None

    assert fit_custom(Custom, mode="serial").steps > 0
