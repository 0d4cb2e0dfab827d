# Balances a pole on a cart with PPO, in a few seconds, using only Python's standard library.
# The program is inline, so this one file runs anywhere: locally, over NATS or in a pod.
name: ppo-cartpole
model: ppo
timeout: 10m
env:
  SEED: 7
  UPDATES: 40
command:
  - python3
  - -c
  - |
    import json
    import math
    import os
    import random

    Vector = list[float]
    Step = tuple[Vector, int, float]  # what was seen, what was done, and how likely that was

    HORIZON, BATCH, EPOCHS, CLIP, RATE, DISCOUNT = 500, 5000, 4, 0.2, 1.5, 0.98
    rng = random.Random(int(os.environ["SEED"]))


    def push(state: Vector, action: int) -> Vector:
        """One 20 ms step of a 1 kg cart with a 100 g pole that is 1 m long."""
        x, speed, angle, spin = state
        sin, cos = math.sin(angle), math.cos(angle)
        drive = ((10.0 if action else -10.0) + 0.05 * spin * spin * sin) / 1.1
        tilt = (9.8 * sin - cos * drive) / (0.5 * (4 / 3 - 0.1 * cos * cos / 1.1))
        thrust = drive - 0.05 * tilt * cos / 1.1
        return [x + 0.02 * speed, speed + 0.02 * thrust, angle + 0.02 * spin, spin + 0.02 * tilt]


    def chance_of_right(policy: Vector, seen: Vector) -> float:
        return 0.5 + 0.5 * math.tanh(sum(w * s for w, s in zip(policy, seen, strict=True)) / 2)


    def play(policy: Vector) -> list[Step]:
        state = [rng.uniform(-0.05, 0.05) for _ in range(4)]
        steps: list[Step] = []
        while len(steps) < HORIZON and abs(state[0]) < 2.4 and abs(state[2]) < 0.21:
            seen = [state[0], state[1] * 2, state[2] * 15, state[3] * 2]
            right = chance_of_right(policy, seen)
            action = int(rng.random() < right)
            steps.append((seen, action, right if action else 1 - right))
            state = push(state, action)
        return steps


    def improve(policy: Vector, episodes: list[list[Step]]) -> Vector:
        """Climbs PPO's clipped objective. An episode that reaches the horizon never falls."""
        steps = [step for episode in episodes for step in episode]
        returns = [
            1.0 if len(episode) == HORIZON else 1 - DISCOUNT ** (len(episode) - t)
            for episode in episodes
            for t in range(len(episode))
        ]
        mean = sum(returns) / len(returns)
        spread = math.sqrt(sum((r - mean) ** 2 for r in returns) / len(returns)) + 1e-8
        for _ in range(EPOCHS):
            gradient = [0.0] * 4
            for (seen, action, old), reward in zip(steps, returns, strict=True):
                advantage = (reward - mean) / spread
                right = chance_of_right(policy, seen)
                ratio = (right if action else 1 - right) / old
                if ratio < 1 + CLIP if advantage > 0 else ratio > 1 - CLIP:
                    pull = advantage * ratio * (action - right)
                    gradient = [g + pull * s for g, s in zip(gradient, seen, strict=True)]
            policy = [w + RATE * g / len(steps) for w, g in zip(policy, gradient, strict=True)]
        return policy


    def main() -> None:
        policy, updates = [0.0] * 4, int(os.environ["UPDATES"])
        for update in range(1, updates + 1):
            episodes: list[list[Step]] = []
            while sum(map(len, episodes)) < BATCH:
                episodes.append(play(policy))
            policy = improve(policy, episodes)
            reward = sum(map(len, episodes)) / len(episodes)
            report = {"step": update, "total": updates, "metrics": {"reward": reward}}
            print("::progress", json.dumps(report))
            if update == 1 or update % 10 == 0:
                print(f"update {update}: the pole stays up for {reward:.0f} of {HORIZON} steps")


    main()
