"""Every test, in the order of the module's chapters."""

import ast
import builtins
import contextlib
import copy
import csv
import ctypes
import dataclasses
import enum
import functools
import importlib.util
import io
import itertools
import json
import math
import multiprocessing
import os
import pickle
import random
import re
import runpy
import shlex
import shutil
import signal
import subprocess
import symtable
import sys
import time
import tomllib
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import cv2
import gymnasium as gym
import matplotlib
import numpy as np
import psutil
import pytest
import tomlkit
import torch
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFont
from pytest import approx
from scipy.optimize import brentq, linprog
from scipy.stats import chisquare
from torch import nn, tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves, tree_map

import rlgames as rl

HERE = Path(__file__).resolve()
README = (HERE.parent / "README.md").read_text("utf-8")
CPU = torch.device("cpu")
PROGRAM = [sys.executable, rl.__file__]
QUICK = {"steps": 320, "warmup": 64, "hidden": 16, "batch_size": 16}
BOX, TWO = spaces.Box(-1, 1, (3,)), spaces.Discrete(2)
LEVEL = "SuperMarioBros-1-1-v0"
copy_folder = functools.partial(shutil.copytree, copy_function=shutil.copy)  # Wine 8 lacks copy2
slow = pytest.mark.slow
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and limits")
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
windows = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")
IN_CI = sys.platform == "linux" and os.getenv("CI")  # where everything is installed


def extra(name, module):
    """Skips a test where an extra is not installed, but never in CI."""
    lacking = not (IN_CI or importlib.util.find_spec(module))
    return pytest.mark.skipif(lacking, reason=f'needs: pip install ".[{name}]"')


atari, mario = extra("atari", "ale_py"), extra("mario", "gym_super_mario_bros")


@functools.cache
def has_font(name):
    from Xlib.display import Display

    with contextlib.ExitStack() as stack:
        server = Display(rl.virtual_display(stack, 8, 8))
        return bool(stack.enter_context(contextlib.closing(server)).list_fonts(name, 1))


ITALIC = "-adobe-*-*-*-*-*-24-*-*-*-*-*-*-*"  # xjump's default font
PACKAGES = {
    "xvfb": lambda: shutil.which("Xvfb"),
    "xjump": Path("/usr/games/xjump").exists,
    "xfonts-base": lambda: shutil.which("Xvfb") and has_font("10x20"),
    "xfonts-75dpi": lambda: shutil.which("Xvfb") and has_font(ITALIC),
}


def needs(*packages):
    """Skips a test where one of these Debian packages is missing, but never in CI."""
    if sys.platform != "linux":
        return linux
    missing = " ".join(name for name in packages if not (IN_CI or PACKAGES[name]()))
    return pytest.mark.skipif(bool(missing), reason=f"needs: sudo apt-get install {missing}")


display, desktop = needs("xvfb"), needs("xvfb", "xjump", "xfonts-base")


@pytest.fixture(autouse=True)
def sandbox(tmp_path, monkeypatch):
    """Each test is seeded, works in an empty folder, and reaches no screen and no server."""
    monkeypatch.chdir(tmp_path)
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "XDG_SESSION_TYPE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setattr(rl.AtariKind, "quick_look", (1, 0))  # one episode shows that it works
    torch.manual_seed(0)
    torch.set_num_threads(1)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    out = tmp_path_factory.mktemp("finished") / "run"
    return rl.train("dqn", out=out, snapshot_every=100, **QUICK)


@pytest.fixture
def run(finished):
    """A short CartPole run that a test may spoil."""
    return Path(copy_folder(finished, "run"))


def cli(line):
    return rl.main(shlex.split(line))


def mine(name):
    """One of this file's games, as the command line names it."""
    return f"{HERE.as_posix()}:{name}"


XJUMP, CATCH = HERE.parent / ".ci" / "xjump.toml", HERE.parent / ".ci" / "catch.toml"


def profile(source=XJUMP, **changes):
    """A copy of a profile, with these entries changed. None removes one."""
    entries = tomllib.loads(source.read_text()) | changes
    Path("game.toml").write_text(tomlkit.dumps({k: v for k, v in entries.items() if v is not None}))
    return "game.toml"


def learner(algo, env, **given):
    return rl.new_learner(algo, env, None, given, rl.Clock(None))


def resumed(run, env, given):
    return rl.resumed_run(run, env, None, given, rl.Clock(None))


def copies_of(make_game):
    return functools.partial(rl.side_by_side, lambda: rl.make_env(make_game, training=True))


def last(run):
    return torch.load(Path(run, "last.pt"), weights_only=True)


def updates(state):
    return state["optimiser"]["moments"][0][2].item()


def column(run, name):
    with open(Path(run, "metrics.csv")) as file:
        return [float(row[name]) for row in csv.DictReader(file) if row[name]]


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("[!.]*") if path.is_file()}


def refusal(capsys, line):
    """The one line with which a command is turned down."""
    capsys.readouterr()
    assert cli(line) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert message.startswith("rlgames: ")
    return message


def without_progress(stderr):
    """What `eval` said beside its line of progress, which only a slow evaluation shows."""
    return re.sub(rb"\rPlaying [^\r\n]*", b"", stderr).strip()


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@contextlib.contextmanager
def running(line):
    """The real program, in a process group of its own as a terminal would start it."""
    process = subprocess.Popen(
        PROGRAM + shlex.split(line),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    with process:
        try:
            yield process
        finally:
            process.kill()


def has_learned(run):
    """Whether a running job has got as far as its first snapshot."""
    return lambda: any(Path(run).glob("snapshots/*.pt"))


def alive(processes):
    def runs(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    return list(filter(runs, processes))


def python(code, **env):
    """What some code prints in a new process that can import the module."""
    env = os.environ | {"PYTHONPATH": str(Path(rl.__file__).parent)} | env
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, input=b"")
    assert done.returncode == 0, done.stderr.decode(errors="replace")
    return done.stdout.decode()


class SecondDevice(torch.overrides.TorchFunctionMode):
    """While it is on, there is a GPU. Its tensors are really the CPU's, so they have values.
    But it knows their memory, and refuses what a real one refuses, such as a mix of the two.
    """

    MAY_MIX = {"copy_", "data", "grad", "to", "_has_compatible_shallow_copy_type"}

    def __init__(self, name, monkeypatch):
        super().__init__()
        self.device = torch.device(name)
        self.memory = set()
        self.updates = 0  # of weights that are on it
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: name == "mps")
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (1e10, 1e10))
        if name == "cuda":
            monkeypatch.setattr(rl, "pick_device", lambda name, small: torch.device(name))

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
                lambda x: CPU if isinstance(x, str | torch.device) and x in ours else x,
                (args, kwargs),
            )
        result = function(*args, **kwargs)
        if goal and moves:
            result = result.clone()
        for part in filter(torch.is_tensor, tree_leaves(result) if there else ()):
            if part.dtype == torch.float64 and self.device.type == "mps":
                raise TypeError("MPS has no float64")
            self.memory.add(StorageWeakRef(part.untyped_storage()))
        return result


class OneRoom(gym.Env):
    """Action 1 pays 1 and action 0 nothing. The third step ends the episode, as `ending` says."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, ending="truncated", length=3):
        self.ending, self.length = ending, length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.t += 1
        ends = [self.t == self.length and self.ending == e for e in ("terminated", "truncated")]
        return np.ones(1, np.float32), float(action), *ends, {}


class Counter(OneRoom):
    """Shows the time."""

    observation_space = spaces.Box(0, 100, (1,))

    def reset(self, **how):
        return super().reset(**how)[0] * 0, {}

    def step(self, action):
        obs, *rest = super().step(action)
        return obs * self.t, *rest


class Match(gym.Env):
    """One step, which pays 1 for the action that goes with what is shown."""

    def __init__(self, seen, actions):
        self.observation_space, self.action_space = copy.deepcopy(seen), copy.deepcopy(actions)
        self.observation_space.seed(1)
        self.cues = [self.observation_space.sample()]
        while len(self.cues) < 2:
            cue = self.observation_space.sample()
            self.cues += [cue] * (not data_equivalence(cue, self.cues[0]))
        sizes = actions.nvec if actions.shape else actions.n
        self.answers = [actions.start, actions.start + sizes - 1]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.which = self.np_random.integers(2)
        return self.cues[self.which], {}

    def step(self, action):
        assert self.action_space.contains(action)
        right = np.array_equal(action, self.answers[self.which])
        return self.cues[self.which], float(right), True, False, {}


class Untidy(gym.Env):
    """Walk to the end of a corridor. Breaks every rule of good manners that it can."""

    observation_space = spaces.Box(-1e300, 1e300, (2,), np.float64)
    action_space = spaces.Discrete(2, start=-1)

    def __init__(self):
        self.obs = np.zeros(2)

    def reset(self, seed=None):
        self.obs[:] = 5000, np.random.rand()
        return self.obs, {"note": 1}

    def step(self, action):
        self.obs[0] = max(5000, self.obs[0] + (100 if action == -1 else -100))
        info = {"episode": "mine", "note": [1, "two"][np.random.randint(2)]}
        return self.obs, np.array([-1], np.int8), np.bool_(self.obs[0] >= 5400), 0, info


class Recall(gym.Env):
    """Shows one of two cues, then nothing for three steps, then asks which cue it was."""

    observation_space = spaces.Discrete(4)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.t = self.np_random.integers(2), 0
        return self.cue, {}

    def step(self, action):
        self.t += 1
        over = self.t == 5
        return 3 if self.t == 4 else 2, float(over and action == self.cue), over, False, {}


class Spot(gym.Env):
    """One step, which pays 1 for saying whether the spot in a picture is left or right."""

    action_space = spaces.Discrete(2)

    def __init__(self, shape=(24, 32, 3), dtype=np.uint8):
        self.observation_space = spaces.Box(0, 255 if dtype is np.uint8 else 1, shape, dtype)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side, space = self.np_random.integers(2), self.observation_space
        self.obs = space.low.copy()
        picture = self.obs[0] if space.shape[0] == 3 else self.obs
        row, column = self.np_random.integers(len(picture) // 2), self.side * picture.shape[1] // 2
        picture[row : row + 2, column : column + 2] = space.high.max()
        return self.obs, {}

    def step(self, action):
        return self.obs, float(action == self.side), True, False, {}


class Lives(Counter):
    """Pays 5 at every step, and loses one of its two lives at every second."""

    def __init__(self):
        super().__init__("terminated", 4)

    def reset(self, **how):
        return super().reset(**how)[0], {"lives": 2}

    def step(self, action):
        obs, _, *ends, _ = super().step(action)
        return obs, 5.0, *ends, {"lives": 2 - self.t // 2}


class Mixed(OneRoom):
    action_space = spaces.Tuple([TWO, spaces.Box(0, 1)])


class OldStyle(OneRoom):
    def step(self, action):
        return np.ones(1), 0.0, False, {}


class WrongShape(OneRoom):
    observation_space = spaces.Box(0, 1, (3,))


class OffTheBoard(Recall):
    observation_space = spaces.Discrete(3)


def breaking(how, after=100):
    """A game that misbehaves once a training copy has been played for a while."""

    class Breaking(OneRoom):
        def __init__(self):
            super().__init__()
            self.played = 0

        def step(self, action):
            obs, reward, *rest = super().step(action)
            self.played += Path("run/last.pt").exists()  # spare the look before training
            return (*how(obs, reward), *rest) if self.played > after else (obs, reward, *rest)

    return Breaking


# == The problem ==


def test_an_episodes_score_is_the_sum_of_its_rewards_up_to_either_kind_of_end():
    for ending in ("terminated", "truncated"):
        assert rl.run_episode(OneRoom(ending, length=4), lambda _: 1) == 4


# == Q-learning ==


class OneSquare(OneRoom):
    observation_space = spaces.Discrete(1)

    def reset(self, *, seed=None, options=None):
        return 0, super().reset(seed=seed)[1]

    def step(self, action):
        return 0, *super().step(action)[1:]


@pytest.fixture
def one_square(ending):
    """The id of a game of one step, whose Q is (0, 1), or with γ = 0.5 and a time-out (1, 2)."""
    gym.register("OneSquare-v0", functools.partial(OneSquare, ending, 1))
    yield "OneSquare-v0"
    del gym.registry["OneSquare-v0"]


def quiet(step, score):
    pass


BOTH_ENDS = pytest.mark.parametrize("ending, q", [("truncated", [1, 2]), ("terminated", [0, 1])])


@BOTH_ENDS
def test_the_table_bootstraps_at_a_time_out_but_not_at_a_death(one_square, q):
    assert rl.q_learning(one_square, 3000, log=quiet, gamma=0.5)[0] == approx(q, abs=0.01)


@slow
def test_the_table_finds_a_policy_that_is_as_good_as_value_iteration_says_is_possible():
    moves = gym.make("FrozenLake-v1").unwrapped.P

    def value(choose):
        v = np.zeros(16)
        for _ in range(1000):
            q = [
                [
                    sum(p * (r + 0.99 * v[s] * (not end)) for p, s, r, end in ways)
                    for ways in moves[here].values()
                ]
                for here in range(16)
            ]
            v = choose(np.array(q))
        return v[0]

    table, best = rl.q_learning(steps=400_000, log=quiet), value(lambda q: q.max(1))
    assert value(lambda q: q[range(16), table.argmax(1)]) == approx(best, abs=0.02)
    assert table[0].max() == approx(best, abs=0.03)


def test_a_table_refuses_states_that_it_cannot_list():
    with pytest.raises(SystemExit, match="Use DQN"):
        rl.q_learning("CartPole-v1")


# == DQN ==


@BOTH_ENDS
@pytest.mark.parametrize("double", [False, pytest.param(True, marks=slow)])
def test_plain_dqn_bootstraps_at_a_time_out_but_not_at_a_death(one_square, q, double):
    network = rl.plain_dqn(one_square, 700, log=quiet, gamma=0.5, batch_size=16, double=double)
    assert network(torch.ones(1)).tolist() == approx(q, abs=0.02)


# == REINFORCE ==


@pytest.mark.parametrize("ending", ["terminated", "truncated"])
def test_plain_reinforce_makes_the_paid_action_likelier_and_logs_each_episode(one_square):
    logged = []
    network = rl.plain_reinforce(one_square, 400, log=lambda *row: logged.append(row))
    assert network(torch.ones(1)).softmax(0)[1] > 0.95
    assert [step for step, _ in logged] == [*range(1, 401)] and {s for _, s in logged} == {0, 1}


# == Parallel environments ==


def test_a_step_that_ends_an_episode_gives_its_last_observation_and_the_next_ones_first():
    games = copies_of(Counter)(2)
    games.reset(seed=0)
    steps = [rl.take(games, tensor([1, 0])) for _ in range(4)]
    assert [step.outcome[0, 0] for step in steps] == [1, 2, 3, 1]
    assert [step.obs[0, 0] for step in steps] == [1, 2, 0, 1]
    assert [step.scores for step in steps] == [[], [], [3, 0], []]
    assert steps[2].ended.all() and not steps[2].terminated.any()


# == Returns and networks ==


def test_returns_have_their_worked_values():
    returns = rl.discounted_returns(tensor([1.0, 2, 3]), tensor([0.5] * 3), tensor(0.0))
    assert returns.tolist() == [2.75, 3.5, 3]


def test_nothing_leaks_back_across_a_true_end():
    discounts = tensor([[0.5, 0.5], [0, 0.5], [0.5, 0.5]])
    returns = rl.discounted_returns(torch.ones(3, 2), discounts, tensor([8.0, 8]))
    assert returns.T.tolist() == [[1.5, 1, 5], [2.75, 3.5, 5]]


# == Scaling inputs ==


def test_a_scripts_encoder_gets_inputs_of_about_one_whatever_their_unit():
    rescale = rl.scaled_encoder(
        gym.wrappers.TransformObservation(Counter(), lambda x: x / 1000, None), 4
    )[0]
    inputs = rescale(tensor([[0.001], [0.002], [0.003], [5.002]])).ravel().tolist()
    unit = 2 * np.std([1, 2, 3])
    assert inputs == approx([-1 / unit, 0, 1 / unit, 4 + math.log(5000 / unit - 3)], abs=1e-3)


def test_a_rescale_is_linear_unless_it_is_asked_to_soft_clip():
    assert rl.Rescale([1])(tensor([[5000.0]])).item() == 5000


class LateGold(gym.Env):
    """Repeat the cue. A slip in the first 12 steps ends the game, and after them `gold` leaps."""

    observation_space, action_space = spaces.Box(0, 1e4, (2,)), TWO

    def __init__(self, gold, jitter):
        self.gold, self.jitter = gold, jitter

    def look(self):
        self.cue = self.np_random.integers(2)
        return [self.cue, self.gold * (self.t >= 12) + self.jitter * self.np_random.random()]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.look(), {}

    def step(self, action):
        right = action == self.cue
        self.t += 1
        return self.look(), float(right), self.t == 50 or (self.t <= 12 and not right), False, {}


@slow
@pytest.mark.parametrize("gold, jitter", [(5000, 0), (1, 1e-4)])
def test_an_input_that_random_play_did_not_reveal_does_not_drown_the_others(gold, jitter):
    run = rl.train("dqn", lambda: LateGold(gold, jitter), stop_at=49, steps=20_000)
    assert column(run, "eval_score")[-1] >= 49


# == Action masks ==


class Cards(gym.Env):
    """Take two of four cards, which pay their number. One that is gone, or card 3, is an error."""

    action_space = spaces.Discrete(4)

    def __init__(self, way="info"):
        self.way = way
        self.observation_space = spaces.Box(0, 2, (1,))
        if way == "obs":
            self.observation_space = spaces.Dict(
                turn=self.observation_space, action_mask=spaces.MultiBinary(4)
            )
        if way == "method":
            self.action_masks = lambda: [bool(flag) for flag in self.left]

    def show(self):
        obs = np.float32([self.t])
        if self.way == "obs":
            obs = {"turn": obs, "action_mask": self.left}
        return obs, {"action_mask": self.left} if self.way == "info" else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.left = 0, np.int8([1, 1, 1, 0])
        return self.show()

    def step(self, action):
        assert self.left[action], "an illegal move"
        self.t += 1
        self.left[action] = 0
        self.left *= self.t < 2  # the last state has no legal action
        obs, info = self.show()
        return obs, float(action), self.t == 2, False, info


def test_the_max_in_a_target_leaves_out_the_illegal_actions_and_a_last_state_is_worth_nothing():
    network = rl.QNetwork(rl.DQNConfig(dueling=False), nn.Identity(), 3, 3)
    network.head.weight.data.zero_()
    network.head.bias.data = tensor([1.0, 5, 3])
    network.mask.places = rl.mask_places([3], has_heads=False)
    obs, later = torch.ones(2, 3), tensor([[1.0, 0, 1], [0, 0, 0]])
    zeros = torch.zeros(1, 2)
    batch = rl.Batch(None, obs, zeros[0].long(), zeros, tensor([[1.0, 0]]), later, torch.ones(2))
    for double in (False, True):
        assert rl.dqn_loss(network, network, batch, double)[1].tolist() == [3 - 1, 0 - 1]


def test_masks_of_several_parts_rule_out_choices_for_heads_and_combinations_for_q_values():
    obs = tensor([[9.0, 1, 0, 1, 0, 1]])  # an input, then the flags for sizes 3 and 2
    heads = rl.Heads(1, [3, 2])
    heads.mask.places = rl.mask_places([3, 2], has_heads=True)
    legal = heads(torch.zeros(1, 1), obs).base_dist.probs[0] > 0
    assert legal.tolist() == [[True, False, True], [False, True, False]]
    mask = rl.Mask()
    mask.places = rl.mask_places([3, 2], has_heads=False)
    assert mask(torch.zeros(1, 6), obs)[0].eq(0).nonzero().ravel().tolist() == [1, 5]


def test_rbi_smooths_and_reroutes_over_the_legal_actions_only():
    legal = tensor([[True, False, True]])
    assert rl.smooth(tensor([[1.0, 0, 0]]), 0.2, legal)[0].tolist() == approx([0.8, 0, 0.2])
    assert rl.smooth(tensor([[1.0, 0]]), 0.2, tensor([[True, False]]))[0].tolist() == [1, 0]
    q, log_beta = tensor([[1, rl.ILLEGAL, 3]]), tensor([[0.5, 0, 0.5]]).log()
    assert rl.improve(rl.RBIConfig(), q, log_beta)[0].tolist() == approx([0.045, 0, 0.955])


@slow
@pytest.mark.parametrize(
    "algo, way, more",
    [
        ("dqn", "info", {}),
        ("dqn", "obs", {"stack": 2, "prioritized": True}),
        ("reinforce", "method", {}),
        ("ppo", "info", {}),
        ("a3c", "obs", {"lstm": True}),
        ("rbi", "info", {}),
        ("rbi", "method", {"lstm": True}),
    ],
)
def test_no_agent_ever_makes_an_illegal_move_and_each_finds_the_best_legal_ones(algo, way, more):
    game = functools.partial(Cards, way)
    run = rl.train(algo, game, stop_at=2.9, eval_every=1000, steps=30_000, **more)
    policy, env = rl.stored_policy(run), rl.make_env(game, run=run)
    assert sum(episode.score for episode in rl.evaluate(policy, [env], 20)) >= 56


# == Continuous actions ==


class Aim(gym.Env):
    """One step, which pays the more the nearer the action is to a target. It checks the action."""

    observation_space = spaces.Box(0, 1, (1,))

    def __init__(self, actions=None, target=17.0):
        self.action_space = actions or spaces.Box(10, 20, (1,))
        self.target, self.got = np.array(target), []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.ones(1, np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action) and action.dtype == self.action_space.dtype
        self.got = [action]
        return np.ones(1, np.float32), -np.abs(action - self.target).sum(), True, False, {}


def test_a_draw_beyond_the_bounds_reaches_the_game_clipped_and_keeps_its_own_log_probability():
    head, game = rl.Gaussian(1, 1), Aim(spaces.Box(-1, 1, (1,)))
    nn.init.zeros_(head.layer.bias)
    assert head(torch.zeros(1, 1)).log_prob(tensor([[2.0]])).item() == approx(-2.919, abs=1e-3)
    rl.taking_draws(game).step(np.array([2.0], np.float32))
    assert game.got == [1]


def test_a_draw_is_scaled_only_where_both_bounds_are_finite():
    low, high = np.float32([[10, -np.inf, 0, 3, 50], [20, np.inf, np.inf, 3, np.inf]])
    scaled = rl.to_bounds(spaces.Box(low, high))
    assert scaled(np.array([0.4, 7, 7, 7, 7])).tolist() == approx([17, 7, 7, 3, 57])
    assert scaled(np.full(5, -7.0)).tolist() == [10, -7, 0, 3, 50]


@pytest.mark.parametrize(
    "actions, action",
    [
        (spaces.Box(-np.inf, np.inf, (1,), np.int32), 1),
        (spaces.Box(-100, 100, (1,), np.int8), 75),
        (spaces.Box(-40_000, 40_000, (1,), np.float16), 30_000),
        (spaces.Box(np.finfo("d").min, np.finfo("d").max, (1,), np.float64), 0.75),
    ],
)
def test_a_draw_reaches_the_game_in_its_own_type_with_no_overflow(actions, action):
    game = rl.taking_draws(rl.make_env(functools.partial(Aim, actions)))
    game.reset()
    game.step(np.float32([0.75]))
    assert game.unwrapped.got == [action]


@pytest.mark.parametrize(
    "algo, actions, target",
    [
        ("ppo", spaces.Box(10, 20, (1,)), 17),
        ("ppo", spaces.Box(0, 0.1, (), np.float64), 0.1),
        ("ppo", spaces.Box(-5, 5, (2, 2), int), [[-5, 0], [2, 3]]),
        ("ppo", spaces.Box(-np.inf, np.inf, (2,)), [-2, 3]),
        ("ppo", spaces.Box(np.finfo("f").min, np.finfo("f").max, (1,)), 2),
        ("reinforce", spaces.Box(10, 20, (1,)), 17),
        ("a3c", spaces.Box(10, 20, (1,)), 17),
    ],
)
@slow
def test_the_best_number_is_found_for_any_bounds_shape_and_type(algo, actions, target):
    game = functools.partial(Aim, actions, target)
    # While σ is wide, the best μ lies off the target, towards the nearer bound. So σ must shrink.
    more = {"ppo": {"rollout": 8}, "a3c": {"rollout": 2}}.get(algo, {})
    run = rl.train(algo, game, eval_every=500, steps=12_000, lr=1e-2, **more)
    policy, raw, env = rl.load(run), game(), rl.make_env(game)
    obs = env.reset()[0]
    env.step(action := policy(obs))
    assert action.shape == actions.shape and np.array_equal(action, policy(obs))  # the mean
    near = min(0.3, np.max(raw.action_space.high.astype(float) - raw.action_space.low) / 20)
    assert env.unwrapped.got[0] == approx(np.broadcast_to(target, actions.shape), abs=near)


def test_a_run_keeps_its_bounds_as_plain_json_and_resumes_only_on_the_same():
    game = functools.partial(Aim, spaces.Box(np.float32([0.1, 0]), np.float32([0.7, np.inf])))
    run = rl.train("ppo", game, steps=64, copies=2, rollout=16)
    assert "Infinity" not in (run / "config.json").read_text()
    assert rl.stored_policy(run).box == game().action_space
    assert last(rl.train(resume=run, env=game, steps=128))["state"]["steps"] == 128
    with pytest.raises(rl.UserError, match="needs a game with"):
        rl.train(resume=run, env=functools.partial(Aim, spaces.Box(0, 1, (2,))), steps=256)


@pytest.mark.parametrize("algo", ["dqn", "rbi"])
def test_an_agent_with_q_values_refuses_a_box_and_names_ppo(algo, capsys):
    assert "--algo ppo" in refusal(capsys, f"train --algo {algo} --env Pendulum-v1")
    assert not Path("runs").exists()


# == Action heads ==


def policy_of(*logits):
    """π with these logits for each head at every step, and the weights that they come from."""
    heads = rl.Heads(1, [len(head) for head in logits])
    heads.layer.weight.data.zero_()
    heads.layer.bias.data = nn.utils.rnn.pad_sequence(list(map(tensor, logits)), True).flatten()
    return heads


def test_the_heads_logs_and_entropies_add_up_and_no_missing_choice_is_drawn():
    pi = policy_of([0.0, 0, math.log(2)], [0.0, math.log(3)])(torch.ones(4000, 1))
    assert pi.log_prob(tensor([2, 0]))[0].item() == approx(math.log(1 / 2 * 1 / 4))
    entropy = -sum(p * math.log(p) for p in (1 / 4, 1 / 4, 1 / 2, 1 / 4, 3 / 4))
    assert pi.entropy()[0].item() == approx(entropy)
    assert (pi.sample()[:, 1].bincount() / 4000).tolist() == approx([0.25, 0.75], abs=0.03)


def weights_of_steps(rewards, **changes):
    """The number by which the loss multiplies each step's log π."""
    ended = tensor([t == len(episode) for episode in rewards for t in range(1, len(episode) + 1)])
    rewards, count = tensor(sum(rewards, [])), len(ended)
    logits = torch.zeros(count, 1, 2, requires_grad=True)
    pi = torch.distributions.Independent(torch.distributions.Categorical(logits=logits), 1)
    config = rl.ReinforceConfig(gamma=0.5, **changes)
    rl.reinforce_loss(config, pi, torch.zeros(count, 1, dtype=int), rewards, ended).backward()
    return (-2 * count * logits.grad[:, 0, 0]).tolist()  # d log π / d logit is 1/2


def test_each_step_is_weighted_by_its_own_episodes_return():
    assert weights_of_steps([[1.0, 2, 3], [8.0]], normalise=False) == approx([2.75, 3.5, 3, 8])


def test_normalising_keeps_the_signal_of_one_step_episodes_and_makes_no_nan():
    assert weights_of_steps([[5.0], [6.0], [7.0]]) == approx([-1, 0, 1], abs=1e-6)
    assert weights_of_steps([[5.0], [5.0]]) == [0, 0]


def test_the_entropy_bonus_lowers_the_loss_by_its_share_of_the_entropy():
    pi, config = policy_of([0.0, 0])(torch.ones(2, 1)), rl.ReinforceConfig(entropy=0.1)
    loss = rl.reinforce_loss(config, pi, tensor([[0], [1]]), torch.zeros(2), tensor([False, True]))
    assert loss.item() == approx(-0.1 * math.log(2))


def test_reinforce_learns_a_one_step_game_from_one_copy():
    game = functools.partial(OneRoom, "terminated", 1)
    assert column(rl.train("reinforce", game, copies=1, steps=300), "eval_score")[-1] > 0.9


@settings(deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.lists(st.floats(-9, 9, width=32), min_size=1, max_size=40), min_size=1, max_size=5)
)
def test_the_returns_of_all_episodes_at_once_are_those_of_a_naive_loop(episodes):
    naive = [sum(0.9**k * r for k, r in enumerate(e[t:])) for e in episodes for t in range(len(e))]
    discounts = tensor([0.9 * (t < len(e) - 1) for e in episodes for t in range(len(e))])
    assert rl.episode_returns(tensor(sum(episodes, [])), discounts).tolist() == approx(
        naive, abs=1e-3
    )


@pytest.mark.parametrize("together", [rl.side_by_side, rl.Threaded])
@pytest.mark.parametrize("copies", [1, 3, 7])
def test_reinforce_learns_only_from_whole_episodes_that_its_present_weights_played(
    copies, together, monkeypatch
):
    played, batches, loss = [], [], rl.reinforce_loss

    class Uneven(OneRoom):
        """Pays the count of updates so far."""

        def reset(self, **how):
            result = super().reset(**how)
            self.length = self.np_random.integers(1, 9)
            return result

        def step(self, action):
            played.append(action)
            obs, _, *rest = super().step(action)
            return obs, len(batches), *rest

    monkeypatch.setattr(rl, "reinforce_loss", lambda *a: batches.append(a[-2:]) or loss(*a))
    network = nn.Sequential(rl.Heads(1, [2]))
    state = rl.State(network, rl.Adam(network.parameters(), 0.1))
    games = functools.partial(together, lambda: rl.make_env(Uneven, training=True))
    reports = rl.reinforce(rl.ReinforceConfig(copies=copies, batch_episodes=5), state, games)
    while len(batches) < 6:
        next(reports)
    for update, (rewards, ended) in enumerate(batches):
        assert set(rewards.tolist()) == {update} and ended.sum() == 5
    assert state.steps == len(played) == sum(len(rewards) for rewards, _ in batches)


# == N-step replay ==


@settings(deadline=None, derandomize=True, database=None, max_examples=150)
@given(copies=st.integers(1, 3), spare=st.integers(0, 20), n=st.integers(1, 6), data=st.data())
def test_the_replay_agrees_with_plain_lists_of_episodes(copies, spare, n, data):
    """Observations are numbered in the order of arrival, so each one names its place."""
    size, gamma, arrived = 4 * copies + spare, 0.5, []

    def show(count):
        arrived.extend(range(len(arrived), len(arrived) + count))
        return np.array(arrived[len(arrived) - count :], np.float32).reshape(count, 1)

    replay, after = rl.Replay(size, spaces.Box(0, np.inf, (1,))), {}
    obs = show(copies)
    rows = replay.begin(obs)
    moment = st.lists(st.sampled_from("....TX"), min_size=copies, max_size=copies)
    for events in data.draw(st.lists(moment, min_size=1, max_size=40)):
        terminated, ended = np.array(events) == "X", np.array(events) != "."
        actions, rewards = torch.randint(9, (copies,)), torch.rand(copies).numpy()
        outcome = show(copies)
        for i in range(copies):
            after[obs[i, 0]] = actions[i], rewards[i], terminated[i], outcome[i, 0]
        obs = outcome.copy()
        obs[ended] = show(ended.sum())
        step = rl.Step(rewards, outcome, terminated, ended, obs, [])
        rows = replay.add(rows, actions, step, gamma)

    batch = replay.sample(1000, n, CPU)
    assert set(batch.obs[:, 0].tolist()) == set(arrived[-size:]) & set(after)
    targets = rl.discounted_returns(batch.rewards, batch.discounts, batch.later_obs[:, 0])[0]
    for here, action, target in list(zip(batch.obs[:, 0].tolist(), batch.actions, targets))[:60]:
        assert action == after[here][0]
        total, weight = 0, 1
        for _ in range(n):
            if here in after:
                _, reward, over, here = after[here]
                total, weight = total + weight * reward, 0 if over else weight * gamma
        assert float(target) == approx(total + weight * here, rel=1e-5)


