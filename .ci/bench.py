"""Reproduces the README's figures and pictures. Needs `pip install ".[bench]"` and a quiet machine.

    python .ci/bench.py            everything
    python .ci/bench.py dqn games  only these parts

A time is the wall time of a whole command, from the start of Python to its exit. A score is the
mean of 100 fresh episodes, played afterwards by the policy that the command saved.
"""

import argparse
import csv
import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parent.parent
ZOO_DQN: dict[str, Any] = {
    "learning_rate": 2.3e-3,
    "batch_size": 64,
    "buffer_size": 100_000,
    "learning_starts": 1000,
    "target_update_interval": 10,
    "train_freq": 256,
    "gradient_steps": 128,
    "exploration_fraction": 0.16,
    "exploration_final_eps": 0.04,
    "policy_kwargs": {"net_arch": [256, 256]},
}


class Result(NamedTuple):
    seconds: float
    steps: int
    score: float


def call(*words: Any) -> tuple[float, str]:
    began = time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - began, done.stdout


def rlgames(*words: Any) -> tuple[float, str]:
    return call(ROOT / "rlgames.py", *words)


def metrics(run: str) -> list[dict[str, str]]:
    return list(csv.DictReader(Path(run, "metrics.csv").read_text().splitlines()))


def ours(algo: str, game: str, seed: int, *flags: Any) -> Result:
    with tempfile.TemporaryDirectory() as run:
        words = "--algo", algo, "--env", game, "--seed", seed, "--out", run, *flags
        seconds, _ = rlgames("train", *words)
        steps = int(metrics(run)[-1]["step"])
        score = json.loads(rlgames("eval", run, "--json", "--seed", seed)[1])["mean"]
    return Result(seconds, steps, score)


def train_peer(algo: str, seed: int) -> None:
    """Stable-Baselines3 with the RL Zoo's CartPole settings, until 20 episodes average 475."""
    import stable_baselines3 as sb3
    from stable_baselines3.common.callbacks import EvalCallback, StopTrainingOnRewardThreshold
    from stable_baselines3.common.env_util import make_vec_env

    model: Any
    if algo == "a2c":
        model, budget = sb3.A2C("MlpPolicy", make_vec_env("CartPole-v1", 8), seed=seed), 500_000
    else:
        model, budget = sb3.DQN("MlpPolicy", "CartPole-v1", seed=seed, **ZOO_DQN), 50_000
    game, stop = make_vec_env("CartPole-v1", seed=seed + 1000), StopTrainingOnRewardThreshold(475)
    judge = EvalCallback(game, stop, n_eval_episodes=20, eval_freq=2500 // model.n_envs, verbose=0)
    model.learn(budget, callback=judge)
    print(json.dumps([model.num_timesteps, judge.best_mean_reward]))


def peer(algo: str, seed: int) -> Result:
    """Its score is that of its own best evaluation, with no second test."""
    seconds, out = call(__file__, "--peer", algo, seed)
    return Result(seconds, *json.loads(out))


def report(label: str, results: list[Result], goal: float) -> float:
    seconds = [result.seconds for result in results]
    print(
        f"{label}: {sum(result.score >= goal for result in results)} of {len(results)} reach "
        f"{goal}; median {median(seconds):.1f} s ({min(seconds):.1f} to {max(seconds):.1f}), "
        f"{median(result.steps for result in results):,.0f} decisions"
    )
    for name, values in zip(Result._fields, zip(*results)):
        print(f"    {name:8}", *(f"{round(value, 2):>8}" for value in values), flush=True)
    return median(seconds)


def race(algo: str, rival: str, seeds: range) -> None:
    """The two take turns, so that a change in the machine's speed hits both."""
    pairs = [(ours(algo, "CartPole-v1", seed), peer(rival, seed)) for seed in seeds]
    mine = report(f"{algo} on CartPole-v1", [pair[0] for pair in pairs], 475)
    theirs = report(f"Stable-Baselines3 {rival}", [pair[1] for pair in pairs], 475)
    print(f"The peer takes {theirs / mine:.1f} times as long.")


def solve(algo: str, game: str, goal: float, seeds: range, *flags: Any) -> None:
    report(f"{algo} on {game}", [ours(algo, game, seed, *flags) for seed in seeds], goal)


def games(first: int) -> None:
    solve("dqn", "Acrobot-v1", -100, range(first, first + 5))
    solve("dqn", "MountainCar-v0", -110, range(first, first + 5))
    solve("dqn", "Taxi-v4", 7, range(first, first + 2), "--stop-at", 7)
    solve("dqn", "FrozenLake-v1", 0.7, range(first, first + 2), "--steps", 40_000)


def a3c_speed(actors: int, seed: int) -> float:
    """Decisions a second, evaluation and saving included, from the workers' first report on."""
    with tempfile.TemporaryDirectory() as run:
        flags = f"--algo a3c --actors {actors} --seed {seed} --stop-at inf --minutes 0.75"
        rlgames("train", *flags.split(), "--out", run)
        first, *_, last = metrics(run)
    steps, seconds = (float(last[name]) - float(first[name]) for name in ("step", "seconds"))
    return steps / seconds


def actors(first: int) -> None:
    one, two = zip(*((a3c_speed(1, seed), a3c_speed(2, seed)) for seed in range(first, first + 3)))
    print("a3c decisions/s with 1 worker:", *map(round, one), "and with 2:", *map(round, two))
    print(f"Two workers are {median(two) / median(one):.2f} times as fast.", flush=True)


def pictures(first: int) -> None:
    with tempfile.TemporaryDirectory() as run:
        rlgames("train", "--algo", "dqn", "--seed", first, "--out", run)
        for name in ("curves.png", "best.gif"):
            shutil.copy(Path(run, name), ROOT / ".github")


PARTS: dict[str, Callable[[int], None]] = {
    "dqn": lambda first: race("dqn", "dqn", range(first, first + 10)),
    "games": games,
    "reinforce": lambda first: solve("reinforce", "CartPole-v1", 475, range(first, first + 5)),
    "a3c": lambda first: race("a3c", "a2c", range(first, first + 5)),
    "a3c-acrobot": lambda first: solve("a3c", "Acrobot-v1", -100, range(first, first + 5)),
    "actors": actors,
    "pictures": pictures,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help=f"any of: {', '.join(PARTS)}")
    parser.add_argument("--first-seed", type=int, default=0, help="seeds count up from here")
    parser.add_argument("--peer", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.peer:
        return train_peer(options.peer[0], int(options.peer[1]))
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no part named {unknown.pop()}; choose among {', '.join(PARTS)}")
    for part in options.parts or PARTS:
        PARTS[part](options.first_seed)


if __name__ == "__main__":
    main()
