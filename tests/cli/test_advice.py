"""What curating says where a user goes wrong, and that doing as it says works."""

import numpy as np
import pytest

import rollstore as rs
from tests.support import cli


@pytest.fixture
def takes(store):
    imu = {"imu/time": rs.Field(axis="imu", clock=True), "imu/accel": rs.Field(axis="imu")}
    with store.writer(fields=imu) as writer:
        for first in (0.0, 10.0):
            fields = {"observation/state": first + np.arange(7), "action": first + np.arange(6), "stuck": np.ones(6)}
            writer.add(fields | {"imu/time": np.arange(12) / 20, "imu/accel": np.arange(12.0)}, fps=10)
    return store


def test_a_label_of_some_steps_is_not_called_constant(takes):
    takes.annotate("slipped", {0: True}, steps=(1, 4))
    takes.annotate("blurred", {1: True}, steps=(0, None))
    takes.annotate("everywhere", {0: True, 1: True}, steps=(0, None))
    assert sorted(takes.select().info(stats=True)["warnings"]) == ["everywhere is constant", "stuck is constant"]


@pytest.mark.parametrize("to", ["lerobot", "minari"])
def test_an_export_says_how_to_complete_a_label(takes, tmp_path, to):
    takes.trim({0: (1, 5)})
    takes.annotate("reward", {0: 1.0}, steps=(2, 3))
    try:
        said = next(note for note in rs.export(takes.select(), tmp_path / "part-v0", to).notes if "'reward'" in note)
    except rs.InputError as error:
        said = str(error)
    takes.annotate("reward", said.partition("annotating it with: ")[2].replace("VALUE", "0"))
    rs.export(takes.select(), tmp_path / "whole-v0", to)
    rs.ingest(tmp_path / "copy", tmp_path / "whole-v0")
    assert [each["reward"].tolist() for each in rs.open(tmp_path / "copy").select()] == [[0, 0, 1, 0], [0] * 6]


def test_a_span_on_an_unknown_axis_names_the_axes(takes):
    takes.rename("imu", "wrist")
    with pytest.raises(rs.InputError, match=r"there is no axis 'wrist'; there are: imu, observation, step$"):
        takes.annotate("hit", {0: True}, steps=(0, 3), axis="wrist")


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ("0:5", "an SQL condition on a step"),
        ("observation/state > 3", "did you mean 'observation/state'. In SQL, a name with a slash needs double quotes"),
        ('"imu/accel" > 3', "'imu/accel' lies on the imu axis"),
    ],
)
def test_a_bad_condition_on_steps_is_explained(takes, steps, message):
    with pytest.raises(rs.QueryError, match=message):
        takes.select(steps=steps)


def test_trim_says_how_to_count_from_the_end_and_when_nothing_changed(takes):
    assert "nothing changed" in cli("trim", takes.path, "--where", "true", "--undo").stdout
    said = cli("trim", takes.path, "--where", "true", "--steps", ":-2", code=1).stderr
    takes.trim(said.partition("--sql '")[2].partition("'")[0].replace("10", "2"))
    assert takes.episode(1)["action"].tolist() == [10, 11, 12, 13]