# == Double DQN ==


def one_row(reward=1.0, discount=0.9, weight=1.0):
    parts = [[0.0]], [0], [[reward]], [[discount]], [[1.0]], [weight]
    return rl.Batch(np.zeros(1), *map(tensor, parts))


def table(*later_q):
    """A network whose Q is 0 at observation 0, and `later_q` at observation 1."""
    network = nn.Linear(1, len(later_q), bias=False)
    network.weight.data = tensor(later_q).unsqueeze(1)
    return network


@pytest.mark.parametrize("double, target", [(True, 2.8), (False, 10)])
def test_the_double_and_the_plain_target_have_their_worked_values(double, target):
    loss, errors = rl.dqn_loss(table(1.0, 5.0), table(10.0, 2.0), one_row(), double)
    assert errors.item() == approx(target)
    assert loss.item() == approx(target - 0.5)  # Huber's straight part


def test_a_small_error_is_squared_and_weighted():
    loss, _ = rl.dqn_loss(table(1.0), table(1.0), one_row(0.5, 0.0, weight=3.0), True)
    assert loss.item() == approx(3 * 0.5 * 0.5**2)


def test_no_gradient_flows_through_the_target():
    network = table(1.0, 5.0)
    rl.dqn_loss(network, network, one_row(), True)[0].backward()
    assert not network.weight.grad.any()  # only the later observation touches these weights


def test_dueling_is_the_value_plus_the_centred_advantages():
    network = rl.QNetwork(rl.DQNConfig(dueling=True), nn.Identity(), 1, 2)
    network.head = table(10.0, 1.0, 5.0)
    assert network(torch.ones(1, 1)).tolist() == [[8, 12]]


# == Schedules ==


def test_both_epsilon_schedules_pass_through_their_points():
    lines = rl.DQNConfig(epsilon=((0, 1.0), (100, 0.5), (300, 0.1)))
    assert [rl.exploration(lines, t) for t in (0, 50, 200, 999)] == approx([1, 0.75, 0.3, 0.1])
    curve = rl.DQNConfig(epsilon=((0, 1.0), (1, 0.01)), epsilon_decay=100_000)
    assert rl.exploration(curve, 100_000) == approx(0.01 + 0.99 / math.e)


def test_the_learning_rate_holds_then_falls_to_a_floor_unless_that_is_switched_off():
    falling, steady = rl.DQNConfig(lr=1, lr_decay=100), rl.DQNConfig(lr=1, lr_decay=0)
    assert [rl.learning_rate(falling, t) for t in (1, 100, 400, 10**6)] == [1, 1, 0.25, 0.05]
    assert rl.learning_rate(steady, 10**6) == 1


@pytest.mark.parametrize(
    "first, decay, later", [(5, 10, [5, 4, 3, 3]), (5, 0, [5] * 4), (1, 10, [1] * 4)]
)
def test_n_falls_to_three_but_never_rises_to_it(first, decay, later):
    config = rl.DQNConfig(n_step=first, n_step_decay=decay)
    assert [rl.lookahead(config, t) for t in (9, 10, 20, 999)] == later


def test_a_soft_target_closes_its_share_of_the_gap():
    target = [tensor([0.0, 10])]
    rl.soft_update(target, [tensor([4.0, 2])], 0.25)
    assert target[0].tolist() == [1, 8]


# == The DQN loop ==


def run_dqn(make_game, steps, **changes):
    config = rl.HistogramConfig(
        **{"warmup": 0, "lr_decay": 400, "hidden": 16, "batch_size": 32} | changes
    )
    network = rl.dqn_network(config, rl.small_encoder((1,), config.hidden), config.hidden, 2)
    optimiser = rl.Adam(network.parameters(), config.lr)
    replay = rl.Replay(config.replay_size, make_game().observation_space)
    state = rl.DQNState(network, copy.deepcopy(network), optimiser, replay)
    for _ in rl.dqn(config, state, copies_of(make_game)):
        assert torch.is_grad_enabled()
        if state.steps >= steps:
            return state


@pytest.mark.parametrize("switches", [{}, {"double": False, "dueling": False, "target_every": 50}])
@pytest.mark.parametrize("ending, q", [("truncated", [1, 2]), ("terminated", [0, 1])])
def test_a_time_out_bootstraps_but_a_death_does_not(ending, q, switches):
    game = functools.partial(OneRoom, ending, length=1)
    state = run_dqn(game, 2000, gamma=0.5, lr=3e-3, copies=4, update_every=4, **switches)
    assert state.network(torch.ones(1, 1))[0].tolist() == approx(q, abs=0.05)


def test_a_gap_of_a_half_doubles_the_best_actions_lead_and_keeps_its_value():
    game = functools.partial(OneRoom, "terminated", length=1)
    state = run_dqn(game, 2000, gap=0.5, lr=3e-3, copies=4, update_every=4)
    assert state.network(torch.ones(1, 1))[0].tolist() == approx([-1, 1], abs=0.05)


def test_q_learns_the_greedy_policys_values_from_random_play():
    game = functools.partial(Counter, "terminated")
    state = run_dqn(game, 4000, gamma=0.5, n_step=1, epsilon=((0, 1.0),), copies=4, update_every=4)
    q = state.network(tensor([[0.0], [1], [2]]))
    assert q.flatten().tolist() == approx([0.75, 1.75, 0.5, 1.5, 0, 1], abs=0.07)


@pytest.mark.parametrize("copies", [1, 3, 24])
def test_intervals_count_decisions_whatever_the_copies(copies):
    state = run_dqn(OneRoom, 120 + copies, copies=copies, warmup=20, update_every=5)
    assert updates({"optimiser": state.optimiser.state_dict()}) == (120 - 20) / 5


@pytest.mark.parametrize("steps, equal", [(64 + 8, True), (80, False)])
def test_a_hard_target_is_copied_only_at_its_interval(steps, equal):
    state = run_dqn(OneRoom, steps, target_every=32)
    assert torch.equal(state.target.head.weight, state.network.head.weight) == equal


@pytest.mark.parametrize("bins", [0, 11])
def test_the_dqn_loss_and_its_batch_stay_on_the_device(bins):
    state, meta = run_dqn(OneRoom, 32, bins=bins), torch.device("meta")
    batch = state.replay.sample(4, 3, meta)
    loss, errors = rl.dqn_loss(state.network.to(meta), state.target.to(meta), batch, True)
    loss.backward()
    assert {loss.device, errors.device, *(part.device for part in batch[1:])} == {meta}


# == Prioritized replay ==


def quiet_step(obs, ended=None):
    ended = np.zeros(len(obs), bool) if ended is None else ended
    return rl.Step(np.zeros(len(obs)), obs, ended, ended, obs, [])


def prioritized(errors, size, **settings):
    """A replay in which row i has had errors[i], and as many rows await their action."""
    replay = rl.PrioritizedReplay(size, BOX, rl.PriorityConfig(**settings))
    obs = np.zeros((len(errors), 3))
    rows = replay.begin(obs)
    replay.add(rows, torch.zeros(len(obs)), quiet_step(obs), 1)
    replay.learned(rows, tensor(errors))
    return replay


@pytest.mark.parametrize("alpha", [0, 0.6, 1])
@pytest.mark.parametrize("rows, size", [(5, 10), (1100, 3000)])
def test_rows_are_drawn_in_proportion_to_their_errors_to_the_alpha(alpha, rows, size):
    errors = np.random.default_rng(0).uniform(1, 9, rows) * (-1) ** np.arange(rows)
    saved = prioritized(errors, size, alpha=alpha).state_dict()
    replay = rl.PrioritizedReplay(size, BOX, rl.PriorityConfig())
    replay.load_state_dict(saved)
    counts, chances = np.bincount(replay.sample(50_000, 1, CPU).rows), abs(errors) ** alpha
    assert len(counts) == rows  # no empty row is drawn, even where 0**0 is 1
    assert chisquare(counts, 50_000 * chances / chances.sum()).pvalue > 0.001


@pytest.mark.parametrize("beta_steps, beta", [(0, 0.4), (8, 0.7), (2, 1)])
def test_weights_undo_the_bias_by_a_beta_that_rises_to_one(beta_steps, beta):
    batch = prioritized([1.0, 4], 8, alpha=1, beta_steps=beta_steps).sample(99, 1, CPU)
    weights = dict(zip(batch.rows, batch.weights.tolist()))
    assert weights == approx({0: 1, 1: 4**-beta}, rel=0.01)


def test_a_new_step_gets_the_highest_priority_so_far_and_an_overwritten_one_none():
    replay = prioritized([9.0, 1], 5, alpha=1)
    replay.learned(np.array([0]), tensor([0.0]))
    replay.add(np.array([2, 3]), torch.zeros(2), quiet_step(np.zeros((2, 3))), 1)
    assert replay.priority == approx([0, 1, 9, 9, 0], abs=0.01) and replay.priority[0] == 0


# == Value histograms ==


def test_a_targets_histogram_has_the_target_as_its_mean_on_the_real_grid():
    centres = rl.HistogramNetwork(rl.HistogramConfig(bins=51), nn.Identity(), 1, 2).centres
    targets = tensor([-30, -7, 0, 0.01, 0.1, 1, 29.9])
    histograms = rl.smeared(targets, centres)
    assert (histograms @ centres).tolist() == approx(targets.tolist(), abs=1e-5)
    assert histograms.sum(1).tolist() == approx([1] * 7) and (histograms[3] > 0.01).sum() >= 3


def test_the_bins_reach_as_far_as_the_discount_allows_unless_a_limit_is_given():
    assert learner("dqn", "CartPole-v1", bins=51).config["value_limit"] == approx(200)
    assert learner("dqn", "CartPole-v1", bins=51, value_limit=7).config["value_limit"] == 7


def test_a_target_beyond_the_bins_goes_to_the_last_ones():
    low, high = rl.smeared(tensor([-1e9, 1e9]), torch.linspace(-1, 1, 11))
    assert low[0] > 0.6 and high[-1] > 0.6 and high.sum().item() == approx(1)


def test_q_starts_at_0_and_is_the_mean_of_a_dueling_histogram():
    network = rl.HistogramNetwork(rl.HistogramConfig(bins=3, value_limit=8), nn.Identity(), 1, 2)
    assert network(torch.ones(1, 1))[0].tolist() == approx([0, 0], abs=1e-6)
    value, first, second = [1.0, 1, 2], [1, 1, 4], [1, 1, 1]
    network.head.bias.data = tensor(value + first + second).log()
    # The odds of −8, 0 and 8 are 1:1:4 for the first action, and 1:1:1 for the second.
    assert network(torch.ones(1, 1))[0].tolist() == approx([4, 0], abs=1e-5)


@pytest.mark.parametrize(
    "ending, gap, q",
    [("truncated", 0, [1, 2]), ("terminated", 0, [0, 1]), ("terminated", 0.5, [-1, 1])],
)
def test_histograms_learn_the_true_values(ending, gap, q):
    game = functools.partial(OneRoom, ending, length=1)
    how = {"gamma": 0.5, "lr": 0.03, "copies": 4, "update_every": 4}
    state = run_dqn(game, 2000, bins=51, value_limit=5, gap=gap, **how)
    assert state.network.head.out_features == 3 * 51
    assert state.network(torch.ones(1, 1))[0].tolist() == approx(q, abs=0.06)


def test_histograms_learn_the_mean_of_a_reward_that_is_luck():
    config = rl.HistogramConfig(bins=51, dueling=False)
    network = rl.HistogramNetwork(config, nn.Identity(), 1, 1)
    optimiser = rl.Adam(network.parameters(), 0.3)
    for _ in range(300):  # a reward of 8 comes a quarter of the time
        rows = one_row(8.0, 0.0, weight=0.25), one_row(0.0, 0.0, weight=0.75)
        rl.gradient_step(
            optimiser, sum(rl.dqn_loss(network, network, r, True)[0] for r in rows), 0.3
        )
    assert network(torch.zeros(1, 1)).item() == approx(2, abs=0.05)


# == A critic ==


def test_gae_is_the_td_error_at_lambda_zero_and_the_return_minus_the_value_at_one():
    rewards, values = tensor([[1.0], [2], [3]]), tensor([[1.0], [4], [2]])
    discounts, later = tensor([[0.5], [0], [0.5]]), tensor([[10.0]])

    def advantages(lam):
        return rl.gae(rewards, discounts, values, later, lam).flatten().tolist()

    assert advantages(0) == [1 + 2 - 1, 2 - 4, 3 + 5 - 2]
    assert advantages(1) == [2 - 1, 2 - 4, 8 - 2]
    assert advantages(0.5) == [2 + 0.25 * -2, -2, 6]


def test_the_a3c_loss_has_its_three_terms_and_only_the_error_trains_the_critic():
    pi, values = policy_of([0.0, 0])(torch.ones(1, 1)), tensor([7.0], requires_grad=True)
    config = rl.A3CConfig(value_weight=0.25, entropy=0.01)
    loss = rl.a3c_loss(config, pi, values, tensor([[0]]), advantages=tensor([3.0]))
    loss.backward()
    assert loss.item() == approx(3 * math.log(2) + 0.25 * 9 - 0.01 * math.log(2))
    assert values.grad.item() == approx(-0.25 * 2 * 3)


def actor_critic(config, inputs=1):
    return rl.ActorCritic(config, rl.small_encoder((inputs,), config.hidden), config.hidden, [2])


def test_the_memory_carries_over_but_clears_at_a_fresh_episode():
    network, obs = actor_critic(rl.A3CConfig(lstm=True)), torch.randn(4, 1, 1).repeat(1, 2, 1)
    fresh = tensor([[True, True], [False, False], [False, True], [False, False]])
    whole = network(obs, (), fresh)[1]
    carried = network(obs[2:], network(obs[:2], (), fresh[:2])[2], fresh[2:])[1]
    blank = network(obs[2:], (), fresh[2:])[1]
    torch.testing.assert_close(carried, whole[2:])
    torch.testing.assert_close(blank[:, 1], whole[2:, 1])
    assert not torch.allclose(blank[:, 0], whole[2:, 0])


# == PPO ==


def ppo_terms(ratios, advantages, value=0.0, **changes):
    """The loss, its numbers, and its gradient for each log π and each value."""
    log_probs = tensor(ratios).log().requires_grad_()
    zeros = torch.zeros(len(ratios))
    values = torch.full_like(zeros, value, requires_grad=True)
    pi = Mock(log_prob=lambda _: log_probs, entropy=lambda: zeros + 3)
    batch = rl.Rollout(zeros, zeros, zeros, tensor(advantages), zeros)
    loss, stats = rl.ppo_loss(rl.PPOConfig(**{"entropy": 0} | changes), pi, values, batch)
    loss.backward()
    return loss.item(), {k: v.item() for k, v in stats.items()}, log_probs.grad, values.grad


@pytest.mark.parametrize(
    "ratio, advantage, objective, slope",
    [(1.5, 2, 2.4, 0), (1.5, -2, -3, -3), (0.5, -2, -1.6, 0), (0.5, 2, 1, 1), (1.1, 2, 2.2, 2.2)],
)
def test_the_clip_ends_the_gain_only_on_the_side_that_the_advantage_asks_for(
    ratio, advantage, objective, slope
):
    loss, _, gradient, _ = ppo_terms([ratio], [advantage], clip=0.2)
    assert (-loss, -gradient.item()) == approx((objective, slope))


def test_the_ppo_loss_has_its_three_terms_and_reports_the_kl_and_the_clipped_share():
    loss, stats, _, gradient = ppo_terms([1.0, 2.0], [1, 1], 4.0, value_weight=0.5, entropy=0.1)
    assert loss == approx(-1.1 + 0.5 * 16 - 0.1 * 3) and gradient.tolist() == [2, 2]
    expected = {"policy_loss": -1.1, "value_loss": 16, "entropy": 3, "clipped_share": 0.5}
    assert stats == approx(expected | {"loss": loss, "kl": (1 - math.log(2)) / 2})


def ppo_state(config, sizes=(2,)):
    encoder = rl.small_encoder((1,), config.hidden)
    network = rl.PPONetwork(config, encoder, config.hidden, list(sizes))
    return rl.State(network, rl.Adam(network.parameters(), config.lr))


@pytest.mark.parametrize("ending, value", [("truncated", 2), ("terminated", 1)])
def test_ppo_bootstraps_at_a_time_out_but_not_at_a_death(ending, value):
    config = rl.PPOConfig(gamma=0.5, rollout=4, copies=4, epochs=4, entropy=0)
    state, games = ppo_state(config), copies_of(functools.partial(OneRoom, ending, 1))
    for _ in itertools.islice(rl.ppo(config, state, games), 300):
        assert torch.is_grad_enabled()
    assert state.network(torch.ones(1, 1))[1].item() == approx(value, abs=0.15)


def test_a_time_out_is_worth_its_last_observation_and_not_the_next_episodes_first():
    ended, terminated = np.array([[False, True, True], [False, False, True]])
    step = rl.Step(np.ones(3, np.float32), np.full(3, 10.0), terminated, ended, np.zeros(3), [])
    rl.bootstrap_time_outs(step, 0.5, tensor)
    assert step.reward.tolist() == [1, 6, 1]


def test_each_epoch_meets_each_unclipped_draw_once_and_the_first_ratios_are_one(monkeypatch):
    seen, ppo_loss = [], rl.ppo_loss

    def noting(config, pi, values, batch):
        seen.append((batch, pi.log_prob(batch.actions) - batch.old_log_probs))
        return ppo_loss(config, pi, values, batch)

    monkeypatch.setattr(rl, "ppo_loss", noting)
    config = rl.PPOConfig(rollout=5, copies=10, epochs=3, batch_size=20)
    games = functools.partial(
        rl.side_by_side, lambda: rl.taking_draws(rl.make_env(Aim, training=True))
    )
    reports = list(itertools.islice(rl.ppo(config, ppo_state(config, [0]), games), 5))
    assert [bool(stats) for _, stats in reports] == [False] * 4 + [True]
    assert [len(batch.obs) for batch, _ in seen] == [20, 20, 10] * 3
    first, second, _ = torch.cat([batch.actions for batch, _ in seen]).view(3, 50)
    assert sorted(first) == sorted(second) and not first.equal(second)
    assert len(first.unique()) == 50 and first.abs().max() > 1
    assert seen[0][1].abs().max() < 1e-5 < seen[-1][1].abs().max()
    advantages = torch.cat([batch.advantages for batch, _ in seen[:3]])
    assert (advantages.mean().item(), advantages.std().item()) == approx((0, 1), abs=1e-4)


@pytest.mark.parametrize("separate", [True, False])
def test_a_separate_critic_leaves_the_actor_alone_but_gets_the_same_scaled_inputs(separate):
    network = learner("ppo", "CartPole-v1", separate=separate).state.network
    network(torch.ones(1, 4))[1].backward()
    assert all((weight.grad is None) == separate for weight in network.encoder.parameters())
    scales = [v for k, v in network.state_dict().items() if k.endswith("spread")]
    assert len(scales) == 1 + separate and all((scale != 1).all() for scale in scales)


@slow
def test_ppo_draws_its_curves_and_takes_the_classic_settings(monkeypatch):
    classic = "--copies 1 --rollout 2048 --epochs 10 --batch-size 64 --lr 3e-4 --lr-decay 0"
    assert cli(f"train --algo ppo {classic} --steps 2048 --out run") == 0
    assert updates(last("run")["state"]) == 10 * 2048 / 64
    assert all(column("run", name) for name in ("policy_loss", "value_loss"))
    assert 0 < column("run", "kl")[0] < 0.1 and 0 < column("run", "clipped_share")[0] < 1
    assert column("run", "explained_variance")[0] < 0.5  # the critic was new


# == Workers ==


def add_and_tell(total, amount):
    import multiprocessing

    with multiprocessing.get_context("spawn").Manager():  # a process of its own
        total += amount()
    while True:
        yield os.getpid(), torch.get_num_threads(), torch.initial_seed()


@slow
def test_workers_share_tensors_differ_in_seed_may_have_children_and_end_with_us():
    total, seen = torch.zeros(1), set()
    with contextlib.closing(rl.workers(2, add_and_tell, (total,), (lambda: 5,))) as news:
        while len(seen) < 2:
            seen.update(next(news))
        pids, threads, seeds = zip(*seen)
        processes = list(map(psutil.Process, pids))
    assert total in (5, 10) and threads == (1, 1) and seeds[0] != seeds[1]
    assert not alive(processes)


def leave_a_child_on_the_pipe():
    if (child := os.fork()) == 0:
        time.sleep(60)
        os._exit(0)
    while True:
        yield os.getpid(), child


@posix
@slow
def test_a_killed_worker_is_noticed_even_if_its_child_lives_on():
    news = rl.workers(1, leave_a_child_on_the_pipe, (), ())
    [(worker, child)] = next(filter(None, news))
    os.kill(worker, signal.SIGKILL)
    try:
        with pytest.raises(ChildProcessError, match="killed"):
            list(itertools.islice(news, 10))
    finally:
        os.kill(child, signal.SIGKILL)


@slow
def test_a_workers_exception_arrives_with_its_traceback_after_a_save(capsys):
    Path("game.py").write_text(
        f"import runpy\nbreaking = runpy.run_path({str(HERE)!r})['breaking']\n"
        "def stumble(*_):\n    raise KeyError('oops')\nGame = breaking(stumble)"
    )
    assert cli("train --algo a3c --env game.py:Game --actors 1 --out run") == 1
    out, err = capsys.readouterr()
    assert "in stumble" in err and "KeyError: 'oops'" in err and "--resume run" in out
    assert last("run")["state"]["steps"] > 0


@slow
def test_a_nan_in_a_worker_is_told_in_one_line():
    with pytest.raises(rl.UserError, match="^Breaking gave a reward that is NaN[^\n]*$"):
        rl.train("a3c", breaking(lambda obs, _: (obs, np.nan)), actors=1, out="run")


def block_in_c():
    """Waits on a lock that it already holds, keeps the GIL and hears no signal."""
    libc, lock = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
    libc.pthread_mutex_lock(lock)
    libc.pthread_mutex_lock(lock)


class Hanging(OneRoom):
    hang = functools.partial(time.sleep, 1000)

    def step(self, action):
        if Path("run/last.pt").exists():
            Path(f"hung-{os.getpid()}").touch()
            self.hang()
        return super().step(action)


class HangingInC(Hanging):
    hang = staticmethod(block_in_c)


@posix
@pytest.mark.parametrize("game", ["Hanging", pytest.param("HangingInC", marks=linux)])
@slow
def test_no_worker_outlives_a_killed_parent_even_in_a_hung_game(game):
    with running(f"train --algo a3c --out run --env '{mine(game)}'") as process:
        wait_for(lambda: len(list(Path().glob("hung-*"))) == 2)
        family = psutil.Process(process.pid).children(recursive=True)
    assert len(family) >= 2
    wait_for(lambda: not alive(family))


@pytest.mark.parametrize(
    "fault, cause",
    [
        (lambda *_: sys.exit(0), "(?s)in <lambda>.*SystemExit: 0"),
        (lambda *_: os._exit(7), "exited with code 7"),
        pytest.param(lambda *_: ctypes.string_at(0), "Segmentation fault", marks=posix),
        (lambda *_: {}["UserError: not ours"], "KeyError"),
    ],
)
@slow
def test_a_worker_that_ends_is_reported_with_the_true_cause(fault, cause):
    with pytest.raises(ChildProcessError, match=cause) as caught:
        rl.train("a3c", breaking(fault), actors=1, out="run")
    assert "memory" not in str(caught.value) and last("run")["state"]["steps"] > 0


@slow
def test_a_hung_worker_is_an_error_and_not_a_spent_budget(monkeypatch, capsys):
    monkeypatch.setattr(rl.Worker, "GRACE", 1)
    with pytest.raises(ChildProcessError, match="hung"):
        rl.train("a3c", breaking(lambda *_: time.sleep(1000)), actors=1, minutes=0.2, out="run")
    assert "Budget spent" not in capsys.readouterr().out and last("run")["state"]["steps"] > 0


def first_one_hangs():
    yield
    yield
    with contextlib.suppress(FileExistsError):
        os.mkdir("first")
        time.sleep(1000)
    while True:
        yield


@slow
def test_one_hung_worker_is_noticed_while_the_other_works_on(monkeypatch):
    monkeypatch.setattr(rl.Worker, "GRACE", 1)
    with pytest.raises(ChildProcessError, match="hung"):
        news = rl.workers(2, first_one_hangs, (), ())
        wait_for(lambda: next(news) is None)


@slow
def test_a_worker_that_is_still_hung_at_the_end_is_an_error():
    began, news = time.monotonic(), rl.workers(2, first_one_hangs, (), ())
    wait_for(lambda: next(news) is None or Path("first").exists())
    until = time.monotonic() + 1.5 * (time.monotonic() - began) + 4  # longer than its start took
    wait_for(lambda: next(news) is None or time.monotonic() > until)
    with pytest.raises(ChildProcessError, match="hung"):
        news.close()


@posix
@slow
def test_ctrl_c_while_the_workers_start_is_quiet():
    with running("train --algo a3c --out run") as process:
        wait_for(lambda: len(psutil.Process(process.pid).children()) >= 2)
        os.killpg(process.pid, signal.SIGINT)
        _, err = process.communicate(timeout=60)
    assert process.returncode == 130 and "Traceback" not in err


@slow
def test_a_script_needs_no_guard_and_may_register_its_own_game():
    Path("script.py").write_text(
        f"import sys; sys.path.append({str(Path(rl.__file__).parent)!r})\n"
        "import gymnasium, rlgames\n"
        "from gymnasium.envs.classic_control import CartPoleEnv\n"
        "class Mine(CartPoleEnv): pass\n"
        "gymnasium.register('Mine-v0', '__main__:Mine', max_episode_steps=20)\n"
        "rlgames.train('a3c', 'Mine-v0', steps=500, actors=1)\n"
    )
    subprocess.run([sys.executable, "script.py"], check=True)
    (run,) = Path("runs").iterdir()
    assert last(run)["state"]["steps"] >= 500


# == A3C ==


@pytest.mark.parametrize("ending, value", [("truncated", 2), ("terminated", 1)])
def test_the_critic_bootstraps_at_a_time_out_but_not_at_a_death(ending, value):
    config = rl.A3CConfig(gamma=0.5, rollout=4, copies=4, entropy=0)
    shared = actor_critic(config)
    games = copies_of(functools.partial(OneRoom, ending, 1))
    optimiser = rl.Adam(shared.parameters(), config.lr)
    for _ in itertools.islice(rl.a3c_worker(config, optimiser, actor_critic(config), games), 300):
        assert torch.is_grad_enabled()
    learned = shared(torch.ones(1, 1, 1), (), tensor([[True]]))[1]
    assert learned.item() == approx(value, abs=0.15)


@slow
def test_workers_share_adams_moments_also_after_a_resume():
    run, config = rl.train("a3c", OneRoom, steps=2000), rl.A3CConfig()
    first = updates(last(run)["state"])
    state = last(rl.train(resume=run, env=OneRoom, steps=6000))["state"]
    reported = state["steps"] / config.rollout / config.copies
    assert 0 < first < updates(state) == approx(reported, abs=6)  # some were still on their way
    assert all(moment.any() for moment in state["optimiser"]["moments"][-1])


@pytest.mark.parametrize("lstm, low, high", [(True, 0.9, 1), (False, 0.4, 0.6)])
@slow
def test_a_cue_is_recalled_with_the_lstm_and_not_without(lstm, low, high):
    run = rl.train("a3c", Recall, lstm=lstm, stop_at=0.95, steps=100_000 if lstm else 30_000)
    policy, game, scores = rl.load(run), rl.make_env(Recall), []
    for seed in range(400):
        policy.reset()
        scores.append(sum(reward for _, reward in rl.play(game, policy, seed)))
    assert low <= np.mean(scores) <= high


def test_the_policy_gradient_losses_stay_on_the_device():
    config, meta = rl.A3CConfig(lstm=True), torch.device("meta")
    obs, actions = torch.zeros(3, 2, 1, device=meta), torch.zeros(3, 2, 1, dtype=int, device=meta)
    network = actor_critic(config).to(meta)
    pi, values, _ = network(obs, (), torch.zeros(3, 2, dtype=bool, device=meta))
    advantages = rl.gae(obs[..., 0], obs[..., 0], values.detach(), values[:1].detach(), 0.9)
    assert rl.a3c_loss(config, pi, values, actions, advantages).device == meta
    pi, rewards = rl.Heads(1, [2]).to(meta)(obs[:, 0]), obs[:, 0, 0]
    loss = rl.reinforce_loss(rl.ReinforceConfig(), pi, actions[:, 0], rewards, rewards > 0)
    assert loss.device == meta


def test_a3c_refuses_statistics_that_its_workers_cannot_share():
    with pytest.raises(rl.UserError, match="LayerNorm"):
        rl.train("a3c", network=lambda shape: nn.BatchNorm1d(shape[0]))


def test_a3c_says_that_it_stays_on_the_cpu(monkeypatch, capsys):
    monkeypatch.setattr(rl, "pick_device", lambda *_: torch.device("meta"))
    assert learner("a3c", OneRoom).policy.device == CPU
    assert "uses the CPU" in capsys.readouterr().err


def test_a3c_shares_the_weights_before_any_worker_starts(monkeypatch):
    network = actor_critic(config := rl.A3CConfig())
    monkeypatch.setattr(rl, "workers", lambda *_: (reports for reports in [[]]))
    next(rl.a3c(config, rl.State(network, rl.Adam(network.parameters(), 1)), None))
    assert all(weight.is_shared() for weight in network.parameters())


# == RBI ==


def best_by_linear_programming(beta, q, c_min, c_max):
    bounds = [(c_min * b, c_max * b) for b in beta]
    return linprog(-np.array(q), A_eq=[[1] * len(q)], b_eq=[1], bounds=bounds)


@pytest.mark.parametrize(
    "beta, q, bounds, pi",
    [
        ([0.25] * 4, [1, 2, 3, 4], (0.1, 2), [0.025, 0.025, 0.45, 0.5]),
        ([0.7, 0.2, 0.1], [0, 1, 5], (0.5, 1.5), [0.55, 0.3, 0.15]),
        ([0.5, 0.3, 0.2, 0], [1, -1, 2, 10], (0.1, 2), [0.57, 0.03, 0.4, 0]),
    ],
)
def test_max_reroute_gives_the_worked_values(beta, q, bounds, pi):
    assert rl.max_reroute(tensor([beta]), tensor([q]), *bounds)[0].tolist() == approx(pi, abs=1e-6)
    assert best_by_linear_programming(beta, q, *bounds).x == approx(pi)


@pytest.mark.parametrize("c_min, c_max", [(0.1, 2), (0, 1.2), (0.9, 50), (1, 1)])
def test_max_reroute_is_as_good_as_a_linear_programme_with_ties_and_zeros(c_min, c_max):
    counts = torch.randint(3, (60, 5)).double() + torch.eye(5)[torch.randint(5, (60,))]
    beta, q = counts / counts.sum(1, keepdim=True), torch.randint(-1, 3, (60, 5)).double()
    pi = rl.max_reroute(beta, q, c_min, c_max)
    best = [-best_by_linear_programming(b, v, c_min, c_max).fun for b, v in zip(beta, q.tolist())]
    assert (pi * q).sum(1).tolist() == approx(best) and pi.sum(1).tolist() == approx([1] * 60)
    assert (c_min * beta - 1e-12 <= pi).all() and (pi <= c_max * beta + 1e-12).all()


