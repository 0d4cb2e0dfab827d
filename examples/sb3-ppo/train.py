"""Stable-Baselines3's PPO on CartPole. It knows nothing of Stoker."""

import argparse

from stable_baselines3 import PPO

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=50_000)
parser.add_argument("--lr", type=float, default=3e-4)
parser.add_argument("--clip", type=float, default=0.2)
parser.add_argument("--batch", type=int, default=64)
parser.add_argument("--seed", type=int, default=0)
options = parser.parse_args()

model = PPO(
    "MlpPolicy",
    "CartPole-v1",
    options.lr,
    batch_size=options.batch,
    clip_range=options.clip,
    seed=options.seed,
    verbose=1,
    tensorboard_log="runs",
)
model.learn(options.steps)
model.save("model.zip")
