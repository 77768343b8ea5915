"""Reproduces .github/RESULTS.md. Needs `pip install ".[bench]"` and a quiet machine.

    python .ci/bench.py            everything
    python .ci/bench.py dqn games  only these parts

A time is the wall time of a whole command, from the start of Python to its exit. A score is the
mean of 100 fresh episodes (20 on an emulator), played afterwards by the policy that was saved.
Both we and the peer use a GPU where there is one and it helps. It all takes about fifteen hours.
"""

import argparse
import contextlib
import csv
import functools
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
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from statistics import geometric_mean, mean, median, stdev
from typing import Any, NamedTuple
from unittest import mock

ROOT = Path(__file__).resolve().parent.parent
MODULE = ROOT / "rlgames.py"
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


class Trial(NamedTuple):
    """A game for PPO, and how the RL Zoo sets the peer up for it."""

    goal: float
    copies: int
    budget: int
    look_every: int  # decisions between the peer's evaluations
    settings: dict[str, Any]
    peer_seeds: int = 5  # fewer where each takes minutes


ZOO_CARTPOLE = {
    "n_steps": 32,
    "batch_size": 256,
    "gae_lambda": 0.8,
    "gamma": 0.98,
    "n_epochs": 20,
    "learning_rate": lambda left: 1e-3 * left,
    "clip_range": lambda left: 0.2 * left,
}
ZOO_PENDULUM = {
    "n_steps": 1024,
    "gamma": 0.9,
    "learning_rate": 1e-3,
    "use_sde": True,
    "sde_sample_freq": 4,
}
ZOO_LANDER = {
    "n_steps": 1024,
    "batch_size": 64,
    "gae_lambda": 0.98,
    "gamma": 0.999,
    "n_epochs": 4,
    "ent_coef": 0.01,
}
TRIALS = {
    "CartPole-v1": Trial(475, 8, 100_000, 2500, ZOO_CARTPOLE),
    "Pendulum-v1": Trial(-200, 4, 100_000, 4100, ZOO_PENDULUM),
    "LunarLander-v3": Trial(200, 16, 1_000_000, 32_784, ZOO_LANDER, peer_seeds=3),
    "LunarLanderContinuous-v3": Trial(200, 16, 1_000_000, 32_784, ZOO_LANDER, peer_seeds=3),
}


class Published(NamedTuple):
    """Scores on one game of Atari 100k, from van Hasselt, Hessel and Aslanides (2019)."""

    random: float
    human: float
    rainbow: float  # their data-efficient Rainbow

    def normalised(self, score: float) -> float:
        return (score - self.random) / (self.human - self.random)


ATARI_100K = {
    "Alien": Published(227.8, 7127.7, 739.9),
    "Amidar": Published(5.8, 1719.5, 188.6),
    "Assault": Published(222.4, 742.0, 431.2),
    "Asterix": Published(210.0, 8503.3, 470.8),
    "BankHeist": Published(14.2, 753.1, 51.0),
    "BattleZone": Published(2360.0, 37187.5, 10124.6),
    "Boxing": Published(0.1, 12.1, 0.2),
    "Breakout": Published(1.7, 30.5, 1.9),
    "ChopperCommand": Published(811.0, 7387.8, 861.8),
    "CrazyClimber": Published(10780.5, 35829.4, 16185.3),
    "DemonAttack": Published(152.1, 1971.0, 508.0),
    "Freeway": Published(0.0, 29.6, 27.9),
    "Frostbite": Published(65.2, 4334.7, 866.8),
    "Gopher": Published(257.6, 2412.5, 349.5),
    "Hero": Published(1027.0, 30826.4, 6857.0),
    "Jamesbond": Published(29.0, 302.8, 301.6),
    "Kangaroo": Published(52.0, 3035.0, 779.3),
    "Krull": Published(1598.0, 2665.5, 2851.5),
    "KungFuMaster": Published(258.5, 22736.3, 14346.1),
    "MsPacman": Published(307.3, 6951.6, 1204.1),
    "Pong": Published(-20.7, 14.6, -19.3),
    "PrivateEye": Published(24.9, 69571.3, 97.8),
    "Qbert": Published(163.9, 13455.0, 1152.9),
    "RoadRunner": Published(11.5, 7845.0, 9600.0),
    "Seaquest": Published(68.4, 42054.7, 354.1),
    "UpNDown": Published(533.4, 11693.2, 2877.4),
}
TUNED_ON = "Boxing", "Breakout", "MsPacman", "Pong", "Qbert", "Seaquest"

