"""Short runs of the examples that learn."""

import re
import subprocess
import sys

import rollstore as rs
from tests.support import ROOT, run_script, tiny_language_model


def before_and_after(name, *arguments):
    last = run_script(ROOT / "examples" / name, *arguments).stdout.splitlines()[-1]
    return map(float, re.search(r"(\S+) -> (\S+)", last).groups())


def test_behaviour_cloning(tmp_path):
    before, after = before_and_after("behaviour_cloning.py", tmp_path / "store", "--epochs", 3)
    assert after > before + 0.3


def test_offline_q_learning(tmp_path):
    before, after = before_and_after("offline_q_learning.py", tmp_path / "store", "--updates", 1500)
    assert after > 3 * before
    assert len(rs.open(tmp_path / "store").select("priority > 0")) > 1000


def test_hindsight_solves_bit_flipping_where_plain_replay_does_not(tmp_path):
    plain, hindsight = before_and_after("hindsight.py", tmp_path)
    assert plain < 0.1 and hindsight > 0.8


def test_grpo(tmp_path):
    model = tiny_language_model(tmp_path / "model")
    before, after = before_and_after("grpo.py", tmp_path / "store", "--model", model, "--rounds", 25)
    assert after > before + 0.1


def test_dqn_is_killed_carries_on_and_learns(tmp_path):
    arguments = [ROOT / "examples/dqn.py", tmp_path / "store", "--steps", "10000"]
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, text=True) as process:
        assert any(line.startswith("step 4000") for line in process.stdout)
        process.kill()
    first, *others = run_script(*arguments).stdout.splitlines()
    assert int(first.split()[2]) >= 3500
    assert max(int(line.split()[-1]) for line in others) > 100
