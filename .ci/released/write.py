"""Writes the tiny runs in this folder, which every later release must open and resume whole.

    git show COMMIT:rlgames.py > /some/folder/rlgames.py
    PYTHONPATH=/some/folder python .ci/released/write.py COMMIT

Beside each run, played.npz holds an episode of its policy as that release played it. The runs are
a record of format 1, so they are never written again: a new format adds runs of its own.
"""

import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

import rlgames

TINY = {"hidden": 8, "copies": 2, "steps": 200}
REPLAY = TINY | {"warmup": 40, "batch_size": 8, "replay_size": 120}  # so the ring has come round
ATARI = {"env": "ALE/Breakout-v5", "resize": 12, "stack": 2, "episode_cap": 60}
PPO = TINY | {"algo": "ppo", "rollout": 20}
RUNS: dict[str, dict[str, dict[str, Any]]] = {}
RUNS["dc83fec"] = {
    "reinforce": TINY | {"algo": "reinforce", "batch_episodes": 2},
    "a3c": TINY | {"algo": "a3c", "actors": 1},
    "a3c-lstm": TINY | {"algo": "a3c", "actors": 1, "lstm": True},
    "dqn": REPLAY | {"algo": "dqn", "snapshot_every": 150, "episode_cap": 1000},
    "dqn-symbols": REPLAY | {"algo": "dqn", "env": "FrozenLake-v1"},
    "dqn-pictures-priorities": REPLAY | ATARI | {"algo": "dqn", "prioritized": True},
    "dqn-mario": REPLAY | ATARI | {"algo": "dqn", "env": "SuperMarioBros-1-1-v0", "resize": 6},
    "dqn-desktop": REPLAY | {"algo": "dqn", "env": "xjump.toml", "resize": 6},
    "rbi": REPLAY | {"algo": "rbi", "actors": 1},
    "rbi-lstm": REPLAY | {"algo": "rbi", "actors": 1, "lstm": True},
    "rbi-lstm-pictures": REPLAY | ATARI | {"algo": "rbi", "actors": 1, "lstm": True},
}
RUNS["dd2eb32"] = {
    "ppo-box-separate": PPO | {"env": "Pendulum-v1"},
    "ppo-mask": PPO | {"env": "games.py:Cards", "stack": 2},
    "dqn-bins": REPLAY | ATARI | {"algo": "dqn", "resize": 8},
    "dqn-mask-unit": REPLAY | {"algo": "dqn", "env": "games.py:Cards"},
    "dqn-picture-numbers": REPLAY | {"algo": "dqn", "env": "games.py:Dealer", "resize": 6},
    "dqn-seeds": REPLAY | {"algo": "dqn", "seeds": [0, 1]},
}


def note_play(run: Path) -> None:
    for spare in (".lock", "curves.png", "best.gif", "best_episode.npz"):  # which nothing reads
        (run / spare).unlink(missing_ok=True)
    policy = rlgames.load(run)
    policy.reset(0)
    played: dict[str, Any] = {"observations": [], "actions": [], "bars": []}

    def decide(obs: np.ndarray) -> Any:
        action = policy(obs)
        played["observations"].append(obs)
        played["actions"].append(action)
        played["bars"].append([bar for bar, _ in policy.bars()])
        return action

    with rlgames.game_of(policy.config, policy.config["env"])() as game:
        steps = itertools.islice(rlgames.play(game, decide, 0), 30)
        played["rewards"] = [reward for _, reward in steps]
    np.savez_compressed(run / "played.npz", **played)


def write_script_folder() -> None:
    rlgames.main(["extract", "dqn", "--plain"])
    subprocess.run([sys.executable, "dqn.py", "--steps", "200", "--out", "script/0"], check=True)
    os.remove("dqn.py")
    os.remove("script/0/model.pt")  # which rlgames never reads


if __name__ == "__main__":
    os.chdir(Path(__file__).parent)
    if sys.argv[1] == "dc83fec":
        shutil.copy("../xjump.toml", "xjump.toml")
    else:
        write_script_folder()
    for name, settings in RUNS[sys.argv[1]].items():
        folder = rlgames.train(out=name, **settings)
        (folder / ".lock").unlink()
        for config in folder.rglob("config.json"):
            note_play(config.parent)
