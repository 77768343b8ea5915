"""Reproduces .github/RESULTS.md. Needs `pip install ".[bench]"` and a quiet machine.

    python .ci/bench.py            everything
    python .ci/bench.py dqn games  only these parts

A time is the wall time of a whole command, from the start of Python to its exit. A score is the
mean of 100 fresh episodes (20 on an emulator), played afterwards by the policy that was saved.
Both we and the peer use a GPU where there is one and it helps. It all takes many hours.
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
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import geometric_mean, mean, median, stdev
from typing import Any, NamedTuple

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
    look_every: int  # steps between the peer's evaluations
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
# The work of the peer's DQN: its network, input, batch and ratio, and none of our extensions.
SAME_WORK = "--preset classic --no-double --target-every 1000 --replay-size 100000 --lr 1e-4"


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
        f"{median(result.steps for result in results):,.0f} steps"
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
    print("a3c steps/s with 1 worker:", *map(round, one), "and with 2:", *map(round, two))
    print(f"Two workers are {median(two) / median(one):.2f} times as fast.", flush=True)


def rbi(first: int) -> None:
    for flags in ((), ("--greedy", 1)):
        solve("rbi", "CartPole-v1", 475, range(first, first + 5), *flags)


def blind(first: int) -> None:
    solve("rbi", BLIND, 400, range(first, first + 3), "--lstm", "--minutes", 9)


def kept(name: str) -> str:
    """A new folder in runs/, for a run whose curves and recording are worth a look."""
    (ROOT / "runs").mkdir(exist_ok=True)
    return tempfile.mkdtemp(prefix=f"{name}-", dir=ROOT / "runs")


@functools.cache
def slowness() -> float:
    """Our budgets are for a machine on which the peer makes 60 steps a second on Pong."""
    rate = child(peer_pong_speed, 0, 25)[1][0]
    print(f"Stable-Baselines3 makes {rate:.0f} steps/s here.", flush=True)
    return 60 / rate


def atari(game: str, goal: float, budget: float, seeds: range) -> None:
    results = []
    for seed in seeds:
        run = kept(f"{Path(game).name}-{seed}")
        flags = f"--algo dqn --env {game} --seed {seed} --stop-at {goal}"
        seconds, _ = rlgames(
            "train", *flags.split(), "--minutes", budget * slowness(), "--out", run
        )
        results.append(scored(run, seconds, seed, game))
        print(f"{run}: {results[-1]}", flush=True)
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


def ppo_pong(first: int) -> None:
    print(ours("ppo", PONG, first, "--stop-at", 18, "--steps", 400_000), flush=True)


def plain_pong(first: int) -> None:
    """Double DQN without the three switches that were chosen for Atari as a whole."""
    flags = "--bins 0 --shift 0 --no-prioritized --steps 110000 --eval-every 1e9"
    solve("dqn", PONG, 18, range(first, first + 3), *flags.split())


def mario(algo: str, level: str, seed: int, flags: str) -> str:
    run = kept(f"mario-{level}-{algo}")
    flags += f" --algo {algo} --env SuperMarioBros-{level}-v0 --seed {seed}"
    seconds, _ = rlgames("train", *flags.split(), "--out", run)
    print(f"{run}: {metrics(run)[-1]['step']} steps in {seconds / 60:.1f} minutes.")
    print(rlgames("eval", run)[1], end="", flush=True)
    return run


def first_level(first: int) -> None:
    run = mario("dqn", "1-1", first, f"--minutes {20 * slowness():.1f}")
    shutil.copy(Path(run, "best.gif"), ROOT / ".github/mario.gif")


def other_levels(first: int) -> None:
    for level in ("2-1", "3-2", "4-1"):
        mario("dqn", level, first, "--steps 20000")


def desktop(algo: str, name: str, seed: int, flags: str) -> str:
    """Train on one of the profiles beside this file, and play 50 fresh episodes."""
    run, game = kept(f"{name}-{algo}-{seed}"), ("--env", ROOT / ".ci" / f"{name}.toml")
    seconds, _ = rlgames(
        "train", "--algo", algo, *game, "--seed", seed, "--out", run, *flags.split()
    )
    result = json.loads(rlgames("eval", run, *game, "--episodes", 50, "--json")[1])
    late = mean(float(row["late"]) for row in metrics(run) if row["late"])
    print(
        f"{run}: {result['mean']:.2f} ± {result['std']:.2f} after {seconds / 60:.1f} minutes and "
        f"{metrics(run)[-1]['step']} steps, of which {late:.1%} were late",
        flush=True,
    )
    return run


def catch(first: int) -> None:
    desktop("dqn", "catch", first, "--stop-at 9.3 --minutes 9")


def random_scores(profile: str, seed: int, episodes: int) -> list[float]:
    """Of random play on eight launched copies."""
    import rlgames

    def scores(copy: int) -> list[float]:
        with contextlib.closing(rlgames.DesktopGame(profile)) as game:
            game.action_space.seed(8 * seed + copy)
            policy = lambda _: game.action_space.sample()  # noqa: E731
            return [rlgames.run_episode(game, policy) for _ in range(episodes // 8)]

    with ThreadPoolExecutor(8) as pool:
        return list(itertools.chain(*pool.map(scores, range(8))))


def debian(name: str, first: int) -> None:
    """It needs the Debian package of that name."""
    desktop("dqn", name, first, "--minutes 12")
    chance = child(random_scores, str(ROOT / ".ci" / f"{name}.toml"), first, 48)[1]
    print(f"Random play: {mean(chance):.1f} ± {stdev(chance):.1f}.", flush=True)


def xjump(first: int) -> None:
    flags = "--minutes 59 --grey --update-every 4 --gamma 0.98 --n-step 3 --lr 0.001"
    flags += " --weight-decay 0.1 --bins 51 --value-limit 50 --prioritized --alpha 0.5 --beta 0.5"
    run = desktop("dqn", "xjump", first, flags)
    rlgames("watch", run, "--env", ROOT / ".ci/xjump.toml", "--record", ROOT / ".github/xjump.webp")


def peer_pong_speed(seed: int, seconds: float) -> tuple[float, str]:
    """Stable-Baselines3's steps a second after its warm-up, and its device."""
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