PONG = "PongNoFrameskip-v4"
BLIND = os.path.relpath(ROOT / ".ci" / "blind.py") + ":blind_cartpole"
TEXTBOOK = (
    "--copies 1 --batch-size 64 --update-every 4 --n-step 1 --no-dueling --lr 1e-3 --lr-decay 0"
)
# The work of the peer's DQN: its network, input, batch and ratio, and none of our extensions.
SAME_WORK = (
    "--encoder nature --hidden 512 --resize 84 --batch-size 32 --update-every 4 --no-double "
    "--no-dueling --n-step 1 --target-every 1000 --lr 1e-4 --gap 0 --weight-decay 0 --bins 0 "
    "--shift 0 --no-prioritized"
)
# What the first release did by default.
FIRST_WORK = (
    "--encoder light --crop 26,16,0,0 --no-double --bins 0 --shift 0 --no-prioritized --tau 0.04"
)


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
    return call(MODULE, *words)


def metrics(run: str) -> list[dict[str, str]]:
    return list(csv.DictReader(Path(run, "metrics.csv").read_text().splitlines()))


def child(job: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    """Call one of this file's functions in a new process: its time and its result."""
    seconds, out = call(__file__, "--child", json.dumps([job.__name__, *arguments]))
    return seconds, json.loads(out.splitlines()[-1])


def scored(
    run: str, seconds: float, seed: int, game: str, episodes: int = 0, policy: str = ""
) -> Result:
    """Of the run's best policy, unless `policy` names another of its files."""
    flags = f"--json --seed {seed}" + f" --episodes {episodes}" * bool(episodes)
    score = json.loads(rlgames("eval", Path(run, policy), "--env", game, *flags.split())[1])["mean"]
    return Result(seconds, int(metrics(run)[-1]["step"]), score)


def ours(algo: str, game: str, seed: int, *flags: Any, episodes: int = 0) -> Result:
    with tempfile.TemporaryDirectory() as run:
        words = "--algo", algo, "--env", game, "--seed", seed, "--out", run, *flags
        return scored(run, rlgames("train", *words)[0], seed, game, episodes)


def train_peer(algo: str, seed: int) -> tuple[int, float]:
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
    return model.num_timesteps, judge.best_mean_reward


def peer(algo: str, seed: int) -> Result:
    """Its score is that of its own best evaluation, with no second test."""
    seconds, out = child(train_peer, algo, seed)
    return Result(seconds, *out)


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


def train_peer_ppo(game: str, seed: int) -> tuple[int, float]:
    """Until 20 episodes reach the goal. They are played side by side, just after an update."""
    import stable_baselines3 as sb3
    from stable_baselines3.common.callbacks import EvalCallback, StopTrainingOnRewardThreshold
    from stable_baselines3.common.env_util import make_vec_env

    goal, copies, budget, look_every, settings, _ = TRIALS[game]
    # By default its games are ready to draw, and such a LunarLander is slowed by its exhaust.
    make = functools.partial(make_vec_env, game, env_kwargs={"render_mode": None})
    model = sb3.PPO("MlpPolicy", make(copies), seed=seed, **settings)
    games, stop = make(20, seed=seed + 1000), StopTrainingOnRewardThreshold(goal)
    judge = EvalCallback(games, stop, n_eval_episodes=20, eval_freq=look_every // copies, verbose=0)
    model.learn(budget, callback=judge)
    return model.num_timesteps, judge.best_mean_reward


def ppo_race(game: str, first: int) -> float:
    goal = TRIALS[game].goal
    mine: list[Result] = []
    theirs: list[Result] = []
    for seed in range(first, first + 5):
        mine.append(ours("ppo", game, seed, "--stop-at", goal))
        print(f"seed {seed}: {mine[-1]}", flush=True)
        if len(theirs) < TRIALS[game].peer_seeds:
            seconds, out = child(train_peer_ppo, game, seed)
            theirs.append(Result(seconds, *out))
            print(f"  the peer: {theirs[-1]}", flush=True)
    ratio = 1 / report(f"ppo on {game}", mine, goal) * report("Stable-Baselines3", theirs, goal)
    print(f"The peer takes {ratio:.1f} times as long.", flush=True)
    return ratio


def ppo(first: int) -> None:
    print(f"Geometric mean: {geometric_mean(ppo_race(game, first) for game in TRIALS):.1f}")


def solve(algo: str, game: str, goal: float, seeds: range, *flags: Any, episodes: int = 0) -> None:
    label = " ".join(map(str, (algo, *flags, "on", game)))
    report(label, [ours(algo, game, seed, *flags, episodes=episodes) for seed in seeds], goal)


def games(first: int) -> None:
    solve("dqn", "Acrobot-v1", -100, range(first, first + 5))
    solve("dqn", "MountainCar-v0", -110, range(first, first + 5))


def lander(first: int) -> None:
    solve("dqn", "LunarLander-v3", 200, range(first, first + 5))


def hopper(first: int) -> None:
    solve("ppo", "Hopper-v5", 2000, range(first, first + 3), "--stop-at", 2000)


def mujoco(first: int) -> None:
    for game in ("InvertedDoublePendulum", "Reacher", "HalfCheetah", "Walker2d"):
        print(game, ours("ppo", f"{game}-v5", first, "--steps", 150_000, episodes=20), flush=True)


def symbols(first: int) -> None:
    solve("dqn", "Taxi-v4", 7, range(first, first + 3), "--stop-at", 7)
    lake = "--env-arg", "map_name=8x8", "--env-arg", "is_slippery=False"
    solve("dqn", "FrozenLake-v1", 1, range(first, first + 5), *lake)
    solve("dqn", "FrozenLake-v1", 0.7, range(first, first + 5), episodes=2000)


def speed(first: dict[str, str], last: dict[str, str]) -> float:
    steps, seconds = (float(last[name]) - float(first[name]) for name in ("step", "seconds"))
    return steps / seconds


def a3c_speed(actors: int, seed: int) -> float:
    """Decisions a second, evaluation and saving included, from the workers' first report on."""
    with tempfile.TemporaryDirectory() as run:
        flags = f"--algo a3c --actors {actors} --seed {seed} --stop-at inf --minutes 0.75"
        rlgames("train", *flags.split(), "--out", run)
        return speed(metrics(run)[0], metrics(run)[-1])


def actors(first: int) -> None:
    one, two = zip(*((a3c_speed(1, seed), a3c_speed(2, seed)) for seed in range(first, first + 3)))
    print("a3c decisions/s with 1 worker:", *map(round, one), "and with 2:", *map(round, two))
    print(f"Two workers are {median(two) / median(one):.2f} times as fast.", flush=True)


def rbi(first: int) -> None:
    for flags in ((), ("--greedy", 1)):
        solve("rbi", "CartPole-v1", 475, range(first, first + 5), *flags)


def blind(first: int) -> None:
    solve("rbi", BLIND, 400, range(first, first + 3), "--lstm", "--minutes", 9)


def rbi_actors(first: int) -> None:
    """After the warm-up, with saving but with no evaluation."""
    for game, count in itertools.product(("CartPole-v1", PONG), (1, 2, 4)):
        with tempfile.TemporaryDirectory() as run:
            flags = f"--algo rbi --env {game} --actors {count} --seed {first} --eval-every 1e9"
            rlgames("train", *flags.split(), "--minutes", 0.5, "--out", run)
            rows = [row for row in metrics(run) if row["loss"] and not row["eval_score"]]
            ratio = json.loads(Path(run, "config.json").read_text())["update_every"]
        rate = speed(rows[0], rows[-1])
        print(
            f"rbi on {game}, {count} actors: {rate:.0f} decisions/s, {rate / ratio:.0f} updates/s"
        )


def train_timing_saves(*words: str) -> float:
    """The `train` command. Returns the seconds that it spent on checkpoints."""
    import rlgames

    spent, save = [], rlgames.Checkpoints.save

    def timed(run: rlgames.Checkpoints) -> None:
        began = time.perf_counter()
        save(run)
        spent.append(time.perf_counter() - began)

    with mock.patch.object(rlgames.Checkpoints, "save", timed):
        if code := rlgames.main(["train", *words]):
            sys.exit(code)
    return sum(spent)


def kept(name: str) -> str:
    """A new folder in runs/, for a run whose curves and recording are worth a look."""
    (ROOT / "runs").mkdir(exist_ok=True)
    return tempfile.mkdtemp(prefix=f"{name}-", dir=ROOT / "runs")


@functools.cache
def slowness() -> float:
    """Our budgets are for a machine on which the peer makes 60 decisions a second on Pong."""
    rate = child(peer_pong_speed, 0, 25)[1][0]
    print(f"Stable-Baselines3 makes {rate:.0f} decisions/s here.", flush=True)
    return 60 / rate


def atari(game: str, goal: float, budget: float, seeds: range) -> None:
    results, minutes = [], round(budget * slowness(), 1)
    for seed in seeds:
        run = kept(f"{Path(game).name}-{seed}")
        flags = f"--algo dqn --env {game} --seed {seed} --stop-at {goal} --minutes {minutes}"
        seconds, saving = child(train_timing_saves, *flags.split(), "--out", run)
        results.append(scored(run, seconds, seed, game))
        print(f"{run}: {results[-1]}, {saving / seconds:.1%} of it saving", flush=True)
    report(f"dqn on {game}", results, goal)


def play_100k(game: str, seed: int, run: Path) -> Result:
    """Train, or carry on a run that was stopped, and score its final policy. Once is enough."""
    done = run / "result.json"
    if not done.exists():
        before = 0.0
        env = f"{game}NoFrameskip-v4"
        how = f"--algo dqn --env {env} --seed {seed} --steps 100000 --out".split()
        if (run / "config.json").exists():
            rows = metrics(str(run)) if (run / "metrics.csv").exists() else []
            before = float(rows[-1]["seconds"]) if rows else 0
            how = ["--resume"]
        seconds = before + rlgames("train", *how, run)[0]
        done.write_text(json.dumps(scored(str(run), seconds, seed, env, policy="last.pt")))
    return Result(*json.loads(done.read_text()))


def atari_100k(seed: int, names: Iterable[str] = ATARI_100K) -> None:
    """A game at a time. Run it again to carry on, or delete runs/atari-100k to start anew."""
    slowness()
    print("| game | score | data-efficient Rainbow | normalised | Rainbow's | minutes |")
    print("|---" * 6 + "|")
    rows = []
    for game in names:
        paper = ATARI_100K[game]
        result = play_100k(game, seed, ROOT / "runs" / "atari-100k" / game / f"seed-{seed}")
        rows.append((*map(paper.normalised, (result.score, paper.rainbow)), result.seconds / 60))
        scores = f"{game} | {result.score:,.1f} | {paper.rainbow:,.1f}"
        print("| {} | {:.3f} | {:.3f} | {:.1f} |".format(scores, *rows[-1]), flush=True)
    for average in (median, mean):
        averages = map(average, zip(*rows))
        print("| {} | | | {:.3f} | {:.3f} | {:.1f} |".format(average.__name__, *averages))


def rbi_pong(first: int) -> None:
    for seed in range(first, first + 3):
        run = kept("pong-rbi")
        flags = f"--algo rbi --env {PONG} --seed {seed} --stop-at 18 --steps 140000"
        print(run, scored(run, rlgames("train", *flags.split(), "--out", run)[0], seed, PONG))


def ppo_pong(first: int) -> None:
    print(ours("ppo", PONG, first, "--stop-at", 18, "--steps", 400_000), flush=True)


def plain_pong(first: int) -> None:
    """Double DQN without the three switches that were chosen for Atari as a whole."""
    flags = "--bins 0 --shift 0 --no-prioritized --steps 110000 --eval-every 1e9"
    solve("dqn", PONG, 18, range(first, first + 3), *flags.split())


def random_distances(run: str, seed: int) -> list[float]:
    import rlgames

    game = rlgames.game_of(rlgames.read_config(Path(run)), None)()
    game.action_space.seed(seed)
    plays = (rlgames.play(game, lambda _: game.action_space.sample(), seed + i) for i in range(20))
    return [sum(reward for _, reward in episode) for episode in plays]


def mario(algo: str, level: str, seed: int, flags: str) -> str:
    run = kept(f"mario-{level}-{algo}")
    flags += f" --algo {algo} --env SuperMarioBros-{level}-v0 --seed {seed}"
    seconds, _ = rlgames("train", *flags.split(), "--out", run)
    print(f"{run}: {metrics(run)[-1]['step']} decisions in {seconds / 60:.1f} minutes.")
    print(rlgames("eval", run)[1], end="", flush=True)
    chance = child(random_distances, run, seed)[1]
    print(f"Random play: {mean(chance):.0f} ± {stdev(chance):.0f}.", flush=True)
    return run


def first_level(first: int) -> None:
    run = mario("dqn", "1-1", first, f"--minutes {20 * slowness():.1f}")
    shutil.copy(Path(run, "best.gif"), ROOT / ".github/mario.gif")


def other_levels(first: int) -> None:
    for level in ("2-1", "3-2", "4-1"):
        mario("dqn", level, first, "--steps 20000")


def mario_a3c(first: int) -> None:
    mario("a3c", "1-1", first, "--minutes 16 --actions full --shaping progress --eval-every 10000")


def desktop(algo: str, name: str, seed: int, flags: str) -> str:
    """Train on one of the profiles beside this file, and play 50 fresh episodes."""
    run, game = kept(f"{name}-{algo}-{seed}"), ("--env", ROOT / ".ci" / f"{name}.toml")
    seconds, _ = rlgames(
        "train", "--algo", algo, *game, "--seed", seed, "--out", run, *flags.split()
    )
    result = json.loads(rlgames("eval", run, *game, "--episodes", 50, "--json")[1])
    print(
        f"{run}: {result['mean']:.2f} ± {result['std']:.2f} after {seconds / 60:.1f} minutes and "
        f"{metrics(run)[-1]['step']} decisions; {result['late']:.1%} of the test's steps were late",
        flush=True,
    )
    return run


def catch(first: int) -> None:
    for seed in range(first, first + 2):
        for algo in ("dqn", "reinforce"):
            desktop(algo, "catch", seed, "--stop-at 9.3 --minutes 9")


def random_scores(profile: str, seed: int, episodes: int) -> list[float]:
    """Of random play on eight launched copies."""
    import rlgames

    def scores(copy: int) -> list[float]:
        with contextlib.closing(rlgames.make_env(profile)) as game:
            game.action_space.seed(8 * seed + copy)
            policy = lambda _: game.action_space.sample()  # noqa: E731
            return [rlgames.run_episode(game, policy) for _ in range(episodes // 8)]

    with ThreadPoolExecutor(8) as pool:
        return list(itertools.chain(*pool.map(scores, range(8))))


def debian(name: str, first: int) -> None:
    """It needs the Debian package of that name."""
    desktop("dqn", name, first, "--minutes 12 --update-every 4")
    chance = child(random_scores, str(ROOT / ".ci" / f"{name}.toml"), first, 48)[1]
    print(f"Random play: {mean(chance):.1f} ± {stdev(chance):.1f}.", flush=True)


def xjump(first: int) -> None:
    flags = "--minutes 59 --grey --update-every 4 --gamma 0.98 --n-step 3 --lr 0.001"
    flags += " --weight-decay 0.1 --bins 51 --value-limit 50 --prioritized --alpha 0.5 --beta 0.5"
    run = desktop("dqn", "xjump", first, flags)
    rlgames("watch", run, "--env", ROOT / ".ci/xjump.toml", "--record", ROOT / ".github/xjump.webp")


def peer_pong_speed(seed: int, seconds: float) -> tuple[float, str]:
    """Stable-Baselines3's decisions a second after its warm-up, and its device."""
    import ale_py  # noqa: F401 (it registers the games)
    import stable_baselines3 as sb3
    from stable_baselines3.common.env_util import make_atari_env
    from stable_baselines3.common.vec_env import VecFrameStack

    game = VecFrameStack(make_atari_env(PONG, seed=seed), 4)
    settings: Any = {"exploration_initial_eps": 0.01, "exploration_final_eps": 0.01, "seed": seed}
    settings |= {"buffer_size": 100_000, "learning_starts": 200, "target_update_interval": 1000}
    model = sb3.DQN("CnnPolicy", game, batch_size=32, train_freq=4, **settings).learn(400)
    began = time.perf_counter()
    model.learn(10**9, lambda *_: time.perf_counter() < began + seconds, reset_num_timesteps=False)
    return (model.num_timesteps - 400) / (time.perf_counter() - began), str(model.device)


def our_pong_speed(seed: int, seconds: float, work: str, module: Path = MODULE) -> float:
    """Decisions a second after the warm-up, with saving but, like the peer, with no evaluation."""
    with tempfile.TemporaryDirectory() as run:
        flags = f"--algo dqn --env {PONG} --seed {seed} --warmup 200 --epsilon 0.01"
        flags += f" --eval-every 1e9 --minutes {seconds / 60}"
        call(module, "train", *flags.split(), *work.split(), "--out", run)
        rows = [row for row in metrics(run) if row["loss"] and not row["eval_score"]]
    return speed(rows[0], rows[-1])


def first_release(first: int) -> None:
    """With its settings, taking turns with it. This needs the history of a clone."""
    with tempfile.TemporaryDirectory() as folder:
        old = Path(folder, "rlgames.py")
        old.write_bytes(subprocess.check_output(["git", "show", "dc83fec:rlgames.py"], cwd=ROOT))
        for seed in range(first, first + 3):
            now, then = our_pong_speed(seed, 25, FIRST_WORK), our_pong_speed(seed, 25, "", old)
            print(f"{now:.0f} decisions/s against {then:.0f}: {now / then:.2f} times", flush=True)


def same_work(first: int) -> None:
    seeds = range(first, first + 3)
    pairs = [(our_pong_speed(s, 35, SAME_WORK), child(peer_pong_speed, s, 25)[1]) for s in seeds]
    mine, theirs = [pair[0] for pair in pairs], [pair[1][0] for pair in pairs]
    print(f"Nature network on {pairs[0][1][1]}, decisions/s:", *map(round, mine))
    print("Stable-Baselines3:", *map(round, theirs))
    print(f"We are {median(mine) / median(theirs):.2f} times as fast.", flush=True)


def replay_costs(rows: int) -> str:
    """Fill a prioritized replay of 84×84 frames on the host, then sample and save it."""
    import gymnasium as gym
    import numpy as np
    import psutil
    import torch

    import rlgames

    space, cpu = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8), torch.device("cpu")
    obs, nothing = np.array([space.sample() for _ in range(50)]), np.zeros(50, bool)
    step, actions = rlgames.Step(np.ones(50), obs, nothing, nothing, obs, []), torch.zeros(50)
    memory = psutil.Process().memory_info
    empty = memory().rss
    replay = rlgames.PrioritizedFrameReplay(rows, space, 4, config=rlgames.PriorityConfig())
    newest = replay.begin(obs)
    while replay.written < rows:
        newest = replay.add(newest, actions, step, 0.99)
    full, times = memory().rss, []
    for _ in range(1000):
        began = time.perf_counter()
        replay.learned(replay.sample(32, 3, cpu).rows, torch.rand(32))
        times.append(time.perf_counter() - began)
    with tempfile.TemporaryDirectory(dir=ROOT) as folder, ThreadPoolExecutor() as pool:
        began = time.perf_counter()
        peak = before = memory().rss
        job = pool.submit(rlgames.write_checkpoint, Path(folder, "r"), replay.state_dict())
        while wait([job], 0.01).not_done:
            peak = max(peak, memory().rss)
        job.result()
        saving = time.perf_counter() - began
    return (
        f"{rows:,} rows: {(full - empty) / rows:,.0f} bytes each; a batch of 32 with its new "
        f"priorities {1e3 * median(times):.2f} ms; a save {saving:.1f} s and "
        f"{(peak - before) / 1e6:.0f} MB more"
    )


def memory(_: int) -> None:
    for rows in (100_000, 1_000_000):
        print(child(replay_costs, rows)[1], flush=True)


def experiments(_: int) -> None:
    """The commands under Experiments in RESULTS.md, just as they stand there."""
    text = (ROOT / ".github" / "RESULTS.md").read_text("utf-8").partition("## Experiments")[2]
    with contextlib.chdir(ROOT), tempfile.TemporaryDirectory() as folder:
        for line in re.findall(r"(?m)^rlgames (.*)", text.replace("\\\n", "")):
            words = [word.replace("runs/", f"{folder}/") for word in shlex.split(line)]
            print(line, rlgames(*words)[1], sep="\n", flush=True)


# The lessons' "Try" lines that are commands: what the runs share, and the control and the change.
TRIES = {
    "--algo reinforce --steps 30000 --stop-at inf": ["", "--copies 1"],
    "--algo reinforce --steps 60000 --stop-at inf": ["", "--entropy 2"],
    "--algo dqn --env Taxi-v4 --stop-at 7": ["", "--no-masks"],
    "--algo dqn --steps 100000": ["", f"{TEXTBOOK} --no-double --target-every 100"],
    "--algo ppo --env Pendulum-v1 --steps 30000": ["", "--entropy 1"],
    "--algo ppo --steps 30000 --stop-at inf": ["", "--clip 1000"],
    "--algo a3c --steps 100000 --stop-at inf": ["", "--value-weight 0", "--actors 1"],
}


def tries(first: int) -> None:
    for shared, variants in TRIES.items():
        for flags, seed in itertools.product(variants, range(first, first + 3)):
            with tempfile.TemporaryDirectory() as run:
                rlgames("train", *f"{shared} {flags} --seed {seed}".split(), "--out", run)
                row = metrics(run)[-1]
            told = ", ".join(
                f"{k} {float(row[k]):g}" for k in ("step", "seconds", "score", "eval_score")
            )
            print(f"{shared} {flags} --seed {seed}: {told}", flush=True)


# Scripts: what to extract, its flags, and texts that a student replaces, each with the new one.
SHIFT = (
    "gym.make(game)",
    "gym.wrappers.TransformObservation(gym.make(game), lambda x: x + 100, None)",
)
SCRIPTS = {
    "table": ("qlearning", "", ()),
    "table-greedy": ("qlearning", "", ("first_epsilon: float = 1.0", "first_epsilon: float = 0.0")),
    "plain-dqn": ("dqn --plain", "", ()),
    "plain-dqn-frozen": ("dqn --plain", "", ("target_every: int = 50", "target_every: int = 5000")),
    "plain-reinforce": ("reinforce --plain", "", ()),
    "no-horizon": ("reinforce --plain", "", ("gamma: float = 0.99", "gamma: float = 0.0")),
    "full-dqn": ("dqn", "", ()),
    "full-reinforce": ("reinforce", "", ()),
    "scaled": ("dqn", "", SHIFT),
    "unscaled": (
        "dqn",
        "",
        (*SHIFT, "inputs = (obs - self.centre).div_(self.spread)", "return obs"),
    ),
}


def script(name: str, first: int) -> None:
    """Two seeds run at once: five of a script as it is, or three of an edited one."""
    words, flags, edit = SCRIPTS[name]
    window, goal = (2000, 0.7) if words == "qlearning" else (20, 400)

    def run(seed: int) -> str:
        seconds, out = call(
            path, seed, *flags.split(), "--out", folder := path.with_name(str(seed))
        )
        scores = [float(row["score"]) for row in csv.DictReader(out.splitlines())]
        means = [sum(scores[i - window : i]) / window for i in range(window, len(scores) + 1)]
        steps = [
            row["step"] for row, x in zip(metrics(str(folder))[window - 1 :], means) if x >= goal
        ]
        reached = f"{goal} at step {steps[0]}" if steps else f"never {goal}"
        return f"{name}, seed {seed}: ends at {means[-1]:.3g}; {reached}; {seconds:.0f} s"

    with tempfile.TemporaryDirectory() as place, ThreadPoolExecutor(2) as pool:
        path = Path(place, "script.py")
        rlgames("extract", *words.split(), "--out", path)
        for old, new in zip(edit[::2], edit[1::2]):
            path.write_text(path.read_text("utf-8").replace(old, new), "utf-8")
        print(*pool.map(run, range(first, first + (3 if edit else 5))), sep="\n", flush=True)


def pictures(first: int) -> None:
    with tempfile.TemporaryDirectory() as run:
        rlgames("train", "--algo", "dqn", "--seed", first, "--out", run)
        for name in ("curves.png", "best.gif"):
            shutil.copy(Path(run, name), ROOT / ".github")


PARTS: dict[str, Callable[[int], object]] = {
    "dqn": lambda first: race("dqn", "dqn", range(first, first + 10)),
    "games": games,
    "lander": lander,
    "symbols": symbols,
    "reinforce": lambda first: solve("reinforce", "CartPole-v1", 475, range(first, first + 5)),
    "ppo": ppo,
    "hopper": hopper,
    "mujoco": mujoco,
    "ppo-pong": ppo_pong,
    "a3c": lambda first: race("a3c", "a2c", range(first, first + 5)),
    "a3c-acrobot": lambda first: solve("a3c", "Acrobot-v1", -100, range(first, first + 5)),
    "actors": actors,
    "rbi": rbi,
    "blind": blind,
    "rbi-actors": rbi_actors,
    "rbi-pong": rbi_pong,
    "atari-100k": atari_100k,
    "atari-tuning": functools.partial(atari_100k, names=TUNED_ON),
    "pong": lambda first: atari(PONG, 18, 12, range(first, first + 5)),
    "plain-pong": plain_pong,
    "sticky-pong": lambda first: atari("ALE/Pong-v5", 18, 12, range(first, first + 1)),
    "breakout": lambda first: atari("BreakoutNoFrameskip-v4", 60, 30, range(first, first + 1)),
    "mario": first_level,
    "mario-a3c": mario_a3c,
    "levels": other_levels,
    "catch": catch,
    "xjump": xjump,
    "reinforce-xjump": lambda first: desktop("reinforce", "xjump", first, "--minutes 20"),
    "pacman": functools.partial(debian, "pacman"),
    "madbomber": functools.partial(debian, "madbomber"),
    "xgalaga": functools.partial(debian, "xgalaga"),
    "same-work": same_work,
    "first-release": first_release,
    "memory": memory,
    "experiments": experiments,
    **{name: functools.partial(script, name) for name in SCRIPTS},
    "tries": tries,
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
    for part in options.parts or PARTS:
        PARTS[part](options.first_seed)


if __name__ == "__main__":
    main()