def test_the_policy_smooths_then_reroutes_then_adds_greed():
    # ε′ = 0.3 makes β (0.8, 0.1, 0.1), which is rerouted to (0.6, 0.2, 0.2).
    config = rl.RBIConfig(smoothing=0.2, greedy=0.5)
    pi = rl.improve(config, tensor([[0.0, 1, 2]]), tensor([[1.0, 0, 0]]).log())
    assert pi[0].tolist() == approx([0.3, 0.1, 0.6])


def test_squashing_gives_the_worked_values_and_is_undone_in_float32():
    assert rl.rescale_value(tensor([3.0, -8, 0])).tolist() == approx([1.003, -2.008, 0])
    x = torch.logspace(-6, 7, 200) * tensor([[1], [-1]])
    torch.testing.assert_close(rl.unscale_value(rl.rescale_value(x)), x, rtol=2e-6, atol=0)


@pytest.mark.parametrize("chance, greedy, rerouted", [(0.8, -0.21, 0.13), (0.5, 0.34, 0.31)])
def test_on_the_bandit_a_greedy_step_can_lose_where_a_rerouted_one_gains(chance, greedy, rerouted):
    assert rl.bandit(chance) == approx({"greedy": greedy, "rerouted": rerouted}, abs=0.015)


@pytest.mark.parametrize("greedy, later", [(1, 1.003), (0, 0.95 * 1.003 + 0.05 * 2.008)])
def test_rbis_target_values_todays_policy_with_the_target_network(greedy, later):
    """With all greed it is double DQN's: the network chooses, though the target disagrees."""
    config, halves = rl.RBIConfig(greedy=greedy), tensor([[0.5, 0.5]]).log()
    network = lambda _: (tensor([[2.0, 1]]), halves)  # noqa: E731
    target = lambda _: (tensor([[1.003, 2.008]]), None)  # noqa: E731
    batch = rl.Batch(
        0, 0, tensor([1]), tensor([[1.0], [2]]), tensor([[0.5], [0.5]]), 0, tensor([3])
    )
    loss, priority = rl.rbi_loss(config, network, target, batch, tensor([[0.25, 0.75]]))
    h = lambda x: math.sqrt(x + 1) - 1 + x / 1000  # noqa: E731
    error = h(1 + 0.5 * 2 + 0.25 * brentq(lambda x: h(x) - later, 0, 99)) - 1
    assert loss.item() == approx(3 * (error**2 / 2 + math.log(2)), rel=1e-5)
    assert priority.item() == approx((abs(error) + 0.01) / (1.25 + 0.01), rel=1e-4)


def test_every_copy_has_its_rung_of_the_ladder_and_a_lone_one_explores():
    epsilons = rl.ladder(rl.RBIConfig(actors=2, copies=4))
    assert epsilons.shape == (2, 4)
    assert epsilons.T.ravel().tolist() == approx([0.4 ** (1 + i) for i in range(8)])
    assert 0.4**8 < rl.ladder(rl.RBIConfig(actors=1, copies=1)).item() < 0.4


def test_an_actor_is_a_plain_function_that_plays_uniformly_until_it_can_fetch_weights():
    config = rl.RBIConfig(actors=1, copies=2, rollout=400, greedy=1)
    network, board = rl.RBINetwork(nn.Identity(), 1, 2), {}
    actor = rl.rbi_actor(config, 0, network, lambda: board, copies_of(OneRoom))
    assert all((decision.pi == 0.5).all() for decision in next(actor)[2])
    board |= network.state_dict() | {"head.bias": tensor([0.0, 0, 99])}
    decisions = next(actor)[2]
    assert all((decision.pi == [0, 1]).all() for decision in decisions)
    assert np.mean([d.actions for d in decisions], axis=0) == approx([0.6, 1], abs=0.07)


@pytest.mark.parametrize("ending, value", [("terminated", 1), ("truncated", 2)])
@slow
def test_rbi_bootstraps_from_a_time_out_and_earns_a_fixed_number_of_updates(ending, value):
    settings = {"gamma": 0.5, "greedy": 1, "update_every": 4, "warmup": 100, "hidden": 16}
    run = rl.train("rbi", lambda: OneRoom(ending, 1), steps=2500, actors=1, **settings)
    state, policy = last(run)["state"], rl.load(run)
    assert policy(np.ones(1)) == 1 and policy.value.item() == approx(value, abs=0.1)
    assert updates(state) == (state["steps"] - 100) // 4


@slow
def test_actors_wait_for_a_slow_learner_and_a_stalled_actor_spoils_no_row():
    run = learner("rbi", Counter, replay_size=400, warmup=99_999)
    before, replay = psutil.Process().children(), run.state.replay
    games = copies_of(lambda: Counter(length=99))
    with contextlib.closing(
        rl.rbi(rl.part_of(run.config, rl.RBIConfig), run.state, games)
    ) as reports:
        while run.state.steps < 2000:
            next(reports)
        time.sleep(0.5)
        steps, _ = run.state.steps, next(reports)
        assert run.state.steps - steps <= 2 * 8 * 8  # one rollout of each
        actor = [p for p in psutil.Process().children() if p not in before][-1]
        for change in (actor.suspend, actor.resume):
            change()
            for _ in range(40):
                next(reports)
                acted = np.flatnonzero(replay.next != np.arange(400))
                assert (replay.obs[replay.next[acted]] == replay.obs[acted] + 1).all()


@posix
@slow
def test_a_killed_actor_or_learner_leaves_a_run_and_no_process_or_shared_memory():
    for victim in ("actor", "learner"):
        line = f"train --algo rbi --out {victim} --stop-at inf --snapshot-every 900"
        with running(line) as process:
            wait_for(has_learned(victim))
            family = psutil.Process(process.pid).children(recursive=True)
            mapped = [m.path for m in family[-1].memory_maps()] if sys.platform == "linux" else []
            (family[-1] if victim == "actor" else process).kill()
            _, err = process.communicate(timeout=60)
        wait_for(lambda: not alive(family))  # noqa: B023
        assert not [path for path in mapped if path.startswith("/dev/shm") and Path(path).exists()]
        assert victim == "learner" or ("a worker was killed" in err and process.returncode == 1)
    assert last("actor")["state"]["steps"] >= 900


# == Sequences ==


def filled_with_sequences(size=200, length=4, burn_in=3, rounds=23):
    """Two copies of a ten-step episode, played by a recurrent actor with fixed weights."""
    network = rl.RecurrentNetwork(nn.Linear(1, 6), 6, 2)
    config = rl.SequenceConfig(actors=1, copies=2, rollout=rounds, sequence=length, burn_in=burn_in)
    replay = rl.SequenceReplay(
        size, Counter.observation_space, rl.PriorityConfig(alpha=1), 2, shape=config, memory_size=12
    )
    _, first, decisions = next(
        rl.rbi_actor(config, 0, network, dict, copies_of(lambda: Counter(length=10)))
    )
    rows = replay.begin(first)
    for decision in decisions:
        rows = replay.record(rows, decision, 0.5)
    return network, replay


@pytest.mark.parametrize("size, burn_in", [(200, 3), (200, 0), (21, 3)])
def test_a_replayed_sequence_gives_what_the_whole_episode_would(size, burn_in):
    network, replay = filled_with_sequences(size, burn_in=burn_in)
    features, _ = network.unroll(torch.arange(11.0)[:, None, None], torch.zeros(1, 12))
    truth, batch = network.heads(features[:, 0])[0], replay.sample(400, 3, CPU)
    real = batch.weights.numpy() > 0
    rows = batch.rows[real]
    times, later = replay.obs[rows, 0], replay.obs[replay.next[replay.next[replay.next[rows]]], 0]
    assert (real == (replay.next[batch.rows] != batch.rows)).all()
    assert size < 200 or set(times) == set(range(10))  # an episode's first steps too
    torch.testing.assert_close(network(batch.obs)[0][real], truth[times.astype(int)])
    torch.testing.assert_close(network(batch.later_obs)[0][real], truth[later.astype(int)])
    assert (batch.rewards[0, real] == batch.actions[real]).all()
    assert (batch.discounts.prod(0)[real].numpy() == 0.5 ** (later - times)).all()


def test_the_burn_in_refreshes_a_stale_memory_and_passes_no_gradient():
    network, replay = filled_with_sequences()
    stretch = replay.sample(200, 1, CPU).obs
    stale = network(stretch._replace(memory=stretch.memory + 1))[0]
    same = (stale == network(stretch)[0]).all(1).reshape(4, -1).all(0)
    assert same.tolist() == (stretch.obs[0, :, 0] >= 3).tolist()
    network(stretch._replace(past=(past := stretch.past.requires_grad_())))[0].sum().backward()
    assert past.grad is None


def test_sequences_overlap_by_half_and_rank_mostly_by_their_worst_row():
    _, replay = filled_with_sequences()
    assert set(replay.obs[replay.priority > 0, 0]) == {0, 2, 4, 6, 8}
    for start, wanted in ((0, 0.9 * 8 + 0.1 * 4), (8, 0.9 * 2 + 0.1 * 1.5)):  # the second is short
        walk = [np.flatnonzero(replay.obs[:, 0] == start)[0]]
        for _ in range(3):
            walk.append(replay.next[walk[-1]])
        replay.learned(np.array(walk), tensor([1.0, 2, 8, 5]))
        assert replay.priority[walk[0]] == approx(wanted, abs=0.002)


@pytest.mark.parametrize("stack", [1, 4])
@slow
def test_a_replay_that_is_shorter_than_its_sequences_always_has_one_to_draw(stack):
    how = {"lstm": True, "sequence": 80, "replay_size": 420, "hidden": 8, "stack": stack}
    run = rl.train("rbi", "MountainCar-v0", steps=2000, update_every=64, **how)
    assert updates(last(run)["state"]) >= (2000 - 500) // 64


@pytest.mark.parametrize("lstm", [True, False])
@slow
def test_only_rbi_with_a_memory_recalls_the_cue(lstm):
    run = rl.train("rbi", Recall, lstm=lstm, stop_at=0.95, steps=40_000 if lstm else 6000)
    policy, game = rl.load(run), rl.make_env(Recall)
    score = rl.mean_score(rl.evaluate(policy, [game], 200))
    assert score > 0.95 if lstm else score < 0.65


@pytest.mark.parametrize("lstm", [True, False])
@slow
def test_rbi_learns_from_stacked_pictures_and_resumes(lstm):
    settings = {"warmup": 100, "hidden": 32, "batch_size": 32, "lstm": lstm, "sequence": 2}
    run = rl.train("rbi", Spot, steps=500, **settings)
    assert column(rl.train(resume=run, env=Spot, steps=2000), "eval_score")[-1] > 0.9


# == Kinds of game ==


class Darts(OneRoom):
    """Action 1 pays more, but only action 0 hits the bull's eye."""

    def step(self, action):
        *step, _ = super().step(action)
        return *step, {"bull": 1 - action}


@dataclasses.dataclass(frozen=True)
class DartsConfig(rl.GameConfig):
    zoom: rl.Count = 1  # multiply each observation by this


class DartsKind(rl.Kind):
    name = "darts"
    config = DartsConfig
    settings = ("zoom",)
    defaults = {"zoom": 3, "hidden": 7}
    details = {"bull": "share of bull's eyes"}
    steps = 640
    eval_every = 64

    def find(self, name):
        return rl.Source(name, Darts, registered=True) if name == "darts" else None

    def matches(self, raw):
        return isinstance(raw.unwrapped, Darts)

    def observe(self, game, config):
        return gym.wrappers.TransformObservation(game, lambda obs: obs * config.zoom, None)

    def rank(self, result):
        return (result["bull"],)


@pytest.mark.parametrize("algo", ["reinforce", pytest.param("a3c", marks=slow)])
def test_a_kind_of_game_is_added_from_outside_by_one_record(algo, monkeypatch, capsys):
    monkeypatch.setattr(rl, "KINDS", dict(rl.KINDS))
    rl.add_kind(DartsKind())
    assert rl.make_env("darts").reset()[0] == 3
    assert cli(f"train --algo {algo} --env darts --zoom 5 --lr 0.03 --out run") == 0
    assert cli("train --resume run --steps 3000") == cli("plot run") == 0
    config, best = rl.read_config(Path("run")), rl.read_policy("run")["best"]
    assert (config["kind"], config["hidden"], config["zoom"]) == ("darts", 7, 5)
    assert (np.load("run/best_episode.npz")["observations"] == 5).all()
    assert column("run", "bull")[-1] < 0.3  # from the training episodes, also of a worker
    assert best["bull"] == approx(max(column("run", "eval_bull")))
    assert best["score"] < column("run", "eval_score")[-1]
    capsys.readouterr()
    assert cli("eval run --json") == 0 and 0 < json.loads(capsys.readouterr().out)["bull"] <= 1
    assert "--zoom must be" in refusal(capsys, "train --algo dqn --env darts --zoom 0")
    assert "--zoom is for darts" in refusal(capsys, "train --algo dqn --zoom 2")
    assert cli("train --algo dqn --steps 600 --out other") == cli("eval other --episodes 1") == 0


# == Making games ==


class Sized(OneRoom):
    """Needs an argument. Draws only if it was asked to when it was made."""

    metadata = {"render_modes": ["rgb_array"]}

    def __init__(self, length, corner=(0, 0), render_mode=None):
        super().__init__(length=length)
        assert isinstance(corner, tuple)
        self.render_mode = render_mode
        if render_mode:
            self.sprite = np.full((8, 8, 3), 0.5)

    def render(self):
        return self.sprite


class SlipInInit(OneRoom):
    def __init__(self):
        self.size = {"small": 3}["large"]


class SlipInStep(OneRoom):
    def step(self, action):
        return action + "1"


@pytest.mark.parametrize("game, error", [("SlipInInit", KeyError), ("SlipInStep", TypeError)])
def test_a_slip_in_the_users_own_file_gets_its_traceback(game, error):
    with pytest.raises(error) as caught:
        cli(f"train --algo dqn --env {mine(game)}")
    assert caught.traceback[-1].path == HERE


def test_missing_and_unknown_arguments_and_unknown_ids_get_a_line_with_the_way_out(capsys):
    assert "--env-arg" in refusal(capsys, f"train --algo dqn --env {mine('Sized')}")
    assert "--env-arg" in refusal(capsys, "train --algo dqn --env-arg colour=red")
    assert "KEY=VALUE" in refusal(capsys, "train --algo dqn --env-arg colour")
    assert "package:Id" in refusal(capsys, "train --algo dqn --env MiniGrid-Empty-5x5-v0")
    with pytest.raises(rl.UserError, match="plain data"):
        rl.train("dqn", Sized, env_args={"length": np.ones(1)})


def test_arguments_reach_an_id_and_are_kept_as_plain_data(capsys):
    flags = "--env FrozenLake-v1 --env-arg map_name=8x8 --env-arg is_slippery=false"
    assert cli(f"train --algo dqn {flags} --steps 200 --warmup 64 --out run") == 0
    stored = json.loads(Path("run/config.json").read_text())["env_args"]
    assert stored == {"map_name": "8x8", "is_slippery": False}
    assert len(rl.make_env(run="run").unwrapped.P[0][0]) == 1  # one outcome, so no slipping
    assert cli("train --resume run --steps 240") == cli("eval run --episodes 1") == 0
    assert "needs a game with" in refusal(capsys, "eval run --env-arg map_name=4x4")


def test_arguments_reach_a_factory_keep_their_tuples_and_may_be_changed_for_an_eval(capsys):
    game = f"--env {mine('Sized')}"
    flags = "--env-arg length=4 --env-arg corner=(1,2) --steps 200 --warmup 64"
    assert cli(f"train --algo dqn {game} {flags} --out run") == 0
    assert cli(f"train --resume run {game} --steps 240") == 0
    for more, length in [("", 4), ("--env-arg length=7", 7)]:
        capsys.readouterr()
        assert cli(f"eval run {game} --episodes 1 --json {more}") == 0
        assert json.loads(capsys.readouterr().out)["lengths"] == [length]


def test_a_stored_argument_that_may_be_a_path_is_not_handed_over_unasked(run, capsys):
    best = torch.load(run / "best.pt")
    best["config"]["env_args"] = {"level": "../secret"}
    torch.save(best, run / "best.pt")
    assert "name the game again" in refusal(capsys, "eval run")


def test_pictures_are_asked_for_when_the_game_is_made_and_floats_up_to_one_are_not_black():
    run = rl.train("dqn", Sized, env_args={"length": 3}, **QUICK)
    assert Image.open(run / "best.gif").convert("L").getpixel((9, 9)) == approx(127, abs=4)


def test_only_the_copy_that_is_recorded_is_asked_for_pictures():
    modes = []
    rl.train("dqn", lambda render_mode=None: modes.append(render_mode) or OneRoom(), **QUICK)
    assert len(modes) > 8 and modes[-1] == "rgb_array" and not any(modes[:-1])


def test_a_game_that_fails_when_asked_for_pictures_is_made_without():
    def game(render_mode=None):
        return 1 / 0 if render_mode else OneRoom()

    assert rl.make_env(game).render_mode is None


# == Naming games ==


def test_a_game_file_may_use_dataclasses_and_the_files_beside_it():
    Path("my games").mkdir()
    Path("my games/rules_beside.py").write_text("NAME = 'Acrobot-v1'")
    Path("my games/game.py").write_text(
        "from __future__ import annotations\nimport dataclasses, gymnasium, rules_beside\n"
        "@dataclasses.dataclass\nclass Rules:\n    name: str = rules_beside.NAME\n"
        "def make():\n    return gymnasium.make(Rules().name)\n"
    )
    assert rl.make_env("my games/game.py:make").action_space == spaces.Discrete(3)


