"""Deep reinforcement learning in one file: agents that learn to play games on a laptop.

    python rlgames.py train --algo dqn

The file is also a book. A chapter's code uses only what stands above it, so read from the top and
stop where you like. Part I holds all the learning. Each chapter opens with a problem and its
remedy, and ends with something to try on the whole program. A run leaves its curves in runs/, as
curves.png. To find a chapter, search for its name after "# == ".

    I.   Lessons     Playing, Returns and networks, REINFORCE, Workers, A3C, Replay, Double DQN,
                     Prioritized replay, RBI, Sequences
    II.  Games       Pixels, Atari, Mario, Reading a score, Profiles, Screen and keyboard,
                     Desktop games, Shaping, Naming games, Preparing games, Scaling inputs,
                     Playing in the background
    III. Machinery   Agents, Settings, Files, Policies, Evaluation, Pictures, Logs, Runs, Training,
                     Extracting, Calibrating, Command line

Notation: at time t an agent sees the observation s[t], takes the action a[t] and is paid the
reward r[t]; s' is the observation after s. A comment such as (batch, actions) gives a shape.
"""

import argparse
import ast
import atexit
import base64
import copy
import csv
import ctypes
import dataclasses
import faulthandler
import functools
import gc
import importlib.util
import io
import itertools
import json
import math
import multiprocessing
import operator
import os
import random
import re
import shlex
import shutil
import signal
import subprocess
import sys
import textwrap
import threading
import time
import traceback
import types
import uuid
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import (
    ExitStack,
    closing,
    contextmanager,
    nullcontext,
    redirect_stderr,
    redirect_stdout,
    suppress,
)
from dataclasses import dataclass
from multiprocessing import resource_tracker
from multiprocessing.connection import wait
from pathlib import Path
from typing import IO, Any, NamedTuple, NoReturn, get_args

import filelock
import gymnasium as gym
import numpy as np
import psutil
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import CloudpickleWrapper
from torch import Tensor, nn
from torch.distributions import Categorical, Independent
from torch.optim.adamw import adamw
from tqdm import tqdm

__version__ = "0.1.0"
__all__ = ["DesktopGame", "UserError", "load", "make_env", "train"]


# ######################################## PART I. LESSONS ########################################

# == Playing ======================================================================================
#
# A game, or "environment", shows an observation s[t], takes an action a[t] and pays a reward r[t],
# until the episode ends. A policy is any rule that turns observations into actions. An agent
# searches, by playing, for the policy whose rewards add up to the highest score. Each action is a
# *decision*. In CartPole it pushes a cart left or right, and is paid 1 while a pole on it stands.


def play(game: gym.Env, policy: Callable[[Any], Any], seed: int) -> Iterator[tuple[Any, float]]:
    """One episode of one game: the loop that all of reinforcement learning is built around."""
    obs, _ = game.reset(seed=seed)
    ended = False
    while not ended:
        obs, reward, terminated, truncated, _ = game.step(policy(obs))
        ended = terminated or truncated
        yield obs, float(reward)


def side_by_side(make_game: Callable[[], gym.Env], copies: int) -> VectorEnv:
    """Several copies of a game as one, since a network answers many as quickly as one."""
    return SyncVectorEnv([make_game] * copies, autoreset_mode=AutoresetMode.SAME_STEP)


def fresh_seed() -> int:
    return int(torch.randint(2**31, ()))  # from torch, so one torch.manual_seed fixes everything


class Step(NamedTuple):
    reward: np.ndarray  # (copies,), like the others
    outcome: np.ndarray  # s', the observation that the action led to
    terminated: np.ndarray  # no later reward counts: the game is really over
    ended: np.ndarray  # the episode is over, if only because time ran out (it was *truncated*)
    obs: np.ndarray  # what to act on next: s', or a new episode's start where one has ended
    scores: list[float]  # of the episodes that have ended


def take(games: VectorEnv, actions: Tensor) -> Step:
    """Take one action in every copy. A copy whose episode ends starts a new one at once."""
    shaped = actions.numpy().reshape(games.action_space.shape or ())
    obs, reward, terminated, truncated, info = games.step(shaped)
    ended, outcome, scores = terminated | truncated, obs.copy(), []
    for i in np.flatnonzero(ended):
        outcome[i] = info["final_obs"][i]  # Gymnasium keeps the old episode's end here...
        scores.append(info["final_info"]["episode"]["r"].item(i))  # ...and its score here
    terminated = terminated | info.get("life_lost", False)  # a lost life may count too (Part II)
    return Step(reward.astype(np.float32), outcome, terminated, ended, obs, scores)


# Every agent is a generator that plays a little, learns a little and yields a report: the scores
# of the episodes that have ended, and any numbers that are worth a curve.
Reports = Generator[tuple[list[float], dict[str, Any]], None, None]
MakeGames = Callable[[int], VectorEnv]


def scores_of(agent: Callable, config: Any, state: Any, game: Callable, steps: int) -> list[float]:
    """Let an agent learn for so many decisions, and return the scores of its episodes."""
    scores: list[float] = []
    games = functools.partial(side_by_side, lambda: gym.wrappers.RecordEpisodeStatistics(game()))
    with closing(agent(config, state, games)) as reports:
        while state.steps < steps:
            scores += next(reports)[0]  # [1] holds the loss and such, if you want to print them
    return scores


# Try: python -c "import rlgames as r; print(*r.play(r.gym.make('CartPole-v1'), lambda o: 1, 0))"
# always pushes right. o[3] is how fast the pole turns. Does `lambda o: int(o[3] > 0)` last longer?


# == Returns and networks =========================================================================
#
# An action is judged by all that follows it. Its *return* is the sum of the later rewards, each
# shrunk by a discount γ for every step of delay (Sutton and Barto, 2018, chapter 3):
#
#     G[t] = r[t] + γ·r[t+1] + γ²·r[t+2] + ...  =  r[t] + γ·G[t+1]


def discounted_returns(rewards: Tensor, discounts: Tensor, last_value: Tensor) -> Tensor:
    """G[t] for a batch. The discount is γ, or 0 at an end, so that nothing leaks back across it."""
    returns = [last_value]  # (batch,): a guess at the return after the last step
    for reward, discount in zip(reversed(rewards), reversed(discounts)):  # (time, batch)
        returns.append(reward + discount * returns[-1])
    return torch.stack(returns[1:][::-1])  # without the guess, and forwards in time again


def small_encoder(shape: Sequence[int], width: int) -> nn.Module:
    """Turns observations into `width` features. LayerNorm keeps their size from drifting."""
    first = nn.Linear(math.prod(shape), width), nn.LayerNorm(width), nn.ReLU()
    second = nn.Linear(width, width), nn.LayerNorm(width), nn.ReLU()
    return nn.Sequential(nn.Flatten(), *first, *second)


# Try: python rlgames.py train --algo reinforce --gamma 0.8
# Rewards more than about 1/(1−γ) = 5 steps away now hardly count. Is that enough to hold a pole?


# == REINFORCE ====================================================================================
#
# Let the policy be a network π(a|s) that gives each action a probability. We want the gradient ∇ of
# the mean return J by its weights, but cannot differentiate the game. So write J as a sum over all
# episodes e, each with its probability p(e) and its return G(e), and use ∇p = p·∇log p:
#
#     ∇J  =  Σ_e ∇p(e)·G(e)  =  Σ_e p(e)·∇log p(e)·G(e)  =  the mean of Σ_t ∇log π(a[t]|s[t])·G[t]
#
# In the last step, log p(e) is a sum of the policy's terms and the game's, and the game's have no
# gradient. An action cannot change the rewards before it, so G(e) becomes γᵗ·G[t], and by custom we
# drop the γᵗ. We estimate that mean by playing (Williams, 1992): make each action likelier in
# proportion to the return that followed it. Taking one *baseline* b from all returns leaves the
# mean as it is, since Σ p·∇log p·b = b·∇Σ p = b·∇1 = 0, and can take much of the noise away.


@dataclass(frozen=True)
class ReinforceConfig:
    gamma: float = 0.99  # the discount: what a reward is worth one step earlier
    lr: float = 3e-3  # the learning rate of Adam
    hidden: int = 64  # the width of the network's hidden layers
    copies: int = 16  # copies of the game played side by side
    batch_episodes: int = 8  # whole episodes in one update
    normalise: bool = True  # give the batch's returns a mean of 0 and a standard deviation of 1
    entropy: float = 0.0  # the bonus for entropy, the mean of -log(chance): it pays for exploring


class Heads(nn.Module):
    """Features in, π out. An action may have parts: `sizes` [3, 2] is a direction and a jump."""

    def __init__(self, width: int, sizes: list[int]) -> None:
        super().__init__()
        self.layer = nn.Linear(width, len(sizes) * max(sizes))  # short parts are padded and masked
        unused = np.arange(max(sizes)) >= np.array(sizes)[:, None]
        self.unused = nn.Buffer(torch.from_numpy(unused), persistent=False)

    def forward(self, features: Tensor) -> Independent:
        logits = self.layer(features).unflatten(-1, self.unused.shape)  # (..., parts, choices)
        parts = Categorical(logits=logits.masked_fill(self.unused, -1e9), validate_args=False)
        return Independent(parts, 1, validate_args=False)  # log π is the sum of the parts' logs


def reinforce_loss(
    config: ReinforceConfig, pi: Independent, actions: Tensor, rewards: Tensor, ended: Tensor
) -> Tensor:
    """For whole episodes, laid end to end. With no guess at the future, a time-out is an end."""
    returns = discounted_returns(rewards, config.gamma * ~ended, rewards.new_zeros(()))  # (steps,)
    if config.normalise:  # the batch's mean is the baseline, and its spread the unit
        returns = (returns - returns.mean()) / (returns.std() + 1e-8)
    return -(pi.log_prob(actions) * returns + config.entropy * pi.entropy()).mean()


@dataclass
class State:
    network: nn.Module
    optimiser: torch.optim.Optimizer
    steps: int = 0  # decisions so far, over all copies of the game


def reinforce(config: ReinforceConfig, state: State, make_games: MakeGames) -> Reports:
    """Play whole episodes, take one gradient step on them, forget them, and again."""
    device = next(state.network.parameters()).device
    playing: list[list] = [[] for _ in range(config.copies)]  # each copy's episode so far
    batch, episodes = [], 0
    with closing(make_games(config.copies)) as games:
        obs, _ = games.reset(seed=fresh_seed())
        while True:
            with torch.no_grad():
                actions = state.network(torch.tensor(obs, device=device).float()).sample().cpu()
            step = take(games, actions)
            ends = step.ended | step.terminated
            for i, moment in enumerate(zip(obs, actions.numpy(), step.reward, ends)):
                playing[i].append(moment)
                if step.ended[i]:  # the other copies play on, so their start will be a little stale
                    batch += playing[i]
                    playing[i], episodes = [], episodes + 1
            obs, stats = step.obs, {}
            state.steps += config.copies

            if episodes >= config.batch_episodes:
                seen, taken, paid, end = (torch.tensor(np.array(x)).to(device) for x in zip(*batch))
                pi = state.network(seen.float())
                loss = reinforce_loss(config, pi, taken, paid, end)
                state.optimiser.zero_grad()
                loss.backward()
                state.optimiser.step()
                stats = {"loss": loss.detach(), "entropy": pi.entropy().mean().detach()}
                batch, episodes = [], 0
            yield step.scores, stats


def demo_reinforce(seed: int, game: str = "CartPole-v1", steps: int = 100_000) -> list[float]:
    """Put the parts together, train, and return the score of every training episode."""
    torch.manual_seed(seed)
    config, make_game = ReinforceConfig(), lambda: gym.make(game)  # a wrapper of your own goes here
    sample: Any = make_game()
    encoder = small_encoder(sample.observation_space.shape, config.hidden)  # or yours, as wide
    network = nn.Sequential(encoder, Heads(config.hidden, [sample.action_space.n]))
    state = State(network, torch.optim.Adam(network.parameters(), config.lr))
    return scores_of(reinforce, config, state, make_game, steps)


# Try: python rlgames.py train --algo reinforce --no-normalise
# With no baseline, all returns are positive and every action is made likelier. What does that cost?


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


def work(pipe: Any, job: Callable[..., Generator], shared: tuple) -> None:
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


class Worker:
    """The parent's view of one process, which may answer, fail, die or hang."""

    START = 300  # seconds of silence that we allow while its games start
    GRACE = 20  # after that: so many seconds, and four times its longest silence so far

    def __init__(self, number: int, job: Callable[..., Generator], shared: tuple) -> None:
        spawn = torch.multiprocessing.get_context("spawn")
        self.pipe, far_end = spawn.Pipe()
        self.process = spawn.Process(target=work, args=(far_end, job, shared), name=str(number))
        self.process.start()
        far_end.close()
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
        if not self.process.is_alive() and not self.pipe.poll():
            raise self.death()  # though a child of its own still holds the pipe open
        self.silence += seconds
        limit = self.GRACE + 4 * self.longest_silence
        if self.silence > max(limit, self.START * (self.answers < 2)):
            self.process.terminate()
            raise ChildProcessError(
                f"a worker hung: it gave no answer for {self.silence:.0f} s. Look for a step or a "
                "reset of the game that never returns."
            )

    def death(self) -> ChildProcessError:
        self.process.join(timeout=3)
        code = self.process.exitcode
        if code is not None and code < 0:
            cause = f"was killed by signal {-code} ({signal.strsignal(-code)})"
        else:
            cause = f"exited with code {code}"
        return ChildProcessError(f"a worker {cause}.")

    def end(self) -> None:
        self.process.join(timeout=3)
        if self.process.is_alive():
            self.process.kill()
            print("A worker did not stop in 3 s: its game has hung, or is slow.", file=sys.stderr)


def workers(count: int, job: Callable[..., Generator], shared: tuple, copied: tuple) -> Generator:
    """Run `job(*shared, *copied)` in `count` processes, and yield lists of their newest results."""
    team: list[Worker] = []
    try:
        for number in range(count):
            team.append(Worker(number, job, shared))
        for worker in team:  # unlike plain pickling, this wrapper can carry a lambda
            worker.send((fresh_seed(), CloudpickleWrapper(copied)))  # type: ignore[arg-type]
        clock = time.monotonic()
        while True:
            ready = wait([worker.pipe for worker in team], timeout=0.5)
            seconds = min(time.monotonic() - clock, 1)  # any more, and we were the ones held up
            clock = time.monotonic()
            for worker in team:
                if worker.pipe not in ready:
                    worker.check(seconds)
            yield [worker.receive() for worker in team if worker.pipe in ready]
    finally:
        for worker in team:
            worker.pipe.close()
        for worker in team:
            worker.end()


# Try: python rlgames.py train --algo a3c --actors 1
# and then with as many actors as you have cores. Watch the steps/s.


# == A3C ==========================================================================================
#
# REINFORCE waits for whole episodes, and blames each action for all the luck that came after it.
# So let a *critic* V(s) learn the return to expect from s, and judge an action by its *advantage*:
# how much better than expected things went. One step's surprise is δ[t] = r[t] + γ·V(s') − V(s[t]).
# Generalised advantage estimation (GAE: Schulman et al., 2016) adds up the surprises that follow:
#
#     A[t] = δ[t] + γ·λ·A[t+1]      λ = 0 trusts the critic; λ = 1 trusts the real rewards
#
# Now a few steps, a *rollout*, are enough to learn from. In A3C (Mnih et al., 2016) several workers
# play rollouts, and each applies its gradient to shared weights when ready, waiting for no other.


@dataclass(frozen=True)
class A3CConfig:
    gamma: float = 0.99  # the discount: what a reward is worth one step earlier
    lr: float = 2e-3  # the learning rate of Adam
    hidden: int = 64  # the width of the network's hidden layers
    copies: int = 16  # copies of the game played side by side
    actors: int = 2  # worker processes, each with its own copies of the game
    rollout: int = 8  # steps that a worker plays before it fetches new weights
    gae_lambda: float = 1.0  # GAE's lambda: how far real rewards are trusted over the critic
    entropy: float = 0.01  # the bonus for entropy, the mean of -log(chance): it pays for exploring
    value_scale: float = 10.0  # the critic's output is multiplied by this, to reach large returns
    value_weight: float = 0.02  # how much the critic's squared error counts in the loss
    max_grad_norm: float = 1.0  # gradient clipping: a longer gradient is shortened to this
    lstm: bool = False  # give the agent a memory, for games that do not show everything at once


class ActorCritic(nn.Module):
    """A stretch of observations (time, batch, ...) in; π, V and the memory after it out."""

    def __init__(self, config: A3CConfig, encoder: nn.Module, width: int, sizes: list[int]) -> None:
        super().__init__()
        self.encoder, self.actor, self.critic = encoder, Heads(width, sizes), nn.Linear(width, 1)
        self.lstm = nn.LSTMCell(width, width) if config.lstm else None  # its memory is two tensors
        self.unit = config.value_scale  # else large returns would use up the shared features

    def forward(self, obs: Tensor, memory: tuple, fresh: Tensor) -> tuple:
        features = self.encoder(obs.flatten(0, 1).float()).unflatten(0, obs.shape[:2])
        if self.lstm:
            recalled = []
            for feature, keep in zip(features, ~fresh[..., None]):
                kept = [part * keep for part in memory]  # a fresh episode has no past
                memory = self.lstm(feature, kept or None)
                recalled.append(memory[0])
            features = features + torch.stack(recalled)
        return self.actor(features), self.unit * self.critic(features).squeeze(-1), memory


def gae(rewards: Tensor, discounts: Tensor, values: Tensor, later: Tensor, lam: float) -> Tensor:
    """The advantages, (time, batch). `later` is V(s') after the last step, (1, batch)."""
    surprises = rewards + discounts * torch.cat([values[1:], later]) - values
    return discounted_returns(surprises, lam * discounts, torch.zeros_like(later[0]))


def a3c_loss(
    config: A3CConfig, pi: Independent, values: Tensor, actions: Tensor, advantages: Tensor
) -> Tensor:
    """REINFORCE's loss with advantages for returns, plus the critic's own error."""
    returns = values.detach() + advantages  # what the critic should have said
    gain = pi.log_prob(actions) * advantages + config.entropy * pi.entropy()
    return (config.value_weight * (returns - values) ** 2 - gain).mean()


def a3c_worker(config: A3CConfig, optimiser: Any, network: Any, make_games: MakeGames) -> Reports:
    """`network` is this worker's own. The optimiser, and the weights in it, are everybody's."""
    pairs = list(zip(network.parameters(), optimiser.param_groups[0]["params"]))
    memory, fresh = (), np.ones(config.copies, bool)

    @torch.no_grad()
    def look(obs: np.ndarray, memory: tuple, fresh: np.ndarray) -> tuple:  # a stretch of one step
        return network(torch.tensor(obs[None]), memory, torch.tensor(fresh[None]))

    with closing(make_games(config.copies)) as games:
        obs, _ = games.reset(seed=fresh_seed())
        while True:
            for own, shared in pairs:
                own.detach().copy_(shared.detach())
            first_memory, moments, scores = memory, [], list[float]()
            for _ in range(config.rollout):
                pi, _, memory = look(obs, memory, fresh)
                action = pi.sample()[0]
                step = take(games, action)
                timed_out = step.ended & ~step.terminated
                if timed_out.any():  # the game would have gone on, so add γ·V(s') to the reward
                    _, future, _ = look(step.outcome, memory, np.zeros_like(fresh))
                    step.reward[timed_out] += config.gamma * future[0].numpy()[timed_out]
                moments.append((obs, fresh, action, step.reward, step.ended | step.terminated))
                obs, fresh, scores = step.obs, step.ended, scores + step.scores

            seen, starts, taken, paid, ends = (torch.tensor(np.stack(x)) for x in zip(*moments))
            pi, values, _ = network(seen, first_memory, starts)
            _, later, _ = look(obs, memory, fresh)
            advantages = gae(paid, config.gamma * ~ends, values.detach(), later, config.gae_lambda)
            loss = a3c_loss(config, pi, values, taken, advantages)
            network.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(network.parameters(), config.max_grad_norm)
            for own, shared in pairs:
                shared.grad = own.grad
            optimiser.step()  # with no lock: two updates seldom collide, and little is lost if so
            yield scores, {"loss": loss.item(), "entropy": pi.entropy().mean().item()}


def a3c(config: A3CConfig, state: State, make_games: MakeGames) -> Reports:
    """Each worker gets a copy of the network, and shares the optimiser that holds the original."""
    for weight in state.network.parameters():  # Adam's running means must exist now, to be shared
        means = {"exp_avg": torch.zeros_like(weight), "exp_avg_sq": torch.zeros_like(weight)}
        state.optimiser.state.setdefault(weight, {"step": torch.zeros(()), **means})
    shared, copied = (config, state.optimiser), (state.network, make_games)
    with closing(workers(config.actors, a3c_worker, shared, copied)) as news:
        for reports in news:
            state.steps += len(reports) * config.rollout * config.copies
            yield from reports or [([], {})]  # even with no news, our caller gets its turn


def demo_a3c(seed: int, game: str = "CartPole-v1", steps: int = 80_000) -> list[float]:
    """Put the parts together, train, and return the score of every training episode."""
    torch.manual_seed(seed)
    config, make_game = A3CConfig(), lambda: gym.make(game)  # a wrapper of your own goes here
    sample: Any = make_game()
    encoder = small_encoder(sample.observation_space.shape, config.hidden)  # or yours, as wide
    network = ActorCritic(config, encoder, config.hidden, [sample.action_space.n])
    state = State(network, torch.optim.Adam(network.parameters(), config.lr, fused=True))
    return scores_of(a3c, config, state, make_game, steps)


# Try: python rlgames.py train --algo a3c --gae-lambda 0
# Every advantage now rests on the critic. In curves.png, see how far off it is at first.


# == Replay =======================================================================================
#
# Steps that follow each other look alike, and a network that trains on them in order forgets all
# the others. So we keep the recent past and learn from random batches of it (Lin, 1992). That also
# lets each step teach us many times.
#
# A row holds one observation, what the agent did there, and a link to the row that came next.
# Following n links gives n rewards, so news of a reward travels back n steps in one update.


class Batch(NamedTuple):
    """Stretches of n steps, from `obs` to `later_obs`."""

    rows: np.ndarray
    obs: Tensor  # (batch, ...)
    actions: Tensor  # (batch,)
    rewards: Tensor  # (n, batch)
    discounts: Tensor  # (n, batch)
    later_obs: Tensor  # (batch, ...)
    weights: Tensor  # (batch,): how much each one counts in the loss


class Replay:
    """A ring of rows, in which the newest overwrites the oldest."""

    def __init__(self, size: int, space: gym.Space) -> None:
        self.size, self.written = size, 0
        self.obs = np.zeros((size, *(space.shape or ())), space.dtype)
        self.action, self.next = np.zeros((2, size), np.int64)
        self.reward, self.discount = np.zeros((2, size), np.float32)

    def begin(self, obs: np.ndarray) -> np.ndarray:
        """Give each observation a row, and return the rows' numbers."""
        rows = np.arange(self.written, self.written + len(obs)) % self.size
        # Until an action is taken there, a row links to itself, pays nothing and discounts nothing.
        # So a walk that comes to an episode's last observation simply stays there.
        self.next[rows], self.reward[rows], self.discount[rows] = rows, 0, 1
        self.obs[rows] = obs
        self.written += len(obs)
        return rows

    def add(self, rows: np.ndarray, actions: Tensor, step: Step, gamma: float) -> np.ndarray:
        """Record the step that was taken from `rows`, and return the rows to act from next."""
        following = self.begin(step.outcome)
        self.action[rows], self.reward[rows] = actions.numpy(), step.reward
        self.discount[rows] = gamma * ~step.terminated  # a time-out still has a future
        self.next[rows] = following
        following[step.ended] = self.begin(step.obs[step.ended])
        return following

    def draw(self, count: int) -> np.ndarray:
        """Up to `count` random rows, among those where an action was taken."""
        rows = torch.randint(min(self.written, self.size), (count,)).numpy()
        return rows[self.next[rows] != rows]

    def seen(self, rows: np.ndarray) -> Any:
        return self.obs[rows]

    def sample(self, count: int, n: int, device: torch.device) -> Batch:
        """Stretches of n steps that start at random rows."""
        rows = np.empty(0, np.int64)
        while len(rows) < count:
            rows = np.append(rows, self.draw(2 * count))[:count]
        walk = [rows]
        for _ in range(n):
            walk.append(self.next[walk[-1]])
        path = np.array(walk[:-1])  # (n, batch)
        arrays: Any = self.seen(rows), self.action[rows], self.reward[path], self.discount[path]
        arrays += self.seen(walk[-1]), np.ones(count, np.float32)  # in the order of Batch's fields
        return Batch(rows, *(torch.as_tensor(array).to(device) for array in arrays))

    def learned(self, rows: np.ndarray, errors: Tensor) -> None:
        """Hear how wrong the network was. A subclass can favour such rows, and weigh them less."""


# Try: python rlgames.py train --algo dqn --replay-size 128
# leaves the agent with no more past than one batch. How much longer does it take?


# == Double DQN ===================================================================================
#
# Let Q(s, a) be the return that we get by taking a in s and playing well from then on. If we knew
# Q, the best policy would be *greedy*: take the highest Q. To learn about the other actions, we act
# at random with a chance ε. Q-learning (Watkins, 1989) keeps a table of guesses, and after each
# step moves one a little towards a better-informed guess, which is called *bootstrapping*:
#
#     Q(s, a)  ←  Q(s, a) + lr·(r + γ·max Q(s', ·) − Q(s, a))
#
# Most games have too many observations for a table, so DQN (Mnih et al., 2015) makes Q a network
# and the move a gradient step on a replayed batch. Two things then go wrong. The target shifts with
# every update, so we take it from a slow copy, the *target network*. And the max of noisy guesses
# is too high, so in double DQN (van Hasselt et al., 2016) one network picks the action and the
# other values it. With n real rewards before the guess, the target is
#
#     r[t] + ... + γⁿ⁻¹·r[t+n−1] + γⁿ·Q_target(s[t+n], argmax Q(s[t+n], ·))

Schedule = tuple[tuple[int, float], ...]


@dataclass(frozen=True)
class DQNConfig:
    gamma: float = 0.99  # the discount: what a reward is worth one step earlier
    lr: float = 5e-3  # the learning rate of Adam
    lr_decay: int = 4000  # if not 0, after N decisions the rate falls as 1/step, to a twentieth
    hidden: int = 64  # the width of the network's hidden layers
    copies: int = 8  # copies of the game played side by side
    batch_size: int = 128  # replayed steps in one update
    replay_size: int = 100_000  # observations that the replay keeps
    warmup: int = 500  # decisions before the first update
    update_every: int = 8  # decisions for each update
    n_step: int = 5  # real rewards in a target before it bootstraps
    n_step_decay: int = 0  # if not 0, n falls by one every N decisions, until it is 3
    gap: float = 0.0  # lower the worse actions' Q: at 0.5 they trail the best twice as far
    double: bool = True  # let one network pick the next action and the other value it
    dueling: bool = True  # learn Q as a state's value plus each action's advantage
    tau: float = 0.05  # soft target: the share of its distance to the network closed at each update
    target_every: int = 0  # if not 0, a hard target instead: a full copy every N decisions
    target_acts: bool = False  # the agent's policy is the target network, which is steadier
    epsilon: Schedule = ((0, 1.0), (8000, 0.03))  # the chance of a random action, as step:chance
    epsilon_decay: int = 0  # if not 0, epsilon falls from first to last as exp(-step/N) instead


class QNetwork(nn.Module):
    """Observations in, a Q-value for each action out."""

    def __init__(self, config: DQNConfig, encoder: nn.Module, width: int, actions: int) -> None:
        super().__init__()
        self.encoder, self.dueling = encoder, config.dueling
        self.head = nn.Linear(width, 1 + actions if self.dueling else actions)

    def forward(self, obs: Tensor) -> Tensor:
        out = self.head(self.encoder(obs.float()))
        if not self.dueling:
            return out  # (batch, actions)
        # Dueling (Wang et al., 2016): what any action teaches about the state, all actions share.
        value, advantages = out[:, :1], out[:, 1:]
        return value + advantages - advantages.mean(1, keepdim=True)


