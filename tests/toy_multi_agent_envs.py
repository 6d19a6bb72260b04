"""Small multi-agent envs with known optimal policies and returns."""

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

TIMESTEP_SPACE = spaces.Box(0, 1000, (1,), np.float32)


class StaggeredAgentsEnv(ParallelEnv):
    """Every agent, even an inactive one, gets the reward 2 ** t for step t.

    All agents observe t through one array that is modified in place. active_0 always acts. idle_0
    is inactive in steps 1 to 4. late_0 joins at step 2 and is truncated at step 4, when early_0 is
    terminated. The episode is truncated at step 6.
    """

    possible_agents = ("active_0", "idle_0", "late_0", "early_0")

    def __init__(self):
        self.timestep = np.zeros(1, np.float32)

    def observation_space(self, agent):
        return TIMESTEP_SPACE

    def action_space(self, agent):
        return spaces.Discrete(2, start=5)

    def state(self):
        return self.timestep + 100

    def reset(self, seed=None, options=None):
        self.timestep[:], self.agents = 0, ["active_0", "idle_0", "early_0"]
        return self.get_observations(), {}

    def step(self, actions):
        assert actions.keys() == self.get_observations().keys()
        assert set(actions.values()) <= {5, 6}
        rewards = dict.fromkeys(self.possible_agents, 2 ** self.timestep[0])
        self.timestep += 1
        timestep = self.timestep[0]
        self.agents += ["late_0"] * int(timestep == 2)
        observations = self.get_observations()
        terminated = {"early_0": timestep == 4}
        truncated = {a: timestep == (4 if a == "late_0" else 6) for a in self.agents}
        self.agents = [a for a in self.agents if not (terminated.get(a) or truncated[a])]
        return observations, rewards, terminated, truncated, {}

    def get_observations(self):
        is_idle = 1 <= self.timestep[0] <= 4
        return {a: self.timestep for a in self.agents if not (a == "idle_0" and is_idle)}


class SpeakerListenerEnv(ParallelEnv):
    """The speaker observes a bit and sends a number; the listener must output the bit."""

    possible_agents = ("speaker", "listener")

    def __init__(self, reward=1.0, rewards_unknown_agent=False):
        self.reward, self.rewards_unknown_agent = reward, rewards_unknown_agent

    def observation_space(self, agent):
        return spaces.Box(-1, 1, (1 if agent == "listener" else 2,), np.float32)

    def action_space(self, agent):
        return spaces.Box(-1, 1, (1,), np.float32) if agent == "speaker" else spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.bit, self.agents = self.rng.integers(2), list(self.possible_agents)
        return {"speaker": np.eye(2, dtype=np.float32)[self.bit]}, {}

    def step(self, actions):
        if "speaker" in actions:
            rewards = {"unknown": 0} if self.rewards_unknown_agent else {}
            return {"listener": actions["speaker"]}, rewards, {}, {}, {}
        rewards = dict.fromkeys(self.agents, self.reward * (actions["listener"] == self.bit))
        terminated, self.agents = dict.fromkeys(self.agents, True), []
        return {}, rewards, terminated, {}, {}


class NimEnv(AECEnv):
    """Players take one or two of four sticks. The last to take wins, which player 0 can force."""

    possible_agents = (0, 1)
    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def observation_space(self, agent):
        return spaces.Dict(observation=spaces.MultiBinary(5), action_mask=spaces.MultiBinary(2))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.stick_count, self.agents, self.agent_selection = 4, [0, 1], 0
        self.rewards, self._cumulative_rewards = {0: 0, 1: 0}, {0: 0, 1: 0}
        self.terminations, self.truncations = {0: False, 1: False}, {0: False, 1: False}
        self.infos = {0: {}, 1: {}}

    def observe(self, agent):
        mask = np.array([True, self.stick_count > 1], np.int8)
        return {"observation": np.eye(5, dtype=np.int8)[self.stick_count], "action_mask": mask}

    def step(self, action):
        if self.terminations[agent := self.agent_selection]:
            return self._was_dead_step(action)
        self.stick_count -= action + 1
        assert self.stick_count >= 0, "a masked action was taken"
        if not self.stick_count:
            self.rewards, self.terminations = {agent: 1, 1 - agent: -1}, {0: True, 1: True}
        self.agent_selection = 1 - agent
        return self._accumulate_rewards()

    def render(self):
        return np.full((16, 16, 3), 60 * self.stick_count, np.uint8)