def our_pong_speed(seed: int, seconds: float, work: str) -> float:
    """Decisions a second after the warm-up, with saving but, like the peer, with no evaluation."""
    with tempfile.TemporaryDirectory() as run:
        flags = f"--algo dqn --env {PONG} --seed {seed} --warmup 200 --epsilon 0.01"
        flags += f" --eval-every 1e9 --minutes {seconds / 60}"
        rlgames("train", *flags.split(), *work.split(), "--out", run)
        rows = [row for row in metrics(run) if row["loss"] and not row["eval_score"]]
    return speed(rows[0], rows[-1])


def same_work(first: int) -> None:
    seeds = range(first, first + 3)
    pairs = [(our_pong_speed(s, 35, SAME_WORK), child(peer_pong_speed, s, 25)[1]) for s in seeds]
    mine, theirs = [pair[0] for pair in pairs], [pair[1][0] for pair in pairs]
    print(f"Nature network on {pairs[0][1][1]}, steps/s:", *map(round, mine))
    print("Stable-Baselines3:", *map(round, theirs))
    print(f"We are {median(mine) / median(theirs):.2f} times as fast.", flush=True)


def experiments(_: int) -> None:
    """The commands under Experiments in RESULTS.md, just as they stand there."""
    text = (ROOT / ".github" / "RESULTS.md").read_text("utf-8").partition("## Experiments")[2]
    with contextlib.chdir(ROOT), tempfile.TemporaryDirectory() as folder:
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
            with tempfile.TemporaryDirectory() as run:
                rlgames("train", *f"{shared} {flags} --seed {seed}".split(), "--out", run)
                row = metrics(run)[-1]
            told = ", ".join(
                f"{k} {float(row[k]):g}" for k in ("step", "seconds", "score", "eval_score")
            )
            print(f"{shared} {flags} --seed {seed}: {told}", flush=True)