@pytest.mark.parametrize("name", ["pack_a/env.py", "pack_b.env", "loose/env.py"])
def test_a_game_in_a_package_is_named_by_its_file_or_its_module(name, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    folder = Path(re.split("[./]", name)[0])
    folder.mkdir()
    if folder.name != "loose":
        (folder / "__init__.py").touch()
    (folder / "rules.py").write_text("NAME = 'Acrobot-v1'")
    (folder / "env.py").write_text(
        "import gymnasium\nfrom .rules import NAME\nmake = lambda: gymnasium.make(NAME)"
    )
    assert rl.make_env(f"{name}:make").action_space.n == 3


def test_a_package_may_register_an_id_but_no_stored_run_makes_us_import_it(run, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setattr(gym.envs.registration, "registry", gym.registry.copy())
    monkeypatch.setattr(gym, "registry", gym.envs.registration.registry)
    Path("arcade.py").write_text(
        "import gymnasium\n"
        "gymnasium.register('Swing-v0', 'gymnasium.envs.classic_control:AcrobotEnv')"
    )
    with pytest.raises(rl.UserError, match="name it again"):
        rl.game_of(rl.read_config(run) | {"env": "arcade:Swing-v0"}, None)
    assert "arcade" not in sys.modules
    assert rl.make_env("arcade:Swing-v0").action_space.n == 3


def test_editing_a_game_file_changes_the_next_run_but_not_this_one():
    def save(actions):
        text = f"import gymnasium\nmake = lambda: gymnasium.make({actions!r})"
        Path("edited.py").write_text(text)
        os.utime("edited.py", (len(text), len(text)))

    save("CartPole-v1")
    run = learner("dqn", "edited.py:make")
    save("MountainCar-v0")
    assert (run.make().action_space.n, rl.make_env("edited.py:make").action_space.n) == (2, 3)


def test_a_game_file_may_start_a_process_on_its_own_function():
    Path("spawner.py").write_text(
        "import multiprocessing, gymnasium\ndef helper():\n    open('helped', 'w').close()\n"
        "def make():\n    child = multiprocessing.get_context('spawn').Process(target=helper)\n"
        "    child.start(); child.join()\n    return gymnasium.make('CartPole-v1')\n"
    )
    rl.make_env("spawner.py:make")
    assert Path("helped").exists()


@slow
def test_a_game_file_that_imports_rlgames_gets_the_classes_that_the_script_uses():
    def train(game, flags):
        words = f"train --algo a3c --out run --env game.py:{game} {flags}".split()
        done = subprocess.run([*PROGRAM, *words], capture_output=True, text=True)
        assert done.returncode == 2
        return done.stderr.splitlines()[-1]

    Path("game.py").write_text(
        "import gymnasium, multiprocessing, rlgames\n"
        f"desktop = lambda: rlgames.DesktopGame({profile(launch=None)!r})\n"
        "class Fussy(gymnasium.envs.registration.load_env_creator("
        "'gymnasium.envs.classic_control:CartPoleEnv')):\n"
        "    def step(self, action):\n"
        "        if multiprocessing.parent_process(): raise rlgames.UserError('no workers.')\n"
        "        return super().step(action)\n"
    )
    assert "one window is one copy" in train("desktop", "--copies 2")
    assert train("Fussy", "--actors 1") == "rlgames: no workers."


# == Shaping ==


def test_a_lost_life_is_an_end_with_its_reward_for_learning_only():
    shaping = {"life_ends": True, "life_reward": -3, "clip_rewards": True}
    games = rl.side_by_side(lambda: rl.make_env(Lives, training=True, **shaping), 1)
    games.reset()
    steps = [rl.take(games, tensor([0])) for _ in range(4)]
    assert [(s.reward, s.terminated, s.ended, s.scores) for s in steps] == [
        (1, False, False, []),
        (-2, True, False, []),
        (1, False, False, []),
        (-2, True, True, [20]),
    ]
    assert [paid for _, paid in rl.play(rl.make_env(Lives, **shaping), lambda _: 0, 0)] == [5] * 4


@pytest.mark.parametrize("algo", ["dqn", "a3c"])
@slow
def test_values_stop_at_a_lost_life_and_are_set_beside_the_return_as_it_was_paid(algo):
    how = {"steps": 2000, "warmup": 0} if algo == "dqn" else {"steps": 30_000, "actors": 1}
    run = rl.train(algo, Lives, life_ends=True, clip_rewards=True, gamma=0.9, **how)
    assert (column(run, "score")[-1], column(run, "eval_score")[-1]) == (20, 20)
    assert column(run, "real_return")[-1] == 1.9 == approx(column(run, "value")[-1], abs=0.3)


def test_a_score_cap_cuts_an_episode_as_a_time_out_does():
    game = rl.make_env(Lives, score_cap=8)
    game.reset()
    assert [game.step(0)[2:4] for _ in range(2)] == [(False, False), (False, True)]


# == Tidying ==


def showing(space, obs):
    class Showing(OneRoom):
        observation_space = space

        def reset(self, **how):
            return obs, {}

    return rl.make_env(Showing)


BYTES = spaces.Box(0, 255, (2,), np.uint8)


@pytest.mark.parametrize(
    "space, obs",
    [
        (BYTES, [0.0, 0.78]),
        (BYTES, [256, 3]),
        (BYTES, [-1, 3]),
        (spaces.MultiDiscrete([3, 3]), np.array([-1, 0])),
        (spaces.Dict(tiles=BYTES, turn=TWO), {"tiles": np.array([512, 0]), "turn": 0}),
    ],
)
def test_an_observation_that_its_declared_space_would_spoil_is_refused(space, obs):
    with pytest.raises(rl.UserError, match="does not fit"):
        showing(space, obs).reset()


def test_whole_numbers_of_any_type_fit_bytes_and_lost_fractions_are_mentioned(capsys):
    rl.warn_once.cache_clear()
    assert showing(BYTES, [255.0, 1.0]).reset()[0].tolist() == [255, 1]
    assert not capsys.readouterr().err
    assert showing(BYTES, [200.5, 0]).reset()[0].tolist() == [200, 0]
    assert "fractions" in capsys.readouterr().err


def test_buttons_reach_the_game_in_their_own_shape_and_type():
    class Buttons(OneRoom):
        action_space = spaces.MultiBinary([2, 2])

        def step(self, action):
            assert action.dtype == np.int8 and action.tolist() == [[1, 0], [0, 1]]
            return super().step(1)

    env = rl.make_env(Buttons)
    env.reset()
    assert env.action_space.nvec.tolist() == [2] * 4 and env.step(np.array([1, 0, 0, 1]))[1] == 1


def test_closing_one_copy_leaves_pygame_to_the_others():
    import pygame

    class Quitter(OneRoom):
        def close(self):
            pygame.display.quit()
            pygame.quit()

    pygame.display.init()
    rl.make_env(Quitter).close()
    assert pygame.display.get_init()
    pygame.quit()
    assert not pygame.display.get_init()


# == Parts ==


class Mission(gym.Space):
    """As MiniGrid's: a space that cannot say whether it can be flattened."""


class Dashboard(Spot):
    """The answer is the spot's side, or the other one if the gauge beside the picture is high."""

    def __init__(self):
        super().__init__()
        self.picture = self.observation_space
        parts = {"screen": self.picture, "gauge": spaces.Box(0, 1e6), "mission": Mission()}
        self.whole = self.observation_space = spaces.Dict(parts | {"chat": spaces.Text(5)})

    def reset(self, **how):
        self.observation_space = self.picture
        picture, _ = super().reset(**how)
        self.observation_space = self.whole
        high = self.np_random.integers(2)
        self.side ^= high
        self.obs = {"screen": picture, "gauge": [1000.25 + high], "mission": "go", "chat": "hi"}
        return self.obs, {}


def test_text_is_left_out_with_a_notice_and_a_small_picture_stays_in_the_vector(capsys):
    rl.warn_once.cache_clear()
    space = spaces.Dict(image=spaces.Box(0, 9, (2, 2, 1), np.uint8), way=TWO, mission=Mission())
    obs = {"image": np.full((2, 2, 1), 7), "way": 1, "mission": "go"}
    assert showing(space, obs).reset()[0].tolist() == [7, 7, 7, 7, 0, 1]
    assert "part mission is text" in capsys.readouterr().err


def test_several_pictures_become_the_channels_of_one():
    colour, depth = spaces.Box(0, 255, (20, 20, 3), np.uint8), spaces.Box(0, np.inf, (40, 40, 1))
    obs = np.full(colour.shape, 51, np.uint8), np.full(depth.shape, 3.0)
    frames = showing(spaces.Tuple([colour, depth]), obs).reset()[0]
    assert frames.shape == (8, 20, 20) and frames[:4, 0, 0].tolist() == approx([0.2, 0.2, 0.2, 3])


def test_an_own_network_gets_a_dict_as_one_vector_as_it_was_released():
    game = functools.partial(Match, spaces.Dict(screen=Spot().observation_space, way=TWO), TWO)
    shapes = []
    rl.train("dqn", game, network=lambda s: shapes.append(s) or nn.Linear(s[0], 4), **QUICK)
    assert shapes == [(24 * 32 * 3 + 2,)]


# == Packing ==


def test_a_picture_stays_bytes_and_the_numbers_beside_it_come_back_exactly():
    env = rl.make_env(Dashboard)
    obs, _ = env.reset(seed=0)
    picture, numbers = rl.layout_of(env).unpack(tensor(obs[None]).float())
    raw = env.unwrapped.obs
    assert obs.dtype == np.uint8 and numbers.tolist() == [raw["gauge"] * 2]
    assert np.array_equal(picture[0, 3:], raw["screen"].transpose(2, 0, 1))


@slow
def test_a_picture_and_a_number_beside_it_are_learned_together():
    run = rl.train("dqn", Dashboard, stop_at=0.95, steps=15_000, hidden=64)
    assert column(run, "eval_score")[-1] > 0.95
    assert any(isinstance(layer, nn.Conv2d) for layer in rl.load(run).network.modules())


def test_random_play_keeps_to_the_mask_which_also_stays_in_the_info():
    assert rl.random_play(rl.make_env(Cards)).score == approx(2, abs=0.1)
    obs, info = rl.make_env("Taxi-v4").reset(seed=0)
    assert obs[500:].tolist() == info["action_mask"].tolist()


def test_a_mask_of_the_wrong_size_is_ignored_with_a_notice(capsys):
    class Odd(OneRoom):
        def action_masks(self):
            return [1, 1, 0]

    assert not learner("dqn", Odd).config["masks"]
    assert "3 flags and not 2" in capsys.readouterr().err


# == Preparing games ==

SPACES = [
    (spaces.Box(-9, 9, (), np.float64), TWO),
    (spaces.Box(0, 255, (4, 5, 3), np.uint8), TWO),
    (spaces.Discrete(5, start=-2), spaces.Discrete(3, start=7)),
    (spaces.MultiDiscrete([3, 4]), spaces.MultiDiscrete([3, 2], start=[-1, 0])),
    (spaces.MultiBinary([2, 3]), spaces.MultiDiscrete([[2, 1], [1, 2]])),
    (spaces.Tuple([TWO, BOX]), TWO),
    (spaces.Dict(a=BOX, b=spaces.Tuple([spaces.MultiBinary(2), TWO])), TWO),
]


@pytest.mark.parametrize(
    "algo, seen, actions",
    [(algo, *pair) for algo in ("reinforce", "dqn") for pair in SPACES]
    + [("a3c", *pair) for pair in SPACES[1:4]],
)
@slow
def test_every_kind_of_space_is_learned_also_where_two_heads_must_both_be_right(
    algo, seen, actions
):
    game = functools.partial(Match, seen, actions)
    policy = rl.load(rl.train(algo, game, stop_at=0.9, eval_every=1000, steps=20_000))
    env = rl.make_env(game)
    assert env.observation_space.contains(env.reset()[0])
    assert sum(reward for seed in range(40) for _, reward in rl.play(env, policy, seed)) >= 32


@slow
def test_an_untidy_game_is_learned_and_repeats():
    runs = [rl.train("dqn", mine("Untidy"), stop_at=-4, episode_cap=50) for _ in range(2)]
    assert column(runs[0], "eval_score")[-1] == -4
    assert column(runs[0], "score") == column(runs[1], "score")
    assert not (runs[0] / "best.gif").exists()


def test_a_reused_array_is_copied():
    env = rl.make_env(Untidy)
    first, second = env.reset()[0], env.step(0)[0]
    assert (first[0], second[0], first.dtype) == (5000, 5100, np.float32)


def test_only_a_game_with_no_time_limit_is_given_one():
    def length(game, **how):
        return len(list(rl.play(rl.make_env(game, **how), lambda _: 1, 0)))

    assert length(Untidy) == 5000
    assert length(Untidy, episode_cap=7) == 7
    assert length(lambda: gym.wrappers.TimeLimit(OneRoom("never"), 6000)) == 6000


def test_a_cut_at_our_cap_is_mentioned_and_one_at_the_users_is_not(capsys):
    for given_cap, mentioned in [({}, True), ({"episode_cap": 5000}, False)]:
        rl.warn_once.cache_clear()
        list(rl.play(rl.make_env(lambda: OneRoom(length=8000), **given_cap), lambda _: 1, 0))
        assert ("--episode-cap" in capsys.readouterr().err) == mentioned


def test_an_episode_cap_lengthens_a_games_own_limit_but_a_released_run_keeps_it():
    def length(make):
        return len(list(rl.play(make(), lambda _: 1, 0)))

    assert length(lambda: rl.make_env("MountainCar-v0", episode_cap=1000)) == 1000
    assert length(lambda: rl.make_env("MountainCar-v0", episode_cap=300, skip=2)) == 300
    config = rl.read_config(rl.train("dqn", "MountainCar-v0", episode_cap=300, **QUICK))
    assert length(rl.game_of(config, None)) == 300
    del config["lift_limit"]
    rl.write_config(Path("earlier"), config)
    assert length(rl.game_of(rl.read_config(Path("earlier")), None)) == 200


@atari
def test_an_episode_cap_lifts_the_emulators_limit_and_the_default_one_lifts_none():
    game = rl.make_env("ALE/Pong-v5", episode_cap=50_000)
    assert game.unwrapped.ale.getInt("max_num_frames_per_episode") == 0
    game = rl.make_env(lambda: gym.make("ale_py:ALE/Pong-v5", max_episode_steps=50), noops=0)
    assert len(list(rl.play(game, lambda _: 0, 0))) < 51


def test_a_prepared_game_can_be_pickled():
    game = pickle.loads(pickle.dumps(rl.make_env("CartPole-v1")))
    assert np.array_equal(game.reset(seed=0)[0], gym.make("CartPole-v1").reset(seed=0)[0])
    assert game.step(1)[1] == 1


# == Random play ==


def test_random_play_gives_its_score_and_the_scale_of_the_observations():
    score, length, _, _, scale, _ = rl.random_play(rl.make_env(Counter))
    assert length == 3
    assert score == approx(1.5, abs=0.1)
    assert (scale["centre"].item(), scale["spread"].item()) == approx((2, 2 * np.std([1, 2, 3])))


def times(factor, game=lambda: gym.make("CartPole-v1")):
    return lambda: gym.wrappers.TransformReward(game(), lambda reward: factor * reward)


def test_the_unit_of_the_rewards_changes_nothing_that_is_learned():
    runs = [rl.train("dqn", times(factor), **QUICK) for factor in (1, 1000, 0.001, 1e30)]
    for run in runs[1:]:
        torch.testing.assert_close(last(run)["weights"], last(runs[0])["weights"])
    for name in ("eval_score", "value", "real_return"):  # all are shown in the game's own unit
        assert column(runs[1], name) == approx([1000 * x for x in column(runs[0], name)], rel=1e-3)
    game = rl.make_env(times(1000), run=runs[1], training=True)
    assert next(rl.play(game, lambda _: 0, 0))[1] == approx(1)


@pytest.mark.parametrize("given, paid", [({"reward_scale": 1}, 0.5), ({"clip_rewards": True}, 0.5)])
def test_a_scale_or_a_clip_that_was_asked_for_rules(given, paid):
    game = learner("dqn", times(0.5), **given).make(training=True)
    assert next(rl.play(game, lambda _: 0, 0))[1] == paid


@pytest.mark.parametrize("usual, prize", [(0, 1e-3), (0.01, 1e4)])
def test_a_reward_that_random_play_did_not_find_gives_a_new_unit_also_to_the_replay(usual, prize):
    late = breaking(lambda obs, reward: (obs, prize), after=10)
    steady = type("Steady", (late,), {"step": lambda self, _: late.step(self, usual)})
    run = rl.train("dqn", steady, out="run", **QUICK)
    assert rl.read_config(run)["reward_unit"] == approx(prize / 10)
    rewards = set(last(run)["state"]["replay"]["columns"]["reward"].tolist())
    assert max(rewards) == approx(10)
    assert all(r in (0, approx(10), approx(10 * usual / prize)) for r in rewards)


# == Playing in the background ==


@slow
def test_games_in_the_background_play_as_they_would_here_and_end_with_us():
    make_games, before = copies_of("CartPole-v1"), psutil.Process().children()
    here, there = make_games(3), rl.Background(make_games, 3)
    assert data_equivalence(here.reset(seed=0), there.reset(seed=0))
    for t, actions in enumerate(torch.randint(2, (60, 3))):
        if t % 2:
            there.begin_step(actions.numpy())
        assert data_equivalence(tuple(rl.take(here, actions)), tuple(rl.take(there, actions)))
    children = set(psutil.Process().children()) - set(before)
    new = [p for p in children if "spawn_main" in str(p.cmdline())]
    there.close()
    assert len(new) == 1 and not alive(new)


@posix
@slow
@atari
def test_ctrl_c_is_quiet_and_saves_while_an_emulator_plays_in_the_background():
    line = "train --algo dqn --env ALE/Breakout-v5 --out run --copies 2 --snapshot-every 100"
    with running(line) as process:
        wait_for(has_learned("run"))
        family = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)
        _, err = process.communicate(timeout=60)
    assert process.returncode == 130 and "Traceback" not in err and "A.L.E" not in err
    state = resumed(Path("run"), None, {}).learner.state
    assert family and state.steps >= 100 and state.replay.sample(5, 1, CPU).obs.any()
    wait_for(lambda: not alive(family))


# == Working ahead ==


@pytest.mark.parametrize("channels", [1, 4, 12, 128, 600])
def test_interleaved_pictures_hold_the_same_numbers(channels):
    pictures = torch.randint(256, (3, channels, 5, 7), dtype=torch.uint8)
    assert torch.equal(rl.interleaved(pictures), pictures)
    assert rl.interleaved(pictures).stride(3) == (channels if channels <= 128 else 1)


@pytest.fixture
def foreseen():
    """A DQN state with a full replay of 40 rows, which works ahead."""
    state = run_dqn(Counter, 100, replay_size=40, copies=1, update_every=100)
    with contextlib.closing(rl.Foresight(state.replay, [state.network], state.optimiser)):
        yield state
    assert not {"sample", "forward"} & {*vars(state.replay), *vars(state.network)}


def test_an_early_batch_is_valued_by_the_weights_of_one_update_ago_however_slow_the_thread(
    foreseen,
):
    network = foreseen.network
    network.head.register_forward_pre_hook(
        lambda *_: time.sleep(0 if torch.is_grad_enabled() else 0.05)
    )
    before = copy.deepcopy(network)
    batch = foreseen.replay.sample(8, 1, CPU)
    rl.gradient_step(foreseen.optimiser, network(batch.obs).sum(), 0.1)
    later = foreseen.replay.sample(8, 1, CPU).later_obs
    with torch.no_grad():
        early, today = network(later), network(later.clone())
        assert torch.equal(early, before(later)) and not torch.allclose(early, today)
    assert torch.equal(network(later), today) and network(later).requires_grad


def test_an_early_batch_is_dropped_if_another_kind_is_asked_for(foreseen):
    foreseen.replay.sample(8, 1, CPU)
    assert foreseen.replay.sample(5, 2, CPU).rewards.shape == (2, 5)


def test_no_early_batch_has_a_row_that_was_overwritten_meanwhile(foreseen):
    replay = foreseen.replay
    for _ in range(10):
        replay.sample(30, 1, CPU)
        fresh = replay.begin(np.zeros((3, 1), np.float32))
        assert not set(fresh) & set(replay.sample(30, 1, CPU).rows)


# == Pixels ==


def test_frames_are_cropped_greyed_and_averaged_down():
    picture = np.zeros((6, 5, 3), np.uint8)
    picture[2:4, 1:3], picture[5, 4], picture[:2] = (255, 0, 0), 200, 99
    config = rl.GameConfig(crop=(2, 0, 1, 0), resize=2, grey=True)
    frames = rl.Frames(Spot(picture.shape), config)
    assert frames.observation(picture).tolist() == [[[76, 0], [0, 50]]]  # red is 0.299 of white
    assert frames.observation_space == spaces.Box(0, 255, (1, 2, 2), np.uint8)


@pytest.mark.parametrize(
    "shape, prepared",
    [
        ((60, 50, 3), (6, 42, 42)),
        ((3, 60, 30), (6, 42, 30)),
        ((4, 84, 84), (8, 42, 42)),
        ((20, 30), (2, 20, 30)),
        ((10, 10, 12), (12, 10, 10)),
        ((12, 8, 8), (12, 8, 8)),
        ((1, 5), (1, 1, 5)),
        ((4, 4, 600), (600, 4, 4)),
    ],
)
def test_any_picture_gets_its_channels_first_and_fits_every_encoder(shape, prepared):
    game = rl.make_env(lambda: Match(spaces.Box(0, 255, shape, np.uint8), TWO))
    obs = game.reset(seed=0)[0]
    assert obs.shape == prepared and game.observation_space.contains(obs)
    for name in rl.CONVOLUTIONS:
        assert rl.pixel_encoder(prepared, 9, name)(tensor(obs[None]).float()).shape == (1, 9)


def test_a_large_table_of_signed_numbers_is_not_shrunk_like_a_picture():
    game = rl.make_env(lambda: Match(spaces.Box(-1, 1, (200, 20)), TWO))
    assert game.observation_space.shape == (1, 200, 20)


def test_the_classic_encoders_have_their_published_sizes():
    def weights(*how):
        return sum(weight.numel() for weight in rl.pixel_encoder((4, 84, 84), *how).parameters())

    assert weights(512, "nature") == 8_224 + 32_832 + 36_928 + 1_606_144
    assert weights(256, "a3c") == 4_112 + 8_224 + 663_808


def test_a_picture_is_shifted_for_learning_only_and_its_backdrop_stays_away():
    layer = rl.PictureInput((2, 5, 5), soft_clip=False, shift=1)
    layer.centre.copy_(torch.rand(2, 5, 5))
    pictures = layer.centre.repeat(11, 1, 1, 1)
    pictures[:, :, 2, 2] += 1
    with torch.no_grad():
        assert torch.equal(layer(pictures), pictures - layer.centre)
    moved = torch.cat([layer(pictures) for _ in range(20)])
    assert torch.equal(moved[:, 0] > 0, moved[:, 1] > 0)  # the frames of a stack move as one
    places = moved[:, 0].nonzero()[:, 1:].tolist()
    assert len(places) == 220
    assert set(map(tuple, places)) == set(itertools.product((1, 2, 3), repeat=2))


def test_a_shift_is_never_wider_than_the_picture():
    assert (
        rl.PictureInput((1, 2, 3), False, shift=16)(torch.ones(8, 1, 2, 3)).flatten(1).any(1).all()
    )


def test_the_fine_encoder_does_not_care_how_strong_its_features_are():
    encoder, pictures = rl.pixel_encoder((4, 42, 42), 8, "fine"), torch.randn(2, 4, 42, 42)
    before = encoder(pictures)
    for weight in encoder[4].parameters():
        weight.data *= 10
    assert torch.allclose(encoder(pictures), before, atol=1e-2)


def test_the_last_action_is_shown_in_the_top_row_of_its_own_frame():
    picture, actions = spaces.Box(0, 9, (1, 20, 8), np.uint8), spaces.MultiDiscrete([2, 2])
    game = rl.make_env(lambda: Match(picture, actions), show_action=True, stack=2)
    first = game.reset(seed=0)[0][1]
    earlier, frame = game.step([1, 0])[0]
    assert frame[0].tolist() == [0, 0, 9, 9, 9, 9, 0, 0] and np.array_equal(earlier, first)


def test_the_last_action_is_shown_as_a_one_on_a_table_with_no_bounds():
    game = rl.make_env(lambda: Match(spaces.Box(-np.inf, np.inf, (3, 4)), TWO), show_action=True)
    game.reset(seed=0)
    assert game.step(1)[0][0, 0].tolist() == [0, 0, 1, 1]


def test_skipping_adds_up_rewards_and_a_stack_starts_with_one_frame_repeated():
    game = rl.make_env(functools.partial(Counter, length=5), skip=2, stack=3)
    assert game.reset()[0].tolist() == [0, 0, 0]
    steps = [(obs.tolist(), reward) for obs, reward in rl.play(game, lambda _: 1, 0)]
    assert steps == [([0, 0, 2], 2), ([0, 2, 4], 2), ([2, 4, 5], 1)]


def fill(replays, games, rounds):
    """Play at random into several replays at once."""
    obs = games.reset(seed=0)[0]
    rows = [replay.begin(obs) for replay in replays]
    for _ in range(rounds):
        step = rl.take(games, actions := torch.randint(2, (len(obs),)))
        rows = [replay.add(own, actions, step, 0.9) for replay, own in zip(replays, rows)]


def assert_same_stacks(replay, whole, n):
    """`whole` is a plain replay that holds every stack as the agent saw it. Returns the rows."""
    batch = replay.sample(1000, n, CPU)
    later = functools.reduce(lambda rows, _: whole.next[rows], range(n), batch.rows)
    assert np.array_equal(batch.obs, whole.obs[batch.rows])
    assert np.array_equal(batch.later_obs, whole.obs[later])
    return set(batch.rows)


class Noise(OneRoom):
    observation_space = spaces.Box(0, 255, (3, 3, 2), np.uint8)

    def reset(self, **how):
        super().reset(**how)
        return self.step(0)[0], {}

    def step(self, action):
        obs = self.np_random.integers(256, size=(3, 3, 2))
        return obs, 0, *(self.np_random.random(2) < 0.12), {}


@settings(deadline=None, derandomize=True, database=None, max_examples=60)
@given(*[st.integers(1, top) for top in (3, 4, 4, 20, 50)], st.booleans(), st.booleans())
def test_frames_stored_once_give_the_stacks_that_were_seen(
    copies, stack, n, spare, rounds, priorities, as_tensor
):
    games = rl.side_by_side(lambda: rl.make_env(Noise, training=True, stack=stack), copies)
    size, space = (2 + 2 * stack) * copies + spare - 1, games.single_observation_space
    build = functools.partial(rl.FrameReplay, size, space, stack)
    if priorities:
        build = functools.partial(
            rl.PrioritizedFrameReplay, size, space, stack, config=rl.PriorityConfig()
        )
    replay, loaded = build(), build()
    whole = rl.Replay(size, space)
    if as_tensor:  # as on a GPU
        replay.keep_frames_on(CPU)
    fill([replay, whole], games, rounds)
    assert replay.obs.shape == (size, 2, 3, 3)
    loaded.load_state_dict(replay.state_dict())
    acted = {row for row in range(min(size, whole.written)) if whole.next[row] != row}
    for drawn in (assert_same_stacks(replay, whole, n), assert_same_stacks(loaded, whole, n)):
        assert drawn <= acted and len(acted - drawn) <= (stack - 1) * copies  # only the oldest


def test_frames_on_a_device_are_stacked_there():
    games, meta = copies_of(Spot)(2), torch.device("meta")
    space = games.single_observation_space
    replay = rl.PrioritizedFrameReplay(50, space, 2, config=rl.PriorityConfig())
    replay.keep_frames_on(meta)
    fill([replay], games, 3)
    batch = replay.sample(4, 2, meta)
    assert batch.obs.shape == (4, *space.shape) and {part.device for part in batch[1:]} == {meta}


@pytest.mark.parametrize(
    "algo, shape, dtype, settings",
    [
        ("dqn", (24, 32, 3), np.uint8, {"warmup": 200, "eval_every": 600}),
        ("reinforce", (3, 20, 24), np.float32, {"eval_every": 600}),
        ("reinforce", (6, 6), np.float32, {"eval_every": 600, "encoder": "light"}),
        ("a3c", (20, 20), np.uint8, {"eval_every": 2000, "actors": 1}),
    ],
)
@slow
def test_every_agent_learns_from_pictures(algo, shape, dtype, settings):
    game = functools.partial(Spot, shape, dtype)
    policy = rl.load(rl.train(algo, game, stop_at=0.9, steps=20_000, **settings))
    assert rl.mean_score(rl.evaluate(policy, [rl.make_env(game)], 50)) > 0.8
    with pytest.raises(rl.UserError, match="make_env"):
        policy(np.zeros((24, 32, 6)))  # as many numbers as it wants, perhaps, but not prepared


# == Atari ==


def frames_played(game):
    return game.unwrapped.ale.getEpisodeFrameNumber()


@pytest.mark.parametrize(
    "name, sticky",
    [
        ("ALE/Pong-v5", 0.25),
        ("PongNoFrameskip-v4", 0),
        (lambda: gym.make("ale_py:ALE/Pong-v5"), 0.25),
    ],
)
@atari
def test_a_decision_is_four_frames_and_the_ids_stickiness_is_kept(name, sticky):
    game = rl.make_env(name)
    game.reset(seed=0)
    before = frames_played(game)
    assert game.step(0)[0].shape == (4, 42, 42) and frames_played(game) == before + 4
    assert game.unwrapped.ale.getFloat("repeat_action_probability") == sticky


@atari
def test_the_agent_sees_the_screen_from_its_first_row_to_its_last():
    frames = next(x for x in rl.layers_of(rl.make_env("ALE/Pong-v5")) if isinstance(x, rl.Frames))
    screen = np.zeros((210, 160), np.uint8)
    screen[0, 0] = screen[-1, -1] = 255
    assert frames.observation(screen)[0].nonzero()[0].tolist() == [0, 41]


@atari
@pytest.mark.parametrize("given", [{"clip_rewards": False}, {"reward_scale": 10}])
def test_bins_are_no_default_where_returns_may_lie_beyond_them(given):
    defaults = functools.partial(rl.defaults_for, rl.AGENTS["dqn"], rl.make_env("ALE/Pong-v5"))
    assert defaults({})["bins"] > 1 and "bins" not in defaults(given)


@atari
def test_rbi_shifts_its_pictures_unless_they_come_in_sequences():
    defaults = functools.partial(rl.defaults_for, rl.AGENTS["rbi"], rl.make_env("ALE/Pong-v5"))
    assert defaults({})["shift"] > 0 and "shift" not in defaults({"lstm": True})


@atari
def test_episodes_start_after_a_random_wait():
    game, waits = rl.make_env("ALE/Pong-v5", fire=False, grey=False), set()
    assert game.reset(seed=0)[0].shape == (12, 42, 42)
    for _ in range(20):
        game.reset()
        waits.add(frames_played(game))
    assert len(waits) > 8 and waits <= set(range(1, 31))


@slow
@atari
def test_fire_starts_every_life_and_without_it_an_episode_still_ends():
    def idle(**settings):
        game = rl.make_env("BreakoutNoFrameskip-v4", **settings)
        return len(list(rl.play(game, lambda _: 2, 0))), game.unwrapped.ale.lives()

    assert idle()[1] == 0
    assert idle(fire=False) == (2500, 5)


@atari
def test_a_game_with_no_way_to_wait_is_played_and_a_skip_that_cannot_be_had_is_refused():
    assert rl.make_env("ALE/Backgammon-v5").reset()[0].shape == (4, 42, 42)
    with pytest.raises(rl.UserError, match="frameskip=1"):
        rl.make_env("ale_py:ALE/Pong-v5", skip=8)


@slow
@atari
def test_a_learner_gets_clipped_lives_and_true_stacks_but_reports_the_games_own_score():
    name = "ALE/SpaceInvaders-v5"
    games, plain = copies_of(name)(1), rl.make_env(name)
    space, obs = games.single_observation_space, games.reset(seed=0)[0]
    replays = rl.FrameReplay(200, space, stack=4), rl.Replay(200, space)
    rows, steps = [replay.begin(obs) for replay in replays], []
    while not (steps and steps[-1].ended[0]):
        steps.append(rl.take(games, tensor([1])))
        rows = [replay.add(own, tensor([1]), steps[-1], 0.9) for replay, own in zip(replays, rows)]
    real = [reward for _, reward in rl.play(plain, lambda _: 1, 0)]
    assert max(real) > 1 and steps[-1].scores == [sum(real)]
    assert [step.reward[0] for step in steps] == np.sign(real).tolist()
    assert sum(step.terminated[0] for step in steps) >= 3  # its three lives, in one episode
    assert len(assert_same_stacks(*replays, 5)) > 190


@slow
@atari
def test_an_atari_run_repeats_with_seed_0_and_opens_in_a_new_process():
    how = QUICK | {"copies": 2, "episode_cap": 400, "replay_size": 200}
    first, second = (rl.train("dqn", "ALE/Pong-v5", seed=0, **how) for _ in range(2))
    torch.testing.assert_close(last(first)["state"], last(second)["state"], rtol=0, atol=0)
    assert len(np.unique(last(first)["state"]["replay"]["columns"]["obs"], axis=0)) > 100
    done = subprocess.run([*PROGRAM, "eval", first, "--episodes=1", "--json"], capture_output=True)
    assert json.loads(done.stdout)["lengths"][0] > 50 and not without_progress(done.stderr)


@pytest.mark.parametrize(
    "algo, how", [("reinforce", {"batch_episodes": 2}), ("a3c", {"actors": 1})]
)
@slow
@atari
def test_the_policy_agents_train_on_atari(algo, how):
    run = rl.train(algo, "ALE/Breakout-v5", steps=400, copies=2, episode_cap=100, **how)
    assert updates(last(run)["state"]) > 0
    assert np.load(run / "best_episode.npz")["probabilities"].shape == (100, 4)


# == Mario ==

RUN = 3  # right and B, in the default set of moves


def fly(game, action=RUN, until=math.inf):
    """Hold Mario up in the sky, clear of pits and enemies. Yields each step."""
    ram = game.unwrapped.nes.ram
    while True:
        ram[0xCE], ram[0x9F] = 40, 0  # his height, and his speed downwards
        yield (step := game.step(action))
        if step[2] or step[4]["x_pos"] >= until:
            return


def test_each_shaping_gives_its_worked_values():
    progress, score = rl.SHAPINGS["progress"][0], rl.SHAPINGS["score"][0]
    assert progress(6, 100, 1, False, False) == approx(3 + 0.1 - 0.01)
    assert progress(-2, 5000, 0, False, True) == approx(-1 + 0.5 - 1)
    assert progress(2, 0, 0, True, False) == 1
    assert score(6, 200, 1, False, False) == approx(1)
    assert (score(2, 0, 0, True, False), score(2, 0, 0, False, True)) == (35.2, -4.8)


@pytest.mark.parametrize("shaping, pixel, second", [("progress", 0.5, 0.01), ("score", 0.1, 0.1)])
@mario
def test_a_learner_is_paid_the_shaping_up_to_a_death_and_reports_the_distance(
    shaping, pixel, second
):
    game = rl.make_env(LEVEL, training=True, shaping=shaping, reward_scale=2)
    start, steps = game.reset(seed=0)[1], [game.step(RUN)]
    while not steps[-1][2]:  # into the first enemy
        steps.append(game.step(RUN))
    end, death = steps[-1][4], {"progress": 1, "score": 5}[shaping]
    due = pixel * (end["x_pos"] - start["x_pos"]) - second * (start["time"] - end["time"]) - death
    assert sum(step[1] for step in steps) == approx(2 * due)
    assert end["episode"]["r"] == end["x_pos"] > 250 and not end["completed"]


@slow
@mario
def test_the_flag_is_never_punished_and_a_reset_after_it_stays_on_the_level():
    game = rl.training_game(functools.partial(rl.make_env, LEVEL), has_heads=False)
    game.reset(seed=0)
    *_, (_, paid, terminated, truncated, info) = fly(game)
    assert paid > 3.5 and terminated and not truncated
    assert info["episode"]["r"] == approx(3161, abs=3)
    assert info["episode"]["r"].details == {"completed": 1, "game_score": info["game_score"]}
    start = game.reset()[1]
    assert (start["world"], start["stage"], start["x_pos"], start["flag_get"]) == (1, 1, 40, False)


@mario
def test_another_level_starts_after_a_seeded_wait_and_again_after_a_death():
    game = rl.make_env("SuperMarioBros-3-2-v0")
    first = list(rl.play(game, lambda _: RUN, 0))
    assert data_equivalence(first, list(rl.play(game, lambda _: RUN, 0)), exact=True)
    assert not np.array_equal(first[0][0], first[-1][0])  # the emulator reuses its array
    starts = [(game.reset(seed=seed)[1], game.unwrapped.nes.ram[9]) for seed in range(6)]
    assert {(info["world"], info["stage"]) for info, _ in starts} == {(3, 2)}
    assert len({frame_count for _, frame_count in starts}) > 3


@slow
@mario
def test_a_leap_down_a_pipe_or_by_a_glitch_is_not_paid_as_movement():
    game = rl.make_env(LEVEL, actions="complex", skip=2)
    ram, down = game.unwrapped.nes.ram, rl.MARIO_ACTIONS["complex"].index(rl.DOWN)
    game.reset(seed=0)
    game.step(0)
    ram[0x86] += 60  # a glitch moves him to the right
    steps = [game.step(0), *fly(game, until=915)]
    ram[0x57] = 0  # stop him above the pipe that leads to the coins
    steps += [game.step(down) for _ in range(30)]
    assert steps[0][4]["x_pos"] == 100 and steps[-1][4]["x_pos"] < 100
    assert all(paid < 8 and abs(info["shaped_reward"]) < 1 for _, paid, *_, info in steps)


@pytest.mark.parametrize(
    "how, length, last_reward",
    [({}, 41, -5), ({"stuck": 5}, 6, -5), ({"shaping": "progress"}, 301, -1)],
)
@slow
@mario
def test_being_stuck_is_an_end_that_costs_what_a_death_does(how, length, last_reward):
    game = rl.make_env(LEVEL, training=True, skip=1, reward_scale=1, **how)
    rewards = [reward for _, reward in rl.play(game, lambda _: 0, 0)]
    assert len(rewards) == length and rewards[-1] == approx(last_reward, abs=0.11)


@mario
def test_make_env_pays_mario_as_training_does_and_a_lost_life_has_its_reward():
    def last_reward(**how):
        game = rl.make_env(LEVEL, training=True, skip=1, stuck=2, **how)
        return list(rl.play(game, lambda _: 0, 0))[-1][1]

    assert last_reward() == approx(0.1 * -5, abs=0.011)
    assert last_reward(shaping="progress") == approx(0.02 * -1, abs=0.001)
    assert last_reward(life_reward=-20) == approx(0.1 * (-5 - 20), abs=0.011)


@mario
def test_the_sets_of_moves_are_the_packages_and_the_full_one():
    rl.make_env(LEVEL).close()
    from gym_super_mario_bros import actions
    from nes_py.wrappers import JoypadSpace

    theirs = actions.RIGHT_ONLY, actions.SIMPLE_MOVEMENT, actions.COMPLEX_MOVEMENT
    for name, moves in zip(("right", "simple", "complex"), theirs):
        bits = [sum(JoypadSpace._button_map[button] for button in move) for move in moves]
        assert rl.MARIO_ACTIONS[name] == bits
    assert set(rl.MARIO_ACTIONS["full"]) == {*bits, rl.B, rl.A + rl.B}
    assert rl.make_env(LEVEL, actions="full").action_space.n == 14


@slow
@mario
def test_copies_in_threads_play_just_as_they_do_in_turn():
    make_game, plays = functools.partial(rl.make_env, LEVEL, training=True, stuck=2, skip=2), []
    for together in (rl.side_by_side, rl.Threaded):
        with contextlib.closing(together(make_game, 2)) as games:
            games.reset(seed=0)
            plays.append([tuple(rl.take(games, tensor([0, RUN]))) for _ in range(8)])
    assert data_equivalence(*plays, exact=True) and any(step[-1] for step in plays[0])


@slow
@mario
def test_a_mario_run_reports_flags_and_points_quietly_and_carries_to_another_level(capsys):
    flags = f"--algo dqn --env {LEVEL} --copies 1 --episode-cap 9 --steps 40 --warmup 20"
    run = Path("run")
    done = subprocess.run([*PROGRAM, "train", *flags.split(), "--out", run], capture_output=True)
    assert done.returncode == 0 and not re.search(b"(?i)warn|gym", done.stderr)
    assert b"rlgames.py watch run" in done.stdout
    for name in ("completed", "eval_completed", "game_score", "eval_game_score"):
        assert column(run, name)[-1] == 0
    assert column(run, "score")[-1] >= 40 and (run / "best.gif").exists()
    done = subprocess.run([*PROGRAM, "eval", run, "--episodes=2", "--json"], capture_output=True)
    result = json.loads(done.stdout)
    assert (result["completed"], result["game_scores"]) == (0, [0, 0])
    assert not without_progress(done.stderr)
    assert cli(f"plot {run}") == 0
    how = {"init_from": run, "steps": 32, "actors": 1, "copies": 1, "stuck": 1, "skip": 1}
    other = rl.train("a3c", "SuperMarioBros-4-1-v0", rollout=32, **how)
    assert "Layers taken" in capsys.readouterr().err and column(other, "completed") == [0]


def test_a_policy_that_reaches_the_flag_beats_one_that_goes_further_on_average(run, monkeypatch):
    def episode(distance, completed):
        return rl.Episode(distance, distance, 10, details={"completed": completed, "game_score": 0})

    def best_after(*episodes):
        monkeypatch.setattr(judge, "play", lambda count, _: list(episodes) * (count // 3))
        judge.evaluate()
        return rl.read_policy(run)["best"]["episode"]["seed"]

    judge = resumed(run, None, {"stop_at": math.inf}).judge
    judge.kind, judge.best = rl.KINDS["mario"], {"score": -math.inf, "episodes": 0}
    assert best_after(*[episode(3000, 0)] * 3) == 3000
    assert best_after(episode(1500, 1), episode(2000, 0), episode(300, 0)) == 1500  # a short cut
    assert best_after(*[episode(3100, 0)] * 3) == 1500
    assert best_after(*[episode(1400, 1)] * 3) == 1400
    assert best_after(*[episode(1450, 1)] * 3) == 1400  # a quick look does not beat a full test


@pytest.mark.parametrize(
    "flags, words",
    [
        ("--env SuperMarioBros-v0", "SuperMarioBros-1-1-v0"),
        ("--env SuperMarioBros-9-1-v0", "8-4"),
        (f"--env {LEVEL} --actions all", "right, simple, complex, full"),
        (f"--env {LEVEL} --fire", "--fire is for Atari"),
        ("--shaping score", "--shaping is for Mario"),
    ],
)
@mario
def test_a_wrong_request_about_mario_is_refused(flags, words, capsys):
    assert words in refusal(capsys, f"train --algo dqn {flags}")


# == Agents ==


@pytest.mark.parametrize("kind", rl.KINDS.values(), ids=list(rl.KINDS))
def test_dqn_is_double_on_every_kind_of_game(kind):
    assert rl.read_settings("dqn", kind.defaults | rl.AGENTS["dqn"].defaults_for(kind))["double"]


def test_weight_decay_reaches_the_optimiser():
    def size(decay):
        policy = rl.load(rl.train("dqn", OneRoom, weight_decay=decay, **QUICK))
        return sum(weight.abs().sum() for weight in policy.network.parameters())

    assert size(50) < size(0) / 2


@pytest.mark.parametrize("decay", [0, 0.5])
def test_our_adam_takes_the_steps_of_torchs_also_after_loading(decay):
    ours = nn.Linear(3, 2)
    ours.bias.requires_grad_(False)
    theirs = copy.deepcopy(ours)
    optimisers = [rl.Adam(ours.parameters(), 0.1, decay)]
    optimisers += [torch.optim.AdamW(theirs.parameters(), 0.1, weight_decay=decay)]
    for obs in torch.randn(6, 4, 3):
        for network, optimiser in zip((ours, theirs), optimisers):
            optimiser.zero_grad()
            network(obs).square().sum().backward()
            optimiser.step()
        saved, optimisers[0] = optimisers[0].state_dict(), rl.Adam(ours.parameters(), 0.1, decay)
        optimisers[0].load_state_dict(saved)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@dataclasses.dataclass(frozen=True)
class OneStepConfig:
    gamma: rl.Share = 0.9  # how much this agent cares for later
    lr: float = 0.01
    hidden: int = 16
    copies: int = 16
    cooling: rl.Share = 0.99  # what each update multiplies the learning rate by


class PiAndValue(nn.Module):
    def __init__(self, config, encoder, width, sizes):
        super().__init__()
        self.encoder, self.actor, self.critic = encoder, rl.Heads(width, sizes), nn.Linear(width, 1)

    def forward(self, obs):
        features = self.encoder(obs.float())
        return self.actor(features), self.critic(features).squeeze(1)


@dataclasses.dataclass
class OneStepState(rl.State):
    scheduler: object = None
    total_reward: float = 0.0


def one_step_state(settings, network, optimiser, space):
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimiser, settings["cooling"])
    return OneStepState(network, optimiser, scheduler=scheduler)


def one_step(config, state, make_games):
    """An actor-critic that learns from each step as it comes."""
    with contextlib.closing(make_games(config.copies)) as games:
        obs, _ = games.reset(seed=rl.fresh_seed())
        while True:
            pi, value = state.network(tensor(obs))
            step = rl.take(games, actions := pi.sample())
            later = state.network(tensor(step.outcome))[1].detach() * tensor(~step.terminated)
            error = tensor(step.reward) + config.gamma * later - value
            loss = (error**2 - pi.log_prob(actions) * error.detach()).mean()
            state.optimiser.zero_grad()
            loss.backward()
            state.optimiser.step()
            state.scheduler.step()
            obs = step.obs
            state.steps += config.copies
            state.total_reward += step.reward.sum(dtype=float)
            yield step.scores, {"loss": loss.item(), "rate": state.scheduler.get_last_lr()[0]}


@slow
@atari
def test_an_agent_is_added_from_outside_by_one_row(monkeypatch, capsys):
    row = rl.Agent(OneStepConfig, one_step, PiAndValue, 320, 160, one_step_state)
    monkeypatch.setitem(rl.AGENTS, "one-step", row)
    with pytest.raises(SystemExit):
        cli("train --help")
    text = " ".join(capsys.readouterr().out.split())
    assert "--cooling X what each update multiplies" in text and "cares for later" in text
    assert "--cooling must be" in refusal(capsys, "train --algo one-step --cooling 2")

    assert cli("train --algo one-step --cooling 0.9 --out run") == 0
    assert cli("train --resume run --steps 640") == 0
    assert last("run")["state"]["total_reward"] == 640  # CartPole pays 1 a step
    assert last("run")["state"]["optimiser"]["lr"] == approx(0.01 * 0.9**40)
    assert all(column("run", name) for name in ("eval_score", "value", "rate", "loss"))
    assert all(Path("run", name).exists() for name in rl.RUN_FILES)
    assert cli("eval run --episodes 2") == cli("watch run --record a.gif") == 0

    run = rl.train("one-step", Spot, steps=3000, cooling=1)
    assert any(isinstance(layer, nn.Conv2d) for layer in rl.load(run).network.modules())
    assert column(run, "eval_score")[-1] > 0.9
    assert learner("one-step", "ALE/Pong-v5", episode_cap=50).config["encoder"] == "light"


# == Settings ==


@pytest.mark.parametrize(
    "flags, advice",
    [
        ("--env CartPol-v1", "Did you mean: `CartPole`"),
        (f"--env {mine('Mixed')}", "MultiDiscrete or a Box"),
        ("--env nowhere.py:Game", "[WinError 2]" if os.name == "nt" else "No such file"),
        ("--env game.py", "game.py:YourClass"),
        (f"--env '{mine('Absent')}'", "no attribute 'Absent'"),
        (f"--env '{mine('Path')}'", "not a game"),
        (f"--env '{mine('OldStyle')}'", "five values"),
        (f"--env '{mine('WrongShape')}'", "Correct its observation_space"),
        (f"--env '{mine('OffTheBoard')}'", "Correct its observation_space"),
        ("--gamma 1.5", "--gamma must be a number from 0 to 1, not 1.5"),
        ("--lr 0", "--lr must be"),
        ("--lr nan", "--lr must be"),
        ("--steps inf", "--steps must be a whole number"),
        ("--steps 1000.5", "--steps must be a whole number"),
        ("--copies few", "--copies must be a whole number"),
        ("--seed -1", "--seed must be"),
        ("--epsilon 0:2", "--epsilon must be points"),
        ("--epsilon 9:1,3:0", "--epsilon must be points"),
        ("--log paper", "tensorboard, wandb, notebook"),
        ("--actors 2", "dqn has no setting --actors"),
        ("--algo reinforce --lstm", "reinforce has no setting --lstm"),
        ("--algo a3c --actors 0", "--actors must be"),
        ("--speed 9", "unrecognized arguments: --speed"),
        ("--steps 100 --warmup 200", "raise --steps"),
        ("--replay-size 1e13", "GB"),
        ("--replay-size 5", "lower --copies"),
        ("--device cuda:99", "Use --device cpu"),
        pytest.param("--env ALE/Pog-v5", "Did you mean: `Pong`", marks=atari),
        ("--resize 42", "is for pictures"),
        ("--encoder nature", "needs a game that shows a picture"),
        ("--encoder huge", "dense, light, nature"),
        ("--noops 5", "for Atari"),
        ("--crop 1,2", "top,bottom,left,right"),
        (f"--env '{mine('Spot')}' --crop 12,12,0,0", "24 high and 32 wide"),
        (f"--env '{mine('Spot')}' --replay-size 40", "Make it 48 or more"),
        ("--init-from nowhere", "does not exist"),
        ("--algo a3c --prioritized", "a3c has no setting --prioritized"),
        ("--algo sac", "invalid choice"),
        (f"--out '{HERE.as_posix()}'", "another --out"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing_behind(capsys, flags, advice, monkeypatch):
    monkeypatch.setattr(rl.Kind, "random_steps", (20, math.inf))  # a long one announces itself
    assert advice in refusal(capsys, f"train --algo dqn {flags}")
    assert not os.listdir()


@pytest.mark.parametrize(
    "module, extra, flags",
    [("ale_py", "atari", "--env ALE/Pong-v5"), ("gym_super_mario_bros", "mario", f"--env {LEVEL}")]
    + [(name, name, f"--log {name}") for name in ("tensorboard", "wandb")],
)
def test_a_missing_extra_gets_its_install_command(capsys, monkeypatch, module, extra, flags):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(gym.registry, "ALE/Pong-v5", raising=False)
    assert f'pip install ".[{extra}]"' in refusal(capsys, f"train --algo dqn {flags}")


@pytest.mark.parametrize(
    "algo, game, flags, notice",
    [
        ("dqn", OneRoom, {"alpha": 1}, "--alpha has no effect without --prioritized"),
        ("dqn", OneRoom, {"alpha": 1, "prioritized": True}, None),
        (
            "dqn",
            OneRoom,
            {"tau": 0.5, "target_every": 9},
            "--tau has no effect with --target-every",
        ),
        ("dqn", OneRoom, {"target_every": 9}, None),
        ("dqn", OneRoom, {"n_step": 2, "n_step_decay": 9}, "--n-step-decay has no effect unless"),
        ("dqn", OneRoom, {"epsilon": 0.1, "epsilon_decay": 9}, "--epsilon-decay has no effect"),
        ("dqn", OneRoom, {"life_reward": -1}, "--life-reward has no effect in a game with no"),
        ("dqn", Lives, {"life_reward": -1, "life_ends": True}, None),
        ("dqn", OneRoom, {"steps": 999, "snapshot_every": 1000}, "--snapshot-every has no effect"),
        ("dqn", lambda: Spot((20, 20)), {"grey": True}, "--grey has no effect"),
        ("rbi", OneRoom, {"burn_in": 9}, "--burn-in has no effect without --lstm"),
        ("rbi", OneRoom, {"greedy": 1, "c_max": 3}, "--c-max has no effect with --greedy 1"),
        ("reinforce", OneRoom, {"copies": 99}, "--copies has no effect beyond --batch-episodes"),
        ("reinforce", OneRoom, {"reward_scale": 9}, "--reward-scale has no effect"),
        ("reinforce", OneRoom, {"reward_scale": 9, "normalise": False}, None),
    ],
)
@slow
def test_a_flag_that_can_have_no_effect_says_so_and_the_run_goes_on(
    algo, game, flags, notice, capsys
):
    rl.train(algo, game, **{"minutes": 1e-6} | flags)
    said = [line for line in capsys.readouterr().err.splitlines() if "no effect" in line]
    assert [line.startswith(notice) for line in said] == ([True] if notice else [])


@extra("dev", "IPython")
def test_a_width_for_ones_own_network_and_a_notebook_log_in_a_terminal_have_no_effect(capsys):
    rl.train("dqn", OneRoom, network=lambda _: nn.Linear(1, 4), log="notebook", **QUICK)
    err = capsys.readouterr().err
    assert "--hidden has no effect" in err and "--log notebook has no effect" in err


def test_a_new_setting_may_have_a_negative_default(monkeypatch):
    @dataclasses.dataclass(frozen=True)
    class Mine(rl.DQNConfig):
        floor: float = -1.0

    monkeypatch.setitem(rl.AGENTS, "dqn", rl.AGENTS["dqn"]._replace(config=Mine))
    assert rl.load(rl.train("dqn", OneRoom, **QUICK)).config["floor"] == -1


class Large(OneRoom):
    def __init__(self, seen=OneRoom.observation_space, actions=TWO, length=3):
        super().__init__(length=length)
        self.observation_space, self.action_space = seen, actions

    def reset(self, **how):
        super().reset(**how)
        return np.zeros(self.observation_space.shape, self.observation_space.dtype), {}

    def step(self, action):
        obs = np.zeros(self.observation_space.shape, self.observation_space.dtype)
        return obs, *super().step(0)[1:]


@pytest.mark.parametrize(
    "algo, game, flags, advice",
    [
        ("dqn", OneRoom, {"hidden": 16_384}, "Lower --hidden"),
        ("dqn", lambda: Large(spaces.Discrete(10**10)), {}, "10,000,000,000 inputs"),
        ("a3c", lambda: Large(actions=spaces.Discrete(10**9)), {}, "1,000,000,000 actions"),
        ("dqn", lambda: Large(actions=spaces.MultiDiscrete([10] * 20)), {}, "Use --algo ppo"),
    ],
)
def test_what_is_beyond_a_limit_is_refused_before_any_play(algo, game, flags, advice, monkeypatch):
    monkeypatch.setattr(rl, "random_play", None)
    with pytest.raises(rl.UserError, match=advice):
        rl.train(algo, game, **flags)


@slow
def test_reinforce_takes_large_episodes_fewer_at_a_time_or_refuses_what_was_asked_for(capsys):
    game = functools.partial(Large, spaces.Box(0, 1, (50_000,)), length=1000)  # 0.2 GB an episode
    config = rl.read_config(rl.train("reinforce", game, hidden=1, steps=5, episode_cap=1000))
    assert (config["copies"], config["batch_episodes"]) == (5, 5)
    assert "--copies is 5" in capsys.readouterr().err
    with pytest.raises(rl.UserError, match="GB.*Lower --copies"):
        rl.train("reinforce", game, copies=10_000)


def test_symbols_get_their_own_defaults_and_a_flag_still_wins():
    def n_step(game, **flags):
        return learner("dqn", game, **flags).config["n_step"]

    assert n_step("Blackjack-v1") == n_step("FrozenLake-v1") == 1 < n_step("CartPole-v1")
    assert n_step("FrozenLake-v1", n_step=7) == 7


def test_python_callers_get_the_same_checks():
    one = OneRoom()
    for how, advice in [
        ({"gama": 0.9}, "no setting --gama"),
        ({"double": "no"}, "True or False"),
        ({"init_from": 5}, "does not exist"),
        ({"env": one}, "Pass a function"),
        ({"env": lambda: one}, "one game every time"),
        ({"network": lambda shape: nn.Unflatten(1, (2, 2))}, "Flatten it"),
    ]:
        with pytest.raises(rl.UserError, match=advice):
            rl.train("dqn", **how)
    for how, advice in [({"skip": 0}, "--skip must be"), ({"gamma": 1}, "no setting gamma")]:
        with pytest.raises(rl.UserError, match=advice):
            rl.make_env(**how)


@pytest.mark.parametrize("typed", ["0:1,1e3:0.1", "0:1 1_000:.1", [[0, 1], (1000, 0.1)]])
def test_a_schedule_can_be_typed_or_listed(typed):
    assert rl.read_schedule("", typed) == ((0, 1), (1000, 0.1))


# == Files ==


def test_a_run_holds_its_files_and_every_setting(run):
    assert all((run / name).stat().st_size for name in rl.RUN_FILES)
    config = json.loads((run / "config.json").read_text())
    assert config.items() >= {"format": 1, "env": "CartPole-v1", "stop_at": 475, **QUICK}.items()
    assert config.keys() >= vars(rl.DQNConfig()).keys() and "torch" in config["versions"]
    assert column(run, "step")[-1] == 320 and column(run, "eval_score")


def test_no_run_overwrites_another(run, capsys):
    before = contents(run)
    assert "--resume run" in refusal(capsys, "train --algo dqn --out run")
    assert contents(run) == before
    assert rl.train("dqn", OneRoom, **QUICK) != rl.train("dqn", OneRoom, **QUICK)


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def flip_a_weight(path):
    data = bytearray(path.read_bytes())
    data[data.index(torch.load(path)["weights"]["head.weight"].numpy().tobytes())] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path: path.write_bytes(path.read_bytes()[:999]),
        lambda path: path.write_bytes(b""),
        lambda path: path.unlink(),
        lambda path: torch.save(nn.Linear(1, 1).state_dict(), path),
        lambda path: torch.save(Trap(), path),
        flip_a_weight,
    ],
)
@pytest.mark.parametrize("name, line", [("best.pt", "eval run"), ("last.pt", "train --resume run")])
def test_a_damaged_or_foreign_checkpoint_is_refused_untouched(run, capsys, spoil, name, line):
    spoil(run / name)
    before = contents(run)
    assert name in refusal(capsys, line)
    assert contents(run) == before and not Path("sprung").exists()


@pytest.mark.parametrize("name", ["last.pt", "best.pt"])
def test_another_runs_checkpoint_is_refused(run, capsys, name):
    shutil.copy(rl.train("dqn", seed=1, **QUICK) / name, run)
    assert "not from this run" in refusal(capsys, "train --resume run")


def test_a_table_that_is_open_in_a_spreadsheet_does_not_end_the_run(run, monkeypatch, capsys):
    def replace(draft, path, real=os.replace):
        if Path(path).name == "metrics.csv":
            raise PermissionError("in use")
        real(draft, path)

    monkeypatch.setattr(os, "replace", replace)
    monkeypatch.setattr(time, "sleep", lambda _: None)
    assert cli("train --resume run --steps 640") == 0 and last(run)["state"]["steps"] == 640
    assert "metrics.csv: in use" in capsys.readouterr().err


def test_a_virus_scanner_that_holds_each_file_for_a_moment_ends_no_run(run, monkeypatch, capsys):
    refusals = itertools.cycle([True, True, False])

    def replace(draft, path, real=os.replace):
        if next(refusals):
            raise PermissionError("in use")
        real(draft, path)

    monkeypatch.setattr(os, "replace", replace)
    assert cli("train --resume run --steps 640") == 0 and last(run)["state"]["steps"] == 640
    assert column(run, "step")[-1] == 640 and "in use" not in capsys.readouterr().err


def link(path, target, make=os.symlink):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).unlink(missing_ok=True)
    make(Path(target).resolve(), path)


@posix
@pytest.mark.parametrize("make", [os.symlink, os.link])
def test_no_linked_file_of_a_run_is_written_through(run, make):
    names = [f".{name}.part" for name in rl.RUN_FILES]
    names += [".lock", "curves.png", "metrics.csv", "snapshots/400.pt", "snapshots/.500.pt.part"]
    Path("precious").write_text("mine")
    for name in names[: None if make is os.link else -2]:
        link(run / name, "precious", make)
    assert cli("train --resume run --steps 640") == 0 and last(run)["state"]["steps"] == 640
    assert Path("precious").read_text() == "mine"


@posix
@pytest.mark.parametrize("name", ["snapshots", "tensorboard", "wandb", "tensorboard/events"])
@extra("tensorboard", "tensorboard")
@extra("wandb", "wandb")
def test_a_link_that_leads_out_of_a_run_is_refused(run, name, capsys):
    Path("elsewhere").mkdir()
    shutil.rmtree(run / "snapshots")
    link(run / name, "elsewhere")
    line = "train --resume run --steps 640 --log tensorboard wandb"
    assert f"{name} is a link" in refusal(capsys, line) and not os.listdir("elsewhere")


@pytest.mark.parametrize(
    "changes",
    [
        {"spaces": {"observation": [2_000_000_000], "action": 2}},
        {"spaces": {"observation": [4], "action": 2_000_000_000}},
        {"spaces": {"observation": [3_000_000], "action": 2}, "hidden": 16_000},
    ],
)
def test_a_run_that_asks_for_a_huge_network_is_refused(run, changes, capsys):
    best = torch.load(run / "best.pt")
    torch.save(best | {"config": best["config"] | changes}, run / "best.pt")
    assert "the limit is" in refusal(capsys, "eval run")
    rl.write_config(run, rl.read_config(run) | changes)
    assert refusal(capsys, "train --resume run")


@slow
def test_a_tilde_is_the_home_folder(monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(Path("home").resolve()))
    rl.train("dqn", out="~/a", **QUICK)
    rl.train(resume="~/a", steps=328)
    rl.train("dqn", out="~/b", init_from="~/a", **QUICK)
    assert rl.load("~/a") and cli("plot ~/a --out=~/a.png") == cli("extract dqn --out=~/a.py") == 0
    assert os.listdir() == ["home"] and sorted(os.listdir("home")) == ["a", "a.png", "a.py", "b"]


def test_a_newer_format_asks_for_an_upgrade(run, capsys):
    rl.write_config(run, rl.read_config(run) | {"format": rl.FORMAT + 1})
    assert "Upgrade" in refusal(capsys, "train --resume run")


@posix
@slow
def test_a_full_disk_leaves_the_last_checkpoint(run, capsys):
    import resource

    before, limits = (run / "last.pt").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) + 2000, limits[1]))
    try:
        assert cli("train --resume run --steps 1600") == 2
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "cannot write run/last.pt" in capsys.readouterr().err.splitlines()[-1]
    assert last(run)["state"]["steps"] == 320 and not list(run.glob("*.part"))
    assert cli("eval run --episodes 1") == cli("train --resume run --steps 640") == 0


