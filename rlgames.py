"""Deep reinforcement learning in one file: agents that learn to play games on a laptop.

    python rlgames.py train --algo dqn

The file is also a book. Part I is a whole short course: five algorithms, each one function. To use
one in your homework, `python rlgames.py extract dqn --plain` writes it as a script. The later parts
are what `train` runs. To find a chapter, search for its name after "# == ".

    to understand           read the lesson      and then what `train` adds
    double DQN              DQN                  The replay, Double DQN
    the replay buffer       Prioritized replay   The replay, Aids for DQN
    REINFORCE               REINFORCE            Action heads
    A3C                     A3C                  Actor-critics
    PPO                     PPO                  Actor-critics, PPO on rollouts
    environment wrappers    Pixels               The list of wrappers
    what a run does                              Training
    the command line                             Settings, Command line

    I.   The course    The problem, Setting up, Q-learning, DQN, Prioritized replay, Pixels,
                       REINFORCE, A3C, PPO, Running a lesson
    II.  Agents        Parallel environments, Networks, The replay, Double DQN, Aids for DQN,
                       Action heads, Actor-critics, PPO on rollouts, RBI, Encoders, The optimiser,
                       On a GPU, Processes, Settings, Presets
    III. Environments  The list of wrappers, Guards, Observations, Packing, Actions,
                       Scores and caps, Reward shaping, Atari, Mario, Making environments,
                       Kinds of game, Random play
    IV.  Running       Training, Evaluation, Playing for a score, Metrics, Policies, Files,
                       Older runs, Starting a run, Devices and threads, Resuming, Several seeds,
                       Recordings, Experiments, Charts, Tables
    V.   The desktop   Reading a score, Profiles, Screen and keyboard, A program as an environment,
                       Windows and virtual displays, Desktop games, Calibrating
    VI.  Commands      Extracting, Command line

A comment such as (batch, actions) gives a tensor's shape.
"""

from __future__ import annotations

__version__ = "0.2.0"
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


# ###################################### PART I. THE COURSE #######################################

import argparse
import ast
import copy
import csv
import hashlib
import inspect
import json
import linecache
import random
import sys
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent, Normal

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
# step of delay. 1/(1 − γ) steps are the *horizon*: a reward so far away counts about a third.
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
# (REINFORCE, A3C, PPO).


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


def seeded_env(env_id: str, seed: int, **options: Any) -> gym.Env:
    random.seed(seed)
    torch.manual_seed(seed)
    env = gym.make(env_id, **options)
    if not (env.spec and env.spec.max_episode_steps):  # or a policy might go in circles for ever
        env = gym.wrappers.TimeLimit(env, 5000)
    if isinstance(env.action_space, gym.spaces.Box):  # a policy's draw may be out of bounds
        env = gym.wrappers.ClipAction(env)
    env.reset(seed=seed)
    env.action_space.seed(seed)
    # A step says `terminated` if the game is really over, and `truncated` if only its time is up.
    env = gym.wrappers.RecordEpisodeStatistics(env)  # at either end, it fills info["episode"]
    return env  # a wrapper of your own goes here: the score stays the game's own


def is_atari(env_id: str) -> bool:
    return any(mark in env_id for mark in ("ALE/", "NoFrameskip", "ale_py:"))


def vector_env(env_id: str, seed: int, **options: Any) -> gym.Env:
    env = seeded_env(env_id, seed, **options)
    return gym.wrappers.FlattenObservation(env)  # Discrete states go one-hot


def count_actions(env: gym.Env) -> int:
    if not isinstance(env.action_space, gym.spaces.Discrete):
        sys.exit(f"This agent needs Discrete actions, and cannot choose from {env.action_space}.")
    return int(env.action_space.n)


def floats(values: Any, device: str = "cpu") -> Tensor:
    return torch.as_tensor(np.array(values, np.float32), device=device)


def as_columns(transitions: list[tuple], device: str) -> list[Tensor]:
    """Turn rows of (state, action, ...) into a tensor of states, a tensor of actions, and so on."""
    return [floats(column, device) for column in zip(*transitions)]


class ScaleInputs(nn.Module):
    """A speed of 0.01 may matter as much as a height of 500, yet a new network hardly notices it.
    So we watch random play, and scale each input's usual values to about ±1."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__()
        seen = [env.reset()[0]]
        while len(seen) < 1000:
            obs, _, terminated, truncated, _ = env.step(env.action_space.sample())
            seen.append(env.reset()[0] if terminated or truncated else obs)
        low, median, high = floats(np.percentile(seen, [25, 50, 75], axis=0))
        self.centre = nn.Buffer(median)  # a buffer is saved with the weights, but is not learned
        self.spread = nn.Buffer(torch.where(high > low, 1.5 * (high - low), 1))

    def forward(self, obs: Tensor) -> Tensor:
        return (obs - self.centre) / self.spread


def mlp(env: gym.Env, outputs: int, width: int = 128) -> nn.Sequential:
    layers = nn.Sequential(ScaleInputs(env))
    for inputs in gym.spaces.flatdim(env.observation_space), width:  # two hidden layers
        # LayerNorm keeps the size of the features from drifting as the weights change.
        layers.extend([nn.Linear(inputs, width), nn.LayerNorm(width), nn.ReLU()])
    return layers.append(nn.Linear(width, outputs))


def discounted_sums(terms: Tensor, discounts: Tensor, tail: Tensor | float = 0.0) -> Tensor:
    """sums[t] = terms[t] + discounts[t]·sums[t+1], where `tail` stands for all after the last."""
    sums = torch.zeros_like(terms)
    for t in reversed(range(len(terms))):
        tail = terms[t] + discounts[t] * tail
        sums[t] = tail
    return sums


def schedule(points: str) -> Callable:
    """A function of the step. "0:1,500:0.1" falls from 1 to 0.1 by step 500, and "0.1" stays."""
    if ":" not in points:
        points = f"0:{points}"
    steps, values = np.array([point.split(":") for point in points.split(",")], float).T
    return lambda step: np.interp(step, steps, values)


def print_numbers(step: int, **numbers: float) -> None:
    print(step, numbers)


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


class Table(nn.Module):
    """Lets a table stand in for a network, where that is evaluated and saved."""

    def __init__(self, q: np.ndarray) -> None:
        super().__init__()
        self.q = nn.Buffer(torch.from_numpy(q))  # the very same numbers, and not a copy

    def forward(self, states: Tensor) -> Tensor:
        return self.q[states.long()]


def q_learning(
    env_id: str = "FrozenLake-v1",
    steps: int = 1_000_000,
    seed: int = 0,
    gamma: float = 0.99,
    lr: float = 0.2,  # α, at first; it falls to 0
    epsilon: str | None = None,  # as in 0:1,5000:0.1; left out, from 1 to 0 in steps / 2
    make_env: Callable = seeded_env,
    log: Callable = print_numbers,  # log(step, name=number) makes a curve of any number
    watch: Callable = lambda step, network: None,  # a script loads, evaluates and saves it here
) -> Table:
    env = make_env(env_id, seed)
    if not isinstance(env.observation_space, gym.spaces.Discrete):
        sys.exit(f"A table needs Discrete states, which {env_id} lacks. Use DQN.")
    n_actions = count_actions(env)
    q = np.zeros((env.observation_space.n, n_actions))
    table = Table(q)
    watch(0, table)
    epsilon_at = schedule(epsilon or f"0:1,{steps / 2}:0")

    state, _ = env.reset()
    for step in range(1, steps + 1):
        if random.random() < epsilon_at(step):
            action = random.randrange(n_actions)
        else:  # break ties at random: an argmax over zeros would always go the same way
            action = random.choice(np.flatnonzero(q[state] == q[state].max()).tolist())
        next_state, reward, terminated, truncated, info = env.step(action)

        td_target = reward + gamma * (1 - terminated) * q[next_state].max()  # Bellman, sampled
        td_error = td_target - q[state, action]
        alpha = lr * (1 - step / steps) ** 3  # small steps at the end average out the game's luck
        q[state, action] += alpha * td_error

        state = env.reset()[0] if terminated or truncated else next_state
        if "episode" in info:
            log(step, score=info["episode"]["r"], length=info["episode"]["l"])
        watch(step, table)
    return table


# Try: python rlgames.py extract qlearning; python qlearning.py
# learns to reach the goal in about 74% of its episodes, which is all that this slippery ice allows.
# Add --epsilon 0: with no exploration, it stays below 10%.


# == DQN ==========================================================================================
#
# Most games have too many states for a table. So DQN (Mnih et al., 2015) makes Q a network, and
# moves Q(s, a) towards the TD target, r + γ·max Q(s', ·), by gradient steps. But a network, a
# target that bootstraps and data from another policy are the *deadly triad*: together they can
# make Q diverge. Two aids keep it steady:
#
# - Successive transitions look alike, and a network that trains on them in order forgets the rest.
#   So it learns from random batches out of a *replay buffer*, which older policies have filled.
# - A gradient step would move the TD target too. So that comes from the *target network*, a copy
#   that is refreshed only now and then.
#
# The max of noisy guesses is too high on average. Against this *overestimation*, *double DQN* (van
# Hasselt et al., 2016) lets the network choose the next action, and the target network value it.
#
# With one real reward in a target, news travels back one step each time that the target network is
# refreshed. An *n-step* target has n real rewards, so news is quicker and the guess counts less.
# Its later actions were an older policy's, which biases it, so n stays small:
#
#     TD target  =  r[t] + ... + γⁿ⁻¹·r[t+n−1]  +  γⁿ·Q_target(s[t+n], argmax_a Q(s[t+n], a))
#
# Two actions may be worth 100 and 99.9. Then a little noise swaps them, and a good policy is lost.
# *Advantage learning* (Baird, 1999) lowers a worse action's target by a share of its *gap* to the
# best. The best action and its value stay as they are. The textbook's DQN has n = 1 and gap = 0.


class ReplayBuffer:
    def __init__(self, size: int) -> None:
        self.transitions: deque = deque(maxlen=size)

    def add(self, transition: tuple) -> None:
        self.transitions.append(transition)

    def sample(self, batch_size: int) -> tuple[list[tuple], Tensor]:
        """A batch, and each transition's weight in the loss. Here they all count the same."""
        return random.choices(self.transitions, k=batch_size), torch.ones(batch_size)

    def update(self, td_errors: Tensor) -> None:
        """Does nothing. A buffer that draws large TD errors more often would note them here."""


def plain_dqn(
    env_id: str = "CartPole-v1",
    steps: int = 25_000,
    seed: int = 0,
    device: str = "cpu",
    gamma: float = 0.99,  # the discount
    lr: float = 2e-3,  # the learning rate at first; it falls to 0, so that Q settles
    epsilon: str | None = None,  # as in 0:1,5000:0.1; left out, from 1 to 0.02 in steps / 7
    double: bool = True,  # double DQN
    n_step: int = 4,  # real rewards in a TD target
    gap: float = 0.5,  # the share, in advantage learning
    batch_size: int = 128,
    replay_size: int = 100_000,
    update_every: int = 4,  # steps between gradient steps
    target_every: int = 75,  # steps between copies to the target network
    make_env: Callable = vector_env,
    make_network: Callable = mlp,
    make_buffer: Callable = ReplayBuffer,
    log: Callable = print_numbers,  # log(step, name=number) makes a curve of any number
    watch: Callable = lambda step, network: None,  # a script loads, evaluates and saves it here
) -> nn.Module:
    env = make_env(env_id, seed)
    n_actions = count_actions(env)
    network = make_network(env, n_actions).to(device)
    watch(0, network)
    target_network = copy.deepcopy(network)
    optimiser = torch.optim.Adam(network.parameters(), lr, fused=True)
    replay_buffer = make_buffer(replay_size)
    epsilon_at = schedule(epsilon or f"0:1,{steps / 7}:0.02")
    recent: deque = deque()  # the latest steps, which wait for their n rewards

    obs, _ = env.reset()
    first_obs = obs
    episode_rewards = []
    for step in range(1, steps + 1):
        if random.random() < epsilon_at(step):  # ε-greedy
            action = random.randrange(n_actions)
        else:
            with torch.no_grad():
                action = network(floats(obs, device)).argmax().item()
        next_obs, reward, terminated, truncated, info = env.step(action)
        done = terminated or truncated
        recent.append((obs, action, reward))
        # Store the oldest step once it has n rewards. At an episode's end, store all that wait.
        while len(recent) == n_step or (done and recent):
            reward_sum = sum(gamma**k * r for k, (_, _, r) in enumerate(recent))
            discount = gamma ** len(recent) * (1 - terminated)  # after a time-out, s' has a value
            old_obs, old_action, _ = recent.popleft()
            replay_buffer.add((old_obs, old_action, reward_sum, next_obs, discount))
        episode_rewards.append(reward)
        obs = env.reset()[0] if done else next_obs
        if "episode" in info:
            log(step, score=info["episode"]["r"], length=info["episode"]["l"])
        if done:  # a prediction that stays above the real return is overestimation
            predicted = network(floats(first_obs, device)).max().item()  # max Q(s[0], ·)
            real = sum(gamma**t * r for t, r in enumerate(episode_rewards))  # G[0]
            log(step, predicted_return=predicted, real_return=real)
            first_obs = obs
            episode_rewards.clear()

        if step % update_every == 0 and step >= batch_size + n_step:
            batch, weights = replay_buffer.sample(batch_size)
            states, actions, rewards, next_states, discounts = as_columns(batch, device)
            with torch.no_grad():  # the guess moves towards the target, never the other way
                next_q = target_network(next_states)  # (batch, actions)
                choosing_q = network(next_states) if double else next_q
                best_action = choosing_q.argmax(dim=1, keepdim=True)
                next_value = next_q.gather(1, best_action).squeeze(1)
                td_target = rewards + discounts * next_value  # n = 1: r + γ·(1 − terminated)·V(s')
            all_q = network(states)
            q = all_q.gather(1, actions.long().unsqueeze(1)).squeeze(1)  # Q(s, a)
            td_target -= gap * (all_q.amax(dim=1) - q).detach()  # which is 0 for the best action
            # The Huber loss is a square near 0 and a line further out, so no one error dominates.
            losses = nn.functional.huber_loss(q, td_target, reduction="none")
            loss = (weights.to(device) * losses).mean()
            optimiser.param_groups[0]["lr"] = lr * (1 - step / steps)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            replay_buffer.update(td_target - q.detach())
            if step % (25 * update_every) == 0:
                log(step, loss=loss.item(), epsilon=epsilon_at(step))
        if step % target_every == 0:
            target_network.load_state_dict(network.state_dict())
        watch(step, network)
    return network


class Casino(gym.Env):
    """In each of seven rooms, one action opens the door and pays 1. The 15 others play a slot
    machine that loses on average. So a predicted_return above 7 is overestimation. To see it, run
    --env Casino-v0 --n-step 1 with and without --no-double."""

    observation_space = gym.spaces.Box(0, 7, (1,))
    action_space = gym.spaces.Discrete(16)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self.room = 0
        return np.array([self.room], np.float32), {}

    def step(self, action: int) -> tuple:
        opens = action == 3 * self.room % 16
        self.room += opens
        reward = 1.0 if opens else self.np_random.normal(-0.35, 1.5)
        return np.array([self.room], np.float32), reward, self.room == 7, False, {}


gym.register("Casino-v0", Casino, max_episode_steps=100)  # type: ignore[arg-type]

# Try: python rlgames.py extract dqn --plain; python dqn.py --env Casino-v0 --n-step 1
# and again with --no-double. With double DQN, the predicted_return peaks at about 9. Without it,
# the luckiest slot machine wins each max, and it peaks at about 16.


# == Prioritized replay ===========================================================================
#
# Uniform draws spend most of a batch on transitions that the network already gets right.
# *Prioritized replay* (Schaul et al., 2016) draws transition i more often if its last TD error δ[i]
# was large. But that changes the mean which the loss estimates, so an *importance-sampling weight*
# w[i] shrinks the loss of those that are drawn too often. With N transitions in the buffer:
#
#     P(i)  =  |δ[i]|^α / Σ_k |δ[k]|^α          w[i]  =  (N·P(i))^−β
#
# The weights are then divided by the batch's largest, so that they only ever shrink a loss.
# With α = 0 the draws are uniform. With β = 1 the weights undo the bias in full, which matters most
# near the end, so β rises to 1. A draw here reads all N priorities, which suits a small buffer.


class PrioritizedBuffer:
    def __init__(self, size: int, steps: int, alpha: float = 0.6) -> None:
        self.transitions: dict[int, tuple] = {}  # by slot
        self.priorities = torch.zeros(size)  # |δ|^α for each slot
        self.highest = 1.0  # the highest priority so far
        self.added = 0
        self.steps = steps
        self.alpha = alpha

    def add(self, transition: tuple) -> None:
        slot = self.added % len(self.priorities)  # once the buffer is full, that of the oldest
        self.transitions[slot] = transition
        self.priorities[slot] = self.highest  # its TD error is unknown, so have it drawn soon
        self.added += 1

    def sample(self, batch_size: int) -> tuple[list[tuple], Tensor]:
        priorities = self.priorities[: len(self.transitions)]
        probabilities = priorities / priorities.sum()
        self.drawn = torch.multinomial(probabilities, batch_size, replacement=True)
        beta = 0.4 + 0.6 * self.added / self.steps  # from 0.4 to 1 over the run
        weights = (len(self.transitions) * probabilities[self.drawn]) ** -beta
        batch = [self.transitions[slot] for slot in self.drawn.tolist()]
        return batch, weights / weights.max()  # their ratios undo the bias; none is above 1

    def update(self, td_errors: Tensor) -> None:
        priorities = (td_errors.abs().cpu() + 1e-3) ** self.alpha  # none may fall to 0
        self.priorities[self.drawn] = priorities
        self.highest = max(self.highest, priorities.max().item())


# Try: python rlgames.py extract dqn; python dqn.py --env Taxi-v4 --steps 40000 --n-step 1
# has learned little by then, and training ends below −200. Add --prioritized, which replays the
# rare deliveries more often, and it ends near −170. Where chance rules, we saw no gain.


# == Pixels =======================================================================================
#
# A screen has 100,000 numbers, and one frame does not show which way the ball flies. Mnih et al.
# (2015) mend that around the agent, whose loop stays as it is. *Wrappers* shrink the frames and
# stack the last four, and a *convolutional network* looks for the same shapes all over them.
# Frames stay bytes, a quarter of the size of floats, until they go into the network: a stack of
# four takes 28 kB, and 50,000 of them 1.4 GB.
#
# PongNoFrameskip-v4 is that paper's Pong. Ids such as ALE/Pong-v5 add *sticky actions*: in one
# frame of four, the joystick stays as it was. Write other Atari ids as in ale_py:Pong-v4.


class NatureCNN(nn.Sequential):
    """The network of that paper, which appeared in Nature."""

    def __init__(self, env: gym.Env, outputs: int) -> None:
        super().__init__(
            nn.Conv2d(4, 32, kernel_size=8, stride=4),  # four frames of 84×84 become 20×20
            nn.ReLU(),
            nn.Conv2d(32, 64, kernel_size=4, stride=2),  # 9×9
            nn.ReLU(),
            nn.Conv2d(64, 64, kernel_size=3),  # 7×7
            nn.ReLU(),
            nn.Flatten(start_dim=-3),  # the last three axes, of one observation or of a batch
            nn.Linear(64 * 7 * 7, 512),
            nn.ReLU(),
            nn.Linear(512, outputs),
        )

    def forward(self, obs: Tensor) -> Tensor:
        return super().forward(obs / 255)


class EpisodicLife(gym.Wrapper):
    """End the agent's episode at a lost life. Only the end of the whole game has a score."""

    lives = 0
    mid_game = False

    def step(self, action: int) -> tuple:
        obs, reward, terminated, truncated, info = self.env.step(action)
        lost_life = info["lives"] < self.lives
        self.lives = info["lives"]
        self.mid_game = lost_life and not (terminated or truncated)
        return obs, reward, terminated or lost_life, truncated, info

    def reset(self, **options: Any) -> tuple:
        if self.mid_game:  # play on, or the agent would never see a later life
            obs, _, _, _, info = self.env.step(0)  # action 0 does nothing
        else:
            obs, info = self.env.reset(**options)
        self.lives = info["lives"]
        return obs, info


class FireReset(gym.Wrapper):
    """Press FIRE at the start of each episode."""

    def reset(self, **options: Any) -> tuple:
        self.env.reset(**options)
        obs, _, _, _, info = self.env.step(1)  # action 1 is FIRE
        return obs, info


def pixel_env(env_id: str, seed: int, **options: Any) -> gym.Env:
    if is_atari(env_id):
        import ale_py  # noqa: F401 (it registers the games: pip install ale-py)

        options |= dict(frameskip=1)  # or we would skip frames twice
        env = seeded_env(env_id, seed, max_episode_steps=108_000, **options)  # half an hour
        env = gym.wrappers.AtariPreprocessing(
            env,
            noop_max=30,  # no-op reset: wait up to 30 frames, so that no opening can be memorised
            # Max-and-skip: hold each action for 4 frames, which saves time. Show the max of the
            # last two, since some sprites are drawn only in every other frame.
            frame_skip=4,
            screen_size=84,  # 84×84 is enough...
            grayscale_obs=True,  # ...and so is grey, which makes a frame 14 times smaller in all
        )
        env = EpisodicLife(env)  # a lost life is terminal, and so felt at once; Pong has no lives
        action_names = env.get_wrapper_attr("get_action_meanings")()
        if action_names[1] == "FIRE":
            env = FireReset(env)  # some games stand still until FIRE is pressed
        env = gym.wrappers.ClipReward(env, -1, 1)  # one learning rate then suits every game
    else:
        env = seeded_env(env_id, seed, **options)
        env = gym.wrappers.ResizeObservation(env, (84, 84))
        if env.observation_space.shape != (84, 84):  # it is in colour
            env = gym.wrappers.GrayscaleObservation(env)
    return gym.wrappers.FrameStackObservation(env, 4)  # a stack shows motion: (4, 84, 84)


# Try: python rlgames.py extract dqn; python dqn.py --env ALE/MsPacman-v5 --steps 28000
# takes five or ten minutes on one core. Our run closed with a score of 687, where random play gets
# 260. Add --record pacman.gif to see it play. The paper trained for 50 million steps.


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


class Actor(nn.Module):
    """The policy π(·|s). Over Discrete actions it is a softmax. Over *continuous* ones it is a
    Gaussian: the network gives its mean, and its spread is a learned weight."""

    def __init__(self, env: gym.Env, make_network: Callable) -> None:
        super().__init__()
        self.continuous = isinstance(env.action_space, gym.spaces.Box)
        outputs = gym.spaces.flatdim(env.action_space) if self.continuous else count_actions(env)
        self.network = make_network(env, outputs)
        for weights in list(self.network.parameters())[-2:]:  # of the last layer
            weights.data *= 0.01  # so that π begins with no favourite action
        if self.continuous:
            self.log_std = nn.Parameter(torch.zeros(outputs))

    def forward(self, obs: Tensor) -> Distribution:
        if self.continuous:
            gaussian = Normal(self.network(obs), self.log_std.exp())
            return Independent(gaussian, 1)  # which sums log π over an action's parts
        return Categorical(logits=self.network(obs))


def plain_reinforce(
    env_id: str = "CartPole-v1",
    steps: int = 60_000,
    seed: int = 0,
    device: str = "cpu",
    gamma: float = 0.99,
    lr: float = 1e-3,
    batch_episodes: int = 4,
    baseline: bool = True,
    make_env: Callable = vector_env,
    make_network: Callable = mlp,
    log: Callable = print_numbers,  # log(step, name=number) makes a curve of any number
    watch: Callable = lambda step, network: None,  # a script loads, evaluates and saves it here
) -> nn.Module:
    env = make_env(env_id, seed)
    actor = Actor(env, make_network).to(device)
    watch(0, actor)
    optimiser = torch.optim.Adam(actor.parameters(), lr)
    batch = []
    episodes = 0

    obs, _ = env.reset()
    for step in range(1, steps + 1):
        with torch.no_grad():
            action = actor(floats(obs, device)).sample().tolist()  # an int, or a list of floats
        next_obs, reward, terminated, truncated, info = env.step(action)
        done = terminated or truncated
        batch.append((obs, action, reward, done))
        obs = env.reset()[0] if done else next_obs
        episodes += done
        if "episode" in info:
            log(step, score=info["episode"]["r"], length=info["episode"]["l"])

        if episodes == batch_episodes:
            states, actions, rewards, dones = as_columns(batch, device)
            returns = discounted_sums(rewards, gamma * (1 - dones))  # G[t] = r[t] + γ·G[t+1]
            advantages = returns - returns.mean() if baseline else returns
            pi = actor(states)
            loss = -(pi.log_prob(actions) * advantages).mean()  # minus, since Adam goes downhill
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            log(step, loss=loss.item(), entropy=pi.entropy().mean().item())
            batch.clear()  # on-policy: these episodes are of no more use
            episodes = 0
        watch(step, actor)
    return actor


# Try: python rlgames.py extract reinforce --plain; python reinforce.py
# closes with a score of 500. Add --gamma 0. CartPole pays 1 whatever we do, so every return is now
# the same, every advantage is 0, and nothing is learned.


# == A3C ==========================================================================================
#
# A policy gradient from whole episodes comes late and is noisy. So beside the policy π(a|s), the
# *actor*, learn a *critic* V(s). Play a *rollout* of n steps, and let V stand in for all the rest.
# That is the *n-step return* G, and V is its baseline too. A small n has less variance, but more
# bias from the critic's errors. A rollout's first step sums n rewards, and its last only one.
#
#     G[t]  =  r[t] + γ·r[t+1] + ... + γⁿ⁻¹·r[t+n−1] + γⁿ·V(s[t+n])      A[t]  =  G[t] − V(s[t])
#     loss  =  −log π(a[t]|s[t])·A[t]  +  ½·(G[t] − V(s[t]))²  −  β·H(π(·|s[t]))
#
# A is the *advantage*, and in the first term it counts as a constant. H = −Σ π·log π is the
# *entropy*, and its bonus keeps the policy exploring.
#
# The steps of one rollout look alike, and an on-policy method may not mix in old ones. So A3C, the
# asynchronous advantage actor-critic (Mnih et al., 2016), has several *workers*, each a process
# with its own environment. Each applies its gradients to shared weights, and waits for no other.


def plain_a3c_worker(
    rank: int,  # this worker's number
    shared: nn.ModuleList,
    optimiser: torch.optim.Optimizer,
    reports: Any,  # a queue to the main process
    make_env: Callable,
    env_id: str,
    seed: int,
    steps: int,
    device: str,
    gamma: float,
    rollout: int,
    entropy: float,
) -> None:
    torch.set_num_threads(1)  # leave the other cores to the other workers
    env = make_env(env_id, 1000 * seed + rank)  # no two workers play the same episodes
    local = copy.deepcopy(shared).to(device)  # holds still while others change the shared weights
    actor, critic = local
    transitions = []

    obs, _ = env.reset()
    for step in range(1, steps + 1):
        with torch.no_grad():
            action = actor(floats(obs, device)).sample().tolist()
        next_obs, reward, terminated, truncated, info = env.step(action)
        done = terminated or truncated
        transitions.append((obs, action, reward, terminated))  # a time-out bootstraps
        obs = env.reset()[0] if done else next_obs
        if "episode" in info:
            reports.put((rank, step, dict(score=info["episode"]["r"], length=info["episode"]["l"])))

        if len(transitions) == rollout or done:
            states, actions, rewards, terminals = as_columns(transitions, device)
            last_value = critic(floats(next_obs, device)).item()  # V(s[t+n]), with no gradient
            n_step_returns = discounted_sums(rewards, gamma * (1 - terminals), last_value)
            advantages = n_step_returns - critic(states).squeeze(1)
            pi = actor(states)
            actor_loss = -pi.log_prob(actions) * advantages.detach()  # only the actor learns here
            critic_loss = 0.5 * advantages**2
            # A sum, not a mean, so that each step counts the same in a short rollout too.
            loss = (actor_loss + critic_loss - entropy * pi.entropy()).sum()
            gradients = torch.autograd.grad(loss, list(local.parameters()))
            for weights, gradient in zip(shared.parameters(), gradients):
                weights.grad = gradient.cpu()  # .grad is not shared: each process has its own
            optimiser.step()  # changes the shared weights, with no lock ("Hogwild")
            local.load_state_dict(shared.state_dict())  # catch up with all the workers
            reports.put((rank, step, dict(loss=loss.item())))
            transitions.clear()


def plain_a3c(
    env_id: str = "CartPole-v1",
    steps: int = 70_000,  # of all the workers together
    seed: int = 0,  # the workers race, so no run repeats exactly
    device: str = "cpu",  # where workers compute; the shared weights stay on the CPU
    gamma: float = 0.99,
    lr: float = 1e-4,
    critic_lr: float = 3e-3,  # higher, since the critic must keep up with the actor
    actors: int = 2,  # how many workers
    rollout: int = 64,  # n
    entropy: float = 0.01,  # β, the weight of the entropy bonus
    make_env: Callable = vector_env,
    make_network: Callable = mlp,
    log: Callable = print_numbers,  # log(step, name=number) makes a curve of any number
    watch: Callable = lambda step, network: None,  # a script loads, evaluates and saves it here
) -> nn.Module:
    if __name__ == "__main__" and "ipykernel" in sys.modules:
        sys.exit("Workers need a file. Head this cell with %%writefile a3c.py, and run that file.")
    env = make_env(env_id, seed)
    actor = Actor(env, make_network)
    critic = make_network(env, 1)
    watch(0, actor)
    shared = nn.ModuleList([actor, critic]).share_memory()  # one copy, seen by every process
    # Adam divides the gradient's mean by its root mean square + eps. Workers that race can read a
    # new mean with an old square of 0, and the usual eps of 1e-8 would then wreck the actor.
    optimiser = torch.optim.Adam(actor.parameters(), lr, eps=1e-3)
    optimiser.add_param_group({"params": critic.parameters(), "lr": critic_lr})
    for weights in shared.parameters():  # left to itself, Adam would make these anew in each worker
        optimiser.state[weights] = {
            "step": torch.zeros(()).share_memory_(),
            "exp_avg": torch.zeros_like(weights).share_memory_(),  # the gradient's running mean
            "exp_avg_sq": torch.zeros_like(weights).share_memory_(),  # and that of its square
        }

    reports = torch.multiprocessing.get_context("spawn").SimpleQueue()
    settings = make_env, env_id, seed, steps // actors, device, gamma, rollout, entropy
    workers = torch.multiprocessing.spawn(  # gives each its rank, and then these arguments
        plain_a3c_worker, (shared, optimiser, reports, *settings), actors, join=False, daemon=True
    )
    played = [0] * actors  # the steps of each
    finished = False
    while not finished:
        finished = workers.join(timeout=0.02)  # this also raises a worker's error
        while not reports.empty():
            rank, step, numbers = reports.get()
            played[rank] = step
            log(sum(played), **numbers)
            watch(sum(played), actor)
    return actor


# Try: python rlgames.py extract a3c --plain; python a3c.py
# gets to training scores of 300 to 500. Add --entropy 10. Now it pays better to stay undecided than
# to balance well, and they end below 100. Only evaluation, which never explores, still does well.


# == PPO ==========================================================================================
#
# A policy gradient holds only near the policy that played, so a *rollout* of steps is good for one
# small update. PPO, proximal policy optimisation (Schulman et al., 2017), takes many. Its *actor* π
# climbs ρ·A, where A is an action's *advantage* and the *ratio* ρ says how much likelier the action
# has become. Once ρ has moved by ε in the direction that A asks for, a clip takes the gain away:
#
#     ρ  =  π(a|s) / π_old(a|s)          objective  =  min( ρ·A, clip(ρ, 1 − ε, 1 + ε)·A )
#
# A comes from the TD errors δ of a *critic* V(s), by *generalised advantage estimation* (GAE;
# Schulman et al., 2016). λ = 0 trusts the critic, and has its bias. λ = 1 sums the real rewards,
# and has their variance.
#
#     δ[t]  =  r[t] + γ·V(s[t+1]) − V(s[t])          A[t]  =  δ[t] + γ·λ·A[t+1]


def plain_ppo(
    env_id: str = "CartPole-v1",
    steps: int = 60_000,
    seed: int = 0,
    device: str = "cpu",
    gamma: float = 0.99,
    gae_lambda: float = 0.95,
    lr: float = 1e-3,  # at first; it falls to 0
    rollout: int = 1024,  # steps between updates
    epochs: int = 10,  # passes over each rollout
    batch_size: int = 128,
    clip: float = 0.2,  # ε
    entropy: float = 0.01,  # the weight of a bonus for an undecided policy, which explores
    make_env: Callable = vector_env,
    make_network: Callable = mlp,
    log: Callable = print_numbers,  # log(step, name=number) makes a curve of any number
    watch: Callable = lambda step, network: None,  # a script loads, evaluates and saves it here
) -> nn.Module:
    env = make_env(env_id, seed)
    actor = Actor(env, make_network).to(device)
    critic = make_network(env, 1).to(device)
    watch(0, actor)
    # A critic would take long to grow to returns of −500, and meanwhile its advantages would be
    # noise. So this wrapper divides each reward by the spread of the returns so far.
    env = gym.wrappers.NormalizeReward(env, gamma)
    optimiser = torch.optim.Adam([*actor.parameters(), *critic.parameters()], lr, fused=True)
    transitions = []

    obs, _ = env.reset()
    for step in range(1, steps + 1):
        with torch.no_grad():
            action = actor(floats(obs, device)).sample().tolist()  # an int, or a list of floats
        next_obs, reward, terminated, truncated, info = env.step(action)
        done = terminated or truncated
        transitions.append((obs, action, reward, next_obs, terminated, done))
        obs = env.reset()[0] if done else next_obs
        if "episode" in info:
            log(step, score=info["episode"]["r"], length=info["episode"]["l"])
        watch(step, actor)
        if len(transitions) < rollout:
            continue

        states, actions, rewards, next_states, terminals, dones = as_columns(transitions, device)
        transitions.clear()
        with torch.no_grad():
            old_log_probs = actor(states).log_prob(actions)
            values = critic(states).squeeze(1)
            next_values = critic(next_states).squeeze(1)
        td_errors = rewards + gamma * (1 - terminals) * next_values - values  # time-outs bootstrap
        # GAE. Its sum stops at either kind of end, since the next row is of another episode.
        advantages = discounted_sums(td_errors, gamma * gae_lambda * (1 - dones))
        returns = advantages + values  # the critic's targets: A = G − V, so G = A + V
        # With a mean of 0 and a standard deviation of 1, the actor's loss has no unit of reward.
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)

        spent = (step - rollout) / steps  # the share of the run before this rollout
        optimiser.param_groups[0]["lr"] = lr * (1 - spent)  # it falls, so that the policy settles
        for _ in range(epochs):
            for batch in torch.randperm(rollout).split(batch_size):  # shuffled row numbers
                pi = actor(states[batch])
                ratio = (pi.log_prob(actions[batch]) - old_log_probs[batch]).exp()
                clipped = ratio.clamp(1 - clip, 1 + clip)
                objective = torch.min(ratio * advantages[batch], clipped * advantages[batch])
                critic_loss = 0.5 * (returns[batch] - critic(states[batch]).squeeze(1)) ** 2
                loss = (-objective + critic_loss - entropy * pi.entropy()).mean()
                optimiser.zero_grad()
                loss.backward()
                optimiser.step()
        log(step, critic_loss=critic_loss.mean().item(), entropy=pi.entropy().mean().item())
    return actor


# Try: python rlgames.py extract ppo --plain; python ppo.py --env Pendulum-v1
# swings the pendulum up, and closes with about −165. Add --clip 1000: no clip. Ten epochs now carry
# π far from the policy that played, and it closes below −700.


# == Running a lesson =============================================================================
#
# The rest is plumbing, which you need not read: flags, evaluation, files and a film.


def best_actions(network: nn.Module, observations: list) -> list:
    """With no exploration: the highest Q-value, the likeliest action, or a Gaussian's mean."""
    with torch.no_grad():
        output = network(floats(observations))
    return (output.argmax(dim=1) if isinstance(output, Tensor) else output.mode).tolist()


def evaluate(network: nn.Module, envs: list[gym.Env]) -> list[float]:
    """The score of one episode in each environment. They play side by side, which is quicker."""
    playing = {env: env.reset()[0] for env in envs}  # each one's observation
    while playing:
        for env, action in zip(list(playing), best_actions(network, list(playing.values()))):
            playing[env], _, terminated, truncated, info = env.step(action)
            if terminated and "lives" in info and "episode" not in info:  # Atari has more lives
                playing[env], _ = env.reset()
            elif terminated or truncated:
                del playing[env]
    return [env.get_wrapper_attr("episode_returns") for env in envs]


def record_gif(network: nn.Module, env: gym.Env, path: Path) -> None:
    from PIL import Image  # pip install pillow

    obs, _ = env.reset()
    frames = []
    for _ in range(1000):  # one episode, or this much of it
        picture = Image.fromarray(np.asarray(env.render()))
        frames.append(picture.quantize(method=Image.Quantize.FASTOCTREE))  # a GIF has 256 colours
        obs, _, terminated, truncated, _ = env.step(best_actions(network, [obs])[0])
        if terminated or truncated:
            break
    path.parent.mkdir(parents=True, exist_ok=True)
    frames[0].save(path, "GIF", save_all=True, append_images=frames[1:], duration=40, loop=0)


class CsvFile:
    """Each row is written at once, so that a crash loses none. A row may bring new columns."""

    def __init__(self, folder: Path | None, name: str, columns: list[str]) -> None:
        self.path = folder / name if folder else None
        self.columns = columns
        self.rows: list[dict] = []

    def add(self, **row: float) -> None:
        new_columns = [name for name in row if name not in self.columns]
        anew = new_columns or not self.rows
        self.columns += new_columns
        self.rows.append(row)
        if self.path:
            with open(self.path, "w" if anew else "a", newline="") as file:
                writer = csv.DictWriter(file, self.columns, lineterminator="\n")
                if anew:
                    writer.writeheader()
                writer.writerows(self.rows if anew else [row])


class Report:
    """Its methods are a lesson's `log` and `watch`."""

    def __init__(self, args: argparse.Namespace, config: dict) -> None:
        self.args = args
        self.config = config
        self.every = args.eval_every or max(args.steps // 10, 100)
        self.envs = self.fresh_envs(args.eval_episodes, first_seed=1_000_000)
        self.episodes = CsvFile(args.out, "episodes.csv", ["episode", "step", "score", "length"])
        self.metrics = CsvFile(args.out, "metrics.csv", ["step", "score", "eval_score", "eval_std"])
        self.networks: dict[str, nn.Module] = {}  # by the name of each one's file
        self.best_score = -np.inf
        self.next_look = 0

    def fresh_envs(self, count: int, first_seed: int) -> list[gym.Env]:
        first_seed += 1000 * self.args.seed
        return [self.args.make_env(self.args.env, first_seed + i) for i in range(count)]

    def log(self, step: int, **numbers: float) -> None:
        numbers = {name: x.item() if torch.is_tensor(x) else x for name, x in numbers.items()}
        if {"score", "length"} <= numbers.keys():  # an episode has ended
            episode = len(self.episodes.rows) + 1
            score = float(numbers["score"])
            self.episodes.add(
                episode=episode, step=step, score=score, length=int(numbers["length"])
            )
            print(f"{episode},{score}", flush=True)
            numbers["score"] = np.mean([row["score"] for row in self.episodes.rows[-20:]])
        self.metrics.add(step=step, **numbers)

    def watch(self, step: int, network: nn.Module) -> None:
        if not self.networks:
            self.begin(network)
        self.networks["model.pt"] = network
        self.step = step
        if self.next_look <= step < self.args.steps:  # the last look comes after the lesson
            self.look(step)

    def begin(self, network: nn.Module) -> None:
        if self.args.load:
            try:
                network.load_state_dict(torch.load(self.args.load, "cpu"))
            except Exception as error:
                sys.exit(f"Cannot load {self.args.load}: {' '.join(str(error).split()):.300}")
        if self.args.out:
            self.args.out.mkdir(parents=True, exist_ok=True)
            text = json.dumps(self.config, indent=2, default=str)
            (self.args.out / "config.json").write_text(text)

    def look(self, step: int) -> None:
        frozen = copy.deepcopy(self.networks["model.pt"]).cpu().eval()
        scores = evaluate(frozen, self.envs)
        mean = float(np.mean(scores))
        std = float(np.std(scores))
        self.log(step, eval_score=mean, eval_std=std)
        print(f"step {step:,}: eval_score {mean:.4g} ± {std:.3g} (std)", file=sys.stderr)
        if mean >= self.best_score:
            self.best_score = mean
            self.best_step = step
            self.networks["best_model.pt"] = frozen
        self.save()
        self.next_look = (step // self.every + 1) * self.every

    def save(self) -> None:
        if self.args.out:
            for name, network in self.networks.items():
                torch.save(network.state_dict(), self.args.out / name)


def number_or_word(text: str) -> object:
    try:
        return ast.literal_eval(text)
    except (SyntaxError, ValueError):
        return text


def parser_for(lesson: Callable) -> argparse.ArgumentParser:
    """A flag for each of the lesson's arguments, also for one that you add."""
    about = f"Most flags are the arguments of {lesson.__name__}, and are explained there."
    parser = argparse.ArgumentParser(description=about, conflict_handler="resolve")
    add = parser.add_argument
    add("--out", type=Path, metavar="DIR", help="a new folder, for the curves and the networks")
    add("--record", type=Path, metavar="FILE.gif", help="film the best network")
    add("--load", metavar="FILE.pt", help="begin a new run with it; --steps 0 only scores it")
    add("--eval-every", type=int, metavar="STEPS", help="between evaluations (a tenth of --steps)")
    add("--eval-episodes", type=int, default=20, metavar="K", help="in each evaluation (20)")
    add("--device", default="cpu", help="has no effect on a table")
    parser.set_defaults(pictures=False)
    for name, parameter in inspect.signature(lesson, eval_str=True).parameters.items():
        flag = "--env" if name == "env_id" else "--" + name.replace("_", "-")
        default = parameter.default
        kinds = [t for t in (bool, int, float, str) if parameter.annotation in (t, t | None)]
        if callable(default):
            parser.set_defaults(**{name: default})
        elif isinstance(default, bool) or bool in kinds:
            add(flag, action=argparse.BooleanOptionalAction, default=default, help=f"({default})")
        else:
            kind: Callable = kinds[0] if kinds else number_or_word
            add(flag, type=kind, default=default, metavar="X", help=f"({default})")
    return parser


def shows_pictures(env_id: str) -> bool:
    if is_atari(env_id):
        return True
    try:
        shape = gym.make(env_id).observation_space.shape or ()
    except (gym.error.Error, ImportError) as error:
        sys.exit(f"Cannot make {env_id}: {error}")
    return sum(side > 20 for side in shape) >= 2  # two long axes: a height and a width


def flags_given() -> list[str]:
    if "ipykernel" in sys.modules:
        return []  # in a notebook, write your flags here, as in ["--seed", "1"]
    return sys.argv[1:]


def script_main(lesson: Callable, parser: argparse.ArgumentParser | None = None) -> None:
    args = (parser or parser_for(lesson)).parse_args(flags_given())
    if args.out and args.out.exists() and (args.out.is_file() or any(args.out.iterdir())):
        sys.exit(f"{args.out} is not empty. Choose another --out.")
    if args.eval_episodes < 1:
        sys.exit("--eval-episodes must be 1 or more.")
    source = "".join(linecache.getlines(lesson.__code__.co_filename))
    code = ast.unparse(ast.parse(source))  # which has no comments
    config = {name: value for name, value in vars(args).items() if not callable(value)}
    config |= dict(lesson=lesson.__name__, code=hashlib.sha256(code.encode()).hexdigest()[:8])
    del config["out"], config["record"]  # they change nothing that is learned
    torch.set_num_threads(1)  # quick for small batches, and several seeds can run side by side
    if shows_pictures(args.env) and not args.pictures:
        sys.exit(f"{args.env} shows pictures. Run a script that was extracted without --plain.")
    report = Report(args, config)

    given = vars(args) | dict(env_id=args.env, log=report.log, watch=report.watch)
    print("episode,score")
    try:
        lesson(**{name: given[name] for name in inspect.signature(lesson).parameters})
        report.look(args.steps)
        best = report.networks["best_model.pt"]
        scores = evaluate(best, report.fresh_envs(10 if args.pictures else 100, 2_000_000))
    except KeyboardInterrupt:
        if args.out and report.networks:
            report.save()
            print(f"Stopped. model.pt and best_model.pt are in {args.out}.", file=sys.stderr)
            report.look(report.step)  # the last network may be the best
        sys.exit(130)
    finally:
        report.save()
    error_of_mean = np.std(scores, ddof=1) / len(scores) ** 0.5
    result = f"{np.mean(scores):.5g} ± {error_of_mean:.3g} (standard error)"
    which = f"The best network, of step {report.best_step:,},"
    print(f"{which} scored {result} over {len(scores)} fresh episodes.", file=sys.stderr)
    if args.record:
        record_gif(best, args.make_env(args.env, args.seed, render_mode="rgb_array"), args.record)


def allow_pictures(parser: argparse.ArgumentParser, **defaults: object) -> None:
    """Pictures need more steps, and gentler ones, than the defaults that --help shows."""
    if shows_pictures(parser.parse_args(flags_given()).env):
        parser.set_defaults(pictures=True, make_env=pixel_env, make_network=NatureCNN)
        parser.set_defaults(steps=1_000_000, eval_episodes=3, **defaults)


def dqn_script() -> None:
    parser = parser_for(plain_dqn)
    parser.add_argument("--prioritized", action="store_true", help="prioritized replay")
    parser.add_argument("--alpha", type=float, default=0.6, help="for --prioritized (0.6)")
    allow_pictures(parser, lr=2e-4, batch_size=32, replay_size=50_000, target_every=1000)
    args = parser.parse_args(flags_given())
    if args.prioritized:
        parser.set_defaults(make_buffer=lambda n: PrioritizedBuffer(n, args.steps, args.alpha))
    script_main(plain_dqn, parser)


def reinforce_script() -> None:
    parser = parser_for(plain_reinforce)
    allow_pictures(parser, lr=1e-4, batch_episodes=1)
    script_main(plain_reinforce, parser)


def a3c_script() -> None:
    parser = parser_for(plain_a3c)
    allow_pictures(parser, critic_lr=1e-4, rollout=20)
    script_main(plain_a3c, parser)


def ppo_script() -> None:
    parser = parser_for(plain_ppo)
    allow_pictures(parser, lr=2.5e-4, epochs=4)
    script_main(plain_ppo, parser)


# ######################################## PART II. AGENTS ########################################
#
# These are the agents that `train` runs. Each chapter says what it adds to a plain one of Part I.
# The figures, and how they were measured, are in .github/RESULTS.md.
#
# An agent is a *loop*: a generator that plays a little, learns a little and yields a report, for
# ever. It knows nothing of files or plots. Its caller decides what to log, and when to stop.
#
#     def my_agent(config, state, make_envs):
#         with closing(make_envs(config.copies)) as envs:
#             obs = envs.reset()
#             while True:
#                 step = envs.step(actions)        # which state.network chose for obs
#                 obs = step.obs
#                 state.steps += config.copies     # the run ends when this reaches --steps
#                 state.optimiser.descend(loss, state.steps)    # one gradient step
#                 yield step.episodes, {"loss": loss.item()}    # each number becomes a curve
#
# A plain agent has an argument for each setting. These agents get all their settings in `config`,
# which never changes: `config.gamma` is the flag --gamma. The chapter Settings lists them all.
# Everything that does change is in `state`: the network, the optimiser and the count of steps.
# `state` is what we save, so that a run can go on later.
#
#     to add            write
#     an agent          its loop, and a row of AGENTS (in the chapter Presets)
#     a kind of game    a row of KINDS (in the chapter Kinds of game)
#     their defaults    a row of PRESETS
#     a flag            a field in the chapter Settings

import itertools
import math
import multiprocessing
import os
import signal
import threading
import time
import types
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from queue import Empty
from typing import Annotated, Literal, NamedTuple

import psutil
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import CloudpickleWrapper
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, FiniteFloat
from torch.optim.adamw import adamw

Array = np.ndarray


class UserError(ValueError):
    """Something that the user can put right. The message names the cause and the way out."""


class OutOfTime(Exception):
    """The time that --minutes allows is over."""


# == Parallel environments ========================================================================
#
# A plain agent asks its network about one observation at a time, but a network answers a batch
# almost as quickly. So from here on an agent plays several *parallel environments*, or *copies* of
# the game, through one of Gymnasium's vector environments. A copy whose episode ends starts the
# next one at once. Part III prepares each copy, so that its observation is always one array.


class Episode(NamedTuple):
    """How an episode went. Agents pass this record on to Part IV, which logs it and judges by
    it."""

    score: float
    length: int = 0
    cut: bool = False  # we stopped it because it went on too long; the game had not ended it
    details: dict = {}  # such as whether Mario reached the flag
    peak: float = 0  # its largest reward; if that is huge, Part IV scales all rewards down
    no_penalty: bool = False  # none of its rewards was negative
    # A program on the desktop (Part V) can freeze, and it takes us some steps to notice.
    false_steps: int = 0  # the steps played after such a freeze; the replay erases them
    # The remaining fields are filled in only during evaluation.
    out_of_time: bool = False  # we stopped it because the time of --minutes was up
    seed: int = 0  # a reset with this seed repeats the episode
    value: float = math.nan  # the return that the network predicted at its first step
    real_return: float = math.nan  # the discounted return that really came


# An agent's report: the episodes that have ended since its last one, and any numbers worth a curve.
Reports = Generator[tuple[list[Episode], dict], None, None]


class Step(NamedTuple):
    """What followed one action in each copy. Every array has a row for each copy."""

    reward: Array
    next_obs: Array  # s': the observation that the action led to
    # Unlike in Part I, `terminated` can be true without `done`: with --life-ends, a lost life stops
    # the bootstrapping, but the copy plays on.
    terminated: Array  # do not bootstrap from s': the game is over, or a life was lost
    done: Array  # the copy starts a new episode: the game is over, or it was truncated
    obs: Array  # what to act on next: the same as next_obs, unless a new episode has started
    episodes: list[Episode]  # one for each copy that is done


class Envs:
    """Parallel environments. An agent gets them from `make_envs(copies)`."""

    def __init__(
        self,
        make_copy: Callable[[], gym.Env],
        config: Config,
        deadline: float,  # after this time, a step raises OutOfTime
        copies: int,
        processes: bool = False,  # each copy runs in a process of its own
        one_episode: bool = False,  # if True, a copy does not restart, but idles until `reset`
    ) -> None:
        def make() -> gym.Env:
            return OneEpisode(make_copy()) if one_episode else make_copy()

        self.config = config
        self.deadline = deadline
        self.processes = processes
        self.vector = vector_of(make, copies, processes)  # Gymnasium's; see the chapter Processes

    def reset(self, seeds: Sequence[int | None] = ()) -> Array:
        """Start an episode in every copy, with fresh seeds unless some are given."""
        copies = self.vector.num_envs
        self.playing = np.ones(copies, bool)  # becomes False for a copy when its episode ends
        obs, _ = self.vector.reset(seed=list(seeds or fresh_seeds(copies)))
        return obs

    def step(self, actions: Tensor) -> Step:
        self.send(actions)
        return self.receive()

    def send(self, actions: Tensor) -> None:
        """Start a step. If the copies have their own processes, the agent can learn meanwhile."""
        if time.time() > self.deadline:
            raise OutOfTime
        self.actions = game_actions(self.config, actions)  # as NumPy, and in the game's own range
        if self.processes:
            self.vector.step_async(self.actions)

    def receive(self) -> Step:
        """Finish the step that `send` started, and return what happened."""
        results = self.vector.step_wait() if self.processes else self.vector.step(self.actions)
        obs, reward, terminated, truncated, info = results
        done = terminated | truncated
        self.playing = self.playing & ~done
        next_obs = obs.copy()
        episodes = []
        # A copy that is done has already restarted, so obs[i] belongs to its new episode. Gymnasium
        # puts the old episode's last observation and last `info` under "final_obs" and
        # "final_info".
        for i in done.nonzero()[0]:
            next_obs[i] = info["final_obs"][i]
            episodes.append(info["final_info"]["result"][i])  # an Episode, from a wrapper of ours
        if "life_lost" in info:
            terminated = terminated | info["life_lost"]
        return Step(reward.astype(np.float32), next_obs, terminated, done, obs, episodes)

    def must_receive(self) -> bool:
        """True if a real-time game has finished its step. Such a game runs on without us, so the
        agent should stop learning and call `receive` now."""
        if not self.config.real_time:
            return False
        # Each copy's process sends its result through a pipe, and `poll` says if it has arrived.
        return all(pipe.poll() for pipe in self.vector.parent_pipes)

    def close(self) -> None:
        with suppress(EOFError, OSError):  # a process may be gone, or its step may hang
            self.vector.close(timeout=3)


# == Networks =====================================================================================
#
# Every agent's network has three stages. An *encoder* turns an observation into *features*, as all
# but the last layer of Part I's networks do. An LSTM may add what it remembers of earlier steps.
# And the agent's own *heads* turn the features into Q-values, a policy or a value.
#
# An action may have several *parts*, such as a direction and a jump, and `config.choices` has the
# number of choices in each: [3, 2]. A continuous part, such as a force, is listed there as 0.
#
# In a board game some choices are illegal, as when a square is taken. Such a game gives an *action
# mask*, with a 1 for each legal choice. We append the mask to the observation, so that the replay
# stores it too. The heads give each illegal action a hugely negative number: no max picks it, and a
# softmax turns it into 0.

ILLEGAL = -1e9  # not −∞, since 0·−∞ is NaN


class Network(nn.Module):
    """The encoder and the LSTM. An agent's subclass has `add_heads` and `forward`."""

    def __init__(self, config: Config, encoder: nn.Module, width: int) -> None:
        super().__init__()
        self.config = config
        self.obs_axes = len(config.obs_shape)  # 1 for a vector, and 3 for a picture
        self.encoder = encoder  # which gives `width` features; see the chapter Encoders
        self.add_heads(width)
        self.lstm = nn.LSTMCell(width, width) if config.lstm else None
        # An LSTM carries two vectors from step to step: its last output, and its memory or *cell*.
        self.hidden_size = 2 * width if config.lstm else 0

    def add_heads(self, width: int) -> None:
        raise NotImplementedError

    def act(self, obs: Tensor, hidden: Tensor) -> tuple:
        """Like `forward`, but for playing only. An actor-critic overrides it, to skip its
        critic."""
        return self(obs, hidden)

    def tensor(self, array: object) -> Tensor:
        """The array, on the network's device."""
        return to_device(array, self.config.device_used)  # see the chapter On a GPU

    def encode(self, encoder: nn.Module, obs: Tensor) -> Tensor:
        """Observations come as (batch, ...), or in sequences as (time, batch, ...). An encoder
        accepts only batches, so we flatten time and batch into one axis, and restore them after."""
        if self.config.own_network:  # a user may supply an encoder, which always gets floats
            obs = obs.float()
        if obs.ndim == 1 + self.obs_axes:
            return encoder(obs)
        return encoder(obs.flatten(0, 1)).unflatten(0, obs.shape[:2])

    def features(self, obs: Tensor, hidden: Hidden, dones: Tensor | None = None) -> tuple:
        """The features, and the *hidden state* in which an LSTM carries what it has seen."""
        features = self.encode(self.encoder, obs)
        if self.lstm is None:
            return features, hidden
        assert hidden is not None, "an LSTM needs its hidden state"
        sequence = features if features.ndim == 3 else features[None]  # (time, batch, width)
        outputs = []
        for t, now in enumerate(sequence):
            output, cell = self.lstm(now, hidden.chunk(2, dim=1))
            outputs.append(output)
            hidden = torch.cat([output, cell], dim=1)
            if dones is not None:
                hidden = hidden * ~dones[t, :, None]  # a new episode has no past
        # We add the LSTM's output to the features, so the heads see both the past and the present.
        return features + torch.stack(outputs).view_as(features), hidden

    def masks(self, obs: Tensor) -> Sequence[Tensor]:
        """For each part of an action, whether each of its choices is legal."""
        choices = self.config.choices
        # An observation with a mask comes as one flat vector, which ends in the mask. (The encoder
        # restores a picture's shape; see the class Unpacking.)
        return obs[..., -sum(choices) :].bool().split(choices, dim=-1)


Hidden = Tensor | None  # (batch, hidden_size); a network with no LSTM needs none


class State:
    """All that an agent changes as it learns."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self.player = network  # the network that is evaluated and saved
        self.optimiser = Adam(network)
        self.steps = 0  # so far, over all the copies


# == The replay ===================================================================================
#
# Plain DQN stores each frame four times, once in every stack that it is part of. And it sums a
# transition's n rewards as it stores it, so n can never change.
#
# So this replay buffer (Lin, 1992) stores *rows* instead of transitions. A row holds one frame, the
# action taken there, its reward, and links to the previous and the next row of its episode. To
# follow the links is a *walk*. Walking forwards collects the n rewards, and walking back collects
# the frames of a stack. Each row also stores its discount, γ·(1 − terminated).
#
# Here is an episode of two steps. Eight copies take turns at writing, so its rows are eight apart:
#
#     row    obs    action    reward    discount    previous    next
#      10    s[0]   a[0]      r[0]      γ           10          18
#      18    s[1]   a[1]      r[1]      0           10          26
#      26    s[2]             0         1           18          26
#
# The last row links to itself, with a reward of 0 and a discount of 1. So if a walk reaches the end
# of its episode in fewer than n steps, the remaining steps change nothing.
#
# An n-step target includes the rewards of the next n − 1 actions, even of random ones. If a random
# action costs 1,000, the good action before it gets the blame. So DQN marks such an action as a
# *blunder*. `Replay.batch` ends a target's rewards just before a blunder, and bootstraps there.


class Batch(NamedTuple):
    """Stretches of n steps, from `obs` to `next_obs`."""

    obs: Tensor  # (batch, ...)
    actions: Tensor  # (batch, 1): the first of each stretch
    rewards: Tensor  # (n, batch)
    discounts: Tensor  # (n, batch)
    next_obs: Tensor  # (batch, ...)


def walk(rows: Array, links: Array, steps: int) -> Array:
    """The rows, and those that 1, 2, ... links lead to, as (steps + 1, batch)."""
    path = [rows]
    for _ in range(steps):
        path.append(links[path[-1]])
    return np.array(path)


class Replay:
    """A ring of rows, in which the newest overwrites the oldest."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.size = config.replay_size
        self.written = 0  # rows so far
        self.obs = np.zeros((self.size, *config.packed_shape), config.dtype)  # one frame each
        self.action = np.zeros(self.size, np.int64)
        self.reward = np.zeros(self.size, np.float32)
        self.discount = np.zeros(self.size, np.float32)
        self.blunder = np.zeros(self.size, bool)
        self.previous = np.zeros(self.size, np.int64)
        self.next = np.zeros(self.size, np.int64)
        self.priorities = Priorities(config)  # for --prioritized; see the chapter Aids for DQN

    def columns(self) -> dict[str, Array]:
        """The arrays, by the names under which a run saves them."""
        columns = dict(obs=self.obs, action=self.action, reward=self.reward, discount=self.discount)
        links = dict(previous=self.previous, next=self.next)
        return columns | links | dict(blunder=self.blunder, priority=self.priorities.leaves)

    def clear(self, rows: Array) -> None:
        """Mark these rows as having no action, like the last row in the table above."""
        self.next[rows] = rows
        self.reward[rows] = 0
        self.discount[rows] = 1
        self.blunder[rows] = False
        self.priorities.set(rows, 0)

    def begin(self, obs: Array) -> Array:
        """Give each observation a new row, with no links yet. Returns the rows' numbers."""
        rows = (self.written + np.arange(len(obs))) % self.size
        self.clear(rows)
        self.previous[rows] = rows
        # An observation joins its frames along the channel axis: two colour frames have 6 channels.
        # We store only the newest frame, which comes last.
        channels = self.obs.shape[1]  # of one frame; if a frame is a vector, this is its length
        self.obs[rows] = obs[:, -channels:]
        self.written += len(obs)
        return rows

    def add(self, rows: Array, actions: Array, step: Step) -> Array:
        """Record the step that each copy took from its row. Returns the rows to act from next."""
        next_rows = self.begin(step.next_obs)
        self.next[rows] = next_rows
        self.previous[next_rows] = rows
        self.action[rows] = actions
        self.reward[rows] = step.reward
        self.discount[rows] = self.config.gamma * ~step.terminated  # a time-out still has a future
        self.priorities.set(rows, self.priorities.highest)  # new rows should be drawn soon
        # The links are written. A copy that is done now needs another row, for its new episode.
        for i, episode in zip(step.done.nonzero()[0], step.episodes):
            next_rows[i] = self.begin(step.obs[i : i + 1])[0]
            if episode.false_steps:  # the game hung, so forget this row and those just before it
                self.clear(walk(rows[i], self.previous, episode.false_steps - 1))
        return next_rows

    def stacks(self, rows: Array) -> Array:
        """The stack of frames at each row. At an episode's start, its first frame is repeated."""
        newest_first = walk(rows.ravel(), self.previous, self.config.stack - 1)  # (stack, rows)
        oldest_first = newest_first[::-1].T  # (rows, stack)
        frames = self.obs[oldest_first]  # (rows, stack, ...)
        return frames.reshape(*rows.shape, *self.config.obs_shape)

    def has_action(self, rows: Array) -> Array:
        """False for an episode's last row, and for a row whose action is still to come."""
        return self.next[rows] != rows

    def ages_back(self, rows: Array, steps: int) -> Array:
        """Walk back from the rows, and give the *age* of each row on the way. The newest row of the
        ring has age 0, the one written just before it has age 1, and so on."""
        newest = (self.written - 1) % self.size
        return (newest - walk(rows, self.previous, steps)) % self.size

    def is_usable(self, rows: Array) -> Array:
        """Whether an action was taken at each row, and none of its stack is overwritten."""
        ages = self.ages_back(rows, self.config.stack - 1)  # (stack, batch)
        # Going back through an episode, the ages never fall: 5, 13, 21, 29. If one does fall, the
        # ring has come round and overwritten that frame with a new one.
        is_whole = (ages[1:] >= ages[:-1]).all(axis=0)
        return self.has_action(rows) & is_whole

    def has_past(self, rows: Array, steps: int) -> Array:
        """Whether each row's episode has that many steps before it. If not, a walk back stays at
        the episode's first row, and the ages stop growing. RBI's LSTM needs this."""
        ages = self.ages_back(rows, steps)
        return np.asarray((ages[1:] > ages[:-1]).all(axis=0))

    def draw(self, count: int) -> tuple[Array, Array]:
        """Random rows, and each one's weight in the loss."""
        rows = np.empty(0, int)
        while len(rows) < count:  # draw some to spare, since not all are usable
            if self.config.prioritized:
                drawn = self.priorities.draw(2 * count)
            else:
                drawn = torch.randint(min(self.written, self.size), [2 * count]).numpy()
            rows = np.append(rows, drawn[self.is_usable(drawn)])[:count]
        if self.config.prioritized:
            return rows, self.priorities.weights(rows, self.written)
        return rows, np.ones(count, np.float32)

    def batch(self, rows: Array, n: int, tensor: Callable) -> Batch:
        """The n steps from each row on. `tensor` takes an array to the network's device."""
        path = walk(rows, self.next, n)  # (n + 1, batch)
        acted_at = path[:-1]
        blunders = self.blunder[acted_at]
        blunders[0] = False  # the first action is the one whose Q we learn, so we always keep it
        is_kept = blunders.cumsum(axis=0) == 0  # True for the steps before any blunder
        steps_kept = is_kept.sum(axis=0)  # (batch,)
        last_rows = path[steps_kept, np.arange(len(rows))]  # after k steps, a walk is at path[k]
        return Batch(
            obs=tensor(self.stacks(rows)),
            actions=tensor(self.action[rows, None]),
            rewards=tensor(np.where(is_kept, self.reward[acted_at], 0)),
            discounts=tensor(np.where(is_kept, self.discount[acted_at], 1)),
            next_obs=tensor(self.stacks(last_rows)),
        )


# Plain DQN copies the network to the target network now and then, which is a *hard* update. Our
# default is a *soft* update: after every gradient step, the target network moves a small share τ of
# the way. Its weights are then a running mean of the network's.
#
# DQN needs a network to choose its actions in training, which we call the `explorer`. It also needs
# one to evaluate and to save, the `player`. Each gradient step jolts the learning network's policy,
# so a network that follows it slowly plays better. The flag --target-acts asks for that. The
# presets for Atari and Mario go further: they set `player_tau`, which adds a third network.
#
#                                explorer            player
#     without --target-acts      learning network    learning network
#     with --target-acts         target network      target network
#     on Atari, by default       target network      a third network, with a far smaller τ
#     on Mario, by default       the third network   the third network


class ReplayState(State):
    """The state of an agent that also has a target network and a replay."""

    def __init__(self, network: QNetwork) -> None:
        super().__init__(network)
        config = network.config
        self.target = copy.deepcopy(network)
        self.target_weights = list(self.target.parameters())
        self.replay = network.make_replay()
        self.graphs = Graphs(config)  # see the chapter On a GPU
        self.has_third_network = config.target_acts and config.player_tau > 0
        self.explorer: Network
        if self.has_third_network:
            self.player = copy.deepcopy(network)
            self.explorer = self.player if config.player_explores else self.target
        elif config.target_acts:
            self.player = self.explorer = self.target
        else:
            self.player = self.explorer = network
        self.player_weights = list(self.player.parameters())


# Try: python rlgames.py train --algo dqn --steps 30000 --stop-at inf --n-step 1
# and again with --n-step 5. In curves.png, the predicted return now rises much sooner.


# == Double DQN ===================================================================================
#
# To plain DQN this adds parallel environments, that replay, and a *dueling* network (Wang et al.,
# 2016). Its head gives a state's value V and each action's advantage A, so that all actions share
# what any of them teaches about the state. Q is new, and the TD target is the same as before:
#
#     Q(s, a)   = V(s) + A(s, a) − mean A(s, ·)
#     TD target = r[t] + ... + γⁿ⁻¹·r[t+n−1] + γⁿ·Q_target(s[t+n], argmax Q(s[t+n], ·))
#
# A max needs a value for every whole action. So where an action has several parts, each combination
# of their choices counts as one action.


class QOutput(NamedTuple):
    q: Tensor  # (batch, actions)
    legal: Tensor  # (batch, actions)
    hidden: Hidden = None  # the LSTM's state after these observations
    logits: Tensor = torch.empty(0)  # only with --bins; see the next chapter


def dueling(outputs: Tensor, dim: int) -> Tensor:
    """Along that axis, the first output is V and the others are the actions' advantages."""
    value, advantages = outputs.tensor_split([1], dim)
    return advantages + (value - advantages.mean(dim, keepdim=True))


class QNetwork(Network):
    def add_heads(self, width: int) -> None:
        config = self.config
        outputs = config.n_actions + 1 if config.dueling else config.n_actions  # one more for V
        self.head: nn.Linear
        if config.bins > 1:
            self.head = HistogramHead(config, width, outputs)
        else:
            self.head = nn.Linear(width, outputs)

    def forward(self, obs: Tensor, hidden: Hidden = None) -> tuple:
        features, hidden = self.features(obs, hidden)
        return self.q_values(obs, features, hidden)

    def q_values(self, obs: Tensor, features: Tensor, hidden: Hidden) -> QOutput:
        logits = torch.empty(0)
        if self.config.bins > 1:
            q, logits = self.head(features)
        elif self.config.dueling:
            q = dueling(self.head(features), dim=-1)
        else:
            q = self.head(features)
        if not self.config.masks:
            return QOutput(q, torch.ones_like(q, dtype=torch.bool), hidden, logits)
        legal, *later_parts = self.masks(obs)
        for part in later_parts:  # a combination is legal if each of its choices is
            pairs = legal[..., :, None] & part[..., None, :]  # such as (batch, 3, 2)...
            legal = pairs.flatten(-2)  # ...which is (batch, 6)
        return QOutput(q.masked_fill(~legal, ILLEGAL), legal, hidden, logits)

    def as_returns(self, q: Tensor) -> Tensor:
        """For showing Q-values to the user. A subclass that rescales them undoes that here."""
        return q

    def make_replay(self) -> Replay:
        return Replay(self.config)


def td_losses(
    config: Config, q: Tensor, td_target: Tensor, logits: Tensor, actions: Tensor
) -> Tensor:
    """How far each row's Q(s, a) is from its target."""
    if config.bins > 1:  # see the next chapter
        return histogram_losses(config, logits, actions, td_target)
    # The Huber loss is a square near 0 and a line further out, so no one error dominates.
    return nn.functional.huber_loss(q, td_target, reduction="none")


def dqn_loss(config: Config, network: Network, target: Network, batch: Batch) -> tuple:
    """Each row's loss and TD error."""
    with torch.no_grad():  # the guess moves towards the target, never the other way
        next_q = target(batch.next_obs).q  # (batch, actions)
        choosing_q = network(batch.next_obs).q if config.double else next_q
        best_action = choosing_q.argmax(dim=1, keepdim=True)
        next_value = next_q.gather(1, best_action).squeeze(1)  # (batch,)
        # The return from the first of the n steps. With n = 1: r + γ·(1 − terminated)·next_value
        td_target = discounted_sums(batch.rewards, batch.discounts, next_value)[0]
    output = network(batch.obs)
    q = output.q.gather(1, batch.actions).squeeze(1)  # Q(s, a)
    if config.gap:  # advantage learning, as in Part I
        td_target -= config.gap * (output.q.amax(dim=1) - q).detach()
    losses = td_losses(config, q, td_target, output.logits, batch.actions)
    return losses, td_target - q.detach()


def current_n(config: Config, step: int) -> int:
    """Early on, real rewards beat the network's guess. Later the guess is better than an old
    policy's rewards. So with --n-step-decay, n falls until it is 3."""
    if not config.n_step_decay or config.n_step <= 3:
        return config.n_step
    return max(3, config.n_step - step // config.n_step_decay)


def dqn_gradients(config: Config, state: ReplayState, weights: Tensor, *fields: Tensor) -> tuple:
    """Given the fields of a Batch, returns the loss, its gradients, and each row's TD error."""
    losses, td_errors = dqn_loss(config, state.network, state.target, Batch(*fields))
    loss = (weights * losses).mean()
    return loss.detach(), state.optimiser.gradients(loss), td_errors


def dqn_update(config: Config, state: ReplayState) -> dict:
    """One gradient step on one batch."""
    tensor = state.network.tensor
    rows, weights = state.replay.draw(config.batch_size)
    batch = state.replay.batch(rows, current_n(config, state.steps), tensor)
    # `graphs.call(f, x)` is the same as `f(x)`, but quicker on a GPU. It needs each tensor to be an
    # argument of its own, so we pass the batch field by field.
    arguments = config, state, tensor(weights), *batch
    loss, gradients, td_errors = state.graphs.call(dqn_gradients, *arguments)
    lr = state.optimiser.apply(gradients, state.steps)
    if config.prioritized:
        state.replay.priorities.set(rows, priority_of(config, td_errors))
    return {"loss": loss.item(), "lr": lr}


def soft_update(followers: list, leaders: list, tau: float) -> None:
    for follower, leader in zip(followers, leaders):
        follower.data.lerp_(leader.data, tau)  # follower += τ·(leader − follower)


def learn_from_replay(
    config: Config,
    state: ReplayState,
    update: Callable,
    new_steps: int,
    must_stop: Callable = lambda: False,
) -> dict:
    """Make the updates that have come due in the last `new_steps` steps. With 8 new steps and
    --update-every 4, that is two calls of `update`, each on a random batch.

    A real-time game cannot wait. Once its `must_stop()` is true, the remaining updates are skipped.
    """
    weights = state.optimiser.weights  # those of the learning network
    stats = {}  # of the last update
    has_time = True
    for step in range(state.steps - new_steps + 1, state.steps + 1):
        if step <= config.warmup:  # the replay is still too empty to learn from
            continue
        if config.target_every and step % config.target_every == 0:  # the hard update
            state.target.load_state_dict(state.network.state_dict())
        if step % config.update_every == 0 and has_time:
            stats = update(config, state)
            if not config.target_every:
                soft_update(state.target_weights, weights, config.tau)
            if state.has_third_network:
                soft_update(state.player_weights, weights, config.player_tau)
            has_time = not must_stop()
    return stats


def exploration(config: Config, step: int) -> float:
    """ε. It starts high, since a new network's Q-values are worth nothing."""
    steps, chances = zip(*sorted(config.epsilon))  # config.epsilon is a list of (step, chance)
    if config.epsilon_decay:
        return chances[-1] + (chances[0] - chances[-1]) * math.exp(-step / config.epsilon_decay)
    return np.interp(step, steps, chances)


HEAVY_PENALTY = 2  # a random action that costs more is a blunder; ordinary rewards are about 1


def dqn(config: Config, state: ReplayState, make_envs: Callable) -> Reports:
    """Choose actions, learn from the replay while the games take them, store the step, repeat."""
    explorer = state.explorer
    with closing(make_envs(config.copies)) as envs:
        obs = envs.reset()
        rows = state.replay.begin(obs)  # each copy's latest row
        while True:
            with torch.no_grad():
                output = state.graphs.call(explorer, explorer.tensor(obs))  # explorer(obs)
            epsilon = exploration(config, state.steps)
            greedy_actions = output.q.argmax(dim=1).cpu()
            random_actions = torch.multinomial(output.legal.float().cpu(), 1).squeeze(1)
            explores = torch.rand(config.copies) < epsilon
            actions = torch.where(explores, random_actions, greedy_actions)  # ε-greedy

            envs.send(actions)
            # While the games take this step, we make the updates that are due for the previous one.
            stats = learn_from_replay(config, state, dqn_update, config.copies, envs.must_receive)
            step = envs.receive()

            state.replay.blunder[rows] = explores.numpy() & (step.reward < -HEAVY_PENALTY)
            rows = state.replay.add(rows, actions.numpy(), step)
            obs = step.obs
            state.steps += config.copies
            yield step.episodes, stats | {"epsilon": epsilon}


# Try: python rlgames.py train --algo dqn --env Casino-v0 --steps 30000 \
#        --preset classic --reward-scale 1 --double --target-every 500
# learns to walk past slot machines. Now take one aid away, and compare the training scores. Without
# --double it overestimates the machines, and mostly gambles. With --target-every 1, which is no
# target network, its values shoot up far beyond what is possible. With --replay-size 64, which is
# no replay, it never learns the way.


# == Aids for DQN =================================================================================
#
# Two aids are on by default for Atari, where a step is costly.
#
# Prioritized replay is that of Part I. But to read every priority for each draw is too slow for a
# million rows. So a *sum tree* keeps the sum of each 32 priorities, the sum of each 32 of those,
# and so on. A draw goes down from the top, and at each level it chooses among only 32.
#
# Value histograms. A deep network learns poor features when it regresses on a noisy, moving target,
# and better ones when it classifies (Farebrother et al., 2024). So with --bins we cut the range of
# returns into bins, and a softmax gives each a probability p. The TD target y is turned into a
# histogram too, by smearing it over the bins near it in the shape of a bell. That is *HL-Gauss*:
#
#     Q(s, a) = Σ_i p_i·centre_i      loss = −Σ_i (y's share in bin i)·log p_i

BRANCHES = 32


class Priorities:
    """The sum tree, as a list of levels. Each level is stored as (groups, 32).

    With 3 branches in place of 32, the bottom level might be [[1, 2, 0], [4, 1, 1], [0, 0, 5]].
    Those are the rows' priorities. The level above has the sum of each group: [[3, 6, 5]].
    """

    def __init__(self, config: Config) -> None:
        self.config = config
        self.highest = 1.0  # the highest priority so far
        self.levels = [np.zeros((config.replay_size // BRANCHES + 1, BRANCHES))]  # from the bottom
        while len(self.levels[-1]) > 1:
            self.levels.append(np.zeros((len(self.levels[-1]) // BRANCHES + 1, BRANCHES)))
        self.leaves = self.levels[0].ravel()[: config.replay_size]  # a view: each row's priority

    def set(self, rows: Array, priorities: Array | float) -> None:
        if not self.config.prioritized:
            return
        self.highest = float(np.max(priorities, initial=self.highest))
        entries = rows
        values = priorities
        for level in self.levels:
            level.flat[entries] = values
            groups = entries // BRANCHES  # those that have changed
            values = level[groups].sum(axis=-1)
            entries = groups  # the sum of group i is entry i of the level above

    def renew_sums(self) -> None:
        """Work out all the sums anew. A resumed run does so once it has loaded the priorities."""
        for below, above in itertools.pairwise(self.levels):
            above.flat[: len(below)] = below.sum(axis=1)

    def draw(self, count: int) -> Array:
        """Rows, each with a chance in proportion to its priority."""
        groups = np.zeros(count, int)  # every draw starts in the top level's only group
        for level in reversed(self.levels):
            # Lay the group's entries end to end, throw a dart at them, and see which one it hits.
            edges = level[groups].cumsum(axis=1)  # (count, 32)
            darts = torch.rand(count, 1).numpy() * edges[:, -1:]
            hit = (edges <= darts).sum(axis=1)
            entries = BRANCHES * groups + hit
            groups = entries  # entry i of this level stands for group i of the level below
        return entries  # those of the bottom level are rows

    def weights(self, rows: Array, written: int) -> Array:
        """The importance-sampling weights. β rises to 1 as rows are written."""
        config = self.config
        progress = written / config.beta_steps if config.beta_steps else 0
        beta = np.interp(progress, (0, 1), (config.beta, 1))
        # A weight is (N·priority/sum)^−β. N/sum cancels when we divide by the largest weight.
        weights = self.leaves[rows] ** -beta
        return (weights / weights.max()).astype(np.float32)


def priority_of(config: Config, td_errors: Tensor) -> Array:
    """|δ|^α. None may fall to 0, and a NaN would spoil the tree's sums."""
    return ((td_errors.abs().nan_to_num() + 1e-3) ** config.alpha).cpu().numpy()


def bin_centres(config: Config, device: torch.device | None = None) -> Tensor:
    """We stretch an even grid exponentially. So the bins are finest near 0, where most values
    lie."""
    limit = config.value_limit or config.highest_value  # the flag, or else Part III's estimate
    grid = torch.linspace(-1, 1, config.bins, device=device) * math.log1p(limit)
    return grid.sign() * grid.abs().expm1()


class HistogramHead(nn.Linear):
    """Gives the Q-values, and the logits of their histograms as (batch, actions, bins)."""

    def __init__(self, config: Config, width: int, outputs: int) -> None:
        super().__init__(width, outputs * config.bins)
        self.config = config
        self.centres = nn.Buffer(bin_centres(config), persistent=False)
        nn.init.zeros_(self.weight)  # all bins are alike at first, so every Q is 0
        nn.init.zeros_(self.bias)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        logits = super().forward(features).unflatten(-1, (-1, self.config.bins))
        if self.config.dueling:
            logits = dueling(logits, dim=-2)  # the same formula as for Q, applied to each bin
        return logits.softmax(dim=-1) @ self.centres, logits


def smeared(values: Tensor, centres: Tensor) -> Tensor:
    """Turn each value into a histogram whose mean is that value. Returns (batch, bins).

    To get that mean exactly, we blend two ready-made histograms whose means we know.
    """
    # First make a *bell* for each bin: a histogram that peaks at that bin, and spills a little into
    # the bins on either side.
    bins = torch.arange(len(centres), device=centres.device)
    # A bell's standard deviation is 0.75 bins. The first and the last bell cannot spill outwards,
    # so we let them spill nowhere.
    stds = torch.full_like(centres, 0.01)
    stds[1:-1] = 0.75
    peaks = bins[:, None]  # bell i peaks at bin i
    distances = (bins - peaks) / stds[:, None]  # (bells, bins)
    # A bell is exp(−distance²/2), divided by its sum. A softmax does both the exp and the division.
    bells = (-distances.square() / 2).softmax(dim=1)
    means = bells @ centres  # of each bell
    # Then blend the two bells whose means lie on either side of the value. If those means are 2 and
    # 4, a value of 2.5 gets 3/4 of the first bell and 1/4 of the second.
    upper = torch.searchsorted(means, values).clamp(1, len(bins) - 1)
    lower = upper - 1
    share = (values - means[lower]) / (means[upper] - means[lower])
    return bells[lower].lerp(bells[upper], share.clamp(0, 1)[:, None])


def histogram_losses(config: Config, logits: Tensor, actions: Tensor, td_target: Tensor) -> Tensor:
    """The cross-entropy between each target's histogram and that of the action that was taken."""
    taken = logits.take_along_dim(actions[..., None], dim=1).squeeze(1)  # (batch, bins)
    wanted = smeared(td_target, bin_centres(config, td_target.device))
    return -(wanted * taken.log_softmax(dim=1)).sum(dim=1)


# == Action heads =================================================================================
#
# Plain REINFORCE makes one choice at each step. Here an action may have several parts, such as a
# direction and a jump. Each has a softmax *head* of its own, and log π is the sum of their logs.
#
# Continuous actions have Gaussians instead, as in Part I. The network gives each part's mean μ. Its
# standard deviation σ is a learned weight, which shrinks as the policy grows sure. Part III scales
# and clips each sampled action to the game's bounds. We learn from the action as it was sampled,
# since that is what log π describes. Evaluation plays μ.
#
# This REINFORCE also divides the returns by their spread, so that the size of a gradient step does
# not depend on the rewards' unit. A copy that finishes its episode waits for the other copies. So
# all episodes of a batch are played with the same weights, and the method stays on-policy.


class SoftmaxHeads(nn.Module):
    """One layer gives the logits of all parts, with equally many for each. So with choices of
    [3, 2], the second part has one logit too many. We mark that spare one as illegal."""

    def __init__(self, width: int, choices: list[int]) -> None:
        super().__init__()
        self.layer = nn.Linear(width, len(choices) * max(choices))
        is_spare = [[choice >= count for choice in range(max(choices))] for count in choices]
        self.is_spare = nn.Buffer(torch.tensor(is_spare), persistent=False)  # (parts, choices)

    def forward(self, features: Tensor, masks: Sequence[Tensor]) -> Distribution:
        logits = self.layer(features).unflatten(-1, self.is_spare.shape)  # (batch, parts, choices)
        logits = logits.masked_fill(self.is_spare, ILLEGAL)
        for part, legal in enumerate(masks):
            n_choices = legal.shape[-1]
            logits[..., part, :n_choices].masked_fill_(~legal, ILLEGAL)  # in place
        return Categorical(logits=logits, validate_args=False)


class GaussianHeads(nn.Module):
    def __init__(self, width: int, parts: int) -> None:
        super().__init__()
        self.log_std = nn.Parameter(torch.zeros(parts))  # as a log, σ cannot turn negative
        self.layer = nn.Linear(width, parts)

    def forward(self, features: Tensor, masks: Sequence[Tensor]) -> Distribution:
        return Normal(self.layer(features), self.log_std.exp(), validate_args=False)


class PolicyOutput(NamedTuple):
    pi: Independent  # the policy, as a distribution over whole actions
    hidden: Hidden = None  # the LSTM's state after these observations
    value: Tensor = torch.empty(0)  # V, (batch,), from a network that has a critic


class PolicyNetwork(Network):
    def add_heads(self, width: int) -> None:
        choices = self.config.choices
        self.actor: SoftmaxHeads | GaussianHeads
        if self.config.discrete:
            self.actor = SoftmaxHeads(width, choices)
        else:
            self.actor = GaussianHeads(width, parts=len(choices))
        self.actor.layer.weight.data *= 0.01  # so that π starts almost the same in every state

    def pi(self, obs: Tensor, features: Tensor) -> Independent:
        parts = self.actor(features, self.masks(obs) if self.config.masks else [])
        return Independent(parts, 1, validate_args=False)  # which sums log π over the parts

    def act(self, obs: Tensor, hidden: Hidden) -> PolicyOutput:
        features, hidden = self.features(obs, hidden)
        return PolicyOutput(self.pi(obs, features), hidden)

    def forward(self, obs: Tensor, hidden: Hidden = None) -> PolicyOutput:
        return self.act(obs, hidden)


def normalised(values: Tensor) -> Tensor:
    """The batch's mean is the baseline, and its spread is the unit."""
    return (values - values.mean()) / (values.std(correction=0) + 1e-8)


def reinforce_update(config: Config, state: State, transitions: list[tuple]) -> dict:
    """One gradient step on all the steps that were played."""
    network = state.network
    columns = [network.tensor(np.array(column)) for column in zip(*transitions)]
    obs, actions, rewards, ends, played = columns  # each (time, copies, ...)
    # Indexing by `played` leaves out the times at which a copy only waited.
    returns = discounted_sums(rewards, config.gamma * ~ends)[played]
    advantages = normalised(returns) if config.normalise else returns
    pi = network(obs[played]).pi
    entropy = pi.entropy().mean()
    policy_loss = -(pi.log_prob(actions[played]) * advantages).mean()
    loss = policy_loss - config.entropy * entropy
    return state.optimiser.descend(loss, state.steps) | {"entropy": entropy.item()}


# Long episodes of pictures could fill the memory. So if the stored observations exceed this many
# numbers, we update without waiting for the episodes to end. Their returns are then incomplete.
MOST_INPUTS = 50_000_000


def reinforce(config: Config, state: State, make_envs: Callable) -> Reports:
    """Play whole episodes, take one gradient step on them, forget them, repeat."""
    network = state.network
    copies = min(config.copies, config.batch_episodes)
    transitions = []
    episodes = 0
    with closing(make_envs(copies, one_episode=True)) as envs:
        obs = envs.reset()
        while True:
            playing = envs.playing  # which copies take part in this step
            with torch.no_grad():
                action = network(network.tensor(obs)).pi.sample().cpu()
            step = envs.step(action)
            ended = step.terminated | step.done  # with no V to bootstrap from, a time-out is an end
            transitions.append((obs, action.numpy(), step.reward, ended, playing))
            state.steps += int(playing.sum())
            episodes += len(step.episodes)
            all_done = not envs.playing.any()

            stats = {}
            is_memory_full = len(transitions) * obs.size > MOST_INPUTS
            if (all_done and episodes >= config.batch_episodes) or is_memory_full:
                stats = reinforce_update(config, state, transitions)
                transitions.clear()
                episodes = 0
            obs = envs.reset() if all_done else step.obs
            yield step.episodes, stats


# Try: python rlgames.py train --algo reinforce --steps 60000 --stop-at inf --entropy 2
# pays too well for keeping the choices open. The policy stays almost random, and scores about 30.


# == Actor-critics ================================================================================
#
# A3C and PPO both play a *rollout* of a few steps in each copy, and judge each action by its
# advantage, from generalised advantage estimation (GAE). So they share one generator, `rollouts`.
#
#     δ[t] = r[t] + γ·V(s') − V(s[t])      A[t] = δ[t] + γ·λ·A[t+1]
#
# With λ = 1, A is plain A3C's n-step return minus V(s). This version of A3C adds GAE, parallel
# environments in each worker, an encoder that actor and critic share, and an LSTM.


class ActorCritic(PolicyNetwork):
    def add_heads(self, width: int) -> None:
        # With --separate, the critic's large errors cannot disturb the features of the actor.
        self.critic_encoder = copy.deepcopy(self.encoder) if self.config.separate else None
        super().add_heads(width)
        self.critic: nn.Linear
        if self.config.pop_art:  # see the next chapter
            self.critic = PopArt(width, self.config.value_scale)
        else:
            self.critic = nn.Linear(width, 1)

    def forward(
        self, obs: Tensor, hidden: Hidden = None, dones: Tensor | None = None
    ) -> PolicyOutput:
        features, hidden = self.features(obs, hidden, dones)
        pi = self.pi(obs, features)
        if self.critic_encoder is not None:
            features = self.encode(self.critic_encoder, obs)
        # Returns may be in the hundreds. Multiplying by value_scale spares the critic huge weights.
        value = self.config.value_scale * self.critic(features).squeeze(-1)
        return PolicyOutput(pi, hidden, value)


class Rollout(NamedTuple):
    """Each is (time, copies, ...)."""

    obs: Tensor
    actions: Tensor
    old_log_probs: Tensor  # log π(a|s) when the action was taken
    dones: Tensor
    advantages: Tensor
    returns: Tensor  # what the critic should have said


def exploration_noises(config: Config, tensor: Callable) -> Iterator[Tensor]:
    """For each step, standard Gaussian noise for each copy and each part of an action.

    Noise that is drawn afresh at every step cancels out, so a car would only tremble on the spot.
    To explore further, we carry a share of the noise over to the next step. (This biases the
    gradient a little.) No one share suits every game, so the copies get different shares, evenly
    spread from 0 to `config.lasting_noise`.
    """
    kept = tensor(torch.linspace(0, config.lasting_noise, config.copies)[:, None])
    fresh = (1 - kept**2).sqrt()  # with kept² + fresh² = 1, the noise's variance stays at 1
    noise = tensor(torch.zeros(config.copies, len(config.choices)))
    while True:
        noise = kept * noise + fresh * torch.randn_like(noise)
        yield noise


@torch.no_grad()
def rollouts(config: Config, network: Network, envs: Envs) -> Iterator[tuple]:
    """Yields a rollout, the LSTM's state at its start, and the episodes that ended in it."""
    tensor = network.tensor
    obs = tensor(envs.reset())
    hidden = tensor(torch.zeros(config.copies, network.hidden_size))
    noises = exploration_noises(config, tensor)
    while True:
        first_hidden = hidden
        transitions = []
        episodes = []
        for _ in range(config.rollout):
            output = network(obs, hidden)
            if config.lasting_noise:
                action = output.pi.mean + output.pi.stddev * next(noises)
            else:
                action = output.pi.sample()
            step = envs.step(action)
            # At the end of an episode, or of a life, a discount of 0 stops the sum of rewards.
            discount = config.gamma * tensor(~(step.done | step.terminated))
            reward = tensor(step.reward)
            # The sum stops at a time-out too. To bootstrap there, we add γ·V(s') to the last
            # reward.
            timed_out = step.done & ~step.terminated
            if timed_out.any():
                next_value = network(tensor(step.next_obs), output.hidden).value
                reward += config.gamma * tensor(timed_out) * next_value
            done = tensor(step.done)
            log_prob = output.pi.log_prob(action)
            transitions.append((obs, action, log_prob, done, output.value, reward, discount))
            obs = tensor(step.obs)
            hidden = output.hidden * ~done[:, None]  # a new episode has no past
            episodes += step.episodes

        columns = map(torch.stack, zip(*transitions))
        observations, actions, log_probs, dones, values, rewards, discounts = columns
        last_value = network(obs, hidden).value
        next_values = torch.cat([values[1:], last_value[None]])
        td_errors = rewards + discounts * next_values - values
        advantages = discounted_sums(td_errors, config.gae_lambda * discounts)  # GAE
        returns = values + advantages
        rollout = Rollout(observations, actions, log_probs, dones, advantages, returns)
        yield rollout, first_hidden, episodes


def a3c_worker(rank: int, network: Network, make_envs: Callable, optimiser: Adam) -> Reports:
    """`network` is this worker's own copy. All workers share the optimiser, and so they share
    `optimiser.weights`, which are the weights of the main network."""
    config = network.config
    local_weights = list(network.parameters())
    envs = worker_envs(config, make_envs)
    for rollout, hidden, episodes in rollouts(config, network, envs):
        output = network(rollout.obs, hidden, rollout.dones)
        policy_loss = -(output.pi.log_prob(rollout.actions) * rollout.advantages).mean()
        value_loss = nn.functional.mse_loss(output.value, rollout.returns)
        entropy = output.pi.entropy().mean()
        loss = policy_loss + config.value_weight * value_loss - config.entropy * entropy
        # The local gradients change the shared weights, with no lock: workers seldom collide.
        stats = optimiser.descend(loss, gradients_of=local_weights)
        for local, shared in zip(local_weights, optimiser.weights):  # catch up with all the workers
            local.data.copy_(shared.data)
        yield episodes, stats | {"entropy": entropy.item()}


def a3c(config: Config, state: State, make_envs: Callable) -> Reports:
    """The workers do all the learning. This process only counts their steps."""
    state.optimiser.share_memory()  # state.network's weights, and Adam's running means for them
    team = workers(
        config.actors, a3c_worker, copied=[state.network, make_envs], shared=[state.optimiser]
    )
    with closing(team):
        for report in team:
            state.steps += config.rollout * config.copies
            yield report


# Try: python rlgames.py train --algo a3c --steps 100000 --stop-at inf --value-weight 0
# never trains the critic. The score, which is 400 to 500 without the last flag, stays near 10.


# == PPO on rollouts ==============================================================================
#
# A3C takes one gradient step on a rollout, and throws it away. PPO takes many: several *epochs*,
# each in shuffled minibatches. After the first step, π is no longer the π_old that played. So each
# action is weighted by an importance-sampling *ratio* ρ. At ρ = 1, the gradient of ρ·A is the
# policy gradient, ∇log π·A.
#
#     ρ = π(a|s) / π_old(a|s)      objective = min( ρ·A,  clip(ρ, 1 − ε, 1 + ε)·A )
#
# But the states and A are those of π_old, and hold only near it. So once ρ has moved by ε in the
# direction that A asks for, the clip takes away any gain from going further. A move the wrong way
# still counts in full, thanks to the min. (This ε is not that of ε-greedy.)
#
# Three curves tell how it goes. The *KL divergence* measures how far π has moved from π_old, and
# should end an update near 0.01. The *clipped share* is the share of ratios outside 1 ± ε,
# and should be 0.1 or 0.2. If these two are far higher, lower lr or the epochs. The *explained
# variance* is 1 if the critic foresees its targets, 0 if a constant does as well, and negative if
# the critic does worse.
#
# Games with continuous actions mostly pay at every step, and returns may grow from −10 to 3,000 as
# the policy improves. A critic is slow to follow that, and meanwhile its advantages are noise. So
# in those games, the critic learns targets that are scaled to a mean of 0 and a spread of 1. That
# is *PopArt* (van Hasselt et al., 2016).


class PopArt(nn.Linear):
    """The critic's last layer, whose output is stretched to its targets' mean and spread.

    Its output is mean + spread·(weight·x + bias). ActorCritic multiplies any critic's output by the
    constant value_scale. So the targets of this layer are the returns divided by that constant.
    """

    def __init__(self, width: int, value_scale: float) -> None:
        super().__init__(width, 1)
        self.value_scale = value_scale
        self.mean = nn.Buffer(torch.zeros(()))
        self.spread = nn.Buffer(torch.ones(()))

    def forward(self, features: Tensor) -> Tensor:
        return self.mean + self.spread * super().forward(features)

    @torch.no_grad()
    def adapt(self, returns: Tensor) -> None:
        """Move the mean and the spread 30% of the way to those of the returns. Then correct the
        weight and the bias, so that the layer's outputs stay exactly as they were."""
        targets = returns / self.value_scale
        new_mean = self.mean.lerp(targets.mean(), 0.3)
        new_spread = self.spread.lerp(targets.std(correction=0), 0.3).clamp(min=0.03)  # never 0
        # We want  new_mean + new_spread·(weight·x + bias)  to equal the old output, for every x.
        self.weight.mul_(self.spread / new_spread)
        output_at_zero = self.mean + self.spread * self.bias  # the old output where x is 0
        self.bias.copy_((output_at_zero - new_mean) / new_spread)
        self.mean.copy_(new_mean)
        self.spread.copy_(new_spread)


def ppo_loss(config: Config, output: PolicyOutput, batch: Rollout, spread: float = 1) -> tuple:
    """The loss, and the numbers that are worth a curve. We divide the critic's error by PopArt's
    `spread`, so that its loss does not grow as the returns do."""
    ratio = (output.pi.log_prob(batch.actions) - batch.old_log_probs).exp()  # (batch,)
    clipped = ratio.clamp(1 - config.clip, 1 + config.clip)
    policy_loss = -torch.min(ratio * batch.advantages, clipped * batch.advantages).mean()
    value_loss = nn.functional.mse_loss(output.value, batch.returns) / spread**2
    entropy = output.pi.entropy().mean()
    loss = policy_loss + config.value_weight * value_loss - config.entropy * entropy
    ratio = ratio.detach()
    return loss, {
        "policy_loss": policy_loss,
        "value_loss": value_loss,
        "entropy": entropy,
        "kl": (ratio - 1 - ratio.log()).mean(),  # a well-known estimate of it, from the ratios
        "clipped_share": (clipped != ratio).float().mean(),
    }


def ppo(config: Config, state: State, make_envs: Callable) -> Reports:
    """Play a rollout, learn from it for some epochs, repeat."""
    with closing(make_envs(config.copies)) as envs:
        for rollout, _, episodes in rollouts(config, state.network, envs):
            state.steps += config.rollout * config.copies
            # The explained variance is 1 − Var(return − V) / Var(return), and return − V is A.
            explained = 1 - rollout.advantages.var() / rollout.returns.var()
            rollout = rollout._replace(advantages=normalised(rollout.advantages))
            spread = 1.0
            if isinstance(critic := state.network.critic, PopArt):
                critic.adapt(rollout.returns)
                spread = critic.spread.item()
            columns = [column.flatten(0, 1) for column in rollout]  # (time·copies, ...)
            for _ in range(config.epochs):
                for rows in torch.randperm(config.rollout * config.copies).split(config.batch_size):
                    batch = Rollout(*(column[rows] for column in columns))
                    loss, terms = ppo_loss(config, state.network(batch.obs), batch, spread)
                    stats = state.optimiser.descend(loss, state.steps)
            terms["explained_variance"] = explained  # the other terms are the last minibatch's
            yield episodes, stats | {name: term.item() for name, term in terms.items()}


# Try: python rlgames.py train --algo ppo --steps 30000 --stop-at inf --clip 1000
# never clips, so nothing holds π near π_old. The training score, which nears 500 without the
# last flag, ends far lower.


# == RBI ==========================================================================================
#
# A rarely tried action has a wild Q-value. If that happens to be too high, DQN's greedy policy
# picks the action. Rerouted Behavior Improvement (Sarafian, Tamar and Kraus, 2019) takes a safer
# step. Its network has a second head, which learns to predict the actions of the policies that
# filled the replay. That prediction is the *behaviour* β(a|s), a probability for each action.
# (RBI's paper chose the letter; it is unrelated to our other βs.) The new policy π is the best one
# near β:
#
#     choose π to maximise  Σ_a π(a|s)·Q(s, a),      with  c_min·β(a|s) ≤ π(a|s) ≤ c_max·β(a|s)
#
# π has no head of its own: we compute it from β and Q whenever we need it. As the replay fills with
# π's actions, β catches up with π, and the next π can go a step further. Meanwhile Q learns the
# value of π, off-policy.
#
# Large rewards need no clipping here, since the network learns h(Q), where h is much like a square
# root. That is *value rescaling* (Pohlen et al., 2018). Below, Q_target stands for the target
# network's rescaled output. So the TD target undoes h, adds the rewards, and applies h again:
#
#     TD target = h( r[t] + ... + γⁿ⁻¹·r[t+n−1] + γⁿ·h⁻¹(Σ_a π(a)·Q_target(s[t+n], a)) )
#
# Worker processes play, and send their steps to one learner. RBI's paper calls them *actors*.
# The learner has a prioritized replay, and each copy of the game explores with its own ε. That
# design comes from Ape-X (Horgan et al., 2018).
#
# With --lstm it replays *sequences*, and needs the LSTM's hidden state at the start of each. R2D2
# (Kapturowski et al., 2019) stores that state in the replay. But older weights made it, so the
# learner first runs through a few earlier steps to refresh it, with no gradient: the *burn-in*.
#
#     time:   | burn-in | the sequence, whose rows are learned | n more steps, for the targets |


def rescale_value(x: Tensor) -> Tensor:
    """h(x) = sign(x)·(√(|x|+1) − 1) + x/1000"""
    # √(|x|+1) − 1 is the same as |x| / (√(|x|+1) + 1), which rounds better.
    return x / ((x.abs() + 1).sqrt() + 1) + x / 1000


def unscale_value(y: Tensor) -> Tensor:
    """h⁻¹(y), the x for which h(x) = y. It comes from solving a quadratic equation, as Pohlen et
    al. show. You need not follow the algebra: our tests check that it undoes h."""
    u = y / (0.501 + (0.501**2 + y.abs() / 1000).sqrt())
    return u * (u.abs() + 2)


class BehaviourOutput(NamedTuple):
    q: Tensor  # (batch, actions)
    legal: Tensor  # (batch, actions)
    log_beta: Tensor  # (batch, actions)
    hidden: Hidden = None
    logits: Tensor = torch.empty(0)  # of Q's histograms, as in DQN


class BehaviourNetwork(QNetwork):
    """A Q network with a second head, for β."""

    def add_heads(self, width: int) -> None:
        super().add_heads(width)
        self.behaviour = nn.Linear(width, self.config.n_actions)

    def forward(self, obs: Tensor, hidden: Hidden = None) -> BehaviourOutput:
        features, hidden = self.features(obs, hidden)
        output = self.q_values(obs, features, hidden)
        # Only Q trains the encoder. β's gradients are far larger, and would drown those of Q.
        logits = self.behaviour(features.detach())
        log_beta = logits.masked_fill(~output.legal, ILLEGAL).log_softmax(dim=-1)
        return BehaviourOutput(output.q, output.legal, log_beta, hidden, output.logits)

    def as_returns(self, q: Tensor) -> Tensor:
        return unscale_value(q)

    def make_replay(self) -> Replay:
        return BehaviourReplay(self.config, self.hidden_size)


class BehaviourReplay(Replay):
    """A row also keeps the actor's π (with no ε mixed in), and its LSTM's hidden state."""

    def __init__(self, config: Config, hidden_size: int) -> None:
        super().__init__(config)
        self.pi = np.zeros((self.size, config.n_actions), np.float32)
        self.hidden = np.zeros((self.size, hidden_size), np.float32)

    def columns(self) -> dict[str, Array]:
        return super().columns() | dict(pi=self.pi, hidden=self.hidden)


class BehaviourState(ReplayState):
    replay: BehaviourReplay


def max_reroute(beta: Tensor, q: Tensor, c_min: float, c_max: float) -> Tensor:
    """Every action first gets its minimum, c_min·β. That leaves a probability of 1 − c_min. We
    hand it out from the best action down, filling each up to its maximum, c_max·β.

    With β = (0.7, 0.2, 0.1), Q = (0, 1, 5) and bounds of 0.5 and 1.5, π is (0.55, 0.3, 0.15).
    """
    best_first = q.argsort(dim=-1, descending=True, stable=True)  # (batch, actions), like all here
    room = (c_max - c_min) * beta.gather(-1, best_first)  # how much more each action may get
    room_of_better = room.cumsum(dim=-1) - room
    left = 1 - c_min - room_of_better  # what remains once all better actions are full
    extra = left.clamp(min=0).minimum(room)
    return (c_min * beta).scatter_add(-1, best_first, extra)  # each extra goes to its own action


def smooth(policy: Tensor, epsilon: float | Tensor, legal: Tensor) -> Tensor:
    """Each action gives away a share ε of its chance, in equal parts to the other legal actions.

    With ε = 0.3, the policy (1, 0, 0, 0) becomes (0.7, 0.1, 0.1, 0.1).
    """
    count = legal.float().sum(dim=-1, keepdim=True)
    uniform = legal / count
    # In the example, the result is 0.6·(1, 0, 0, 0) + 0.4·(¼, ¼, ¼, ¼), and 0.4 is ε·4/3.
    uniform_share = epsilon * count / (count - 1).clamp(min=1)
    return policy.lerp(uniform, uniform_share)


def improve(config: Config, output: BehaviourOutput) -> Tensor:
    """The new policy π. The bounds let a rare action grow only slowly, even if it is the best. So
    we also give the best action a share of the probability outright, which is --greedy. With
    --greedy 1, RBI is much like double DQN."""
    # An action whose β is 0 could never grow by a factor, so we keep every chance above 0.
    beta = smooth(output.log_beta.exp(), config.smoothing, output.legal)
    rerouted = max_reroute(beta, output.q, config.c_min, config.c_max)
    greedy = nn.functional.one_hot(output.q.argmax(dim=-1), output.q.shape[-1]).float()
    return rerouted.lerp(greedy, config.greedy)


@torch.no_grad()
def burnt_in(network: Network, replay: BehaviourReplay, starts: Array) -> Tensor:
    """The hidden state at each sequence's start, refreshed by the steps before it."""
    tensor = network.tensor
    stored = tensor(replay.hidden[starts])
    if not network.config.burn_in:
        return stored
    path = walk(starts, replay.previous, network.config.burn_in)[::-1]  # oldest first
    earlier = path[:-1]  # (time, sequences)
    earlier_obs = tensor(replay.stacks(earlier))
    oldest_hidden = tensor(replay.hidden[earlier[0]])
    refreshed = network(earlier_obs, oldest_hidden).hidden
    # Near an episode's start there are too few earlier steps. There we keep the stored state.
    has_past = replay.has_past(starts, network.config.burn_in)
    return torch.where(tensor(has_past[:, None]), refreshed, stored)


def unroll(network: Network, replay: BehaviourReplay, starts: Array) -> tuple:
    """Run the LSTM along sequences. Returns each row's output, and the output n steps later."""
    config = network.config
    hidden = burnt_in(network, replay, starts)
    length = config.sequence + config.n_step
    path = walk(starts, replay.next, length - 1)  # (length, sequences), with the start included
    output = network(network.tensor(replay.stacks(path)), hidden)  # (time, sequences, actions)
    # An episode may end in the middle of a sequence, at `last_time`. From then on the LSTM is fed
    # the same last frame again and again, which makes no sense. So for any later time, we use the
    # output at `last_time`.
    last_time = replay.has_action(path).sum(axis=0)  # after k actions, a walk is at time k
    times = np.arange(config.sequence)[:, None]  # (time, 1), while last_time is (sequences,)
    now = outputs_at(output, np.minimum(times, last_time))
    later = outputs_at(output, np.minimum(times + config.n_step, last_time))
    return now, later


def outputs_at(output: BehaviourOutput, times: Array) -> BehaviourOutput:
    """Pick the outputs at `times`, which is (time, sequences), and flatten them into one batch."""
    sequences = np.arange(times.shape[1])
    return BehaviourOutput(
        q=output.q[times, sequences].flatten(0, 1),
        legal=output.legal[times, sequences].flatten(0, 1),
        log_beta=output.log_beta[times, sequences].flatten(0, 1),
    )


def sequence_errors(errors: Tensor, has_action: Tensor) -> Tensor:
    """One error for each sequence, from those of its rows, which are (time, sequences). As in
    R2D2, it is mostly the largest error, with a little of the mean."""
    errors = errors * has_action
    mean = errors.sum(dim=0) / has_action.sum(dim=0)
    return 0.9 * errors.amax(dim=0) + 0.1 * mean


def rbi_update(config: Config, state: BehaviourState) -> dict:
    """One gradient step. Without an LSTM, a sequence is one row."""
    network = state.network
    replay = state.replay
    tensor = network.tensor
    length = config.sequence if config.lstm else 1
    starts, weights = replay.draw(max(1, config.batch_size // length))
    rows = walk(starts, replay.next, length - 1)  # (time, sequences)
    has_action = replay.has_action(rows)  # False once a sequence has passed its episode's end
    batch = replay.batch(rows.ravel(), config.n_step, tensor)
    # `now` is the network's output at each row, and `later` is its output n steps on.
    if config.lstm:
        now, later = unroll(network, replay, starts)
        with torch.no_grad():
            _, later_target = unroll(state.target, replay, starts)
    else:
        now = network(batch.obs)
        with torch.no_grad():
            later = network(batch.next_obs)
            later_target = state.target(batch.next_obs)

    with torch.no_grad():
        # As in double DQN, the network gives the next policy, and the target network values it.
        pi = improve(config, later)
        next_value = unscale_value((pi * later_target.q).sum(dim=1))  # (batch,)
        td_target = rescale_value(discounted_sums(batch.rewards, batch.discounts, next_value)[0])
    q = now.q.gather(1, batch.actions).squeeze(1)
    q_losses = td_losses(config, q, td_target, now.logits, batch.actions)
    actor_pi = tensor(replay.pi[rows.ravel()])  # the π of that time, which β should imitate
    beta_losses = -(actor_pi * now.log_beta).sum(dim=1)  # the cross-entropy
    # Each row gets its sequence's importance-sampling weight, and a row with no action gets 0.
    row_weights = tensor(np.where(has_action, weights, 0))  # (time, sequences)
    loss = (row_weights.ravel() * (q_losses + beta_losses)).mean()

    # RBI's priorities are relative errors. Otherwise states with large values would get all draws.
    value = (actor_pi * now.q).sum(dim=1)  # V(s), to which the error is compared
    row_errors = ((td_target - q).abs() + 0.01) / (value.abs() + 0.01)
    errors = sequence_errors(row_errors.detach().view(rows.shape), tensor(has_action))
    priorities = priority_of(config, errors)  # (sequences,)
    # As with the weights, each row gets its sequence's priority, or 0 if it has no action.
    replay.priorities.set(rows, np.where(has_action, priorities, 0))  # (time, sequences)
    entropy = -actor_pi.xlogy(actor_pi).sum(dim=1).mean()  # −Σ π·log π
    return state.optimiser.descend(loss, state.steps) | {"entropy": entropy.item()}


@torch.no_grad()
def rbi_actor(
    rank: int, network: Network, make_envs: Callable, weights: dict, has_learned: Tensor
) -> Generator:
    """Fetch the learner's weights, play a rollout, and yield it as arrays."""
    config = network.config
    # A copy with a small ε gets far into the game, and one with a large ε finds new things. So the
    # copies get a ladder of values, from 0.4⁸ up to 0.4. The flag --ladder sets that 0.4.
    exponents = torch.linspace(8, 1, config.actors * config.copies)
    own_exponents = exponents[rank :: config.actors]  # they are dealt to the actors in turn
    epsilons = config.ladder ** own_exponents[:, None]  # (copies, 1)
    hidden = torch.zeros(config.copies, network.hidden_size)
    envs = worker_envs(config, make_envs)
    obs = envs.reset()
    while True:
        network.load_state_dict(weights)
        transitions = []
        for _ in range(config.rollout):
            output = network(torch.as_tensor(obs), hidden)
            if has_learned:
                pi = improve(config, output)
            else:  # the learner has published no weights yet, so all legal actions are alike
                pi = output.legal / output.legal.sum(dim=1, keepdim=True)
            actions = torch.multinomial(smooth(pi, epsilons, output.legal), 1).squeeze(1)
            step = envs.step(actions)
            transitions.append((obs, actions.numpy(), pi.numpy(), hidden.numpy(), step))
            obs = step.obs
            hidden = output.hidden * torch.as_tensor(~step.done[:, None])
        yield rank, transitions


def passes_multiple(before: int, after: int, every: int) -> bool:
    """Whether a count has reached a new multiple of `every`, as from 96 to 104 with 100."""
    return after // every > before // every


def rbi(config: Config, state: BehaviourState, make_envs: Callable) -> Reports:
    """The learner: store what an actor has played, learn from the replay, publish, repeat.

    The learner makes a fixed number of updates for each rollout, and the actors wait whenever it
    falls behind, since their queue to it is short. So the ratio of updates to steps is the same on
    any computer.
    """
    replay = state.replay
    published = copy.deepcopy(state.network).cpu().eval().share_memory()  # which the actors read
    # Tells the actors whether the weights are trained. In a resumed run they are, from the start.
    has_learned = torch.tensor(state.steps > config.warmup).share_memory_()
    # Each actor gets a private copy of the network, and reloads it from the shared weights.
    shared = [published.state_dict(), has_learned]
    team = workers(config.actors, rbi_actor, copied=[published, make_envs], shared=shared)
    new_steps = config.rollout * config.copies
    rows: dict[int, Array] = {}  # for each actor, the latest row of each of its copies
    last_heard: dict[int, int] = {}  # for each actor, the replay's count of rows at its last report
    with closing(team):
        for rank, transitions in team:
            episodes = []
            for obs, actions, pi, hidden, step in transitions:
                # We start on new rows at an actor's first report. We also do if the actor has been
                # silent while half the ring was written, as its old rows will soon be overwritten.
                if rank not in rows or replay.written - last_heard[rank] > replay.size / 2:
                    rows[rank] = replay.begin(obs)
                replay.pi[rows[rank]] = pi
                replay.hidden[rows[rank]] = hidden
                rows[rank] = replay.add(rows[rank], actions, step)
                last_heard[rank] = replay.written
                episodes += step.episodes
            before = state.steps
            state.steps += new_steps
            stats = learn_from_replay(config, state, rbi_update, new_steps)
            is_due = passes_multiple(before, state.steps, config.publish_every)
            if is_due and state.steps > config.warmup:
                published.load_state_dict(state.network.state_dict())
                has_learned.fill_(True)
            yield episodes, stats


def blind_cartpole() -> gym.Env:
    """CartPole with its two speeds hidden, so that one observation is not the whole state."""
    space = gym.spaces.Box(-5, 5, (2,))
    return gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda obs: obs[::2], space)


# Try: python rlgames.py train --algo rbi --env rlgames:blind_cartpole --steps 100000 --lstm
# and again without the last flag. Only with a memory can it tell which way the pole is moving.


# == Encoders =====================================================================================
#
# The agents are complete. The rest of this part is what they stand on, beginning with the encoder,
# which turns an observation into features. It adds four things to the networks of Part I.
#
# Scaling. As in Part I, we measure each input in random play, since declared bounds are often far
# too wide to help:
#
#     input = (observation − mean) / (2·standard deviation)      which is about ±1
#
# An outlier, such as 9999 for "nothing in sight", must not set that scale, so we clip outliers
# before we measure. Later, a good player may meet values far beyond those of random play. So past
# ±4, a scaled input grows only logarithmically. We call that a *soft clip*.
#
# In a picture we subtract each pixel's own mean. That removes the game's backdrop, so what changes
# stands out. Then we divide all pixels of a channel by the same number.
#
# Fading. Pong's ball is one pale pixel, while the digits of the score are forty bright ones, and a
# network notices bright things first. So --fade subtracts most of the stack's mean from each frame.
# That dims whatever stands still, and leaves what moves. It is on by default for Atari.
#
# Shifts. With few pictures to learn from, a network learns them by heart. So --shift moves each one
# by a random pixel or two before the network learns from it (DrQ: Kostrikov et al., 2021).
#
# Light layers. On a laptop the time goes into the network's arithmetic. Frames of 42×42 and a few
# small convolutions are about a tenth of the work of the Nature network at 84×84.


def without_outliers(seen: Tensor) -> Tensor:
    """Pull in the values that lie far outside each input's quartiles. `seen` is (batch, ...)."""
    # We take the quartiles of the distinct values only. Otherwise, a 9999 that comes very often
    # would itself be the upper quartile, and would not look like an outlier.
    ordered = seen.sort(dim=0).values  # so that equal values are neighbours
    is_repeat = ordered[1:] == ordered[:-1]
    ordered[1:] = torch.where(is_repeat, math.nan, ordered[1:])  # nanquantile leaves NaN out
    low, high = ordered.nanquantile(seen.new_tensor([0.25, 0.75]), dim=0, interpolation="lower")
    width = high - low
    farthest = torch.maximum(seen.amax(dim=0) - high, low - seen.amin(dim=0))  # from the quartiles
    has_outliers = (width > 0) & (farthest > 20 * width)  # for each input
    # An input with outliers is clipped at 3 widths outside its quartiles. Other inputs stay as is.
    reach = torch.where(has_outliers, 3 * width, math.inf)
    return seen.clamp(low - reach, high + reach)


class Rescale(nn.Module):
    """Measures a batch of observations from random play, and scales all later ones alike."""

    def __init__(self, seen: Tensor, soft_clip: bool, pixels: bool = False) -> None:
        super().__init__()
        if soft_clip and not pixels:
            seen = without_outliers(seen)
        span = seen.amax(dim=0) - seen.amin(dim=0)  # the range of each input, or of each pixel
        # `spread` is what we will divide by.
        if pixels:
            # One divisor for each channel: a sixth of its pixels' widest range, which has worked
            # well.
            spread = torch.empty_like(span)
            spread[:] = span.amax(dim=(1, 2), keepdim=True) / 6
            fallback = spread.max().item() or 1.0  # for a channel that never changed
        else:
            # An input that is nearly always 0 has a tiny std, and dividing by that would make its
            # rare other values huge. So the spread is at least a tenth of the span.
            spread = torch.maximum(2 * seen.std(dim=0), span / 10)
            fallback = 1.0  # for an input that never changed
        spread[spread == 0] = fallback
        self.centre = nn.Buffer(seen.mean(dim=0))
        self.spread = nn.Buffer(spread)
        self.soft_clip = soft_clip

    def forward(self, obs: Tensor) -> Tensor:
        # We convert to the buffers' type first, which is float64 if the game's numbers need it.
        inputs = obs.to(self.centre.dtype, copy=True)
        inputs = inputs.sub_(self.centre).div_(self.spread).float()
        if self.soft_clip:
            clipped = inputs.clamp(-4, 4)
            excess = (inputs - clipped).abs()
            inputs = clipped + excess.log1p().copysign(inputs)
        return inputs


def shifted(pictures: Tensor, most: int) -> Tensor:
    """Move each picture at random, by up to `most` pixels each way."""
    count, _, height, width = pictures.shape
    padded = nn.functional.pad(pictures, [most] * 4)  # with zeros, at all four edges
    # We cut each padded picture back to its old size. `unfold` gives all the windows that we could
    # cut, without copying them, and then we pick one at random for each picture.
    windows = padded.unfold(2, height, step=1).unfold(3, width, step=1)
    # Now windows[i, :, top, left] is the window of picture i that has its corner at (top, left).
    top, left = torch.randint(2 * most + 1, (2, count), device=pictures.device)
    return windows[torch.arange(count, device=pictures.device), :, top, left]


class RescalePictures(Rescale):
    """Scales pictures, and then fades and shifts them if the flags say so."""

    def __init__(self, config: Config, seen: Tensor) -> None:
        super().__init__(seen, config.soft_clip, "pixels" in config.kinds)
        self.config = config

    def forward(self, obs: Tensor) -> Tensor:
        config = self.config
        inputs = super().forward(obs)
        if config.fade and config.stack > 1:  # one frame shows no motion
            frames = inputs.unflatten(1, (config.stack, -1))  # (batch, stack, ...)
            frames -= config.fade * frames.mean(dim=1, keepdim=True)  # a view, so `inputs` changes
        is_learning = torch.is_grad_enabled()  # actions and TD targets are found under no_grad
        if config.shift and is_learning:
            inputs = shifted(inputs, config.shift)
        return inputs


def dense(inputs: int, width: int) -> nn.Module:
    """Two layers. LayerNorm keeps the size of their features from drifting."""
    layers = nn.Sequential(nn.Flatten())
    for size in inputs, width:
        layers.extend([nn.Linear(size, width), nn.LayerNorm(width), nn.ReLU()])
    return layers


CONVOLUTIONS = {  # each layer's (channels, kernel, stride)
    "light": [(16, 6, 3), (32, 3, 2)],
    "fine": [(16, 4, 2), (32, 4, 2), (32, 3, 2)],  # small strides place a ball better
    "nature": [(32, 8, 4), (64, 4, 2), (64, 3, 1)],  # Mnih et al., 2015
    "a3c": [(16, 8, 4), (32, 4, 2)],  # Mnih et al., 2016
}


def padding_for(side: int, kernel: int, stride: int) -> int:
    """How many zeros to add at each edge, so that the kernel reaches the last pixel."""
    left_over = (side - kernel) % stride  # pixels that the kernel's last position does not cover
    lacking = stride - left_over if left_over else 0  # for one more position
    return math.ceil(lacking / 2)


def convolutions(config: Config, picture: Tensor) -> nn.Module:
    """The layers for pictures such as this one, which we pass through them to find their sizes."""
    layers = nn.Sequential()
    activation = nn.ELU if config.encoder == "a3c" else nn.ReLU
    for outputs, kernel, stride in CONVOLUTIONS[config.encoder]:
        channels, height, width = layers(picture).shape
        if min(height, width) < 2 * kernel:  # a small grid has no detail to spare
            kernel = min(3, height, width)
            stride = 1
        padding = padding_for(height, kernel, stride), padding_for(width, kernel, stride)
        if config.first_format == 1:  # a run saved by our first release, which had no padding
            padding = 0, 0
        layers.append(nn.Conv2d(channels, outputs, kernel, stride, padding))
        layers.append(activation(inplace=True))
    features = layers(picture).numel()
    if config.encoder == "fine":  # so that a busy picture gives no larger features than a bare one
        layers.extend([nn.Flatten(), nn.LayerNorm(features, elementwise_affine=False)])
    if config.encoder in ("light", "fine"):  # a second dense layer relates far-apart things
        return layers.append(dense(features, config.hidden))
    return layers.extend([nn.Flatten(), nn.Linear(features, config.hidden), activation()])


def make_encoder(config: Config, seen: Tensor) -> nn.Module:
    """`seen` is a batch of observations from random play."""
    if config.encoder == "dense":
        rescale = Rescale(seen, config.soft_clip, "pixels" in config.kinds)
        return nn.Sequential(rescale, dense(seen[0].numel(), config.hidden))
    if seen.ndim != 4:
        raise UserError(f"--encoder {config.encoder} needs a picture. Leave it out.")
    return nn.Sequential(RescalePictures(config, seen), convolutions(config, seen[0]))


class Unpacking(nn.Module):
    """An encoder for observations that hold more than a frame: an action mask, or some numbers
    beside a picture, such as a speed.

    The frames go to `encoder`. The numbers get a small encoder of their own, and a last layer
    joins the two.
    """

    def __init__(self, config: Config, encoder: nn.Module, width: int, numbers: Tensor) -> None:
        super().__init__()
        self.config = config
        self.encoder = encoder
        if config.numbers:
            self.rescale = Rescale(numbers, soft_clip=True)
            self.numbers = dense(numbers.shape[1], 64)
            self.join = nn.Sequential(nn.Linear(width + 64, width), nn.LayerNorm(width), nn.ReLU())

    def forward(self, obs: Tensor) -> Tensor:
        frames, numbers = unpack(self.config, obs)  # see the chapter Packing
        features = self.encoder(frames)
        if not self.config.numbers:
            return features
        return self.join(torch.cat([features, self.numbers(self.rescale(numbers))], dim=1))


# == The optimiser ================================================================================
#
# It is AdamW: Adam, with *weight decay*, which shrinks every weight a little at each update. To
# build torch's own class would take two seconds, as it imports a compiler. So we keep Adam's
# running means ourselves, and call the function that torch's class would call.


class Adam:
    def __init__(self, network: Network) -> None:
        self.config = network.config
        self.weights = list(network.parameters())
        # For each weight: the running mean of its gradient, the running mean of its squared
        # gradient, and the number of updates so far.
        self.moments = [
            [torch.zeros_like(weight), torch.zeros_like(weight), weight.new_zeros(())]
            for weight in self.weights
        ]

    def share_memory(self) -> None:
        """Move the weights and their moments to memory that several processes can write to."""
        for weight, moments in zip(self.weights, self.moments):
            for tensor in weight, *moments:
                tensor.share_memory_()

    def learning_rate(self, step: int) -> float:
        """A high rate learns quickly at first. Later a lower one lets the weights settle."""
        config = self.config
        if config.lr_decay and step > config.lr_decay:
            return config.lr * max(0.05, config.lr_decay / step)
        return config.lr

    def descend(self, loss: Tensor, step: int = 0, gradients_of: list | None = None) -> dict:
        """One gradient step. Returns the numbers that are worth a curve."""
        lr = self.apply(self.gradients(loss, gradients_of), step)
        return {"loss": loss.item(), "lr": lr}

    def gradients(self, loss: Tensor, gradients_of: list | None = None) -> dict[int, Tensor]:
        """Each weight's gradient, under its index in `self.weights`. (A user's own network may have
        frozen weights, which get none.)

        An A3C worker gets its loss from a copy of the network, and passes that copy's weights.
        """
        weights = gradients_of or self.weights
        loss.backward()
        if self.config.max_grad_norm:
            nn.utils.clip_grad_norm_(weights, self.config.max_grad_norm, foreach=True)
        gradients = {i: w.grad for i, w in enumerate(weights) if w.grad is not None}
        for weight in weights:
            weight.grad = None
        return gradients

    def apply(self, gradients: dict[int, Tensor], step: int) -> float:
        """Change the weights, at the learning rate for this step of the run. Returns that rate."""
        lr = self.learning_rate(step)
        means, squares, counts = zip(*(self.moments[i] for i in gradients))
        adamw(
            params=[self.weights[i].data for i in gradients],
            grads=list(gradients.values()),
            exp_avgs=list(means),
            exp_avg_sqs=list(squares),
            state_steps=list(counts),
            lr=lr,
            weight_decay=self.config.weight_decay,
            fused=True,  # all in one call, which is quicker
            # The rest are the defaults of torch's class. Part I's A3C needed a larger eps, because
            # one worker could see another's half-finished update. With a fused update, that is very
            # rare.
            beta1=0.9, beta2=0.999, eps=1e-8, amsgrad=False, max_exp_avg_sqs=[], maximize=False,
        )  # fmt: skip
        return lr


# == On a GPU =====================================================================================
#
# A GPU does our arithmetic so quickly that it mostly waits for Python. Python only puts jobs, or
# *kernels*, into the GPU's queue, and carries on. Three things keep that queue full.
#
# - An ordinary copy to the GPU waits until the queue is empty. A copy from *pinned* memory, which
#   the system may never move, just joins the queue.
# - DQN's loss and its gradient take very many tiny kernels, and Python needs longer to queue one
#   than the GPU needs to run it. A *CUDA graph* records them once, and then queues all in one go.
# - The copies of a slow game get processes of their own, so that they play while the GPU learns.


def to_device(array: object, device: str) -> Tensor:
    if device.startswith("cuda"):
        return torch.as_tensor(array).pin_memory().to(device, non_blocking=True)
    return torch.as_tensor(array, device=device)


class Graphs:
    """Records a function's kernels at its first call, and from then on runs that recording.

    The function's Python code is not run again. So the function must only compute a result, and
    only its tensor arguments may differ between calls. A result is valid only until the next call.
    """

    def __init__(self, config: Config) -> None:
        self.device = config.device_used
        # The user's own network gets no graph, since its `forward` might differ from call to call.
        self.is_on = self.device.startswith("cuda") and not config.own_network
        self.recorded: dict[tuple, tuple] = {}

    def call(self, function: Callable, *arguments: object) -> Any:
        if not self.is_on:
            return function(*arguments)
        tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
        key = function, *(tensor.shape for tensor in tensors)  # a graph fits only one set of shapes
        if key not in self.recorded:
            function(*arguments)  # a rehearsal, in which CUDA sets up what a graph cannot record
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=torch.cuda.Stream(self.device)):
                result = function(*arguments)
            self.recorded[key] = graph, tensors, result
        graph, inputs, result = self.recorded[key]
        # A graph always reads the tensors of its first call, so we copy the new values into those.
        for recorded_input, tensor in zip(inputs, tensors):
            recorded_input.copy_(tensor)
        graph.replay()  # torch's word for running it
        return result


# == Processes ====================================================================================
#
# One Python process uses one core. To use more, `workers` runs a generator in each of several
# processes, and `vector_of` can give each copy of a slow game a process. Either way, a new process
# must not outlive its parent, and must not run the user's script all over again.


def fresh_seed() -> int:
    return int(torch.randint(2**30, ()))  # from torch, so that one seed fixes everything


def fresh_seeds(count: int) -> range:
    first = fresh_seed()
    return range(first, first + count)


def tie_to_parent(parent: int) -> None:
    """Set a new process up. Ctrl-C is its parent's business, and it ends when its parent does."""

    def end_with_parent() -> None:
        with suppress(psutil.Error):  # it is gone already
            psutil.Process(parent).wait()
        time.sleep(3)  # which gives our main thread time to clean up
        os._exit(1)

    if os.getpid() != parent:  # do nothing if we are in fact the parent
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        # If this process starts others, they should be "spawned" as fresh Python interpreters.
        multiprocessing.set_start_method("spawn", force=True)
        threading.Thread(target=end_with_parent, daemon=True).start()


@contextmanager
def script_hidden() -> Iterator[None]:
    """A new process imports its parent's main script, and so would start to train all over again.
    While we start processes, we therefore replace that script with an empty module."""
    script = sys.modules["__main__"]
    sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = script


def workers(count: int, job: Callable, copied: list, shared: list) -> Generator:
    """Run the generator `job(rank, *copied, *shared)` in processes, and yield what they yield.

    Each gets its own copy of all that is in `copied`. Tensors in `shared` are the same in all.
    """
    queue = multiprocessing.get_context("spawn").Queue(count)
    # Tensors that we pass to a process directly end up shared, while CloudpickleWrapper sends
    # copies. It accepts only a function, so we give it one that returns what we want to send.
    parcel = CloudpickleWrapper(lambda: (job, copied))  # type: ignore[type-var]
    with script_hidden():
        arguments = os.getpid(), fresh_seed(), queue, parcel, shared
        team = torch.multiprocessing.spawn(run_worker, arguments, count, join=False)
    try:
        # `join` is true once all workers have ended, and it raises the error of one that crashed.
        # Even then, we first read whatever is left in the queue.
        while not (team.join(timeout=0) and queue.empty()):
            with suppress(Empty):
                result = queue.get(timeout=1)
                if isinstance(result, BaseException):
                    raise result
                yield result
    finally:
        for process in team.processes:
            process.kill()
    # Workers are meant to play for ever. If they have all ended with no error, a game has quit.
    raise ChildProcessError("the workers' games have called sys.exit")


def run_worker(
    rank: int, parent: int, seed: int, queue: multiprocessing.Queue, parcel: Callable, shared: list
) -> None:
    """What each of those processes does."""
    tie_to_parent(parent)
    torch.set_num_threads(1)
    torch.manual_seed(seed + rank)
    job, copied = parcel()
    try:
        for result in job(rank, *copied, *shared):
            queue.put(result)  # which waits while the queue is full
    except (UserError, OutOfTime, KeyboardInterrupt) as error:  # these need no traceback
        queue.put(error)


def worker_envs(config: Config, make_envs: Callable) -> Envs:
    """A worker is already a process, so its copies of the game normally run inside it. Only the
    copies of a real-time game need processes of their own."""
    return make_envs(config.copies, processes=config.real_time)


def vector_of(make_copy: Callable, copies: int, processes: bool) -> Any:
    """A Gymnasium vector environment. By default, a finished copy would reset during the next step,
    which the agent would mistake for a transition. With SAME_STEP, it resets at once."""
    if not processes:
        return SyncVectorEnv([make_copy] * copies, autoreset_mode=AutoresetMode.SAME_STEP)
    parent = os.getpid()

    def make_in_process() -> gym.Env:
        tie_to_parent(parent)
        return make_copy()

    # A fork server imports torch once, and then starts each process in an instant.
    multiprocessing.set_forkserver_preload(["torch", "gymnasium"])
    method = "forkserver" if sys.platform == "linux" else "spawn"
    with script_hidden():
        return AsyncVectorEnv(
            [make_in_process] * copies, context=method, autoreset_mode=AutoresetMode.SAME_STEP
        )


# == Settings =====================================================================================
#
# This is an index of `config`. Each setting is a flag, and a keyword of `train`. Its default here
# holds unless the chapter Presets replaces it. The groups are those of `train --algo dqn --help`.
# The library pydantic reads each value, also from text, and checks it against its type.


def option(default: object, help: str) -> Any:
    return Field(default, description=help)


def comma_list(text: object) -> object:
    return text.split(",") if isinstance(text, str) else text


def schedule_points(text: object) -> object:
    """Read "0:1,5000:0.05" as pairs. A lone number holds from step 0."""
    if isinstance(text, list | tuple):
        return text
    return [point.split(":") if ":" in point else (0, point) for point in str(text).split(",")]


def path_as_text(path: object) -> object:
    return os.fspath(path) if isinstance(path, os.PathLike) else path


# These are types with rules. A Field sets limits, and a BeforeValidator converts the value first.
Share = Annotated[float, Field(ge=0, le=1)]
Amount = Annotated[FiniteFloat, Field(ge=0)]
Positive = Annotated[Amount, Field(gt=0)]
Natural = Annotated[int, Field(ge=0), BeforeValidator(float)]  # accepts 1e5 as well as 100000
Count = Annotated[Natural, Field(ge=1)]
Margins = Annotated[tuple[Natural, Natural, Natural, Natural], BeforeValidator(comma_list)]
Schedule = Annotated[list[tuple[Natural, Share]], BeforeValidator(schedule_points)]
Logs = Annotated[list[Literal["tensorboard", "wandb", "notebook"]], BeforeValidator(comma_list)]
PathText = Annotated[str | None, BeforeValidator(path_as_text)]


class Group(BaseModel):
    """Some settings. A subclass's docstring is their heading in --help."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)  # defer: a quick start


class RunSettings(Group):
    """the run (a resumed one may change these)"""

    steps: Count | None = option(1_000_000, "the budget, in steps over all parallel environments")
    minutes: Positive | None = option(None, "a budget in time, for each seed of this command")
    stop_at: float | None = option(
        None, "stop at this score; left out, the game's own goal; inf: never"
    )
    device: str = option("auto", "cpu, cuda, cuda:N or mps; auto takes cuda for a large network")
    label: str | None = option(None, "what plots and tables call this experiment")
    log: Logs = option([], "also log to tensorboard, wandb or notebook")
    render: bool = option(False, "play an episode in a window at each evaluation")
    eval_every: Count | None = option(None, "steps between evaluations; by default the gaps grow")
    eval_episodes: Count | None = option(None, "episodes in each evaluation; left out, a few")
    snapshot_every: Natural = option(0, "keep the policy at step 0 and every N steps; 0: never")


class GameSettings(Group):
    """the game, and what the agent sees of it"""

    env_args: dict = option({}, "a keyword argument of the game; repeatable")
    crop: Margins = option((0, 0, 0, 0), "pixels to cut from a picture, as top,bottom,left,right")
    resize: Natural = option(0, "if not 0, shrink a picture to at most N by N")
    grey: bool = option(False, "take the colour out of a picture")
    show_action: bool = option(False, "draw the last action into the top row of each frame")
    skip: Count = option(1, "frames of the game for each step")
    stack: Count = option(1, "the latest frames that make up an observation")
    masks: bool | None = option(None, "obey the game's action mask; left out, on if it has one")
    noops: Natural = option(0, "wait for up to N frames at the start, so that episodes differ")
    fire: bool = option(False, "press FIRE at the start of each life")
    actions: Literal["right", "simple", "complex", "full"] = option(
        "right", "Mario's moves: right (5), simple (7), complex (12) or full (14)"
    )
    stuck: Count = option(40, "end Mario's episode after N steps with no progress")
    episode_cap: Count | None = option(None, "end episodes at N steps, whatever the game's limit")
    idle_cap: Natural = option(0, "if not 0, cut an episode after N steps with no reward")
    score_cap: FiniteFloat | None = option(None, "end an episode once it has this score")


class RewardSettings(Group):
    """the rewards that are learned from (scores stay the game's own)"""

    shaping: Literal["score", "progress"] | None = option(None, "pay Mario for score or progress")
    life_ends: bool = option(False, 'a lost life is terminal; the game must report info["lives"]')
    life_reward: FiniteFloat = option(0.0, "the reward for a lost life")
    clip_rewards: bool = option(False, "hold each reward between -1 and 1")
    reward_scale: Positive | None = option(None, "multiply rewards by it; left out, it is measured")


class NetworkSettings(Group):
    """the network"""

    encoder: Literal["dense", "light", "fine", "nature", "a3c"] = option(
        "dense", "dense; or for pictures light, fine, nature (the DQN paper's) or a3c"
    )
    hidden: Count = option(64, "the width of the network's hidden layers")
    lstm: bool = option(False, "add an LSTM, for games whose observation is not the whole state")
    fade: Share = option(0.0, "dim by this share whatever stands still in a stack of pictures")
    shift: Natural = option(0, "for learning, move pictures by up to N pixels at random")
    init_from: PathText = option(None, "start from this run's best weights, where they fit")


class LearningSettings(Group):
    """learning"""

    seed: Natural = option(0, "the same seed gives the same scores on a CPU, unless workers race")
    preset: Literal["classic"] | None = option(
        None, "classic: well-known settings in place of ours"
    )
    gamma: Share = option(0.99, "the discount: what a reward is worth one step earlier")
    lr: Positive = option(2e-3, "Adam's learning rate")
    lr_decay: Natural = option(0, "if not 0, lr falls as 1/step after N steps, to a twentieth")
    weight_decay: Amount = option(0.0, "each update shrinks the weights, by this share times lr")
    batch_size: Count = option(128, "transitions in one gradient step")
    copies: Count = option(8, "parallel environments: copies of the game, played side by side")
    actors: Count = option(1, "worker processes, each with its own environments")
    rollout: Count = option(8, "steps that each environment plays with the same weights")


class ReplaySettings(Group):
    """the replay"""

    replay_size: Count = option(100_000, "observations that the replay buffer keeps")
    warmup: Natural = option(500, "steps before the first update")
    update_every: Count = option(8, "steps for each update")
    prioritized: bool = option(False, "replay more often the transitions with large TD errors")
    alpha: Share = option(0.6, "how much priorities count: 0 draws all transitions alike")
    beta: Share = option(0.4, "how much of the priorities' bias is corrected at first")
    beta_steps: Natural = option(1_000_000, "beta rises to 1 over the first N rows; 0 holds it")


class ValueSettings(Group):
    """Q-values, their targets, and exploration"""

    epsilon: Schedule = option(
        [(0, 1), (8000, 0.05)], "a random action's chance, as step:chance,..."
    )
    epsilon_decay: Natural = option(0, "if not 0, epsilon falls in proportion to exp(-step/N)")
    n_step: Count = option(5, "real rewards in a TD target before it bootstraps")
    n_step_decay: Natural = option(0, "if not 0, n falls by one every N steps, until it is 3")
    double: bool = option(True, "the network chooses the next action, and the target values it")
    dueling: bool = option(True, "learn Q as a state's value plus each action's advantage")
    tau: Share = option(0.05, "how far a soft (Polyak) update moves the target network")
    target_every: Natural = option(0, "if not 0, a hard update instead: a full copy every N steps")
    target_acts: bool = option(False, "use the target network, which is steadier, as the policy")
    gap: Share = option(0.0, "lower an action's target by this share of its gap to the best Q")
    bins: Natural = option(0, "if above 1, learn each Q as a histogram with N bins")
    value_limit: Positive | None = option(
        None, "the largest return that the bins can hold; left out, it is worked out"
    )


class GradientSettings(Group):
    """policy gradients"""

    batch_episodes: Count = option(16, "whole episodes in one update, at least")
    normalise: bool = option(True, "give a batch's returns a mean of 0 and a spread of 1")
    entropy: Amount = option(0.0, "the bonus for the policy's entropy, which pays it to explore")
    gae_lambda: Share = option(1.0, "how far GAE trusts real rewards over the critic")
    value_scale: Amount = option(10.0, "the critic's output is multiplied by it, for large returns")
    value_weight: Amount = option(0.02, "how much the critic's squared error counts in the loss")
    separate: bool = option(False, "give the critic an encoder of its own")
    max_grad_norm: Positive | None = option(None, "a longer gradient is clipped to this length")
    epochs: Count = option(8, "passes over each rollout")
    clip: Positive = option(0.2, "PPO's epsilon: how far from 1 it pays to move a ratio")


class RbiSettings(Group):
    """RBI"""

    c_min: Share = option(0.1, "an action keeps at least this multiple of its behaviour's chance")
    c_max: Annotated[FiniteFloat, Field(ge=1)] = option(2.0, "and it gets at most this multiple")
    greedy: Share = option(0.1, "the policy's share for the best action, whatever c_max says")
    smoothing: Share = option(0.00164, "a little randomness in the behaviour, so no chance is 0")
    ladder: Share = option(0.4, "the copies' epsilons range from this to its eighth power")
    publish_every: Count = option(64, "steps between new weights for the actors")
    sequence: Count = option(8, "with --lstm, the steps in a replayed sequence")
    burn_in: Natural = option(4, "with --lstm, steps before a sequence that refresh the memory")


class Settings(
    RunSettings,
    LearningSettings,
    ValueSettings,
    ReplaySettings,
    GradientSettings,
    RbiSettings,
    NetworkSettings,
    GameSettings,
    RewardSettings,
):
    """All of them."""


FLAGS = Settings.model_fields


class Config(Settings):
    """The settings, and the *facts* of a run, which have no flag."""

    algo: str
    env: str

    # What the game's spaces show (Part III)
    kinds: list[str] = []  # the kinds of game that it belongs to, such as "pixels" and "atari"
    frame_shape: list[Count] = []  # a vector's [length], or a picture's [channels, height, width]
    dtype: Literal["uint8", "float32", "float64"] = "float32"  # of a frame
    numbers: Natural = 0  # how many extra numbers, such as a speed, come beside a picture
    choices: list[Natural] = []  # the number of choices in each part of an action; 0 if continuous
    low: Any = 0  # the game's lowest action: a number, or nested lists of numbers
    high: Any = 0  # its highest action, if actions are continuous
    goal: float | None = None  # the game's registered threshold

    # What the presets know of its kind
    slow: bool = False  # an episode takes a long time, so evaluation plays only a few
    processes: bool = False  # a step takes long, so each copy gets a process
    real_time: bool = False  # the game runs on by the clock, and does not wait for our actions
    skips_itself: bool = False  # this kind's own wrappers already skip frames
    details: list[str] = []  # what to keep of an episode's last `info`
    eval_pace: Count = 10_000  # the shortest wait between evaluations, in steps
    soft_clip: bool = True  # tame inputs that go far beyond those of random play
    lift_limit: bool = False  # remove the game's own time limit
    adapts_n: bool = False  # Part III may lower n_step to suit the game
    player_tau: Share = 0  # if not 0, the τ of a third network that we keep; see ReplayState
    player_explores: bool = False  # that third network also chooses the actions in training
    pop_art: bool = False  # PPO's critic follows the size of the returns
    lasting_noise: Share = 0  # for continuous actions; see `exploration_noises`

    # What random play shows
    random_score: float | None = None
    default_cap: Count = 5000  # the steps of an episode, if nothing else limits them
    highest_value: float = 30  # the default for value_limit
    faint: bool = False  # its pixels are so dark that shrinking would round them to 0
    one_instance: bool = False  # a process can hold only one copy of the game

    # The run itself (Part IV)
    own_network: bool = False  # the encoder is the user's
    split: bool = True  # if a game shows both a picture and numbers, each gets its own encoder
    finished: bool = False  # it was solved, or its budget is spent
    code: str = ""  # a hash of the source that it ran
    device_used: str = "cpu"
    versions: dict = {}  # of Python and the libraries
    format: Literal[3] = 3  # of the run's files
    # The format of the files when the run was started. A run from an older release has a lower
    # number here, and we then give it that release's wrappers and network.
    first_format: int = 3

    def changed(self, **changes: object) -> Config:
        return Config.model_validate(dict(self) | changes)

    @property
    def in_processes(self) -> bool:
        """Whether each copy of the game gets a process. With a GPU, those of a slow game always do,
        so that they play while it learns. That is only on Linux, where processes start quickly."""
        beside_gpu = self.device_used != "cpu" and self.slow and sys.platform == "linux"
        return self.processes or beside_gpu

    @property
    def aim(self) -> float | None:
        """The score that solves the game."""
        return self.goal if self.stop_at is None else self.stop_at

    @property
    def discrete(self) -> bool:
        return 0 not in self.choices

    @property
    def n_actions(self) -> int:
        """Every combination of the parts' choices."""
        return math.prod(self.choices)

    @property
    def packed_shape(self) -> list[int]:
        """The shape of one frame, once the numbers beside it and the mask are packed with it."""
        extras = BYTES_PER_NUMBER * self.numbers  # the chapter Packing explains this layout
        if self.masks:
            extras += sum(self.choices)
        return [math.prod(self.frame_shape) + extras] if extras else self.frame_shape

    @property
    def obs_shape(self) -> list[int]:
        """What a network gets: the latest frames, oldest first, joined along their first axis."""
        first, *rest = self.packed_shape
        return [self.stack * first, *rest]


# == Presets ======================================================================================
#
# An agent is a row of AGENTS, and its defaults are rows of PRESETS. To find the rows that apply, we
# describe a run by some *words*: its agent, its kinds of game, and its --preset. Each flag that is
# given is a word too, such as "lstm=True". A row applies if the run has every word in the row's
# name, and later rows override earlier ones. So DQN on Pong gets, among others, the rows "dqn",
# "pixels", "dqn pixels", "atari" and "dqn atari". Defaults go by the kind of game, never by its id.


class Agent(NamedTuple):
    loop: Callable
    network: type[Network]  # for a QNetwork, Part IV gives the loop a ReplayState
    settings: str  # the names of the extra flags that it accepts, with spaces between them
    # Whose defaults it gets. If you add an agent "my_dqn", put "dqn" here to start from DQN's.
    presets: str = ""
    shares_weights: bool = False  # if its processes share the weights, we do not use a GPU
    # How many other processes are busy while the main one learns. We leave a core free for each.
    side_processes: Callable[[Config], int] = lambda config: 0


def dqn_processes(config: Config) -> int:
    return config.copies if config.in_processes else 0


REPLAY_FLAGS = """lr_decay batch_size replay_size warmup update_every n_step tau target_every
    target_acts prioritized alpha beta beta_steps"""
DQN_FLAGS = "n_step_decay epsilon epsilon_decay double dueling gap bins value_limit"
RBI_FLAGS = "actors rollout lstm c_min c_max greedy smoothing ladder publish_every sequence burn_in"
CRITIC_FLAGS = "rollout entropy gae_lambda value_scale value_weight max_grad_norm"
PPO_FLAGS = "lr_decay batch_size epochs clip separate"
AGENTS = {
    "reinforce": Agent(reinforce, PolicyNetwork, "batch_episodes normalise entropy", "reinforce"),
    "dqn": Agent(dqn, QNetwork, f"{REPLAY_FLAGS} {DQN_FLAGS}", "dqn", side_processes=dqn_processes),
    "a3c": Agent(a3c, ActorCritic, f"{CRITIC_FLAGS} actors lstm", "a3c", shares_weights=True),
    "ppo": Agent(ppo, ActorCritic, f"{CRITIC_FLAGS} {PPO_FLAGS}", "ppo"),
    "rbi": Agent(
        rbi,
        BehaviourNetwork,
        f"{REPLAY_FLAGS} {RBI_FLAGS}",
        "rbi",
        side_processes=lambda c: c.actors,
    ),
}

PRESETS: dict[str, dict[str, Any]] = {
    "reinforce": dict(lr=6e-3, copies=16),
    "dqn": dict(steps=200_000, eval_pace=1000, gamma=0.995, lr=4e-3, lr_decay=8000, hidden=128,
        adapts_n=True),
    "a3c": dict(eval_pace=15_000, copies=16, actors=2, entropy=0.01, max_grad_norm=1),
    "ppo": dict(eval_pace=8192, gamma=0.995, lr_decay=50_000, copies=16, rollout=64,
        batch_size=256, gae_lambda=0.98, value_weight=0.005, max_grad_norm=0.5, separate=True),
    # With beta=1, RBI corrects the bias of its prioritized replay in full from the start.
    "rbi": dict(steps=400_000, eval_pace=4000, lr=3e-3, lr_decay=10_000, actors=2, update_every=16,
        tau=0.15, prioritized=True, beta=1),

    # Continuous actions give noisier gradients, so we use more copies. Such games also have large
    # returns, which is what PopArt is for. We set no max_grad_norm, since a large gradient in the
    # critic would then shrink the actor's too.
    "ppo continuous": dict(copies=32, value_scale=30, value_weight=0.001, pop_art=True,
        max_grad_norm=None, lasting_noise=0.95),

    # Where states are mere *symbols*, such as "square 7" in FrozenLake, what is learned about one
    # says nothing about another. So DQN explores for longer. With so much exploration, n-step
    # targets would blame an action for later random ones.
    "dqn symbols": dict(epsilon="0:1,80000:0.1", n_step=1, gamma=0.97),
    "rbi symbols": dict(n_step=1, gamma=0.97, beta=0.4),

    # Pictures are slow to learn from, and a short horizon (a low gamma) is learned sooner.
    "pixels": dict(encoder="light", hidden=256, lr=1e-3, resize=42, stack=2, soft_clip=False,
        copies=8, batch_episodes=8, gae_lambda=0.9, value_scale=1),
    "dqn pixels": dict(gamma=0.97, batch_size=64, tau=0.04, warmup=1000, epsilon="0:1,20000:0.01",
        lr_decay=100_000, n_step_decay=100_000, gap=0.5, target_acts=True),
    "a3c pixels": dict(lstm=True, lr=3e-4, value_weight=0.25),
    "ppo pixels": dict(separate=False, gamma=0.97, lr=4e-4, lr_decay=300_000, copies=16, epochs=4,
        entropy=0.01, value_weight=0.5, max_grad_norm=0.5),
    "rbi pixels": dict(gamma=0.97, batch_size=64, update_every=8, warmup=1000, actors=1,
        lr_decay=100_000, tau=0.05, beta=0.4),

    # "ale" is any game in ALE, the Atari emulator. "atari" is the usual case, in which the agent
    # sees the screen and not the console's memory.
    "ale": dict(default_cap=108_000),  # so that our cap does not come before the emulator's limit
    "atari": dict(steps=400_000, eval_pace=30_000, grey=True, skip=4, stack=4, noops=30, fire=True,
        life_ends=True, clip_rewards=True, reward_scale=1, episode_cap=27_000, idle_cap=2500,
        batch_episodes=4, replay_size=200_000, slow=True, skips_itself=True),
    # Shifts and weight decay keep the network from memorising screens.
    "dqn atari": dict(encoder="fine", fade=0.8, shift=1, weight_decay=0.1, bins=51,
        prioritized=True, alpha=0.5, beta=0.5, tau=0.05, player_tau=0.003),
    # RBI rescales its values, so its rewards need no clipping. With its paper's settings it
    # improves too slowly for a budget of minutes, so we give it more greed and less ε.
    "rbi atari": dict(encoder="fine", fade=0.8, shift=1, weight_decay=0.1, clip_rewards=False,
        bins=101, value_limit=100, alpha=0.2, target_acts=True, greedy=0.7, ladder=0.1),
    "rbi lstm=True": dict(bins=0),  # `unroll` does not support histograms

    # Mario is paid for every step that he moves forwards, so a very short horizon is enough. The
    # emulator is slow, so we replay each step more often.
    "mario": dict(steps=150_000, eval_pace=5000, crop=(32, 8, 0, 0), skip=8, show_action=True,
        noops=30, shaping="score", reward_scale=0.1, episode_cap=27_000, gamma=0.93, copies=4,
        batch_episodes=4, update_every=2, details=["completed", "game_score"], slow=True,
        processes=True, skips_itself=True),
    "mario shaping=progress": dict(reward_scale=0.02, stuck=300),
    # One random action may kill Mario, so he needs a tiny ε to reach a level's later parts.
    "dqn mario": dict(gamma=0.95, epsilon="0:1,3000:0.004", warmup=500, lr=5e-4, lr_decay=30_000,
        n_step=8, shift=1, player_tau=0.002, player_explores=True),
    "ppo mario": dict(copies=8),
    "rbi mario": dict(gamma=0.95, copies=2, actors=2),

    # A desktop game (Part V) runs in real time, so we get few steps. A small dense network is quick
    # enough to update many times per step. Weight decay keeps it from memorising the pictures.
    "desktop": dict(steps=300_000, eval_pace=800, encoder="dense", resize=24, show_action=True,
        idle_cap=600, gamma=0.9, copies=8, lstm=False, update_every=2, slow=True, real_time=True,
        processes=True, details=["late", "mishaps", "false_steps"]),
    "dqn desktop": dict(gamma=0.95, replay_size=300_000, n_step=2, n_step_decay=0,
        epsilon="0:1,6000:0.01", warmup=500, lr=5e-4, weight_decay=0.5),
    # Shown its last action, REINFORCE learned only to repeat it. So it is not shown that.
    "reinforce desktop": dict(lr=7e-4, entropy=0.01, show_action=False),
    "a3c desktop": dict(copies=4),
    "rbi desktop": dict(gamma=0.95),
    # "following" is a desktop game whose picture we centre on the player's figure. Part V draws the
    # figure's speed into each frame, so one frame is enough to show motion.
    "following": dict(stack=1),
    # A window that the user has opened is the only copy of its game.
    "window": dict(one_instance=True, copies=1, actors=1, update_every=1, eval_pace=100),

    # With --preset classic, well-known settings replace ours. All use Adam, at a constant rate.
    "classic": dict(gamma=0.99, lr_decay=0, weight_decay=0, fade=0, shift=0, alpha=0.6, beta=0.4,
        target_acts=False, bins=0),
    "classic pixels": dict(encoder="nature", hidden=512, resize=84, grey=True, stack=4),
    # The DQN of textbooks, with no dueling, no n-step targets and no priorities.
    "classic dqn": dict(copies=1, batch_size=64, update_every=4, n_step=1, dueling=False,
        double=False, lr=1e-3, target_every=100, gap=0, prioritized=False),
    "classic dqn pixels": dict(copies=8, double=True, batch_size=32, target_every=1000),
    # The settings of Mnih et al. (2015), but with Adam and double Q-learning. The learning rate
    # comes from a later implementation. This needs 7 GB, and over a day on two cores.
    "classic dqn atari": dict(steps=10_000_000, replay_size=1_000_000, warmup=50_000, lr=4e-4,
        epsilon="0:1,1000000:0.1", target_every=10_000),
    # The settings of a popular DQN program for Mario. ε falls exponentially from 1 to 0.01.
    "classic dqn mario": dict(prioritized=True, replay_size=20_000, warmup=10_000, lr=1e-4,
        epsilon="0:1,100000:0.01", epsilon_decay=100_000),
    # The settings of an A3C program for Mario. (The paper had 16 workers and rollouts of 5.)
    "classic a3c": dict(actors=4, copies=1, rollout=30, gae_lambda=1, lr=1e-4, value_scale=1,
        value_weight=0.25, max_grad_norm=40),
    "classic a3c pixels": dict(encoder="a3c", hidden=256),  # the network of Mnih et al. (2016)
    # The settings of Schulman et al. (2017), for MuJoCo's robots and for Atari. On Atari the paper
    # differs from ours: it had a smaller network, and let the rate and the clip fall to 0.
    "classic ppo": dict(copies=1, rollout=2048, epochs=10, batch_size=64, gae_lambda=0.95, lr=3e-4,
        max_grad_norm=0.5, lasting_noise=0, pop_art=False),
    "classic ppo atari": dict(steps=10_000_000, copies=8, rollout=128, epochs=3, batch_size=256,
        lr=2.5e-4, clip=0.1, value_weight=1),
    # The settings of Ape-X, which RBI's authors used. With an LSTM, the settings of R2D2.
    "classic rbi": dict(n_step=3, update_every=16, target_every=40_000, publish_every=1600,
        greedy=0.1, ladder=0.4),
    "classic rbi lstm=True": dict(n_step=5, gamma=0.997, sequence=80, burn_in=40, batch_size=1280),
}  # fmt: skip


def preset(algo: str, kinds: list[str], given: dict) -> dict:
    """The defaults for a run. `given` has the values of the user's flags."""
    words = {algo, AGENTS[algo].presets, *kinds, given.get("preset")}
    words |= {f"{name}={value}" for name, value in given.items()}
    defaults: dict = {}
    for name, row in PRESETS.items():
        if words.issuperset(name.split()):
            defaults |= row

    # A default must not undo what a flag asks for.
    if "minutes" in given:
        defaults["steps"] = None
    if "episode_cap" in given:  # the user's cap replaces the game's own time limit
        defaults["lift_limit"] = True
    if "n_step" in given:
        defaults |= dict(n_step_decay=0, adapts_n=False)
    if "value_scale" in given:  # the user wants a fixed scale, and PopArt would change it
        defaults["pop_art"] = False
    if given.get("target_every"):  # after hard updates, the target network would be a poor player
        defaults["target_acts"] = False
    turns_clipping_off = given.get("clip_rewards") is False and defaults.get("clip_rewards")
    if turns_clipping_off:  # the rewards may now have any size
        defaults["reward_scale"] = None  # which means: measure it in random play
        defaults["bins"] = 0  # the returns might not fit into the bins
    if given.get("lstm"):  # shifted pictures of a sequence would jitter, which looks like motion
        defaults["shift"] = 0
    return defaults


# ##################################### PART III. ENVIRONMENTS ####################################
#
# The agents do not change from here on. They assume a tidy environment: an observation is one
# array, rewards are about 1, and every episode ends. Wrappers make any game look like that.

import importlib
import io
import re
import runpy
import traceback
import warnings
from contextlib import ExitStack, redirect_stderr
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import TypeVar

from gymnasium import spaces, wrappers
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

# == The list of wrappers =========================================================================
#
# A *wrapper* is an environment around another one. It passes `step` and `reset` on to the inner
# one, and changes one thing on the way. The function `prepare` starts with the game, and adds one
# wrapper in each line. So an observation passes through them in the order in which they are listed.
#
# The following chapters explain our wrappers. Names that begin with `wrappers.` are Gymnasium's.

Game = str | Callable | EnvSpec  # a name, a function that makes it, or Gymnasium's record of an id


def prepare(game: Game, config: Config, training: bool = False, draws: bool = False) -> gym.Env:
    """One copy of the game, in all its wrappers.

    With `training`, we add the wrappers that shape the rewards and that report to the class Envs.
    With `draws`, the game is made ready to render, so that it can be filmed.
    """
    env = bare_env(game, config, draws)  # the game; for Atari, with no-ops, frame skip and FIRE
    env = CheckSteps(env)  # a faulty game gets a clear message, and not a crash far away
    env = CloseAlone(env)  # closing one copy must not shut pygame down for the others
    if config.skip > 1 and not config.skips_itself:
        env = wrappers.RepeatAction(env, config.skip)  # fewer decisions, each with more effect

    # What the agent sees
    env = SortParts(env, config)  # any observation is split into a picture, if any, and numbers
    if env.pictures:
        env = ShrinkPicture(env, config)  # a small one is enough, and far quicker to learn from
        if config.show_action:
            env = ShowAction(env, config)  # what an action does may depend on the one before
    if config.masks:
        env = AddMask(env, config)  # so that no illegal action is chosen
    env = Pack(env, config)  # a replay and a vector environment want one array
    if config.stack > 1:
        env = wrappers.FrameStackObservation(env, config.stack)  # one frame shows no motion
        env = wrappers.ReshapeObservation(env, tuple(config.obs_shape))  # frames become channels

    # What it does
    env = FitActions(env)  # each action gets the type and the bounds that the game expects
    env = as_in_older_run(env, config)  # does nothing in a new run; see the chapter Older runs

    # A wrapper of your own goes here. It must not change the observation space or the action space.
    # It will apply in evaluation too, and any reward that it changes will change the score.

    # When an episode ends, and what it has scored
    if config.episode_cap:
        env = wrappers.TimeLimit(env, config.episode_cap)
    if config.score_cap is not None:
        env = CapScore(env, config.score_cap)  # a good player might go on for hours
    env = CutEpisodes(env, config)  # stop an episode that goes on too long, or earns nothing
    env = KeepScore(env, config)  # it comes before any shaping, so it sums the real rewards
    if not training:
        return env

    # What the learner is paid
    if config.shaping:
        env = ShapedReward(env)  # for Mario: also pay for speed, for survival and for the flag
    if config.clip_rewards:
        env = wrappers.ClipReward(env, -1, 1)  # one learning rate then suits every game
    if config.life_ends or config.life_reward:
        env = LoseLives(env, config.life_reward)  # a lost life is felt at once
    if scale := config.reward_scale:  # so that an ordinary reward is about 1
        env = wrappers.TransformReward(env, lambda reward: scale * float(reward))

    env = GuardTorchSeed(env)  # a game that seeds torch would make exploration repeat itself
    return ReportToEnvs(env, config)  # replaces the game's `info` with what the class Envs needs


def bare_env(game: Game, config: Config, draws: bool = False) -> gym.Env:
    """The game, with only the wrappers that are special to it; see the chapter Kinds of game."""
    env = raw_env(game, config, draws)
    if config.lift_limit:  # --episode-cap takes the place of the game's own time limit
        for limit in find_layers(env, wrappers.TimeLimit):
            limit._max_episode_steps = sys.maxsize
    for kind in config.kinds:
        env = KINDS[kind].wrap(env, config)
    return env


def described(game: Game, config: Config) -> Config:
    """Look at the game's spaces, and return the config with their shapes and sizes filled in."""
    with CloseAlone(bare_env(game, config)) as env:
        facts = observation_facts(env.observation_space, config) | action_facts(env.action_space)
        # Some games allow only one copy in a process. A game may say so by this attribute. For
        # games that do not say, the chapter Random play finds it out by a test.
        facts["one_instance"] = getattr(env.unwrapped, "one_instance", config.one_instance)
    return config.changed(**facts)


def layers_of(env: gym.Env) -> list[gym.Env]:
    """All its wrappers from the outside in, and then the game."""
    return [env, *layers_of(env.env)] if isinstance(env, gym.Wrapper) else [env]


Layer = TypeVar("Layer")


def find_layers(env: gym.Env, kind: type[Layer]) -> list[Layer]:
    return [layer for layer in layers_of(env) if isinstance(layer, kind)]


# == Guards =======================================================================================
#
# People write their own games, and make slips in them. Left alone, a reward of NaN would show only
# minutes later, as weights of NaN. So three wrappers keep a game from doing harm.


class CheckSteps(gym.Wrapper):
    """Whatever the game gives, a reward is one float, an end is a bool and `info` is a dict."""

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        if options:
            obs, info = self.env.reset(seed=seed, options=options)
        else:  # many games' reset has no such argument
            obs, info = self.env.reset(seed=seed)
        return obs, info or {}

    def step(self, action: object) -> tuple:
        result = self.env.step(action)
        if len(result) != 5:
            raise UserError("step must return obs, reward, terminated, truncated and info.")
        obs, reward, terminated, truncated, info = result
        paid = np.asarray(reward, float)
        if paid.size != 1 or not math.isfinite(paid.item()):
            raise UserError(f"a reward must be one finite number, and the game gave {reward}.")
        return obs, paid.item(), bool(terminated), bool(truncated), info or {}


class CloseAlone(gym.Wrapper):
    """Many games call pygame.quit when they close, which would break the other copies in the same
    process. So during `close`, we replace pygame.quit with a function that does nothing."""

    def close(self) -> None:
        loaded = [sys.modules[name] for name in ("pygame", "pygame.display") if name in sys.modules]
        real_quits = {module: module.quit for module in loaded}
        try:
            for module in loaded:
                vars(module)["quit"] = lambda: None
            with suppress(Exception, SystemExit):  # we are done with it, so a failure does no harm
                self.env.close()
        finally:
            for module, real_quit in real_quits.items():
                vars(module)["quit"] = real_quit


class GuardTorchSeed(gym.Wrapper):
    """A game's reset might call torch.manual_seed(0). The agent would then explore in the same way
    in every episode. So after each reset, we seed torch with a number that we drew before it."""

    def reset(self, **options: Any) -> tuple:
        seed = fresh_seed()
        result = self.env.reset(**options)
        torch.default_generator.manual_seed(seed)
        return result


# == Observations =================================================================================
#
# An observation may be a vector, a choice, a picture, or a Dict or Tuple of those. We sort its
# parts into two kinds. *Pictures* keep their shape. If there are several, we join them as extra
# channels. Vectors and choices are flattened into *numbers*, where a choice goes one-hot. If a game
# also gives text, we drop that part.
#
# A game may also show nothing but a small matrix, such as a board. A board keeps its shape
# too, so these wrappers handle it just as they handle a picture.
#
# A part is found by its *path*, the keys that lead to it: obs["arm"][1] has the path ("arm", 1).


@dataclass
class Parts:
    """An observation, on its way from the wrapper SortParts to the wrapper Pack."""

    original: object  # as the game gave it
    numbers: list[Array]
    picture: Array  # (height, width, channels), or empty; ShrinkPicture puts the channels first
    mask: Array  # empty, until AddMask fills it in


NOTHING = np.empty(0, np.uint8)


def spaces_in(space: gym.Space, path: tuple = ()) -> Iterator[tuple[tuple, gym.Space]]:
    """The path and the space of each part, however deeply Dicts and Tuples are nested."""
    if isinstance(space, spaces.Dict):
        for key, part in space.items():
            yield from spaces_in(part, (*path, key))
    elif isinstance(space, spaces.Tuple):
        for index, part in enumerate(space):
            yield from spaces_in(part, (*path, index))
    else:
        yield path, space


def channels_last(picture: Array) -> Array:
    """Return a picture as (height, width, channels), whichever way the game has laid it out."""
    if picture.ndim == 4:  # a stack of pictures, whose channels we join
        return np.dstack([channels_last(frame) for frame in picture])
    if picture.ndim < 3:  # it has no axis for channels
        return np.atleast_3d(picture)
    # The channels are either the first axis or the last, and we guess which from the shape.
    first, middle, last = picture.shape
    if first == middle:  # a square picture such as 84×84×3
        return picture
    if last == 1:  # a grey picture such as 60×80×1
        return picture
    if middle == last:  # a square picture with its channels first, such as 3×64×64
        return picture.transpose(1, 2, 0)
    # Otherwise the channels are the shorter of the two, as in 3×60×80 or 60×80×3.
    return picture.transpose(1, 2, 0) if first < last else picture


def has_small_bounds(space: Box) -> bool:
    return np.abs([space.low, space.high]).max() <= 255


def is_picture(space: gym.Space) -> bool:
    """Large enough to be worth a convolution, and not a table of data, such as prices."""
    if not isinstance(space, Box) or not 2 <= len(space.shape) <= 4:
        return False
    height, width, _ = channels_last(np.zeros(space.shape, bool)).shape
    if min(height, width) <= 16:
        return False
    has_channels = len(space.shape) > 2
    if has_channels or min(height, width) >= 64:
        return True
    # A matrix of middling size might be either, so we go by what is usual.
    if not has_small_bounds(space):  # pixels are at most 255
        return False
    if height == width:  # pictures are often square, and tables seldom
        return True
    return space.dtype.kind != "f"  # pixels are mostly whole numbers, and data is mostly floats


def is_grid(space: gym.Space) -> bool:
    """A matrix of any size, with or without channels, such as a chess board."""
    return isinstance(space, Box) and len(space.shape) in (2, 3)


def sort_spaces(whole: gym.Space, config: Config) -> tuple[list, list]:
    """Two lists of (path, space): the parts that we treat as pictures, and those of numbers."""
    # A run that an older release began keeps that release's test; see the chapter Older runs.
    counts_as_picture: Callable = is_picture
    if config.first_format < 3:
        counts_as_picture = partial(was_picture, first_format=config.first_format)

    if counts_as_picture(whole) or is_grid(whole):  # the whole observation is one picture or board
        return [((), whole)], []  # the empty path leads to the whole observation
    pictures = []
    numbers = []
    for path, space in spaces_in(whole):
        # Our networks have one encoder for pictures and another for numbers. A user's own network
        # has only one, so `split` is False for it, and its pictures are flattened with the rest.
        if config.split and counts_as_picture(space):
            pictures.append((path, space))
            continue
        has_fixed_size = space.shape is not None  # unlike text or a graph
        # Our networks cannot use text, but the user's own network might.
        keeps_text = isinstance(space, spaces.Text) and not config.split
        if has_fixed_size or keeps_text:
            numbers.append((path, space))
    return pictures, numbers


def checked_box(part: object, space: Box) -> Array:
    array = np.asarray(part).reshape(space.shape)
    if np.count_nonzero(np.isfinite(array)) < array.size:  # which is quicker than all()
        raise ValueError('it is NaN or infinite. For "nothing there", give a large number')
    if space.dtype != np.uint8 or array.dtype == np.uint8:
        return array
    # The space says bytes, but the game gave another type, so we convert it. Turning 200.4 into 200
    # does no harm. But we refuse a value such as 300, which does not fit into a byte. We also
    # refuse a picture of fractions between 0 and 1, since it would turn black.
    as_bytes = array.astype(np.uint8)
    errors = np.abs(array - as_bytes)
    does_not_fit = errors.max() > 1
    would_turn_black = array.max() < 2 and errors.any()
    if does_not_fit or would_turn_black:
        raise ValueError(f"bytes cannot hold {array.flat[errors.argmax()]:g}")
    return as_bytes


def checked_choice(part: Any, space: gym.Space) -> Array:
    """Check a discrete part of an observation, and return it as a one-hot vector."""
    if part not in space:
        is_whole = not isinstance(part, str) and np.array_equal(part, np.round(part))
        if is_whole:  # the game may have given 3.0 for 3
            part = np.reshape(part, space.shape or ()).astype(np.int64)
        if part not in space:
            raise ValueError(f"{part} is not in {space}")
    return np.asarray(spaces.flatten(space, part))


def checked_part(obs: Any, path: tuple, space: gym.Space) -> Array:
    """One part of an observation, as an array. It is an error if it does not fit its space."""
    try:
        for key in path:
            obs = obs[key]
        return checked_box(obs, space) if isinstance(space, Box) else checked_choice(obs, space)
    except (LookupError, TypeError, ValueError) as error:
        raise UserError(f"an observation does not fit its observation_space: {error}") from error


def joined_pictures(config: Config, pictures: list[Array]) -> Array:
    """Resize the pictures to the largest one's size, and join them as the channels of one."""
    import cv2

    if config.faint or any(picture.dtype != np.uint8 for picture in pictures):
        # We need floats if any picture has them, or if the game is *faint*: so dark that shrinking
        # its bytes would round them to 0. Bytes then become floats between 0 and 1.
        pictures = [p / 255 if p.dtype == np.uint8 else p for p in pictures]
        pictures = [picture.astype(config.dtype) for picture in pictures]
    pictures = [channels_last(picture) for picture in pictures]
    if len(pictures) == 1:
        return pictures[0]
    height, width, _ = np.max([picture.shape for picture in pictures], axis=0).tolist()
    if config.first_format < 3:  # older releases used the size of the first picture
        height, width, _ = pictures[0].shape
    resize = partial(cv2.resize, dsize=(width, height), interpolation=cv2.INTER_NEAREST)
    return np.dstack([resize(picture) for picture in pictures])


class SortParts(gym.ObservationWrapper):
    def __init__(self, env: gym.Env, config: Config) -> None:
        super().__init__(env)
        self.config = config
        self.pictures, self.numbers = sort_spaces(env.observation_space, config)

    def observation(self, obs: object) -> Parts:
        numbers = [checked_part(obs, path, space) for path, space in self.numbers]
        picture = NOTHING
        if self.pictures:
            pictures = [checked_part(obs, path, space) for path, space in self.pictures]
            picture = joined_pictures(self.config, pictures)
        return Parts(obs, numbers, picture, mask=NOTHING)


def shrunk(config: Config, picture: Array) -> Array:
    """Cropped, grey and small, as far as the flags ask, and with the channels first for torch."""
    import cv2

    height, width, channels = picture.shape
    top, bottom, left, right = config.crop
    if top + bottom >= height or left + right >= width:
        raise UserError(f"--crop leaves nothing of a picture {height} high and {width} wide.")
    picture = picture[top : height - bottom, left : width - right]
    if config.grey and channels == 3:
        if picture.dtype == np.float64:  # which OpenCV refuses
            picture = picture.astype(np.float32)
        picture = cv2.cvtColor(picture, cv2.COLOR_RGB2GRAY)[..., None]
    height, width, _ = picture.shape
    if config.resize:
        height = min(height, config.resize)
        width = min(width, config.resize)
    # INTER_AREA averages the old pixels. So a tiny ball does not vanish, but leaves a dim pixel.
    resize = partial(cv2.resize, dsize=(width, height), interpolation=cv2.INTER_AREA)
    return np.array([resize(channel) for channel in picture.transpose(2, 0, 1)])


class ShrinkPicture(gym.ObservationWrapper):
    def __init__(self, env: gym.Env, config: Config) -> None:
        super().__init__(env)
        self.config = config

    def observation(self, parts: Parts) -> Parts:
        parts.picture = shrunk(self.config, parts.picture)
        return parts


def white_of(space: Box, config: Config) -> float:
    """The value of a white pixel, once a picture of this space has been through SortParts."""
    # `joined_pictures` may turn a game's bytes into floats from 0 to 1, and then white is 1. Runs
    # of older releases went on using 255.
    became_floats = space.dtype == np.uint8 and config.dtype != "uint8"
    if became_floats and config.first_format > 2:
        return 1
    brightest = space.high.max()
    return 1 if np.isinf(brightest) else brightest


class ShowAction(gym.Wrapper):
    """If Mario holds the button down, he cannot jump again, and no picture shows the button.
    So we divide the picture's top row into one *lamp* for each action, and light the last action's.
    """

    def __init__(self, env: gym.Env, config: Config) -> None:
        super().__init__(env)
        sorter = find_layers(env, SortParts)[0]
        _path, space = sorter.pictures[0]  # of the first picture
        self.white = white_of(space, config)  # the brightness of a lit lamp

    def step(self, action: object) -> tuple:
        parts, *rest = self.env.step(action)
        lamps = np.array(spaces.flatten(self.action_space, action))  # one-hot
        width = parts.picture.shape[2]
        lamp_of_pixel = np.arange(width) * len(lamps) // width  # 6 pixels, 3 lamps: 0 0 1 1 2 2
        parts.picture[:, 0, :] = self.white * lamps[lamp_of_pixel]  # (channels, top row, width)
        return parts, *rest


class AddMask(gym.Wrapper):
    """Looks for an action mask in the three places where games put one.

    A MultiDiscrete action has several parts, such as a direction and a button. Each has a mask.
    """

    def __init__(self, env: gym.Env, config: Config) -> None:
        super().__init__(env)
        self.choices = config.choices
        self.legal: list[Array] = []  # the latest mask of each part of an action, if one was given

    def offered(self, obs: object, info: dict) -> Any:
        mask = info.get("action_mask")
        if mask is None and isinstance(obs, dict):
            mask = obs.get("action_mask")
        if mask is None and self.has_wrapper_attr("action_masks"):  # as in sb3-contrib
            mask = self.get_wrapper_attr("action_masks")
        return mask() if callable(mask) else mask

    def mask(self, obs: object, info: dict) -> Array:
        """One flag for each choice of each part."""
        mask = self.offered(obs, info)
        self.legal = []
        if mask is None:
            return np.ones(sum(self.choices), bool)
        is_nested = np.ndim(mask[0]) > 0  # as in [[1, 0, 1], [1, 1]], and not [1, 0, 1, 1, 1]
        arrays = mask if is_nested else [mask]
        flags = np.concatenate([np.ravel(array) for array in arrays]).astype(bool)
        if len(flags) != sum(self.choices):
            raise UserError(
                f"a mask has {len(flags)} flags, not {sum(self.choices)}. Give a 0 or a 1 for each "
                "choice, or use --no-masks."
            )
        for part in np.split(flags, np.cumsum(self.choices)[:-1]):
            # At a game's end, there might be no legal choice. A max needs at least one, so we allow
            # all.
            self.legal.append(part if part.any() else np.ones_like(part))
        return np.concatenate(self.legal)

    def reset(self, **options: Any) -> tuple:
        parts, info = self.env.reset(**options)
        parts.mask = self.mask(parts.original, info)
        return parts, info

    def step(self, action: object) -> tuple:
        parts, reward, terminated, truncated, info = self.env.step(action)
        parts.mask = self.mask(parts.original, info)
        return parts, reward, terminated, truncated, info


def observation_facts(space: gym.Space, config: Config) -> dict:
    """The shape of a frame, as the wrappers above will give it."""
    pictures, numbers = sort_spaces(space, config)
    count = sum(spaces.flatdim(part) for _, part in numbers)
    if pictures:
        dummies = [part.low for _, part in pictures]  # we only want to see what shape comes out
        frame = shrunk(config, joined_pictures(config, dummies))
        return dict(frame_shape=frame.shape, dtype=frame.dtype.name, numbers=count)
    if not count:
        raise UserError(f"{config.env} has observations with no numbers in them. Add a Box.")
    # A rare case: a Box with four or more axes that `is_picture` has rejected, such as a 3-D maze.
    # We keep its shape, since a user's own network may need it.
    if isinstance(space, Box) and len(space.shape) > 3:
        return dict(frame_shape=space.shape)
    return dict(frame_shape=[count])  # one vector


# == Packing ======================================================================================
#
# The replay and the parallel environments need each observation to be one array. Most games show
# only a picture or only numbers, and we call that the *frame*. Some show numbers beside a picture,
# or have an action mask. Then we *pack* it all into one vector, which the network takes apart
# again:
#
#     | the frame | the numbers beside a picture | the action mask |
#
# Most pictures come in bytes, and as floats they would fill four times the memory. But a byte
# cannot hold a number such as 0.3. So each number beside a picture is split into the four bytes of
# its float32, which take four places in the vector.

BYTES_PER_NUMBER = 4


class Pack(gym.ObservationWrapper):
    def __init__(self, env: gym.Env, config: Config) -> None:
        super().__init__(env)
        self.shape = config.packed_shape
        self.dtype = np.dtype(config.dtype)
        low, high = (0, 255) if config.dtype == "uint8" else (-1e30, 1e30)
        self.observation_space = Box(low, high, self.shape, self.dtype.type)

    def observation(self, parts: Parts) -> Array:
        """A new array, so that a game which reuses its own does no harm."""
        if parts.picture.size:
            as_bytes = [part.astype(np.float32).ravel().view(np.uint8) for part in parts.numbers]
            pieces = [parts.picture, *as_bytes, parts.mask]
        else:
            pieces = [*parts.numbers, parts.mask]
        return np.concatenate(pieces, axis=None, dtype=self.dtype).reshape(self.shape)


def unpack(config: Config, obs: Tensor) -> tuple[Tensor, Tensor]:
    """From a batch of observations: the stacks of frames, and the numbers beside them."""
    packed = obs.reshape(len(obs), config.stack, -1)
    frame_end = math.prod(config.frame_shape)
    channels, *sides = config.frame_shape  # a vector's `channels` is its length, and `sides` is []
    frames = packed[..., :frame_end].reshape(len(obs), config.stack * channels, *sides)
    if not config.numbers:
        return frames, torch.empty(len(obs), 0)
    numbers_end = frame_end + BYTES_PER_NUMBER * config.numbers
    # `Pack` stored each number as four values from 0 to 255. As bytes, they form its float32 again.
    as_bytes = packed[..., frame_end:numbers_end].flatten(1).to(torch.uint8, copy=True)
    return frames, as_bytes.view(torch.float32)


# == Actions ======================================================================================
#
# A network's choices count from 0, and its continuous actions are about ±1. A game may count from
# −1, or want a force between 200 and 400. `game_actions` converts a whole batch, for Envs and for a
# trained policy. Then FitActions gives each action the very type that the game has declared.


def action_facts(space: gym.Space) -> dict:
    """A continuous part has 0 choices. For a discrete one, `low` is its first choice."""
    if isinstance(space, Box):
        return dict(choices=[0] * space.low.size, low=space.low.tolist(), high=space.high.tolist())
    if isinstance(space, MultiBinary):
        space = MultiDiscrete(np.full(space.shape, 2))
    if not isinstance(space, Discrete | MultiDiscrete):
        raise UserError(f"the game has {space} actions. Make them MultiDiscrete or a Box.")
    choices = space.n if isinstance(space, Discrete) else space.nvec
    return dict(choices=np.ravel(choices).tolist(), low=space.start.tolist())


def centre_and_radius(config: Config) -> tuple[Array, Array]:
    """The game gets centre + radius·action, which maps −1 and 1 to its bounds. Where one bound is
    missing, the radius is 1, and the centre is the allowed value that is nearest to 0."""
    low, high = np.array([config.low, config.high], float)
    bounded = high - low < 1e18  # games write "no bound" as infinity, or as a huge number
    radius = np.where(bounded, (high - low) / 2, 1)
    nearest_to_zero = np.clip(0, low, high)
    return np.where(bounded, low + radius, nearest_to_zero), radius


def game_actions(config: Config, chosen: Tensor) -> Array:
    """A batch of a network's actions, in the game's own numbers."""
    actions = chosen.cpu().numpy()
    if actions.ndim == 1:  # a Q network gives one index for the whole combination of choices
        parts = np.unravel_index(actions, config.choices)  # with choices [3, 2], 5 becomes (2, 1)
        actions = np.stack(parts, axis=1)  # (batch, parts)
    low = np.asarray(config.low)
    actions = actions.reshape(-1, *low.shape)  # `low` has the shape of one of the game's actions
    if config.discrete:
        return actions + low
    centre, radius = centre_and_radius(config)
    return (centre + radius * actions).clip(low, config.high).astype(np.float32)


class FitActions(gym.ActionWrapper):
    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.action_space = env.action_space  # cached, since a lookup through all wrappers is slow

    def action(self, action: Any) -> int | Array:
        space = self.action_space
        if isinstance(space, Discrete):
            return int(action)
        if np.dtype(space.dtype).kind != "f":
            action = np.rint(action)
        action = np.array(action, space.dtype).reshape(space.shape or ())
        if isinstance(space, Box):
            action.clip(space.low, space.high, out=action)
        return action


# == Scores and caps ==============================================================================
#
# An episode that never ends is never scored, so each must end somehow. A cap *truncates* it, as a
# time-out does: the game could have gone on, so the agent still bootstraps from its last state.
#
# Whether the score is final depends on the cap. The flags --episode-cap and --score-cap change the
# rules of the game, so a score at such an end is final. Our safety caps, in CutEpisodes, only save
# time. An episode that they stop is *cut*, and evaluation (Part IV) treats its score as unfinished.


class CapScore(gym.Wrapper):
    def __init__(self, env: gym.Env, cap: float) -> None:
        super().__init__(env)
        self.cap = cap

    def reset(self, **options: Any) -> tuple:
        self.score = 0.0
        return self.env.reset(**options)

    def step(self, action: object) -> tuple:
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.score += float(reward)
        return obs, reward, terminated, truncated or self.score >= self.cap, info


class CutEpisodes(gym.Wrapper):
    """Cuts an episode after too many steps in a row with no reward. In a game with no time limit,
    it also cuts one after too many steps in all."""

    def __init__(self, env: gym.Env, config: Config) -> None:
        super().__init__(env)
        self.most_steps = math.inf if find_layers(env, wrappers.TimeLimit) else config.default_cap
        self.most_idle = config.idle_cap or math.inf

    def reset(self, **options: Any) -> tuple:
        self.steps = 0
        self.idle = 0  # steps since the last reward
        self.has_cut = False
        return self.env.reset(**options)

    def step(self, action: object) -> tuple:
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.steps += 1
        self.idle = 0 if reward else self.idle + 1
        if self.steps >= self.most_steps or self.idle >= self.most_idle:
            self.has_cut = not (terminated or truncated)  # unless it has just ended anyway
            truncated = True
        return obs, reward, terminated, truncated, info


class KeepScore(gym.Wrapper):
    def __init__(self, env: gym.Env, config: Config) -> None:
        super().__init__(env)
        self.config = config
        self.cutter = find_layers(env, CutEpisodes)[0]

    def reset(self, **options: Any) -> tuple:
        self.score = 0.0
        self.had_penalty = False
        return self.env.reset(**options)

    def step(self, action: object) -> tuple:
        obs, reward, terminated, truncated, self.info = self.env.step(action)
        self.score += float(reward)
        self.had_penalty |= float(reward) < 0
        return obs, reward, terminated, truncated, self.info

    def episode_so_far(self) -> Episode:
        episode = Episode(
            score=self.score,
            length=self.cutter.steps,
            cut=self.cutter.has_cut,
            details={name: float(self.info[name]) for name in self.config.details},
            no_penalty=not self.had_penalty,
        )
        for kind in self.config.kinds:
            episode = KINDS[kind].amend(episode, self.info)
        return episode


def episode_so_far(env: gym.Env) -> Episode:
    return find_layers(env, KeepScore)[0].episode_so_far()


# == Reward shaping ===============================================================================
#
# An agent is judged by the game's own score, but it may learn better from other rewards. To change
# them is *reward shaping*. For example, rewards that are clipped to ±1 suit one learning rate in
# every game. And if a lost life counts as terminal, the agent feels it at once, and not only at
# "game over". Only the learner gets the shaped rewards.


class ShapedReward(gym.Wrapper):
    """Replaces the reward with info["shaped_reward"], which our Mario provides."""

    def step(self, action: object) -> tuple:
        obs, _, terminated, truncated, info = self.env.step(action)
        return obs, float(info["shaped_reward"]), terminated, truncated, info


class LoseLives(gym.Wrapper):
    """When a life is lost, adds `life_reward` and says so in `info`. The episode goes on."""

    def __init__(self, env: gym.Env, life_reward: float) -> None:
        super().__init__(env)
        self.life_reward = life_reward

    def reset(self, **options: Any) -> tuple:
        obs, info = self.env.reset(**options)
        self.lives = info.get("lives", 0)
        return obs, info

    def step(self, action: object) -> tuple:
        obs, reward, terminated, truncated, info = self.env.step(action)
        lives = info.get("lives", self.lives)
        life_lost = bool(lives < self.lives)
        self.lives = lives
        if life_lost:
            reward = float(reward) + self.life_reward
        return obs, reward, terminated, truncated, info | {"life_lost": life_lost}


class ReportToEnvs(gym.Wrapper):
    """A game's `info` may be large, and its keys may clash with ours. So Envs gets a new one. It
    holds `result` if the episode has ended, and `life_lost` if that is to count as terminal."""

    def __init__(self, env: gym.Env, config: Config) -> None:
        super().__init__(env)
        self.life_ends = config.life_ends
        self.keeper = find_layers(env, KeepScore)[0]

    def reset(self, **options: Any) -> tuple:
        self.peak = 0.0  # the largest reward that the learner got
        obs, _ = self.env.reset(**options)
        return obs, {}

    def step(self, action: object) -> tuple:
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.peak = max(self.peak, float(reward))
        news: dict = {}
        if self.life_ends and info["life_lost"]:
            news["life_lost"] = True
        if terminated or truncated:
            news["result"] = self.keeper.episode_so_far()._replace(peak=self.peak)
        return obs, reward, terminated, truncated, news


class OneEpisode(gym.Wrapper):
    """Envs adds this for REINFORCE and for evaluation, which want one episode from each copy.

    A vector environment restarts a finished copy automatically. This wrapper ignores such a reset,
    and idles. Only `Envs.reset` gives a seed, so a reset with no seed is an automatic one.
    """

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.zeros = np.zeros(env.observation_space.shape or (), env.observation_space.dtype)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        self.is_waiting = seed is None
        return (self.zeros, {}) if self.is_waiting else self.env.reset(seed=seed)

    def step(self, action: object) -> tuple:
        return (self.zeros, 0, False, False, {}) if self.is_waiting else self.env.step(action)

    def cut_short(self) -> Episode | None:
        """Called at a deadline. Returns the unfinished episode, or None if this copy is idle."""
        if self.is_waiting:
            return None
        return episode_so_far(self)._replace(cut=True, out_of_time=True)


# == Atari ========================================================================================
#
# The Atari 2600's games are the field's common yardstick (Bellemare et al., 2013). We prepare them
# as in the chapter Pixels, but at 42×42 and not 84×84. This chapter has the steps that only Atari
# needs: no-ops, max-and-skip and FIRE. The function `prepare` adds the shrinking, the stack, the
# clipped rewards and the lives. Last, the network scales the pixels (see the chapter Encoders).
#
# Ids such as ALE/Pong-v5 add *sticky actions*: in one frame of four, the joystick stays as it was
# (Machado et al., 2018), so that no game can be learned by heart. NoFrameskip-v4 ids do not.

FIRE = 1  # the number of that action


class Fire(gym.Wrapper):
    """Some games wait for FIRE before each life. Without it, nothing would ever happen."""

    def reset(self, **options: Any) -> tuple:
        self.env.reset(**options)
        obs, *_, info = self.env.step(FIRE)
        self.lives = info["lives"]
        return obs, info

    def step(self, action: int) -> tuple:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if info["lives"] < self.lives and not (terminated or truncated):
            obs, more, terminated, truncated, info = self.env.step(FIRE)
            reward = float(reward) + float(more)
        self.lives = info["lives"]
        return obs, reward, terminated, truncated, info


def atari(env: Any, config: Config) -> gym.Env:
    console = env.unwrapped
    if config.lift_limit:  # the emulator has a time limit of its own
        console.ale.setInt("max_num_frames_per_episode", 0)
        console.load_game()
    buttons = console.get_action_meanings()
    height, width = env.observation_space.shape[:2]
    is_grey = len(env.observation_space.shape) == 2
    # We make Atari games with the emulator's own frame skip off. A game that the user has made in
    # Python may still have it on, and then we must not skip a second time.
    skips_already = console._frameskip != 1
    env = wrappers.AtariPreprocessing(
        env,
        noop_max=config.noops if "NOOP" in buttons else 0,  # a wait, so that episodes differ
        # Max-and-skip: hold each action for some frames, and show the max of the last two.
        frame_skip=1 if skips_already else config.skip,
        screen_size=(width, height),  # the full size, since ShrinkPicture will shrink it
        grayscale_obs=config.grey or is_grey,
    )
    return Fire(env) if config.fire and buttons[FIRE] == "FIRE" else env


def is_ale(game: Game) -> bool:
    """Whether it is one of the ids of ALE, the Atari emulator."""
    return isinstance(game, EnvSpec) and str(game.entry_point).startswith("ale_py")


def ale_arguments(game: EnvSpec, config: Config) -> dict:
    """Turn ALE's frame skip off, as we have our own. Ask for grey, which is quicker to fetch."""
    if (game.kwargs | config.env_args).get("obs_type") == "ram":  # its memory, and not its screen
        return {}
    return dict(frameskip=1, obs_type="grayscale" if config.grey else "rgb")


# == Mario ========================================================================================
#
# In Super Mario Bros the aim is the flag at the level's right end. It is a thousand frames away,
# and random play never sees it, so a reward at the flag alone would teach nothing. We pay for each
# pixel of the way instead. An episode is one life on one level, and being stuck counts as dying.
#
# The score is Mario's distance from the level's left edge, in pixels. If a pipe or a castle's maze
# suddenly moves him somewhere else, that leap neither adds pixels nor takes any away.

BUTTONS = "A B select start up down left right".split()  # button i is bit i; A jumps, B runs
MOVES = {
    "right": "none right right+A right+B right+A+B",
    "simple": "none right right+A right+B right+A+B A left",
    "complex": "none right right+A right+B right+A+B A left left+A left+B left+A+B down up",
    "full": "none up down left left+A left+B left+A+B right right+A right+B right+A+B A B A+B",
}


def mario_reward(
    shaping: str | None, moved: int, points: int, seconds: int, won: bool, lost: bool
) -> float:
    """The learner's reward, for --shaping progress or --shaping score. Both reward the pixels moved
    and the points on the screen, and punish time and death."""
    if shaping == "progress":
        return moved / 2 + min(0.5, points / 1000) - seconds / 100 - (1 if lost else 0)
    # --shaping score also rewards the flag.
    ending = 350 if won else -50 if lost else 0
    return (moved + points / 40 - seconds + ending) / 10


class Mario(gym.Env):
    """One level, with random starts, a few moves and skipped frames.

    A step gives two rewards. The ordinary one is his progress, and adds up to the score. The shaped
    one is in `info`, and the wrapper ShapedReward gives it to the learner.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 60}

    def __init__(self, config: Config) -> None:
        with redirect_stderr(io.StringIO()):  # the old gym prints a notice that it is old
            from gym_super_mario_bros import SuperMarioBrosEnv
            from nes_py._rom import ROM

        # On Python 3.11 and 3.12, pip installs old versions of these packages. They do arithmetic
        # on NumPy bytes, which overflows in NumPy 2. These two patches give them plain ints, from
        # the console's memory and from the cartridge's header.
        class Level(SuperMarioBrosEnv):
            def _ram_buffer(self) -> memoryview:
                return memoryview(super()._ram_buffer())

        ROM.header = property(lambda rom: rom.raw_data[:16].astype(int))
        _, world, stage, _ = config.env.split("-")
        self.nes = Level(target=(int(world), int(stage)))  # the console
        self.config = config
        self.observation_space = Box(0, 255, self.nes.screen.shape, np.uint8)
        self.action_space = Discrete(len(self.get_action_meanings()))

    def get_action_meanings(self) -> list[str]:
        return MOVES[self.config.actions].split()

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self.nes.reset()
        noops = self.np_random.integers(self.config.noops + 1)
        for _ in range(1 + noops):  # at least one step, since only its `info` has Mario's position
            *_, self.info = self.nes.step(0)
        self.place = self.info["x_pos"]  # his position, not counting leaps through pipes
        # He starts at x = 40. The score counts from x = 0, so his first reward includes those 40.
        self.furthest = 0
        self.stuck = 0  # steps since the last progress
        return self.nes.screen, {"lives": 1}

    def step(self, action: int) -> tuple:
        pressed = self.get_action_meanings()[action].split("+")
        buttons = sum(2**bit for bit, name in enumerate(BUTTONS) if name in pressed)
        before = self.info
        moved = 0
        for _ in range(self.config.skip):
            *_, info = self.nes.step(buttons)  # we ignore the package's reward, and make our own
            leap = info["x_pos"] - self.info["x_pos"]
            self.info = info
            if abs(leap) <= 8:  # pixels; a longer leap in one frame is a pipe or a glitch
                moved += leap
            if self.nes.done:
                break
        self.place += moved
        progress = max(0, self.place - self.furthest)
        self.furthest += progress
        self.stuck = 0 if progress else self.stuck + 1
        # The emulator is `done` after a death, and also at the flag.
        over = self.nes.done or self.stuck >= self.config.stuck
        won = info["flag_get"]
        lost = over and not won
        points = info["score"] - before["score"]
        seconds = max(0, before["time"] - info["time"])
        shaped = mario_reward(self.config.shaping, moved, points, seconds, won, lost)
        facts = dict(shaped_reward=shaped, completed=won, game_score=info["score"])
        facts["lives"] = 0 if lost else 1
        return self.nes.screen, progress, over, False, info | facts

    def render(self) -> Any:
        return self.nes.screen.copy()

    def close(self) -> None:
        with suppress(ValueError):  # it was closed already
            self.nes.close()


# == Making environments ==========================================================================
#
# A user names a game by its Gymnasium id, by a file or a module, or gives a function. We play many
# copies, some in other processes, so each process has to make the game from that name by itself.
# If the user's own file has a bug, we show its traceback. A wrong name gets a one-line message.

MARIO_IDS = r"SuperMarioBros-[1-8]-[1-4]-v0"
NAMED: dict[str, Callable[[Config], gym.Env]] = {  # games that we know by the pattern of their name
    MARIO_IDS: Mario,
    r"(?i).*\.toml": lambda config: DesktopGame(config.env),  # see Part V
}


@contextmanager
def seeded(*numbers: int) -> Iterator[None]:
    """Seed the generators that an agent or a game may use, and afterwards put them back."""
    seed = hash(numbers) % 2**32  # any few numbers make one seed
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(gpus), ExitStack() as stack:  # fork_rng restores torch's generators
        # An ExitStack runs its callbacks when the block ends. These two restore the other
        # generators.
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if gpus:  # each has a generator of its own
            torch.cuda.manual_seed_all(seed)
        yield


def registered(game: Game) -> Game:
    """For an id, Gymnasium's record of it. Any other game stays as it is.

    The record is better than the id, since a new process may not know an id that the user added.
    """
    is_unknown = isinstance(game, str) and game not in gym.registry
    # An unknown id may be Atari's. And a new process may have a record, but has not imported
    # ale_py.
    if is_unknown or is_ale(game):
        try:
            import ale_py  # which registers Atari's ids

            ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)  # or it prints a banner
        except ImportError:
            if is_atari(str(game)):
                raise UserError(f'{game} needs an emulator: pip install ".[atari]"') from None
    return gym.registry.get(game, game) if isinstance(game, str) else game


@cache
def run_file(path: Path, modified: int) -> dict:
    """Run a user's file, and return the names that it defines. `modified` is the file's time
    stamp. It is an argument only so that the cache notices an edit."""
    sys.path.append(str(path.parent))  # so that the file can import its neighbours
    # To let `from . import x` work too, we run games/mine.py as the module "games.mine". Python
    # must then be able to find the folder games.
    sys.path.append(str(path.parent.parent))
    return runpy.run_path(str(path), run_name=f"{path.parent.name}.{path.stem}")


def factory_of(game: Game, config: Config) -> Callable:
    """A function that takes the game's arguments, and makes it."""
    game = registered(game)
    if callable(game):
        return game
    make = partial(gym.make, disable_env_checker=True)
    if isinstance(game, EnvSpec):
        arguments = ale_arguments(game, config) if is_ale(game) else {}
        return partial(make, game, **arguments)
    for pattern, make_named in NAMED.items():
        if re.fullmatch(pattern, game):
            return partial(make_named, config)
    place, _, name = game.rpartition(":")  # as in file.py:Factory or package:Id
    names = {}
    if place.endswith(".py"):
        path = Path(place).expanduser().resolve()
        names = run_file(path, path.stat().st_mtime_ns)
    elif place:
        sys.path.append(os.getcwd())
        names = vars(importlib.import_module(place))
    if name in names:
        return names[name]
    return partial(make, name)  # we take it for an id, which the import may have registered


def make_game(factory: Callable, config: Config, draws: bool) -> gym.Env:
    if draws:  # many games can be filmed only if they were given a render_mode when they were made
        with suppress(Exception), warnings.catch_warnings(action="ignore"):
            arguments = {"render_mode": "rgb_array"} | config.env_args
            return factory(**arguments)
    return factory(**config.env_args)  # we need no film, or the game refused that argument


def is_users_slip(error: Exception, game: Game, config: Config) -> bool:
    """Whether the error came from the user's own code, which deserves its traceback."""
    if callable(game):  # the user's own function
        return True
    place = Path(config.env.rpartition(":")[0]).name  # as in mine.py:Game or mine:Game
    users_file = place if place.endswith(".py") else f"{place}.py"
    frames = traceback.extract_tb(error.__traceback__)  # the calls that led to the error
    return any(Path(frame.filename).name == users_file for frame in frames)


def cannot_make(error: Exception, config: Config) -> UserError:
    message = f"cannot make {config.env} (see --env and --env-arg in train --help): {error}"
    place, _, name = config.env.rpartition(":")
    is_package = hasattr(sys.modules.get(place), "__path__")  # which only packages have
    if is_package and isinstance(error, gym.error.UnregisteredEnv):
        message += f" If a submodule registers it, name that one: {place}.SUBMODULE:{name}"
    return UserError(message)


NORMALISERS = wrappers.NormalizeObservation, wrappers.NormalizeReward


def without_normalisers(env: gym.Env, config: Config) -> gym.Env:
    """Remove Gymnasium's NormalizeObservation and NormalizeReward from a user's game. Their running
    means would differ in each copy and would not be saved, and we do our own scaling anyway.

    People often clip the normalised values, in a wrapper just outside the normaliser. We remove
    that wrapper too, or it would now clip the raw values.
    """
    game, *inner_to_outer = reversed(layers_of(env))
    kept = []
    previous_was_removed = False
    for wrapper in inner_to_outer:
        is_normaliser = isinstance(wrapper, NORMALISERS)
        is_its_clip = previous_was_removed and clips_normalised_values(wrapper, config)
        if not (is_normaliser or is_its_clip):
            kept.append(wrapper)
        previous_was_removed = is_normaliser or is_its_clip
    env = game
    for wrapper in kept:  # put them back around the game
        wrapper.env = env
        env = wrapper
    return env


def clips_normalised_values(wrapper: gym.Env, config: Config) -> bool:
    """Gymnasium's Transform wrappers apply a function that we cannot see into. If one wraps a
    normaliser, we assume that its function is a clip."""
    if config.first_format < 3:  # a run of an older release keeps its simpler test
        return type(wrapper) in (wrappers.TransformObservation, wrappers.TransformReward)
    # The wrapper and the normaliser must match: both for observations, or both for rewards.
    if type(wrapper) is wrappers.TransformObservation:
        return bool(find_layers(wrapper, wrappers.NormalizeObservation))
    if type(wrapper) in (wrappers.TransformReward, wrappers.ClipReward):
        return bool(find_layers(wrapper, wrappers.NormalizeReward))
    return False


def raw_env(game: Game, config: Config, draws: bool = False) -> gym.Env:
    """The game, before any wrapper of ours."""
    try:
        # If the game builds a random level as it is made, every copy must get the same one.
        with seeded(config.seed):
            env = make_game(factory_of(game, config), config, draws)
    except (gym.error.Error, ImportError, OSError, TypeError) as error:
        if is_users_slip(error, game, config):
            raise
        raise cannot_make(error, config) from error
    if not (isinstance(env, gym.Env) and hasattr(env, "observation_space")):
        raise UserError(f"{config.env} gives a {type(env)}, not one gymnasium.Env with spaces.")
    if draws and not env.render_mode and "rgb_array" in env.metadata.get("render_modes", ()):
        env.unwrapped.render_mode = "rgb_array"  # it can draw, but its factory refused the argument
    if config.first_format == 1:  # our first release kept the normalisers
        return env
    return without_normalisers(env, config)


# == Kinds of game ================================================================================
#
# Atari needs other wrappers and other defaults than CartPole does. So we sort games into *kinds*.
# A kind is a row of KINDS, and its defaults are the rows of PRESETS that name it. A game has
# every kind that matches it, and gets the wrappers and the defaults of them all. For example, Pong
# is of the kind "pixels" and also of the kind "atari".


class Kind(NamedTuple):
    matches: Callable  # matches(env) gets the game before we wrap it
    settings: str = ""  # extra flags that a game of this kind accepts
    wrap: Callable = lambda env, config: env  # adds this kind's wrappers, in evaluation too
    amend: Callable = lambda episode, info: episode  # corrects an Episode, from its last `info`


def has_picture(env: gym.Env) -> bool:
    return any(is_picture(part) for _, part in spaces_in(env.observation_space))


def has_symbols(env: gym.Env) -> bool:
    """An observation is one or more choices, such as "square 7"."""
    space = env.observation_space
    if isinstance(space, Box) or has_picture(env):  # a Box measures amounts, and names no choices
        return False
    parts = [part for _, part in spaces_in(space) if part.shape is not None]  # all but text
    return all(np.issubdtype(part.dtype, np.integer) for part in parts)


def shows_atari(env: gym.Env) -> bool:
    """The emulator's own screen, which no wrapper has changed."""
    original = env.unwrapped.observation_space
    is_unchanged = env.observation_space is original
    return hasattr(env.unwrapped, "ale") and is_unchanged and is_picture(original)


PICTURE_FLAGS = "crop resize grey show_action"
KINDS = {
    "vector": Kind(lambda env: True),  # the base kind, named after the simplest games; all match it
    "continuous": Kind(lambda env: isinstance(env.action_space, Box)),
    "symbols": Kind(has_symbols),
    "grid": Kind(lambda env: is_grid(env.observation_space), PICTURE_FLAGS),
    "pixels": Kind(has_picture, PICTURE_FLAGS),
    "ale": Kind(lambda env: hasattr(env.unwrapped, "ale")),  # any Atari game, even one seen by RAM
    "atari": Kind(shows_atari, "noops fire", wrap=atari),
    "mario": Kind(lambda env: isinstance(env, Mario), "noops actions shaping stuck"),
    # The last three kinds are for Part V. This one is any program on the desktop.
    "desktop": Kind(
        lambda env: isinstance(env.unwrapped, DesktopGame),
        wrap=lambda env, config: checked_for_desktop(env, config),
        amend=lambda episode, info: as_on_screen(episode, info),
    ),
    # A desktop game whose picture we crop around its hero.
    "following": Kind(lambda env: isinstance(env, DesktopGame) and env.profile.player),
    # A desktop game in a window that the user has opened, so that there is only one copy.
    "window": Kind(lambda env: isinstance(env, DesktopGame) and env.one_instance),
}


# == Random play ==================================================================================
#
# Before training, we play at random, and that answers many questions about a game that we have
# never seen. What is the score to beat? What is the scale of each input? Has it an action mask, how
# long are its episodes, and do its copies leave each other alone?
#
# Random play also measures the *unit* of the rewards: the size of a typical small one. The
# learner's rewards are divided by it, so it does not matter whether a game pays in cents or in
# millions. We take the lower quartile of the rewards' sizes, leaving out zeros. (The mean would not
# do: one huge penalty could raise it so much that ordinary rewards would vanish.)


def random_steps(env: gym.Env, seed: int, moves_seed: int) -> Iterator[tuple]:
    """Play random legal actions for ever. `seed` is for the game, and `moves_seed` for the actions.

    Each step yields the observation, the reward, and an Episode if one has just ended.
    """
    maskers = find_layers(env, AddMask)  # one, or none
    actions = copy.deepcopy(env.action_space)  # as all copies of a game may share that object
    actions.seed(moves_seed)
    lowest = action_facts(actions)["low"]
    env.reset(seed=seed)
    while True:
        action = actions.sample()
        if maskers and maskers[0].legal:
            chosen = [actions.np_random.choice(np.flatnonzero(part)) for part in maskers[0].legal]
            action = np.reshape(chosen, np.shape(action)) + lowest  # choices may not start at 0
        obs, reward, terminated, truncated, info = env.step(action)
        if terminated or truncated:
            seed += 1
            env.reset(seed=seed)
        yield obs, reward, info.get("result")


def trace(env: gym.Env, count: int, seed: int = 0, moves_seed: int = 0) -> list:
    """Play `count` random steps, and list what each one saw and earned. The tests below compare
    such *traces*."""
    with seeded(0):  # so that a game which uses the global generators also repeats
        steps = islice(random_steps(env, seed, moves_seed), count)
        return [(hash(obs.tobytes()), reward) for obs, reward, _ in steps]


def trace_beside(env: gym.Env, twin: gym.Env, count: int) -> list:
    """The same as `trace`, but a second copy of the game takes a step after each of ours."""
    twin_steps = random_steps(twin, seed=1, moves_seed=1)
    steps: list[tuple] = []
    with seeded(0):
        for obs, reward, _ in islice(random_steps(env, 0, 0), count):
            steps.append((hash(obs.tobytes()), reward))
            # The twin gets random numbers of its own, so that it cannot use up any of ours.
            with seeded(len(steps)):
                next(twin_steps)
    return steps


def trace_to_an_end(env: gym.Env, most: int) -> list:
    """A trace of at least 20 steps. It then goes on until an episode ends, or it has `most`."""
    steps: list[tuple] = []
    with seeded(0):
        for obs, reward, episode in islice(random_steps(env, 0, 0), most):
            steps.append((hash(obs.tobytes()), reward))
            if episode and len(steps) >= 20:
                break
    return steps


def copies_interfere(env: gym.Env, make_copy: Callable) -> bool:
    """Copies spoil each other if they keep their state in one place, such as a global variable."""
    alone = trace(env, 20)
    try:
        with make_copy() as twin:
            if trace_beside(env, twin, 20) == alone:
                return False
            # We blame the twin only if the game gives the same trace whenever it plays alone.
            repeats_alone = trace(env, 20) == alone
            return repeats_alone
    except Exception:  # a second copy does not even run
        return True


def repeats(env: gym.Env) -> bool:
    """Whether the same seed always gives the same episode. A game that moves on to its next level
    at each reset fails this test, and Part IV then evaluates it in another way."""
    began = time.time()
    first = trace(env, 20)
    is_costly = time.time() > began + 0.1
    # Two levels might differ only near their ends. So if steps are cheap, we make longer traces.
    most = 20 if is_costly else 200
    second = trace_to_an_end(env, most)
    if second[:20] != first:
        return False
    # A trace resets at its start and at an episode's end. With two levels that alternate, the next
    # trace would then start on the same level, and pass. An extra reset prevents that.
    env.reset()
    return trace_to_an_end(env, most) == second


def actions_have_effect(env: gym.Env) -> bool:
    """Whether an action changes what is seen next. In a quiz it does not: the next question is the
    same whatever we answer."""
    seen = [obs for obs, _ in trace(env, 40)]
    seen_with_other_moves = [obs for obs, _ in trace(env, 40, moves_seed=1)]
    is_still = len(set(seen)) == 1  # if the observation never changed, we cannot tell, and say yes
    return is_still or seen != seen_with_other_moves


def rewards_give_hints(env: gym.Env, episodes: list[Episode]) -> bool:
    """Whether random play's rewards say anything about where to go. If they do not, an agent has to
    explore harder. A constant −1 for each step says nothing. A positive reward is a hint, and so is
    a reward that depends on the state."""
    has_positive_reward = any(episode.peak > 0 for episode in episodes)
    # If the same moves earn other rewards from another start, the rewards depend on the state.
    rewards = [reward for _, reward in trace(env, 40)]
    rewards_elsewhere = [reward for _, reward in trace(env, 40, seed=1)]
    return has_positive_reward or rewards != rewards_elsewhere


class RandomPlay(NamedTuple):
    seen: Array  # a batch of observations
    rewards: list[float]
    episodes: list[Episode]
    has_masks: bool
    seconds: float


SLOW_RANDOM_STEPS = 400
MOST_RANDOM_STEPS = 20_000
MOST_SEEN = 10_000_000  # numbers, in the observations that we keep
COSTLY_STEP = 0.002  # seconds
LONGEST_HORIZON = 5000  # steps; with γ = 1, the horizon 1/(1 − γ) would be infinite


def random_play(env: gym.Env, config: Config) -> RandomPlay:
    """Play at least 2,000 steps and three episodes. A slow game gets just a few hundred steps."""
    seen: list[Array] = []
    rewards = []
    episodes = []
    has_masks = False
    maskers = find_layers(env, AddMask)
    least_steps = SLOW_RANDOM_STEPS if config.slow else 2000
    least_episodes = 0 if config.slow else 3
    patience = 25 if config.slow else 5  # seconds
    most_seconds = 60 * (config.minutes or math.inf) / 10  # a tenth of the budget
    began = time.time()
    seed = fresh_seed()
    for obs, reward, episode in random_steps(env, seed, seed):
        if len(seen) * obs.size < MOST_SEEN:
            seen.append(obs)
        rewards.append(reward)
        if episode:
            episodes.append(episode)
        has_masks |= any(len(masker.legal) > 0 for masker in maskers)  # it is [] with no mask
        steps = len(rewards)
        if (steps >= least_steps and len(episodes) >= least_episodes) or steps >= MOST_RANDOM_STEPS:
            break
        # We prefer to stop by the count of steps, which is the same on any computer. But a very
        # slow game is stopped by the clock: it gets `patience` seconds, plus COSTLY_STEP for each
        # step.
        if time.time() - began > min(patience + COSTLY_STEP * steps, most_seconds):
            break
    return RandomPlay(np.array(seen), rewards, episodes, has_masks, time.time() - began)


def reward_unit_of(config: Config, played: RandomPlay) -> float:
    """The size of a small reward, or 0 if we have seen no reward yet."""
    if config.reward_scale or config.clip_rewards:
        return 1  # a flag has already chosen the rewards' scale, and a unit of 1 leaves it alone
    sizes = [abs(reward) for reward in played.rewards if reward]
    return float(np.quantile(sizes, 0.25)) if sizes else 0


def facts_from(config: Config, played: RandomPlay) -> dict:
    episodes = played.episodes
    facts: dict = {"masks": played.has_masks}

    unit = reward_unit_of(config, played) or 1
    largest_reward = max(map(abs, played.rewards)) / unit  # as the learner will get it
    # An agent that got this reward at every step would have a return of reward/(1 − γ).
    horizon = 1 / max(1 - config.gamma, 1 / LONGEST_HORIZON)
    facts["highest_value"] = max(1, largest_reward) * horizon

    longest = max([episode.length for episode in episodes], default=0)  # 0 if none has ended
    facts["default_cap"] = max(config.default_cap, 4 * longest)  # well above any real episode
    # Now and then, training pauses to evaluate the policy on whole episodes. If steps are costly,
    # we make such pauses rarer, with 15 episodes of training after each. (For `slow` games, the
    # presets have done that.)
    is_costly = played.seconds > COSTLY_STEP * len(played.rewards)
    if is_costly and not config.slow:
        facts["eval_pace"] = max(config.eval_pace, 15 * (longest or config.default_cap))

    scores = [episode.score for episode in episodes]
    if scores and config.goal is not None and np.mean(scores) >= config.goal:
        facts["goal"] = None  # a goal that random play reaches says nothing of this game
    # A few episodes, or cut ones, would give a misleading mean.
    if len(scores) >= 10 and not any(episode.cut for episode in episodes):
        facts["random_score"] = np.mean(scores)
    return facts


def check_api(game: gym.Env) -> None:
    has_arguments = bool(inspect.signature(game.reset).parameters)
    if not (has_arguments and isinstance(game.reset(), tuple)):
        raise UserError("the game is for the old gym. reset(seed=...) must return (obs, info).")


def is_faint(frames: Tensor) -> bool:
    """Whether every pixel is dark. We skip the top row, since ShowAction may have drawn in it."""
    return bool((frames[:, :, 1:] < 16).all())


def try_out(game: Game, config: Config) -> tuple[Config, float, tuple[Tensor, Tensor]]:
    """Play at random and run the tests above. Returns the config with all that we found out, the
    rewards' unit, and a batch of observations as (frames, numbers)."""
    # We make the game with a `trial` config, which is changed in three ways so that we miss
    # nothing. What we find out goes into the real `config`.
    trial = config.changed(default_cap=10**15)  # 1. An episode may be very long.
    may_have_masks = config.discrete and config.masks is not False
    trial = trial.changed(masks=may_have_masks)  # 2. The game may give an action mask.
    has_pixels = "pixels" in config.kinds
    # 3. Its numbers may be huge, such as timestamps, for which float32 has too few digits.
    may_be_huge = not has_pixels and config.dtype != "uint8"
    if may_be_huge:
        trial = trial.changed(dtype="float64")
    make_copy = partial(prepare, game, trial, training=True)
    with make_copy() as env:
        if not config.slow:  # the slow kinds are known to us, and to probe them would take long
            check_api(env.unwrapped)
        played = random_play(env, config)
        facts = facts_from(config, played)
        if not config.slow and copies_interfere(env, make_copy):
            facts |= dict(one_instance=True, copies=1)
        # If an action does not affect later states, an n-step target only adds noise.
        if not config.slow and config.adapts_n and not actions_have_effect(env):
            facts["n_step"] = 1
        # PPO's lasting noise (see `exploration_noises`) explores further, but biases the gradient.
        # So we turn it off if the rewards give hints, or if the game is too slow to find that out.
        if config.lasting_noise and (config.slow or rewards_give_hints(env, played.episodes)):
            facts["lasting_noise"] = 0
    frames, numbers = unpack(trial, torch.as_tensor(played.seen))
    if has_pixels and config.dtype == "uint8" and is_faint(frames):  # too dark for bytes
        return try_out(game, config.changed(faint=True, dtype="float32"))
    # If the game's frames do hold huge values, the run keeps float64.
    if may_be_huge and frames.abs().max() > 1e5:
        facts["dtype"] = "float64"
    return config.changed(**facts), reward_unit_of(config, played), (frames, numbers)


# ######################################## PART IV. RUNNING #######################################
#
# The learning is all above. What follows makes it a tool. The first chapter has the one loop that
# runs any agent on any game, and the others have what that loop calls: who judges the policy, what
# is logged, and how it is all saved, started and resumed. Films and charts come last.

import base64
import glob
import shlex
import statistics
import subprocess
import uuid
import zipfile
from concurrent import futures
from typing import TYPE_CHECKING

import filelock
from PIL import Image, ImageDraw, ImageFont, ImageOps
from pydantic import ValidationError
from tqdm import tqdm

if TYPE_CHECKING:  # these are slow to import, so that waits until they are needed
    from matplotlib.axes import Axes
    from pandas import DataFrame, Series

# == Training =====================================================================================
#
# An agent's loop would play and learn for ever, and leave nothing behind. Its policy gets worse as
# well as better, so the last one is often not the best. And a laptop's lid may close at any moment.
# So between the agent's reports, a *run* logs, saves, and now and then judges the policy on a few
# episodes, which is a *look*. It ends when the game is solved or a budget is spent. If Ctrl-C, a
# signal or an error ends it sooner, it saves first.
#
# When the learning is over, the run *closes*: it takes a last look, scores its best policy, and
# films it. The time for that is limited. The last look may use 40% of it, and the score may use 70%
# of what is then left. The film gets the rest.

SHARE_OF_LOOK = 0.4
SHARE_OF_SCORE = 0.7


def learn(run: Run, show_progress: Callable[[float], None]) -> None:
    """The loop of every run."""
    judge = run.judge
    metrics = run.metrics
    clock = run.clock
    while not (judge.solved or run.share_spent() >= 1):
        before = run.state.steps
        try:
            episodes, stats = run.play_and_learn()
        except OutOfTime:
            break
        step = run.state.steps
        metrics.note(step, episodes, stats)
        judge.note(episodes)

        if judge.is_look_due(step):
            metrics.add_row(step, run.look(clock.deadline_of_looks))
        elif metrics.is_row_due(step):
            metrics.add_row(step, evaluation={})

        run.save_snapshot_if_due(before, step)
        if clock.is_save_due():
            with unless_in_use(), clock.saving():  # skipped if another program has a file open
                run.save()
        show_progress(run.share_spent())

    run.stop_agent()
    clock.begin_closing()
    if run.state.steps > judge.last_look:  # the last policy may be the best, so take a last look
        deadline = clock.deadline_for(SHARE_OF_LOOK)
        metrics.add_row(run.state.steps, run.look(deadline))


def train_run(run: Run, show_progress: Callable[[float], None], folder_to_resume: Path) -> str:
    """Learn, save even after an error, and finish. Returns the result in words."""
    config = run.config
    with ExitStack() as stack:
        stack.enter_context(seeded(config.seed, run.state.steps))
        stack.enter_context(on_signals(raise_exit))
        stack.enter_context(torch_threads(thread_count(config)))
        run.metrics.open_logs(stack)
        run.judge.begin(stack, run.metrics.last_look())
        finished = False
        try:
            if run.state.steps == 0:  # so that the folder is a run from the start
                with unless_in_use():
                    run.save()
                if config.snapshot_every:
                    run.save_snapshot(0)
            learn(run, show_progress)
            finished = True
        finally:
            with on_signals(signal.SIG_IGN):  # a second Ctrl-C must not spoil the save
                run.stop_agent()
                run.save(finished)
            if not finished:
                resume = command_line(config, "train", "--resume", folder_to_resume)
                if callable(run.game) or config.own_network:  # which a command line cannot name
                    resume = (
                        f"train(resume={str(folder_to_resume)!r}), with the same env= and network="
                    )
                say(f"Saved at step {run.state.steps:,}. To go on: {resume}")
        return finish(run)


def finish(run: Run) -> str:
    """Score and record the best policy. Returns the run's result in words."""
    config = run.config
    judge = run.judge
    policy = judge.best.policy if judge.best else run.policy()
    episodes = judge.closing_episodes(policy, run.clock.deadline_for(SHARE_OF_SCORE))
    # Play the top episode again from its seed, and film it; see the chapter Recordings.
    stand_in = Episode(score=0, seed=0)  # in case there was no time for any episode
    top = max(episodes, key=lambda episode: rank([episode]), default=stand_in)
    game = FilmedGame(run.game, config, policy)
    keep_episode(run.folder, game, top, run.clock.deadline_for(share=1))

    words = f"{'Solved' if judge.solved else 'Budget spent'} after {run.state.steps:,} steps. "
    if episodes:
        words += f"The best policy {in_words(episodes, judge.source)}."
    else:
        words += "No episode has ended yet, so there is no score."
    # If time cut those episodes short, their score says little. Then we also report an earlier one.
    ran_out_of_time = any(episode.out_of_time for episode in episodes)
    if ran_out_of_time and judge.best and judge.best.episodes:
        earlier = means_of(judge.best.episodes)["score"]
        words += f" In its earlier evaluations, it averaged {earlier:.5g}."
    if config.random_score is not None:
        words += f" Random play scores {config.random_score:.4g}."
    return words


# The learner's rewards are divided by a *unit*, which random play has measured. But random play may
# never have found the game's big prize. So if a reward is above 1,000 even after that division, we
# choose a new unit in which it is only 10. If random play saw no reward at all, we do the same for
# the first reward in training.
HUGE_PRIZE = 1000
PRIZE_IN_NEW_UNITS = 10

# Training uses seeded(seed, step), and a look uses seeded(seed, step, FOR_EVALUATION). `seeded`
# hashes all its arguments, so having this third one is enough to give the look another seed.
FOR_EVALUATION = 0


class Run:
    """One training run: the agent's state, its game, and the clock, the judge and the metrics."""

    def __init__(self, folder: Path, game: Game, policy: Policy, began: float) -> None:
        self.folder = folder
        self.game = game
        self.config = config = policy.config
        self.state = new_state(policy.network)
        self.reward_unit = policy.reward_unit  # 0, until a reward has been seen
        self.clock = Clock(began, config.minutes)
        # A real-time game has no time for looks, so it gets a special judge from Part V.
        self.judge = TrainingJudge(game, config) if config.real_time else Judge(game, config)
        self.metrics = Metrics(folder, config)
        self.saved_best: Contestant | None = None  # the one in best.pt; see the next chapter
        self.reports: Reports | None = None  # the agent's loop, while it is going

    def share_spent(self) -> float:
        """The share of --steps or of --minutes that is spent, whichever is larger."""
        return max(self.state.steps / (self.config.steps or math.inf), self.clock.share_spent())

    @property
    def uses_measured_unit(self) -> bool:
        """True unless a flag says how to scale the rewards."""
        return not (self.config.reward_scale or self.config.clip_rewards)

    def start_agent(self) -> Reports:
        config = self.config
        learner_config = config
        if self.uses_measured_unit:
            learner_config = config.changed(reward_scale=1 / (self.reward_unit or 1))
        make_copy = partial(prepare, self.game, learner_config, training=True)
        deadline = self.clock.deadline
        make_envs = partial(Envs, make_copy, config, deadline, processes=config.in_processes)
        return AGENTS[config.algo].loop(config, self.state, make_envs)

    def stop_agent(self) -> None:
        """Close the agent's environments and workers. What it has learned stays in `state`."""
        reports = self.reports
        self.reports = None
        if reports:
            reports.close()

    def play_and_learn(self) -> tuple[list[Episode], dict]:
        """Let the agent go on until its next report."""
        if self.reports is None:
            self.reports = self.start_agent()
        episodes, stats = next(self.reports)
        if not math.isfinite(stats.get("loss", 0)):
            self.check_weights()
        prize = max([episode.peak for episode in episodes], default=0)
        if self.needs_new_unit(prize):
            self.change_unit(prize)
        return episodes, stats

    def needs_new_unit(self, prize: float) -> bool:
        """`prize` is the largest positive reward of the latest episodes. Huge penalties need no new
        unit, since the agent soon learns to avoid them."""
        can_restart = not self.config.real_time  # changing the unit restarts the environments
        is_first_reward = prize > 0 and not self.reward_unit  # random play saw no reward at all
        return self.uses_measured_unit and can_restart and (is_first_reward or prize > HUGE_PRIZE)

    def change_unit(self, prize: float) -> None:
        """Change the unit, and rescale the replay's rewards. The network must then adapt."""
        old_unit = self.reward_unit or 1
        unscaled_prize = old_unit * prize  # as the game paid it
        self.reward_unit = unscaled_prize / PRIZE_IN_NEW_UNITS
        if isinstance(self.state, ReplayState):
            self.state.replay.reward *= PRIZE_IN_NEW_UNITS / prize  # which is old unit / new unit
        self.stop_agent()  # it starts again, with environments that pay in the new unit

    def check_weights(self) -> None:
        if not all(weight.isfinite().all() for weight in self.state.optimiser.weights):
            raise UserError(
                "the weights became NaN or infinite. The last good checkpoint is kept. Start again "
                "with a lower --lr, or with smaller rewards."
            )

    def policy(self) -> Policy:
        """A frozen copy of the agent's current policy."""
        network = copy.deepcopy(self.state.player)
        self.check_weights()
        return Policy(network, self.reward_unit)

    def look(self, deadline: float) -> dict:
        """Have the policy judged, and keep it if it is the best. Returns columns of metrics.csv."""
        challenger = Contestant(self.policy(), episodes=[])  # the judge will add its episodes
        # With random numbers of its own, a look changes nothing that the agent learns afterwards.
        with seeded(self.config.seed, self.state.steps, FOR_EVALUATION):
            if self.config.render:
                show(FilmedGame(self.game, self.config, challenger.policy), fresh_seed())
            self.judge.look(challenger, self.state.steps, deadline)
        if self.judge.best is challenger:
            with unless_in_use():
                self.save_best()
        # To be sure of a close result, the judge may have played extra episodes. With
        # --eval-episodes N, the row uses only the first N.
        count = self.config.eval_episodes or len(challenger.episodes)
        return evaluation_columns(challenger.episodes[:count])

    def save_snapshot(self, step: int) -> None:
        with unless_in_use():
            self.policy().save(self.folder / "snapshots" / f"{step}.pt")

    def save_snapshot_if_due(self, before: int, step: int) -> None:
        """Save the policy whenever the count of steps passes a multiple of --snapshot-every."""
        every = self.config.snapshot_every
        if every and passes_multiple(before, step, every):
            self.save_snapshot(step // every * every)

    def save_best(self) -> None:
        # Before the first look there is no best, and we save the current policy.
        best = self.judge.best or Contestant(self.policy(), episodes=[])
        record = means_of(best.episodes) | {"episodes": len(best.episodes)}
        best.policy.save(self.folder / "best.pt", best=record)
        self.saved_best = best

    def save(self, finished: bool = False) -> None:
        policy = self.policy()
        state = saved_state(self.state)
        if AGENTS[self.config.algo].shares_weights:  # workers would change it while it is written
            state = copy.deepcopy(state)
        # We save the episodes before last.pt, so that they are never behind it after a crash.
        with unless_in_use():
            self.metrics.episode_file.save()
        try:
            policy.save(self.folder / "last.pt", state=state, progress=self.metrics.progress())
        finally:  # save best.pt even if last.pt could not be written
            # Normally `look` writes best.pt. We write it here in two cases: no policy has been
            # judged yet, or `look` could not write it because the file was in use.
            if self.judge.best is None or self.saved_best is not self.judge.best:
                self.save_best()
        with unless_in_use():
            write_config(self.folder, self.config.changed(finished=finished))
        self.metrics.save()


SAVE_EVERY = 20  # seconds


class Clock:
    """Keeps a run's deadlines, and says when to save.

    The learning stops once --minutes are over, and closing then gets some *overtime*.
    """

    def __init__(self, began: float, minutes: float | None) -> None:
        self.began = began
        self.deadline = began + 60 * (minutes or math.inf)
        # We promise to overrun --minutes by at most a tenth, or by 10 seconds if that is more.
        promised = max(10, 60 * (minutes or 0) / 10)
        overtime = promised - 5  # starting Python and saving take about 5 more seconds
        self.end = self.deadline + overtime  # of the whole command
        # A look that is under way at the deadline may use the first 40% of the overtime.
        self.deadline_of_looks = self.deadline + SHARE_OF_LOOK * overtime
        self.next_save = time.time() + SAVE_EVERY

    def share_spent(self) -> float:
        return (time.time() - self.began) / (self.deadline - self.began)

    def is_save_due(self) -> bool:
        return time.time() > self.next_save

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Put a save inside this block. A large replay is slow to save, so after a save that took 2
        seconds, say, we wait 30 × 2 seconds for the next."""
        start = time.time()
        self.next_save = start + SAVE_EVERY
        yield
        self.next_save = max(self.next_save, start + 30 * (time.time() - start))

    def begin_closing(self) -> None:
        """Even with no --minutes, a short run should not take ages to close. So we limit closing to
        the time that the learning took, or to 30 seconds if the learning was quicker."""
        now = time.time()
        seconds_allowed = max(30, now - self.began)
        self.end = min(self.end, now + seconds_allowed)

    def deadline_for(self, share: float) -> float:
        """The deadline of a job that gets this share of the time left."""
        now = time.time()
        seconds_left = max(1, self.end - now)
        return now + share * seconds_left


def raise_exit(number: int, _: object) -> None:
    """Handles a signal. Left to itself, SIGTERM would end the process with no chance to save."""
    if number == signal.SIGINT:  # Ctrl-C
        raise KeyboardInterrupt
    raise SystemExit(128 + number)  # the customary exit code after a signal


@contextmanager
def on_signals(handler: Callable | signal.Handlers, leave: tuple = (signal.SIG_IGN,)) -> Iterator:
    """Inside the block, `handler` gets Ctrl-C, SIGTERM, a closed terminal and Ctrl-Break.

    We do not replace a handler that is listed in `leave`. So by default, if our caller has chosen
    to ignore a signal, it stays ignored.
    """
    with ExitStack() as stack:
        for number in signal.Signals:
            ends_us = number.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")
            if ends_us and signal.getsignal(number) not in leave:
                with suppress(ValueError):  # only the main thread gets signals
                    previous = signal.signal(number, handler)
                    stack.callback(signal.signal, number, previous)
        yield


# == Evaluation ===================================================================================
#
# Training scores mix old policies with new ones, and with exploration. A fair score comes from one
# policy on fresh episodes. The mean of n scores is off by about a *standard error*: their standard
# deviation / √n.
#
# Now and then in training we take a quick *look* at the policy: a few episodes. Of many looks, some
# are bound to be lucky. If we kept the policy with the highest look, we would keep the luckiest,
# and a truly better one could never replace it. So a good look is not enough:
#
# - A look that reaches the goal only earns a long *test*. To solve the game, that test must clear
#   the goal by three standard errors.
# - The first policy that is judged becomes the best, best.pt. From then on, the best is replaced
#   only by a *challenger* that beats it in a *match*. If chance could explain the challenger's
#   lead, both play more episodes.

SURE = 3  # standard errors: chance seldom gives a lead so large


class Counts(NamedTuple):
    """How many episodes evaluation plays, and how often."""

    copies: int  # side by side
    look: int  # episodes in a look
    first_test: int  # the long test starts with this many episodes, and then keeps doubling them
    least_test: int  # the fewest episodes with which a policy can pass that test
    match: int  # episodes that each side plays in a close match
    match_steps: int  # if episodes are short, each side plays on until it also has this many steps
    most: int  # with this many episodes, a test or a match ends in any case
    closing: int  # episodes for a run's final score, and to score its best policy after a resume
    command: int  # episodes that the command `eval` plays
    wait_factor: float  # if a look plays N steps, we train for wait_factor·N before the next


USUAL_COUNTS = Counts(copies=20, look=5, first_test=20, least_test=40, match=10, match_steps=3000,
    most=160, closing=20, command=100, wait_factor=0.25)  # fmt: skip
SLOW_COUNTS = Counts(copies=4, look=4, first_test=20, least_test=20, match=8, match_steps=0,
    most=20, closing=8, command=20, wait_factor=4)  # fmt: skip


@dataclass
class Contestant:
    """A policy, and the episodes by which it is judged."""

    policy: Policy
    episodes: list[Episode]

    @property
    def steps_played(self) -> int:
        return sum(episode.length for episode in self.episodes)


class Judge:
    """Keeps a run's best policy, and says whether that has solved the game."""

    source = "fresh"  # printed, as in "over 20 fresh episodes"

    def __init__(self, game: Game, config: Config) -> None:
        self.game = game
        self.config = config
        self.best: Contestant | None = None  # once a policy has been judged
        self.solved = False
        self.last_look = 0  # its step
        # The wait until the next look. It counts steps and not seconds, so that runs are
        # repeatable.
        self.wait = config.eval_pace

    def begin(self, stack: ExitStack, last_look: int) -> None:
        """Make the environments for evaluation. `stack` closes them when the run ends."""
        self.last_look = last_look
        self.evaluator = stack.enter_context(closing(Evaluator(self.game, self.config)))

    def restore_best(self, policy: Policy, record: dict) -> None:
        """For a resumed run. The game may have changed since, so the policy has to play again.
        (`record` is its old score, which only the judge of Part V uses.)"""
        self.best = Contestant(policy, episodes=[])

    def note(self, episodes: list[Episode]) -> None:
        """Does nothing here. Only the judge of a real-time game (Part V) uses training episodes."""

    def is_look_due(self, step: int) -> bool:
        return step >= self.last_look + (self.config.eval_every or self.wait)

    def plan_next_look(self, step: int, least_wait: float) -> None:
        """Looks grow rarer as the run goes on, and are at least `least_wait` steps apart."""
        pace = self.config.eval_pace
        usual = min(max(step // 8, pace), 10 * pace)  # an eighth of the run so far, within bounds
        self.last_look = step
        self.wait = max(usual, int(least_wait))

    def look(self, challenger: Contestant, step: int, deadline: float) -> None:
        evaluator = self.evaluator
        evaluator.deadline = deadline
        counts = evaluator.counts
        goal = self.config.aim
        if self.best and not self.best.episodes:  # the run was resumed
            evaluator.add_episodes(self.best, counts.closing)
        evaluator.add_episodes(challenger, self.config.eval_episodes or counts.look)
        reaches_goal = clears(challenger.episodes, goal)
        solves = reaches_goal and passes_test(evaluator, challenger, goal)
        least_wait = counts.wait_factor * challenger.steps_played
        self.plan_next_look(step, least_wait)
        if not challenger.episodes:  # there was no time
            return
        if self.best is None or beats(evaluator, challenger, self.best):
            self.best = challenger
            self.solved = solves
        elif solves:
            # The challenger passed the test but lost the match. A run counts as solved only if the
            # policy in best.pt passes, so now that one takes the test.
            self.solved = passes_test(evaluator, self.best, goal)

    def closing_episodes(self, policy: Policy, deadline: float) -> list[Episode]:
        """New episodes for the final score. The best policy's earlier ones may have been lucky."""
        evaluator = self.evaluator
        evaluator.deadline = deadline
        contestant = Contestant(policy, episodes=[])
        if self.config.minutes:  # time may run out, so first make sure of a few whole episodes
            evaluator.add_episodes(contestant, evaluator.counts.look)
        evaluator.play_until(contestant, evaluator.counts.closing)
        return contestant.episodes


def flag_share(episodes: list[Episode]) -> float:
    """The share of the episodes in which Mario reached the flag. In any other game it is 0."""
    return means_of(episodes).get("completed", 0)


def rank(episodes: list[Episode]) -> tuple[float, float]:
    """A higher rank is better. Mario's flags count first, and then the mean score."""
    return flag_share(episodes), means_of(episodes).get("score", -math.inf)


def could_only_rise(episode: Episode) -> bool:
    """For an episode that we stopped early. If it has had some reward and no penalty, we trust that
    playing on would not have lowered its score."""
    return episode.score > 0 and episode.no_penalty


def clears(episodes: list[Episode], goal: float | None, by: float = 0) -> bool:
    """Whether their mean is at least goal + by·(standard error)."""
    if goal is None or not episodes:
        return False
    if any(episode.cut and not could_only_rise(episode) for episode in episodes):
        return False  # its unfinished score may flatter the policy
    margin = by * standard_error(episodes) if by else 0
    return means_of(episodes)["score"] - margin >= goal


def passes_test(evaluator: Evaluator, contestant: Contestant, goal: float | None) -> bool:
    """The long test. We double the number of episodes while their mean is promising."""
    counts = evaluator.counts
    earlier = len(contestant.episodes)  # they may have been lucky, so the test leaves them out
    evaluator.add_episodes(contestant, counts.first_test)
    while True:
        test = contestant.episodes[earlier:]
        if len(test) >= counts.least_test and clears(test, goal, by=SURE):
            return True
        is_promising = clears(test, goal, by=1)
        if not is_promising or len(test) >= counts.most or not evaluator.has_time():
            return False
        evaluator.add_episodes(contestant, len(test))


def is_close(one: Contestant, other: Contestant) -> bool:
    """Whether chance may explain the difference between their ranks."""
    results_a = [episode.score for episode in one.episodes]
    results_b = [episode.score for episode in other.episodes]
    if flag_share(one.episodes) != flag_share(other.episodes):  # only in Mario; then flags decide
        results_a = [episode.details.get("completed", 0) for episode in one.episodes]
        results_b = [episode.details.get("completed", 0) for episode in other.episodes]
    # A few episodes may score the same by chance, and a spread of 0 would make any lead look
    # certain. So we use the larger of the two spreads for both.
    spread = max(np.std(results_a), np.std(results_b))
    error = spread * math.sqrt(1 / len(results_a) + 1 / len(results_b))  # of the difference
    return abs(np.mean(results_a) - np.mean(results_b)) <= SURE * error


def beats(evaluator: Evaluator, challenger: Contestant, best: Contestant) -> bool:
    """The match. A challenger with a clear lead wins at once. If its lead is narrow, both play
    more episodes, and it wins if it is still ahead at the end."""
    counts = evaluator.counts
    if not best.episodes:
        return False  # the run was resumed, and time ran out before the best could play again
    if any(episode.out_of_time for episode in best.episodes):
        return False  # the deadline cut the best's episodes, so we cannot compare fairly
    if any(episode.out_of_time and not could_only_rise(episode) for episode in challenger.episodes):
        return False  # the deadline cut the challenger's episodes, which may have flattered it

    def leads() -> bool:
        return rank(challenger.episodes) > rank(best.episodes)

    def has_played_enough(contestant: Contestant) -> bool:
        count = len(contestant.episodes)
        if count >= counts.most:
            return True
        return count >= counts.match and contestant.steps_played >= counts.match_steps

    # With --eval-episodes 1 we could not measure a spread. So the best, and a challenger that
    # leads, each play until they have at least `counts.look` episodes.
    evaluator.play_until(best, counts.look)
    if leads():
        evaluator.play_until(challenger, counts.look)
    # The best may have been lucky, and then no later policy could ever beat its score. So if the
    # challenger is only just behind, the best plays a few more episodes, which may lower its mean.
    if is_close(challenger, best) and not leads() and len(best.episodes) < counts.most:
        evaluator.add_episodes(best, counts.look)
    while leads() and is_close(challenger, best) and evaluator.has_time():
        less_known = min(best, challenger, key=lambda contestant: len(contestant.episodes))
        if has_played_enough(less_known):
            break
        evaluator.add_episodes(less_known, len(less_known.episodes))  # twice as many
    return leads()


def means_of(episodes: Sequence[Episode]) -> dict[str, float]:
    """The mean score, and the mean of each detail, by name."""
    rows = [{"score": episode.score} | episode.details for episode in episodes]
    return {name: float(np.mean([row[name] for row in rows])) for name in rows[0]} if rows else {}


def standard_error(episodes: list[Episode]) -> float:
    scores = [episode.score for episode in episodes]
    return statistics.stdev(scores) / len(scores) ** 0.5 if len(scores) > 1 else math.nan


def in_words(episodes: list[Episode], source: str = "fresh") -> str:
    means = means_of(episodes)
    text = f"scored {means.pop('score'):.5g} ± {standard_error(episodes):.4g} (standard error) "
    text += f"over {len(episodes)} {source} episodes"
    text += "".join(f", {name} {mean:.3g}" for name, mean in means.items())
    out_of_time = sum(episode.out_of_time for episode in episodes)
    capped = sum(episode.cut and not episode.out_of_time for episode in episodes)
    if out_of_time:
        text += f"; time ran out, and cut {out_of_time} of them short"
    if capped:
        text += f"; our cap cut {capped} of them short (see --episode-cap and --idle-cap)"
    return text


# == Playing for a score ==========================================================================
#
# The judge needs episodes in which nothing is learned, in environments that are not the agent's.
# They are played in *rounds*, one episode in each of several copies. It would be quicker to let
# each copy restart, and to take the first 20 episodes that end. But that favours the short ones.


def counts_for(make_copy: Callable, config: Config) -> Counts:
    counts = SLOW_COUNTS if config.slow else USUAL_COUNTS
    if config.slow and config.device_used != "cpu":  # on a GPU, a larger batch takes no longer
        counts = counts._replace(copies=10)
    if config.one_instance:
        counts = counts._replace(copies=1)
    if config.slow:
        return counts
    with seeded(), make_copy() as env:
        if repeats(env):
            return counts
    # This game does not repeat, so it may move to its next level at each reset. Twenty new copies
    # would all start at level 1, and we would judge only that level. So we let one copy play many
    # episodes in a row, which takes it through the levels.
    return counts._replace(copies=1, look=20, match=20)


class Evaluator:
    """Plays evaluation episodes for any policy, in environments that training does not use."""

    def __init__(self, game: Game, config: Config) -> None:
        # Nothing is learned here. But the class Envs needs the wrappers that training=True adds.
        # Those shape the rewards only after KeepScore has counted them, so the scores stay true.
        make_copy = partial(prepare, game, config, training=True)
        self.counts = counts_for(make_copy, config)
        # Some games allow one copy in a process. The agent has that one, so we need a new process.
        processes = config.in_processes or config.one_instance
        copies = self.counts.copies
        self.envs = Envs(make_copy, config, math.inf, copies, processes, one_episode=True)
        self.deadline = math.inf  # at this time, the episodes that are under way are cut

    def has_time(self) -> bool:
        return time.time() < self.deadline

    def add_episodes(self, contestant: Contestant, count: int) -> None:
        """Have its policy play `count` more, or fewer if time runs out."""
        self.play_until(contestant, len(contestant.episodes) + count)

    def play_until(self, contestant: Contestant, wanted: int) -> None:
        """Have its policy play until it has `wanted` episodes in all, or time runs out."""
        while len(contestant.episodes) < wanted and self.has_time():
            episodes = self.play_round(contestant.policy, wanted - len(contestant.episodes))
            # If time ran out during the round, its scores are unfinished. We then keep them only if
            # the contestant has no others.
            was_cut = any(episode.out_of_time for episode in episodes)
            if not was_cut or not contestant.episodes:
                contestant.episodes += episodes

    def play_round(self, policy: Policy, count: int) -> list[Episode]:
        """Play `count` episodes, but at most one in each copy. Each episode also records the return
        that the network predicted at its start, and the real return."""
        envs = self.envs
        seeds = fresh_seeds(self.counts.copies)
        # The spare copies get no seed, which tells their wrapper OneEpisode to stay idle.
        obs = envs.reset([seed if i < count else None for i, seed in enumerate(seeds)])
        envs.playing[count:] = False
        policy.reset(seeds)
        predicted = policy.values(obs)
        returns = np.zeros(len(obs))  # so far, and discounted
        discounts = np.ones(len(obs))  # of the next reward
        episodes = []
        while envs.playing.any():
            step = envs.step(policy.act(obs))
            obs = step.next_obs  # not step.obs: below we need the last observation of an episode
            returns += discounts * step.reward
            discounts *= envs.config.gamma * ~step.terminated
            ended = dict(zip(step.done.nonzero()[0].tolist(), step.episodes))  # by copy
            if not self.has_time():
                ended |= self.cut_short()
            if not ended:
                continue
            # The predicted return includes rewards that would come after a time-out. So for a fair
            # comparison, the real return bootstraps at a time-out. At a true end, `discounts` is 0.
            last_values = np.nan_to_num(policy.values(obs))  # REINFORCE has none, and gives NaN
            real = returns + discounts * last_values
            for i, episode in ended.items():
                facts = dict(seed=seeds[i], value=predicted[i], real_return=real[i])
                episodes.append(episode._replace(**facts))
        return episodes

    def cut_short(self) -> dict[int, Episode]:
        """End the episodes that are under way, and return each by its copy's number."""
        episodes = self.envs.vector.call("cut_short")  # of the wrapper OneEpisode
        self.envs.playing = np.zeros_like(self.envs.playing)
        return {i: episode for i, episode in enumerate(episodes) if episode}

    def close(self) -> None:
        self.envs.close()


# == Metrics ======================================================================================
#
# A score does not say why an agent fails, but its curves often do. An agent may report thousands of
# times a second, which is far too much to keep. So metrics.csv has only the mean of each number
# since the row before, and rows grow rarer as the run goes on. episodes.csv keeps every episode.

FIRST_COLUMNS = "step", "seconds", "score", "eval_score", "eval_std"  # of metrics.csv


def without_repeats(names: list[str]) -> list[str]:
    return list(dict.fromkeys(names))  # unlike a set, a dict keeps their order


def columns_of(rows: list[dict]) -> list[str]:
    """The names in any row, each once."""
    names = [*FIRST_COLUMNS, *(name for row in rows for name in row)]
    return without_repeats(names)


def evaluation_columns(episodes: list[Episode]) -> dict:
    if not episodes:
        return {}
    columns = {f"eval_{name}": mean for name, mean in means_of(episodes).items()}
    return columns | dict(
        eval_std=np.std([episode.score for episode in episodes]),
        value=np.mean([episode.value for episode in episodes]),
        real_return=np.mean([episode.real_return for episode in episodes]),
    )


class Metrics:
    def __init__(self, folder: Path, config: Config) -> None:
        self.folder = folder
        self.config = config
        self.rows: list[dict] = []
        self.latest: deque[Episode] = deque(maxlen=20)  # training episodes, whose mean is `score`
        self.episode_file = EpisodeFile(folder / "episodes.csv")
        self.stats: dict[str, list] = {}  # what the agent has reported since the last row
        self.last_plain_row = 0  # the step of the last row that had no evaluation
        self.started = time.time()  # `restore` moves it back by the time already trained
        self.logs: list[Callable] = []  # each is given every new row

    def note(self, step: int, episodes: list[Episode], stats: dict) -> None:
        """Take in one report of the agent's."""
        self.latest += episodes
        self.episode_file.add(step, episodes)
        for name, value in stats.items():
            self.stats.setdefault(name, []).append(value)

    def is_row_due(self, step: int) -> bool:
        """A row is due every 250 steps, or every 1% of the steps so far if that is more. None is
        due at the final step, since the last look will write a row there."""
        gap = max(250, self.last_plain_row // 100)
        return self.last_plain_row + gap <= step < (self.config.steps or math.inf)

    def add_row(self, step: int, evaluation: dict) -> None:
        if not evaluation:
            self.last_plain_row = step
        row = {"seconds": time.time() - self.started} | means_of(self.latest) | evaluation
        row |= {name: np.mean(values) for name, values in self.stats.items()}
        rounded = {name: float(f"{x:.7g}") for name, x in row.items() if not math.isnan(x)}
        self.rows.append({"step": step} | rounded)
        self.stats.clear()
        for log in self.logs:
            log(self.rows[-1])

    def last_look(self) -> int:
        """The step of the latest look, or 0 if there has been none."""
        return max([row["step"] for row in self.rows if "eval_score" in row], default=0)

    def progress(self) -> dict:
        """The metrics as last.pt stores them, so that a resumed run can continue its curves."""
        window = [(e.score, e.length, e.cut, e.details) for e in self.latest]
        return dict(rows=self.rows, window=window, episodes=self.episode_file.count)

    def restore(self, step: int, progress: dict) -> None:
        self.rows = progress["rows"]
        self.last_plain_row = step
        if self.rows:
            self.started -= self.rows[-1]["seconds"]
        for score, length, cut, details in progress.get("window", []):
            self.latest.append(Episode(score, length, cut, details))
        self.episode_file.rewind(progress.get("episodes", 0))

    def save(self) -> None:
        """Write metrics.csv and curves.png. If another program has one open, we skip it this time.
        Nothing is lost, since last.pt also has the rows."""
        text = io.StringIO()
        writer = csv.DictWriter(text, columns_of(self.rows), lineterminator="\n")
        writer.writeheader()
        writer.writerows(self.rows)
        with unless_in_use():
            write(self.folder / "metrics.csv", text.getvalue().encode())
        if self.rows:
            with unless_in_use():
                draw_curves(self.folder / "curves.png", self.config, self.rows)

    def open_logs(self, stack: ExitStack) -> None:
        """Open the logs that --log asks for, such as TensorBoard's. Each gets every new row."""
        openers = dict(tensorboard=tensorboard_log, wandb=wandb_log, notebook=notebook_log)
        with blamed_on("--log"):
            self.logs = [openers[name](self, stack) for name in set(self.config.log)]


def tensorboard_log(metrics: Metrics, stack: ExitStack) -> Callable:
    from torch.utils.tensorboard import SummaryWriter

    writer = stack.enter_context(SummaryWriter(metrics.folder / "tensorboard", flush_secs=5))

    def log(row: dict) -> None:
        for name, value in row.items():
            writer.add_scalar(name, value, row["step"])

    return log


def wandb_log(metrics: Metrics, stack: ExitStack) -> Callable:
    import wandb

    project = os.getenv("WANDB_PROJECT", "rlgames")
    logger = wandb.init(project=project, dir=metrics.folder, config=dict(metrics.config))
    stack.enter_context(logger)
    return lambda row: logger.log(row, step=row["step"])


def notebook_log(metrics: Metrics, stack: ExitStack) -> Callable:
    from IPython import display

    place = display.display("The curves will appear here.", display_id=True)

    def redraw(row: dict) -> None:
        if place and "eval_score" in row:
            draw_curves(metrics.folder / "curves.png", metrics.config, metrics.rows)
            place.update(display.Image(metrics.folder / "curves.png"))

    return redraw


class EpisodeFile:
    """episodes.csv. It may grow very long, so a save only adds the new rows to its end."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.count = 0  # of the run's episodes so far
        self.unsaved: list[str] = []  # lines

    def add(self, step: int, episodes: list[Episode]) -> None:
        for episode in episodes:
            self.count += 1
            self.unsaved.append(f"{self.count},{step},{episode.score},{episode.length}\n")

    def save(self) -> None:
        if not self.path.exists():
            write(self.path, b"episode,step,score,length\n")
        try:
            with open(self.path, "a", newline="") as file:
                file.writelines(self.unsaved)
        except PermissionError:
            raise FileInUse(f"cannot add to {self.path}, which is in use.") from None
        except OSError as error:
            raise UserError(f"cannot write {self.path}: {error}") from error
        self.unsaved.clear()

    def rewind(self, count: int) -> None:
        """Keep only the first `count` episodes. A killed run may have written more after its last
        checkpoint, and the resumed run goes on from that checkpoint."""
        self.count = count
        if self.path.exists():
            table = read_table(self.path, rows=count)
            table = table[table["episode"] <= count]  # a file with missing rows reaches further
            table = table.astype(dict(episode=int, step=int, length=int))
            write(self.path, table.to_csv(index=False, lineterminator="\n").encode())


# == Policies =====================================================================================
#
# Once it is trained, an agent is only a network, with no optimiser and no ε. We call that a Policy.
# The judge scores one, best.pt holds one, and `load` gives one to the user. A policy has only ever
# seen the prepared game, and is of no use on the raw one. So `make_env` adds the same wrappers.


class Policy:
    """Call it with an observation of the prepared game, and it gives the game's own action.

    With Q-values, it takes the highest. With a Gaussian, it takes the mean. With a softmax, it
    draws an action, since the likeliest one alone may walk into a wall for ever.
    """

    def __init__(self, network: Network, reward_unit: float) -> None:
        self.network = network.eval()
        self.config = network.config
        self.reward_unit = reward_unit  # 0, until a reward has been seen
        self.output: Any = None  # the network's latest
        self.reset()

    def reset(self, seeds: Sequence[int] = ()) -> None:
        """Forget the episode so far. Call it before each new one.

        `seeds` has one seed for each episode of a batch. It fixes that episode's random actions, so
        that we can replay the episode later on its own, to film it.
        """
        choices = self.config.choices
        self.noises = gumbel_noises(seeds, (len(choices), max(choices))) if seeds else None
        self.hidden = self.network.tensor(torch.zeros(len(seeds) or 1, self.network.hidden_size))

    def __call__(self, obs: object) -> int | Array:
        shape = self.config.obs_shape
        batch = np.array(obs, "float64" if self.config.dtype == "float64" else "float32")
        if batch.size != math.prod(shape):
            raise UserError(f"the policy needs observations of {shape}. Use make_env(run=...).")
        (action,) = game_actions(self.config, self.act(batch.reshape(1, *shape)))
        return int(action) if isinstance(action, np.integer) else np.asarray(action)

    @torch.inference_mode()
    def act(self, obs: Array) -> Tensor:
        """The network's actions for a batch."""
        self.output = self.network.act(self.network.tensor(obs), self.hidden)
        self.hidden = self.output.hidden
        if isinstance(self.network, QNetwork):
            return self.output.q.argmax(dim=1)
        parts = self.output.pi.base_dist  # a distribution for each part of the action
        if not self.config.discrete:
            return parts.mean
        if self.noises is None:
            return parts.sample()
        # `sample` has one random generator for the whole batch, but we need one for each episode.
        # So we draw in another way: add *Gumbel noise* to the logits, and take the highest. That is
        # known to pick each action with exactly its softmax probability.
        return (parts.logits.cpu() + next(self.noises)).argmax(dim=-1)

    @torch.inference_mode()
    def values(self, obs: Array) -> Array:
        """The return that the network expects from each observation. It has learned from rewards
        that were divided by their unit, so we multiply by the unit again."""
        output = self.network(self.network.tensor(obs), self.hidden)
        if isinstance(self.network, QNetwork):
            values = self.network.as_returns(output.q.amax(dim=1))
        elif isinstance(self.network, ActorCritic):
            values = output.value
        else:  # it has no value function
            values = torch.full([len(obs)], math.nan)
        return (self.reward_unit or 1) * values.cpu().numpy()

    @property
    def outputs(self) -> dict[str, Tensor]:
        """The network's outputs in the latest call: q_values, or probabilities, or means and
        spreads. Each is a batch. Q-values are multiplied by the rewards' unit, and means are scaled
        to the game's bounds."""
        if self.output is None:
            return {}
        if isinstance(self.network, QNetwork):
            q = (self.reward_unit or 1) * self.network.as_returns(self.output.q)
            return {"q_values": q.masked_fill(~self.output.legal, -math.inf)}
        parts = self.output.pi.base_dist
        if self.config.discrete:
            each_part = [parts.probs[:, i, :count] for i, count in enumerate(self.config.choices)]
            return {"probabilities": torch.cat(each_part, dim=1)}
        centre, radius = (torch.tensor(x.ravel()) for x in centre_and_radius(self.config))
        return {"means": centre + radius * parts.mean.cpu(), "spreads": radius * parts.stddev.cpu()}

    def save(self, path: Path, **saved: object) -> None:
        saved |= dict(config=self.config.model_dump(), reward_unit=self.reward_unit)
        write(path, partial(torch.save, saved | {"weights": self.network.state_dict()}))


def gumbel_noises(seeds: Sequence[int], shape: Sequence[int]) -> Iterator[Tensor]:
    """For each step, noise of this shape from each seed. For speed, we draw 16 steps at once."""
    # The game has the same seed, so we seed with [seed, 1] to get other numbers than it does.
    generators = [np.random.default_rng([seed, 1]) for seed in seeds]
    while True:
        noises = [generator.gumbel(size=(16, *shape)) for generator in generators]
        yield from torch.from_numpy(np.stack(noises, axis=1))


def build_network(config: Config, own_encoder: Callable | None, seen: tuple = ()) -> Network:
    """A new network for the agent. `own_encoder` is the user's `network=`, if any.

    `seen` is (frames, numbers) from random play, from which the encoder measures its inputs' scale.
    Leave it out if saved weights will be loaded, since they include that scale.
    """
    if bool(own_encoder) != config.own_network:
        raise UserError("a run needs the same network= that it began with, or none if it had none.")
    dummies = torch.zeros(2, *config.obs_shape)  # two, since a standard deviation needs two
    frames, numbers = seen or unpack(config, dummies)
    frames = frames.double() if config.dtype == "float64" else frames.float()
    encoder = own_encoder(tuple(frames.shape[1:])) if own_encoder else make_encoder(config, frames)
    features = encoder.eval()(frames[:1].float())  # of one observation, to see how many there are
    if features.ndim != 2:
        raise UserError(f"network= must give (batch, features), not {features.shape}. Flatten it.")
    width = features.shape[1]
    if config.masks or config.numbers:
        encoder = Unpacking(config, encoder, width, numbers)
    return AGENTS[config.algo].network(config, encoder, width)


def load(run: str | Path, *, network: Callable | None = None) -> Policy:
    """The best policy of a run, or the one in a .pt file. Loading it can run no stored code.

    `network` is the factory that `train` was given, if any.
    """
    saved = read_checkpoint(run)
    with seeded():  # new weights are random, and the caller's generator is to be left alone
        built = build_network(saved["config"].changed(device_used="cpu"), network)
    with blamed_on(run):
        built.load_state_dict(saved["weights"])
    return Policy(built, saved["reward_unit"])


def name_of(game: Game) -> str:
    """The game's name in a config. For a function, it is the function's name, or just "lambda"."""
    return getattr(game, "__name__", "game").strip("<>") if callable(game) else str(game)


def is_trusted(config: Config) -> bool:
    """Whether it is safe to make the game that a stored run names. The run may be a stranger's.

    We trust only a registered id, with plain words as its arguments. Any other name could run code,
    and any other argument could be a path.
    """
    is_known = re.fullmatch(MARIO_IDS, config.env) or isinstance(registered(config.env), EnvSpec)

    def is_harmless(value: object) -> bool:
        is_word = re.fullmatch(r"[\w-]*", str(value))  # so it has no dot and no slash
        return bool(is_word) or isinstance(value, float)  # 0.5 has a dot, but it is no path

    return bool(is_known) and all(is_harmless(value) for value in config.env_args.values())


def game_of(config: Config, env: Game | None, env_args: dict | None = None) -> tuple[Game, Config]:
    """A stored run's game and the config to play it with. `env` is what the user named, if any."""
    if not (env or is_trusted(config)):
        raise UserError(
            f"this run played {config.env!r} with {config.env_args}, and a run may not make us "
            "execute code. If you trust that game, name it again with --env."
        )
    game = env or config.env
    config = config.changed(env=name_of(game), env_args=config.env_args | (env_args or {}))
    found = described(game, config)
    if spaces_in_words(found) != spaces_in_words(config):
        raise UserError(
            f"this run needs a game with {spaces_in_words(config)}, "
            f"not {spaces_in_words(found)}. See --env."
        )
    return registered(game), config.changed(dtype=found.dtype, one_instance=found.one_instance)


def spaces_in_words(config: Config) -> str:
    observations = f"observations of {config.frame_shape} (+{config.numbers} numbers)"
    return f"{observations} and actions of {config.choices}"


def make_env(env: Game | None = None, *, run: str | Path, env_args: dict | None = None) -> gym.Env:
    """The game as a run prepared it, for a policy from `load`. Its rewards are not shaped or
    scaled. `env` is needed unless the run played a registered id."""
    game, config = game_of(read_checkpoint(run)["config"], env, env_args)
    return prepare(game, config, draws=True)


# == Files ========================================================================================
#
# A crash in the middle of a save would leave half a file, and the good one would be gone. So we
# write under a temporary name and then rename the file, which happens in one instant. A run's
# folder may also have come from a stranger. So we read it as data, and never as code. And we refuse
# to train in a folder with links that lead outside, since we might overwrite somebody's files.


def warn(text: str) -> None:
    tqdm.write(text, file=sys.stderr)  # like print, but it does not garble the progress bar


def say(text: str) -> None:
    try:
        print(text, flush=True)
    except BrokenPipeError:  # as in `rlgames ... | head`; we discard all further output
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@contextmanager
def blamed_on(what: object) -> Iterator[None]:
    """Turn any error in the block into one line, which says that we cannot use this, and why."""
    try:
        yield
    except Exception as error:
        reason = f"it has no {error}" if isinstance(error, KeyError) else str(error)
        one_line = " ".join(reason.split())
        raise UserError(f"cannot use {what}: {one_line[:300]}") from error


class FileInUse(UserError):
    """Windows will not replace a file that another program has open."""


@contextmanager
def unless_in_use() -> Iterator[None]:
    """A file that another program has open is no reason to stop training. We only warn of it."""
    try:
        yield
    except FileInUse as error:
        warn(f"rlgames: {error}")


def write(path: Path, data: bytes | Callable) -> None:
    """`data` is the bytes, or a function that writes them to an open file."""
    draft = path.with_name(f".{path.name}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.unlink(missing_ok=True)  # an old draft may be a link that a stranger has planted
        with open(draft, "xb") as file:
            if callable(data):
                data(file)
            else:
                file.write(data)
            file.flush()
            os.fsync(file)  # or after a power cut, the renamed file might be empty
        for _ in range(20):  # we retry, since a virus scanner may hold the file open for a moment
            with suppress(PermissionError):
                draft.replace(path)
                return
            time.sleep(0.1)
    except (OSError, RuntimeError) as error:  # torch.save calls a full disk a RuntimeError
        raise UserError(f"cannot write {path}: {error.__context__ or error}") from error
    # We get here only if all those tries have failed.
    raise FileInUse(f"cannot replace {path}, which is in use. Its new version is {draft.name}.")


def write_config(folder: Path, config: Config) -> None:
    # JSON has no infinity, as in --stop-at inf. This round trip turns it into the text "Infinity".
    values = json.loads(json.dumps(config.model_dump()), parse_constant=str)
    write(folder / "config.json", json.dumps(values, indent=2).encode())


def read_config(folder: Path) -> Config:
    path = folder / "config.json"
    with blamed_on(path):
        return migrate({"config": json.loads(path.read_bytes())})["config"]


def read_checkpoint(run: str | Path) -> dict:
    """A .pt file. A run's folder stands for its best.pt."""
    path = Path(run).expanduser()
    if path.is_dir():
        path /= "best.pt"
        if not path.exists():
            raise UserError(f"{run} has no best.pt. Name one run of train, such as one seed's.")
    if path.is_file() and not zipfile.is_zipfile(path):
        raise UserError(f"{path} is no checkpoint, or is damaged. Name the folder of a run.")
    with blamed_on(path), zipfile.ZipFile(path) as archive:
        if archive.testzip():  # torch stores checksums, but does not look at them
            raise ValueError("its checksum is wrong")
        # With weights_only, the file cannot run code. With mmap, a large replay is read from the
        # disk only when it is needed.
        saved = torch.load(path, "cpu", weights_only=True, mmap=True)
        if "config" not in saved:
            raise ValueError("it is not from `rlgames train`. If it is a script's, use its --load.")
        return migrate(saved)


def refuse_links(folder: Path) -> None:
    for path in *folder.glob("*"), *folder.glob("*/*"):
        leads_out = not path.resolve().is_relative_to(folder.resolve())
        # `lock_folder`, below, empties a file called .lock. If that were a *hard link*, a second
        # name for some file elsewhere, we would destroy that file.
        is_hard_link = path.name == ".lock" and path.lstat().st_nlink > 1  # its number of names
        if leads_out or is_hard_link:
            raise UserError(f"{path} is a link that may lead out of the run. Remove it.")


def lock_folder(folder: Path) -> filelock.AcquireReturnProxy:
    """Lock the folder for a `with` block, so that no other process can train in it. If we are
    killed, the operating system lifts the lock."""
    refuse_links(folder)
    try:
        return filelock.FileLock(folder / ".lock", timeout=0).acquire()
    except filelock.Timeout:
        raise UserError(f"another process is training in {folder}. Stop it, or wait.") from None
    except OSError as error:
        raise UserError(f"cannot write in {folder}: {error}") from error


def is_locked(folder: Path) -> bool:
    try:
        with filelock.FileLock(folder / ".lock", timeout=0):
            return False
    except filelock.Timeout:
        return True


def saved_state(state: State) -> dict:
    """What last.pt keeps of an agent. The tensors are views of its own numbers, and not copies."""
    saved: dict = dict(steps=state.steps, network=state.network.state_dict())
    saved["optimiser"] = {"moments": state.optimiser.moments}
    if isinstance(state, ReplayState):
        replay = state.replay
        columns = {
            name: torch.from_numpy(column[: replay.written])  # only the rows that are in use
            for name, column in replay.columns().items()
        }
        highest = replay.priorities.highest
        saved["replay"] = dict(written=replay.written, highest=highest, columns=columns)
        saved["target"] = state.target.state_dict()
    return saved


def restore_state(state: State, saved: dict) -> None:
    state.steps = saved["steps"]
    state.network.load_state_dict(saved["network"])
    for ours, theirs in zip(state.optimiser.moments, saved["optimiser"]["moments"], strict=True):
        for moment, saved_moment in zip(ours, theirs):
            moment.copy_(saved_moment)
    if isinstance(state, ReplayState):
        state.target.load_state_dict(saved["target"])
        replay = state.replay
        replay.written = saved["replay"]["written"]
        for name, column in saved["replay"]["columns"].items():
            replay.columns()[name][: len(column)] = column.numpy()
        replay.priorities.highest = saved["replay"]["highest"]
        replay.priorities.renew_sums()


# == Older runs ===================================================================================
#
# A run that took hours must still open after an upgrade. Each release's files have a *format*, and
# `migrate` takes them from one format to the next as they are read. Today's format is 3.


def migrate(saved: dict) -> dict:
    """Turn a checkpoint of any release, or just its {"config": ...}, into one of today's."""
    algo = saved["config"]["algo"]
    if saved["config"]["format"] > 3 or algo not in AGENTS:
        raise ValueError(f"this rlgames lacks its agent, {algo}, or its format. Upgrade.")
    if saved["config"]["format"] == 1:
        saved = from_format_1(saved)
    if saved["config"]["format"] == 2:
        saved = from_format_2(saved)
    return saved | {"config": checked(saved["config"])}


def config_from_format_1(old: dict) -> dict:
    """Convert a config from format 1 to format 2."""
    kinds = [old["kind"]]
    if old["kind"] in ("atari", "mario", "desktop"):
        kinds.insert(0, "pixels")
    # Format 1 stored its flags, but no facts such as `slow`. We get those from today's presets.
    defaults = preset(old["algo"], kinds, {"shaping": old["shaping"]})
    # The presets also hold defaults for flags that did not exist then. The run must not get those.
    newer_flags = FLAGS.keys() - old.keys()
    config = {name: value for name, value in defaults.items() if name not in newer_flags}
    config |= dict(masks=False, split=False, soft_clip=False, player_tau=0)  # newer features: off
    # Last, we copy in every setting that the run did store.
    for name, value in old.items():
        is_set = value not in (None, [], ())
        if is_set and name in Config.model_fields:
            config[name] = value
    config |= dict(format=2, kinds=kinds, code=str(old.get("code")))
    config["rules"] = 1  # `from_format_2` will rename this to `first_format`
    # We skipped every None just now. But with --minutes, steps=None means "no limit", and must
    # stay.
    if old["minutes"]:
        config["steps"] = old["steps"]
    if "reward_unit" in old:  # the unit was measured, so no scale was given
        config["reward_scale"] = None
    if config.get("env_args", {}).get("obs_type") == "ram":  # format 1 skipped no frames with RAM
        config["env_args"].setdefault("frameskip", 1)
    return config | spaces_from_format_1(old["spaces"], old["stack"])


def spaces_from_format_1(stored: dict, stack: int) -> dict:
    """The shape of a frame, and the actions' choices and bounds, under format 2's names."""
    if "packed" in stored:
        frame_shape = stored["packed"]["shape"]
        numbers = stored["packed"]["numbers"]
    else:
        channels, *sides = stored["observation"]  # of a whole stack
        frame_shape = [channels // stack, *sides]
        numbers = 0
    choices = np.array(stored["action"])
    no_bounds = [np.zeros_like(choices), np.zeros_like(choices)]  # for discrete actions
    bounds = stored.get("bounds", no_bounds)
    low, high = np.array(bounds, dtype=stored.get("dtype"))  # the actions' type
    actions = dict(choices=choices.ravel().tolist(), low=low.tolist(), high=high.tolist())
    return dict(shown=frame_shape, numbers=numbers) | actions  # `shown` is today's `frame_shape`


def with_lstm_cell(tree: Any) -> Any:
    """Rename the keys in a format 1 checkpoint, however deeply they are nested. RBI's weights such
    as "lstm.weight_ih_l0" lose their "_l0", and its replay's "memory" becomes "hidden"."""
    if not isinstance(tree, dict):
        return tree
    renamed = {}
    for name, branch in tree.items():
        if name.startswith("lstm"):
            name = name.removesuffix("_l0")
        renamed["hidden" if name == "memory" else name] = with_lstm_cell(branch)
    return renamed


def from_format_1(saved: dict) -> dict:
    old = saved["config"]
    saved = with_lstm_cell(saved)
    return saved | dict(config=config_from_format_1(old), reward_unit=old.get("reward_unit", 1))


def from_format_2(saved: dict) -> dict:
    config = saved["config"] | {"format": 3}
    config["frame_shape"] = config.pop("shown")
    config["first_format"] = config.pop("rules")
    if config.get("slow"):  # format 2 took this score from too few episodes to trust
        config["random_score"] = None
    # Its replay had some empty columns, and one called "time" that nothing read. We drop them.
    if replay := saved.get("state", {}).get("replay"):
        columns = replay["columns"].items()
        replay["columns"] = {name: c for name, c in columns if c.numel() and name != "time"}
        replay["highest"] = replay.get("highest") or 1.0
    return saved | {"config": config}


def as_in_older_run(env: gym.Env, config: Config) -> gym.Env:
    """A game may number its choices −1, 0, 1. Today, `game_actions` adds `config.low` to get such
    numbers. But in format 1 `low` was always 0, so for those runs a wrapper does the adding."""
    space = env.action_space
    if config.first_format > 1 or not isinstance(space, Discrete | MultiDiscrete):
        return env
    start = space.start
    from_zero = copy.deepcopy(space)
    from_zero.start = start * 0
    return wrappers.TransformAction(env, lambda a: np.reshape(a, start.shape) + start, from_zero)


def was_picture(space: gym.Space, first_format: int) -> bool:
    """What `is_picture` said in the release of that format. A stored run keeps its preparation."""
    if first_format == 1 and len(space.shape or ()) == 4:  # it knew no stacks of pictures
        return False
    # Apart from that, only the rule for a matrix has changed.
    if not isinstance(space, Box) or len(space.shape) != 2:
        return is_picture(space)
    if first_format == 1:
        return min(space.shape) > 16 and space.is_bounded() and space.low.min() >= 0
    return min(space.shape) >= 64 or (min(space.shape) > 16 and has_small_bounds(space))


# == Starting a run ===============================================================================
#
# A slip in a flag should cost a second, and not leave half a run behind. So a new run is worked out
# in full before anything is written. Its config comes from three sources: the presets for its agent
# and its kinds of game, the user's flags, and what random play shows.


def train(
    algo: str | None = None,
    env: Game | None = None,
    *,
    out: str | Path | None = None,
    resume: str | Path | None = None,
    network: Callable | None = None,
    seeds: Sequence[int] | Array | int | None = None,
    **settings: object,
) -> Path:
    """Train an agent, and return the folder of its run. Every flag of `train` is a keyword.

    `env` is a Gymnasium id (CartPole-v1 by default), any other name that --env takes, or a function
    that makes the game, and `env_args` is a dict of its arguments. `network` takes an observation's
    shape and returns your own encoder: a torch Module from a float batch to (batch, features).
    With `seeds=[0, 1, 2]`, the folder holds one run for each of those seeds.
    """
    given = {name: value for name, value in settings.items() if value is not None}
    if isinstance(seeds, Array | int):  # seeds=3 means the one seed 3
        seeds = np.ravel(seeds).tolist()
    all_seeds: list = list(seeds or [])
    if resume and (all_seeds or out not in (None, resume)):
        raise UserError("a resumed run keeps its --out and its --seeds. Leave them out.")
    if all_seeds and "seed" in given:
        raise UserError("give --seed or --seeds, but not both.")
    if resume:
        folder = Path(resume).expanduser()
        config = resume_run(folder, env, network, given | ({"algo": algo} if algo else {}))
    else:
        folder, config = start_run(algo, env or "CartPole-v1", network, given, out, all_seeds)
    if not (callable(env) or network):  # a command line cannot name a Python function
        say(f"Next: {command_line(config, 'eval' if seed_folders(folder) else 'watch', folder)}")
    return folder


# If a folder has any of these, it holds a run.
RECORDS = "config.json", "metrics.csv", "episodes.csv", "*.pt", "seed-*/*"


def start_run(
    algo: str | None,
    env: Game,
    own_encoder: Callable | None,
    given: dict,
    out: str | Path | None,
    seeds: list[int],
) -> tuple[Path, Config]:
    began = time.time()
    game = registered(env)
    config = configure(algo, env, given, own_network=bool(own_encoder))
    check_request(config)
    versions = {library.__name__: str(library.__version__) for library in (torch, gym, np)}
    versions |= dict(rlgames=__version__, python=sys.version)
    config = config.changed(
        code=code_hash(env, config), versions=versions, device_used=pick_device(config)
    )
    each_seed = [checked(dict(config) | {"seed": seed}) for seed in seeds]
    policy = first_policy(game, config, own_encoder)  # with --seeds this is only a check for errors

    folder = Path(out).expanduser() if out else new_folder(config)
    with lock_folder(folder) as lock:
        if any(file for pattern in RECORDS for file in folder.glob(pattern)):
            raise UserError(f"{folder} already holds a run. Use another --out, or --resume.")
        if seeds:
            configs = {folder / f"seed-{each.seed}": each for each in each_seed}
            train_seeds(configs, game, own_encoder, lock)
        else:
            train_alone(Run(folder, game, policy, began))
    return folder, config


def flag(name: object) -> str:
    return "--env-arg" if name == "env_args" else f"--{name}".replace("_", "-")


def checked(values: dict) -> Config:
    """The config of these values. pydantic's first complaint about them becomes one line."""
    try:
        return Config(**values)
    except ValidationError as error:
        slip = error.errors()[0]
        value = str(slip["input"])[:80]
        raise UserError(f"{flag(slip['loc'][0])} {value}: {slip['msg']}.") from None


def settings_for(config: Config) -> list[str]:
    """The settings that apply to a run: all but those of other agents and other kinds of game."""

    def names_in_rows(rows: list) -> set[str]:
        return {name for row in rows for name in row.settings.split()}

    claimed = names_in_rows([*AGENTS.values(), *KINDS.values()])  # by some agent or some kind
    general = FLAGS.keys() - claimed  # these apply to every run
    ours = names_in_rows([AGENTS[config.algo], *(KINDS[kind] for kind in config.kinds)])
    return [name for name in FLAGS if name in general or name in ours]


def registered_goal(raw: gym.Env) -> float | None:
    """The game's threshold, unless a wrapper may have changed its rewards."""
    for wrapper in find_layers(raw, gym.Wrapper):
        # A wrapper whose `step` the user wrote might change the rewards. We can tell who wrote it
        # by the name of its module.
        defined_in = type(wrapper).step.__module__
        has_own_step = not defined_in.startswith("gymnasium")
        if isinstance(wrapper, gym.RewardWrapper) or has_own_step:
            return None
    return getattr(raw.unwrapped.spec, "reward_threshold", None)


def configure(algo: str | None, env: Game, given: dict, own_network: bool = False) -> Config:
    """The config of a new run, except for what random play will show."""
    if algo is None or algo not in AGENTS:
        raise UserError(f"choose an agent with --algo: {', '.join(AGENTS)}.")
    with blamed_on("--env-arg, which takes only numbers, words and lists"):
        # A checkpoint can store only plain values. This line raises an error for anything else.
        ast.literal_eval(repr(given.get("env_args")))
    facts: dict = dict(algo=algo, env=name_of(env), own_network=own_network, split=not own_network)
    asked = checked(given | facts)  # with no presets yet, but enough to make the game
    given = {name: getattr(asked, name) for name in given}  # parsed, so "0.9" has become 0.9

    raw = raw_env(env, asked)
    facts["kinds"] = [name for name, kind in KINDS.items() if kind.matches(raw)]
    facts["goal"] = registered_goal(raw)
    CloseAlone(raw).close()

    config = checked(preset(algo, facts["kinds"], given) | given | facts)  # the later ones win
    if foreign := given.keys() - settings_for(config):
        raise UserError(f"{algo} on {config.env} has no setting {flag(min(foreign))}.")
    return described(env, config)


def check_request(config: Config) -> None:
    """Refuse what cannot work, or cannot fit into this computer."""
    inputs = math.prod(config.obs_shape)
    outputs = sum(config.choices)
    copies = config.copies * config.actors
    replay_bytes = 0
    if issubclass(AGENTS[config.algo].network, QNetwork):
        if not config.discrete:
            raise UserError(f"{config.algo} cannot choose continuous actions. Use --algo ppo.")
        if config.warmup >= (config.steps or math.inf):
            raise UserError(f"--warmup {config.warmup} leaves none of the --steps for learning.")
        # A tiny replay would overwrite frames before they could be used. Each copy needs rows for
        # one stack and one rollout. We ask for twice that, to be safe.
        rollout = config.rollout if "rollout" in settings_for(config) else 1
        least = 2 * copies * (config.stack + rollout)
        if config.replay_size < least:
            raise UserError(f"--replay-size must be {least} or more, with so many --copies.")
        outputs = config.n_actions * max(config.bins, 1)
        frame_bytes = math.prod(config.packed_shape) * np.dtype(config.dtype).itemsize
        replay_bytes = config.replay_size * (frame_bytes + 50)  # the other columns take about 50

    neurons = inputs + config.hidden + outputs
    weights = neurons * config.hidden  # roughly
    batch = max(config.batch_size, copies * config.rollout)
    # A weight takes about 32 bytes with its gradient, moments and copies, and an activation 16.
    needed = replay_bytes + 32 * weights + 16 * neurons * batch
    if needed > psutil.virtual_memory().total:
        raise UserError(
            f"with {inputs:,} inputs and {outputs:,} outputs, this needs {needed / 1e9:,.0f} GB of "
            "memory. Lower --replay-size, --hidden, --copies or --resize, split a large Discrete "
            "into a MultiDiscrete, or use --algo ppo."
        )


def first_policy(game: Game, config: Config, own_encoder: Callable | None) -> Policy:
    """The untrained policy. Its config has the facts that random play has shown."""
    with seeded(config.seed):
        config, reward_unit, seen = try_out(game, config)
        # The game may have turned out to need float64, which a Mac's GPU ("mps") lacks.
        pick_device(config)  # raises an error if so
        network = build_network(config, own_encoder, seen)
    if config.init_from:
        shapes = {name: weight.shape for name, weight in network.named_parameters()}
        weights = read_checkpoint(config.init_from)["weights"]
        fitting = {name: w for name, w in weights.items() if shapes.get(name) == w.shape}
        network.load_state_dict(fitting, strict=False)
        warn(f"{len(fitting)} of {len(shapes)} tensors of weights come from {config.init_from}.")
    if not np.isfinite(np.append(config.low, config.high)).all():
        warn("We explore an unbounded action only within about ±1. For another range, add bounds.")
    return Policy(network, reward_unit)


def new_state(network: Network) -> State:
    config = network.config
    has_batch_norm = any(name.endswith("running_mean") for name, _ in network.named_buffers())
    if has_batch_norm and AGENTS[config.algo].shares_weights:
        raise UserError("workers cannot share BatchNorm's means. Use LayerNorm.")
    network.train().to(config.device_used)
    # On a CPU, convolutions are faster if their tensors lie in memory with the channels last. But a
    # user's network may call .view(), which fails on that layout.
    if config.device_used == "cpu" and not config.own_network:
        network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return ReplayState(network) if isinstance(network, QNetwork) else State(network)


def new_folder(config: Config) -> Path:
    """A folder under runs/ that is ours alone, even if other runs start at the same moment."""
    last_word = re.split(r"[:/\\]", config.env)[-1]
    game = re.sub(r"\W+", "-", last_word)
    number = 1
    while True:
        folder = Path("runs", f"{game}-{config.algo}-{number}")
        with blamed_on(folder), suppress(FileExistsError):
            folder.mkdir(parents=True)  # which only one process can do
            return folder
        number += 1


def command_line(config: Config, *words: object) -> str:
    """A command for a run, the way that this user starts the program."""
    as_script = Path(sys.argv[0]).name == Path(__file__).name
    line = ["python", sys.argv[0]] if as_script else ["rlgames"]
    line += map(str, words)
    if not is_trusted(config):
        line += ["--env", config.env]
    return subprocess.list2cmdline(line) if os.name == "nt" else shlex.join(line)


def progress_bar(heading: str, total: int) -> tqdm:
    warn(heading)
    layout = "{percentage:3.0f}%|{bar}| {elapsed}{postfix}"
    pause = 0.2 if sys.stderr.isatty() else 2
    return tqdm(total=total, bar_format=layout, mininterval=pause, miniters=0)


def train_alone(run: Run) -> None:
    """One run, in this process."""
    config = run.config
    if run.state.steps >= (config.steps or math.inf):
        warn(f"This run has had its {config.steps:,} steps. For more, give a larger --steps.")
    heading = f"Training {config.algo} on {config.env} ({config.kinds[-1]}), "
    with progress_bar(f"{heading}on device {config.device_used}, in {run.folder}", 1) as bar:

        def show_progress(spent: float) -> None:
            was_drawn = bar.update(min(spent, 1) - bar.n)  # moves it on from its position, `bar.n`
            if was_drawn:  # which is only a few times a second
                bar.set_postfix({"step": f"{run.state.steps:,}"} | means_of(run.metrics.latest))

        words = train_run(run, show_progress, run.folder)
    say(words)


# == Devices and threads ==========================================================================
#
# A GPU, or several threads, speed up only a large network. With a small one, handing the work over
# takes longer than doing it, and CartPole would train several times more slowly.


def is_small(config: Config) -> bool:
    return config.encoder == "dense" and math.prod(config.frame_shape) < 4000


def thread_count(config: Config) -> int:
    """Torch's threads leave a core to each process that plays while the agent learns."""
    busy_cores = AGENTS[config.algo].side_processes(config)
    return 1 if is_small(config) else max(1, torch.get_num_threads() - busy_cores)


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def usable_gpus() -> list[str]:
    """The CUDA GPUs that torch can use. A card, or its driver, may be too old for torch's build."""
    if not torch.cuda.is_available():
        return []
    # A card's generation is called its *capability*. A build of torch lists the generations that it
    # supports, with names such as "sm_75" for capability 7.5.
    built_for = [re.match(r"sm_(\d+)(\d)", name) for name in torch.cuda.get_arch_list()]
    oldest = min([(int(match[1]), int(match[2])) for match in built_for if match], default=(0, 0))
    cards = range(torch.cuda.device_count())
    return [f"cuda:{i}" for i in cards if torch.cuda.get_device_capability(i) >= oldest]


def pick_device(config: Config) -> str:
    if AGENTS[config.algo].shares_weights:  # processes can share weights only in main memory
        return "cpu"
    if config.device == "cpu" or (config.device == "auto" and is_small(config)):
        return "cpu"
    gpus = usable_gpus()
    if gpus and config.device in ("auto", "cuda"):
        return gpus[0]
    if config.device == "auto":  # a Mac's GPU is taken only if it is asked for
        return "cpu"
    found = ["cpu", *gpus, "mps"] if torch.backends.mps.is_available() else ["cpu", *gpus]
    if config.device not in found:
        raise UserError(f"torch cannot use {config.device} here. Use --device {' or '.join(found)}")
    if config.device == "mps" and config.dtype == "float64":
        raise UserError("this game's numbers need float64, which mps lacks. Use --device cpu.")
    return config.device


# == Resuming =====================================================================================
#
# A run goes on from last.pt, which has all that the agent had learned, with its replay. It may get
# a new budget, but it must learn as before, or its curves would show two experiments as one.
#
# For the same reason a run keeps a *hash* of its code, and of its game's. Students edit both
# between runs, and `plot` must not average the runs from before an edit with those after it.


def resume_run(folder: Path, env: Game | None, own_encoder: Callable | None, given: dict) -> Config:
    """The folder is of one run, or holds one for each of several seeds."""
    began = time.time()
    has_seeds = bool(seed_folders(folder))
    configs = {}  # by folder
    for path in seed_folders(folder) if has_seeds else [folder]:
        game, config = resumed_config(path, env, given)
        is_skipped = has_seeds and config.finished  # `train_seeds` passes over finished seeds
        if not is_skipped:
            config = config.changed(code=code_after_resume(path, game, config))
        configs[path] = config
    with lock_folder(folder) as lock:
        if has_seeds:
            train_seeds(configs, game, own_encoder, lock)
        else:
            train_alone(open_run(folder, game, configs[folder], own_encoder, began))
    return config


def resumed_config(folder: Path, env: Game | None, given: dict) -> tuple[Game, Config]:
    """The game and the config with which a stored run goes on."""
    stored = read_config(folder)
    for records in folder / "metrics.csv", folder / "episodes.csv":
        if records.exists() and not (folder / "last.pt").exists():
            raise UserError(
                f"{folder} has no last.pt, so it cannot go on from where its {records.name} ends. "
                "Put that file back, or train anew with another --out."
            )
    if (folder / "best.pt").exists():  # read env_args from there, as JSON turns tuples into lists
        stored = stored.changed(env_args=read_checkpoint(folder)["config"].env_args)
    has_new_budget = "steps" in given or "minutes" in given
    if has_new_budget:  # it erases both the old --steps and the old --minutes
        given = dict(steps=None, minutes=None) | given
    config = checked(dict(stored) | given)
    for name in given:
        may_change = name in RunSettings.model_fields
        if not may_change and getattr(config, name) != getattr(stored, name):
            raise UserError(f"a resumed run keeps its {flag(name)}. Leave it out, or start anew.")
    game, config = game_of(config, env)
    has_more_to_do = has_new_budget or "stop_at" in given
    finished = config.finished and not has_more_to_do
    return game, config.changed(finished=finished, device_used=pick_device(config))


def open_run(
    folder: Path, game: Game, config: Config, own_encoder: Callable | None, began: float
) -> Run:
    last = folder / "last.pt"
    best = folder / "best.pt"
    if not (last.exists() or best.exists()):  # one of several --seeds, which has not yet started
        return Run(folder, game, first_policy(game, config, own_encoder), began)
    # A run that somebody has shared may have only best.pt.
    policy = load(last if last.exists() else best, network=own_encoder)
    policy.config = config  # with its new budget and device
    policy.network.config = config
    run = Run(folder, game, policy, began)
    if last.exists():
        saved = read_checkpoint(last)
        with blamed_on(last):
            restore_state(run.state, saved["state"])
            run.metrics.restore(run.state.steps, saved["progress"])
    record = read_checkpoint(best)["best"] if best.exists() else {}
    if record.get("episodes"):  # it was judged
        run.judge.restore_best(load(best, network=own_encoder), record)
        run.saved_best = run.judge.best
    return run


SOURCE = Path(__file__).read_bytes()  # as it was when it was imported


def imported_names(path: Path) -> Iterator[str]:
    """Yields a dotted name, such as "a.b", for each thing that a Python file imports."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = f"{node.module}." if node.module else ""  # which is None in `from . import`
            yield from (package + alias.name for alias in node.names)


def files_of_import(name: str, folder: Path) -> list[Path]:
    """The files in this folder that an import may run. For a.b, those are a.py and a/b.py, or the
    __init__.py files of a/ and a/b/."""
    words = name.split(".")
    places = [folder.joinpath(*words[: i + 1]) for i in range(len(words))]
    files = [file for place in places for file in (place.with_suffix(".py"), place / "__init__.py")]
    return [file for file in files if file.is_file()]


def with_own_imports(path: Path) -> list[Path]:
    """List a Python file and all that it imports, directly or through others. We look only in the
    importing file's folder and the one above, where the user's own code is."""
    found = [path]
    for file in found:  # the list grows as we go, so each new file is read in its turn
        for name, folder in itertools.product(imported_names(file), file.parents[:2]):
            found += [other for other in files_of_import(name, folder) if other not in found]
    return found


def game_source(name: str) -> bytes:
    """The file that a game's name leads to, if any. A .py file is parsed, to drop its comments."""
    # Before the colon is a file or a module. A desktop game's .toml file (Part V) has no colon.
    place = name.rpartition(":")[0] or name
    module_file = getattr(sys.modules.get(place), "__file__", None)
    path = Path(module_file or place).expanduser().resolve()
    if not path.is_file():
        return b""
    if path.suffix != ".py":
        return path.read_bytes()
    is_installed = "site-packages" in path.parts  # then nobody edits it, and it may be huge
    files = [path] if is_installed else with_own_imports(path)
    return "".join(ast.dump(ast.parse(file.read_bytes())) for file in files).encode()


def code_hash(game: Game, config: Config) -> str:
    """A hash of this file and of the game's file. Editing a comment does not change it."""
    if callable(game) or config.own_network:  # we cannot see all that a function depends on
        return uuid.uuid4().hex[:8]  # a random hash, so that no other run is averaged with this one
    without_comments = re.sub(rb"\s+#.*", b"", SOURCE)  # a regex, since parsing is too slow here
    return hashlib.sha256(without_comments + game_source(config.env)).hexdigest()[:8]


def code_after_resume(folder: Path, game: Game, config: Config) -> str:
    """The run's new hash. If the code has changed, we join the old hash, the step and the new hash.
    So the run is not averaged with runs of either version."""
    if callable(game) or config.own_network:
        return config.code
    code = code_hash(game, config)
    latest_hash = config.code.split(" ")[-1]  # earlier resumes may have joined several
    if code == latest_hash:
        return config.code
    if not any(folder.glob("*.pt")):  # it has not yet started, so it will run only the new code
        return code
    last = folder / "last.pt"
    steps = read_checkpoint(last)["state"]["steps"] if last.exists() else 0
    if steps >= (config.steps or math.inf):  # it will take no step
        return config.code
    return f"{config.code}, from step {steps} {code}"


# == Several seeds ================================================================================
#
# Two runs that differ only in their seed may differ more than two algorithms do, so a result needs
# several. With --seeds, each gets a folder with its config.json at once. Then the library joblib
# trains them, as many at a time as there are cores for.
#
# With the library Dask, joblib can also send the seeds to other computers that share our disk. Our
# Ctrl-C would not reach them there. So each seed's job talks to us through files. It writes its
# progress into its folder. And once a second, it checks whether we still hold the lock on the
# parent folder. If we do not, the job saves and stops.


def seed_folders(folder: Path) -> list[Path]:
    return sorted(path.parent for path in folder.glob("seed-*/config.json"))


def train_seed(
    folder: Path, game: Game, config: Config, own_encoder: Callable | None, workdir: str
) -> str | BaseException:
    """Returns the result in words. An exception is returned too, so that the other seeds go on."""
    next_time = 0.0

    def show_progress(spent: float) -> None:
        nonlocal next_time
        if time.time() < next_time:
            return
        next_time = time.time() + 1
        with suppress(UserError):  # Windows refuses while the main process reads it
            write(folder / ".progress", str(spent).encode())
        if not is_locked(folder.parent):  # the command has been stopped
            raise KeyboardInterrupt

    try:
        os.chdir(workdir)  # the user's working directory, to which our paths are relative
        with lock_folder(folder):
            show_progress(0)
            run = open_run(folder, game, config, own_encoder, time.time())
            return train_run(run, show_progress, folder.parent)
    except (UserError, KeyboardInterrupt) as error:
        return error
    except BaseException:
        return ChildProcessError(f"{folder} failed:\n{traceback.format_exc()}")


def seeds_at_once(config: Config, cores: int) -> int:
    if config.real_time:  # a busy core would make its steps late
        return 1
    if config.device_used != "cpu":  # each process would claim some of the GPU's memory
        return 1
    cores_each = config.actors
    if config.processes:  # its copies of the game keep about one more core busy
        cores_each += 1
    return max(1, cores // cores_each)


def progress_of(folders: list[Path]) -> float:
    """The sum of the seeds' progress, where each counts from 0 to 1."""
    total = 0.0
    for folder in folders:
        with suppress(OSError):  # it has not begun
            total += min(1, float((folder / ".progress").read_text()))
    return total


def train_seeds(
    configs: dict[Path, Config],
    game: Game,
    own_encoder: Callable | None,
    lock: filelock.BaseFileLock,
) -> None:
    import joblib

    for folder, config in configs.items():
        write_config(folder, config)
    folders = [folder for folder, config in configs.items() if not config.finished]
    job = joblib.delayed(train_seed)
    jobs = [job(folder, game, configs[folder], own_encoder, os.getcwd()) for folder in folders]
    config = next(iter(configs.values()))  # any, as they differ only in the seed
    at_once = seeds_at_once(config, joblib.cpu_count())
    run_all = joblib.Parallel(
        at_once, batch_size=1, initializer=tie_to_parent, initargs=[os.getpid()]
    )
    heading = f"Training {config.algo} on {config.env}: {len(folders)} unfinished seeds"
    # joblib runs in a second thread, so that the main thread can draw the bar and hear Ctrl-C.
    with on_signals(raise_exit), futures.ThreadPoolExecutor(1) as thread:
        try:
            pending = thread.submit(run_all, jobs)
            with progress_bar(heading, len(folders)) as bar:
                while not futures.wait([pending], timeout=0.5).done:
                    bar.update(progress_of(folders) - bar.n)
        finally:
            lock.release()  # after Ctrl-C, this tells the jobs to save and stop
    results = pending.result()
    for folder, result in zip(folders, results):
        (folder / ".progress").unlink(missing_ok=True)
        say(f"{folder.name}: {result if isinstance(result, str) else 'Failed.'}")
    for result in results:
        if isinstance(result, BaseException):
            raise result


# == Recordings ===================================================================================
#
# A curve cannot show that the lander hovers, or that Mario is stuck at a pipe. A film can,
# especially if it shows each action's Q-value or probability. We draw with Pillow, because OpenCV
# clashes with pygame on macOS.

FILM_SIDE = 360  # pixels
STRIP_HEIGHT = 90  # of the black strip under the game, whose top third has the labels


class FilmedGame(gym.ObservationWrapper):
    """A game that draws the policy's outputs as bars under its picture. The highest is orange.

    To know the outputs, it shows each observation to the policy, and keeps the action as `chosen`.
    """

    def __init__(self, game: Game, config: Config, policy: Policy) -> None:
        has_screen = "DISPLAY" in os.environ or "WAYLAND_DISPLAY" in os.environ
        if sys.platform == "linux" and not has_screen:
            os.environ.setdefault("SDL_VIDEODRIVER", "offscreen")  # or pygame complains
        super().__init__(prepare(game, config, draws=True))
        self.config = config
        self.policy = policy
        self.lowest = 0.0  # of all the bars so far
        self.highest = 1e-6
        self.font = ImageFont.load_default()
        fps = self.env.metadata.get("render_fps") or 30
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": fps / config.skip}
        self.names = {}  # of the actions
        is_one_choice = isinstance(self.action_space, Discrete)
        if is_one_choice and self.has_wrapper_attr("get_action_meanings"):
            self.names = dict(enumerate(self.get_wrapper_attr("get_action_meanings")()))

    def observation(self, obs: Array) -> Array:
        self.chosen = self.policy(obs)
        return obs

    def game_picture(self) -> Image.Image:
        drawn = self.env.render() if self.render_mode else None
        if drawn is None:
            raise UserError("this game draws no picture. Give it the render mode rgb_array.")
        frame = channels_last(np.asarray(drawn)).squeeze()
        if frame.dtype.kind == "f" and frame.max() <= 1:
            frame = 255 * frame
        picture = Image.fromarray(frame.astype(np.uint8, copy=False))
        if picture.mode != "RGB":
            picture = picture.convert("RGB")
        return ImageOps.contain(picture, (FILM_SIDE, FILM_SIDE), Image.Resampling.BOX)

    def picture(self) -> Image.Image:
        game = self.game_picture()
        picture = Image.new("RGB", (game.width, game.height + STRIP_HEIGHT))
        picture.paste(game)
        pen = ImageDraw.Draw(picture)
        # We draw the first of the policy's outputs: the Q-values, the probabilities or the means.
        first_output = next(iter(self.policy.outputs.values()))
        bars = first_output[0].tolist()
        legal = {i: bar for i, bar in enumerate(bars) if math.isfinite(bar)}
        self.lowest = min(self.lowest, *legal.values())
        self.highest = max(self.highest, *legal.values())
        floor = picture.height - 4
        ceiling = game.height + STRIP_HEIGHT / 3

        def y_of(value: float) -> float:
            return np.interp(value, (self.lowest, self.highest), (floor, ceiling))

        room = picture.width / len(bars)  # the pixels across for each bar
        for i, bar in legal.items():
            upper = y_of(max(bar, 0))  # a bar runs from 0 to its value, which may be negative
            lower = y_of(min(bar, 0))
            colour = "orange" if bar == max(legal.values()) else "slategrey"
            pen.rectangle((room * i, upper, room * (i + 0.8), lower), colour)
            if room > 40:
                letters = int(room / 6.5)  # a letter is about 6.5 pixels wide
                name = self.names.get(i, "")[:letters]
                pen.text((room * i, game.height), f"{name}\n{bar:.3g}", font=self.font)
        return picture

    def render(self) -> Any:
        return np.asarray(self.picture())


def episode_steps(filmed: FilmedGame, seed: int, env: gym.Env | None = None) -> Iterator[dict]:
    """Play one episode. Yields each step's observation, the policy's outputs, action and reward.

    To show it in a window, pass as `env` a wrapper around `filmed`. The game is closed at the end.
    """
    env = env or filmed
    with seeded(seed), env:
        filmed.policy.reset([seed])
        obs, _ = env.reset(seed=seed)
        terminated = truncated = False
        while not (terminated or truncated):
            action = filmed.chosen
            outputs = {
                name: batch[0].cpu().numpy() for name, batch in filmed.policy.outputs.items()
            }
            next_obs, reward, terminated, truncated, _ = env.step(action)
            yield dict(observations=obs, **outputs, actions=action, rewards=reward)
            obs = next_obs


class Film:
    """Keeps about `frames` evenly spaced pictures of an episode that should last `length` steps."""

    def __init__(self, filmed: FilmedGame, frames: int, length: int = 0) -> None:
        self.filmed = filmed
        self.frames = frames
        self.stride = length // frames + 1  # steps from one picture to the next
        self.pictures: list[Image.Image] = []

    def shoot(self, step: int) -> None:
        if step % self.stride == 0:
            picture = self.filmed.picture()
            self.pictures.append(picture.quantize(method=Image.Quantize.FASTOCTREE))  # 256 colours
        if len(self.pictures) > 2 * self.frames:  # a longer episode than we thought
            del self.pictures[1::2]  # every other one
            self.stride *= 2

    def save(self, path: Path) -> None:
        first, *rest = self.pictures
        milliseconds = 1000 * self.stride / self.filmed.metadata["render_fps"]
        pause = int(np.clip(milliseconds, 20, 250))  # so a long episode is sped up
        options = dict(save_all=True, append_images=rest, duration=pause, loop=0)
        write(path, lambda file: first.save(file, path.suffix.lstrip("."), **options))


MOST_KEPT_BYTES = 400e6  # once best_episode.npz is this large, we add only actions and rewards


def keep_episode(folder: Path, filmed: FilmedGame, episode: Episode, deadline: float) -> None:
    """Play an episode again from its seed, into best.gif and best_episode.npz."""
    is_quick = is_small(filmed.config) and not filmed.config.slow
    frames = 64 if is_quick else 800  # where training takes seconds, drawing must be quick too
    film = Film(filmed, frames, episode.length) if filmed.render_mode else None
    columns: dict = {}
    size = 0
    for step, row in enumerate(episode_steps(filmed, episode.seed)):
        size += sum(np.asarray(value).nbytes for value in row.values())
        names = list(row) if size < MOST_KEPT_BYTES else ["actions", "rewards"]
        for name in names:
            columns.setdefault(name, []).append(row[name])
        try:
            if film:
                film.shoot(step)
        except Exception as error:  # a failed film must not spoil a finished run
            warn(f"No recording: {error}")
            film = None
        if time.time() > deadline:
            warn("Time is up, so only the start of an episode is recorded. See watch --record.")
            break
    with unless_in_use():
        write(folder / "best_episode.npz", partial(np.savez_compressed, **columns))
    if film:
        with unless_in_use():
            film.save(folder / "best.gif")


def show(filmed: FilmedGame, seed: int) -> None:
    """Play an episode in a window. Closing it is like Ctrl-C."""
    import pygame

    if os.getenv("SDL_VIDEODRIVER") == "offscreen":
        raise UserError("there is no screen for a window. Use watch RUN --record FILE.gif.")
    # A desktop game may be on the user's screen already. A second window would take the keyboard.
    is_in_sight = filmed.config.real_time and filmed.config.one_instance
    window = None if is_in_sight else wrappers.HumanRendering(filmed)
    for _ in episode_steps(filmed, seed, window):
        if window and pygame.event.get(pygame.QUIT):
            raise KeyboardInterrupt


def show_in_notebook(path: Path) -> None:
    if "ipykernel" not in sys.modules:
        return
    from IPython import display

    if path.suffix in (".png", ".gif"):
        display.display(display.Image(path))
    elif path.suffix == ".webp":  # which Colab's IPython does not take for an image
        data = base64.b64encode(path.read_bytes()).decode()
        display.display(display.HTML(f'<img src="data:image/webp;base64,{data}">'))


def record(
    run: str | Path,
    path: str | Path | None = None,
    *,
    env: Game | None = None,
    network: Callable | None = None,
    seed: int = 0,
    env_args: dict | None = None,
) -> float:
    """Film an episode of a run's best policy into a .gif or .webp, and return its score.

    With no path, the episode is shown in a window.
    """
    path = Path(path).expanduser() if path else None
    if path and path.suffix not in (".gif", ".webp"):
        raise UserError(f"cannot record into {path}. End its name in .gif or .webp.")
    policy = load(run, network=network)
    game, config = game_of(policy.config, env, env_args)
    filmed = FilmedGame(game, config, policy)
    seed = abs(seed)  # Gymnasium takes no negative one
    if path:
        film = Film(filmed, frames=500)
        for step, _ in enumerate(episode_steps(filmed, seed)):
            film.shoot(step)
        film.save(path)
        show_in_notebook(path)
    else:
        show(filmed, seed)
    return episode_so_far(filmed).score


# == Experiments ==================================================================================
#
# One run says little, so charts and tables are about *experiments*: several runs that differ in
# nothing but the seed. It is easy to average runs that should not be, such as those from before and
# after a change of --lr. So we group runs by their *traits*: the label, game, settings and code. If
# two experiments have the same name, we add the traits in which they differ, as in "dqn lr=0.01".


Names = str | Path | Sequence[str | Path]  # of runs, of folders of runs, or patterns


class Experiment(NamedTuple):
    label: str
    env: str
    runs: list[Path]


def runs_in(name: str) -> list[Path]:
    """The runs in a folder, or those that match a pattern, since Windows does not expand runs/*."""
    # We try the name as it is first. Only if there is no such path do we take it for a pattern.
    matches = glob.glob(glob.escape(name)) or glob.glob(name)
    paths = [Path(match) for match in matches]
    runs = {path for path in paths if path.suffix == ".pt"}
    for path in paths:
        runs |= {file.parent for file in [*path.rglob("metrics.csv"), *path.rglob("best.pt")]}
    # A Linux shell expands runs/* itself, so we may be given a file such as runs/plot.png. We skip
    # it.
    is_stray_file = any(path.is_file() for path in paths)
    if not (runs or is_stray_file):
        raise UserError(f"there is no run in {name}. Name the folder of one that has started.")
    return sorted(runs)


def find_runs(names: Names) -> list[Path]:
    names = [names] if isinstance(names, str | Path) else list(names)
    found = [run for name in names for run in runs_in(os.path.expanduser(name))]
    if not found:
        raise UserError(f"{', '.join(map(str, names))} is no run. Name the folder of one.")
    return found


def traits_of(run: Path) -> dict:
    """The seed, and all that sets an experiment apart."""
    if not (run / "metrics.csv").exists():  # a snapshot, or somebody's best.pt
        return {"name": run.as_posix(), "env": read_checkpoint(run)["config"].env}
    path = run / "config.json"
    with blamed_on(path):
        stored = json.loads(path.read_bytes()) if path.exists() else {}
    # A config with no format comes from an extracted script. We name that experiment after the
    # run's parent folder.
    if "format" not in stored:
        return {"name": run.parent.as_posix(), "env": ""} | stored
    config = read_config(run)
    traits = {"name": config.label or config.algo, "env": config.env, "algo": config.algo}
    names = {*FLAGS, "code"} - {"device", "log", "render", "snapshot_every"}
    return traits | config.model_dump(include=names)


def label_of(traits: dict, all_traits: list[dict]) -> str:
    """An experiment's name, plus just enough traits to tell it from others of that name."""
    label = traits["name"]
    # The experiments that a reader could still confuse with this one, given the label so far:
    lookalikes = [other for other in all_traits if other["name"] == label]
    for key, value in traits.items():
        remaining = [other for other in lookalikes if other.get(key) == value]
        if len(remaining) < len(lookalikes):  # naming this trait rules some of them out
            label += f" {key}={value}"
            lookalikes = remaining
    return label


def experiments_of(names: Names) -> list[Experiment]:
    all_traits: list[dict] = []  # for each experiment, its traits
    all_runs: list[dict] = []  # for each experiment, its runs by seed
    for run in find_runs(names):
        traits = traits_of(run)
        seed = traits.pop("seed", run)  # a lone .pt file has no seed here, so its path stands in
        if traits not in all_traits:
            all_traits.append(traits)
            all_runs.append({})
        runs = all_runs[all_traits.index(traits)]
        if seed not in runs:
            runs[seed] = run
        elif runs[seed] != run:
            warn(f"{run} repeats the seed of {runs[seed]}, so it is left out.")
    return [
        Experiment(label_of(traits, all_traits), traits["env"], list(runs.values()))
        for traits, runs in zip(all_traits, all_runs)
    ]


def read_table(path: Path, rows: int | None = None) -> DataFrame:
    """A CSV file of numbers, also as a spreadsheet saves it."""
    import pandas as pd

    if not path.exists():
        raise UserError(f"{path.parent} has no {path.name}. Name the folder of a run that has one.")
    with blamed_on(path), open(path, encoding="utf-8-sig") as file:
        separator = csv.Sniffer().sniff(file.readline(), ",;\t").delimiter
        return pd.read_csv(path, sep=separator, dtype=float, skipinitialspace=True, nrows=rows)


def read_curves(run: Path, x: str = "step") -> DataFrame:
    """A table with one row for each x, in order."""
    path = run / ("episodes.csv" if x == "episode" else "metrics.csv")
    table = read_table(path)
    with blamed_on(path):
        return table.groupby(x).last()  # a script writes several rows for one step


# == Charts =======================================================================================
#
# Every run draws its own curves.png, with a panel for each of its numbers. `plot` is for a report:
# it draws several experiments, each as the mean of its seeds with a band for the standard error.
# Where two bands overlap, the difference between their curves may well be chance.

X_LABELS = {"step": "environment steps", "episode": "training episodes", "seconds": "seconds"}


def title_of(column: str) -> str:
    """What a column measures. Columns with the same title can share an axis."""
    if column in ("value", "predicted_return", "real_return"):
        return "discounted return"
    title = column.removeprefix("eval_").replace("_", " ")
    return re.sub("^score", "episode return", title)  # as papers and homework call the score


def marker_for(points: int) -> str:
    return "." if points < 30 else ""  # a lone point would draw no line


@contextmanager
def chart(path: Path, title: str, count: int, across: int, x: str = "step") -> Iterator[list[Axes]]:
    """`count` panels to draw on, which are then saved."""
    from matplotlib.figure import Figure

    down = math.ceil(count / across)
    figure = Figure((2 + 4 * across, 1.5 + 3 * down))  # inches
    kind = path.suffix.lstrip(".")
    if kind not in figure.canvas.get_supported_filetypes():
        raise UserError(f"cannot draw into {path}. End its name in .png, .svg or .pdf.")
    figure.suptitle(title, parse_math=False)  # or a $ in the user's text would start a formula
    figure.subplots_adjust(left=0.06, right=0.98, hspace=0.4)
    yield [figure.add_subplot(down, across, i + 1, xlabel=X_LABELS[x]) for i in range(count)]
    write(path, partial(figure.savefig, format=kind))


def draw_curves(path: Path, config: Config, rows: list[dict]) -> None:
    """Draw one run's curves.png, from the rows of its metrics.csv."""
    columns = [name for name in columns_of(rows) if name not in ("step", "seconds", "eval_std")]
    titles = without_repeats([title_of(column) for column in columns])
    heading = f"{config.label or config.algo} on {config.env}, seed {config.seed}"
    with chart(path, heading, len(titles), across=math.ceil(len(titles) / 2)) as panels:
        if config.random_score is not None:
            panels[0].axhline(config.random_score, color="grey", ls=":", label="random play")
        for name in columns:
            steps = [row["step"] for row in rows if name in row]
            values = [row[name] for row in rows if name in row]
            panel = panels[titles.index(title_of(name))]
            panel.plot(steps, values, marker=marker_for(len(steps)), label=name)
        for panel, title in zip(panels, titles):
            panel.set_title(title, y=1)
            panel.locator_params(nbins=4)  # ticks are what takes the time to draw
            if len(panel.lines) > 1:
                panel.legend()


def heading_of(column: str, x: str, smooth: int) -> str:
    if x == "episode":
        return f"training: mean of the last {smooth} episodes" if smooth > 1 else "training"
    meanings = {"score": "training: mean of the last 20 episodes", "eval_score": "evaluation"}
    heading = meanings.get(column, column)
    return f"{heading}, smoothed over {smooth} points" if smooth > 1 else heading


def smoothed(table: DataFrame, column: str, smooth: int) -> Series:
    """Each point is the mean of itself and those just before. A missing column has no points."""
    table = table.reindex(columns=[column])  # which adds the column, empty, if it is missing
    values = table[column].dropna()
    return values.rolling(smooth, min_periods=1).mean()


def draw_experiment(panel: Axes, tables: list, column: str, smooth: int, colour: str) -> str:
    """The mean of its seeds' tables, with a band. Returns what the band means, if there is one."""
    import pandas as pd

    curves = pd.concat([smoothed(table, column, smooth) for table in tables], axis=1)
    # Seeds have their rows at different steps, so we fill each one's gaps with straight lines.
    # "index" spaces the points by their steps, and "inside" fills nothing beyond a curve's ends.
    curves = curves.sort_index().interpolate("index", limit_area="inside")
    curves = curves.dropna()  # this leaves only the steps that every seed has reached
    mean = curves.mean(axis=1)
    panel.plot(mean, colour, marker=marker_for(len(mean)))
    if len(tables) > 1:
        band = curves.sem(axis=1)
        meaning = "Band: ± standard error over the seeds"
    elif column == "eval_score" and "eval_std" in tables[0]:
        band = smoothed(tables[0], "eval_std", smooth).reindex(mean.index)
        meaning = "Band of a lone seed: ± standard deviation of its evaluation episodes"
    else:
        return ""
    panel.fill_between(mean.index, mean - band, mean + band, facecolor=colour, alpha=0.2)
    return meaning


def columns_to_plot(asked: str | Sequence[str], tables: list) -> list[str]:
    # The columns that have at least one value, in any table:
    recorded = {name for table in tables for name in table.columns if table[name].notna().any()}
    if not recorded:
        raise UserError("these runs have recorded nothing yet.")
    columns = [asked] if isinstance(asked, str) else list(asked)
    columns = columns or [name for name in ("score", "eval_score") if name in recorded]
    if not (columns and recorded.issuperset(columns)):
        raise UserError(f"choose --columns among {', '.join(sorted(recorded))}.")
    return columns


def legend_of(experiment: Experiment) -> str:
    count = len(experiment.runs)
    label = experiment.label.replace("$", r"\$")  # which would start a formula
    return f"{label} ({count} {'seed' if count == 1 else 'seeds'})"


def plot(
    runs: Names,
    path: str | Path = "plot.png",
    columns: str | Sequence[str] = (),
    smooth: int = 1,
    x: str = "step",
) -> None:
    """Draw runs on one chart, with the seeds of each experiment as a mean and its standard error.

    A curve goes as far as all its seeds ran.

    `runs` are folders of runs, or patterns. `x` is "step", "seconds" or "episode". `columns` are
    those of metrics.csv, or of episodes.csv if x is "episode". By default they are the scores.
    `smooth` averages each seed's curve over this many points.
    """
    if x not in X_LABELS:
        raise UserError(f"--x is one of {', '.join(X_LABELS)}.")
    if smooth < 1:
        raise UserError("--smooth must be 1 or more.")
    path = Path(path).expanduser()
    experiments = experiments_of(runs)
    tables = [[read_curves(run, x) for run in experiment.runs] for experiment in experiments]
    columns = columns_to_plot(columns, list(itertools.chain(*tables)))
    games = ", ".join(without_repeats([experiment.env for experiment in experiments]))
    with chart(path, games, len(columns), len(columns), x) as panels:
        meanings = set()  # of the bands
        for panel, column in zip(panels, columns):
            panel.set_title(heading_of(column, x, smooth), parse_math=False)
            panel.set_ylabel(title_of(column), parse_math=False)
            panel.grid(alpha=0.3)
            if title_of(column) == title_of(columns[0]) and panel is not panels[0]:
                panel.sharey(panels[0])  # so that they can be compared
            for i, seeds in enumerate(tables):
                meanings.add(draw_experiment(panel, seeds, column, smooth, colour=f"C{i}"))
        figure = panels[0].figure
        figure.set(layout_engine="constrained", dpi=150, figheight=4.5 + len(experiments) / 4)
        labels = [legend_of(experiment) for experiment in experiments]
        caption = "\n".join(sorted(meanings - {""}))
        figure.legend(panels[0].lines, labels, loc="outside lower center", title=caption)
    show_in_notebook(path)


# == Tables =======================================================================================
#
# A run's best policy was picked from many, so its score may hide that the agent later collapsed.
# `eval` therefore plays the best and the last policy of each run, on fresh episodes. For several
# runs, it gives a row to each experiment.


def fresh_episodes(
    run: Path,
    episodes: int | None = None,
    env: Game | None = None,
    network: Callable | None = None,
    seed: int = 0,
    env_args: dict | None = None,
) -> list[Episode]:
    if episodes is not None and episodes < 1:
        raise UserError("--episodes must be 1 or more.")
    policy = load(run, network=network)
    game, config = game_of(policy.config, env, env_args)
    contestant = Contestant(policy, episodes=[])
    threads = torch_threads(thread_count(config))
    with seeded(seed, FOR_EVALUATION), threads, closing(Evaluator(game, config)) as evaluator:
        evaluator.add_episodes(contestant, episodes or evaluator.counts.command)
    return contestant.episodes


def last_is_best(run: Path) -> bool:
    """Whether last.pt and best.pt have the same weights. If so, we need to play only one."""
    if not (run / "last.pt").is_file():
        return False
    best = read_checkpoint(run)["weights"]
    last = read_checkpoint(run / "last.pt")["weights"]
    return all(map(torch.equal, best.values(), last.values()))


def score_seed(run: Path, options: dict) -> dict:
    """One run's scores, and some facts about it."""

    def score_of(path: Path) -> float | None:
        return means_of(fresh_episodes(path, **options))["score"] if path.exists() else None

    config = read_checkpoint(run)["config"]
    # The goal is --stop-at, or else the game's threshold. --stop-at inf only means "train on".
    goal = config.goal if config.stop_at in (None, math.inf) else config.stop_at
    row = dict(run=run.as_posix(), seed=config.seed, goal=goal, steps=None, steps_to_goal=None)
    row["best"] = score_of(run)
    has_one_policy = run.is_file() or last_is_best(run)  # `run` may be a single .pt file
    row["last"] = row["best"] if has_one_policy else score_of(run / "last.pt")
    if (run / "metrics.csv").exists():
        curves = read_curves(run)  # its index is the step
        row["steps"] = max(map(int, curves.index), default=None)
        if goal is not None and "eval_score" in curves:
            at_goal = curves[curves["eval_score"] >= goal]
            row["steps_to_goal"] = min(map(int, at_goal.index), default=None)
    return row


def score_experiment(experiment: Experiment, options: dict) -> dict:
    """One experiment's scores, which `eval --json` calls a "group". Most values are lists, with an
    entry for each seed."""
    rows = [score_seed(run, options) for run in experiment.runs]
    group = {name: [row[name] for row in rows] for name in rows[0]}
    group["runs"] = group.pop("run")
    group["seeds"] = group.pop("seed")
    game = name_of(options.get("env") or experiment.env)
    return group | dict(label=experiment.label, env=game, goal=rows[0]["goal"])


def summary_of(episodes: list[Episode]) -> dict:
    """What `eval --json` prints for one policy."""
    scores = [episode.score for episode in episodes]
    result: dict = means_of(episodes)
    result["mean"] = result.pop("score")
    result |= dict(std=np.std(scores).item(), returns=scores)
    result["lengths"] = [episode.length for episode in episodes]
    result["cut"] = sum(episode.cut for episode in episodes)
    # For Mario's flags and a desktop game's failures, we turn the mean back into a count.
    for name in "completed", "mishaps":
        if name in result:
            result[name] = round(result[name] * len(episodes))
    if "game_score" in result:
        result["game_scores"] = [episode.details["game_score"] for episode in episodes]
    return result


def is_one_run(name: object) -> bool:
    path = Path(str(name)).expanduser()
    return os.path.isfile(path) or os.path.isfile(path / "best.pt")


def evaluate_run(run: Names, **options: Any) -> dict:
    """Score a run's best policy on fresh episodes, and return what `eval --json` prints.

    For a list, a folder of runs or a pattern, that is {"groups": [...]}: the last and the best
    policies of each experiment, sorted by score. The options are `episodes`, `seed`, and
    the `env`, `env_args` and `network` of `train`.
    """
    if is_one_run(run):
        return summary_of(fresh_episodes(Path(str(run)), **options))

    def mean_score(group: dict) -> float:
        """We sort by the last policies, or by the best ones if some run has no last.pt."""
        return np.mean(group["best"] if None in group["last"] else group["last"])

    groups = [score_experiment(experiment, options) for experiment in experiments_of(run)]
    return {"groups": sorted(groups, key=mean_score, reverse=True)}


def text_cell(text: str) -> str:
    """On one line, and with a backslash before each character that Markdown would obey."""
    one_line = " ".join(text.split())
    return "".join("\\" + letter if letter in "\\`*_<>[]|&~$" else letter for letter in one_line)


def numbers_cell(values: list) -> str:
    """The mean ± its standard error, of the seeds that have a value."""
    known = [value for value in values if value is not None]
    figures = [statistics.fmean(known)] if known else []
    if len(known) > 1:
        figures.append(statistics.stdev(known) / len(known) ** 0.5)
    text = " ± ".join(f"{x:,.0f}" if abs(x) >= 1000 else f"{x:.4g}" for x in figures) or "-"
    return text if len(known) == len(values) else f"{text} ({len(known)} of {len(values)})"


def table_of(groups: list[dict]) -> str:
    """In Markdown."""
    from tabulate import tabulate

    rows = [
        {
            "experiment": text_cell(group["label"]),
            "game": text_cell(group["env"]),
            "seeds": len(group["seeds"]),
            "steps": numbers_cell(group["steps"]),
            "last policy": numbers_cell(group["last"]),
            "best policy": numbers_cell(group["best"]),
            "steps to the goal": numbers_cell(group["steps_to_goal"]),
        }
        for group in groups
    ]
    table = tabulate(rows, headers="keys", tablefmt="pipe", disable_numparse=True)
    note = "Scores are of fresh episodes. Each is a mean ± standard error over the seeds."
    note += "\nThe steps to the goal are those of the first evaluation whose mean reached it."
    return f"{table}\n\n{note}"


# ###################################### PART V. THE DESKTOP ######################################
#
# One more kind of game: any program with a window, seen by screen capture and played by key
# presses. The parts above know it only as a *real-time* game, by its rows of KINDS and PRESETS. Its
# heart is the chapter "A program as an environment". The three before that make its tools, and
# those after it make it safe to leave alone.

import ctypes.wintypes
import tomllib

from pydantic import AfterValidator, PositiveFloat

# == Reading a score ==============================================================================
#
# A game on the desktop has no `step` that returns a reward. All that we have is the number on its
# screen. Reading any text is hard, but one game draws ten digits in one colour, always alike. So we
# cut them out of a few pictures whose text we are told, and look for those shapes in the others.
# That is *template matching*.


def cut_apart(ink: Array, count: int) -> list[slice]:
    """The columns of each of `count` characters: of about equal width, cut through little ink."""
    amounts = ink.sum(0)
    inked = np.flatnonzero(amounts > 0.3)
    edges = np.append(inked, inked[-1] + 1)  # the places where a cut may be
    crossed = np.append(np.minimum(amounts[inked], amounts[inked - 1]), 0) / amounts[inked].mean()
    widths = (edges - edges[:, None]) * count / np.ptp(edges)  # (from, to); 1 is the mean width
    costs = np.where(widths > 0, (widths - 1) ** 2 + 2 * crossed, np.inf)
    cheapest = [costs[0]]  # for 1, 2, ... characters: the least cost of ending at each edge
    while len(cheapest) < count:
        cheapest.append((cheapest[-1][:, None] + costs).min(0))
    cuts = [len(inked)]
    for before in reversed(cheapest[:-1]):
        cuts.insert(0, (before + costs[:, cuts[0]]).argmin())
    return [slice(inked[a], inked[b - 1] + 1) for a, b in itertools.pairwise([0, *cuts])]


class ScoreReader:
    """Learns the shapes that one colour makes in the examples, and reads other scores by them."""

    def __init__(self, examples: list, colour: Array, reach: float) -> None:
        self.colour = colour
        self.reach = reach  # how far a shade may be from that colour
        found = {}  # a character may be drawn in several ways, and each is kept once
        for text, picture in examples:
            ink = self.ink(picture)
            for character, span in zip(text, cut_apart(ink, len(text))):
                found[ink[:, span].tobytes()] = character, ink[:, span]
        self.characters, self.shapes = zip(*found.values())
        self.widths = np.array([shape.shape[1] for shape in self.shapes])
        self.masses = [(shape**2).sum() for shape in self.shapes]
        self.missing = sorted(set("0123456789") - set(self.characters))

    def ink(self, picture: Array) -> Array:
        """1 where the picture has the digits' colour, and 0 where it has any other."""
        distance = np.linalg.norm(picture - self.colour, axis=2)
        return np.clip(2 - 2 * distance / self.reach, 0, 1, dtype=np.float32)

    def lay_out(self, ink: Array) -> list[tuple[int, slice]]:
        """The row of shapes that is most like the ink: each shape's number, and its columns.

        This is dynamic programming, as Q-learning is: the best row up to a column is the best row
        up to an earlier one, and one more shape. So digits may have any width, and may touch.
        """
        import cv2

        gains = np.full((ink.shape[1] + 1, len(self.shapes)), -np.inf)  # of a shape that ends there
        for i, shape in enumerate(self.shapes):  # how much it lowers the squared error
            overlap = cv2.matchTemplate(ink, shape, cv2.TM_CCORR)
            gains[self.widths[i] :, i] = 2 * overlap - self.masses[i]
        best = np.zeros(len(gains))
        rows: list[list] = [[]]
        strides = self.widths - self.widths // 6  # slanted neighbours share a few columns
        for x in range(1, len(gains)):
            totals = best[np.maximum(x - strides, 0)] + gains[x]
            i = totals.argmax()
            rows.append(rows[-1])
            if totals[i] > best[x]:
                best[x:] = totals[i]
                rows[x] = rows[x - strides[i]] + [(i, slice(x - self.widths[i], x))]
        return rows[-1]

    def text(self, picture: Array) -> str:
        """What the picture says. Nothing, if it is blank, smudged or covered."""
        ink = self.ink(picture)
        row = self.lay_out(ink)
        drawn = np.zeros_like(ink)
        for i, span in row:
            drawn[:, span] = np.maximum(drawn[:, span], self.shapes[i])
        errors = ((ink - drawn) ** 2).sum(0) / np.mean(self.masses)  # of each column
        slack = 0.06 if self.missing else 0.4  # or an unknown 8 would pass for a smudged 6
        worst = np.convolve(errors, np.ones(self.widths.max())).max()  # over a digit's width
        return "".join(self.characters[i] for i, _ in row) if worst < slack else ""

    def read(self, picture: Array) -> int | None:
        with suppress(ValueError):
            return int(re.sub(r"[^\d-]", "", self.text(picture)))
        return None


def learn_digits(examples: list) -> ScoreReader:
    """From texts and their pictures. The digits' colour is in each, but seldom on its rim."""
    pictures = np.array([picture for _, picture in examples], np.float32)
    rounded = pictures.reshape(-1, 3) // 8 * 8 + 4  # so that near shades count as one colour
    colours, counts = np.unique(rounded, axis=0, return_counts=True)
    for colour in colours[np.argsort(-counts)][:200]:  # the commonest first
        distance = np.linalg.norm(pictures - colour, axis=3)  # (examples, height, width)
        rim = distance[:, [0, -1]]
        if all((distance < 40).mean((1, 2)) > 2 * (rim < 40).mean((1, 2))):
            with suppress(IndexError, ValueError):  # it has too few marks for the text
                reader = ScoreReader(examples, colour, np.clip(0.6 * np.median(rim), 20, 100))
                height = sum(reader.ink(pictures[0]).max(1) > 0.5)
                is_right = all(reader.text(picture) == text for text, picture in examples)
                if is_right and reader.widths.max() < 1.7 * height:
                    return reader
    raise UserError(
        "the score does not look like what was typed for it. Give all that is in its box, leading "
        "zeros too, and leave a small margin around it."
    )


# == Profiles =====================================================================================
#
# Where is the score? Which keys count, and how does game over look? That differs for every desktop
# game, so it is data and not code: a *profile*, the TOML file that `calibrate` writes. Its entries
# are the fields of `Profile`, and pydantic checks each as it is read.


def as_png(picture: Array) -> bytes:
    Image.fromarray(picture).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def from_png(text: str) -> Array:
    return np.array(Image.open(io.BytesIO(base64.b64decode(text)), formats=["PNG"]).convert("RGB"))


KEY_NAMES = (
    "left right up down space enter tab esc backspace delete home end page_up page_down "
    "shift ctrl alt shift_r ctrl_r alt_r"
)


def key_name(text: str) -> str:
    name = text.lower()
    if not (re.fullmatch("[!-~]|f[1-9]|f1[0-2]", name) or name in KEY_NAMES.split()):
        raise ValueError(f"{text} is no key. Use a character, f1 to f12, or one of: {KEY_NAMES}")
    return name


Key = Annotated[str, AfterValidator(key_name)]
Side = Annotated[int, Field(ge=4)]
Region = tuple[int, int, Side, Side]  # left, top, width and height, in pixels of the screen
Picture = Annotated[Any, BeforeValidator(from_png)]  # a PNG file, in base 64


class Example(NamedTuple):
    reads: Annotated[str, BeforeValidator(lambda text: text.replace(" ", ""))]
    picture: Picture


class Sign(NamedTuple):
    at: Region
    picture: Picture


class Profile(BaseModel, extra="forbid", defer_build=True):
    field: Region = 0, 0, 0, 0  # the playing field: all that the agent sees
    score: Region = 0, 0, 0, 0
    keys: list[list[Key]] = []  # groups such as [["left", "right"], ["z"]]: one of each is held
    digits: list[Example] = []  # pictures of the score, each with what it reads
    game_over: list[Sign] = []  # places and their pictures; any one of them ends an episode
    restart: list[Key] = []  # the keys that start a new game, tapped while game over shows
    start: list[Key] = []  # the keys from the title menu into a game, if not those of restart
    pause: Key | Literal[""] = ""  # the key that pauses the game while the agent is busy
    stop: Key = "esc"  # the key with which you stop the agent
    launch: list[str] = []  # on Linux: the words of the command that starts it, in this folder
    window: tuple[int, int] = 0, 0  # where the window's corner was; a launched copy is put there
    player: list[tuple[int, int, int]] = []  # the red, green and blue of colours that only it has
    anchor: tuple[float, float] = 0.5, 0.5  # where the view keeps the player, across and down
    rate: PositiveFloat = 10  # steps a second
    countdown: float = 3  # seconds before the first key on your own screen
    patience: float = 15  # seconds of a still or unknown screen that count as trouble
    max_rise: float = 100  # a larger rise of the score is a misread, until it is read three times
    max_fall: float = 30  # so is a larger fall, and then it shows that a new game has begun

    def game_keys(self) -> list[str]:
        """All that we may press."""
        return [*itertools.chain(*self.keys), *self.restart, *self.start, self.pause]


def parsed_profile(text: str) -> Profile:
    """Of a TOML text, which may still lack entries."""
    try:
        return Profile(**tomllib.loads(text))
    except ValidationError as error:
        slip = error.errors()[0]
        raise UserError(f"{slip['loc'][0]}: {slip['msg']}.") from None


def checked_profile(text: str) -> Profile:
    """Its entries must also agree with each other."""
    profile = parsed_profile(text)
    if profile.stop in profile.game_keys():
        raise UserError(f'the game needs the stop key, {profile.stop}. Add stop = "f12".')
    if profile.digits:
        learn_digits(profile.digits)  # which refuses an example that is not what it says
    return profile


# == Screen and keyboard ==========================================================================
#
# A program with no API can still be seen, and can still hear keys. The library mss takes
# screenshots, and pynput presses keys as if a hand did.

CONNECTING = threading.Lock()


class Screen:
    """The user's own screen and keyboard, or those of the X11 display with this name."""

    def __init__(self, display: str = "") -> None:
        from unittest.mock import patch

        import mss

        if not display and os.getenv("XDG_SESSION_TYPE") == "wayland":
            raise UserError("Wayland lets no program see the screen. Use X11, or a launch command.")
        # The libraries find their display through this variable, which all threads share.
        variables = {"DISPLAY": display} if display else {}
        with CONNECTING, patch.dict(os.environ, variables), blamed_on("the screen"):
            self.camera = mss.MSS()  # first, as it makes Windows count in real pixels
            from pynput import keyboard

            self.library = keyboard
            self.keyboard = keyboard.Controller()
        self.x11: Any = vars(self.keyboard).get("_display")  # on Linux, its line to the X11 server
        self.down: set[str] = set()

    def grab(self, *regions: Region) -> list[Array]:
        """An RGB picture of each region, all from one instant."""
        import cv2

        left = min(x for x, _, _, _ in regions)
        top = min(y for _, y, _, _ in regions)
        right = max(x + w for x, _, w, _ in regions)
        bottom = max(y + h for _, y, _, h in regions)
        shot = np.asarray(self.camera.grab((left, top, right, bottom)))
        shot = cv2.cvtColor(shot, cv2.COLOR_BGRA2RGB)
        # A high-DPI screen gives more pixels than we asked for.
        self.shot = cv2.resize(shot, (right - left, bottom - top), interpolation=cv2.INTER_AREA)
        return [self.shot[y - top :, x - left :][:h, :w] for x, y, w, h in regions]

    def key(self, name: str) -> object:
        if len(name) > 1:
            return self.library.Key[name]
        # On Linux a key that is named by its letter is sent in a way that many games ignore.
        return self.library.KeyCode.from_vk(ord(name)) if self.x11 else name

    def hold(self, *names: str) -> None:
        """From now on these keys are down, and no others."""
        for name in self.down - set(names):
            self.keyboard.release(self.key(name))
            self.down.remove(name)
        for name in set(names) - self.down:
            self.down.add(name)  # first, so that an interrupt cannot make us forget it
            self.keyboard.press(self.key(name))

    def tap(self, name: str) -> None:
        two_frames = 0.035  # seconds; some games look at the keys only once in each frame
        self.hold(name)
        time.sleep(two_frames)
        self.hold()
        time.sleep(two_frames)

    def close(self) -> None:
        with suppress(Exception):  # if the display has gone, so have its keys
            self.hold()
            self.camera.close()
        with suppress(Exception):  # on X11, pynput would close this too late, and complain
            vars(self.keyboard).pop("_display").close()


# == A program as an environment ==================================================================
#
# Every environment so far was written to be one. Most games were not, but what an environment owes
# its agent can all be had from outside:
#
#     observation    a small picture of the playing field
#     action         the keys to hold down
#     reward         the change in the score on the screen
#     terminated     the screen shows "game over"
#     reset          tap the keys that start a new game
#
# One thing is new: this world does not wait while the agent thinks. If steps took now 50 ms and now
# 500, one action in one state would have quite different results, and the Markov property would be
# lost. So steps keep to a steady *beat*, and we count those that miss it.

VIEW = 96  # the side of the picture that a desktop game gives, before it is shrunk further


def shows(place: Array, sign: Sign) -> bool:
    """Whether the place differs from the sign by little, beside the contrast within the sign."""
    difference = np.mean((place.astype(float) - sign.picture) ** 2)
    contrast = sign.picture.var(axis=(0, 1)).mean()
    return difference < 0.6 * contrast


def taps(keys: list[str], gap: float = 1) -> list[list[str]]:
    """The keys to hold at each beat, so as to press these in turn, each after a gap of beats."""
    beats: list[list[str]] = []
    for key in keys:
        beats += [[]] * math.ceil(gap) + [[key]]
    return beats


class ScreenGame(gym.Env):
    """The game of a profile, open on the screen. This is the idea alone: play with DesktopGame.

    An action has a part for each group of keys: 0 for none of them, or n for the nth.
    """

    profile: Profile
    is_open = False
    beat = 0
    digits = NOTHING  # the latest picture of the score

    def __init__(self, profile_path: str | Path, render_mode: str | None = None) -> None:
        self.path = Path(profile_path).expanduser().absolute()
        with blamed_on(profile_path):
            self.profile = profile = checked_profile(self.path.read_text("utf-8-sig"))
            if not ("field" in profile.model_fields_set and profile.keys and profile.digits):
                raise UserError(f"it is unfinished. Go on with: rlgames calibrate {profile_path}")
            self.reader = learn_digits(profile.digits)
        self.regions = [profile.field, profile.score, *(sign.at for sign in profile.game_over)]
        self.from_menu = taps(profile.start or profile.restart, profile.rate / 2)  # menus are slow
        self.observation_space = Box(0, 255, (VIEW, VIEW, 3), np.uint8)
        self.action_space = MultiDiscrete([len(group) + 1 for group in profile.keys])
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": profile.rate}
        self.render_mode = render_mode
        self.stack = ExitStack()  # all that `close` has to undo
        self.stopped = threading.Event()
        self.late: list[bool] = []  # for each beat of the episode
        # Parallel environments step together, so all would wait for one that restarts. In a process
        # of its own, a game therefore leaves that to the first steps of its next episode.
        self.hurry = multiprocessing.parent_process() is not None

    def open(self, display: str = "") -> None:
        self.screen = self.stack.enter_context(closing(Screen(display)))
        self.is_open = True
        with blamed_on(f"{self.regions}, which must be on the screen and fit their pictures"):
            self.capture()

    def capture(self) -> None:
        self.field, digits, *places = self.screen.grab(*self.regions)
        if not np.array_equal(digits, self.digits):  # reading is the slow part
            self.digits = digits
            self.reading = self.reader.read(digits)
        self.over = any(map(shows, places, self.profile.game_over))
        self.playing = self.reading is not None and not self.over

    def tick(self, held: list[str]) -> None:
        """Press keys, wait for the next beat, and capture the screen."""
        rate = self.profile.rate
        # All copies share the beat. One that is nearly here would not show what the keys did.
        beat = int(time.perf_counter() * rate + 0.2) + 1
        self.late.append(beat > self.beat + 1)
        self.beat = beat
        self.screen.hold(*held)
        self.stopped.wait(beat / rate - time.perf_counter())  # a sleep that the user can cut short
        self.capture()

    def keys_to_restart(self, first: list[str]) -> Iterator[list[str]]:
        """The keys to hold at each beat, from the taps of `first` until a new game has begun."""
        yield from taps(first)
        unknown = 0  # beats of a screen that is neither play nor game over
        while not self.playing:
            if self.over:
                yield from taps(self.profile.restart) or [[]]
            elif unknown < 1.5 * self.profile.rate:
                unknown += 1
                yield []
            else:  # it stays, so we take it for the title menu
                unknown = 0
                yield from self.from_menu

    def begin(self) -> None:
        self.place: Array | None = None  # the player's, as shares of the field's width and height
        self.first = self.score = 0 if self.over else self.reading or 0
        self.doubts = 0  # unlikely readings in a row

    def reset(self, **options: Any) -> tuple:
        super().reset(**options)
        self.restarting = self.keys_to_restart(self.profile.restart if self.is_open else [])
        hurries = self.hurry and self.is_open
        if not self.is_open:
            self.open()
        if not hurries:
            for keys in self.restarting:
                self.tick(keys)
        self.late = []
        self.begin()
        return self.observe(), self.info()

    def score_change(self) -> int:
        """A leap is taken for a misread until it has stood three times."""
        if self.reading is None:
            return 0
        change = self.reading - self.score
        likely = -self.profile.max_fall <= change <= self.profile.max_rise
        self.doubts += 1
        if likely or self.doubts == 3:
            self.doubts = 0
            return change
        return 0

    def step(self, action: Array) -> tuple:
        if (keys := next(self.restarting, None)) is not None:  # which `reset` has left to us
            self.tick(keys)
            self.begin()
            return self.observe(), 0, False, False, self.info()
        self.tick([group[part - 1] for group, part in zip(self.profile.keys, action) if part])
        reward = self.score_change()
        if reward < 0 and self.score == self.first > 0:  # that score was left from the last game
            self.score += reward
            reward = 0
        # A new game can begin between two beats. Then all we see is the score's collapse.
        terminated = self.over or reward < -self.profile.max_fall
        if terminated:
            reward = max(reward, 0)  # a fall at the end belongs to the next game
        self.score += reward
        return self.observe(), reward, terminated, False, self.info()

    def observe(self) -> Array:
        """The field as a small picture. If we know the player's colours, it follows the player.

        Then "a ledge just above me" looks the same everywhere, and has to be learned only once. A
        small picture shows speed poorly, so four shades along the bottom give place and speed.
        """
        import cv2

        # Every millisecond here delays the keys, so first throw most of the pixels away.
        field = cv2.resize(self.field, (2 * VIEW, 2 * VIEW), interpolation=cv2.INTER_NEAREST)
        view = cv2.resize(field, (VIEW, VIEW), interpolation=cv2.INTER_AREA)
        if not self.profile.player:
            return view
        colours = np.array(self.profile.player, float)
        spots = [cv2.findNonZero(cv2.inRange(field, c - 20, c + 20)) for c in colours]
        centres = [np.median(s.reshape(-1, 2), axis=0) for s in spots if s is not None]
        before = self.place
        if centres:  # of several colours, so that it holds still while the player turns or tumbles
            self.place = np.mean(centres, axis=0) / len(field)
        place = np.full(2, 0.5) if self.place is None else self.place
        speed = np.zeros(2) if before is None else (place - before) * self.profile.rate
        across, down = (self.profile.anchor - place) * VIEW
        view = cv2.warpAffine(view, np.array([[1, 0, across], [0, 1, down]]), (VIEW, VIEW))
        shades = np.concatenate([place, 0.5 + np.tanh(speed) / 2])  # four, each from 0 to 1
        view[-8:] = 255 * shades.repeat(VIEW // 4)[:, None]
        return view

    def info(self) -> dict:
        late = np.mean(self.late or 0)
        lives = 0 if self.over else 1
        return dict(score=self.score, lives=lives, late=late, mishaps=0, false_steps=0)

    def get_action_meanings(self) -> list:
        return [["-", *group] for group in self.profile.keys]

    def render(self) -> Any:
        return self.field

    def close(self) -> None:
        self.is_open = False
        self.stack.close()


# == Windows and virtual displays =================================================================
#
# Keys go to whichever window has the *focus*, so on the user's own screen we must know whether that
# is the game's. And one screen and keyboard are only one copy of a game. So on Linux each copy can
# have a *virtual display*: a screen that exists only in memory, with a keyboard of its own.


@contextmanager
def undisturbed() -> Iterator[None]:
    """Put off Ctrl-C and any other signal that raises an exception. In the middle of a request,
    that would wreck our line to the display, and then no key could be released."""
    heard: list[int] = []
    try:
        unhandled = signal.SIG_IGN, signal.SIG_DFL
        with on_signals(lambda number, _: heard.append(number), leave=unhandled):
            yield
    finally:
        for number in heard:
            signal.raise_signal(number)


def x11_window_at(x11: Any, x: int, y: int) -> Any:
    """The program's own window, without the frame that a window manager puts around it."""
    root = x11.screen().root
    outermost = window = root.translate_coords(root, x, y).child
    while window and x11.get_atom("WM_STATE") not in window.list_properties():
        window = window.translate_coords(root, x, y).child
    return window or outermost


def may_take_keys(window: Any) -> bool:
    """On macOS. A panel such as Spotlight's does, though it floats above the ordinary windows."""
    is_dock = window["kCGWindowLayer"] == 20
    # The menu bar, its icons and the pointer float too, but are low.
    is_trimming = window["kCGWindowLayer"] > 0 and window["kCGWindowBounds"]["Height"] < 45
    return window.get("kCGWindowAlpha", 1) > 0 and not (is_dock or is_trimming)


def focused_window(x11: Any, x: int, y: int) -> object:
    """The window at this point of the screen if it has the focus, or else something false."""
    if sys.platform == "win32":
        user32 = ctypes.CDLL("user32")
        window = user32.GetAncestor(user32.WindowFromPoint(ctypes.wintypes.POINT(x, y)), 2)
        return window == user32.GetForegroundWindow() and window
    if sys.platform == "darwin":
        import Quartz

        listed = Quartz.CGWindowListCopyWindowInfo(Quartz.kCGWindowListOptionOnScreenOnly, 0)
        front = next(filter(may_take_keys, listed))
        box = front["kCGWindowBounds"]
        is_there = 0 <= x - box["X"] < box["Width"] and 0 <= y - box["Y"] < box["Height"]
        return is_there and front["kCGWindowNumber"]
    from Xlib import X, error

    with suppress(error.XError):  # a window may close while we ask about it
        window = x11_window_at(x11, x, y)
        focus = x11.get_input_focus().focus
        if focus == X.PointerRoot:  # then keys go to the window under the pointer
            pointer = x11.screen().root.query_pointer()
            focus = x11_window_at(x11, pointer.root_x, pointer.root_y)
        while focus and focus != window:  # it may be on a part of the window
            focus = focus.query_tree().parent
        return focus
    return None


@undisturbed()
def place_window(x11: Any, left: int, top: int) -> bool:
    """Do a window manager's job: move the game's window there and focus it, if it has one yet."""
    from Xlib import X, error

    with suppress(error.XError):
        for window in reversed(x11.screen().root.query_tree().children):  # the topmost first
            if window.get_attributes().map_state == X.IsViewable:
                border = window.get_geometry().border_width
                window.configure(x=left - border, y=top - border)
                window.set_input_focus(X.RevertToPointerRoot, X.CurrentTime)
                window.warp_pointer(1, 1)
                x11.sync()
                return True
    return False


def start_program(stack: ExitStack, words: list[str], ending: str, **options: Any) -> Any:
    """Run it until the stack closes. Through setpriv, it gets that signal even if we are killed."""
    line = ["setpriv", "--pdeathsig", ending, *map(os.path.expanduser, words)]
    options = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.DEVNULL) | options
    program = stack.enter_context(subprocess.Popen(line, process_group=0, **options))
    stack.callback(program.send_signal, signal.Signals[ending])
    return program


def virtual_display(stack: ExitStack, width: int, height: int) -> str:
    """Start one until the stack closes, and return its name. Its keys do not repeat when held."""
    line = f"Xvfb -displayfd 1 -screen 0 {width}x{height}x24 -noreset -nolisten tcp -r"
    with blamed_on("a virtual display, which needs the packages xvfb and util-linux"):
        server = start_program(stack, line.split(), "SIGTERM", stdout=subprocess.PIPE)
        return f":{int(server.stdout.readline())}"


# Each toolkit has its own way to find the user's real screen. What is not seen is not heard either.
OUT_OF_SIGHT = dict(WAYLAND_DISPLAY="", XDG_SESSION_TYPE="x11", GDK_BACKEND="x11",
    QT_QPA_PLATFORM="xcb", SDL_VIDEODRIVER="x11", SDL_VIDEO_DRIVER="x11", SDL_AUDIODRIVER="dummy",
)  # fmt: skip


# == Desktop games ================================================================================
#
# A program that presses keys for hours, with nobody watching, needs two more things.
#
# *Safety.* On the user's own screen there is a countdown, a stop key, and no key for any window but
# the game's. Whenever the agent is busy or gone, its hands come off the keys.
#
# *One rule for trouble.* Real programs crash, freeze and show screens that nobody foresaw. A copy
# that we launched is then launched again. That is no fault of the agent's, so its episode is
# truncated and not terminated. After five in a row, or if we cannot launch it, we give up.


class Trouble(Exception):
    """What the game did, which a new launch may cure."""


class DesktopGame(ScreenGame):
    """The game of a profile, as a Gymnasium environment. It touches nothing until `reset`.

    An action has a part for each group of keys: 0 for none of them, or n for the nth. `info` holds
    the `score` on the screen, the share of the episode's steps that came `late`, and `mishaps`: 1
    if trouble has truncated the episode, whose last `false_steps` then mean nothing.
    """

    failures = 0  # in a row
    most_failures = 5
    paused = False
    watchdog: threading.Timer | None = None

    @property
    def one_instance(self) -> bool:
        """Whether we play the user's one window, and not a copy on a virtual display."""
        return not (self.profile.launch and sys.platform == "linux")

    def open(self, display: str = "") -> None:
        self.unanswered: list[list[str]] = []  # the keys of each beat since a sign of life
        if not self.one_instance:
            return self.launch()
        # These are the user's own keys. Give warning, and a way to get them back.
        super().open()
        self.windows: list = []  # the game's at each region, once we know it
        self.stopped.clear()
        self.stack.enter_context(on_signals(raise_exit))  # or SIGTERM would leave the keys down
        stop = self.profile.stop
        keyboard = self.screen.library
        stop_keys = keyboard.HotKey.parse(f"<{stop}>" if len(stop) > 1 else stop)

        def hear(key: object) -> None:
            if listener.canonical(key) in stop_keys:  # with Shift or without
                self.stopped.set()

        listener = keyboard.Listener(on_press=hear)
        self.stack.enter_context(listener)
        warn(f"Click on the game. Keys in {self.profile.countdown:g} s; {stop} stops them.")
        self.stopped.wait(self.profile.countdown)

    def launch(self) -> None:
        """Start a copy on a virtual display, and tap the keys that leave its title menu."""
        x, y, w, h = np.max(self.regions, 0)
        display = virtual_display(self.stack, x + w + 400, y + h + 400)
        # With this folder first, "python" in a launch command is the Python that runs us.
        path = f"{Path(sys.executable).parent}:{os.getenv('PATH')}"
        variables = dict(os.environ, DISPLAY=display, PATH=path, **OUT_OF_SIGHT)
        self.program = start_program(
            self.stack, self.profile.launch, "SIGKILL", env=variables, cwd=self.path.parent
        )
        super().open(display)
        while not place_window(self.screen.x11, *self.profile.window):
            self.tick([])
        for keys in self.from_menu:
            self.tick(keys)

    def may_press(self) -> bool:
        """The game's window is the first that has the focus, lies under every region, and shows
        the game. A window that takes its place later is another."""
        if not self.one_instance:
            return True
        x11 = self.screen.x11
        windows = [focused_window(x11, x + w // 2, y + h // 2) for x, y, w, h in self.regions]
        if all(windows) and not self.windows:
            self.capture()
            if self.playing or self.over:
                self.windows = windows
        return windows == self.windows and not self.stopped.is_set()

    def rest(self) -> None:
        """The agent is late, so let go of the keys and pause the game. It runs in a thread."""
        with suppress(Exception):  # the next step meets any trouble, and tells of it
            self.screen.hold()
            if self.profile.pause and self.playing and self.may_press():
                self.screen.tap(self.profile.pause)
                self.paused = True

    def wake(self) -> None:
        """Call the watchdog off, and undo its pause."""
        if self.watchdog:
            self.watchdog.cancel()
            self.watchdog.join()
        if self.paused and self.may_press():
            self.screen.tap(self.profile.pause)
            self.paused = False

    @undisturbed()
    def tick(self, held: list[str]) -> None:
        if self.stopped.is_set():  # like Ctrl-C, which a terminal cannot hear without the focus
            raise KeyboardInterrupt("the stop key was pressed")
        if not self.one_instance and self.program.poll() is not None:
            line = shlex.join(self.profile.launch)
            raise Trouble(f"quit with code {self.program.returncode}. Try {line} in a terminal")
        self.wake()
        field = self.field
        was_playing = self.playing
        focus = self.may_press()
        super().tick(held if focus else [])
        if not (self.playing or self.one_instance):  # it may have opened a new window
            place_window(self.screen.x11, *self.profile.window)
        self.watchdog = threading.Timer(0.3, self.rest)  # unless the next step comes first
        self.watchdog.start()

        self.unanswered.append(held)
        moves = self.playing and not np.array_equal(field, self.field)
        if focus and (moves or self.playing != was_playing):
            self.unanswered = []
        if len(self.unanswered) > self.profile.patience * self.profile.rate:
            # A healthy game may stand still too, but not whichever key is pressed.
            tried_all = set().union(*self.unanswered) == set().union(*self.profile.keys)
            if not (focus and self.playing) or (tried_all and self.profile.game_over):
                raise Trouble(
                    "shows no play. Keep its window in focus, and where it was calibrated. Or else "
                    "mend the profile's start, restart, game_over or digits"
                )

    def after_trouble(self, trouble: Trouble) -> None:
        """Give up, unless a new launch is worth a try."""
        self.failures += 1
        told = f"the game of {self.path.name} {trouble}."
        if self.one_instance or self.failures >= self.most_failures:
            picture = self.path.with_suffix(".failure.png")
            write(picture, as_png(self.screen.shot))
            raise UserError(f"{told} See what it showed in {picture}.") from None
        warn(f"rlgames: {told} It is launched again.")

    @contextmanager
    def closed_on_error(self) -> Iterator[None]:
        """Whatever has gone wrong, no key may stay down."""
        try:
            yield
        except BaseException:
            self.close()
            raise

    def reset(self, **options: Any) -> tuple:
        if self.is_open:  # its last episode had no trouble
            self.failures = 0
            if not (self.over or self.one_instance):
                self.close()  # the sure way out of a game, which may ignore `restart` until its end
        while True:
            try:
                with self.closed_on_error():
                    return super().reset(**options)  # which opens it, if it is closed
            except Trouble as trouble:
                self.after_trouble(trouble)

    def step(self, action: Array) -> tuple:
        try:
            with self.closed_on_error():
                return super().step(action)
        except Trouble as trouble:
            self.after_trouble(trouble)
            # The step that we cannot finish is false, and so is the one in which the trouble began.
            info = self.info() | dict(mishaps=1, false_steps=len(self.unanswered) + 2)
            return self.observe(), 0, False, True, info

    def close(self) -> None:
        with suppress(Exception):
            self.wake()  # leave the game as we found it
        self.paused = False
        super().close()


class TrainingJudge(Judge):
    """This game does not wait while a policy is evaluated, and an episode may take minutes. So the
    latest training episodes stand in for a look. The best policy is the one that had the best."""

    source = "of its latest training"

    def __init__(self, game: Game, config: Config) -> None:
        super().__init__(game, config)
        self.latest: deque[Episode] = deque(maxlen=10 * config.copies * config.actors)

    def begin(self, stack: ExitStack, last_look: int) -> None:
        self.last_look = last_look

    def restore_best(self, policy: Policy, record: dict) -> None:
        """It cannot play again, so it keeps the score that it had."""
        self.best = Contestant(policy, [Episode(record["score"])] * record["episodes"])

    def note(self, episodes: list[Episode]) -> None:
        self.latest += episodes

    def look(self, challenger: Contestant, step: int, deadline: float) -> None:
        self.plan_next_look(step, least_wait=0)
        episodes = challenger.episodes = list(self.latest)
        is_full = len(episodes) == self.latest.maxlen
        self.solved = is_full and clears(episodes, self.config.aim)
        record = self.best.episodes if self.best else []
        # At a run's start there are few episodes, which may be lucky. More of them always win.
        if (len(episodes), rank(episodes)) > (len(record), rank(record)):
            self.best = challenger

    def closing_episodes(self, policy: Policy, deadline: float) -> list[Episode]:
        return self.best.episodes if self.best else []


def checked_for_desktop(env: gym.Env, config: Config) -> gym.Env:
    if config.render:
        raise UserError("a desktop game cannot wait for --render. Use watch when it has trained.")
    if "window" in config.kinds and config.copies * config.actors > 1:
        raise UserError("one window is one copy. For more, give the profile a launch command.")
    return env


def as_on_screen(episode: Episode, info: dict) -> Episode:
    """The score is what the screen shows, which need not have begun at 0."""
    return episode._replace(score=info["score"], false_steps=info["false_steps"])


# == Calibrating ==================================================================================
#
# Nobody should need an image editor to write a profile, so `calibrate` has the user point at the
# open game and answer questions. It always asks for the first thing that the profile lacks, and
# saves each answer. So it goes on after Ctrl-C, and `undo` only has to put the last text back.

QUESTIONS: dict[str, tuple[str, Callable]] = {  # each with the function that reads its answer
    "keys": (
        "The keys to play with. Commas join any that are never held together, as in left,right z:",
        lambda text: [group.split(",") for group in text.split()],
    ),
    "pause": ("The key that pauses the game, if any:", str),
    "restart": ("The keys that start a new game after game over, as in esc enter:", str.split),
    "start": ("The keys from the title menu into a game (Enter, if they are the same):", str.split),
    "launch": (
        "Its command, to play many copies out of sight on Linux (Enter skips it):",
        shlex.split,
    ),
}


class Undo(Exception):
    """The user takes the last answer back."""


def ask(question: str) -> str:
    answer = input(f"{question} ").strip()
    if answer == "undo":
        raise Undo
    return answer


def region_of(what: str) -> Region:
    from pynput import mouse

    corners: list[int] = []
    for corner in "top left", "bottom right":
        ask(f"Point the mouse at the {corner} corner of {what}, and press Enter.")
        corners += map(int, mouse.Controller().position)
    left, top, right, bottom = corners
    return left, top, right - left, bottom - top


def table_with(picture: Array, **entries: object) -> list[dict]:
    return [entries | {"picture": base64.b64encode(as_png(picture)).decode()}]


def ask_for_digits(screen: Screen, profile: Profile, scores: dict) -> dict:
    """Have the user read a score that we cannot. `scores` keeps the pictures from their play."""
    reader = learn_digits(profile.digits)
    while reader.missing:
        while scores:
            _, picture = scores.popitem()
            ink = reader.ink(picture) > 0.5
            if ink.any() and not reader.text(picture):
                small = Image.fromarray(ink[ink.any(1)])
                small.thumbnail((79, 24))  # to fit a terminal
                for row in np.where(np.array(small), "█", " "):
                    print(*row, sep="")
                if text := ask("What does this say? (Enter skips it.)"):
                    return {"digits": table_with(picture, reads=text)}
        print("The score has not yet shown the digits", *reader.missing)
        if ask("Press Enter and play for 20 s, or type n.") == "n":
            break
        for _ in range(200):
            time.sleep(0.1)
            (picture,) = screen.grab(profile.score)
            scores[picture.tobytes()] = picture  # each only once
    return {}


def ask_for_more(screen: Screen, profile: Profile, scores: dict) -> dict:
    """Returns new entries for the profile, or none when there is nothing left to ask."""
    given = profile.model_fields_set
    if "field" not in given:
        field = x, y, w, h = region_of("the playing field")
        if window := screen.x11 and x11_window_at(screen.x11, x + w // 2, y + h // 2):
            corner = screen.x11.screen().root.translate_coords(window, 0, 0)
            return {"field": field, "window": [corner.x, corner.y]}
        return {"field": field}
    if "score" not in given:
        return {"score": region_of("the score alone, with a small margin and room to grow")}
    if not profile.digits:
        text = ask("Type the score as it is shown now, with any leading zeros:")
        return {"digits": table_with(*screen.grab(profile.score), reads=text)}
    for name, (question, read) in QUESTIONS.items():
        if name not in given:
            return {name: read(ask(question))}
    if entries := ask_for_digits(screen, profile, scores):
        return entries
    print(f"Signs of game over so far: {len(profile.game_over)}. A sign is a part of the screen,")
    print('such as the words "Game Over", that never changes and shows only between two games.')
    if ask("To add one, have the game show it and press Enter. Or type n to finish.") == "n":
        return {}
    region = region_of("the sign")
    ask("Press Enter while the sign shows.")
    return {"game_over": table_with(*screen.grab(region), at=region)}


def with_entries(text: str, entries: dict) -> str:
    """A profile's text with more entries, if they make sense. What was written by hand stays."""
    import tomlkit

    document = tomlkit.parse(text)
    for name in entries.keys() & {"digits", "game_over"}:  # these get one more table
        entries[name] = document.unwrap().get(name, []) + entries[name]
    document.update(entries)
    if "esc" in parsed_profile(document.as_string()).game_keys():  # then Esc cannot be the stop key
        document.setdefault("stop", "f12")
    text = document.as_string()
    checked_profile(text)
    return text


def try_profile(path: Path) -> None:
    """Play at random through one game and into the next, as training will."""
    with DesktopGame(path) as game:
        game.most_failures = 1
        print("A trial: random keys play one game to its end. Ctrl-C ends it sooner.")
        if not game.one_instance:
            print("They play a launched copy, out of sight, and leave your window alone.")
        game.reset()
        while not game.step(game.action_space.sample())[2]:
            print("Score:", game.score, end="\r")
        game.reset()
    print(f"\nA new game has begun, so the profile works: rlgames train --algo dqn --env {path}")


def calibrate(path: Path) -> None:
    with blamed_on(path):
        texts = [path.read_text("utf-8-sig") if path.exists() else ""]  # after each answer
        checked_profile(texts[0])
    print("Keep the game open beside this terminal, and never move it. To go back, answer undo.")
    scores: dict = {}
    with closing(Screen()) as screen:
        while True:
            try:
                entries = ask_for_more(screen, checked_profile(texts[-1]), scores)
                if not entries:
                    break
                texts.append(with_entries(texts[-1], entries))
            except Undo:
                texts = texts[:-1] or texts
            except ValueError as error:
                print(f"That did not work: {error}")
            except EOFError:
                raise UserError("no answer came. The same command goes on from here.") from None
            write(path, texts[-1].encode())
    try_profile(path)


# ####################################### PART VI. COMMANDS #######################################

import gc
from typing import NoReturn

from torch.multiprocessing.spawn import ProcessException

# == Extracting ===================================================================================
#
# Coursework needs one lesson, not this whole file, and a second copy of it would drift. So a script
# is cut from Part I: the lesson's chapter, what that names, what those name, and so on.


class Lesson(NamedTuple):
    chapter: str
    function: Callable
    main: Callable | None  # of its script that is not --plain, and so takes pictures too


LESSONS = {
    "qlearning": Lesson("Q-learning", q_learning, None),
    "dqn": Lesson("DQN", plain_dqn, dqn_script),
    "reinforce": Lesson("REINFORCE", plain_reinforce, reinforce_script),
    "a3c": Lesson("A3C", plain_a3c, a3c_script),
    "ppo": Lesson("PPO", plain_ppo, ppo_script),
}


def names_in(text: str) -> set[str]:
    return {node.id for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Name)}


def course_chapters() -> dict[str, tuple[str, list[str]]]:
    """By name: each one's heading with its prose, and its statements. The "Try" is left out."""
    course, _ = Path(__file__).read_text("utf-8").split(" PART II.", maxsplit=1)
    chapters = {}
    for chapter in course.split("\n# == ")[1:]:
        name, _, _ = chapter.partition(" =")
        prose, _, code = f"# == {chapter}".partition("\n\n")  # at the first empty line
        lines = code.splitlines(keepends=True)
        statements = ast.parse(code).body
        texts = ["".join(lines[s.lineno - 1 : s.end_lineno]) for s in statements]
        chapters[name] = f"{prose}\n", texts
    return chapters


def imports_for(needed: set[str]) -> str:
    """Those of Part I, with only the names that are needed."""
    source = Path(__file__).read_text("utf-8")
    block = source[source.index("import argparse") : source.index("\n# == The problem")]
    kept = []
    for line in block.splitlines():
        start, word, names = line.partition("import ")
        wanted = [name for name in names.split(", ") if name.split(" as ")[-1] in needed]
        if wanted or not line:
            kept.append(start + word + ", ".join(wanted))
    return "\n".join(kept)


def script_text(own_chapter: str, head: str, call: str) -> str:
    chapters = course_chapters()
    needed = names_in(call)
    pieces = [f'if __name__ == "__main__":\n    {call}\n']  # from the last to the first
    for name, (prose, statements) in reversed(chapters.items()):  # each names only what is above it
        before = len(pieces)
        for text in reversed(statements):
            defined = getattr(ast.parse(text).body[0], "name", None)
            if name == own_chapter or defined in needed:
                needed |= names_in(text)
                pieces.append(text)
        if len(pieces) > before:
            # Of the course's other lessons it borrows only a helper, and its own prose comes first.
            is_lesson = any(name == lesson.chapter for lesson in LESSONS.values())
            pieces.append(prose.splitlines(keepends=True)[0] if is_lesson else prose)
    return chapters[own_chapter][0] + head + "\n\n".join([imports_for(needed), *reversed(pieces)])


def extract(algo: str, plain: bool = False, out: Path | None = None) -> None:
    if algo not in LESSONS:
        raise UserError(f'{algo} has no script. Read the chapter "{algo.upper()}" of rlgames.py.')
    path = out or Path(f"{algo}.py")
    if path.exists():
        raise UserError(f"{path} exists, and may hold your work. Choose another name with --out.")
    lesson = LESSONS[algo]
    call = f"script_main({lesson.function.__name__})"
    if lesson.main and not plain:
        call = f"{lesson.main.__name__}()"
    head = (
        f"#\n# {lesson.function.__name__} is the algorithm. To run one seed, and to draw it:\n"
        f"#     python {path.name} --seed 0 --out runs/{algo}/0\n"
        f"#     rlgames plot runs/{algo} --out {algo}.png\n"
        "# From rlgames. Copyright (c) 2026 The rlgames authors. SPDX-License-Identifier: MIT\n\n"
    )
    write(path, script_text(lesson.chapter, head, call).encode())
    say(f"Wrote {path}. Run it with: python {subprocess.list2cmdline([path])}")


# == Command line =================================================================================
#
# Each command is a function above, whose arguments have the names of its flags. So the parser only
# has to collect them, and `main` calls the function and turns what it raises into an exit code.


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help.")


def key_and_value(text: str) -> tuple[str, object]:
    """What is no value in Python or in JSON is a word."""
    key, value = text.split("=", 1)
    for parse in ast.literal_eval, json.loads:
        with suppress(SyntaxError, ValueError):
            return key, parse(value)
    return key, value


ENV_ARG: dict = dict(dest="env_args", action="append", type=key_and_value, metavar="KEY=VALUE")
COMMON_SETTINGS = ["steps", "minutes", "stop_at", "seed", "lr"]


def defaults_to_show(words: list[str]) -> dict:
    """For `train --help`: the settings to list, by name, with their defaults.

    Those depend on the agent and the game. Without --algo, we list only what every run has.
    """
    parser = Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("-h", "--help", action="store_true")
    parser.add_argument("--algo")
    parser.add_argument("--env", default="CartPole-v1")
    parser.add_argument("--preset")
    asked, _ = parser.parse_known_args(words)
    if not (asked.help and asked.algo):
        return dict.fromkeys([*COMMON_SETTINGS, "device", "label", "log", "preset", "env_args"])
    config = configure(asked.algo, asked.env, {"preset": asked.preset})
    defaults = dict(config) | {"stop_at": config.goal}
    defaults["epsilon"] = ",".join(f"{step}:{chance:g}" for step, chance in config.epsilon)
    return {name: defaults[name] for name in settings_for(config)}


def add_setting(add: Callable, name: str, defaults: dict) -> None:
    """Its value stays text, for Settings to read. Only one that is in `defaults` is listed."""
    field = FLAGS[name]
    text = field.description if name in defaults else argparse.SUPPRESS
    if defaults.get(name) not in (None, [], {}):
        text = f"{text} ({defaults[name]})"
    if name == "env_args":
        add(flag(name), help=text, **ENV_ARG)
    elif name == "log":
        add(flag(name), help=text, action="extend", nargs="*", metavar="X")
    elif field.annotation in (bool, bool | None):
        add(flag(name), help=text, action=argparse.BooleanOptionalAction)
    else:
        add(flag(name), help=text, metavar="X")


def add_train_flags(parser: argparse.ArgumentParser, words: list[str]) -> None:
    defaults = defaults_to_show(words)
    parser.usage = "%(prog)s --algo ALGO [flags]"  # argparse would list them all twice
    add = parser.add_argument
    add("--algo", choices=AGENTS, help="the agent; if in doubt, dqn")
    add("--env", help="a Gymnasium id (CartPole-v1), package:Id, file.py:Factory or profile.toml")
    for name in COMMON_SETTINGS:
        add_setting(add, name, defaults)
    add("--seeds", nargs="+", metavar="N", help="a run for each seed, in OUT/seed-N")
    add("--out", help="the run's folder (a new one in runs/)")
    add("--resume", metavar="RUN", help="carry on a run, or all seeds in a folder")
    for group in Settings.__bases__:
        add = parser.add_argument_group(group.__doc__).add_argument
        for name in inspect.get_annotations(group):
            if name not in COMMON_SETTINGS:
                add_setting(add, name, defaults)


def eval_command(runs: list[Path], as_json: bool = False, **options: Any) -> None:
    """One run gets a line for each of its two policies, and several get a table."""
    alone = len(runs) == 1 and is_one_run(runs[0])
    if as_json or not alone:
        result = evaluate_run(runs[0] if alone else runs, **options)
        return say(json.dumps(result) if as_json else table_of(result["groups"]))
    run = runs[0].expanduser()
    episodes = fresh_episodes(run, **options)
    say(f"{run if run.is_file() else run / 'best.pt'} {in_words(episodes)}.")
    if (last := run / "last.pt").is_file():
        if not last_is_best(run):
            episodes = fresh_episodes(last, **options)
        say(f"{last} {in_words(episodes)}.")


def watch_command(**options: Any) -> None:
    say(f"The episode scored {record(**options):.5g}.")


def make_parser(words: list[str]) -> Parser:
    parser = Parser(description="Teach an agent to play a game. Start with: train --algo dqn")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(name: str, call: Callable, job: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=job, description=job, allow_abbrev=False)
        sub.set_defaults(call=call)
        sub.argument_default = argparse.SUPPRESS  # the function's own defaults hold
        return sub

    job = "train an agent; --algo and --env add their flags to --help"
    add_train_flags(add_command("train", train, job), words)

    job = "score the best and the last policy"
    add_to_eval = add_command("eval", eval_command, job).add_argument
    add_to_eval("runs", type=Path, nargs="+", help="runs or .pt files; several give a table")
    add_to_eval("--episodes", type=int, help="how many (100, or 20 of a slow game)")
    add_to_eval("--json", dest="as_json", action="store_true", help="print one object")
    job = "see a run's best policy play an episode"
    add_to_watch = add_command("watch", watch_command, job).add_argument
    add_to_watch("run", help="a run's folder, or a .pt file")
    add_to_watch("--record", dest="path", help="a .gif or .webp, and no window")
    for add in add_to_eval, add_to_watch:
        add("--env", help="the game, unless it is a registered id")
        add("--env-arg", help="change a keyword argument of the game", **ENV_ARG)
        add("--seed", type=int, help="picks the episodes (0)")

    job = "draw runs on one chart, with seeds as a mean and a band"
    add = add_command("plot", plot, job).add_argument
    add("runs", nargs="+", help="runs, folders of runs, or patterns")
    add("--out", dest="path", help="the chart (plot.png)")
    add("--x", choices=X_LABELS, help="the horizontal axis (step); episode draws episodes.csv")
    add("--columns", nargs="+", help="of metrics.csv or episodes.csv (the scores)")
    add("--smooth", type=int, help="average each seed's curve over this many points, or episodes")

    job = "write one lesson of the course as a stand-alone script"
    add = add_command("extract", extract, job).add_argument
    add("algo", choices=LESSONS | AGENTS)
    add("--plain", action="store_true", help="the function alone, with no parts for pictures")
    add("--out", type=Path, help="the script (the lesson's name, as a .py)")

    job = "make a desktop game's profile, by questions"
    add = add_command("calibrate", calibrate, job).add_argument
    add("path", type=Path, help="a .toml file to make, or to add to")
    return parser


def main(words: list[str] | None = None) -> int:
    """Run a command, and return its exit code."""
    words = sys.argv[1:] if words is None else words
    gc.freeze()  # the collector would spend a second re-reading torch's objects, mostly at exit
    os.environ.pop("MPLBACKEND", None)  # a notebook's, which this Python may lack
    # Gymnasium would print a traceback for what one line tells, if it came from another process.
    noise = r"(?s).*(ERROR: (Received|Raising|.*(UserError|Interrupt))|pending call)"
    warnings.filterwarnings("ignore", noise)
    with suppress(AttributeError):  # a file on Windows lacks most letters
        sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    options: dict = {}
    try:
        options = vars(make_parser(words).parse_args(words))
        if "env_args" in options:
            options["env_args"] = dict(options["env_args"])
        options.pop("call")(**options)
    except (UserError, ChildProcessError, ProcessException) as error:
        warn(f"rlgames: {error}")
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt:
        return 130
    except SystemExit as error:
        if options and not error.code:  # a game's exit with 0 must not pass for our success
            raise SystemExit("rlgames: the game called sys.exit.") from error
        raise
    return 0


if __name__ == "__main__":  # run under the module's name, by which workers and games import it too
    del gym.registry["Casino-v0"]  # which that registers again
    sys.exit(importlib.import_module(Path(__file__).resolve().stem).main())