class Lesson(NamedTuple):
    """A script, its flags, and what to read from its runs."""

    words: str  # of `extract`
    flags: str
    goal: float
    seeds: int = 5
    window: int = 20  # episodes in a mean


LAKE = "--env FrozenLake8x8-v1 --steps 12000"
SCRIPTS = {
    "table": Lesson("qlearning", "", 0.7, window=2000),
    "table-greedy": Lesson("qlearning", "--first-epsilon 0", 0.7, 3, window=2000),
    "dqn-script": Lesson("dqn --plain", "", 400),
    "pole": Lesson("dqn --plain", "--steps 14000", 400, 2),
    "pole-double": Lesson("dqn --plain", "--steps 14000 --double", 400, 2),
    "lake": Lesson("dqn --plain", LAKE, 0.5),
    "lake-double": Lesson("dqn --plain", f"{LAKE} --double", 0.5),
    "lake-prioritized": Lesson("dqn", f"{LAKE} --double --prioritized", 0.5),
    "ms-pacman": Lesson("dqn", "--env ALE/MsPacman-v5 --steps 28000", 500, 1),
    "reinforce-script": Lesson("reinforce --plain", "", 400),
    "no-horizon": Lesson("reinforce --plain", "--gamma 0", 400, 3),
    "a3c-script": Lesson("a3c --plain", "", 400),
    "a3c-entropy": Lesson("a3c --plain", "--entropy-weight 10", 400, 3),
    "a3c-acrobot": Lesson("a3c --plain", "--env Acrobot-v1", -100, 1),
    "ppo-script": Lesson("ppo --plain", "", 400),
    "ppo-pendulum": Lesson("ppo --plain", "--env Pendulum-v1", -250),
    "ppo-unclipped": Lesson("ppo --plain", "--env Pendulum-v1 --clip 1000", -250, 3),
    "ppo-acrobot": Lesson("ppo --plain", "--env Acrobot-v1", -100, 3),
    "ppo-inverted": Lesson("ppo --plain", "--env InvertedPendulum-v5", 950, 1),
}


def script(name: str, first: int) -> None:
    """Extract a script, and run its seeds one after another."""
    lesson = SCRIPTS[name]
    with tempfile.TemporaryDirectory() as place:
        path = Path(place, "script.py")
        rlgames("extract", *lesson.words.split(), "--out", path)
        for seed in range(first, first + lesson.seeds):
            folder = Path(place, str(seed))
            seconds, out = call(path, "--seed", seed, *lesson.flags.split(), "--out", folder)
            scores = [float(row["score"]) for row in csv.DictReader(out.splitlines())]
            window = lesson.window
            means = [sum(scores[i - window : i]) / window for i in range(window, len(scores) + 1)]
            rows = metrics(str(folder))
            steps = [row["step"] for row, x in zip(rows[window - 1 :], means) if x >= lesson.goal]
            reached = f"{lesson.goal} at step {steps[0]}" if steps else f"never {lesson.goal}"
            line = f"{name}, seed {seed}: ends at {means[-1]:.3g}; {reached}; {seconds:.0f} s"
            for column in ("predicted_return", "real_return"):  # only DQN has these
                if column in rows[0]:
                    line += f"; {column} ends at {float(rows[-1][column]):.3g}"
            print(line, flush=True)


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
    "atari-100k": atari_100k,
    "atari-tuning": functools.partial(atari_100k, names=TUNED_ON),
    "pong": lambda first: atari(PONG, 18, 12, range(first, first + 5)),
    "plain-pong": plain_pong,
    "breakout": lambda first: atari("BreakoutNoFrameskip-v4", 60, 30, range(first, first + 1)),
    "mario": first_level,
    "levels": other_levels,
    "catch": catch,
    "xjump": xjump,
    "pacman": functools.partial(debian, "pacman"),
    "madbomber": functools.partial(debian, "madbomber"),
    "same-work": same_work,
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
