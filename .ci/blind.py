"""A game that needs a memory. Train on it with --env .ci/blind.py:blind_cartpole."""

import gymnasium as gym


def blind_cartpole() -> gym.Env:
    """CartPole that shows where the cart and the pole are, but not how fast they move."""
    space = gym.spaces.Box(-5, 5, (2,))
    return gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda obs: obs[::2], space)
