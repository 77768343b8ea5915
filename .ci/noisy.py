"""A game with noisy rewards. Train on it with --env .ci/noisy.py:Casino."""

import gymnasium as gym

ROOMS, ACTIONS, PATIENCE = 7, 16, 100


class Casino(gym.Env):
    """Walk through seven rooms. In each, one action opens the door and pays 1.

    The others play a slot machine, which loses 0.35 on average, give or take 1.5. So the best score
    is 7, and at γ = 0.99 the best return is 6.8. A Q-value above that is overestimation.
    """

    observation_space = gym.spaces.Box(0, ROOMS, (1,))
    action_space = gym.spaces.Discrete(ACTIONS)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self.room = self.steps = 0
        return [self.room], {}

    def step(self, action: int) -> tuple:
        self.steps += 1
        if action == 3 * self.room % ACTIONS:
            self.room += 1
            reward = 1.0
        else:
            reward = self.np_random.normal(-0.35, 1.5)
        return [self.room], reward, self.room == ROOMS, self.steps == PATIENCE, {}
