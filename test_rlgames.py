"""Every test of rlgames, in the order of the module's chapters.

The lessons' functions are tested directly, and everything else through the commands and the names
that the README shows. Every test runs in an empty folder.
"""

import ast
import base64
import builtins
import contextlib
import csv
import io
import itertools
import json
import linecache
import math
import os
import queue
import random
import re
import runpy
import shlex
import shutil
import signal
import subprocess
import symtable
import sys
import threading
import time
import tomllib
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import gymnasium as gym
import matplotlib
import numpy as np
import psutil
import pytest
import tomlkit
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFont, ImageSequence
from pytest import approx
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves, tree_map

import rlgames as rl

ROOT = Path(__file__).parent
README = (ROOT / "README.md").read_text("utf-8")
SOURCE = (ROOT / "rlgames.py").read_text("utf-8")
AGENTS = ["reinforce", "dqn", "ppo", "a3c", "rbi"]
TWO = Discrete(2)
slow = pytest.mark.slow
each = pytest.mark.parametrize
posix = pytest.mark.skipif(os.name == "nt", reason="needs signals and links")
cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
seeded_property = settings(derandomize=True, max_examples=40, deadline=None, database=None)
torch.set_num_threads(1)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


@pytest.fixture(autouse=True)
def no_curves(monkeypatch):
    """To draw them takes longer than most of these runs."""
    monkeypatch.setattr(rl, "draw_curves", lambda *_: None)


@pytest.fixture
def curves(no_curves, monkeypatch, real=rl.draw_curves):
    monkeypatch.setattr(rl, "draw_curves", real)


def needs(module):
    return pytest.mark.skipif(
        not (os.getenv("CI") and sys.platform == "linux" or rl.importlib.util.find_spec(module)),
        reason=f"needs {module}",
    )


class Quiz(gym.Env):
    """Shows a cue, 0 or 1, in each round. By default, it pays 1 for the action of that number."""

    def __init__(self, seen=TWO, show=None, actions=TWO, pay=None, rounds=1, dies=True, tell=None):
        self.observation_space = seen
        self.action_space = actions
        self.show = show or (lambda game: game.cue)
        self.pay = pay or (lambda game, action: float(action == game.cue))
        self.tell = tell or (lambda game: {})
        self.rounds = rounds
        self.dies = dies

    def deal(self):
        self.cue = int(self.np_random.integers(2))
        return self.show(self)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        obs = self.deal()
        self.first_cue = self.cue
        return obs, self.tell(self)

    def step(self, action):
        assert self.action_space.contains(action), action
        reward = self.pay(self, action)
        self.t += 1
        over = self.t == self.rounds
        return self.deal(), reward, over and self.dies, over and not self.dies, self.tell(self)


def quiz(**rules):
    return partial(Quiz, **rules)


def one_room(pay=lambda game, action: action, **rules):
    """There is only one state, and by default an action pays its own number."""
    return quiz(seen=Discrete(1), show=lambda game: 0, pay=pay, **rules)


QUICK = {  # settings with which each agent learns a quiz in a second or two
    "reinforce": dict(steps=1500, lr=0.01, copies=16, batch_episodes=16),
    "dqn": dict(steps=1200, warmup=50, update_every=4, batch_size=32, lr=3e-3, epsilon="0:1"),
    "ppo": dict(steps=2048, copies=16, rollout=16, epochs=4, batch_size=64, lr=4e-3),
    "a3c": dict(steps=8000, actors=1, lr=5e-3, copies=16),
    "rbi": dict(steps=2000, actors=1, warmup=100, update_every=8, batch_size=32),
}
EVERY_AGENT = each("algo", [*AGENTS[:3], *(pytest.param(a, marks=slow) for a in AGENTS[3:])])


def train(algo="dqn", env=Quiz, **more):
    return rl.train(algo, env, **{"hidden": 32} | QUICK[algo] | more)


def score(run, env=Quiz, **options):
    return rl.evaluate_run(run, env=env, **options)["mean"]


def metrics(run):
    with open(Path(run, "metrics.csv")) as file:
        return [{k: float(v) for k, v in row.items() if v} for row in csv.DictReader(file)]


def config_json(run):
    return json.loads(Path(run, "config.json").read_text())


def last(run):
    return torch.load(Path(run, "last.pt"))


def same_weights(one, other):
    return all(map(torch.equal, last(one)["weights"].values(), last(other)["weights"].values()))


def outputs(run, obs):
    policy = rl.load(Path(run, "last.pt"))
    policy(obs)
    return next(iter(policy.outputs.values()))[0].tolist()


def config(**settings):
    return rl.Config(**dict(algo="dqn", env="", frame_shape=[1], choices=[2]) | settings)


@pytest.fixture
def command(capfd):
    """Runs a command in this process, and returns what it printed."""

    def run(line, code=0):
        capfd.readouterr()
        assert rl.main(shlex.split(line)) == code
        out, err = capfd.readouterr()
        return err.splitlines()[-1] if code else out

    return run


def start(line, **options):
    words = [sys.executable, str(ROOT / "rlgames.py"), *shlex.split(line)]
    return subprocess.Popen(words, stderr=subprocess.PIPE, text=True, **options)


def wait_for(condition):
    deadline = time.time() + 240
    while not condition():
        assert time.time() < deadline
        time.sleep(0.1)


DOORS = """
import gymnasium as gym
GOOD, PRIZE = 0, 10
class Doors(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)
    def __init__(self, size=(1, 2)):
        assert isinstance(size, tuple)
    def reset(self, seed=None, options=None):
        return 0, {}
    def step(self, action):
        return 0, PRIZE * (action == GOOD), True, False, {}
"""
TINY = "--algo dqn --steps 200 --warmup 50 --hidden 8"

# A game that a worker process can import by its id. The one step pays the action, so Q is (0, 1).
# If it ends by a time-out, and γ is 0.5, Q is (1, 2).
GAME = """
import gymnasium as gym
import numpy as np

class OneStep(gym.Env):
    observation_space = gym.spaces.Discrete(1)

    def __init__(self, dies=True, action_space=gym.spaces.Discrete(2)):
        self.dies = dies
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        assert self.action_space.contains(action if np.isscalar(action) else np.float32(action))
        return 0, float(np.sum(action)), self.dies, not self.dies, {}

gym.register("Death-v0", OneStep)
gym.register("TimeOut-v0", OneStep, kwargs={"dies": False})
gym.register("Dial-v0", OneStep, kwargs={"action_space": gym.spaces.Box(-1, 1, (2,))})
"""
BOTH_ENDS = each("game, q", [("TimeOut-v0", [1, 2]), ("Death-v0", [0, 1])])
THE_STATE = torch.ones(1)


