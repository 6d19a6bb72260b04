"""Trains an agent until it reaches a target return, and runs one episode with it."""

import gymnasium

import asyncrl

run = asyncrl.fit("CartPole-v1", target_return=475)

agent, env = asyncrl.load(run.dir), gymnasium.make("CartPole-v1")
observation, info = env.reset(seed=0)
agent.reset()
episode_return, done = 0.0, False
while not done:
    observation, reward, terminated, truncated, info = env.step(agent.act(observation, greedy=True))
    episode_return, done = episode_return + float(reward), terminated or truncated
print(f"The agent's episode return is {episode_return:.0f}")