RELEASED = HERE.parent / ".ci" / "released"
RELEASED_RUNS = [p.parent.relative_to(RELEASED).as_posix() for p in RELEASED.rglob("last.pt")]


def released_runs(marks):
    runs = [pytest.param(name, marks=marks.get(name, ())) for name in sorted(RELEASED_RUNS)]
    return pytest.mark.parametrize("name", runs)


def released(name):
    """A copy of a run that a release wrote, and the name of its game."""
    shutil.copy(RELEASED / "xjump.toml", ".")
    shutil.copy(RELEASED / "games.py", ".")
    run = Path(copy_folder(RELEASED / name, "run"))
    return run, json.loads((run / "config.json").read_text())["env"]


@released_runs({"dqn-mario": mario})
@slow
def test_a_released_run_gives_the_actions_that_its_release_gave(name):
    run, env = released(name)
    policy, played = rl.load(run), np.load(run / "played.npz")
    policy.reset(0)
    for obs, action, bars in zip(played["observations"], played["actions"], played["bars"]):
        assert policy(obs) == approx(action, abs=1e-5)
        assert [bar for bar, _ in policy.bars()] == approx(bars, abs=1e-4)
    assert cli("plot run") == 0
    if "desktop" not in name:  # where no seed repeats an episode
        game = rl.game_of(policy.config, env)()
        seen = [game.reset(seed=0)[0], *(game.step(action)[0] for action in played["actions"])]
        np.testing.assert_allclose(seen[:-1], played["observations"], atol=1e-5)


@released_runs({"dqn-mario": mario, "dqn-desktop": desktop})
@slow
def test_a_released_run_resumes_with_its_replay_and_optimiser_whole(name):
    run, env = released(name)
    before, stored = torch.load(RELEASED / name / "last.pt"), rl.read_config(run)
    rl.train(resume=run, env=env)  # its budget is spent, so this only loads and saves
    torch.testing.assert_close(
        *(
            {k: v for k, v in saved["state"].items() if k != "replay"}
            for saved in (last(run), before)
        ),
        rtol=0,
        atol=0,
    )
    if replay := before["state"].get("replay"):
        again = last(run)["state"]["replay"]
        torch.testing.assert_close(again["columns"], replay["columns"], rtol=0, atol=0)
        assert (again["written"], again.get("highest")) == (
            replay["written"],
            replay.get("highest"),
        )
    assert last(run)["progress"] == before["progress"]
    assert rl.read_config(run) | {"code": 0} == stored | {"device_used": "cpu", "code": 0}
    rl.train(resume=run, env=env, steps=360)
    assert updates(last(run)["state"]) > updates(before["state"]) > 0
    earlier = column(RELEASED / name, "step")
    assert column(run, "step")[: len(earlier)] == earlier


def test_a_released_scripts_folder_and_folder_of_seeds_still_plot():
    rl.plot([RELEASED / "script", RELEASED / "dqn-seeds"], "old.png")
    assert Path("old.png").stat().st_size > 10_000


def test_a_released_profile_reads_the_scores_that_it_was_shown():
    profile = rl.read_profile(RELEASED / "xjump.toml")
    assert (profile.field, profile.keys) == ((16, 136, 512, 384), [["left", "right"], ["up"]])
    assert (profile.pause, profile.max_fall, len(profile.game_over)) == ("p", 0, 2)
    examples = tomllib.loads((RELEASED / "xjump.toml").read_text())["digits"]
    pictures = [rl.as_picture(example["picture"]) for example in examples]
    assert list(map(profile.digits.read, pictures)) == [0, 1, 123456789]


@pytest.mark.parametrize(
    "text",
    [
        "step;score;loss\r\n250;1,5;\r\n500;-2;1,00E-03\r\n;;\r\n",
        "\ufeffsep=,\nstep,score,loss,\n250,1.5,,\n\n500,-2,0.001,\n,,,\n",
        'Step\tScore\tloss\n250\t"1,5"\n500\t-2\t0,001\n',
        "notes,loss,score,step\nok.,,1.5,250\n,0.001,-2,500\n",
        '"step","score","loss"\n"500","-2","0,001"\n"250","1,5",""\n',
    ],
)
def test_metrics_that_a_spreadsheet_has_saved_read_as_before(text):
    Path("metrics.csv").write_bytes(text.encode())
    rows = [{"step": 250, "score": 1.5}, {"step": 500, "score": -2, "loss": 0.001}]
    assert rl.read_metrics(Path()) == rows


@pytest.mark.parametrize(
    "data, cause",
    [
        (b"step;score\n1.000;2,5", "1.000"),
        (b'step,score\n1,2.5\n2,"1,234"', "1,234"),
        ("step,score\n1,2".encode("utf-16"), "UTF-8"),
    ],
)
def test_metrics_that_could_be_misread_are_refused_with_the_cause(data, cause):
    Path("metrics.csv").write_bytes(data)
    with pytest.raises(rl.UserError, match=cause):
        rl.read_metrics(Path())


# == Fingerprints ==


def test_a_fingerprint_follows_the_code_but_not_its_comments():
    def of(text):
        exec(text, names := {"__name__": "game"})
        return rl.fingerprint(names["f"])

    plain = of("def g(x):\n return 2 * x\ndef f(x):\n return g(x)")
    assert plain == of("def g(x):\n 'Twice.'\n # why\n return 2 * x\n\ndef f(x):\n return g(x)")
    assert plain != of("def g(x):\n return 3 * x\ndef f(x):\n return g(x)")
    assert rl.fingerprint(times(2)) == rl.fingerprint(times(2)) != rl.fingerprint(times(3))
    assert rl.fingerprint(lambda: gym.make("A-v0")) != rl.fingerprint(lambda: gym.make("B-v0"))


def test_an_edit_of_a_loss_changes_that_agents_code_alone_and_a_resume_says_so(
    run, monkeypatch, capsys
):
    before = {algo: rl.agent_code(algo, None) for algo in rl.AGENTS}
    loss = rl.dqn_loss
    monkeypatch.setattr(rl, "dqn_loss", lambda *how: loss(*how[:3], double=False))
    assert [algo for algo in rl.AGENTS if rl.agent_code(algo, None) != before[algo]] == ["dqn"]
    assert cli("train --resume run --steps 400") == 0
    assert "code has changed" in capsys.readouterr().err
    assert rl.read_config(run)["code"]["agent"] not in (before["dqn"], rl.agent_code("dqn", None))


# == Policies ==


def test_a_loaded_policy_plays_the_plain_game_as_the_saved_network_would(run):
    policy, game = rl.load(run), gym.make("CartPole-v1")
    policy.reset()
    torch.testing.assert_close(policy.network.state_dict(), torch.load(run / "best.pt")["weights"])
    for obs, _ in rl.play(game, policy, 0):
        assert policy(obs) == policy.network(tensor(obs)[None]).argmax()


def test_a_policy_draws_each_action_as_often_as_it_says():
    network = policy_of([0.0, 0, math.log(2)], [0.0, math.log(3)])
    policy = rl.Policy(network, {"spaces": {"action": [3, 2]}})
    policy.reset(*range(4000))
    first, second = np.transpose(policy.act(np.ones((4000, 1))))
    shares = np.append(np.bincount(first), np.bincount(second)) / 4000
    assert shares == approx([0.25, 0.25, 0.5, 0.25, 0.75], abs=0.03)


def test_snapshots_are_kept_and_can_be_played(run):
    assert sorted(os.listdir(run / "snapshots")) == ["100.pt", "200.pt", "300.pt"]
    assert cli("eval run/snapshots/200.pt --episodes 1") == 0


@pytest.mark.parametrize("name", ["trap.py:Game", "trap:CartPole-v1"])
def test_a_run_never_makes_us_execute_its_game(run, capsys, monkeypatch, name):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("trap.py").write_text("import os; os.mkdir('sprung')")
    rl.write_config(run, rl.read_config(run) | {"env": name})
    best = torch.load(run / "best.pt")
    torch.save(best | {"config": best["config"] | {"env": name}}, run / "best.pt")
    for line in ("eval run", "watch run --record a.gif", "train --resume run"):
        assert "--env" in refusal(capsys, line)
    assert rl.load(run) and not Path("sprung").exists()


def test_a_game_of_another_shape_is_refused(run, capsys):
    assert "--env CartPole-v1" in refusal(capsys, "eval run --env Acrobot-v1")


def test_a_target_that_acts_is_the_policy_and_both_networks_are_resumed():
    run = rl.train("dqn", OneRoom, target_acts=True, target_every=10**6, epsilon=0, **QUICK)
    saved, policy = last(run)["state"], rl.load(run)
    assert not torch.equal(saved["network"]["head.bias"], saved["target"]["head.bias"])
    torch.testing.assert_close(policy.network.state_dict(), saved["target"])
    replay = saved["replay"]["columns"]
    acted = replay["next"] != torch.arange(len(replay["next"]))
    assert set(replay["action"][acted].tolist()) == {policy(np.ones(1))}
    state = resumed(run, OneRoom, {}).learner.state
    for name in ("network", "target"):
        torch.testing.assert_close(getattr(state, name).state_dict(), saved[name])


@pytest.mark.parametrize("algo", rl.AGENTS)
@slow
def test_a_students_own_encoder_trains_resumes_and_loads(algo):
    def network(shape):
        return nn.Sequential(nn.Linear(shape[0], 7), nn.Tanh())

    run = rl.train(algo, OneRoom, network=network, steps=1000)
    rl.train(resume=run, env=OneRoom, network=network, steps=3000)
    assert next(rl.load(run, network=network).network.parameters()).shape == (7, 1)
    with pytest.raises(rl.UserError, match="network="):
        rl.load(run)


# == Evaluation ==


def test_eval_prints_one_object_of_whole_episodes(run, capsys):
    def scores(flags):
        assert cli(f"eval run --episodes 30 --json {flags}") == 0
        return json.loads(capsys.readouterr().out)

    first = scores("")
    assert len(first["returns"]) == 30 and first["returns"] == first["lengths"]  # CartPole pays 1
    assert (first["mean"], first["std"]) == (np.mean(first["returns"]), np.std(first["returns"]))
    assert first == scores("--seed 0") != scores("--seed 1")


def test_evaluation_sets_the_discounted_return_beside_the_prediction():
    policy = rl.load(rl.train("dqn", OneRoom, gamma=0.5, steps=1600))
    (episode,) = rl.evaluate(policy, [rl.make_env(OneRoom)], 1)
    assert (episode.score, episode.length) == (3, 3)
    assert episode.real_return == approx(1.75 + episode.value / 8)  # it goes on past a time-out
    assert episode.value == approx(policy.network(torch.ones(1, 1)).max().item())


class Wall(OneRoom):
    """Every step costs 1 and changes nothing, until the game ends itself, if it does."""

    played = 0

    def step(self, action):
        Wall.played += 1
        obs, _, *rest = super().step(action)
        return obs, -1.0, *rest


def test_every_step_of_a_stuck_policy_is_played():
    agent = learner("dqn", lambda: Wall(length=None))
    Wall.played = 0
    episodes = rl.evaluate(agent.policy, [agent.game], 3)
    assert [episode.score for episode in episodes] == [-5000] * 3 and Wall.played == 15_000


# == Experiments ==


def made_up(name, run, scores, **changes):
    """A run's folder with these evaluation scores, at the steps 10, 20 and so on."""
    rl.write_config(Path(name), rl.read_config(run) | changes)
    rows = [{"step": 10 * t, "score": s, "eval_score": s} for t, s in enumerate(scores, 1)]
    rl.write_metrics(Path(name), rows)


def labels(*names):
    return [(label, len(runs)) for label, runs in rl.experiments_of(names)]


def test_only_runs_that_differ_in_nothing_but_seed_and_budget_are_one_experiment(run, capsys):
    code = rl.read_config(run)["code"]
    made_up("all/a", run, [1])
    made_up("all/b", run, [1], seed=1, steps=9)
    made_up("all/c", run, [1], label="mine")
    made_up("all/d", run, [1], n_step=1)
    assert labels("all") == [("dqn n_step=5", 2), ("mine", 1), ("dqn n_step=1", 1)]
    assert not capsys.readouterr().err
    for change in [
        {"code": code | {"agent": "edited"}},
        {"code": code | {"game": "other"}},
        {"spaces": {"observation": [5], "action": 2}},
    ]:
        made_up("other", run, [1], seed=1, **change)
        (first, _), (second, _) = labels("all/a", "other")
        assert first != second and "differs" in capsys.readouterr().err


def test_runs_that_share_a_seed_are_mentioned_and_one_named_twice_counts_once(run, capsys):
    assert labels(run, "./run") == [("dqn", 1)] and not capsys.readouterr().err
    made_up("again", run, [1])
    assert labels(run, "again") == [("dqn", 2)] and "share the seed 0" in capsys.readouterr().err


def test_released_runs_record_no_code_and_are_still_seeds_of_one_experiment():
    for name, seed in [("a", 0), ("b", 1)]:
        copy_folder(HERE.parent / ".ci/released/dqn", name)
        config = json.loads(Path(name, "config.json").read_text())
        Path(name, "config.json").write_text(json.dumps(config | {"seed": seed}))
    assert labels("a", "b") == [("dqn", 2)]


def test_a_pattern_or_a_folder_stands_for_the_runs_in_it_and_other_files_are_passed_over(run):
    for name in ("study/x/seed-0", "study/y"):
        made_up(name, run, [1])
    Path("study/figure.pdf").touch()
    wanted = [Path("study/x/seed-0"), Path("study/y")]
    assert rl.find_runs("study") == rl.find_runs("study/*") == wanted
    assert rl.find_runs(sorted(Path("study").iterdir())) == wanted
    with pytest.raises(rl.UserError, match="does not exist"):
        rl.find_runs("study/z*")


# == Scoring runs ==


def test_the_table_has_means_standard_errors_and_the_seeds_that_reached_the_goal():
    group = {"label": "full", "goal": 475.0, "seeds": [0, 1, 2], "last": [100, 200, 300]}
    group |= {"best": [500, 500, 500], "steps_to_goal": [2000, None, 4000]}
    header, rule, row, *_ = rl.table_of([group]).splitlines()
    assert len(header) == len(rule) == len(row)
    cells = [cell.strip() for cell in row.strip("|").split("|")]
    assert cells == ["full", "3", "200.0 ± 57.7", "500.0 ± 0.0", "3,000 ± 1,000 (2 of 3)"]


def always(run, name, action):
    """Make the policy in one of a run's files take this action."""
    saved = torch.load(run / name)
    saved["weights"]["head.bias"][1 + action] = 1e3
    torch.save(saved, run / "edited.pt")
    os.replace(run / "edited.pt", run / name)


def test_eval_ranks_experiments_and_tells_the_last_policy_from_the_best(capsys):
    for label, last_action in [("collapsed", 0), ("steady", 1)]:
        run = rl.train("dqn", mine("OneRoom"), out=f"study/{label}", label=label, **QUICK)
        always(run, "best.pt", 1)
        always(run, "last.pt", last_action)
    made_up(run, run, [0, 3, 3], stop_at=2.5)
    game = f"--env {mine('OneRoom')} --episodes 2"
    capsys.readouterr()
    assert cli(f"eval study/* {game} --json") == 0
    groups = json.loads(capsys.readouterr().out)["groups"]
    told = [(g["label"], g["seeds"], g["last"], g["best"], g["steps_to_goal"]) for g in groups]
    assert told == [("steady", [0], [3], [3], [20]), ("collapsed", [0], [0], [3], [None])]
    assert rl.evaluate_run("study", env=OneRoom, episodes=2)["groups"] == groups
    assert cli(f"eval study/collapsed {game}") == 0
    assert re.findall(r"Score (\d)", capsys.readouterr().out) == ["3", "0"]
    assert rl.evaluate_run(["study/steady"], env=OneRoom, episodes=1).keys() == {"groups"}


