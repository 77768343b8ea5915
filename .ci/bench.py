"""Reproduces .github/RESULTS.md. Needs `pip install ".[bench]"` and a quiet machine.

python .ci/bench.py race-dqn lander    these parts; with none, all but the GPU's, which takes hours
"""

import argparse
import csv
import importlib
import itertools
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import mean, median
from typing import Any, NamedTuple
from unittest.mock import patch

ROOT = Path(__file__).resolve().parent.parent


def call(*words: Any, stream: str = "stdout") -> tuple[float, str]:
    """The seconds from the start of a Python to its exit, and what it printed."""
    began = time.perf_counter()
    line = [sys.executable, *map(str, words)]
    done = subprocess.run(line, capture_output=True, text=True, cwd=ROOT)
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - began, getattr(done, stream)


rlgames = partial(call, "rlgames.py")


def child(job: Callable, *arguments: Any) -> tuple[float, Any]:
    """Call one of this file's functions in a new process: its time and its result."""
    seconds, out = call(__file__, "--child", json.dumps([job.__name__, *arguments]))
    return seconds, json.loads(out.splitlines()[-1])


def metrics(run: Path) -> list[dict[str, str]]:
    return list(csv.DictReader((run / "metrics.csv").read_text().splitlines()))


def evaluated(run: Path, episodes: int) -> dict:
    return json.loads(rlgames("eval", run, "--json", "--episodes", episodes)[1])


class Trained(NamedTuple):
    seconds: float
    run: Path  # which stays under runs/
    score: float  # of its closing episodes, which eval plays if the run had no time for them


def train(flags: str, seed: int) -> Trained:
    """Also prints the run's last words."""
    (ROOT / "runs").mkdir(exist_ok=True)
    run = Path(tempfile.mkdtemp(prefix="bench-", dir=ROOT / "runs"))
    seconds, out = rlgames("train", *flags.split(), "--seed", seed, "--out", run)
    print(f"{flags} --seed {seed}, {seconds:.1f} s, {run.name}: {out.splitlines()[-2]}", flush=True)
    if scored := re.search(r"scored (\S+)", out):
        return Trained(seconds, run, float(scored[1]))
    late = evaluated(run, 8)["mean"]
    print(f"    eval scores {late:.4g}")
    return Trained(seconds, run, late)


# == Agents ==

DESKTOP = "--algo dqn --env .ci/{}.toml".format
RUNS = {  # the flags of train, and the number of seeds
    "a3c": ("--algo a3c", 3),
    "reinforce": ("--algo reinforce", 3),
    "lander": ("--algo dqn --env LunarLander-v3", 10),
    "thrust": ("--algo ppo --env LunarLanderContinuous-v3", 5),
    "car": ("--algo ppo --env MountainCarContinuous-v0 --steps 100000", 5),
    "blind": ("--algo rbi --env rlgames:blind_cartpole --lstm --stop-at 400", 3),
    "catch": (DESKTOP("catch") + " --stop-at 9.3", 1),
    "madbomber": (DESKTOP("madbomber") + " --minutes 12", 1),
    "pacman": (DESKTOP("pacman") + " --minutes 9", 1),
    "xjump": (DESKTOP("xjump") + " --minutes 59", 1),
    "reinforce-catch": ("--algo reinforce --env .ci/catch.toml --minutes 20 --stop-at 8", 1),
    "reinforce-xjump": ("--algo reinforce --env .ci/xjump.toml --minutes 60", 1),
}


def runs(flags: str, seeds: int, first: int) -> None:
    for seed in range(first, first + seeds):
        train(flags, seed)


def frozen_lake(first: int) -> None:
    """The goal is so near the best possible score that 20 episodes say little."""
    for seed in range(first, first + 3):
        run = train("--algo dqn --env FrozenLake-v1", seed).run
        print("2,000 episodes:", evaluated(run, 2000)["mean"])


def random_scores(name: str, seed: int) -> list[float]:
    """Of six episodes on each of eight launched copies."""
    import rlgames

    def scores(copy: int) -> list[float]:
        with closing(rlgames.DesktopGame(f".ci/{name}.toml")) as game:
            game.action_space.seed(8 * seed + copy)
            return [
                rlgames.run_episode(game, lambda _: game.action_space.sample()) for _ in range(6)
            ]

    with ThreadPoolExecutor(8) as pool:
        return list(itertools.chain(*pool.map(scores, range(8))))