def dqn_loss(
    network: nn.Module, target: nn.Module, batch: Batch, double: bool, gap: float = 0.0
) -> tuple[Tensor, Tensor]:
    """How far Q(s, a) is from its target: the loss, and the error of each row."""
    with torch.no_grad():  # the guess moves towards the target, never the target towards the guess
        later_q = target(batch.later_obs)  # (batch, actions)
        best = (network(batch.later_obs) if double else later_q).argmax(1, keepdim=True)
        later_value = later_q.gather(1, best).squeeze(1)  # (batch,)
        wanted = discounted_returns(batch.rewards, batch.discounts, later_value)[0]
    all_q = network(batch.obs)
    q = all_q.gather(1, batch.actions.unsqueeze(1)).squeeze(1)  # (batch,)
    if gap:  # advantage learning (Baird, 1999): push the worse actions down, clear of the noise
        wanted -= gap * (all_q.amax(1) - q).detach()
    # The Huber loss is a square near 0 and a line further out, so no surprise can dominate.
    losses = nn.functional.huber_loss(q, wanted, reduction="none")
    return (batch.weights * losses).mean(), wanted - q.detach()


def exploration(config: DQNConfig, step: int) -> float:
    """ε. It starts high, since a new network's opinions are worth nothing."""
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
def blend(target: Iterable[Tensor], source: Iterable[Tensor], share: float) -> None:
    """Move the target's weights a share of the way to the source's."""
    for old, new in zip(target, source):
        old.lerp_(new, share)


@dataclass
class DQNState:
    network: QNetwork
    target: QNetwork
    optimiser: torch.optim.Optimizer
    replay: Replay
    steps: int = 0  # decisions so far, over all copies of the game


def dqn(config: DQNConfig, state: DQNState, make_games: MakeGames) -> Reports:
    """Choose actions, learn from the replay, take the actions, remember them, and again."""
    network, target, replay = state.network, state.target, state.replay
    weights, target_weights = list(network.parameters()), list(target.parameters())
    device, player = weights[0].device, target if config.target_acts else network
    with closing(make_games(config.copies)) as games:
        obs, _ = games.reset(seed=fresh_seed())
        rows = replay.begin(obs)
        while True:
            epsilon = exploration(config, state.steps)
            stats: dict[str, Any] = {"epsilon": epsilon}
            with torch.no_grad():
                q = player(torch.as_tensor(obs, device=device))  # (copies, actions)
            dice = torch.randint(q.shape[1], (config.copies,))
            actions = torch.where(torch.rand(config.copies) < epsilon, dice, q.argmax(1).cpu())
            if hasattr(games, "begin_step"):  # an emulator can move while we learn (Part II)
                games.begin_step(actions.numpy())

            # Intervals count decisions, however many copies play: t runs over the previous round's.
            for t in range(max(0, state.steps - config.copies) + 1, state.steps + 1):
                if t > config.warmup and t % config.update_every == 0:
                    batch = replay.sample(config.batch_size, lookahead(config, t), device)
                    loss, errors = dqn_loss(network, target, batch, config.double, config.gap)
                    state.optimiser.param_groups[0]["lr"] = learning_rate(config, t)
                    state.optimiser.zero_grad()
                    loss.backward()
                    state.optimiser.step()
                    replay.learned(batch.rows, errors)
                    stats["loss"] = loss.detach()
                    if not config.target_every:
                        blend(target_weights, weights, config.tau)
                if config.target_every and t % config.target_every == 0:
                    blend(target_weights, weights, 1.0)

            step = take(games, actions)
            obs, rows = step.obs, replay.add(rows, actions, step, config.gamma)
            state.steps += config.copies
            yield step.scores, stats


def demo_dqn(seed: int, game: str = "CartPole-v1", steps: int = 20_000) -> list[float]:
    """Put the parts together, train, and return the score of every training episode."""
    torch.manual_seed(seed)
    config, make_game = DQNConfig(), lambda: gym.make(game)  # a wrapper of your own goes here
    sample: Any = make_game()
    encoder = small_encoder(sample.observation_space.shape, config.hidden)  # or yours, as wide
    network = QNetwork(config, encoder, config.hidden, sample.action_space.n)
    optimiser = torch.optim.Adam(network.parameters(), config.lr, fused=True)
    replay = Replay(config.replay_size, sample.observation_space)
    state = DQNState(network, copy.deepcopy(network), optimiser, replay)
    return scores_of(dqn, config, state, make_game, steps)


# Try: python rlgames.py train --algo dqn --no-double --n-step 1 --stop-at inf --steps 50000
# and compare the predicted value in curves.png with the return that the agent really got.


# == Prioritized replay ===========================================================================
#
# Most replayed steps teach nothing: the network already predicts them well. So draw each row in
# proportion to how wrong the network last was about it (Schaul et al., 2016). That makes surprises
# look commoner than they are, and a weight w in the loss takes some or all of that bias out again:
#
#     P(i) ∝ |error(i)|^alpha      w(i) ∝ P(i)^−beta, with the batch's largest w at 1


@dataclass(frozen=True)
class PriorityConfig:
    prioritized: bool = False  # replay more often the steps that the network got wrong
    alpha: float = 0.6  # how much priorities count: 0 draws all steps alike
    beta: float = 0.4  # how much of the priorities' bias is corrected at first: 1 is all of it
    beta_steps: int = 1_000_000  # beta rises to 1 while N rows are stored; 0 holds it


class SumTree:
    """Draws a row in proportion to its priority, in O(log N). Each node sums 32 below it."""

    def __init__(self, size: int) -> None:
        self.levels = [np.zeros((math.ceil(size / 32), 32))]  # from the leaves up to the root
        while len(self.levels[-1]) > 1:
            self.levels.append(np.zeros((math.ceil(len(self.levels[-1]) / 32), 32)))

    def set(self, rows: np.ndarray, priorities: Any) -> None:
        for level in self.levels:
            level.ravel()[rows] = priorities
            rows = rows // 32
            priorities = level[rows].sum(1)

    def draw(self, count: int) -> np.ndarray:
        rows = np.zeros(count, np.int64)
        for level in reversed(self.levels):  # all walk down together, each choosing among 32
            edges = level[rows].cumsum(1)  # (count, 32)
            darts = torch.rand(count, 1).numpy() * edges[:, -1:]
            rows = 32 * rows + (edges <= darts).sum(1)
        return rows


class PrioritizedReplay(Replay):
    """A Replay that listens to the errors. An agent's loop cannot tell the two apart."""

    def __init__(self, size: int, space: gym.Space, config: PriorityConfig) -> None:
        super().__init__(size, space)
        self.config, self.tree, self.highest = config, SumTree(size), 1.0
        self.priority = self.tree.levels[0].ravel()[:size]  # the tree's leaves, as a column

    def begin(self, obs: np.ndarray) -> np.ndarray:
        rows = super().begin(obs)
        self.tree.set(rows, 0)  # nothing has happened there yet, so they are never drawn
        return rows

    def add(self, rows: np.ndarray, actions: Tensor, step: Step, gamma: float) -> np.ndarray:
        self.tree.set(rows, self.highest)  # so that a new step is soon replayed
        return super().add(rows, actions, step, gamma)

    def draw(self, count: int) -> np.ndarray:
        return self.tree.draw(count)

    def sample(self, count: int, n: int, device: torch.device) -> Batch:
        batch, config = super().sample(count, n, device), self.config
        beta = np.interp(self.written / (config.beta_steps or math.inf), (0, 1), (config.beta, 1))
        weights = torch.tensor(self.priority[batch.rows] ** -beta)
        return batch._replace(weights=(weights / weights.max()).float().to(device))

    def learned(self, rows: np.ndarray, errors: Tensor) -> None:
        sizes = np.nan_to_num(errors.abs().cpu().numpy())  # one NaN would spoil the tree's sums
        priorities = (sizes.astype(float) + 1e-3) ** self.config.alpha  # no row's chance is 0
        self.tree.set(rows, priorities)
        self.highest = max(self.highest, float(priorities.max()))


# Try: python rlgames.py train --algo dqn --env MountainCar-v0 --prioritized --beta 0 --beta-steps 0
# leaves the bias in. Does the predicted value in curves.png still match the real return?


# == RBI ==========================================================================================
#
# A greedy policy trusts Q most where it has been tried least, for rare actions have the wildest
# guesses. Rerouted Behavior Improvement (Sarafian, Tamar and Kraus, 2019) takes a safer step. It
# learns β(a), the *behaviour*: each action's mean chance under the policies that filled the replay.
# (It is not the priorities' beta.) The new policy gives each a chance π(a) not far from that:
#
#     π  =  argmax Σ_a π(a)·Q(s, a)      such that  c_min·β(a) ≤ π(a) ≤ c_max·β(a)
#
# The agent plays π, β learns to follow it, and so the policy improves in bounded steps. Q learns
# the value of π, squashed by h so that rewards need no clipping (Pohlen et al., 2018):
#
#     Q(s[t], a[t])  →  h( r[t] + ... + γⁿ⁻¹·r[t+n−1] + γⁿ·h⁻¹(Σ_a π(a)·Q_target(s[t+n], a)) )
#
# Workers that only play, the *actors*, feed one learner's prioritized replay. Each copy of the game
# has its own ε, the chance of straying from π. With `greedy` at 1, π is the greedy policy and
# the target is double DQN's. What is left is the idea of Ape-X (Horgan et al., 2018).


@dataclass(frozen=True)
class RBIConfig:
    gamma: float = 0.99  # the discount: what a reward is worth one step earlier
    lr: float = 3e-3  # the learning rate of Adam
    lr_decay: int = 10_000  # if not 0, after N decisions the rate falls as 1/step, to a twentieth
    hidden: int = 64  # the width of the network's hidden layers
    copies: int = 8  # copies of the game played side by side
    actors: int = 2  # worker processes, each with its own copies of the game
    rollout: int = 8  # steps that a worker plays before it fetches new weights
    batch_size: int = 128  # replayed steps in one update
    replay_size: int = 100_000  # observations that the replay keeps
    warmup: int = 500  # decisions before the first update
    update_every: int = 16  # decisions for each update
    n_step: int = 5  # real rewards in a target before it bootstraps
    tau: float = 0.15  # soft target: the share of its distance to the network closed at each update
    target_every: int = 0  # if not 0, a hard target instead: a full copy every N decisions
    publish_every: int = 64  # decisions between new weights for the actors
    c_min: float = 0.1  # an action keeps at least this multiple of its chance under the behaviour
    c_max: float = 2.0  # an action gets at most this multiple of its chance under the behaviour
    greedy: float = 0.1  # the share of the policy that goes to the highest Q with no bound
    smoothing: float = 0.00164  # each action's chance gives the others this share, so none dies out
    ladder: float = 0.4  # the copies' epsilons fall from this to its eighth power


def max_reroute(beta: Tensor, q: Tensor, c_min: float, c_max: float) -> Tensor:
    """Give each action its least, then hand out the rest from the best action down.

    With β = (0.7, 0.2, 0.1), Q = (0, 1, 5) and bounds of 0.5 and 1.5, π is (0.55, 0.3, 0.15).
    """
    order = q.argsort(dim=-1, descending=True, stable=True)  # (batch, actions), like all here
    room = (c_max - c_min) * beta.gather(-1, order)
    left = 1 - c_min - (room.cumsum(-1) - room)  # once the better actions have had their fill
    extra = left.clamp(min=0).minimum(room)
    return (c_min * beta).scatter_add(-1, order, extra)


def smooth(policy: Tensor, epsilon: float | Tensor) -> Tensor:
    """Move a share ε of each action's chance to the other actions."""
    return (1 - epsilon) * policy + epsilon * (1 - policy) / max(1, policy.shape[-1] - 1)


def improve(config: RBIConfig, q: Tensor, log_beta: Tensor) -> Tensor:
    """π: the rerouted behaviour, and a little greed, which lets a rare action recover quickly."""
    safe = max_reroute(smooth(log_beta.exp(), config.smoothing), q, config.c_min, config.c_max)
    return safe.lerp(nn.functional.one_hot(q.argmax(-1), q.shape[-1]).to(q), config.greedy)


def squash(x: Tensor) -> Tensor:
    """h(x) = sign(x)·(√(|x|+1) − 1) + x/1000, with no subtraction in which to lose digits."""
    return x / ((x.abs() + 1).sqrt() + 1) + x / 1000


def unsquash(y: Tensor) -> Tensor:
    """h⁻¹. With u = √(|x|+1) − 1, h is a quadratic: |y| = 1.002·u + u²/1000."""
    u = y / (0.501 + (0.501**2 + y.abs() / 1000).sqrt())  # its root, with y's sign
    return u * (u.abs() + 2)