def test_a_run_with_an_own_network_is_scored_and_recorded_on_one_thread():
    threads = []

    class Encoder(nn.Linear):
        def forward(self, obs):
            threads.append(torch.get_num_threads())
            return super().forward(obs)

    def network(shape):
        return Encoder(shape[0], 8)

    run = rl.train("dqn", network=network, **QUICK)
    torch.set_num_threads(2)
    result = rl.evaluate_run(run, network=network, episodes=1, seed=3)
    assert threads[-1] == 1 and torch.get_num_threads() == 2
    assert result.keys() == {"mean", "std", "returns", "lengths"}
    assert rl.record(run, "film.gif", network=network, seed=3) == result["mean"]
    assert Image.open("film.gif").n_frames > 5


# == Charts ==


@pytest.fixture
def drawn(monkeypatch):
    import matplotlib.figure

    figures = []
    monkeypatch.setattr(matplotlib.figure.Figure, "savefig", lambda f, *_, **__: figures.append(f))
    return figures


def test_a_mean_and_its_band_end_with_the_first_seed_and_the_others_go_on_alone(run, drawn, capsys):
    made_up("a", run, [0, 10])
    made_up("b", run, [4, 30, 50], seed=1)
    assert cli("plot a b") == 0
    panel = drawn[0].axes[1]
    mean, tail = (line.get_xydata().tolist() for line in panel.lines)
    assert mean == [[10, 2], [20, 20]] and tail == [[20, 30], [30, 50]]
    band, *ends = panel.collections
    assert set(band.get_paths()[0].vertices[:, 1].round(9)) == {0, 4, 10, 30}  # errors of 2 and 10
    assert [end.get_offsets().tolist() for end in ends] == [[[20, 10]], [[30, 50]]]
    assert (panel.get_xlabel(), panel.get_ylabel()) == ("time steps", "episode return")
    assert "standard error" in drawn[0].legends[0].get_title().get_text()
    assert cli("plot b --columns score --smooth 2") == 0
    assert drawn[1].axes[0].lines[0].get_ydata().tolist() == [4, 17, 40]
    assert "Choose among eval_score, score, step" in refusal(capsys, "plot a --columns scare")


def test_the_folders_of_scripts_are_seeds_if_they_have_one_parent(run, drawn):
    for name, score in [("a/0", 1), ("a/1", 3), ("b/0", 9)]:
        rl.write_metrics(Path(name), [{"step": 5, "score": score}])
    assert cli("plot a/0 a/1 b/0 run") == 0
    *scripts, ours = drawn[0].axes[0].lines
    told = [(line.get_label(), *line.get_ydata()) for line in scripts]
    assert told == [("a/* (2 seeds)", 2), ("b/*", 9)] and ours.get_label() == "dqn"


@slow
def test_the_legend_of_fifty_experiments_covers_nothing_and_no_two_look_alike(run, drawn):
    for i in range(50):
        made_up(f"sweep/{i}", run, [i, i], lr=(i + 1) / 7000, hidden=i + 1)
    rl.plot("sweep", "sweep.png")
    (figure,) = drawn
    figure.draw_without_rendering()
    legend, panel = figure.legends[0].get_window_extent(), figure.axes[0].get_window_extent()
    assert figure.bbox.contains(*legend.p0) and figure.bbox.contains(*legend.p1)
    assert legend.y1 < panel.y0 and panel.height > 2 * figure.dpi
    assert len({(x.get_color(), str(x._unscaled_dash_pattern)) for x in figure.axes[0].lines}) == 50


@pytest.mark.parametrize("decay, last_rate", [(0, None), (160, 1e-4 * 160 / 312)])
def test_the_curves_show_the_learning_rate_if_it_falls(decay, last_rate, drawn):
    rl.train("dqn", OneRoom, lr=1e-4, lr_decay=decay, **QUICK)
    panels = {panel.get_title(): panel for panel in drawn[-1].axes}
    assert any("discounted return" in title for title in panels)
    assert ("learning rate" in panels) == bool(decay)
    if decay:
        assert panels["learning rate"].lines[0].get_ydata()[-1] == approx(last_rate)


@pytest.mark.parametrize("backend", ["no-such-backend", "module://no_such_module", "svg"])
@slow
def test_a_chart_needs_no_backend_and_leaves_the_users_own(run, backend):
    code = """
import os, rlgames
rlgames.plot("run", "a.png")
import matplotlib
print(os.environ["MPLBACKEND"], dict.get(matplotlib.rcParams, "backend"))
"""
    named, chosen, *_ = python(code, MPLBACKEND=backend).split()
    assert Path("a.png").exists() and named == backend
    assert (chosen == backend) == (backend != "no-such-backend")


# == Recordings ==


@pytest.mark.parametrize("name", ["a.gif", "new/a.webp"])
def test_a_recording_moves_and_lights_the_action_taken(run, name):
    assert cli(f"watch run --record {name}") == 0
    with Image.open(name) as film:
        assert film.n_frames > 3
        bars = np.array(film.convert("RGB"), int)[-70:]
    lit = np.flatnonzero((abs(bars - (255, 170, 40)).max(2) < 30).any(0))
    assert len(lit) > 100 and (lit.max() < 180 or lit.min() > 180)


@pytest.mark.parametrize("algo, thought", [("dqn", "q_values"), ("reinforce", "probabilities")])
def test_the_best_episode_is_kept_with_what_the_policy_saw_and_thought(algo, thought, monkeypatch):
    played, evaluate = [], rl.evaluate
    monkeypatch.setattr(rl, "evaluate", lambda *how: played.append(evaluate(*how)) or played[-1])
    run = rl.train(algo, steps=640)
    episode, game = np.load(run / "best_episode.npz"), gym.make("CartPole-v1")
    best = max(played[-1], key=lambda episode: episode.score)
    assert episode["rewards"].sum() == best.score > min(e.score for e in played[-1])
    actions = iter(episode["actions"])
    seen = [game.reset(seed=best.seed)[0], *(game.step(action)[0] for action in actions)]
    assert np.array_equal(seen[:-1], episode["observations"])
    out = rl.load(run).network(tensor(episode["observations"]))
    out = out if algo == "dqn" else out.base_dist.probs[:, 0]
    np.testing.assert_allclose(episode[thought], out.detach(), atol=1e-5)


def test_a_huge_best_episode_keeps_its_first_observations_and_all_its_rewards(monkeypatch, capsys):
    monkeypatch.setattr(rl, "TRANSCRIPT_BYTES", 10 * (4 + 2 * 4))
    episode = np.load(rl.train("dqn", lambda: OneRoom(length=50), **QUICK) / "best_episode.npz")
    assert [len(episode[k]) for k in ("observations", "q_values", "rewards")] == [10, 10, 50]
    assert "the first 10 observations" in capsys.readouterr().err


def test_a_best_episode_that_does_not_repeat_is_owned_up_to(capsys):
    class Unseeded(OneRoom):
        def step(self, action):
            return np.ones(1), np.random.rand(), True, False, {}

    score = np.load(rl.train("dqn", Unseeded, **QUICK) / "best_episode.npz")["rewards"].sum()
    assert f"its seed now gave {score:.5g}" in capsys.readouterr().err


def test_the_bars_of_a_policy_agent_are_each_heads_probabilities():
    game = functools.partial(Match, TWO, spaces.MultiDiscrete([2, 3]))
    policy = rl.load(rl.train("reinforce", game, steps=64))
    first, second = policy(rl.make_env(game).reset()[0])
    bars, taken = zip(*policy.bars())
    assert (sum(bars[:2]), sum(bars[2:])) == approx((1, 1))
    assert np.flatnonzero(taken).tolist() == [first, 2 + second]


def test_a_continuous_action_is_kept_and_drawn_as_its_mean_and_spread():
    run = rl.train("ppo", "Pendulum-v1", steps=64, episode_cap=5, copies=2, rollout=16)
    episode, policy = np.load(run / "best_episode.npz"), rl.stored_policy(run)
    pi, _ = policy.network(tensor(episode["observations"]))
    np.testing.assert_allclose(episode["means"], 2 * pi.mean.detach(), atol=1e-5)  # it has ±2
    np.testing.assert_allclose(episode["spreads"], 2 * pi.stddev.detach(), atol=1e-5)
    np.testing.assert_allclose(episode["actions"], episode["means"], atol=1e-5)

    policy.network.actor.load_state_dict(
        {"layer.weight": torch.zeros(1, 64), "layer.bias": tensor([0.5])}
        | {"log_std": tensor([0.25]).log()}
    )
    game = rl.WithBars(rl.make_env(run=run), policy, 100)
    assert policy(game.reset()[0]) == approx([1])
    strip = game.render()[-70:, 50]
    line, band = (np.flatnonzero((strip == colour).all(1)) for colour in (rl.ORANGE, rl.GREY))
    assert (band.min(), line.mean(), band.max()) == approx((27.5, 33, 38.5), abs=1)  # of 22 to 66


def test_mujoco_with_no_screen_names_the_way_out(monkeypatch):
    monkeypatch.setattr(rl, "has_screen", lambda: False)
    monkeypatch.delenv("MUJOCO_GL", raising=False)
    game = Mock(render_mode="rgb_array", unwrapped=Mock(["mujoco_renderer"]))
    with pytest.raises(rl.UserError, match="MUJOCO_GL"):
        rl.check_pictures(game, in_window=False)
    monkeypatch.setenv("MUJOCO_GL", "egl")
    rl.check_pictures(game, in_window=False)


def test_the_main_job_and_its_recording_need_no_opencv(monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)
    assert (rl.train("dqn", **QUICK) / "best.gif").exists()


def test_watch_and_render_draw_in_a_window(run, monkeypatch):
    import pygame

    shown = []
    monkeypatch.setattr(pygame.display, "flip", lambda: shown.append(pygame.display.get_surface()))
    assert cli("watch run") == 0 and len(shown) > 5
    shown.clear()
    assert cli("train --resume run --steps 336 --render") == 0 and len(shown) > 5


def test_pictures_that_cannot_be_made_are_refused(run, capsys, monkeypatch):
    assert ".gif" in refusal(capsys, "watch run --record a.txt")
    assert ".png" in refusal(capsys, "plot run --out a.txt")
    assert "nowhere does not exist" in refusal(capsys, "plot run nowhere")
    monkeypatch.setattr(rl, "has_screen", lambda: False)
    monkeypatch.delenv("SDL_VIDEODRIVER")
    assert "--record" in refusal(capsys, "watch run")


@atari
def test_bars_are_named_where_the_game_names_its_actions():
    class Named(OneRoom):
        actions = enum.IntEnum("Actions", ["stay", "go"], start=0)

    assert rl.action_names(rl.make_env(Named), False) == ["stay", "go"]
    assert rl.action_names(rl.make_env(OneRoom), False) == []
    assert rl.action_names(rl.make_env("ALE/Breakout-v5"), True)[:2] == ["NOOP", "FIRE"]
    keys = rl.make_env(str(XJUMP))
    assert rl.action_names(keys, True) == ["-", "left", "right", "-", "up"]
    assert rl.action_names(keys, False)[3] == "left up"
    policy = learner("dqn", Sized, env_args={"length": 1}).policy
    pictures = []
    for names in ({}, {"actions": ["stay", "go"]}):
        game = rl.make_env(type("Named", (Sized,), names), env_args={"length": 1})
        game.reset()
        pictures.append(rl.WithBars(game, policy, 100).render())
    assert pictures[1][len(pictures[0]) :].max() > 200  # a strip with writing in it


# == Logs ==


@extra("tensorboard", "tensorboard")
def test_tensorboard_reads_back_the_rows_also_across_a_resume():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = rl.train("dqn", OneRoom, log="tensorboard", **QUICK)
    rl.train(resume=run, env=OneRoom, steps=640)
    events = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in events] == approx(column(run, "loss"))
    assert events[-1].step == 640


@extra("wandb", "wandb")
def test_wandb_gets_the_rows_offline():
    run = rl.train("dqn", OneRoom, log=["wandb"], **QUICK)
    (log,) = run.glob("wandb/offline-run-*/*.wandb")
    assert b"eval_score" in log.read_bytes()
    assert str(column(run, "loss")[-1]).encode() in log.read_bytes()


@pytest.mark.parametrize("algo", rl.AGENTS)
@slow
@extra("dev", "nbclient")
def test_a_notebook_trains_its_own_game_and_shows_one_picture(algo, monkeypatch):
    import nbclient
    import nbformat

    monkeypatch.setenv("PYTHONPATH", str(Path(rl.__file__).parent))
    code = f"""
import gymnasium, rlgames
class Mine(gymnasium.Wrapper): pass
game = lambda: Mine(gymnasium.make("CartPole-v1"))
run = rlgames.train("{algo}", game, steps=1000, log="notebook")
"""
    book = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)])
    nbclient.NotebookClient(book).execute()
    (picture,) = [out for out in book.cells[0].outputs if out.output_type == "display_data"]
    assert "image/png" in picture.data


@slow
@extra("dev", "nbclient")
def test_the_readmes_cell_runs_in_the_folder_above_a_clone(monkeypatch):
    import nbclient
    import nbformat

    Path("rlgames").mkdir()
    for name in ("rlgames.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(HERE.parent / name, "rlgames")
    site = Path("site").absolute()  # so that pip changes nothing in this environment
    site.mkdir()
    pip = {"TARGET": site, "NO_DEPS": 1, "NO_INDEX": 1, "NO_BUILD_ISOLATION": 0}  # 0 switches it on
    for name, value in pip.items():
        monkeypatch.setenv(f"PIP_{name}", str(value))
    monkeypatch.setenv("PYTHONPATH", str(site))
    (code,) = re.findall(r"(?s)```python\n(%pip.*?)```", README)
    cell = nbformat.v4.new_code_cell(code + "print(rlgames.__file__)")
    nbclient.NotebookClient(nbformat.v4.new_notebook(cells=[cell])).execute()
    printed = "".join(out.get("text", "") for out in cell.outputs)
    assert "Solved" in printed and str(site / "rlgames.py") in printed
    shown = {kind for out in cell.outputs for kind in out.get("data", ())}
    assert {"image/png", "image/gif"} <= shown


def test_a_log_is_added_by_one_row(monkeypatch):
    logged = []
    monkeypatch.setitem(rl.LOGS, "list", lambda *_: contextlib.nullcontext(logged.append))
    assert rl.read_metrics(rl.train("dqn", log="list", **QUICK)) == logged


# == The learner ==


@slow
def test_the_same_seed_gives_the_same_scores_and_another_does_not():
    runs = [rl.train("dqn", "Blackjack-v1", seed=seed, **QUICK) for seed in (0, 0, 1)]
    for name in ("score", "eval_score", "loss"):
        assert column(runs[0], name) == column(runs[1], name) != column(runs[2], name)


@pytest.mark.parametrize(
    "how, cause",
    [
        (lambda obs, reward: (obs * np.nan, reward), "an observation that is NaN"),
        (lambda obs, reward: (obs, np.inf), "a reward that is NaN or infinite"),
        (lambda obs, reward: (obs, 3e38), "the loss became NaN"),
    ],
)
def test_a_nan_stops_the_run_with_its_cause_and_leaves_a_good_checkpoint(how, cause):
    with pytest.raises(rl.UserError, match=cause):
        rl.train(
            "dqn", breaking(how, after=20), out="run", reward_scale=1, **QUICK | {"steps": 999}
        )
    assert all(weight.isfinite().all() for weight in last("run")["weights"].values())
    assert rl.load("run")(np.ones(1)) in (0, 1)


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x + torch.ones(2),
        lambda x: torch.ones(2)[x.long()],
        lambda x: nn.Linear(2, 1)(x),
        lambda x: copy.deepcopy(x)[:1].numpy(),
        lambda x: np.asarray(x),
        lambda x: torch.tensor(np.zeros(2), device=x.device),
    ],
)
def test_the_simulated_device_refuses_what_a_real_one_does(fault, monkeypatch):
    with SecondDevice("mps", monkeypatch):
        fault(torch.ones(2, device="mps").cpu())
        with pytest.raises((RuntimeError, TypeError), match="two devices|on the CPU|float64"):
            fault(torch.ones(2).to("mps"))


SHORT = {"dqn": {"warmup": 32}, "ppo": {"rollout": 4}, "reinforce": {"batch_episodes": 2}}
SHORT |= {"rbi": {"warmup": 32, "actors": 1}, "a3c": {"actors": 1}}


@pytest.mark.parametrize(
    "algo, game, device, flags",
    [
        ("dqn", "CartPole-v1", "mps", {"prioritized": True}),
        ("dqn", "Taxi-v4", "mps", {}),
        ("dqn", mine("Spot"), "mps", {}),
        ("dqn", mine("Spot"), "cuda", {}),
        ("dqn", mine("Spot"), "mps", {"bins": 11, "shift": 1, "encoder": "fine"}),
        ("reinforce", "Taxi-v4", "mps", {}),
        ("reinforce", "Pendulum-v1", "mps", {}),
        ("ppo", "Taxi-v4", "mps", {}),
        ("ppo", "Pendulum-v1", "mps", {}),
        ("ppo", mine("Spot"), "mps", {}),
        pytest.param("rbi", "Taxi-v4", "mps", {}, marks=slow),
        pytest.param("rbi", mine("Spot"), "cuda", {"lstm": True}, marks=slow),
        pytest.param("a3c", "CartPole-v1", "mps", {}, marks=slow),
    ],
    ids=lambda value: str(value).rpartition(":")[2],
)
def test_an_agent_updates_saves_and_resumes_on_a_second_device(
    algo, game, device, flags, monkeypatch
):
    monkeypatch.setattr(rl, "draw_curves", Mock())
    monkeypatch.setattr(rl.Kind, "quick_look", (2, 0))
    flags = SHORT[algo] | flags | {"copies": 2, "episode_cap": 6, "stop_at": math.inf}
    with SecondDevice(device, monkeypatch) as gpu:
        run = rl.train(algo, game, steps=96, device=device, **flags)
        counts = [gpu.updates]
        for place in ("cpu", device):
            rl.train(resume=run, env=game, steps=last(run)["state"]["steps"] + 64, device=place)
            counts.append(gpu.updates)
    if algo == "a3c":
        assert counts == [0, 0, 0] and rl.read_config(run)["device_used"] == "cpu"
    else:
        assert 0 < counts[0] == counts[1] < counts[2]
        assert rl.read_config(run)["device_used"] == device
    assert rl.load(run).device == CPU


def test_auto_takes_a_gpu_for_convolutions_alone_and_says_so(monkeypatch):
    with SecondDevice("mps", monkeypatch):
        seeing, small = learner("dqn", Spot), learner("dqn", OneRoom)
        assert "on device mps" in rl.heading(seeing.config, Path("run"))
        assert "on device cpu" in rl.heading(small.config, Path("run"))
        assert all(weight.is_contiguous() for weight in seeing.state.network.parameters())
        on_cpu = learner("dqn", Spot, device="cpu").state.network
        assert not all(weight.is_contiguous() for weight in on_cpu.parameters())

        wide = {"encoder": "dense", "hidden": 1024}
        assert learner("dqn", Spot, **wide).config["device_used"] == "mps"
        monkeypatch.setattr(rl.PixelKind, "real_time", True)
        assert learner("dqn", Spot, **wide).config["device_used"] == "cpu"


def test_each_copy_of_an_lstm_has_its_weights_put_in_one_block(monkeypatch):
    flattened = []
    monkeypatch.setattr(nn.LSTM, "flatten_parameters", lambda lstm: flattened.append(lstm))
    made = learner("rbi", OneRoom, lstm=True)
    assert made.state.target.lstm in flattened and made.policy.network.lstm in flattened


def test_sequences_are_indexed_by_64_bits_where_numpy_counts_in_32(monkeypatch):
    made = learner("rbi", OneRoom, lstm=True)
    replay = made.state.replay
    rows = replay.begin(np.ones((1, 1)))
    step = rl.Step(*np.ones((2, 1, 1))[:, 0], *np.zeros((2, 1), bool), np.ones((1, 1)), [])
    replay.add(rows, tensor([0]), step, 0.9)
    monkeypatch.setattr(np, "minimum", functools.partial(np.minimum, dtype=np.int32))
    q, _ = made.state.network(replay.sample(8, 1, CPU).obs)
    assert q.shape == (8, 2)


# == Keeping time ==


@pytest.fixture
def slow_game(monkeypatch):
    """A game whose step takes 10 ms, on a clock that moves for nothing else."""

    class Slow(OneRoom):
        steps = []  # for each, whether it was played without learning

        def step(self, action):
            Slow.steps.append(not any(f.name == "take" for f in traceback.extract_stack(limit=25)))
            return super().step(action)

    monkeypatch.setattr(time, "perf_counter", lambda: 0.01 * len(Slow.steps))
    return Slow


@pytest.mark.parametrize("length", [50, 400, None])
def test_minutes_hold_for_the_whole_command_and_a_slow_game_is_mostly_trained(
    length, slow_game, capsys
):
    run = rl.train("dqn", lambda: slow_game(length=length), minutes=1, hidden=8, batch_size=8)
    assert 50 <= time.perf_counter() <= 68
    after_random_play = slow_game.steps[slow_game.steps.index(False) :]
    assert np.mean(after_random_play) < 0.33
    assert bool(column(run, "eval_score")) == bool(length)
    assert "random play" in capsys.readouterr().err.splitlines()[0]


def test_in_a_quick_game_the_clock_has_no_say_in_when_a_policy_is_evaluated(monkeypatch):
    usual = rl.train("dqn", OneRoom, **QUICK | {"steps": 2400})
    monkeypatch.setattr(rl.Clock, "credit", lambda _: -1)  # as on a very busy computer
    hurried = rl.train("dqn", OneRoom, **QUICK | {"steps": 2400})
    assert len(column(usual, "value")) == 3 and column(hurried, "value") == column(usual, "value")


# == Judging ==


def test_the_policy_that_is_kept_is_the_one_that_was_judged_though_workers_go_on(monkeypatch):
    run, evaluate = (
        rl.run_in(Path("run"), learner("reinforce", OneRoom), rl.Clock(None)),
        rl.evaluate,
    )
    bias = run.learner.state.network.actor.layer.bias.data
    before = bias.clone()
    monkeypatch.setattr(rl, "evaluate", lambda *how: (bias.add_(1), evaluate(*how))[1])
    run.judge.evaluate()
    assert rl.read_policy("run")["weights"]["actor.layer.bias"].equal(before)
    assert not bias.equal(before)


def test_how_often_a_policy_is_evaluated_changes_nothing_that_it_learns():
    how = QUICK | {"episode_cap": 20}  # this game draws from NumPy's own generator
    often, never = (rl.train("dqn", Untidy, eval_every=n, **how) for n in (64, 10**9))
    assert len(column(often, "eval_score")) == 5
    torch.testing.assert_close(last(often)["state"], last(never)["state"], rtol=0, atol=0)


@slow
def test_reaching_a_low_goal_does_not_replace_a_better_policy(run):
    best = torch.load(run / "best.pt")
    torch.save(best | {"best": best["best"] | {"score": 355.0}}, run / "best.pt")
    before = (run / "best.pt").read_bytes()
    assert cli("train --resume run --stop-at 5 --steps 9999") == 0
    assert column(run, "step")[-1] < 9999 and (run / "best.pt").read_bytes() == before


def test_a_run_that_stops_before_its_first_evaluation_keeps_its_latest_policy(capsys):
    def interrupt(*step):
        signal.raise_signal(signal.SIGINT)
        return step

    with pytest.raises(KeyboardInterrupt):
        rl.train("dqn", breaking(interrupt, after=30), out="run", **QUICK)
    assert updates(last("run")["state"]) > 0 and "not yet evaluated" in capsys.readouterr().out
    torch.testing.assert_close(rl.load("run").network.state_dict(), last("run")["weights"])


def test_a_new_pace_of_evaluation_begins_at_once(run):
    rl.train(resume=run, steps=640, eval_every=80)
    assert [row["step"] for row in rl.read_metrics(run) if "eval_score" in row] == [
        *range(320, 641, 80)
    ]


@slow
def test_a_lucky_evaluation_does_not_stop_a_run():
    class Lottery(OneRoom):
        def step(self, action):
            return np.ones(1), self.np_random.normal(), True, False, {}

    run = rl.train("dqn", Lottery, stop_at=0, eval_every=32, **QUICK | {"steps": 640})
    assert max(column(run, "eval_score")) > 0  # luck came...
    assert column(run, "step")[-1] == 640  # ...and was not believed


@pytest.mark.parametrize("mean, played, solved", [(4, 1, True), (2.5, 2, True), (1, 1, False)])
def test_a_long_test_goes_on_while_it_is_a_near_thing(mean, played, solved):
    judge = rl.run_in(Path("run"), learner("dqn", OneRoom, stop_at=0), rl.Clock(None)).judge
    judge.play = lambda *_: [rl.Episode(0, mean + sign * 40**0.5) for sign in (1, -1) * 20]
    assert len(judge.examine([rl.Episode(0, 1)])) == 40 * played  # whose standard error is 1
    assert judge.solved == solved


@slow
def test_the_best_policy_outlives_worse_ones():
    run = rl.train("dqn", eval_every=64, **QUICK | {"steps": 640, "lr": 0.5})
    scores = column(run, "eval_score")
    assert torch.load(run / "best.pt")["best"]["score"] == approx(max(scores)) != scores[-1]


# == Checkpoints ==


@pytest.mark.parametrize("algo", rl.AGENTS)
@slow
def test_a_resume_brings_back_every_part_of_the_state(algo):
    run = rl.train(algo, OneRoom, steps=1000)
    before = last(run)
    rl.train(resume=run, env=OneRoom, steps=before["state"]["steps"])  # so nothing is left to do
    torch.testing.assert_close(last(run)["state"], before["state"], rtol=0, atol=0)
    assert last(run)["progress"] == before["progress"]


def test_a_resume_carries_on_the_curves_and_drops_rows_past_its_checkpoint(run):
    earlier = column(run, "step")
    with open(run / "metrics.csv", "a") as file:
        file.write("9999,1,1\n99")
    assert cli("train --resume run --steps 640") == 0
    steps, epsilons, state = column(run, "step"), column(run, "epsilon"), last(run)["state"]
    assert steps[: len(earlier)] == earlier and steps == sorted(set(steps)) and steps[-1] == 640
    assert epsilons == sorted(set(epsilons), reverse=True)
    assert updates(state) == (640 - 64 - rl.DQNConfig.copies) / rl.DQNConfig.update_every
    assert state["replay"]["written"] > 640 and rl.read_config(run)["hidden"] == 16


@posix
@pytest.mark.parametrize("algo", rl.AGENTS)
@slow
def test_a_live_run_is_locked_and_redrawn_and_survives_kill_9(algo, capsys):
    with running(f"train --algo {algo} --out run --stop-at inf --minutes 5"):
        wait_for(Path("run/curves.png").exists)
        assert "another process" in refusal(capsys, "train --resume run")
        assert "another process" in refusal(capsys, "train --algo dqn --out run")
    steps = last("run")["state"]["steps"]
    assert steps > 0 and cli("eval run --episodes 1") == 0
    assert cli(f"train --resume run --steps {steps + 1000}") == 0
    assert column("run", "step") == sorted(column("run", "step"))
    assert last("run")["state"]["steps"] >= steps + 1000


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("algo", rl.AGENTS)
def test_a_run_learns_on_cuda_and_moves_to_the_cpu_and_back(algo):
    run = rl.train(algo, OneRoom, device="cuda", steps=10_000)
    rl.train(resume=run, env=OneRoom, device="cpu", steps=12_000)
    rl.train(resume=run, env=OneRoom, device="cuda", steps=14_000)
    assert column(run, "eval_score")[-1] > 2.5 and rl.load(run).device == CPU


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_frames_live_on_cuda_where_they_fit_and_move_with_the_run(monkeypatch):
    run = rl.train("dqn", Spot, device="cuda", steps=3000)
    assert resumed(run, Spot, {}).learner.state.replay.obs.is_cuda
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (0, 0))
    assert isinstance(resumed(run, Spot, {}).learner.state.replay.obs, np.ndarray)
    assert column(rl.train(resume=run, env=Spot, steps=4000), "eval_score")[-1] > 0.9


# == Telling the user ==


@slow
def test_the_main_job_solves_cartpole_and_its_advice_works(capsys):
    assert cli("train --algo dqn --seed 3") == 0
    out, err = capsys.readouterr()
    assert out.startswith("Solved") and all(word in err for word in ("score", "steps/s", "left"))
    assert cli(re.search(r"rlgames (eval .*)", out)[1] + " --json") == 0
    assert json.loads(capsys.readouterr().out)["mean"] >= 475


def test_the_printed_commands_name_a_game_from_a_file_again(capsys):
    rl.train("dqn", mine("OneRoom"), out="my run", **QUICK)
    lines = re.findall(r": +rlgames (.*)", capsys.readouterr().out)
    assert [cli(line) for line in lines] == [0, 0]
    assert last("my run")["state"]["steps"] == 640