def desktop_chance(first: int) -> None:
    for name in "madbomber", "pacman", "xjump":
        print(f"Random play on {name}: {mean(child(random_scores, name, first)[1]):.1f}")


# == Races ==


class Race(NamedTuple):
    """A game, and how the RL Zoo sets a peer up for it."""

    algo: str
    game: str
    goal: float
    seeds: int
    copies: int
    budget: int
    look_every: int  # steps between the peer's evaluations, which come just after an update
    settings: dict[str, Any]
    normalise: bool = False  # its observations and rewards


ZOO_DQN = dict(learning_rate=2.3e-3, batch_size=64, buffer_size=100_000, learning_starts=1000,
    target_update_interval=10, train_freq=256, gradient_steps=128, exploration_fraction=0.16,
    exploration_final_eps=0.04, policy_kwargs={"net_arch": [256, 256]})  # fmt: skip
ZOO_CARTPOLE = dict(n_steps=32, batch_size=256, gae_lambda=0.8, gamma=0.98, n_epochs=20,
    learning_rate=lambda left: 1e-3 * left, clip_range=lambda left: 0.2 * left)  # fmt: skip
ZOO_PENDULUM = dict(n_steps=1024, gamma=0.9, learning_rate=1e-3, use_sde=True, sde_sample_freq=4)
ZOO_LANDER = dict(n_steps=1024, gae_lambda=0.98, gamma=0.999, n_epochs=4, ent_coef=0.01)
ZOO_DQN_LANDER = dict(learning_rate=6.3e-4, batch_size=128, buffer_size=50_000, learning_starts=0,
    target_update_interval=250, train_freq=4, gradient_steps=4, exploration_fraction=0.12,
    exploration_final_eps=0.1, policy_kwargs={"net_arch": [256, 256]})  # fmt: skip
ZOO_CAR = dict(learning_rate=4e-3, batch_size=128, buffer_size=10_000, learning_starts=1000,
    gamma=0.98, target_update_interval=600, train_freq=16, gradient_steps=8,
    exploration_fraction=0.2, exploration_final_eps=0.07,
    policy_kwargs={"net_arch": [256, 256]})  # fmt: skip
ZOO_HOPPER = dict(n_steps=512, batch_size=32, gamma=0.999, gae_lambda=0.99, n_epochs=5,
    learning_rate=9.80828e-05, ent_coef=0.00229519, max_grad_norm=0.7, vf_coef=0.835671,
    policy_kwargs=dict(log_std_init=-2, ortho_init=False, net_arch=[256, 256]))  # fmt: skip
RACES = {
    "dqn": Race("dqn", "CartPole-v1", 475, 5, 1, 50_000, 2500, ZOO_DQN),
    "ppo": Race("ppo", "CartPole-v1", 475, 5, 8, 100_000, 2500, ZOO_CARTPOLE),
    "pendulum": Race("ppo", "Pendulum-v1", -200, 5, 4, 100_000, 4100, ZOO_PENDULUM),
    "lander": Race("ppo", "LunarLander-v3", 200, 3, 16, 10**6, 32_784, ZOO_LANDER),
    "thrust": Race("ppo", "LunarLanderContinuous-v3", 200, 3, 16, 10**6, 32_784, ZOO_LANDER),
    "dqn-lander": Race("dqn", "LunarLander-v3", 200, 3, 1, 100_000, 10_000, ZOO_DQN_LANDER),
    "dqn-car": Race("dqn", "MountainCar-v0", -110, 3, 1, 120_000, 5000, ZOO_CAR),
    "hopper": Race("ppo", "Hopper-v5", 2000, 3, 1, 10**6, 20_481, ZOO_HOPPER, normalise=True),
}
PEERS = "stable_baselines3", "sbx"
PATIENCE = 100  # seconds, after which a peer is stopped; its true time is then longer


def relu_of(library: str) -> Any:
    module = importlib.import_module("flax.linen" if library == "sbx" else "torch.nn")
    return module.relu if library == "sbx" else module.ReLU


