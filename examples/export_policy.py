"""Trains a recurrent policy, exports it, and runs an episode with onnxruntime alone."""

import gymnasium
import numpy as np
import onnxruntime

import asyncrl
from asyncrl.results.exporting import export

run = asyncrl.fit("CartPole-v1", core="gru", core_size=32, steps=30_000)
export(run.dir, run.dir / "policy.onnx")

policy = onnxruntime.InferenceSession(run.dir / "policy.onnx")
state = np.zeros((1, policy.get_inputs()[-1].shape[1]), np.float32)  # zeros start an episode

env = gymnasium.make("CartPole-v1")
observation, _ = env.reset(seed=0)
episode_return, done = 0.0, False
while not done:
    actions, state = policy.run(None, {"obs": observation[None], "state": state})
    observation, reward, terminated, truncated, _ = env.step(actions[0])
    episode_return, done = episode_return + float(reward), terminated or truncated
print(f"The exported policy's episode return is {episode_return:g}.")