def test_a_folder_whose_name_the_output_cannot_show_ends_no_run(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    rl.train("dqn", out="łódź", **QUICK)
    for line in ("eval łódź --episodes 1", "plot łódź --out łódź.png", "extract dqn --out ł.py"):
        assert cli(line) == 0
    assert "\\u0142ód\\u017a" in sys.stdout.buffer.getvalue().decode("cp1252")


# == Signals ==


@posix
@pytest.mark.parametrize("algo", rl.AGENTS)
@pytest.mark.parametrize(
    "number, code", [(2, 130), (15, 143), (1, 129)], ids=["INT", "TERM", "HUP"]
)
@slow
def test_a_signal_saves_and_prints_how_to_resume(algo, number, code):
    with running(f"train --algo {algo} --out run --stop-at inf --snapshot-every 900") as process:
        wait_for(has_learned("run"))
        os.killpg(process.pid, number)
        out, err = process.communicate(timeout=60)
    assert process.returncode == code and "Traceback" not in err
    steps = last("run")["state"]["steps"]
    assert steps >= 900 and f"{steps:,}" in out and "train --resume run" in out


@posix
@slow
def test_one_sigterm_frees_a_run_from_a_hung_game():
    with running(f"train --algo dqn --out run --env '{mine('Hanging')}'") as process:
        wait_for(lambda: list(Path().glob("hung-*")))
        process.terminate()
        out, _ = process.communicate(timeout=60)
    assert process.returncode == 143 and "Stopped and saved" in out


@posix
def test_a_run_under_nohup_ignores_a_closed_terminal():
    def hang_up(*step):
        signal.raise_signal(signal.SIGHUP)
        return step

    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        run = rl.train("dqn", breaking(hang_up, after=5), out="run", **QUICK)
    finally:
        signal.signal(signal.SIGHUP, before)
    assert last(run)["state"]["steps"] == 320


@windows
@pytest.mark.parametrize(
    "event",
    ["signal.raise_signal(signal.SIGBREAK)", "rlgames.outlast_console()(2); os._exit(0)"],
    ids=["Ctrl-Break", "console closed"],
)
@slow
def test_windows_ways_to_end_a_program_save_first(event):
    """As Windows does, a new thread calls the handler, and then the process is ended."""
    code = f"""
import os, signal, threading, time, rlgames
def end():
    while not os.path.exists("run/snapshots/900.pt"):
        time.sleep(0.01)
    {event}
threading.Thread(target=end, daemon=True).start()
try:
    rlgames.train("dqn", out="run", stop_at="inf", snapshot_every=900)
except SystemExit as exit:
    print(exit.code)
"""
    assert python(code).split()[-1] == "149"
    assert 900 <= last("run")["state"]["steps"] < 20_000


def test_a_second_ctrl_c_frees_a_run_from_a_hung_game():
    def hang(*_):
        while True:
            signal.raise_signal(signal.SIGINT)

    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        rl.train("dqn", breaking(hang, after=5), out="run", **QUICK)
    assert last("run")["state"]["steps"] == 5 * rl.DQNConfig.copies
    assert signal.getsignal(signal.SIGINT) is handler


# == The run's loop ==


def test_a_budget_given_to_a_resume_replaces_the_whole_old_one(run):
    rl.train(resume=run, minutes=1e-6)
    assert last(run)["state"]["steps"] == 320 + 8
    rl.train(resume=run, steps=640)
    assert last(run)["state"]["steps"] == 640


def test_an_evaluation_that_uses_up_the_time_is_the_last(monkeypatch):
    now, evaluate = [0], rl.evaluate
    monkeypatch.setattr(time, "perf_counter", lambda: now.append(now[-1] + 1e-6) or now[-1])
    monkeypatch.setattr(rl, "evaluate", lambda *how: (evaluate(*how), now.append(now[-1] + 99))[0])
    run = rl.train("dqn", OneRoom, minutes=1, eval_every=80)
    assert len(column(run, "eval_score")) == 1 and column(run, "step")[-1] == 80


def test_no_clock_is_read_that_is_coarse_on_windows():
    assert not re.search(r"time\.(monotonic|time)\(", rl.own_source())


def test_minutes_alone_lift_the_step_budget():
    def budget(**flags):
        return rl.step_budget(learner("dqn", OneRoom, **flags).config, rl.Kind())

    assert (budget(), budget(minutes=1), budget(minutes=1, steps=999)) == (200_000, math.inf, 999)
    assert column(rl.train("dqn", OneRoom, minutes=1e-4), "eval_score")  # and it does end


def test_an_exception_in_the_game_saves_first():
    with pytest.raises(ZeroDivisionError):
        rl.train("dqn", breaking(lambda *_: 1 / 0, after=20), out="run", **QUICK | {"steps": 999})
    assert last("run")["state"]["steps"] == 20 * rl.DQNConfig.copies
    assert column(rl.train(resume="run", env=OneRoom), "step")[-1] >= 999


# == Looking a game over ==


class NoSeed(OneRoom):
    def reset(self):
        return np.ones(1)


class BareReset(OneRoom):
    def reset(self, seed=None, options=None):
        return np.ones(1)


@pytest.mark.parametrize(
    "game, habit", [(NoSeed, "no seed"), (BareReset, "no info"), (OldStyle, "four values")]
)
def test_a_habit_of_the_old_gym_is_named_also_under_a_wrapper(game, habit):
    for make in (game, lambda: gym.wrappers.TimeLimit(game(), 5)):
        with pytest.raises(rl.UserError, match=habit):
            rl.train("dqn", make)


def test_a_goal_is_inherited_only_through_wrappers_that_keep_the_rewards(capsys):
    class Bonus(gym.Wrapper):
        def step(self, action):
            obs, reward, *rest = self.env.step(action)
            return obs, reward + 1, *rest

    assert learner("dqn", lambda: gym.Wrapper(gym.make("CartPole-v1"))).config["stop_at"] == 475
    for game in (times(1000), lambda: Bonus(gym.make("CartPole-v1"))):
        assert learner("dqn", game).config["stop_at"] == math.inf
        assert "--stop-at" in capsys.readouterr().err


def test_a_game_in_human_mode_is_pointed_out(capsys):
    learner("dqn", Sized, env_args={"length": 3, "render_mode": "human"})
    assert '"human"' in capsys.readouterr().err


class Lonely(OneRoom):
    taken = False

    def __init__(self):
        if Lonely.taken:
            raise RuntimeError("one emulator in a process")
        Lonely.taken = True
        super().__init__()

    def close(self):
        Lonely.taken = False


@slow
@pytest.mark.parametrize("algo", ["reinforce", "a3c"])
def test_a_game_that_allows_one_instance_in_a_process_is_trained_scored_and_resumed(algo, capsys):
    game = f"--env {mine('Lonely')}"
    assert cli(f"train --algo {algo} {game} --copies 2") == 2
    assert "--copies 1" in capsys.readouterr().err
    assert cli(f"train --algo {algo} {game} --copies 1 --steps 600 --out run") == 0
    assert cli(f"eval run {game}") == cli(f"train --resume run {game} --steps 700") == 0


# == Starting a run ==


def test_pixel_defaults_do_not_bend_an_n_or_a_hard_target_that_was_asked_for():
    usual = learner("dqn", Spot).config
    asked = learner("dqn", Spot, n_step=5, target_every=100).config
    assert usual["n_step_decay"] and usual["target_acts"]
    assert not asked["n_step_decay"] and not asked["target_acts"]


def test_a_resume_refuses_to_change_how_the_agent_learns(run, capsys):
    assert "keeps its --gamma" in refusal(capsys, "train --resume run --gamma 0.5")
    assert "keeps its --a" in refusal(capsys, "train --resume run --algo a3c --actors 1")


def test_init_from_keeps_the_layers_that_fit_and_names_the_others(run, capsys):
    source = torch.load(run / "best.pt")["weights"]
    same = learner("dqn", "CartPole-v1", init_from=run, seed=5).state
    for network in (same.network, same.target):
        torch.testing.assert_close(network.state_dict(), source)
    assert "All fit" in capsys.readouterr().err
    other = learner("a3c", "Acrobot-v1", init_from=run).state.network.state_dict()
    kept = {name for name in source if name in other and torch.equal(source[name], other[name])}
    assert kept == {f"encoder.1.{i}.{part}" for i in (2, 4, 5) for part in ("weight", "bias")}
    assert "afresh: encoder.1.1 (Linear), actor.layer (Linear), critic" in capsys.readouterr().err
    assert "no layer" in refusal(capsys, "train --algo dqn --init-from run --hidden 5")


@slow
def test_init_from_takes_over_the_view_but_not_the_backdrop_and_a_resume_needs_no_source():
    source = rl.train("dqn", Spot, resize=20, encoder="a3c", **QUICK)
    theirs = torch.load(source / "best.pt")["weights"]

    def negative():
        return gym.wrappers.TransformObservation(Spot(), np.invert, None)

    run = rl.train("dqn", negative, init_from=source, **QUICK | {"lr": 1e-9})
    shutil.rmtree(source)
    ours = last(rl.train(resume=run, env=negative, steps=400))["weights"]
    differ = {name for name in ours if not torch.allclose(ours[name], theirs[name], atol=1e-5)}
    assert differ == {"encoder.0.centre"}


def test_a_run_killed_before_its_first_checkpoint_resumes_from_the_start(run):
    for name in set(rl.RUN_FILES) - {"config.json"}:
        (run / name).unlink()
    assert cli("train --resume run") == 0 and last(run)["state"]["steps"] == 320


def test_a_shared_run_trains_on_from_its_best_policy_and_keeps_it_until_it_is_beaten(run, capsys):
    best = torch.load(run / "best.pt")
    best["best"]["score"] = 500.0
    Path("shared").mkdir()
    shutil.copy(run / "config.json", "shared")
    torch.save(best, "shared/best.pt")
    before = Path("shared/best.pt").read_bytes()
    assert cli("train --resume shared --minutes 1e-6") == 0  # too short for any update
    assert "from the weights of best.pt" in capsys.readouterr().err
    torch.testing.assert_close(last("shared")["weights"], best["weights"])
    assert cli("train --resume shared --steps 320") == 0
    assert Path("shared/best.pt").read_bytes() == before


def test_training_and_scoring_leave_the_callers_generators_as_they_were():
    def draws(job):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        job()
        return random.random(), np.random.rand(), torch.rand(1).item()

    untouched = draws(list)
    assert draws(lambda: rl.train("dqn", out="run", **QUICK)) == untouched
    assert draws(lambda: rl.train(resume="run", steps=400)) == untouched
    assert draws(lambda: cli("train --algo dqn --env Nothing-v0")) == untouched
    assert draws(lambda: cli("eval run --episodes 1"))[:2] == untouched[:2]


# == Several seeds ==


@slow
def test_each_of_several_seeds_learns_just_as_it_would_alone(capfd):
    game = times(3)
    study = rl.train("dqn", game, seeds=[0, 7], label="both", **QUICK)
    assert capfd.readouterr().err.count("Training") == 1
    alone = rl.train("dqn", game, seed=7, label="both", **QUICK)
    torch.testing.assert_close(last(study / "seed-7")["weights"], last(alone)["weights"])
    assert column(study / "seed-0", "loss") != column(alone, "loss")
    assert labels(study, alone) == [("both", 3)]
    assert "code has changed" not in capfd.readouterr().err


@posix
@slow
def test_ctrl_c_saves_every_seed_and_one_resume_carries_them_all_on():
    count = rl.seeds_at_once({"algo": "dqn", "kind": "vector"}) + 1  # so one has to wait
    seeds = " ".join(map(str, range(count)))
    flags = f"--algo dqn --seeds {seeds} --stop-at inf --snapshot-every 100 --hidden 8 --out study"
    with running(f"train {flags}") as process:
        wait_for(has_learned("study/seed-0"))
        os.killpg(process.pid, signal.SIGINT)
        out, err = process.communicate(timeout=60)
    assert process.returncode == 130 and "--resume study" in out and "Traceback" not in err
    assert (steps := last("study/seed-0")["state"]["steps"]) > 0
    assert cli(f"train --resume study --steps {steps + 4000}") == 0
    assert {last(run)["state"]["steps"] for run in Path("study").glob("seed-*")} == {steps + 4000}
    before = contents("study")
    assert cli("train --resume study") == 0 and contents("study") == before


@slow
def test_a_seed_that_fails_is_reported_and_does_not_stop_the_others(capfd):
    class Unlucky(OneRoom):
        def step(self, action):
            if multiprocessing.parent_process() and torch.initial_seed() == 1:
                raise ZeroDivisionError
            return super().step(action)

    with pytest.raises(ChildProcessError, match="(?s)seed-1 failed.*ZeroDivisionError"):
        rl.train("dqn", Unlucky, seeds=[1, 2], out="study", **QUICK)
    assert last("study/seed-2")["state"]["steps"] == 320


# == Training ==


def test_seeds_that_make_no_sense_or_would_overwrite_a_run_are_refused(run, capsys):
    copy_folder(run, "study/seed-1")
    before = contents("study")
    assert "different" in refusal(capsys, "train --algo dqn --seeds 1 1")
    assert "only one" in refusal(capsys, "train --algo dqn --seeds 1 --seed 2")
    assert "already holds" in refusal(capsys, "train --algo dqn --seeds 0 1 --out study")
    assert "already holds" in refusal(capsys, "train --algo dqn --out study")
    assert "keeps its --lr" in refusal(capsys, "train --resume study --lr 0.5")
    assert contents("study") == before


# == Extracting ==


SCRIPTS = [*rl.AGENTS, "qlearning", "dqn --plain", "reinforce --plain"]


def script(words):
    assert cli(f"extract {words} --out script.py") == 0
    return Path("script.py").read_text("utf-8")


def run_script(flags):
    """Its scores and its progress."""
    words = [sys.executable, "-I", "script.py", *flags.split()]
    done = subprocess.run(words, capture_output=True, text=True, check=True)
    return [float(row["score"]) for row in csv.DictReader(done.stdout.splitlines())], done.stderr


@pytest.mark.parametrize("words", SCRIPTS)
@extra("dev", "ruff")
def test_a_script_is_clean_and_names_nothing_that_it_lacks(words):
    text = script(words)
    imported = set(re.findall(r"^ *(?:import|from) (\w+)", text, re.MULTILINE))
    assert imported - sys.stdlib_module_names <= {"torch", "numpy", "gymnasium"}
    ruff = [sys.executable, "-m", "ruff", "--isolated"]
    subprocess.run([*ruff, "check", "script.py"], check=True)
    subprocess.run([*ruff, "format", "--check", "--line-length=100", "script.py"], check=True)
    assert not re.search(r"# Try|Part I|curves.png|rlgames.py", text)
    known = {rl.defined_name(node) for node in ast.parse(rl.own_source()).body}
    for name in known & set(re.findall(r"`(\w+)`", text)):
        assert re.search(rf"(?m)^(def |class )?{name}\b", text)
    assert ("yield" in text) == (words in rl.AGENTS)


@slow
@pytest.mark.parametrize(
    "words, flags, goal",
    [(algo, "", 120 if algo == "rbi" else 200) for algo in rl.AGENTS]  # RBI keeps exploring
    + [("dqn --plain", "--steps 15000", 100), ("reinforce --plain", "--steps 40000", 100)],
)
def test_a_script_learns_on_its_own(words, flags, goal):
    script(words)
    scores, _ = run_script(f"1 {flags}")
    means = np.convolve(scores, np.ones(10) / 10, "valid")
    races = words in ("a3c", "rbi")  # no seed repeats, so the run may end in a dip
    assert means[0] < 50 and (means.max() if races else means[-1]) > goal


@slow
@pytest.mark.parametrize("words", SCRIPTS)
def test_a_script_takes_discrete_states_shows_progress_and_saves_what_plot_reads(words):
    script(words)
    scores, progress = run_script(
        "--env FrozenLake-v1 --steps 1500 --seed 2 --device cpu --out a/2"
    )
    assert set(scores) <= {0, 1} and len(scores) > 20 and len(progress.splitlines()) > 5
    assert column("a/2", "score")[-1] == approx(np.mean(scores[-20:]))
    assert 1300 < column("a/2", "step")[-1] < 1800 and cli("plot a/2") == 0
    saved = torch.load("a/2/model.pt")
    if "plain" in words:
        rl.mlp(16, 4).load_state_dict(saved)
    with pytest.raises(subprocess.CalledProcessError) as caught:
        run_script("--out a/2")
    assert "another --out" in caught.value.stderr


def in_process(text, flags, monkeypatch, capsys):
    """The rows that a script with this text prints."""
    Path("edited.py").write_text(text, "utf-8")
    monkeypatch.setattr(sys, "argv", ["edited.py", *flags.split()])
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    capsys.readouterr()
    runpy.run_path("edited.py", run_name="__main__")
    return capsys.readouterr().out.splitlines()


@pytest.mark.parametrize("words", ["dqn", "reinforce", "dqn --plain", "reinforce --plain"])
def test_a_script_takes_its_seed_and_reports_the_games_own_score(words, monkeypatch, capsys):
    text = script(words)
    run = functools.partial(in_process, monkeypatch=monkeypatch, capsys=capsys)
    steps = f"--steps {120 if 'plain' in words else 260}"  # too few for learning to show
    rows = run(text, f"--seed 3 {steps}")
    assert rows == run(text, f"--seed 3 {steps}") != run(text, steps)
    old, new = "return env  # a wrapper", "return gym.wrappers.ClipReward(env, -2, -1)  #"
    assert text.count(old) == 1 and run(text.replace(old, new), f"--seed 3 {steps}") == rows


@slow
@pytest.mark.parametrize(
    "old, new",
    [
        ("huber_loss(", "mse_loss("),
        ("scaled_encoder(env, config.hidden)", "nn.Linear(4, config.hidden)"),
        ("DQNConfig()", "DQNConfig(n_step=1)"),
        ("gym.make(game)", "gym.wrappers.NormalizeReward(gym.make(game))"),
    ],
)
def test_a_new_loss_network_setting_or_wrapper_is_an_edit_of_one_line(old, new):
    def scores(text):
        Path("dqn.py").write_text(text, "utf-8")
        return runpy.run_path("dqn.py")["demo_dqn"](0, "CartPole-v1", 2000)

    text = script("dqn")
    assert text.count(old) == 1 and scores(text.replace(old, new)) != scores(text)


def test_scores_of_still_takes_a_game_that_counts_no_score():
    network = nn.Sequential(rl.Heads(1, [2]))
    state = rl.State(network, rl.Adam(network.parameters(), 0.1))
    scores = rl.scores_of(rl.reinforce, rl.ReinforceConfig(), state, OneRoom, 600)
    assert isinstance(scores, list) and scores[-1] == 3


@slow
@pytest.mark.parametrize("words", ["dqn", "reinforce --plain", "a3c"])
@extra("dev", "nbclient")
def test_a_script_runs_in_a_notebooks_cell_or_says_why_its_workers_cannot(words):
    import nbclient
    import nbformat

    text = script(words).replace('[] if "ipykernel"', '["--steps", "600"] if "ipykernel"')
    book = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(text)])
    nbclient.NotebookClient(book, allow_errors=True).execute()
    outputs = book.cells[0].outputs
    errors = [out.evalue for out in outputs if out.output_type == "error"]
    if words == "a3c":
        assert "%%writefile" in errors[0]
    else:
        assert not errors and "\n5," in "".join(out.text for out in outputs if out.name == "stdout")


@pytest.mark.parametrize(
    "learn, steps",
    [(rl.plain_dqn, 140), (rl.plain_reinforce, 20), (rl.demo_dqn, 540), (rl.demo_reinforce, 100)]
    + [(rl.demo_ppo, 1024)],
)
def test_a_scripts_agent_learns_on_a_second_device_from_float64(learn, steps, monkeypatch):
    precise = type("Precise", (OneRoom,), {"observation_space": spaces.Box(0, 1, (1,), np.float64)})
    monkeypatch.setattr(gym, "make", lambda _: precise())
    with SecondDevice("mps", monkeypatch):
        network = learn(seed=0, steps=steps, log=Mock(), device="mps")
        weights = list(getattr(network, "network", network).parameters())
        assert all(w.device.type == "mps" and w.grad is not None for w in weights)


@pytest.mark.parametrize("words", ["dqn", "dqn --plain", "reinforce", "reinforce --plain"])
def test_a_script_hands_its_device_to_torch(words, monkeypatch, capsys):
    with pytest.raises(RuntimeError, match="nowhere"):
        in_process(script(words), "--device nowhere", monkeypatch, capsys)


def test_what_has_no_script_is_refused(monkeypatch, capsys):
    monkeypatch.setitem(rl.AGENTS, "mine", rl.AGENTS["dqn"])
    assert "no demo" in refusal(capsys, "extract mine")
    assert "no plain version" in refusal(capsys, "extract a3c --plain")
    assert not os.listdir()


def test_an_extract_carries_the_licence_and_the_lessons_comments():
    script = rl.extract("dqn", "dqn.py")
    licence = re.findall(r"\w+", (HERE.parent / "LICENSE").read_text())
    assert " ".join(licence) in " ".join(re.findall(r"\w+", script))
    assert "van Hasselt" in script and "a time-out still has a future" in script
    assert "rlgames.py" not in script


def test_extract_never_overwrites_coursework(capsys):
    Path("dqn.py").write_text("my work")
    assert "--out" in refusal(capsys, "extract dqn")
    assert Path("dqn.py").read_text() == "my work"


# == Reading a score ==

FONTS = Path(matplotlib.get_data_path(), "fonts", "ttf")


def rendered(text, font, colour, align="l", seed=0):
    """A score in a typeface of matplotlib's, over dark blotches that differ with the seed."""
    blotches = np.random.default_rng(seed).integers(0, 110, (3, 8, 3), np.uint8)
    picture = Image.fromarray(blotches).resize((150, 40), Image.BILINEAR)
    face = ImageFont.truetype(str(FONTS / font), 26)
    x = {"l": 6, "m": 75, "r": 144}[align]
    ImageDraw.Draw(picture).text((x, 20), text, colour, face, anchor=align + "m")
    return np.array(picture)


def reader_of(texts, *style):
    return rl.learn_digits([(t, rendered(t, *style, seed=i)) for i, t in enumerate(texts)])


@pytest.mark.parametrize(
    "style",
    [
        ("DejaVuSans-Bold.ttf", "gold", "l"),
        ("DejaVuSerif-Italic.ttf", "cyan", "r"),
        ("STIXGeneralBol.ttf", "white", "m"),
    ],
)
@slow
def test_the_reader_is_right_on_coloured_scores_of_any_length_over_a_changing_backdrop(style):
    reader, dice = reader_of(["0", "135", "2468", "790"], *style), np.random.default_rng(0)
    scores = dice.integers(0, 10 ** dice.integers(1, 8, 1000))
    seen = [reader.read(rendered(str(n), *style, seed=9 + i)) for i, n in enumerate(scores)]
    assert np.mean(seen == scores) >= 0.999


@slow
def test_the_reader_is_right_on_digits_that_each_take_only_their_own_width():
    def packed(text, seed):  # typefaces give all digits one width, but games' sprites do not
        glyphs = [np.array(face.getmask(c)).reshape(face.getmask(c).size[::-1]) for c in text]
        glyphs = [np.pad(g[:18, g.any(0)], ((0, max(0, 18 - len(g))), (0, 1))) for g in glyphs]
        ink = np.zeros((40, 150, 1))
        ink[10:28, 6:][:, : sum(g.shape[1] for g in glyphs), 0] = np.hstack(glyphs) / 255
        backdrop = rendered("", "DejaVuSans.ttf", "red", seed=seed)
        return (backdrop * (1 - ink) + ink * (255, 120, 200)).astype(np.uint8)

    face, dice = ImageFont.truetype(str(FONTS / "STIXGeneralBol.ttf"), 26), np.random.default_rng(0)
    reader = rl.learn_digits([(t, packed(t, i)) for i, t in enumerate(["10", "2345", "6789"])])
    widths = {digit: shape.shape[1] for digit, shape in reader.shapes}
    assert widths["1"] <= widths["4"] - 2
    scores = dice.integers(0, 10 ** dice.integers(1, 8, 1000))
    seen = [reader.read(packed(str(n), 9 + i)) for i, n in enumerate(scores)]
    assert np.mean(seen == scores) >= 0.999


def test_the_reader_knows_signs_and_separators_and_makes_no_guesses():
    style = "DejaVuSans-Bold.ttf", "gold"
    reader = reader_of(["0", "-135", "2,468", "790"], *style)
    assert reader.read(rendered("-7,010", *style)) == -7010
    assert reader.read(rendered("", *style)) is None
    assert reader.read(rendered("Hello", *style)) is None
    assert reader.read(np.roll(rendered("57", *style), 60, axis=1)) is None  # it has moved
    beginner = reader_of(["0", "356"], *style)
    assert beginner.missing == list("124789")
    assert [beginner.read(rendered(t, *style)) for t in ("65", "8", "39")] == [65, None, None]


@pytest.mark.parametrize("shown, typed", [("000120", "12"), ("", "0"), ("7", "1234")])
def test_an_example_that_is_not_what_it_says_is_refused(shown, typed):
    with pytest.raises(rl.UserError, match=f"does not look like {typed}"):
        rl.learn_digits([(typed, rendered(shown, "DejaVuSans-Bold.ttf", "gold"))])


# == Profiles ==


def test_a_profile_reads_the_same_with_a_bom_crlf_and_capitals():
    text = XJUMP.read_text().replace('"left"', '"LEFT"').replace('"p"', '"P"')
    Path("saved.toml").write_text(text.replace('"space"', '"Space"'), "utf-8-sig", newline="\r\n")
    saved, plain = rl.read_profile("saved.toml"), rl.read_profile(XJUMP)
    assert (saved.keys, saved.restart, saved.pause) == ([["left", "right"], ["up"]], ["space"], "p")
    assert saved.regions == plain.regions and saved.launch == plain.launch
    assert not saved.digits.missing


@pytest.mark.parametrize(
    "changes, words",
    [
        ({"feild": [0, 0, 9, 9]}, "unknown entry, feild"),
        ({"field": [0, 0, 9]}, "field must be [left, top, width, height]"),
        ({"field": None}, "has no field"),
        ({"score": [0, 0, 50, 50]}, "digits and score differ"),
        ({"keys": [["lfet"]]}, "not 'lfet'"),
        ({"keys": ["left"]}, "keys must be groups"),
        ({"keys": [["esc"]]}, "needs the stop key"),
        ({"launch": "xjump; echo"}, "launch must be a list of words"),
        ({"rate": 0}, "rate must be"),
        ({"rate": True}, "rate must be"),
        ({"game_over": [{"at": [0, 0, 9, 9], "picture": "AAAA"}]}, "picture is damaged"),
        ({"digits": []}, "digits must be"),
    ],
)
def test_a_wrong_entry_of_a_profile_is_named(changes, words, capsys):
    assert words in refusal(capsys, f"train --algo dqn --env {profile(**changes)}")
    assert not Path("runs").exists()


def test_a_missing_or_broken_profile_is_refused(capsys):
    assert "calibrate game.toml" in refusal(capsys, "train --algo dqn --env game.toml")
    Path("game.toml").write_text("rate = 1\nfield = [")
    assert "line 2" in refusal(capsys, "train --algo dqn --env game.toml")
    Path("game.toml").write_text(XJUMP.read_text() + "rate = 5")
    assert "rate is part of [[game_over]]" in refusal(capsys, "train --algo dqn --env game.toml")


# == Screen and keyboard ==


