"""Statistics and descriptions of ragged, missing and deep entries, and of several clocks."""

import numpy as np
import pytest

import rollstore as rs
from rollstore.analysis import stats
from tests import streams
from tests.support import cli


@pytest.fixture(scope="module")
def robot(tmp_path_factory):
    return streams.write(rs.open(tmp_path_factory.mktemp("robot") / "store", create=True))


@pytest.mark.parametrize("block", [stats.BLOCK_VALUES, 64])
@pytest.mark.parametrize(
    "name, shape",
    [
        ("force", ()),
        ("imu/accel", (3,)),
        ("observation/points", (3,)),
        ("cloud", (2,)),
        ("observation/wrist", (3,)),
        ("observation/depth", (1,)),
        ("heat", (1,)),
    ],
)
def test_statistics_cover_the_values_that_exist(robot, monkeypatch, name, shape, block):
    monkeypatch.setattr(stats, "BLOCK_VALUES", block)
    entries = [entry for episode in streams.EPISODES if name in episode for entry in streams.existing(episode[name])]
    values = np.concatenate([np.reshape(entry, (-1, *shape)) for entry in entries]).astype(np.float64)
    found = robot.select().stats(name)
    assert np.shape(found.mean) == shape and np.all(found.count == len(values))
    for figure in ("mean", "std", "min", "max"):
        np.testing.assert_allclose(getattr(found, figure), getattr(values, figure)(0))
    np.testing.assert_allclose(found.quantile([0, 0.3, 1]), np.quantile(values, [0, 0.3, 1], 0))


def test_points_of_a_fixed_number_have_a_figure_for_each_coordinate(store):
    points = streams.numbers(np.float32, 4, 50, 3)
    fields = {"rows": points, "columns": points.transpose(0, 2, 1), "vector": points[:, 0]}
    with store.writer(dict.fromkeys(fields, rs.Field(codec="lossless"))) as writer:
        writer.add(fields)
    for name, values in (("rows", points), ("columns", points), ("vector", points[:, 0])):
        np.testing.assert_allclose(store.select().stats(name).quantile(0.5), np.median(values.reshape(-1, 3), 0))


def test_a_field_of_which_all_is_missing_has_no_statistics(robot):
    with pytest.raises(rs.InputError, match="no selected episode has a value of field 'force'"):
        robot.select("id = 3").stats("force")
    assert "force" not in {row["field"] for row in robot.select("id = 3").info(stats=True)["stats"]}


def test_info_tells_of_ragged_missing_and_clocks(robot):
    found = robot.info()
    fields = {field["name"]: field for field in found["fields"]}
    assert (found["format_version"], found["interrupted"]) == (2, 0) and fields.keys() == streams.EPISODES[0].keys()
    assert {name for name in fields if fields[name]["ragged"]} == {"observation/points", "cloud", "words"}
    assert {name for name in fields if fields[name]["clock"]} == {"time", "imu/time"}
    whole = {"time", "imu/time", "action", "observation/state"}
    assert {name: field["missing"] for name, field in fields.items()} == {
        name: 4 * (name not in whole) for name in fields
    }
    assert [fields[name]["rate"] for name in ("action", "imu/accel")] == [10, 40]
    assert (fields["force"]["entries"], fields["force"]["bytes"]) == (10, 6 * 4 + 7 * 16)
    lines = [" ".join(line.split()) for line in cli("info", robot.path).stdout.splitlines()]
    assert any(line.startswith("imu/time imu at 40 Hz (clock) float64 3 0 ") for line in lines)
    assert any(line.startswith("cloud step at 10 Hz int16 ragged nx2 lossless 3 4 ") for line in lines)


def test_missing_frames_are_not_frozen_and_frozen_depth_is(store):
    depth = streams.numbers(np.float32, 20, 8, 20)
    depth[2:], depth[:, 0, 0] = depth[2], np.nan
    with store.writer({"depth": rs.Field(codec="lossless")}) as writer:
        writer.add({"wrist": streams.without(streams.numbers(np.uint8, 20, 8, 8, 3), *range(2, 20)), "depth": depth})
    assert store.select().info(stats=True)["warnings"] == [
        "depth has NaN",
        "depth is frozen for up to 18 frames in episodes 0",
    ]


def test_show_describes_streams_and_marks_what_is_missing(robot):
    lines = [" ".join(line.split()) for line in cli("show", robot.path, 0).stdout.splitlines()]
    assert "imu/accel 20 x 3, float64, on imu at 40 Hz, 2 missing" in lines
    assert "cloud 5 x ragged nx2, lossless, on step at 10 Hz, 2 missing" in lines
    assert [line.count("NULL") for line in lines[-5:]] == [0, 4, 0, 0, 4]
    assert robot.transcript(0) == []
