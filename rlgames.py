"""Deep reinforcement learning in one file: agents that learn to play games on a laptop.

    python rlgames.py train --algo dqn

The file is also a book, and a chapter's code uses only what stands above it. Part I is a whole
short course: three algorithms, each one function. Nobody has to read further to use them:

    python rlgames.py extract dqn --plain

writes one as a script for your homework. To find a chapter, search for its name after "# == ".

    I.   First steps  The problem, Setting up, Q-learning, DQN, REINFORCE
    II.  Agents       Parallel environments, Returns and networks, Scaling inputs, Action masks,
                      Continuous actions, Action heads, N-step replay, Double DQN, Schedules,
                      The DQN loop, Prioritized replay, Value histograms, A critic, PPO, Workers,
                      A3C, RBI, Sequences
    III. Games        Episodes, Kinds of game, Making games, Naming games, Shaping, Tidying,
                      Parts, Packing, Preparing games, Random play, Playing in the background,
                      Working ahead, Pixels, Atari, Mario
    IV.  Machinery    Agents, Settings, Files, Fingerprints, Building networks, Policies,
                      Evaluation, Experiments, Scoring runs, Charts, Recordings, Logs, The learner,
                      Metrics, Keeping time, Judging, Checkpoints, Telling the user, Signals,
                      The run's loop, Looking a game over, Starting a run, Several seeds,
                      Training, Extracting
    V.   Desktop      Reading a score, Profiles, Screen and keyboard, Windows, Launching, Mishaps,
                      Keeping the beat, Getting into a game, Desktop games, Calibrating,
                      The interview
    VI.  Commands     Flags, Command line

A comment such as (batch, actions) gives a tensor's shape.
"""

__version__ = "0.1.0"
__all__ = [
    "DesktopGame",
    "UserError",
    "evaluate_run",
    "load",
    "make_env",
    "plot",
    "record",
    "train",
]


# ###################################### PART I. FIRST STEPS ######################################

import copy
import random
from collections import deque
from collections.abc import Callable

import gymnasium as gym
import numpy as np
import torch
from torch import nn

# == The problem ==================================================================================
#
# An *agent* plays a game, its *environment*. At each time step t it sees the state s[t], takes an
# action a[t], gets a reward r[t] and finds itself in the next state, s[t+1] or s'. That is one
# *transition*. (Sutton and Barto, 2018, write R[t+1] for our r[t].) In CartPole the state is where
# a cart and its pole are and how they move, an action pushes left or right, and each step pays 1.
#
# If the reward and the next state depend only on the present state and action, and on chance, this
# is a *Markov decision process* (MDP). What the agent is shown is its *observation*, `obs` in the
# code. In this part we take that to be the whole state.
#
# An *episode* can end in two ways. It is *terminated* if the game is really over, and no reward can
# follow. It is *truncated* if only its time is up. The sum of its rewards is its *score*.
#
# A *policy* π(a|s) gives the probability of each action in each state. We want the policy with the
# highest expected *return*: the sum of the rewards to come, each shrunk by a *discount* γ for every
# step of delay. So rewards more than about 1/(1 − γ) steps away hardly count.
#
#     G[t]  =  r[t] + γ·r[t+1] + γ²·r[t+2] + ...  =  r[t] + γ·G[t+1]
#
# A *value function* says what return to expect under π. The state value V(s) is the expectation, or
# mean, E of G[t] from s. The action value Q(s, a) is that mean if a is taken first. So fix s and a,
# and take the mean of G[t] = r[t] + γ·G[t+1]. The left side becomes Q(s, a), and G[t+1] becomes the
# value of the next state. That is the *Bellman equation*, which ties each value to the next one:
#
#     Q(s, a)  =  E[ r + γ·V(s') ]      where  V(s') = Σ_a' π(a'|s')·Q(s', a')
#
# Call the best policy's action values Q*. That policy must be *greedy*, and always take the action
# with the highest Q*, or it could do better. So the sum becomes a max, in the *Bellman optimality
# equation*:
#
#     Q*(s, a)  =  E[ r + γ·max_a' Q*(s', a') ]
#
# The agent does not know the game's rules, so it cannot work these means out. It can only play.
# That leaves two roads: learn Q* and act greedily (Q-learning, DQN), or improve π itself
# (REINFORCE).


def run_episode(env: gym.Env, policy: Callable) -> float:
    """Play, and return the score. Each agent below is this loop, with some learning in it."""
    obs, _ = env.reset()
    score = 0.0
    while True:
        obs, reward, terminated, truncated, _ = env.step(policy(obs))
        score += float(reward)
        if terminated or truncated:
            return score


# Try: python -c "import rlgames as r; print(r.run_episode(r.gym.make('CartPole-v1'), lambda s: 1))"
# always pushes right, and lasts about 10 steps. s[3] is how fast the pole turns. With the policy
# `lambda s: int(s[3] > 0)` it lasts well over 100.


# == Setting up ===================================================================================


def seeded_env(env_id: str, seed: int) -> gym.Env:
    random.seed(seed)
    torch.manual_seed(seed)
    env = gym.make(env_id)
    env.reset(seed=seed)
    env = gym.wrappers.RecordEpisodeStatistics(env)  # puts the score in info["episode"]["r"]
    return env  # a wrapper of your own goes here: the score stays the game's own


def mlp(inputs: int, outputs: int, width: int = 128) -> nn.Module:
    layers = nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(width, outputs))


# == Q-learning ===================================================================================
#
# Keep a table of guesses at Q*(s, a), the return from taking a in s and then playing well. Each
# transition (s, a, r, s') gives one sample of the right side of the Bellman optimality equation,
# the *TD target*. Q-learning (Watkins, 1989) moves the guess a small step α towards it:
#
#     TD target = r + γ·max_a' Q(s', a')      TD error = TD target − Q(s, a)
#     Q(s, a)  ←  Q(s, a) + α·TD error
#
# This is *temporal-difference* (TD) learning. It improves a guess from a later guess, which is
# called *bootstrapping*. After a terminated episode there is nothing to bootstrap from. After a
# truncated one there is: the game could have gone on.
#
# An agent that is always greedy never finds out that another action is better. So it is *ε-greedy*:
# with probability ε it explores, by a random action. Yet the max in the target is about the greedy
# policy, whichever policy played. A method that can learn about one policy from the transitions of
# another is *off-policy*. With the target r + γ·Q(s', a'), for the a' that is really taken next, it
# would learn the values of the policy that plays. That is SARSA, and it is *on-policy*.


def q_learning(
    env_id: str = "FrozenLake-v1",
    steps: int = 1_000_000,
    seed: int = 0,
    log: Callable = print,  # is told the step and the score of each episode
    gamma: float = 0.99,
    first_alpha: float = 0.2,
    first_epsilon: float = 1.0,
) -> np.ndarray:
    env = seeded_env(env_id, seed)
    if not isinstance(env.observation_space, gym.spaces.Discrete):
        raise SystemExit(f"A table needs Discrete states, which {env_id} lacks. Use DQN.")
    n_actions = gym.spaces.flatdim(env.action_space)
    q = np.zeros((env.observation_space.n, n_actions))

    state, _ = env.reset()
    for step in range(1, steps + 1):
        left = 1 - step / steps  # the share of the run that is still to come
        epsilon = first_epsilon * max(0, 2 * left - 1)  # falls to 0 by half time
        alpha = first_alpha * left**3  # small steps at the end average out the game's luck
        if random.random() < epsilon:
            action = random.randrange(n_actions)
        else:  # break ties at random: an argmax over zeros would always go the same way
            action = random.choice(np.flatnonzero(q[state] == q[state].max()).tolist())
        next_state, reward, terminated, truncated, info = env.step(action)

        td_target = reward + gamma * (1 - terminated) * q[next_state].max()  # Bellman, sampled
        td_error = td_target - q[state, action]
        q[state, action] += alpha * td_error

        state = next_state
        if terminated or truncated:
            log(step, info["episode"]["r"])
            state, _ = env.reset()
    return q


# Try: python rlgames.py extract qlearning; python qlearning.py
# reaches the goal in over 70% of its last episodes, near the 74% that is possible on this slippery
# ice. Set first_epsilon to 0: with no exploration, it stays below 25%.


# == DQN ==========================================================================================
#
# Most games have too many states for a table. So DQN (Mnih et al., 2015) makes Q a network, and
# moves Q(s, a) towards the TD target, r + γ·max Q(s', ·), by gradient steps. That needs two aids:
#
# - Successive transitions look alike, and a network that trains on them in order forgets the rest.
#   So it learns from random batches out of a *replay buffer*. Those were played by older policies,
#   which does no harm, since Q-learning is off-policy.
# - A gradient step would move the TD target too. So that comes from the *target network*, a copy
#   that is refreshed only now and then.
#
# The max of noisy guesses is too high on average. Against this *overestimation*, double DQN (van
# Hasselt et al., 2016) lets the network choose the next action, and the target network value it.


def plain_dqn(
    env_id: str = "CartPole-v1",
    steps: int = 60_000,
    seed: int = 0,
    log: Callable = print,  # is told the step and the score of each episode
    device: str = "cpu",
    gamma: float = 0.99,
    lr: float = 5e-4,
    batch_size: int = 128,
    buffer_size: int = 50_000,
    target_every: int = 50,  # steps between copies to the target network
    double: bool = False,
) -> nn.Module:
    env = gym.wrappers.FlattenObservation(seeded_env(env_id, seed))  # Discrete states go one-hot
    n_actions = gym.spaces.flatdim(env.action_space)
    network = mlp(gym.spaces.flatdim(env.observation_space), n_actions).to(device)
    target_network = copy.deepcopy(network)
    optimiser = torch.optim.Adam(network.parameters(), lr)
    replay_buffer: deque = deque(maxlen=buffer_size)

    obs, _ = env.reset()
    for step in range(1, steps + 1):
        epsilon = max(0.02, 1 - step / (steps / 6))  # ε-greedy; it falls for a sixth of the run
        if random.random() < epsilon:
            action = random.randrange(n_actions)
        else:
            action = network(torch.tensor(obs).float().to(device)).argmax().item()
        next_obs, reward, terminated, truncated, info = env.step(action)
        replay_buffer.append((obs, action, reward, next_obs, terminated))  # a time-out bootstraps
        obs = next_obs
        if terminated or truncated:
            log(step, info["episode"]["r"])
            obs, _ = env.reset()

        if step % 2 == 0 and len(replay_buffer) >= batch_size:  # every other step, to save time
            batch = zip(*random.sample(replay_buffer, batch_size))  # rows become columns
            tensors = (torch.tensor(np.array(column, np.float32)).to(device) for column in batch)
            states, actions, rewards, next_states, terminals = tensors
            with torch.no_grad():  # the guess moves towards the target, never the other way
                next_q = target_network(next_states)  # (batch, actions)
                next_value = next_q.max(dim=1).values  # V(s') under the greedy policy
                if double:
                    best_action = network(next_states).argmax(dim=1, keepdim=True)
                    next_value = next_q.gather(1, best_action).squeeze(1)
                td_target = rewards + gamma * (1 - terminals) * next_value
            q = network(states).gather(1, actions.long().unsqueeze(1)).squeeze(1)  # Q(s, a)
            loss = nn.functional.mse_loss(q, td_target)  # the mean of the squared TD errors
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
        if step % target_every == 0:
            target_network.load_state_dict(network.state_dict())
    return network


# Try: python rlgames.py extract dqn --plain; python dqn.py
# gets to scores of 400 within a minute. Set target_every to 5000. Now value can travel back only
# one step in 5,000, and the score stays below 200.


# == REINFORCE ====================================================================================
#
# Now let the network be the policy, π(a|s), and climb the gradient ∇ of the expected return J. We
# cannot differentiate the game. So sum over all episodes τ, each with its return G(τ) and its
# probability p(τ). That is a product, of π(a[t]|s[t]) and the game's own chance at every step.
#
#     ∇J  =  Σ_τ ∇p(τ)·G(τ)  =  E[ ∇log p(τ)·G(τ) ]    as ∇p = p·∇log p, and Σ p·x is a mean, E
#         =  E[ Σ_t ∇log π(a[t]|s[t])·G(τ) ]           as a log makes a sum, and only π has weights
#         ≈  E[ Σ_t ∇log π(a[t]|s[t])·G[t] ]           as no action changes earlier rewards
#
# That is the *policy gradient*. (It is exact with γᵗ·G[t]; by custom we drop the γᵗ.) REINFORCE
# (Williams, 1992) estimates it by playing, and the estimate has a high *variance*. Subtracting a
# *baseline* b from G[t] can remove much of that. It leaves the mean alone, even if b depends on the
# state, since  Σ_a π·∇log π·b = b·∇Σ_a π = b·∇1 = 0.  Ours is the batch's mean return, which one
# action hardly moves. An action gets likelier if its *advantage*, G[t] − b, is positive.
#
# This is a *Monte Carlo* method: it waits for whole episodes. It has no value function, so it
# cannot bootstrap, and must take even a time-out for the end. And it is *on-policy*: E is over the
# episodes of the present π. After one update they are stale, so it may not use a replay buffer.


def plain_reinforce(
    env_id: str = "CartPole-v1",
    steps: int = 150_000,
    seed: int = 0,
    log: Callable = print,  # is told the step and the score of each episode
    device: str = "cpu",
    gamma: float = 0.99,
    lr: float = 1e-3,
    batch_episodes: int = 4,
    baseline: bool = True,
) -> nn.Module:
    env = gym.wrappers.FlattenObservation(seeded_env(env_id, seed))  # Discrete states go one-hot
    n_actions = gym.spaces.flatdim(env.action_space)
    network = mlp(gym.spaces.flatdim(env.observation_space), n_actions).to(device)
    optimiser = torch.optim.Adam(network.parameters(), lr)
    episode = []  # its (state, action, reward) so far
    batch = []  # (state, action, return) for each step of the finished episodes
    episodes = 0

    obs, _ = env.reset()
    for step in range(1, steps + 1):
        with torch.no_grad():
            probabilities = network(torch.tensor(obs).float().to(device)).softmax(dim=0)
        action = torch.multinomial(probabilities, 1).item()
        next_obs, reward, terminated, truncated, info = env.step(action)
        episode.append((obs, action, float(reward)))
        obs = next_obs
        if not (terminated or truncated):
            continue
        log(step, info["episode"]["r"])
        obs, _ = env.reset()
        g = 0.0
        for state, action, reward in reversed(episode):
            g = reward + gamma * g  # G[t] = r[t] + γ·G[t+1]
            batch.append((state, action, g))
        episode.clear()
        episodes += 1

        if episodes % batch_episodes == 0:
            tensors = (torch.tensor(np.array(c, np.float32)).to(device) for c in zip(*batch))
            states, actions, returns = tensors
            advantages = returns - returns.mean() if baseline else returns
            pi = torch.distributions.Categorical(logits=network(states))
            loss = -(pi.log_prob(actions) * advantages).mean()  # minus, since Adam goes downhill
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            batch.clear()  # on-policy: these episodes are of no more use
    return network


# Try: python rlgames.py extract reinforce --plain; python reinforce.py
# gets to scores of 400, and may fall back again. Set gamma to 0. CartPole pays 1 whatever we do,
# so every return is now the same, every advantage is 0, and nothing is learned.


# ######################################## PART II. AGENTS ########################################
#
# These are the agents that `train` runs. Each chapter says what it adds to a plain one of Part I,
# and what that buys. The figures, and how they were measured, are in .github/RESULTS.md.
#
# The flags keep some words of our own: a *game* is an environment, its *copies* are parallel
# environments, and a *decision* is a time step in one of them.

import ctypes
import faulthandler
import itertools
import math
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection, wait
from multiprocessing.context import SpawnProcess
from typing import Annotated, Any, NamedTuple

from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import CloudpickleWrapper
from torch import Tensor
from torch.distributions import Categorical, Independent, Normal
from torch.optim import Optimizer

Array = np.ndarray
Action = int | Array

# A setting's type also gives its range.
Share = Annotated[float, 0, 1]
Amount = Annotated[float, 0]
Positive = Annotated[float, 1e-9]
Natural = Annotated[int, 0]
Count = Annotated[int, 1]
Size = Annotated[int, 1, 16_384]


# == Parallel environments ========================================================================
#
# A plain agent asks its network about one observation at a time, but a network answers a batch
# almost as quickly. So from here on an agent plays several environments side by side. With 16,
# REINFORCE plays five times as many steps a second as with one.
#
# Each agent is a frozen config, a pure loss and one loop. The loop is a generator, which plays a
# little, learns a little and yields a report. So its caller decides what to log and when to stop.


def play(game: gym.Env, policy: Callable, seed: int) -> Iterator[tuple[Array, float]]:
    """One episode, as each step's next observation and reward."""
    obs, _ = game.reset(seed=seed)
    ended = False
    while not ended:
        obs, reward, terminated, truncated, _ = game.step(policy(obs))
        ended = terminated or truncated
        yield obs, float(reward)


class CanWait(gym.Wrapper):
    """While `waiting` is set, it stays at the start of an episode as the others play on."""

    waiting = False

    def reset(self, **how: Any) -> tuple:
        self.first_obs, info = self.env.reset(**how)
        return self.first_obs, info

    def step(self, action: Action) -> tuple:
        return (self.first_obs, 0.0, False, False, {}) if self.waiting else self.env.step(action)


def side_by_side(make_game: Callable[[], gym.Env], copies: int) -> VectorEnv:
    games = [lambda: CanWait(make_game())] * copies
    return SyncVectorEnv(games, autoreset_mode=AutoresetMode.SAME_STEP)


def fresh_seed() -> int:
    return int(torch.randint(2**31, ()))  # from torch, so one torch.manual_seed fixes everything


class Step(NamedTuple):
    """What followed one action in each environment."""

    reward: Array  # (copies,), like the others
    outcome: Array  # next_obs, or s': the observation that the action led to
    terminated: Array  # no later reward counts: the game is really over
    ended: Array  # the episode is over, if only because time ran out (it was *truncated*)
    obs: Array  # what to act on next: s', or a new episode's start where one has ended
    scores: list[float]  # of the episodes that have ended


def take(games: VectorEnv, actions: Tensor) -> Step:
    """Take one action in each environment. One whose episode ends starts anew at once."""
    shaped = actions.numpy().reshape(games.action_space.shape or ())
    obs, reward, terminated, truncated, info = games.step(shaped)
    ended = terminated | truncated
    next_obs = obs.copy()
    scores = []
    for i in np.flatnonzero(ended):
        next_obs[i] = info["final_obs"][i]  # Gymnasium keeps the old episode's end here...
        scores.append(info["final_info"]["episode"]["r"].item(i))  # ...and its score here
    terminated = terminated | info.get("life_lost", False)  # a wrapper may add lost lives
    return Step(reward.astype(np.float32), next_obs, terminated, ended, obs, scores)


# A report: the scores of the episodes that have ended, and any numbers that are worth a curve.
Reports = Generator[tuple[list[float], dict], None, None]
MakeGames = Callable[[int], VectorEnv]


def demo_env(game: str) -> gym.Env:
    env = gym.make(game)
    env = gym.wrappers.FlattenObservation(env)  # Discrete states go one-hot
    floats = gym.spaces.Box(-np.inf, np.inf, env.observation_space.shape, np.float32)
    env = gym.wrappers.TransformObservation(env, np.float32, floats)  # a Mac's GPU has no float64
    env = gym.wrappers.RecordEpisodeStatistics(env)  # a wrapper that ends episodes goes above this
    return env  # a wrapper of your own goes here: the score stays the game's own


class Scores(list[float]):
    """The score of every training episode, and the network that came of them."""

    network: nn.Module


def scores_of(
    agent: Callable,
    config: object,
    state: Any,
    game: Callable,
    steps: int,
    log: Callable | None = None,  # is told the step and the score of each episode
) -> Scores:
    """Let an agent learn for so many time steps, and return the scores of its episodes."""

    def scored_game() -> gym.Env:
        env = game()
        if env.has_wrapper_attr("episode_returns"):
            return env
        return gym.wrappers.RecordEpisodeStatistics(env)

    scores = Scores()
    scores.network = state.network
    with closing(agent(config, state, partial(side_by_side, scored_game))) as reports:
        while state.steps < steps:
            new_scores, _stats = next(reports)  # _stats has the loss, if you want to print it
            for score in new_scores:
                scores.append(score)
                if log:
                    log(state.steps, score)
    return scores


# Try: python rlgames.py train --algo reinforce --steps 30000 --stop-at inf --copies 1
# trains five times as long as it does without the last flag.


# == Returns and networks =========================================================================
#
# The return G[t] = r[t] + γ·G[t+1], for a batch. Each step has a discount of its own, which is 0
# where an episode terminated. That takes the place of γ·(1 − terminated).


def discounted_returns(rewards: Tensor, discounts: Tensor, last_value: Tensor) -> Tensor:
    """G[t] for a batch. It bootstraps from `last_value`, and nothing leaks back across an end."""
    returns = [last_value]  # (batch,): a guess at the return after the last step
    for reward, discount in zip(reversed(rewards), reversed(discounts)):  # (time, batch)
        returns.append(reward + discount * returns[-1])
    return torch.stack(returns[1:][::-1])  # without the guess, and forwards in time again


def small_encoder(shape: Sequence[int], width: int) -> nn.Module:
    """Turns observations into `width` features. LayerNorm keeps their size from drifting."""
    first = nn.Linear(math.prod(shape), width), nn.LayerNorm(width), nn.ReLU()
    second = nn.Linear(width, width), nn.LayerNorm(width), nn.ReLU()
    return nn.Sequential(nn.Flatten(), *first, *second)


def device_of(network: nn.Module) -> torch.device:
    return next(network.parameters()).device


# == Scaling inputs ===============================================================================
#
# A plain agent takes its inputs as they come. But a speed of 0.01 may matter as much as a height of
# 500, and a new network hardly notices it. Declared bounds are often far too wide to help, so we
# measure the inputs in random play.
#
#     input = (observation − mean) / (2·standard deviation)      which is about ±1
#
# Good play sees what random play never did, such as a counter that leaps from 0 to 5,000. That one
# input would drown all others. So we *soft-clip*: beyond ±4, it grows only as a logarithm does.


class Rescale(nn.Module):
    def __init__(self, shape: Sequence[int], soft_clip: bool = False) -> None:
        super().__init__()
        self.centre = nn.Buffer(torch.zeros(*shape))
        self.spread = nn.Buffer(torch.ones(*shape))
        self.soft_clip = soft_clip

    def forward(self, obs: Tensor) -> Tensor:
        inputs = (obs - self.centre).div_(self.spread)
        if not self.soft_clip:
            return inputs
        clipped = inputs.clamp(-4, 4)
        return clipped + (inputs - clipped).abs().log1p().copysign(inputs)


def scale_of(mean: Array, deviation: Array, span: Array) -> dict[str, Tensor]:
    """The numbers for Rescale. An input that seldom moves stays within ±10."""
    spread = np.where(span > 0, np.maximum(2 * deviation, span / 10), 1)
    return {"centre": torch.tensor(mean), "spread": torch.tensor(spread)}


def scaled_encoder(env: gym.Env, width: int) -> nn.Module:
    """A small encoder behind a Rescale that suits this environment."""
    env.action_space.seed(fresh_seed())
    seen: list[Array] = []
    while len(seen) < 2000:
        episode = play(env, lambda _: env.action_space.sample(), fresh_seed())
        seen += [obs for obs, _ in itertools.islice(episode, 2000)]
    rescale = Rescale(seen[0].shape, soft_clip=True)
    rescale.load_state_dict(scale_of(np.mean(seen, 0), np.std(seen, 0), np.ptp(seen, 0)))
    return nn.Sequential(rescale, small_encoder(seen[0].shape, width))


# Try: python rlgames.py extract dqn --out full.py
# and in its demo_env add 100 to every observation, by gym.wrappers.TransformObservation. It learns
# as before. Then let Rescale return `obs` as it is, and the score stays near random play's 20.


# == Action masks =================================================================================
#
# A plain agent may take any action at any time, but in a board game a square may be taken. Such a
# game gives an *action mask*, with a 1 for each legal action. We keep it at the observation's end,
# so a replay has the next state's mask too. The network then gives each illegal action a hugely
# negative number: no max picks it, and a softmax turns it into a probability of 0.

ILLEGAL = -1e9  # not −∞, since 0·−∞ is NaN


class Mask(nn.Module):
    """It does nothing until `places` says where in an observation each action's flags are."""

    places: Tensor | None  # (actions, parts): an action is legal if all of its parts are

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("places", None, persistent=False)

    def forward(self, values: Tensor, obs: Tensor | None) -> Tensor:
        if self.places is None or obs is None:
            return values
        legal = obs[..., self.places].all(-1).bool()
        return values.masked_fill(~legal, ILLEGAL)


# Try: python rlgames.py train --algo dqn --env Taxi-v4 --stop-at 7 --no-masks
# and again without the last flag. With Taxi's mask, it needs about half as many steps.


# == Continuous actions ===========================================================================
#
# A plain agent picks one of a few actions, but a motor takes any torque. Such an action is an array
# of numbers, its *parts*, in a *Box* of bounds. There are too many to value each, so DQN has no max
# to take. A policy gradient only needs a log π, and a *Gaussian* has one. The network gives each
# part's mean μ. The standard deviation σ is a learned weight, the same in every state. It is the
# exploration, and shrinks as the policy grows sure. Evaluation plays μ.
#
#     log π(a|s) = Σ over the parts of  −(a − μ)² / 2σ²  −  log σ  −  log √(2π)
#
# A draw may be any number, so the game gets it scaled and clipped to the bounds. Think of that as
# part of the game. We learn from the unclipped draw, since that is what the formula describes.


class Gaussian(nn.Module):
    """Features in, π out, for an action of so many numbers."""

    def __init__(self, width: int, parts: int) -> None:
        super().__init__()
        self.layer = nn.Linear(width, parts)
        self.log_std = nn.Parameter(torch.zeros(parts))  # as a log, no step can make σ negative

    def forward(self, features: Tensor, obs: Tensor | None = None) -> Independent:
        parts = Normal(self.layer(features), self.log_std.exp(), validate_args=False)
        return Independent(parts, 1, validate_args=False)  # log π is the sum of the parts' logs


def centre_and_radius(box: gym.spaces.Box) -> tuple[Array, Array]:
    """They scale a draw of ±1 to the bounds. An unbounded part is not scaled."""
    bounded = box.bounded_below & box.bounded_above
    start = np.clip(0, box.low, box.high).astype(float)  # 0, or the nearest to it that is allowed
    low = np.where(bounded, box.low, start - 1)
    high = np.where(bounded, box.high, start + 1)
    return (low + high) / 2, (high - low) / 2


def to_bounds(box: gym.spaces.Box) -> Callable[[Array], Array]:
    centre, radius = centre_and_radius(box)
    return lambda draw: (centre + radius * draw).clip(box.low, box.high).astype(box.dtype)


def taking_draws(env: gym.Env) -> gym.Env:
    """The game as a learner plays it. Discrete actions need no change."""
    if isinstance(env.action_space, gym.spaces.Box):
        return gym.wrappers.TransformAction(env, to_bounds(env.action_space), None)
    return env


# Try: python rlgames.py train --algo ppo --env Pendulum-v1 --steps 30000 --entropy 1
# pays for a wide Gaussian. In curves.png the entropy rises: σ grows to 6, where it would have
# shrunk to 0.7. Yet the evaluation gets to about −150, since it plays μ.


# == Action heads =================================================================================
#
# Plain REINFORCE chooses among a few actions, and its step size depends on the unit of the rewards.
# Here an action may have several parts, each with a softmax *head* of its own, and log π is the sum
# of the parts' logs. The returns are also divided by their spread. With the chapters above, it gets
# to 400 on CartPole in about 50,000 steps where the plain one needs 65,000, and plays them twice as
# fast.
#
# It stays on-policy: once enough episodes have begun for a batch, the other environments wait for
# the update. Only a game in real time cannot wait, and there a batch's first steps are a bit stale.


@dataclass(frozen=True)
class ReinforceConfig:
    gamma: Share = 0.99  # the discount: what a reward is worth one step earlier
    lr: Positive = 6e-3  # the learning rate of Adam
    hidden: Size = 64  # the width of the network's hidden layers
    copies: Size = 16  # parallel environments: copies of the game, played side by side
    batch_episodes: Annotated[int, 2] = 16  # whole episodes in one update
    normalise: bool = True  # give the batch's returns a mean of 0 and a standard deviation of 1
    entropy: Amount = 0.0  # the bonus for entropy, the mean of -log(chance); it pays to explore


class Heads(nn.Module):
    """Features in, π out. An action may have parts: `sizes` [3, 2] is a direction and a jump."""

    def __init__(self, width: int, sizes: list[int]) -> None:
        super().__init__()
        self.layer = nn.Linear(width, len(sizes) * max(sizes))  # short parts are padded and masked
        unused = np.arange(max(sizes)) >= np.array(sizes)[:, None]
        self.unused = nn.Buffer(torch.from_numpy(unused), persistent=False)
        self.mask = Mask()

    def forward(self, features: Tensor, obs: Tensor | None = None) -> Independent:
        logits = self.layer(features).unflatten(-1, self.unused.shape)  # (..., parts, choices)
        logits = self.mask(logits.masked_fill(self.unused, ILLEGAL), obs)
        parts = Categorical(logits=logits, validate_args=False)
        return Independent(parts, 1, validate_args=False)  # log π is the sum of the parts' logs


def choices_in(space: Any) -> Array:
    """How many choices each part of an action has. A 0 marks a continuous part."""
    if isinstance(space, gym.spaces.Box):
        return np.zeros(space.shape, int)
    if isinstance(space, gym.spaces.MultiBinary):
        return np.full(space.shape, 2)
    return space.nvec if isinstance(space, gym.spaces.MultiDiscrete) else np.asarray(space.n)


def action_head(width: int, sizes: list[int]) -> Heads | Gaussian:
    return Heads(width, sizes) if all(sizes) else Gaussian(width, len(sizes))


def episode_returns(rewards: Tensor, discounts: Tensor) -> Tensor:
    """G[t] for episodes laid end to end, all at once. Each pass doubles the rewards in each sum."""
    returns = rewards
    span = 1
    while span < len(rewards):
        returns = returns + discounts * returns.roll(-span)
        discounts = discounts * discounts.roll(-span)  # 0 past an end, so nothing wraps round
        span *= 2
    return returns


def reinforce_loss(
    config: ReinforceConfig, pi: Independent, actions: Tensor, rewards: Tensor, ended: Tensor
) -> Tensor:
    """For whole episodes, laid end to end. With no value function, a time-out is an end."""
    returns = episode_returns(rewards, config.gamma * ~ended)  # (steps,)
    if config.normalise:  # the batch's mean is the baseline, and its spread the unit
        returns = (returns - returns.mean()) / (returns.std() + 1e-8)
    return -(pi.log_prob(actions) * returns + config.entropy * pi.entropy()).mean()


@dataclass
class State:
    network: nn.Module
    optimiser: Optimizer
    steps: int = 0  # time steps so far, over all the environments


def reinforce(config: ReinforceConfig, state: State, make_games: MakeGames) -> Reports:
    """Play whole episodes, take one gradient step on them, forget them, and again."""
    device = device_of(state.network)
    playing: list[list] = [[] for _ in range(config.copies)]  # each environment's episode so far
    finished: list[list] = []
    waiting = np.zeros(config.copies, bool)
    with closing(make_games(config.copies)) as games:
        obs, _ = games.reset(seed=fresh_seed())
        can_wait = isinstance(games, SyncVectorEnv) and games.envs[0].has_wrapper_attr("waiting")
        while True:
            if can_wait:  # begin only as many episodes as the batch lacks
                at_start = np.array([not episode for episode in playing])
                lacking = config.batch_episodes - len(finished) - np.sum(~at_start)
                waiting = at_start & (at_start.cumsum() > lacking)
                games.set_attr("waiting", list(waiting))  # type: ignore[attr-defined]
            with torch.no_grad():
                actions = state.network(torch.tensor(obs, device=device).float()).sample().cpu()
            step = take(games, actions)
            transitions = list(zip(obs, actions.numpy(), step.reward, step.ended | step.terminated))
            for i in np.flatnonzero(~waiting):
                playing[i].append(transitions[i])
                state.steps += 1
                if step.ended[i]:
                    finished.append(playing[i])
                    playing[i] = []
            obs = step.obs

            stats = {}
            if len(finished) >= config.batch_episodes:
                columns = zip(*itertools.chain(*finished))
                tensors = (torch.from_numpy(np.array(column)).to(device) for column in columns)
                observations, actions, rewards, ended = tensors
                pi = state.network(observations.float())
                loss = reinforce_loss(config, pi, actions, rewards, ended)
                state.optimiser.zero_grad()
                loss.backward()
                state.optimiser.step()
                stats = {"loss": loss.detach(), "entropy": pi.entropy().mean().detach()}
                finished = []
            yield step.scores, stats


def demo_reinforce(
    seed: int,
    game: str = "CartPole-v1",
    steps: int = 100_000,
    log: Callable | None = None,
    device: str = "cpu",
) -> Scores:
    """Put the parts together, train, and return the score of every training episode."""
    torch.manual_seed(seed)
    config = ReinforceConfig()  # your own settings go here, as in ReinforceConfig(gamma=0.9)
    env = demo_env(game)
    sizes = choices_in(env.action_space).ravel().tolist()
    encoder = scaled_encoder(env, config.hidden)  # or yours, as wide
    network = nn.Sequential(encoder, action_head(config.hidden, sizes)).to(device)
    state = State(network, torch.optim.Adam(network.parameters(), config.lr))
    return scores_of(reinforce, config, state, lambda: taking_draws(demo_env(game)), steps, log)


# Try: python rlgames.py train --algo reinforce --steps 60000 --stop-at inf --entropy 2
# pays too well for keeping the choices open. The policy stays almost random, and scores about 30.


# == N-step replay ================================================================================
#
# Plain DQN's TD target has one real reward, so news of a reward travels back one step at a time. An
# *n-step* target has n of them before it bootstraps. After 30,000 steps of CartPole, DQN scores
# about 260 with one reward and 430 with five.
#
# So this replay buffer (Lin, 1992) keeps no separate transitions. A row holds one observation, what
# the agent did there, and a link to the row that came next. Following n links gives n rewards.


class Batch(NamedTuple):
    """Stretches of n steps, from `obs` to `later_obs`."""

    rows: Array
    obs: Tensor  # (batch, ...)
    actions: Tensor  # (batch,)
    rewards: Tensor  # (n, batch)
    discounts: Tensor  # (n, batch)
    later_obs: Tensor  # (batch, ...): next_obs, n steps on
    weights: Tensor  # (batch,): importance-sampling weights, or all 1


class Replay:
    """A ring of rows, in which the newest overwrites the oldest."""

    def __init__(self, size: int, space: gym.Space) -> None:
        self.size = size
        self.written = 0
        self.obs = np.zeros((size, *(space.shape or ())), space.dtype)
        self.action = np.zeros(size, np.int64)
        self.reward = np.zeros(size, np.float32)
        self.discount = np.zeros(size, np.float32)
        self.next = np.zeros(size, np.int64)

    def begin(self, obs: Array) -> Array:
        """Give each observation a row, and return the rows' numbers."""
        rows = np.arange(self.written, self.written + len(obs)) % self.size
        # Until an action is taken there, a row links to itself, pays nothing and discounts nothing.
        # So a walk that comes to an episode's last observation simply stays there.
        self.next[rows] = rows
        self.reward[rows] = 0
        self.discount[rows] = 1
        self.obs[rows] = obs
        self.written += len(obs)
        return rows

    def add(self, rows: Array, actions: Tensor, step: Step, gamma: float) -> Array:
        """Record the step that was taken from `rows`, and return the rows to act from next."""
        following = self.begin(step.outcome)
        self.action[rows] = actions.numpy()
        self.reward[rows] = step.reward
        self.discount[rows] = gamma * ~step.terminated  # a time-out still has a future
        self.next[rows] = following
        following[step.ended] = self.begin(step.obs[step.ended])
        return following

    def draw(self, count: int) -> Array:
        """Up to `count` random rows, among those where an action was taken."""
        rows = torch.randint(min(self.written, self.size), (count,)).numpy()
        return rows[self.next[rows] != rows]

    def seen(self, rows: Array) -> Array:
        return self.obs[rows]

    def walk(self, rows: Array, links: Array, steps: int) -> Array:
        """The rows, and those that so many links lead to, as (steps + 1, batch)."""
        path = [rows]
        for _ in range(steps):
            path.append(links[path[-1]])
        return np.array(path)

    def sample(self, count: int, n: int, device: torch.device) -> Batch:
        """Stretches of n steps that start at random rows."""
        rows = np.empty(0, np.int64)
        while len(rows) < count:
            rows = np.append(rows, self.draw(2 * count))[:count]
        path = self.walk(rows, self.next, n)
        tensor = partial(torch.as_tensor, device=device)
        return Batch(
            rows=rows,
            obs=tensor(self.seen(rows)),
            actions=tensor(self.action[rows]),
            rewards=tensor(self.reward[path[:-1]]),
            discounts=tensor(self.discount[path[:-1]]),
            later_obs=tensor(self.seen(path[-1])),
            weights=torch.ones(count, device=device),
        )

    def learned(self, rows: Array, errors: Tensor) -> None:
        """Take note of the rows' TD errors. A subclass can draw the rows by them."""

    def columns(self, *more: str) -> dict[str, Array]:
        """The arrays that have an entry for each row. A subclass adds the names of its own."""
        names = "obs", "action", "reward", "discount", "next", *more
        return {name: getattr(self, name) for name in names}

    def state_dict(self) -> dict:
        """What a checkpoint keeps: views of the rows in use, not copies."""
        used = {
            name: torch.as_tensor(a[: self.written]).cpu() for name, a in self.columns().items()
        }
        return {"written": self.written, "columns": used}

    def load_state_dict(self, saved: dict) -> None:
        self.written = saved["written"]
        for name, column in self.columns().items():
            torch.as_tensor(column)[: self.written] = saved["columns"][name]


# Try: python rlgames.py train --algo dqn --steps 30000 --stop-at inf --n-step 1
# and again without the last flag. In curves.png, see how much sooner the predicted return rises.


# == Double DQN ===================================================================================
#
# To plain DQN this adds n-step targets, the double target (van Hasselt et al., 2016), a *dueling*
# network and the Huber loss. With the chapters above, it gets to 400 on CartPole in 14,000 steps
# where the plain one needs 40,000, and it mostly stays there.
#
# Q(s, a) is the return from taking a in s and playing well from then on, and its TD target is now
#
#     r[t] + ... + γⁿ⁻¹·r[t+n−1] + γⁿ·Q_target(s[t+n], argmax Q(s[t+n], ·))
#
# The n − 1 later actions came from an older policy, which biases this target. For a small n, the
# gain outweighs that. On a first reading, pass over the settings that are marked as tuning.

Schedule = tuple[tuple[int, float], ...]


@dataclass(frozen=True)
class DQNConfig:
    gamma: Share = 0.995  # the discount: what a reward is worth one step earlier
    lr: Positive = 4e-3  # the learning rate of Adam
    lr_decay: Natural = 8000  # tuning: if not 0, lr falls as 1/step after N steps, to 1/20
    hidden: Size = 128  # the width of the network's hidden layers
    copies: Size = 8  # parallel environments: copies of the game, played side by side
    batch_size: Size = 128  # replayed transitions in one update
    replay_size: Count = 100_000  # observations that the replay buffer keeps
    warmup: Natural = 500  # time steps before the first update
    update_every: Count = 8  # time steps for each update
    n_step: Size = 5  # real rewards in a TD target before it bootstraps
    n_step_decay: Natural = 0  # tuning: if not 0, n falls by one every N steps, until it is 3
    gap: Annotated[float, 0, 0.99] = 0.0  # tuning: at 0.5, the action gap (Q's lead) doubles
    double: bool = True  # let one network pick the next action and the other value it
    dueling: bool = True  # learn Q as a state's value plus each action's advantage
    tau: Annotated[float, 1e-9, 1] = 0.05  # soft (Polyak) update: how far the target moves
    target_every: Natural = 0  # if not 0, a hard target instead: a full copy every N steps
    target_acts: bool = False  # tuning: the policy is the target network, which is steadier
    epsilon: Schedule = ((0, 1.0), (8000, 0.05))  # the chance of a random action, as step:chance
    epsilon_decay: Natural = 0  # tuning: if not 0, epsilon falls as exp(-step/N) instead


class QNetwork(nn.Module):
    """Observations in, a Q-value for each action out."""

    def __init__(self, config: DQNConfig, encoder: nn.Module, width: int, actions: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.dueling = config.dueling
        self.head = nn.Linear(width, 1 + actions if self.dueling else actions)
        self.mask = Mask()

    def forward(self, obs: Tensor) -> Tensor:
        q = self.head(self.encoder(obs.float()))
        if self.dueling:  # (Wang et al., 2016) what any action teaches of the state, all share
            value = q[:, :1]
            advantages = q[:, 1:]
            q = value + advantages - advantages.mean(1, keepdim=True)
        return self.mask(q, obs)  # (batch, actions)


def dqn_loss(
    network: nn.Module, target: nn.Module, batch: Batch, double: bool, gap: float = 0.0
) -> tuple[Tensor, Tensor]:
    """The loss, and each row's TD error."""
    with torch.no_grad():  # the guess moves towards the target, never the other way
        next_q = target(batch.later_obs)  # (batch, actions)
        best_action = (network(batch.later_obs) if double else next_q).argmax(1, keepdim=True)
        next_value = next_q.gather(1, best_action).squeeze(1)  # (batch,)
        # With n = 1, this is rewards + γ·(1 − terminated)·next_value.
        td_target = discounted_returns(batch.rewards, batch.discounts, next_value)[0]
    if own_loss := getattr(network, "loss", None):  # see the chapter Value histograms
        return own_loss(batch, td_target, gap)
    all_q = network(batch.obs)
    q = all_q.gather(1, batch.actions.unsqueeze(1)).squeeze(1)  # (batch,)
    if gap:  # tuning: widen the action gap, clear of the noise (advantage learning: Baird, 1999)
        td_target -= gap * (all_q.amax(1) - q).detach()
    # The Huber loss is a square near 0 and a line further out, so no one TD error can dominate.
    losses = nn.functional.huber_loss(q, td_target, reduction="none")
    return (batch.weights * losses).mean(), td_target - q.detach()


# Try: python rlgames.py train --algo dqn --env .ci/noisy.py:Casino --steps 30000 --copies 1 \
#        --batch-size 64 --update-every 4 --n-step 1 --no-dueling --lr 1e-3 --lr-decay 0 \
#        --target-every 500
# learns to walk past slot machines. Now take one aid away. With --no-double it overestimates them,
# and gambles. With --target-every 1, which is no target network, its values shoot up far beyond
# what is possible. With --replay-size 64, which is no replay, it never learns the way.


# == Schedules ====================================================================================
#
# When to explore, to update and to move the target network, all counted in time steps. Plain DQN
# copies its target network now and then, a *hard* update. A *soft* or Polyak update moves it a
# little at every gradient step. The rest here is tuning, and a first reading can skip it.


def exploration(config: DQNConfig, step: int) -> float:
    """ε. It starts high, since a new network's Q-values are worth nothing."""
    steps, values = zip(*config.epsilon)
    if config.epsilon_decay:
        return values[-1] + (values[0] - values[-1]) * math.exp(-step / config.epsilon_decay)
    return float(np.interp(step, steps, values))


def learning_rate(config: Any, step: int) -> float:
    """Big steps find the rough shape of Q quickly. Only small ones can tell close actions apart."""
    return config.lr * (min(1, max(0.05, config.lr_decay / step)) if config.lr_decay else 1)


def lookahead(config: DQNConfig, step: int) -> int:
    """n. Real rewards beat an early guess, but were earned by an older and worse policy."""
    fallen = step // config.n_step_decay if config.n_step_decay else 0
    return max(config.n_step - fallen, min(config.n_step, 3))


@torch.no_grad()
def soft_update(target: Iterable[Tensor], source: Iterable[Tensor], share: float) -> None:
    """Move the target's weights a share of the way to the source's."""
    for old, new in zip(target, source):
        old.lerp_(new, share)


def update_due(config: Any, step: int) -> bool:
    return step > config.warmup and step % config.update_every == 0


def target_share(config: Any, step: int) -> float:
    """How far the target network moves now: all the way if it is a hard one, a little if soft."""
    if config.target_every:
        return float(step % config.target_every == 0)
    return config.tau * update_due(config, step)


def gradient_step(optimiser: Optimizer, loss: Tensor, lr: float) -> None:
    optimiser.param_groups[0]["lr"] = lr
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()


# == The DQN loop =================================================================================
#
# The loop of plain DQN, on parallel environments.


@dataclass
class DQNState:
    network: QNetwork
    target: QNetwork
    optimiser: Optimizer
    replay: Replay
    steps: int = 0  # time steps so far, over all the environments


def dqn(config: DQNConfig, state: DQNState, make_games: MakeGames) -> Reports:
    """Choose actions, learn from the replay, take the actions, remember them, and again."""
    network = state.network
    target = state.target
    replay = state.replay
    weights = list(network.parameters())
    target_weights = list(target.parameters())
    device = device_of(network)
    player = target if config.target_acts else network
    with closing(make_games(config.copies)) as games:
        obs, _ = games.reset(seed=fresh_seed())
        rows = replay.begin(obs)
        while True:
            epsilon = exploration(config, state.steps)
            stats: dict = {"epsilon": epsilon}
            with torch.no_grad():
                q = player(torch.as_tensor(obs, device=device)).cpu()  # (copies, actions)
            legal = q > ILLEGAL
            random_actions = (legal + torch.rand(q.shape)).argmax(1)  # a lottery among the legal
            explores = torch.rand(config.copies) < epsilon
            actions = torch.where(explores, random_actions, q.argmax(1))  # ε-greedy
            if hasattr(games, "begin_step"):  # some games can move while we learn
                games.begin_step(actions.numpy())

            # Intervals count steps, however many games play: t runs over the last round.
            for t in range(max(0, state.steps - config.copies) + 1, state.steps + 1):
                if update_due(config, t):
                    batch = replay.sample(config.batch_size, lookahead(config, t), device)
                    loss, td_errors = dqn_loss(network, target, batch, config.double, config.gap)
                    gradient_step(state.optimiser, loss, learning_rate(config, t))
                    replay.learned(batch.rows, td_errors)
                    stats["loss"] = loss.detach()
                if share := target_share(config, t):
                    soft_update(target_weights, weights, share)

            step = take(games, actions)
            rows = replay.add(rows, actions, step, config.gamma)
            obs = step.obs
            state.steps += config.copies
            yield step.scores, stats


def demo_dqn(
    seed: int,
    game: str = "CartPole-v1",
    steps: int = 20_000,
    log: Callable | None = None,
    device: str = "cpu",
) -> Scores:
    """Put the parts together, train, and return the score of every training episode."""
    torch.manual_seed(seed)
    config = DQNConfig()  # your own settings go here, as in DQNConfig(gamma=0.9)
    env = demo_env(game)
    n_actions = gym.spaces.flatdim(env.action_space)
    encoder = scaled_encoder(env, config.hidden)  # or yours, as wide
    network = QNetwork(config, encoder, config.hidden, n_actions).to(device)
    optimiser = torch.optim.Adam(network.parameters(), config.lr, fused=True)
    replay = Replay(config.replay_size, env.observation_space)
    state = DQNState(network, copy.deepcopy(network), optimiser, replay)
    return scores_of(dqn, config, state, partial(demo_env, game), steps, log)


# Try: python rlgames.py train --algo dqn --copies 1 --batch-size 64 --update-every 4 --n-step 1 \
#        --no-dueling --no-double --lr 1e-3 --lr-decay 0 --target-every 100
# is the textbook's DQN. It solves CartPole too, though the defaults do so sooner.


# == Prioritized replay ===========================================================================
#
# Plain DQN draws all transitions alike, though most teach nothing: the network already predicts
# them well. So draw each in proportion to its last TD error (Schaul et al., 2016). That makes large
# errors look commoner than they are, and an *importance-sampling* weight w in the loss takes some
# or all of that bias out again. On CartPole we can show no clear gain.
#
#     P(i) ∝ |TD error(i)|^alpha      w(i) ∝ P(i)^−beta, with the batch's largest w at 1


@dataclass(frozen=True)
class PriorityConfig:
    prioritized: bool = False  # replay more often the transitions with large TD errors
    alpha: Share = 0.6  # how much priorities count: 0 draws all steps alike
    beta: Share = 0.4  # how much of the priorities' bias is corrected at first: 1 is all of it
    beta_steps: Natural = 1_000_000  # beta rises to 1 while N rows are stored; 0 holds it


class SumTree:
    """Draws a row in proportion to its priority, in O(log N). Each node sums 32 below it."""

    def __init__(self, size: int) -> None:
        self.levels = [np.zeros((math.ceil(size / 32), 32))]  # from the leaves up to the root
        while len(self.levels[-1]) > 1:
            self.levels.append(np.zeros((math.ceil(len(self.levels[-1]) / 32), 32)))

    def set(self, rows: Array, priorities: Array | float) -> None:
        for level in self.levels:
            level.ravel()[rows] = priorities
            rows = rows // 32
            priorities = level[rows].sum(1)

    def draw(self, count: int) -> Array:
        rows = np.zeros(count, np.int64)
        for level in reversed(self.levels):  # all walk down together, each choosing among 32
            edges = level[rows].cumsum(1)  # (count, 32)
            draws = torch.rand(count, 1).numpy() * edges[:, -1:]
            rows = 32 * rows + (edges <= draws).sum(1)
        return rows


class PrioritizedReplay(Replay):
    """A Replay that goes by the TD errors. An agent's loop cannot tell the two apart."""

    def __init__(self, size: int, space: gym.Space, config: PriorityConfig) -> None:
        super().__init__(size, space)
        self.config = config
        self.tree = SumTree(size)
        self.highest = 1.0
        self.priority = self.tree.levels[0].ravel()[:size]  # the tree's leaves, as a column

    def begin(self, obs: Array) -> Array:
        rows = super().begin(obs)
        self.tree.set(rows, 0)  # nothing has happened there yet, so they are never drawn
        return rows

    def add(self, rows: Array, actions: Tensor, step: Step, gamma: float) -> Array:
        self.tree.set(rows, self.highest)  # so that a new step is soon replayed
        return super().add(rows, actions, step, gamma)

    def draw(self, count: int) -> Array:
        return self.tree.draw(count)

    def sample(self, count: int, n: int, device: torch.device) -> Batch:
        batch = super().sample(count, n, device)
        progress = self.written / (self.config.beta_steps or math.inf)
        beta = np.interp(progress, (0, 1), (self.config.beta, 1))
        weights = torch.tensor(self.priority[batch.rows] ** -beta)
        return batch._replace(weights=(weights / weights.max()).float().to(device))

    def learned(self, rows: Array, errors: Tensor) -> None:
        sizes = np.nan_to_num(errors.abs().cpu().numpy())  # one NaN would spoil the tree's sums
        priorities = (sizes.astype(float) + 1e-3) ** self.config.alpha  # no row's chance is 0
        self.tree.set(rows, priorities)
        self.highest = max(self.highest, float(priorities.max()))

    def columns(self, *more: str) -> dict[str, Array]:
        return super().columns("priority", *more)

    def state_dict(self) -> dict:
        return super().state_dict() | {"highest": self.highest}

    def load_state_dict(self, saved: dict) -> None:
        super().load_state_dict(saved)
        self.highest = saved["highest"]
        firsts = np.arange(0, self.size, 32)
        self.tree.set(firsts, self.priority[firsts])  # one leaf under each node renews every sum


# Try: python rlgames.py train --algo dqn --steps 30000 --stop-at inf --n-step 1 --prioritized
# and again without the last flag, each with --seeds 0 1 2 3 4. The means are 330 and 260, but each
# has a standard error of about 80. So five seeds cannot tell the two apart.


# == Value histograms =============================================================================
#
# Double DQN regresses on a target that is noisy and keeps moving, and a deep network learns poor
# features from that. It learns better ones when it classifies (Farebrother et al., 2024). So cut
# the range of returns into *bins*, and let a softmax give each a probability p. Q is the mean of
# that histogram. The TD target y stays one number, but a Gaussian smears it over the bins nearby,
# and the loss is the cross-entropy. That is *HL-Gauss* (Imani and White, 2018):
#
#     Q(s, a) = Σ_i p_i·centre_i      loss = −Σ_i P(y + noise falls in bin i)·log p_i
#
# The bins are evenly spaced in sign(y)·log(1 + |y|), so they are finest near 0, where most values
# lie. No Q can exceed the last bin, which makes this a method for rewards that are clipped.


@dataclass(frozen=True)
class HistogramConfig(DQNConfig):
    bins: Annotated[int, 0, 1000] = 0  # if above 1, learn each Q as a histogram with N bins
    value_limit: Positive = 30.0  # the highest return of a bin (default: what gamma allows)


def smeared(values: Tensor, centres: Tensor) -> Tensor:
    """Each value as a histogram, (batch, bins), whose mean is that very value."""
    bins = torch.arange(len(centres), device=centres.device)
    bells = (-((bins - bins[:, None]) / 0.75).square() / 2).softmax(1)  # a Gaussian on each bin
    bells[[0, -1]] = torch.eye(len(bins), device=bins.device)[[0, -1]]  # no room for one there
    means = bells @ centres  # not quite the centres, since the bins are uneven
    upper = torch.searchsorted(means, values).clamp(1, len(bins) - 1)
    share = (values - means[upper - 1]) / (means[upper] - means[upper - 1])
    return bells[upper - 1].lerp(bells[upper], share.clamp(0, 1)[:, None])


class HistogramNetwork(QNetwork):
    """Observations in, a Q-value for each action out. Only the loss sees the histograms."""

    def __init__(
        self, config: HistogramConfig, encoder: nn.Module, width: int, actions: int
    ) -> None:
        super().__init__(config, encoder, width, actions)
        self.head = nn.Linear(width, self.head.out_features * config.bins)
        for weight in self.head.parameters():
            nn.init.zeros_(weight)  # all bins are alike at first, so every Q is 0
        grid = torch.linspace(-1, 1, config.bins) * math.log1p(config.value_limit)
        self.grid = nn.Buffer(grid, persistent=False)
        self.centres = nn.Buffer(grid.sign() * grid.abs().expm1(), persistent=False)

    def logits(self, obs: Tensor) -> Tensor:
        logits = self.head(self.encoder(obs.float())).unflatten(1, (-1, len(self.grid)))
        if self.dueling:
            advantages = logits[:, 1:]
            logits = advantages + (logits[:, :1] - advantages.mean(1, keepdim=True))
        return logits  # (batch, actions, bins)

    def q_of(self, logits: Tensor, obs: Tensor) -> Tensor:
        return self.mask(logits.softmax(2) @ self.centres, obs)

    def forward(self, obs: Tensor) -> Tensor:
        return self.q_of(self.logits(obs), obs)

    def loss(self, batch: Batch, td_target: Tensor, gap: float) -> tuple[Tensor, Tensor]:
        """The second half of `dqn_loss`, with the cross-entropy in place of the Huber loss."""
        logits = self.logits(batch.obs)
        taken = torch.arange(len(logits), device=logits.device), batch.actions
        all_q = self.q_of(logits.detach(), batch.obs)
        q = all_q[taken]
        td_target = td_target - gap * (all_q.amax(1) - q)
        histograms = smeared(td_target, self.centres)
        losses = nn.functional.cross_entropy(logits[taken], histograms, reduction="none")
        return (batch.weights * losses).mean(), td_target - q


# Try: python -c "import rlgames as r; print(r.smeared(r.Tensor([0.3]), r.torch.arange(-3., 4)))"
# spreads 0.3 over the bins at −3 to 3. Its mean is still 0.3, so Q can be finer than the bins.


# == A critic =====================================================================================
#
# REINFORCE waits for whole episodes, and blames each action for all the luck that came after it:
# its variance is high. So beside the policy, the *actor*, let a *critic* learn the value function
# V(s). That makes an *actor-critic*. V is a baseline for each state, and an action is judged by its
# *advantage*: how much better than expected things went. One estimate of that is the TD error,
# δ[t] = r[t] + γ·V(s') − V(s[t]). Generalised advantage estimation (GAE: Schulman et al., 2016)
# adds up those that follow:
#
#     A[t] = δ[t] + γ·λ·A[t+1]      λ = 0 trusts the critic (bias); λ = 1 the rewards (variance)
#
# With V it can bootstrap, so a few steps, a *rollout*, are enough to learn from. It is still
# on-policy. PPO and A3C are both built on this, and the loss here is A3C's, which uses each rollout
# once. It solves CartPole in about a quarter of REINFORCE's steps.


@dataclass(frozen=True)
class A3CConfig:
    gamma: Share = 0.99  # the discount: what a reward is worth one step earlier
    lr: Positive = 2e-3  # the learning rate of Adam
    hidden: Size = 64  # the width of the network's hidden layers
    copies: Size = 16  # parallel environments: copies of the game, played side by side
    actors: Annotated[int, 1, 256] = 2  # worker processes, each with its own games
    rollout: Size = 8  # steps that a worker plays before it fetches new weights
    gae_lambda: Share = 1.0  # GAE's lambda: how far real rewards are trusted over the critic
    entropy: Amount = 0.01  # the bonus for entropy, the mean of -log(chance); it pays to explore
    value_scale: Amount = 10.0  # the critic's output is multiplied by this, for large returns
    value_weight: Amount = 0.02  # how much the critic's squared error counts in the loss
    max_grad_norm: Positive = 1.0  # gradient clipping: a longer gradient is shortened to this
    lstm: bool = False  # add an LSTM, for games whose observation is not the whole state


class ActorCritic(nn.Module):
    """A stretch of observations (time, batch, ...) in; π, V and the hidden state after it out."""

    def __init__(self, config: A3CConfig, encoder: nn.Module, width: int, sizes: list[int]) -> None:
        super().__init__()
        self.encoder = encoder
        self.actor = action_head(width, sizes)
        self.critic = nn.Linear(width, 1)
        self.lstm = nn.LSTMCell(width, width) if config.lstm else None  # hidden state: two tensors
        self.unit = config.value_scale  # else large returns would use up the shared features

    def forward(self, obs: Tensor, memory: tuple, fresh: Tensor) -> tuple:
        """`memory` is the LSTM's hidden state, and `fresh` marks each episode's start."""
        features = self.encoder(obs.flatten(0, 1).float()).unflatten(0, obs.shape[:2])
        if self.lstm:
            outputs = []
            for feature, keep in zip(features, ~fresh[..., None]):
                kept = [part * keep for part in memory]  # a new episode has no past
                memory = self.lstm(feature, kept or None)
                outputs.append(memory[0])
            features = features + torch.stack(outputs)
        return self.actor(features, obs), self.unit * self.critic(features).squeeze(-1), memory

    def acting_step(self, obs: Tensor, hidden: tuple) -> tuple:
        """For a trained policy: one step of episodes that go on."""
        episode_start = obs.new_zeros(1, len(obs), dtype=torch.bool)
        pi, value, hidden = self(obs[None], hidden, episode_start)
        return (pi, value), hidden


def gae(rewards: Tensor, discounts: Tensor, values: Tensor, later: Tensor, lam: float) -> Tensor:
    """The advantages, (time, batch). `later` is next_value after the last step, (1, batch)."""
    td_errors = rewards + discounts * torch.cat([values[1:], later]) - values
    return discounted_returns(td_errors, lam * discounts, torch.zeros_like(later[0]))


def bootstrap_time_outs(step: Step, gamma: float, value_of: Callable[[Array], Tensor]) -> None:
    """Where time ran out, the game would have gone on. So add γ·V(s') to that last reward."""
    truncated = step.ended & ~step.terminated
    if truncated.any():
        step.reward[truncated] += gamma * value_of(step.outcome).cpu().numpy()[truncated]


def a3c_loss(
    config: A3CConfig, pi: Independent, values: Tensor, actions: Tensor, advantages: Tensor
) -> Tensor:
    """REINFORCE's loss with advantages for returns, plus the critic's own error."""
    returns = values.detach() + advantages  # what the critic should have said
    gain = pi.log_prob(actions) * advantages + config.entropy * pi.entropy()
    return (config.value_weight * (returns - values) ** 2 - gain).mean()


# Try: python rlgames.py train --algo a3c --steps 100000 --stop-at inf --value-weight 0
# never trains the critic. The score, which is 500 without the last flag, stays below 100.


# == PPO ==========================================================================================
#
# That actor-critic takes one gradient step on a rollout, and throws it away. Proximal policy
# optimisation (Schulman et al., 2017) takes many: several *epochs*, each in shuffled minibatches.
# After the first step, π is no longer the π_old that played. So each action is weighted by an
# importance-sampling *ratio* ρ. At ρ = 1, the gradient of ρ·A is the policy gradient, ∇log π·A.
#
#     ρ = π(a|s) / π_old(a|s)      objective = min( ρ·A,  clip(ρ, 1 − ε, 1 + ε)·A )
#
# But the states and A are those of π_old, and hold only near it. So once ρ has moved by ε in the
# direction that A asks for, the clip takes away any gain from going further. A move the wrong way
# still counts in full, thanks to the min. (This ε is not that of ε-greedy.)
#
# Three curves tell how it goes. By an update's last minibatch, π has moved by a *KL divergence* of
# about 0.01, and a *clipped share* of about 0.1 or 0.2 of the ratios has left 1 ± ε. If they are
# far higher, lower lr or the epochs. The *explained variance* is 1 if the critic foresees its
# targets, 0 if a constant does as well, and negative if the critic does worse.


@dataclass(frozen=True)
class PPOConfig:
    gamma: Share = 0.995  # the discount: what a reward is worth one step earlier
    lr: Positive = 2e-3  # the learning rate of Adam
    lr_decay: Natural = 100_000  # tuning: if not 0, lr falls as 1/step after N steps, to 1/20
    hidden: Size = 64  # the width of the network's hidden layers
    copies: Size = 16  # parallel environments: copies of the game, played side by side
    rollout: Annotated[int, 2, 16_384] = 64  # steps that each copy plays with the same weights
    epochs: Size = 8  # passes over each rollout
    batch_size: Size = 256  # transitions of a rollout in one gradient step
    clip: Positive = 0.2  # PPO's epsilon: how far from 1 it pays to move a probability's ratio
    gae_lambda: Share = 0.97  # GAE's lambda: how far real rewards are trusted over the critic
    entropy: Amount = 0.0  # the bonus for entropy, the mean of -log(chance); it pays to explore
    value_scale: Amount = 10.0  # the critic's output is multiplied by this, for large returns
    value_weight: Amount = 0.005  # how much the critic's squared error counts in the loss
    max_grad_norm: Positive = 0.5  # gradient clipping: a longer gradient is shortened to this
    separate: bool = True  # give the critic its own encoder, so the two need not share features


class PPONetwork(nn.Module):
    """Observations in; π and V out."""

    def __init__(self, config: PPOConfig, encoder: nn.Module, width: int, sizes: list[int]) -> None:
        super().__init__()
        self.encoder = encoder
        self.critic_encoder = None
        if config.separate:  # a copy of all but the inputs' scale, which the two share
            scales = {id(layer): layer for layer in encoder.modules() if isinstance(layer, Rescale)}
            self.critic_encoder = copy.deepcopy(encoder, memo=scales)
        self.actor = action_head(width, sizes)
        self.actor.layer.weight.data *= 0.01  # so that π starts almost the same in every state
        self.critic = nn.Linear(width, 1)
        self.unit = config.value_scale

    def forward(self, obs: Tensor) -> tuple[Independent, Tensor]:
        obs = obs.float()
        features = self.encoder(obs)
        pi = self.actor(features, obs)
        if self.critic_encoder is not None:
            features = self.critic_encoder(obs)
        return pi, self.unit * self.critic(features).squeeze(-1)


class Rollout(NamedTuple):
    """A row for each time step, from all the environments."""

    obs: Tensor
    actions: Tensor
    old_log_probs: Tensor  # log π_old(a|s)
    advantages: Tensor
    returns: Tensor  # what the critic should have said


def ppo_loss(
    config: PPOConfig, pi: Independent, values: Tensor, batch: Rollout
) -> tuple[Tensor, dict]:
    """The loss, and the numbers that are worth a curve."""
    log_ratio = pi.log_prob(batch.actions) - batch.old_log_probs  # (batch,)
    ratio = log_ratio.exp()
    clipped = ratio.clamp(1 - config.clip, 1 + config.clip)
    policy_loss = -torch.min(ratio * batch.advantages, clipped * batch.advantages).mean()
    value_loss = nn.functional.mse_loss(values, batch.returns)
    entropy = pi.entropy().mean()
    loss = policy_loss + config.value_weight * value_loss - config.entropy * entropy
    stats = {
        "loss": loss,
        "policy_loss": policy_loss,
        "value_loss": value_loss,
        "entropy": entropy,
        "kl": (ratio - 1 - log_ratio).mean(),  # an estimate that is never negative
        "clipped_share": (clipped != ratio).float().mean(),
    }
    return loss, {name: number.detach() for name, number in stats.items()}


def ppo(config: PPOConfig, state: State, make_games: MakeGames) -> Reports:
    """Play a rollout, work out its advantages, learn from it for some epochs, and again."""
    network = state.network
    weights = list(network.parameters())
    tensor = partial(torch.tensor, device=device_of(network))
    transitions = []

    @torch.no_grad()
    def value_of(obs: Array) -> Tensor:
        return network(tensor(obs))[1]

    with closing(make_games(config.copies)) as games:
        obs, _ = games.reset(seed=fresh_seed())
        while True:
            seen = tensor(obs)
            with torch.no_grad():
                pi, value = network(seen)
            action = pi.sample()
            log_prob = pi.log_prob(action)
            step = take(games, action.cpu())
            bootstrap_time_outs(step, config.gamma, value_of)
            ended = tensor(step.ended | step.terminated)
            transitions.append((seen, action, log_prob, value, tensor(step.reward), ended))
            obs = step.obs
            state.steps += config.copies

            stats: dict = {}
            if len(transitions) == config.rollout:
                columns = map(torch.stack, zip(*transitions))  # each (time, copies, ...)
                observations, actions, log_probs, values, rewards, ends = columns
                discounts = config.gamma * ~ends
                advantages = gae(rewards, discounts, values, value_of(obs)[None], config.gae_lambda)
                returns = values + advantages
                explained = 1 - advantages.var() / (returns.var() + 1e-8)
                # As in REINFORCE, so that a step's size does not depend on the rewards' unit:
                advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
                rollout = observations, actions, log_probs, advantages, returns

                state.optimiser.param_groups[0]["lr"] = learning_rate(config, state.steps)
                for _ in range(config.epochs):
                    for rows in torch.randperm(rewards.numel()).split(config.batch_size):
                        batch = Rollout(*(column.flatten(0, 1)[rows] for column in rollout))
                        pi, values = network(batch.obs)
                        loss, stats = ppo_loss(config, pi, values, batch)
                        state.optimiser.zero_grad()
                        loss.backward()
                        nn.utils.clip_grad_norm_(weights, config.max_grad_norm)
                        state.optimiser.step()
                stats["explained_variance"] = explained
                transitions.clear()  # on-policy: the next rollout is played by the new π
            yield step.scores, stats


def demo_ppo(
    seed: int,
    game: str = "CartPole-v1",
    steps: int = 50_000,
    log: Callable | None = None,
    device: str = "cpu",
) -> Scores:
    """Put the parts together, train, and return the score of every training episode."""
    torch.manual_seed(seed)
    config = PPOConfig()  # your own settings go here, as in PPOConfig(gamma=0.9)
    env = demo_env(game)
    sizes = choices_in(env.action_space).ravel().tolist()
    encoder = scaled_encoder(env, config.hidden)  # or yours, as wide
    network = PPONetwork(config, encoder, config.hidden, sizes).to(device)
    state = State(network, torch.optim.Adam(network.parameters(), config.lr, fused=True))
    return scores_of(ppo, config, state, lambda: taking_draws(demo_env(game)), steps, log)


# Try: python rlgames.py train --algo ppo --steps 30000 --stop-at inf --clip 1000
# never clips, so nothing holds π near π_old. The training score, which reaches 500 without the
# last flag, ends between 100 and 350.


# == Workers ======================================================================================
#
# One Python process uses one core. To use more, we run a generator in each of several processes and
# gather what they yield. Tensors in `shared` stay the same memory in all; `copied` is copied. That
# is all that the agents need of this chapter, so on a first reading, skip its code.


def follow_parent() -> None:
    """End this process soon after its parent, even if the job hangs."""

    def watch() -> None:
        wait([multiprocessing.parent_process().sentinel])  # type: ignore[union-attr]
        time.sleep(2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    if sys.platform == "linux":  # a hang inside C code can stop that thread too, so use no Python:
        libc = ctypes.CDLL(None)
        libc.prctl(1, signal.SIGQUIT)  # the parent's death sends us signal 3...
        libc.signal(signal.SIGQUIT, libc.alarm)  # ...which calls alarm(3): we have 3 seconds left


class Failure(NamedTuple):
    report: str  # the traceback
    error: BaseException | None  # the exception, if it is one of this file's, which can be rebuilt


def work(pipe: Connection, job: Callable[..., Generator], shared: tuple) -> None:
    """The life of a worker. It ends when the pipe closes, as it does if the parent dies."""
    follow_parent()
    faulthandler.enable(2)  # a crash in C code prints its traceback
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches all, but is the parent's business
    torch.set_num_threads(1)
    try:
        seed, copied = pipe.recv()
        torch.manual_seed(seed)
        with closing(job(*shared, *copied.fn)) as results:  # .fn takes it out of its wrapper
            for result in results:
                pipe.send(result)
                pipe.recv()  # do not run on while nobody listens
    except BaseException as error:  # noqa: BLE001 (whatever it is, the parent raises it)
        ours = type(error).__module__ == __name__
        with suppress(OSError):
            pipe.send(Failure(traceback.format_exc(), error if ours else None))


class Worker(SpawnProcess):
    """A process that may answer, fail, die or hang. Its methods are for the parent."""

    START = 300  # seconds of silence that we allow while its games start
    GRACE = 20  # after that: so many seconds, and four times its longest silence so far

    def __init__(self, number: int, job: Callable[..., Generator], shared: tuple) -> None:
        pipe, far_end = multiprocessing.Pipe()
        super().__init__(target=work, args=(far_end, job, shared))
        self.number = number
        self.start()  # which hands the new process a copy of all that is set above
        far_end.close()
        self.pipe = pipe
        self.answers = 0
        self.silence = self.longest_silence = 0.0

    def send(self, message: object) -> None:
        with suppress(ConnectionError):  # it has died, which `receive` will find
            self.pipe.send(message)

    def receive(self) -> Any:
        try:
            result = self.pipe.recv()
        except (EOFError, ConnectionError):
            raise self.death() from None
        if isinstance(result, Failure):
            failure = ChildProcessError(f"a worker failed:\n{result.report}")
            if result.error:
                raise result.error from failure
            raise failure
        self.send("go on")
        self.answers += 1
        self.longest_silence = max(self.longest_silence, self.silence)
        self.silence = 0
        return result

    def check(self, seconds: float) -> None:
        """It has said nothing for so many seconds more."""
        if not self.is_alive() and not self.pipe.poll():
            raise self.death()  # though a child of its own still holds the pipe open
        self.silence += seconds
        if self.silence > max(
            self.GRACE + 4 * self.longest_silence, self.START * (self.answers < 2)
        ):
            self.terminate()
            raise self.hang()

    def hang(self) -> ChildProcessError:
        return ChildProcessError(
            f"a worker hung: it gave no answer for {self.silence:.0f} s. Look for a step or a "
            "reset of the game that never returns."
        )

    def death(self) -> ChildProcessError:
        self.join(timeout=3)
        if self.exitcode and self.exitcode < 0:
            return ChildProcessError(f"a worker was killed: {signal.strsignal(-self.exitcode)}.")
        return ChildProcessError(f"a worker exited with code {self.exitcode}.")


def workers(count: int, job: Callable[..., Generator], shared: tuple, copied: tuple) -> Generator:
    """Run `job(*shared, *copied)` in `count` processes, and yield lists of their newest results."""
    if "__file__" not in globals():
        raise SystemExit(
            "Workers cannot start from a notebook's cell: a new process must import this code. Put "
            "%%writefile agent.py at the top of the cell, and run !python agent.py in the next."
        )
    team: list[Worker] = []
    try:
        for number in range(count):
            team.append(Worker(number, job, shared))
        for worker in team:  # unlike plain pickling, this wrapper can carry a lambda
            worker.send((fresh_seed(), CloudpickleWrapper(copied)))  # type: ignore[arg-type]
        clock = time.perf_counter()
        while True:
            ready = wait([worker.pipe for worker in team], timeout=0.5)
            seconds = min(time.perf_counter() - clock, 1)  # any more, and we were the ones held up
            clock = time.perf_counter()
            for worker in team:
                if worker.pipe not in ready:
                    worker.check(seconds)
            yield [worker.receive() for worker in team if worker.pipe in ready]
    finally:
        for worker in team:
            worker.pipe.close()
        for worker in team:
            worker.join(timeout=3)
        stuck = [worker for worker in team if worker.is_alive()]
        for worker in stuck:
            worker.kill()
        for worker in stuck:  # the work is over, but part of it may not have been done
            if worker.answers >= 2 and worker.silence > max(3, worker.longest_silence):
                raise worker.hang()


# == A3C ==========================================================================================
#
# A3C is the *asynchronous advantage actor-critic* (Mnih et al., 2016). There is one set of weights,
# in memory that several processes share. Each worker copies them, plays a rollout, and applies its
# gradient straight to the shared weights, with no lock and waiting for no other. On two cores, two
# workers finish 100,000 steps of CartPole in 9 s, and one in 13 s.


def a3c_worker(
    config: A3CConfig, optimiser: Optimizer, network: nn.Module, make_games: MakeGames
) -> Reports:
    """`network` is this worker's own. The optimiser, and the weights in it, are everybody's."""
    pairs = list(zip(network.parameters(), optimiser.param_groups[0]["params"]))
    hidden: tuple = ()  # the LSTM's hidden state
    episode_start = np.ones(config.copies, bool)

    @torch.no_grad()
    def predict(obs: Array, hidden: tuple, episode_start: Array) -> tuple:  # a stretch of one step
        return network(torch.tensor(obs[None]), hidden, torch.tensor(episode_start[None]))

    def value_of(next_obs: Array) -> Tensor:  # in the episodes that are under way
        return predict(next_obs, hidden, np.zeros(config.copies, bool))[1][0]

    with closing(make_games(config.copies)) as games:
        obs, _ = games.reset(seed=fresh_seed())
        while True:
            for own, shared in pairs:
                own.detach().copy_(shared.detach())
            first_hidden = hidden
            transitions = []
            scores = []
            for _ in range(config.rollout):
                pi, _, hidden = predict(obs, hidden, episode_start)
                action = pi.sample()[0]
                step = take(games, action)
                bootstrap_time_outs(step, config.gamma, value_of)
                ended = step.ended | step.terminated
                transitions.append((obs, episode_start, action, step.reward, ended))
                obs = step.obs
                episode_start = step.ended
                scores += step.scores

            tensors = (torch.tensor(np.stack(column)) for column in zip(*transitions))
            observations, starts, actions, rewards, ends = tensors
            pi, values, _ = network(observations, first_hidden, starts)
            _, next_value, _ = predict(obs, hidden, episode_start)
            discounts = config.gamma * ~ends
            advantages = gae(rewards, discounts, values.detach(), next_value, config.gae_lambda)
            loss = a3c_loss(config, pi, values, actions, advantages)
            network.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(network.parameters(), config.max_grad_norm)
            for own, shared in pairs:
                shared.grad = own.grad
            optimiser.step()  # with no lock: two updates seldom collide, and little is lost if so
            yield scores, {"loss": loss.item(), "entropy": pi.entropy().mean().item()}


def a3c(config: A3CConfig, state: State, make_games: MakeGames) -> Reports:
    """Each worker gets a copy of the network, and shares the optimiser that holds the original."""
    state.network.share_memory()  # the central idea: all processes now write to the same weights
    for weight in state.network.parameters():  # Adam's running means must exist, to be shared too
        means = {"exp_avg": torch.zeros_like(weight), "exp_avg_sq": torch.zeros_like(weight)}
        state.optimiser.state.setdefault(weight, {"step": torch.zeros(()), **means})
    shared = config, state.optimiser
    with closing(workers(config.actors, a3c_worker, shared, (state.network, make_games))) as team:
        for reports in team:
            state.steps += len(reports) * config.rollout * config.copies
            yield from reports or [([], {})]  # even with no report, our caller gets its turn


def demo_a3c(
    seed: int,
    game: str = "CartPole-v1",
    steps: int = 80_000,
    log: Callable | None = None,
    device: str = "cpu",
) -> Scores:
    """Put the parts together, train, and return the score of every training episode."""
    torch.manual_seed(seed)
    config = A3CConfig()  # your own settings go here, as in A3CConfig(gamma=0.9)
    env = demo_env(game)
    sizes = choices_in(env.action_space).ravel().tolist()
    encoder = scaled_encoder(env, config.hidden)  # or yours, as wide
    if device != "cpu":
        print("A3C shares its weights in main memory, so it uses the CPU.", file=sys.stderr)
    network = ActorCritic(config, encoder, config.hidden, sizes)
    state = State(network, torch.optim.Adam(network.parameters(), config.lr, fused=True))
    return scores_of(a3c, config, state, lambda: taking_draws(demo_env(game)), steps, log)


# Try: python rlgames.py train --algo a3c --steps 100000 --stop-at inf --actors 1
# and again with two actors, if you have two cores. Watch the steps/s.


# == RBI ==========================================================================================
#
# DQN's greedy policy trusts Q most where it has been tried least, for rare actions have wild
# guesses. Rerouted Behavior Improvement (Sarafian, Tamar and Kraus, 2019) takes a safer step. It
# learns β(a), the *behaviour*: each action's mean chance under the policies that filled the replay.
# (It is not the priorities' beta.) The new policy gives each a chance π(a) not far from that:
#
#     π  =  argmax Σ_a π(a)·Q(s, a)      such that  c_min·β(a) ≤ π(a) ≤ c_max·β(a)
#
# The agent plays π, β learns to follow it, and so the policy improves in bounded steps. Q learns
# the value of π, off-policy. *Value rescaling* by h lets it do without clipped rewards (Pohlen et
# al., 2018), so the TD target is:
#
#     h( r[t] + ... + γⁿ⁻¹·r[t+n−1] + γⁿ·h⁻¹(Σ_a π(a)·Q_target(s[t+n], a)) )
#
# Workers that only play, the *actors*, feed one learner's prioritized replay. Each environment
# has its own ε, the chance of straying from π. With `greedy` at 1, π is the greedy policy and
# the target is double DQN's. What is left is the idea of Ape-X (Horgan et al., 2018).
#
# On CartPole the safer step buys nothing: RBI needs more steps than DQN. It pays where rewards are
# noisy and samples few: on two slot machines, a greedy step loses 0.21 and this one gains 0.13.


@dataclass(frozen=True)
class RBIConfig:
    gamma: Share = 0.99  # the discount: what a reward is worth one step earlier
    lr: Positive = 3e-3  # the learning rate of Adam
    lr_decay: Natural = 10_000  # tuning: if not 0, lr falls as 1/step after N steps, to 1/20
    hidden: Size = 64  # the width of the network's hidden layers
    copies: Size = 8  # parallel environments: copies of the game, played side by side
    actors: Annotated[int, 1, 256] = 2  # worker processes, each with its own games
    rollout: Size = 8  # steps that a worker plays before it fetches new weights
    batch_size: Size = 128  # replayed transitions in one update
    replay_size: Count = 100_000  # observations that the replay buffer keeps
    warmup: Natural = 500  # time steps before the first update
    update_every: Count = 16  # time steps for each update
    n_step: Size = 5  # real rewards in a TD target before it bootstraps
    tau: Annotated[float, 1e-9, 1] = 0.15  # soft (Polyak) update: how far the target moves
    target_every: Natural = 0  # if not 0, a hard target instead: a full copy every N steps
    publish_every: Count = 64  # time steps between new weights for the actors
    c_min: Share = 0.1  # an action keeps at least this multiple of its chance under the behaviour
    c_max: Annotated[float, 1] = 2.0  # an action gets at most this multiple of that chance
    greedy: Share = 0.1  # the share of the policy that goes to the highest Q with no bound
    smoothing: Share = 0.00164  # each action's chance gives the others this share, so none dies out
    ladder: Share = 0.4  # the copies' epsilons fall from this to its eighth power


def max_reroute(beta: Tensor, q: Tensor, c_min: float, c_max: float) -> Tensor:
    """Give each action its least, then hand out the rest from the best action down.

    With β = (0.7, 0.2, 0.1), Q = (0, 1, 5) and bounds of 0.5 and 1.5, π is (0.55, 0.3, 0.15).
    """
    order = q.argsort(dim=-1, descending=True, stable=True)  # (batch, actions), like all here
    room = (c_max - c_min) * beta.gather(-1, order)
    left = 1 - c_min - (room.cumsum(-1) - room)  # once the better actions have had their fill
    extra = left.clamp(min=0).minimum(room)
    return (c_min * beta).scatter_add(-1, order, extra)


def smooth(policy: Tensor, epsilon: float | Tensor, legal: Tensor | None = None) -> Tensor:
    """Move a share ε of each action's chance to the other legal actions."""
    legal = torch.ones_like(policy) if legal is None else legal.to(policy)
    count = legal.sum(-1, keepdim=True)
    share = epsilon * count / (count - 1).clamp(min=1)  # as an even spread gives some of it back
    return policy.lerp(legal / count, share)


def improve(config: RBIConfig, q: Tensor, log_beta: Tensor) -> Tensor:
    """π: the rerouted behaviour, and a little greed, which lets a rare action recover quickly."""
    beta = smooth(log_beta.exp(), config.smoothing, q > ILLEGAL)
    safe = max_reroute(beta, q, config.c_min, config.c_max)
    return safe.lerp(nn.functional.one_hot(q.argmax(-1), q.shape[-1]).to(q), config.greedy)


def rescale_value(x: Tensor) -> Tensor:
    """h(x) = sign(x)·(√(|x|+1) − 1) + x/1000, with no subtraction in which to lose digits."""
    return x / ((x.abs() + 1).sqrt() + 1) + x / 1000


def unscale_value(y: Tensor) -> Tensor:
    """h⁻¹. With u = √(|x|+1) − 1, h is a quadratic: |y| = 1.002·u + u²/1000."""
    u = y / (0.501 + (0.501**2 + y.abs() / 1000).sqrt())  # its root, with y's sign
    return u * (u.abs() + 2)


class RBINetwork(nn.Module):
    """Observations in; the rescaled Q and log β out, each (batch, actions)."""

    def __init__(self, encoder: nn.Module, width: int, actions: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.actions = actions
        self.memory_size = 0
        self.head = nn.Linear(width, 1 + actions)
        self.behaviour = nn.Linear(width, actions)
        self.mask = Mask()

    def heads(self, features: Tensor, obs: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Q is the state's value plus each action's advantage: dueling (Wang et al., 2016)."""
        value, advantages = self.head(features).split([1, self.actions], -1)
        logits = self.behaviour(features.detach())  # else β's large gradients would drown Q's
        q = value + advantages - advantages.mean(-1, keepdim=True)
        return self.mask(q, obs), self.mask(logits, obs).log_softmax(-1)

    def forward(self, obs: Any) -> tuple[Tensor, Tensor]:
        return self.heads(self.encoder(obs.float()), obs)

    def step(self, obs: Tensor, memory: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For playing. An LSTM would renew `memory`, its hidden state. This network has none."""
        return *self.forward(obs), memory

    def acting_step(self, obs: Tensor, hidden: tuple) -> tuple:
        """For a trained policy, which is greedy: Q in the rewards' own unit."""
        before = hidden[0] if hidden else obs.new_zeros(len(obs), self.memory_size)
        q, _, after = self.step(obs, before)
        return unscale_value(q), (after,)


def rbi_loss(
    config: RBIConfig, network: nn.Module, target: nn.Module, batch: Batch, played: Tensor
) -> tuple[Tensor, Tensor]:
    """The loss, and each row's TD error. `played` is the π that the actor had at each row."""
    with torch.no_grad():
        pi = improve(config, *network(batch.later_obs))  # today's, not the actor's of long ago
        next_value = unscale_value((pi * target(batch.later_obs)[0]).sum(1))  # (batch,)
        td_target = rescale_value(discounted_returns(batch.rewards, batch.discounts, next_value)[0])
    all_q, log_beta = network(batch.obs)
    q = all_q.gather(1, batch.actions.unsqueeze(1)).squeeze(1)  # (batch,)
    losses = nn.functional.huber_loss(q, td_target, reduction="none")
    losses = losses - (played * log_beta).sum(1)  # the cross-entropy, least where β is `played`
    # The errors are relative: 1 matters more where the value is 2 than where it is 200.
    errors = ((td_target - q).abs() + 0.01) / ((played * all_q).sum(1).abs() + 0.01)
    return (batch.weights * losses).mean(), errors.detach()


class Decision(NamedTuple):
    """What an actor tells of one step. These are arrays, since tensors travel by shared memory."""

    actions: Array  # (copies,)
    pi: Array  # (copies, actions)
    memory: Array  # (copies, memory_size): the hidden state, from before the step
    step: Step


class RBIReplay(PrioritizedReplay):
    """Also keeps the policy with which each row was played."""

    def __init__(self, size: int, space: gym.Space, config: PriorityConfig, actions: int) -> None:
        super().__init__(size, space, config)
        self.pi = np.zeros((size, actions), np.float32)

    def record(self, rows: Array, decision: Decision, gamma: float) -> Array:
        self.pi[rows] = decision.pi
        return self.add(rows, torch.as_tensor(decision.actions), decision.step, gamma)

    def columns(self, *more: str) -> dict[str, Array]:
        return super().columns("pi", *more)


def ladder(config: RBIConfig) -> Tensor:
    """ε for each (actor, copy). Bold copies find new things, and careful ones get far."""
    count = config.actors * config.copies
    rungs = torch.linspace(0, 1, count) if count > 1 else torch.tensor([0.5])
    return (config.ladder ** (1 + 7 * rungs)).reshape(config.copies, config.actors).T


def rbi_actor(
    config: RBIConfig, number: int, network: RBINetwork, fetch: Callable, make_games: MakeGames
) -> Generator:
    """Fetch weights, play and yield experience. That is all, so it could run on any computer."""
    epsilon = ladder(config)[number, :, None]
    hidden = torch.zeros(config.copies, network.memory_size)
    with closing(make_games(config.copies)) as games:
        obs, _ = games.reset(seed=fresh_seed())
        while True:
            if weights := fetch():
                network.load_state_dict(weights)
            first = obs
            decisions = []
            for _ in range(config.rollout):
                with torch.no_grad():
                    q, log_beta, next_hidden = network.step(torch.as_tensor(obs), hidden)
                legal = q > ILLEGAL
                pi = improve(config, q, log_beta) if weights else legal / legal.sum(1, keepdim=True)
                actions = torch.multinomial(smooth(pi, epsilon, legal), 1).squeeze(1)
                step = take(games, actions)
                decisions.append(Decision(actions.numpy(), pi.numpy(), hidden.numpy(), step))
                obs = step.obs
                hidden = next_hidden * torch.tensor(~step.ended)[:, None]
            yield number, first, decisions


def rbi_worker(
    board: dict, ready: Tensor, config: RBIConfig, network: RBINetwork, games: MakeGames
) -> Generator:
    """An actor on this computer. `board` is the learner's latest weights, in shared memory."""
    number = multiprocessing.current_process().number  # type: ignore[attr-defined]
    return rbi_actor(config, number, network, lambda: board if ready else None, games)


@dataclass
class RBIState:
    network: RBINetwork
    target: RBINetwork
    optimiser: Optimizer
    replay: RBIReplay
    steps: int = 0  # time steps so far, over all the environments


def rbi(config: RBIConfig, state: RBIState, make_games: MakeGames) -> Reports:
    """The learner: store what an actor has played, learn from the replay, publish, and again.

    An actor waits until its last rollout is taken, and each rollout earns a fixed number of
    updates. So no queue grows, and neither side runs ahead, whichever is the slower.
    """
    network = state.network
    replay = state.replay
    weights = list(network.parameters())
    target_weights = list(state.target.parameters())
    device = device_of(network)
    player = copy.deepcopy(network).cpu().eval()
    ready = torch.tensor(state.steps > config.warmup)
    shared = player.state_dict(), ready  # the player's own tensors, so what it loads is published
    rows = {}  # where each actor's games are in the replay...
    written = [-math.inf] * config.actors  # ...and how many rows had been written by then
    with closing(workers(config.actors, rbi_worker, shared, (config, player, make_games))) as team:
        for rollouts in team:
            before = state.steps
            scores = []
            for number, first, decisions in rollouts:
                if (
                    replay.written - written[number] > replay.size / 2
                ):  # it is new or long silent...
                    rows[number] = replay.begin(first)  # ...and its old rows may be overwritten
                for decision in decisions:
                    rows[number] = replay.record(rows[number], decision, config.gamma)
                    scores += decision.step.scores
                written[number] = replay.written
                state.steps += config.rollout * config.copies

            stats = {}
            for t in range(max(before, config.warmup) + 1, state.steps + 1):
                if update_due(config, t):
                    batch = replay.sample(config.batch_size, config.n_step, device)
                    played = torch.as_tensor(replay.pi[batch.rows], device=device)
                    loss, errors = rbi_loss(config, network, state.target, batch, played)
                    gradient_step(state.optimiser, loss, learning_rate(config, t))
                    replay.learned(batch.rows, errors)
                    stats = {"loss": loss.detach(), "entropy": -played.xlogy(played).sum(1).mean()}
                if share := target_share(config, t):
                    soft_update(target_weights, weights, share)
                if t % config.publish_every == 0:  # no lock: a mix of two versions plays as well
                    player.load_state_dict(network.state_dict())
                    ready.fill_(True)
            yield scores, stats


def demo_rbi(
    seed: int,
    game: str = "CartPole-v1",
    steps: int = 100_000,
    log: Callable | None = None,
    device: str = "cpu",
) -> Scores:
    """Put the parts together, train, and return the score of every training episode."""
    torch.manual_seed(seed)
    config = RBIConfig()  # your own settings go here, as in RBIConfig(gamma=0.9)
    env = demo_env(game)
    n_actions = gym.spaces.flatdim(env.action_space)
    encoder = scaled_encoder(env, config.hidden)  # or yours, as wide
    network = RBINetwork(encoder, config.hidden, n_actions).to(device)
    optimiser = torch.optim.Adam(network.parameters(), config.lr, fused=True)
    priorities = PriorityConfig(prioritized=True, beta=1)
    replay = RBIReplay(config.replay_size, env.observation_space, priorities, n_actions)
    state = RBIState(network, copy.deepcopy(network), optimiser, replay)
    return scores_of(rbi, config, state, partial(demo_env, game), steps, log)


def bandit(chance: float, pulls: int = 10, trials: int = 200_000) -> dict[str, float]:
    """A slot machine has two arms, and the behaviour pulls the better one with this chance.

    From so many pulls we guess Q. What does one step of each kind then gain, on average?
    """
    means, spreads, beta = torch.tensor([[-1, 1], [1, 10], [1 - chance, chance]])
    pulled = nn.functional.one_hot((torch.rand(trials, pulls) < chance).long(), 2)
    rewards = pulled * (means + spreads * torch.randn(trials, pulls, 2))
    q = rewards.sum(1) / pulled.sum(1).clamp(min=1)  # (trials, arms); an untried arm is worth 0
    steps = {"greedy": torch.eye(2)[q.argmax(1)]}
    steps["rerouted"] = max_reroute(beta.expand_as(q), q, 0.1, 2)
    return {name: float(((pi - beta) @ means).mean()) for name, pi in steps.items()}


# Try: python -c "import rlgames; print(rlgames.bandit(0.8), rlgames.bandit(0.5))"
# The better arm is also the noisier. When the behaviour is good already, a greedy step loses value.


# == Sequences ====================================================================================
#
# So far an observation was the whole state. Where it is not, an LSTM can carry what it has seen in
# its *hidden state*, `memory` in the fields below. On CartPole with both velocities hidden, that
# lifts RBI from about 40 to 480.
#
# An LSTM learns from stretches of play, and needs the hidden state that it had when one began. R2D2
# (Kapturowski et al., 2019) stores the actor's in the replay. But that came from older weights, so
# the learner first runs through a few earlier steps to refresh it, with no gradient: the *burn-in*.
# RBI's loss and loop stay, and --greedy 1 --lstm is R2D2's idea.
#
#     time:   | burn-in | the sequence, whose rows are learned | n more steps, for the targets |


@dataclass(frozen=True)
class SequenceConfig(RBIConfig):
    lstm: bool = False  # add an LSTM, for games whose observation is not the whole state
    sequence: Annotated[int, 1, 1000] = 8  # the steps in a sequence; sequences overlap by half
    burn_in: Annotated[int, 0, 1000] = 4  # steps before a sequence that refresh the hidden state


class Stretch(NamedTuple):
    """What stands for a batch of observations, for a network with an LSTM."""

    obs: Tensor  # (time, sequences, ...)
    wanted: Tensor  # (length, sequences): the times for which outputs are wanted
    memory: Tensor  # (sequences, memory_size): the actor's hidden state at time 0
    past: Tensor  # (burn_in, sequences, ...): what was seen before time 0...
    past_memory: Tensor  # ...and the hidden state before that
    has_past: Tensor  # (sequences, 1): not so at an episode's start


class RecurrentNetwork(RBINetwork):
    def __init__(self, encoder: nn.Module, width: int, actions: int) -> None:
        super().__init__(encoder, width, actions)
        self.lstm = nn.LSTM(width, width)
        self.memory_size = 2 * width

    def unroll(self, obs: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """The features of (time, batch, ...) observations, and the hidden state after them."""
        features = self.encoder(obs.flatten(0, 1).float()).unflatten(0, obs.shape[:2])
        outputs, parts = self.lstm(features, [m.contiguous() for m in memory[None].chunk(2, -1)])
        return features + outputs, torch.cat(parts, -1)[0]

    def step(self, obs: Tensor, memory: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        features, memory = self.unroll(obs[None], memory)
        return *self.heads(features[0], obs), memory

    def forward(self, stretch: Stretch) -> tuple[Tensor, Tensor]:
        memory = stretch.memory
        if len(stretch.past):
            with torch.no_grad():
                _, refreshed = self.unroll(stretch.past, stretch.past_memory)
            memory = torch.where(stretch.has_past, refreshed, memory)
        features, _ = self.unroll(stretch.obs, memory)
        q, log_beta = (
            output.take_along_dim(stretch.wanted[..., None], 0).flatten(0, 1)
            for output in self.heads(features, stretch.obs)
        )
        return q, log_beta


class TwoWayReplay(Replay):
    """A row also links to the one before. An episode's first links to itself, so a walk stays."""

    def __init__(self, size: int, space: gym.Space, **options: object) -> None:
        super().__init__(size, space, **options)
        self.previous = np.zeros(size, np.int64)

    def begin(self, obs: Array) -> Array:
        rows = super().begin(obs)
        self.previous[rows] = rows
        return rows

    def add(self, rows: Array, actions: Tensor, step: Step, gamma: float) -> Array:
        following = super().add(rows, actions, step, gamma)
        self.previous[self.next[rows]] = rows
        return following

    def columns(self, *more: str) -> dict[str, Array]:
        return super().columns("previous", *more)


class SequenceReplay(RBIReplay, TwoWayReplay):
    """Draws sequences. Each has its priority at its first row, and the other rows have none."""

    def __init__(self, *args: Any, shape: SequenceConfig, memory_size: int, **more: Any) -> None:
        super().__init__(*args, **more)
        self.length = shape.sequence
        self.burn_in = shape.burn_in
        self.memory = np.zeros((self.size, memory_size), np.float32)
        self.time = np.zeros(self.size, np.int64)  # the row's step in its episode
        self.newest_start = 0  # the count of rows written when a sequence last began

    def columns(self, *more: str) -> dict[str, Array]:
        return super().columns("memory", "time", *more)

    def begin(self, obs: Array) -> Array:
        rows = super().begin(obs)
        self.time[rows] = 0
        return rows

    def record(self, rows: Array, decision: Decision, gamma: float) -> Array:
        following = super().record(rows, decision, gamma)
        self.memory[rows] = decision.memory
        self.time[self.next[rows]] = self.time[rows] + 1
        starts_one = self.time[rows] % max(1, self.length // 2) == 0
        if self.written - self.newest_start > self.size // 4:  # a small replay must not run out
            starts_one[:] = True
        if starts_one.any():
            self.newest_start = self.written
        self.tree.set(rows[~starts_one], 0)
        return following

    def around(self, starts: Array, n: int) -> Array:
        """The rows of the burn-in, the sequence and n more steps, as (time, sequences)."""
        back = self.walk(starts, self.previous, self.burn_in)
        return np.vstack([back[:0:-1], self.walk(starts, self.next, self.length + n - 1)])

    def sample(self, count: int, n: int, device: torch.device) -> Batch:
        """About `count` rows, from whole sequences. Those past an episode's end weigh nothing."""
        tensor = partial(torch.as_tensor, device=device)
        starts = super().sample(max(1, count // self.length), 1, device)
        walk = self.around(starts.rows, n)
        path = walk[self.burn_in :]
        linked = self.next[walk[: self.burn_in]] == walk[1 : self.burn_in + 1]
        acted = self.next[path] != path
        observations = tensor(self.seen(walk.ravel())).unflatten(0, walk.shape)

        def stretch(ahead: int) -> Any:  # a walk waits at an episode's end, but an LSTM would not
            times = ahead + np.arange(self.length)[:, None]
            return Stretch(
                obs=observations[self.burn_in :][: ahead + self.length],
                wanted=tensor(np.minimum(times, acted.sum(0))).long(),
                memory=tensor(self.memory[path[0]]),
                past=observations[: self.burn_in],
                past_memory=tensor(self.memory[walk[0]]),
                has_past=tensor(linked.all(0)[:, None]),
            )

        steps = np.array([path[k : k + self.length].ravel() for k in range(n)])  # (n, rows)
        return Batch(
            rows=steps[0],
            obs=stretch(0),
            actions=tensor(self.action[steps[0]]),
            rewards=tensor(self.reward[steps]),
            discounts=tensor(self.discount[steps]),
            later_obs=stretch(n),
            weights=(starts.weights * tensor(acted[: self.length])).ravel(),
        )

    def learned(self, rows: Array, errors: Tensor) -> None:
        """Mostly the worst row counts, or a long sequence would drown its one error."""
        acted = torch.as_tensor(self.next[rows] != rows).reshape(self.length, -1)
        errors = errors.cpu().reshape(acted.shape) * acted
        mixed = 0.9 * errors.amax(0) + 0.1 * errors.sum(0) / acted.sum(0)
        super().learned(rows[: len(mixed)], mixed)


# Try: python rlgames.py train --algo rbi --env .ci/blind.py:blind_cartpole --steps 100000 --lstm
# and again without the last flag. Then try --stack 2, which shows the agent one step of the past.


# ######################################## PART III. GAMES ########################################
#
# The agents do not change from here on. What changes is the game that they are shown.

import dataclasses
import importlib.util
import inspect
import io
import operator
import re
import sysconfig
import types
import uuid
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, redirect_stderr
from functools import cache, reduce
from pathlib import Path
from typing import SupportsFloat, TypeVar, cast

from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from tqdm import tqdm

Config = dict[str, Any]  # settings by name, as config.json holds them
Maker = Callable[..., gym.Env]
StepResult = tuple[Any, SupportsFloat, bool, bool, dict]
ResetResult = tuple[Any, dict]
T = TypeVar("T")


class UserError(ValueError):
    """Something that the user can put right. The message names the cause and the way out."""


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split()).rstrip(".") or type(error).__name__


def say(text: str) -> None:
    """Print. Output that goes to a file on Windows has a code page, which lacks most letters."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def warn(text: str) -> None:
    tqdm.write(text, file=sys.stderr)  # clear of the progress bar


@cache  # which each command clears
def warn_once(text: str) -> None:
    if not isinstance(multiprocessing.current_process(), Worker):
        warn(text)


def flag(name: str) -> str:
    return "--env-arg" if name == "env_args" else "--" + name.replace("_", "-")


def part_of(config: Config, part: type[T]) -> T:
    """Those of the settings that belong to one dataclass."""
    return part(**{name: config[name] for name in vars(part()) if name in config})


def without_none(settings: Config) -> Config:
    return {name: value for name, value in settings.items() if value is not None}


# == Episodes =====================================================================================
#
# An episode has a score, and in some games *details*, such as whether Mario reached the flag. The
# mean of n scores is off by about a *standard error*: their standard deviation / √n.

Numbers = dict[str, float]


class Score(float):
    """A training episode's score. An agent takes it for a number, and passes its details on."""

    details: Numbers
    peak: float  # the size of the largest reward that its copy of the game has paid the learner
    false_steps: int  # so many of its last steps were played by a game that had crashed or frozen


@dataclass
class Episode:
    """One that was played to judge a policy."""

    seed: int  # with which it can be played again
    score: float = 0.0
    length: int = 0
    real_return: float = 0.0  # the discounted return from the first step, as a learner is paid...
    value: float = math.nan  # ...and what the network expected it to be
    details: Numbers = dataclasses.field(default_factory=dict)


def mean_score(episodes: list[Episode], errors: float = 0) -> float:
    """The mean, moved by so many standard errors: -3 gives a score that we can be sure of."""
    scores = [episode.score for episode in episodes]
    return float(np.mean(scores) + errors * np.std(scores) / math.sqrt(len(scores)))


def means_of(rows: list[Numbers]) -> Numbers:
    return {name: float(np.mean([row[name] for row in rows if name in row])) for name in rows[-1]}


def result_of(episodes: list[Episode]) -> Numbers:
    """What a policy is ranked by: its mean score, each detail's mean, and the count of episodes."""
    details = means_of([episode.details for episode in episodes])
    return {"score": mean_score(episodes), **details, "episodes": len(episodes)}


# == Kinds of game ================================================================================
#
# Numbers, pictures and emulators each need their own wrappers, defaults and pace. All of that is in
# one record for each *kind* of game. The code that prepares and trains asks the record, and never
# which game it has.


Moves = Annotated[str, "right", "simple", "complex", "full"]


@dataclass(frozen=True)
class GameConfig:
    crop: tuple[int, ...] = ()  # pixels to cut from a picture's edges, as top,bottom,left,right
    resize: Natural = 0  # if not 0, shrink a picture to at most N by N
    grey: bool = False  # take the colour out of a picture
    skip: Annotated[int, 1, 1000] = 1  # frames of the game for each decision
    stack: Annotated[int, 1, 64] = 1  # the latest frames that make up an observation
    show_action: bool = False  # draw the last action into the top row of each frame
    noops: Annotated[int, 0, 1000] = 0  # Atari and Mario: wait up to N frames, so episodes differ
    fire: bool = False  # Atari: press FIRE at the start of each life
    actions: Moves | None = None  # Mario: the moves: right (5), simple (7), complex (12), full (14)
    shaping: Annotated[str, "progress", "score"] | None = None  # Mario: pay for score or progress
    stuck: Count | None = None  # Mario: end after N decisions with no progress (default: 40 or 300)
    life_ends: bool = False  # for learning, a lost life is an end (the game must report its lives)
    life_reward: Annotated[float, -1e9, 1e9] = 0.0  # for learning, the reward for a lost life
    clip_rewards: bool = False  # for learning, hold each reward between -1 and 1
    reward_scale: Positive = 1.0  # for learning, multiply each reward by this (default: measured)
    episode_cap: Count | None = None  # cut episodes at N decisions (default: the game's, or 5000)
    idle_cap: Natural = 0  # if not 0, cut an episode after N decisions with no reward
    score_cap: float | None = None  # cut an episode once it has this score
    lift_limit: bool = False  # remove the game's own time limit (--episode-cap switches this on)
    masks: bool = False  # keep to the game's action mask (default: if it offers one)
    split: bool = False  # of a Dict or Tuple, see pictures as such and drop text (default: True)
    env_args: dict | None = None  # a keyword argument of the game, such as size=8; repeatable


class Source(NamedTuple):
    """Makes new copies of the game that a user named, also in a worker."""

    name: str
    make: Any  # a function that returns the game, or Gymnasium's record of an id
    registered: bool = False  # the name is a public id, so it is safe to take from a stranger's run
    options: Callable[[Config], Config] = lambda settings: {}  # the keywords for `make`
    indirect: bool = False  # `make` only imports one of those, and returns it

    def factory(self) -> Any:
        return self.make() if self.indirect else self.make


class Kind:
    """The record of a kind of game. This one, for a vector of numbers, suits any game.

    A new kind is a subclass that changes what differs, and a call of `add_kind`. It needs a `name`
    and `matches`. In the methods, a raw game is as its author made it, and a prepared one has all
    of our wrappers.
    """

    name = "vector"  # for config.json, and for an agent's row to give it defaults
    title = ""  # what a message calls such games, if not by that name
    like = ""  # the kind whose defaults it also gets from an agent's row
    defaults: Config = {"soft_clip": True}  # for the game's settings, and for those of any agent
    config: type[GameConfig] = GameConfig  # a subclass adds settings, and each becomes a flag
    settings: tuple[str, ...] = ()  # those that only a kind that names them here accepts
    details: dict[str, str] = {}  # keys of an episode's last `info`, each with its curve's title
    score_title = "score"

    steps = 0  # the default budget and...
    eval_every = 0  # ...the shortest wait between evaluations, or 0 for the agent's own
    quick_look = 5, 1000  # the least episodes and decisions of an evaluation...
    long_test = 40, 15_000  # ...and of one that may find the game solved
    random_steps = 2000, math.inf  # the least decisions of random play, and the most needed
    side_by_side = 25  # the copies on which `eval` plays

    skips_frames = False  # `emulate` takes care of --skip
    shares_scale = False  # all inputs have one unit, as pixels do
    slow = False  # playing takes as long as learning, so the two are best done at once
    threaded = False  # a step lets go of Python's lock, so copies can play in threads
    real_time = False  # it does not wait for us, so there is no evaluation and no seed repeats

    def measures(self) -> dict[str, str]:
        """What an episode reports, and the title of each curve."""
        return {"score": self.score_title} | self.details

    def find(self, name: str) -> Source | None:
        """The game of this name, if only this kind knows it. Runs none of the user's code."""
        return None

    def matches(self, raw: gym.Env) -> bool:
        return True

    def implied(self, game: gym.Env, given: Config) -> Config:
        """The defaults that follow from this very game, or from the settings that were given."""
        return {"lift_limit": "episode_cap" in given}

    def emulate(self, raw: gym.Env, config: GameConfig) -> gym.Env:
        """The wrappers that need the raw game."""
        return raw

    def observe(self, game: gym.Env, config: GameConfig) -> gym.Env:
        """The wrappers that change an observation, once it is one array."""
        return game

    def join_training(self, prepared: gym.Env) -> None:
        """This copy is about to be played beside others, by an agent that learns."""

    def idle_settings(self, prepared: gym.Env) -> dict[str, str]:
        """The settings that can have no effect in this game, each with the reason."""
        return {}

    def why_single(self, prepared: gym.Env) -> str:
        """If the game has only this copy, which the user sees: why, and the way out."""
        return ""

    def head_start(self, prepared: gym.Env) -> float:
        """The score that the episode began with. Its rewards add up to the rest."""
        return 0

    def rank(self, result: Numbers) -> tuple[float, ...]:
        """Of two policies, the one whose `result_of` ranks higher is the better.

        It also picks the best episode to record, from a result with that episode's own numbers.
        """
        return (result["score"],)

    def second_look(self, quick: list[Episode], best: Numbers, play: Callable) -> list[Episode]:
        """The episodes that count. A narrow lead may be luck, so it earns a test on fresh ones."""
        if mean_score(quick, -1) <= best["score"] <= mean_score(quick):
            return play(10, 3000)
        return quick

    def remark(self, means: Numbers) -> str:
        """The details' means, in words that follow a score."""
        return "".join(f", {self.details[k]} {means[k]:.3g}" for k in self.details if k in means)

    def summary(self, episodes: list[Episode]) -> tuple[Config, str]:
        """What `eval` tells of the details: as data, and in words."""
        means = means_of([episode.details for episode in episodes])
        return means, "".join(f" Mean {self.details[k]} {means[k]:.3g}." for k in means)


def leaves(space: gym.Space, path: tuple = ()) -> dict[tuple, gym.Space]:
    """The parts of a Dict or Tuple, however nested, each under the keys that lead to it."""
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        parts = space.items() if isinstance(space, gym.spaces.Dict) else enumerate(space)
        return {k: v for key, part in parts for k, v in leaves(part, (*path, key)).items()}
    return {path: space}


def has_fixed_size(space: gym.Space) -> bool:
    try:
        return space.is_np_flattenable
    except NotImplementedError:  # a space of the game's own making
        return False


class SymbolKind(Kind):
    """An observation is one or more choices, such as the number of a square."""

    name = "symbols"

    def implied(self, game: gym.Env, given: Config) -> Config:
        counts = any(
            isinstance(part, Box) for part in leaves(game.unwrapped.observation_space).values()
        )
        return super().implied(game, given) | {"soft_clip": counts}  # a one-hot needs none

    def matches(self, raw: gym.Env) -> bool:
        space = raw.observation_space
        if isinstance(space, Box) or not has_fixed_size(space):
            return False
        return np.issubdtype(gym.spaces.flatten_space(space).dtype, np.integer)


KINDS: dict[str, Kind] = {}


def add_kind(kind: Kind) -> None:
    """The kinds are asked from the last to the first, so a narrower one is added later."""
    KINDS[kind.name] = kind


add_kind(Kind())
add_kind(SymbolKind())


# == Making games =================================================================================
#
# A game is somebody else's code. A slip in the user's own file needs its traceback, and anything
# else that stops us from making the game needs one clear line.

NAMES = "A game is a Gymnasium id, package:Id, file.py:Factory or package.module:Factory."


def in_users_code(error: Exception) -> bool:
    ours = __file__, "<frozen", sysconfig.get_path("stdlib")
    files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
    own = any(not file.startswith(ours) and "-packages" not in file for file in files)
    return own or isinstance(error, SyntaxError)


@contextmanager
def making(name: str, has_arguments: bool = False) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if in_users_code(error) and not isinstance(error, gym.error.Error | UserError):
            raise
        way_out = NAMES
        if isinstance(error, gym.error.DependencyNotInstalled):
            way_out = "Install that, and try again."
        elif (
            isinstance(error, TypeError) or has_arguments and not isinstance(error, gym.error.Error)
        ):
            way_out = "Give the arguments that it takes, each as --env-arg KEY=VALUE."
        raise UserError(f"cannot make {name}: {one_line(error)}. {way_out}") from error


def can_draw(factory: Any) -> bool:
    """Whether it is worth asking for pictures. A function has no metadata to tell us."""
    if isinstance(metadata := getattr(factory, "metadata", None), dict):
        return "rgb_array" in metadata.get("render_modes", ())
    return "render_mode" in inspect.signature(factory).parameters


def create(factory: Any, arguments: Config, draws: bool) -> gym.Env:
    """Pictures are asked for as the game is made, since that is when many load their sprites."""
    make = factory
    if isinstance(factory, EnvSpec):
        make = partial(gym.make, factory, disable_env_checker=True)
    with suppress(Exception):  # a game that cannot draw can still be learned
        if draws and can_draw(getattr(factory, "entry_point", factory)):
            return make(**{"render_mode": "rgb_array"} | arguments)
    return make(**arguments)


def raw_game(source: Source, settings: Config) -> gym.Env:
    """The game as its author made it. A copy that can draw may be far slower, so few of them do."""
    arguments = settings.get("env_args") or {}
    draws = settings.get("draws", True)
    with making(source.name, bool(arguments)):
        game = create(source.factory(), source.options(settings) | arguments, draws)
    if any(kin.__module__ == "gym.core" for kin in type(game).__mro__):
        raise UserError(
            f"{source.name} is made with the old gym package. Port it to gymnasium, or wrap it "
            "with the shimmy package."
        )
    has_spaces = hasattr(game, "observation_space") and hasattr(game, "action_space")
    if not (isinstance(game, gym.Env) and has_spaces):
        raise UserError(
            f"{source.name} is not a game. Make it a gymnasium.Env with an observation_space "
            "and an action_space."
        )
    if draws and not game.render_mode and can_draw(game):
        game.unwrapped.render_mode = "rgb_array"  # its factory takes no such argument
    return game


# == Naming games =================================================================================
#
# A user names a game by its Gymnasium id, by a file or a module, by a function, or in a way that
# one kind of game knows. We play many copies, some in other processes, so each name becomes a
# Source. Only making the game runs any of the code that it names.

Game = str | Callable[[], gym.Env] | Source


def module_name(path: Path) -> str:
    """The file's own name, if that leads to it, since new processes can find that one too."""
    root = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
    sys.path += [str(path.parent), str(root)]
    name = ".".join(path.relative_to(root).with_suffix("").parts)
    needs_package = root == path.parent and re.search(rb"(?m)^\s*from \.", path.read_bytes())
    top = importlib.util.find_spec(name.partition(".")[0])
    if top and Path(top.origin or "").is_relative_to(root) and not needs_package:
        spec = importlib.util.find_spec(name)
        if spec and spec.origin == str(path):
            return name
    package = types.ModuleType(f"rlgames_game_{uuid.uuid4().hex}")  # its folder, under a new name
    package.__path__ = [str(path.parent)]
    sys.modules[package.__name__] = package
    return f"{package.__name__}.game"


@cache
def run_file(path: Path, version: int) -> types.ModuleType:
    """Import a user's file, once for each version of it. It may import the files beside it."""
    spec: Any = importlib.util.spec_from_file_location(module_name(path), path)
    module = sys.modules.setdefault(spec.name, importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    return module


def from_file(path: Path, version: int, factory: str) -> Callable:
    return getattr(run_file(path, version), factory)


def factory_of(game_id: str) -> Callable | EnvSpec:
    if game_id not in gym.registry:  # then Gymnasium finds its version, or suggests a near one
        return partial(gym.make, game_id, disable_env_checker=True)
    spec: Any = copy.copy(gym.registry[game_id])  # workers lack the user's own ids
    if isinstance(spec.entry_point, str):
        spec.entry_point = load_env_creator(spec.entry_point)
    return spec


def from_module(module: str, name: str) -> Callable | EnvSpec:
    """`name` is a factory in the module, or an id that importing the module registers."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    factory = getattr(importlib.import_module(module), name, None)
    return factory if callable(factory) else factory_of(name)


def by_id(name: str) -> Source:
    with making(name):
        return Source(name, factory_of(name), name in gym.registry)


def source_of(env: Game) -> Source:
    """It makes the game as it is now, even after its file is edited."""
    if isinstance(env, Source):
        return env
    if isinstance(env, gym.Env):
        raise UserError("env is one game, and we play many copies. Pass a function that makes it.")
    if callable(env):
        return Source(getattr(env, "__name__", "game").strip("<>"), env)
    name = str(env)
    if name.endswith(".py"):
        raise UserError(f"{name} needs the name of the game in it. Use {name}:YourClass.")
    for kind in reversed(KINDS.values()):
        if source := kind.find(name):
            return source
    place, _, factory = name.rpartition(":")
    if not place or name in gym.registry:
        return by_id(name)
    if not place.endswith(".py"):
        return Source(name, partial(from_module, place, factory), indirect=True)
    with making(name):
        path = Path(place).expanduser().resolve()
        version = path.stat().st_mtime_ns
    return Source(name, partial(from_file, path, version, factory), indirect=True)


# == Shaping ======================================================================================
#
# The rewards that teach best need not be the game's own. Clipped to ±1, they suit one learning rate
# in every game. And a lost life, taken as an end, is felt at once and not when the last one goes.
# But an agent is judged by the real score, so we shape only what the learner gets.


class Shaping(gym.Wrapper):
    """Tells in `info` what a learner should make of each step. In training, it also pays that."""

    def __init__(self, game: gym.Env, config: GameConfig, training: bool) -> None:
        super().__init__(game)
        self.config = config
        self.training = training

    def reset(self, **how: Any) -> ResetResult:
        obs, info = self.env.reset(**how)
        self.lives = info.get("lives", 0)
        return obs, info

    def step(self, action: Action) -> StepResult:
        obs, reward, terminated, truncated, info = self.env.step(action)
        lost = info.get("lives", self.lives) < self.lives
        self.lives = info.get("lives", self.lives)
        shaped = float(info["shaped_reward"] if self.config.shaping else reward)
        if self.config.clip_rewards:
            shaped = max(-1, min(shaped, 1))
        shaped = self.config.reward_scale * (shaped + self.config.life_reward * lost)
        info = info | {"shaped_reward": float(shaped), "life_lost": lost and self.config.life_ends}
        if self.training:  # the game goes on after a lost life, so that later lives are seen too
            reward = shaped
            terminated = terminated or (truncated and info["life_lost"])
        return obs, reward, terminated, truncated, info


class Caps(gym.Wrapper):
    """Cuts an episode that has stalled or has scored enough. Like a time-out, it is no true end."""

    def __init__(self, game: gym.Env, config: GameConfig) -> None:
        super().__init__(game)
        self.idle_cap = config.idle_cap or math.inf
        self.score_cap = math.inf if config.score_cap is None else config.score_cap

    def reset(self, **how: Any) -> ResetResult:
        self.idle = 0
        self.score = 0.0
        return self.env.reset(**how)

    def step(self, action: Action) -> StepResult:
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.idle = 0 if reward else self.idle + 1
        self.score += float(reward)
        capped = self.idle >= self.idle_cap or self.score >= self.score_cap
        return obs, reward, terminated, truncated or capped, info


# == Tidying ======================================================================================
#
# The lessons assume a tidy game: an observation is one array, and actions count from 0. A number
# that does not fit its declared space would be spoiled on the way there, so we check.

MOST_INPUTS = 4_000_000  # numbers in an observation, as the network gets it


def check_inputs(count: int) -> None:
    if count > MOST_INPUTS:
        raise UserError(
            f"an observation has {count:,} inputs, and the limit is {MOST_INPUTS:,}. Shrink a "
            "picture with --resize, or split a large Discrete into a MultiDiscrete."
        )


def box_of(game: gym.Env) -> Box:
    return cast(Box, game.observation_space)


def part_at(obs: object, path: tuple) -> Array:
    return np.asarray(reduce(operator.getitem, path, obs))  # type: ignore[arg-type]


def check_fit(space: gym.Space, value: Array) -> None:
    """Refuse what a one-hot form, or a cast to the declared whole numbers, would change."""
    if isinstance(space, Discrete | MultiDiscrete):
        choice = value - space.start
        if ((choice < 0) | (choice >= choices_in(space))).any():
            raise ValueError(f"{value} is not in {space}")
    elif value.dtype != space.dtype and np.issubdtype(space.dtype, np.integer):
        with np.errstate(invalid="ignore"):
            lost = np.abs(value - value.astype(space.dtype).astype(float))
        if lost.any() and not (lost.max() < 1 < np.abs(value).max()):
            raise ValueError(f"{space.dtype} cannot hold {value.flat[lost.argmax()]:.4g}")
        if lost.any():
            warn_once(f"The observations are declared as {space.dtype}, so fractions are cut off.")


@contextmanager
def fitting(name: str) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError) as error:
        raise UserError(
            f"{name} gave an observation that does not fit: {one_line(error)}. "
            "Correct its observation_space."
        ) from error


def counted_from(first: Array, action: Action) -> Action:
    """A discrete action, in the game's own numbers and shape."""
    if not first.shape:
        return int(first) + int(action)
    return first + np.reshape(action, first.shape).astype(first.dtype)


def tidy_actions(own: Any) -> tuple[gym.Space, Callable]:
    """The actions as we take them, and how to turn one into the game's own."""
    if isinstance(own, Box):
        # A bound such as float32's largest number only says that there is none.
        low = np.where(own.bounded_below & (own.low.astype(float) > -1e18), own.low, -np.inf)
        high = np.where(own.bounded_above & (own.high.astype(float) < 1e18), own.high, np.inf)
        if not np.issubdtype(own.low.dtype, np.floating):
            return Box(low, high, dtype=np.float64), lambda a: np.rint(a).astype(own.dtype)
        return Box(low, high, dtype=own.low.dtype.type), partial(np.array, dtype=own.dtype)
    sizes = choices_in(own)
    first = getattr(own, "start", np.zeros(sizes.shape, own.dtype))
    flat = MultiDiscrete(sizes.ravel()) if sizes.shape else Discrete(int(sizes))
    return flat, partial(counted_from, first)


class Tidy(gym.Wrapper):
    """Fresh float32 (or uint8) observations, plain numbers, actions from 0, and never a NaN."""

    kind: Kind  # `prepare` leaves these here, where no attribute of the game can hide them
    layout: Any = None

    def __init__(self, game: gym.Env, name: str, keep_info: bool) -> None:
        super().__init__(game)
        self.name = name
        self.keep_info = keep_info
        actions = game.action_space
        if not isinstance(actions, Discrete | MultiDiscrete | MultiBinary | Box):
            raise UserError(
                f"{name} has {actions} actions. Make them Discrete, MultiDiscrete or a Box."
            )
        self.action_space, self.own_action = tidy_actions(actions)

        self.raw_space = box = box_of(game)
        if not isinstance(box, Box):
            if not has_fixed_size(box):
                raise UserError(f"{name} has observations with no fixed size. Make them a Box.")
            box = gym.spaces.flatten_space(box)  # choices go one-hot
        self.dtype: type = np.uint8 if box.dtype == np.uint8 else np.float32
        is_cast = box is not self.raw_space or self.dtype is np.uint8
        self.checked = leaves(self.raw_space) if is_cast else {}
        with np.errstate(over="ignore"):  # float64's largest number is float32's infinity
            low, high = (np.array(bound, self.dtype, ndmin=1) for bound in (box.low, box.high))
        self.observation_space = Box(low, high, dtype=self.dtype)  # type: ignore[arg-type]
        self.shape = low.shape

    def brief(self, info: dict | None) -> dict:
        """Games put anything in `info`, and a vector of games chokes on much of it."""
        self.info = info or {}
        return {k: v for k, v in self.info.items() if self.keep_info or k == "lives"}

    def tidy(self, obs: Array, reward: float = 0.0) -> Array:
        with fitting(self.name):
            for path, space in self.checked.items():
                check_fit(space, part_at(obs, path))
            if not isinstance(self.raw_space, Box):
                obs = gym.spaces.flatten(self.raw_space, obs)
            obs = np.array(obs, self.dtype).reshape(self.shape)  # a copy: games reuse their arrays
        total = 0 if self.dtype is np.uint8 else float(obs.sum())  # bytes are always finite
        if not math.isfinite(reward + total):
            part = "an observation" if math.isfinite(reward) else "a reward"
            raise UserError(f"{self.name} gave {part} that is NaN or infinite. Mend the game.")
        return obs

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> ResetResult:
        obs, info = self.env.reset(seed=seed, **without_none({"options": options or None}))
        return self.tidy(obs), self.brief(info)

    def step(self, action: Action) -> StepResult:
        obs, reward, terminated, truncated, info = self.env.step(self.own_action(action))
        reward = float(np.asarray(reward).item())
        return self.tidy(obs, reward), reward, bool(terminated), bool(truncated), self.brief(info)

    def close(self) -> None:
        """All copies in a process share one pygame, so none may end it. It ends itself at exit."""
        with ExitStack() as stack:
            for module in filter(None, map(sys.modules.get, ("pygame", "pygame.display"))):
                stack.callback(vars(module).update, quit=module.quit)
                vars(module).update(quit=lambda: None)
            self.env.close()


# == Parts ========================================================================================
#
# An observation that is a Dict or Tuple is flattened into one vector. But that would be the ruin of
# a picture in it, and a network has no use for text. So first we sort its parts.


def channels_last(picture: Array) -> Array:
    """As (height, width, channels). The channels are the odd axis out, or else the shorter one."""
    a, b, c = np.atleast_3d(picture).shape
    channels_first = a != b and (b == c > 1 or a < c)
    return picture.transpose(1, 2, 0) if channels_first else np.atleast_3d(picture)


def is_picture(space: gym.Space) -> bool:
    """Not a table of numbers, and large enough to be worth a convolution."""
    if not isinstance(space, Box) or len(space.shape) not in (2, 3):
        return False
    table = len(space.shape) == 2 and not (space.is_bounded() and space.low.min() >= 0)
    return not table and min(channels_last(space.low).shape[:2]) > 16


def joined(pictures: list[Array]) -> Array:
    """As the channels of one picture, with the first one's size. Among floats, bytes go to 0..1."""
    if len(pictures) == 1:
        return pictures[0]
    import cv2

    if any(picture.dtype != np.uint8 for picture in pictures):
        pictures = [(p / 255 if p.dtype == np.uint8 else p).astype(np.float32) for p in pictures]
    size = channels_last(pictures[0]).shape[1::-1]
    nearest = cv2.INTER_NEAREST  # a mix of infinite bounds would be NaN
    return np.dstack([cv2.resize(channels_last(p), size, interpolation=nearest) for p in pictures])


class Parts(gym.Wrapper):
    """Shows the pictures, and keeps the rest in `numbers`. With no picture, it shows the rest."""

    def __init__(self, game: gym.Env, name: str, split: bool) -> None:
        super().__init__(game)
        self.name = name
        self.pictures: dict[tuple, Box] = {}
        self.rest = {}
        for path, space in leaves(game.observation_space).items():
            if not has_fixed_size(space) or (split and isinstance(space, gym.spaces.Text)):
                title = ".".join(map(str, path))
                warn_once(
                    f"The observation's part {title} is text, or has no fixed size. It is left out."
                )
            elif split and is_picture(space):
                self.pictures[path] = cast(Box, space)
            else:
                self.rest[path] = space
        if not (self.pictures or self.rest):
            raise UserError(f"{name} has observations with no numbers in them. Add a Box.")
        self.observation_space = self.rest_space = gym.spaces.Tuple(self.rest.values())
        if boxes := self.pictures.values():
            low = joined([box.low for box in boxes])
            high = joined([box.high for box in boxes])
            self.observation_space = Box(low, high, dtype=low.dtype.type)

    def sort(self, obs: object) -> tuple | Array:
        with fitting(self.name):
            rest = tuple(reduce(operator.getitem, path, obs) for path in self.rest)  # type: ignore
            if not self.pictures:
                return rest
            for path, space in (self.pictures | self.rest).items():
                check_fit(space, part_at(obs, path))
            flat = gym.spaces.flatten(self.rest_space, rest) if rest else ()
            self.numbers = np.array(flat, np.float32)
            if not np.isfinite(self.numbers).all():
                raise ValueError("it has a number that is NaN or infinite")
            return joined([part_at(obs, k).astype(box.dtype) for k, box in self.pictures.items()])

    def with_mask(self, obs: object, info: dict | None) -> dict | None:
        if isinstance(obs, dict) and "action_mask" in obs:
            return {"action_mask": obs["action_mask"]} | (info or {})
        return info

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        obs, info = self.env.reset(seed=seed, **without_none({"options": options or None}))
        return self.sort(obs), self.with_mask(obs, info)

    def step(self, action: Action) -> tuple:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return self.sort(obs), reward, terminated, truncated, self.with_mask(obs, info)


# == Packing ======================================================================================
#
# An agent stores and batches one array for each step. So the numbers beside a picture, and the
# action mask, are *packed* with it into one flat array, which the network takes apart again.


class Layout(NamedTuple):
    """What a packed frame holds, in this order."""

    shape: Sequence[int]  # the picture, or whatever else the game shows
    numbers: int  # each as its four bytes, so that a picture of bytes can stay one
    mask: int  # a flag for each choice of each part of an action

    def sizes(self) -> list[int]:
        return [math.prod(self.shape), 4 * self.numbers, self.mask]

    def stacked(self, stack: int) -> tuple[int, ...]:
        return stack * self.shape[0], *self.shape[1:]

    def unpack(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """From a batch of stacks: what is shown, as if never packed, and the numbers."""
        frames = obs.unflatten(1, (-1, sum(self.sizes())))  # (batch, stack, entries)
        shown, numbers, _ = frames.split(self.sizes(), -1)
        numbers = numbers.flatten(1)
        if self.numbers:
            numbers = numbers.to(torch.uint8, copy=True).view(torch.float32)
        return shown.reshape(len(obs), -1, *self.shape[1:]), numbers


def mask_of(tidy: Tidy) -> Array | None:
    """The latest mask, if the game gives one. It may come as one array for each part."""
    mask = tidy.info.get("action_mask")
    if mask is None and tidy.has_wrapper_attr("action_masks"):
        mask = tidy.get_wrapper_attr("action_masks")
        mask = mask() if callable(mask) else mask
    if mask is None or isinstance(tidy.action_space, Box):
        return None
    flags = np.concatenate(mask, axis=None) if isinstance(mask, list | tuple) else np.ravel(mask)
    if len(flags) == (wanted := choices_in(tidy.action_space).sum()):
        return flags != 0
    warn_once(f"The game's action mask has {len(flags)} flags and not {wanted}, so it is ignored.")
    return None


def offers_mask(tidy: Tidy) -> bool:
    with suppress(Exception):  # whoever plays the game will meet the same trouble
        tidy.reset()
        return mask_of(tidy) is not None
    return False


class Packed(gym.Wrapper):
    def __init__(self, game: gym.Env, tidy: Tidy, parts: Parts | None, masks: bool) -> None:
        super().__init__(game)
        self.source = tidy
        self.parts = parts
        self.choices = choices_in(game.action_space).ravel()
        self.starts = self.choices.cumsum() - self.choices
        box = box_of(game)
        numbers = gym.spaces.flatdim(parts.rest_space) if parts else 0
        self.layout = Layout(list(box.shape), numbers, int(self.choices.sum()) * masks)
        low, high = (0, 255) if box.dtype == np.uint8 else (-np.inf, np.inf)
        self.observation_space = Box(low, high, (sum(self.layout.sizes()),), box.low.dtype.type)

    def legal(self, terminated: bool) -> Array:
        """Where no choice is legal, as at a game's end, all count as legal: a max needs one."""
        mask = None if terminated else mask_of(self.source)
        if mask is None:
            return np.ones(self.layout.mask, bool)
        return mask | ~np.logical_or.reduceat(mask, self.starts).repeat(self.choices)

    def pack(self, obs: Array, terminated: bool = False) -> Array:
        entries = [obs.ravel()]
        if self.parts:
            entries.append(self.parts.numbers.view(np.uint8))
        if self.layout.mask:
            entries.append(self.legal(terminated))
        return np.concatenate(entries)

    def reset(self, **how: Any) -> ResetResult:
        obs, info = self.env.reset(**how)
        return self.pack(obs), info

    def step(self, action: Action) -> StepResult:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return self.pack(obs, terminated), reward, terminated, truncated, info


def layout_of(prepared: gym.Env) -> Layout | None:
    return prepared.get_wrapper_attr("layout")


def random_action(prepared: gym.Env, obs: Array) -> Action:
    """A legal one, if the game says which those are."""
    actions = prepared.action_space
    if not ((layout := layout_of(prepared)) and layout.mask):
        return actions.sample()
    flags = np.split(obs[-layout.mask :].astype(np.int8), choices_in(actions).cumsum()[:-1])
    return actions.sample(tuple(flags) if actions.shape else flags[0])


# == Preparing games ==============================================================================
#
# `prepare` puts the wrappers together, as suits the game's kind, and gives every episode an end.

EPISODE_CAP = 5000  # for games that declare no time limit


def stacked(game: gym.Env, stack: int) -> gym.Env:
    """The latest frames, oldest first, joined along their first axis. A new episode repeats one."""
    first, *rest = box_of(game).shape
    game = gym.wrappers.FrameStackObservation(game, stack)
    return gym.wrappers.ReshapeObservation(game, (stack * first, *rest))


def layers_of(game: gym.Env) -> list[gym.Env]:
    return [game, *layers_of(game.env)] if isinstance(game, gym.Wrapper) else [game]


class DefaultCap(gym.wrappers.TimeLimit):
    """A limit that neither the game nor the user has set, so we say when it cuts an episode."""

    def step(self, action: Action) -> StepResult:
        obs, reward, terminated, truncated, info = super().step(action)
        if self._elapsed_steps == EPISODE_CAP and not terminated:
            warn_once(
                f"An episode was cut at our cap of {EPISODE_CAP:,} decisions, as the game declares "
                "no time limit. For longer ones, train with --episode-cap."
            )
        return obs, reward, terminated, truncated, info


def limits_of(game: gym.Env) -> list[gym.wrappers.TimeLimit]:
    return [layer for layer in layers_of(game) if isinstance(layer, gym.wrappers.TimeLimit)]


def longest_episode(prepared: gym.Env) -> int:
    return min(limit._max_episode_steps for limit in limits_of(prepared))


def limited(game: gym.Env, config: GameConfig) -> gym.Env:
    """The game, with an end to every episode."""
    limits = limits_of(game)
    if config.lift_limit:
        for limit in limits:
            limit._max_episode_steps = sys.maxsize
    if config.episode_cap:
        game = gym.wrappers.TimeLimit(game, config.episode_cap)
    elif config.lift_limit or not limits:
        game = DefaultCap(game, EPISODE_CAP)
    if config.idle_cap or config.score_cap is not None:
        game = Caps(game, config)
    return game


def find_kind(raw: gym.Env, name: str, given: Config) -> Kind:
    """The kind of a game. Refuses a setting that is for other kinds."""
    space = raw.observation_space
    if has_fixed_size(space) and not isinstance(space, Box):
        check_inputs(gym.spaces.flatdim(space))  # before its one-hot form takes any memory
    kind = next(kind for kind in reversed(KINDS.values()) if kind.matches(raw))
    for setting in given.keys() - kind.settings:
        owners = [other for other in KINDS.values() if setting in other.settings]
        if owners and given[setting] != getattr(owners[0].config, setting):
            games = ", ".join(dict.fromkeys(owner.title or owner.name for owner in owners))
            raise UserError(f"{flag(setting)} is for {games}, not {name}. Leave it out.")
    return kind


def prepare(
    env: Game, training: bool = False, kind: Kind | None = None, **settings: Any
) -> gym.Env:
    """Wrap a game as the defaults for its kind say, or as the fields of GameConfig given here."""
    source = source_of(env)
    given = without_none(settings)
    game = raw_game(source, given)
    if isinstance(game.observation_space, gym.spaces.Dict | gym.spaces.Tuple):
        game = Parts(game, source.name, given.get("split", True))
    beside = game if isinstance(game, Parts) and game.pictures and game.rest else None
    kind = kind or find_kind(game, source.name, given)
    config = part_of(kind.defaults | kind.implied(game, given) | given, kind.config)

    game = kind.emulate(game, config)
    game = tidy = Tidy(game, source.name, keep_info=bool(kind.details) or not training)
    tidy.kind = kind
    if config.skip > 1 and not kind.skips_frames:
        game = gym.wrappers.RepeatAction(game, config.skip)
    game = kind.observe(game, config)
    masks = config.masks if "masks" in given or kind.slow else offers_mask(tidy)
    if masks or beside:
        game = Packed(game, tidy, beside, masks)
    if config.stack > 1:
        game = stacked(game, config.stack)
    game = limited(game, config)
    # A wrapper of your own goes here. It changes the game for evaluation and the scores too.
    if training:
        game = gym.wrappers.RecordEpisodeStatistics(game)  # inside the shaping: the real score
    shapes = config.shaping, config.clip_rewards, config.life_ends, config.life_reward
    if any(shapes) or config.reward_scale != 1:
        game = Shaping(game, config, training)
    if training and (unit := given.get("reward_unit")):  # which `train` measures in random play
        game = gym.wrappers.TransformReward(game, lambda reward: reward / unit)
    return game  # one that changes only what is learned goes above this line, under `if training:`


def kind_of(prepared: gym.Env) -> Kind:
    return prepared.get_wrapper_attr("kind")


def head_start(prepared: gym.Env) -> float:
    return kind_of(prepared).head_start(prepared)


def details_of(prepared: gym.Env, info: dict) -> Numbers:
    return {name: float(info[name]) for name in kind_of(prepared).details}


def spaces_of(prepared: Any) -> Config:
    """The shape of an observation, and the count of actions (a list, if they have parts)."""
    actions = prepared.action_space
    sizes = choices_in(actions)
    spaces = {"observation": list(prepared.observation_space.shape), "action": sizes.tolist()}
    if isinstance(actions, Box):  # as text, since JSON has no inf
        spaces["bounds"] = np.array([actions.low, actions.high]).astype(str).tolist()
        spaces["dtype"] = actions.low.dtype.name
    if layout := layout_of(prepared):
        spaces["packed"] = layout._asdict()
    return spaces


def stored_box(spaces: Config) -> Box | None:
    """The actions of which `spaces_of` told, if they are continuous."""
    if "bounds" not in spaces:
        return None
    low, high = (np.array(bound, spaces["dtype"]) for bound in spaces["bounds"])
    return Box(low, high, dtype=low.dtype.type)


class Reporting(gym.Wrapper):
    """Makes a Score of the plain sum that RecordEpisodeStatistics leaves at an episode's end."""

    peak = 0.0

    def step(self, action: Action) -> StepResult:
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.peak = max(self.peak, abs(float(reward)))
        if terminated or truncated:
            score = Score(head_start(self) + info["episode"]["r"])
            score.details = details_of(self, info)
            score.peak = self.peak
            score.false_steps = min(info.get("false_steps", 0), info["episode"]["l"] - 1)
            info["episode"]["r"] = score
        return obs, reward, terminated, truncated, info


def training_game(make: Maker, has_heads: bool) -> gym.Env:
    """For an agent with no heads, we number every combination of a MultiDiscrete action."""
    game = taking_draws(Reporting(make(training=True)))
    kind_of(game).join_training(game)
    if has_heads or not isinstance(game.action_space, MultiDiscrete):
        return game
    sizes = game.action_space.nvec.tolist()
    space = Discrete(math.prod(sizes))
    return gym.wrappers.TransformAction(game, lambda a: np.unravel_index(a, sizes), space)


# == Random play ==================================================================================
#
# Before training, we play at random. That gives the score to beat, and the scale of the inputs. The
# mean of a game's pictures is its backdrop. With that taken away, what moves stands out.
#
# It also gives the *unit* of the rewards, their mean size where they are not 0. A learner gets
# them in that unit, so it is all the same whether a game pays in cents or in millions.


class Statistics:
    """Of each entry of many arrays, which may be too large to keep."""

    def __init__(self) -> None:
        self.count = 0
        self.mean: Any = 0
        self.squares: Any = 0  # the sum of the squared deviations, by Welford's method
        self.low: Any = np.inf
        self.high: Any = -np.inf

    def add(self, array: Array) -> None:
        array = array.astype(float)
        self.count += 1
        deviation = array - self.mean
        self.mean += deviation / self.count
        self.squares += deviation**2 * (1 - 1 / self.count)
        self.low = np.minimum(self.low, array)
        self.high = np.maximum(self.high, array)

    def scale(self, shared: bool = False) -> dict[str, Tensor]:
        scale = scale_of(self.mean, np.sqrt(self.squares / self.count), self.high - self.low)
        if shared:
            scale["spread"].fill_((self.high.max() - self.low.min()) / 6 or 1)
        return scale


class RandomPlay(NamedTuple):
    score: float | None  # of an episode, on average, if there was time for one
    length: float
    seconds: float
    rewards: list[float]  # all of them
    scale: dict[str, Tensor]  # the numbers for Rescale...
    numbers_scale: dict[str, Tensor]  # ...and for that of the numbers beside a picture

    def reward_unit(self) -> float:
        """0, if it has not been paid."""
        return math.fsum(map(abs, self.rewards)) / (int(np.count_nonzero(self.rewards)) or 1)


def random_play(game: gym.Env, seconds: float = math.inf) -> RandomPlay:
    game.action_space.seed(fresh_seed())
    kind = kind_of(game)
    layout = layout_of(game)
    least, most = kind.random_steps
    shown = Statistics()
    numbers = Statistics()
    rewards: list[float] = []
    scores: list[float] = []
    counted = 0  # the steps of the finished episodes
    began = time.perf_counter()
    spent = 0.0
    while (counted < least or (len(scores) < 3 and counted < most)) and spent <= seconds:
        for obs, reward in play(game, partial(random_action, game), fresh_seed()):
            if kind.real_time or spent > 1:
                warn_once("First a little random play, to see what the game is like.")
            if layout:
                obs, beside = (part[0].numpy() for part in layout.unpack(torch.tensor(obs[None])))
                numbers.add(beside)
            shown.add(obs)
            rewards.append(reward)
            if (spent := time.perf_counter() - began) > seconds:
                break
        else:
            scores.append(head_start(game) + sum(rewards[counted:]))
            counted = len(rewards)
    length = counted / len(scores) if scores else longest_episode(game)
    return RandomPlay(
        score=sum(scores) / len(scores) if scores else None,
        length=length,
        seconds=length * spent / len(rewards),
        rewards=rewards,
        scale=shown.scale(kind.shares_scale),
        numbers_scale=numbers.scale() if layout else {},
    )


# == Playing in the background ====================================================================
#
# An emulator needs about as long to play a round as a light network needs to learn from a batch.
# Neither can make good use of a second core, but they can have one each. The copies of a slower
# game also get a thread each. Python runs one thread at a time, but lets the others go on while
# that one waits, or is inside an emulator's C++.


@cache
def thread_pool(size: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(size)


class Ahead(gym.Wrapper):
    """After `begin_step`, `step` only collects the result."""

    def __init__(self, game: gym.Env) -> None:
        super().__init__(game)
        self.thread = ThreadPoolExecutor(1)

    def begin_step(self, action: Action) -> None:
        self.result = self.thread.submit(self.env.step, action).result

    def step(self, action: Action) -> StepResult:
        return self.result()


class Threaded(SyncVectorEnv):
    """As `side_by_side`, but all copies take their step at once."""

    def __init__(self, make_game: Maker, copies: int) -> None:
        def threaded_game() -> gym.Env:
            game = make_game()
            return Ahead(game if kind_of(game).real_time else CanWait(game))

        super().__init__([threaded_game] * copies, autoreset_mode=AutoresetMode.SAME_STEP)
        self.busy = False

    def begin_step(self, actions: Array) -> None:
        for game, action in zip(self.envs, actions):
            game.get_wrapper_attr("begin_step")(action)
        self.busy = True

    def step(self, actions: Array) -> tuple:
        if not self.busy:
            self.begin_step(actions)
        self.busy = False
        return super().step(actions)


def serve(orders: Connection, make_games: MakeGames, copies: int) -> Generator:
    with closing(make_games(copies)) as games:
        yield games.action_space
        while True:
            method, arguments = orders.recv()
            yield getattr(games, method)(**arguments)


class Background(VectorEnv):
    """`make_games(copies)` in a worker. After `begin_step`, `step` only collects the result."""

    def __init__(self, make_games: MakeGames, copies: int) -> None:
        self.orders, self.far_end = multiprocessing.Pipe()
        self.results = workers(1, serve, (self.far_end,), (make_games, copies))
        self.busy = False
        self.action_space = self.answer()

    def answer(self) -> Any:
        return next(filter(None, self.results))[0]

    def reset(self, **how: Any) -> ResetResult:
        self.orders.send(("reset", how))
        return self.answer()

    def begin_step(self, actions: Array) -> None:
        self.orders.send(("step", {"actions": actions}))
        self.busy = True

    def step(self, actions: Array) -> tuple:
        if not self.busy:
            self.begin_step(actions)
        self.busy = False
        return self.answer()

    def close_extras(self, **_: object) -> None:
        self.orders.close()
        self.results.close()


# == Working ahead ================================================================================
#
# An emulator leaves much of its core idle, and the learner has work to spare: over a third of an
# update goes into valuing the batch's `later_obs`, which needs no gradient. So we draw each batch
# one update early, and a thread values it while the batch before is learned. Its TD targets are
# then one update old, which is nothing beside the lag of a target network. The thread is done
# before any weight changes, so a seed still repeats. An agent's loop notices none of this.


def interleaved(pictures: Tensor) -> Tensor:
    """The same numbers, with a pixel's channels side by side in memory, as a CPU's convolutions
    want them. OpenCV puts them so several times as quickly as torch."""
    if pictures.ndim != 4 or pictures.shape[1] > 128:  # the most that OpenCV takes
        return pictures
    import cv2

    count, channels, height, width = pictures.shape
    merged = cv2.merge([plane.reshape(count, -1) for plane in pictures.numpy().swapaxes(0, 1)])
    return torch.from_numpy(merged).view(count, height, width, channels).permute(0, 3, 1, 2)


@torch.no_grad()
def outputs_of(networks: list[nn.Module], obs: Tensor) -> dict[nn.Module, Any]:
    inputs = interleaved(obs).float()
    return {network: type(network).forward(network, inputs) for network in networks}


def recall(network: nn.Module, obs: Tensor) -> Any:
    """Stands in for a network's `forward`, and takes the thread's answer if there is one."""
    job = getattr(obs, "foreseen", None)
    if job and not torch.is_grad_enabled() and network in job.result():
        return job.result()[network]
    return type(network).forward(network, obs)


class EarlyBatch(NamedTuple):
    request: tuple  # the arguments of `sample`
    written: int  # the replay's count of rows at that time
    batch: Batch
    job: Future


class Foresight:
    """Until it is closed, the replay and the networks answer from work that was done ahead."""

    def __init__(self, replay: Replay, networks: list[nn.Module], optimiser: Optimizer) -> None:
        self.replay = replay
        self.networks = networks
        self.draw = replay.sample
        self.move_weights = optimiser.step
        self.thread = ThreadPoolExecutor(1)
        self.early: EarlyBatch | None = None
        self.stand_ins: list[tuple] = [
            (replay, "sample", self.sample),
            (optimiser, "step", self.step),
            *((network, "forward", partial(recall, network)) for network in networks),
        ]
        for owner, name, stand_in in self.stand_ins:
            setattr(owner, name, stand_in)

    def begin(self, request: tuple) -> EarlyBatch:
        batch = self.draw(*request)
        job = self.thread.submit(outputs_of, self.networks, batch.later_obs)
        batch.later_obs.foreseen = job  # type: ignore[attr-defined]
        return EarlyBatch(request, self.replay.written, batch, job)

    def is_usable(self, early: EarlyBatch, request: tuple) -> bool:
        """It is what was asked for, and the ring has not come round to any of its rows since."""
        places = (early.batch.rows - early.written) % self.replay.size
        return early.request == request and places.min() >= self.replay.written - early.written

    def sample(self, count: int, n: int, device: torch.device) -> Batch:
        request = count, n, device
        ready = self.early
        if not (ready and self.is_usable(ready, request)):
            ready = self.begin(request)
        self.early = self.begin(request)
        return ready.batch._replace(obs=interleaved(ready.batch.obs))

    def step(self) -> None:
        if self.early:
            self.early.job.result()
        self.move_weights()

    def close(self) -> None:
        self.thread.shutdown()
        for owner, name, _ in self.stand_ins:
            delattr(owner, name)


# == Pixels =======================================================================================
#
# A picture has thousands of numbers, and what matters in it may be anywhere. A convolution looks
# for the same small pattern in every place, so it needs few weights. One picture shows no motion,
# so an observation is a *stack* of the latest frames (Mnih et al., 2015).
#
# On a laptop the time goes into the network's arithmetic. So by default we shrink frames to 42×42
# and use a few light layers, which is about a tenth of the work of the papers' network at 84×84.

# Each layer's (channels, kernel, stride), and the activation.
CONVOLUTIONS = {
    "light": ([(16, 6, 3), (32, 3, 2)], nn.ReLU),
    "nature": ([(32, 8, 4), (64, 4, 2), (64, 3, 1)], nn.ReLU),  # Mnih et al., 2015
    "a3c": ([(16, 8, 4), (32, 4, 2)], nn.ELU),  # Mnih et al., 2016, with the ELU of Mario agents
    "fine": ([(16, 4, 2), (32, 4, 2), (32, 3, 2)], nn.ReLU),  # small strides place a ball better
}


def pixel_encoder(shape: Sequence[int], width: int, name: str = "light") -> nn.Module:
    """Turns observations of (channels, height, width) into `width` features."""
    convolutions, activation = CONVOLUTIONS[name]
    channels, *sides = shape
    encoder = nn.Sequential()
    for outputs, kernel, stride in convolutions:
        if min(sides) < 2 * kernel:  # a small grid has no detail to spare
            kernel = min(3, *sides)
            stride = 1
        encoder.extend([nn.Conv2d(channels, outputs, kernel, stride), activation(inplace=True)])
        channels = outputs
        sides = [(side - kernel) // stride + 1 for side in sides]
    features = channels * math.prod(sides)
    if name == "fine":  # the features' size then holds still, however much is in the picture
        encoder.extend([nn.Flatten(), nn.LayerNorm(features, elementwise_affine=False)])
    if name in ("light", "fine"):  # a second dense layer is cheap, and relates far-apart things
        encoder.append(small_encoder((channels, *sides), width))
    else:
        encoder.extend([nn.Flatten(), nn.Linear(features, width), activation()])
    # The same numbers, in an order that is faster on a CPU.
    return encoder.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def shifted(pictures: Tensor, reach: int) -> Tensor:
    """Move the pictures by up to `reach` pixels each way, at random. For speed, in eight groups."""
    moves = torch.randint(-reach, reach + 1, (8, 2)).tolist()
    groups = zip(pictures.chunk(8), moves)
    return torch.cat([nn.functional.pad(group, (x, -x, y, -y)) for group, (x, y) in groups])


class PictureInput(Rescale):
    """A network that has few pictures learns them by heart, unless each is a little different
    every time. So where it learns, we *shift* them (DrQ: Kostrikov et al., 2021). Their backdrop
    has been taken away by then, so the zeros that slide in at the edge look like more of it."""

    def __init__(self, shape: Sequence[int], soft_clip: bool, shift: int) -> None:
        super().__init__(shape, soft_clip)
        self.shift = min(shift, min(shape[1:]) - 1)
        for buffer in self.buffers():
            buffer.data = buffer[None].contiguous(memory_format=torch.channels_last)[0]

    def forward(self, obs: Tensor) -> Tensor:
        if obs.is_cpu:  # the order of pixel_encoder's weights
            obs = obs.contiguous(memory_format=torch.channels_last)
        inputs = super().forward(obs)
        learning = self.training and torch.is_grad_enabled()
        return shifted(inputs, self.shift) if self.shift and learning else inputs


class Frames(gym.ObservationWrapper):
    """Crops, greys and shrinks a picture, and puts its channels first, as torch wants them."""

    def __init__(self, game: gym.Env, config: GameConfig) -> None:
        super().__init__(game)
        space = box_of(game)
        height, width, self.colours = channels_last(space.low).shape
        top, bottom, left, right = config.crop or (0, 0, 0, 0)
        if top + bottom >= height or left + right >= width:
            raise UserError(f"--crop leaves nothing of a picture {height} high and {width} wide.")
        if config.grey and self.colours not in (1, 3):
            raise UserError(f"--grey needs 3 colours, not {self.colours}. Leave it out.")
        self.window = np.s_[top : height - bottom, left : width - right]
        self.grey = config.grey and self.colours == 3
        sides = width - left - right, height - top - bottom
        self.size = [min(side, config.resize or side) for side in sides]
        shape = 1 if self.grey else self.colours, *reversed(self.size)
        self.observation_space = Box(space.low.min(), space.high.max(), shape, space.low.dtype.type)

    def observation(self, obs: Array) -> Array:
        import cv2

        frame = channels_last(obs)[self.window]
        if self.grey:
            frame = cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY)[..., None]
        planes = frame.transpose(2, 0, 1)
        # Averaging over areas keeps a ball that is smaller than one of the new pixels, as a shade.
        return np.array([cv2.resize(p, self.size, interpolation=cv2.INTER_AREA) for p in planes])


class ShowAction(gym.Wrapper):
    """No picture shows which buttons are down, yet Mario's A jumps only if it was not already."""

    def step(self, action: Action) -> StepResult:
        frame, reward, terminated, truncated, info = self.env.step(action)
        lamps = np.array(gym.spaces.flatten(self.action_space, action))  # one-hot
        white = box_of(self).high.max()
        if not 0 < white < 1e30:  # the frame has no upper bound to speak of
            white = 1
        width = frame.shape[2]
        frame[:, 0] = lamps[np.arange(width) * len(lamps) // width] * white
        return frame, reward, terminated, truncated, info


class FrameReplay(TwoWayReplay):
    """Stacks overlap, so a row keeps only its newest frame, and a stack is a walk back from it."""

    def __init__(self, size: int, space: Box, stack: int, **options: Any) -> None:
        self.stack = stack
        self.channels = space.shape[0] // stack
        frame = Box(
            space.low[: self.channels], space.high[: self.channels], dtype=space.low.dtype.type
        )
        super().__init__(size, frame, **options)

    def keep_frames_on(self, device: torch.device) -> None:
        """Call it while the replay is empty. Then no batch of pictures has to travel to a GPU."""
        self.obs = torch.empty_like(torch.as_tensor(self.obs), device=device)  # type: ignore

    def begin(self, obs: Array) -> Array:
        frames: Any = obs[:, -self.channels :]
        if isinstance(self.obs, Tensor):
            frames = torch.as_tensor(frames, device=self.obs.device)
        return super().begin(frames)

    def add(self, rows: Array, actions: Tensor, step: Step, gamma: float) -> Array:
        following = super().add(rows, actions, step, gamma)
        for row, score in zip(rows[step.ended], step.scores):
            if count := getattr(score, "false_steps", 0):  # as if no action had been taken there
                false = self.walk(row, self.previous, count - 1)
                self.next[false] = false
                self.reward[false] = 0
                self.discount[false] = 1
        return following

    def history(self, rows: Array) -> Array:
        return self.walk(rows, self.previous, self.stack - 1)[::-1].T  # (batch, stack)

    def draw(self, count: int) -> Array:
        rows = super().draw(count)
        ages = (self.written - 1 - self.history(rows)) % self.size
        whole = (np.diff(ages) <= 0).all(1)  # or an earlier frame has been overwritten
        return rows[whole & (self.next[rows] != rows)]

    def seen(self, rows: Array) -> Array:
        history = self.history(rows).copy()  # torch takes no reversed view as an index
        return self.obs[history].reshape(len(rows), -1, *self.obs.shape[2:])


# The extensions know nothing of each other, so they combine.
class PrioritizedFrameReplay(FrameReplay, PrioritizedReplay): ...


class RBIFrameReplay(FrameReplay, RBIReplay): ...


class SequenceFrameReplay(FrameReplay, SequenceReplay): ...


class GridKind(Kind):
    """A table of numbers, or a picture too small to shrink."""

    name = "grid"
    title = "pictures"
    settings: tuple[str, ...] = "crop", "resize", "grey", "show_action"

    def matches(self, raw: gym.Env) -> bool:
        space = raw.observation_space
        return isinstance(space, Box) and len(space.shape) in (2, 3)

    def observe(self, game: gym.Env, config: GameConfig) -> gym.Env:
        if config.show_action and isinstance(game.action_space, Box):
            raise UserError("--show-action draws discrete actions only. Leave it out.")
        game = Frames(game, config)
        return ShowAction(game) if config.show_action else game

    def idle_settings(self, prepared: gym.Env) -> dict[str, str]:
        if prepared.get_wrapper_attr("colours") == 1:
            return {"grey": "on a picture with no colours"}
        return {}


SEEING: Config = {"encoder": "light", "hidden": 256, "lr": 1e-3}  # for any agent


class PixelKind(GridKind):
    name = like = "pixels"
    defaults = SEEING | {"resize": 42, "stack": 2}
    shares_scale = True

    def matches(self, raw: gym.Env) -> bool:
        return is_picture(raw.observation_space)


add_kind(GridKind())
add_kind(PixelKind())


# == Atari ========================================================================================
#
# The Atari 2600's games are the field's common yardstick (Bellemare et al., 2013). Some objects are
# drawn only in every other frame, so a decision sees the brighter of its last two. And a game with
# no randomness could be learned by heart, so it starts after a random wait. Ids such as ALE/Pong-v5
# add *sticky actions*: in one frame of four, the joystick stays as it was (Machado et al., 2018).
# The ids that end in NoFrameskip-v4 do not.


def atari_options(settings: Config) -> Config:
    """For gym.make. We skip frames ourselves, and a grey one is six times as quick to fetch."""
    import ale_py

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)  # or each process prints a banner
    return {"frameskip": 1, "obs_type": "grayscale" if settings.get("grey", True) else "rgb"}


def buttons_of(game: gym.Env) -> list[str]:
    return game.get_wrapper_attr("get_action_meanings")()


class Fire(gym.Wrapper):
    """Some games wait for FIRE before each life. Without it, nothing would ever happen."""

    def reset(self, **how: Any) -> ResetResult:
        self.env.reset(**how)
        self.button = buttons_of(self).index("FIRE")
        obs, *_, info = self.env.step(self.button)
        self.lives = info["lives"]
        return obs, info

    def step(self, action: Action) -> StepResult:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if info["lives"] < self.lives and not (terminated or truncated):
            obs, more, terminated, truncated, info = self.env.step(self.button)
            reward = float(reward) + float(more)
        self.lives = info["lives"]
        return obs, reward, terminated, truncated, info


def atari(game: Any, config: GameConfig) -> gym.Env:
    """Random starts, skipped frames and FIRE. The screen keeps its size: Frames shrinks it."""
    console = game.unwrapped
    own_skip = console.spec.kwargs.get("frameskip", 4) if console.spec else 4
    if own_skip != 1 and config.skip not in (4, own_skip):
        raise UserError("this game skips frames by itself. For --skip, make it with frameskip=1.")
    if config.lift_limit:
        console.ale.setInt("max_num_frames_per_episode", 0)
        console.load_game()
    height, width, *colours = game.observation_space.shape
    game = gym.wrappers.AtariPreprocessing(
        game,
        noop_max=config.noops if "NOOP" in buttons_of(game) else 0,
        frame_skip=config.skip if own_skip == 1 else 1,  # never skip twice
        screen_size=(width, height),
        grayscale_obs=config.grey or not colours,
    )
    game.metadata = game.metadata | {"render_fps": max(1, 60 // config.skip)}
    return Fire(game) if config.fire and "FIRE" in buttons_of(game) else game


class AtariKind(PixelKind):
    name = "atari"
    title = "Atari"
    defaults = {
        "resize": 42,
        "grey": True,
        "skip": 4,
        "stack": 4,
        "noops": 30,
        "fire": True,
        "life_ends": True,
        "clip_rewards": True,
        "episode_cap": 27_000,
        "idle_cap": 2500,
        **SEEING,
    }
    settings = *PixelKind.settings, "noops", "fire"
    steps = 400_000
    eval_every = 30_000
    quick_look = 3, 4000
    long_test = 20, 15_000
    skips_frames = slow = True

    def find(self, name: str) -> Source | None:
        if name not in gym.registry and ":" not in name:
            if importlib.util.find_spec("ale_py"):
                importlib.import_module("ale_py")  # which registers its ids
            elif re.search("^ALE/|NoFrameskip", name):
                raise UserError(
                    f'{name} needs an emulator. In the clone, run: pip install ".[atari]"'
                )
        spec = gym.registry.get(name)
        if (
            spec
            and str(spec.entry_point).startswith("ale_py.")
            and spec.kwargs.get("obs_type") != "ram"
        ):
            return by_id(name)._replace(options=atari_options)
        return None

    def matches(self, raw: gym.Env) -> bool:
        altered = any(isinstance(layer, gym.ObservationWrapper) for layer in layers_of(raw))
        own_screen = raw.observation_space is raw.unwrapped.observation_space and not altered
        return hasattr(raw.unwrapped, "ale") and own_screen and super().matches(raw)

    def emulate(self, raw: gym.Env, config: GameConfig) -> gym.Env:
        return atari(raw, config)

    def idle_settings(self, prepared: gym.Env) -> dict[str, str]:
        needs = {"fire": "FIRE", "noops": "NOOP"}
        return {
            k: f"in a game with no {v}" for k, v in needs.items() if v not in buttons_of(prepared)
        }

    def second_look(self, quick: list[Episode], best: Numbers, play: Callable) -> list[Episode]:
        return quick  # more would take minutes


add_kind(AtariKind())


# == Mario ========================================================================================
#
# In Super Mario Bros the aim is the flag at the level's right end. It is a thousand frames away,
# and random play never sees it, so a reward at the flag alone would teach nothing. We pay for each
# pixel of the way instead. An episode is one life on one level, and its score is the distance: a
# leap through a pipe adds nothing to it, and going round a castle's maze again does.

A, B, _, _, UP, DOWN, LEFT, RIGHT = (2**bit for bit in range(8))  # the buttons: A jumps, and B runs
RIGHTWARDS, LEFTWARDS = ([way, way + A, way + B, way + A + B] for way in (RIGHT, LEFT))
MARIO_ACTIONS = {
    "right": [0, *RIGHTWARDS],
    "simple": [0, *RIGHTWARDS, A, LEFT],
    "complex": [0, *RIGHTWARDS, A, *LEFTWARDS, DOWN, UP],
    "full": [0, UP, DOWN, *LEFTWARDS, *RIGHTWARDS, A, B, A + B],
}


def progress_reward(moved: int, points: int, seconds: int, won: bool, lost: bool) -> float:
    return moved / 2 + min(0.5, points / 1000) - seconds / 100 - lost


def score_reward(moved: int, points: int, seconds: int, won: bool, lost: bool) -> float:
    return (moved + points / 40 - seconds + 350 * won - 50 * lost) / 10


class MarioShaping(NamedTuple):
    reward: Callable[..., float]
    stuck: int  # its default for that setting
    reward_scale: float  # the one that pays 1 for 100 pixels


SHAPINGS = {
    "progress": MarioShaping(progress_reward, stuck=300, reward_scale=0.02),
    "score": MarioShaping(score_reward, stuck=40, reward_scale=0.1),
}


class Console(gym.Env):
    """One level on the emulator, a frame at a time, alike under old and new packages."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 60}

    def __init__(self, world: int, stage: int) -> None:
        with redirect_stderr(io.StringIO()):  # the old gym prints a notice that it is old
            from gym_super_mario_bros import SuperMarioBrosEnv
            from nes_py._rom import ROM

        # Before Python 3.13 the packages do their sums in single bytes, which overflow in NumPy 2.
        class Level(SuperMarioBrosEnv):
            def _ram_buffer(self) -> memoryview:  # whose items are plain ints
                return memoryview(super()._ram_buffer())

        ROM.header = property(lambda rom: rom.raw_data[:16].astype(int))
        self.nes = Level(target=(world, stage))
        self.observation_space = Box(0, 255, self.nes.screen.shape, np.uint8)
        self.action_space = Discrete(256)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> ResetResult:
        super().reset(seed=seed)
        self.nes.reset()
        obs, *_, info = self.step(0)
        return obs, info

    def step(self, buttons: int) -> StepResult:
        info = self.nes.step(buttons)[-1]  # the packages' rewards differ, so we make our own
        facts = {k: info[k] for k in ("x_pos", "score", "time", "world", "stage", "flag_get")}
        return self.nes.screen, 0, self.nes.done, False, facts

    def render(self) -> Any:
        return self.nes.screen.copy()

    def close(self) -> None:
        with suppress(ValueError):  # it was closed already
            self.nes.close()


class Mario(gym.Wrapper):
    """Random starts, a few moves and skipped frames. The rewards add up to the distance reached."""

    def __init__(self, game: gym.Env, config: GameConfig) -> None:
        super().__init__(game)
        self.config = config
        self.moves = MARIO_ACTIONS[str(config.actions)]
        self.shaping = SHAPINGS[str(config.shaping)]
        self.action_space = Discrete(len(self.moves))
        self.metadata = game.metadata | {"render_fps": max(1, 60 // config.skip)}

    def get_action_meanings(self) -> list[str]:
        buttons = {UP: "up", DOWN: "down", LEFT: "left", RIGHT: "right", A: "A", B: "B"}
        return ["+".join(buttons[b] for b in buttons if move & b) or "none" for move in self.moves]

    def reset(self, **how: Any) -> ResetResult:
        obs, self.info = self.env.reset(**how)
        for _ in range(self.np_random.integers(self.config.noops + 1)):
            obs, *_, self.info = self.env.step(0)
        self.place = self.info["x_pos"]
        self.furthest = self.stuck = 0
        return obs, self.info | {"lives": 1}

    def step(self, action: int) -> StepResult:
        before = self.info
        moved = 0
        for _ in range(self.config.skip):
            obs, _, over, _, info = self.env.step(self.moves[action])
            leap = info["x_pos"] - self.info["x_pos"]
            self.info = info
            if abs(leap) <= 8:  # nobody runs faster: it would be a pipe or a glitch
                moved += leap
            if over:
                break
        self.place += moved
        gain = max(0, self.place - self.furthest)
        self.furthest += gain
        self.stuck = 0 if gain else self.stuck + 1
        over = over or self.stuck >= (self.config.stuck or self.shaping.stuck)
        won = bool(info["flag_get"])  # the emulator calls this an end, just as it does a death
        lost = over and not won
        points = info["score"] - before["score"]
        seconds = max(0, before["time"] - info["time"])
        facts = {
            "shaped_reward": float(self.shaping.reward(moved, points, seconds, won, lost)),
            "completed": won,
            "game_score": info["score"],
            "lives": int(not lost),
        }
        return obs, gain, over, False, info | facts


class MarioKind(PixelKind):
    name = "mario"
    title = "Mario"
    defaults = PixelKind.defaults | {
        "crop": (32, 8, 0, 0),
        "skip": 8,
        "show_action": True,
        "noops": 30,
        "actions": "right",
        "shaping": "score",
        "episode_cap": 27_000,
    }
    settings = *PixelKind.settings, "noops", "actions", "shaping", "stuck"
    details = {"completed": "share at the flag", "game_score": "game score"}
    score_title = "distance"
    steps = 150_000
    eval_every = 5000
    quick_look = 3, 0
    long_test = 20, 0
    random_steps = 400, math.inf
    skips_frames = slow = threaded = True

    def find(self, name: str) -> Source | None:
        if not name.startswith("SuperMarioBros") or ":" in name:
            return None
        if not (level := re.fullmatch(r"SuperMarioBros-([1-8])-([1-4])-v0", name)):
            raise UserError(f"{name} is no level. Use SuperMarioBros-1-1-v0, or any up to 8-4-v0.")
        if not importlib.util.find_spec("gym_super_mario_bros"):
            raise UserError(f'{name} needs an emulator. In the clone, run: pip install ".[mario]"')
        return Source(name, partial(Console, int(level[1]), int(level[2])), registered=True)

    def matches(self, raw: gym.Env) -> bool:
        return isinstance(raw.unwrapped, Console)

    def implied(self, game: gym.Env, given: Config) -> Config:
        shaping = SHAPINGS[(self.defaults | given)["shaping"]]
        return super().implied(game, given) | {"reward_scale": shaping.reward_scale}

    def emulate(self, raw: gym.Env, config: GameConfig) -> gym.Env:
        return Mario(raw, config)

    def idle_settings(self, prepared: gym.Env) -> dict[str, str]:
        return {"life_ends": "in a game whose episode is one life"}

    def rank(self, result: Numbers) -> tuple[float, ...]:
        """The share at the flag counts first, but not from a quick look alone."""
        tested = result["episodes"] > self.quick_look[0]
        return result["completed"] * tested, result["score"]

    def second_look(self, quick: list[Episode], best: Numbers, play: Callable) -> list[Episode]:
        share = result_of(quick)["completed"]
        record = best.get("completed", 0)
        if share > 0 and record <= share and record < 1:
            return quick + play(9, 0)  # with the quick ones, so that no flag is forgotten
        return quick

    def remark(self, means: Numbers) -> str:
        return f", {means['completed']:.0%} at the flag"

    def summary(self, episodes: list[Episode]) -> tuple[Config, str]:
        flags = sum(episode.details["completed"] == 1 for episode in episodes)
        points = [episode.details["game_score"] for episode in episodes]
        text = f" {flags} reached the flag. Mean game score {np.mean(points):.0f}."
        return {"completed": flags, "game_scores": points}, text


add_kind(MarioKind())


# ####################################### PART IV. MACHINERY ######################################
#
# The learning is all above. What follows makes it a tool: one harness that evaluates, saves and
# draws for any agent and any game. It asks an agent's record and a kind's record for what differs.
#
#     to add                   write
#     a flag                   a field, with a comment, in the config that uses it (see Settings);
#                              in RunConfig, if a resumed run may change it
#     an agent                 its loop, and a row of AGENTS
#     a kind of game           a subclass of Kind, and a call of add_kind
#     a way to rank policies   `rank` in the kind's record, which Judge calls; a number that it
#                              needs and that is no mean goes into `result_of`
#     a log                    a function, and a row of LOGS (see Logs)
#     a curve                  a number in the reports that the agent's loop yields

import ast
import base64
import csv
import dis
import glob
import hashlib
import json
import shlex
import subprocess
import symtable
import textwrap
import zipfile
from collections import Counter
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from multiprocessing import resource_tracker
from typing import IO, NoReturn, get_args, get_origin, get_type_hints

import filelock
import psutil
from PIL import Image, ImageDraw, ImageFont
from torch.optim.adamw import adamw

# == Agents =======================================================================================
#
# Each demo builds its own parts. To run any agent on any game, the harness needs that in a record:
# how to build an agent's parts, which loop to run, and its defaults for each kind of game.


class Adam(torch.optim.Optimizer):
    """AdamW. Torch's own spends seconds importing a compiler, and so does Optimizer.__init__."""

    def __init__(self, weights: Iterable[Tensor], lr: float, weight_decay: float = 0.0) -> None:
        self.defaults = {"lr": lr, "betas": (0.9, 0.999), "weight_decay": weight_decay}
        self.group: Config = {"params": list(weights), **self.defaults}
        self.param_groups = [self.group]
        self.state = {  # the mean gradient, the mean of its square, and the count of steps
            w: [torch.zeros_like(w), torch.zeros_like(w), w.new_zeros(())]  # type: ignore[assignment]
            for w in self.group["params"]
        }

    def __setstate__(self, state: Config) -> None:  # as a worker receives it
        self.__dict__.update(state, group=state["param_groups"][0])

    def zero_grad(self, set_to_none: bool = True) -> None:
        for weight in self.state:
            weight.grad = None

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        used = [(w, w.grad, *moments) for w, moments in self.state.items() if w.grad is not None]
        weights, grads, means, squares, counts = map(list, zip(*used))
        beta1, beta2 = self.group["betas"]
        adamw(
            weights, grads, means, squares, [], counts,
            lr=self.group["lr"], weight_decay=self.group["weight_decay"], beta1=beta1, beta2=beta2,
            eps=1e-8, amsgrad=False, maximize=False, fused=True,
        )  # fmt: skip

    def state_dict(self) -> Config:
        # Copies, since workers may change the moments while they are being written.
        saved: Config = {"moments": [[m.clone() for m in own] for own in self.state.values()]}
        if "initial_lr" in self.group:  # one of torch's schedulers sets it
            saved["lr"] = self.group["lr"]
        return saved

    def load_state_dict(self, saved: Config) -> None:
        self.group["lr"] = saved.get("lr", self.group["lr"])
        for own, loaded in zip(self.state.values(), saved["moments"], strict=True):
            for moment, value in zip(own, loaded, strict=True):
                moment.copy_(value)


class Agent(NamedTuple):
    """An agent's record. With its row in AGENTS, it gets flags, evaluation, resume and pictures.

    config   A frozen dataclass, whose fields become flags. It needs gamma, lr, hidden and copies.
             If it has warmup, batch_size or rollout, they are checked against budget and memory.
    network  (config, encoder, its width, the actions) -> a module. For a batch of observations that
             returns Q-values, π or (π, value). One that needs more, such as a hidden state, has a
             method acting_step(obs, hidden) -> (one of those, hidden), and hidden starts as ().
             To keep to the legal actions, it hands `obs` to its Mask or its Heads.
    state    (settings, network, optimiser, observation space) -> an object with `network` and
             `steps`. Each attribute is a plain number, or has state_dict and load_state_dict. If
             the setting target_acts is on, its `target` is the policy.
    loop     (config, state, make_games) -> Reports. It plays, learns, adds to state.steps, and
             yields often, with the scores that `take` gave it.
    """

    config: type
    loop: Callable[..., Reports]
    network: Callable[..., nn.Module]
    steps: int  # the default budget
    eval_every: int  # the shortest default wait between evaluations
    state: Callable = lambda settings, network, optimiser, space: State(network, optimiser)
    has_heads: bool = True  # its actions are a list of the parts' sizes; if not, one count of all
    extras: tuple[type, ...] = ()  # more configs, for the parts that its state is built from
    defaults: dict[str, Config] = {}  # by the name of a kind, on top of that kind's own
    continuous: Config = {}  # its defaults for Box actions, where a kind's do not differ
    overruled: dict[str, str] = {}  # such a default is dropped if the user gives one of these
    workers: Callable[[Config], int] = lambda settings: settings.get("actors", 0)  # that it starts
    shares_weights: bool = False  # between workers, so it stays on the CPU
    learns_meanwhile: bool = False  # it calls begin_step, and learns while the games move
    bootstraps_from: Callable = lambda settings: []  # its state's networks that value `later_obs`
    whole_episodes: bool = False  # a batch is `batch_episodes` episodes, however long

    def defaults_for(self, kind: Kind) -> Config:
        return self.defaults.get(kind.like, {}) | self.defaults.get(kind.name, {})


AGENTS: dict[str, Agent] = {}
Network = TypeVar("Network", bound=nn.Module)


def total_copies(config: Config) -> int:
    return config["copies"] * max(1, AGENTS[config["algo"]].workers(config))


def copy_of(network: Network) -> Network:
    twin = copy.deepcopy(network)
    for layer in twin.modules():
        if isinstance(layer, nn.RNNBase):
            layer.flatten_parameters()  # a copy's weights are scattered, and CUDA wants one block
    return twin


def make_replay(
    config: Config, space: Box, network: nn.Module, plain: type, framed: type, options: Config
) -> Any:
    """A replay of whole observations or of frames, as suits the game, if it fits in memory."""
    size = config["replay_size"]
    rounds = 2 + 2 * config["stack"] + 2 * config.get("rollout", 0)
    if size < (least := rounds * total_copies(config)):  # or a row is overwritten while in use
        raise UserError(
            f"--replay-size {size} is too small for {total_copies(config)} copies of the game. "
            f"Make it {least} or more, or lower --copies."
        )
    of_frames = config["stack"] > 1 or len(space.shape) == 3
    build = partial(framed, stack=config["stack"]) if of_frames else plain
    row = sum(column.nbytes for column in build(1, space, **options).columns().values())
    if size * row > (memory := psutil.virtual_memory().total):
        raise UserError(
            f"--replay-size {size} needs {size * row / 1e9:,.1f} GB, and this computer has "
            f"{memory / 1e9:.1f}. Try {memory // row // 2} or less."
        )
    replay = build(size, space, **options)
    device = device_of(network)
    if (
        of_frames
        and device.type == "cuda"
        and size * row + 2e9 < torch.cuda.mem_get_info(device)[0]
    ):
        replay.keep_frames_on(device)  # 2 GB stay free for learning; a save copies them back
    return replay


class PolicyNetwork(nn.Module):
    def __init__(self, _: object, encoder: nn.Module, width: int, sizes: list[int]) -> None:
        super().__init__()
        self.encoder = encoder
        self.actor = action_head(width, sizes)  # A3C's names, so that --init-from fits

    def forward(self, obs: Tensor) -> Independent:
        return self.actor(self.encoder(obs), obs)


AGENTS["reinforce"] = Agent(
    ReinforceConfig,
    reinforce,
    PolicyNetwork,
    steps=1_000_000,
    eval_every=10_000,
    whole_episodes=True,
    defaults={
        "pixels": {"copies": 8, "batch_episodes": 8},
        "atari": {"copies": 4, "batch_episodes": 4},
        "mario": {"copies": 4, "batch_episodes": 4, "gamma": 0.93},
    },
)

# Mario: a decision lasts twice as long as on Atari and is paid at once, so the horizon is shorter
# (gamma is lower) for every agent. It takes far longer to play, so each is replayed more often.
#
# Pictures: returns are near 1, so A3C's critic needs a small unit and small steps, or each update
# would shake it too much.
AGENTS["a3c"] = Agent(
    A3CConfig,
    a3c,
    ActorCritic,
    steps=1_000_000,
    eval_every=15_000,
    shares_weights=True,
    defaults={
        "pixels": {
            "lstm": True,
            "copies": 8,
            "lr": 3e-4,
            "gae_lambda": 0.9,
            "value_scale": 1.0,
            "value_weight": 0.25,
        },
        "mario": {"copies": 4, "gamma": 0.93},
    },
)


# Box actions: a Gaussian's gradient is noisier, so PPO takes more copies. Such games mostly pay at
# every step, so their returns are large, and the critic gets a larger unit.
# Pictures: the same lr moves π much further than on vectors, so it is lower.
#
# The classic settings for MuJoCo:
#
#     python rlgames.py train --algo ppo --env Hopper-v5 --copies 1 --rollout 2048 --epochs 10 \
#       --batch-size 64 --gamma 0.99 --gae-lambda 0.95 --lr 3e-4 --lr-decay 0
AGENTS["ppo"] = Agent(
    PPOConfig,
    ppo,
    PPONetwork,
    steps=1_000_000,
    eval_every=8192,
    continuous={"copies": 32, "value_scale": 30.0, "value_weight": 0.001},
    defaults={
        "pixels": {
            "separate": False,
            "gamma": 0.97,
            "lr": 4e-4,
            "lr_decay": 300_000,
            "copies": 16,
            "epochs": 4,
            "entropy": 0.01,
            "gae_lambda": 0.9,
            "value_scale": 1.0,
            "value_weight": 0.5,
        },
        "mario": {"copies": 8, "gamma": 0.93},
    },
)


def dqn_network(config: DQNConfig, encoder: nn.Module, width: int, actions: int) -> QNetwork:
    if isinstance(config, HistogramConfig) and config.bins > 1:
        return HistogramNetwork(config, encoder, width, actions)
    return QNetwork(config, encoder, width, actions)


def dqn_state(config: Config, network: QNetwork, optimiser: Optimizer, space: Box) -> DQNState:
    if config["prioritized"]:
        options = {"config": part_of(config, PriorityConfig)}
        replay = make_replay(
            config, space, network, PrioritizedReplay, PrioritizedFrameReplay, options
        )
    else:
        replay = make_replay(config, space, network, Replay, FrameReplay, {})
    return DQNState(network, copy_of(network), optimiser, replay)


# Symbols: what DQN learns about one, such as a square's number, says nothing about the next, so it
# must explore for longer. And then n-step targets would blame each action for random ones after it.
#
# Pictures: a short horizon (a low gamma) is learned sooner. Long targets carry a rare reward back
# quickly, which Pong needs, but blur the fine control that Breakout needs. So n falls, and
# `lr_decay`, `gap` and `target_acts` keep noise from swapping close actions. With a gap, only the
# highest Q is a predicted return.
#
# Atari: to get more from each decision, it has a finer encoder, replays by priority and learns
# histograms. Shifts and weight decay wear away what the network has learned by heart, such as one
# wall of bricks. That is all for speed. The papers' double DQN needs 7 GB, and over a day on two
# cores:
#
#     python rlgames.py train --algo dqn --env PongNoFrameskip-v4 --steps 10000000 \
#       --encoder nature --hidden 512 --resize 84 --replay-size 1000000 --warmup 50000 \
#       --batch-size 32 --update-every 4 --lr 4e-4 --lr-decay 0 --gamma 0.99 \
#       --epsilon 0:1,1000000:0.1 --target-every 10000 --n-step 1 --gap 0 --no-dueling \
#       --weight-decay 0 --bins 0 --shift 0 --no-prioritized
AGENTS["dqn"] = Agent(
    HistogramConfig,
    dqn,
    dqn_network,
    steps=200_000,
    eval_every=1000,
    state=dqn_state,
    has_heads=False,
    extras=(PriorityConfig,),
    learns_meanwhile=True,
    bootstraps_from=lambda settings: ["target", "network"] if settings["double"] else ["target"],
    overruled={
        "n_step_decay": "n_step",
        "target_acts": "target_every",
        "bins": "clip_rewards reward_scale life_reward",  # returns might lie beyond the last bin
    },
    defaults={
        "symbols": {"epsilon": "0:1,80000:0.1", "n_step": 1, "gamma": 0.97},
        "pixels": {
            "gamma": 0.97,
            "batch_size": 64,
            "tau": 0.04,
            "warmup": 1000,
            "epsilon": "0:1,20000:0.01",
            "lr_decay": 100_000,
            "n_step_decay": 100_000,
            "gap": 0.5,
            "target_acts": True,
        },
        "atari": {
            "encoder": "fine",
            "shift": 1,
            "bins": 51,
            "prioritized": True,
            "alpha": 0.5,
            "beta": 0.5,
            "tau": 0.05,
            "replay_size": 200_000,
            "weight_decay": 0.1,
        },
        "mario": {
            "gamma": 0.95,
            "update_every": 2,
            "copies": 4,
            "epsilon": "0:1,5000:0.02",
            "warmup": 500,
            "n_step": 3,
            "n_step_decay": 0,
            "lr_decay": 30_000,
        },
    },
)


@dataclass(frozen=True)
class RBIPriorityConfig(PriorityConfig):
    prioritized: bool = True


def rbi_network(config: SequenceConfig, encoder: nn.Module, width: int, actions: int) -> RBINetwork:
    return (RecurrentNetwork if config.lstm else RBINetwork)(encoder, width, actions)


def rbi_state(config: Config, network: RBINetwork, optimiser: Optimizer, space: Box) -> RBIState:
    alpha = config["alpha"] * config["prioritized"]  # at 0, all rows are drawn alike
    options = {
        "config": part_of(config | {"alpha": alpha}, PriorityConfig),
        "actions": network.actions,
    }
    if config["lstm"]:
        options |= {"shape": part_of(config, SequenceConfig), "memory_size": network.memory_size}
        replay = make_replay(config, space, network, SequenceReplay, SequenceFrameReplay, options)
    else:
        replay = make_replay(config, space, network, RBIReplay, RBIFrameReplay, options)
    return RBIState(network, copy_of(network), optimiser, replay)


# Vectors: RBI's relative priorities dwell on the steps before a failure, so that bias is undone.
# On Atari it sees as DQN does, and rescales its values in place of clipping rewards.
AGENTS["rbi"] = Agent(
    SequenceConfig,
    rbi,
    rbi_network,
    steps=400_000,
    eval_every=4000,
    state=rbi_state,
    has_heads=False,
    extras=(RBIPriorityConfig,),
    bootstraps_from=lambda settings: [] if settings["lstm"] else ["target", "network"],
    overruled={"shift": "lstm"},  # the pictures of a sequence would jitter, which looks like motion
    defaults={
        "vector": {"beta": 1.0},
        "symbols": {"n_step": 1, "gamma": 0.97},
        "pixels": {
            "gamma": 0.97,
            "batch_size": 64,
            "update_every": 8,
            "warmup": 1000,
            "actors": 1,
            "lr_decay": 100_000,
            "tau": 0.05,
        },
        "atari": {
            "encoder": "fine",
            "shift": 1,
            "replay_size": 200_000,
            "weight_decay": 0.1,
            "clip_rewards": False,
            "reward_scale": 1.0,
        },
        "mario": {"gamma": 0.95, "update_every": 2, "copies": 2, "actors": 2},
    },
)


# == Settings =====================================================================================
#
# A setting is a field of a config, and has no other home. Its type gives the range or the choices,
# as in Annotated[int, 1, 64], and the comment beside it is its help. From that come the flag, the
# keyword of `train` and the entry in config.json, and all three pass through the same checks.
#
# A stored run that lacks a setting gets the field's default, which must therefore act as the
# program did before the field was there. A better value goes into a kind's defaults.

LogNames = tuple[str, ...]
Seed = Annotated[int, 0, 2**32 - 1]
LOGS: dict[str, Callable] = {}  # the chapter Logs fills it


@dataclass(frozen=True)
class RunConfig:
    """But for the seed, these change nothing that is learned, so a resumed run may change them."""

    steps: Count | None = None  # budget in decisions, over all copies of the game
    minutes: Positive | None = None  # budget in time for this command (with --seeds, for each seed)
    stop_at: float | None = None  # goal score (default: the game's own threshold); inf trains on
    seed: Seed = 0  # the same seed gives the same scores on a CPU, unless there are actors
    device: str = "auto"  # cpu, cuda, cuda:N or mps; auto keeps a small dense network on the cpu
    label: str | None = None  # what plots and tables call this experiment
    log: LogNames = ()  # also log to tensorboard, wandb or notebook
    render: bool = False  # play an episode in a window after each evaluation
    eval_every: Count | None = None  # decisions between evaluations (default: grows with the run)
    snapshot_every: Natural = 0  # if not 0, keep the policy every N decisions, in RUN/snapshots


EncoderName = Annotated[str, "dense", *CONVOLUTIONS]


@dataclass(frozen=True)
class NetworkConfig:
    encoder: EncoderName = "dense"  # dense; for pictures light, fine, nature (the paper's) or a3c
    shift: Annotated[int, 0, 16] = 0  # for learning, move pictures by up to N pixels at random
    weight_decay: Amount = 0.0  # each update also shrinks the weights, by a share of this times lr
    init_from: str | None = None  # start from this run's best weights, in the layers where they fit
    soft_clip: bool = False  # tame the inputs that go far beyond those of random play


def read_number(
    name: str, value: Any, kind: type, low: float = -math.inf, high: float = math.inf
) -> Any:
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    endless = math.isinf(number) and low > -math.inf
    if low <= number <= high and not endless and (kind is float or number.is_integer()):
        return kind(number)
    wanted = "a number" if kind is float else "a whole number"
    if high < math.inf:
        wanted += f" from {low} to {high}"
    elif low > -math.inf:
        wanted += f" of at least {low}"
    raise UserError(f"{name} must be {wanted}, not {value}.")


def read_choice(name: str, value: object, choices: Sequence) -> Any:
    if value not in choices:
        raise UserError(f"{name} takes {', '.join(choices)}, not {value}.")
    return value


def as_list(value: object, separator: str) -> Sequence:
    return value if isinstance(value, list | tuple) else re.split(separator, str(value).strip())


def read_schedule(name: str, value: object) -> Schedule:
    """From "0:1,5000:0.05", a list of such pairs, or a lone number that holds throughout."""
    try:
        points = [as_list(point, ":") for point in as_list(value, r"[,\s]+")]
        pairs = [[0, *point] if len(point) == 1 else point for point in points]
        schedule = tuple((read_number(name, t, int, 0), float(chance)) for t, chance in pairs)
    except (TypeError, ValueError):
        schedule = ()
    rising = all(a[0] < b[0] for a, b in itertools.pairwise(schedule))
    if not (schedule and rising and all(0 <= chance <= 1 for _, chance in schedule)):
        raise UserError(
            f"{name} must be points such as 0:1,5000:0.05, with rising steps and values from "
            f"0 to 1, not {value}."
        )
    return schedule


def read_crop(name: str, value: object) -> tuple[int, ...]:
    edges = as_list(value, ",")
    if len(edges) not in (0, 4):
        raise UserError(f"{name} takes top,bottom,left,right, such as 34,16,0,0, not {value}.")
    return tuple(read_number(name, edge, int, 0) for edge in edges)


def read_logs(name: str, value: object) -> LogNames:
    return tuple(dict.fromkeys(read_choice(name, log, [*LOGS]) for log in as_list(value, ",")))


def read_switch(name: str, value: object) -> bool:
    if value not in (True, False):
        raise UserError(f"{name} must be True or False, not {value}.")
    return bool(value)


def read_argument(text: str) -> tuple[str, object]:
    """From KEY=VALUE. What is no value in Python or in JSON is a word."""
    key, equals, value = text.partition("=")
    if not (equals and key.isidentifier()):
        raise UserError(f"--env-arg takes KEY=VALUE, such as size=8, not {text}.")
    for parse in (ast.literal_eval, json.loads):
        with suppress(SyntaxError, TypeError, ValueError):
            return key, parse(value)
    return key, value


def read_arguments(name: str, value: Any) -> dict | None:
    try:
        arguments = dict(map(read_argument, value) if isinstance(value, list) else value)
        json.dumps(arguments)
        return ast.literal_eval(repr(arguments)) or None
    except UserError:
        raise
    except (AttributeError, SyntaxError, TypeError, ValueError):
        raise UserError(
            f"a game's arguments are kept as plain data, which {value!r:.80} is not. Give "
            "numbers, words and lists, or make the game in a function of your own."
        ) from None


READERS: dict[object, Callable] = {
    Schedule: read_schedule,
    tuple[int, ...]: read_crop,
    LogNames: read_logs,
    bool: read_switch,
    dict: read_arguments,
}


class Setting(NamedTuple):
    name: str
    default: Any
    kind: type
    limits: list  # the lowest and the highest number, or the words to choose from

    def read(self, value: object) -> Any:
        """The value, converted to the setting's type and checked against its limits."""
        if value is None:
            return self.default
        if self.kind in READERS:
            return READERS[self.kind](flag(self.name), value)
        if self.kind is not str:
            return read_number(flag(self.name), value, self.kind, *self.limits)
        return read_choice(flag(self.name), value, self.limits) if self.limits else str(value)


def settings_of(*configs: type) -> dict[str, Setting]:
    settings = {}
    for config in configs:
        hints = get_type_hints(config, include_extras=True)
        for name, default in vars(config()).items():
            hint = hints[name]
            if types.NoneType in get_args(hint):
                hint = get_args(hint)[0]
            kind, *limits = get_args(hint) if get_origin(hint) is Annotated else [hint]
            settings[name] = Setting(name, default, kind, limits)
    return settings


def game_configs() -> list[type]:
    return list(dict.fromkeys(kind.config for kind in KINDS.values()))


def read_settings(algo: str | None, given: Config) -> Config:
    """Every setting of a run with this agent: the given ones, checked, or else the defaults."""
    if algo not in AGENTS:
        raise UserError(f"choose an agent with --algo: {', '.join(AGENTS)}.")
    agent = AGENTS[algo]
    settings = settings_of(RunConfig, *game_configs(), NetworkConfig, agent.config, *agent.extras)
    return {name: setting.read(given.get(name)) for name, setting in settings.items()}


@cache
def meanings(config: type) -> dict[str, str]:
    """The comment beside each field, in the class that declares it."""
    found: dict[str, str] = {}
    for owner in reversed(config.__mro__):
        with suppress(OSError, TypeError):  # it has no file, as in a notebook
            source = inspect.getsource(sys.modules[owner.__module__])
            for body in re.findall(rf"class {owner.__name__}\b.*:\n((?:\n? +.*\n)*)", source)[:1]:
                found |= dict(re.findall(r"(?m)^ +(\w+): .*  # (.*)", body))
    return found


def idle_settings(config: Config) -> dict[str, str]:
    """The settings that others leave with no effect, each with the reason."""
    get = config.get
    spare_copies = (
        config["copies"] > get("batch_episodes", math.inf) and not KINDS[config["kind"]].real_time
    )
    rollout = config["copies"] * get("rollout", 1) if "epochs" in config else math.inf
    rules = [
        ("shift", config["encoder"] == "dense", "with the dense encoder"),
        ("encoder hidden shift", get("own_network"), "with your own network"),
        ("bins", get("bins") == 1, "unless it is above 1"),
        ("value_limit", get("bins", 2) < 2, "without --bins"),
        ("snapshot_every", config["snapshot_every"] > (get("steps") or math.inf), "beyond --steps"),
        ("reward_scale", get("normalise"), "on normalised returns"),
        ("copies", spare_copies, "beyond --batch-episodes"),
        ("gae_lambda", get("rollout") == 1, "with --rollout 1"),
        ("batch_size", get("batch_size", 0) > rollout, "beyond --copies times --rollout"),
        ("clip", get("epochs") == 1 and get("batch_size", 0) >= rollout, "on one step a rollout"),
        ("target_acts double", get("tau") == 1 and not get("target_every"), "with --tau 1"),
        ("tau", get("target_every"), "with --target-every"),
        ("n_step_decay", get("n_step", math.inf) <= 3, "unless --n-step is above 3"),
        ("epsilon_decay", np.shape(get("epsilon", ())) == (1, 2), "on a constant --epsilon"),
        ("alpha beta beta_steps", get("prioritized") is False, "without --prioritized"),
        ("beta beta_steps", get("prioritized") and get("alpha") == 0, "with --alpha 0"),
        ("beta_steps", get("beta") == 1, "with --beta 1"),
        ("c_min c_max smoothing", get("greedy") == 1, "with --greedy 1"),
        ("c_min", get("c_max") == 1, "with --c-max 1"),
        ("c_max", get("c_min") == 1, "with --c-min 1"),
        ("sequence burn_in", get("lstm") is False, "without --lstm"),
    ]
    return {name: reason for names, holds, reason in rules if holds for name in names.split()}


# == Files ========================================================================================
#
# A run's folder must survive a crash at any instant, so each file is written beside its place and
# then renamed. And it may have come from a stranger, so it is read as data and never as code, and
# none of its links is written through.

FORMAT = 1  # the version of a run's files
RUN_FILES = (
    "config.json",
    "metrics.csv",
    "best.pt",
    "last.pt",
    "curves.png",
    "best.gif",
    "best_episode.npz",
)


def as_path(name: str | Path) -> Path:
    return Path(os.path.expanduser(name))


def replace_when_free(draft: Path, path: Path) -> None:
    """Windows refuses while a virus scanner is reading either file, so we try for five seconds."""
    for attempt in range(9):
        with suppress(PermissionError):
            return os.replace(draft, path)
        time.sleep(0.01 * 2**attempt)
    os.replace(draft, path)


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A reader finds the old file or the new one, never half of it."""
    draft = path.with_name(f".{path.name}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.unlink(missing_ok=True)  # it may be a link
        try:
            with open(draft, "xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            replace_when_free(draft, path)
        finally:
            draft.unlink(missing_ok=True)
    except (OSError, RuntimeError) as error:  # torch.save reports a full disk as a RuntimeError
        reason = error if isinstance(error, OSError) else error.__context__ or error
        raise UserError(
            f"cannot write {path}: {one_line(reason)}. What was saved before is intact. Check the "
            "path and the free space."
        ) from error


@contextmanager
def unless_open() -> Iterator[None]:
    """Windows will not replace a file that is open in a spreadsheet. That must not end a run."""
    try:
        yield
    except UserError as error:
        if not isinstance(error.__cause__, PermissionError):
            raise
        warn(f"rlgames: {error} Training goes on.")


def write(path: Path, data: bytes) -> None:
    with replacing(path) as file:
        file.write(data)


@contextmanager
def reading(path: Path, way_out: str = "Restore it from a copy, or train again.") -> Iterator[None]:
    """Whatever goes wrong in making sense of this file, say so in one line."""
    if not path.is_file():
        raise UserError(f"{path} does not exist. Name the folder of a run that has started.")
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{path} is damaged, or is not from this run. {way_out}") from error


def check_config(config: Config, path: Path) -> Config:
    if config["format"] > FORMAT or config["algo"] not in AGENTS:
        raise UserError(f"{path} comes from a newer rlgames. Upgrade to open it.")
    if not config.keys() >= {"id", "env", "registered", "own_network", "random_score"}:
        raise ValueError("entries are missing")
    box = stored_box(config["spaces"])
    if box and choices_in(box).tolist() != config["spaces"]["action"]:
        raise ValueError("the bounds do not fit")
    sizes = np.append(config["spaces"]["observation"], 1 if box else config["spaces"]["action"])
    if sizes.dtype != int or sizes.min() < 1:
        raise ValueError("the spaces make no sense")
    packed = config["spaces"].get("packed")
    if packed and config["spaces"]["observation"] != [
        config["stack"] * sum(Layout(**packed).sizes())
    ]:
        raise ValueError("the layout does not fit")
    if "code" in config and {type(config["code"][part]) for part in ("agent", "game")} != {str}:
        raise ValueError("the fingerprints are no text")
    return {"kind": "vector"} | config | read_settings(config["algo"], config)


def read_config(run: Path) -> Config:
    path = run / "config.json"
    with reading(path):
        return check_config(json.loads(path.read_bytes()), path)


def write_config(run: Path, config: Config) -> None:
    plain = {k: str(v) if v in (math.inf, -math.inf) else v for k, v in config.items()}
    write(run / "config.json", json.dumps(plain, indent=2).encode() + b"\n")  # JSON has no inf


def read_checkpoint(path: Path, run_id: str | None = None) -> Config:
    with zipfile.ZipFile(path) as archive:
        if archive.testzip():  # torch stores checksums, but does not look at them
            raise ValueError("wrong checksum")
    # Mapped, not read, so that memory need not hold a replay twice.
    saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    if run_id not in (None, saved["config"]["id"]):
        raise ValueError("another run's checkpoint")
    return saved | {"config": check_config(saved["config"], path)}


def write_checkpoint(path: Path, saved: Config) -> None:
    with replacing(path) as file:
        torch.save(saved, file)


def read_metrics(run: Path) -> list[Numbers]:
    """Also as a spreadsheet saves it: with other separators, decimal commas or empty rows."""
    path = run / "metrics.csv"
    with reading(path):
        text = path.read_text("utf-8-sig", errors="replace")
        if not (header := re.search(r"(?mi)^(?=.*\bstep\b).*?([,;\t|])", text)):
            raise UserError(f"{path} has no column step. Save it as CSV in UTF-8, with its header.")
        table = io.StringIO(text[header.start() :])
        names, *lines = csv.reader(table, delimiter=header[1], skipinitialspace=True)
    names = ["_".join(name.lower().split()) for name in names]
    cells = [{k: v.strip() for k, v in zip(names, line) if k and v.strip()} for line in lines]
    numeric = {k for row in cells for k, v in row.items() if re.match(r"-?\d", v)}  # not remarks
    cells = [{k: v for k, v in row.items() if k in numeric} for row in cells]
    has_points = any("." in value for row in cells for value in row.values())

    def number(name: str, value: str) -> float:
        grouped = name == "step" and re.search(r"[.,]\d{3}$", value)  # 1.000 may be a thousand
        with suppress(ValueError):
            if not grouped:
                return float(value if has_points else value.replace(",", "."))
        raise UserError(
            f"{path} has {value or 'nothing'} in the column {name}. Save plain numbers, with one "
            "sort of decimal mark and no separator of thousands."
        )

    rows = [{k: number(k, v) for k, v in ({"step": ""} | row).items()} for row in cells if row]
    return sorted(rows, key=lambda row: row["step"])


def write_metrics(run: Path, rows: list[Numbers]) -> None:
    names = dict.fromkeys(itertools.chain(("step", "seconds", "score", "eval_score"), *rows))
    text = io.StringIO()
    writer = csv.DictWriter(text, names, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    with unless_open():
        write(run / "metrics.csv", text.getvalue().encode())


def disarm_links(folder: Path) -> None:
    """A run's files are replaced, never written through. The lock and the subfolders need care."""
    lock = folder / ".lock"
    if lock.is_symlink() or (lock.is_file() and lock.stat().st_nlink > 1):
        lock.unlink()
    for name in ("snapshots", ".wandb", *LOGS):
        for path in (folder / name, *(folder / name).glob("*")):
            if not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder)):
                raise UserError(f"{path} is a link that leads out of the run. Remove it.")


def claim(folder: Path, stack: ExitStack) -> None:
    """Be the only process that writes here. The system lifts the lock if we are killed."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        disarm_links(folder)
        stack.enter_context(filelock.FileLock(folder / ".lock", timeout=0))
    except filelock.Timeout:
        raise UserError(f"another process is training in {folder}. Stop it, or wait.") from None
    except OSError as error:
        raise UserError(f"cannot write in {folder}: {error.strerror}. Try another --out.") from None


def new_folder(config: Config) -> Path:
    """A folder under runs/ that is ours alone, even if other runs start at the same moment."""
    name = config["env"].rpartition(":")[2]
    game = re.sub(r"[^\w-]+", "-", Path(name).stem if as_path(name).is_file() else name)
    for number in itertools.count(1):
        folder = Path("runs", f"{game}-{config['algo']}-{number}")
        try:
            folder.mkdir(parents=True)
            break
        except OSError as error:
            if not folder.exists():
                raise UserError(f"cannot make {folder}: {error.strerror}. Use --out.") from None
    return folder


# == Fingerprints =================================================================================
#
# Two runs with the same settings are not the same experiment if the loss was edited between them,
# or if each was handed another lambda. So a run records a hash of the code that it really ran. That
# is read from the compiled functions, which have no comments.


def is_library(thing: object) -> bool:
    module = getattr(thing, "__module__", None) or ""
    installed = "-packages" in (getattr(sys.modules.get(module), "__file__", None) or "")
    return module != __name__ and (installed or module.split(".")[0] in sys.stdlib_module_names)


def pieces_of_code(code: types.CodeType, names: dict) -> Iterator:
    for step in dis.get_instructions(code):
        if isinstance(step.argval, types.CodeType):
            yield from pieces_of_code(step.argval, names)
        elif step.opname != "NOP":
            yield step.opname
            yield step.argval
        if step.opname == "LOAD_GLOBAL":
            value = names.get(step.argval)
            if not (isinstance(value, dict) and names["__name__"] == __name__):  # as AGENTS is
                yield value


def pieces_of(thing: Any) -> Iterable:
    """What a function, a class or some data is made of."""
    if isinstance(thing, partial):
        return thing.func, thing.args, thing.keywords
    if isinstance(thing, dict | list | tuple):
        return thing.items() if isinstance(thing, dict) else thing
    if isinstance(thing, set | frozenset | np.ndarray):
        return [thing.tobytes()] if isinstance(thing, np.ndarray) else sorted(map(str, thing))
    if not callable(thing):
        return [type(thing).__name__]
    thing = inspect.unwrap(getattr(thing, "__func__", thing))
    if is_library(thing) or not isinstance(thing, type | types.FunctionType):
        return [getattr(thing, "__qualname__", type(thing).__name__)]
    if isinstance(thing, type):
        own = [v for k, v in vars(thing).items() if inspect.isfunction(v) or k[0] != "_"]
        return *thing.__bases__, *own
    closed_over = [cell.cell_contents for cell in thing.__closure__ or ()]
    return *pieces_of_code(thing.__code__, thing.__globals__), thing.__defaults__, *closed_over


def fingerprint(*things: object) -> str:
    """Of these things, and of all that they name outside the libraries."""
    found = list(things)
    seen = set()
    digest = hashlib.sha256()
    for thing in found:
        if isinstance(thing, str | bytes | int | float | np.generic | None):
            digest.update(repr(thing).encode())
        elif id(thing) not in seen:
            seen.add(id(thing))
            with suppress(ValueError):  # a variable that is not yet set
                found += pieces_of(thing)
    return digest.hexdigest()[:8]


def game_code(source: Source) -> str:
    with making(source.name):
        factory = source.factory()
    return "" if source.registered else fingerprint(getattr(factory, "entry_point", factory))


# == Building networks ============================================================================
#
# A run's settings say how to build its network, for the first time or again.

Encoder = Callable[[tuple[int, ...]], nn.Module]
MOST_ACTIONS = 1_000_000
MOST_Q_VALUES = 10_000
MOST_WEIGHTS = 200_000_000
LIGHT = 500_000  # with fewer weights, threads spend longer sharing out the work than doing it


class Unpacking(nn.Module):
    """An encoder for packed observations. A last layer joins a picture's features and numbers."""

    def __init__(self, layout: Layout, stack: int, encoder: nn.Module, width: int) -> None:
        super().__init__()
        self.layout = layout
        self.encoder = encoder
        if layout.numbers:
            self.rescale = Rescale([stack * layout.numbers], soft_clip=True)
            self.numbers = small_encoder([stack * layout.numbers], 64)
            self.join = nn.Sequential(nn.Linear(width + 64, width), nn.LayerNorm(width), nn.ReLU())

    def forward(self, obs: Tensor) -> Tensor:
        shown, numbers = self.layout.unpack(obs)
        features = self.encoder(shown)
        if not self.layout.numbers:
            return features
        return self.join(torch.cat([features, self.numbers(self.rescale(numbers))], 1))


def mask_places(sizes: list[int], has_heads: bool) -> Tensor:
    """For Mask. The flags are an observation's last entries, so these count back from its end."""
    starts = np.cumsum(sizes) - sizes - sum(sizes)
    if has_heads:  # (parts, choices, 1); Heads rules out a short part's padding by itself
        return torch.tensor(starts[:, None] + np.arange(max(sizes))).clamp(max=-1)[..., None]
    return torch.tensor(starts + np.indices(sizes).reshape(len(sizes), -1).T)


def make_encoder(config: Config, shape: tuple, own: Encoder | None) -> tuple[nn.Module, int]:
    """The encoder, and its width."""
    name = config["encoder"]
    width = config["hidden"]
    if own:
        encoder = own(shape)
        features = tuple(encoder.eval()(torch.zeros(1, *shape)).shape)
        if len(features) != 2:
            raise UserError(f"network= must give (batch, features), not {features}. Flatten it.")
        return encoder, features[1]
    if name == "dense":
        rescale = Rescale(shape, config["soft_clip"])
        return nn.Sequential(rescale, small_encoder(shape, width)), width
    if len(shape) == 3:
        rescale = PictureInput(shape, config["soft_clip"], config["shift"])
        return nn.Sequential(rescale, pixel_encoder(shape, width, name)), width
    raise UserError(f"--encoder {name} needs a game that shows a picture. Leave it out.")


def assemble(config: Config, own: Encoder | None = None) -> nn.Module:
    spaces = config["spaces"]
    if "packed" in spaces:
        layout = Layout(**spaces["packed"])
        encoder, width = make_encoder(config, layout.stacked(config["stack"]), own)
        encoder = Unpacking(layout, config["stack"], encoder, width)
    else:
        encoder, width = make_encoder(config, tuple(spaces["observation"]), own)
    agent = AGENTS[config["algo"]]
    sizes = np.ravel(spaces["action"]).tolist()
    actions = sizes if agent.has_heads else math.prod(sizes)
    network = agent.network(part_of(config, agent.config), encoder, width, actions)
    for layer in network.modules():
        if isinstance(layer, Mask) and config["masks"]:
            layer.places = mask_places(sizes, agent.has_heads)
    return network


def agent_code(algo: str, own: Encoder | None) -> str:
    agent = AGENTS[algo]
    return fingerprint(agent.loop, agent.network, agent.state, own or make_encoder)


def count_weights(network: nn.Module) -> int:
    return sum(weight.numel() for weight in network.parameters())


def check_size(config: Config) -> int:
    """Refuse a network that is too large before it takes any memory. Returns its weights' count."""
    check_inputs(math.prod(config["spaces"]["observation"]))
    sizes = np.ravel(config["spaces"]["action"]).tolist()
    if not (AGENTS[config["algo"]].has_heads or all(sizes)):
        raise UserError(
            f"{config['env']} has continuous actions, and {config['algo']} can only choose among "
            "discrete ones. Use --algo ppo."
        )
    if (count := len(sizes) * max(sizes)) > MOST_ACTIONS:
        raise UserError(
            f"the game has {count:,} actions, and the limit is {MOST_ACTIONS:,}. Split them into "
            "the parts of a MultiDiscrete."
        )
    if not AGENTS[config["algo"]].has_heads and (count := math.prod(sizes)) > MOST_Q_VALUES:
        raise UserError(f"the game has {count:,} actions, too many to value each. Use --algo ppo.")
    if config["own_network"]:
        return 0
    with torch.device("meta"), torch.random.fork_rng([]):  # tensors with shapes but no numbers
        count = count_weights(assemble(config))
    if count > MOST_WEIGHTS:
        raise UserError(
            f"the network would have {count:,} weights, and the limit is {MOST_WEIGHTS:,}. "
            "Lower --hidden, or give it a smaller observation."
        )
    return count


def build_network(config: Config, own: Encoder | None) -> nn.Module:
    if own and not config["own_network"]:
        raise UserError("this run was trained with the built-in network. Leave network= out.")
    if config["own_network"] and not own:
        raise UserError("this run was trained with your own network. From Python, pass network=.")
    check_size(config)
    return assemble(config, own)


def inherit(network: nn.Module, weights: dict[str, Tensor], origin: str) -> None:
    """Take over each of another run's layers that fits, and say which did not."""
    kept = 0
    fresh = []
    for name, layer in network.named_modules():
        own = {k: v for k, v in layer.state_dict().items() if "." not in k}
        theirs = {k: weights.get(f"{name}.{k}", torch.empty(0)) for k in own}
        fits = all(own[k].shape == theirs[k].shape for k in own)
        if isinstance(layer, Rescale):  # it suits this game only if the two look alike
            if fits and ((theirs["centre"] - layer.centre).abs() < layer.spread).all():
                layer.load_state_dict(theirs)
        elif own and fits:
            layer.load_state_dict(theirs, strict=False)
            kept += 1
        elif own:
            fresh.append(f"{name} ({type(layer).__name__})")
    if not kept:
        raise UserError(f"no layer of {origin} fits this network. Leave --init-from out.")
    rest = f"These did not fit, and start afresh: {', '.join(fresh)}." if fresh else "All fit."
    warn(f"Layers taken from {origin}: {kept}. {rest}")


# == Policies =====================================================================================
#
# Once it is trained, an agent is only a network, with no optimiser and no exploration. It needs the
# game as it was prepared in training.


class Policy:
    """Call it with an observation of the prepared game, and it gives the action.

    From Q-values it takes the highest, from a softmax it draws, and from a Gaussian the mean.
    """

    def __init__(self, network: nn.Module, config: Config) -> None:
        self.network = network.eval()
        self.config = config
        self.device = device_of(network)
        self.sizes = config["spaces"]["action"]
        self.box = stored_box(config["spaces"])  # if its actions are continuous
        self.to_bounds = to_bounds(self.box) if self.box else None
        self.draws = False  # known after the first action
        self.reset()

    def reset(self, *seeds: int) -> None:
        """Forget the episode so far. Call it before each new one. A seed fixes what is drawn."""
        self.generators = [np.random.default_rng(seed) for seed in seeds or [fresh_seed()]]
        self.hidden = ()
        self.chosen = np.empty(0)  # the last actions, as (batch, heads)...
        # ...and their Q-values or log π, as (batch, heads, choices), or else μ and σ,
        # as (batch, parts, 2)
        self.basis: Array = np.empty(0)
        self.value: Tensor | None = None  # the return that it expected, if it has a view on that

    @torch.inference_mode()
    def act(self, batch: Array) -> list[Action]:
        """The actions for a batch of observations, one for each seed of `reset`."""
        obs = torch.as_tensor(batch, dtype=torch.float32, device=self.device)
        if step := getattr(self.network, "acting_step", None):
            output, self.hidden = step(obs, self.hidden)
        else:
            output = self.network(obs)
        output, self.value = output if isinstance(output, tuple) else (output, None)
        unit = self.config.get("reward_unit") or 1  # values are shown in the game's own unit
        if self.value is not None:
            self.value = self.value * unit
        if self.box and self.to_bounds:
            self.basis = torch.stack([output.mean, output.stddev], -1).cpu().numpy()
            self.basis = self.basis.reshape(len(obs), -1, 2)
            return list(self.to_bounds(self.basis[..., 0].reshape(-1, *self.box.shape)))
        self.draws = not isinstance(output, Tensor)
        if self.draws:  # the largest logit after Gumbel noise is a draw from π
            logits = getattr(output, "base_dist", output).logits
            self.basis = logits.reshape(len(obs), -1, logits.shape[-1]).cpu().numpy()
            noise = [generator.gumbel(size=self.basis.shape[1:]) for generator in self.generators]
            self.chosen = parts = (self.basis + noise).argmax(-1)
        else:
            self.value = output.amax(1) * unit
            q = output[:, None].cpu().numpy()
            self.chosen = q.argmax(-1)
            self.basis = np.where(q > ILLEGAL, q, -np.inf) * unit
            parts = np.transpose(np.unravel_index(self.chosen[:, 0], self.sizes))
        return parts[:, 0].tolist() if isinstance(self.sizes, int) else list(parts)

    def bars(self) -> list[tuple[float, bool]]:
        """The Q-value or probability of each choice in the last action, and if it was taken."""
        if not len(self.chosen):
            return []
        heads = self.basis[0]
        if self.draws:
            heads = [np.exp(head[:size]) for head, size in zip(heads, np.ravel(self.sizes))]
        pairs = zip(heads, self.chosen[0].tolist())
        return [(bar, i == taken) for head, taken in pairs for i, bar in enumerate(head.tolist())]

    def gaussian(self) -> tuple[Array, Array]:
        """μ and σ for each part of the last action, in the game's unit and before any clip."""
        centre, radius = centre_and_radius(cast(Box, self.box))
        means, spreads = self.basis[0].T
        return centre.ravel() + radius.ravel() * means, radius.ravel() * spreads

    def __call__(self, obs: Array) -> Action:
        shape = self.config["spaces"]["observation"]
        if [n for n in np.shape(obs) if n > 1] != [n for n in shape if n > 1]:
            raise UserError(
                f"the policy needs one observation of shape {shape}. Use make_env(run=...), which "
                "prepares the game as it was in training."
            )
        return self.act(np.array(obs, np.float32).reshape(1, *shape))[0]


def read_policy(run: str | Path, run_id: str | None = None) -> Config:
    path = as_path(run)
    if not path.is_file():
        path /= "best.pt"
    way_out = "Delete it, and resume again." if run_id else "Name a run, or one of its snapshots."
    with reading(path, way_out):
        saved = read_checkpoint(path, run_id)
        return saved | {"weights": {k: v.clone() for k, v in saved["weights"].items()}}


def stored_policy(run: str | Path, network: Encoder | None = None) -> Policy:
    saved = read_policy(run)
    built = build_network(saved["config"], network)
    try:
        built.load_state_dict(saved["weights"])
    except RuntimeError as error:
        way_out = "Pass the network= that it had." if network else "Undo any edit to the network."
        raise UserError(f"the weights in {run} do not fit. {way_out}") from error
    return Policy(built, saved["config"])


def maker(source: Source, kind: Kind, config: Config) -> Maker:
    """It takes the kind's record along, since a worker may not have heard of a user's own."""
    settings: Config = vars(part_of(config, kind.config)) | {
        "reward_unit": config.get("reward_unit")
    }
    return partial(prepare, source, kind=kind, draws=False, **settings)


def is_harmless(value: object) -> bool:
    """A number, a boolean or a plain word. Anything else may be a path."""
    if isinstance(value, str):
        return bool(re.fullmatch(r"[\w-]+", value))
    return isinstance(value, int | float | None)


def is_trusted(config: Config) -> bool:
    """Whether its game can be made with no --env."""
    return config["registered"] and all(map(is_harmless, (config["env_args"] or {}).values()))


def game_of(config: Config, env: Game | None, env_args: dict | None = None) -> Maker:
    """Makes a run's game. Only a registered id is taken on trust: any other name can run code."""
    if env is None and not (config["registered"] and source_of(config["env"]).registered):
        raise UserError(
            f"this run played {config['env']!r}, and a run may not make us execute code. "
            "If you trust that game, name it again with --env."
        )
    kept = {k: v for k, v in (config["env_args"] or {}).items() if k not in (env_args or {})}
    if env is None and (risky := {k: v for k, v in kept.items() if not is_harmless(v)}):
        raise UserError(
            f"this run gives its game {risky!r:.200}, and a run may not hand over a path. If you "
            f"trust that, name the game again with --env {config['env']}."
        )
    config = config | {"env_args": kept | (env_args or {})}
    source = source_of(env or config["env"])
    stored = {name: config[name] for name in settings_of(*game_configs())}
    with closing(prepare(source, draws=False, **stored)) as game:
        if spaces_of(game) != config["spaces"]:
            raise UserError(
                f"this run needs a game with {config['spaces']}, not {spaces_of(game)}. "
                f"Use --env {config['env']}, with the arguments that it was trained with."
            )
    return maker(source, kind_of(game), config)


def make_env(
    env: Game | None = None,
    *,
    run: str | Path | None = None,
    training: bool = False,
    **settings: object,
) -> gym.Env:
    """The prepared game that a policy from `load` plays: its own rewards, and whole episodes.

    With `run`, it is prepared as in that run, and `env` is needed unless it was a registered id.
    Without, `env` is anything that `train` takes (CartPole-v1 by default), and `settings` are the
    game's, such as resize=84. `training` gives the game as a learner gets it, with shaped rewards.
    """
    known = settings_of(*game_configs())
    if unknown := settings.keys() - known.keys():
        raise UserError(f"make_env has no setting {min(unknown)}. It takes {', '.join(known)}.")
    checked = {name: known[name].read(value) for name, value in without_none(settings).items()}
    if not run:
        return prepare(env or "CartPole-v1", training, **checked)
    make = game_of(read_policy(run)["config"], env, checked.pop("env_args", None))
    return make(training=training, draws=True, **checked)


def load(run: str | Path, *, network: Encoder | None = None) -> Policy:
    """The best policy of a run, or the one in a snapshot's file. Nothing in the run is executed.

    `network` is the factory that `train` was given, if any.
    """
    return stored_policy(run, network)


# == Evaluation ===================================================================================
#
# Training scores mix old policies with new ones, and with exploration. A fair score comes from one
# policy on fresh episodes.


def reseed(seed: int) -> None:
    """All the generators that an agent or a game may use."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the generators, and afterwards put them back."""
    with torch.random.fork_rng([]), ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        reseed(seed)
        yield


def mixed(seed: int | str) -> int:
    """A seed whose episodes have nothing to do with those of the one that it is made from."""
    return random.Random(seed).getrandbits(32)


class OutOfTime(Exception): ...


class Playing:
    """An episode that is under way."""

    def __init__(self, policy: Policy, game: gym.Env, seed: int) -> None:
        self.policy = policy
        self.game = game
        self.episode = Episode(seed)
        self.rewards: list[float] = []
        self.discount = 1.0
        self.over = False

    def start(self) -> None:
        self.obs, _ = self.game.reset(seed=self.episode.seed)

    def step(self, action: Action) -> None:
        self.obs, reward, terminated, truncated, info = self.game.step(action)
        self.over = terminated or truncated
        self.rewards.append(float(reward))
        self.episode.real_return += self.discount * info.get("shaped_reward", reward)
        self.discount *= self.policy.config["gamma"] * (not (terminated or info.get("life_lost")))
        if self.over:
            self.episode.score = head_start(self.game) + math.fsum(self.rewards)
            self.episode.length = len(self.rewards)
            self.episode.details = details_of(self.game, info)


def play_together(policy: Policy, games: list[gym.Env], tick: Callable = bool) -> list[Episode]:
    """One whole episode in each game. Taking the first few to end would favour the short ones."""
    plays = [Playing(policy, game, fresh_seed()) for game in games]
    each: Callable = map
    if kind_of(games[0]).threaded and len(games) > 1:
        each = thread_pool(len(games)).map
    list(each(Playing.start, plays))
    policy.reset(*(play.episode.seed for play in plays))
    going = list(range(len(plays)))
    while going:
        tick(len(going))
        actions = policy.act(np.array([play.obs for play in plays]))
        values = [] if policy.value is None else policy.value.ravel().tolist()
        for i in going if values else ():
            if not plays[i].rewards:
                plays[i].episode.value = values[i]
            if plays[i].over:  # a value does not stop at a time-out, so its return may not either
                plays[i].episode.real_return += plays[i].discount * values[i]
        going = [i for i in going if not plays[i].over]
        list(each(Playing.step, [plays[i] for i in going], [actions[i] for i in going]))
    return [play.episode for play in plays]


def evaluate(
    policy: Policy,
    games: list[gym.Env],
    count: int,
    steps: int = 0,
    tick: Callable = bool,  # is told the steps about to be played, and may raise OutOfTime
    until: float = math.inf,  # after this moment, `count` episodes are enough
) -> list[Episode]:
    """At least `count` episodes. Short ones are noisy but cheap, so go on to `steps` decisions."""
    episodes: list[Episode] = []
    with suppress(OutOfTime):
        while len(episodes) < count:
            episodes += play_together(policy, games[: count - len(episodes)], tick)
        while sum(e.length for e in episodes) < steps and len(episodes) < 50 * count:
            if time.perf_counter() > until:
                break
            episodes += play_together(policy, games[:count], tick)
    return episodes


# == Experiments ==================================================================================
#
# An *experiment* is several runs that differ in nothing but the seed. Only those may be averaged.

Runs = str | Path | Sequence[str | Path]


def is_run(path: Path) -> bool:
    marks = "config.json", "metrics.csv", "best.pt"
    return any((path / mark).is_file() for mark in marks) or (
        path.suffix == ".pt" and path.is_file()
    )


def runs_in(path: Path) -> list[Path]:
    if is_run(path):
        return [path]
    folders = [child for child in path.glob("*") if child.is_dir() and not child.is_symlink()]
    return [run for folder in sorted(folders) for run in runs_in(folder)]


def find_runs(names: Runs) -> list[Path]:
    """A folder stands for the runs in it, and so does a pattern, which some shells leave to us."""
    paths = [as_path(name) for name in ([names] if isinstance(names, str | Path) else names)]
    runs: dict[Path, Path] = {}
    for path in paths:
        matches = [path] if path.exists() else [*map(Path, sorted(glob.glob(str(path))))]
        if not matches:
            raise UserError(f"{path} does not exist. Name the folder of a run that has started.")
        for run in itertools.chain(*map(runs_in, matches)):
            if run.is_file() or any((run / name).exists() for name in ("best.pt", "metrics.csv")):
                runs.setdefault(run.resolve(), run)
            else:
                warn(f"{run} has not started, so it is left out.")
    if not runs:
        where = ", ".join(map(str, paths))
        raise UserError(f"there is no run in {where}. Name the folder of a run that has started.")
    return list(runs.values())


def as_typed(value: object) -> str:
    if not isinstance(value, tuple):
        return str(value)
    return ",".join(f"{x[0]}:{x[1]:g}" if isinstance(x, tuple) else str(x) for x in value)


def traits_of(run: Path, config: Config | None) -> dict[str, str]:
    """All that sets an experiment apart. An extracted script's seeds have one parent folder."""
    if not config or run.is_file():
        return {"name": run.as_posix() if config else f"{run.parent.as_posix()}/*", "env": ""}
    settings = read_settings(config["algo"], config)
    traits = {
        "name": config["label"] or config["algo"],
        "env": config["env"],
        "algo": config["algo"],
    }
    traits |= {name: value for name, value in settings.items() if not hasattr(RunConfig, name)}
    code = config.get("code") or {}
    traits |= {"own_network": config["own_network"], "spaces": config["spaces"]}
    traits |= {"game": code.get("game"), "code": code.get("agent")}
    return {name: as_typed(value) for name, value in traits.items()}


def label_of(traits: dict[str, str], everyone: list[dict[str, str]]) -> str:
    """Its name, and what tells it from the others of that name."""
    words = [traits["name"]]
    rivals = [other for other in everyone if other["name"] == traits["name"]]
    for name in ("env", "algo"):  # many defaults follow from these
        if any(other.get(name) != traits.get(name) for other in rivals):
            words.append(traits[name])
        rivals = [other for other in rivals if other.get(name) == traits.get(name)]
    counts = {name: Counter(other.get(name) for other in rivals) for name in traits}
    varied = [name for name in traits if len(counts[name]) > 1]
    if len(varied) > 1 and "spaces" in varied:
        varied.remove("spaces")
    if len(varied) > 2:  # then leave out the values that most of them have
        varied = [name for name in varied if counts[name][traits[name]] <= len(rivals) / 2]
    return " ".join(words + [f"{name}={traits[name]}" for name in varied])


class Experiment(NamedTuple):
    label: str
    runs: dict[Path, Config]  # by seed; a script's folder has an empty config


def config_of(run: Path) -> Config:
    if run.is_file() or not ((run / "config.json").exists() or (run / "metrics.csv").exists()):
        return read_policy(run)["config"]
    return read_config(run) if (run / "config.json").exists() else {}


def experiments_of(names: Runs) -> list[Experiment]:
    groups: dict[tuple, dict[Path, Config]] = {}
    for run in find_runs(names):
        config = config_of(run)
        groups.setdefault(tuple(traits_of(run, config).items()), {})[run] = config
    everyone = [dict(traits) for traits in groups]
    experiments: list[Experiment] = []
    for traits, runs in zip(everyone, groups.values()):
        label = label_of(traits, everyone)
        if any(other.label == label for other in experiments):
            label += f" #{len(experiments) + 1}"
        if re.search(r" (game|code|spaces)=", label):
            warn(f"{min(runs)} differs from its namesakes in its game or its code: {label}.")
        seeds = Counter(config["seed"] for config in runs.values() if config)
        if twice := [seed for seed, count in seeds.items() if count > 1]:
            warn(f"Runs of {label} share the seed {twice[0]}, so they are not independent.")
        by_seed = sorted(runs.items(), key=lambda pair: pair[1].get("seed", 0))
        experiments.append(Experiment(label, dict(by_seed)))
    return experiments


def standard_error(values: Array | list) -> Any:
    """Of the mean over the first axis."""
    return np.std(values, axis=0, ddof=1) / math.sqrt(len(values))


# == Scoring runs =================================================================================
#
# The best policy of a run was picked from many, and may hide a collapse. So a report needs the last
# one too.


@contextmanager
def opened(
    run: str | Path, env: Game | None, env_args: object, network: Encoder | None, seed: object
) -> Iterator[tuple[Policy, Maker]]:
    """A stored policy and the maker of its game, while the generators are seeded."""
    number = settings_of(RunConfig)["seed"].read(seed)
    with seeded(0), ExitStack() as stack:
        policy = stored_policy(run, network)
        make = game_of(policy.config, env, settings_of(GameConfig)["env_args"].read(env_args))
        if count_weights(policy.network) < LIGHT:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        with seeded(mixed(number)):  # training may have started from the same seed
            yield policy, make


def score_policy(run: Path, episodes: object, **how: Any) -> tuple[Config, str]:
    """Fresh episodes of one stored policy: as data, and in words."""
    with opened(run, **how) as (policy, make), ExitStack() as stack:
        games = [stack.enter_context(make())]
        kind = kind_of(games[0])
        count = 20 if kind.slow else 100
        if episodes is not None:
            count = read_number("--episodes", episodes, int, 1)
        layout = f"Playing {count} episodes: {{n:,}} steps in {{elapsed}}"
        bar = stack.enter_context(tqdm(bar_format=layout, delay=1.5, mininterval=1, leave=False))
        alone = kind.why_single(games[0]) or policy.config.get("one_instance")
        while len(games) < min(count, kind.side_by_side) and not alone:
            games.append(stack.enter_context(make()))
            bar.update(0)
        played = evaluate(policy, games, count, tick=bar.update)
    scores = [episode.score for episode in played]
    result: Config = {"mean": float(np.mean(scores)), "std": float(np.std(scores))}
    result |= {"returns": scores, "lengths": [episode.length for episode in played]}
    details, remark = kind.summary(played)
    text = (
        f"{kind.score_title.title()} {result['mean']:.5g} ± {result['std']:.3g} (standard "
        f"deviation) over {count} episodes, from {min(scores):.5g} to {max(scores):.5g}.{remark}"
    )
    return result | details, text


def last_policy(run: Path) -> Path | None:
    """Where it is: in `run` itself if it is also the best, and nowhere if last.pt was left out."""
    if not (run / "last.pt").exists():
        return run if run.is_file() else None
    best, last = (read_policy(path)["weights"] for path in (run, run / "last.pt"))
    return run if all(map(torch.equal, best.values(), last.values())) else run / "last.pt"


def goal_of(config: Config) -> float:
    """Also where --stop-at inf has let the run go on."""
    if config["stop_at"] not in (None, math.inf):
        return config["stop_at"]
    spec = gym.registry.get(config["env"]) if config["registered"] else None
    goal = config.get("goal", getattr(spec, "reward_threshold", None))
    return goal if isinstance(goal, int | float) else math.inf


def score_experiment(experiment: Experiment, **how: Any) -> Config:
    """Each list has an entry for each seed."""
    goal = min(map(goal_of, experiment.runs.values()))
    group: Config = {"label": experiment.label, "goal": goal if goal < math.inf else None}
    group |= {name: [] for name in ("runs", "seeds", "last", "best", "steps_to_goal")}
    for run, config in experiment.runs.items():
        best = last = score_policy(run, **how)[0]["mean"]
        if (path := last_policy(run)) != run:
            last = path and score_policy(path, **how)[0]["mean"]
        rows = read_metrics(run) if (run / "metrics.csv").exists() else []
        reached = (int(row["step"]) for row in rows if row.get("eval_score", -math.inf) >= goal)
        group["runs"].append(run.as_posix())
        group["seeds"].append(config["seed"])
        group["last"].append(last)
        group["best"].append(best)
        group["steps_to_goal"].append(next(reached, None))
    return group


def measured(values: list) -> list:
    return [value for value in values if value is not None]


def evaluate_run(
    run: Runs,
    *,
    episodes: int | None = None,
    env: Game | None = None,
    network: Encoder | None = None,
    seed: int = 0,
    env_args: dict | None = None,
) -> Config:
    """Score a run's best policy on fresh episodes, and return what `eval --json` prints.

    For a list, a folder of runs or a pattern, that is {"groups": [...]}: the last and the best
    policies of each experiment, with the highest first. `env` and `network` are those of `train`.
    """
    how: Config = {"env": env, "env_args": env_args, "network": network, "seed": seed}
    if isinstance(run, str | Path) and is_run(as_path(run)):
        return score_policy(as_path(run), episodes, **how)[0]
    experiments = experiments_of(run)
    for experiment in experiments:
        for path, config in experiment.runs.items():
            if not config:
                raise UserError(f"{path} has no config.json. A script's folder is only for plot.")
    groups = [score_experiment(experiment, episodes=episodes, **how) for experiment in experiments]
    groups.sort(key=lambda g: (-np.mean(measured(g["last"]) or g["best"]), -np.mean(g["best"])))
    return {"groups": groups}


def summed_up(values: list, form: str) -> str:
    """The mean ± its standard error, of the seeds that have a value."""
    if not (found := measured(values)):
        return "-"
    text = f"{np.mean(found):{form}}"
    if len(found) > 1:
        text += f" ± {standard_error(found):{form}}"
    return text if len(found) == len(values) else f"{text} ({len(found)} of {len(values)})"


def table_of(groups: list[Config]) -> str:
    """In Markdown, with columns that also line up as plain text."""
    largest = max(abs(score) for group in groups for score in group["best"]) or 1
    form = f".{max(0, 3 - math.floor(math.log10(largest)))}f"  # four digits of the largest
    goals = ", ".join(dict.fromkeys(f"{g['goal']:g}" for g in groups if g["goal"] is not None))
    rows = [["experiment", "seeds", "last policy", "best policy", "steps to the goal"]]
    for group in groups:
        steps = summed_up(group["steps_to_goal"], ",.0f")
        if steps == "-" and group["goal"] is not None:
            steps = "not reached"
        scores = summed_up(group["last"], form), summed_up(group["best"], form)
        rows.append([group["label"].replace("|", "/"), str(len(group["seeds"])), *scores, steps])
    widths = [max(map(len, column)) for column in zip(*rows)]
    rows.insert(1, ["-" * width for width in widths])
    lines = ["| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows]
    caption = "Episode return on fresh episodes: mean ± standard error over the seeds."
    if goals:
        caption += f"\nSteps are time steps until an evaluation in training first reached {goals}."
    return "\n".join([*lines, "", caption])


# == Charts =======================================================================================
#
# A score does not say why an agent fails. Its curves often do. Matplotlib is slow to import, so
# that waits until the first chart.


def curve(rows: list[Numbers], name: str) -> Array:
    """The steps at which a column has a value, and those values, as (2, points)."""
    return np.array([(row["step"], row[name]) for row in rows if name in row]).T


def show_in_notebook(picture: bytes, filetype: str) -> None:
    if "ipykernel" in sys.modules:
        from IPython.display import display

        display({f"image/{filetype}": base64.b64encode(picture).decode()}, raw=True)


def import_matplotlib() -> None:
    """A notebook names its backend in MPLBACKEND. In a Python that lacks it, the import fails."""
    if "matplotlib" not in sys.modules and (backend := os.environ.pop("MPLBACKEND", None)):
        import matplotlib

        os.environ["MPLBACKEND"] = backend
        with suppress(ValueError):  # we need no backend, but the user's own charts may
            matplotlib.rcParams["backend"] = backend


@contextmanager
def chart(path: Path, title: str, shape: tuple[int, int], layout: str | None = None) -> Iterator:
    """Panels to draw on, which are then labelled and saved."""
    import_matplotlib()
    from matplotlib.figure import Figure

    size = max(6.5, 4 + 3 * shape[1]), 1.5 + 2.5 * shape[0]
    figure = Figure(figsize=size, layout=layout)  # type: ignore[arg-type]
    filetype = path.suffix[1:].lower()
    if filetype not in figure.canvas.get_supported_filetypes():
        raise UserError(f"cannot draw into {path}. End its name in .png, .svg or .pdf.")
    margins = {"left": 0.07, "right": 0.98, "top": 0.88, "bottom": 0.13 - 0.025 * shape[0]}
    grid = figure.subplots(
        *shape, sharex=True, squeeze=False, gridspec_kw={} if layout else margins
    )
    yield grid.ravel()
    figure.suptitle(title, parse_math=False)
    for panel in grid.ravel():
        panel.locator_params(nbins=5)
        panel.ticklabel_format(axis="y", scilimits=(-3, 6))  # so that the labels stay short
        panel.grid(alpha=0.3)
        panel.set_visible(bool(panel.get_title()))
        if panel.get_legend_handles_labels()[0] and not figure.legends:
            panel.legend(fontsize="small")
    for panel in [panel for panel in grid.ravel() if panel.get_visible()][-shape[1] :]:
        panel.set_xlabel("time steps", visible=True)
        panel.tick_params(labelbottom=True)
    with replacing(path) as file:
        figure.savefig(file, format=filetype, dpi=200 if layout else 100)


TITLES = {  # of the columns of metrics.csv
    "value": "predicted discounted return",
    "real_return": "obtained discounted return",
    "lr": "learning rate",
    "kl": "approximate KL divergence",
}


def draw_curves(path: Path, config: Config, rows: list[Numbers]) -> None:
    """One run. Each panel has a title, and a label for each column that it shows."""
    kind = KINDS[config["kind"]]
    judged = "over ten episodes of each copy" if kind.real_time else "evaluation"
    lines = {
        title: {name: "training", f"eval_{name}": judged} for name, title in kind.measures().items()
    }
    lines["loss"] = {"loss": ""}
    lines["exploration"] = {"epsilon": "ε", "entropy": "entropy"}
    if not kind.real_time:
        title = f"discounted return from the first step (γ = {config['gamma']:g})"
        lines[title] = {"value": "predicted", "real_return": "obtained"}
    shown = {"step", "seconds"}.union(*lines.values())
    if all(math.isclose(row["lr"], config["lr"], rel_tol=1e-6) for row in rows if "lr" in row):
        shown.add("lr")  # which is worth a panel only if it changes
    for name in dict.fromkeys(itertools.chain(*rows)):
        if name not in shown:
            lines[TITLES.get(name, name.replace("_", " "))] = {name: ""}
    heading = f"{config['label'] or config['algo']} on {config['env']}, seed {config['seed']}"
    with unless_open(), chart(path, heading, (2, math.ceil(len(lines) / 2))) as panels:
        for panel, (title, labels) in zip(panels, lines.items()):
            panel.set_title(title, y=1, fontsize="medium")
            for name, label in labels.items():
                if (points := curve(rows, name)).size:
                    panel.plot(*points, ".-" if len(points[0]) < 30 else "-", label=label)
        if config["random_score"] is not None:
            panels[0].axhline(config["random_score"], color="grey", ls=":", label="random play")


def score_titles(configs: list[Config]) -> dict[str, tuple[str, str]]:
    """The columns that tell how well these runs' games are played, with a title and a unit."""
    names = {config["kind"] for config in configs}
    kind = KINDS.get(min(names, default=""), Kind())
    if len(names) > 1 or kind.real_time:
        kind = Kind()
    titles = {}
    for name, measure in kind.measures().items():
        measure = "episode return" if measure == Kind.score_title else measure
        titles[name] = "training (mean of the last 20 episodes)", measure
        titles[f"eval_{name}"] = "evaluation", measure
    return titles


def smoothed(points: Array, window: int) -> Array:
    """Each value becomes the mean of itself and of those before it in the window."""
    steps, values = points
    means = [values[max(0, i + 1 - window) : i + 1].mean() for i in range(len(values))]
    return np.array([steps, means])


def draw_seeds(panel: Any, curves: list[Array], style: Config) -> None:
    """A mean and its band, only where every seed was measured. Elsewhere each goes on alone."""
    start = max(steps[0] for steps, _ in curves)
    end = min(steps[-1] for steps, _ in curves)
    shared = np.unique(np.hstack(curves)[0])
    shared = shared[(start <= shared) & (shared <= end)]
    values = np.array([np.interp(shared, *points) for points in curves])  # (seeds, steps)
    mean = values.mean(0)
    panel.plot(shared, mean, **style)
    if len(curves) > 1:
        error = standard_error(values)
        panel.fill_between(shared, mean - error, mean + error, fc=style["color"], alpha=0.2)
    thin = {"color": style["color"], "linewidth": 0.7, "alpha": 0.7}
    for points in curves:
        steps = points[0]
        if steps[0] < start:
            panel.plot(*points[:, : np.searchsorted(steps, start) + 1], **thin)
        if steps[-1] > end:
            panel.plot(*points[:, max(0, np.searchsorted(steps, end, "right") - 1) :], **thin)
        panel.scatter(*points[:, -1], s=12, color=style["color"], zorder=3)


def add_legend(figure: Any, styles: list[Config], caption: str) -> None:
    """Below the panels. The figure grows by what the legend needs."""
    from matplotlib.lines import Line2D

    room = 13 * figure.get_figwidth() // (max(len(style["label"]) for style in styles) + 8)
    across = int(np.clip(room, 1, len(styles)))
    handles = [Line2D([], [], **style) for style in styles]
    labels = [style["label"].replace("$", r"\$") for style in styles]
    options = {"loc": "outside lower center", "fontsize": "small", "title_fontsize": "small"}
    figure.legend(handles, labels, ncols=across, title=caption, frameon=False, **options)
    figure.set_figheight(figure.get_figheight() + 0.4 + 0.19 * math.ceil(len(styles) / across))


def plot(runs: Runs, path: str | Path, columns: Sequence[str] = (), smooth: int = 1) -> None:
    """Draw runs on one chart, with the seeds of each experiment as a mean and its standard error.

    `runs` are folders of runs, or patterns. `columns` are those of metrics.csv (by default, the
    scores), and `smooth` averages each seed's curve over so many points.
    """
    window = read_number("--smooth", smooth, int, 1)
    experiments = experiments_of(runs)
    metrics = [[read_metrics(run) for run in experiment.runs] for experiment in experiments]
    kept = {name for seeds in metrics for rows in seeds for row in rows for name in row}
    columns = [columns] if isinstance(columns, str) else columns
    if unknown := set(columns) - kept:
        raise UserError(f"no run has {min(unknown)}. Choose among {', '.join(sorted(kept))}.")
    configs = [config for e in experiments for config in e.runs.values() if config]
    titles = score_titles(configs)
    if not configs:
        columns = columns or ["score"]  # a script does not evaluate
    shape = (1, len(columns)) if columns else (len(titles) // 2, 2)
    styles = []
    for i, (label, members) in enumerate(experiments):
        label = textwrap.shorten(label, 70, placeholder=f"... #{i + 1}")
        label += f" ({len(members)} seeds)" * (len(members) > 1)
        dashes = ["-", "--", ":", "-.", (0, (5, 1, 1, 1, 1, 1))][i // 10 % 5]
        styles.append({"label": label, "color": f"C{i % 10}", "linestyle": dashes})
    caption = "A dot marks where a seed ends."
    if any(len(seeds) > 1 for seeds in metrics):
        caption = f"Mean ± 1 standard error (band) while all seeds run, then each alone.\n{caption}"
    if window > 1:
        caption += f" Each is smoothed over its last {window} points."
    games = textwrap.shorten(", ".join(dict.fromkeys(config["env"] for config in configs)), 200)
    with chart(as_path(path), textwrap.fill(games, 70), shape, layout="constrained") as panels:
        for panel, name in zip(panels, columns or titles):
            title, measure = titles.get(name, (name, TITLES.get(name, name.replace("_", " "))))
            panel.set(title=title, ylabel=measure)
            for seeds, style in zip(metrics, styles):
                curves = [points for rows in seeds if (points := curve(rows, name)).size]
                if curves:
                    draw_seeds(panel, [smoothed(points, window) for points in curves], style)
        figure = panels[0].figure
        add_legend(figure, styles, caption)
    if "ipykernel" in sys.modules:
        figure.savefig(picture := io.BytesIO(), format="png")
        show_in_notebook(picture.getvalue(), "png")


# == Recordings ===================================================================================
#
# Watching an agent play, with its Q-value or probability of each action in view, shows what no
# curve does. Of a continuous action, we show each part's mean and spread. We draw with Pillow,
# since on macOS OpenCV and pygame each bring their own SDL, and the two clash.

TRANSCRIPT_BYTES = 400_000_000
ORANGE = 255, 170, 40
GREY = 110, 120, 140
DARK = 30, 30, 30


def has_screen() -> bool:
    return sys.platform != "linux" or any(map(os.getenv, ("DISPLAY", "WAYLAND_DISPLAY")))


def draw_offscreen() -> None:
    """With no screen, pygame complains on stderr. With its dummy driver some games are black."""
    driver = os.getenv("SDL_VIDEODRIVER", "" if has_screen() else "dummy")
    if driver == "dummy" and sys.platform == "linux":
        os.environ["SDL_VIDEODRIVER"] = "offscreen"  # which Windows lacks


def check_pictures(game: gym.Env, in_window: bool) -> None:
    if in_window and not has_screen() and not os.getenv("SDL_VIDEODRIVER"):
        raise UserError("there is no screen for a window. Use watch RUN --record FILE.gif.")
    if game.render_mode != "rgb_array":
        raise UserError("this game draws no picture. Give it the render mode rgb_array.")
    if hasattr(game.unwrapped, "mujoco_renderer") and not (has_screen() or os.getenv("MUJOCO_GL")):
        raise UserError("MuJoCo finds no screen to draw on. Set MUJOCO_GL to egl or osmesa.")


def action_names(game: gym.Env, has_heads: bool) -> list[str]:
    """One for each bar, if the game names its actions: by a method, an enum or a dict."""
    names: Any = getattr(getattr(game.unwrapped, "action_type", game.unwrapped), "actions", None)
    if game.has_wrapper_attr("get_action_meanings"):
        names = buttons_of(game)
    with suppress(TypeError):  # its `actions` are something else
        names = names.values() if isinstance(names, dict) else names
        parts = names if game.action_space.shape else [names]
        parts = [[getattr(name, "name", name) + "" for name in part] for part in parts]
        if [len(part) for part in parts] == choices_in(game.action_space).ravel().tolist():
            names = (
                itertools.chain(*parts) if has_heads else map(" ".join, itertools.product(*parts))
            )
            return found if len(found := list(itertools.islice(names, 41))) <= 40 else []
    return []


@cache
def font() -> Any:
    return ImageFont.load_default(12)


def name_strip(names: list[str], width: int) -> Image.Image:
    """Each name under its bar: across if there is room, and else upwards."""
    room = width // len(names)
    length = int(max(map(font().getlength, names))) + 4
    upright = length > 0.9 * room
    strip = Image.new("RGB", (length, width) if upright else (width, 16), DARK)
    pen = ImageDraw.Draw(strip)
    for i, name in enumerate(names):
        left = width * i // len(names)
        place = (2, left + room // 2 - 7) if upright else (left + room // 10, 0)
        pen.text(place, name, font=font())
    return strip.rotate(90, expand=True) if upright else strip


def draw_bar(
    strip: Image.Image, i: int, count: int, ends: tuple, colour: tuple, text: str = ""
) -> None:
    """The i-th of so many bars, with its text above it if there is room."""
    room = strip.width / count
    left = int(room * (i + 0.1))
    right = int(room * (i + 0.9))
    pen = ImageDraw.Draw(strip)
    pen.rectangle((left, int(min(ends)), right, int(max(ends))), colour)
    if text and room > max(48, 7 * len(text)):
        pen.text((left, 4), text, font=font())


class WithBars(gym.Wrapper):
    """Draws a bar for each action under the game's picture, and lights the one that was taken."""

    def __init__(self, game: gym.Env, policy: Policy, side: int) -> None:
        draw_offscreen()
        super().__init__(game)
        self.policy = policy
        self.side = side
        self.span = 0.0, 1e-6  # of the bars so far
        self.names = action_names(game, AGENTS[policy.config["algo"]].has_heads)
        self.legend = cache(partial(name_strip, self.names))  # for a width
        fps = game.metadata.get("render_fps") or 30
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": fps}

    def render(self) -> Any:
        frame = np.asarray(self.env.render())
        if frame.ndim not in (2, 3):
            raise UserError("this game's render() gave no picture. Make it return an RGB array.")
        if frame.dtype.kind in "fb" and frame.max() <= 1:
            frame = 255 * frame
        frame = channels_last(frame).astype(np.uint8, copy=False)[..., :3]
        height, width = (max(1, n * self.side // max(frame.shape[:2])) for n in frame.shape[:2])
        whole = Image.fromarray(frame if frame.shape[2] == 3 else frame[..., 0])
        strip = Image.new("RGB", (width, 70), DARK)
        if self.policy.basis.size:
            (self.draw_gaussian if self.policy.box else self.draw_choices)(strip)
        parts = [whole.resize((width, height), Image.Resampling.BOX).convert("RGB"), strip]
        if self.names:
            parts.append(self.legend(width))
        return np.vstack([np.asarray(part) for part in parts])

    def draw_choices(self, strip: Image.Image) -> None:
        bars, taken = zip(*self.policy.bars())
        legal = np.isfinite(bars)
        bars = tuple(np.where(legal, bars, 0))
        self.span = min(*self.span, *bars), max(*self.span, *bars)
        zero, *tops = np.interp([0, *bars], self.span, (66, 22))
        for i in np.flatnonzero(legal).tolist():
            colour = ORANGE if taken[i] else GREY
            draw_bar(strip, i, len(bars), (zero, tops[i]), colour, f"{bars[i]:.4g}")

    def draw_gaussian(self, strip: Image.Image) -> None:
        """For each part, a line at μ on a bar of μ ± σ, within a frame from bound to bound."""
        means, spreads = self.policy.gaussian()
        for i, (mean, spread) in enumerate(self.policy.basis[0]):
            bottom, middle, top = np.interp([mean - spread, mean, mean + spread], (-1, 1), (66, 22))
            bar = partial(draw_bar, strip, i, len(means))
            bar((66, 22), (55, 55, 62), f"{means[i]:.2f} sd {spreads[i]:.2f}")
            bar((bottom, top), GREY)
            bar((middle + 1, middle - 1), ORANGE)


class Film(WithBars):
    """Keeps about `frames` pictures of an episode that should last about `length` steps."""

    def __init__(self, game: gym.Env, policy: Policy, frames: int, length: int = 1) -> None:
        check_pictures(game, in_window=False)
        super().__init__(game, policy, side=360)
        self.frames = frames
        self.skip = math.ceil(length / frames)
        self.steps = 0
        self.pictures: list = []

    def step(self, action: Action) -> StepResult:
        result = self.env.step(action)
        if self.steps % self.skip == 0:
            picture = Image.fromarray(self.render())
            self.pictures.append(picture.quantize(method=Image.Quantize.FASTOCTREE))
        if len(self.pictures) > 2 * self.frames:  # a longer episode than we thought
            del self.pictures[1::2]
            self.skip *= 2
        self.steps += 1
        return result

    def save(self, path: Path) -> None:
        first, *rest = self.pictures
        pause = round(np.clip(1000 * self.skip / self.metadata["render_fps"], 20, 250))
        with replacing(path) as file:
            first.save(
                file, path.suffix[1:], save_all=True, append_images=rest, duration=pause, loop=0
            )


def transcript(
    policy: Policy, game: gym.Env, seed: int, until: float = math.inf
) -> dict[str, list]:
    """Play an episode. For each decision: what was seen, thought, done and then paid."""
    observations: list[Array] = []
    thoughts: list = []
    actions = []

    def decide(obs: Array) -> Action:
        actions.append(policy(obs))
        if len(observations) * (obs.nbytes + policy.basis.nbytes) < TRANSCRIPT_BYTES:
            observations.append(obs)
            thought = policy.gaussian() if policy.box else [bar for bar, _ in policy.bars()]
            thoughts.append(np.array(thought, np.float32))
        return actions[-1]

    policy.reset(seed)
    rewards = []
    for _, reward in play(game, decide, seed):
        rewards.append(reward)
        if time.perf_counter() > until:
            break
    basis = {"probabilities" if policy.draws else "q_values": thoughts}
    if policy.box:
        basis = {"means": [mean for mean, _ in thoughts], "spreads": [sd for _, sd in thoughts]}
    return {"observations": observations, **basis, "actions": actions, "rewards": rewards}


def record(
    run: str | Path,
    path: str | Path,
    *,
    env: Game | None = None,
    network: Encoder | None = None,
    seed: int = 0,
    env_args: dict | None = None,
) -> float:
    """Film an episode of a run's best policy into a .gif or .webp, and return its score."""
    path = as_path(path)
    if (filetype := path.suffix[1:].lower()) not in ("gif", "webp"):
        raise UserError(f"cannot record into {path}. End its name in .gif or .webp.")
    with opened(run, env, env_args, network, seed) as (policy, make), make(draws=True) as game:
        film = Film(game, policy, frames=500)
        score = evaluate(policy, [film], 1)[0].score
    film.save(path)
    show_in_notebook(path.read_bytes(), filetype)
    return score


def open_window(policy: Policy, game: gym.Env) -> gym.Env:
    check_pictures(game, in_window=True)
    return gym.wrappers.HumanRendering(WithBars(game, policy, side=600))


def show(policy: Policy, window: gym.Env, seed: int) -> float:
    """Play an episode in the window, and return its score. Closing the window is like Ctrl-C."""
    import pygame

    score = 0.0
    policy.reset(seed)
    for _, reward in play(window, policy, seed):
        score += reward
        if pygame.event.get(pygame.QUIT):
            raise KeyboardInterrupt
    return head_start(window) + score


# == Logs =========================================================================================
#
# metrics.csv is always written. A log takes the same rows somewhere else as they come. It is a
# context manager, given the run's folder, its settings and its growing list of rows, that yields a
# function to call with each new row. Its name in LOGS is the word for --log, and for its subfolder.

OpenLog = Iterator[Callable[[Numbers], object]]


def check_logs(logs: LogNames) -> None:
    """Refuse early where a log lacks its package."""
    needs = {"tensorboard": '".[tensorboard]"', "wandb": '".[wandb]"', "notebook": "ipython"}
    for log in needs.keys() & logs:
        module = "IPython" if log == "notebook" else log
        if not importlib.util.find_spec(module):
            raise UserError(
                f"--log {log} needs {module}. In the clone, run: pip install {needs[log]}"
            )


@contextmanager
def tensorboard_log(folder: Path, config: Config, rows: list[Numbers]) -> OpenLog:
    from torch.utils.tensorboard import SummaryWriter

    lost = rows[-1]["step"] + 1 if rows else 0  # a killed run may have logged past its checkpoint
    with SummaryWriter(str(folder / "tensorboard"), purge_step=lost, flush_secs=5) as writer:
        yield lambda row: [writer.add_scalar(k, row[k], row["step"]) for k in row if k != "step"]


@contextmanager
def wandb_log(folder: Path, config: Config, rows: list[Numbers]) -> OpenLog:
    import wandb

    project = os.getenv("WANDB_PROJECT", "rlgames")
    try:  # by its group, a resumed run joins its earlier parts
        run = wandb.init(
            project=project, name=folder.name, group=config["id"], dir=folder, config=config
        )
    except wandb.Error as error:
        raise UserError(
            f"wandb did not start: {one_line(error)}. Run wandb login, or set WANDB_MODE=offline."
        ) from error
    with run:
        yield lambda row: run.log(row, step=int(row["step"]))


@contextmanager
def notebook_log(folder: Path, config: Config, rows: list[Numbers]) -> OpenLog:
    """Shows the curves anew after each evaluation and every 20 seconds, in one place."""
    from IPython import display, get_ipython

    if not get_ipython():
        warn("--log notebook has no effect outside a notebook.")
        yield lambda row: None
        return
    place = display.display(display.Pretty("The curves will appear here."), display_id=True)

    def redraw() -> None:
        draw_curves(folder / "curves.png", config, rows)
        place.update(display.Image((folder / "curves.png").read_bytes()))

    def log(row: Numbers) -> None:
        if "eval_score" in row or row["seconds"] // 20 > rows[-2:][0]["seconds"] // 20:
            redraw()

    try:
        yield log
    finally:
        redraw()


LOGS.update(tensorboard=tensorboard_log, wandb=wandb_log, notebook=notebook_log)


# == The learner ==================================================================================
#
# A run is four parts with one job each. The Learner runs the agent's loop, Metrics sums up its
# reports, the Judge evaluates and keeps the best policy, and Checkpoints saves the other three.
# Then `learn` calls them in turn, and `train` is what a user calls.


class Diverged(UserError):
    """The weights can no longer be trusted, so they must not be saved."""


def check_finite(step: int, numbers: Iterable) -> None:
    if not all(torch.as_tensor(number).isfinite().all() for number in numbers):
        raise Diverged(
            f"the loss became NaN or infinite by step {step:,}. The last good checkpoint is kept. "
            "Start again with a lower --lr, or with smaller rewards."
        )


def pick_device(name: str, small: bool) -> torch.device:
    if name == "auto" and small:  # handing work to a GPU takes longer than a small network's sums
        return torch.device("cpu")
    found = ["cpu"]
    if torch.backends.mps.is_available():
        found.append("mps")
    if torch.cuda.is_available():
        found += [f"cuda:{i}" for i in range(torch.cuda.device_count())] + ["cuda"]
    if name not in ("auto", *found):
        raise UserError(f"torch finds no device {name} here. Use --device {' or '.join(found)}.")
    return torch.device(found[-1] if name == "auto" else name)


def check_sharing(agent: str, network: nn.Module, device: torch.device) -> None:
    if any("running_mean" in key for key in network.state_dict()):
        raise UserError(f"{agent}'s workers cannot share BatchNorm's means. Use LayerNorm.")
    if device.type != "cpu":
        warn(f"{agent} shares its weights in main memory, so it uses the CPU.")


@contextmanager
def starting_workers() -> Iterator[None]:
    """Spare the user two surprises of new processes.

    Each would run the user's script again, unless it is hidden. And each would die noisily of a
    Ctrl-C that comes before it is ready to ignore one, unless it is born with the signal blocked.
    """
    with ExitStack() as stack:
        stack.callback(sys.modules.update, __main__=sys.modules["__main__"])
        sys.modules["__main__"] = types.ModuleType("__main__")
        if sys.platform != "win32":
            resource_tracker.ensure_running()  # or its start would lift the block
            before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
        yield


class Learner:
    """An agent in training: its state, its games, and a copy of its policy that holds still."""

    def __init__(self, config: Config, make: Maker, network: nn.Module) -> None:
        self.config = config
        self.make = make
        self.agent = AGENTS[config["algo"]]
        self.game = make(draws=config["render"])  # a copy that the agent never plays
        self.kind = kind_of(self.game)
        self.light = count_weights(network) < LIGHT
        dense = not any(isinstance(layer, nn.Conv2d) for layer in network.modules())
        self.small = self.light and dense
        # A lone game in real time leaves the learner time enough between its steps.
        busy = self.kind.slow and (total_copies(config) > 1 or not self.kind.real_time)
        self.background = busy and self.agent.learns_meanwhile
        if config.get("one_instance"):  # this process's instance is the one above
            self.background = not self.agent.workers(config)

        # In real time, the wait for a GPU's answer would also delay every action.
        device = pick_device(config["device"], self.small or (dense and self.kind.real_time))
        if self.agent.shares_weights:
            check_sharing(config["algo"].upper(), network, device)
            device = torch.device("cpu")
        config["device_used"] = str(device)
        # To work ahead does not pay for a heavy network, which shares each sum among the cores.
        # A user's own layers may draw random numbers or keep statistics, and so race the thread.
        suits = device.type == "cpu" and self.light and not (dense or config["own_network"])
        emulated = self.kind.slow and not self.kind.real_time
        self.foreseen = self.agent.bootstraps_from(config) if suits and emulated else []
        network.to(device).train()
        if device.type != "cpu":  # pixel_encoder's order can be 30 times slower on MPS
            network.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
        self.policy = Policy(copy_of(network), config)
        self.player = "target" if config.get("target_acts") else "network"  # which it is a copy of
        self.optimiser = Adam(network.parameters(), config["lr"], config["weight_decay"])
        self.state = self.agent.state(config, network, self.optimiser, self.game.observation_space)

    def reports(self) -> Reports:
        """The agent's reports. Its games start anew whenever the rewards get a new unit."""
        while True:
            with closing(self.loop()) as reports:
                for scores, stats in reports:
                    yield scores, stats
                    if scores and self.change_unit(max(getattr(s, "peak", 0) for s in scores)):
                        break
                else:
                    return

    def change_unit(self, peak: float) -> bool:
        """Good play may find the first reward, or one that dwarfs those of random play."""
        unit = self.config.get("reward_unit")
        if unit is None or peak <= (100 if unit else 0) or self.kind.real_time:
            return False
        self.config["reward_unit"] = (unit or 1) * peak / 10
        if hasattr(self.state, "replay"):
            self.state.replay.reward *= 10 / peak
        return True

    def loop(self) -> Reports:
        """The agent's loop, on copies that play in turn, in threads or in a worker."""
        workers = self.agent.workers(self.config)
        threaded = self.kind.real_time or (self.kind.threaded and not workers)
        make = partial(self.make, reward_unit=self.config.get("reward_unit"))
        game = partial(training_game, make, self.agent.has_heads)
        make_games: MakeGames = partial(Threaded if threaded else side_by_side, game)
        if self.background:
            make_games = partial(Background, make_games)
        config: object = part_of(self.config, self.agent.config)
        with self.foresight(), closing(self.agent.loop(config, self.state, make_games)) as reports:
            with starting_workers() if workers or self.background else nullcontext():
                first = next(reports)
            yield first
            yield from reports

    def foresight(self) -> AbstractContextManager:
        if not self.foreseen:
            return nullcontext()
        networks = [getattr(self.state, name) for name in self.foreseen]
        return closing(Foresight(self.state.replay, networks, self.optimiser))

    def threads(self) -> int:
        if self.small or self.kind.real_time:
            return 1
        if self.foreseen:  # the thread that works ahead gets as many again
            return max(1, torch.get_num_threads() // 2)
        players = self.agent.workers(self.config) + self.background
        spared = players if self.light else 0  # a heavy network makes better use of their cores
        return max(1, torch.get_num_threads() - spared)

    def freeze(self) -> Config:
        """Copy the player's weights to the policy, and return what `load` needs."""
        self.policy.network.load_state_dict(getattr(self.state, self.player).state_dict())
        weights = self.policy.network.state_dict()
        check_finite(self.state.steps, [*weights.values(), *self.state.network.parameters()])
        return {"config": self.config, "weights": weights}

    def state_dict(self) -> Config:
        saved = {}
        for name, part in vars(self.state).items():
            if hasattr(part, "state_dict"):
                part = part.state_dict()
            saved[name] = part.item() if isinstance(part, np.generic) else part
        return saved | {self.player: self.freeze()["weights"]}  # workers may change the original

    def load_state_dict(self, saved: Config) -> None:
        for name, part in vars(self.state).items():
            if hasattr(part, "load_state_dict"):
                part.load_state_dict(saved[name])
            else:
                setattr(self.state, name, saved[name])


# == Metrics ======================================================================================
#
# An agent reports thousands of times a second. A row of metrics.csv holds the means since the last.


class Metrics:
    def __init__(self, learner: Learner) -> None:
        self.state = learner.state
        self.optimiser = learner.optimiser
        self.memory = max(20, 10 * total_copies(learner.config))
        self.latest: list[Numbers] = []  # so many training episodes: their scores and details
        self.stats: dict[str, list] = {}  # the other numbers that were reported since the last row
        self.rows: list[Numbers] = []
        self.logs: list[Callable] = []
        self.next_row = 0
        self.seconds = 0.0  # of training, over all commands, up to...
        self.clock = time.perf_counter()  # ...this moment

    def note(self, scores: list[float], stats: Config) -> None:
        for score in scores:
            self.latest.append({"score": float(score), **getattr(score, "details", {})})
            del self.latest[: -self.memory]
        for name, value in stats.items():
            self.stats.setdefault(name, []).append(value)

    def check(self) -> None:
        check_finite(self.state.steps, [sum(map(float, self.stats.get("loss", [])))])

    def add_row(self, evaluation: Numbers) -> None:
        self.check()
        self.seconds += time.perf_counter() - self.clock
        self.clock = time.perf_counter()
        played = means_of(self.latest[-20:]) if self.latest else {}
        means = {name: sum(map(float, values)) / len(values) for name, values in self.stats.items()}
        if "loss" in means:
            means["lr"] = self.optimiser.group["lr"]
        numbers = {"seconds": self.seconds} | played | evaluation | means
        row = {k: float(f"{v:.7g}") for k, v in numbers.items() if not math.isnan(v)}
        self.rows.append({"step": self.state.steps} | row)
        self.stats = {}
        self.next_row = self.state.steps + max(250, self.state.steps // 100)
        for log in self.logs:
            log(self.rows[-1])

    def state_dict(self) -> Config:
        return {"rows": self.rows, "latest": self.latest, "seconds": self.seconds}

    def load_state_dict(self, saved: Config) -> None:
        self.rows = saved["rows"]
        self.latest = saved["latest"]
        self.seconds = saved["seconds"]


# == Keeping time =================================================================================
#
# Waits are counted in decisions, so that a seed repeats on any computer. But in a slow game a few
# episodes may take minutes, so there the clock gives evaluation a quarter of the time. And in any
# game, --minutes holds for the whole command. Our clock is perf_counter, since time.monotonic ticks
# only 64 times a second on Windows before Python 3.13.


class Clock:
    LEAST = 5  # seconds that evaluation may always have
    SLOW = 0.0005  # seconds for a step of random play, above which a game is slow

    def __init__(self, minutes: float | None) -> None:
        self.began = time.perf_counter()
        self.budget = 60 * (minutes or math.inf)
        self.judging = 0.0  # the seconds that evaluation has had
        self.episode = 0.0  # those that an episode took, lately
        self.slow_game = False

    def elapsed(self) -> float:
        return time.perf_counter() - self.began

    def credit(self) -> float:
        """The seconds that evaluation is owed, and will have earned by the time they are over."""
        return max(self.LEAST, (self.elapsed() - self.judging) / 3) - self.judging

    def deadline(self, share: float) -> float:
        """For a job that begins now. It may take a share of our grace: a tenth, or ten seconds."""
        end = self.began + self.budget + share * max(10, self.budget / 10)
        return max(end, time.perf_counter() + 1.5)

    def state_dict(self) -> Config:
        return {"episode": self.episode, "slow_game": self.slow_game}

    def load_state_dict(self, saved: Config) -> None:
        self.episode = float(saved["episode"])
        self.slow_game = bool(saved["slow_game"])


# == Judging ======================================================================================
#
# Now and then the policy is evaluated, and becomes best.pt if the game's kind ranks it no lower.
# Of many quick looks some are bound to be lucky, so one that reaches the goal only earns a longer
# test on fresh episodes. To solve the game, that test must clear the goal by three standard errors.


class Judge:
    def __init__(self, folder: Path, learner: Learner, metrics: Metrics, clock: Clock) -> None:
        self.folder = folder
        self.clock = clock
        self.deadline = math.inf  # of the evaluation that is under way
        self.learner = learner
        self.metrics = metrics
        self.config = learner.config
        self.kind = learner.kind
        self.games = [learner.game]
        self.window = open_window(learner.policy, learner.game) if self.config["render"] else None
        self.best: Config = {"score": -math.inf, "episodes": 0}  # the result of best.pt
        self.solved = False
        self.pace = self.kind.eval_every or learner.agent.eval_every
        if self.kind.real_time:
            self.pace *= total_copies(self.config)
        self.plan(self.pace)

    def plan(self, wait: int) -> None:
        self.next_evaluation = self.learner.state.steps + (self.config["eval_every"] or wait)

    def credit(self) -> float:
        """Unlimited where decisions alone set the pace, as they do in quick games and emulators."""
        paced = self.config["eval_every"] or self.kind.slow or not self.clock.slow_game
        return math.inf if paced else self.clock.credit()

    def affords(self, count: int) -> bool:
        return count * self.clock.episode <= self.credit()

    def due(self) -> bool:
        waited = self.learner.state.steps >= self.next_evaluation
        return waited and self.affords(self.kind.quick_look[0])

    def last_look(self) -> int:
        """The episodes that there is time for at the run's end."""
        seconds = self.clock.budget / 10 if self.kind.slow else self.credit()
        count = max(seconds, Clock.LEAST) / (self.clock.episode + 1e-9)
        return int(min(count, self.kind.quick_look[0])) * (not self.kind.real_time)

    def reserve(self) -> float:
        """The seconds that the last look will take."""
        return self.last_look() * self.clock.episode

    def keep(self, result: Config, policy: Config) -> None:
        self.metrics.check()
        best = result | {"step": self.learner.state.steps}
        write_checkpoint(self.folder / "best.pt", policy | {"best": best})
        self.best = best

    def keep_unjudged(self) -> None:
        """Until some policy has been judged, the latest is the best."""
        if not self.best["episodes"]:
            self.keep(self.best, self.learner.freeze())

    def beats_best(self, result: Numbers) -> bool:
        return not self.best["episodes"] or self.kind.rank(result) >= self.kind.rank(self.best)

    def tick(self, _: int) -> None:
        if time.perf_counter() > self.deadline:
            raise OutOfTime

    def play(self, count: int, steps: int) -> list[Episode]:
        """A slow game gains nothing from batches, and one by one we can stop at any episode."""
        one_by_one = self.clock.episode > 0.5 and not self.kind.slow
        width = 1 if one_by_one or self.config.get("one_instance") else count
        self.games += [self.learner.make() for _ in range(width - len(self.games))]
        began = time.perf_counter()
        until = began + self.credit()
        policy = self.learner.policy
        episodes = evaluate(policy, self.games[:width], count, steps, self.tick, until)
        self.clock.judging += time.perf_counter() - began
        self.clock.episode = (time.perf_counter() - began) / max(1, len(episodes))
        return episodes

    def examine(self, quick: list[Episode]) -> list[Episode]:
        """The episodes that count, after this quick look. Decides if the game is solved."""
        goal = self.config["stop_at"]
        episodes = quick
        if mean_score(quick) < goal and self.affords(10):
            episodes = self.kind.second_look(quick, self.best, self.play) or quick
        if mean_score(episodes) >= goal:
            test = self.play(*self.kind.long_test)
            if len(test) < self.kind.long_test[0]:  # time ran out
                return episodes + test
            episodes = test if self.kind.slow else self.make_sure(test, goal)
            self.solved = mean_score(episodes, -3) >= goal
        return episodes

    def make_sure(self, episodes: list[Episode], goal: float) -> list[Episode]:
        """A long test, and more episodes where they may change the verdict."""
        for _ in range(3):  # four times as many halve the standard error
            if mean_score(episodes, -3) < goal <= mean_score(episodes, -1.5):
                episodes += self.play(*self.kind.long_test)
        if self.learner.policy.draws and mean_score(episodes, -3) >= goal:
            episodes += self.play(80, 0)  # a policy that draws its actions has rare bad days
        return episodes

    def evaluate(self, last: bool = False) -> Numbers:
        """Judge the policy and plan the next time. Returns its columns of metrics.csv."""
        steps = self.learner.state.steps
        policy = self.learner.freeze()  # workers may change the original while we judge
        self.deadline = self.clock.deadline(0.25)
        count, least_steps = self.kind.quick_look
        seed = mixed(f"{self.config['seed']} {steps}")
        with seeded(seed):  # so that judging changes nothing that is learned
            count = self.last_look() if last else count
            if not (count and (quick := self.play(count, least_steps))):
                warn_once("There was no time to evaluate the last policy: its episodes are slow.")
                return {}
            episodes = self.examine(quick)
            if self.window:
                show(self.learner.policy, self.window, fresh_seed())
        result = result_of(episodes)
        if self.beats_best(result):
            top = max(
                episodes, key=lambda e: self.kind.rank(result | e.details | {"score": e.score})
            )
            self.keep(result | {"episode": dataclasses.asdict(top)}, policy)
        if self.kind.slow:
            self.plan(max(self.pace, 4 * sum(episode.length for episode in quick)))
        else:
            cost = sum(episode.length for episode in episodes) // 4
            self.plan(max(self.pace, cost, min(steps // 4, 10 * self.pace)))
        returns = means_of([{"value": e.value, "real_return": e.real_return} for e in episodes])
        return {f"eval_{name}": result[name] for name in self.kind.measures()} | returns

    def close(self) -> None:
        for game in self.window or self.games[0], *self.games[1:]:
            game.close()


class RealTimeJudge(Judge):
    """Such a game has no time to spare for evaluation, so the latest training episodes stand in."""

    def evaluate(self, last: bool = False) -> Numbers:
        self.plan(self.pace)
        enough = 10 * total_copies(self.config)
        if not (latest := self.metrics.latest[-enough:]):
            return {}
        result = means_of(latest) | {"episodes": len(latest)}
        more = len(latest) - self.best["episodes"]  # a mean of more episodes counts first
        if more > 0 or (more == 0 and self.beats_best(result)):
            self.keep(result, self.learner.freeze())
        self.solved = len(latest) == enough and result["score"] >= self.config["stop_at"]
        return {"eval_score": result["score"]}


# == Checkpoints ==================================================================================
#
# last.pt holds all that a resumed run needs. Each part of the run says what that is for itself.

SAVE_SPACING = 30  # the time between saves, in multiples of how long one takes


class Checkpoints:
    def __init__(self, folder: Path, learner: Learner, metrics: Metrics, judge: Judge) -> None:
        self.folder = folder
        self.learner = learner
        self.metrics = metrics
        self.judge = judge
        self.next_save = time.perf_counter() + 5

    def begin(self) -> None:
        """Make the folder a whole run before the first step."""
        write_config(self.folder, self.learner.config)
        if (self.folder / "last.pt").exists():
            self.judge.keep_unjudged()
            write_metrics(self.folder, self.metrics.rows)  # without any from after the checkpoint
        else:
            self.save()

    def save(self) -> None:
        began = time.perf_counter()
        self.metrics.check()
        state = self.learner.state_dict()
        saved = {
            "config": self.learner.config,
            "weights": state[self.learner.player],
            "state": state,
            "progress": self.metrics.state_dict() | {"next_evaluation": self.judge.next_evaluation},
            "random": torch.get_rng_state(),
            "clock": self.judge.clock.state_dict(),
        }
        write_checkpoint(self.folder / "last.pt", saved)
        write_config(self.folder, self.learner.config)  # the rewards' unit may have changed
        self.judge.keep_unjudged()
        write_metrics(self.folder, self.metrics.rows)
        if self.metrics.rows:
            draw_curves(self.folder / "curves.png", self.learner.config, self.metrics.rows)
            self.next_save = began + max(20, SAVE_SPACING * (time.perf_counter() - began))

    def restore(self) -> None:
        began = time.perf_counter()
        with reading(self.folder / "last.pt"):
            saved = read_checkpoint(self.folder / "last.pt", self.learner.config["id"])
            self.learner.load_state_dict(saved["state"])
            self.metrics.load_state_dict(saved["progress"])
            self.judge.next_evaluation = saved["progress"]["next_evaluation"]
            torch.set_rng_state(saved["random"])
            if "clock" in saved:
                self.judge.clock.load_state_dict(saved["clock"])
            if "reward_unit" in saved["config"]:  # that of this very replay
                self.learner.config["reward_unit"] = saved["config"]["reward_unit"]
        if saved["config"]["eval_every"] != self.learner.config["eval_every"]:
            self.judge.plan(0)
        self.next_save += SAVE_SPACING * (time.perf_counter() - began)

    def snapshot(self, before: int) -> None:
        """Keep the policy, if a multiple of --snapshot-every has passed since that step."""
        every = self.learner.config["snapshot_every"]
        if every and (step := self.learner.state.steps // every * every) > before:
            self.metrics.check()
            write_checkpoint(self.folder / "snapshots" / f"{step}.pt", self.learner.freeze())


class Run(NamedTuple):
    folder: Path
    learner: Learner
    metrics: Metrics
    judge: Judge
    checkpoints: Checkpoints


def run_in(folder: Path, learner: Learner, clock: Clock) -> Run:
    metrics = Metrics(learner)
    judge = (RealTimeJudge if learner.kind.real_time else Judge)(folder, learner, metrics, clock)
    return Run(folder, learner, metrics, judge, Checkpoints(folder, learner, metrics, judge))


def step_budget(config: Config, kind: Kind) -> float:
    if config["steps"] or config["minutes"]:
        return config["steps"] or math.inf
    return kind.steps or AGENTS[config["algo"]].steps


# == Telling the user =============================================================================
#
# A bar while the run goes on. At its end, the result, the best episode, and what to type next.


Progress = Callable[[float, str], None]  # is told the share of the budget spent, and any news


@contextmanager
def progress_bar(heading: str) -> Iterator[Progress]:
    warn(heading)
    layout = "{percentage:3.0f}%|{bar}| {elapsed}, at most {remaining} left{postfix}"
    pause = 0.2 if sys.stderr.isatty() else 2
    with tqdm(total=1, bar_format=layout, mininterval=pause, miniters=0) as bar:

        def show(spent: float, news: str) -> None:
            if not bar.n:  # a resumed run has not come this far in no time
                bar.n = bar.last_print_n = bar.initial = min(spent, 1)
            if news:
                bar.set_postfix_str(news, refresh=False)
            bar.update(min(spent, 1) - bar.n)

        yield show


def heading(config: Config, folder: Path) -> str:
    inputs = "x".join(map(str, config["spaces"]["observation"])) + " inputs"
    if "packed" in config["spaces"]:
        packed = Layout(**config["spaces"]["packed"])
        inputs = "x".join(map(str, packed.stacked(config["stack"])))
        inputs += f" + {config['stack'] * packed.numbers} inputs" if packed.numbers else " inputs"
        inputs += ", an action mask" if packed.mask else ""
    game = f"{config['env']} ({config['kind']}, {inputs})"
    device = config.get("device_used", config["device"])
    return f"Training {config['algo']} on {game}, on device {device}, in {folder}"


def status(run: Run, speed: float) -> str:
    row = run.metrics.rows[-1]
    text = f"step {row['step']:,}"
    if "score" in row:
        text += f", score {row['score']:.4g}{run.learner.kind.remark(row)}"
    if run.judge.best["episodes"]:
        text += f", best {run.judge.best['score']:.4g}"
    return f"{text}, {speed:,.0f} steps/s"


def as_command(*words: str | Path) -> str:
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    return join([word.as_posix() if isinstance(word, Path) else word for word in words])


def command(*words: str | Path) -> str:
    """A command line, the way that this user starts the program."""
    as_script = Path(sys.argv[0]).name == Path(__file__).name
    program = ["python", sys.argv[0]] if as_script else ["rlgames"]
    return as_command(*program, *words)


def next_steps(run: Run, env: Game | None, finished: bool) -> str:
    """What to type next."""
    config = run.learner.config
    steps = run.learner.state.steps
    budget = step_budget(config, run.learner.kind)
    more: Config = {"stop_at": "inf"} if run.judge.solved else {}
    if (finished and config["steps"]) or steps >= budget:
        more["steps"] = max(2 * steps, int(budget))
    in_script = type(run.learner.game.unwrapped).__module__ == "__main__"
    trusted = is_trusted(config)
    if callable(env) or in_script or config["own_network"]:  # a command line cannot name these
        network = ", network=..." * config["own_network"]
        again = ", env=..." * (not trusted) + network
        again += "".join(f", {name}={value!r}" for name, value in more.items())
        return (
            f"  play:     rlgames.load({run.folder.as_posix()!r}{network})\n"
            f"  train on: rlgames.train(resume={run.folder.as_posix()!r}{again})"
        )
    game = [] if trusted else ["--env", config["env"]]
    flags = [word for name, value in more.items() for word in (flag(name), str(value))]
    lines = [
        f"  watch:    {command('watch', run.folder, *game)}",
        f"  score:    {command('eval', run.folder, *game)}",
        f"  train on: {command('train', '--resume', run.folder, *flags, *game)}",
    ]
    draws = run.learner.game.render_mode == "rgb_array" or can_draw(run.learner.game)
    return "\n".join(lines if draws else lines[1:])


def keep_best_episode(run: Run, game: gym.Env) -> list[Path]:
    """Play the best policy's best episode again, and return the files that now hold it."""
    policy = run.learner.policy
    policy.network.load_state_dict(read_policy(run.folder)["weights"])
    best = run.judge.best.get("episode", {"length": 1, "seed": 0, "score": -math.inf})
    files = [run.folder / "best_episode.npz"]
    clock = run.judge.clock
    until = clock.deadline(0.5)
    if not run.learner.kind.slow:
        until = min(until, time.perf_counter() + max(Clock.LEAST, clock.elapsed() / 10))
    episode = None
    if game.render_mode == "rgb_array":
        try:
            film = Film(game, policy, 80 if run.learner.small else 800, best["length"])
            episode = transcript(policy, film, best["seed"], until)
            film.save(run.folder / "best.gif")
            files.insert(0, run.folder / "best.gif")
        except Exception as error:  # a game that cannot draw has still been learned
            warn(f"No recording: {one_line(error)}.")
            if run.learner.kind.real_time:  # it was stopped or has gone, so leave it alone
                return []
    episode = episode or transcript(policy, game, best["seed"], until)
    with replacing(files[-1]) as file:
        np.savez_compressed(file, **episode)  # type: ignore[arg-type]
    if (kept := len(episode["observations"])) < len(episode["actions"]):
        warn(f"{files[-1]} has room for the first {kept:,} observations only.")
    score = head_start(game) + math.fsum(episode["rewards"])
    if len(episode["actions"]) != best["length"] and time.perf_counter() > until:
        warn(f"There was time to keep only {len(episode['actions']):,} steps of an episode.")
    elif score < best["score"] and not math.isclose(score, best["score"], rel_tol=1e-3):
        cause = "A game repeats only if it draws from self.np_random."
        if policy.box:
            cause += " With continuous actions, even a rounding error can change an episode."
        told = f"The best episode scored {best['score']:.5g}, but its seed now gave {score:.5g}."
        warn(f"{told} {cause}")
    return files


def best_in_words(run: Run) -> str:
    best = run.judge.best
    if not best["episodes"]:
        return "best.pt is the latest policy, not yet evaluated."
    text = f"The best policy scored {best['score']:.5g} over {best['episodes']} episodes"
    text += run.learner.kind.remark(best)
    if (baseline := run.learner.config["random_score"]) is not None:
        text += f"; random play scores {baseline:.4g}"
    return text + "."


def tell_result(run: Run, env: Game | None) -> None:
    with run.learner.make(draws=True) as game:
        files = run.folder / "curves.png", *keep_best_episode(run, game)
    say(
        f"{'Solved' if run.judge.solved else 'Budget spent'} after {run.learner.state.steps:,} "
        f"decisions and {run.metrics.seconds:.1f} s. {best_in_words(run)}\n"
        f"  look at:  {', '.join(map(str, files))}\n{next_steps(run, env, True)}"
    )


def tell_stop(run: Run, env: Game | None) -> None:
    say(
        f"Stopped and saved at step {run.learner.state.steps:,}. {best_in_words(run)}\n"
        f"{next_steps(run, env, False)}"
    )


# == Signals ======================================================================================
#
# A signal can come at any instant. We note it, and stop when the run is whole. Besides Ctrl-C and
# SIGTERM, there is SIGHUP from a closed terminal, and on Windows SIGBREAK from Ctrl-Break.

ENDINGS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP", "SIGBREAK")]


class Terminated(SystemExit):
    """Our own exit after one of the ENDINGS, as opposed to a game's call of sys.exit."""


def exit_for(number: int, _: object = None) -> NoReturn:
    raise KeyboardInterrupt if number == signal.SIGINT else Terminated(128 + number)


@cache  # which also keeps the handler alive
def outlast_console() -> object:
    """When its console closes, Windows ends a process as soon as its handler returns."""
    if sys.platform != "win32":
        return None

    @ctypes.WINFUNCTYPE(ctypes.c_int, ctypes.c_uint)
    def handler(event: int) -> bool:
        if event not in (signal.CTRL_C_EVENT, signal.CTRL_BREAK_EVENT):
            signal.raise_signal(signal.SIGBREAK)
            time.sleep(5)  # all that Windows allows. Meanwhile the main thread saves.
        return False

    ctypes.windll.kernel32.SetConsoleCtrlHandler(handler, True)
    return handler


def catch(stack: ExitStack, numbers: Iterable[int], handler: Callable) -> None:
    if threading.current_thread() is threading.main_thread():  # no other thread gets signals
        outlast_console()
        for number in numbers:
            stack.callback(signal.signal, number, signal.signal(number, handler))


def signal_again(number: int) -> None:
    if sys.platform == "win32":  # where os.kill really kills, and only SIGINT ends a sleep
        signal.raise_signal(signal.SIGINT)
    else:
        os.kill(os.getpid(), number)


class Signals:
    GRACE = 3  # seconds until we repeat a signal, since a scheduler or a closed terminal will not

    def __init__(self, stack: ExitStack) -> None:
        self.caught: list[int] = []
        self.limit = math.inf
        self.repeat: threading.Timer | None = None
        # SIGHUP stays off where nohup has switched it off.
        heard = [n for n in ENDINGS if n.name != "SIGHUP" or signal.getsignal(n) != signal.SIG_IGN]
        catch(stack, [signal.SIGINT, *heard], self.note)

    def note(self, number: int, _: object) -> None:
        self.caught.append(number)
        if len(self.caught) > self.limit:
            raise KeyboardInterrupt
        if number != signal.SIGINT and self.limit < math.inf:
            self.repeat = threading.Timer(self.GRACE, signal_again, [number])
            self.repeat.start()

    @contextmanager
    def patience(self, limit: int) -> Iterator[None]:
        """In here, wait through only so many signals. A second one frees us from a hung game."""
        self.limit = limit
        try:
            if self.caught:
                raise KeyboardInterrupt
            yield
        finally:
            self.limit = math.inf
            if self.repeat:
                self.repeat.cancel()


# == The run's loop ===============================================================================
#
# An agent's loop knows nothing of files or scores to reach. It only yields. So one loop can draw
# reports from any agent, and between them evaluate, log and save.


def learn(run: Run, signals: Signals, progress: Progress) -> None:
    """Go on until the game is solved, a budget is spent or a signal comes."""
    _, learner, metrics, judge, checkpoints = run
    state = learner.state
    most_steps = step_budget(learner.config, learner.kind)
    clock = judge.clock
    first_step = state.steps
    spent = state.steps / most_steps
    with closing(learner.reports()) as reports:
        metrics.clock = began = time.perf_counter()
        while spent < 1 and not judge.solved:
            before = state.steps
            with signals.patience(1):
                metrics.note(*next(reports))
            if state.steps == before:
                continue  # so that a hung worker cannot pass for a spent budget
            checkpoints.snapshot(before)

            spent = max(state.steps / most_steps, clock.elapsed() / clock.budget)
            last = spent >= 1 or clock.budget - clock.elapsed() < judge.reserve()
            due = last or judge.due()
            if due or state.steps >= metrics.next_row:
                with signals.patience(0):  # an evaluation can be dropped at any point
                    evaluation = judge.evaluate(last) if due else {}
                metrics.add_row(evaluation)
                speed = (state.steps - first_step) / max(time.perf_counter() - began, 1e-3)
                progress(spent, status(run, speed))
            else:
                progress(spent, "")

            if spent < 1 and not judge.solved and time.perf_counter() >= checkpoints.next_save:
                checkpoints.save()
            if due and clock.elapsed() + judge.reserve() > 0.98 * clock.budget:
                break  # too little is left to be worth another evaluation


def learn_and_save(run: Run, env: Game | None, display: Callable) -> None:
    """However learning ends, save first."""
    _, learner, metrics, _, checkpoints = run
    with ExitStack() as stack:
        for name in learner.config["log"]:
            log = LOGS[name](run.folder, learner.config, metrics.rows)
            metrics.logs.append(stack.enter_context(log))
        signals = Signals(stack)
        checkpoints.begin()
        try:
            with display(heading(learner.config, run.folder)) as progress:
                learn(run, signals, progress)
            if "finished" in learner.config:  # it is one of several seeds
                learner.config["finished"] = True
        except Diverged:
            raise
        except KeyboardInterrupt:  # ours after a signal, or a game's way to stop us
            signals.caught.append(signal.SIGINT)
        except BaseException as error:
            if not signals.caught:  # or it is the same signal that has ended a worker
                checkpoints.save()
                if not isinstance(error, UserError):
                    tell_stop(run, env)
                raise
        if metrics.stats:
            metrics.add_row({})
        checkpoints.save()
        if signals.caught:
            tell_stop(run, env)
            exit_for(signals.caught[0])


# == Looking a game over ==========================================================================
#
# Before a run, we try the game: whether it can be played, what it offers, and if its goal holds.


def old_habit(raw: gym.Env) -> str:
    """How the game keeps to the old gym's rules, if it does. A wrapper may choke on just that."""
    for layer in layers_of(raw):
        if not inspect.signature(layer.reset).parameters:
            return "its reset takes no seed"
        with suppress(Exception):
            first = layer.reset(seed=0)
            if not (isinstance(first, tuple) and len(first) == 2):
                return "its reset returns no info"
            return "its step returns four values" * (
                len(layer.step(layer.action_space.sample())) == 4
            )
    return ""


def first_steps(game: gym.Env, seed: int) -> tuple[dict, bool]:
    """The `info` of a reset and of a step, in one, and whether a mask has come by then."""
    tidy = next(layer for layer in layers_of(game) if isinstance(layer, Tidy))
    try:
        obs, first = game.reset(seed=seed)
        masked = mask_of(tidy) is not None
        *_, terminated, _, second = game.step(random_action(game, obs))
    except Exception as error:
        if habit := old_habit(tidy.env.env if isinstance(tidy.env, Parts) else tidy.env):
            raise UserError(
                f"cannot play {tidy.name}: {habit}, as in the old gym. Gymnasium's "
                "reset(seed=...) returns (obs, info), and its step returns five values."
            ) from error
        raise
    return second | first, masked or (not terminated and mask_of(tidy) is not None)


class Findings(NamedTuple):
    game: gym.Env  # a closed copy
    idle: dict[str, str]  # the settings that can have no effect in it
    masks: bool = False
    one_instance: bool = False  # a process can hold no more


def look_over(source: Source, given: Config) -> Findings:
    """Refuse a game that cannot be played."""
    one_instance = False
    unmasked: Config = given | {"masks": False}  # which spares it a reset
    with closing(prepare(source, **given)) as game, ExitStack() as stack:
        try:
            twin = stack.enter_context(prepare(source, **unmasked))
        except Exception as error:
            reason = one_line(error.__cause__ or error)
            warn(f"A second copy of the game failed ({reason}), so each gets its own process.")
            one_instance = True
        if not one_instance and game.unwrapped is twin.unwrapped:
            raise UserError(f"{source.name} returns one game every time. Make a new one in it.")
        idle = kind_of(game).idle_settings(game)
        if kind_of(game).real_time:  # which is slow to start
            return Findings(game, idle)
        if game.render_mode == "human":
            warn(
                'The game is in render mode "human", which slows it down. Make it without that, '
                "or try --env-arg render_mode=rgb_array."
            )
        game.action_space.seed(0)
        info, masks = first_steps(game, given.get("seed", 0))
    if not info.get("lives"):
        idle |= dict.fromkeys(("life_ends", "life_reward"), 'in a game with no info["lives"]')
    if given.get("masks") and not masks:
        idle["masks"] = "unless the game offers a mask"
    return Findings(game, idle, masks, one_instance)


def overhear_rewards(game: gym.Env) -> list[float]:
    """A list that gets each reward as the innermost game pays it, before any wrapper."""
    rewards: list[float] = []

    def note(reward: SupportsFloat) -> SupportsFloat:
        rewards.append(np.asarray(reward).item())
        return reward

    if game.unwrapped.spec:  # or it has no goal to doubt
        innermost = cast(gym.Wrapper, layers_of(game)[-2])
        innermost.env = gym.wrappers.TransformReward(innermost.env, note)
    return rewards


def own_goal(game: gym.Env, rewritten: bool, baseline: RandomPlay) -> tuple[float | None, str]:
    """The game's registered threshold, or else why that says nothing about the game as it is."""
    threshold = getattr(game.unwrapped.spec, "reward_threshold", None)
    if threshold is None:
        return None, ""
    if rewritten or (baseline.score is not None and baseline.score >= threshold):
        reason = "a wrapper changes its rewards" if rewritten else "random play reaches that"
        return None, f"The game's goal is {threshold:g}, but {reason}. For a goal, give --stop-at."
    return float(threshold), ""


def try_out(game: gym.Env, config: Config, clock: Clock) -> RandomPlay:
    """Play at random. Put the score to beat, the rewards' unit and the goal into `config`."""
    rewritten = any(isinstance(layer, gym.RewardWrapper) for layer in layers_of(game))
    overheard = overhear_rewards(game)
    kind = kind_of(game)
    seconds = min(math.inf if kind.slow else 10, max(2, clock.budget / 10))
    baseline = random_play(game, math.inf if kind.real_time else seconds)
    clock.episode = baseline.seconds
    clock.slow_game = baseline.seconds / baseline.length > Clock.SLOW
    config["random_length"] = baseline.length
    config["random_score"] = baseline.score
    if "reward_unit" in config:
        config["reward_unit"] = baseline.reward_unit()
    if config.get("value_limit", 0) is None:  # the return of its largest reward at every step
        peak = max(map(abs, baseline.rewards)) / (config.get("reward_unit") or 1)
        peak = 1 if config["clip_rewards"] else max(1, peak * config["reward_scale"])
        config["value_limit"] = peak / max(1 - config["gamma"], 1 / EPISODE_CAP)
    rewritten = rewritten or not math.isclose(sum(overheard), sum(baseline.rewards))
    goal, doubt = own_goal(game, rewritten and not config["registered"], baseline)
    config.setdefault("goal", goal if config["stop_at"] in (None, math.inf) else config["stop_at"])
    if config["stop_at"] is None:
        config["stop_at"] = math.inf if goal is None else goal
        if doubt:
            warn(doubt)
    return baseline


# == Starting a run ===============================================================================
#
# All that can be checked is checked before anything is written.


def warn_of_idle(idle: dict[str, str], given: Config) -> None:
    for name in sorted(idle.keys() & given.keys()):
        warn(f"{flag(name)} has no effect {idle[name]}.")


def defaults_for(agent: Agent, game: gym.Env, given: Config) -> Config:
    kind = kind_of(game)
    continuous = agent.continuous if isinstance(game.action_space, Box) else {}
    defaults = continuous | kind.defaults | agent.defaults_for(kind) | kind.implied(game, given)
    for name, others in agent.overruled.items():
        if given.keys() & others.split():  # a default must not change what the user asked for
            defaults.pop(name, None)
    origin = read_policy(given["init_from"])["config"] if given.get("init_from") else {}
    if origin.get("kind") == kind.name:  # build the network alike, so that most layers fit
        alike = "encoder hidden dueling bins value_limit lstm separate soft_clip"
        alike += " crop resize grey stack show_action actions"
        defaults |= {name: origin[name] for name in alike.split() if name in origin}
    return defaults


def check_request(config: Config, game: gym.Env) -> None:
    kind = kind_of(game)
    if total_copies(config) > 1 and (reason := kind.why_single(game)):
        raise UserError(reason)
    if config["copies"] > 1 and config.get("one_instance"):
        raise UserError("this game allows one instance in a process. Use --copies 1.")
    if config["render"] and kind.real_time:
        raise UserError("--render would hold up a game that cannot wait. Use watch on the run.")
    if config["render"]:
        check_pictures(game, in_window=True)
    if config.get("warmup", 0) >= (budget := step_budget(config, kind)):
        raise UserError(
            f"--warmup {config['warmup']} leaves none of the {budget} steps for learning. "
            "Lower it, or raise --steps."
        )
    if "epochs" in config and (first := config["copies"] * config["rollout"]) > budget:
        warn(f"The first update comes after {first:,} steps. Raise --steps, or lower --rollout.")


def fit_in_memory(config: Config, given: Config, length: float) -> None:
    """Refuse what this computer cannot hold. Large episodes are taken fewer at a time."""
    size = 4 * math.prod(config["spaces"]["observation"])  # in bytes
    batch = max(config.get("batch_size", 0), total_copies(config) * config.get("rollout", 1))
    way_out = "Lower --hidden, --copies or --batch-size"
    if batch > config.get("batch_size", 0) and "rollout" in config:
        way_out = "Lower --hidden, --copies or --rollout"
    if AGENTS[config["algo"]].whole_episodes:
        room = max(2, int(1e9 / (size * length)))
        for name in ("copies", "batch_episodes"):
            if name not in given and config[name] > room:
                config[name] = room
                warn(f"This game's episodes are large, so {flag(name)} is {room}.")
        batch = length * max(config["copies"], config["batch_episodes"])
        way_out = "Lower --copies, --batch-episodes or --episode-cap, or use --algo ppo"
    needed = 4 * size * batch + 32 * check_size(config)  # with their copies and gradients
    if needed > (memory := psutil.virtual_memory().total):
        raise UserError(
            f"an update needs about {needed / 1e9:,.1f} GB, and this computer has "
            f"{memory / 1e9:.1f}. {way_out}."
        )


def untrained(config: Config, make: Maker, own: Encoder | None, clock: Clock) -> nn.Module:
    """The network that a run starts with. All that follows from here depends on the seed alone."""
    reseed(config["seed"])
    with closing(make()) as game:
        baseline = try_out(game, config, clock)
    network = build_network(config, own)
    for layer in network.modules():
        if isinstance(layer, Unpacking) and layer.layout.numbers:
            layer.rescale.load_state_dict(baseline.numbers_scale)
    if not own:
        first = next(layer for layer in network.modules() if isinstance(layer, Rescale))
        first.load_state_dict(baseline.scale)
    if config["init_from"]:
        inherit(network, read_policy(config["init_from"])["weights"], config["init_from"])
    return network


def new_learner(
    algo: str, env: Game, network: Encoder | None, given: Config, clock: Clock
) -> Learner:
    source = source_of(env)
    game_hash = game_code(source)  # before any play changes its variables
    split = {"split": not network}  # a user's own encoder gets a Dict as one vector
    found = look_over(source, split | given | {"draws": False})
    kind = kind_of(found.game)
    defaults = defaults_for(AGENTS[algo], found.game, given) | split | {"masks": found.masks}
    if found.one_instance:
        defaults["copies"] = 1
    settings = read_settings(algo, defaults | given)
    make = maker(source, kind, settings)
    with closing(make(draws=settings["render"])) as game:
        config = {
            "format": FORMAT,
            "id": uuid.uuid4().hex,
            "algo": algo,
            "env": source.name,
            "registered": source.registered,
            **settings,
            "own_network": bool(network),
            "kind": kind.name,
            "spaces": spaces_of(game),
            "one_instance": found.one_instance,
        }
        check_request(config, game)
        check_size(config)
    if "reward_scale" not in defaults | given and not config["clip_rewards"]:
        config["reward_unit"] = 0  # it is to be measured
    config["code"] = {"agent": agent_code(algo, network), "game": game_hash}
    if "value_limit" in config and "value_limit" not in defaults | given:
        config["value_limit"] = None  # it follows from random play
    built = untrained(config, make, network, clock)
    fit_in_memory(config, given, config["random_length"])
    config["versions"] = {"rlgames": __version__, "python": sys.version.split()[0]}
    config["versions"] |= {lib.__name__: str(lib.__version__) for lib in (torch, gym, np)}
    learner = Learner(config, make, built)
    warn_of_idle(found.idle, given)
    return learner


def resumed_config(stored: Config, env: Game | None, given: Config) -> Config:
    if given.keys() & {"steps", "minutes"}:  # a new budget takes the place of the whole old one
        given = {"steps": None, "minutes": None} | given
    for name, value in sorted(given.items()):
        if value != stored.get(name) and (name == "seed" or not hasattr(RunConfig, name)):
            raise UserError(f"a resumed run keeps its {flag(name)}. Leave it out, or start anew.")
    if env:
        source = source_of(env)
        given = given | {"env": source.name, "registered": source.registered}
    return stored | given


def note_edits(config: Config, code: str, folder: Path) -> None:
    """A run that goes on with other code is like no run of either."""
    if code != config["code"]["agent"].split("+")[-1]:
        warn(f"The agent's code has changed since {folder} began, so reports will keep it apart.")
        config["code"] = config["code"] | {"agent": f"{config['code']['agent']}+{code}"}


def resumed_run(
    folder: Path, env: Game | None, network: Encoder | None, given: Config, clock: Clock
) -> Run:
    stored = read_config(folder)
    has_last, has_best, has_metrics = (
        (folder / name).exists() for name in ("last.pt", "best.pt", "metrics.csv")
    )
    best = read_policy(folder, stored["id"]) if has_best else None  # it may be newer than last.pt
    if best and json.dumps(best["config"]["env_args"]) == json.dumps(stored["env_args"]):
        stored["env_args"] = best["config"]["env_args"]  # JSON has made lists of any tuples
    config = resumed_config(stored, env, given)
    clock.budget = 60 * (config["minutes"] or math.inf)
    make = game_of(stored, env)
    check_logs(config["log"])
    fit_in_memory(config, config, 1)
    with closing(make(draws=config["render"])) as game:
        check_request(config, game)
    if "code" in config:
        note_edits(config, agent_code(config["algo"], network), folder)
    if has_last:
        built = build_network(config, network)
    elif has_metrics:
        raise UserError(
            f"{folder / 'last.pt'} does not exist, so the run cannot go on where it stopped. "
            f"Restore it, or start a new run with --init-from {folder}."
        )
    elif has_best:
        built = stored_policy(folder, network).network
        warn(
            f"{folder} has no last.pt, so training starts at step 0 from the weights of "
            "best.pt, which stays until it is beaten."
        )
    else:  # it has not had its first step
        built = untrained(config, make, network, clock)
    run = run_in(folder, Learner(config, make, built), clock)
    if has_last:
        run.checkpoints.restore()
    if best:
        run.judge.best = best["best"]
    return run


def hold_on_to_memory() -> None:
    """Linux's allocator hands large blocks back to the system, only to fetch them again for the
    next batch of pictures. Once it has seen a larger block freed, it keeps them."""
    np.empty(30_000_000, np.uint8)


def carry_out(run: Run, env: Game | None, display: Callable = progress_bar) -> None:
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(run.learner.threads())
        hold_on_to_memory()
        with closing(run.judge):
            learn_and_save(run, env, display)
        tell_result(run, env)


def check_unused(folder: Path, out: str | Path | None) -> None:
    if any((folder / name).exists() for name in RUN_FILES):
        raise UserError(f"{folder} already holds a run. Use another --out, or --resume {out}.")


# == Several seeds ================================================================================
#
# One seed says little. With --seeds, each gets a folder with its config.json at once, and is then
# resumed in a process of its own, as many at a time as there are cores for.


def seed_folders(folder: Path) -> list[Path]:
    """Those of a folder that --seeds has made. None, if it is a run itself."""
    found = [] if is_run(folder) else [path for path in folder.glob("seed-*") if is_run(path)]
    if links := [path for path in found if path.is_symlink()]:
        raise UserError(
            f"{links[0]} is a link, which may lead out of {folder}. Resume it by itself."
        )
    return sorted(found, key=lambda path: (len(path.name), path.name))


def train_seed(pipe: Connection) -> None:
    """In a new process. When the parent says so, or dies, it saves and stops as if by SIGTERM."""

    def obey() -> None:
        wait([pipe])
        signal.raise_signal(signal.SIGTERM)

    def tell(message: object) -> None:
        with suppress(OSError):
            pipe.send(message)

    def progress(spent: float, news: str) -> None:
        if news:
            tell((spent, news))

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's business
    with redirect_stdout(io.StringIO()) as printed:
        try:
            folder, env, network, records, threads = pipe.recv().fn
            threading.Thread(target=obey, daemon=True).start()
            AGENTS.update(records[0])  # the user's script may have added its own
            KINDS.update(records[1])
            torch.set_num_threads(threads)
            with ExitStack() as stack:
                claim(folder, stack)
                reseed(read_config(folder)["seed"])
                run = resumed_run(folder, env, network, {}, Clock(None))
                carry_out(run, env, lambda _: nullcontext(progress))
        except (KeyboardInterrupt, Terminated):
            pass
        except BaseException as error:  # noqa: BLE001 (whatever it is, the parent raises it)
            return tell(
                Failure(traceback.format_exc(), error if type(error) is UserError else None)
            )
    results = re.findall(r"(?m)^(?:Solved|Budget spent|Stopped and saved) .*", printed.getvalue())
    tell(results[-1] if results else "Stopped.")


class SeedProcess(SpawnProcess):
    def __init__(self, folder: Path, *job: object) -> None:
        pipe, far_end = multiprocessing.Pipe()
        super().__init__(target=train_seed, args=(far_end,))
        with starting_workers():
            self.start()
        far_end.close()
        self.pipe = pipe
        self.folder = folder
        self.spent = 0.0
        self.news = "starting"
        self.result: str | Failure | None = None
        self.send(CloudpickleWrapper((folder, *job)))  # type: ignore[arg-type]

    def send(self, message: object) -> None:
        with suppress(OSError):  # it has ended, which `listen` will find
            self.pipe.send(message)

    def listen(self) -> None:
        try:
            message = self.pipe.recv()
        except (EOFError, OSError):
            self.join()
            ended = f"its process ended with code {self.exitcode}."
            message = "Stopped." if self.exitcode == -signal.SIGTERM else Failure(ended, None)
        if isinstance(message, str | Failure):
            self.result = message
            self.spent = 1
            self.join()
        else:
            self.spent, self.news = message


def run_seeds(
    folders: list[Path], at_once: int, job: tuple, progress: Progress, signals: Signals
) -> list:
    """Returns the processes that were started, once all of them have ended."""
    team: list[SeedProcess] = []
    try:
        while True:
            running = [member for member in team if member.result is None]
            if len(running) < at_once and len(team) < len(folders) and not signals.caught:
                team.append(SeedProcess(folders[len(team)], *job))
                continue
            if not running:
                return team
            ready = wait([member.pipe for member in running], timeout=0.2)
            for member in running:
                if member.pipe in ready:
                    member.listen()
                elif len(signals.caught) > 1:  # the user will wait no longer
                    member.kill()
                elif signals.caught:
                    member.send("stop")
            news = (f"{m.folder.name}: {', '.join(m.news.split(', ')[:2])}" for m in running[:3])
            progress(sum(member.spent for member in team) / len(folders), "; ".join(news))
    finally:
        for member in team:
            member.pipe.close()  # so that each saves, if we have failed


def seeds_at_once(config: Config) -> int:
    agent = AGENTS[config["algo"]]
    kind = KINDS[config["kind"]]
    cores = os.cpu_count() or 1
    if sys.platform == "linux":  # where a job may be given only some
        cores = len(os.sched_getaffinity(0))
    busy = (
        agent.workers(config) + (not agent.shares_weights) + (kind.slow and agent.learns_meanwhile)
    )
    return 1 if kind.real_time else max(1, cores // max(1, busy))


def train_seeds(folders: list[Path], env: Game | None, network: Encoder | None) -> None:
    parent = folders[0].parent
    config = read_config(folders[0])
    at_once = min(seeds_at_once(config), len(folders))
    records = {config["algo"]: AGENTS[config["algo"]]}, {config["kind"]: KINDS[config["kind"]]}
    job = env and source_of(env), network, records, max(1, torch.get_num_threads() // at_once)
    with ExitStack() as stack:
        signals = Signals(stack)
        title = f"{heading(config, parent)}: {len(folders)} seeds, {at_once} at a time"
        with progress_bar(title) as progress:
            team = run_seeds(folders, at_once, job, progress, signals)
    failures = [member for member in team if isinstance(member.result, Failure)]
    for member in team:
        say(f"{member.folder.name}: {'Failed.' if member in failures else member.result}")
    game = [] if is_trusted(config) else ["--env", config["env"]]
    if not (callable(env) or network):  # which a command line cannot name
        say(f"  figure:   {command('plot', parent)}\n  table:    {command('eval', parent, *game)}")
        if signals.caught or failures:
            say(f"  train on: {command('train', '--resume', parent, *game)}")
    if signals.caught:
        exit_for(signals.caught[0])
    for member in failures:
        report, error = member.result
        raise error or ChildProcessError(f"{member.folder} failed:\n{report}")


def lay_out_seeds(config: Config, seeds: list[int], folder: Path) -> list[Path]:
    folders = [folder / f"seed-{seed}" for seed in seeds]
    for path in folder, *folders:
        check_unused(path, folder)
    for path, seed in zip(folders, seeds):
        write_config(path, config | {"seed": seed, "id": uuid.uuid4().hex, "finished": False})
    return folders


def resume_seeds(
    folders: list[Path], env: Game | None, network: Encoder | None, given: Config
) -> None:
    """Those that have finished go on only with a new budget or goal."""
    configs = {folder: read_config(folder) for folder in folders}
    renewed = {folder: resumed_config(config, env, given) for folder, config in configs.items()}
    game_of(configs[folders[0]], env)  # so that a game that we may not make is refused only once
    for folder, config in renewed.items():
        if given.keys() & {"steps", "minutes", "stop_at"}:
            config["finished"] = False
        with ExitStack() as stack:
            claim(folder, stack)
            write_config(folder, config | {k: configs[folder][k] for k in ("env", "registered")})
    if waiting := [folder for folder in folders if not renewed[folder].get("finished")]:
        train_seeds(waiting, env, network)
    else:
        say(f"Every seed in {folders[0].parent} has finished. To train on, give --steps.")


# == Training =====================================================================================
#
# What a user calls: it reads the settings, and starts or resumes one run or several.


def read_seeds(seeds: object, settings: Config) -> list[int]:
    if settings.get("seed") is not None:
        raise UserError("--seeds takes the place of --seed. Give only one of them.")
    listed = as_list(list(seeds) if isinstance(seeds, range) else seeds, r"[,\s]+")
    numbers = [read_number("--seeds", seed, int, 0, 2**32 - 1) for seed in listed]
    if not numbers or len(set(numbers)) < len(numbers):
        raise UserError(f"--seeds takes different numbers, such as 0 1 2, not {numbers}.")
    return numbers


def train(
    algo: str | None = None,
    env: Game | None = None,
    *,
    out: str | Path | None = None,
    resume: str | Path | None = None,
    network: Encoder | None = None,
    seeds: Sequence[int] | None = None,
    **settings: object,
) -> Path:
    """Train an agent, and return the folder of its run. Every flag of `train` is a keyword.

    `env` is a Gymnasium id (CartPole-v1 by default), any other name that --env takes, or a function
    that makes the game, and `env_args` is a dict of its arguments. `network` takes an observation's
    shape and returns your own encoder: a torch Module from a float batch to (batch, features).
    With `seeds`, the folder holds one run for each.
    """
    folders = seed_folders(as_path(resume)) if resume else []
    stored = read_config(folders[0] if folders else as_path(resume)) if resume else {}
    algo = algo or stored.get("algo", "")
    known = read_settings(algo, settings)
    if unknown := settings.keys() - known.keys():
        listed = command("train", "--help")
        raise UserError(f"{algo} has no setting {flag(min(unknown))}. See {listed}.")
    check_logs(known["log"])
    given = {name: known[name] for name in without_none(settings)}
    numbers = [] if seeds is None else read_seeds(seeds, settings)
    clock = Clock(known["minutes"])
    warn_once.cache_clear()
    with seeded((known | stored)["seed"]), ExitStack() as stack:
        if resume:
            folder = as_path(resume)
            if out and as_path(out).resolve() != folder.resolve():
                raise UserError("a resumed run stays in its folder. Leave --out out.")
            if numbers:
                raise UserError("a resumed folder keeps its seeds. Leave --seeds out.")
            claim(folder, stack)
            if folders:
                resume_seeds(folders, env, network, given | {"algo": algo})
                return folder
            run = resumed_run(folder, env, network, given | {"algo": algo}, clock)
        else:
            learner = new_learner(algo, env or "CartPole-v1", network, given, clock)
            folder = as_path(out) if out else new_folder(learner.config)
            claim(folder, stack)
            check_unused(folder, out)
            run = run_in(folder, learner, clock)
        warn_of_idle(idle_settings(run.learner.config), given)
        if numbers:
            run.judge.close()
            folders = lay_out_seeds(run.learner.config, numbers, folder)
            train_seeds(folders, env, network)
        elif seed_folders(folder):
            raise UserError(
                f"{folder} already holds runs. Use another --out, or --resume {folder}."
            )
        else:
            carry_out(run, env)
    return folder


# == Extracting ===================================================================================
#
# Coursework needs one agent, not this whole file, and a second copy of it would drift. So a script
# is cut from this very text: one function, what that names, what those name, and so on.

PLAIN: dict[str, Callable] = {
    "qlearning": q_learning,
    "dqn": plain_dqn,
    "reinforce": plain_reinforce,
}
SCRIPT_HEAD = """\
# From rlgames. Run seed 0:  python {name} --seed 0 --out runs/{algo}/0
# Draw it beside a variant:  rlgames plot runs/{algo}/* runs/mine/* --out {algo}.png
# {guide}
{licence}
"""
SHORT_LICENCE = "# Copyright (c) 2026 The rlgames authors. SPDX-License-Identifier: MIT\n"
LICENCE = """\
# MIT License. Copyright (c) 2026 The rlgames authors. Permission is hereby granted, free of charge,
# to any person obtaining a copy of this software and associated documentation files (the
# "Software"), to deal in the Software without restriction, including without limitation the rights
# to use, copy, modify, merge, publish, distribute, sublicense, and/or sell copies of the Software,
# and to permit persons to whom the Software is furnished to do so, subject to the following
# conditions: The above copyright notice and this permission notice shall be included in all copies
# or substantial portions of the Software. THE SOFTWARE IS PROVIDED "AS IS", WITHOUT WARRANTY OF ANY
# KIND, EXPRESS OR IMPLIED, INCLUDING BUT NOT LIMITED TO THE WARRANTIES OF MERCHANTABILITY, FITNESS
# FOR A PARTICULAR PURPOSE AND NONINFRINGEMENT. IN NO EVENT SHALL THE AUTHORS OR COPYRIGHT HOLDERS
# BE LIABLE FOR ANY CLAIM, DAMAGES OR OTHER LIABILITY, WHETHER IN AN ACTION OF CONTRACT, TORT OR
# OTHERWISE, ARISING FROM, OUT OF OR IN CONNECTION WITH THE SOFTWARE OR THE USE OR OTHER DEALINGS IN
# THE SOFTWARE.
"""
SCRIPT_MAIN = """
def main() -> None:
    parser = argparse.ArgumentParser(description="Train, and print each episode's score as CSV.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--env", default="{env}")
    parser.add_argument("--steps", type=int, default={steps:_})
    parser.add_argument("--device", default="cpu", help="{device}")
    parser.add_argument("--out", type=Path, help="for metrics.csv and model.pt, as runs/NAME/SEED")
    args = parser.parse_args([] if "ipykernel" in sys.modules else None)  # a notebook's flags: []
    if args.out and (args.out / "metrics.csv").exists():
        sys.exit(f"{{args.out}} holds a run already. Choose another --out.")
    scores, rows = [], []

    def log(step: int, score: float) -> None:
        scores.append(score)
        print(f"{{len(scores)}},{{score}}", flush=True)
        rows.append((step, np.mean(scores[-20:])))  # metrics.csv has the mean of the last 20
        if len(rows) == 1 or 20 * step // args.steps > 20 * rows[-2][0] // args.steps:
            print(f"step {{step:,}}: mean of 20 scores {{rows[-1][1]:.4g}}", file=sys.stderr)

    print("episode,score")
    torch.set_num_threads(1)  # the quickest, for a small network
    seed = args.seed
    {train}
    if args.out:
        args.out.mkdir(parents=True, exist_ok=True)
        np.savetxt(args.out / "metrics.csv", rows, "%.9g", ",", header="step,score", comments="")
        torch.save({saved}, args.out / "model.pt")


if __name__ == "__main__":
    main()
"""


class Script(NamedTuple):
    """What differs from one script to another."""

    guide: str  # {} stands for the agent's name
    train: str  # {} stands for its function's name
    saved: str = "network.cpu().state_dict()"
    device: str = "cpu, cuda or mps"
    licence: str = SHORT_LICENCE


TABLE_SCRIPT = Script(
    guide='Reload the table, as (states, actions):  torch.load("runs/{}/0/model.pt").numpy()',
    train="q = {}(args.env, args.steps, seed, log)",
    saved="torch.tensor(q)",
    device="has no effect on a table",
)
PLAIN_SCRIPT = Script(
    guide='Reload:  n = mlp(INPUTS, ACTIONS); n.load_state_dict(torch.load("runs/{}/0/model.pt"))',
    train="network = {}(args.env, args.steps, seed, log, args.device)",
)
FULL_SCRIPT = Script(
    guide="Start at the demo, near the end. To reload, build its network and call load_state_dict.",
    train="network = {}(seed, args.env, args.steps, log, args.device).network",
    licence=LICENCE,
)


def choose_script(algo: str, plain: bool) -> tuple[Callable, Script]:
    if algo == "qlearning":
        return q_learning, TABLE_SCRIPT
    if plain:
        if algo not in PLAIN:
            raise UserError(f"{algo} has no plain version. Leave --plain out.")
        return PLAIN[algo], PLAIN_SCRIPT
    if demo := globals().get(f"demo_{algo}"):
        return demo, FULL_SCRIPT
    raise UserError(f"{algo} has no demo to extract. Write demo_{algo}, as demo_dqn is written.")


@cache
def own_source() -> str:
    return Path(__file__).read_text("utf-8")


def defined_name(node: ast.stmt) -> str | None:
    if isinstance(node, ast.Assign):
        return ast.unparse(node.targets[0])
    return getattr(node, "name", None)


def globals_in(code: str) -> set[str]:
    scopes = [symtable.symtable(code, "script", "exec")]
    for scope in scopes:
        scopes += scope.get_children()
    return {s.get_name() for scope in scopes for s in scope.get_symbols() if s.is_global()}


def imports_for(needed: set[str], nodes: list[ast.stmt]) -> str:
    """Those of this file's imports that give the names, grouped and sorted in the usual way."""
    wanted: dict[tuple[bool, bool, str], list[str]] = {}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                module = getattr(node, "module", alias.name)
                foreign = module.split(".")[0] not in sys.stdlib_module_names
                if (alias.asname or alias.name) in needed:
                    place = foreign, isinstance(node, ast.ImportFrom), module
                    wanted.setdefault(place, []).append(ast.unparse(alias))
    groups = ["", ""]
    for (foreign, is_from, module), names in sorted(wanted.items()):
        groups[foreign] += f"from {module} " * is_from + f"import {', '.join(sorted(names))}\n"
    return "\n".join(groups)


def extract(algo: str, name: str, plain: bool = False) -> str:
    """The text of a script: one function and all that it names, in order and with comments."""
    function, script = choose_script(algo, plain)
    env, steps = [
        p.default
        for p in inspect.signature(function).parameters.values()
        if p.default is not p.empty
    ][:2]
    train = script.train.format(function.__name__)
    lines = own_source().splitlines(keepends=True)
    nodes = ast.parse(own_source()).body
    ending = SCRIPT_MAIN.format(
        env=env, steps=steps, device=script.device, train=train, saved=script.saved
    )
    needed = globals_in(ending) - {"main"}
    for node in reversed(nodes):  # a definition names only those above it, so one pass finds all
        if defined_name(node) in needed:
            needed |= globals_in(ast.unparse(node))
    body = opening = ""
    for above, node in itertools.pairwise(nodes):
        text = "".join(lines[above.end_lineno : node.end_lineno])
        if chapter := re.search(r"(?m)^# == .*\n(#.*\n)*", text):  # above it is the last "Try"
            opening = "\n\n" + chapter[0].replace("=\n#\n", "=\n")
            text = text[chapter.end() :]
        if defined_name(node) in needed:  # the first from a chapter brings its opening along
            body += opening + text
            opening = ""
    head = SCRIPT_HEAD.format(
        algo=algo, name=name, guide=script.guide.format(algo), licence=script.licence
    )
    return head + imports_for(needed, nodes) + body.replace("\n\n", "\n", 1) + "\n" + ending


# ###################################### PART V. THE DESKTOP ######################################
#
# One more kind of game: any program with a window, seen by screen capture and played by key
# presses. Nothing above knows of it.

import atexit
import shutil
import tempfile
from ctypes import wintypes

# == Reading a score ==============================================================================
#
# A game on the desktop has no `step` that returns a reward. All that we have is the number on its
# screen. Reading any text is hard, but one game draws ten digits in one colour, always alike. So we
# cut them out of a few pictures whose text we are told, and look for those shapes in the others.

Example = tuple[str, Array]  # a score's text, and its picture


def cut_apart(ink: Array, count: int) -> list[tuple[int, int]]:
    """Each character's first and last column: of about equal width, and cut through little ink."""
    first, last = np.flatnonzero(ink.max(0) > 0.5)[[0, -1]]
    amounts = ink.sum(0)[first : last + 1]
    crossed = np.r_[0, np.minimum(amounts[1:], amounts[:-1]), 0] / amounts.mean()
    widths = np.arange(len(crossed)) - np.arange(len(crossed))[:, None]  # (from, to)
    costs = np.where(widths > 0, (widths * count / len(amounts) - 1) ** 2 + 2 * crossed, np.inf)
    cheapest = [costs[0]]  # for 1, 2, ... characters: the least cost of ending at each column
    while len(cheapest) < count:
        cheapest.append((cheapest[-1][:, None] + costs).min(0))
    cuts = [len(amounts)]
    for before in reversed(cheapest[:-1]):
        cuts.insert(0, int((before + costs[:, cuts[0]]).argmin()))
    inked = [a + np.flatnonzero(amounts[a:b] > 0.3) for a, b in itertools.pairwise([0, *cuts])]
    return [(first + columns[0], first + columns[-1] + 1) for columns in inked]


class ScoreReader:
    """Learns the shapes that one colour makes in the examples, and reads other scores by them."""

    def __init__(self, examples: list[Example], colour: Array, reach: float) -> None:
        self.colour = colour.astype(np.float32)
        self.reach = reach
        self.shapes: list[Example] = []
        self.anchors = []  # a score grows from its left end, its right end or its middle
        for text, picture in examples:
            ink = self.ink(picture)
            spans = cut_apart(ink, len(text))
            self.anchors.append([spans[0][0], spans[-1][1], (spans[0][0] + spans[-1][1]) / 2])
            for character, (left, right) in zip(text, spans):
                known = [shape for c, shape in self.shapes if c == character]
                if len(known) < 4 and not any(np.array_equal(s, ink[:, left:right]) for s in known):
                    self.shapes.append((character, ink[:, left:right].copy()))
        self.padded = max(len(text) * text.startswith("0") for text, _ in examples)
        self.missing = sorted(set("0123456789") - {character for character, _ in self.shapes})
        self.slack = 0.06 if self.missing else 0.4  # or an unknown 8 would pass for a smudged 6

    def ink(self, picture: Array) -> Array:
        """1 where the picture has the digits' colour, and 0 where it has any other."""
        distance = np.linalg.norm(picture - self.colour, axis=2)
        return np.clip(2 - 2 * distance / np.float32(self.reach), 0, 1)

    def lay_out(self, ink: Array) -> list[tuple[int, int]]:
        """The row of shapes that is most like the ink, as pairs of a shape's number and a column.

        This is dynamic programming, as Q-learning is: the best row up to a column is the best row
        up to an earlier one, and one more shape. So digits may have any width, and may touch.
        """
        import cv2

        widths = np.array([shape.shape[1] for _, shape in self.shapes])
        gains = np.full((ink.shape[1] + 1, len(widths)), -np.inf)  # for a shape that ends there
        for i, (_, shape) in enumerate(self.shapes):  # how much it lowers the squared error
            overlap = cv2.matchTemplate(ink, shape, cv2.TM_CCORR)
            gains[widths[i] :, i] = 2 * overlap - (shape**2).sum()
        best = np.zeros(len(gains))
        rows: list[list] = [[]]
        strides = widths - widths // 6  # slanted neighbours share a few columns
        for x in range(1, len(gains)):
            totals = best[np.maximum(x - strides, 0)] + gains[x]
            i = int(totals.argmax())
            best[x] = max(totals[i], best[x - 1])
            if best[x] > best[x - 1]:
                rows.append(rows[x - strides[i]] + [(i, x - widths[i])])
            else:
                rows.append(rows[-1])
        return rows[-1]

    def text(self, picture: Array) -> str:
        """What the picture says. Nothing, if it is blank, smudged, covered or out of place."""
        ink = self.ink(picture)
        row = self.lay_out(ink)
        drawn = np.zeros_like(ink)
        spans = [slice(x, x + self.shapes[i][1].shape[1]) for i, x in row]
        for (i, _), span in zip(row, spans):
            drawn[:, span] = np.maximum(drawn[:, span], self.shapes[i][1])
        if len(row) < max(1, self.padded):
            return ""
        errors = ((ink - drawn) ** 2).sum(0)
        size = np.mean([(s**2).sum() for _, s in self.shapes])
        clean = all(errors[span].sum() < self.slack * size for span in spans)
        clean &= np.delete(errors, np.r_[tuple(spans)]).sum() < 0.4 * size  # no digit is left over
        left = spans[0].start
        right = spans[-1].stop
        drift = np.abs(np.subtract(self.anchors, [left, right, (left + right) / 2])).min()
        placed = drift < 0.6 * max(shape.shape[1] for _, shape in self.shapes)
        return "".join(self.shapes[i][0] for i, _ in row) if clean and placed else ""

    def read(self, picture: Array) -> int | None:
        number = re.fullmatch(r"-?\d+", re.sub(r"[^\d-]", "", self.text(picture)))
        return int(number[0]) if number else None


def common_colours(pixels: Array, count: int) -> list[Array]:
    """The commonest of (pixels, 3), with near shades taken as one."""
    _, shades, counts = np.unique(pixels // 32, axis=0, return_inverse=True, return_counts=True)
    return [np.median(pixels[shades.ravel() == i], axis=0) for i in np.argsort(-counts)[:count]]


def learn_digits(examples: list[Example]) -> ScoreReader:
    """The digits' colour is one that is in every picture, but seldom on its rim."""
    pictures = np.array([picture for _, picture in examples], np.float32)
    inks = []
    for colour in common_colours(pictures.reshape(-1, 3), 40):
        distance = np.linalg.norm(pictures - colour, axis=3)  # (examples, height, width)
        rim = distance[:, [0, -1]]
        share = (distance < 40).mean((1, 2)) - 2 * (rim < 40).mean((1, 2))
        inks.append((share.min(), colour, np.clip(0.6 * np.median(rim), 20, 100)))
    for share, colour, reach in sorted(inks, key=lambda ink: -ink[0])[:5]:
        with suppress(IndexError, ValueError):  # this colour has too few marks for the text
            reader = ScoreReader(examples, colour, reach)
            digits = [shape for character, shape in reader.shapes if character.isdigit()]
            heights = [np.ptp(np.flatnonzero(digit.max(1) > 0.5)) + 1 for digit in digits]
            likely = max(*heights, *(digit.shape[1] for digit in digits)) < 1.7 * min(heights)
            if share > 0 and likely and all(reader.text(p) == text for text, p in examples):
                return reader
    raise UserError(
        f"the score does not look like {examples[-1][0]}. Give all that is in its box, leading "
        "zeros too, with a small margin around it. To take back an earlier example, use "
        "calibrate --undo, or --forget digits for all."
    )


# == Profiles =====================================================================================
#
# Where is the score? Which keys count, and how does game over look? That differs for every desktop
# game, so it is data and not code: a *profile*, the TOML file that `calibrate` writes. Its entries
# are the fields below, and each is checked as it is read.

Region = tuple[int, int, int, int]
Sign = tuple[Region, Array]
KEY_NAMES = ["left", "right", "up", "down", "space", "enter", "tab", "esc", "backspace", "delete"]
KEY_NAMES += ["home", "end", "page_up", "page_down", "shift", "ctrl", "alt"]
KEY_NAMES += ["shift_r", "ctrl_r", "alt_r"]


@dataclass(frozen=True)
class Profile:
    path: Path
    field: Region  # the playing field, as [left, top, width, height]
    score: Region  # the score, as [left, top, width, height]
    keys: list[list[str]]  # groups such as [["left", "right"], ["z"]]: one key of each is held
    digits: ScoreReader  # pictures of the score, each with what it reads
    game_over: Sequence[Sign] = ()  # signs: places and their pictures; any one ends an episode
    restart: Sequence[str] = ()  # the keys that start a new game, tapped while game over shows
    pause: str | None = None  # the key that pauses the game while the agent is busy
    stop: str = "esc"  # the key with which you stop the agent
    launch: Sequence[str] = ()  # the words of the command that starts the game, in this folder
    window: Sequence[int] = ()  # where the window's corner was; a launched copy is put there
    player: Sequence[Sequence[int]] = ()  # colours that only the player has; the view follows them
    anchor: Sequence[float] = (0.5, 0.5)  # where the view keeps the player: shares across and down
    rate: float = 10  # decisions a second
    countdown: float = 3  # seconds before the first key
    max_rise: float = 100  # a larger rise of the score is a misread, until it is read three times
    max_fall: float = 30  # the same for a fall
    start: Sequence[str] = ()  # the keys from the title menu into a game, if not those of restart

    @property
    def regions(self) -> list[Region]:
        return [self.field, self.score, *(region for region, _ in self.game_over)]

    @property
    def virtual(self) -> bool:
        """Whether each copy of the game gets a display of its own."""
        return bool(self.launch) and sys.platform == "linux"


def checked(value: object, kind: type | types.UnionType, holds: Callable = lambda _: True) -> Any:
    if isinstance(value, bool) or not isinstance(value, kind) or not holds(value):
        raise ValueError(f"not {value!r:.40}")
    return value


def list_of(read: Callable, least: int = 0, most: float = math.inf) -> Callable:
    return lambda items: [*map(read, checked(items, list, lambda x: least <= len(x) <= most))]


def between(low: float, high: float, kind: type | types.UnionType = int | float) -> Callable:
    return lambda value: checked(value, kind, lambda number: low <= number <= high)


def as_key(name: object) -> str:
    known = [*KEY_NAMES, *(f"f{n}" for n in range(1, 13)), *map(chr, range(33, 127))]
    return checked(name, str, lambda name: name.lower() in known).lower()


def as_region(value: object) -> Region:
    numbers = list_of(between(-1e5, 1e5, int), 4, 4)(value)
    return tuple(checked(numbers, list, lambda region: min(region[2:]) > 3))


def as_picture(text: str) -> Array:
    return np.array(Image.open(io.BytesIO(base64.b64decode(text)), formats=["PNG"]).convert("RGB"))


def as_sign(table: dict) -> Sign:
    checked(table, dict, lambda table: table.keys() == {"at", "picture"})
    region = as_region(table["at"])
    picture = as_picture(table["picture"])
    return checked(region, tuple, lambda _: picture.shape[1::-1] == region[2:]), picture


def as_example(table: dict) -> Example:
    checked(table, dict, lambda table: table.keys() == {"reads", "picture"})
    text = checked(table["reads"], str, lambda text: re.search(r"\d", text))
    return "".join(text.split()), as_picture(table["picture"])


# How to read each entry of a profile, and what to tell a user whose entry cannot be read.
A_KEY = f"a letter, a digit, f1 to f12 or one of {', '.join(KEY_NAMES)}"
A_REGION = "[left, top, width, height] in whole pixels, at least 4 by 4"
ENTRIES: dict[str, tuple[Callable, str]] = {
    "field": (as_region, A_REGION),
    "score": (as_region, A_REGION),
    "keys": (list_of(list_of(as_key, 1), 1), f'groups such as [["a", "d"], ["z"]], of {A_KEY}'),
    "digits": (list_of(as_example, 1), "tables with reads and picture, as calibrate writes them"),
    "game_over": (list_of(as_sign), "tables with at and picture, as calibrate writes them"),
    "restart": (list_of(as_key), f"a list of keys, each {A_KEY}"),
    "start": (list_of(as_key), f"a list of keys, each {A_KEY}"),
    "pause": (as_key, A_KEY),
    "stop": (as_key, A_KEY),
    "launch": (list_of(lambda word: checked(word, str)), 'a list of words, such as ["game", "-x"]'),
    "window": (list_of(between(-1e5, 1e5, int), 2, 2), "[left, top] in whole pixels"),
    "player": (list_of(list_of(between(0, 255, int), 3, 3)), "a list of [red, green, blue]"),
    "anchor": (list_of(between(0, 1), 2, 2), "[across, down], each from 0 to 1"),
    "rate": (between(0.5, 120), "from 0.5 to 120 decisions a second"),
    "countdown": (between(0, 600), "from 0 to 600 seconds"),
    "max_rise": (between(0, math.inf), "a number of at least 0"),
    "max_fall": (between(0, math.inf), "a number of at least 0"),
}


def read_toml(path: Path) -> Any:
    import tomlkit

    try:
        return tomlkit.parse(path.read_text("utf-8-sig"))
    except FileNotFoundError:
        raise UserError(f"{path} does not exist. Make it with: rlgames calibrate {path}") from None
    except (OSError, ValueError, tomlkit.exceptions.TOMLKitError) as error:
        raise UserError(f"cannot read {path}: {one_line(error)}. Use TOML in UTF-8.") from None


def read_entries(path: Path, table: Config) -> Config:
    entries = {}
    for name, value in table.items():
        if name not in ENTRIES:
            raise UserError(f"{path} has an unknown entry, {name}. Use {', '.join(ENTRIES)}.")
        last = value[-1] if value and isinstance(value, list) else None
        if isinstance(last, dict) and (stray := last.keys() & ENTRIES):  # typed at the file's end
            raise UserError(f"in {path}, {min(stray)} is part of [[{name}]]. Move it to the top.")
        read, wanted = ENTRIES[name]
        try:
            entries[name] = read(value)
        except (OSError, TypeError, ValueError) as error:
            found = error if str(error).startswith("not ") else "but its picture is damaged"
            raise UserError(f"in {path}, {name} must be {wanted}, {found}.") from None
    groups = *entries.get("keys", []), entries.get("restart", []), entries.get("start", [])
    pressed = itertools.chain(*groups)
    if (stop := entries.get("stop", Profile.stop)) in (*pressed, entries.get("pause")):
        raise UserError(f'in {path}, the game needs the stop key, {stop}. Add stop = "f12".')
    for _, picture in entries.get("digits", []):
        if picture.shape[1::-1] != entries.get("score", ())[2:]:
            raise UserError(f"in {path}, digits and score differ in size. Calibrate with --score.")
    return entries


def read_profile(path: str | Path) -> Profile:
    path = as_path(path)
    entries = read_entries(path, read_toml(path).unwrap())
    for name in ("field", "score", "keys", "digits"):
        if name not in entries:
            raise UserError(f"{path} has no {name} yet. Add it with: rlgames calibrate {path}")
    entries["digits"] = learn_digits(entries["digits"])
    return Profile(path.absolute(), **entries)


# == Screen and keyboard ==========================================================================
#
# A program with no API can still be seen, and can still hear keys.

CONNECTING = threading.Lock()


class Stopped(KeyboardInterrupt, Exception):
    """Like Ctrl-C, which a terminal cannot hear while a game has the focus."""

    def __str__(self) -> str:
        return "the stop key was pressed"


def check_desktop() -> None:
    """Each of these would otherwise fail obscurely, or give black pictures and lose the keys."""
    if sys.platform == "linux":
        way_out = "Use an X11 desktop, or give the profile a launch command."
        if os.getenv("WAYLAND_DISPLAY") or os.getenv("XDG_SESSION_TYPE") == "wayland":
            raise UserError(f"Wayland lets no program see the screen or press keys. {way_out}")
        if not os.getenv("DISPLAY"):
            raise UserError(f"there is no display to find the game on. {way_out}")
    elif sys.platform == "darwin":
        import HIServices
        import Quartz

        granted = {"Screen Recording": Quartz.CGPreflightScreenCaptureAccess()}
        granted["Accessibility"] = HIServices.AXIsProcessTrusted()
        if lacking := " and ".join(name for name in granted if not granted[name]):
            raise UserError(
                f"macOS has not allowed {lacking} for this terminal. Do so in System Settings, "
                "under Privacy & Security, and restart the terminal."
            )


class Screen:
    """The user's own screen and keyboard, or those of the virtual display with this name."""

    def __init__(self, display: str | None = None) -> None:
        from unittest import mock

        if not display:
            check_desktop()
        # Both libraries find their display through this variable, which all threads share.
        with CONNECTING, mock.patch.dict(os.environ, {"DISPLAY": display} if display else {}):
            import mss

            try:
                self.camera = mss.MSS()  # first, as it makes Windows count in real pixels
                from pynput import keyboard
            except (ImportError, mss.ScreenShotError) as error:
                raise UserError(f"cannot see a screen: {one_line(error)}. Check DISPLAY.") from None
            self.library = keyboard
            self.keyboard = keyboard.Controller()
        self.down: set[str] = set()

    def whole(self) -> Region:
        return operator.itemgetter("left", "top", "width", "height")(self.camera.monitors[0])

    def grab(self, regions: Sequence[Region]) -> list[Array]:
        """An RGB picture of each region, all from one instant."""
        import cv2

        left, top, width, height = self.whole()
        for x, y, w, h in regions:
            if not (0 <= x - left <= width - w and 0 <= y - top <= height - h):
                raise UserError(
                    f"the region {[x, y, w, h]} is off the screen, which is {width} by {height}. "
                    "Bring the game into view, or calibrate again."
                )
        left, top = (min(region[i] for region in regions) for i in (0, 1))
        right, bottom = (max(region[i] + region[i + 2] for region in regions) for i in (0, 1))
        shot = np.asarray(self.camera.grab((left, top, right, bottom)))
        if shot.shape[1] != right - left:  # a high-DPI screen gives more pixels than we asked for
            shot = cv2.resize(shot, (right - left, bottom - top), interpolation=cv2.INTER_AREA)
        parts = (shot[y - top : y - top + h, x - left : x - left + w] for x, y, w, h in regions)
        return [cv2.cvtColor(part, cv2.COLOR_BGRA2RGB) for part in parts]

    def key(self, name: str) -> object:
        if len(name) > 1:
            return self.library.Key[name]
        # On Linux a key that is named by its letter is sent in a way that many games ignore.
        return self.library.KeyCode.from_vk(ord(name)) if sys.platform == "linux" else name

    def hold(self, names: Iterable[str] = ()) -> None:
        """From now on these keys are down, and no others."""
        wanted = set(names)
        for name in self.down - wanted:
            self.keyboard.release(self.key(name))
            self.down.remove(name)
        for name in wanted - self.down:
            self.down.add(name)  # first, so that an interrupt cannot make us forget it
            self.keyboard.press(self.key(name))

    def tap(self, name: str) -> None:
        self.hold([name])
        time.sleep(0.035)  # two frames, as some games only look at the keys once in each
        self.hold()

    def listen(self, name: str, call: Callable) -> AbstractContextManager:
        """A thread that makes the call whenever this key is pressed, in whichever window."""
        key = self.library.KeyCode.from_char(name) if len(name) == 1 else self.key(name)
        return self.library.Listener(on_press=lambda pressed: call() if pressed == key else None)

    def close(self) -> None:
        with suppress(Exception):  # if the display has gone, so have its keys
            self.hold()
            self.camera.close()
        with suppress(Exception):  # on X11, pynput would close this too late, and complain
            connection = self.keyboard._display
            del self.keyboard._display
            connection.close()


# == Windows ======================================================================================
#
# A profile's regions are places on the screen. So we note where the game's window was when they
# were marked. We put a launched copy there, and follow a window that the user moves. And keys go to
# whichever window has the *focus*, so we must know if that is the game's. Each system has its own
# way to do all this. The corner is that of the window's inside, but on macOS that of its frame.


class X11Window:
    """The window at a point of the screen. Once it is closed, it has no corner."""

    def __init__(self, x: int, y: int) -> None:
        from Xlib.display import Display
        from Xlib.error import XError

        self.unless_gone = suppress(XError)
        self.server = Display()
        self.close = self.server.close
        self.root = self.frame = self.inside = window = self.server.screen().root
        managed = self.server.get_atom("WM_STATE")  # a window manager marks what is in its frame
        with self.unless_gone:
            while window := window.translate_coords(self.root, x, y).child:
                if self.frame == self.root:
                    self.frame = self.inside = window
                if managed in window.list_properties():
                    self.inside = window

    def corner(self) -> list[int] | None:
        with self.unless_gone:
            place = self.root.translate_coords(self.inside, 0, 0)
            return [place.x, place.y]
        return None

    def has_focus(self) -> bool:
        from Xlib import X

        focus = self.server.get_input_focus().focus
        if focus in (X.PointerRoot, self.root):  # then keys go to the window under the pointer
            focus = self.root.query_pointer().child
        with self.unless_gone:
            while focus and focus != self.frame:
                focus = focus.query_tree().parent
        return focus == self.frame


def place_window(display: str, corner: Sequence[int]) -> bool:
    """Do a window manager's job: move the game's window there and focus it, if it has one yet."""
    from Xlib import X
    from Xlib.display import Display
    from Xlib.error import XError

    # A program that is starting may open a window and close it again while we ask about it.
    with closing(Display(display)) as server, suppress(XError):
        windows = server.screen().root.query_tree().children
        if shown := [w for w in windows if w.get_attributes().map_state == X.IsViewable]:
            window = max(shown, key=lambda window: window.get_geometry().width)
            border = window.get_geometry().border_width
            window.configure(x=corner[0] - border, y=corner[1] - border)
            window.set_input_focus(X.RevertToPointerRoot, X.CurrentTime)
            window.warp_pointer(1, 1)
            server.sync()
            return True
    return False


class Win32Window:
    def __init__(self, x: int, y: int) -> None:
        self.user32 = ctypes.CDLL("user32")
        innermost = self.user32.WindowFromPoint(wintypes.POINT(x, y))
        self.handle = self.user32.GetAncestor(innermost, 2)  # the outermost

    def corner(self) -> list[int] | None:
        found = self.user32.ClientToScreen(self.handle, ctypes.byref(corner := wintypes.POINT()))
        return [corner.x, corner.y] if found else None

    def has_focus(self) -> bool:
        return self.user32.GetForegroundWindow() == self.handle

    def close(self) -> None: ...


def place_on_windows(pid: int, corner: Sequence[int]) -> bool:
    user32 = ctypes.CDLL("user32")
    window = 0
    while window := user32.FindWindowExW(None, window, None, None):  # each one on the screen
        user32.GetWindowThreadProcessId(window, ctypes.byref(owner := wintypes.DWORD()))
        if owner.value == pid and user32.IsWindowVisible(window):
            user32.GetWindowRect(window, ctypes.byref(frame := wintypes.RECT()))
            user32.ClientToScreen(window, ctypes.byref(inside := wintypes.POINT()))
            left = frame.left + corner[0] - inside.x
            top = frame.top + corner[1] - inside.y
            user32.SetWindowPos(window, 0, left, top, 0, 0, 1)  # in front, and of the same size
            user32.SetForegroundWindow(window)
            return True
    return False


def boxes_on_macos() -> dict[int, dict]:
    """Each window's, by its number, from the front to the back. The Dock and menus lie higher."""
    import Quartz

    listed = Quartz.CGWindowListCopyWindowInfo(Quartz.kCGWindowListOptionOnScreenOnly, 0)
    return {w["kCGWindowNumber"]: w["kCGWindowBounds"] for w in listed if w["kCGWindowLayer"] == 0}


class MacWindow:
    def __init__(self, x: int, y: int) -> None:
        self.number = -1
        for number, box in reversed(boxes_on_macos().items()):
            if 0 <= x - box["X"] < box["Width"] and 0 <= y - box["Y"] < box["Height"]:
                self.number = number

    def corner(self) -> list[int] | None:
        box = boxes_on_macos().get(self.number)
        return [int(box["X"]), int(box["Y"])] if box else None

    def has_focus(self) -> bool:
        return list(boxes_on_macos())[:1] == [self.number]

    def close(self) -> None: ...


def place_on_macos(pid: int, corner: Sequence[int]) -> bool:
    import HIServices

    program = HIServices.AXUIElementCreateApplication(pid)
    _, windows = HIServices.AXUIElementCopyAttributeValue(program, "AXWindows", None)
    if windows:
        point = HIServices.AXValueCreate(HIServices.kAXValueCGPointType, tuple(corner))
        HIServices.AXUIElementSetAttributeValue(windows[0], "AXPosition", point)
        HIServices.AXUIElementSetAttributeValue(program, "AXFrontmost", True)
    return bool(windows)


Window = X11Window | Win32Window | MacWindow


def window_at(region: Region) -> Window:
    systems: dict[str, type[Window]] = {"win32": Win32Window, "darwin": MacWindow}
    x, y, w, h = region
    return systems.get(sys.platform, X11Window)(x + w // 2, y + h // 2)


def window_corner(region: Region) -> list[int] | None:
    with closing(window_at(region)) as window:
        return window.corner()


def moved(regions: list[Region], old: Sequence[int], new: Sequence[int]) -> list[Region]:
    """Where they are, now that their window's corner has gone from the one place to the other."""
    return [(x + new[0] - old[0], y + new[1] - old[1], w, h) for x, y, w, h in regions]


def family_of(pid: int) -> list[psutil.Process]:
    parent = psutil.Process(pid)
    return [parent, *parent.children(recursive=True)]


def place_program(pid: int, corner: Sequence[int]) -> bool:
    """On the user's own screen. The window may belong to a program that this one has started."""
    place = place_on_windows if sys.platform == "win32" else place_on_macos
    with suppress(psutil.Error):
        return any(place(process.pid, corner) for process in family_of(pid))
    return False


# == Launching ====================================================================================
#
# One screen and keyboard are one copy of a game. So on Linux each copy can have a *virtual
# display*: a screen that exists only in memory, with a keyboard of its own. One computer can run
# dozens.


def command_words(text: str) -> list[str]:
    """On Windows a backslash is part of a path, and so is an apostrophe."""
    if os.path.isfile(text):  # a path may have spaces
        return [text]
    words = shlex.shlex(text, posix=True)
    words.whitespace_split = True
    words.commenters = ""
    if sys.platform == "win32":
        words.escape = ""
        words.quotes = '"'
    return list(words)


def start_program(stack: ExitStack, words: Sequence[str], **options: Any) -> subprocess.Popen:
    """Run a program until the stack closes. Linux ends it even if we are killed."""
    # Windows would search our own PATH, not the one that the program is given.
    if not (found := shutil.which(words[0], path=options.get("env", os.environ).get("PATH"))):
        raise UserError(f"cannot find the program {words[0]}. Install it, or give its full path.")
    # Linux ties a program to the thread that starts it, so that one has to live as long.
    starter = stack.enter_context(ThreadPoolExecutor(1))
    tie = ["setpriv", "--pdeathsig", "TERM"] if shutil.which("setpriv") else []
    options = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL) | options
    line = [*tie, os.path.abspath(found), *words[1:]]
    start = partial(subprocess.Popen, line, start_new_session=True, **options)
    program = stack.enter_context(starter.submit(start).result())

    @stack.callback
    def end() -> None:
        with suppress(psutil.Error):
            family = family_of(program.pid)
            for process in family:
                process.terminate()
            for process in psutil.wait_procs(family, timeout=1)[1]:
                process.kill()

    return program


def virtual_display(stack: ExitStack, width: int, height: int) -> str:
    """Start one, and return its name. Its keys do not repeat when they are held."""
    words = f"Xvfb -displayfd 1 -screen 0 {width}x{height}x24 -noreset -nolisten tcp -r".split()
    server: Any = start_program(stack, words, stdout=subprocess.PIPE)
    if not (number := server.stdout.readline().strip()):
        raise UserError(f"Xvfb did not start. To see why, run: {' '.join(words)}")
    return f":{int(number)}"


def launch(
    stack: ExitStack, profile: Profile, output: IO[bytes] | int = subprocess.DEVNULL
) -> tuple[subprocess.Popen, str | None]:
    """Start the game, on a new display if we can. Returns the program and that display."""
    # With this folder first, "python" in a launch command is the Python that runs us.
    path = os.pathsep.join([os.path.dirname(sys.executable), os.getenv("PATH", "")])
    env = os.environ | {"PATH": path}
    display = None
    if profile.virtual:
        sides = (max(r[i] + r[i + 2] for r in profile.regions) + 400 for i in (0, 1))
        env["DISPLAY"] = display = virtual_display(stack, *sides)
        env["SDL_AUDIODRIVER"] = "dummy"  # what is not seen should not be heard
        for name in ("WAYLAND_DISPLAY", "SDL_VIDEODRIVER"):  # each would send the game elsewhere
            env.pop(name, None)
    first, *rest = profile.launch
    if os.path.dirname(first):
        first = str(profile.path.parent / as_path(first))
    options = {"env": env, "cwd": profile.path.parent, "stdout": output, "stderr": output}
    return start_program(stack, [first, *rest], **options), display


# == Mishaps ======================================================================================
#
# Real programs crash, freeze and show screens that nobody foresaw. A launched copy is then started
# again. If we must give up, the user may not have seen a thing, so we hand over the evidence.

PATIENCE = 3  # seconds with no score in sight. A menu or a lost focus gets five times as long.
MOST_MISHAPS = 5  # of one copy in a row, with no whole episode between them


class Mishap(Exception):
    """Trouble that a new start of the game may cure."""

    def __init__(self, cause: str, way_out: str) -> None:
        self.cause = cause
        self.way_out = way_out


def has_quit(code: int) -> Mishap:
    how = f"crashed ({signal.strsignal(-code)})" if code < 0 else f"quit with code {code}"
    return Mishap(how, "Try its launch command in a terminal.")


def last_words(output: IO[bytes]) -> str:
    output.seek(max(0, output.seek(0, os.SEEK_END) - 300))
    text = " ".join(output.read().decode(errors="replace").split())
    return f" It printed: {text!r}." if text else ""


def marked(screen: Screen, regions: list[Region], pictures: list[Array]) -> Image.Image:
    """The screen around a profile's regions, with each outlined. Any pictures are put in them."""
    shot = Image.fromarray(screen.grab([screen.whole()])[0])
    regions = moved(regions, screen.whole(), (0, 0))
    for (x, y, _, _), picture in zip(regions, pictures):
        shot.paste(Image.fromarray(picture), (x, y))
    pen = ImageDraw.Draw(shot)
    boxes = np.array([(x, y, x + w, y + h) for x, y, w, h in regions])
    for box, name in zip(boxes.tolist(), ["field", "score", *["game over"] * len(boxes)]):
        pen.rectangle(box, outline=ORANGE)
        pen.text((box[0], box[3]), name, ORANGE, font())
    around = np.array([boxes[:, :2].min(0) - 200, boxes[:, 2:].max(0) + 200]).clip(0, shot.size)
    return shot.crop(tuple(around.ravel().tolist()))


# == Keeping the beat =============================================================================
#
# A game on the desktop does not wait for us. So decisions keep to a steady beat, and when the agent
# is busy with something else, a watchdog takes its hands off the keys.

LIKE = 0.7  # the likeness at which a sign counts as shown


def likeness(a: Array, b: Array) -> float:
    """1 for equal pictures, and about 0 or less for unrelated ones."""
    import cv2

    contrast = np.square([cv2.meanStdDev(a)[1], cv2.meanStdDev(b)[1]]).mean()
    return 1 - cv2.norm(a, b, cv2.NORM_L2SQR) / a.size / (2 * contrast + 50)


def shows_game_over(profile: Profile, places: list[Array]) -> bool:
    return any(likeness(place, sign) > LIKE for place, (_, sign) in zip(places, profile.game_over))


class Sight:
    """What the game's regions showed at the last look. They can follow its window."""

    def __init__(self, profile: Profile, screen: Screen) -> None:
        self.profile = profile
        self.screen = screen
        self.regions = profile.regions
        self.window: Window | None = None
        self.origin: Sequence[int] = ()  # the window's corner that the profile's regions go with
        self.digits = np.empty(0)  # the picture of the score that was read last
        self.last_known: list[Array] = []  # the pictures, when they last showed the game

    def look(self) -> None:
        pictures = self.screen.grab(self.regions)
        self.field, digits, *places = pictures
        self.over = shows_game_over(self.profile, places)
        if not np.array_equal(digits, self.digits):
            self.digits = digits
            self.reading = self.profile.digits.read(digits)
        self.known = self.over or self.reading is not None
        if self.known:
            self.last_known = pictures

    def follow(self) -> None:
        if self.window and (corner := self.window.corner()):
            self.regions = moved(self.profile.regions, self.origin, corner)
        else:
            self.find_window()

    def find_window(self, ours: bool = False) -> None:
        """The one at the field's place is the game's if it shows the game, or we put it there."""
        self.close()
        window = window_at(self.profile.field)
        corner = window.corner() or (0, 0)
        for origin in (self.profile.window or corner, corner):  # it has moved since, or not
            self.regions = moved(self.profile.regions, origin, corner)
            with suppress(UserError):  # they are off the screen
                self.look()
                if self.known or ours:
                    self.window = window
                    self.origin = origin
                    return
        window.close()

    def close(self) -> None:
        if self.window:
            self.window.close()
        self.window = None


class LiveGame:
    """One start of a profile's game: its program, its keys and the beat."""

    def __init__(self, profile: Profile) -> None:
        self.profile = profile
        self.stack = ExitStack()
        self.lock = threading.RLock()
        self.program: subprocess.Popen | None = None
        self.display: str | None = None  # if it has a virtual one
        self.running = self.stopped = self.resting = self.paused = False
        self.due = math.inf  # the time of the next beat
        self.last_read = time.perf_counter()

    def open(self) -> None:
        self.output = self.stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        if self.profile.launch:
            self.program, self.display = launch(self.stack, self.profile, self.output)
        self.screen = self.stack.enter_context(closing(Screen(self.display)))
        self.sight = self.stack.enter_context(closing(Sight(self.profile, self.screen)))
        atexit.register(self.close)
        self.stack.callback(atexit.unregister, self.close)
        if self.program:
            self.wait_for_window(self.program)
        self.look()
        if not self.display:
            self.take_over()
        self.running = True
        threading.Thread(target=self.watchdog, daemon=True).start()

    def place(self) -> bool:
        """Put a launched game's window where the profile expects it, if it has one."""
        if self.display:
            return place_window(self.display, self.profile.window or (0, 0))
        if placed := bool(self.program and place_program(self.program.pid, self.profile.window)):
            self.sight.find_window(ours=True)
        return placed

    def wait_for_window(self, program: subprocess.Popen) -> None:
        deadline = time.perf_counter() + 60
        while (self.display or self.profile.window) and not self.place():
            if code := program.poll():
                mishap = has_quit(code)
                raise Mishap(f"opened no window, and {mishap.cause}", mishap.way_out)
            late = time.perf_counter() > deadline
            if late and self.display:
                line = as_command(*self.profile.launch)
                raise UserError(f"{line} opened no window. Try it in a terminal.")
            if late or (code == 0 and not self.display):
                return  # a launcher may have handed the game over to another program
            time.sleep(0.05)

    def take_over(self) -> None:
        """These are the user's own keys. Give warning, and a way to get them back."""
        self.stack.enter_context(suppress(ValueError))  # only the main thread may reset a handler
        deadly = [number for number in ENDINGS if signal.getsignal(number) == signal.SIG_DFL]
        catch(self.stack, deadly, exit_for)  # or they would leave the keys down
        self.stack.enter_context(self.screen.listen(self.profile.stop, self.stop))
        for left in range(math.ceil(self.profile.countdown), 0, -1):
            warn(f"Click on the game. Keys in {left} s; {self.profile.stop} stops them.")
            time.sleep(1)

    def stop(self) -> None:
        self.stopped = True
        self.let_go()

    def let_go(self) -> None:
        with self.lock:
            self.screen.hold()

    def has_focus(self) -> bool:
        with self.lock:
            return bool(self.display or (self.sight.window and self.sight.window.has_focus()))

    def tap(self, name: str) -> None:
        if self.has_focus():
            self.screen.tap(name)

    def watchdog(self) -> None:
        while self.running:
            time.sleep(0.1)
            with self.lock, suppress(Exception):  # the next step meets any trouble, and tells of it
                overdue = time.perf_counter() - self.due > max(0.15, 1 / self.profile.rate)
                if overdue and self.running and not (self.resting or self.stopped):
                    self.resting = True
                    self.let_go()
                    self.look()
                    playing = self.sight.known and not self.sight.over
                    if self.profile.pause and playing and self.has_focus():
                        self.screen.tap(self.profile.pause)
                        self.paused = True
                        time.sleep(0.035)  # or a tap that follows at once passes for the same one

    def look(self) -> None:
        with self.lock:
            if code := self.program and self.program.poll():
                raise has_quit(code)
            if not self.display:
                self.sight.follow()
            self.sight.look()
            if self.sight.known:
                self.last_read = time.perf_counter()
            elif self.display and not self.place() and code == 0:  # it may have opened a new window
                raise has_quit(code)

    def unpause(self) -> None:
        self.paused = False
        self.tap(str(self.profile.pause))
        self.last_read = time.perf_counter()

    def wait_for_focus(self) -> None:
        self.let_go()
        warn(f"The game does not have the focus. Click on it within {5 * PATIENCE} s.")
        deadline = time.perf_counter() + 5 * PATIENCE
        while self.sight.window and not (self.has_focus() or self.stopped):
            if time.perf_counter() > deadline:
                raise UserError(
                    "another window has the focus, so no more keys are pressed. Next time, click "
                    "on the game and leave it so."
                )
            time.sleep(0.05)
            self.look()
        self.last_read = time.perf_counter()

    def tick(self, held: Iterable[str] = (), tapped: str | None = None) -> bool:
        """Press keys, wait for the next beat and look. Returns whether a beat was missed."""
        rate = self.profile.rate
        if self.sight.window and not self.has_focus():
            self.wait_for_focus()
        with self.lock:
            if self.stopped:
                raise Stopped
            if self.paused:
                self.unpause()
            elif self.resting:
                self.look()  # much may have happened since
            in_sight = time.perf_counter() - self.last_read < 0.3 + 1 / rate
            self.screen.hold(held if in_sight and self.has_focus() else ())
            # All copies share the beat. One that is nearly here would not show what the keys did.
            beat = int(time.perf_counter() * rate + 0.2) + 1
            late = beat - self.due * rate > 1.5
            self.due = beat / rate
            self.resting = False
            if tapped:
                self.tap(tapped)
        time.sleep(max(0, self.due - time.perf_counter()))
        self.look()
        return late

    def lost(self, way_out: str) -> Mishap:
        """Why the score cannot be read, as far as we can tell."""
        if not (self.display or self.sight.window):
            if self.sight.last_known:
                return Mishap("was closed", "Open it again.")
            return Mishap("is not in sight", "Put it where it was calibrated, and start a game.")
        cause = "shows no score" if self.display else "is covered, or shows no score"
        if missing := ", ".join(self.profile.digits.missing):
            cause += f", or a digit not yet learned ({missing})"
        return Mishap(cause, way_out)

    def evidence(self) -> str:
        """Save a picture of what the game showed. Returns its name, and what the game printed."""
        path = self.profile.path.with_suffix(".failure.png")
        told = ""
        with self.lock, CONNECTING, suppress(Exception):  # it may have failed before it had these
            told = last_words(self.output)
            gone = self.display and not self.place()  # then we show its last moment
            picture = marked(self.screen, self.sight.regions, self.sight.last_known * bool(gone))
            with replacing(path) as file:
                picture.save(file, "png")
            told += f" See what it showed in {path}."
        return told

    def close(self) -> None:
        with self.lock, self.stack, suppress(Exception):
            self.running = False
            if self.paused and not self.stopped:
                self.unpause()  # leave the game as we found it


# == Getting into a game ==========================================================================
#
# Between two games stand a banner, a score table or a title menu. We know the first two by their
# signs. A launched game's first screen is taken for its menu, and so is any that stays for a while
# with no score on it.


class Entrance:
    """The way from whatever the screen shows into a new game, a beat at a time."""

    def __init__(self, live: LiveGame, just_launched: bool) -> None:
        self.live = live
        self.profile = live.profile
        self.at_menu = just_launched
        self.beats = 0
        self.blank = 0  # beats since the last key, score or sign
        self.to_tap: list[str | None] = []  # for each of the next beats

    def next_keys(self) -> list[str | None]:
        sight = self.live.sight
        if (self.at_menu and sight.known) or self.blank > PATIENCE / 2 * self.profile.rate:
            self.at_menu = False
            pause = [None] * int(self.profile.rate / 2)  # a menu takes its time
            keys = self.profile.start or self.profile.restart
            return [beat for key in keys for beat in (*pause, key)][len(pause) :]
        if sight.over or (sight.known and not self.beats):
            return list(self.profile.restart)
        return []

    def step(self) -> bool:
        """Returns whether a game has begun."""
        sight = self.live.sight
        if self.beats >= 5 * PATIENCE * self.profile.rate:
            if sight.over:
                raise Mishap("will not restart", "Give the keys for that with calibrate --restart.")
            raise self.live.lost("Give the keys that leave its menu with calibrate --start.")
        if not self.beats:
            self.live.look()
        self.to_tap = self.to_tap or self.next_keys()
        key = self.to_tap.pop(0) if self.to_tap else None
        self.live.tick(tapped=key)
        self.beats += 1
        self.blank = 0 if key or sight.known else self.blank + 1
        return sight.known and not (sight.over or self.to_tap or self.at_menu)


# == Desktop games ================================================================================
#
# Now any program can be a game: grab the screen, press keys, and pay the change in the score.

VIEW = 96  # the side of the picture that a desktop game gives, before Frames shrinks it further


class View:
    """Turns the field into a small picture. If we know the player's colours, it follows the player.

    Then "a ledge just above me" looks the same everywhere, and has to be learned only once. A small
    picture shows speed poorly, so four shades along the bottom give the player's place and speed.
    """

    def __init__(self, profile: Profile) -> None:
        self.colours = np.array(profile.player, float)
        self.rate = profile.rate
        self.anchor = profile.anchor
        self.place: Array | None = None  # as shares of the field's width and height

    def __call__(self, field: Array) -> Array:
        import cv2

        # Every millisecond here delays the keys, so first throw most of the pixels away.
        field = cv2.resize(field, (2 * VIEW, 2 * VIEW), interpolation=cv2.INTER_NEAREST)
        view = cv2.resize(field, (VIEW, VIEW), interpolation=cv2.INTER_AREA)
        if not len(self.colours):
            return view
        spots = [cv2.findNonZero(cv2.inRange(field, c - 20, c + 20)) for c in self.colours]
        centres = [np.median(s.reshape(-1, 2), axis=0) for s in spots if s is not None]
        before = self.place
        if centres:  # of several colours, so that it holds still while the player turns or tumbles
            self.place = np.mean(centres, axis=0) / len(field)
        place = np.full(2, 0.5) if self.place is None else self.place
        speed = np.zeros(2) if before is None else (place - before) * self.rate
        view = cv2.warpAffine(view, np.c_[np.eye(2), (self.anchor - place) * VIEW], (VIEW, VIEW))
        view[-8:] = 255 * np.r_[place, 0.5 + np.tanh(speed) / 2].repeat(VIEW // 4)[:, None]
        return view


class Tally:
    """The score that we believe. A leap is taken for a misread until it has stood three times."""

    def __init__(self, profile: Profile, score: int) -> None:
        self.low = -profile.max_fall
        self.high = profile.max_rise
        self.first = self.score = score
        self.doubted: list[int] = []

    def update(self, reading: int | None) -> int:
        """Take in what was read, and return the change in the score."""
        if reading is None:
            return 0
        if not self.low <= reading - self.score <= self.high:
            self.doubted = [n for n in self.doubted if self.low <= reading - n <= self.high]
            self.doubted.append(reading)
            if len(self.doubted) < 3:
                return 0
        change = reading - self.score
        if self.score == self.first and (change < self.low or reading == 0):
            self.first = reading  # what we took for the first score was left from the last game
            change = 0
        self.score = reading
        self.doubted = []
        return change


class DesktopGame(gym.Env):
    """The game of a profile, as a Gymnasium environment. It touches nothing until `reset`.

    An action has a part for each group of keys: 0 for none of them, or n for the nth. `info` holds
    the `score` on the screen, the share of the episode's steps that came `late`, and its count of
    `mishaps`. One of those truncates an episode, whose last `false_steps` then mean nothing.
    """

    def __init__(self, profile: str | Path | Profile, render_mode: str | None = None) -> None:
        self.profile = profile if isinstance(profile, Profile) else read_profile(profile)
        self.observation_space = Box(0, 255, (VIEW, VIEW, 3), np.uint8)
        self.action_space = MultiDiscrete([len(group) + 1 for group in self.profile.keys])
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": self.profile.rate}
        self.render_mode = render_mode
        self.live = LiveGame(self.profile)
        self.entrance: Entrance | None = None  # until a game has begun
        self.hurry = False  # leave a restart to the next steps, so that other copies need not wait
        self.on_trial = False  # then the first mishap is the last
        self.has_played = False
        self.causes: list[str] = []  # of the mishaps since the last whole episode
        self.new_starts = 0

    @contextmanager
    def closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.live.stopped = True
            with closing(self):
                if isinstance(error, UserError):
                    raise UserError(f"{error}{self.live.evidence()}") from None
                raise

    def recover(self, mishap: Mishap) -> None:
        """End this start of the game, so that another can follow. Or else give up."""
        self.causes.append(mishap.cause)
        self.mishaps += 1
        told = f"the game of {self.profile.path.name} {mishap.cause}"
        if len(self.causes) >= MOST_MISHAPS:
            raise UserError(
                f"{told}, and has failed {MOST_MISHAPS} times in a row. {mishap.way_out}"
            )
        program = self.live.program
        wrong_profile = program and program.poll() is None and not self.has_played
        if not program or wrong_profile or self.on_trial:
            raise UserError(f"{told}, so no more keys are pressed. {mishap.way_out}")
        self.live.close()

    def enter(self) -> None:
        """Go one beat towards a new game."""
        try:
            if not (self.entrance and self.live.running):
                self.live = LiveGame(self.profile)
                self.entrance = Entrance(self.live, just_launched=bool(self.profile.launch))
                self.live.open()
            begun = self.entrance.step()
        except Mishap as mishap:
            return self.recover(mishap)
        self.field = self.live.sight.field
        self.view = View(self.profile)
        if begun:
            self.entrance = None
            self.has_played = True
            self.tally = Tally(self.profile, self.live.sight.reading or 0)
        if begun and self.causes:
            self.new_starts += 1
            warn(f"A copy of the game {self.causes[-1]}, so it got new start {self.new_starts}.")

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> ResetResult:
        super().reset(seed=seed)
        self.lateness: list[bool] = []
        self.unanswered: list[list[str]] = []  # the keys of each step since the last sign of life
        self.mishaps = 0
        self.tally = Tally(self.profile, 0)
        with self.closing_on_error():
            if self.live.running:
                self.causes = []
                if self.live.program and not self.live.sight.over:
                    self.close()  # the sure way out of a game; an open one may ignore `restart`
            wait = math.inf  # others that are playing wait only for a launch, and not for long
            if self.hurry and self.has_played:
                wait = 0 if self.live.running else PATIENCE
            until = time.perf_counter() + wait
            self.entrance = Entrance(self.live, just_launched=False)
            while self.entrance and time.perf_counter() < until:
                self.enter()
        self.view = View(self.profile)
        return self.view(self.field), {"score": self.tally.score, "lives": 1}

    def check_life(self, held: list[str]) -> None:
        """A picture may stand still in a healthy game too, but not whichever key is pressed."""
        sight = self.live.sight
        if sight.known and not np.array_equal(sight.field, self.field):
            self.unanswered = []
        else:
            self.unanswered.append(held)
        way_out = "If that screen ends a game, mark it with calibrate --game-over."
        if time.perf_counter() - self.live.last_read > PATIENCE:
            raise self.live.lost(way_out)
        long = len(self.unanswered) > 3 * PATIENCE * self.profile.rate
        watched = self.live.program and self.profile.game_over  # or stillness may be a game's end
        if long and watched and set().union(*self.unanswered) == set().union(*self.profile.keys):
            raise Mishap("froze", way_out)

    def press(self, action: Array) -> tuple[int, bool]:
        """Play one beat. Returns the change in the score, and whether the game is over."""
        held = [group[part - 1] for group, part in zip(self.profile.keys, action) if part]
        self.lateness.append(self.live.tick(held))
        sight = self.live.sight
        change = self.tally.update(sight.reading)
        if change or sight.over:
            self.unanswered = []
        self.check_life(held)
        self.field = sight.field
        # A new game can begin between two looks. Then all we see is the score's collapse.
        collapsed = change < self.tally.low and self.tally.score <= self.tally.first + 1
        if not (sight.over or collapsed):
            return change, False
        self.live.let_go()
        self.tally.score -= min(change, 0)  # a fall at the end belongs to the next game
        return max(change, 0), True

    def step(self, action: Array) -> StepResult:
        if not (self.live.running or self.entrance):
            raise gym.error.ResetNeeded("Call reset before step.")
        change = false_steps = 0
        ended = False
        with self.closing_on_error():
            try:
                if self.entrance:
                    self.enter()
                else:
                    change, ended = self.press(action)
            except Mishap as mishap:
                self.recover(mishap)
                false_steps = len(self.unanswered) + 1
                self.field = self.live.sight.last_known[0]
        late = sum(self.lateness) / max(1, len(self.lateness))
        info = {"score": self.tally.score, "lives": int(not ended), "late": late}
        info |= {"mishaps": self.mishaps, "false_steps": false_steps}
        return self.view(self.field), float(change), ended, false_steps > 0, info

    def get_action_meanings(self) -> list[list[str]]:
        return [["-", *group] for group in self.profile.keys]

    def render(self) -> Any:
        return self.field

    def close(self) -> None:
        self.entrance = None
        self.live.close()


def desktop_in(game: gym.Env) -> DesktopGame:
    return cast(DesktopGame, game.unwrapped)


class DesktopKind(PixelKind):
    name = "desktop"
    defaults = SEEING | {
        "encoder": "dense",
        "resize": 24,
        "stack": 2,
        "show_action": True,
        "idle_cap": 600,
    }
    details = {"late": "share of late steps", "mishaps": "mishaps in an episode"}
    steps = 300_000
    eval_every = 100
    random_steps = 100, 250
    side_by_side = 8
    slow = threaded = real_time = True

    def find(self, name: str) -> Source | None:
        if name.lower().endswith(".toml"):
            return Source(name, partial(DesktopGame, read_profile(name)))
        return None

    def matches(self, raw: gym.Env) -> bool:
        return isinstance(raw.unwrapped, DesktopGame)

    def implied(self, game: gym.Env, given: Config) -> Config:
        defaults = super().implied(game, given)
        if desktop_in(game).profile.player:  # the view shows its speed, so one frame is enough
            defaults["stack"] = 1
        if self.why_single(game):
            defaults |= {"copies": 1, "actors": 1, "update_every": 1}
        return defaults

    def join_training(self, prepared: gym.Env) -> None:
        desktop_in(prepared).hurry = not self.why_single(prepared)

    def idle_settings(self, prepared: gym.Env) -> dict[str, str]:
        return {"life_ends": "in a game whose episode is one life"}

    def why_single(self, prepared: gym.Env) -> str:
        if desktop_in(prepared).profile.virtual:
            return ""
        return "one window is one copy of a game. For more, the profile needs launch, and Linux."

    def head_start(self, prepared: gym.Env) -> float:
        return desktop_in(prepared).tally.first

    def remark(self, means: Numbers) -> str:
        forms = {"late": ", {:.1%} late", "mishaps": ", {:.2g} mishaps an episode"}
        return "".join(form.format(means[k]) for k, form in forms.items() if means.get(k))

    def summary(self, episodes: list[Episode]) -> tuple[Config, str]:
        late = sum(e.details["late"] * e.length for e in episodes) / sum(e.length for e in episodes)
        text = f" {late:.1%} of the steps came late."
        if mishaps := round(sum(episode.details["mishaps"] for episode in episodes)):
            text += f" Episodes with a crash or another mishap: {mishaps}."
        return {"late": late, "mishaps": mishaps}, text


add_kind(DesktopKind())

# Decisions are scarce here. A small dense network makes many updates between two beats, and weight
# decay keeps it from learning so few pictures by heart. REINFORCE is not shown its last action: the
# first thing that it would learn is to repeat it.
AGENTS["reinforce"].defaults["desktop"] = {
    "gamma": 0.9,
    "lr": 7e-4,
    "entropy": 0.01,
    "show_action": False,
}
AGENTS["a3c"].defaults["desktop"] = {"gamma": 0.9, "lstm": False, "copies": 4}
AGENTS["ppo"].defaults["desktop"] = {"gamma": 0.9, "copies": 8}
AGENTS["rbi"].defaults["desktop"] = {"gamma": 0.95, "update_every": 2}
AGENTS["dqn"].defaults["desktop"] = {
    "gamma": 0.95,
    "update_every": 2,
    "replay_size": 300_000,
    "n_step": 2,
    "n_step_decay": 0,
    "epsilon": "0:1,6000:0.01",
    "warmup": 500,
    "lr": 5e-4,
    "weight_decay": 0.5,
}


# == Calibrating ==================================================================================
#
# Nobody should need an image editor to write a profile, so its pictures come from the open game.
# Each entry is checked and saved as it comes.


def as_png(picture: Array) -> bytes:
    import cv2

    return cv2.imencode(".png", picture[..., ::-1])[1].tobytes()


class Calibration:
    """A profile in the making. What the user has written in it by hand stays as it is."""

    def __init__(self, path: Path, screen: Screen) -> None:
        import tomlkit

        self.path = path
        self.screen = screen
        self.document = read_toml(path) if path.exists() else tomlkit.document()
        self.entries = read_entries(path, self.document.unwrap())
        self.unread: list[Array] = []  # pictures of the score that the user has yet to read

    def put(self, **changes: object) -> None:
        document = copy.deepcopy(self.document)
        for name, value in changes.items():
            if value is None:
                document.pop(name, None)
            else:
                document[name] = value
        entries = read_entries(self.path, document.unwrap())
        if len(entries.get("digits", [])) > len(self.entries.get("digits", [])):
            learn_digits(entries["digits"])  # which refuses an example that makes no sense
        write(self.path, document.as_string().encode())
        self.document = document
        self.entries = entries

    def add(self, name: str, picture: Array, **facts: object) -> None:
        table = facts | {"picture": base64.b64encode(as_png(picture)).decode()}
        self.put(**{name: [*self.document.unwrap().get(name, []), table]})

    def undo(self, text: str = "") -> None:
        """Take back the last example of the score, or the last that was said to read so."""
        texts = [reads for reads, _ in self.entries.get("digits", [])]
        found = [
            i for i, reads in enumerate(texts) if text in ("", reads, reads.lstrip("0") or "0")
        ]
        if not found:
            raise UserError(f"there is no such example. It has: {', '.join(texts) or 'none'}.")
        self.unread.insert(0, self.entries["digits"][found[-1]][1])
        tables = self.document.unwrap()["digits"]
        del tables[found[-1]]
        self.put(digits=tables or None)
        say(f"Took back {texts[found[-1]]}.")

    def see(self, name: str) -> Array:
        if name not in self.entries:
            raise UserError(f"{self.path} has no {name} yet. Give {flag(name)} too.")
        return self.screen.grab([self.entries[name]])[0]

    def field(self, region: Region) -> None:
        self.screen.grab([region])
        self.put(field=list(region), window=window_corner(region))

    def score(self, region: Region) -> None:
        self.screen.grab([region])
        same = self.entries.get("score", ())[2:] == region[2:]  # then the digits still hold
        stale = {} if same else {"digits": None}
        self.put(score=list(region), **stale)

    def player(self, region: Region) -> None:
        import cv2

        field = self.see("field")
        (player,) = self.screen.grab([region])
        colours = []
        for colour in common_colours(player.reshape(-1, 3), 12):
            own, anywhere = (
                cv2.inRange(p, colour - 20, colour + 20).sum() for p in (player, field)
            )
            if own >= max(0.9 * anywhere, 255 * 8):
                colours.append(colour.astype(int).tolist())
        if not colours:
            raise UserError("nothing there has a colour of its own. Try again, or use no player.")
        # A paddle at the field's edge, if kept in the middle, would see only half of the field.
        x, y, w, h = region
        left, top, *sides = self.entries["field"]
        place = np.array([x + w / 2 - left, y + h / 2 - top]) / sides
        anchor = np.where(abs(place - 0.5) > 0.38, place.clip(0.12, 0.88), 0.5)
        self.put(player=colours[:3], anchor=anchor.tolist() if any(anchor != 0.5) else None)

    def sign(self, region: Region, picture: Array) -> None:
        if picture.std((0, 1)).max() < 5:
            raise UserError("that is one plain colour, which play may show too. Mark some detail.")
        self.add("game_over", picture, at=list(region))

    def report(self) -> None:
        """Draw the field, the agent's view and the score, and say what the profile still lacks."""
        import cv2

        if lacking := [k for k in ("field", "score", "keys", "digits") if k not in self.entries]:
            flags = ", ".join(flag(name.replace("digits", "reads")) for name in lacking)
            return say(f"Saved {self.path}. It still needs {flags}.")
        profile = read_profile(self.path)
        field, score, *places = self.screen.grab(profile.regions)
        over = shows_game_over(profile, places)
        frames = Frames(DesktopGame(profile), part_of(DesktopKind.defaults, GameConfig))
        seen = channels_last(frames.observation(View(profile)(field)))
        reading = f"reads {profile.digits.text(score) or 'nothing'}"
        if over:
            reading += ", game over"
        picture = np.full((360, 960, 3), 60, np.uint8)
        parts = {"field": field, "the agent sees": seen, reading: score}
        for i, (title, part) in enumerate(parts.items()):
            zoom = 300 / max(part.shape[:2])
            part = cv2.resize(part, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_NEAREST_EXACT)
            picture[50:, 320 * i + 10 :][: len(part), : part.shape[1]] = part
            cv2.putText(picture, title, (320 * i + 10, 32), 0, 0.55, (255, 255, 255))
        shapes = sorted(dict(profile.digits.shapes).items())
        row = np.hstack([np.pad(shape, ((0, 0), (0, 2))) for _, shape in shapes])
        row = cv2.resize(row, (25 * len(shapes), 50))[:, :300, None]
        picture[300:350, 650:][:, : row.shape[1]] = 255 * row
        learned = "learned as " + "".join(character for character, _ in shapes)
        cv2.putText(picture, learned, (650, 290), 0, 0.55, (255, 255, 255))
        path = self.path.with_suffix(".calibration.png")
        write(path, as_png(picture))
        say(f"Saved {self.path}. The screen now {reading}: see {path}.")
        if profile.digits.missing:
            say(f"Not yet learned: {', '.join(profile.digits.missing)}. Calibrate to add them.")
        if not profile.player:
            say("The view does not follow the player. That would speed up learning many games.")
        if not profile.game_over:
            say("No sign of game over is known, so episodes will only time out.")
        say(f"  change: {command('calibrate', '--help')}")
        say(f"  train:  {command('train', '--algo', 'dqn', '--env', self.path)}")


def trial(path: Path, seconds: float = 90) -> None:
    """Play at random through one game and into the next, as training will."""
    say(f"A trial of the profile, with random keys, for up to {seconds:g} s.")
    with DesktopGame(path) as game:
        game.on_trial = True
        _, info = game.reset()
        say(f"  A game has begun, with the score at {info['score']}.")
        deadline = time.perf_counter() + seconds
        over = False
        while not over:
            _, _, over, _, info = game.step(game.action_space.sample())
            if time.perf_counter() > deadline:
                return say(
                    f"  The score is {info['score']}. With no game over, restart is untried."
                )
        say(f"  Game over, with the score at {info['score']}.")
        game.reset()
        say("  A new game has begun. The profile works.")


# == The interview ================================================================================
#
# With no flags, `calibrate` has the user point at the open game and answer questions.


def ask(question: str, use: Callable = str) -> Any:
    """Ask until the answer is of use."""
    while True:
        try:
            return use(input(question + " ").strip())
        except ValueError as error:
            say(f"That did not work: {error}")
        except EOFError:
            raise UserError("no answer came. The others are saved. See calibrate --help.") from None


def point_at(what: str) -> Region:
    from pynput import mouse

    corners = []
    for corner in ("top left", "bottom right"):
        ask(f"Point the mouse at the {corner} corner of {what}, and press Enter.")
        corners.append(mouse.Controller().position)
    start, end = np.sort(np.array(corners, int), axis=0)
    if min(end - start) < 4:
        say("Those two points enclose nothing. Once more.")
        return point_at(what)
    return tuple(np.r_[start, end - start].tolist())


def show_in_terminal(ink: Array) -> None:
    import cv2

    x, y, w, h = cv2.boundingRect(ink.astype(np.uint8))
    zoom = min(1, (shutil.get_terminal_size().columns - 1) / w)
    small = cv2.resize(1.0 * ink[y : y + h, x : x + w], None, fx=zoom, fy=zoom) > 0.3
    for upper, lower in zip(small[::2], [*small[1::2], 0]):
        say("".join(" ▀▄█"[i] for i in upper + 2 * lower))


def is_undo(work: Calibration, answer: str) -> bool:
    """If the answer is "undo" or "undo 17", do so."""
    if undo := answer.lower().startswith("undo"):
        work.undo(answer[4:].strip())
    return undo


def ask_about_digits(work: Calibration) -> None:
    """Show each score that cannot be read yet, and have the user read it."""
    skipped: list[Array] = []

    def use(answer: str) -> None:
        if is_undo(work, answer):
            return
        if answer:
            work.add("digits", picture, reads=answer.zfill(reader.padded))
        else:
            skipped.append(ink)
        del work.unread[0]

    while work.unread and "digits" in work.entries:
        reader = learn_digits(work.entries["digits"])
        for picture in work.unread[:]:
            ink = reader.ink(picture) > 0.5
            again = any((ink != other).sum() < 4 for other in skipped)
            if reader.missing and ink.sum() > 8 and not again and not reader.text(picture):
                show_in_terminal(ink)
                ask("What does this say? (Enter skips it, and undo takes back the last.)", use)
                break
            del work.unread[0]


def watch_a_game(work: Calibration, until: str) -> None:
    """Collect pictures of the score while the user plays."""
    work.unread.append(work.see("score"))
    done = threading.Event()

    def record() -> None:
        while not done.wait(0.1):
            if not np.array_equal(picture := work.see("score"), work.unread[-1]):
                work.unread.append(picture)

    with ThreadPoolExecutor(1) as thread:
        thread.submit(record)
        try:
            ask(f"Play, and let the score pass through all ten digits. {until}")
        finally:
            done.set()


@contextmanager
def keeping_unread(work: Calibration) -> Iterator[None]:
    """Scores that were seen but not yet typed wait beside the profile, even after Ctrl-C."""
    path = work.path.with_suffix(".unread.npy")
    size = work.entries["score"][:1:-1]
    if path.exists():
        with reading(path, "Delete it."):
            work.unread = [picture for picture in np.load(path) if picture.shape[:2] == size]
    try:
        yield
    finally:
        if work.unread:
            with replacing(path) as file:
                np.save(file, [p for p in work.unread if p.shape == work.unread[-1].shape])
            say(f"The scores that you have not typed yet wait in {path}.")
        else:
            path.unlink(missing_ok=True)


def ask_for_signs(work: Calibration) -> None:
    """The screen is captured first, since a game-over banner may not stay while the user points."""
    whole = work.screen.whole()
    watch_a_game(work, "As soon as it shows game over, press Enter here.")
    while True:
        (shot,) = work.screen.grab([whole])
        x, y, w, h = region = point_at("what marked that screen, with no part that changes")
        try:
            work.sign(region, shot[y - whole[1] :, x - whole[0] :][:h, :w])
        except UserError as error:
            ask(f"That did not work: {error} Show game over again, and press Enter.")
            continue
        question = "If a score table or a menu comes between games, show it and type y."
        if not ask(f"{question} If not, press Enter.").lower().startswith("y"):
            return


def ask_for_scores(work: Calibration) -> None:
    """And for the signs of game over, since the game that the user plays shows both."""

    def add(text: str) -> None:
        if text:
            work.add("digits", work.see("score"), reads=text)
        else:
            work.score(point_at("the score alone, with a small margin and room to grow"))

    def go_on(answer: str) -> bool:
        if answer.lower().startswith("n"):
            return False
        if not is_undo(work, answer):
            watch_a_game(work, "Then press Enter here.")
        return True

    while True:
        if "digits" not in work.entries:
            ask("Type the score as it is shown, with any leading zeros (Enter points again):", add)
        elif "game_over" not in work.entries:
            ask_for_signs(work)
        elif work.unread:
            ask_about_digits(work)
        elif missing := ", ".join(learn_digits(work.entries["digits"]).missing):
            typed = ", ".join(reads for reads, _ in work.entries["digits"])
            say(f"You typed {typed}. If one was wrong, answer undo and that number.")
            if not ask(f"Not yet learned: {missing}. Play again? [Y/n]", go_on):
                return
        else:
            return


def key_groups(text: str) -> list[list[str]]:
    return [group.split(",") for group in re.sub(r"\s*,\s*", ",", text).split()]


def ask_for_keys(work: Calibration, name: str, question: str, read: Callable) -> None:
    """The key that stops the agent cannot be one that the agent presses."""

    def use(text: str) -> None:
        if "esc" in re.split(r"[ ,]", text.lower()) and "stop" not in work.entries:
            work.put(stop="f12")
            say("The game needs Esc, so F12 will stop the agent.")
        work.put(**{name: read(text)})

    ask(question, use)


def interview(work: Calibration) -> None:
    """Ask for whatever the profile lacks."""
    new = "keys" not in work.entries  # they come last, so an interview that was cut short goes on
    say("Keep the game open beside this terminal, with its score in sight. Do not move it yet.")
    if "field" not in work.entries:
        work.field(point_at("the playing field"))
    if "score" not in work.entries:
        work.score(point_at("the score, with room for it to grow"))
    with keeping_unread(work):
        ask_for_scores(work)
    if new:
        question = "The view can follow the player. For that, start a game, pause it and type y:"
        ask(question, lambda y: work.player(point_at("the player")) if y.lower() == "y" else None)
        ask_for_keys(work, "restart", "The keys that start a game, in order:", str.split)
        ask_for_keys(work, "pause", "The key that pauses it, if any:", lambda text: text or None)
        question = "To play many copies out of sight (Linux), the command that starts the game:"
        ask(question, lambda text: work.put(launch=command_words(text.rstrip("& ")) or None))
        question = "The keys to play with, in groups that exclude each other, as in left,right up:"
        ask_for_keys(work, "keys", question, key_groups)
    if new and "launch" in work.entries:
        question = "The keys that lead from its first screen into a game, if they are other ones:"
        with suppress(UserError):  # no answer is needed
            ask_for_keys(work, "start", question, lambda text: text.split() or None)


def offer_trial(path: Path) -> None:
    """Out of sight it does no harm. On the user's own screen, we ask first."""
    wanted = read_profile(path).virtual
    with suppress(UserError):  # no answer means no
        wanted = wanted or ask("Try the profile? That presses keys. [Y/n]").lower()[:1] != "n"
    if wanted:
        trial(path)


def calibrate(path: Path, **flags: Any) -> None:
    if path.suffix.lower() != ".toml":
        raise UserError(f"{path} cannot be a profile. End its name in .toml.")
    with closing(Screen()) as screen:
        work = Calibration(path, screen)
        work.put(**dict.fromkeys(flags.pop("forget", [])))
        if asks := not flags:
            interview(work)
        if "undo" in flags:
            work.undo(flags.pop("undo"))
        for name in ("field", "score", "player"):
            if name in flags:
                getattr(work, name)(flags.pop(name))
        if "reads" in flags:
            work.add("digits", work.see("score"), reads=flags.pop("reads"))
        for region in flags.pop("game_over", []):
            work.sign(region, screen.grab([region])[0])
        work.put(**flags)
        work.report()
    if asks:
        offer_trial(path)


# ####################################### PART VI. COMMANDS #######################################

import argparse
import gc

# == Flags ========================================================================================
#
# The flags of `train` are the configs' fields. Those of `calibrate` are a profile's entries.


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help.")


def add_setting(group: argparse._ArgumentGroup, name: str, owners: dict[str, type]) -> None:
    """One flag, for a field that one or more configs have."""
    setting = settings_of(*owners.values())[name]
    text = "; or ".join({meanings(config).get(name, ""): 0 for config in owners.values()})
    defaults = {owner: as_typed(getattr(config, name)) for owner, config in owners.items()}
    if "(default" in text:
        pass
    elif len(set(defaults.values())) > 1:
        text += f" (default: {', '.join(map(' '.join, defaults.items()))})"
    elif setting.default not in (None, ()):
        text += f" (default: {as_typed(setting.default)})"
    options: Config = {"metavar": {int: "N", float: "X"}.get(setting.kind)}
    if setting.kind is bool:
        options = {"action": argparse.BooleanOptionalAction}
    elif setting.kind == LogNames:
        options = {"action": "extend", "nargs": "*"}
    elif setting.kind is dict:
        options = {"action": "append", "dest": name, "metavar": "KEY=VALUE"}
    group.add_argument(flag(name), help=text.replace("%", "%%"), **options)


def add_settings(parser: Parser) -> None:
    """A flag for every field of every config, grouped by the agents that have it."""
    configs: dict[str, Sequence[type]] = {"any run": [RunConfig]}
    configs |= {name: [agent.config, *agent.extras] for name, agent in AGENTS.items()}
    configs |= {"the network": [NetworkConfig], "the game": game_configs()}
    fields: dict[str, dict[str, type]] = {}
    for owner, own in configs.items():
        for config in own:
            for name in vars(config()):
                fields.setdefault(name, {})[owner] = config
    group = cache(parser.add_argument_group)
    for name, owners in fields.items():
        title = "every agent" if len(owners) == len(AGENTS) else ", ".join(owners)
        add_setting(group(f"settings of {title}"), name, owners)


def as_flag(name: str, value: object) -> str:
    if isinstance(value, bool):
        return flag(name if value else f"no_{name}")
    return f"{flag(name)}={as_typed(value)}"


def other_defaults() -> str:
    """The end of train's help: the defaults that go with an agent or a kind of game."""
    records: dict[str, Agent | Kind] = {**AGENTS, **KINDS}
    budgets = [f"{name} {record.steps:,}" for name, record in records.items() if record.steps]
    lines = textwrap.wrap(f"default --steps: {', '.join(budgets)}", 80)
    lines.append(
        "\nother defaults for symbols (such as Discrete), pixels (over 16 a side) and so on:"
    )
    tables = {f"Box actions, {algo}": agent.continuous for algo, agent in AGENTS.items()}
    for name, kind in KINDS.items():
        tables[f"{name}, any agent"] = kind.defaults
        tables |= {f"{name}, {algo}": agent.defaults_for(kind) for algo, agent in AGENTS.items()}
    for title, table in tables.items():
        if flags := [as_flag(*setting) for setting in table.items()]:
            line = f"  {title}: {' '.join(flags)}"
            lines += textwrap.wrap(line, 80, break_on_hyphens=False, subsequent_indent=" " * 6)
    return "\n".join(lines)


def add_calibration(parser: Parser) -> None:
    def region(text: str) -> Region:
        return as_region([int(number) for number in text.split(",")])

    add = parser.add_argument
    box: Config = {"type": region, "metavar": "X,Y,W,H"}
    add("path", type=as_path, metavar="PROFILE", help="a .toml file to make, or to add to")
    add("--field", help="the playing field", **box)
    add("--score", help="the score, with a small margin and room to grow", **box)
    add("--reads", metavar="TEXT", help="the score as shown now; repeat until all digits are seen")
    undo = "take back the last example of the score, or the one that was said to read so"
    add("--undo", nargs="?", const="", metavar="TEXT", help=undo)
    add("--game-over", action="append", help="a sign of game over that is shown now", **box)
    add("--player", help="where the player is now, for a view that follows it", **box)
    add("--keys", nargs="+", type=lambda keys: keys.split(","), help="groups, as in left,right up")
    add("--restart", nargs="*", metavar="KEY", help="the keys that start a new game, in order")
    add("--start", nargs="*", metavar="KEY", help="the keys from the title menu into a game")
    add("--pause", metavar="KEY", help="the key that pauses the game, and lets it go on")
    add("--stop", metavar="KEY", help="the key with which you stop the agent (default: esc)")
    add("--launch", type=command_words, metavar="COMMAND", help="what starts the game, in quotes")
    add("--forget", nargs="+", choices=ENTRIES, metavar="ENTRY", help="remove these entries first")
    add("--rate", type=float, metavar="N", help="decisions a second (default: 10)")
    entries = (f"  {name:10} {meanings(Profile)[name]}" for name in ENTRIES)
    parser.epilog = "\n".join(["a profile's entries, which you may also edit by hand:", *entries])


# == Command line =================================================================================
#
# Each command is a function, and argparse calls it.


def eval_command(runs: list[Path], as_json: bool = False, **options: Any) -> None:
    """One run gets a line for each of its two policies, and several get a table."""
    alone = len(runs) == 1 and is_run(runs[0])
    if as_json or not alone:
        result = evaluate_run(runs[0] if alone else runs, **options)
        return say(json.dumps(result) if as_json else table_of(result["groups"]))
    how = dict.fromkeys(("episodes", "env", "env_args", "network")) | {"seed": 0} | options
    say(score_policy(runs[0], **how)[1])
    if runs[0].is_dir() and (last := last_policy(runs[0])):
        if last == runs[0]:
            return say("That is the best policy, which is also the last.")
        say(f"That is the best policy. The last, {last}:\n{score_policy(last, **how)[1]}")


def watch_command(
    run: Path, env: str | None = None, seed: Any = 0, file: Path | None = None, env_args: Any = None
) -> None:
    if file:
        score = record(run, file, env=env, seed=seed, env_args=env_args)
        return say(f"Recorded an episode with score {score:.5g} in {file}.")
    with opened(run, env, env_args, None, seed) as (policy, make), make(draws=True) as game:
        if kind_of(game).why_single(game):  # it is in plain sight, so it needs no second window
            return say(f"Score {evaluate(policy, [game], 1)[0].score:.5g}.")
        with open_window(policy, game) as window:
            say(f"Score {show(policy, window, fresh_seed()):.5g}.")


def plot_command(runs: list[Path], out: Path = Path("plot.png"), **options: Any) -> None:
    plot(runs, out, **options)
    say(f"Drew {out}.")


def extract_command(algo: str, out: Path | None = None, plain: bool = False) -> None:
    path = out or Path(f"{algo}.py")
    if path.exists():
        raise UserError(f"{path} exists, and may hold your work. Choose another name with --out.")
    write(path, extract(algo, path.name, plain).encode())
    say(f"Wrote {path}. Run it with: {as_command('python', path)}")


def make_parser() -> Parser:
    parser = Parser(description="Teach an agent to play a game. Start with: train --algo dqn")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, call: Callable, job: str) -> Parser:
        sub = commands.add_parser(name, help=job, description=job, allow_abbrev=False)
        sub.set_defaults(call=call)
        sub.argument_default = argparse.SUPPRESS  # the function's own defaults hold
        sub.formatter_class = argparse.RawDescriptionHelpFormatter
        return sub

    sub = add("train", train, "train an agent")
    sub.usage = "%(prog)s (--algo ALGO | --resume RUN) [--env NAME] [settings]"
    sub.description = """\
Train an agent, as in: train --algo dqn --env Acrobot-v1 --minutes 2
Those three flags are all that you need at first. A step, or decision, is one
action in one copy of the game."""
    games = "a Gymnasium id, package:Id, file.py:Factory, package.module:Factory or profile.toml"
    games += " (default: CartPole-v1)"
    sub.add_argument("--algo", choices=AGENTS, help="the agent; if in doubt, dqn")
    sub.add_argument("--env", metavar="NAME", help=games)
    sub.add_argument("--out", metavar="DIR", help="the run's folder (default: a new one in runs/)")
    sub.add_argument(
        "--resume",
        metavar="RUN",
        help="carry on a run, or all seeds in a folder; --steps is the new total",
    )
    sub.add_argument("--seeds", nargs="+", metavar="S", help="a run for each seed, in DIR/seed-S")
    add_settings(sub)
    sub.epilog = other_defaults() + "\n\nThe flags that a beginner needs are at the top."

    scoring = add(
        "eval", eval_command, "score the best and the last policy; several runs give a table"
    )
    watching = add("watch", watch_command, "see a run's best policy play an episode")
    runs = "runs, folders of runs, or patterns"
    scoring.add_argument(
        "runs", type=as_path, nargs="+", metavar="RUN", help=f"{runs}; or .pt files"
    )
    watching.add_argument("run", type=as_path, help="a run's folder, its last.pt or a snapshot")
    for sub in (scoring, watching):
        sub.add_argument("--env", metavar="NAME", help="the game, unless it is a registered id")
        changes = "change or add a keyword argument of the game; repeatable"
        sub.add_argument(
            "--env-arg", dest="env_args", action="append", metavar="KEY=VALUE", help=changes
        )
        sub.add_argument("--seed", help="picks the episodes (default: 0)")
    scoring.add_argument("--episodes", metavar="N", help="how many (default: 100, slow games 20)")
    scoring.add_argument("--json", dest="as_json", action="store_true", help="print one object")
    watching.add_argument(
        "--record", dest="file", type=as_path, help="a .gif or .webp, and no window"
    )

    sub = add("plot", plot_command, "draw runs on one chart, with seeds as a mean and a band")
    sub.add_argument("runs", type=as_path, nargs="+", metavar="RUN", help=runs)
    sub.add_argument("--out", type=as_path, help="the chart (default: plot.png)")
    columns = "the columns of metrics.csv to draw (default: the scores)"
    sub.add_argument("--columns", nargs="+", metavar="NAME", help=columns)
    sub.add_argument("--smooth", metavar="N", help="average each seed's curve over N points")

    sub = add("extract", extract_command, "write one agent as a stand-alone script")
    sub.add_argument("algo", choices=PLAIN | AGENTS, help="the agent")
    sub.add_argument("--plain", action="store_true", help="the textbook version, in one function")
    sub.add_argument("--out", type=as_path, help="the script (default: the agent's name, as a .py)")

    job = "make a desktop game's profile: by questions, or by flags from what the screen shows now"
    add_calibration(add("calibrate", calibrate, job))
    return parser


class Outlet:
    """A stream that falls silent when its reader has gone, as `head` or a closed terminal does."""

    def __init__(self, stream: IO[str]) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> object:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        try:
            self.stream.write(text)
            self.stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.stream.fileno())
        return len(text)

    def flush(self) -> None:
        self.write("")


def run_command(words: Sequence[str] | None) -> int:
    options = vars(make_parser().parse_args(words))
    warn_once.cache_clear()
    try:
        options.pop("call")(**options)
    except Terminated:
        raise
    except SystemExit:  # or a game's exit with 0 would pass for our success
        warn(f"rlgames: the game called sys.exit:\n{traceback.format_exc()}")
        return 1
    return 0


def main(words: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit code."""
    gc.freeze()  # the collector would spend a second re-reading torch's objects, mostly at exit
    with redirect_stdout(Outlet(sys.stdout)), redirect_stderr(Outlet(sys.stderr)):
        try:
            return run_command(words)
        except UserError as error:
            warn(f"rlgames: {error}")
            return 2
        except ChildProcessError as error:  # it holds the only traceback that matters
            warn(f"rlgames: {error}")
            return 1
        except KeyboardInterrupt as error:
            if str(error):
                warn(f"rlgames: {error}.")
            return 130


if __name__ == "__main__":  # run under the module's name, by which workers and games import it too
    sys.exit(importlib.import_module(Path(__file__).resolve().stem).main())