class Desk:
    """A virtual display in the place of the user's own, and a second pair of eyes on it."""

    def __init__(self, stack):
        from Xlib.display import Display

        self.stack, self.name = stack, rl.virtual_display(stack, 900, 700)
        self.server = stack.enter_context(contextlib.closing(Display(self.name)))
        self.root = self.server.screen().root
        self.screen = stack.enter_context(contextlib.closing(rl.Screen(self.name)))

    def open_xjump(self, font="10x20"):
        words = ["/usr/games/xjump", "-xrm", f"XJump*font: {font}"]
        self.game = rl.start_program(self.stack, words)
        wait_for(lambda: rl.place_window(self.name, (0, 0)))
        wait_for(lambda: self.screen.grab([(0, 490, 546, 200)])[0].any())

    def keys_down(self):
        from Xlib import XK

        bits = self.server.query_keymap()
        codes = [code for code in range(256) if bits[code // 8] >> code % 8 & 1]
        names = {getattr(XK, name): name[3:] for name in dir(XK) if name.startswith("XK_")}
        return {names[self.server.keycode_to_keysym(code, 0)].lower() for code in codes}

    def cover(self, region):
        window = self.root.create_window(*region, 0, 24, background_pixel=0, override_redirect=1)
        window.map()
        self.server.sync()
        return window

    def write(self, window, text, font="10x20", at=(6, 18)):
        """White text on black, drawn by the server just as it draws xjump's."""
        pen = window.create_gc(font=(face := self.server.open_font(font)), foreground=0xFFFFFF)
        window.clear_area()
        window.draw_text(pen, *at, text.encode())
        pen.free()
        face.close()
        self.server.sync()

    def lose(self):
        """Jump once, which sets the tower sinking, and wait for the banner."""
        self.screen.tap("up")
        banner = rl.read_profile(XJUMP).game_over[1]
        wait_for(lambda: np.array_equal(self.screen.grab([banner[0]])[0], banner[1]))


@pytest.fixture
def desk(monkeypatch):
    with contextlib.ExitStack() as stack:
        desk = Desk(stack)
        monkeypatch.setenv("DISPLAY", desk.name)
        yield desk
        desk.screen.tap("shift")  # pynput's stopped listeners end only at the next key


@display
def test_just_the_wanted_keys_are_down_and_none_after_closing(desk):
    screen = rl.Screen()
    screen.hold(["left", "z", "shift", "7"])
    assert desk.keys_down() == {"left", "z", "shift_l", "7"}
    screen.hold(["z", "space"])
    assert desk.keys_down() == {"z", "space"}
    screen.close()
    assert not desk.keys_down()


@desktop
def test_a_high_dpi_screen_gives_the_regions_in_the_units_that_were_asked_for(desk, monkeypatch):
    desk.open_xjump()
    regions, grab = rl.read_profile(XJUMP).regions, desk.screen.camera.grab
    plain = desk.screen.grab(regions)
    double = lambda _, box: np.asarray(grab(box)).repeat(2, 0).repeat(2, 1)  # noqa: E731
    monkeypatch.setattr(type(desk.screen.camera), "grab", double)
    assert plain[1].any() and data_equivalence(desk.screen.grab(regions), plain)


@display
def test_a_region_off_the_screen_is_refused(desk, capsys):
    game = profile(launch=None, field=[600, 0, 512, 384])
    assert "off the screen, which is 900 by 700" in refusal(
        capsys, f"train --algo dqn --env {game}"
    )


def test_no_display_wayland_and_missing_permissions_each_get_their_message(monkeypatch, capsys):
    monkeypatch.setattr(sys, "platform", "linux")
    for line in ("calibrate game.toml", f"train --algo dqn --env {profile(launch=None)}"):
        monkeypatch.delenv("XDG_SESSION_TYPE", raising=False)
        assert "there is no display" in refusal(capsys, line)
        monkeypatch.setenv("XDG_SESSION_TYPE", "wayland")
        assert "Wayland" in refusal(capsys, line)
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setitem(sys.modules, "Quartz", Mock(CGPreflightScreenCaptureAccess=lambda: True))
    monkeypatch.setitem(sys.modules, "HIServices", Mock(AXIsProcessTrusted=lambda: False))
    assert "not allowed Accessibility for" in refusal(capsys, "calibrate game.toml")


@display
@pytest.mark.parametrize(
    "launch, words",
    [(["no-such-game"], "cannot find the program"), (["false", ";", "touch", "x"], "no window")],
)
def test_a_launch_command_that_gives_no_game_is_refused(launch, words, capsys):
    before = psutil.Process().children()
    assert words in refusal(capsys, f"train --algo dqn --env {profile(launch=launch)}")
    assert psutil.Process().children() == before and not Path("x").exists()


@display
def test_a_window_that_closes_while_a_game_starts_is_no_error(desk, monkeypatch):
    from Xlib.display import Display
    from Xlib.xobject.drawable import Window

    with contextlib.closing(Display(desk.name)) as server:
        splash, ask = server.screen().root.create_window(0, 0, 9, 9, 0, 0), Window.get_attributes
        server.sync()
        vanish = lambda window: (splash.destroy(), server.sync(), ask(window))[-1]  # noqa: E731
        monkeypatch.setattr(Window, "get_attributes", vanish)
        assert rl.place_window(desk.name, (0, 0)) is False


# == Windows ==

WINDOW = """
import pygame
pygame.display.set_mode((200, 100))
while True:
    pygame.event.wait()
"""


@windows
@pytest.mark.skipif(not os.getenv("CI"), reason="opens a window, so it runs only in CI")
@slow
def test_on_windows_a_launched_game_is_put_where_it_was_calibrated(monkeypatch):
    monkeypatch.delenv("SDL_VIDEODRIVER")
    game = rl.read_profile(profile(launch=["python", "-c", WINDOW], window=[40, 70]))
    with contextlib.ExitStack() as stack:
        program, _ = rl.launch(stack, game)
        wait_for(lambda: rl.place_program(program.pid, game.window))
        window = rl.window_at((50, 80, 10, 10))
        assert window.corner() == [40, 70]
        rl.place_program(program.pid, (90, 75))
        assert window.corner() == [90, 75]
    wait_for(lambda: window.corner() is None)
    assert not window.has_focus()


def test_on_macos_a_window_is_found_under_the_dock_and_moved(monkeypatch):
    boxes = [{"X": x, "Y": 20, "Width": 100, "Height": 100} for x in (0, 500, 10)]
    listed = [
        {"kCGWindowBounds": box, "kCGWindowLayer": layer, "kCGWindowNumber": box["X"]}
        for box, layer in zip(boxes, (20, 0, 0))
    ]
    services = Mock(AXValueCreate=lambda _, point: point)
    services.AXUIElementCopyAttributeValue.side_effect = [(1, None), (0, ["game"])]
    monkeypatch.setitem(sys.modules, "Quartz", Mock(CGWindowListCopyWindowInfo=lambda *_: listed))
    monkeypatch.setitem(sys.modules, "HIServices", services)
    window = rl.MacWindow(50, 50)
    assert window.corner() == [10, 20] and not window.has_focus()
    del listed[1]
    boxes[2]["X"] = 300
    assert window.corner() == [300, 20] and window.has_focus()
    assert [rl.place_on_macos(1, [10, 20]) for _ in range(2)] == [False, True]
    services.AXUIElementSetAttributeValue.assert_any_call("game", "AXPosition", (10, 20))


@display
def test_on_x11_a_window_in_a_frame_has_the_focus_by_itself_or_by_the_pointer(desk):
    from Xlib import X

    frame, other = desk.cover((100, 100, 200, 200)), desk.cover((400, 100, 50, 50))
    inside = frame.create_window(5, 25, 190, 170, 0, 24)
    state = desk.server.get_atom("WM_STATE")
    inside.change_property(state, state, 32, [1, 0])
    pane = inside.create_window(0, 11, 190, 150, 0, 24)  # as some games have, with a class
    pane.set_wm_class("game", "Game")
    inside.map()
    pane.map()
    desk.server.sync()

    def has_focus(focus, pointer):
        desk.server.set_input_focus(focus, X.RevertToNone, X.CurrentTime)
        desk.root.warp_pointer(*pointer)
        desk.server.sync()
        return window.has_focus()

    with contextlib.closing(rl.window_at((150, 150, 10, 10))) as window:
        assert window.corner() == [105, 125]
        assert has_focus(pane, (410, 110)) and has_focus(X.PointerRoot, (150, 150))
        assert not has_focus(other, (150, 150)) and not has_focus(X.PointerRoot, (410, 110))
        assert not has_focus(X.NONE, (150, 150))
        frame.destroy()
        desk.server.sync()
        assert window.corner() is None


# == Launching ==


@pytest.mark.parametrize(
    "platform, text, words",
    [
        ("win32", r"C:\Games\it's.exe -x", [r"C:\Games\it's.exe", "-x"]),
        ("win32", r'"C:\My Games\x.exe" #1', [r"C:\My Games\x.exe", "#1"]),
        ("win32", "my game.exe", ["my game.exe"]),
        ("linux", r"a\ b 'c d'", ["a b", "c d"]),
    ],
)
def test_a_launch_command_is_split_as_the_systems_shell_would(platform, text, words, monkeypatch):
    Path("my game.exe").touch()
    monkeypatch.setattr(sys, "platform", platform)
    assert rl.command_words(text) == words


@pytest.mark.parametrize("window, places", [([40, 70], 1), (None, 0)])
def test_on_the_users_screen_python_is_ours_and_only_a_known_corner_is_used(
    window, places, monkeypatch
):
    monkeypatch.setattr(rl.Profile, "virtual", False)
    monkeypatch.setattr(rl, "place_program", place := Mock(return_value=True))
    code = "import sys; open('prefix', 'w').write(sys.prefix)"
    game = rl.read_profile(profile(launch=["python", "-c", code], window=window))
    live = rl.LiveGame(game)
    live.sight = Mock()
    with live.stack:
        live.program, _ = rl.launch(live.stack, game)
        live.wait_for_window(live.program)
        live.program.wait(60)
    assert Path("prefix").read_text() == sys.prefix and place.call_count == places


# == Mishaps ==

# The catch game behind a title menu, which wants the keys that its arguments name. Once a file
# named crash, quit or freeze appears, one copy takes it away and does so.
MOODY = f"""
import contextlib, os, runpy, sys, time, pygame
pygame.display.set_mode((240, 280)).fill("blue")
for key in sys.argv[1:]:
    while getattr(event := pygame.event.wait(), "key", 0) != pygame.key.key_code(key) or event.type != pygame.KEYDOWN:
        pygame.display.flip()
flip = pygame.display.flip
def moody_flip():
    flip()
    moods = dict(crash=lambda: sys.exit("out of balls"), quit=sys.exit, freeze=lambda: time.sleep(999))
    for name, mood in moods.items():
        with contextlib.suppress(FileNotFoundError):
            os.remove(name)
            mood()
pygame.display.flip = moody_flip
pygame.event.post(pygame.event.Event(pygame.KEYDOWN, key=pygame.K_SPACE))
runpy.run_path({str(CATCH.with_suffix(".py"))!r}, run_name="__main__")
"""  # noqa: E501


def moody(*menu, **changes):
    Path("moody.py").write_text(MOODY)
    return profile(CATCH, launch=["env", "python", "moody.py", *menu], **changes)


@display
@pytest.mark.parametrize(
    "mood, words", [("crash", "code 1"), ("quit", "code 0"), ("freeze", "froze")]
)
@slow
def test_a_mishap_truncates_the_episode_and_the_copy_is_started_again(mood, words, capsys):
    with rl.DesktopGame(moody()) as game:
        game.reset()
        game.step([0])
        Path(mood).touch()
        steps = []
        while not (steps and any(steps[-1][2:4])):
            steps.append(game.step([len(steps) % 3]))
        obs, reward, terminated, truncated, info = steps[-1]
        assert (reward, terminated, truncated, info["mishaps"]) == (0, False, True, 1)
        assert len(steps) - 3 <= info["false_steps"] <= len(steps) and obs[:80].any()
        game.reset()
        assert len({game.step([0])[0].tobytes() for _ in range(5)}) > 2  # the ball falls
    assert re.search(f"{words}.* new start 1", capsys.readouterr().err)


@display
@slow
def test_a_game_that_keeps_crashing_is_given_up_with_its_words_and_its_last_picture(monkeypatch):
    monkeypatch.setattr(rl, "MOST_MISHAPS", 2)
    words = r"game.toml quit with code 1, .* 2 times .*out of balls.*game.failure.png"
    with rl.DesktopGame(moody()) as game, pytest.raises(rl.UserError, match=words):
        for _ in range(2):
            game.reset()
            Path("crash").touch()
            while not game.step([0])[3]:
                pass
    colours = {colour for _, colour in Image.open("game.failure.png").getcolors(10**6)}
    assert {rl.ORANGE, (0, 255, 0)} <= colours  # our regions, and the paddle


@display
@slow
def test_a_crash_of_one_copy_is_counted_and_the_run_goes_on():
    line = f"train --algo dqn --env {moody()} --out run --copies 2 --steps 520 --warmup 20"
    with running(line + " --snapshot-every 40") as process:
        wait_for(has_learned("run"))
        Path("crash").touch()
        _, err = process.communicate(timeout=120)
    assert process.returncode == 0 and "quit with code 1" in err, err
    assert max(row.get("mishaps", 0) for row in rl.read_metrics(Path("run"))) > 0


@pytest.mark.parametrize("prioritized", [False, True])
def test_false_steps_are_never_replayed_and_nothing_bootstraps_across_them(prioritized):
    class Freezing(gym.Env):
        """It shows the time, and pays 1 a step. The last three of its nine steps are false."""

        observation_space, action_space = spaces.Box(0, 255, (20, 20, 1), np.uint8), TWO

        def reset(self, **_):
            self.time = 0
            return np.zeros((20, 20, 1), np.uint8), {}

        def step(self, _):
            self.time += 1
            info = {"false_steps": 3 * (self.time == 9)}
            return np.full((20, 20, 1), self.time, np.uint8), 1, False, self.time == 9, info

    kind = rl.GridKind()
    kind.details = {"false_steps": ""}
    games = rl.side_by_side(lambda: rl.Reporting(rl.prepare(Freezing, True, kind)), 2)
    build = functools.partial(rl.PrioritizedFrameReplay, config=rl.PriorityConfig())
    replay = (build if prioritized else rl.FrameReplay)(99, games.single_observation_space, 1)
    rows, actions = replay.begin(games.reset()[0]), torch.zeros(2).long()
    for _ in range(18):
        rows = replay.add(rows, actions, rl.take(games, actions), 0.5)
    batch = replay.sample(500, 3, CPU)
    first, last = batch.obs[:, 0, 0, 0], batch.later_obs[:, 0, 0, 0]
    assert set(first.tolist()) == set(range(6)) and last.max() == 6
    assert torch.equal(batch.rewards.sum(0), (last - first).float())
    assert torch.equal(batch.discounts.prod(0), 0.5 ** (last - first).float())


# == Keeping the beat ==


@display
@slow
def test_a_step_that_comes_just_as_the_game_is_paused_still_wakes_it():
    with rl.DesktopGame(CATCH) as game:
        game.reset()
        for _ in range(4):
            while not game.live.resting:
                time.sleep(0.001)
            assert len({game.step([0])[0].tobytes() for _ in range(5)}) > 2  # the ball falls


@desktop
@slow
def test_a_game_that_is_kept_waiting_is_paused_with_no_key_down_and_the_step_is_late(desk):
    desk.open_xjump()
    with rl.DesktopGame(profile(launch=None, countdown=0, rate=4)) as game:
        game.reset()
        game.step([1, 1])
        wait_for(lambda: game.live.paused)
        assert not desk.keys_down()
        time.sleep(0.5)
        (before,) = desk.screen.grab([game.profile.field])
        time.sleep(0.5)
        assert np.array_equal(before, desk.screen.grab([game.profile.field])[0])
        steps = [game.step([2, 0]) for _ in range(3)]
        assert steps[0][4]["late"] >= 0.5
        assert not np.array_equal(steps[1][0], steps[2][0])  # it has gone on


@desktop
@slow
def test_no_key_is_pressed_while_another_window_has_the_focus(desk, monkeypatch):
    from Xlib import X

    desk.open_xjump()
    thief = desk.cover((700, 0, 100, 100))
    thief.change_attributes(event_mask=X.KeyPressMask)

    def steal():
        thief.set_input_focus(X.RevertToNone, X.CurrentTime)
        desk.server.sync()

    with rl.DesktopGame(profile(launch=None, countdown=0)) as game:
        game.reset()
        game.step([1, 0])
        steal()
        with ThreadPoolExecutor(1) as thread:
            step = thread.submit(game.step, [2, 0])
            wait_for(lambda: not desk.keys_down())
            time.sleep(0.5)  # long enough for the watchdog to want a pause
            assert not step.done()
            rl.place_window(desk.name, (0, 0))
            step.result()
        game.step([2, 0])
        assert desk.keys_down() == {"right"}
        steal()
        monkeypatch.setattr(rl, "PATIENCE", 0.2)
        with pytest.raises(rl.UserError, match="another window has the focus.*failure.png"):
            game.step([1, 1])
    assert not desk.keys_down()
    events = [desk.server.next_event() for _ in range(desk.server.pending_events())]
    assert not [event for event in events if event.type == X.KeyPress]


@desktop
@slow
def test_a_window_is_followed_if_it_moves_before_or_in_a_game(desk):
    desk.open_xjump()
    rl.place_window(desk.name, (3, 2))
    with rl.DesktopGame(profile(launch=None, countdown=0, pause=None)) as game:
        assert game.reset()[1]["score"] == 1
        rl.place_window(desk.name, (200, 45))
        game.step([0, 1])
        wait_for(lambda: game.step([0, 0])[2])  # the tower sinks, and the banner is seen
        assert game.reset()[1]["score"] == 1


# == Getting into a game ==


@display
@pytest.mark.parametrize(
    "menu, start", [(["space"], None), (["down", "return"], ["down", "enter"])]
)
@slow
def test_a_launched_copy_leaves_its_title_menu_by_start_or_else_by_restart(menu, start):
    with rl.DesktopGame(moody(*menu, start=start)) as game:
        assert game.reset()[1]["score"] == 0
        assert len({game.step([0])[0].tobytes() for _ in range(5)}) > 2  # the ball falls


@display
@slow
def test_a_menu_that_we_cannot_leave_is_shown_to_the_user(monkeypatch):
    monkeypatch.setattr(rl, "PATIENCE", 0.6)
    with pytest.raises(rl.UserError, match="shows no score.*--start.*game.failure.png"):
        rl.DesktopGame(moody("x")).reset()
    assert Image.open("game.failure.png").getpixel((120, 200)) == (0, 0, 255)


@display
@slow
def test_no_key_goes_to_a_window_that_has_never_shown_the_game(desk, monkeypatch):
    monkeypatch.setattr(rl, "PATIENCE", 0.3)
    monkeypatch.setattr(rl.Screen, "tap", tap := Mock())
    desk.cover((0, 0, 600, 600))
    rl.place_window(desk.name, (0, 0))
    with pytest.raises(rl.UserError, match="is not in sight"):
        rl.DesktopGame(profile(launch=None, countdown=0)).reset()
    assert not tap.called


# == Desktop games ==


def test_a_misread_is_ignored_but_a_real_leap_is_paid_in_full():
    tally = rl.Tally(rl.read_profile(CATCH), 50)
    readings = [51, 951, None, 700, 333, 52, 2, 53, 400, 401, 402, 403, 390]
    assert [tally.update(n) for n in readings] == [1, 0, 0, 0, 0, 1, 0, 1, 0, 0, 349, 1, -13]


@pytest.mark.parametrize("left_over", [10, 110])
def test_a_score_left_from_the_last_game_is_no_episode_and_no_loss(left_over):
    game = rl.DesktopGame(CATCH)
    game.live = Mock(last_read=math.inf, **{"tick.return_value": False})
    game.tally = rl.Tally(game.profile, left_over)
    game.lateness, game.unanswered, game.field = [], [], None

    def press(reading):
        game.live.sight = Mock(reading=reading, over=False)
        return game.press([0])

    assert {press(n) for n in (left_over, 0, 0, 0)} == {(0, False)} and game.tally.first == 0
    assert [press(n) for n in (20, 40, 0, 0, 0)][::4] == [(20, False), (0, True)]


def test_the_view_keeps_the_player_at_its_anchor_and_shows_its_place_and_speed():
    view, seen = rl.View(rl.read_profile(profile(CATCH, anchor=[0.5, 0.75]))), []
    for x in (60, 60, 180):
        field = np.zeros((240, 240, 3), np.uint8)
        field[110:130, x - 10 : x + 10], field[50:70, x + 20 : x + 40] = (0, 255, 0), (255, 0, 0)
        seen.append(view(field))
    assert all(s[72, 48, 1] == s[48, 60, 0] == 255 for s in seen)
    gauges = np.array([s[-1, ::24, 0] for s in seen]) / 255
    assert gauges == approx(np.array([[1, 2, 2, 2], [1, 2, 2, 2], [3, 2, 4, 2]]) / 4, abs=0.02)


@desktop
@pytest.mark.parametrize("font", ["10x20", pytest.param(ITALIC, marks=needs("xfonts-75dpi"))])
@slow
def test_the_reader_is_right_in_xjumps_fonts(font, desk):
    """The truth about a real frame is the drawn score that equals it in every pixel."""
    desk.open_xjump(font)
    board = desk.cover((600, 600, 170, 36))

    def drawn(number):
        desk.write(board, f"{number:010}", font, (8, 27))
        return desk.screen.grab([(600, 600, 170, 36)])[0]

    def likeliest_region():
        whole = desk.screen.grab([(0, 0, 590, 200)])[0]
        return *cv2.minMaxLoc(cv2.matchTemplate(whole, drawn(0), cv2.TM_SQDIFF))[2], 170, 36

    # The game may draw its score, and be ready for keys, a moment after it has drawn the tower.
    wait_for(lambda: np.array_equal(desk.screen.grab([likeliest_region()])[0], drawn(0)))
    region = likeliest_region()
    rl.place_window(desk.name, (0, 0))
    reader = rl.learn_digits([(f"{n:010}", drawn(n)) for n in (0, 12, 345, 6789)])
    dice = np.random.default_rng(0)
    scores = dice.integers(0, 10 ** dice.integers(1, 11, 1000))
    assert np.mean([reader.read(drawn(n)) == n for n in scores]) >= 0.999

    truth, seen = {drawn(n).tobytes(): n for n in range(30)}, set()

    def play():
        (frame,) = desk.screen.grab([region])  # first, so that the 0 before the game is seen too
        seen.add((reader.read(frame), truth.get(frame.tobytes())))
        desk.screen.hold([*[[], ["left"], ["right"]][dice.integers(3)], *["up"] * dice.integers(2)])
        time.sleep(0.1)
        return len(seen) > 4

    wait_for(play)
    assert all(reading == score for reading, score in seen)


@desktop
@slow
def test_a_desktop_game_passes_gymnasiums_checks_but_for_being_repeatable():
    from gymnasium.utils import env_checker

    with rl.DesktopGame(XJUMP, "rgb_array") as game, pytest.MonkeyPatch.context() as patch:
        patch.setattr(env_checker, "check_step_determinism", lambda _: None)
        game.spec = gym.envs.registration.EnvSpec("Desktop-v0", "", nondeterministic=True)
        env_checker.check_env(game, skip_render_check=True, skip_close_check=True)
        assert game.render().shape == (384, 512, 3)


@desktop
@slow
def test_xjump_is_played_to_game_over_and_restarted_and_pays_its_score(desk):
    desk.open_xjump()
    with rl.DesktopGame(profile(launch=None, countdown=0)) as game:
        game.action_space.seed(0)
        floors = []
        while len(floors) < 2 or max(floors) < 3:
            assert game.reset()[1]["score"] == 1 and len(floors) < 20
            total, ended = 1, False
            while not ended:
                _, reward, ended, _, info = game.step(game.action_space.sample())
                total += reward
            assert game.live.sight.over and not desk.keys_down()
            assert total == info["score"]
            floors.append(total)


@desktop
@pytest.mark.parametrize("mishap", ["closed", "covered"])
@slow
def test_no_key_is_pressed_once_the_game_is_out_of_sight(mishap, desk):
    desk.open_xjump()
    with rl.DesktopGame(profile(launch=None, countdown=0, pause=None)) as game:
        game.reset()
        if mishap == "closed":
            desk.game.kill()
        else:
            desk.cover((0, 0, 600, 600))
        pressed = []
        with pytest.raises(rl.UserError, match=mishap):
            for _ in range(200):
                game.step([1, 0])
                pressed.append(desk.keys_down())
        assert len(pressed) > 1 and not pressed[-1] and not desk.keys_down()


@desktop
@slow
def test_a_game_that_will_not_restart_is_given_up(monkeypatch):
    monkeypatch.setattr(rl, "PATIENCE", 0.4)
    with pytest.raises(rl.UserError, match="will not restart"):
        rl.DesktopGame(profile(restart=["x"])).reset()


@desktop
@pytest.mark.parametrize(
    "algo, way_out, code",
    [("dqn", "esc", 130), ("a3c", "esc", 130), ("reinforce", "SIGINT", 130)]
    + [("dqn", "SIGTERM", 143), ("a3c", "SIGTERM", 143), ("dqn", "closed", 2)],
)
@slow
def test_every_way_out_saves_and_leaves_no_key_down(algo, way_out, code, desk):
    desk.open_xjump()
    game = profile(launch=None, countdown=1, rate=30)
    with running(f"train --algo {algo} --env {game} --out run --snapshot-every 8") as process:
        wait_for(has_learned("run"))
        wait_for(desk.keys_down)
        if way_out == "esc":
            desk.screen.tap("esc")
        elif way_out == "closed":
            desk.game.kill()
        else:
            os.killpg(process.pid, getattr(signal, way_out))
        _, err = process.communicate(timeout=60)
    assert process.returncode == code and "Traceback" not in err and "esc stops them" in err, err
    assert not desk.keys_down() and last("run")["state"]["steps"] >= 8


@desktop
@slow
def test_another_library_that_is_terminated_leaves_no_key_down(desk):
    desk.open_xjump()
    game = profile(launch=None, countdown=0)
    code = f"import rlgames\ng = rlgames.DesktopGame({game!r})\ng.reset()\nwhile 1: g.step([1, 0])"
    program = rl.start_program(desk.stack, [sys.executable, "-c", code])
    wait_for(lambda: "left" in desk.keys_down())
    program.terminate()
    assert program.wait(60) == 143 and not desk.keys_down()


@desktop
@slow
def test_copies_train_on_displays_of_their_own_and_end_with_us(capsys):
    game, before = profile(rate=30), psutil.Process().children()
    run = rl.train("dqn", game, copies=3, **QUICK)
    assert updates(last(run)["state"]) > 0 and (run / "best.gif").exists()
    assert last(run)["weights"]["head.bias"].shape == (3 * 2 + 1,)  # and one for dueling
    assert "--env" in refusal(capsys, f"eval {run}")
    assert cli(f"eval {run} --env {game} --episodes 2 --json") == 0
    result = json.loads(capsys.readouterr().out)
    assert min(result["returns"]) >= 1 and 0 <= result["late"] <= 1
    new = {p.name() for p in psutil.Process().children(recursive=True) if p not in before}
    assert not new & {"Xvfb", "xjump"}


@desktop
@slow
def test_launched_games_end_even_if_we_are_killed():
    line = f"train --algo reinforce --env {profile(rate=30)} --out run --copies 2"
    with running(line + " --snapshot-every 8") as process:
        wait_for(has_learned("run"))
        family = psutil.Process(process.pid).children(recursive=True)
        assert [p.name() for p in family].count("xjump") == 2
    wait_for(lambda: not alive(family))


@display
@slow
def test_the_catch_game_is_won_through_its_profile_by_following_the_ball():
    with rl.DesktopGame(CATCH) as game:
        obs, ended = game.reset()[0], False
        while not ended:
            ball = np.nonzero(game.render().min(2) > 200)[1]
            lead = ball.mean() - 240 * game.view.place[0] if len(ball) else 0
            obs, _, ended, _, info = game.step([(lead < -20) + 2 * (lead > 20)])
    assert info["score"] >= 6  # standing still catches about three


# == Calibrating ==


@desktop
def test_flags_add_to_a_profile_and_a_mistake_loses_nothing(desk, capsys):
    desk.open_xjump()
    rl.place_window(desk.name, (40, 30))
    time.sleep(0.5)
    Path("game.toml").write_text("rate = 5  # my own note\n")
    assert cli("calibrate game.toml --field 56,166,512,384 --score 256,110,112,24") == 0
    assert "still needs --keys, --reads" in capsys.readouterr().out
    before = Path("game.toml").read_bytes()
    assert "does not look like 7" in refusal(capsys, "calibrate game.toml --reads 7")
    assert "--field" in refusal(capsys, "calibrate game.toml --field 1,2,3")
    assert "one plain colour" in refusal(capsys, "calibrate game.toml --game-over 700,0,40,30")
    assert Path("game.toml").read_bytes() == before
    assert cli("calibrate game.toml --reads 1111111111") == 0  # a slip that cannot be noticed
    assert "--forget digits" in refusal(capsys, "calibrate game.toml --reads 0000000000")
    assert "It has: 1111111111" in refusal(capsys, "calibrate game.toml --undo 2")
    assert cli("calibrate game.toml --undo --reads 0000000000") == 0
    flags = "--forget digits --reads 0000000000 --game-over 54,164,16,16"
    flags += " --keys left,right up --restart space"
    launch = "--launch \"/usr/games/xjump -xrm 'XJump*font: 10x20'\""
    assert cli(f"calibrate game.toml {flags} {launch}") == 0
    out = capsys.readouterr().out
    assert "reads 0000000000, game over" in out and "Not yet learned: 1, 2" in out
    assert "# my own note" in Path("game.toml").read_text()
    with rl.DesktopGame("game.toml") as game:  # a launched copy is put where the original stood
        game.live.open()
        wait_for(
            lambda: game.live.look() or (game.live.sight.over and game.live.sight.reading == 0)
        )


@display
@slow
def test_a_trial_tells_of_the_first_mishap_and_of_a_restart_that_it_could_not_try(capsys):
    rl.trial(Path(moody()), seconds=0.3)
    assert "restart is untried" in capsys.readouterr().out
    Path("crash").touch()
    with pytest.raises(rl.UserError, match="quit with code 1, so .*out of balls"):
        rl.trial(Path(moody()))


# == The interview ==


@desktop
@slow
def test_the_interview_gets_from_an_open_game_to_a_profile_that_plays(desk, monkeypatch, capsys):
    desk.open_xjump()
    looks, see = [], rl.Calibration.see
    monkeypatch.setattr(rl.Calibration, "see", lambda *a: looks.append(a) or see(*a))

    def point(x, y, w, h):
        for corner in ((x + w, y), (x, y + h)):  # the other two corners do as well
            desk.root.warp_pointer(*corner)
            desk.server.sync()
            yield ""

    def user():
        yield from point(16, 136, 512, 384)
        yield from point(216, 80, 112, 24)
        yield "0"  # which is refused
        yield "0000000000"
        board = desk.cover((216, 80, 112, 24))  # a stand-in for a climb through every digit
        desk.write(board, "0123456789")
        looks.clear()
        wait_for(lambda: len(looks) > 1)
        board.destroy()
        desk.server.sync()
        desk.screen.tap("space")
        time.sleep(0.3)
        desk.lose()
        yield ""
        yield from point(200, 216, 98, 24)
        desk.screen.tap("space")
        time.sleep(0.5)
        yield "y"
        yield from point(14, 134, 16, 16)
        yield ""
        yield "123456789"
        desk.screen.tap("space")
        time.sleep(0.5)
        yield "y"
        yield from point(255, 424, 32, 32)
        yield from ("Space", "p", "/usr/games/xjump -xrm 'XJump*font: 10x20'")
        yield from ("lfet", "left, right up", "space")

    answers = user()
    monkeypatch.setattr("builtins.input", lambda _: next(answers))
    assert cli("calibrate game.toml") == 0 and next(answers, None) is None
    out = capsys.readouterr().out
    assert out.count("That did not work") == 2 and "█" in out and "now reads 0000000001" in out
    made, shipped = rl.read_profile("game.toml"), rl.read_profile(XJUMP)
    for name in ("field", "score", "keys", "restart", "pause", "launch", "player", "window"):
        assert getattr(made, name) == getattr(shipped, name)
    assert data_equivalence(made.game_over[::-1], shipped.game_over) and not made.digits.missing
    assert Image.open("game.calibration.png").size == (960, 360)
    assert made.start == ["space"] and "Game over" in out and "The profile works" in out


@display
@slow
def test_a_digit_can_be_taken_back_and_ctrl_c_keeps_the_scores_not_yet_typed(desk, monkeypatch):
    digits = tomllib.loads(XJUMP.read_text())["digits"][:1]
    board = desk.cover((216, 80, 112, 24))
    desk.write(board, "0000000000")
    game = profile(digits=digits, launch=None)
    looks, see = [], rl.Calibration.see
    monkeypatch.setattr(rl.Calibration, "see", lambda *a: looks.append(a) or see(*a))

    def first_sitting():
        yield "y"
        for number in (12, 345, 6789):
            desk.write(board, f"{number:010}")
            looks.clear()
            wait_for(lambda: len(looks) > 1)
        yield from ("", "17", "undo", "13")
        raise KeyboardInterrupt

    def typed(answers, code):
        monkeypatch.setattr("builtins.input", lambda _: next(answers))
        assert cli(f"calibrate {game}") == code and next(answers, None) is None
        return [int(table["reads"]) for table in tomllib.loads(Path(game).read_text())["digits"]]

    assert typed(first_sitting(), 130) == [0, 13]
    board.destroy()
    desk.server.sync()
    assert typed(iter(["undo 13", "12", "345", "6789", "n"]), 0) == [0, 12, 345, 6789]
    assert not rl.read_profile(game).digits.missing and not Path("game.unread.npy").exists()


@pytest.mark.parametrize(
    ("answer", "chosen", "stop"),
    [("enter", None, "esc"), ("Esc enter", None, "f12"), ("esc", "f9", "f9")],
)
def test_the_interview_leaves_esc_to_a_game_that_needs_it(answer, chosen, stop, monkeypatch):
    game = Path(profile(stop=chosen))
    answers = iter([answer])
    monkeypatch.setattr("builtins.input", lambda _: next(answers))
    rl.ask_for_keys(rl.Calibration(game, None), "restart", "The keys?", str.split)
    made = rl.read_profile(game)
    assert (made.restart, made.stop) == (answer.lower().split(), stop)


# == Command line ==


def test_help_explains_every_setting(capsys):
    with pytest.raises(SystemExit):
        cli("train --help")
    text = " ".join(capsys.readouterr().out.split())
    assert text.isascii()  # so that any console can show it
    assert "real rewards in a TD target before it bootstraps (default: 5)" in text
    assert "--steps N budget in decisions" in text  # a state has a field of that name too
    assert "atari, any agent: --resize=42 --grey" in text
    for name in {name for algo in rl.AGENTS for name in rl.read_settings(algo, {})}:
        assert rl.flag(name) in text
    configs = [rl.RunConfig, rl.GameConfig, rl.NetworkConfig, rl.RBIPriorityConfig]
    for config in configs + [agent.config for agent in rl.AGENTS.values()]:
        assert rl.meanings(config).keys() == vars(config()).keys()
    assert rl.meanings(rl.Profile).keys() == rl.ENTRIES.keys()


@slow
def test_importing_loads_nothing_heavy_and_changes_nothing():
    code = """
import os, signal, sys, torch
def state():
    handler = signal.getsignal(signal.SIGINT)
    return torch.get_num_threads(), torch.get_rng_state().tolist(), handler, os.listdir()
before = state()
import rlgames
assert state() == before
print(*sys.modules)
"""
    loaded = python(code).split()
    assert not {"matplotlib", "cv2", "pygame", "wandb", "torch._dynamo"} & set(loaded)


@posix
@slow
def test_a_run_goes_on_when_nobody_reads_its_output():
    with running("train --algo dqn --out run --steps 600") as process:
        process.stdout.close(), process.stderr.close()
        assert process.wait(60) == 0
    assert last("run")["state"]["steps"] == 600 and Path("run/best.gif").exists()


Exiting = breaking(lambda *_: sys.exit(0), after=5)


def test_a_game_that_calls_sys_exit_is_no_success(capsys):
    assert cli(f"train --algo dqn --out run --env '{mine('Exiting')}'") == 1
    assert "called sys.exit" in capsys.readouterr().err and last("run")["state"]["steps"] == 40


# == The book as a whole ==

CHAPTERS = re.split(r"(?m)^# == (.*?) =+$", rl.own_source())[1:]


def test_the_contents_follow_the_chapters_and_so_do_these_tests():
    names = CHAPTERS[::2]
    listed = re.split(r",\s+|\s*\b[IV]+\. +\w+(?: \w+)?  +", rl.__doc__.split("\n\n")[5])
    assert listed[1:] == names
    tested = re.findall(r"(?m)^# == (.*) ==$", HERE.read_text("utf-8"))[:-1]
    assert tested == [name for name in names if name in tested]


def test_nothing_above_the_desktop_names_it_and_the_machinery_names_no_kind_in_its_code():
    above = rl.own_source().split("THE DESKTOP ###")[0].split("# == The problem =")[1]
    assert "desktop" not in above.lower()
    machinery = ast.parse(above[above.index("# == Settings") :].rpartition("\n#")[0])
    assert not re.search("(?i)mario|atari", ast.unparse(machinery))


def test_no_definition_uses_a_name_that_is_defined_below_it():
    above = set(dir(builtins)) | {"__file__"}
    for node in ast.parse(rl.own_source()).body:
        scopes = [top := symtable.symtable(ast.unparse(node), "rlgames.py", "exec")]
        above |= {s.get_name() for s in top.get_symbols() if s.is_assigned() or s.is_imported()}
        for scope in scopes:
            scopes += scope.get_children()
            used = {s.get_name() for s in scope.get_symbols() if s.is_global()}
            assert not used - above, f"line {node.lineno}"


def test_every_command_in_the_readme_and_the_comments_parses():
    comments = "\n".join([rl.__doc__, *re.findall(r"(?m)^ *#(.*)", rl.own_source())])
    for code in re.findall(r"(?s)```python\n(?:%pip[^\n]*)?(.*?)```", README):
        ast.parse(code)
    for code in re.findall(r'python -c "(.*)"', comments):
        exec(code, {})
    pattern = r"rlgames(?:\.py)? ((?:train|eval|watch|plot|extract|calibrate) [^`#;&\n]*)"
    for text in (README, comments):
        assert len(lines := re.findall(pattern, text.replace("\\\n", " "))) > 10
        for line in (line for line in lines if "--help" not in line):
            options = vars(rl.make_parser().parse_args(shlex.split(re.sub(r"\$\w+", "1", line))))
            if options.pop("call") is rl.train and "algo" in options:
                known = rl.read_settings(options["algo"], options)
                assert options.keys() - known.keys() <= {"algo", "env", "out", "seeds"}, line