def train_peer(library: str, name: str, seed: int) -> tuple[int, float]:
    """Until 20 episodes, played side by side, reach the goal. There is no second test."""
    deadline = time.time() + PATIENCE
    import torch
    from stable_baselines3.common import callbacks
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    torch.set_num_threads(1)  # which is quicker for such small networks
    race = RACES[name]
    settings: dict[str, Any] = race.settings | dict(seed=seed, device="cpu")
    if library == "sbx":
        settings.pop("use_sde", None)  # which it lacks
    if race.settings is ZOO_HOPPER:
        settings["policy_kwargs"] |= dict(activation_fn=relu_of(library))

    def make(copies: int, seed: int | None = None, training: bool = True) -> Any:
        # By default its games are ready to draw, and such a LunarLander is slowed by its exhaust.
        envs = make_vec_env(race.game, copies, seed, env_kwargs={"render_mode": None})
        if race.normalise:
            return VecNormalize(envs, training, norm_reward=training, gamma=settings["gamma"])
        return envs

    agent = getattr(importlib.import_module(library), race.algo.upper())
    model = agent("MlpPolicy", make(race.copies), **settings)
    stop = callbacks.StopTrainingOnRewardThreshold(race.goal)
    looks = dict(n_eval_episodes=20, eval_freq=race.look_every // race.copies, verbose=0)
    judge = callbacks.EvalCallback(make(20, seed + 1000, training=False), stop, **looks)
    model.learn(race.budget, [judge, callbacks.ConvertCallback(lambda *_: time.time() < deadline)])
    return model.num_timesteps, judge.best_mean_reward


def run_race(name: str, first: int) -> None:
    """They take turns, so that a change in the machine's speed hits all."""
    race = RACES[name]
    times: dict[str, list[float]] = {who: [] for who in ("rlgames", *PEERS)}
    for seed in range(first, first + race.seeds):
        flags = f"--algo {race.algo} --env {race.game} --stop-at {race.goal}"
        times["rlgames"].append(train(flags, seed).seconds)
        for library in PEERS:
            seconds, (steps, best) = child(train_peer, library, name, seed)
            print(f"    {library}, {seconds:.1f} s: {best:.0f} after {steps:,} steps", flush=True)
            times[library].append(seconds)
    for who, spent in times.items():
        ratio = median(spent) / median(times["rlgames"])
        spread = f"{min(spent):.1f} to {max(spent):.1f}"
        print(f"{who}: a median of {median(spent):.1f} s ({spread}), {ratio:.2f} times ours")


# == The other commands ==


def call_of_policy(run: str) -> float:
    """Its microseconds."""
    import rlgames

    policy = rlgames.load(run)
    with rlgames.make_env(run=run) as env:
        obs, _ = env.reset(seed=0)
    began = time.perf_counter()
    for _ in range(2000):
        policy(obs)
    return (time.perf_counter() - began) / 2000 * 1e6


def time_commands(flags: str, steps: int, seed: int) -> None:
    """On a new run with these flags."""
    run = train(f"{flags} --steps {steps} --stop-at inf", seed).run
    with tempfile.TemporaryDirectory() as place:
        lines = [
            f"train {flags} --help",
            f"eval {run}",
            f"watch {run} --record {place}/film.gif",
            f"plot {run} --out {place}/plot.png",
            f"plot {run} --x episode --out {place}/plot.png",
            f"train --resume {run} --steps {steps + 8}",
            f"train {flags} --steps {steps} --stop-at inf --seeds 1 2 --out {place}/seeds",
        ]
        for line in lines:
            print(f"    {rlgames(*line.split())[0]:.1f} s: {line}", flush=True)
    print(f"    {child(call_of_policy, str(run))[1]:.0f} µs: one call of its policy")


def commands(first: int) -> None:
    time_commands("--algo dqn", 8000, first)
    time_commands("--algo dqn --env ALE/Seaquest-v5", 4000, first)


# == Atari and Mario ==

PONG = "PongNoFrameskip-v4"
# The scores of random play and of a human (van Hasselt et al., 2019).
ATARI_100K = {
    "Alien": (227.8, 7127.7),
    "Amidar": (5.8, 1719.5),
    "Assault": (222.4, 742.0),
    "Asterix": (210.0, 8503.3),
    "BankHeist": (14.2, 753.1),
    "BattleZone": (2360.0, 37187.5),
    "Boxing": (0.1, 12.1),
    "Breakout": (1.7, 30.5),
    "ChopperCommand": (811.0, 7387.8),
    "CrazyClimber": (10780.5, 35829.4),
    "DemonAttack": (152.1, 1971.0),
    "Freeway": (0.0, 29.6),
    "Frostbite": (65.2, 4334.7),
    "Gopher": (257.6, 2412.5),
    "Hero": (1027.0, 30826.4),
    "Jamesbond": (29.0, 302.8),
    "Kangaroo": (52.0, 3035.0),
    "Krull": (1598.0, 2665.5),
    "KungFuMaster": (258.5, 22736.3),
    "MsPacman": (307.3, 6951.6),
    "Pong": (-20.7, 14.6),
    "PrivateEye": (24.9, 69571.3),
    "Qbert": (163.9, 13455.0),
    "RoadRunner": (11.5, 7845.0),
    "Seaquest": (68.4, 42054.7),
    "UpNDown": (533.4, 11693.2),
}


# The recipe is tuned on these eight, which span our scores. The others are played only at the end.
TUNING = "Asterix Boxing Breakout DemonAttack Frostbite MsPacman Pong Qbert".split()


def protocol_scores(run: str) -> list[tuple[float, bool]]:
    """The last policy's score in 30 episodes at an ε of 0.001, and whether the cap cut each."""
    import torch

    import rlgames

    torch.manual_seed(0)

    class Straying(rlgames.Policy):
        def act(self, obs: Any) -> torch.Tensor:
            greedy = super().act(obs)
            random = torch.randint_like(greedy, self.config.n_actions)
            return torch.where(torch.rand(len(greedy)) < 0.001, random, greedy)

    last = rlgames.load(Path(run, "last.pt"))
    player = rlgames.Contestant(Straying(last.network, last.reward_unit), [])
    config = last.config.changed(idle_cap=0)  # the protocol's only cap is that of 27,000 steps
    with closing(rlgames.Evaluator(*rlgames.game_of(config, None))) as evaluator:
        evaluator.add_episodes(player, 30)
    return [(episode.score, episode.cut) for episode in player.episodes]


def normalised_100k(game: str, seed: int) -> float:
    """Random play's steps count towards the 100,000."""
    steps = 100_000 - importlib.import_module("rlgames").SLOW_RANDOM_STEPS
    flags = f"--algo dqn --env {game}NoFrameskip-v4 --steps {steps} --eval-every 1e9"
    scores, cuts = zip(*child(protocol_scores, str(train(flags, seed).run))[1])
    chance, human = ATARI_100K[game]
    normalised = (mean(scores) - chance) / (human - chance)
    print(
        f"    {game}: {mean(scores):.1f}, normalised {normalised:.3f}; {sum(cuts)} cut", flush=True
    )
    return normalised


def interquartile_mean(values: list[float]) -> float:
    """Of what is left without the lowest quarter and the highest."""
    quarter = len(values) // 4
    return mean(sorted(values)[quarter : len(values) - quarter])


def atari_100k(games: list[str], first: int) -> None:
    """Two games run at once, each on one core."""
    with patch.dict(os.environ, OMP_NUM_THREADS="1"), ThreadPoolExecutor(2) as pool:
        scores = dict(zip(games, pool.map(partial(normalised_100k, seed=first), games)))
    held_out = [score for game, score in scores.items() if game not in TUNING]
    for values in filter(None, [list(scores.values()), held_out]):
        figures = interquartile_mean(values), median(values), mean(values)
        print("{} games: IQM {:.3f}, median {:.3f}, mean {:.3f}".format(len(values), *figures))


def peer_pong_speed(seed: int, device: str = "cpu") -> float:
    """Stable-Baselines3's steps a second after its warm-up: the yardstick for a machine."""
    import ale_py  # noqa: F401 (it registers the games)
    import stable_baselines3 as sb3
    from stable_baselines3.common.env_util import make_atari_env
    from stable_baselines3.common.vec_env import VecFrameStack

    game = VecFrameStack(make_atari_env(PONG, seed=seed), 4)
    settings: Any = {"exploration_initial_eps": 0.01, "exploration_final_eps": 0.01, "seed": seed}
    settings |= {"buffer_size": 100_000, "learning_starts": 200, "target_update_interval": 1000}
    model = sb3.DQN("CnnPolicy", game, batch_size=32, train_freq=4, device=device, **settings)
    model.learn(400)
    began = time.perf_counter()
    model.learn(10**9, lambda *_: time.perf_counter() < began + 25, reset_num_timesteps=False)
    return (model.num_timesteps - 400) / (time.perf_counter() - began)


def yardstick(first: int) -> float:
    speed = child(peer_pong_speed, first)[1]
    print(f"The yardstick is {speed:.0f} steps a second.", flush=True)
    return speed


def reference_minutes(minutes: float, first: int) -> str:
    """The budget is for a machine whose yardstick is 60, so a faster one gets less time."""
    return f"--minutes {minutes * 60 / yardstick(first):.2f}"


def walker(first: int) -> None:
    runs(
        f"--algo ppo --env BipedalWalker-v3 --stop-at 250 {reference_minutes(10, first)}", 1, first
    )


def pong(first: int) -> None:
    runs(f"--algo dqn --env {PONG} --stop-at 18 {reference_minutes(12, first)}", 5, first)


def gpu_pong(first: int) -> None:
    speed = child(peer_pong_speed, first, "cuda")[1]
    print(f"Stable-Baselines3 makes {speed:.0f} steps a second.", flush=True)
    runs(f"--algo dqn --env {PONG} --stop-at 18 --minutes 2.5 --device cuda", 2, first)


def pong_rbi(first: int) -> None:
    runs(f"--algo rbi --env {PONG} --stop-at 0 {reference_minutes(30, first)}", 1, first)


MARIO = {  # the agent's flags, the level, and the reference minutes
    "mario-1-1": ("--algo dqn --prioritized", "1-1", 20),
    "mario-1-2": ("--algo dqn --prioritized", "1-2", 30),
    "mario-2-1": ("--algo dqn --prioritized", "2-1", 30),
    "mario-3-1": ("--algo dqn --prioritized", "3-1", 30),
    "mario-a3c": ("--algo a3c", "1-1", 40),
}


def mario(agent: str, level: str, minutes: float, first: int) -> None:
    flags = f"{agent} --env SuperMarioBros-{level}-v0 {reference_minutes(minutes, first)}"
    print(f"    the flag in {evaluated(train(flags, first).run, 20)['completed']} of 20")


# == Lessons ==


def experiments(_: int) -> None:
    """The commands under Experiments in RESULTS.md, just as they stand there."""
    text = (ROOT / ".github" / "RESULTS.md").read_text("utf-8").partition("## Experiments")[2]
    with tempfile.TemporaryDirectory() as folder:
        for line in re.findall(r"(?m)^rlgames (.*)", text.replace("\\\n", "")):
            words = [word.replace("runs/", f"{folder}/") for word in shlex.split(line)]
            print(line, rlgames(*words)[1], sep="\n", flush=True)


# The lessons' "Try" lines that are commands: what the runs share, and the control and the change.
TRIES = {
    "--algo reinforce --steps 60000 --stop-at inf": ["", "--entropy 2"],
    "--algo ppo --steps 30000 --stop-at inf": ["", "--clip 1000"],
    "--algo a3c --steps 100000 --stop-at inf": ["", "--value-weight 0"],
}


def tries(first: int) -> None:
    for shared, variants in TRIES.items():
        for flags, seed in itertools.product(variants, range(first, first + 3)):
            run = train(f"{shared} {flags}", seed).run
            print(f"    a last training score of {metrics(run)[-1]['score']}")


class Lesson(NamedTuple):
    words: str  # of `extract`
    flags: str
    seeds: int = 5


CASINO = "--env Casino-v0 --n-step 1"
TAXI = "--env Taxi-v4 --steps 40000 --n-step 1"
SCRIPTS = {
    "dqn-pole": Lesson("dqn --plain", "", 10),
    "dqn-car": Lesson("dqn --plain", "--env MountainCar-v0 --steps 50000"),
    "dqn-acrobot": Lesson("dqn --plain", "--env Acrobot-v1 --steps 45000"),
    "dqn-lander": Lesson("dqn --plain", "--env LunarLander-v3 --steps 130000"),
    "reinforce-pole": Lesson("reinforce --plain", ""),
    "a3c-pole": Lesson("a3c --plain", ""),
    "ppo-pole": Lesson("ppo --plain", ""),
    "ppo-acrobot": Lesson("ppo --plain", "--env Acrobot-v1"),
    "ppo-pendulum": Lesson("ppo --plain", "--env Pendulum-v1"),
    "ppo-lander": Lesson("ppo --plain", "--env LunarLander-v3 --steps 300000"),
    # The lessons' "Try" lines
    "table": Lesson("qlearning", "", 3),
    "table-greedy": Lesson("qlearning", "--epsilon 0", 3),
    "casino": Lesson("dqn --plain", CASINO),
    "casino-single": Lesson("dqn --plain", f"{CASINO} --no-double"),
    "uniform": Lesson("dqn", TAXI, 2),
    "prioritized": Lesson("dqn", f"{TAXI} --prioritized", 2),
    "ms-pacman": Lesson("dqn", "--env ALE/MsPacman-v5 --steps 28000", 1),
    "no-horizon": Lesson("reinforce --plain", "--gamma 0", 3),
    "a3c-entropy": Lesson("a3c --plain", "--entropy 10", 3),
    "ppo-unclipped": Lesson("ppo --plain", "--env Pendulum-v1 --clip 1000", 3),
}


def run_script(path: Path, *words: Any) -> tuple[float, float]:
    """The seconds of the whole command, and its closing score."""
    seconds, told = call(path, *words, stream="stderr")
    return seconds, float(re.findall(r"scored (\S+)", told)[-1])


def script(name: str, first: int) -> None:
    """Extract a script, and run its seeds one after another."""
    lesson = SCRIPTS[name]
    with tempfile.TemporaryDirectory() as place:
        path = Path(place, "script.py")
        rlgames("extract", *lesson.words.split(), "--out", path)
        for seed in range(first, first + lesson.seeds):
            folder = Path(place, str(seed))
            seconds, score = run_script(
                path, "--seed", seed, *lesson.flags.split(), "--out", folder
            )
            line = f"{name}, seed {seed}: {score:.4g} in {seconds:.1f} s"
            rows = metrics(folder)
            training = [float(row["score"]) for row in rows if row["score"]]
            line += f"; training ends at {training[-1]:.3g}, and averages {mean(training):.3g}"
            if name == "dqn-pole":
                _, last = run_script(path, "--load", folder / "model.pt", "--steps", 0)
                line += f"; the last network scores {last:.4g}"
            if predicted := [float(x) for row in rows if (x := row.get("predicted_return"))]:
                line += f"; predicted return peaks at {max(predicted):.3g}"
                line += f" and ends at {predicted[-1]:.3g}"
            print(line, flush=True)


def pictures(first: int) -> None:
    run = train("--algo dqn", first).run
    for name in ("curves.png", "best.gif"):
        shutil.copy(run / name, ROOT / ".github")


PARTS: dict[str, Callable[[int], object]] = {  # each is given the first seed
    **{f"race-{name}": partial(run_race, name) for name in RACES},
    **{name: partial(runs, *row) for name, row in RUNS.items()},
    "frozen-lake": frozen_lake,
    "desktop-chance": desktop_chance,
    "yardstick": yardstick,
    "walker": walker,
    "commands": commands,
    "pong": pong,
    "pong-rbi": pong_rbi,
    "gpu-pong": gpu_pong,
    **{name: partial(mario, *row) for name, row in MARIO.items()},
    "atari-tuning": partial(atari_100k, TUNING),
    "atari-100k": partial(atari_100k, list(ATARI_100K)),
    **{name: partial(script, name) for name in SCRIPTS},
    "tries": tries,
    "experiments": experiments,
    "pictures": pictures,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help=f"any of: {', '.join(PARTS)}")
    parser.add_argument("--first-seed", type=int, default=0, help="seeds count up from here")
    parser.add_argument("--child", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        sys.path.insert(0, str(ROOT))
        name, *arguments = options.child
        return print(json.dumps(globals()[name](*arguments)))
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no part named {unknown.pop()}; choose among {', '.join(PARTS)}")
    for part in options.parts or [name for name in PARTS if not name.startswith("gpu-")]:
        PARTS[part](options.first_seed)


if __name__ == "__main__":
    main()