class RBINetwork(nn.Module):
    """Observations in; the squashed Q and log β out, each (batch, actions)."""

    def __init__(self, encoder: nn.Module, width: int, actions: int) -> None:
        super().__init__()
        self.encoder, self.actions, self.memory_size = encoder, actions, 0
        self.head, self.behaviour = nn.Linear(width, 1 + actions), nn.Linear(width, actions)

    def heads(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Q is the state's value plus each action's advantage: dueling (Wang et al., 2016)."""
        value, advantages = self.head(features).split([1, self.actions], -1)
        logits = self.behaviour(features.detach())  # else β's large gradients would drown Q's
        return value + advantages - advantages.mean(-1, keepdim=True), logits.log_softmax(-1)

    def forward(self, obs: Any) -> tuple[Tensor, Tensor]:
        return self.heads(self.encoder(obs.float()))

    def step(self, obs: Tensor, memory: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For playing. A network with a memory would renew it here, and this one has none."""
        return *self.forward(obs), memory


def rbi_loss(
    config: RBIConfig, network: nn.Module, target: nn.Module, batch: Batch, played: Tensor
) -> tuple[Tensor, Tensor]:
    """The loss, and each row's error. `played` is the π that the actor had at each row."""
    with torch.no_grad():
        pi = improve(config, *network(batch.later_obs))  # today's, not the actor's of long ago
        later_value = unsquash((pi * target(batch.later_obs)[0]).sum(1))  # (batch,)
        wanted = squash(discounted_returns(batch.rewards, batch.discounts, later_value)[0])
    all_q, log_beta = network(batch.obs)
    q = all_q.gather(1, batch.actions.unsqueeze(1)).squeeze(1)  # (batch,)
    losses = nn.functional.huber_loss(q, wanted, reduction="none")
    losses = losses - (played * log_beta).sum(1)  # the cross-entropy, least where β is `played`
    # The errors are relative: 1 matters more where the value is 2 than where it is 200.
    errors = ((wanted - q).abs() + 0.01) / ((played * all_q).sum(1).abs() + 0.01)
    return (batch.weights * losses).mean(), errors.detach()


class Decision(NamedTuple):
    """What an actor tells of one step. These are arrays, since tensors travel by shared memory."""

    actions: np.ndarray  # (copies,)
    pi: np.ndarray  # (copies, actions)
    memory: np.ndarray  # (copies, memory_size), from before the step
    step: Step


class RBIReplay(PrioritizedReplay):
    """Also keeps the policy with which each row was played."""

    def __init__(self, size: int, space: gym.Space, config: PriorityConfig, actions: int) -> None:
        super().__init__(size, space, config)
        self.pi = np.zeros((size, actions), np.float32)

    def record(self, rows: np.ndarray, decision: Decision, gamma: float) -> np.ndarray:
        self.pi[rows] = decision.pi
        return self.add(rows, torch.as_tensor(decision.actions), decision.step, gamma)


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
    memory = torch.zeros(config.copies, network.memory_size)
    with closing(make_games(config.copies)) as games:
        obs, _ = games.reset(seed=fresh_seed())
        while True:
            if weights := fetch():
                network.load_state_dict(weights)
            first, decisions = obs, []
            for _ in range(config.rollout):
                with torch.no_grad():
                    q, log_beta, next_memory = network.step(torch.as_tensor(obs), memory)
                pi = improve(config, q, log_beta) if weights else torch.ones_like(q) / q.shape[1]
                actions = torch.multinomial(smooth(pi, epsilon), 1).squeeze(1)
                step = take(games, actions)
                decisions.append(Decision(actions.numpy(), pi.numpy(), memory.numpy(), step))
                obs, memory = step.obs, next_memory * torch.tensor(~step.ended)[:, None]
            yield number, first, decisions


def rbi_worker(board: dict, ready: Tensor, config: RBIConfig, network: Any, games: Any) -> Any:
    """An actor on this computer, where the learner publishes on a board in shared memory."""
    number = int(multiprocessing.current_process().name)
    return rbi_actor(config, number, network, lambda: board if ready else None, games)


@dataclass
class RBIState:
    network: RBINetwork
    target: RBINetwork
    optimiser: torch.optim.Optimizer
    replay: RBIReplay
    steps: int = 0  # decisions so far, over all copies of the game


def rbi(config: RBIConfig, state: RBIState, make_games: MakeGames) -> Reports:
    """The learner: store what an actor has played, learn from the replay, publish, and again.

    An actor waits until its last rollout is taken, and each rollout earns a fixed number of
    updates. So no queue grows, and neither side runs ahead, whichever is the slower.
    """
    network, target, replay = state.network, state.target, state.replay
    weights, target_weights = list(network.parameters()), list(target.parameters())
    device, player = weights[0].device, copy.deepcopy(network).cpu().eval()
    board = player.state_dict()  # the player's own tensors, so whatever it loads is published
    ready = torch.tensor(state.steps > config.warmup)
    rows, heard = {}, [-math.inf] * config.actors  # where each actor's games are, and since when
    shared, copied = (board, ready), (config, player, make_games)
    with closing(workers(config.actors, rbi_worker, shared, copied)) as news:
        for rollouts in news:
            scores, stats, before = [], {}, state.steps
            for number, first, decisions in rollouts:
                if replay.written - heard[number] > replay.size / 2:  # it is new, or long silent...
                    rows[number] = replay.begin(first)  # ...and its old rows may be overwritten
                for decision in decisions:
                    rows[number] = replay.record(rows[number], decision, config.gamma)
                    scores += decision.step.scores
                heard[number] = replay.written
                state.steps += config.rollout * config.copies

            for t in range(max(before, config.warmup) + 1, state.steps + 1):
                if t % config.update_every == 0:
                    batch = replay.sample(config.batch_size, config.n_step, device)
                    played = torch.as_tensor(replay.pi[batch.rows], device=device)
                    loss, errors = rbi_loss(config, network, target, batch, played)
                    state.optimiser.param_groups[0]["lr"] = learning_rate(config, t)
                    state.optimiser.zero_grad()
                    loss.backward()
                    state.optimiser.step()
                    replay.learned(batch.rows, errors)
                    stats = {"loss": loss.detach(), "entropy": -played.xlogy(played).sum(1).mean()}
                    if not config.target_every:
                        blend(target_weights, weights, config.tau)
                if config.target_every and t % config.target_every == 0:
                    blend(target_weights, weights, 1.0)
                if t % config.publish_every == 0:  # no lock: a mix of two versions plays as well
                    player.load_state_dict(network.state_dict())
                    ready.fill_(True)
            yield scores, stats


def demo_rbi(seed: int, game: str = "CartPole-v1", steps: int = 100_000) -> list[float]:
    """Put the parts together, train, and return the score of every training episode."""
    torch.manual_seed(seed)
    config, make_game = RBIConfig(), lambda: gym.make(game)  # a wrapper of your own goes here
    sample: Any = make_game()
    space, actions = sample.observation_space, int(sample.action_space.n)
    encoder = small_encoder(space.shape, config.hidden)  # or yours, as wide
    network = RBINetwork(encoder, config.hidden, actions)
    optimiser = torch.optim.Adam(network.parameters(), config.lr, fused=True)
    replay = RBIReplay(config.replay_size, space, PriorityConfig(prioritized=True, beta=1), actions)
    state = RBIState(network, copy.deepcopy(network), optimiser, replay)
    return scores_of(rbi, config, state, make_game, steps)


def bandit(chance: float, pulls: int = 10, trials: int = 200_000) -> dict[str, float]:
    """A slot machine has two arms, and the behaviour pulls the better one with this chance.

    From so many pulls we guess Q. What does one step of each kind then gain, on average?
    """
    means, spreads, beta = torch.tensor([[-1, 1], [1, 10], [1 - chance, chance]])
    pulled = nn.functional.one_hot((torch.rand(trials, pulls) < chance).long(), 2)
    paid = pulled * (means + spreads * torch.randn(trials, pulls, 2))
    q = paid.sum(1) / pulled.sum(1).clamp(min=1)  # (trials, arms); an untried arm is worth 0
    steps = {"greedy": torch.eye(2)[q.argmax(1)]}
    steps["rerouted"] = max_reroute(beta.expand_as(q), q, 0.1, 2)
    return {name: float(((pi - beta) @ means).mean()) for name, pi in steps.items()}


# Try: python -c "import rlgames; print(rlgames.bandit(0.8), rlgames.bandit(0.5))"
# The better arm is also the noisier. When does a greedy step do harm? Then race Ape-X's idea:
#      python rlgames.py train --algo rbi --greedy 1


# == Sequences ====================================================================================
#
# An LSTM learns from stretches of play, not single steps, and needs the memory that it had when the
# stretch began. R2D2 (Kapturowski et al., 2019) stores the actor's memory in the replay. But that
# came from older weights, so the learner first runs through a few earlier steps to refresh it, with
# no gradient: the *burn-in*. RBI's loss and loop stay, and --greedy 1 --lstm is R2D2's idea.
#
#     time:   | burn-in | the sequence, whose rows are learned | n more steps, for the targets |


@dataclass(frozen=True)
class SequenceConfig(RBIConfig):
    lstm: bool = False  # give the agent a memory, for games that do not show everything at once
    sequence: int = 8  # with --lstm, the steps in a replayed sequence; sequences overlap by half
    burn_in: int = 4  # with --lstm, the steps before a sequence that only refresh the memory


class Stretch(NamedTuple):
    """What stands for a batch of observations, for a network with a memory."""

    obs: Tensor  # (time, sequences, ...)
    wanted: Tensor  # (length, sequences): the times for which outputs are wanted
    memory: Tensor  # (sequences, memory_size): the actor's, at time 0
    past: Tensor  # (burn_in, sequences, ...): what was seen before time 0...
    past_memory: Tensor  # ...and the actor's memory before that
    has_past: Tensor  # (sequences, 1): not so at an episode's start


class RecurrentNetwork(RBINetwork):
    def __init__(self, encoder: nn.Module, width: int, actions: int) -> None:
        super().__init__(encoder, width, actions)
        self.lstm, self.memory_size = nn.LSTM(width, width), 2 * width

    def unroll(self, obs: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """The features of (time, batch, ...) observations, and the memory after the last."""
        features = self.encoder(obs.flatten(0, 1).float()).unflatten(0, obs.shape[:2])
        recalled, parts = self.lstm(features, [m.contiguous() for m in memory[None].chunk(2, -1)])
        return features + recalled, torch.cat(parts, -1)[0]

    def step(self, obs: Tensor, memory: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        features, memory = self.unroll(obs[None], memory)
        return *self.heads(features[0]), memory

    def forward(self, stretch: Stretch) -> tuple[Tensor, Tensor]:
        memory = stretch.memory
        if len(stretch.past):
            with torch.no_grad():
                _, refreshed = self.unroll(stretch.past, stretch.past_memory)
            memory = torch.where(stretch.has_past, refreshed, memory)
        features, _ = self.unroll(stretch.obs, memory)
        return self.heads(features.take_along_dim(stretch.wanted[..., None], 0).flatten(0, 1))


class SequenceReplay(RBIReplay):
    """Draws sequences. Each has its priority at its first row, and the other rows have none."""

    def __init__(self, *args: Any, shape: SequenceConfig, memory_size: int, **more: Any) -> None:
        super().__init__(*args, **more)
        self.length, self.burn_in = shape.sequence, shape.burn_in
        self.memory = np.zeros((self.size, memory_size), np.float32)
        self.time, self.previous = np.zeros((2, self.size), np.int64)
        self.newest_start = 0  # the count of rows written when a sequence last began

    def begin(self, obs: np.ndarray) -> np.ndarray:
        rows = super().begin(obs)
        self.time[rows], self.previous[rows] = 0, rows
        return rows

    def record(self, rows: np.ndarray, decision: Decision, gamma: float) -> np.ndarray:
        following = super().record(rows, decision, gamma)
        self.memory[rows] = decision.memory
        self.time[self.next[rows]], self.previous[self.next[rows]] = self.time[rows] + 1, rows
        starts_one = self.time[rows] % max(1, self.length // 2) == 0
        if self.written - self.newest_start > self.size // 4:  # a small replay must not run out
            starts_one[:] = True
        if starts_one.any():
            self.newest_start = self.written
        self.tree.set(rows[~starts_one], 0)
        return following

    def around(self, starts: np.ndarray, n: int) -> np.ndarray:
        """The rows of the burn-in, the sequence and n more steps, as (time, sequences)."""
        walk = [starts]
        for _ in range(self.length + n - 1):
            walk.append(self.next[walk[-1]])
        for _ in range(self.burn_in):
            walk.insert(0, self.previous[walk[0]])
        return np.array(walk)

    def sample(self, count: int, n: int, device: torch.device) -> Batch:
        """About `count` rows, from whole sequences. Those past an episode's end weigh nothing."""
        put = functools.partial(torch.as_tensor, device=device)
        starts = super().sample(max(1, count // self.length), 1, device)
        walk = self.around(starts.rows, n)
        past, path = walk[: self.burn_in], walk[self.burn_in :]
        has_past = (self.next[past] == walk[1 : self.burn_in + 1]).all(0)  # each leads to the next
        acted = self.next[path] != path
        seen = put(self.seen(walk.ravel())).unflatten(0, walk.shape)
        memory, past_memory = put(self.memory[path[0]]), put(self.memory[walk[0]])
        earlier = memory, seen[: self.burn_in], past_memory, put(has_past[:, None])

        def stretch(ahead: int) -> Any:  # a walk waits at an episode's end, but a memory would not
            times = np.minimum(ahead + np.arange(self.length)[:, None], acted.sum(0))
            return Stretch(seen[self.burn_in :][: ahead + self.length], put(times), *earlier)

        steps = np.array([path[k : k + self.length].ravel() for k in range(n)])  # (n, rows)
        facts = map(put, (self.action[steps[0]], self.reward[steps], self.discount[steps]))
        weights = (starts.weights * put(acted[: self.length])).ravel()
        return Batch(steps[0], stretch(0), *facts, stretch(n), weights)  # type: ignore[call-arg]

    def learned(self, rows: np.ndarray, errors: Tensor) -> None:
        """Mostly the worst row counts, or a long sequence would drown its one surprise."""
        acted = torch.as_tensor(self.next[rows] != rows).reshape(self.length, -1)
        errors = errors.cpu().reshape(acted.shape) * acted
        mixed = 0.9 * errors.amax(0) + 0.1 * errors.sum(0) / acted.sum(0)
        super().learned(rows[: len(mixed)], mixed)


# Try: python rlgames.py train --algo rbi --lstm --env .ci/blind.py:blind_cartpole
# That is CartPole with both velocities hidden. How far does the agent get without --lstm?


# ######################################### PART II. GAMES #########################################
#
# The agents do not change from here on. What changes is the game that they are shown.


@dataclass(frozen=True)
class GameConfig:
    crop: tuple[int, ...] = ()  # pixels to cut from a picture's edges, as top,bottom,left,right
    resize: int = 0  # if not 0, shrink a picture to at most N by N
    grey: bool = False  # take the colour out of a picture
    skip: int = 1  # frames of the game for each decision
    stack: int = 1  # the latest frames that make up an observation
    show_action: bool = False  # draw the last action into the top row of each frame
    noops: int = 0  # Atari and Mario: wait up to N frames at the start, so that episodes differ
    fire: bool = False  # Atari: press FIRE at the start of each life
    actions: str | None = None  # Mario: the set of moves: right (5), simple (7), complex (12), full
    shaping: str | None = None  # Mario: what a learner is paid for: score or progress
    stuck: int | None = None  # Mario: end after N decisions with no progress (default: 40 or 300)
    life_ends: bool = False  # for learning, a lost life is an end (the game must report its lives)
    life_reward: float = 0.0  # for learning, an extra reward on losing a life, such as -1
    clip_rewards: bool = False  # for learning, hold each reward between -1 and 1
    reward_scale: float = 1.0  # for learning, multiply each reward by this (Mario: 0.1 or 0.02)
    episode_cap: int | None = None  # cut episodes at N decisions (default: the game's, or 5000)
    idle_cap: int = 0  # if not 0, cut an episode after N decisions with no reward
    score_cap: float | None = None  # cut an episode once it has this score
    lift_limit: bool = False  # remove the game's own time limit (--episode-cap switches this on)


class UserError(ValueError):
    """Something that the user can put right. The message names the cause and the way out."""


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split()).rstrip(".") or type(error).__name__


# == Pixels =======================================================================================
#
# A picture has thousands of numbers, and what matters in it may be anywhere. A convolution looks
# for the same small pattern in every place, so it needs few weights. One picture shows no motion,
# so an observation is a *stack* of the latest frames (Mnih et al., 2015).
#
# On a laptop the time goes into the network's arithmetic. So by default we shrink frames to 42×42
# and use two light layers, which is a tenth of the work of the papers' network at 84×84.

# Each layer's (channels, kernel, stride), and the activation.
CONVOLUTIONS = {
    "light": ([(16, 6, 3), (32, 3, 2)], nn.ReLU),
    "nature": ([(32, 8, 4), (64, 4, 2), (64, 3, 1)], nn.ReLU),  # Mnih et al., 2015
    "a3c": ([(16, 8, 4), (32, 4, 2)], nn.ELU),  # Mnih et al., 2016, with the ELU of Mario agents
}


def pixel_encoder(shape: Sequence[int], width: int, name: str = "light") -> nn.Module:
    """Turns observations of (channels, height, width) into `width` features."""
    (convolutions, activation), (channels, *sides) = CONVOLUTIONS[name], shape
    layers: list[nn.Module] = []
    for outputs, kernel, stride in convolutions:
        if min(sides) < 2 * kernel:  # a small grid has no detail to spare
            kernel, stride = min(3, *sides), 1
        layers += [nn.Conv2d(channels, outputs, kernel, stride), activation(inplace=True)]
        channels, sides = outputs, [(side - kernel) // stride + 1 for side in sides]
    if name == "light":  # a second dense layer costs little, and relates far-apart things
        layers.append(small_encoder((channels, *sides), width))
    else:
        layers += [nn.Flatten(), nn.Linear(channels * math.prod(sides), width), activation()]
    encoder: Any = nn.Sequential(*layers)
    return encoder.to(memory_format=torch.channels_last)  # the same numbers, in a faster order


def channels_last(picture: np.ndarray) -> np.ndarray:
    """As (height, width, channels). The channels are the odd axis out, or else the shorter one."""
    a, b, c = np.atleast_3d(picture).shape
    channels_first = a != b and (b == c > 1 or a < c)
    return picture.transpose(1, 2, 0) if channels_first else np.atleast_3d(picture)


class Frames(gym.ObservationWrapper):
    """Crops, greys and shrinks a picture, and puts its channels first, as torch wants them."""

    def __init__(self, game: gym.Env, config: GameConfig) -> None:
        super().__init__(game)
        space: Any = game.observation_space
        height, width, channels = channels_last(space.low).shape
        top, bottom, left, right = config.crop or (0, 0, 0, 0)
        if top + bottom >= height or left + right >= width:
            raise UserError(f"--crop leaves nothing of a picture {height} high and {width} wide.")
        if config.grey and channels not in (1, 3):
            raise UserError(f"--grey needs a picture of 3 colours, not {channels}. Leave it out.")
        self.window = np.s_[top : height - bottom, left : width - right]
        self.grey = config.grey and channels == 3
        sides = width - left - right, height - top - bottom
        self.size = [min(side, config.resize or side) for side in sides]
        shape = 1 if self.grey else channels, *reversed(self.size)
        low, high = space.low.min(), space.high.max()
        self.observation_space = gym.spaces.Box(low, high, shape, space.dtype)

    def observation(self, obs: np.ndarray) -> np.ndarray:
        import cv2

        frame = channels_last(obs)[self.window]
        planes: Any = frame.transpose(2, 0, 1)
        planes = [cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY)] if self.grey else planes
        # Averaging over areas keeps a ball that is smaller than one of the new pixels, as a shade.
        return np.array([cv2.resize(p, self.size, interpolation=cv2.INTER_AREA) for p in planes])


class ShowAction(gym.Wrapper):
    """No picture shows which buttons are down, yet Mario's A jumps only if it was not already."""

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
        frame, *rest = self.env.step(action)
        lamps: Any = gym.spaces.flatten(self.action_space, action)  # one-hot
        width, space = frame.shape[2], self.observation_space
        white = space.high.max()  # type: ignore[attr-defined]
        if not 0 < white < 1e30:  # the frame has no upper bound to speak of
            white = 1
        frame[:, 0] = lamps[np.arange(width) * len(lamps) // width] * white
        return frame, *rest  # type: ignore[return-value]


def stacked(game: gym.Env, stack: int) -> gym.Env:
    """The latest frames, oldest first, joined along their first axis. A new episode repeats one."""
    first, *rest = game.observation_space.shape or ()
    game = gym.wrappers.FrameStackObservation(game, stack)
    return gym.wrappers.ReshapeObservation(game, (stack * first, *rest))


class FrameReplay(Replay):
    """Stacks overlap, so a row keeps only its newest frame, and a link back to the row before."""

    def __init__(self, size: int, space: Any, stack: int, **options: Any) -> None:
        self.stack, self.channels = stack, space.shape[0] // stack
        low, high = space.low[: self.channels], space.high[: self.channels]
        super().__init__(size, gym.spaces.Box(low, high, dtype=space.dtype), **options)
        self.previous = np.zeros(size, np.int64)

    def keep_frames_on(self, device: torch.device) -> None:
        """Call it while the replay is empty. Then no batch of pictures has to travel to a GPU."""
        self.obs = torch.empty_like(torch.as_tensor(self.obs), device=device)  # type: ignore

    def begin(self, obs: np.ndarray) -> np.ndarray:
        frames: Any = obs[:, -self.channels :]
        if isinstance(self.obs, Tensor):
            frames = torch.as_tensor(frames, device=self.obs.device)
        rows = super().begin(frames)
        self.previous[rows] = rows  # so a walk back stays at an episode's first frame
        return rows

    def add(self, rows: np.ndarray, actions: Tensor, step: Step, gamma: float) -> np.ndarray:
        following = super().add(rows, actions, step, gamma)
        self.previous[self.next[rows]] = rows
        return following

    def history(self, rows: np.ndarray) -> np.ndarray:
        walk = [rows]
        while len(walk) < self.stack:
            walk.insert(0, self.previous[walk[0]])
        return np.array(walk).T  # (batch, stack)

    def draw(self, count: int) -> np.ndarray:
        rows = super().draw(count)
        ages = (self.written - 1 - self.history(rows)) % self.size
        return rows[(np.diff(ages) <= 0).all(1)]  # or an earlier frame has been overwritten

    def seen(self, rows: np.ndarray) -> Any:
        return self.obs[self.history(rows)].reshape(len(rows), -1, *self.obs.shape[2:])


# The extensions know nothing of each other, so they combine.
class PrioritizedFrameReplay(FrameReplay, PrioritizedReplay): ...


class RBIFrameReplay(FrameReplay, RBIReplay): ...


class SequenceFrameReplay(FrameReplay, SequenceReplay): ...


# Try: python rlgames.py train --algo dqn --env PongNoFrameskip-v4 --stack 1
# The agent sees where the ball is, but not where it is going. How far does that get it?


# == Atari ========================================================================================
#
# The Atari 2600's games are the field's common yardstick (Bellemare et al., 2013). Some objects are
# drawn only in every other frame, so a decision sees the brighter of its last two. And a game with
# no randomness could be learned by heart, so it starts after a random wait. Ids such as ALE/Pong-v5
# add *sticky actions*: in one frame of four, the joystick stays as it was (Machado et al., 2018).
# The ids that end in NoFrameskip-v4 do not.


def register_atari(name: str) -> None:
    """Make the Atari ids known, if `name` may be one of them."""
    if name in gym.registry or ":" in name:
        return
    if importlib.util.find_spec("ale_py"):
        importlib.import_module("ale_py")
    elif re.search("^ALE/|NoFrameskip", name):
        raise UserError(f'{name} needs an emulator. In the clone, run: pip install ".[atari]"')


def atari_options(grey: bool) -> dict[str, Any]:
    """For gym.make. We skip frames ourselves, and a grey one is six times as quick to fetch."""
    import ale_py

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)  # or each process prints a banner
    return {"frameskip": 1, "obs_type": "grayscale" if grey else "rgb"}


class Fire(gym.Wrapper):
    """Some games wait for FIRE before each life. Without it, nothing would ever happen."""

    def reset(self, **how: Any) -> tuple[Any, dict]:
        self.env.reset(**how)
        self.button = self.get_wrapper_attr("get_action_meanings")().index("FIRE")
        obs, *_, info = self.env.step(self.button)
        self.lives = info["lives"]
        return obs, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        more: Any = 0
        if info["lives"] < self.lives and not (terminated or truncated):
            obs, more, terminated, truncated, info = self.env.step(self.button)
        self.lives = info["lives"]
        return obs, reward + more, terminated, truncated, info


def atari(game: Any, config: GameConfig) -> gym.Env:
    """Random starts, skipped frames and FIRE. The screen keeps its size: Frames shrinks it."""
    own_skip = game.unwrapped.spec.kwargs.get("frameskip", 4) if game.unwrapped.spec else 4
    if own_skip != 1 and config.skip not in (4, own_skip):
        raise UserError("this game skips frames by itself. For --skip, make it with frameskip=1.")
    if config.lift_limit:
        game.unwrapped.ale.setInt("max_num_frames_per_episode", 0)
        game.unwrapped.load_game()
    buttons = game.unwrapped.get_action_meanings()
    height, width, *colours = game.observation_space.shape
    game = gym.wrappers.AtariPreprocessing(
        game,
        noop_max=config.noops if "NOOP" in buttons else 0,
        frame_skip=config.skip if own_skip == 1 else 1,  # never skip twice
        screen_size=(width, height),
        grayscale_obs=config.grey or not colours,
    )
    game.metadata = game.metadata | {"render_fps": max(1, 60 // config.skip)}
    return Fire(game) if config.fire and "FIRE" in buttons else game


# Try: python rlgames.py train --algo dqn --env ALE/Breakout-v5 --no-fire --minutes 10
# Now the agent has to find out for itself how to serve. Does it?


# == Mario ========================================================================================
#
# In Super Mario Bros the aim is the flag at the level's right end. It is a thousand frames away,
# and random play never sees it, so a reward at the flag alone would teach nothing. We pay for each
# pixel of the way instead. An episode is one life on one level, and its score is the distance: a
# leap through a pipe adds nothing to it, and going round a castle's maze again does.

A, B, UP, DOWN, LEFT, RIGHT = 1, 2, 16, 32, 64, 128  # the controller's bits. A jumps, and B runs.
RIGHTWARDS, LEFTWARDS = ([way, way + A, way + B, way + A + B] for way in (RIGHT, LEFT))
MARIO_ACTIONS = {
    "right": [0, *RIGHTWARDS],
    "simple": [0, *RIGHTWARDS, A, LEFT],
    "complex": [0, *RIGHTWARDS, A, *LEFTWARDS, DOWN, UP],
    "full": [0, UP, DOWN, *LEFTWARDS, *RIGHTWARDS, A, B, A + B],
}
MARIO_ID = re.compile(r"SuperMarioBros-([1-8])-([1-4])-v0")


def progress_reward(moved: int, points: int, seconds: int, won: bool, lost: bool) -> float:
    return moved / 2 + min(0.5, points / 1000) - seconds / 100 - lost


def score_reward(moved: int, points: int, seconds: int, won: bool, lost: bool) -> float:
    return (moved + points / 40 - seconds + 350 * won - 50 * lost) / 10


# A *shaping* is a reward made for the learner. Here is each one's formula, its default for `stuck`,
# and the `reward_scale` that pays 1 for 100 pixels.
SHAPINGS = {"progress": (progress_reward, 300, 0.02), "score": (score_reward, 40, 0.1)}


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
        self.observation_space = gym.spaces.Box(0, 255, self.nes.screen.shape, np.uint8)
        self.action_space = gym.spaces.Discrete(256)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.nes.reset()
        obs, *_, info = self.step(0)
        return obs, info

    def step(self, buttons: Any) -> tuple[Any, float, bool, bool, dict]:
        info = self.nes.step(buttons)[-1]  # the packages' rewards differ, so we make our own
        facts = {name: info[name] for name in ("x_pos", "score", "time", "world", "stage")}
        return self.nes.screen, 0, self.nes.done, False, facts | {"flag_get": info["flag_get"]}

    def render(self) -> Any:
        return self.nes.screen.copy()

    def close(self) -> None:
        with suppress(ValueError):  # it was closed already
            self.nes.close()


def mario_level(name: str) -> Callable[[], gym.Env]:
    if not (level := MARIO_ID.fullmatch(name)):
        raise UserError(f"{name} is no level. Use SuperMarioBros-1-1-v0, or any up to 8-4-v0.")
    if not importlib.util.find_spec("gym_super_mario_bros"):
        raise UserError(f'{name} needs an emulator. In the clone, run: pip install ".[mario]"')
    return functools.partial(Console, int(level[1]), int(level[2]))


class Mario(gym.Wrapper):
    """Random starts, a few moves and skipped frames. The rewards add up to the distance reached."""

    def __init__(self, game: gym.Env, config: Any) -> None:
        super().__init__(game)
        self.config, self.moves = config, MARIO_ACTIONS[config.actions]
        self.shaping, self.patience = SHAPINGS[config.shaping][:2]
        self.action_space = gym.spaces.Discrete(len(self.moves))
        self.metadata = game.metadata | {"render_fps": max(1, 60 // config.skip)}

    def reset(self, **how: Any) -> tuple[Any, dict]:
        obs, self.info = self.env.reset(**how)
        for _ in range(self.np_random.integers(self.config.noops + 1)):
            obs, *_, self.info = self.env.step(0)
        self.place, self.furthest, self.stuck = self.info["x_pos"], 0, 0
        return obs, self.info | {"lives": 1}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        before, moved = self.info, 0
        for _ in range(self.config.skip):
            obs, _, over, _, info = self.env.step(self.moves[action])
            leap, self.info = info["x_pos"] - self.info["x_pos"], info
            moved += leap if abs(leap) <= 8 else 0  # nobody runs so fast: it is a pipe or a glitch
            if over:
                break
        self.place += moved
        gain = max(0, self.place - self.furthest)
        self.furthest, self.stuck = self.furthest + gain, 0 if gain else self.stuck + 1
        stuck = not over and self.stuck >= (self.config.stuck or self.patience)
        won = bool(info["flag_get"])  # the emulator calls this an end, just as it does a death
        points, seconds = info["score"] - before["score"], max(0, before["time"] - info["time"])
        lost = (over or stuck) and not won
        shaped = self.shaping(moved, points, seconds, won, lost)
        details = {"shaped_reward": float(shaped), "completed": won, "game_score": info["score"]}
        return obs, gain, over or stuck, False, info | details | {"lives": int(not lost)}


# Try: python rlgames.py train --algo dqn --env SuperMarioBros-1-1-v0 --actions full --minutes 20
# With 14 moves, most of them no use here, how much later does the agent get as far?


# == Reading a score ==============================================================================
#
# A game on the desktop has no `step` that returns a reward. All that we have is the number on its
# screen. Reading any text is hard, but one game draws ten digits in one colour, always alike. So we
# cut them out of a few pictures whose text we are told, and look for those shapes in the others.

Example = tuple[str, np.ndarray]  # a score's text, and its picture


def cut_apart(ink: np.ndarray, count: int) -> list[tuple[int, int]]:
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

    def __init__(self, examples: list[Example], colour: np.ndarray, reach: float) -> None:
        self.colour, self.reach = colour.astype(np.float32), reach
        self.shapes: list[tuple[str, np.ndarray]] = []
        self.anchors = []  # a score grows from its left end, its right end or its middle
        for text, picture in examples:
            spans = cut_apart(ink := self.ink(picture), len(text))
            self.anchors.append([spans[0][0], spans[-1][1], (spans[0][0] + spans[-1][1]) / 2])
            for character, (left, right) in zip(text, spans):
                known = [shape for c, shape in self.shapes if c == character]
                if len(known) < 4 and not any(np.array_equal(s, ink[:, left:right]) for s in known):
                    self.shapes.append((character, ink[:, left:right].copy()))
        self.padded = max(len(text) * text.startswith("0") for text, _ in examples)
        self.missing = sorted(set("0123456789") - {character for character, _ in self.shapes})
        self.slack = 0.06 if self.missing else 0.4  # or an unknown 8 would pass for a smudged 6

    def ink(self, picture: np.ndarray) -> np.ndarray:
        """1 where the picture has the digits' colour, and 0 where it has any other."""
        distance = np.linalg.norm(picture - self.colour, axis=2)
        return np.clip(2 - 2 * distance / np.float32(self.reach), 0, 1)

    def lay_out(self, ink: np.ndarray) -> list[tuple[int, int]]:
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
        best, rows = np.zeros(len(gains)), [list[tuple[int, int]]()]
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

    def text(self, picture: np.ndarray) -> str:
        """What the picture says. Nothing, if it is blank, smudged, covered or out of place."""
        row, drawn = self.lay_out(ink := self.ink(picture)), np.zeros_like(ink)
        spans = [slice(x, x + self.shapes[i][1].shape[1]) for i, x in row]
        for (i, _), span in zip(row, spans):
            drawn[:, span] = np.maximum(drawn[:, span], self.shapes[i][1])
        if len(row) < max(1, self.padded):
            return ""
        errors, size = ((ink - drawn) ** 2).sum(0), np.mean([(s**2).sum() for _, s in self.shapes])
        clean = all(errors[span].sum() < self.slack * size for span in spans)
        clean &= np.delete(errors, np.r_[tuple(spans)]).sum() < 0.4 * size  # no digit is left over
        left, right = spans[0].start, spans[-1].stop
        drift = np.abs(np.subtract(self.anchors, [left, right, (left + right) / 2])).min()
        placed = drift < 0.6 * max(shape.shape[1] for _, shape in self.shapes)
        return "".join(self.shapes[i][0] for i, _ in row) if clean and placed else ""

    def read(self, picture: np.ndarray) -> int | None:
        number = re.fullmatch(r"-?\d+", re.sub(r"[^\d-]", "", self.text(picture)))
        return int(number[0]) if number else None


def common_colours(pixels: np.ndarray, count: int) -> list[np.ndarray]:
    """The commonest of (pixels, 3), with near shades taken as one."""
    _, shades, counts = np.unique(pixels // 32, axis=0, return_inverse=True, return_counts=True)
    return [np.median(pixels[shades.ravel() == i], axis=0) for i in np.argsort(-counts)[:count]]


def learn_digits(examples: list[Example]) -> ScoreReader:
    """The digits' colour is one that is in every picture, but seldom on its rim."""
    pictures, inks = np.array([picture for _, picture in examples], np.float32), []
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
        "zeros too, with a small margin around it. If an earlier example was wrong, use "
        "calibrate --forget digits."
    )


# Try: open the picture that `calibrate` draws. What would the reader make of a score that flashes?


# == Profiles =====================================================================================
#
# Where is the score? Which keys count, and how does game over look? That differs for every desktop
# game, so it is data and not code: a *profile*, the TOML file that `calibrate` writes. Its entries
# are the fields below, and each is checked as it is read.

Region = tuple[int, int, int, int]
Sign = tuple[Region, np.ndarray]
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
    window: Sequence[int] = (0, 0)  # where the window's corner was; a launched copy is put there
    player: Sequence[Sequence[int]] = ()  # colours that only the player has; the view follows them
    anchor: Sequence[float] = (0.5, 0.5)  # where the view keeps the player: shares across and down
    rate: float = 10  # decisions a second
    countdown: float = 3  # seconds before the first key
    max_rise: float = 100  # a larger rise of the score is a misread, until it is read three times
    max_fall: float = 30  # the same for a fall

    @property
    def regions(self) -> list[Region]:
        return [self.field, self.score, *(region for region, _ in self.game_over)]

    @property
    def virtual(self) -> bool:
        """Whether each copy of the game gets a display of its own."""
        return bool(self.launch) and sys.platform == "linux"


def checked(value: Any, kind: Any, holds: Callable[[Any], Any] = lambda _: True) -> Any:
    if isinstance(value, bool) or not isinstance(value, kind) or not holds(value):
        raise ValueError(f"not {value!r:.40}")
    return value


def list_of(read: Callable, least: int = 0, most: float = math.inf) -> Callable[..., list]:
    return lambda items: [*map(read, checked(items, list, lambda x: least <= len(x) <= most))]


def between(low: float, high: float, kind: Any = int | float) -> Callable[[Any], Any]:
    return lambda value: checked(value, kind, lambda number: low <= number <= high)


def as_key(name: Any) -> str:
    known = [*KEY_NAMES, *(f"f{n}" for n in range(1, 13)), *map(chr, range(33, 127))]
    return checked(name, str, lambda name: name.lower() in known).lower()


def as_region(value: Any) -> Region:
    numbers = list_of(between(-1e5, 1e5, int), 4, 4)(value)
    return tuple(checked(numbers, list, lambda region: min(region[2:]) > 3))


def as_picture(text: Any) -> np.ndarray:
    from PIL import Image

    return np.array(Image.open(io.BytesIO(base64.b64decode(text)), formats=["PNG"]).convert("RGB"))


def as_sign(table: Any) -> Sign:
    checked(table, dict, lambda table: table.keys() == {"at", "picture"})
    region, picture = as_region(table["at"]), as_picture(table["picture"])
    return checked(region, tuple, lambda _: picture.shape[1::-1] == region[2:]), picture


def as_example(table: Any) -> Example:
    checked(table, dict, lambda table: table.keys() == {"reads", "picture"})
    text = checked(table["reads"], str, lambda text: re.search(r"\d", text))
    return "".join(text.split()), as_picture(table["picture"])


# How to read each entry of a profile, and what to tell a user whose entry cannot be read.
A_KEY = f"a letter, a digit, f1 to f12 or one of {', '.join(KEY_NAMES)}"
A_REGION = "[left, top, width, height] in whole pixels, at least 4 by 4"
ENTRIES: dict[str, tuple[Callable[[Any], Any], str]] = {
    "field": (as_region, A_REGION),
    "score": (as_region, A_REGION),
    "keys": (list_of(list_of(as_key, 1), 1), f'groups such as [["a", "d"], ["z"]], of {A_KEY}'),
    "digits": (list_of(as_example, 1), "tables with reads and picture, as calibrate writes them"),
    "game_over": (list_of(as_sign), "tables with at and picture, as calibrate writes them"),
    "restart": (list_of(as_key), f"a list of keys, each {A_KEY}"),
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


def read_entries(path: Path, table: dict[str, Any]) -> dict[str, Any]:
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
    pressed = [*itertools.chain(*entries.get("keys", [])), *entries.get("restart", [])]
    if (stop := entries.get("stop", Profile.stop)) in (*pressed, entries.get("pause")):
        raise UserError(f'in {path}, the game needs the stop key, {stop}. Add stop = "f12".')
    for _, picture in entries.get("digits", []):
        if picture.shape[1::-1] != entries.get("score", ())[2:]:
            raise UserError(f"in {path}, digits and score differ in size. Calibrate with --score.")
    return entries


def read_profile(path: str | Path) -> Profile:
    entries = read_entries(path := Path(path).expanduser(), read_toml(path).unwrap())
    for name in ("field", "score", "keys", "digits"):
        if name not in entries:
            raise UserError(f"{path} has no {name} yet. Add it with: rlgames calibrate {path}")
    entries["digits"] = learn_digits(entries["digits"])
    return Profile(path.absolute(), **entries)


# Try: halve `rate` in a profile. Each decision counts for more, but there are half as many.


# == Screen and keyboard ==========================================================================
#
# A program with no API can still be seen, and can still hear keys. But one screen and keyboard are
# one copy of a game. So on Linux each copy can have a *virtual display*: a screen that exists only
# in memory, with a keyboard of its own. One computer can run dozens.

CONNECTING = threading.Lock()


@functools.cache  # so a worker is sent this function's name, for it cannot be sent a lock
def connecting() -> threading.Lock:
    return CONNECTING


class Stopped(KeyboardInterrupt, Exception):
    """Like Ctrl-C, which a terminal cannot hear while a game has the focus. Workers pass it on."""

    def __str__(self) -> str:
        return "the stop key was pressed"


class Terminated(SystemExit):
    """Our own exit after SIGTERM or SIGHUP, as opposed to a game's call of sys.exit."""


def terminate(number: int, _: Any = None) -> NoReturn:
    raise Terminated(128 + number)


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
        with connecting(), mock.patch.dict(os.environ, {"DISPLAY": display} if display else {}):
            import mss

            try:
                self.camera = mss.MSS()  # first, as it makes Windows count in real pixels
                from pynput import keyboard
            except (ImportError, mss.ScreenShotError) as error:
                raise UserError(f"cannot see a screen: {one_line(error)}. Check DISPLAY.") from None
            self.library, self.keyboard, self.down = keyboard, keyboard.Controller(), set[str]()

    def grab(self, regions: Sequence[Region]) -> list[np.ndarray]:
        """An RGB picture of each region, all from one instant."""
        import cv2

        whole = self.camera.monitors[0]
        width, height = whole["width"], whole["height"]
        for x, y, w, h in regions:
            if not (0 <= x - whole["left"] <= width - w and 0 <= y - whole["top"] <= height - h):
                raise UserError(
                    f"the region {[x, y, w, h]} is off the screen, which is {width} by {height}. "
                    "Calibrate again."
                )
        left, top = (min(region[i] for region in regions) for i in (0, 1))
        right, bottom = (max(region[i] + region[i + 2] for region in regions) for i in (0, 1))
        shot = np.asarray(self.camera.grab((left, top, right, bottom)))
        if shot.shape[1] != right - left:  # a high-DPI screen gives more pixels than we asked for
            shot = cv2.resize(shot, (right - left, bottom - top), interpolation=cv2.INTER_AREA)
        parts = (shot[y - top : y - top + h, x - left : x - left + w] for x, y, w, h in regions)
        return [cv2.cvtColor(part, cv2.COLOR_BGRA2RGB) for part in parts]

    def key(self, name: str) -> Any:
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

    def listen(self, name: str, call: Callable[[], None]) -> Any:
        """A thread that makes the call whenever this key is pressed, in whichever window."""
        key = self.library.KeyCode.from_char(name) if len(name) == 1 else self.key(name)
        return self.library.Listener(on_press=lambda pressed: call() if pressed == key else None)

    def close(self) -> None:
        with suppress(Exception):  # if the display has gone, so have its keys
            self.hold()
            self.camera.close()
        if connection := vars(self.keyboard).pop("_display", None):
            with suppress(Exception):  # pynput would close it too late, and complain
                connection.close()


def start_program(stack: ExitStack, words: Sequence[str], **options: Any) -> subprocess.Popen:
    """Run a program until the stack closes. Linux ends it even if we are killed."""
    if not shutil.which(words[0], path=options.get("env", os.environ).get("PATH")):
        raise UserError(f"cannot find the program {words[0]}. Install it, or give its full path.")
    # Linux ties a program to the thread that starts it, so that one has to live as long.
    starter = stack.enter_context(ThreadPoolExecutor(1))
    tie = ["setpriv", "--pdeathsig", "TERM"] if shutil.which("setpriv") else []
    options = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL) | options
    start = functools.partial(subprocess.Popen, [*tie, *words], start_new_session=True, **options)
    program = stack.enter_context(starter.submit(start).result())

    @stack.callback
    def end() -> None:
        with suppress(psutil.Error):
            family = [parent := psutil.Process(program.pid), *parent.children(recursive=True)]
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


def launch(stack: ExitStack, profile: Profile) -> tuple[subprocess.Popen, str | None]:
    """Start the game, on a new display if we can. Returns the program and that display."""
    # With this folder first, "python" in a launch command is the Python that runs us.
    path = os.pathsep.join([os.path.dirname(sys.executable), os.getenv("PATH", "")])
    env, display = os.environ | {"PATH": path}, None
    if profile.virtual:
        sides = (max(r[i] + r[i + 2] for r in profile.regions) + 400 for i in (0, 1))
        env["DISPLAY"] = display = virtual_display(stack, *sides)
        for name in ("WAYLAND_DISPLAY", "SDL_VIDEODRIVER"):  # each would send the game elsewhere
            env.pop(name, None)
    first, *rest = profile.launch
    first = str(profile.path.parent / Path(first).expanduser()) if os.path.dirname(first) else first
    program = start_program(stack, [first, *rest], env=env, cwd=profile.path.parent)
    deadline = time.monotonic() + 60
    while display and not place_window(display, profile.window):
        if program.poll() or time.monotonic() > deadline:
            raise UserError(f"{shlex.join(profile.launch)} opened no window. Try it in a terminal.")
        time.sleep(0.05)
    return program, display


# Try: give `train` a profile with a launch command and --copies 1, then 16. Watch the steps/s.


# == Desktop games ================================================================================
#
# Now any program can be a game: grab the screen, press keys, and pay the change in the score. What
# is new is that such a game does not wait for us. So decisions keep to a steady beat, and when the
# agent is busy with something else, a watchdog takes its hands off the keys.

VIEW = 96  # the side of the picture that a desktop game gives, before Frames shrinks it further
LIKE = 0.7  # the likeness at which a sign counts as shown
PATIENCE = 3  # seconds with no score in sight until we give up. A restart gets five times as long.


def likeness(a: np.ndarray, b: np.ndarray) -> float:
    """1 for equal pictures, and about 0 or less for unrelated ones."""
    import cv2

    contrast = np.square([cv2.meanStdDev(a)[1], cv2.meanStdDev(b)[1]]).mean()
    return 1 - cv2.norm(a, b, cv2.NORM_L2SQR) / a.size / (2 * contrast + 50)


class View:
    """Turns the field into a small picture. If we know the player's colours, it follows the player.

    Then "a ledge just above me" looks the same everywhere, and has to be learned only once. A small
    picture shows speed poorly, so four shades along the bottom give the player's place and speed.
    """

    def __init__(self, profile: Profile) -> None:
        self.colours, self.rate = np.array(profile.player, float), profile.rate
        self.anchor = profile.anchor
        self.place: Any = None  # as shares of the field's width and height

    def __call__(self, field: np.ndarray) -> np.ndarray:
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
        self.low, self.high = -profile.max_fall, profile.max_rise
        self.first = self.score = score
        self.doubted: list[int] = []

    def update(self, reading: int | None) -> int:
        """Hear what was read, and return the change in the score."""
        if reading is None:
            return 0
        if not self.low <= reading - self.score <= self.high:
            self.doubted = [n for n in self.doubted if self.low <= reading - n <= self.high]
            self.doubted.append(reading)
            if len(self.doubted) < 3:
                return 0
        change, self.score, self.doubted = reading - self.score, reading, []
        return change


class DesktopGame(gym.Env):
    """The game of a profile, as a Gymnasium environment. It touches nothing until `reset`.

    An action has a part for each group of keys: 0 for none of them, or n for the nth. `info` holds
    the `score` on the screen, and the share of the episode's steps that came `late`.
    """

    def __init__(self, profile: str | Path | Profile, render_mode: str | None = None) -> None:
        self.profile = profile if isinstance(profile, Profile) else read_profile(profile)
        self.observation_space = gym.spaces.Box(0, 255, (VIEW, VIEW, 3), np.uint8)
        self.action_space = gym.spaces.MultiDiscrete([len(k) + 1 for k in self.profile.keys])
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": self.profile.rate}
        self.render_mode, self.stack, self.lock = render_mode, ExitStack(), threading.RLock()
        self.screen: Any = None
        self.digits = np.empty(0)  # the picture of the score that was read last
        self.hurry = False  # leave a restart to the next steps, so that other copies need not wait

    def open(self) -> None:
        profile, stack = self.profile, self.stack
        self.over = self.stopped = self.resting = self.paused = False
        self.due, self.last_read, self.program = math.inf, time.monotonic(), None
        self.program, display = launch(stack, profile) if profile.launch else (None, None)
        self.screen = stack.enter_context(closing(Screen(display)))
        atexit.register(self.close)
        stack.callback(atexit.unregister, self.close)
        self.look()
        if not display:
            self.take_over()
        closed = threading.Event()
        stack.callback(closed.set)
        threading.Thread(target=self.watchdog, args=[closed], daemon=True).start()

    def take_over(self) -> None:
        """These are the user's own keys. Give warning, and a way to get them back."""
        self.stack.enter_context(suppress(ValueError))  # only the main thread may set a handler
        for number in filter(None, (signal.SIGTERM, getattr(signal, "SIGHUP", None))):
            if signal.getsignal(number) == signal.SIG_DFL:  # which would leave the keys down
                with suppress(ValueError):
                    signal.signal(number, terminate)
                    self.stack.callback(signal.signal, number, signal.SIG_DFL)
        self.stack.enter_context(self.screen.listen(self.profile.stop, self.stop))
        for left in range(math.ceil(self.profile.countdown), 0, -1):
            warning = f"Click on the game. Keys in {left} s; {self.profile.stop} stops them."
            tqdm.write(warning, file=sys.stderr)
            time.sleep(1)

    def stop(self) -> None:
        self.stopped = True
        with self.lock:
            self.screen.hold()

    def watchdog(self, closed: threading.Event) -> None:
        while not closed.wait(0.1):
            with self.lock, suppress(Exception):  # the next step meets any trouble, and tells of it
                overdue = time.monotonic() - self.due > max(0.15, 1 / self.profile.rate)
                if overdue and not (self.resting or self.stopped or closed.is_set()):
                    self.resting = True
                    self.screen.hold()
                    self.look()
                    if self.profile.pause and self.reading is not None and not self.over:
                        self.screen.tap(self.profile.pause)
                        self.paused = True
                        time.sleep(0.035)  # or a tap that follows at once passes for the same one

    def look(self) -> None:
        if self.program and self.program.poll():
            raise UserError(f"{self.profile.launch[0]} has quit. Mend that, and use --resume.")
        self.field, digits, *places = self.screen.grab(self.profile.regions)
        self.over = any(likeness(p, s) > LIKE for p, (_, s) in zip(places, self.profile.game_over))
        if not np.array_equal(digits, self.digits):
            self.digits, self.reading = digits, self.profile.digits.read(digits)
        if self.over or self.reading is not None:
            self.last_read = time.monotonic()

    def tick(self, held: Iterable[str] = (), tapped: str | None = None) -> bool:
        """Press keys, wait for the next beat and look. Returns whether a beat was missed."""
        with self.lock:
            if self.stopped:
                raise Stopped
            if self.paused:
                self.screen.tap(self.profile.pause)
                self.paused, self.last_read = False, time.monotonic()
            elif self.resting:
                self.look()  # much may have happened since
            in_sight = time.monotonic() - self.last_read < 0.3 + 1 / self.profile.rate
            self.screen.hold(held if in_sight else ())  # or we may be typing into something else
            # All copies share the beat. One that is nearly here would not show what the keys did.
            beat = int(time.monotonic() * self.profile.rate + 0.2) + 1
            late = beat - self.due * self.profile.rate > 1.5
            self.due, self.resting = beat / self.profile.rate, False
            if tapped:
                self.screen.tap(tapped)
        time.sleep(max(0, self.due - time.monotonic()))
        with self.lock:
            self.look()
        return late

    def lost(self) -> UserError:
        missing = ", ".join(self.profile.digits.missing)
        or_else = f", or shows a digit not yet learned ({missing})" if missing else ""
        return UserError(
            f"cannot read the score of {self.profile.path.name}, so no more keys are pressed. The "
            f"game is closed, covered or moved{or_else}. Put it back, or calibrate again."
        )

    def restart(self) -> Iterator[bool]:
        """Start a new game, a beat at a time. Yields whether there is more to do."""
        keys, beats = list[str](), round(5 * PATIENCE * self.profile.rate)
        with self.lock:
            self.look()
        for beat in range(beats):
            if not keys and (self.over or beat == 0 and self.reading is not None):
                keys = list(self.profile.restart)
            self.tick(tapped=keys.pop(0) if keys else None)
            if not (keys or self.over or self.reading is None):
                self.tally = Tally(self.profile, self.reading)
                return
            yield True
        if not self.over:
            raise self.lost()
        raise UserError(
            "the game will not restart, so no more keys are pressed. Give it the focus, or correct "
            f"restart in {self.profile.path.name}."
        )

    @contextmanager
    def closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.stopped = True
            self.close()
            raise

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        with self.closing_on_error():
            if self.screen and self.program and not self.over:
                self.close()  # the sure way out of a live game; an open one may ignore `restart`
            if fresh := not self.screen:
                self.open()
            self.restarting, self.lateness = self.restart(), list[bool]()
            self.tally = Tally(self.profile, 0)
            while (fresh or not self.hurry) and next(self.restarting, False):
                pass
        self.view = View(self.profile)
        return self.view(self.field), {"score": self.tally.score, "lives": 1}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        if not self.screen:
            raise gym.error.ResetNeeded("Call reset before step.")
        change, ended = 0, False
        with self.closing_on_error():
            if self.restarting.gi_frame:  # type: ignore[attr-defined]
                next(self.restarting, False)
                self.view = View(self.profile)
            else:
                held = [group[a - 1] for group, a in zip(self.profile.keys, action) if a]
                self.lateness.append(self.tick(held))
                if time.monotonic() - self.last_read > PATIENCE:
                    raise self.lost()
                change = self.tally.update(self.reading)
                # A new game can begin between two looks. Then all we see is the score's collapse.
                collapsed = change < self.tally.low and self.tally.score <= self.tally.first + 1
                ended = self.over or collapsed
                if ended and change < 0:
                    change, self.tally.score = 0, self.tally.score - change
                if ended:
                    with self.lock:
                        self.screen.hold()
        late = sum(self.lateness) / max(1, len(self.lateness))
        info = {"score": self.tally.score, "lives": int(not ended), "late": late}
        return self.view(self.field), float(change), ended, False, info

    def render(self) -> Any:
        return self.field

    def close(self) -> None:
        with self.lock, self.stack, suppress(Exception):
            screen, self.screen = self.screen, None
            if screen and self.paused and not self.stopped:
                screen.tap(self.profile.pause)  # leave the game as we found it


# Try: python rlgames.py train --algo dqn --env .ci/xjump.toml --minutes 15
# and again with a copy of the profile that has no `player`. What is the view worth?


# == Shaping ======================================================================================
#
# The rewards that teach best need not be the game's own. Clipped to ±1, they suit one learning rate
# in every game. And a lost life, taken as an end, is felt at once and not when the last one goes.
# But an agent is judged by the real score, so we shape only what the learner gets.


class Shaping(gym.Wrapper):
    """Tells in `info` what a learner should make of each step. In training, it also pays that."""

    def __init__(self, game: gym.Env, config: GameConfig, training: bool) -> None:
        super().__init__(game)
        self.config, self.training = config, training

    def reset(self, **how: Any) -> tuple[Any, dict]:
        obs, info = self.env.reset(**how)
        self.lives = info.get("lives", 0)
        return obs, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        lives = info.get("lives", self.lives)
        lost, self.lives = lives < self.lives, lives
        shaped = float(info["shaped_reward"] if self.config.shaping else reward)
        shaped = max(-1, min(shaped, 1)) if self.config.clip_rewards else shaped
        shaped = self.config.reward_scale * (shaped + self.config.life_reward * lost)
        info = info | {"shaped_reward": float(shaped), "life_lost": lost and self.config.life_ends}
        if self.training:  # the game goes on after a lost life, so that later lives are seen too
            reward, terminated = shaped, terminated or (truncated and info["life_lost"])
        return obs, reward, terminated, truncated, info


# What some kinds of game tell of an episode beside its score.
DETAILS = {"mario": ("completed", "game_score"), "desktop": ("late",)}


class WithDetails(gym.Wrapper):
    """Puts the details beside an episode's score. The agents pass both on to the curves."""

    def step(self, action: Any) -> Any:
        *rest, info = self.env.step(action)
        if "episode" in info:
            kind = self.get_wrapper_attr("kind")
            score = info["score"] if kind == "desktop" else info["episode"]["r"]
            info["episode"]["r"] = score, *(info[name] for name in DETAILS[kind])
        return *rest, info


class Caps(gym.Wrapper):
    """Cuts an episode that has stalled or has scored enough. Like a time-out, it is no true end."""

    def __init__(self, game: gym.Env, config: GameConfig) -> None:
        super().__init__(game)
        self.idle_cap = config.idle_cap or math.inf
        self.score_cap = math.inf if config.score_cap is None else config.score_cap

    def reset(self, **how: Any) -> tuple[Any, dict]:
        self.idle, self.score = 0, 0.0
        return self.env.reset(**how)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.idle, self.score = 0 if reward else self.idle + 1, self.score + float(reward)
        capped = self.idle >= self.idle_cap or self.score >= self.score_cap
        return obs, reward, terminated, truncated or capped, info


# Try: python rlgames.py train --algo dqn --env ALE/Breakout-v5 --no-life-ends --minutes 10
# and plot it beside a run without the flag.


# == Naming games =================================================================================
#
# A user names a game by its Gymnasium id, as file.py:Factory, by a profile or by a function. We
# play many copies, some in other processes, so each name becomes a *factory* that makes new ones.

Game = str | Callable[[], gym.Env]


@functools.cache
def run_file(path: Path, version: int) -> Any:
    """Import a user's file, once for each version of it. It may import the files beside it."""
    sys.path.append(str(path.parent))
    spec: Any = path.stem.isidentifier() and importlib.util.find_spec(path.stem)
    if not spec or spec.origin != str(path):  # its own name is best: new processes can find that
        spec = importlib.util.spec_from_file_location(f"rlgames_game_{uuid.uuid4().hex}", path)
    module = sys.modules.setdefault(spec.name, importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    return module


def from_file(path: Path, version: int, factory: str) -> gym.Env:
    return getattr(run_file(path, version), factory)()


def game_name(env: Game) -> str:
    return getattr(env, "__name__", "game").strip("<>") if callable(env) else str(env)


@contextmanager
def making(env: Game) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise UserError(
            f"cannot make {game_name(env)}: {one_line(error)}. A game is a Gymnasium id, or "
            "file.py:Factory for a class or function that takes no argument."
        ) from error


def factory_of(env: Game) -> Callable[[], gym.Env]:
    """Makes the game as it is now, even after its file is edited, and also in a worker."""
    if isinstance(env, gym.Env):
        raise UserError("env is one game, and we play many copies. Pass a function that makes it.")
    if callable(env):
        return env
    file, _, name = (env := str(env)).rpartition(":")
    if env.endswith(".py"):
        raise UserError(f"{env} needs the name of the game in it. Use {env}:YourClass.")
    factory: Any = mario_level(env) if env.startswith("SuperMarioBros") and not file else None
    if env.lower().endswith(".toml"):
        factory, file = functools.partial(DesktopGame, read_profile(env)), ""
    register_atari(env)
    with making(env):
        if file.endswith(".py"):
            path = Path(file).expanduser().resolve()
            factory = functools.partial(from_file, path, path.stat().st_mtime_ns, name)
        elif not factory:
            spec: Any = copy.copy(gym.registry.get(env, env))  # workers lack the user's own ids
            factory = functools.partial(gym.make, spec, disable_env_checker=True)
            if isinstance(getattr(spec, "entry_point", None), str):
                shows_ram = spec.kwargs.get("obs_type") == "ram"
                vars(factory)["is_atari"] = spec.entry_point.startswith("ale_py.") and not shows_ram
                spec.entry_point = gym.envs.registration.load_env_creator(spec.entry_point)
    vars(factory)["__name__"] = env
    return factory


def raw_game(env: Game, grey: bool) -> gym.Env:
    """The game as its author made it, able to draw itself if it knows how."""
    factory: Any = factory_of(env)
    options = atari_options(grey) if getattr(factory, "is_atari", False) else {}
    with making(env):
        game = factory(**options)
    has_spaces = hasattr(game, "observation_space") and hasattr(game, "action_space")
    if not (isinstance(game, gym.Env) and has_spaces):
        raise UserError(
            f"{game_name(env)} is not a game. Make it a gymnasium.Env with an observation_space "
            "and an action_space."
        )
    if not game.render_mode and "rgb_array" in game.metadata.get("render_modes", ()):
        game.unwrapped.render_mode = "rgb_array"  # costs nothing until a frame is asked for
    return game


# Try: python rlgames.py train --algo dqn --env .ci/blind.py:blind_cartpole --steps 20000
# Read that file, and then hide the cart's position too.


# == Preparing games ==============================================================================
#
# The lessons assume a tidy game: an observation is one array, actions count from 0, and every
# episode ends. `prepare` makes any game so, with the wrappers that suit its *kind*.

EPISODE_CAP = 5000  # for games that declare no time limit
MOST_INPUTS = 4_000_000  # numbers in an observation, as the network gets it
MOST_ACTIONS = 1_000_000

# How each kind of game is prepared, unless the user says otherwise.
GAME_DEFAULTS: dict[str, dict[str, Any]] = {
    "pixels": {"resize": 42, "stack": 2},
    "atari": {"crop": (26, 16, 0, 0), "resize": 42, "grey": True, "skip": 4, "stack": 4}
    | {"noops": 30, "fire": True, "life_ends": True, "clip_rewards": True}
    | {"episode_cap": 27_000, "idle_cap": 2500},
    "mario": {"crop": (32, 8, 0, 0), "resize": 42, "skip": 8, "stack": 2, "show_action": True}
    | {"noops": 30, "actions": "right", "shaping": "score", "episode_cap": 27_000},
    "desktop": {"resize": 24, "stack": 2, "show_action": True, "idle_cap": 600},
}
EMULATED = ("atari", "mario")
PICTURES = ("grid", "pixels", "desktop", *EMULATED)
ONLY_FOR: dict[str, tuple[str, ...]] = {"noops": EMULATED, "fire": ("atari",)}
ONLY_FOR |= dict.fromkeys(("actions", "shaping", "stuck"), ("mario",))
ONLY_FOR |= dict.fromkeys(("crop", "resize", "grey", "show_action"), PICTURES)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_spaces(inputs: int, choices: int) -> None:
    if inputs > MOST_INPUTS:
        raise UserError(
            f"an observation has {inputs:,} inputs, and the limit is {MOST_INPUTS:,}. Shrink a "
            "picture with --resize, or split a large Discrete into a MultiDiscrete."
        )
    if choices > MOST_ACTIONS:
        raise UserError(
            f"the game has {choices:,} actions, and the limit is {MOST_ACTIONS:,}. Split them "
            "into the parts of a MultiDiscrete."
        )


class Tidy(gym.Wrapper):
    """Fresh float32 (or uint8) observations, plain numbers, actions from 0, and never a NaN."""

    def __init__(self, game: gym.Env, name: str, keep_info: bool) -> None:
        super().__init__(game)
        self.name, self.keep_info = name, keep_info
        seen, actions = game.observation_space, game.action_space
        if isinstance(actions, gym.spaces.Discrete):
            self.action_space = gym.spaces.Discrete(int(actions.n))
        elif isinstance(actions, gym.spaces.MultiDiscrete):
            self.action_space = gym.spaces.MultiDiscrete(actions.nvec.ravel())
        elif isinstance(actions, gym.spaces.Box):
            raise UserError(
                f"{name} has continuous actions, and these agents choose among discrete ones. "
                "Wrap it in gymnasium.wrappers.DiscretizeAction."
            )
        else:
            raise UserError(f"{name} has {actions} actions. Make them Discrete or MultiDiscrete.")
        if not seen.is_np_flattenable:
            raise UserError(f"{name} has observations with no fixed size. Make them a Box.")
        self.first, self.is_box = actions.start, isinstance(seen, gym.spaces.Box)
        box: Any = seen if self.is_box else gym.spaces.flatten_space(seen)  # choices go one-hot
        self.dtype: Any = np.uint8 if box.dtype == np.uint8 else np.float32
        with np.errstate(over="ignore"):  # float64's largest number is float32's infinity
            bounds: Any = [np.array(bound, self.dtype, ndmin=1) for bound in (box.low, box.high)]
        self.observation_space = gym.spaces.Box(bounds[0], bounds[1], dtype=self.dtype)
        self.seen, self.shape = seen, bounds[0].shape

    def brief(self, info: Any) -> dict:
        """Games put anything in `info`, and a vector of games chokes on much of it."""
        return {k: v for k, v in (info or {}).items() if self.keep_info or k == "lives"}

    def tidy(self, obs: Any, reward: float = 0.0) -> np.ndarray:
        try:  # np.array copies, and many games write every observation into the same array
            flat = obs if self.is_box else gym.spaces.flatten(self.seen, obs)
            obs = np.array(flat, self.dtype).reshape(self.shape)
        except (LookupError, TypeError, ValueError) as error:
            raise UserError(
                f"{self.name} gave an observation that does not fit: {one_line(error)}. "
                "Correct its observation_space."
            ) from error
        if not math.isfinite(reward + obs.sum()):
            part = "an observation" if math.isfinite(reward) else "a reward"
            raise UserError(f"{self.name} gave {part} that is NaN or infinite. Mend the game.")
        return obs

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        obs, info = self.env.reset(seed=seed, **({"options": options} if options else {}))
        return self.tidy(obs), self.brief(info)

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        shape = self.first.shape
        action = self.first + np.reshape(action, shape) if shape else int(self.first) + int(action)
        obs, paid, terminated, truncated, info = self.env.step(action)
        reward = float(np.asarray(paid).item())
        return self.tidy(obs, reward), reward, bool(terminated), bool(truncated), self.brief(info)


def layers_of(game: gym.Env) -> list[gym.Env]:
    return [game, *layers_of(game.env)] if isinstance(game, gym.Wrapper) else [game]


def kind_of(game: gym.Env) -> str:
    """Whose defaults suit a game: symbols, vector, grid, pixels, atari, mario or desktop."""
    space = game.observation_space
    if isinstance(game.unwrapped, Console):
        return "mario"
    if isinstance(game.unwrapped, DesktopGame):
        return "desktop"
    if not isinstance(space, gym.spaces.Box):
        if space.is_np_flattenable:  # before its one-hot form takes any memory
            check_spaces(gym.spaces.flatdim(space), 0)
        flat: Any = space.is_np_flattenable and gym.spaces.flatten_space(space)
        return "symbols" if flat and flat.dtype.kind in "iu" else "vector"
    if len(space.shape) not in (2, 3):
        return "vector"
    altered = any(isinstance(layer, gym.ObservationWrapper) for layer in layers_of(game))
    if hasattr(game.unwrapped, "ale") and space is game.unwrapped.observation_space and not altered:
        return "atari"
    table = len(space.shape) == 2 and not (space.is_bounded() and space.low.min() >= 0)
    return "grid" if table or min(channels_last(space.low).shape[:2]) <= 16 else "pixels"


def game_defaults(game: Any, kind: str) -> dict[str, Any]:
    shows_speed = kind == "desktop" and game.unwrapped.profile.player  # so one frame is enough
    return GAME_DEFAULTS.get(kind, {}) | ({"stack": 1} if shows_speed else {})


def implied(settings: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """The defaults of a game that follow from its other settings."""
    defaults: dict[str, Any] = {"lift_limit": "episode_cap" in given}
    if shaping := (settings | given).get("shaping"):
        defaults["reward_scale"] = SHAPINGS[shaping][2]
    return defaults


def prepare(env: Game, training: bool = False, **settings: Any) -> gym.Env:
    """Wrap a game as the defaults for its kind say, or as the fields of GameConfig given here."""
    game = raw_game(env, settings.get("grey", True))
    kind = kind_of(game)
    given = {name: value for name, value in settings.items() if value is not None}
    defaults = game_defaults(game, kind)
    config = GameConfig(**defaults | implied(defaults, given) | given)
    limits = [layer for layer in layers_of(game) if isinstance(layer, gym.wrappers.TimeLimit)]
    if config.lift_limit:
        for limit in limits:
            limit._max_episode_steps = sys.maxsize
    for name, kinds in ONLY_FOR.items():
        if getattr(config, name) and kind not in kinds:
            what = "pictures" if kinds is PICTURES else " and ".join(map(str.title, kinds))
            raise UserError(f"{flag(name)} is for {what}, not {game_name(env)}. Leave it out.")

    if kind == "atari":
        game = atari(game, config)
    elif kind == "mario":
        game = Mario(game, config)
    game = Tidy(game, game_name(env), keep_info=kind in DETAILS or not training)
    vars(game)["kind"] = kind
    if config.skip > 1 and kind not in EMULATED:
        game = gym.wrappers.RepeatAction(game, config.skip)
    if kind in PICTURES:
        game = Frames(game, config)
    if config.show_action:
        game = ShowAction(game)
    if config.stack > 1:
        game = stacked(game, config.stack)
    if config.episode_cap or config.lift_limit or not limits:
        game = gym.wrappers.TimeLimit(game, config.episode_cap or EPISODE_CAP)
    if config.idle_cap or config.score_cap is not None:
        game = Caps(game, config)
    # A wrapper of your own goes here. It changes the game for evaluation and the scores too.
    if training:
        game = gym.wrappers.RecordEpisodeStatistics(game)  # inside the shaping: the real score
    shapes = config.shaping, config.clip_rewards, config.life_ends, config.life_reward
    if any(shapes) or config.reward_scale != 1:
        game = Shaping(game, config, training)
    return game  # one that changes only what is learned goes above this line, under `if training:`


def has_one_window(game: gym.Env) -> bool:
    return isinstance(game.unwrapped, DesktopGame) and not game.unwrapped.profile.virtual


def head_start(game: gym.Env) -> float:
    """The score that an episode began with. Its rewards add up to the rest."""
    return game.unwrapped.tally.first if isinstance(game.unwrapped, DesktopGame) else 0


def spaces_of(game: Any) -> dict[str, Any]:
    """A prepared game's observation shape, and its count of actions (a list, if MultiDiscrete)."""
    actions = game.action_space
    sizes = actions.nvec if actions.shape else actions.n
    return {"observation": list(game.observation_space.shape), "action": sizes.tolist()}


def training_game(make: Callable[..., gym.Env], has_heads: bool) -> gym.Env:
    """For an agent with no heads, we number every combination of a MultiDiscrete action."""
    game = make(training=True)
    if game.get_wrapper_attr("kind") in DETAILS:
        game = WithDetails(game)
    if isinstance(game.unwrapped, DesktopGame):
        game.unwrapped.hurry = game.unwrapped.profile.virtual
    if has_heads or not isinstance(game.action_space, gym.spaces.MultiDiscrete):
        return game
    sizes = game.action_space.nvec.tolist()
    space = gym.spaces.Discrete(math.prod(sizes))
    return gym.wrappers.TransformAction(game, lambda a: np.unravel_index(a, sizes), space)


# Try: python rlgames.py train --algo dqn --env FrozenLake-v1
# Its observation is the number of a square, which reaches the network as a one-hot vector.


# == Scaling inputs ===============================================================================
#
# A speed of 0.01 may matter as much as a height of 500, but a new network hardly notices it. A
# game's declared bounds are often far too wide to help, so we measure its inputs in random play:
#
#     input = (observation − centre) / spread      which is about ±1
#
# The mean of a game's pictures is its backdrop. With that taken away, what moves stands out.


class Rescale(nn.Module):
    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.centre, self.spread = nn.Buffer(torch.zeros(*shape)), nn.Buffer(torch.ones(*shape))

    def forward(self, obs: Tensor) -> Tensor:
        return (obs - self.centre).div_(self.spread)


def random_play(game: gym.Env) -> tuple[float, dict[str, Tensor], float]:
    """The score to beat, the numbers for Rescale, and the mean length of an episode."""
    game.action_space.seed(fresh_seed())
    count, episodes, score = 0, 0, 0.0
    total, low, high = (np.full(game.observation_space.shape or (), x) for x in (0.0, 1e38, -1e38))
    kind = game.get_wrapper_attr("kind")
    least, enough = {"mario": (400, math.inf), "desktop": (100, 250)}.get(kind, (2000, math.inf))
    while count < least or (episodes < 3 and count < enough):  # in decisions
        episodes += 1
        for obs, reward in play(game, lambda _: game.action_space.sample(), fresh_seed()):
            if kind == "desktop" and not count:
                print("First a little random play, to see what the game is like.", file=sys.stderr)
            count, score, total = count + 1, score + reward, total + obs
            low, high = np.minimum(low, obs), np.maximum(high, obs)
        score += head_start(game)
    centre = total / count
    spread = np.where(high > low, np.maximum(high - centre, centre - low), 1)
    if kind in ("pixels", "desktop", *EMULATED):  # all pixels share one unit
        spread[:] = (high.max() - low.min()) / 6 or 1
    scale = {"centre": torch.tensor(centre), "spread": torch.tensor(spread)}
    return score / episodes, scale, count / episodes


# Try: python rlgames.py train --algo dqn --env MountainCar-v0
# and again with Rescale returning `obs` as it is. The car's speed is never above 0.07.


# == Playing in the background ====================================================================
#
# An emulator needs about as long to play a round as a light network needs to learn from a batch.
# Neither can make good use of a second core, but they can have one each. Mario's emulator is far
# slower than the learner, so its copies also get a thread each. Python runs one thread at a time,
# but lets the others go on while that one is inside the emulator's C++. So do the copies
# of a desktop game, which spend their time waiting for the same beat.


@functools.cache
def thread_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1024)  # it starts only as many as are busy at once


class Ahead(gym.Wrapper):
    """After `begin_step`, `step` only collects the result."""

    def begin_step(self, action: Any) -> None:
        self.result = thread_pool().submit(self.env.step, action).result

    def step(self, action: Any) -> Any:
        return self.result()


class Threaded(SyncVectorEnv):
    """As `side_by_side`, but all copies take their step at once."""

    def __init__(self, make_game: Callable[[], gym.Env], copies: int) -> None:
        games = [lambda: Ahead(make_game())] * copies
        super().__init__(games, autoreset_mode=AutoresetMode.SAME_STEP)
        self.busy = False

    def begin_step(self, actions: Any) -> None:
        for game, action in zip(self.envs, actions):
            game.get_wrapper_attr("begin_step")(action)
        self.busy = True

    def step(self, actions: Any) -> Any:
        if not self.busy:
            self.begin_step(actions)
        self.busy = False
        return super().step(actions)


def serve(orders: Any, make_games: MakeGames, copies: int) -> Generator:
    with closing(make_games(copies)) as games:
        yield games.action_space
        while True:
            method, arguments = orders.recv()
            yield getattr(games, method)(**arguments)


class Background(VectorEnv):
    """`make_games(copies)` in a worker. After `begin_step`, `step` only collects the result."""

    def __init__(self, make_games: MakeGames, copies: int) -> None:
        self.orders, self.far_end = multiprocessing.Pipe()
        self.news = workers(1, serve, (self.far_end,), (make_games, copies))
        self.busy, self.action_space = False, self.answer()

    def answer(self) -> Any:
        return next(filter(None, self.news))[0]

    def reset(self, **how: Any) -> Any:
        self.orders.send(("reset", how))
        return self.answer()

    def begin_step(self, actions: np.ndarray) -> None:
        self.orders.send(("step", {"actions": actions}))
        self.busy = True

    def step(self, actions: Any) -> Any:
        if not self.busy:
            self.begin_step(actions)
        self.busy = False
        return self.answer()

    def close_extras(self, **_: Any) -> None:
        self.orders.close()
        self.news.close()


# Try: python rlgames.py train --algo dqn --env PongNoFrameskip-v4 --update-every 4
# Now the emulator waits for the learner. Is each decision worth enough more to pay for that?


# ###################################### PART III. MACHINERY ######################################
#
# The learning is all above. What follows makes it a tool: one harness that evaluates, saves and
# draws for any agent.

# == Agents =======================================================================================
#
# Each demo in Part I builds its own parts. To run any agent on any game, the harness needs that in
# a table: how to build an agent's parts, which loop to run, and the defaults for a kind of game.

Config = dict[str, Any]  # a run's settings, all in one flat dictionary


def part_of(config: Config, kind: Any) -> Any:
    """Those of a run's settings that belong to one dataclass."""
    return kind(**{spec.name: config[spec.name] for spec in dataclasses.fields(kind)})


class Adam:
    """`torch.optim.AdamW` spends seconds importing a compiler. This takes its step without."""

    def __init__(self, weights: Iterable[Tensor], lr: float, weight_decay: float = 0.0) -> None:
        self.weights, self.decay = list(weights), weight_decay
        self.param_groups = [{"params": self.weights, "lr": lr}]
        self.state = {
            w: [torch.zeros_like(w), torch.zeros_like(w), w.new_zeros(())] for w in self.weights
        }  # the mean gradient, the mean of its square, and the count of steps

    def zero_grad(self) -> None:
        for weight in self.weights:
            weight.grad = None

    @torch.no_grad()
    def step(self) -> None:
        used = [(w, w.grad, *moments) for w, moments in self.state.items() if w.grad is not None]
        weights, grads, means, squares, counts = map(list, zip(*used))
        usual: Any = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": self.decay}
        usual |= {"amsgrad": False, "maximize": False, "lr": self.param_groups[0]["lr"]}
        adamw(weights, grads, means, squares, [], counts, fused=True, **usual)

    def state_dict(self) -> dict[str, Any]:
        # Copies, since workers may change the moments while they are being written.
        return {"moments": [[m.clone() for m in moments] for moments in self.state.values()]}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for own, loaded in zip(self.state.values(), saved["moments"], strict=True):
            for moment, value in zip(own, loaded, strict=True):
                moment.copy_(value)


def policy_network(_: Any, encoder: nn.Module, width: int, sizes: list[int]) -> nn.Module:
    return nn.Sequential(OrderedDict(encoder=encoder, actor=Heads(width, sizes)))  # A3C's names


def make_replay(config: Config, space: Any, device: torch.device, network: Any = None) -> Any:
    """The replay with the extensions that these settings need, if it fits in memory."""
    size, stack = config["replay_size"], config["stack"]
    kinds: Any = Replay, FrameReplay  # for whole observations, and for frames
    options: dict[str, Any] = {}
    row = space.low.nbytes // stack + 40  # in bytes
    copies = config["copies"] * config.get("actors", 1)
    if config["prioritized"]:
        kinds = PrioritizedReplay, PrioritizedFrameReplay
        options["config"] = part_of(config, PriorityConfig)
    if isinstance(network, RBINetwork):  # which draws all rows alike when alpha is 0
        ranks = part_of(config if config["prioritized"] else config | {"alpha": 0}, PriorityConfig)
        kinds, options = (RBIReplay, RBIFrameReplay), {"config": ranks, "actions": network.actions}
        row += 4 * (network.actions + network.memory_size)
    if isinstance(network, RecurrentNetwork):
        kinds = SequenceReplay, SequenceFrameReplay
        options |= {"shape": part_of(config, SequenceConfig), "memory_size": network.memory_size}
    rounds = 2 + 2 * stack + 2 * config.get("rollout", 0)
    if size < (least := rounds * copies):  # or a row could be overwritten while in use
        raise UserError(
            f"--replay-size {size} is too small for {copies} copies of the game. "
            f"Make it {least} or more, or lower --copies."
        )
    if size * row > (memory := psutil.virtual_memory().total):
        raise UserError(
            f"--replay-size {size} needs {size * row / 1e9:,.1f} GB, and this computer has "
            f"{memory / 1e9:.1f}. Try {memory // row // 2} or less."
        )
    if stack == 1 and len(space.shape) != 3:
        return kinds[0](size, space, **options)
    replay = kinds[1](size, space, stack, **options)
    if device.type == "cuda" and size * row + 2e9 < torch.cuda.mem_get_info(device)[0]:
        replay.keep_frames_on(device)  # 2 GB stay free for learning; a save copies them back
    return replay


def dqn_state(config: Config, network: QNetwork, optimiser: Any, space: Any) -> DQNState:
    replay = make_replay(config, space, next(network.parameters()).device)
    return DQNState(network, copy.deepcopy(network), optimiser, replay)


def rbi_network(config: SequenceConfig, encoder: nn.Module, width: int, actions: int) -> RBINetwork:
    return (RecurrentNetwork if config.lstm else RBINetwork)(encoder, width, actions)


def rbi_state(config: Config, network: RBINetwork, optimiser: Any, space: Any) -> RBIState:
    replay = make_replay(config, space, next(network.parameters()).device, network)
    return RBIState(network, copy.deepcopy(network), optimiser, replay)


@dataclass(frozen=True)
class RBIPriorityConfig(PriorityConfig):
    prioritized: bool = True


class Agent(NamedTuple):
    config: Any
    loop: Callable[..., Reports]
    network: Callable[..., nn.Module]  # from (config, encoder, its width, the heads' sizes)
    steps: int  # the default budget
    eval_every: int  # the shortest default wait between evaluations
    state: Callable[..., Any] = lambda config, network, optimiser, space: State(network, optimiser)
    has_heads: bool = True  # if not, it chooses among all the combinations of an action's parts
    extras: tuple = ()  # the configs of the parts that its state is built from


AGENTS = {
    "reinforce": Agent(ReinforceConfig, reinforce, policy_network, 1_000_000, 10_000),
    "a3c": Agent(A3CConfig, a3c, ActorCritic, 1_000_000, 15_000),
    "dqn": Agent(DQNConfig, dqn, QNetwork, 200_000, 1000, dqn_state, False, (PriorityConfig,)),
    "rbi": Agent(
        SequenceConfig, rbi, rbi_network, 400_000, 4000, rbi_state, False, (RBIPriorityConfig,)
    ),
}

# Defaults that suit a kind of game better than the config's own.
#
# Vectors: RBI's relative priorities dwell on the steps before a failure. That bias is undone.
#
# Symbols: what DQN learns about one, such as a square's number, says nothing about the next, so it
# must explore for longer. And then n-step targets would blame each action for random ones after it.
#
# Pictures: a short horizon (a low gamma) is learned sooner. Long targets carry a rare reward back
# quickly, which Pong needs, but blur the fine control that Breakout needs. So n falls, and
# `lr_decay`, `gap` and `target_acts` keep noise from swapping close actions. The time that double
# DQN would spend on network(later_obs) goes into more play. With a gap, only the highest Q is a
# predicted return. On Atari, weight decay wears away what the network has learned by heart, such as
# one wall of bricks, and RBI squashes its values in place of clipping rewards. Returns are near 1,
# so A3C's critic needs a small unit and small steps, or each update would shake it too much.
# That is all for speed. The papers' double DQN needs 7 GB, and over a day on two cores:
#
#     python rlgames.py train --algo dqn --env PongNoFrameskip-v4 --steps 10000000 \
#       --encoder nature --hidden 512 --resize 84 --crop 0,0,0,0 --replay-size 1000000 \
#       --warmup 50000 --batch-size 32 --update-every 4 --lr 4e-4 --lr-decay 0 --gamma 0.99 \
#       --epsilon 0:1,1000000:0.1 --target-every 10000 --n-step 1 --gap 0 --double --no-dueling \
#       --weight-decay 0
#
# Mario: a decision lasts twice as long as on Atari and is paid at once, so the horizon is shorter
# still. It also takes far longer to play, so each one is replayed more often.
#
# Desktop: decisions are scarcer still. A small dense network makes many updates between two beats,
# and weight decay keeps it from learning so few pictures by heart. REINFORCE is not shown its last
# action: the first thing that it would learn is to repeat it.
SEEING: Config = {"encoder": "light", "hidden": 256, "lr": 1e-3}
DQN_SEEING = SEEING | {"gamma": 0.97, "batch_size": 64, "tau": 0.04, "warmup": 1000}
DQN_SEEING |= {"epsilon": "0:1,20000:0.01", "lr_decay": 100_000, "n_step_decay": 100_000}
DQN_SEEING |= {"double": False, "gap": 0.5, "target_acts": True}
A3C_SEEING = SEEING | {"lstm": True, "copies": 8, "lr": 3e-4, "gae_lambda": 0.9}
A3C_SEEING |= {"value_scale": 1.0, "value_weight": 0.25}
RBI_SEEING = SEEING | {"gamma": 0.97, "batch_size": 64, "update_every": 8, "warmup": 1000}
RBI_SEEING |= {"actors": 1, "lr_decay": 100_000, "tau": 0.05}
KIND_DEFAULTS: dict[tuple[str, str], Config] = {
    ("dqn", "symbols"): {"epsilon": "0:1,80000:0.1", "n_step": 1, "gamma": 0.97},
    ("dqn", "pixels"): DQN_SEEING,
    ("dqn", "atari"): DQN_SEEING | {"replay_size": 200_000, "weight_decay": 0.1},
    ("dqn", "mario"): DQN_SEEING
    | {"gamma": 0.95, "update_every": 2, "copies": 4, "epsilon": "0:1,5000:0.02", "warmup": 500}
    | {"n_step": 3, "n_step_decay": 0, "lr_decay": 30_000},
    ("dqn", "desktop"): DQN_SEEING
    | {"encoder": "dense", "copies": 8, "update_every": 2, "gamma": 0.95, "replay_size": 300_000}
    | {"n_step": 2, "n_step_decay": 0, "epsilon": "0:1,6000:0.01", "warmup": 500}
    | {"lr": 5e-4, "weight_decay": 0.5},
    ("a3c", "desktop"): A3C_SEEING | {"encoder": "dense", "gamma": 0.9, "lstm": False, "copies": 4},
    ("reinforce", "desktop"): SEEING
    | {"encoder": "dense", "gamma": 0.9, "lr": 7e-4}
    | {"copies": 8, "entropy": 0.01, "show_action": False},
    ("rbi", "vector"): {"beta": 1.0},
    ("rbi", "symbols"): {"n_step": 1, "gamma": 0.97},
    ("rbi", "pixels"): RBI_SEEING,
    ("rbi", "atari"): RBI_SEEING
    | {"replay_size": 200_000, "weight_decay": 0.1, "clip_rewards": False},
    ("rbi", "mario"): RBI_SEEING | {"gamma": 0.95, "update_every": 2, "copies": 2, "actors": 2},
    ("rbi", "desktop"): RBI_SEEING | {"encoder": "dense", "gamma": 0.95, "update_every": 2},
    ("a3c", "pixels"): A3C_SEEING,
    ("a3c", "atari"): A3C_SEEING,
    ("a3c", "mario"): A3C_SEEING | {"copies": 4, "gamma": 0.93},
    ("reinforce", "pixels"): SEEING,
    ("reinforce", "atari"): SEEING | {"copies": 4, "batch_episodes": 4},
    ("reinforce", "mario"): SEEING | {"copies": 4, "batch_episodes": 4, "gamma": 0.93},
}


# Try: add your own loop to AGENTS. It gets flags, evaluation, saving and curves for nothing.


# == Settings =====================================================================================
#
# A run is described by its config.json. Values come from flags, keywords or that file, and all pass
# through the same checks.

LOGS = ("tensorboard", "wandb", "notebook")
Logs = tuple[str, ...]


@dataclass(frozen=True)
class RunConfig:
    steps: int | None = None  # budget in decisions, over all copies of the game
    minutes: float | None = None  # budget in time for this command; alone, it is the only budget
    stop_at: float | None = None  # goal score (default: the game's own threshold); inf trains on
    seed: int = 0  # the same seed gives the same scores on a CPU, unless there are actors
    device: str = "auto"  # cpu, cuda, cuda:N or mps; auto keeps a small dense network on the cpu
    log: Logs = ()  # also log to tensorboard, wandb or notebook
    render: bool = False  # play an episode in a window after each evaluation
    eval_every: int | None = None  # decisions between evaluations (default: grows with the run)
    snapshot_every: int = 0  # if not 0, also keep the policy every N decisions, in RUN/snapshots


@dataclass(frozen=True)
class NetworkConfig:
    encoder: str = "dense"  # dense, or for pictures light, nature (the DQN paper's) or a3c
    weight_decay: float = 0.0  # each update also shrinks the weights, by a share of this times lr
    init_from: str | None = None  # start from this run's best weights, in the layers where they fit


# The lowest and the highest value that make sense. Any other number only has to be 0 or more.
RANGES: dict[str, tuple[float, ...]] = {
    **dict.fromkeys(("steps", "eval_every", "episode_cap", "replay_size", "update_every"), (1,)),
    **dict.fromkeys(("hidden", "copies", "batch_size", "n_step", "rollout"), (1, 16_384)),
    **{"batch_episodes": (2,), "actors": (1, 256), "gae_lambda": (0, 1), "max_grad_norm": (1e-9,)},
    **{"minutes": (1e-9,), "stop_at": (-math.inf,), "seed": (0, 2**32 - 1)},
    **{"skip": (1, 1000), "stack": (1, 64), "noops": (0, 1000), "alpha": (0, 1), "beta": (0, 1)},
    **{"life_reward": (-1e9, 1e9), "score_cap": (-math.inf,), "stuck": (1,)},
    **{"gamma": (0, 1), "lr": (1e-9,), "tau": (1e-9, 1), "gap": (0, 0.99)},
    **{"reward_scale": (1e-9,), "c_max": (1,), "publish_every": (1,), "sequence": (1, 1000)},
    **dict.fromkeys(("c_min", "greedy", "smoothing", "ladder"), (0, 1)),
    **{"burn_in": (0, 1000)},
}
CHOICES = {"encoder": ["dense", *CONVOLUTIONS], "actions": [*MARIO_ACTIONS], "shaping": [*SHAPINGS]}


def read_number(name: str, value: Any, whole: bool, low: float, high: float = math.inf) -> Any:
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    endless = math.isinf(number) and low > -math.inf
    if endless or not low <= number <= high or (whole and not number.is_integer()):
        limits = f" from {low} to {high}" if high < math.inf else f" of at least {low}"
        kind = "a whole number" if whole else "a number"
        raise UserError(f"{name} must be {kind}{limits if low > -math.inf else ''}, not {value}.")
    return int(number) if whole else number


def read_schedule(name: str, value: Any) -> Schedule:
    """From "0:1,5000:0.05", a list of such pairs, or a lone number that holds throughout."""
    points = value if isinstance(value, list | tuple) else re.split(r"[,\s]+", str(value).strip())
    try:
        pairs = [p.split(":") if isinstance(p, str) else p for p in points]
        pairs = [[0, *p] if len(p) == 1 else p for p in pairs]
        schedule = tuple((read_number(name, t, True, 0), float(chance)) for t, chance in pairs)
    except (TypeError, ValueError):
        schedule = ()
    rising = all(a[0] < b[0] for a, b in itertools.pairwise(schedule))
    if not (schedule and rising and all(0 <= chance <= 1 for _, chance in schedule)):
        raise UserError(
            f"{name} must be points such as 0:1,5000:0.05, with rising steps and values from "
            f"0 to 1, not {value}."
        )
    return schedule


def read_setting(spec: dataclasses.Field, value: Any) -> Any:
    """One value, converted to its field's type and checked against its range."""
    name, kinds = flag(spec.name), (spec.type, *get_args(spec.type))
    if value is None:
        return spec.default
    if spec.type is Schedule:
        return read_schedule(name, value)
    if spec.type is Logs:
        logs = value if isinstance(value, list | tuple) else [value]
        if any(log not in LOGS for log in logs):
            raise UserError(f"{name} takes {', '.join(LOGS)}, not {' '.join(map(str, logs))}.")
        return tuple(dict.fromkeys(logs))
    if spec.type is bool:
        if value not in (True, False):
            raise UserError(f"{name} must be True or False, not {value}.")
        return bool(value)
    if spec.name == "crop":
        edges = value if isinstance(value, list | tuple) else str(value).split(",")
        if len(edges) not in (0, 4):
            raise UserError(f"{name} takes top,bottom,left,right, such as 34,16,0,0, not {value}.")
        return tuple(read_number(name, edge, True, 0) for edge in edges)
    if spec.name in CHOICES and value not in CHOICES[spec.name]:
        raise UserError(f"{name} takes {', '.join(CHOICES[spec.name])}, not {value}.")
    if str in kinds:
        return str(value)
    signed = isinstance(spec.default, int | float) and spec.default < 0
    return read_number(
        name, value, int in kinds, *RANGES.get(spec.name, (-math.inf if signed else 0,))
    )


def fields_of(*kinds: Any) -> list[dataclasses.Field]:
    return [spec for kind in kinds for spec in dataclasses.fields(kind)]


def read_settings(algo: Any, given: Config) -> Config:
    """Every setting of a run with this agent: the given ones, checked, or else the defaults."""
    if algo not in AGENTS:
        raise UserError(f"choose an agent with --algo: {', '.join(AGENTS)}.")
    agent = AGENTS[algo]
    specs = fields_of(RunConfig, GameConfig, NetworkConfig, agent.config, *agent.extras)
    return {spec.name: read_setting(spec, given.get(spec.name)) for spec in specs}


def agent_config(config: Config) -> Any:
    return part_of(config, AGENTS[config["algo"]].config)


def idle_settings(config: Config) -> dict[str, str]:
    """The settings that can have no effect beside the others, each with the reason."""
    rules = [
        ("encoder hidden", config["own_network"], "with your own network"),
        ("reward_scale", config.get("normalise"), "on normalised returns"),
        ("tau", config.get("target_every"), "with --target-every"),
        (
            "target_acts double",
            config.get("tau") == 1 and not config["target_every"],
            "with --tau 1",
        ),
        ("n_step_decay", config.get("n_step", 0) <= 3, "unless --n-step is above 3"),
        ("epsilon_decay", len(config.get("epsilon", ())) == 1, "on a constant --epsilon"),
        ("alpha beta beta_steps", not config.get("prioritized"), "without --prioritized"),
        ("beta beta_steps", config.get("alpha") == 0, "with --alpha 0"),
        ("beta_steps", config.get("beta") == 1, "with --beta 1"),
        ("gae_lambda", config.get("rollout") == 1, "with --rollout 1"),
        ("sequence burn_in", not config.get("lstm"), "without --lstm"),
        ("c_min c_max smoothing", config.get("greedy") == 1, "with --greedy 1"),
        ("c_min", config.get("c_max") == 1, "with --c-max 1"),
        ("c_max", config.get("c_min") == 1, "with --c-min 1"),
        (
            "snapshot_every",
            config["snapshot_every"] > (config["steps"] or math.inf),
            "beyond --steps",
        ),
    ]
    return {name: reason for names, holds, reason in rules if holds for name in names.split()}


def pick_device(name: str, small: bool) -> torch.device:
    found = ["cpu", "mps"] if torch.backends.mps.is_available() else ["cpu"]
    if name == "auto" and small:  # handing work to a GPU takes longer than a small network's sums
        return torch.device("cpu")
    if torch.cuda.is_available():
        found += [f"cuda:{i}" for i in range(torch.cuda.device_count())] + ["cuda"]
    if name not in ("auto", *found):
        raise UserError(f"torch finds no device {name} here. Use --device {' or '.join(found)}.")
    return torch.device(found[-1] if name == "auto" else name)


# Try: add a field with a comment to DQNConfig, and find it in python rlgames.py train --help


# == Files ========================================================================================
#
# A run's folder must survive a crash at any instant, so each file is written beside its place and
# then renamed. And it may have come from a stranger, so it is read as data and never as code.

FORMAT = 1  # the version of a run's files
RUN_FILES = ["config.json", "metrics.csv", "best.pt", "last.pt", "curves.png"]
RUN_FILES += ["best.gif", "best_episode.npz"]


def as_path(name: str | Path) -> Path:
    return Path(os.path.expanduser(name))


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A reader finds the old file or the new one, never half of it."""
    draft = path.with_name(f".{path.name}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.unlink(missing_ok=True)  # it may be a link, which must not be written through
            with open(draft, "xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(draft, path)
        finally:
            draft.unlink(missing_ok=True)
    except (OSError, RuntimeError) as error:  # torch.save reports a full disk as a RuntimeError
        reason = one_line(error if isinstance(error, OSError) else error.__context__ or error)
        raise UserError(
            f"cannot write {path}: {reason}. What was saved before is intact. Check the path and "
            "the free space."
        ) from error


@contextmanager
def unless_open() -> Iterator[None]:
    """Windows will not replace a file that is open in a spreadsheet. That must not end a run."""
    try:
        yield
    except UserError as error:
        if not isinstance(error.__cause__, PermissionError):
            raise
        tqdm.write(f"rlgames: {error} Training goes on.", file=sys.stderr)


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


def choices_in(action: int | list[int]) -> int:
    """The outputs that action heads need."""
    sizes = np.ravel(action).tolist()
    return len(sizes) * max(sizes)


def check_config(config: Config, path: Path) -> Config:
    if config["format"] > FORMAT or config["algo"] not in AGENTS:
        raise UserError(f"{path} comes from a newer rlgames. Upgrade to open it.")
    if not config.keys() >= {"id", "env", "registered", "own_network", "spaces", "random_score"}:
        raise ValueError("entries are missing")
    spaces = config["spaces"]
    check_spaces(math.prod(map(int, spaces["observation"])), choices_in(spaces["action"]))
    return {"kind": "vector"} | config | read_settings(config["algo"], config)


def read_config(run: Path) -> Config:
    path = run / "config.json"
    with reading(path):
        return check_config(json.loads(path.read_bytes()), path)


def write_config(run: Path, config: Config) -> None:
    plain = {k: str(v) if v in (math.inf, -math.inf) else v for k, v in config.items()}
    write(run / "config.json", json.dumps(plain, indent=2).encode() + b"\n")  # JSON has no inf


def read_checkpoint(path: Path, run_id: str | None = None) -> dict[str, Any]:
    with zipfile.ZipFile(path) as archive:
        if archive.testzip():  # torch stores checksums, but does not look at them
            raise ValueError("wrong checksum")
    # Mapped, not read, so that memory need not hold a replay twice.
    saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    if run_id not in (None, saved["config"]["id"]):
        raise ValueError("another run's checkpoint")
    return saved | {"config": check_config(saved["config"], path)}


def write_checkpoint(path: Path, saved: dict[str, Any]) -> None:
    with replacing(path) as file:
        torch.save(saved, file)


def contents(part: Any) -> Any:
    """What a checkpoint holds of one part of an agent. For a replay it is views, not copies."""
    if not isinstance(part, Replay):
        return part if isinstance(part, int) else part.state_dict()
    columns = {name: a for name, a in vars(part).items() if isinstance(a, np.ndarray | Tensor)}
    used = {name: torch.as_tensor(a[: part.written]).cpu() for name, a in columns.items()}
    return {"written": part.written, "columns": used, "highest": getattr(part, "highest", None)}


def refill(part: Any, saved: Any) -> Any:
    """Put `contents` back, and return the part."""
    if isinstance(part, int):
        return saved
    if not isinstance(part, Replay):
        part.load_state_dict(saved)
        return part
    part.written = saved["written"]
    for name, column in saved["columns"].items():
        torch.as_tensor(getattr(part, name))[: part.written] = column
    if isinstance(part, PrioritizedReplay):
        part.highest, firsts = saved["highest"], np.arange(0, part.size, 32)
        part.tree.set(firsts, part.priority[firsts])  # one leaf under each node renews every sum
    return part


def read_metrics(run: Path) -> list[dict[str, float]]:
    with reading(run / "metrics.csv"), open(run / "metrics.csv", encoding="utf-8-sig") as file:
        rows = [{k: float(v) for k, v in row.items() if v} for row in csv.DictReader(file)]
        return sorted(rows, key=lambda row: row["step"])


def write_metrics(run: Path, rows: list[dict[str, float]]) -> None:
    names = dict.fromkeys(itertools.chain(("step", "seconds", "score", "eval_score"), *rows))
    text = io.StringIO()
    writer = csv.DictWriter(text, list(names), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    write(run / "metrics.csv", text.getvalue().encode())


def disarm_links(folder: Path) -> None:
    """A run's files are replaced, never written through. The lock and the subfolders need care."""
    lock = folder / ".lock"
    if lock.is_symlink() or (lock.is_file() and lock.stat().st_nlink > 1):
        lock.unlink()
    inside = os.path.realpath(folder)
    for name in ("snapshots", "tensorboard", "wandb", ".wandb"):
        for path in (folder / name, *(folder / name).glob("*")):
            if not Path(os.path.realpath(path)).is_relative_to(inside):
                raise UserError(f"{path} is a link that leads out of the run. Remove it.")


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Be the only process that writes here. The system lifts the lock if we are killed."""
    lock = filelock.FileLock(folder / ".lock")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        disarm_links(folder)
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise UserError(f"another process is training in {folder}. Stop it, or wait.") from None
    except OSError as error:
        raise UserError(f"cannot write in {folder}: {error.strerror}. Try another --out.") from None
    try:
        yield
    finally:
        lock.release()


def new_folder(config: Config) -> Path:
    """A folder under runs/ that is ours alone, even if other runs start at the same moment."""
    name = config["env"].rpartition(":")[2]
    game = re.sub(r"[^\w-]+", "-", Path(name).stem if name.endswith(".toml") else name)
    for number in itertools.count(1):
        folder = Path("runs", f"{game}-{config['algo']}-{number}")
        try:
            folder.mkdir(parents=True)
            break
        except OSError as error:
            if not folder.exists():
                raise UserError(f"cannot make {folder}: {error.strerror}. Use --out.") from None
    return folder


# Try: end a run with kill -9, and go on with --resume. How many decisions were lost?


# == Policies =====================================================================================
#
# Once it is trained, an agent is only a network, with no optimiser and no exploration. A run's
# settings say how to build that network again, and the game as it expects to see it.

Encoder = Callable[[tuple[int, ...]], nn.Module]


def assemble(config: Config, own: Encoder | None, scale: Any = None) -> Any:
    shape, actions = tuple(config["spaces"]["observation"]), config["spaces"]["action"]
    if own:
        encoder = own(shape)
        features = encoder.eval()(torch.zeros(1, *shape)).shape
        if len(features) != 2:
            raise UserError(
                f"network= must give (batch, features), not {tuple(features)}. Flatten it."
            )
        width = features[1]
    else:
        rescale, name, width = Rescale(shape), config["encoder"], config["hidden"]
        rescale.load_state_dict(scale or {}, strict=False)
        if name != "dense" and len(shape) != 3:
            raise UserError(f"--encoder {name} needs a game that shows a picture. Leave it out.")
        body = small_encoder(shape, width) if name == "dense" else pixel_encoder(shape, width, name)
        encoder = nn.Sequential(rescale, body)
    agent, sizes = AGENTS[config["algo"]], np.ravel(actions).tolist()
    if not agent.has_heads and (sizes := math.prod(sizes)) > 10_000:
        raise UserError(f"the game has {sizes:,} actions, too many to value each. Use --algo a3c.")
    return agent.network(agent_config(config), encoder, width, sizes)


MOST_WEIGHTS = 200_000_000


def check_size(config: Config) -> int:
    """Refuse a network that is too large before it takes any memory. Returns its weights' count."""
    check_spaces(math.prod(config["spaces"]["observation"]), choices_in(config["spaces"]["action"]))
    if config["own_network"]:
        return 0
    with torch.device("meta"):  # where tensors have shapes but no numbers
        weights = sum(weight.numel() for weight in assemble(config, None).parameters())
    if weights > MOST_WEIGHTS:
        raise UserError(
            f"the network would have {weights:,} weights, and the limit is {MOST_WEIGHTS:,}. "
            "Lower --hidden, or give it a smaller observation."
        )
    return weights


def build_network(config: Config, own: Encoder | None, scale: Any = None) -> Any:
    if config["own_network"] != bool(own):
        way_out = "Leave network= out." if own else "From Python, pass the same network= again."
        whose = "the built-in" if own else "your own"
        raise UserError(f"this run was trained with {whose} network. {way_out}")
    check_size(config)
    return assemble(config, own, scale)


class Policy:
    """Call it with an observation of the prepared game, and it gives the action.

    DQN and RBI take the action with the highest Q. REINFORCE and A3C draw theirs from π.
    """

    def __init__(self, network: Any, config: Config) -> None:
        self.network, self.config = network.eval(), config
        self.device, self.sizes = next(network.parameters()).device, config["spaces"]["action"]
        self.reset()

    def reset(self, *seeds: int) -> None:
        """Forget the episode so far. Call it before each new one. A seed fixes what is drawn."""
        self.memory: Any = ()
        self.dice = [np.random.default_rng(seed) for seed in seeds or [fresh_seed()]]
        self.opinion: Any = None  # behind the last actions: the Q-values, or π
        self.actions: Any = None
        self.value: Any = None  # the return that it expected, if it has a view on that

    @torch.inference_mode()
    def act(self, batch: np.ndarray) -> list[Any]:
        """The actions for a batch of observations, one for each seed of `reset`."""
        obs = torch.as_tensor(batch, dtype=torch.float32, device=self.device)
        if isinstance(self.network, ActorCritic):
            fresh = torch.zeros(1, len(obs), dtype=torch.bool)
            self.opinion, self.value, self.memory = self.network(obs[None], self.memory, fresh)
        elif isinstance(self.network, RBINetwork):
            (memory,) = self.memory or [obs.new_zeros(len(obs), self.network.memory_size)]
            q, _, *self.memory = self.network.step(obs, memory)
            self.opinion = unsquash(q)
        else:
            self.opinion = self.network(obs)
        if isinstance(self.opinion, Tensor):
            self.value, self.actions = self.opinion.max(1)
            parts = np.array(np.unravel_index(self.actions.cpu().numpy(), self.sizes)).T
        else:  # the largest logit after Gumbel noise is a draw from π, and each game has its dice
            logits = self.opinion.base_dist.logits.flatten(0, -3).cpu().numpy()
            noise = [dice.gumbel(size=logits.shape[1:]) for dice in self.dice]
            self.actions = parts = (logits + noise).argmax(-1)
        return parts[:, 0].tolist() if isinstance(self.sizes, int) else list(parts)

    def bars(self) -> list[tuple[float, bool]]:
        """The Q-value or probability of each choice in the last action, and if it was taken."""
        if self.opinion is None:
            return []
        if isinstance(self.opinion, Tensor):
            heads = self.opinion.tolist()
        else:
            chances = self.opinion.base_dist.probs.flatten(0, -2).tolist()
            heads = [head[:size] for head, size in zip(chances, np.ravel(self.sizes))]
        chosen = self.actions.ravel().tolist()
        return [(bar, i == a) for head, a in zip(heads, chosen) for i, bar in enumerate(head)]

    def __call__(self, obs: Any) -> Any:
        shape = self.config["spaces"]["observation"]
        if [n for n in np.shape(obs) if n > 1] != [n for n in shape if n > 1]:
            raise UserError(
                f"the policy needs one observation of shape {shape}. Use make_env, with the "
                "settings of the game that train was given."
            )
        return self.act(np.array(obs, np.float32).reshape(1, *shape))[0]


def read_policy(run: str | Path) -> dict[str, Any]:
    path = as_path(run)
    path = path if path.is_file() else path / "best.pt"
    with reading(path, "Name a run's folder, or one of its snapshots."):
        saved = read_checkpoint(path)
        return saved | {"weights": {k: v.clone() for k, v in saved["weights"].items()}}


def load(run: str | Path, *, network: Encoder | None = None) -> Policy:
    """The best policy of a run, or the one in a snapshot's file. Nothing in the run is executed.

    `network` is the factory that `train` was given, if any.
    """
    saved = read_policy(run)
    built = build_network(saved["config"], network)
    try:
        built.load_state_dict(saved["weights"])
    except RuntimeError as error:
        way_out = "Pass the network= that it had." if network else "Undo any edit to the network."
        raise UserError(f"the weights in {run} do not fit. {way_out}") from error
    return Policy(built, saved["config"])


def make_env(env: Game = "CartPole-v1", *, training: bool = False, **settings: Any) -> gym.Env:
    """The prepared game that a policy from `load` plays: its own rewards, and whole episodes.

    `env` is a Gymnasium id, "file.py:Factory", "profile.toml" or a function that makes the game.
    `training` gives the game as a learner gets it, with shaped rewards. `settings` are the game's
    settings that `train` was given, such as resize=84.
    """
    specs = {spec.name: spec for spec in fields_of(GameConfig)}
    if unknown := settings.keys() - specs.keys():
        raise UserError(f"make_env has no setting {min(unknown)}. It takes {', '.join(specs)}.")
    checked = {k: read_setting(specs[k], v) for k, v in settings.items() if v is not None}
    return prepare(env, training, **checked)


def is_registered(env: Game) -> bool:
    return isinstance(env, str) and (env in gym.registry or bool(MARIO_ID.fullmatch(env)))


def game_of(config: Config, env: Game | None) -> Callable[..., gym.Env]:
    """Makes a run's game. Only a registered id is taken on trust: any other name can run code."""
    if env is None:
        register_atari(config["env"])
    if env is None and not (config["registered"] and is_registered(config["env"])):
        raise UserError(
            f"this run played {config['env']!r}, and a run may not make us execute code. "
            "If you trust that game, name it again with --env."
        )
    factory = factory_of(env or config["env"])
    make = functools.partial(prepare, factory, **vars(part_of(config, GameConfig)))
    with closing(make()) as game:
        if spaces_of(game) != config["spaces"]:
            raise UserError(
                f"this run needs a game with {config['spaces']}, not {spaces_of(game)}. "
                f"Use --env {config['env']}."
            )
    return make


# Try: python rlgames.py train --algo dqn --snapshot-every 1000
# and `watch` each file in the run's snapshots folder. What does the agent learn first?


# == Evaluation ===================================================================================
#
# Training scores mix old policies with new ones, and with exploration. A fair score comes from one
# policy on fresh episodes. The mean of n is still off by about a *standard error*, deviation / √n.


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the generators that an agent or a game may use, and afterwards put them back."""
    python, numpy = random.getstate(), np.random.get_state()
    with torch.random.fork_rng([]):
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)


class Episode(NamedTuple):
    score: float
    length: int
    real_return: float  # the discounted return from the first step, as a learner is paid it...
    value: float  # ...and what the network expected it to be
    seed: int  # with which it can be played again
    completed: float = math.nan  # in a game with a finish line, 1 or 0...
    game_score: float = math.nan  # ...and its points, as the score is then a distance
    late: float = math.nan  # in a desktop game, the share of its steps that missed their beat


def play_together(policy: Policy, games: Sequence[gym.Env]) -> list[Episode]:
    """One whole episode in each game. Taking the first few to end would favour the short ones."""
    seeds, gamma = [fresh_seed() for _ in games], policy.config["gamma"]
    kind = policy.config["kind"]
    each: Any = thread_pool().map if kind in ("mario", "desktop") and games[1:] else map
    obs = np.array([*each(lambda game, seed: game.reset(seed=seed)[0], games, seeds)])
    rewards: list[list[float]] = [[] for _ in games]
    playing, values = list(range(len(games))), [math.nan] * len(games)
    returns, discounts = [0.0] * len(games), [1.0] * len(games)
    details: list[dict[str, Any]] = [{} for _ in games]
    policy.reset(*seeds)
    while playing:
        actions = policy.act(obs)
        if not rewards[0] and policy.value is not None:
            values = policy.value.ravel().tolist()
        moves = [functools.partial(games[i].step, actions[i]) for i in playing]
        for i, step in zip(playing.copy(), each(operator.call, moves)):
            obs[i], reward, terminated, truncated, info = step
            rewards[i].append(float(reward))
            returns[i] += discounts[i] * info.get("shaped_reward", reward)
            discounts[i] *= 0 if info.get("life_lost") else gamma
            if terminated or truncated:
                playing.remove(i)
                details[i] = {name: float(info[name]) for name in DETAILS.get(kind, ())}
    scores = [head_start(game) + math.fsum(paid) for game, paid in zip(games, rewards)]
    rows = zip(scores, map(len, rewards), returns, values, seeds)
    return [Episode(*row, **more) for row, more in zip(rows, details)]


def evaluate(policy: Policy, games: Sequence[gym.Env], count: int, steps: int = 0) -> list[Episode]:
    """At least `count` episodes. Short ones are noisy but cheap, so go on to `steps` decisions."""
    episodes: list[Episode] = []
    while len(episodes) < count:
        episodes += play_together(policy, games[: count - len(episodes)])
    while sum(episode.length for episode in episodes) < steps and len(episodes) < 50 * count:
        episodes += play_together(policy, games[:count])
    return episodes


def mean_score(episodes: Sequence[Episode], errors: float = 0) -> float:
    """The mean, moved by so many standard errors: -3 gives a score that we can be sure of."""
    scores = [episode.score for episode in episodes]
    return float(np.mean(scores) + errors * np.std(scores) / math.sqrt(len(scores)))


def merit(episodes: Sequence[Episode]) -> tuple[float, float]:
    """The share that crossed a finish line counts first, and only then the score."""
    return sum(e.completed == 1 for e in episodes) / len(episodes), mean_score(episodes)


# Try: python rlgames.py eval runs/CartPole-v1-dqn-1 --episodes 5 --seed 1
# and other seeds, on a run that was stopped early. How many episodes does a fair score need?


# == Pictures =====================================================================================
#
# A score does not say why an agent fails. Its curves often do, and so does watching it play with
# its opinion of each action in view. The libraries are slow to import, so that waits until here.

Rows = list[dict[str, float]]


def curve(rows: Rows, name: str) -> tuple[list[float], list[float]]:
    return [row["step"] for row in rows if name in row], [row[name] for row in rows if name in row]


@contextmanager
def chart(path: Path, title: str, shape: tuple[int, int], **layout: Any) -> Iterator[Any]:
    """Panels to draw on, which are then labelled and saved."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 1.5 + 2.5 * shape[0]), **layout)
    kind = path.suffix[1:].lower()
    if kind not in figure.canvas.get_supported_filetypes():
        raise UserError(f"cannot draw into {path}. End its name in .png, .svg or .pdf.")
    margins = {"left": 0.07, "right": 0.98, "top": 0.88, "bottom": 0.13 - 0.025 * shape[0]}
    panels = figure.subplots(*shape, sharex=True, squeeze=False, gridspec_kw=margins)
    yield panels.ravel()
    figure.suptitle(title, parse_math=False)
    for panel in panels.ravel():
        panel.locator_params(nbins=5)
        panel.grid(alpha=0.3)
        if panel.get_legend_handles_labels()[0] and not figure.legends:
            panel.legend(fontsize="small")
    for panel in panels[-1]:
        panel.set_xlabel("decisions")
    with replacing(path) as file:
        figure.savefig(file, format=kind)


def measures(kinds: Iterable[str]) -> dict[str, str]:
    """The columns of metrics.csv that tell how well such games are played, and their titles."""
    if set(kinds) != {"mario"}:
        return {"score": "score"}
    return {"score": "distance", "completed": "share at the flag", "game_score": "game score"}


def draw_curves(path: Path, config: Config, rows: Rows) -> None:
    lines: dict[str, dict[str, Any]] = {
        heading: {name: "training", f"eval_{name}": "evaluation"}
        for name, heading in measures([config["kind"]]).items()
    }
    lines["loss"] = {"loss": None}
    lines["exploration"] = {"epsilon": "ε", "entropy": "entropy"}
    lines["return from the first step"] = {"value": "predicted", "real_return": "obtained"}
    if config["kind"] == "desktop":  # which has no evaluation
        lines["score"]["eval_score"] = "over ten episodes of each copy"
        lines.popitem()
        lines["share of late steps"] = {"late": None}
    title = f"{config['algo']} on {config['env']}, seed {config['seed']}"
    with chart(path, title, (2, len(lines) // 2)) as panels:
        for panel, (heading, names) in zip(panels, lines.items()):
            panel.set_title(heading, y=1)
            for name, label in names.items():
                steps, values = curve(rows, name)
                if steps:
                    panel.plot(steps, values, ".-" if len(steps) < 30 else "-", label=label)
        panels[0].axhline(config["random_score"], color="grey", ls=":", label="random play")


def group_runs(runs: Sequence[Path]) -> dict[str, list[Rows]]:
    """Runs that learn alike but for the seed, under a label that says what sets them apart."""
    configs = [read_config(run) for run in runs]
    aside = vars(RunConfig())  # these do not change how an agent learns
    settings = [
        {k: c[k] for k in ("env", *read_settings(c["algo"], c)) if k not in aside} for c in configs
    ]
    groups: dict[str, list[Rows]] = {}
    for run, config, own in zip(runs, configs, settings):
        rivals = [s for s, c in zip(settings, configs) if c["algo"] == config["algo"]]
        label = [config["algo"]]
        for name, value in own.items():
            if any(other[name] != value for other in (settings if name == "env" else rivals)):
                label.append(f"{name}={value}")
        if config["own_network"]:
            label.append("own network")
        groups.setdefault(" ".join(label), []).append(read_metrics(run))
    return groups


def plot(runs: Sequence[Path], path: Path, columns: Sequence[str] = ()) -> None:
    """Several runs on one chart. A seed that stopped early counts on with its last score."""
    runs, path = [as_path(run) for run in runs], as_path(path)
    groups, configs = group_runs(runs), [read_config(run) for run in runs]
    shown = measures(config["kind"] for config in configs)
    titles = {
        prefix + name: f"{when} {heading}"
        for name, heading in shown.items()
        for prefix, when in (("", "training"), ("eval_", "evaluation"))
    }
    kept = {name for seeds in groups.values() for rows in seeds for row in rows for name in row}
    if unknown := set(columns) - kept:
        raise UserError(f"no run has {min(unknown)}. Choose among {', '.join(sorted(kept))}.")
    known = titles | {"value": "predicted return", "real_return": "obtained return"}
    titles = {name: known.get(name, name) for name in columns} or titles
    games = ", ".join(dict.fromkeys(config["env"] for config in configs))
    shape, lines = (1, len(titles)) if columns else (len(shown), 2), {}
    with chart(path, games, shape, layout="constrained") as panels:
        for panel, (name, title) in zip(panels, titles.items()):
            panel.set_title(title)
            for colour, (label, seeds) in enumerate(groups.items()):
                curves = [c for rows in seeds if (c := curve(rows, name))[0]]
                if not curves:
                    continue
                steps = np.unique(np.concatenate([c[0] for c in curves]))
                scores = np.array([np.interp(steps, *c) for c in curves])  # (seeds, steps)
                text = f"{label} (mean and range of {len(curves)})" if len(curves) > 1 else label
                (lines[label],) = panel.plot(steps, scores.mean(0), f"C{colour}", label=text)
                panel.fill_between(steps, scores.min(0), scores.max(0), fc=f"C{colour}", alpha=0.2)
        panels[0].figure.legend(handles=lines.values(), loc="outside lower center", ncols=2)


def has_screen() -> bool:
    return sys.platform != "linux" or any(map(os.getenv, ("DISPLAY", "WAYLAND_DISPLAY")))


class WithBars(gym.Wrapper):
    """Draws a bar for each action under the game's picture, and lights the one that was taken."""

    def __init__(self, game: gym.Env, policy: Policy, side: int) -> None:
        if game.render_mode != "rgb_array":
            raise UserError("this game draws no picture. Give it the render mode rgb_array.")
        if not has_screen():  # pygame then complains on stderr, though it draws well without one
            os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
        super().__init__(game)
        self.policy, self.side, self.low, self.high = policy, side, 0.0, 1e-6
        self.metadata = {"render_modes": ["rgb_array"]}
        self.metadata["render_fps"] = game.metadata.get("render_fps") or 30

    def render(self) -> Any:
        import cv2

        frame: Any = self.env.render()
        if np.ndim(frame) not in (2, 3):
            raise UserError("this game's render() gave no picture. Make it return an RGB array.")
        frame = np.atleast_3d(frame).astype(np.uint8, copy=False)[..., :3]
        height, width = (max(1, n * self.side // max(frame.shape[:2])) for n in frame.shape[:2])
        frame = cv2.resize(frame, (width, height), interpolation=cv2.INTER_AREA)
        picture = np.full((height + 70, width, 3), 30, np.uint8)
        picture[:-70] = np.atleast_3d(frame)
        if choices := self.policy.bars():
            bars, taken = zip(*choices)
            self.low, self.high = min(self.low, *bars), max(self.high, *bars)
            zero, *tops = np.interp([0, *bars], (self.low, self.high), (66, 22)).astype(int)
            panel, room = picture[-70:], width / len(bars)
            for i, (bar, top) in enumerate(zip(bars, tops)):
                left, right = int(room * (i + 0.1)), int(room * (i + 0.9))
                colour = (255, 170, 40) if taken[i] else (110, 120, 140)
                cv2.rectangle(panel, (left, zero), (right, top), colour, cv2.FILLED)
                if room > 42:
                    cv2.putText(panel, f"{bar:.2f}", (left, 15), 0, 0.4, (255, 255, 255))
        return picture


class Film(WithBars):
    """Keeps about `frames` pictures of an episode that should last about `length` steps."""

    def __init__(self, game: gym.Env, policy: Policy, frames: int, length: int = 1) -> None:
        super().__init__(game, policy, side=360)
        self.frames, self.skip, self.steps = frames, math.ceil(length / frames), 0
        self.pictures: list[Any] = []

    def step(self, action: Any) -> Any:
        from PIL import Image

        result = self.env.step(action)
        if self.steps % self.skip == 0:
            picture = Image.fromarray(self.render())
            self.pictures.append(picture.quantize(method=Image.Quantize.FASTOCTREE))
        if len(self.pictures) > 2 * self.frames:  # a longer episode than we thought
            self.pictures, self.skip = self.pictures[::2], 2 * self.skip
        self.steps += 1
        return result

    def save(self, path: Path) -> None:
        first, *rest = self.pictures
        pause = round(np.clip(1000 * self.skip / self.metadata["render_fps"], 20, 250))
        with replacing(path) as file:
            kind = path.suffix[1:]
            first.save(file, kind, save_all=True, append_images=rest, duration=pause, loop=0)


TRANSCRIPT_BYTES = 400_000_000


def transcript(policy: Policy, game: gym.Env, seed: int) -> dict[str, Any]:
    """Play an episode. For each decision: what was seen, thought, done and then paid."""
    observations: list[np.ndarray] = []
    thoughts: list[np.ndarray] = []
    actions = []

    def decide(obs: np.ndarray) -> Any:
        actions.append(policy(obs))
        if not thoughts or len(thoughts) * (obs.nbytes + thoughts[0].nbytes) < TRANSCRIPT_BYTES:
            observations.append(obs)
            thoughts.append(np.array([bar for bar, _ in policy.bars()], np.float32))
        return actions[-1]

    policy.reset(seed)
    rewards = [reward for _, reward in play(game, decide, seed)]
    thought = "q_values" if isinstance(policy.opinion, Tensor) else "probabilities"
    return {"observations": observations, thought: thoughts, "actions": actions, "rewards": rewards}


def open_window(policy: Policy, game: gym.Env) -> gym.Env:
    if not has_screen() and not os.getenv("SDL_VIDEODRIVER"):
        raise UserError("there is no screen for a window. Use watch RUN --record FILE.gif.")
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


# Try: python rlgames.py watch runs/CartPole-v1-dqn-1
# The two bars are nearly equal. Why does one wrong push cost so little?


# == Logs =========================================================================================
#
# metrics.csv is always written. Each of these takes the same rows somewhere else as they come.

Log = Callable[[dict[str, float]], Any]


def check_logs(logs: Logs) -> None:
    for log in logs:
        module, install = ("IPython", "ipython") if log == "notebook" else (log, f'".[{log}]"')
        if not importlib.util.find_spec(module):
            raise UserError(f"--log {log} needs {module}. In the clone, run: pip install {install}")


@contextmanager
def tensorboard_log(folder: Path, steps: int) -> Iterator[Log]:
    from torch.utils.tensorboard import SummaryWriter

    # purge_step hides whatever a killed run logged after its last checkpoint.
    with SummaryWriter(str(folder / "tensorboard"), purge_step=steps + 1, flush_secs=5) as writer:
        yield lambda row: [writer.add_scalar(k, row[k], row["step"]) for k in row if k != "step"]


@contextmanager
def wandb_log(folder: Path, config: Config) -> Iterator[Log]:
    import wandb

    try:
        run = wandb.init(
            project=os.getenv("WANDB_PROJECT", "rlgames"),
            name=folder.name,
            group=config["id"],  # a resumed run joins its earlier parts
            dir=folder,
            config=config,
        )
    except wandb.Error as error:
        raise UserError(
            f"wandb did not start: {one_line(error)}. Run wandb login, or set WANDB_MODE=offline."
        ) from error
    with run:
        yield lambda row: run.log(row, step=int(row["step"]))


def notebook_view(path: Path) -> Callable[[], None]:
    """A function that shows the picture anew, always at the same place in the cell."""
    from IPython import get_ipython
    from IPython.display import DisplayHandle, Image

    if not get_ipython():
        print("--log notebook has no effect outside a notebook.", file=sys.stderr)
        return lambda: None
    handle = DisplayHandle()
    handle.display({"text/plain": "The curves will appear here."}, raw=True)
    return lambda: handle.update(Image(path.read_bytes()))


# Try: rlgames.train("dqn", log="notebook") in a notebook's cell.


# == Runs =========================================================================================
#
# An agent's loop knows nothing of files or scores to reach. It only yields. So one harness can draw
# reports from any loop, and between them evaluate, log and save.

PROGRESS = ("rows", "latest", "seconds", "next_evaluation")  # what the harness itself saves
PACE = {"atari": (400_000, 30_000), "mario": (150_000, 5000)}  # for Agent's steps and eval_every
PACE["desktop"] = 300_000, 100
QUICK_LOOK = {"atari": (3, 4000), "mario": (3, 0)}  # the least episodes and decisions to evaluate
SAVE_SPACING = 30  # the time between saves, in multiples of how long one takes


class Diverged(UserError):
    """The weights can no longer be trusted, so they must not be saved."""


class Signals:
    """Notes Ctrl-C, SIGTERM and SIGHUP, so that the run can stop at a moment when it is whole."""

    GRACE = 3  # seconds until we repeat a signal, since a scheduler or a closed terminal will not

    def __init__(self, stack: ExitStack) -> None:
        self.caught: list[int] = []
        self.limit = math.inf
        self.repeat = threading.Timer(0, print)
        if threading.current_thread() is not threading.main_thread():
            return  # no other thread gets signals
        numbers = [signal.SIGINT, signal.SIGTERM]
        if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            numbers.append(signal.SIGHUP)  # unless nohup has switched it off
        for number in numbers:
            stack.callback(signal.signal, number, signal.signal(number, self.note))

    def note(self, number: int, _: Any) -> None:
        self.caught.append(number)
        if len(self.caught) > self.limit:
            raise KeyboardInterrupt
        if number != signal.SIGINT and self.limit < math.inf:
            self.repeat = threading.Timer(self.GRACE, os.kill, (os.getpid(), number))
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
            self.repeat.cancel()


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


def check_copies(config: Config, game: gym.Env) -> None:
    if config["copies"] * config.get("actors", 1) > 1 and has_one_window(game):
        raise UserError(
            "one window is one copy of a game. For more, the profile needs launch, and Linux."
        )


class Run:
    """An agent in training, and the folder that it is kept in."""

    folder: Path

    def __init__(self, config: Config, make: Callable[..., gym.Env], network: Any) -> None:
        self.config, self.make, self.agent = config, make, AGENTS[config["algo"]]
        self.emulated = config["kind"] in EMULATED  # then playing takes as long as learning
        self.light = sum(weight.numel() for weight in network.parameters()) < 500_000
        self.small = self.light and not any(isinstance(m, nn.Conv2d) for m in network.modules())
        device = pick_device(config["device"], self.small)
        if config["algo"] == "a3c" and device.type != "cpu":
            print("A3C shares its weights in main memory, so it uses the CPU.", file=sys.stderr)
            device = torch.device("cpu")
        if config["algo"] == "a3c" and any("running_mean" in name for name in network.state_dict()):
            raise UserError("A3C's workers cannot share BatchNorm's statistics. Use LayerNorm.")
        network.to(device).train()
        self.policy = Policy(copy.deepcopy(network), config)  # holds still while the agent learns
        self.player = "target" if config.get("target_acts") else "network"  # which it is a copy of
        self.games = [make()]  # for evaluation
        self.desktop = config["kind"] == "desktop"
        self.copies = config["copies"] * config.get("actors", 1)
        busy = self.emulated or (self.desktop and self.copies > 1)
        self.background = busy and config["algo"] == "dqn"  # it can learn meanwhile
        check_copies(config, self.games[0])
        if self.desktop and config["render"]:
            raise UserError("--render would hold up a game that cannot wait. Use watch on the run.")
        optimiser = Adam(network.parameters(), config["lr"], config["weight_decay"])
        self.state = self.agent.state(config, network, optimiser, self.games[0].observation_space)
        self.window = open_window(self.policy, make()) if config["render"] else None
        usual, self.eval_every = PACE.get(config["kind"], (self.agent.steps, self.agent.eval_every))
        self.budget = config["steps"] or (math.inf if config["minutes"] else usual)
        if config.get("warmup", 0) >= self.budget:
            raise UserError(
                f"--warmup {config['warmup']} leaves none of the {self.budget} steps for learning. "
                "Lower it, or raise --steps."
            )
        self.rows: Rows = []
        self.measured = "score", *DETAILS.get(config["kind"], ())
        self.latest: Rows = []  # 20 training episodes, or ten for each copy of a desktop game
        self.stats: dict[str, list[Any]] = {}  # reported since the last row
        self.best: dict[str, Any] = {"score": -math.inf, "completed": 0, "step": 0, "episodes": 0}
        self.seconds, self.first_save, self.solved, self.logs = 0.0, 5.0, False, list[Log]()
        self.eval_every *= self.copies if self.desktop else 1
        self.next_evaluation = config["eval_every"] or self.eval_every

    def check_finite(self, *numbers: Any) -> None:
        if not all(torch.as_tensor(number).isfinite().all() for number in numbers):
            raise Diverged(
                f"the loss became NaN or infinite by step {self.state.steps:,}. The last good "
                "checkpoint is kept. Start again with a lower --lr, or with smaller rewards."
            )

    def freeze(self) -> dict[str, Any]:
        """Copy the player's weights to the policy, and return what `load` needs."""
        self.policy.network.load_state_dict(getattr(self.state, self.player).state_dict())
        weights, losses = self.policy.network.state_dict(), self.stats.get("loss", [])
        self.check_finite(*weights.values(), *self.state.network.parameters(), *losses)
        return {"config": self.config, "weights": weights}

    def save(self) -> None:
        saved = self.freeze()
        saved["state"] = {name: contents(part) for name, part in vars(self.state).items()}
        saved["state"][self.player] = saved["weights"]  # the copy that holds still
        saved["progress"] = {k: getattr(self, k) for k in PROGRESS}
        write_checkpoint(self.folder / "last.pt", saved | {"random": torch.get_rng_state()})
        if not self.best["episodes"]:  # until a policy has been judged, the latest is the best
            self.best["step"] = self.state.steps
            write_checkpoint(self.folder / "best.pt", self.freeze() | {"best": self.best})
        with unless_open():
            write_metrics(self.folder, self.rows)

    def restore(self) -> None:
        began = time.monotonic()
        with reading(self.folder / "last.pt"):
            saved = read_checkpoint(self.folder / "last.pt", self.config["id"])
            for name, part in vars(self.state).items():
                setattr(self.state, name, refill(part, saved["state"][name]))
            vars(self).update({k: saved["progress"][k] for k in PROGRESS})
            torch.set_rng_state(saved["random"])
        self.first_save += SAVE_SPACING * (time.monotonic() - began)

    def test(self, count: int, steps: int) -> list[Episode]:
        self.games += [self.make() for _ in range(count - len(self.games))]
        return evaluate(self.policy, self.games, count, steps)

    def examine(self) -> tuple[list[Episode], list[Episode]]:
        """A quick look at the policy, and the episodes that count. Decides if the game is solved.

        Of many quick looks some are bound to be lucky. So one that reaches the goal, or narrowly
        beats the best, only earns a longer test on fresh episodes. To solve the game, that test's
        mean must clear the goal by three standard errors.
        """
        goal, looks = self.config["stop_at"], QUICK_LOOK.get(self.config["kind"], (5, 1000))
        episodes = quick = self.test(*looks)
        flags = merit(quick)[0]
        if mean_score(quick) >= goal:
            pass
        elif not self.emulated and mean_score(quick, -1) <= self.best["score"] <= mean_score(quick):
            episodes = self.test(10, 3000)
        elif flags > 0 and flags >= self.best["completed"] and self.best["completed"] < 1:
            episodes = quick + self.test(9, 0)  # with the quick ones, so that no flag is forgotten
        if mean_score(episodes) >= goal:
            episodes = self.test(20 if self.emulated else 40, 15_000 if looks[1] else 0)
            if self.agent.has_heads and not self.emulated and mean_score(episodes, -3) >= goal:
                episodes += self.test(80, 0)  # a policy that draws its actions has rare bad days
            self.solved = mean_score(episodes, -3) >= goal
        return quick, episodes

    def judge(self) -> dict[str, float]:
        """Evaluate the policy, keep it if it is the best, and plan the next evaluation."""
        saved = self.freeze()
        # Evaluation has random numbers of its own, so that it changes nothing that is learned.
        with seeded(random.Random(f"{self.config['seed']} {self.state.steps}").getrandbits(32)):
            quick, episodes = self.examine()
            if self.window:
                show(self.policy, self.window, fresh_seed())
        mean, (completed, score) = Episode(*np.mean(episodes, axis=0).tolist()), merit(episodes)
        lucky = episodes is quick and completed > 0  # the best has passed the longer test in full
        beats = (completed, score) >= (self.best["completed"], self.best["score"]) and not lucky
        if beats:
            best: Config = {"score": score, "completed": completed, "episodes": len(episodes)}
            best["step"] = self.state.steps
            best["episode"] = max(episodes, key=lambda episode: merit([episode]))._asdict()
            write_checkpoint(self.folder / "best.pt", saved | {"best": best})
            self.best = best
        # The wait is counted in decisions, not seconds, so that a seed repeats on any computer.
        if self.emulated:
            wait = max(self.eval_every, 4 * sum(episode.length for episode in quick))
        else:
            cost = sum(episode.length for episode in episodes) // 8
            wait = max(self.eval_every, cost, min(self.state.steps // 4, 10 * self.eval_every))
        self.next_evaluation = self.state.steps + (self.config["eval_every"] or wait)
        results = {f"eval_{name}": getattr(mean, name) for name in self.measured}
        return results | {"value": mean.value, "real_return": mean.real_return}

    def judge_by_training(self) -> dict[str, float]:
        """A game in real time has none to spare for evaluation, so the latest episodes stand in."""
        self.next_evaluation = self.state.steps + (self.config["eval_every"] or self.eval_every)
        scores = [episode["score"] for episode in self.latest[-10 * self.copies :]]
        best = self.best | {"episodes": len(scores), "step": self.state.steps}
        best["score"] = sum(scores) / len(scores) if scores else -math.inf
        if (best["episodes"], best["score"]) >= (self.best["episodes"], self.best["score"]):
            write_checkpoint(self.folder / "best.pt", self.freeze() | {"best": best})
            self.best = best
        self.solved = len(scores) == 10 * self.copies and best["score"] >= self.config["stop_at"]
        return {"eval_score": best["score"]} if scores else {}

    def add_row(self, evaluation: dict[str, float]) -> None:
        means = {name: sum(map(float, seen)) / len(seen) for name, seen in self.stats.items()}
        self.check_finite(means.get("loss", 0))
        names = self.latest[-1] if self.latest else ()
        played = {name: float(np.mean([e[name] for e in self.latest[-20:]])) for name in names}
        numbers = {"seconds": self.seconds} | played | evaluation | means
        row = {k: float(f"{v:.7g}") for k, v in numbers.items() if not math.isnan(v)}
        self.rows.append({"step": self.state.steps} | row)
        self.stats = {}
        for log in self.logs:
            log(self.rows[-1])

    def make_games(self) -> MakeGames:
        """What the agent's loop is handed: copies that play in turn, in threads or in a worker."""
        game = functools.partial(training_game, self.make, self.agent.has_heads)
        threaded = self.desktop or (self.config["kind"] == "mario" and "actors" not in self.config)
        games = functools.partial(Threaded if threaded else side_by_side, game)
        return functools.partial(Background, games) if self.background else games

    def hear(self, scores: list[float], stats: dict[str, Any]) -> None:
        for score in scores:
            self.latest.append(dict(zip(self.measured, np.ravel(score).tolist())))
            del self.latest[: -max(20, 10 * self.copies if self.desktop else 0)]
        for name, value in stats.items():
            self.stats.setdefault(name, []).append(value)

    def learn(self, signals: Signals, bar: tqdm, draw: Callable[[], None]) -> None:
        """Run the agent's loop until the game is solved, a budget is spent or a signal comes."""
        config, state, began = self.config, self.state, time.monotonic()
        first_step, earlier = state.steps, self.seconds
        next_row, next_save = 0, began + self.first_save
        time_budget, every = 60 * (config["minutes"] or math.inf), config["snapshot_every"]
        judge = self.judge_by_training if self.desktop else self.judge
        with closing(self.agent.loop(agent_config(config), state, self.make_games())) as reports:
            done, starting = state.steps / self.budget, "actors" in config or self.background
            while done < 1 and not self.solved and not signals.caught:
                before = state.steps
                with signals.patience(1), starting_workers() if starting else nullcontext():
                    report = next(reports)
                self.hear(*report)
                elapsed, starting = time.monotonic() - began, False
                if state.steps > before:  # so that a hung worker cannot pass for a spent budget
                    done = max(state.steps / self.budget, elapsed / time_budget)

                if every and state.steps // every > before // every:
                    path = self.folder / "snapshots" / f"{state.steps // every * every}.pt"
                    write_checkpoint(path, self.freeze())
                due = done >= 1 or state.steps >= self.next_evaluation
                if due or state.steps >= next_row:
                    with signals.patience(0):  # an evaluation can be dropped at any point
                        evaluation = judge() if due else {}
                    self.seconds = earlier + time.monotonic() - began
                    self.add_row(evaluation)
                    next_row = state.steps + max(250, state.steps // 100)
                    speed = (state.steps - first_step) / (time.monotonic() - began)
                    bar.set_postfix_str(self.status(speed), refresh=False)
                bar.update(min(done, 1) - bar.n)
                under_way = state.steps > first_step and done < 1 and not self.solved
                if under_way and (now := time.monotonic()) >= next_save:
                    self.save()
                    draw()
                    next_save = now + max(20, SAVE_SPACING * (time.monotonic() - now))
                elif due and "notebook" in config["log"]:
                    draw()
                if due and time.monotonic() - began > 0.98 * time_budget:
                    break  # too little is left to be worth another evaluation

    def threads(self) -> int:
        """Threads spend longer sharing out a small network's work than doing it."""
        players = self.config.get("actors", self.background)
        spared = players if self.light else 0  # a heavy network makes better use of their cores
        return 1 if self.small or self.desktop else max(1, torch.get_num_threads() - spared)

    def close(self) -> None:
        for game in filter(None, (*self.games, self.window)):
            game.close()

    def status(self, speed: float) -> str:
        score = f", score {self.rows[-1]['score']:.4g}" if self.latest else ""
        if "completed" in self.rows[-1]:
            score += f", {self.rows[-1]['completed']:.0%} at the flag"
        if self.rows[-1].get("late"):
            score += f", {self.rows[-1]['late']:.1%} late"
        best = f", best {self.best['score']:.4g}" if self.best["episodes"] else ""
        return f"step {self.state.steps:,}{score}{best}, {speed:,.0f} steps/s"


# Try: python rlgames.py train --algo dqn --stop-at inf --steps 60000 --eval-every 500
# Is the last policy the best one?


# == Training =====================================================================================
#
# `train`, from end to end: check the request, start or resume a run, and tell the user how it went.


def command(*words: Any) -> str:
    """A command line, the way that this user starts the program."""
    as_script = Path(sys.argv[0]).name == Path(__file__).name
    program = ["python", sys.argv[0]] if as_script else ["rlgames"]
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    return join([*program, *(w.as_posix() if isinstance(w, Path) else w for w in words)])


def next_steps(run: Run, env: Game | None, finished: bool) -> str:
    """What to type next."""
    folder, config = run.folder, run.config
    more: Config = {"stop_at": "inf"} if run.solved else {}
    if finished and config["steps"] or run.state.steps >= run.budget:
        more["steps"] = max(2 * run.state.steps, int(run.budget))
    in_script = type(run.games[0].unwrapped).__module__ == "__main__"
    if callable(env) or in_script or config["own_network"]:  # a command line cannot name these
        network = ", network=..." if config["own_network"] else ""
        again = network if config["registered"] else f", env=...{network}"
        again += "".join(f", {k}={v!r}" for k, v in more.items())
        return (
            f"  play:     rlgames.load({folder.as_posix()!r}{network})\n"
            f"  train on: rlgames.train(resume={folder.as_posix()!r}{again})"
        )
    game = [] if config["registered"] else ["--env", config["env"]]
    flags = [word for name, value in more.items() for word in (flag(name), str(value))]
    lines = {"watch": ["watch", folder]} if run.games[0].render_mode == "rgb_array" else {}
    lines |= {"score": ["eval", folder], "train on": ["train", "--resume", folder, *flags]}
    return "\n".join(f"  {label + ':':9} {command(*line, *game)}" for label, line in lines.items())


def open_logs(run: Run, stack: ExitStack) -> Callable[[], None]:
    """Start the logs that were asked for, and return the function that redraws the curves."""
    config, folder = run.config, run.folder
    if "tensorboard" in config["log"]:
        run.logs.append(stack.enter_context(tensorboard_log(folder, run.state.steps)))
    if "wandb" in config["log"]:
        run.logs.append(stack.enter_context(wandb_log(folder, config)))
    view = notebook_view(folder / "curves.png") if "notebook" in config["log"] else lambda: None

    def draw() -> None:
        with unless_open():
            draw_curves(folder / "curves.png", config, run.rows)
            view()

    return draw


def conduct(run: Run, env: Game | None, stack: ExitStack) -> None:
    """Train with a bar and the logs. However it ends, save first."""
    config, folder, draw, signals = run.config, run.folder, open_logs(run, stack), Signals(stack)
    write_config(folder, config)
    if not (folder / "best.pt").exists():
        write_checkpoint(folder / "best.pt", run.freeze() | {"best": run.best})
    if (folder / "last.pt").exists():
        with unless_open():
            write_metrics(folder, run.rows)  # without any that came after the checkpoint
    else:
        run.save()
    seen = "x".join(map(str, config["spaces"]["observation"]))
    title = f"{config['algo']} on {config['env']} ({config['kind']}, {seen} inputs)"
    print(f"Training {title} in {folder}", file=sys.stderr)
    layout = "{percentage:3.0f}%|{bar}| {elapsed}, at most {remaining} left{postfix}"
    pause, done = 0.2 if sys.stderr.isatty() else 2, min(1, run.state.steps / run.budget)
    try:
        with tqdm(total=1, initial=done, bar_format=layout, mininterval=pause, miniters=0) as bar:
            run.learn(signals, bar, draw)
    except Diverged:
        raise
    except BaseException as error:
        if isinstance(error, Stopped):
            signals.caught.append(signal.SIGINT)
        if not signals.caught:
            run.save()
            if not isinstance(error, UserError):
                print(f"Saved at step {run.state.steps:,}.\n{next_steps(run, env, False)}")
            raise
    if run.stats and run.state.steps > (run.rows[-1]["step"] if run.rows else 0):
        run.add_row({})
    run.save()
    draw()
    if signals.caught:
        unjudged = (
            "" if run.best["episodes"] else " best.pt is the latest policy, not yet evaluated."
        )
        print(f"Stopped and saved at step {run.state.steps:,}.{unjudged}")
        print(next_steps(run, env, False))
        if signals.caught[0] == signal.SIGINT:
            raise KeyboardInterrupt
        terminate(signals.caught[0])


def keep_best_episode(run: Run) -> list[Path]:
    """Play the best policy's best episode again, and return the files that now hold it."""
    policy, game, folder = run.policy, run.games[0], run.folder
    policy.network.load_state_dict(read_policy(folder)["weights"])
    best: Config = {"length": 1, "seed": 0, "score": -math.inf}
    if not run.desktop:  # where no seed repeats an episode
        best = run.best.get("episode") or evaluate(policy, [game], 1)[0]._asdict()
    files, episode = [folder / "best_episode.npz"], None
    if game.render_mode == "rgb_array":
        try:
            film = Film(game, policy, 80 if run.small else 800, best["length"])
            episode = transcript(policy, film, best["seed"])
            film.save(folder / "best.gif")
            files.insert(0, folder / "best.gif")
        except Exception as error:  # a game that cannot draw has still been learned
            print(f"No recording: {one_line(error)}.", file=sys.stderr)
            if run.desktop:  # it was stopped or has gone, so press no more keys
                return []
    episode = episode or transcript(policy, game, best["seed"])
    with replacing(files[-1]) as file:
        np.savez_compressed(file, **episode)
    if (kept := len(episode["observations"])) < len(episode["actions"]):
        print(f"{files[-1]} has room for the first {kept:,} observations only.", file=sys.stderr)
    if (score := math.fsum(episode["rewards"])) < best["score"]:
        again = f"The best episode scored {best['score']:.5g}, but its seed now gave {score:.5g}"
        print(f"{again}. A game repeats only if it draws from self.np_random.", file=sys.stderr)
    return files


def conclude(run: Run, env: Game | None) -> None:
    """Tell the user where things stand."""
    best, files = run.best, [run.folder / "curves.png", *keep_best_episode(run)]
    flags = f", {best['completed']:.0%} to the flag" if run.config["kind"] == "mario" else ""
    print(
        f"{'Solved' if run.solved else 'Budget spent'} after {run.state.steps:,} decisions and "
        f"{run.seconds:.1f} s. The best policy scored {best['score']:.5g} over {best['episodes']} "
        f"episodes{flags}; random play scores {run.config['random_score']:.4g}.\n"
        f"  look at:  {', '.join(map(str, files))}\n{next_steps(run, env, True)}"
    )


def hold_on_to_memory() -> None:
    """Linux's allocator hands large blocks back to the system, only to fetch them again for the
    next batch of pictures. Once it has seen a larger block freed, it keeps them."""
    np.empty(30_000_000, np.uint8)


def name_game(env: Game) -> Config:
    return {"env": game_name(env), "registered": is_registered(env)}


def frames_space(game: gym.Env) -> Any:
    return next(x for x in layers_of(game) if isinstance(x, Tidy)).observation_space


def look_over(env: Game, make: Callable[..., gym.Env], seed: int) -> tuple[gym.Env, dict[str, str]]:
    """Refuse a game that cannot be played. Returns a closed copy, and the settings idle in it."""
    lives: Any = 1
    with closing(make()) as game, closing(make()) as twin:
        if game.unwrapped is twin.unwrapped:
            raise UserError(f"{game_name(env)} returns one game every time. Make a new one in it.")
        try:
            if not isinstance(game.unwrapped, DesktopGame):  # which is our own, and slow to start
                lives = game.reset(seed=seed)[1].get("lives")
                lives = game.step(game.action_space.sample() * 0)[4].get("lives") or lives
        except UserError:
            raise
        except (TypeError, ValueError) as error:
            raise UserError(
                f"cannot play {game_name(env)}: {one_line(error)}. Gymnasium's reset(seed=...) "
                "returns (obs, info), and its step returns five values."
            ) from error
    kind = game.get_wrapper_attr("kind")
    idle: dict[str, str] = {}
    if not lives:
        idle |= dict.fromkeys(("life_ends", "life_reward"), 'in a game with no info["lives"]')
    elif kind in DETAILS:
        idle["life_ends"] = "in a game whose episode is one life"
    if kind == "atari":
        buttons = game.get_wrapper_attr("get_action_meanings")()
        for name, button in (("fire", "FIRE"), ("noops", "NOOP")):
            if button not in buttons:
                idle[name] = f"in a game with no {button}"
    elif kind in PICTURES and channels_last(frames_space(game).low).shape[2] == 1:
        idle["grey"] = "on a picture with no colours"
    return game, idle


def inherit(network: nn.Module, config: Config, source: dict[str, Any]) -> None:
    """Take over each of another run's layers that fits, and say which did not."""
    weights, kept, fresh = source["weights"], [], []
    for name, layer in network.named_modules():
        own = {k: v for k, v in layer.state_dict().items() if "." not in k}
        theirs = {k: weights.get(f"{name}.{k}", torch.empty(0)) for k in own}
        fits = all(own[k].shape == theirs[k].shape for k in own)
        if isinstance(layer, Rescale):  # it suits this game only if the two look alike
            if fits and ((theirs["centre"] - layer.centre).abs() < layer.spread).all():
                layer.load_state_dict(theirs)
        elif own and fits:
            layer.load_state_dict(theirs, strict=False)
            kept.append(name)
        elif own:
            fresh.append(f"{name} ({type(layer).__name__})")
    if not kept:
        raise UserError(
            f"no layer of {config['init_from']} fits this network. Leave --init-from out."
        )
    rest = f"These did not fit, and start afresh: {', '.join(fresh)}." if fresh else "All fit."
    print(f"Layers taken from {config['init_from']}: {len(kept)}. {rest}", file=sys.stderr)


def start_run(config: Config, make: Callable[..., gym.Env], own: Encoder | None, scale: Any) -> Run:
    network = build_network(config, own, scale)
    if config["init_from"]:
        inherit(network, config, read_policy(config["init_from"]))
    return Run(config, make, network)


def defaults_for(algo: str, game: gym.Env, given: Config, init_from: str | None) -> Config:
    kind = game.get_wrapper_attr("kind")
    defaults = game_defaults(game, kind) | KIND_DEFAULTS.get((algo, kind), {})
    if has_one_window(game):
        defaults |= {"copies": 1, "actors": 1, "update_every": 1}
    for name, bent in (("n_step_decay", "n_step"), ("target_acts", "target_every")):
        if bent in given:  # a default must not change the meaning of what the user asked for
            defaults.pop(name, None)
    source = read_policy(init_from)["config"] if init_from else {}
    if source.get("kind") == kind:  # build the network alike, so that as many layers fit as can
        alike = ["encoder", "hidden", "dueling", "lstm", "crop", "resize", "grey", "stack"]
        alike += ["show_action", "actions"]
        defaults |= {name: source[name] for name in alike if name in source}
    return defaults | implied(defaults, given)


def fit_in_memory(config: Config, given: Config, weights: int, length: float) -> None:
    """Refuse what this computer cannot hold. Large episodes are taken fewer at a time."""
    size = 4 * math.prod(config["spaces"]["observation"])  # in bytes
    if "batch_episodes" in config:
        room = max(2, int(1e9 / (size * length)))
        for name in ("copies", "batch_episodes"):
            if name not in given and config[name] > room:
                config[name] = room
                print(
                    f"This game's episodes are large, so {flag(name)} is {room}.", file=sys.stderr
                )
        batch = length * max(config["copies"], config["batch_episodes"])
        way_out = "Lower --copies, --batch-episodes or --episode-cap, or use --algo a3c"
    else:
        played = config["copies"] * config.get("actors", 1) * config.get("rollout", 1)
        batch = max(config.get("batch_size", 0), played)
        way_out = "Lower --hidden, --copies or --batch-size"
    needed, memory = 4 * size * batch + 32 * weights, psutil.virtual_memory().total
    if needed > memory:
        raise UserError(
            f"an update needs about {needed / 1e9:,.1f} GB, and this computer has "
            f"{memory / 1e9:.1f}. {way_out}."
        )


def new_run(algo: Any, env: Game, network: Encoder | None, given: Config) -> Run:
    """Check all that can be checked, and build the agent. Nothing is written yet."""
    settings, factory = read_settings(algo, given), factory_of(env)
    game, idle = look_over(env, functools.partial(prepare, factory), settings["seed"])
    kind = game.get_wrapper_attr("kind")
    settings = read_settings(algo, defaults_for(algo, game, given, settings["init_from"]) | given)
    make = functools.partial(prepare, factory, **vars(part_of(settings, GameConfig)))
    config = {"format": FORMAT, "id": uuid.uuid4().hex, "algo": algo, **name_game(env), **settings}
    with closing(make()) as game:
        config |= {"own_network": bool(network), "kind": kind, "spaces": spaces_of(game)}
        weights = check_size(config)
        check_copies(config, game)
        config["random_score"], scale, length = random_play(game)
    fit_in_memory(config, given, weights, length)
    if config["stop_at"] is None:
        threshold = game.unwrapped.spec.reward_threshold if game.unwrapped.spec else None
        config["stop_at"] = math.inf if threshold is None else float(threshold)
    versions = {"rlgames": __version__, "python": sys.version.split()[0]}
    versions |= {library.__name__: str(library.__version__) for library in (torch, gym, np)}
    config["versions"] = versions
    run = start_run(config, make, network, scale)
    for name, reason in (idle | idle_settings(config)).items():
        if name in given:
            print(f"{flag(name)} has no effect {reason}.", file=sys.stderr)
    return run


def resumed_run(folder: Path, env: Game | None, network: Encoder | None, given: Config) -> Run:
    stored = read_config(folder)
    if given.keys() & {"steps", "minutes"}:  # a new budget takes the place of the whole old one
        given = {"steps": None, "minutes": None} | given
    changed = stored | given | read_settings(stored["algo"], stored | given)
    free = {spec.name for spec in dataclasses.fields(RunConfig)} - {"seed"}
    for name in sorted(given.keys() - free):
        if changed[name] != stored.get(name):
            raise UserError(f"a resumed run keeps its {flag(name)}. Leave it out, or start anew.")
    make = game_of(stored, env)
    config = changed | (name_game(env) if env else {})
    fit_in_memory(config, config, check_size(config), 1)
    best = None
    if (folder / "best.pt").exists():  # which may be newer than last.pt
        with reading(folder / "best.pt", "Delete it, and resume again."):
            best = read_checkpoint(folder / "best.pt", config["id"])
    if (folder / "last.pt").exists():
        run = Run(config, make, build_network(config, network))
        run.folder = folder
        run.restore()
        if config["eval_every"] != stored["eval_every"]:
            run.next_evaluation = run.state.steps + config["eval_every"]
    elif (folder / "metrics.csv").exists():
        raise UserError(
            f"{folder / 'last.pt'} does not exist, so the run cannot go on where it stopped. "
            f"Restore it, or start a new run with --init-from {folder}."
        )
    elif best:
        built = build_network(config, network)
        with reading(folder / "best.pt", "Pass the network= that it had, or undo any edit to it."):
            built.load_state_dict(best["weights"])
        run = Run(config, make, built)
        print(
            f"{folder} has no last.pt, so training starts at step 0 from the weights of best.pt, "
            "which stays until it is beaten.",
            file=sys.stderr,
        )
    else:  # it was killed before its first step
        with closing(make()) as game:
            run = start_run(config, make, network, random_play(game)[1])
    run.folder = folder
    if best:
        run.best = best["best"]
    return run


def train(
    algo: str | None = None,
    env: Game | None = None,
    *,
    out: str | Path | None = None,
    resume: str | Path | None = None,
    network: Encoder | None = None,
    **settings: Any,
) -> Path:
    """Train an agent, and return the folder of its run. Every flag of `train` is a keyword.

    `env` is a Gymnasium id (CartPole-v1 by default), "file.py:Factory", "profile.toml" or a
    function that makes the game. `network` takes an observation's shape and returns your own
    encoder: a torch Module from a float batch of observations to (batch, features).
    """
    out, resume = (as_path(name) if name else None for name in (out, resume))
    stored = read_config(resume) if resume else {}  # first, to leave no lock where there is no run
    algo = algo or stored.get("algo")
    known = read_settings(algo, settings)
    if unknown := settings.keys() - known.keys():
        listed = command("train", "--help")
        raise UserError(f"{algo} has no setting {flag(min(unknown))}. See {listed}.")
    check_logs(known["log"])
    given = {name: value for name, value in settings.items() if value is not None}
    with ExitStack() as stack:
        stack.enter_context(seeded((known | stored)["seed"]))
        if resume:
            if out and out.resolve() != resume.resolve():
                raise UserError("a resumed run stays in its folder. Leave --out out.")
            stack.enter_context(claim(resume))
            run = resumed_run(resume, env, network, given | {"algo": algo})
            check_logs(run.config["log"])
        else:
            run = new_run(algo, env or "CartPole-v1", network, given)
            run.folder = out or new_folder(run.config)
            stack.enter_context(claim(run.folder))
            if any((run.folder / name).exists() for name in RUN_FILES):
                raise UserError(f"{out} already holds a run. Use another --out, or --resume {out}.")
        stack.callback(run.close)
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(run.threads())
        hold_on_to_memory()
        with ExitStack() as while_learning:
            conduct(run, env, while_learning)
        conclude(run, env)
    return run.folder


# Try: python rlgames.py train --algo dqn --init-from runs/CartPole-v1-dqn-1
# starts with good weights, but with an empty replay and a high ε. How much does it save?


# == Extracting ===================================================================================
#
# Coursework needs one agent, not this whole file, and a second copy of it would drift. So a script
# is cut from this very text: the agent's demo, what that names, what those name, and so on.

SCRIPT_HEAD = """\
# {algo} from rlgames: of each chapter, the parts that it needs. Run: python {name} [SEED]
# Make it yours: the loss is in {algo}_loss, the game and the network are in demo_{algo}.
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
    parser = argparse.ArgumentParser(description="Train, and print the scores as CSV.")
    parser.add_argument("seed", type=int, nargs="?", default=0)
    torch.set_num_threads(1)  # the quickest, for a network this small
    scores = demo_{algo}(parser.parse_args().seed)
    print("episode,score", *(f"{{i}},{{score}}" for i, score in enumerate(scores, 1)), sep="\\n")


if __name__ == "__main__":
    main()
"""


@functools.cache
def own_source() -> str:
    return Path(__file__).read_text("utf-8")


def defined_name(node: ast.stmt) -> str | None:
    if isinstance(node, ast.Assign):
        return ast.unparse(node.targets[0])
    return getattr(node, "name", None)


def names_in(node: ast.AST) -> set[str]:
    return {inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name)}


def extract(algo: str, name: str) -> str:
    """The text of a script: the agent's demo and all that it names, in order and with comments."""
    source, ending = own_source(), SCRIPT_MAIN.format(algo=algo)
    lines, nodes = source.splitlines(), ast.parse(source).body
    needed = names_in(ast.parse(ending)) - {"main"}
    for node in reversed(nodes):  # a definition names only those above it, so one pass finds all
        if defined_name(node) in needed:
            needed |= names_in(node)
    imports, body, opening, group = "", "", "", True
    for above, node in itertools.pairwise(nodes):
        text = "\n".join(lines[above.end_lineno : node.end_lineno]) + "\n"
        text = re.sub(r"(?m)^( +).*\(Part II\)\n(\1 .*\n)*", "", text)  # a script has no Part II
        if chapter := re.search(r"(?m)^# == .*\n(#.*\n)*", text):  # above it is the last "Try"
            opening, text = "\n\n" + chapter[0].replace("=\n#\n", "=\n"), text[chapter.end() :]
        if isinstance(node, ast.Import | ast.ImportFrom):
            group |= node.lineno > (above.end_lineno or 0) + 1
            node.names = [a for a in node.names if (a.asname or a.name) in needed]
            if node.names:
                imports += "\n" * (group and bool(imports)) + ast.unparse(node) + "\n"
                group = False
        elif defined_name(node) in needed:  # the first from a chapter brings its opening along
            body, opening = body + opening + text, ""
    return SCRIPT_HEAD.format(algo=algo, name=name) + imports + body[1:] + "\n" + ending


# Try: python rlgames.py extract dqn
# and in dqn.py swap huber_loss for mse_loss, or put your own network in small_encoder.


# == Calibrating ==================================================================================
#
# Nobody should need an image editor to write a profile. So the user points at the open game and
# answers questions, or gives flags. Each answer is checked and saved as it comes.


def window_corner(region: Region) -> list[int]:
    """Where the window that holds this region begins, on X11: the inside, not its frame."""
    from Xlib.display import Display

    x, y, corner = region[0] + region[2] // 2, region[1] + region[3] // 2, [0, 0]
    with closing(Display()) as server:
        root = window = server.screen().root
        while window := window.translate_coords(root, x, y).child:
            if window.get_wm_class() or window.query_tree().parent == root:
                place = root.translate_coords(window, 0, 0)
                corner = [place.x, place.y]
    return corner


class Calibration:
    """A profile in the making. What the user has written in it by hand stays as it is."""

    def __init__(self, path: Path, screen: Screen) -> None:
        import tomlkit

        self.path, self.screen = path, screen
        self.document = read_toml(path) if path.exists() else tomlkit.document()
        self.entries = read_entries(path, self.document.unwrap())

    def put(self, **changes: Any) -> None:
        document = copy.deepcopy(self.document)
        for name, value in changes.items():
            document.pop(name, None) if value is None else document.update({name: value})
        entries = read_entries(self.path, document.unwrap())
        if "digits" in changes and "digits" in entries:
            learn_digits(entries["digits"])  # which refuses an example that makes no sense
        write(self.path, document.as_string().encode())
        self.document, self.entries = document, entries

    def add(self, name: str, picture: np.ndarray, **facts: Any) -> None:
        import cv2

        png = cv2.imencode(".png", picture[..., ::-1])[1].tobytes()
        table = facts | {"picture": base64.b64encode(png).decode()}
        self.put(**{name: [*self.document.unwrap().get(name, []), table]})

    def see(self, name: str) -> np.ndarray:
        if name not in self.entries:
            raise UserError(f"{self.path} has no {name} yet. Give {flag(name)} too.")
        return self.screen.grab([self.entries[name]])[0]

    def field(self, region: Region) -> None:
        self.screen.grab([region])
        corner = window_corner(region) if sys.platform == "linux" else None
        self.put(field=list(region), window=corner)

    def score(self, region: Region) -> None:
        self.screen.grab([region])
        same = self.entries.get("score", ())[2:] == region[2:]  # then the digits still hold
        self.put(score=list(region), **{} if same else {"digits": None})

    def player(self, region: Region) -> None:
        import cv2

        field, (player,) = self.see("field"), self.screen.grab([region])
        colours = []
        for colour in common_colours(player.reshape(-1, 3), 12):
            low, high = colour - 20, colour + 20
            own, anywhere = (cv2.inRange(p, low, high).sum() for p in (player, field))
            if own >= max(0.9 * anywhere, 255 * 8):
                colours.append(colour.astype(int).tolist())
        if not colours:
            raise UserError("nothing there has a colour of its own. Try again, or use no player.")
        # A paddle at the field's edge, if kept in the middle, would see only half of the field.
        (x, y, w, h), (left, top, *sides) = region, self.entries["field"]
        place = np.array([x + w / 2 - left, y + h / 2 - top]) / sides
        anchor = np.where(abs(place - 0.5) > 0.38, place.clip(0.12, 0.88), 0.5)
        self.put(player=colours[:3], anchor=anchor.tolist() if any(anchor != 0.5) else None)

    def sign(self, region: Region, picture: np.ndarray) -> None:
        if picture.std((0, 1)).max() < 5:
            raise UserError("that is one plain colour, which play may show too. Mark some detail.")
        self.add("game_over", picture, at=list(region))

    def report(self) -> None:
        """Draw the field, the agent's view and the score, and say what the profile still lacks."""
        import cv2

        if lacking := [k for k in ("field", "score", "keys", "digits") if k not in self.entries]:
            flags = ", ".join(flag(name.replace("digits", "reads")) for name in lacking)
            return print(f"Saved {self.path}. It still needs {flags}.")
        profile = read_profile(self.path)
        field, score, *places = self.screen.grab(profile.regions)
        over = any(likeness(p, sign) > LIKE for p, (_, sign) in zip(places, profile.game_over))
        frames = Frames(DesktopGame(profile), GameConfig(resize=GAME_DEFAULTS["desktop"]["resize"]))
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
        write(path, cv2.imencode(".png", picture[..., ::-1])[1].tobytes())
        print(f"Saved {self.path}. The screen now {reading}: see {path}.")
        if profile.digits.missing:
            print(f"Not yet learned: {', '.join(profile.digits.missing)}. Calibrate to add them.")
        if not profile.player:
            print("The view does not follow the player. That would speed up learning many games.")
        if not profile.game_over:
            print("No sign of game over is known, so episodes will only time out.")
        print(f"  change: {command('calibrate', '--help')}")
        print(f"  train:  {command('train', '--algo', 'dqn', '--env', self.path)}")


def ask(question: str, use: Callable[[str], Any] = str) -> Any:
    """Ask until the answer is of use."""
    while True:
        try:
            return use(input(question + " ").strip())
        except ValueError as error:
            print(f"That did not work: {error}")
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
        print("Those two points enclose nothing. Once more.")
        return point_at(what)
    return tuple(np.r_[start, end - start].tolist())


def ask_about_digits(work: Calibration, pictures: list[np.ndarray]) -> None:
    """Show in the terminal each score that cannot be read yet, and have the user read it."""
    import cv2

    def add(picture: np.ndarray, text: str) -> None:
        if text:
            work.add("digits", picture, reads=text.zfill(reader.padded))

    reader, shown = learn_digits(work.entries["digits"]), list[np.ndarray]()
    for picture in pictures:
        ink = reader.ink(picture) > 0.5
        again = any((ink != other).sum() < 4 for other in shown)
        if reader.missing and ink.sum() > 8 and not again and not reader.text(picture):
            shown.append(ink)
            x, y, w, h = cv2.boundingRect(ink.astype(np.uint8))
            zoom = min(1, (shutil.get_terminal_size().columns - 1) / w)
            small = cv2.resize(1.0 * ink[y : y + h, x : x + w], None, fx=zoom, fy=zoom) > 0.3
            for upper, lower in zip(small[::2], [*small[1::2], 0]):
                print("".join(" ▀▄█"[i] for i in upper + 2 * lower))
            ask("What does this say? (Enter skips it.)", functools.partial(add, picture))
            reader = learn_digits(work.entries["digits"])


def watch_a_game(work: Calibration, until: str) -> list[np.ndarray]:
    """Pictures of the score, taken while the user plays."""
    pictures, done = [work.see("score")], threading.Event()

    def record() -> None:
        while not done.wait(0.1):
            if not np.array_equal(picture := work.see("score"), pictures[-1]):
                pictures.append(picture)

    threading.Thread(target=record, daemon=True).start()
    try:
        ask(f"Play, and let the score pass through all ten digits. {until}")
    finally:
        done.set()
    return pictures


def ask_for_signs(work: Calibration) -> None:
    """The screen is captured first, since a game-over banner may not stay while the user points."""
    whole = tuple(work.screen.camera.monitors[0][k] for k in ("left", "top", "width", "height"))
    pictures = watch_a_game(work, "As soon as it shows game over, press Enter here.")
    while True:
        (shot,) = work.screen.grab([whole])
        x, y, w, h = region = point_at("what marked that screen, with no part that changes")
        try:
            work.sign(region, shot[y - whole[1] :, x - whole[0] :][:h, :w])
        except UserError as error:
            ask(f"That did not work: {error} Show game over again, and press Enter.")
            continue
        question = "If another screen comes between games, like a score table, show it and type y."
        if not ask(f"{question} If not, press Enter.").lower().startswith("y"):
            return ask_about_digits(work, pictures)


def key_groups(text: str) -> list[list[str]]:
    return [group.split(",") for group in re.sub(r"\s*,\s*", ",", text).split()]


def interview(work: Calibration) -> None:
    """Ask for whatever the profile lacks."""

    def add(text: str) -> None:
        if text:
            work.add("digits", work.see("score"), reads=text)

    new = "keys" not in work.entries  # they come last, so an interview that was cut short goes on
    print("Keep the game open beside this terminal, with its score in sight, and do not move it.")
    if "field" not in work.entries:
        work.field(point_at("the playing field"))
    if "score" not in work.entries:
        work.score(point_at("the score, with room for it to grow"))
    while "digits" not in work.entries:
        ask("Type the score as it is shown, with any leading zeros (Enter points again):", add)
        if "digits" not in work.entries:
            work.score(point_at("the score alone, with a small margin and room to grow"))
    if "game_over" not in work.entries:
        ask_for_signs(work)
    while missing := ", ".join(learn_digits(work.entries["digits"]).missing):
        if ask(f"Not yet learned: {missing}. Play again? [Y/n]").lower().startswith("n"):
            break
        ask_about_digits(work, watch_a_game(work, "Then press Enter here."))
    if new:
        question = "The view can follow the player. For that, start a game, pause it and type y:"
        ask(question, lambda y: work.player(point_at("the player")) if y.lower() == "y" else None)
        ask("The keys that start a game, in order:", lambda text: work.put(restart=text.split()))
        ask("The key that pauses it, if any:", lambda text: work.put(pause=text or None))
        question = "To play many copies out of sight (Linux), the command that starts the game:"
        ask(question, lambda text: work.put(launch=shlex.split(text.rstrip("&")) or None))
        question = "The keys to play with, in groups that exclude each other, as in left,right up:"
        ask(question, lambda text: work.put(keys=key_groups(text)))


def calibrate(path: Path, **flags: Any) -> None:
    if path.suffix.lower() != ".toml":
        raise UserError(f"{path} cannot be a profile. End its name in .toml.")
    with closing(Screen()) as screen:
        work = Calibration(path, screen)
        work.put(**dict.fromkeys(flags.pop("forget", [])))
        if not flags:
            interview(work)
        for name in ("field", "score", "player"):
            if name in flags:
                getattr(work, name)(flags.pop(name))
        if "reads" in flags:
            work.add("digits", work.see("score"), reads=flags.pop("reads"))
        for region in flags.pop("game_over", []):
            work.sign(region, screen.grab([region])[0])
        work.put(**flags)
        work.report()


# Try: python rlgames.py calibrate game.toml
# with any game that shows its score, open beside the terminal.


# == Command line =================================================================================
#
# Each command is a function, and argparse calls it. The flags of `train` are the configs' fields.


@contextmanager
def open_policy(
    run: Path, env: str | None, seed: Any
) -> Iterator[tuple[Policy, Callable[..., gym.Env]]]:
    seed = read_number("--seed", seed, True, *RANGES["seed"])
    policy = load(run)
    make = game_of(policy.config, env)
    # Training starts from the same seed, so mix it: these episodes must be new to the policy.
    with seeded(random.Random(seed).getrandbits(32)):
        yield policy, make


def eval_command(run: Path, env: str | None, episodes: Any, seed: Any, as_json: bool) -> None:
    with open_policy(run, env, seed) as (policy, make), ExitStack() as stack:
        usual = 20 if policy.config["kind"] in (*EMULATED, "desktop") else 100
        count = usual if episodes is None else read_number("--episodes", episodes, True, 1)
        games = [stack.enter_context(make())]
        most = 1 if has_one_window(games[0]) else 8 if policy.config["kind"] == "desktop" else 25
        games += [stack.enter_context(make()) for _ in range(min(count, most) - 1)]
        played = evaluate(policy, games, count)
    scores, lengths = [e.score for e in played], [e.length for e in played]
    mean, std = float(np.mean(scores)), float(np.std(scores))
    result: Config = {"mean": mean, "std": std, "returns": scores, "lengths": lengths}
    span = f"from {min(scores):.5g} to {max(scores):.5g}"
    text = f"{mean:.5g} ± {std:.3g} (standard deviation) over {count} episodes, {span}."
    text = f"{measures([policy.config['kind']])['score'].title()} {text}"
    if policy.config["kind"] == "mario":
        result["completed"] = sum(e.completed == 1 for e in played)
        result["game_scores"] = points = [e.game_score for e in played]
        text += f" {result['completed']} reached the flag. Mean game score {np.mean(points):.0f}."
    if policy.config["kind"] == "desktop":
        result["late"] = float(np.average([e.late for e in played], weights=lengths))
        text += f" {result['late']:.1%} of the steps came late."
    print(json.dumps(result) if as_json else text)


def watch_command(run: Path, env: str | None, seed: Any, file: Path | None) -> None:
    if file and file.suffix.lower() not in (".gif", ".webp"):
        raise UserError(f"cannot record into {file}. End its name in .gif or .webp.")
    with open_policy(run, env, seed) as (policy, make), closing(make()) as game:
        if file:
            film = Film(game, policy, frames=500)
            score = sum(transcript(policy, film, fresh_seed())["rewards"]) + head_start(game)
            film.save(file)
            print(f"Recorded an episode with score {score:.5g} in {file}.")
        elif has_one_window(game):  # it is in plain sight, and a second window would take its keys
            print(f"Score {evaluate(policy, [game], 1)[0].score:.5g}.")
        else:
            with closing(open_window(policy, game)) as window:
                print(f"Score {show(policy, window, fresh_seed()):.5g}.")


def plot_command(runs: list[Path], out: Path, columns: Sequence[str] = ()) -> None:
    plot(runs, out, columns)
    print(f"Drew {out}.")


def extract_command(algo: str, out: Path | None) -> None:
    path = out or Path(f"{algo}.py")
    if path.exists():
        raise UserError(f"{path} exists, and may hold your work. Choose another name with --out.")
    write(path, extract(algo, path.name).encode())
    print(f"Wrote {path}. Run it with: python {shlex.quote(path.as_posix())} 0")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help.")


def as_typed(value: Any) -> str:
    if not isinstance(value, tuple):
        return str(value)
    return ",".join(f"{x[0]}:{x[1]:g}" if isinstance(x, tuple) else str(x) for x in value)


def meaning(name: str, owner: str = r"\w+Config") -> str:
    """The comment beside a class's field, so that the lessons and --help cannot disagree."""
    comment = re.search(rf"class {owner}.*\n(?:    .*\n)*?    {name}: .*  # (.*)", own_source())
    return comment[1].replace("%", "%%") if comment else ""


def add_settings(parser: argparse.ArgumentParser) -> None:
    """A flag for every field of every config, grouped by the agents that have it."""
    owners: dict[str, dict[str, dataclasses.Field]] = {}
    configs: dict[str, list] = {"any run": [RunConfig]}
    configs |= {k: [a.config, *a.extras] for k, a in AGENTS.items()}
    configs |= {"the network": [NetworkConfig], "the game": [GameConfig]}
    for owner, kinds in configs.items():
        for spec in fields_of(*kinds):
            owners.setdefault(spec.name, {})[owner] = spec
    group = functools.cache(parser.add_argument_group)
    for name, specs in owners.items():
        spec, defaults = next(iter(specs.values())), [as_typed(s.default) for s in specs.values()]
        shown = defaults[:1] if len(set(defaults)) == 1 else map(" ".join, zip(specs, defaults))
        note = "" if spec.default in (None, ()) else f" (default: {', '.join(shown)})"
        metavars: Any = {int: "N", int | None: "N", float: "X", float | None: "X"}
        options: dict[str, Any] = {"metavar": metavars.get(spec.type)}  # the others show their name
        if spec.type is bool:
            options = {"action": argparse.BooleanOptionalAction}
        elif spec.type is Logs:
            options |= {"action": "extend", "nargs": "*"}
        title = "settings of " + ("every agent" if len(specs) == len(AGENTS) else ", ".join(specs))
        group(title).add_argument(flag(name), help=meaning(name) + note, **options)


def other_defaults() -> str:
    """The end of --help: the defaults that go with a kind of game."""
    tables = {f"{kind}, any agent": table for kind, table in GAME_DEFAULTS.items()}
    tables |= {f"{kind}, {algo}": table for (algo, kind), table in KIND_DEFAULTS.items()}
    lines = ["other defaults for symbols (such as Discrete), pixels (over 16 a side) and so on:"]
    for title, table in sorted(tables.items()):
        flags = " ".join(
            flag(k if v else f"no_{k}") if isinstance(v, bool) else f"{flag(k)}={as_typed(v)}"
            for k, v in table.items()
        )
        indents: Any = {"initial_indent": "  ", "subsequent_indent": " " * 6}
        lines += textwrap.wrap(f"{title}: {flags}", 80, break_on_hyphens=False, **indents)
    return "\n".join(lines)


def add_calibration(parser: argparse.ArgumentParser) -> None:
    def region(text: str) -> Region:
        return as_region([int(number) for number in text.split(",")])

    add, box = parser.add_argument, dict[str, Any](type=region, metavar="X,Y,W,H")
    add("path", type=as_path, metavar="PROFILE", help="a .toml file to make, or to add to")
    add("--field", help="the playing field", **box)
    add("--score", help="the score, with a small margin and room to grow", **box)
    add("--reads", metavar="TEXT", help="the score as shown now; repeat until all digits are seen")
    add("--game-over", action="append", help="a sign of game over that is shown now", **box)
    add("--player", help="where the player is now, for a view that follows it", **box)
    add("--keys", nargs="+", type=lambda keys: keys.split(","), help="groups, as in left,right up")
    add("--restart", nargs="*", metavar="KEY", help="the keys that start a new game, in order")
    add("--pause", metavar="KEY", help="the key that pauses the game, and lets it go on")
    add("--stop", metavar="KEY", help="the key with which you stop the agent (default: esc)")
    add("--launch", type=shlex.split, metavar="COMMAND", help="what starts the game, in quotes")
    add("--forget", nargs="+", choices=ENTRIES, metavar="ENTRY", help="remove these entries first")
    add("--rate", type=float, metavar="N", help="decisions a second (default: 10)")
    entries = (f"  {name:10} {meaning(name, 'Profile')}" for name in ENTRIES)
    parser.epilog = "\n".join(["a profile's entries, which you may also edit by hand:", *entries])


def make_parser() -> Parser:
    parser = Parser(description="Teach an agent to play a game. Start with: train --algo dqn")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, call: Callable[..., Any], job: str, **options: Any) -> Parser:
        sub = commands.add_parser(name, help=job, description=job, **options)
        sub.set_defaults(call=call)
        sub.allow_abbrev, sub.formatter_class = False, argparse.RawDescriptionHelpFormatter
        return sub

    sub = add("train", train, "train an agent", argument_default=argparse.SUPPRESS)
    sub.usage = "%(prog)s (--algo ALGO | --resume RUN) [--env NAME] [settings]"
    sub.description = """\
Train an agent, as in: train --algo dqn --env Acrobot-v1 --minutes 2
Those three flags are all that you need at first. A step, or decision, is one
action in one copy of the game."""
    budgets = ", ".join(f"{name} {agent.steps:,}" for name, agent in AGENTS.items())
    budgets += "; " + ", ".join(f"{kind} {steps:,}" for kind, (steps, _) in PACE.items())
    games = "a Gymnasium id, file.py:Factory or profile.toml (default: CartPole-v1)"
    sub.add_argument("--algo", choices=AGENTS, help="the agent; if in doubt, dqn")
    sub.add_argument("--env", metavar="NAME", help=games)
    sub.add_argument("--out", metavar="DIR", help="the run's folder (default: a new one in runs/)")
    sub.add_argument("--resume", metavar="RUN", help="carry on a run; --steps is the new total")
    add_settings(sub)
    sub.epilog = textwrap.fill(f"default --steps: {budgets}", 80) + "\n\n" + other_defaults()
    sub.epilog += "\n\nThe flags that a beginner needs are at the top."

    scoring = add("eval", eval_command, "score a run's best policy on fresh episodes")
    watching = add("watch", watch_command, "see a run's best policy play an episode")
    for sub in (scoring, watching):
        sub.add_argument("run", type=as_path, help="a run's folder, or one of its snapshots")
        sub.add_argument("--env", metavar="NAME", help="the game, unless it is a registered id")
        sub.add_argument("--seed", default=0, help="picks the episodes (default: 0)")
    scoring.add_argument("--episodes", metavar="N", help="how many (default: 100, slow games 20)")
    scoring.add_argument("--json", dest="as_json", action="store_true", help="print one object")
    watching.add_argument(
        "--record", dest="file", type=as_path, help="a .gif or .webp, and no window"
    )

    sub = add("plot", plot_command, "draw runs on one chart, with seeds as a mean and a band")
    sub.add_argument("runs", type=as_path, nargs="+", metavar="RUN", help="the folders of the runs")
    sub.add_argument(
        "--out", type=as_path, default="plot.png", help="the chart (default: plot.png)"
    )
    columns = "the columns of metrics.csv to draw (default: the scores)"
    sub.add_argument("--columns", nargs="+", default=(), metavar="NAME", help=columns)

    sub = add("extract", extract_command, "write one agent as a stand-alone script")
    sub.add_argument("algo", choices=AGENTS, help="the agent")
    sub.add_argument("--out", type=as_path, help="the script (default: the agent's name, as a .py)")

    job = "make a desktop game's profile: by questions, or by flags from what the screen shows now"
    add_calibration(add("calibrate", calibrate, job, argument_default=argparse.SUPPRESS))
    return parser


class Outlet:
    """A stream that falls silent when its reader has gone, as `head` or a closed terminal does."""

    def __init__(self, stream: IO[str]) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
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


def main(words: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit code."""
    gc.freeze()  # the collector would spend a second re-reading torch's objects, mostly at exit
    with redirect_stdout(Outlet(sys.stdout)), redirect_stderr(Outlet(sys.stderr)):
        try:
            options = vars(make_parser().parse_args(words))
            try:
                options.pop("call")(**options)
            except Terminated:
                raise
            except SystemExit:  # or a game's exit with 0 would pass for our success
                print(
                    f"rlgames: the game called sys.exit:\n{traceback.format_exc()}", file=sys.stderr
                )
                return 1
        except UserError as error:
            print(f"rlgames: {error}", file=sys.stderr)
            return 2
        except ChildProcessError as error:  # it holds the only traceback that matters
            print(f"rlgames: {error}", file=sys.stderr)
            return 1
        except KeyboardInterrupt as error:
            if isinstance(error, Stopped):
                print(f"rlgames: {error}.", file=sys.stderr)
            return 130
    return 0


# Try: python rlgames.py train --help
# and search this file for the text of any flag. It leads to the lesson that uses it.


if __name__ == "__main__":  # run under the module's name, by which workers and games import it too
    sys.exit(importlib.import_module(Path(__file__).resolve().stem).main())