@pytest.fixture(autouse=True)
def one_step_games(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("games")
    monkeypatch.syspath_prepend(folder)
    (folder / "one_step.py").write_text(GAME)


def quiet(step, **numbers):
    pass


def actor_and_critic(learn, game, steps, **settings):
    made = []

    def make_network(env, outputs):
        made.append(torch.nn.Linear(1, outputs))
        return made[-1]

    learn(f"one_step:{game}", steps, log=quiet, gamma=0.5, make_network=make_network, **settings)
    return [network(THE_STATE).detach() for network in made]


def logged_by(learn, game, steps, **settings):
    """What a lesson returns, and all that it logs, by name."""
    columns = {}

    def log(step, **numbers):
        for name, number in numbers.items():
            columns.setdefault(name, {})[step] = number

    return learn(game, steps, log=log, **settings), columns


# == The problem ==


@each("game", ["Death-v0", "TimeOut-v0"])
def test_an_episode_stops_at_either_kind_of_end(game):
    assert rl.run_episode(gym.make(f"one_step:{game}"), lambda _: 1) == 1


def test_a_score_is_the_sum_of_the_rewards():
    assert rl.run_episode(gym.make("MountainCar-v0", max_episode_steps=7), lambda _: 1) == -7


# == Setting up ==


def test_discounted_sums_have_their_worked_values_and_stop_at_a_discount_of_0():
    rewards = torch.tensor([1.0, 2, 3])
    assert rl.discounted_sums(rewards, torch.full([3], 0.5)).tolist() == [2.75, 3.5, 3]
    assert rl.discounted_sums(rewards, torch.tensor([0, 0.5, 0.5]), 10).tolist() == [1, 6, 8]


@each(
    "learn, game, cause",
    [
        (rl.q_learning, "CartPole-v1", "Use DQN"),
        (rl.plain_dqn, "Pendulum-v1", "Discrete actions"),
    ],
)
def test_a_lesson_refuses_what_it_cannot_learn(learn, game, cause):
    with pytest.raises(SystemExit, match=cause):
        learn(game, 10)


def test_inputs_are_scaled_by_their_usual_values_and_the_scale_is_saved_with_the_weights():
    def show(game):  # a tiny unit, a sentinel that comes now and then, and a constant
        x, chance = game.np_random.random(2)
        return np.float32([1e-3 * x, 9999 if chance < 0.05 else 10 * x, 7])

    game = Quiz(Box(0, 9999, (3,)), show)
    game.reset(seed=0)
    trained = rl.mlp(game, 2)
    scaled = trained[0](torch.tensor([1e-3, 10, 8]))
    assert scaled.tolist() == approx([0.5 / 0.75, 0.5 / 0.75, 1], abs=0.1)
    loaded = rl.mlp(Quiz(Box(0, 1, (3,)), lambda game: np.zeros(3)), 2)
    loaded.load_state_dict(trained.state_dict())
    assert torch.equal(loaded(torch.ones(3)), trained(torch.ones(3)))


def test_a_schedule_passes_through_its_points_and_a_lone_number_holds():
    assert [rl.schedule("0:1,100:0.5,300:0.1")(t) for t in (50, 200, 999)] == approx(
        [0.75, 0.3, 0.1]
    )
    assert rl.schedule("0.2")(5) == 0.2


def test_a_game_with_no_time_limit_gets_one():
    env = rl.seeded_env("CliffWalking-v1", 0)
    assert rl.run_episode(env, lambda _: 0) == -5000  # it walks into the top wall


# == Q-learning ==


@BOTH_ENDS
def test_the_table_bootstraps_at_a_time_out_but_not_at_a_death(game, q):
    table = rl.q_learning(f"one_step:{game}", 3000, log=quiet, gamma=0.5)
    assert table.q[0].tolist() == approx(q, abs=0.01)


@slow
def test_the_table_finds_the_shortest_way_along_the_cliff():
    table = rl.q_learning("CliffWalking-v1", 60_000, log=quiet, gamma=0.9)
    assert table.q[36].max() == approx(-sum(0.9**t for t in range(13)), abs=0.01)  # 13 steps of −1


# == DQN ==


@BOTH_ENDS
def test_plain_dqn_bootstraps_at_a_time_out_but_not_at_a_death(game, q):
    settings = dict(gamma=0.5, batch_size=16, update_every=1, target_every=20, gap=0)
    network, logged = logged_by(rl.plain_dqn, f"one_step:{game}", 500, **settings)
    assert network(THE_STATE).tolist() == approx(q, abs=0.02)
    assert logged["predicted_return"][500] == approx(q[1], abs=0.02)
    assert logged["real_return"] == logged["score"]


def test_a_gap_of_a_half_doubles_the_best_actions_lead_and_keeps_its_value():
    network = rl.plain_dqn("one_step:Death-v0", 500, batch_size=16, update_every=1, log=quiet)
    assert network(THE_STATE).tolist() == approx([-1, 1], abs=0.02)


def test_plain_dqn_stores_n_rewards_and_fewer_at_an_episodes_end():
    def make_env(env_id, seed):  # its steps pay 1, 2, 4 and 8
        return Quiz(Box(0, 9), lambda game: [game.t], pay=lambda game, _: 2**game.t, **rules)

    for dies in True, False:
        rules = dict(rounds=4, dies=dies)
        buffer = rl.ReplayBuffer(9)
        rl.plain_dqn(
            "",
            4,
            gamma=0.5,
            n_step=3,
            make_env=make_env,
            make_buffer=lambda _, b=buffer: b,
            log=quiet,
        )
        stored = [(s[0], r, later[0], d) for s, _, r, later, d in buffer.transitions]
        ends = [0, 0, 0] if dies else [1 / 8, 1 / 4, 1 / 2]
        assert stored == [
            (0, 3, 3, 1 / 8),
            (1, 6, 4, ends[0]),
            (2, 8, 4, ends[1]),
            (3, 8, 4, ends[2]),
        ]


@each("more, q", [({"double": False}, [5, 6]), ({}, [1, 2])])
def test_double_dqn_values_the_online_networks_choice_by_the_target_network(more, q):
    def make_network(env, outputs):  # the target network keeps Q = (10, 2), and γ is 0.5
        network = torch.nn.Linear(1, outputs, bias=False)
        network.weight.data = torch.tensor([[10.0], [2]])
        return network

    settings = dict(lr=0.2, gamma=0.5, target_every=9999, epsilon="1", make_network=make_network)
    network = rl.plain_dqn("one_step:TimeOut-v0", 1500, gap=0, log=quiet, **settings, **more)
    assert network(THE_STATE).tolist() == approx(q, abs=0.1)


def test_the_casinos_doors_pay_7_and_its_slot_machines_lose():
    env = gym.make("Casino-v0")
    env.reset(seed=0)
    assert rl.run_episode(env, lambda obs: 3 * int(obs[0]) % 16) == 7
    assert np.mean([rl.run_episode(env, lambda _: 1) for _ in range(40)]) == approx(-35, abs=7)


# == Prioritized replay ==


def test_draws_follow_the_priorities_and_the_weights_undo_that():
    torch.manual_seed(0)
    buffer = rl.PrioritizedBuffer(size=3, steps=2, alpha=0.5)  # β is 1 after two steps
    buffer.add((1.0,))
    buffer.add((-9.0,))
    batch, _ = buffer.sample(50)
    buffer.update(torch.tensor(batch).squeeze(1))  # each transition is its own TD error
    batch, weights = buffer.sample(4000)
    assert batch.count((-9,)) / 4000 == approx(3 / 4, abs=0.02)
    assert dict(zip(batch, weights.tolist())) == approx({(1,): 1, (-9,): 1 / 3}, abs=0.001)
    buffer.add((0,))
    buffer.add((2,))  # in place of the oldest
    batch, _ = buffer.sample(4000)
    assert [batch.count((x,)) / 4000 for x in (-9, 0, 2)] == approx([1 / 3] * 3, abs=0.03)


# == Pixels ==


@each("game", ["BreakoutNoFrameskip-v4", "ALE/Breakout-v5"])
def test_atari_skips_4_frames_fires_and_ends_an_episode_at_each_life_of_one_game(game):
    pytest.importorskip("ale_py")
    env = rl.pixel_env(game, 0)
    obs, info = env.reset()
    assert obs.shape == (4, 84, 84) and obs.dtype == np.uint8
    assert env.step(0)[4]["episode_frame_number"] == info["episode_frame_number"] + 4
    ends = []
    for _ in range(400):  # standing still, which loses no life unless the ball was fired
        _, _, terminated, _, info = env.step(0)
        if terminated:
            ends.append((info["lives"], "episode" in info))
            env.reset()
    assert ends[:6] == [(4, False), (3, False), (2, False), (1, False), (0, True), (4, False)]


# == REINFORCE ==


def test_plain_reinforce_makes_the_paid_action_likelier_and_logs_each_episode():
    actor, logged = logged_by(rl.plain_reinforce, "one_step:TimeOut-v0", 400)
    assert actor(THE_STATE).probs[1] > 0.95
    assert list(logged["score"]) == [*range(1, 401)] and set(logged["score"].values()) == {0, 1}


@each("baseline, mean_advantage", [(False, (1.75 + 1.5 + 1) / 3), (True, 0)])
def test_plain_reinforce_weighs_log_pi_by_discounted_returns(baseline, mean_advantage):
    def make_env(env_id, seed):
        return Quiz(Box(0, 1), lambda game: [0], pay=lambda *_: 1, rounds=3)

    settings = dict(gamma=0.5, baseline=baseline, make_env=make_env)
    _, logged = logged_by(rl.plain_reinforce, "", 12, **settings)
    assert logged["loss"][12] == approx(math.log(2) * mean_advantage, abs=0.01)  # π is ½ at first


def test_plain_reinforce_takes_continuous_actions():
    actor = rl.plain_reinforce("one_step:Dial-v0", 400, log=quiet)
    assert actor(THE_STATE).mean.min() > 0.5


# == A3C ==

BEST_CHANCE = 1 / (1 + math.exp(-2))  # of the paid action, with a bonus β of 0.5: softmax(Q/β)


@slow
def test_workers_teach_the_shared_networks_what_the_entropy_bonus_allows_and_bootstrap():
    settings = {"lr": 0.005, "critic_lr": 0.01, "entropy": 0.5}
    logits, value = actor_and_critic(rl.plain_a3c, "TimeOut-v0", 1600, **settings)
    assert logits.softmax(0)[1] == approx(BEST_CHANCE, abs=0.1)
    assert value == approx(2 * BEST_CHANCE, abs=0.4)  # 1/(1 − γ) times the mean reward


def test_a_worker_does_not_bootstrap_at_a_death():
    torch.manual_seed(0)
    actor = rl.Actor(Quiz(), lambda env, outputs: nn.Linear(1, outputs))
    shared = nn.ModuleList([actor, nn.Linear(1, 1)])
    optimiser = torch.optim.Adam(shared.parameters(), 0.01)
    game = {"make_env": rl.vector_env, "env_id": "one_step:Death-v0", "seed": 0, "steps": 500}
    settings = {"device": "cpu", "gamma": 0.5, "rollout": 5, "entropy": 0.5}
    rl.plain_a3c_worker(0, shared, optimiser, queue.SimpleQueue(), **game, **settings)
    assert shared[1](THE_STATE).item() == approx(BEST_CHANCE, abs=0.2)


# == PPO ==


@BOTH_ENDS
def test_ppos_critic_bootstraps_at_a_time_out_but_not_at_a_death(game, q, monkeypatch):
    monkeypatch.setattr(gym.wrappers, "NormalizeReward", lambda env, gamma: env)
    logits, value = actor_and_critic(rl.plain_ppo, game, 1280, lr=0.05, rollout=64)
    assert logits.softmax(0)[1] > 0.95 and value == approx(q[1], abs=0.1)


def test_ppo_learns_the_same_in_any_unit_of_reward():
    def chance(unit):
        def make_env(env_id, seed):
            return gym.wrappers.TransformReward(rl.vector_env(env_id, seed), lambda r: unit * r)

        return actor_and_critic(rl.plain_ppo, "Death-v0", 256, rollout=64, make_env=make_env)

    assert torch.cat(chance(1)).tolist() == approx(torch.cat(chance(1000)).tolist(), abs=0.01)


def test_the_clip_stops_a_policy_once_its_ratios_have_moved_by_epsilon():
    def chance(steps, clip):  # of the unpaid action
        settings = {"lr": 0.004, "rollout": 64, "epochs": 200, "clip": clip}
        logits, _ = actor_and_critic(rl.plain_ppo, "Death-v0", steps, entropy=0, **settings)
        return logits.softmax(0)[0].item()

    before = chance(0, 0.2)
    bound = min(0.8 * before, 1 - 1.2 * (1 - before))  # where both actions are clipped
    assert chance(127, 0.2) == approx(bound, abs=0.03) and chance(127, 9) < bound - 0.06


def test_a_gaussian_policy_moves_to_the_best_corner_and_the_game_gets_actions_in_bounds():
    mean, _ = actor_and_critic(rl.plain_ppo, "Dial-v0", 640, lr=0.05, rollout=64)
    assert mean.min() > 1


# == Networks ==


def spot(game, shape=(20, 20), top=255, dtype=np.uint8):
    """A picture that is bright at the left or the right of its bottom row."""
    picture = np.zeros(shape, dtype)
    picture[-1, 10 * game.cue : 10 * game.cue + 5] = top
    return picture


def dot(game, side, shade):
    picture = np.zeros((side, side), np.uint8)
    picture[1, 1 + 40 * game.cue] = shade
    return picture


def beside_depth(game):
    return np.dstack([spot(game, top=1), np.full((20, 20), game.np_random.uniform(0, 5000))])


def table(game):
    rows = np.zeros((20, 20))
    rows[:, 0] = game.np_random.uniform(0, 1e6)
    rows[:, 10] = game.cue
    return rows


PICTURE = Box(0, 255, (20, 20), np.uint8)
SIGHTS = {
    "tiny unit": (Box(-1e9, 1e9), lambda game: [1e-6 * game.cue]),
    "timestamp": (Box(0, np.inf, (), np.float64), lambda game: 1.7e9 + game.cue),
    "choices": (Tuple([Discrete(2, start=5), MultiBinary(1)]), lambda game: (5 + game.cue, [1])),
    "last row": (PICTURE, spot),
    "depth": (Box(0, 5000, (20, 20, 2)), beside_depth),
    "table": (Box(0, 1e6, (20, 20)), table),
    "table of shares": (Box(0, 1, (20, 18)), lambda g: table(g)[:, :18] / ([1e6] + [50] * 17)),
    "floats for choices": (MultiDiscrete([2, 3]), lambda game: np.array([game.cue, 2.0])),
    "faint bytes": (Box(0, 255, (84, 84), np.uint8), lambda game: dot(game, 84, 1)),
    "small picture first": (
        Dict(a=PICTURE, b=Box(0, 255, (80, 80), np.uint8)),
        lambda game: {"a": PICTURE.low, "b": dot(game, 80, 255)},
    ),
    "colour stack": (Box(0, 255, (2, 20, 20, 3), np.uint8), lambda g: [spot(g, (20, 20, 3))] * 2),
    "picture among parts": (Dict(a=PICTURE, b=Text(5)), lambda g: {"a": spot(g), "b": "hello"}),
    "number beside a picture": (Dict(a=PICTURE, b=TWO), lambda g: {"a": PICTURE.low, "b": g.cue}),
}


def recall(game, action):
    return float(game.t == 2 and action == game.first_cue)


@slow
@each("algo, steps", [("a3c", 20_000), ("rbi", 5000)])
def test_an_lstm_recalls_a_cue_that_is_no_longer_shown(algo, steps):
    game = quiz(
        seen=Discrete(4), show=lambda g: g.t + 1 if g.t in (1, 2) else g.cue, pay=recall, rounds=3
    )
    assert score(train(algo, game, lstm=True, steps=steps), game) > 0.85


# == The replay ==


def filled_replay(ends, **settings):
    """Each frame is a new number, and pays itself. Returns the replay and a list of episodes."""
    replay = rl.Replay(config(gamma=0.5, **settings))
    episodes = [[1]]
    rows = replay.begin(np.ones((1, 1)))
    for end in ends:
        now = episodes[-1][-1]
        episodes[-1].append(now + 1)
        if end:
            episodes[-1].append(end)
            episodes.append([now + 2])
        obs, next_obs = np.array([[[episodes[-1][-1]]], [[now + 1]]])
        flags = np.array([[end == "terminated"], [bool(end)]])
        step = rl.Step(np.array([now]), next_obs, *flags, obs, [rl.Episode(0)] * bool(end))
        rows = replay.add(rows, np.array([now % 2]), step)
    return replay, episodes


ENDS = st.lists(st.sampled_from(["", "", "", "terminated", "truncated"]), min_size=1, max_size=60)


@seeded_property
@given(ENDS, st.integers(12, 40), st.integers(1, 4), st.integers(1, 4), st.booleans())
def test_the_replay_agrees_with_plain_lists_of_episodes(ends, size, n, stack, prioritized):
    torch.manual_seed(0)
    replay, episodes = filled_replay(ends, replay_size=size, stack=stack, prioritized=prioritized)
    batch = replay.batch(replay.draw(30)[0], n, torch.as_tensor)
    targets = rl.discounted_sums(batch.rewards, batch.discounts, 1000.0)[0]
    for obs, action, next_obs, target in zip(batch.obs, batch.actions, batch.next_obs, targets):
        episode = next(episode for episode in episodes if obs[-1].item() in episode)
        frames = [episode[0]] * (stack - 1) + [x for x in episode if not isinstance(x, str)]
        start = episode.index(obs[-1].item())
        stop = min(start + n, len(frames) - stack)
        expected = sum(0.5**k * paid for k, paid in enumerate(episode[start:stop]))
        if episode[stop + 1 :] != ["terminated"]:
            expected += 0.5 ** (stop - start) * 1000
        assert stop > start and action == obs[-1] % 2 and target == approx(expected)
        assert obs.tolist() == frames[start:][:stack] and next_obs.tolist() == frames[stop:][:stack]


def test_a_walk_stops_before_a_blunder_but_a_blunder_has_its_own_target():
    replay, _ = filled_replay([""] * 6, replay_size=20)  # row k shows k + 1, and pays that
    replay.blunder[2] = True
    batch = replay.batch(np.arange(3), 3, torch.as_tensor)
    targets = rl.discounted_sums(batch.rewards, batch.discounts, 80.0)[0]
    assert targets.tolist() == [1 + 2 / 2 + 80 / 4, 2 + 80 / 2, 3 + 4 / 2 + 5 / 4 + 80 / 8]
    assert batch.next_obs.ravel().tolist() == [3, 3, 6]


@seeded_property
@given(st.lists(st.tuples(st.floats(-9, 9), st.sampled_from([0, 0.5, 1])), min_size=1, max_size=9))
def test_returns_are_those_of_a_naive_loop(steps):
    rewards, discounts = torch.tensor(steps).T
    naive = [
        sum(r * discounts[t:k].prod() for k, r in enumerate([*rewards, 7]) if k >= t).item()
        for t in range(len(steps))
    ]
    assert rl.discounted_sums(rewards, discounts, 7).tolist() == approx(naive, abs=1e-4)


def test_the_steps_in_which_a_game_had_frozen_are_never_drawn_and_pay_no_earlier_step():
    replay, _ = filled_replay([""] * 5, replay_size=20)  # row k shows k + 1, and pays that
    obs = np.zeros((1, 1))
    frozen = rl.Episode(0, false_steps=3)
    step = rl.Step(np.array([6]), obs, np.array([False]), np.array([True]), obs, [frozen])
    replay.add(np.array([5]), np.array([0]), step)
    assert set(replay.draw(200)[0]) == {0, 1, 2}
    batch = replay.batch(np.array([2]), 5, torch.as_tensor)
    assert rl.discounted_sums(batch.rewards, batch.discounts, 80.0)[0] == 3 + 80 / 2


# == Double DQN ==


@each("double, td_target", [(True, 2.8), (False, 10)])
def test_the_double_and_the_plain_target_have_their_worked_values(double, td_target):
    def network(*q):
        return lambda obs: rl.QOutput(torch.tensor([q]), None)

    batch = rl.Batch(None, torch.tensor([[0]]), torch.ones(1, 1), torch.tensor([[0.9]]), None)
    loss, error = rl.dqn_loss(config(double=double), network(1.0, 5), network(10.0, 2), batch)
    assert error == approx(td_target - 1) and loss == approx(td_target - 1.5)  # Huber's line


@each(
    "dies, more, q",
    [
        (True, {}, [0, 1]),
        (False, {}, [1, 2]),
        (False, dict(double=False, dueling=False, target_every=20, prioritized=True), [1, 2]),
        (False, dict(gap=0.5, target_acts=True), [0, 2]),
        (False, dict(bins=51), [1, 2]),
    ],
)
def test_q_bootstraps_at_a_time_out_but_not_at_a_death(dies, more, q):
    run = train(env=one_room(dies=dies), gamma=0.5, **more)
    assert outputs(run, [1]) == approx(q, abs=0.06)
    assert metrics(run)[-1]["real_return"] == approx(metrics(run)[-1]["value"], abs=0.05)


def test_both_schedules_of_epsilon_pass_through_their_points():
    lines = config(epsilon="0:1,100:0.5,300:0.1")
    assert [rl.exploration(lines, t) for t in (50, 200, 999)] == approx([0.75, 0.3, 0.1])
    falling = config(epsilon="0:1,1:0.01", epsilon_decay=100)
    assert rl.exploration(falling, 100) == approx(0.01 + 0.99 / math.e)


@each("copies", [1, 5])
def test_updates_count_steps_however_many_environments_play(copies):
    run = train(steps=255, copies=copies, update_every=10, warmup=50)
    assert last(run)["state"]["optimiser"]["moments"][0][2] == 20


def masked_quiz(game, action):
    """From the third step on, the last choice of each part is illegal. Bigger choices pay more."""
    assert game.t < 2 or np.max(action) < 2, "an illegal move"
    return float(np.mean(action)) * (game.t >= 2)


@EVERY_AGENT
def test_no_agent_makes_an_illegal_move_also_where_the_mask_comes_late(algo):
    def tell(game):
        return {"action_mask": [[1, 1, 0]] * 2} if game.t >= 2 else {}

    game = one_room(masked_quiz, actions=MultiDiscrete([3, 3]), rounds=3, tell=tell)
    assert score(train(algo, game), game) > 0.85


def test_the_max_in_a_target_leaves_out_the_illegal_actions():
    seen = Dict(action_mask=MultiBinary(2))
    game = quiz(
        seen=seen,
        show=lambda game: {"action_mask": np.int8([1, game.t != 1])},
        pay=lambda game, action: 1 + action,
        rounds=2,
    )
    run = train(env=game, gamma=0.5, n_step=1)
    assert outputs(run, [1, 1, 1, 1]) == approx([1.5, 2.5], abs=0.1)


@each("first, decay, lengths", [(5, 100, [5, 4, 3]), (5, 0, [5]), (2, 100, [2])])
def test_the_targets_n_falls_by_one_at_a_time_until_it_is_3(first, decay, lengths, monkeypatch):
    def batch(replay, rows, n, tensor, real=rl.Replay.batch):
        used.append(n)
        return real(replay, rows, n, tensor)

    used = []
    monkeypatch.setattr(rl.Replay, "batch", batch)
    train(steps=400, n_step=first, n_step_decay=decay)
    assert [n for n, _ in itertools.groupby(used)] == lengths


def test_a_third_network_follows_at_its_own_rate_is_kept_and_survives_a_resume(monkeypatch):
    monkeypatch.setitem(rl.PRESETS["dqn"], "player_tau", 0.25)
    run = train(steps=64, warmup=52, tau=0.5, target_acts=True, snapshot_every=1000)  # one update
    first = torch.load(run / "snapshots" / "0.pt")["weights"]
    kept, state = last(run)["weights"], last(run)["state"]
    assert not torch.equal(first["head.weight"], state["network"]["head.weight"])
    for weights, rate in (kept, 0.25), (state["target"], 0.5):
        expected = {name: first[name].lerp(state["network"][name], rate) for name in first}
        torch.testing.assert_close(dict(weights), expected)
    rl.train(resume=run, env=Quiz)  # which has no steps left
    torch.testing.assert_close(last(run)["weights"], kept)


# == Aids for DQN ==


@each("beta_steps, beta", [(0, 0.4), (200, 0.7), (50, 1)])
def test_rows_are_drawn_by_their_priorities_and_the_weights_undo_that(beta_steps, beta):
    torch.manual_seed(0)
    replay, _ = filled_replay([""] * 99, replay_size=2000, prioritized=True, beta_steps=beta_steps)
    replay.priorities.set(np.arange(99), np.where(np.arange(99) == 70, 98, 1))
    rows, weights = replay.draw(4000)
    assert np.mean(rows == 70) == approx(0.5, abs=0.03)
    assert sorted(set(weights)) == approx([98**-beta, 1])


def test_a_targets_histogram_has_the_target_as_its_mean_on_the_real_grid():
    centres = rl.bin_centres(config(bins=51, highest_value=100 / 3))
    values = torch.tensor([-33, -1, 0, 0.01, 0.1, 0.5, 7, 32, 99])
    histograms = rl.smeared(values, centres)
    assert (histograms @ centres).tolist() == approx(
        [*values[:-1].tolist(), 100 / 3], rel=1e-4, abs=1e-6
    )
    assert histograms.sum(1).tolist() == approx([1] * 9) and histograms[4].max() < 0.6


def test_histograms_do_not_inflate_a_small_value():
    game = one_room(lambda *_: 0.01, dies=False)  # Q = 0.01 / (1 − 0.9)
    run = train(env=game, bins=51, gamma=0.9, reward_scale=1, tau=0.5, steps=2000)
    assert outputs(run, [1]) == approx([0.1, 0.1], abs=0.01)


def test_the_bins_reach_as_far_as_the_discount_allows():
    game = one_room(lambda *_: 1, rounds=50, dies=False)
    run = train(env=game, bins=51, gamma=0.98, n_step=50, tau=0.5)
    assert outputs(run, [1]) == approx([50, 50], abs=2)


# == Action heads ==


def test_a_draw_beyond_the_bounds_reaches_the_game_clipped_and_keeps_its_own_log_probability():
    box = config(algo="ppo", choices=[0], low=[-1], high=[1])
    pi = rl.ActorCritic(box, nn.Identity(), 1).requires_grad_(False)
    pi.actor.layer.bias.zero_()
    assert pi(torch.zeros(1, 1)).pi.log_prob(torch.tensor([[2.0]])) == approx(-2.919, abs=1e-3)
    assert rl.game_actions(box, torch.tensor([[2.0]])).tolist() == [[1]]


def test_reinforce_learns_from_a_piece_of_an_episode_that_is_too_large_to_keep(monkeypatch):
    monkeypatch.setattr(rl, "MOST_INPUTS", 160)
    run = train("reinforce", one_room(rounds=100), steps=800, gamma=0)
    assert last(run)["state"]["optimiser"]["moments"][0][2] == 4 and outputs(run, [1])[1] > 0.8


def test_reinforce_acts_on_pictures_that_are_not_shifted():
    game = quiz(seen=PICTURE, show=spot, rounds=9)
    settings = rl.configure("reinforce", game, dict(shift=3, stack=1))
    state = rl.new_state(rl.build_network(settings, None))
    seen = []
    state.network.encoder[0].register_forward_hook(lambda *call: seen.append(call[1:]))
    make_envs = partial(rl.Envs, partial(rl.prepare, game, settings, True), settings, math.inf)
    next(rl.reinforce(settings, state, make_envs))
    (((pictures,), inputs),) = seen
    assert torch.equal(pictures.float(), inputs)


# == Actor-critics ==


@each("gae_lambda", [0, 1])
def test_gae_is_the_td_error_at_lambda_0_and_the_return_minus_the_value_at_1(gae_lambda):
    game = quiz(seen=Box(0, 9), show=lambda g: [g.t], pay=lambda *_: 1, rounds=2, dies=False)
    ppo = rl.configure("ppo", game, dict(gamma=0.5, rollout=3, copies=1, gae_lambda=gae_lambda))
    network = rl.ActorCritic(ppo.changed(value_scale=1, separate=False), nn.Identity(), 1)
    network.critic.load_state_dict({"weight": torch.tensor([[10.0]]), "bias": torch.zeros(1)})
    envs = rl.Envs(partial(rl.prepare, game, ppo, True), ppo, math.inf, 1)
    rollout, *_ = next(rl.rollouts(ppo, network, envs))
    # V(t) = 10·t. The second step times out at V = 20, and the third is a new episode's first.
    assert rollout.returns.ravel().tolist() == [6.5 if gae_lambda else 6, 11, 6]
    assert rollout.advantages.ravel().tolist() == [6.5 if gae_lambda else 6, 1, 6]


def test_noise_lasts_in_the_last_environment_and_not_in_the_first_and_is_always_that_of_pi():
    torch.manual_seed(0)
    game = one_room(lambda *_: 0, actions=Box(-9, 9), rounds=None)
    ppo = rl.configure("ppo", game, dict(rollout=4000, copies=2))
    envs = rl.Envs(partial(rl.prepare, game, ppo, True), ppo, math.inf, 2)
    rollout, *_ = next(rl.rollouts(ppo, rl.build_network(ppo, None), envs))
    draws = rollout.actions[..., 0].T
    assert [np.corrcoef(x[1:], x[:-1])[0, 1] for x in draws] == approx([0, 0.95], abs=0.04)
    assert draws.std(1).tolist() == approx([1, 1], abs=0.15)


@slow
def test_a3cs_workers_share_the_weights_and_adams_moments_also_after_a_resume():
    game = one_room(dies=False)
    settings = dict(gamma=0.5, actors=2, steps=6400, value_scale=1, value_weight=0.5)
    run = train("a3c", game, lr=1.5e-3, **settings)  # at a higher rate, racing workers overshoot
    rl.train(resume=run, env=game, steps=12_800)
    assert metrics(run)[-1]["value"] == approx(2, abs=0.2)
    assert last(run)["state"]["optimiser"]["moments"][0][2] > 80  # of about 100 updates


# == PPO on rollouts ==


@each("ratio, advantage, objective", [(1.5, 2, 2.4), (1.5, -2, -3), (0.5, -2, -1.6)])
def test_the_clip_ends_the_gain_only_on_the_side_that_the_advantage_asks_for(
    ratio, advantage, objective
):
    chance = torch.tensor([0.5 * ratio], requires_grad=True)
    one = torch.ones(1)
    output = rl.PolicyOutput(pi=torch.distributions.Bernoulli(chance), value=one)
    batch = rl.Rollout(None, one, (one / 2).log(), None, advantage * one, 3 * one)
    loss, terms = rl.ppo_loss(config(value_weight=0.5), output, batch)
    loss.backward()
    assert loss.item() == approx(-objective + 0.5 * 4) and terms["clipped_share"] == 1
    assert terms["kl"].item() == approx(ratio - 1 - math.log(ratio))
    assert (chance.grad != 0) == (objective == -3)


def test_pop_art_follows_its_targets_and_changes_no_output():
    torch.manual_seed(0)
    critic = rl.PopArt(3, value_scale=1)
    features = torch.randn(5, 3)
    before = critic(features).ravel().tolist()
    for _ in range(40):
        critic.adapt(torch.tensor([80.0, 120]))
    assert (critic.mean.item(), critic.spread.item()) == approx((100, 20))
    assert critic(features).ravel().tolist() == approx(before, abs=1e-3)


def test_ppos_critic_bootstraps_through_pop_art():
    game = one_room(lambda *_: 1, actions=Box(-1, 1), dies=False)  # V = 1 / (1 − γ)
    run = train("ppo", game, gamma=0.9, steps=16_384)
    assert metrics(run)[-1]["value"] == approx(10, abs=0.5)


# == RBI ==


@each(
    "beta, q, bounds, pi",
    [
        ([0.25] * 4, [1, 2, 3, 4], (0.1, 2), [0.025, 0.025, 0.45, 0.5]),
        ([0.7, 0.2, 0.1], [0, 1, 5], (0.5, 1.5), [0.55, 0.3, 0.15]),
        ([0.5, 0.3, 0.2, 0], [1, -1, 2, 10], (0.1, 2), [0.57, 0.03, 0.4, 0]),
    ],
)
def test_max_reroute_gives_the_worked_values(beta, q, bounds, pi):
    assert rl.max_reroute(torch.tensor(beta), torch.tensor(q), *bounds).tolist() == approx(pi)


def test_max_reroute_is_as_good_as_a_linear_programme():
    from scipy.optimize import linprog

    torch.manual_seed(0)
    betas, values = torch.randn(20, 5).softmax(1), torch.randint(4, (20, 5)).float()
    for beta, q, pi in zip(betas, values, rl.max_reroute(betas, values, 0.3, 1.5)):
        best = linprog(
            -q.numpy(), A_eq=[[1] * 5], b_eq=[1], bounds=list(zip(0.3 * beta, 1.5 * beta))
        )
        assert pi @ q == approx(-best.fun, abs=1e-5) and pi.sum() == approx(1)


@each("chance, greedy, rerouted", [(0.8, -0.21, 0.13), (0.5, 0.34, 0.30)])
def test_on_a_bandit_a_greedy_step_can_lose_where_a_rerouted_one_gains(chance, greedy, rerouted):
    torch.manual_seed(0)
    means, spreads, beta = torch.tensor([[-1, 1], [1, 10], [1 - chance, chance]])
    pulled = nn.functional.one_hot((torch.rand(100_000, 10) < chance).long())
    q = (pulled * (means + spreads * torch.randn(pulled.shape))).sum(1) / pulled.sum(1).clamp(min=1)
    steps = torch.eye(2)[q.argmax(1)], rl.max_reroute(beta.expand_as(q), q, 0.1, 2)
    assert [((pi - beta) @ means).mean() for pi in steps] == approx([greedy, rerouted], abs=0.015)


def test_the_policy_smooths_over_the_legal_actions_then_reroutes_then_adds_greed():
    q = torch.tensor([0, 1, rl.ILLEGAL])
    output = rl.BehaviourOutput(
        q, torch.tensor([True, True, False]), log_beta=torch.tensor([1.0, 0, 0]).log()
    )
    assert rl.improve(config(smoothing=0.1), output).tolist() == approx([0.72, 0.28, 0])


def test_value_rescaling_gives_the_worked_values_and_is_undone_in_float32():
    values = torch.tensor([3, -8, 1e-4, 1e6])
    assert rl.rescale_value(values)[:2].tolist() == approx([1.003, -2.008])
    assert rl.unscale_value(rl.rescale_value(values)).tolist() == approx(values.tolist(), rel=1e-5)


def test_a_replayed_sequence_gives_what_the_whole_episode_would():
    rbi = config(algo="rbi", lstm=True, sequence=3, burn_in=2, n_step=2)
    network = rl.BehaviourNetwork(rbi, nn.Linear(1, 4), 4).requires_grad_(False)
    replay, _ = filled_replay([""] * 6 + ["truncated"], replay_size=20)
    replay.hidden = np.ones((20, 8), np.float32)  # stale, but for the first row's and the third's
    replay.hidden[0] = 0
    frames = torch.arange(1.0, 9).view(8, 1, 1)
    replay.hidden[2] = network(frames[:2], torch.zeros(1, 8)).hidden
    whole = network(frames, torch.zeros(1, 8)).q[:, 0]
    now, later = rl.unroll(network, replay, np.array([0, 4]))
    assert torch.allclose(now.q, whole[[0, 4, 1, 5, 2, 6]], atol=1e-5)
    assert torch.allclose(later.q, whole[[2, 6, 3, 7, 4, 7]], atol=1e-5)


@slow
def test_rbi_bootstraps_at_a_time_out_and_earns_a_fixed_number_of_updates():
    run = train("rbi", one_room(dies=False), gamma=0.5, greedy=1, actors=2, warmup=128, steps=2048)
    assert outputs(run, [1]) == approx([1, 2], abs=0.1)
    assert last(run)["state"]["optimiser"]["moments"][0][2] == (2048 - 128) / 8


# == Encoders ==


@each("encoder", ["light", "fine", "nature", "a3c"])
@each("side", [17, 20, 41, 42, 59])
def test_every_pixel_reaches_the_features(encoder, side):
    torch.manual_seed(0)
    pictures = torch.rand(8, 1, side, side + 3)
    network = rl.make_encoder(config(encoder=encoder), pictures)
    network(pictures.requires_grad_()).square().sum().backward()
    assert pictures.grad.abs().sum(0).all()


def test_the_nature_network_has_its_published_size():
    network = rl.make_encoder(config(encoder="nature", hidden=512), torch.rand(2, 4, 84, 84))
    assert sum(weight.numel() for weight in network.parameters()) == 1_684_128


@each("sight", SIGHTS)
def test_the_cue_is_learned_in_any_space_and_any_unit(sight):
    game = quiz(seen=SIGHTS[sight][0], show=SIGHTS[sight][1])
    run = train(env=game, steps=600)
    assert score(run, game) == 1
    pictures = sight not in (
        "tiny unit",
        "timestamp",
        "choices",
        "table",
        "table of shares",
        "floats for choices",
    )
    assert (config_json(run)["encoder"] == "light") == pictures


@each("share", [0.2, 0.8])
def test_a_sentinel_does_not_set_an_inputs_scale(share):
    torch.manual_seed(0)
    seen = torch.where(torch.rand(500, 1) < share, 9999, 10 * torch.rand(500, 1))
    near, far, nothing = rl.Rescale(seen, soft_clip=True)(torch.tensor([[0.0], [10], [9999]]))
    assert 0.5 < far - near < 2 and far < nothing < 12


@each("stack, seen", [(2, [0.2, 0.6, 0.2, -0.4]), (1, [1, 1, 1, 0])])
def test_fading_dims_what_stands_still_in_each_colour_of_a_stack(stack, seen):
    settings = config(encoder="light", fade=0.8, stack=stack, soft_clip=False)
    rescale, _ = rl.make_encoder(settings, torch.zeros(2, 4, 9, 9))
    pictures = torch.ones(1, 4, 9, 9)  # two frames, of which the second has lost a colour
    pictures[0, 3] = 0
    assert rescale(pictures)[0, :, 0, 0].tolist() == approx(seen)
    assert pictures.sum() == 3 * 81


def test_pictures_are_shifted_by_up_to_so_many_pixels_but_only_for_learning():
    torch.manual_seed(0)
    rescale, _ = rl.make_encoder(config(encoder="light", shift=1), torch.zeros(2, 1, 9, 9))
    pictures = torch.zeros(8, 1, 9, 9)
    pictures[:, 0, 4, 4] = 1
    places = {tuple(dot) for _ in range(20) for dot in rescale(pictures).nonzero()[:, 2:].tolist()}
    assert places == set(itertools.product([3, 4, 5], repeat=2))
    with torch.no_grad():
        assert torch.equal(rescale(pictures), pictures)


# == The optimiser ==


def test_our_adam_takes_the_steps_of_torchs():
    ours, theirs = nn.Linear(3, 1), nn.Linear(3, 1)
    theirs.load_state_dict(ours.state_dict())
    ours.config = config(lr=0.1, weight_decay=0.2, lr_decay=2, max_grad_norm=1)
    adam, oracle = rl.Adam(ours), torch.optim.AdamW(theirs.parameters(), weight_decay=0.2)
    for step, lr in (1, 0.1), (2, 0.1), (4, 0.05), (1000, 0.005):
        adam.descend(ours(torch.ones(3)).square().sum(), step)
        oracle.param_groups[0]["lr"] = lr
        oracle.zero_grad()
        theirs(torch.ones(3)).square().sum().backward()
        nn.utils.clip_grad_norm_(theirs.parameters(), 1)
        oracle.step()
    assert ours.weight.tolist()[0] == approx(theirs.weight.tolist()[0], abs=1e-6)


# == On a GPU ==


@cuda
@each("more", [{}, dict(bins=11, prioritized=True, n_step=5, n_step_decay=100, gap=0.5)])
def test_a_graph_teaches_the_weights_that_the_plain_loss_does(more, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    game = quiz(seen=PICTURE, show=spot, rounds=6)
    graphed = train(env=game, device="cuda", steps=400, **more)
    monkeypatch.setattr(rl.Graphs, "call", lambda _, function, *given: function(*given))
    plain = train(env=game, device="cuda", steps=400, **more)
    torch.testing.assert_close(last(graphed)["weights"], last(plain)["weights"])


@cuda
def test_a_graph_shifts_its_pictures_anew_at_each_call():
    settings = dict(frame_shape=[1, 20, 20], encoder="light", shift=1, device_used="cuda:0")
    state = rl.new_state(rl.build_network(config(**settings), None))
    q_of = partial(state.graphs.call, state.network, torch.rand(8, 1, 20, 20, device="cuda"))
    assert q_of().q.tolist() != q_of().q.tolist()


@cuda
@needs("ale_py")
@each("algo", ["reinforce", "dqn", "ppo", "rbi"])
def test_atari_takes_the_gpu_unasked(algo):
    run = rl.train(algo, "ALE/Breakout-v5", steps=2048, episode_cap=100)
    assert config_json(run)["device_used"] == "cuda:0"
    assert any("loss" in row for row in metrics(run))


@cuda
@each("algo", ["qlearning", "dqn", "reinforce", "a3c", "ppo"])
def test_every_script_runs_on_a_real_gpu_and_its_network_loads_on_the_cpu(algo):
    rl.extract(algo)
    script = [sys.executable, f"{algo}.py", "--env", "FrozenLake-v1"]
    flags = "--device cuda --steps 1100 --out run" + " --prioritized" * (algo == "dqn")
    run = partial(subprocess.run, check=True, capture_output=True, text=True)
    trained = run([*script, *flags.split()]).stderr
    loaded = run([*script, "--load", "run/best_model.pt", "--steps", "0"]).stderr
    assert trained.split("scored")[1] == loaded.split("scored")[1]


@each("slow_game, device, has_processes", [(1, "cuda:0", 1), (0, "cuda:0", 0), (1, "cpu", 0)])
def test_beside_a_gpu_a_slow_games_copies_get_processes(slow_game, device, has_processes):
    made = config(slow=slow_game, device_used=device)
    assert made.in_processes == (has_processes and sys.platform == "linux")


# == Processes ==


@slow
@each("fault, cause", [(lambda: 1 / 0, "ZeroDivisionError"), (partial(os._exit, 7), "code 7")])
def test_a_workers_failure_arrives_with_its_cause_after_a_save(fault, cause):
    parent = os.getpid()
    with pytest.raises(Exception, match=cause):
        train("a3c", one_room(lambda *_: os.getpid() == parent or fault()), out="run")
    assert last("run")["state"]["steps"] == 0


@slow
def test_a_workers_last_words_arrive_even_if_it_has_ended_before_they_are_read():
    def job(rank):
        yield os.getpid()
        raise rl.UserError("a slip")

    team = rl.workers(1, job, copied=[], shared=[])
    worker = psutil.Process(next(team))
    wait_for(lambda: not worker.is_running() or worker.status() == "zombie")
    with pytest.raises(rl.UserError, match="a slip"):
        next(team)


@slow
def test_a_script_needs_no_guard_and_may_register_its_own_game():
    ending = "gym.register('Mine-v0', Doors); import rlgames; print('script')\n"
    Path("mine.py").write_text(
        f"{DOORS}{ending}rlgames.train('a3c', 'Mine-v0', steps=500, actors=1)"
    )
    printed = subprocess.check_output([sys.executable, "mine.py"], text=True)
    assert printed.count("script") == 1 and "Budget spent" in printed


@slow
@posix
def test_no_worker_outlives_a_killed_parent():
    with start("train --algo a3c --actors 1 --stop-at inf") as parent:
        next(line for line in parent.stderr if "step=" in line)
        family = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
    assert family
    wait_for(lambda: not any(p.is_running() and p.status() != "zombie" for p in family))


# == Settings ==


@seeded_property
@given(
    st.fixed_dictionaries(
        {"steps": st.integers(1, 10**9), "gamma": st.floats(0, 1), "label": st.text()},
        optional={"stop_at": st.floats(allow_nan=False), "double": st.booleans()},
    )
)
def test_a_setting_is_the_same_as_a_keyword_as_a_flag_and_in_config_json(keywords):
    words = ["train"]
    for name, value in keywords.items():
        switch = "--double" if value else "--no-double"
        words.append(switch if name == "double" else f"--{name.replace('_', '-')}={value}")
    flags = vars(rl.make_parser(words).parse_args(words))
    made = config(**{name: flags[name] for name in keywords})
    assert dict(made).items() >= keywords.items()
    assert rl.Config(**json.loads(made.model_dump_json())) == made


@each(
    "flags, cause",
    [
        ("", "--algo"),
        ("--algo dqn --lr -1", "--lr -1"),
        ("--algo dqn --steps 1.5", "--steps 1.5"),
        ("--algo dqn --epsilon 0:2", "--epsilon"),
        ("--algo dqn --clip 0.1", "no setting --clip"),
        ("--algo dqn --resize 10", "no setting --resize"),
        ("--algo dqn --encoder nature", "needs a picture"),
        ("--algo dqn --env Pendulum-v1", "--algo ppo"),
        ("--algo dqn --env CartPol-v1", "Did you mean: `CartPole`"),
        ("--algo dqn --env nowhere.py:Game", "nowhere.py"),
        ("--algo dqn --env-arg size=3", "size"),
        ("--algo dqn --env-arg size", "--env-arg"),
        ("--algo dqn --steps 100", "--warmup"),
        ("--algo dqn --replay-size 10", "--replay-size"),
        ("--algo dqn --replay-size 1e13", "GB"),
        ("--algo ppo --hidden 1e7", "GB"),
        ("--algo dqn --device tpu", "--device cpu"),
        ("--algo dqn --seed 1 --seeds 1 2", "--seeds"),
        ("--resume nowhere", "nowhere"),
    ],
)
def test_bad_input_gets_one_line_that_names_the_cause_and_writes_nothing(flags, cause, command):
    assert cause in command(f"train {flags}", code=2)
    assert not os.listdir()


# == Presets ==


@needs("ale_py")
def test_the_classic_preset_is_the_well_known_dqn_and_a_flag_overrules_it():
    made = rl.configure("dqn", "PongNoFrameskip-v4", dict(preset="classic", lr=0.5))
    paper = dict(encoder="nature", hidden=512, replay_size=10**6, warmup=50_000, batch_size=32)
    paper |= dict(n_step=1, gap=0, bins=0, shift=0, dueling=False, target_acts=False, gamma=0.99)
    assert dict(made).items() >= (paper | dict(lr=0.5, lr_decay=0, frame_shape=[1, 84, 84])).items()


@needs("ale_py")
def test_classic_ppo_has_its_papers_settings_for_atari_and_for_robots():
    pong = rl.configure("ppo", "PongNoFrameskip-v4", dict(preset="classic"))
    robot = rl.configure("ppo", "Pendulum-v1", dict(preset="classic"))
    assert (pong.copies, pong.rollout, pong.epochs, pong.clip, pong.lr) == (8, 128, 3, 0.1, 2.5e-4)
    assert (robot.copies, robot.rollout, robot.epochs, robot.clip) == (1, 2048, 10, 0.2)


def test_a_default_does_not_undo_what_a_flag_asks_for():
    made = rl.configure("dqn", quiz(seen=PICTURE), dict(n_step=9, target_every=5, minutes=1))
    assert (made.n_step_decay, made.target_acts, made.steps) == (0, False, None)


@needs("ale_py")
def test_a_switch_at_its_own_default_changes_no_other_setting():
    pong = partial(rl.configure, env="PongNoFrameskip-v4")
    assert pong("rbi", given=dict(clip_rewards=False)) == pong("rbi", given={})
    assert pong("dqn", given=dict(target_every="0")) == pong("dqn", given={})
    unclipped = pong("dqn", given=dict(clip_rewards=0))
    assert unclipped == pong("dqn", given=dict(clip_rewards=False)) and unclipped.bins == 0


def test_an_agent_and_a_kind_of_game_are_each_one_row(monkeypatch):
    def eager(config, state, make_envs):
        for episodes, stats in rl.dqn(config, state, make_envs):
            yield episodes, stats | {"eagerness": 7}

    def doubled(env, config):
        return gym.wrappers.TransformReward(env, lambda reward: 2 * reward)

    monkeypatch.setitem(rl.AGENTS, "eager", rl.Agent(eager, rl.QNetwork, "warmup"))
    monkeypatch.setitem(rl.KINDS, "quiz", rl.Kind(lambda env: isinstance(env, Quiz), "", doubled))
    monkeypatch.setitem(rl.PRESETS, "eager quiz", dict(steps=800))
    row = metrics(rl.train("eager", Quiz, warmup=10))[-1]
    assert (row["step"], row["eagerness"], row["eval_score"]) == (800, 7, 2)


@EVERY_AGENT
def test_a_copy_of_an_agents_row_under_a_new_name_learns_with_the_same_defaults(algo, monkeypatch):
    monkeypatch.setitem(rl.AGENTS, "mine", rl.AGENTS[algo])
    assert rl.configure("mine", Quiz, {}) == rl.configure(algo, Quiz, {}).changed(algo="mine")
    assert score(rl.train("mine", Quiz, hidden=32, **QUICK[algo])) > 0.85


def test_the_lower_of_two_presets_wins(monkeypatch):
    monkeypatch.setitem(rl.PRESETS, "vector", dict(gamma=0.1))
    assert rl.configure("dqn", Quiz, dict(preset="classic")).gamma == 0.1


# == Guards ==


def test_a_games_reset_need_not_take_options():
    game = type("Plain", (Quiz,), {"reset": lambda game, seed=None: Quiz.reset(game, seed=seed)})
    assert score(train(env=game, steps=400), game) == 1


def test_closing_a_copy_leaves_pygame_to_the_others():
    import pygame

    class Quits(Quiz):
        def close(self):
            pygame.quit()

    pygame.display.init()
    train(env=Quits, steps=100)
    assert pygame.display.get_init()


@each("close", [lambda game: game.viewer.close(), lambda game: sys.exit()])
def test_a_close_that_fails_or_exits_stops_no_run(close):
    game = type("Closing", (Quiz,), {"close": close})
    assert score(train(env=game, steps=400), game) == 1


def test_a_game_that_seeds_torch_with_a_constant_does_not_stop_exploration():
    def show(game):
        if game.t == 0:
            torch.default_generator.manual_seed(42)
        return game.cue

    run = train(env=quiz(show=show), copies=1, steps=200)
    columns = last(run)["state"]["replay"]["columns"]
    assert columns["action"][::2].float().mean() == approx(0.5, abs=0.15)


# == Observations ==


def prepared(game, training=False, **settings):
    return rl.prepare(game, rl.configure("ppo", game, settings), training)


def test_frames_are_cropped_greyed_averaged_down_stacked_and_show_the_last_action():
    picture = np.zeros((24, 20, 3), np.uint8)
    picture[4:, ::2] = 200
    game = quiz(seen=Box(0, 255, picture.shape, np.uint8), show=lambda game: picture, rounds=9)
    env = prepared(game, crop="4,0,0,0", grey=True, resize=10, stack=2, show_action=True, skip=3)
    assert (env.reset(seed=0)[0] == 100).all()
    obs, *_ = env.step(1)
    assert obs.shape == (2, 10, 10) and obs[1, 0].tolist() == [0] * 5 + [255] * 5
    assert env.unwrapped.t == 3 and (obs[0] == 100).all()


@each(
    "rules, cause",
    [
        (dict(show=lambda game: -1), "-1 is not in Discrete"),
        (dict(show=lambda game: 0.5), "0.5 is not in Discrete"),
        (dict(seen=Box(0, 1, (3,))), "does not fit"),
        (dict(seen=PICTURE, show=lambda game: spot(game, top=512, dtype=int)), "cannot hold 512"),
        (dict(seen=PICTURE, show=lambda game: spot(game, top=0.8, dtype=float)), "cannot hold 0.8"),
        (dict(seen=PICTURE, show=lambda game: spot(game, top=1.2, dtype=float)), "cannot hold 1.2"),
        (dict(seen=Box(0, 1), show=lambda game: [math.nan]), "NaN"),
        (dict(pay=lambda *_: math.inf), "one finite number"),
        (dict(pay=lambda *_: [1, 2]), "one finite number"),
        (dict(seen=Text(3)), "no numbers"),
        (dict(actions=Tuple([TWO])), "MultiDiscrete"),
        (dict(actions=Discrete(10**12)), "GB"),
        (dict(tell=lambda game: {"action_mask": [1, 1, 1]}), "3 flags"),
    ],
)
def test_a_game_that_would_be_spoiled_on_its_way_to_the_network_is_refused(rules, cause):
    with pytest.raises(rl.UserError, match=cause):
        train(env=quiz(**rules))


def test_a_small_box_with_four_axes_is_only_numbers():
    game = quiz(seen=Box(0, 1, (2, 1, 3, 2)), show=lambda game: np.full((2, 1, 3, 2), game.cue))
    assert score(train(env=game, steps=400), game) == 1


@each("mask", [[0, 1, 1, 0], np.int8([0, 1, 1, 0]), np.eye(2)[::-1], ([0, 1], np.array([1, 0]))])
def test_a_mask_may_be_flat_or_in_parts(mask):
    game = one_room(actions=MultiDiscrete([2, 2]), tell=lambda game: {"action_mask": mask})
    assert prepared(game, masks=True).reset()[0].tolist() == [1, 0, 1, 1, 0]


# == Actions ==


@each("actions", [MultiDiscrete([3, 2]), MultiBinary((1, 2)), Discrete(3, start=-1)])
@each("algo", ["reinforce", "dqn"])
def test_a_policy_gives_the_games_own_actions_where_all_parts_must_be_right(algo, actions):
    best = np.ones(actions.shape, actions.dtype) if actions.shape else -1
    game = one_room(lambda game, action: float(np.array_equal(action, best)), actions=actions)
    run = train(algo, game)
    action = rl.load(run)([1])
    assert np.array_equal(action, best)
    assert np.array_equal(np.load(run / "best_episode.npz")["actions"], [best])
    with rl.make_env(game, run=run) as env:
        env.reset()
        assert env.step(action)[1] == 1


@each(
    "actions, best", [(Box(200, 400, ()), 350), (Box(20, 40, (2,), int), 35), (Box(0, np.inf), 1)]
)
def test_ppo_finds_the_best_number_for_any_bounds_shape_and_type(actions, best, capsys):
    game = one_room(lambda game, action: -np.abs(action / best - 1).mean(), actions=actions)
    assert score(train("ppo", game, steps=4096, lr=2e-3), game) > -0.1
    assert ("unbounded action" in capsys.readouterr().err) == (not actions.is_bounded())


# == Scores and caps ==


@each(
    "caps, length",
    [({}, 9), (dict(episode_cap=12), 12), (dict(score_cap=2), 2), (dict(idle_cap=4), 7)],
)
def test_a_cap_ends_an_episode_as_a_time_out_and_may_lift_the_games_own_limit(caps, length):
    def game():
        return gym.wrappers.TimeLimit(one_room(lambda game, _: game.t < 3, rounds=99)(), 9)

    env = prepared(game, **caps)
    env.reset()
    assert [env.step(0)[2:4] for _ in range(length)].index((False, True)) == length - 1


# == Reward shaping ==


def test_a_lost_life_is_terminal_for_learning_and_the_score_stays_the_games_own():
    def lives(game):
        return {"lives": np.int64(2 - game.t // 2)}

    game = quiz(seen=Discrete(5), show=lambda g: g.t, pay=lambda *_: 5, rounds=4, tell=lives)
    run = train(env=game, clip_rewards=True, life_ends=True, life_reward=-3, gamma=0.5)
    assert outputs(run, [1, 0, 0, 0, 0]) == approx([1 + 0.5 * (1 - 3)] * 2, abs=0.05)
    assert metrics(run)[-1]["score"] == score(run, game) == 20


def test_the_unit_of_the_rewards_changes_nothing_that_is_learned():
    cents, millions = (
        train(env=one_room(lambda _, a, k=k: k * a), steps=300) for k in (2**-7, 2**20)
    )
    assert same_weights(cents, millions)
    assert outputs(millions, [1])[1] == approx(2**20, rel=0.1)


def test_a_prize_that_random_play_never_found_gives_a_new_unit():
    def pay(game, action):  # a mistake ends the game, and the 20th right answer pays 10,000
        game.rounds = 20 if action else game.t + 1
        return action * (10_000 if game.t == 19 else 1)

    run = train(env=one_room(pay), epsilon="0:1,300:0", steps=800)
    rewards = last(run)["state"]["replay"]["columns"]["reward"]
    assert rewards.unique().tolist() == approx([0, 0.001, 10])


def test_a_large_fine_drowns_no_small_reward_also_with_long_targets():
    def pay(game, action):
        return -1000 if action == 2 else float(action == game.cue)

    game = quiz(seen=Box(0, 1), show=lambda g: [g.cue], actions=Discrete(3), pay=pay, rounds=10)
    assert score(rl.train("dqn", game, steps=10_000, n_step=5) / "last.pt", game) == 10


def test_a_fine_that_random_play_never_found_leaves_the_unit_alone():
    def pay(game, action):  # a mistake ends the game, and the 20th right answer costs 10,000
        game.rounds = 20 if action else game.t + 1
        return action * (-10_000 if game.t == 19 else 1)

    run = train(env=one_room(pay), epsilon="0:1,300:0", steps=800)
    rewards = last(run)["state"]["replay"]["columns"]["reward"]
    assert rewards.unique().tolist() == [-10_000, 0, 1]


def test_a_games_own_info_stays_its_own_and_changes_nothing():
    info = dict.fromkeys(["result", "life_lost", "score", "completed", "final_obs", "episode"], "*")
    game = quiz(rounds=4, tell=lambda game: info)
    run = train(env=game, steps=200)
    assert same_weights(run, train(env=quiz(rounds=4), steps=200))
    assert len(np.load(run / "best_episode.npz")["rewards"]) == 4
    with rl.make_env(game, run=run) as env:
        env.reset()
        assert [env.step(0)[4] for _ in range(4)] == [info] * 4


# == Atari ==


@needs("ale_py")
@each("game, sticky", [("BreakoutNoFrameskip-v4", 0), ("ALE/Breakout-v5", 0.25)])
def test_a_step_is_four_frames_and_fire_starts_every_life(game, sticky):
    with prepared(game) as env:
        obs, first = env.reset(seed=0)
        steps = [env.step(0)]
        while not steps[-1][2]:  # standing still loses no life, unless the ball was fired
            assert len(steps) < 1000
            steps.append(env.step(0))
        assert steps[0][4]["episode_frame_number"] == first["episode_frame_number"] + 4
        assert obs.shape == (4, 42, 42) and steps[-1][4]["lives"] == 0
        assert env.unwrapped.ale.getFloat("repeat_action_probability") == sticky


@needs("ale_py")
def test_ataris_memory_keeps_its_frame_skip_and_its_time_limit():
    game, arguments = "ALE/Pong-v5", {"obs_type": "ram"}
    assert rl.configure("dqn", game, dict(env_args=arguments)).default_cap >= 27_000
    with prepared(game, env_args=arguments) as env:
        env.reset()
        assert env.step(0)[4]["episode_frame_number"] == 4


# == Mario ==

LEVEL = "SuperMarioBros-1-1-v0"
PONG = "PongNoFrameskip-v4"
RUN_RIGHT = 3


def test_each_shaping_gives_its_worked_values():
    assert rl.mario_reward("progress", 6, 100, 1, False, False) == approx(3 + 0.1 - 0.01)
    assert rl.mario_reward("progress", -2, 5000, 0, False, True) == approx(-1 + 0.5 - 1)
    assert rl.mario_reward("score", 6, 200, 1, False, False) == approx(1)
    assert rl.mario_reward("score", 2, 0, 0, True, False) == approx(35.2)
    assert rl.mario_reward("score", 2, 0, 0, False, True) == approx(-4.8)


@slow
@needs("gym_super_mario_bros")
@each("flies, distance, last_reward", [(True, 3161, 3.6), (False, 300, -0.4)])
def test_marios_score_is_the_distance_and_only_the_flag_completes_it(flies, distance, last_reward):
    with prepared(LEVEL, training=True) as env:
        env.reset(seed=0)
        over = False
        while not over:
            if flies:  # hold him up in the sky, clear of pits and enemies
                env.unwrapped.nes.ram[0xCE] = 40  # his height
                env.unwrapped.nes.ram[0x9F] = 0  # his speed downwards
            _, reward, over, _, info = env.step(RUN_RIGHT)
    assert info["result"].score == approx(distance, abs=20) and reward == approx(
        last_reward, abs=0.2
    )
    assert info["result"].details["completed"] == flies
    longer = rl.Episode(9999, details={"completed": 0})
    assert (rl.rank([info["result"]]) > rl.rank([longer])) == flies


@needs("gym_super_mario_bros")
def test_a_leap_is_not_paid_as_movement_and_standing_still_ends_the_episode():
    with prepared("SuperMarioBros-3-2-v0", stuck=2, actions="full") as env:
        env.reset(seed=0)
        env.step(0)
        env.unwrapped.nes.ram[0x86] += 60  # a glitch moves him to the right
        _, paid, *_, info = env.step(0)
        assert (paid, info["x_pos"], info["world"], env.action_space.n) == (0, 100, 3, 14)
        assert env.step(0)[2]


@slow
@each(
    "flags, traits",
    [
        pytest.param(f"dqn --env {PONG} --warmup 100", dict(double=True), marks=needs("ale_py")),
        pytest.param(
            f"rbi --env {PONG} --warmup 100", dict(clip_rewards=False), marks=needs("ale_py")
        ),
        pytest.param(
            f"dqn --env {LEVEL} --prioritized --warmup 100 --copies 2",
            dict(prioritized=True),
            marks=needs("gym_super_mario_bros"),
        ),
        pytest.param(
            f"a3c --env {LEVEL} --actors 1", dict(lstm=True), marks=needs("gym_super_mario_bros")
        ),
    ],
)
def test_an_agent_trains_and_is_scored_on_an_emulator(flags, traits, monkeypatch):
    monkeypatch.setattr(rl, "SLOW_RANDOM_STEPS", 40)
    monkeypatch.setattr(rl, "SLOW_COUNTS", rl.SLOW_COUNTS._replace(copies=1, look=1, closing=1))
    tiny = "--steps 256 --episode-cap 40 --snapshot-every 1000 --out run"
    assert rl.main(f"train --algo {flags} {tiny}".split()) == 0
    before, after = (torch.load(f"run/{name}.pt")["weights"] for name in ("snapshots/0", "last"))
    first_layer = "encoder.1.0.weight"
    assert not torch.equal(before[first_layer], after[first_layer])
    assert config_json("run").items() >= traits.items()
    assert "eval_score" in metrics("run")[-1] and Path("run/best.gif").exists()


# == Making environments ==


@each("name", ["pack/game.py:Doors", "pack.game:Doors", "pack.game:Doors-v0"])
def test_a_game_is_named_by_its_file_or_its_module_and_a_run_never_imports_it(name, command):
    Path("pack").mkdir()
    Path("pack/__init__.py").write_text("")
    Path("pack/rules.py").write_text("")
    Path("pack/game.py").write_text(f"from . import rules{DOORS}gym.register('Doors-v0', Doors)")
    command(f"train {TINY} --env {name} --env-arg size=(3,4) --out run")
    for line in "eval run", "watch run", "train --resume run":
        assert "name it again with --env" in command(line, code=2)
    assert "scored 10 ± 0" in command(f"train --resume run --steps 300 --env {name}")


def test_a_package_that_registers_in_a_submodule_is_told_of(command):
    Path("arcade").mkdir()
    Path("arcade/__init__.py").write_text("")
    Path("arcade/envs.py").write_text(f"{DOORS}gym.register('Arcade-v0', Doors)")
    assert "arcade.SUBMODULE:Arcade-v0" in command(f"train {TINY} --env arcade:Arcade-v0", code=2)
    command(f"train {TINY} --env arcade.envs:Arcade-v0")


def test_a_stored_argument_that_may_be_a_path_is_not_handed_over_unasked(command):
    lake = "--env FrozenLake-v1 --env-arg map_name=8x8 --env-arg is_slippery=false"
    command(f"train {TINY} {lake} --out run")
    assert "returns" in command("eval run --episodes 1 --json")
    assert "this run needs a game with" in command("eval run --env-arg map_name=4x4", code=2)
    saved = torch.load("run/best.pt")
    saved["config"]["env_args"]["map_name"] = "../secret"
    torch.save(saved, "run/best.pt")
    assert "name it again" in command("eval run", code=2)


def test_a_slip_in_the_users_own_file_gets_its_traceback_and_the_old_api_one_line(command):
    Path("slip.py").write_text(DOORS.replace("assert", "1 + size; assert"))
    with pytest.raises(TypeError):
        command(f"train {TINY} --env slip.py:Doors")
    Path("old.py").write_text(DOORS.replace("return 0, {}", "return 0"))
    assert "old gym" in command(f"train {TINY} --env old.py:Doors", code=2)
    Path("four.py").write_text(DOORS.replace("True, False, {}", "True, {}"))
    assert "step must return" in command(f"train {TINY} --env four.py:Doors", code=2)
    with pytest.raises(rl.UserError, match="one gymnasium.Env"):
        train(env=lambda: gym.make_vec("CartPole-v1"))


def test_gymnasiums_normalisers_change_no_score():
    def game():
        env = Quiz(Box(100, 300), lambda game: np.float32([100 + 200 * game.cue]), rounds=3)
        env = gym.wrappers.NormalizeObservation(env)
        env = gym.wrappers.TransformObservation(env, lambda obs: obs.clip(-10, 10), None)
        return gym.wrappers.NormalizeReward(env)

    run = train(env=game, n_step=1)
    assert metrics(run)[-1]["eval_score"] == score(run, game) == 3


def test_a_transform_of_the_rewards_stays_though_it_lies_on_a_normaliser_of_observations():
    def game():
        env = gym.wrappers.NormalizeObservation(gym.make("CartPole-v1"))
        return gym.wrappers.TransformReward(env, lambda reward: 7 * reward)

    with prepared(game) as env:
        env.reset(seed=0)
        assert env.step(0)[1] == 7


def test_a_clip_of_normalised_rewards_does_not_clip_the_raw_ones():
    def game():
        return gym.wrappers.ClipReward(
            gym.wrappers.NormalizeReward(one_room(lambda *_: 70)()), -10, 10
        )

    with prepared(game) as env:
        env.reset(seed=0)
        assert env.step(0)[1] == 70


def test_a_level_that_is_drawn_as_the_game_is_made_is_the_same_in_every_copy():
    def game():
        key = random.randrange(5)
        return one_room(lambda _, action: float(action == key), actions=Discrete(5))()

    assert score(train(env=game, steps=400), game) == 1


# == Random play ==


class Shared(Quiz):
    """Its copies spoil each other, since they keep the cue in one list."""

    cues = []

    def deal(self):
        self.cues[:] = [super().deal()]
        return self.cue

    def step(self, action):
        self.cue = self.cues[0]
        return super().step(action)


@slow
def test_copies_that_spoil_each_other_get_a_process_each():
    run = train(env=Shared)
    assert config_json(run)["copies"] == 1 and metrics(run)[-1]["eval_score"] == 1


def test_copies_may_share_their_spaces_and_numpys_generator():
    game = quiz(pay=lambda game, action: action + np.random.rand())
    assert config_json(train(env=game, steps=100))["copies"] == 8


@slow
def test_our_cap_lies_above_a_games_own_end_and_a_cut_episode_solves_nothing(capsys):
    year = one_room(lambda *_: -1, rounds=5200)
    assert score(train(env=year, steps=100), year, episodes=1) == -5200
    train(env=one_room(lambda *_: 0), steps=100, stop_at=0, out="short")
    train(env=one_room(lambda *_: 0, rounds=None), steps=100, stop_at=0, idle_cap=9)
    _, short, endless = re.findall(r"(?m)^\w.* after .*", capsys.readouterr().out)
    assert "Solved" in short and "Solved" not in endless and "our cap cut 20" in endless


@each("rounds, cap, baseline", [(100, 0, 100), (600, 0, None), (None, 9, None)])
def test_random_play_gives_no_baseline_from_a_few_episodes_or_cut_ones(rounds, cap, baseline):
    game = one_room(lambda *_: not cap, rounds=rounds)
    config, *_ = rl.try_out(game, rl.configure("dqn", game, dict(idle_cap=cap)))
    assert config.random_score == baseline


@each("seconds, steps", [(1e-6, 20_000), (1e-3, 20_000), (1e-2, 625)])
def test_only_in_a_slow_game_does_the_clock_end_random_play(seconds, steps, monkeypatch):
    game = one_room(rounds=None)
    settings = rl.configure("dqn", game, {}).changed(default_cap=10**9)
    env = rl.prepare(game, settings, training=True)
    env.reset()
    monkeypatch.setattr(time, "time", lambda: seconds * env.unwrapped.t)
    rl.random_play(env, settings)
    assert env.unwrapped.t == approx(steps, abs=1)


@each("game, flags, n", [("quiz", {}, 1), ("quiz", {"n_step": 5}, 5), ("CartPole-v1", {}, 5)])
def test_targets_are_short_where_no_action_has_a_lasting_effect(game, flags, n):
    game = quiz(seen=Box(0, 1), show=lambda game: [game.cue], rounds=9) if game == "quiz" else game
    assert rl.try_out(game, rl.configure("dqn", game, flags))[0].n_step == n


@each("game, share", [("MountainCarContinuous-v0", 0.95), ("Pendulum-v1", 0), ("dial", 0)])
def test_noise_lasts_only_where_the_rewards_of_random_play_show_no_way(game, share):
    game = one_room(lambda _, action: action[0], actions=Box(-1, 1)) if game == "dial" else game
    with rl.seeded():
        assert rl.try_out(game, rl.configure("ppo", game, {}))[0].lasting_noise == share


def test_the_games_threshold_is_the_goal_unless_its_rewards_were_changed():
    def goal(wrap):
        return rl.configure("dqn", lambda: wrap(gym.make("CartPole-v1")), {}).goal

    assert goal(gym.wrappers.TimeAwareObservation) == 475
    assert goal(lambda env: gym.wrappers.TransformReward(env, lambda reward: 100 * reward)) is None


def test_a_seed_decides_a_game_whose_unseeded_episodes_depend_on_the_past():
    class Leaky(Quiz):
        resets = 0

        def reset(self, *, seed=None):
            self.resets += 1
            return super().reset(seed=self.resets if seed is None else seed)

    assert rl.repeats(prepared(Leaky, True)) and not rl.repeats(prepared(Playlist, True))


# == Training ==


@slow
@posix
@each("number, code", [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_saves_even_a_game_that_hangs(number, code):
    hang = "import time\nsteps = 0\n" + DOORS.replace(
        "return 0, PRIZE",
        "global steps; steps += 1\n"
        "        if steps == 3060: open('hung', 'w'); time.sleep(999)\n"
        "        return 0, PRIZE",
    )
    Path("hang.py").write_text(hang)
    with start("train --algo dqn --env hang.py:Doors --out run") as process:
        wait_for(Path("hung").exists)
        process.send_signal(number)
        assert process.wait() == code and "Traceback" not in process.stderr.read()
    assert last("run")["state"]["steps"] > 400


def test_an_exception_saves_first_and_a_games_exit_is_no_success(command):
    Path("quits.py").write_text(
        "import itertools; count = itertools.count()"
        + DOORS.replace("return 0, PRIZE", "next(count) < 2790 or exit(0); return 0, PRIZE")
    )
    with pytest.raises(SystemExit, match="called sys.exit"):
        command("train --algo dqn --env quits.py:Doors --out run")
    assert last("run")["state"]["steps"] > 100


def test_a_nan_keeps_the_last_good_checkpoint(command):
    assert "NaN" in command(f"train {TINY} --lr 1e30 --out run", code=2)
    assert all(weight.isfinite().all() for weight in last("run")["weights"].values())


@each("minutes, most", [(1, 70), (10, 660)])
def test_minutes_hold_for_the_whole_run_to_a_tenth_or_ten_seconds(minutes, most, monkeypatch):
    def pay(game, action):
        clock[0] += minutes / 100
        return action

    clock = [0.0]
    monkeypatch.setattr(time, "time", lambda: clock[0])
    run = train(env=one_room(pay, rounds=30), steps=None, minutes=minutes)
    assert 60 * minutes < clock[0] < most and config_json(run)["steps"] is None
    assert metrics(run)[-1]["eval_score"] > 0


def test_snapshots_begin_with_the_untrained_policy():
    run = train(steps=200, snapshot_every=100)
    first, *later = (torch.load(run / f"snapshots/{n}.pt")["weights"] for n in (0, 100, 200))
    untrained = last(train(steps=8, warmup=7, update_every=99))["weights"]
    assert all(map(torch.equal, first.values(), untrained.values()))
    assert not any(torch.equal(first["head.weight"], each["head.weight"]) for each in later)


@slow
def test_the_readmes_python_runs_in_a_notebook_and_shows_its_pictures():
    import nbclient
    from nbformat import v4

    example = next(
        code for code in re.findall(r"(?s)```python\n(.*?)```", README) if "load(" in code
    )
    code = example.replace("10_000", "600").replace("seed=1", "steps=600, log='notebook'")
    book = v4.new_notebook(cells=[v4.new_code_cell(code)])
    nbclient.NotebookClient(book).execute()
    shown = [min(out.data) for out in book.cells[0].outputs if out.output_type == "display_data"]
    assert shown == ["image/png", "image/gif", "image/png"]


def test_the_main_job_is_solved_and_leaves_its_curves_and_its_best_episode(command, curves):
    printed = command("train --algo dqn --out 'my run'")
    assert "Solved" in printed and shlex.split(printed.splitlines()[-1])[-2:] == ["watch", "my run"]
    assert rl.evaluate_run("my run", episodes=20, seed=1)["mean"] > 450
    episode = np.load("my run/best_episode.npz")
    assert episode["observations"].shape == (500, 4) and episode["rewards"].sum() == 500
    assert (episode["q_values"].argmax(1) == episode["actions"]).all()
    film = Image.open("my run/best.gif")
    film.seek(30)
    assert (255, 165, 0) in {colour for _, colour in film.convert("RGB").getcolors()}  # a bar
    assert Image.open("my run/curves.png").width > 1000


# == Evaluation ==


def test_only_played_steps_count_also_where_a_policy_waits_for_long():
    game = one_room(lambda game, _: -100.0 * (game.t == 599), rounds=600)
    result = rl.evaluate_run(train(env=game, steps=100), env=game, episodes=3)
    assert (result["returns"], result["lengths"]) == ([-100] * 3, [600] * 3)


def test_a_run_ends_with_a_fresh_score_and_luck_locks_no_policy_out(capsys):
    luck = one_room(lambda game, _: game.np_random.normal(0, 100))  # every policy is worth 0
    run = train(env=luck, eval_every=40)
    mean, error = re.search(r"scored (\S+) ± (\S+)", capsys.readouterr().out).groups()
    assert abs(float(mean)) < 3 * float(error) == approx(3 * 100 / 20**0.5, rel=0.4)
    best = torch.load(run / "best.pt")["best"]
    assert best["episodes"] >= 160 and abs(best["score"]) < 25  # a look alone is often off by 45


def prefers(action):
    """A policy for one_room."""
    network = rl.build_network(config(dueling=False), None).requires_grad_(False)
    network.head.weight.zero_()
    network.head.bias[action] = 9
    return rl.Policy(network, 1)


def judged(game, first, then, **settings):
    """Have a run look at a policy and then at another. Returns the run, and best.pt's action."""
    settings = rl.configure("dqn", game, settings)
    run = rl.Run(Path("run"), game, rl.Policy(rl.build_network(settings, None), 1), time.time())
    with contextlib.ExitStack() as stack:
        run.judge.begin(stack, 0)
        for action in first, then:
            run.policy = partial(prefers, action)
            run.state.steps += 1
            run.look(math.inf)
    return run, rl.load("run")([1])


def survival(lengths):
    """Each step pays 1. Action 0 lasts for the first of these lengths, and 1 for the second."""

    def pay(game, action):
        game.rounds = lengths[action]
        return 1

    return one_room(pay)


@each("first, then", [(0, 1), (1, 0)])
def test_a_policy_that_our_cap_cuts_solves_the_game_and_a_worse_one_never_replaces_it(first, then):
    def capped():  # action 1 would go on for ever
        return survival([20, None])()

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(rl.PRESETS["dqn"], "default_cap", 50)
        run, action = judged(capped, first, then, stop_at=10)
    assert run.judge.solved and action == 1 and all(e.cut for e in run.judge.best.episodes)


def test_a_lucky_look_takes_the_title_from_no_better_policy():
    lake = one_room(lambda game, action: float(game.np_random.random() < [0.45, 0.73][action]))
    assert [judged(lake, 1, 0, seed=seed)[1] for seed in range(30)].count(0) == 0
    assert [judged(lake, 0, 1, seed=seed)[1] for seed in range(30)].count(1) >= 18


def test_one_lucky_flag_is_no_clear_lead_however_far_apart_the_scores_are():
    def player(*flags, score):
        return rl.Contestant(
            None, [rl.Episode(score, details={"completed": flag}) for flag in flags]
        )

    flagless = player(0, 0, 0, 0, score=2000)
    assert rl.is_close(player(1, 0, 0, 0, score=900), flagless)
    assert not rl.is_close(player(1, 1, 1, 1, score=2000), flagless)
    assert not rl.is_close(player(0, 0, 0, 0, score=900), flagless)


def test_short_resumes_keep_the_better_policy():
    lake = one_room(lambda game, action: float(game.np_random.random() < [0.45, 0.73][action]))
    run = train(env=lake, steps=8, warmup=7, lr=1e-9, dueling=False)
    for name, action in ("best.pt", 1), ("last.pt", 0):
        saved = torch.load(run / name)
        for weights in saved["weights"], saved.get("state", {}).get("network", saved["weights"]):
            weights["head.bias"][action] = 99
        torch.save(saved, run / name)
    for steps in range(16, 176, 8):
        rl.train(resume=run, env=lake, steps=steps)
        assert rl.load(run)([1]) == 1


@each("pay, action", [(1, 1), (-1, 0)])
def test_an_episode_that_the_clock_cuts_counts_only_if_it_was_gaining(pay, action, monkeypatch):
    def step(game, action):  # every step takes a second, and action 1 never ends the game
        clock[0] += 1
        game.rounds = None if action else 2
        return pay * (1 if action else 10)

    clock = [0]
    game = one_room(step)
    with contextlib.closing(rl.Evaluator(game, rl.configure("dqn", game, {}))) as evaluator:
        monkeypatch.setattr(time, "time", lambda: clock[0])
        players = [rl.Contestant(prefers(0), []), rl.Contestant(prefers(1), [])]
        for player in players:
            evaluator.deadline = clock[0] + (200 if pay > 0 else 20)
            evaluator.add_episodes(player, 5)
        assert rl.beats(evaluator, players[1], players[0]) == action
    assert rl.rank(players[1].episodes) > rl.rank(players[0].episodes)
    assert "time ran out, and cut 5 of them" in rl.in_words(players[1].episodes)


def test_a_run_whose_episodes_outlast_its_minutes_ends_with_a_score(monkeypatch, capsys):
    def pay(game, action):
        clock[0] += 0.01
        return 1

    clock = [0.0]
    monkeypatch.setattr(time, "time", lambda: clock[0])
    run = train(env=one_room(pay, rounds=None), steps=None, minutes=0.5, eval_every=10**6)
    assert re.search(r"scored \d+ ± 0 .* time ran out", capsys.readouterr().out)
    assert metrics(run)[-1]["eval_score"] > 10 and 30 < clock[0] < 40


class Playlist(Quiz):
    """Ten levels in turn, which pay 100, 90, ... 10, and so 55 on average."""

    level = -1

    def reset(self, **options):
        self.level = (self.level + 1) % 10
        self.pay = lambda *_: 100 - 10 * self.level
        return super().reset(**options)


def test_levels_that_come_in_turn_all_count(capsys):
    run = train(env=Playlist, steps=100, stop_at=70)
    assert re.search("Budget spent .* scored 55 ", capsys.readouterr().out)
    assert metrics(run)[-1]["eval_score"] == score(run, Playlist) == 55


def test_a_changed_game_judges_the_best_policy_again(command):
    Path("doors.py").write_text(DOORS)
    command(f"train {TINY} --env doors.py:Doors --out run")
    best = Path("run/best.pt").read_bytes()
    Path("other.py").write_text(DOORS.replace("0, 10", "1, 5"))
    assert "scored 0 ± 0" in command("train --resume run --steps 200 --env other.py:Doors")
    assert Path("run/best.pt").read_bytes() == best  # until it is beaten
    assert "scored 5 ± 0" in command("train --resume run --steps 2000 --env other.py:Doors")


@each("algo", AGENTS[:3])
def test_a_seed_repeats_whatever_is_evaluated_and_the_callers_generators_stay_put(algo):
    game = quiz(show=lambda game: game.cue * (np.random.rand() < 0.9))
    before = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    first, again, other = (
        train(algo, game, steps=512, seed=seed, eval_every=every)
        for seed, every in [(1, 999), (1, 100), (2, 999)]
    )
    score(first, game, episodes=1)
    assert same_weights(first, again) and not same_weights(first, other)
    assert before == (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        torch.get_rng_state().tolist(),
    )


def test_one_lucky_episode_takes_no_title_where_a_look_has_only_one():
    lake = one_room(lambda game, action: float(game.np_random.random() < [0.3, 0.7][action]))
    actions = [judged(lake, 1, 0, seed=seed, eval_episodes=1)[1] for seed in range(40)]
    assert actions.count(0) == 0


# == Metrics ==


def test_a_look_has_the_mean_and_the_spread_of_so_many_episodes():
    game = one_room(lambda game, _: next(prizes))
    prizes = itertools.cycle([0, 10])
    row = metrics(train(env=game, steps=100, eval_episodes=2))[-1]
    assert (row["eval_score"], row["eval_std"]) == (5, 5)


def test_every_training_episode_is_kept_once_over_a_kill_and_a_resume():
    game = one_room(lambda *_: 0.1, rounds=5)
    run = train(env=game, steps=100, copies=1)
    checkpoint = (run / "last.pt").read_bytes()
    rl.train(resume=run, env=game, steps=150)
    (run / "last.pt").write_bytes(checkpoint)  # as if it was killed between the two files...
    with open(run / "episodes.csv", "a") as file:
        file.write("31,15")  # ...or in the middle of a line
    rl.train(resume=run, env=game, steps=200)
    rows = [f"{n},{5 * n},0.5,5" for n in range(1, 41)]
    assert (run / "episodes.csv").read_text().splitlines() == ["episode,step,score,length", *rows]


@slow
def test_the_logs_get_the_rows(monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.setenv("WANDB_MODE", "offline")
    run = train(log=["tensorboard", "wandb"], steps=600)
    events = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("score")
    assert [event.value for event in events] == approx([row["score"] for row in metrics(run)])
    assert b"eval_score" in next(run.glob("wandb/*/*.wandb")).read_bytes()


# == Files ==


@pytest.fixture
def run(command):
    command(f"train {TINY} --out run")
    return Path("run")


@each(
    "old, new, cause",
    [
        ('"gamma": 0.995,', '"gamma": 0.995', "Expecting ',' delimiter: line"),
        ('"gamma": 0.995', '"gamma": 9', "--gamma 9"),
        ('"format": 3', '"format": 4', "Upgrade"),
    ],
)
def test_a_slip_in_config_json_is_told_in_the_parsers_words(old, new, cause, run, command):
    (run / "config.json").write_text((run / "config.json").read_text().replace(old, new))
    assert cause in command("train --resume run", code=2)


def test_a_checkpoint_runs_no_code_and_a_damaged_one_is_noticed(run, command):
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("sprung",)

    data = (run / "last.pt").read_bytes()
    (run / "last.pt").write_bytes(
        data[:-9000] + bytes(x ^ 1 for x in data[-9000:-3000]) + data[-3000:]
    )
    assert "last.pt" in command("train --resume run", code=2)
    torch.save({"config": Trap()}, run / "best.pt")
    assert "best.pt" in command("eval run", code=2) and not Path("sprung").exists()


@posix
@each("name", [".lock", "snapshots", "metrics.csv"])
def test_a_run_writes_nothing_through_a_link(name, run, command):
    Path("outside").write_text("mine")
    (run / name).unlink(missing_ok=True)
    (run / name).symlink_to("../outside")
    assert "link" in command("train --resume run --steps 300 --snapshot-every 10", code=2)
    assert Path("outside").read_text() == "mine"


def test_no_run_overwrites_another_or_shares_its_folder(run, command):
    assert "already holds a run" in command(f"train {TINY} --out run", code=2)
    with rl.lock_folder(run):
        assert "another process" in command("train --resume run", code=2)


def test_a_refused_run_lets_go_of_the_lock(run):
    with pytest.raises(rl.UserError, match="already holds") as kept:  # as a notebook keeps it
        train(out=run)
    assert rl.train(resume=run) == run and kept


@each("name", ["best.pt", "last.pt", "config.json"])
def test_a_file_that_is_in_use_is_written_by_the_next_save(name, monkeypatch, capsys):
    def replace(draft, path, real=Path.replace):
        if path.name == name and path.exists() and next(refusals, False):
            raise PermissionError(13, "Access is denied")
        real(draft, path)

    refusals = iter([True] * 25)  # which is more than one save puts up with
    clock = itertools.count(time.time(), 0.1)  # so that it saves in mid-run
    with monkeypatch.context() as windows:
        windows.setattr(Path, "replace", replace)
        windows.setattr(time, "sleep", lambda _: None)
        windows.setattr(time, "time", partial(next, clock))
        run = train(steps=1600, eval_every=400)
    assert f"{name}, which is in use" in capsys.readouterr().err
    assert last(run)["state"]["steps"] == 1600 and config_json(run)["finished"]
    assert torch.load(run / "best.pt")["best"]["score"] == score(run) == 1


def test_a_full_disk_leaves_the_last_checkpoint_whole(run, command, monkeypatch):
    def full(saved, file):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(torch, "save", full)
    assert "No space" in command("train --resume run --steps 300", code=2)
    assert last(run)["state"]["steps"] == 200


# == Older runs ==


RELEASED = ROOT / ".ci" / "released"
EMULATORS = {"ALE/Breakout-v5": "ale_py", LEVEL: "gym_super_mario_bros"}


def released_runs():
    for played in sorted(RELEASED.rglob("played.npz")):
        game = config_json(played.parent)["env"]
        marks = [slow] if played.parent.name[:3] in ("a3c", "rbi") else []
        marks += [slow, needs(EMULATORS[game])] if game in EMULATORS else []
        if game != "xjump.toml":  # which the desktop's tests play
            yield pytest.param(played.parent.relative_to(RELEASED).as_posix(), marks=marks)


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if torch.is_tensor(leaf)]


@each("run", list(released_runs()))
def test_a_released_run_plays_as_it_did_and_resumes_whole(run):
    shutil.copytree(RELEASED, ".", dirs_exist_ok=True)
    game = config_json(run)["env"]
    played = np.load(Path(run, "played.npz"))
    policy = rl.load(run)
    with rl.make_env(game, run=run) as env:
        obs, _ = env.reset(seed=0)
        for then in zip(*(played[name] for name in ("observations", "actions", "bars", "rewards"))):
            assert obs == approx(then[0])
            action = policy(obs)
            name, bars = next(iter(policy.outputs.items()))
            assert name == "probabilities" or action == approx(then[1], abs=1e-5)
            assert name == "means" or bars[0].tolist() == approx(then[2], rel=1e-4, abs=1e-5)
            obs, reward, *_ = env.step(then[1])
            assert reward == approx(then[3])

    before = last(run)["state"]
    rows = metrics(run)
    quick = dict(resume=run, env=game, steps=before["steps"])
    if game in EMULATORS:  # to score it again would take long
        quick |= dict(minutes=0.001)
    rl.train(**quick)  # which takes no step, and saves it in today's format
    after = last(run)["state"]
    for part in before.keys() & {"network", "target", "optimiser"}:
        pairs = zip(tensors(before[part]), tensors(after[part]), strict=True)
        assert all(torch.equal(*pair) for pair in pairs)
    for name, column in before.get("replay", {}).get("columns", {}).items():
        if name != "time" and column.numel():
            assert (after["replay"]["columns"][name.replace("memory", "hidden")] == column).all()
    if game not in EMULATORS:
        rl.train(**quick | {"steps": before["steps"] + 50})
        assert metrics(run)[: len(rows)] == rows and metrics(run)[-1]["step"] > before["steps"]


@each("folder", [".", "format-2"])
def test_released_seeds_and_a_released_scripts_folder_still_plot_and_score(folder, command):
    shutil.copytree(RELEASED, ".", dirs_exist_ok=True)
    command(f"plot {folder}/script {folder}/dqn-seeds dqn --out all.png")
    result = command(f"eval {folder}/dqn-seeds dqn/snapshots/150.pt --json --episodes 1")
    groups = json.loads(result)["groups"]
    assert sorted(group["seeds"] for group in groups) == [[0], [0, 1]] and Path("all.png").exists()


# == Starting a run ==


def test_init_from_takes_the_layers_that_fit():
    origin = train(steps=100)
    run = train(env=quiz(actions=Discrete(3)), init_from=origin, steps=8, warmup=7, seed=1)
    ours, theirs = last(run)["weights"], torch.load(origin / "best.pt")["weights"]
    assert torch.equal(ours["encoder.1.1.weight"], theirs["encoder.1.1.weight"])


def test_dqn_takes_a_replay_as_small_as_its_batch():
    assert config_json(train(steps=100, batch_size=128, replay_size=128))["replay_size"] == 128


def test_a_network_of_ones_own_may_view_its_convolutions():
    class Mine(nn.Conv2d):
        def forward(self, obs):
            return super().forward(obs / 255).view(len(obs), -1)

    game = quiz(seen=PICTURE, show=spot)
    run = train(env=game, network=lambda shape: Mine(shape[0], 4, 5, 5), steps=100)
    assert last(run)["state"]["steps"] == 104


# == Devices and threads ==


@each(
    "capability, driver, device",
    [((6, 1), True, "cpu"), ((8, 9), True, "cuda:0"), ("crashes", False, "cpu")],
)
def test_auto_takes_cuda_alone_for_pictures_alone_and_only_if_it_works(
    capability, driver, device, monkeypatch
):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: driver)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_120", "compute_120"])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert (rl.pick_device(config(encoder="light")), rl.pick_device(config())) == (device, "cpu")
    assert rl.pick_device(config(encoder="light", device="cpu")) == "cpu"


def test_mps_refuses_numbers_that_need_float64(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    seen, show = SIGHTS["timestamp"]
    with pytest.raises(rl.UserError, match="float64.*--device cpu"):
        train(env=quiz(seen=seen, show=show), device="mps")
    assert not os.listdir()


def test_a_seed_reaches_the_gpus_generator_and_the_callers_is_put_back(monkeypatch):
    gpu = {"state": "the caller's"}
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda _: gpu["state"])
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda state, _: gpu.update(state=state))
    monkeypatch.setattr(torch.cuda, "manual_seed_all", lambda seed: gpu.update(state=seed))
    with rl.seeded(3):
        assert gpu["state"] == torch.initial_seed()
    assert gpu["state"] == "the caller's"


class SecondDevice(torch.overrides.TorchFunctionMode):
    """While it is on, there is a GPU. Its tensors are really the CPU's, so they have values.
    But it knows their memory, and refuses what a real one refuses, such as a mix of the two.
    """

    MAY_MIX = {"copy_", "data", "grad", "to", "_has_compatible_shallow_copy_type"}

    def __init__(self, monkeypatch):
        super().__init__()
        self.device = torch.device("mps")
        self.memory = set()
        self.updates = 0  # of weights that are on it
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)

    def holds(self, value):
        return torch.is_tensor(value) and StorageWeakRef(value.untyped_storage()) in self.memory

    def destination(self, name, args, kwargs):
        """The type of the device to which a call moves its result, if it names one."""
        for value in [kwargs.get("device"), *args[1:] * (name == "to")]:
            if torch.is_tensor(value):
                return self.device.type if self.holds(value) else "cpu"
            if isinstance(value, str | torch.device):
                return torch.device(value).type
        return "cpu" if name == "cpu" else None

    def refuse_faults(self, name, tensors):
        if name in ("numpy", "__array__", "share_memory_"):
            raise TypeError(f"{name} needs a tensor on the CPU")
        if name in ("__getitem__", "__setitem__") and self.holds(tensors[0]):
            tensors = [t for t in tensors if t.is_floating_point()]  # an index may be the CPU's
        if name not in self.MAY_MIX and any(t.dim() and not self.holds(t) for t in tensors):
            raise RuntimeError(f"{name} got tensors on two devices")

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        if name in ("__get__", "__set__"):
            name = function.__self__.__name__
        tensors = [value for value in tree_leaves((args, kwargs)) if torch.is_tensor(value)]
        there = any(map(self.holds, tensors))
        if there and name == "device":
            return self.device
        if there:
            self.refuse_faults(name, tensors)
            self.updates += name.startswith("_fused_adam")
        if name in ("_parse_to", "device", "copy_"):
            return function(*args, **kwargs)
        if goal := self.destination(name, args, kwargs):
            moves = (goal == self.device.type) != (bool(args) and self.holds(args[0]))
            there = goal == self.device.type
            ours = self.device, self.device.type
            args, kwargs = tree_map(
                lambda x: (
                    torch.device("cpu") if isinstance(x, str | torch.device) and x in ours else x
                ),
                (args, kwargs),
            )
        result = function(*args, **kwargs)
        if goal and moves:
            result = result.clone()
        for part in filter(torch.is_tensor, tree_leaves(result) if there else ()):
            if part.dtype == torch.float64:
                raise TypeError("MPS has no float64")
            self.memory.add(StorageWeakRef(part.untyped_storage()))
        return result


ON_A_GPU = each(
    "algo, game, more",
    [
        ("reinforce", Quiz, {}),
        ("dqn", quiz(seen=PICTURE, show=spot), dict(bins=11, shift=1, prioritized=True)),
        ("ppo", one_room(lambda _, a: a[0], actions=Box(0, 1), dies=False), dict(rollout=4)),
        pytest.param("rbi", Quiz, dict(lstm=True), marks=slow),
        pytest.param("a3c", Quiz, {}, marks=slow),
    ],
)


@ON_A_GPU
def test_every_agent_trains_saves_and_resumes_on_a_simulated_gpu(algo, game, more, monkeypatch):
    with SecondDevice(monkeypatch) as gpu:
        run = train(algo, game, steps=128, device="mps", **more)
        rl.train(resume=run, env=game, steps=256)
    assert (gpu.updates > 0) == (algo != "a3c") and metrics(run)[-1]["step"] >= 256
    assert rl.evaluate_run(run, env=game, episodes=1)["lengths"] == [1]  # on the CPU


@cuda
@ON_A_GPU
def test_every_agent_learns_on_a_real_gpu_and_its_run_moves_to_the_cpu_and_back(algo, game, more):
    run = train(algo, game, device="cuda", **more)
    assert config_json(run)["device_used"] == ("cpu" if algo == "a3c" else "cuda:0")
    for device in "cpu", "cuda":
        steps = metrics(run)[-1]["step"] + 256
        rl.train(resume=run, env=game, steps=steps, device=device)
        assert metrics(run)[-1]["step"] >= steps
    assert score(run, game) > 0.8


# == Resuming ==


def test_a_resumed_run_keeps_how_it_learns_and_takes_a_new_budget(run, command):
    assert "keeps its --lr" in command("train --resume run --lr 0.1", code=2)
    command("train --resume run --steps 400 --hidden 8 --label more --snapshot-every 100")
    assert last(run)["state"]["replay"]["written"] > 400 and config_json(run)["label"] == "more"
    assert sorted(os.listdir("run/snapshots")) == ["300.pt", "400.pt"]


def test_the_training_score_goes_on_with_the_episodes_from_before_a_resume():
    run = train(env=one_room(lambda *_: 1), steps=104)
    rl.train(resume=run, env=one_room(lambda *_: 0), steps=112)  # eight more episodes
    assert metrics(run)[-1]["score"] == 12 / 20


def test_a_run_that_was_stopped_in_its_last_look_judges_that_policy_when_it_resumes(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(rl.Judge, "look", Mock(side_effect=KeyboardInterrupt))
        train(steps=400, out="run")
    assert metrics(rl.train(resume="run", env=Quiz))[-1].get("eval_score") == 1


def test_a_resume_without_checkpoints_is_refused_and_keeps_the_metrics(run, command):
    rows = metrics(run)
    for path in run.glob("*.pt"):
        path.unlink()
    assert "no last.pt" in command("train --resume run --steps 400", code=2)
    assert metrics(run) == rows


def test_a_shared_policy_needs_only_config_json_and_best_pt(run, command):
    (run / "last.pt").unlink()
    assert "last.pt" in command("train --resume run", code=2)
    (run / "metrics.csv").unlink()
    assert "episodes.csv" in command("train --resume run", code=2)
    (run / "episodes.csv").unlink()
    best = torch.load(run / "best.pt")["weights"]
    command("train --resume run --steps 8")
    assert all(map(torch.equal, best.values(), last(run)["weights"].values()))


@each(
    "line", ["import rules", "from rules import SIZE", "from . import rules", "import pack.rules"]
)
def test_an_edit_of_a_file_that_the_game_imports_changes_the_hash(line):
    Path("pack").mkdir()
    Path("pack/game.py").write_text(line)
    Path("pack/rules.py").write_text("from .deep import er")
    hashes = []
    for edit in "SIZE = 1", "SIZE = 1  # a comment", "SIZE = 2":
        Path("pack/deep.py").write_text(edit)
        hashes.append(rl.code_hash("pack/game.py:Game", config(env="pack/game.py:Game")))
    assert hashes[0] == hashes[1] != hashes[2]


@slow
def test_an_edit_of_the_module_sets_a_run_apart(run):
    Path("rlgames.py").write_text(f"{SOURCE}EDITED = True\n", "utf-8")
    subprocess.run([sys.executable, "rlgames.py", "train", *TINY.split(), "--seed=1"], check=True)
    assert len(rl.evaluate_run([run, "runs"], episodes=1)["groups"]) == 2


# == Several seeds ==


@slow
def test_each_seed_is_the_run_that_it_would_be_alone_and_they_resume_together(command):
    command(f"train {TINY} --seeds 0 1 --out runs/both")
    command(f"train {TINY} --seed 1 --out alone")
    assert same_weights("runs/both/seed-1", "alone")
    assert "seed-0" not in command("train --resume runs/both")  # it has finished
    command("train --resume runs/both --steps 400")
    assert re.search(r"dqn +\| CartPole-v1 +\| 2 +\| 400 ", command("eval runs/both --episodes 1"))


@slow
def test_a_resume_after_an_edit_averages_no_seed_with_those_of_the_old_code(command):
    Path("doors.py").write_text(DOORS)
    rl.train("dqn", "doors.py:Doors", seeds=np.arange(3), steps=200, warmup=50, out="all")
    for seed in 1, 2:  # as if they had not had their turn
        config = config_json(f"all/seed-{seed}") | {"finished": False}
        shutil.rmtree(f"all/seed-{seed}")
        Path(f"all/seed-{seed}").mkdir()
        Path(f"all/seed-{seed}/config.json").write_text(json.dumps(config))
    Path("all/seed-1.gif").touch()
    Path("doors.py").write_text(DOORS.replace("0, 10", "0, 99"))
    command("train --resume all --env doors.py:Doors")
    groups = rl.evaluate_run("all", env="doors.py:Doors", episodes=1)["groups"]
    assert sorted(group["seeds"] for group in groups) == [[0], [1, 2]]


@each(
    "settings, at_once",
    [({}, 8), (dict(actors=2), 4), (dict(actors=9), 1), (dict(device_used="cuda:0"), 1)],
)
def test_seeds_share_the_cores_and_take_turns_on_a_gpu(settings, at_once):
    assert rl.seeds_at_once(config(**settings), cores=8) == at_once


@slow
@posix
def test_ctrl_c_saves_every_seed_that_has_begun():
    line = "train --algo dqn --stop-at inf --seeds 0 1 2 3 4 5 6 7 8 --out all"
    with start(line, start_new_session=True, stdout=subprocess.PIPE) as parent:
        progress = Path("all/seed-0/.progress")
        wait_for(lambda: progress.exists() and float(progress.read_text()) > 0)
        os.killpg(parent.pid, signal.SIGINT)
        out, err = parent.communicate()
        assert "--resume all\n" in out and "Traceback" not in err and parent.returncode == 130
    assert last("all/seed-0")["state"]["steps"] > 0 and config_json("all/seed-8")["seed"] == 8


@slow
def test_seeds_spread_over_a_dask_cluster():
    import joblib
    from dask.distributed import Client

    def game():
        Path(f"{os.getpid()}.pid").touch()
        return gym.make("CartPole-v1")

    cluster = Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
    with cluster, joblib.parallel_config(backend="dask"):
        folder = train(env=game, steps=100, seeds=[0, 1])
        pids = cluster.run(os.getpid).values()
    assert any(Path(f"{pid}.pid").exists() for pid in pids)
    assert len(list(folder.glob("seed-*/best.pt"))) == 2


# == Recordings ==


def test_the_kept_episode_is_the_best_closing_one_also_where_the_policy_draws(monkeypatch):
    def keep_episode(folder, env, episode, deadline, real=rl.keep_episode):
        best.append(episode.score)
        real(folder, env, episode, deadline)

    best = []
    monkeypatch.setattr(rl, "keep_episode", keep_episode)
    run = train("ppo", quiz(pay=lambda game, a: (a == game.cue) * 2**game.t, rounds=12), steps=1)
    assert [np.load(run / "best_episode.npz")["rewards"].sum()] == best and best[0] > 3000


def test_a_seeded_policy_draws_by_its_probabilities():
    policy = rl.Policy(rl.build_network(config(algo="ppo", choices=[3]), None), 1)
    policy.network.actor.layer.bias.data = torch.tensor([0.1, 0.2, 0.7]).log()
    policy.reset(range(3000))
    actions = policy.act(np.zeros((3000, 1), np.float32))
    assert (actions.ravel().bincount() / 3000).tolist() == approx([0.1, 0.2, 0.7], abs=0.025)


def test_a_notebook_gets_a_webp_as_html(run, monkeypatch):
    shown = []
    monkeypatch.setitem(sys.modules, "ipykernel", object())
    monkeypatch.setattr("IPython.display.display", shown.append)
    rl.record(run, "a.webp")
    assert base64.b64encode(Path("a.webp").read_bytes()).decode() in shown[0].data


def test_a_recording_has_the_score_that_it_tells_and_a_game_that_cannot_draw_says_so(run, command):
    told = re.search(r"scored (\d+)", command("watch run --record a.webp --seed 3"))
    assert 2 < Image.open("a.webp").n_frames <= int(told[1])
    assert ".gif or .webp" in command("watch run --record a.mp4", code=2)
    with pytest.raises(rl.UserError, match="rgb_array"):
        rl.record(train(steps=100), "quiz.gif", env=Quiz)


def test_each_picture_has_the_bars_of_its_own_state():
    class Drawn(Quiz):
        render_mode = "rgb_array"

        def render(self):
            return np.full((360, 360, 3), 255 * self.cue, np.uint8)

    game = partial(Drawn, rounds=12)
    rl.record(train(env=game, gamma=0), "a.gif", env=game)
    for picture in ImageSequence.Iterator(Image.open("a.gif")):
        pixels = np.array(picture.convert("RGB"))
        orange = np.argwhere((pixels == (255, 165, 0)).all(2))[:, 1].mean()
        assert (orange > 180) == (pixels[0, 0, 0] > 128)  # the right action is the cue


def test_a_window_shows_an_episode_after_each_look(command, monkeypatch):
    import pygame

    def opened(size, real=pygame.display.set_mode):
        windows.append(size)
        return real(size)

    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setattr("pygame.time.Clock", Mock)  # so that it does not wait for each frame
    windows = []
    shown = []
    monkeypatch.setattr("pygame.display.flip", lambda: shown.append(1))
    monkeypatch.setattr("pygame.display.set_mode", opened)
    command(f"train {TINY} --render --eval-every 64 --stop-at inf --out run")
    assert len(windows) == sum("eval_score" in row for row in metrics("run")) == 4
    assert len(shown) > 4 * 5


# == Experiments ==


def test_only_runs_that_differ_in_nothing_but_the_seed_are_averaged(command):
    versions = [
        ("", ""),
        ("", "# a comment"),
        ("--steps 208", ""),
        ("--gamma 0.5", ""),
        ("", "PRIZE = 1"),
    ]
    for seed, (flags, edit) in enumerate(versions):
        Path("doors.py").write_text(DOORS + edit)
        command(f"train {TINY} --env doors.py:Doors --seed {seed} {flags} --out runs/{seed}")
    shutil.copy("doors.py", "copy.py")
    groups = rl.evaluate_run("runs/*", env="copy.py:Doors", episodes=1)["groups"]
    assert sorted(group["seeds"] for group in groups) == [[0, 1], [2], [3], [4]]
    assert len({group["label"] for group in groups}) == 4
    assert {group["env"] for group in groups} == {"copy.py:Doors"}


def test_the_order_of_a_games_arguments_sets_no_run_apart(command):
    arguments = ["--env-arg map_name=4x4", "--env-arg is_slippery=False"]
    for seed, words in enumerate([arguments, arguments[::-1]]):
        command(f"train {TINY} --env FrozenLake-v1 {' '.join(words)} --seed {seed}")
    (group,) = rl.evaluate_run("runs", episodes=1)["groups"]
    assert group["seeds"] == [0, 1]


@each("line", ["plot a.txt", "eval a.txt", "eval a.txt a.txt", "plot run/best.pt", "eval model.pt"])
def test_a_file_that_is_no_run_is_named_as_such(line, run, command):
    Path("a.txt").write_text("notes")
    torch.save(nn.Linear(1, 1).state_dict(), "model.pt")
    told = command(line, code=2)
    assert line.split()[1] in told and re.search("Name the folder|--load", told)


@slow
@posix
def test_a_reader_that_stops_reading_gets_no_traceback(run):
    with start("eval run", stdout=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == ("", 0)


# == Charts ==


def drawn(monkeypatch, *arguments, **options):
    """The figure that `plot` saves."""
    figures = []
    monkeypatch.setattr(
        "matplotlib.figure.Figure.savefig", lambda self, *_, **__: figures.append(self)
    )
    rl.plot(*arguments, **options)
    return figures[0]


def script_run(name, text, env="A"):
    Path(name).mkdir(parents=True)
    Path(name, "metrics.csv").write_bytes(text.encode())
    Path(name, "config.json").write_text(json.dumps({"env": env, "seed": name}))


def test_seeds_are_a_mean_and_a_band_while_all_ran_and_other_games_are_other_lines(monkeypatch):
    script_run("runs/0", "step,score\n0,0\n10,10\n20,20\n")
    script_run("runs/1", '\ufeff"step";"score"\r\n10;30\r\n0;10\r\n;\r\n')  # from a spreadsheet
    script_run("runs/2", "step,score\n0,7\n", env="$B")
    (panel,) = drawn(monkeypatch, "runs", "a.png").axes
    assert [line.get_xydata().tolist() for line in panel.lines] == [[[0, 5], [10, 20]], [[0, 7]]]
    assert {*panel.collections[0].get_paths()[0].vertices[:, 1]} == {0, 10, 30}


def test_episodes_are_drawn_one_by_one_or_smoothed(monkeypatch):
    script_run("run", "step,score\n5,0\n")
    Path("run/episodes.csv").write_text("episode,step,score,length\n1,5,0,5\n2,5,8,5\n3,9,2,4\n")
    for smooth, scores in (1, [0, 8, 2]), (2, [0, 4, 5]):
        (panel,) = drawn(monkeypatch, "run", x="episode", smooth=smooth).axes
        assert panel.lines[0].get_xydata().T.tolist() == [[1, 2, 3], scores]


def test_one_seeds_band_is_the_spread_of_its_evaluations(monkeypatch):
    script_run("run", "step,seconds,eval_score,eval_std\n0,1,10,1\n5,2,,\n9,3,20,4\n")
    (panel,) = drawn(monkeypatch, "run", x="seconds").axes
    corners = {*map(tuple, panel.collections[0].get_paths()[0].vertices)}
    assert corners == {(1, 9), (1, 11), (3, 16), (3, 24)}


@each("text, cause", [("step;score\n1;0,5\n", "float: '0,5'"), ("time,score\n1,2\n", "step")])
def test_metrics_that_cannot_be_read_are_refused_with_the_cause(text, cause, command):
    script_run("run", text)
    assert cause in command("plot run", code=2)


# == Tables ==


def test_the_table_has_the_mean_the_standard_error_and_the_steps_and_a_label_stays_text():
    group = dict(label="a|b *lr*\n<b>", env="E", seeds=[0, 1], steps=[600, 600])
    group |= dict(last=[1, 3], best=[400, 500], steps_to_goal=[None, 12_000])
    cells = re.split(r"\s+\|\s*", rl.table_of([group]).splitlines()[2][2:])
    assert cells[:4] == [r"a\|b \*lr\* \<b\>", "E", "2", "600 ± 0"]
    assert cells[4:7] == ["2 ± 1", "450 ± 50", "12,000 (1 of 2)"]


# == Reading a score ==

desktop = pytest.mark.skipif(
    not (os.getenv("CI") or (shutil.which("Xvfb") and Path("/usr/games/xjump").exists()))
    or sys.platform != "linux",
    reason="needs Linux, with Xvfb and xjump",
)


def desk_score(text, font="DejaVuSans-Bold.ttf", colour="gold", align="l", seed=0):
    """A score in a typeface of matplotlib's, over dark blotches that differ with the seed."""
    blotches = np.random.default_rng(seed).integers(0, 110, (3, 8, 3), np.uint8)
    picture = Image.fromarray(blotches).resize((150, 40), Image.BILINEAR)
    face = ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", font), 26)
    x = {"l": 6, "m": 75, "r": 144}[align]
    ImageDraw.Draw(picture).text((x, 20), text, colour, face, anchor=align + "m")
    return np.array(picture)


def desk_reader(texts, *style):
    return rl.learn_digits([(t, desk_score(t, *style, seed=i)) for i, t in enumerate(texts)])


@each(
    "style",
    [
        ("DejaVuSans-Bold.ttf", "gold", "l"),
        ("DejaVuSerif-Italic.ttf", "cyan", "r"),
        ("STIXGeneralBol.ttf", "white", "m"),
    ],
)
def test_the_reader_is_right_on_coloured_scores_of_any_length_over_a_changing_backdrop(style):
    reader = desk_reader(["0", "135", "2468", "790"], *style)
    dice = np.random.default_rng(0)
    scores = dice.integers(0, 10 ** dice.integers(1, 8, 1000))
    seen = [reader.read(desk_score(str(n), *style, seed=9 + i)) for i, n in enumerate(scores)]
    assert np.mean(seen == scores) >= 0.999


def test_the_reader_knows_signs_and_separators_and_makes_no_guesses():
    reader = desk_reader(["0", "-135", "2,468", "790"])
    assert [reader.read(desk_score(t)) for t in ("-7,010", "", "Hello")] == [-7010, None, None]
    beginner = desk_reader(["0", "356"])
    assert [beginner.read(desk_score(t)) for t in ("65", "8", "39")] == [65, None, None]
    with pytest.raises(rl.UserError, match="does not look like"):
        rl.learn_digits([("12", desk_score("000120"))])


# == Profiles ==


def desk_profile(name, **changes):
    """One of .ci/ with other entries, as game.toml. None takes an entry away."""
    entries = tomllib.loads((ROOT / ".ci" / f"{name}.toml").read_text()) | changes
    Path("game.toml").write_text(tomlkit.dumps({k: v for k, v in entries.items() if v is not None}))
    return "game.toml"


@each(
    "name, choices",
    dict(catch=[3], madbomber=[3, 2], pacman=[5], xgalaga=[3, 2], xjump=[3, 2]).items(),
)
def test_a_stored_profile_opens_even_with_a_bom_and_capitals(name, choices):
    text = (ROOT / ".ci" / f"{name}.toml").read_text().replace('"left"', '"LEFT"')
    Path("game.toml").write_text(text, "utf-8-sig", newline="\r\n")
    game = rl.DesktopGame("game.toml")
    assert game.action_space.nvec.tolist() == choices
    assert game.get_action_meanings()[0][:2] == ["-", "left"]


@each(
    "changes, words",
    [
        ({"feild": [0, 0, 9, 9]}, "feild"),
        ({"field": None}, "unfinished"),
        ({"keys": [["lfet"]]}, "keys"),
        ({"keys": [["lfet"]]}, "lfet is no key"),
        ({"keys": [["esc"]]}, "needs the stop key"),
        ({"launch": "xjump; echo"}, "launch"),
        ({"rate": 0}, "rate"),
    ],
)
def test_a_wrong_entry_of_a_profile_is_named(changes, words, capsys):
    assert rl.main(["train", "--algo", "dqn", "--env", desk_profile("xjump", **changes)]) == 2
    assert words in capsys.readouterr().err


# == A program as an environment ==


def desk_wait(condition):
    deadline = time.time() + 60
    while not condition():
        assert time.time() < deadline
        time.sleep(0.02)


class DeskPuppet:
    """A virtual display in place of the user's own, with a "game" that shows what we tell it to."""

    def __init__(self, display):
        from Xlib.display import Display

        self.x11 = Display(display)
        self.root = self.x11.screen().root
        self.window = self.open(20, 30)
        self.show(0)

    def open(self, x, y):
        """A new window, with the focus. It hears keys go down."""
        window = self.root.create_window(x, y, 150, 190, 0, 24, event_mask=1, background_pixel=0)
        window.map()
        self.focus(window)
        return window

    def focus(self, window):
        window.set_input_focus(0, 0)
        self.x11.sync()

    def show(self, score, over=False, player=(75, 75)):
        picture = Image.new("RGB", (150, 190))
        picture.paste(Image.fromarray(desk_score(str(score))))
        pen = ImageDraw.Draw(picture)
        pen.circle((player[0], 40 + player[1]), 6, "lime")
        pen.text((10, 50), "GAME OVER" * over)
        self.window.put_pil_image(self.window.create_gc(), 0, 0, picture)
        self.x11.sync()
        return picture

    def profile(self, **changes):
        def png(picture):
            picture.save(file := io.BytesIO(), "PNG")
            return base64.b64encode(file.getvalue()).decode()

        digits = [
            {"reads": text, "picture": png(self.show(text).crop((0, 0, 150, 40)))}
            for text in ("01234", "56789")
        ]
        sign = {"at": [30, 80, 60, 12], "picture": png(self.show(0, True).crop((10, 50, 70, 62)))}
        self.show(0)
        entries = dict(field=[20, 70, 150, 150], score=[20, 30, 150, 40], digits=digits)
        entries |= dict(game_over=[sign], keys=[["left", "z"], ["shift"]], launch=None, pause=None)
        return desk_profile("catch", **entries | dict(countdown=0, anchor=None) | changes)

    def name(self, code):
        from Xlib import XK

        keysym = self.x11.keycode_to_keysym(code, 0)
        return next(name[3:].lower() for name, value in vars(XK).items() if value == keysym)

    def heard(self):
        """The keys that went down in any of our windows since the last call."""
        self.x11.sync()
        events = [self.x11.next_event() for _ in range(self.x11.pending_events())]
        return [self.name(event.detail) for event in events if event.type == 2]

    def is_key_down(self):
        return any(self.x11.query_keymap())

    def tap(self, letter):
        for kind in 2, 3:  # down and up
            self.x11.xtest_fake_input(kind, self.x11.keysym_to_keycode(ord(letter)))
        self.x11.sync()


@pytest.fixture
def desk(monkeypatch):
    line = "Xvfb -displayfd 1 -screen 0 640x480x24 -noreset -nolisten tcp -r".split()
    with subprocess.Popen(line, stdout=subprocess.PIPE) as server, contextlib.ExitStack() as stack:
        stack.callback(server.terminate)
        monkeypatch.setenv("DISPLAY", f":{int(server.stdout.readline())}")
        monkeypatch.delenv("XDG_SESSION_TYPE", raising=False)
        puppet = DeskPuppet(os.environ["DISPLAY"])
        yield puppet
        puppet.tap("a")  # pynput's stopped listeners end only at the next key
        for thread in threading.enumerate():
            if type(thread).__name__ == "Listener":
                thread.join(10)


@desktop
def test_the_reward_is_the_change_in_the_score_and_a_leap_must_stand_three_times(desk):
    with rl.DesktopGame(desk.profile()) as game:
        game.reset()
        rewards = []
        for score in 5, 905, 7, "", 4, 500, 500, 500:
            desk.show(score)
            rewards.append(game.step([0, 0])[1])
        assert rewards == [5, 0, 2, 0, -3, 0, 0, 496]
        desk.show(501, over=True)
        _, reward, terminated, truncated, info = game.step([0, 0])
        assert (reward, terminated, truncated, info["score"]) == (1, True, False, 501)


@desktop
def test_a_score_that_is_left_from_the_last_game_costs_nothing_but_a_later_collapse_ends_it(desk):
    with rl.DesktopGame(desk.profile()) as game:
        desk.show(80)
        game.reset()
        steps = []
        for score in 0, 0, 0, 50, 0, 0, 0:
            desk.show(score)
            steps.append(game.step([0, 0]))
        assert [step[1] for step in steps] == [0, 0, 0, 50, 0, 0, 0]
        assert [step[2] for step in steps] == [False] * 6 + [True]
        assert steps[-1][4]["score"] == 50


@desktop
def test_the_view_keeps_the_player_in_its_middle(desk):
    with rl.DesktopGame(desk.profile()) as game:
        game.reset()
        desk.show(0, player=(30, 120))
        view = game.step([0, 0])[0]
    assert np.argwhere(view[:88, :, 1] > 200).mean(0) == pytest.approx([48, 48], abs=1.5)
    assert view[-1, [0, 24], 0] / 255 == pytest.approx([30 / 150, 120 / 150], abs=0.02)


# == Windows and virtual displays ==


def test_on_a_mac_spotlight_takes_the_focus_and_the_dock_and_the_menu_bar_do_not(monkeypatch):
    def window(number, layer, y, height):
        bounds = dict(X=0, Y=y, Width=900, Height=height)
        return dict(kCGWindowNumber=number, kCGWindowLayer=layer, kCGWindowBounds=bounds)

    listed = [window(1, 24, 0, 37), window(2, 20, 0, 900), window(3, 0, 300, 400)]
    quartz = dict(CGWindowListCopyWindowInfo=lambda *_: listed, kCGWindowListOptionOnScreenOnly=1)
    monkeypatch.setitem(sys.modules, "Quartz", type("Quartz", (), quartz))
    monkeypatch.setattr(sys, "platform", "darwin")
    assert rl.focused_window(None, 400, 400) == 3
    listed.insert(1, window(4, 23, 200, 52))
    assert not rl.focused_window(None, 400, 400)


# == Desktop games ==


@desktop
def test_an_action_holds_its_keys_and_a_busy_agent_lets_go_and_pauses(desk):
    with rl.DesktopGame(desk.profile(pause="p")) as game:
        game.reset()
        game.step([2, 1])
        heard = []
        desk_wait(lambda: heard.extend(desk.heard()) or "p" in heard)
        assert set(heard) == {"z", "shift_l", "p"}
        desk_wait(lambda: not desk.is_key_down())
        game.step([1, 0])
        assert desk.heard()[:2] == ["p", "left"]
    assert not desk.is_key_down()


@desktop
@each("place", [(300, 30), (20, 30)], ids=["beside", "on top"])
def test_no_key_goes_to_another_window_and_the_run_ends_with_a_picture(desk, place):
    with rl.DesktopGame(desk.profile(patience=1)) as game:
        game.reset()
        desk.open(*place)
        with pytest.raises(rl.UserError, match=r"in focus.*game\.failure\.png"):
            for _ in range(20):
                game.step([1, 1])
    assert not desk.heard() and Image.open("game.failure.png").size == (150, 190)


@desktop
def test_the_stop_key_is_heard_while_the_agent_holds_shift(desk):
    with rl.DesktopGame(desk.profile(stop="q", patience=99)) as game:
        game.reset()
        with pytest.raises(KeyboardInterrupt, match="stop key"):
            for _ in range(300):
                game.step([0, 1])
                desk.tap("q")
        assert not desk.is_key_down()


DESK_SIGNALLED = """
import rlgames, select, signal, sys, threading
game = rlgames.DesktopGame("game.toml")
game.reset()

def signalled(*sockets, real=select.select):  # Xlib waits here for the display's answer
    if game.screen.down and threading.current_thread() is threading.main_thread():
        select.select = real
        signal.raise_signal(int(sys.argv[1]))
    return real(*sockets)

select.select = signalled
while True:
    game.step([1, 0])
"""


@desktop
@slow
@each("number, code", [(signal.SIGTERM, 143), (signal.SIGINT, -signal.SIGINT)])
def test_a_signal_in_the_middle_of_a_key_press_releases_the_keys(desk, number, code):
    desk.profile()
    line = [sys.executable, "-c", DESK_SIGNALLED, str(int(number))]
    assert subprocess.run(line, timeout=120).returncode == code
    assert "left" in desk.heard() and not desk.is_key_down()


def desk_children(name):
    return [child for child in psutil.Process().children() if child.name() == name]


@desktop
@slow
@each("blow", ["kill", "suspend"])
def test_a_copy_that_quits_or_freezes_costs_one_truncated_episode(blow, monkeypatch):
    monkeypatch.setenv("XDG_SESSION_TYPE", "wayland")
    with rl.DesktopGame(desk_profile("xjump", patience=3)) as game:
        game.action_space.seed(0)
        game.reset()
        (program,) = desk_children("xjump")
        assert program.environ()["XDG_SESSION_TYPE"] == "x11"
        getattr(program, blow)()
        steps = [game.step(game.action_space.sample())]
        while not any(steps[-1][2:4]):
            steps.append(game.step(game.action_space.sample()))
        _, reward, terminated, truncated, info = steps[-1]
        assert (reward, terminated, truncated, info["mishaps"]) == (0, False, True, 1)
        assert info["false_steps"] >= len(steps) - 1
        assert game.reset()[1]["score"] == 1
    assert not desk_children("xjump") and not desk_children("Xvfb")


@desktop
def test_a_game_that_fails_five_times_in_a_row_ends_the_run(capsys):
    profile = desk_profile("xjump", launch=["sh", "-c", "echo >> launches; exit 7"])
    assert rl.main(["train", "--algo", "dqn", "--env", profile]) == 2
    assert "quit with code 7" in capsys.readouterr().err
    assert Path("launches").read_text() == "\n" * 5


DESK_MENU = f"""
import pygame, runpy
pygame.display.set_mode((240, 280))
for key in pygame.K_a, pygame.K_b:
    while getattr(pygame.event.wait(), "key", 0) != key:
        pass
runpy.run_path({str(ROOT / ".ci" / "catch.py")!r}, run_name="__main__")
"""


@desktop
@slow
def test_a_launched_copy_gets_past_its_title_menu():
    profile = desk_profile("catch", launch=["python", "-c", DESK_MENU], start=["a", "b"])
    with rl.DesktopGame(profile) as game:
        assert game.reset()[1]["lives"] == 1


@desktop
@slow
def test_the_released_desktop_run_resumes():
    shutil.copytree(ROOT / ".ci" / "released" / "dqn-desktop", "run")
    shutil.copy(ROOT / ".ci" / "released" / "xjump.toml", ".")
    assert rl.main("train --resume run --env xjump.toml --steps 260".split()) == 0
    assert Path("run/metrics.csv").read_text().splitlines()[-1].startswith("260,")


@desktop
@slow
def test_reinforce_learns_with_both_its_heads_on_a_desktop_game():
    flags = "--copies 2 --batch-episodes 2 --episode-cap 8 --steps 20 --snapshot-every 1000"
    command = f"train --algo reinforce --env {desk_profile('xjump')} {flags} --out run"
    assert rl.main(command.split()) == 0
    before = rl.load("run/snapshots/0.pt").network.actor.layer
    after = rl.load("run/last.pt").network.actor.layer
    changes = (after.weight - before.weight).abs().sum(dim=1)
    # One head has three choices. The other has two, and a spare.
    assert (changes > 0).tolist() == [True, True, True, True, True, False]


# == Calibrating ==


@desktop
def test_the_interview_takes_answers_back_and_goes_on_after_ctrl_c(desk, monkeypatch):
    def point(*corners):
        for corner in corners:
            desk.root.warp_pointer(*corner)
            desk.x11.sync()
            yield ""

    def user():
        yield from point((20, 70), (170, 220), (20, 30), (170, 70))
        yield from ["0", "lfet", "up", "undo", "left,z shift", "", "esc enter", "ctrl-c", "", ""]
        with monkeypatch.context() as playing:
            scores = iter([1234] * 100 + [56789] * 100)
            playing.setattr(time, "sleep", lambda _: desk.show(next(scores)))
            yield ""
        yield from ["56789", "1234"]
        desk.show(0, over=True)
        yield ""
        yield from point((30, 80), (90, 92))
        yield from ["", "ctrl-c"]

    def answer(question):
        if (text := next(answers)) == "ctrl-c":
            raise KeyboardInterrupt
        return text

    answers = user()
    monkeypatch.setattr("builtins.input", answer)
    Path("new.toml").write_text("countdown = 0  # by hand\n")
    assert [rl.main(["calibrate", "new.toml"]) for _ in range(2)] == [130, 130]
    made = tomllib.loads(Path("new.toml").read_text())
    assert "# by hand" in Path("new.toml").read_text()
    assert made["keys"] == [["left", "z"], ["shift"]]
    assert (made["window"], made["restart"], made["stop"]) == ([20, 30], ["esc", "enter"], "f12")
    desk.show(0)
    with rl.DesktopGame("new.toml") as game:
        game.reset()
        desk.show(97, over=True)
        assert game.step([0, 0])[1:3] == (97, True)


@desktop
@slow
def test_the_interview_closes_with_a_trial_through_one_game_into_the_next(
    desk, monkeypatch, capsys
):
    monkeypatch.setattr("builtins.input", lambda question: "n")
    profile = desk_profile("catch", launch=["python", str(ROOT / ".ci" / "catch.py")], start=[])
    assert rl.main(["calibrate", profile]) == 0
    assert "the profile works" in capsys.readouterr().out


# == Extracting ==

CASINO = gym.spec("Casino-v0")
ALGOS = ["qlearning", "dqn", "reinforce", "a3c", "ppo"]


@pytest.fixture
def run_script(monkeypatch, capsys):
    """Runs a script in this process. Returns the scores that it prints, and its closing score."""

    def run(line):
        monkeypatch.setattr(sys, "argv", line.split())
        monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
        monkeypatch.delitem(gym.registry, "Casino-v0")  # which DQN's script registers
        linecache.clearcache()
        capsys.readouterr()
        runpy.run_path(sys.argv[0], run_name="__main__")
        gym.registry.setdefault("Casino-v0", CASINO)
        out, err = capsys.readouterr()
        scores = [float(row.split(",")[1]) for row in out.splitlines()[1:]]
        return scores, re.search(r"scored (\S+ ± \S+)", err)[1]

    return run


def edit_script(name, old, new):
    text = Path(name).read_text("utf-8")
    assert old in text
    Path(name).write_text(text.replace(old, new, 1), "utf-8")


def test_scripts_are_clean_open_with_their_own_lesson_and_hold_no_other():
    for algo in ALGOS:
        rl.extract(algo)
        rl.extract(algo, True, plain := Path(f"plain_{algo}.py"))
        text = plain.read_text("utf-8")
        assert not re.search("# Try|rlgames.py|(?i:priorit|conv|pixel)", text)
        assert text.lower().replace("-", "").startswith(f"# == {algo} ==")
        (lesson,) = re.finditer("def (q_learning|plain_[a-z3]+)\\(", text)
        assert lesson.start() < text.index("need not read") < text.index("argparse.")
    assert "*convolutional network*" in Path("dqn.py").read_text("utf-8")
    ruff = [sys.executable, "-m", "ruff", "--isolated"]
    subprocess.run([*ruff, "check", "--select=F,I", "--exclude=one_*"], check=True)
    subprocess.run([*ruff, "format", "--check", "--line-length=100", "--exclude=one_*"], check=True)


@each("algo", ["qlearning", "dqn", "reinforce", "ppo"])
def test_a_script_repeats_its_seed_whatever_it_evaluates_and_saves_its_run_once(algo, run_script):
    rl.extract(algo, plain=True)
    line = f"{algo}.py --env FrozenLake-v1 --steps 200 --gamma 0.9 --device cpu --seed"
    scores, closing = run_script(f"{line} 3 --out a/3 --record a/play.gif")
    run_script(f"{line} 3 --out b/3 --eval-every 30 --eval-episodes 2")
    run_script(f"{line} 4 --out b/4")
    first, again, other = (Path(run, "episodes.csv").read_text() for run in ("a/3", "b/3", "b/4"))
    assert first == again != other and first.startswith("episode,step,score,length")
    episodes = np.loadtxt(first.splitlines()[1:], delimiter=",")
    assert episodes[:, 2].tolist() == scores and (episodes[:, 3].cumsum() == episodes[:, 1]).all()
    looks = [row["step"] for row in metrics("b/3") if "eval_std" in row]
    assert looks == [*range(0, 200, 30), 200]
    expected = {"env": "FrozenLake-v1", "seed": 3, "steps": 200, "gamma": 0.9}
    assert config_json("a/3").items() >= expected.items() and Image.open("a/play.gif").n_frames > 1
    assert run_script(f"{line} 3 --load a/3/best_model.pt --steps 0") == ([], closing)
    with pytest.raises(SystemExit, match="another --out"):
        run_script(f"{line} 3 --out a")


def test_a_script_keeps_its_best_network_when_a_later_one_is_worse(run_script):
    rl.extract("qlearning")
    edit_script("qlearning.py", "    return table", "    q *= -1 if steps else 1\n    return table")
    line = "qlearning.py --env one_step:Death-v0"
    assert run_script(f"{line} --steps 300 --out run")[1] == "1 ± 0"
    assert run_script(f"{line} --steps 0 --load run/model.pt")[1] == "0 ± 0"
    assert run_script(f"{line} --steps 0 --load run/best_model.pt")[1] == "1 ± 0"


def test_a_students_own_arguments_are_flags_and_their_numbers_are_saved_as_given(run_script):
    rl.extract("qlearning")
    mine = "a: float | None = None, b=None, c=None, d: float = 0, e=(1,), f: bool | None = None,"
    edit_script("qlearning.py", "    seed: int = 0,", f"    seed: int = 0, {mine}")
    logs = (
        "    log(1, mine=104); log(2, mine=388.123456789012); log(3, mine=a + b + d + e[1] + f)\n"
    )
    edit_script("qlearning.py", "    return table", f"{logs}    return table")
    run_script("qlearning.py --steps 9 --a 0.5 --b 2 --c word --d 0.25 --e 3,4 --f --out run")
    assert [row["mine"] for row in metrics("run") if "mine" in row] == [104, 388.123456789012, 7.75]
    assert config_json("run")["c"] == "word"


def test_an_edited_script_is_another_experiment_but_a_comment_is_no_edit(run_script, monkeypatch):
    rl.extract("qlearning")
    edits = [("# Bellman", "# Bellman"), ("# Bellman", "# my note"), ("reward + gamma", "gamma")]
    for seed, edit in enumerate(edits):
        edit_script("qlearning.py", *edit)
        run_script(f"qlearning.py --steps 50 --seed {seed} --out runs/{seed}")
    labels = [text.get_text() for text in drawn(monkeypatch, "runs").legends[0].get_texts()]
    assert [label.rpartition(" (")[2] for label in labels] == ["2 seeds)", "1 seed)"]


def test_ctrl_c_saves_a_scripts_run(run_script):
    rl.extract("qlearning")
    stop = "        watch(step, table)\n        if step == 150: raise KeyboardInterrupt\n"
    edit_script("qlearning.py", "        watch(step, table)\n", stop)
    with pytest.raises(SystemExit, match="130"):
        run_script("qlearning.py --env one_step:Death-v0 --out run")
    assert all(torch.load(f"run/{name}.pt")["q"][0, 1] > 0.9 for name in ("model", "best_model"))
    assert metrics("run")[-1] == {"step": 150, "eval_score": 1, "eval_std": 0}


@each(
    "flags, cause",
    [
        ("--env ALE/Pong-v5", "without --plain"),
        ("--env CartPol-v1", "Did you mean"),
        ("--env Pendulum-v1", "Discrete actions"),
        ("--load nothing.pt", "nothing.pt"),
        ("--eval-episodes 0", "--eval-episodes"),
    ],
)
def test_a_script_refuses_bad_input_in_one_line_and_writes_nothing(flags, cause, run_script):
    rl.extract("dqn", plain=True)
    with pytest.raises(SystemExit, match=cause):
        run_script(f"dqn.py {flags} --out run")
    assert not Path("run").exists()


def test_each_of_dqns_switches_changes_what_it_learns(run_script):
    rl.extract("dqn")
    learned = set()
    switches = ["", "--no-double", "--prioritized", "--prioritized --alpha 1", "--replay-size 1"]
    switches += ["--n-step 1", "--gap 0", "--epsilon 0:1,200:0.5"]
    for number, flags in enumerate(switches):
        run_script(
            f"dqn.py --steps 300 --target-every 999 --eval-episodes 1 {flags} --out {number}"
        )
        learned.add(torch.load(f"{number}/model.pt")["1.weight"].sum().item())
    assert len(learned) == len(switches)


@slow
@each("algo, flags", [("dqn", "--prioritized"), ("ppo", "--rollout 16"), ("a3c", "--actors 1")])
def test_a_script_stands_alone_and_scores_whole_atari_games(algo, flags):
    pytest.importorskip("ale_py")
    rl.extract(algo)
    line = (
        f"-I {algo}.py --env BreakoutNoFrameskip-v4 --steps 40 --eval-episodes 1 {flags} --out run"
    )
    told = subprocess.run([sys.executable, *line.split()], capture_output=True, check=True).stderr
    assert b"over 10 fresh episodes" in told
    assert sum(map(torch.numel, torch.load("run/model.pt").values())) == 1_684_128 + 513 * 4


def test_a_script_ignores_a_notebooks_own_flags_and_a3c_says_why_it_cannot_run(monkeypatch):
    rl.extract("a3c")
    monkeypatch.setitem(sys.modules, "ipykernel", object())
    monkeypatch.setattr(sys, "argv", ["ipykernel_launcher.py", "-f", "kernel.json"])
    with pytest.raises(SystemExit, match="%%writefile"):
        exec(Path("a3c.py").read_text("utf-8"), {"__name__": "__main__"})


def test_extract_never_overwrites_coursework_and_says_where_to_read_rbi():
    Path("dqn.py").write_text("my work")
    with pytest.raises(rl.UserError, match="--out"):
        rl.extract("dqn")
    assert Path("dqn.py").read_text() == "my work"
    with pytest.raises(rl.UserError, match='chapter "RBI" of rlgames.py'):
        rl.extract("rbi")


# == Command line ==


def help_for(words, capsys):
    with pytest.raises(SystemExit) as stop:
        rl.main([*words.split(), "--help"])
    assert stop.value.code == 0
    return capsys.readouterr().out


def test_help_is_short_and_with_an_agent_has_its_flags_and_its_real_defaults(capsys):
    short = start("train --help", stdout=subprocess.PIPE).communicate()[0]  # as a program
    assert "a budget in time" in short and "None" not in short
    assert len(short.splitlines()) < 45 and "--minutes" in short and "--gamma" not in short
    lake = " ".join(help_for("train --algo dqn --env FrozenLake-v1", capsys).split())
    assert "earlier (0.97)" in lake and "(0:1,80000:0.1)" in lake
    assert "--clip " not in lake and "--resize" not in lake


@slow
def test_the_main_job_imports_nothing_that_it_does_not_use():
    code = f"import rlgames, sys; rlgames.main({['train', *TINY.split()]}); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "matplotlib" in loaded and not {"pandas", "joblib", "cv2", "torch._dynamo"} & {*loaded}


def test_help_opens_with_ten_flags_and_groups_the_others(capsys):
    _, first, *groups = re.split(r"(?m)^\w.*:$", help_for("train --algo dqn", capsys))
    names = "algo env steps minutes stop-at seed lr seeds out resume".split()
    assert re.findall(r"(?m)^  --([\w-]+)", first) == names
    assert any("--replay-size" in group and "--gamma" not in group for group in groups)


# == The book as a whole ==


def test_the_contents_follow_the_chapters_and_so_do_these_tests():
    names = re.findall(r"(?m)^# == (.*?) =+$", SOURCE)
    contents = " ".join(rl.__doc__.split())
    assert re.search(".*".join(map(re.escape, names)), contents)
    tested = re.findall(r"(?m)^# == (.*) ==$", Path(__file__).read_text("utf-8"))[:-1]
    assert tested == [name for name in names if name in tested]


def test_no_definition_of_the_course_uses_a_name_that_is_defined_below_it():
    above = set(dir(builtins)) | {"__file__"}
    for node in ast.parse(SOURCE.partition(" PART II.")[0]).body:
        scopes = [top := symtable.symtable(ast.unparse(node), "rlgames.py", "exec")]
        above |= {s.get_name() for s in top.get_symbols() if s.is_assigned() or s.is_imported()}
        for scope in scopes:
            scopes += scope.get_children()
            used = {s.get_name() for s in scope.get_symbols() if s.is_global()}
            assert not used - above, f"line {node.lineno}"


@each("text", [README, SOURCE], ids=["README", "module"])
def test_every_command_in_the_readme_and_the_comments_parses(text):
    pattern = r"(?m)rlgames(?:\.py)? ((?:train|eval|watch|plot|extract|calibrate) [^`#;&\n{]*)$"
    lines = re.findall(pattern, re.sub(r"\\\n#?|  # .*", "", text))
    assert len(lines) > 5
    for words in (shlex.split(line) for line in lines if "--help" not in line):
        rl.make_parser(words).parse_args(words)
