"""info, show and annotate"""

import json

import av
import numpy as np
from PIL import Image, ImageSequence

import rollstore as rs
from tests.support import cli, fill, ramp_frames


def test_info_draws_histograms_and_warns_of_bad_data(store):
    with store.writer(fields={"action": rs.Field(names=["x", "y", "grip"])}) as writer:
        for number in range(30):
            action = np.random.default_rng(number).random((20, 3)) * [1, 1, 0]
            action[3, 0] = np.nan
            frames = ramp_frames(20, (8, 8, 3))[np.minimum(np.arange(20), 2 if number in (4, 5) else 99)]
            writer.add({"observation": frames, "action": action}, total_reward=number)
    plain, full = (cli("info", store.path, *more).stdout for more in ([], ["--stats"]))
    assert "total_reward: mean 14.5, from 0 to 29" in plain and "27 to 29 " + "█" * 40 + " 3" in plain
    assert "warning" not in plain
    assert [line for line in full.splitlines() if line.startswith("warning")] == [
        "warning: observation is frozen for up to 18 frames in episodes 4-5",
        "warning: action has NaN in dimension x",
        "warning: action is constant in dimension grip",
    ]
    (described,) = json.loads(cli("info", store.path, "--stats", "--format", "json").stdout)
    assert [row["nan_count"] for row in described["stats"] if row["field"] == "action"] == [30, 0, 0]


def test_show_prints_steps_or_turns_and_no_control_codes(store):
    fill(store, [40], task="count\x1b[2J")
    chat = "<|im_start|>user\nHello\x07<|im_end|>\n<|im_start|>assistant\nTwo\nlines"
    fill(store, [1], messages=chat)
    fill(
        store,
        [1],
        messages=json.dumps([{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Hi"}]}]),
    )
    steps, templated, listed = (cli("show", store.path, number).stdout for number in range(3))
    assert "count\\x1b[2J" in steps and "24 steps in between" in steps and steps.splitlines()[-2].split()[0] == "39"
    assert templated.endswith("user:\n  Hello\\x07\n\nassistant:\n  Two\n  lines\n")
    assert listed.endswith("user:\n  [image]\n  Hi\n")
    assert "no episode 9" in cli("show", store.path, 9, code=1).stderr


def test_a_log_of_text_is_told_of_without_steps_or_bookkeeping(store, tmp_path):
    record = {"prompt": "Two and two?", "completion": "Four", "reward": 1}
    (log := tmp_path / "log.jsonl").write_text(json.dumps(record))
    assert cli("ingest", store.path, log).stdout.startswith(f"added 1 episode to {store.path}\n")
    assert "_chat" in store.episode(0)["metadata"]
    shown = cli("show", store.path, 0).stdout
    assert "Four" in shown and "metadata" not in shown


def test_show_writes_a_sheet_a_gif_and_a_film(store, tmp_path):
    with store.writer() as writer:
        writer.add({"observation": {"top": ramp_frames(30, (97, 51, 3)), "stack": ramp_frames(30, (4, 97, 20))}})
    for name in ("sheet.png", "short.gif", "film.mp4"):
        cli("show", store.path, 0, "--out", tmp_path / name)
    assert Image.open(tmp_path / "sheet.png").size == (8 * 75 + 4, 3 * 115 + 4)
    assert Image.open(tmp_path / "short.gif").n_frames == 30
    with av.open(str(tmp_path / "film.mp4")) as film:
        levels = [frame.to_ndarray(format="rgb24")[40, 60, 0] for frame in film.decode(video=0)]
    np.testing.assert_allclose(levels, 10 + 6 * np.arange(30), atol=3)
    assert ".png, .gif or .mp4" in cli("show", store.path, 0, "--out", tmp_path / "x.bmp", code=1).stderr


def test_annotate_takes_a_value_or_a_query(store):
    fill(store, [1, 2, 3], task="a")
    for arguments in (
        ["good", "True", "--where", "length > 1"],
        ["good", "null", "--where", "id = 2"],
        ["bonus", "-0.5", "--where", "true"],
        ["task", "007", "--where", "id = 0"],
        ["task", "12", "--where", "id = 1"],
        ["twice", "--sql", "select id, 2 * length from episodes"],
    ):
        cli("annotate", store.path, *arguments)
    rows = store.sql("select good, bonus, task, twice from episodes").to_pylist()
    assert [list(row.values()) for row in rows] == [[None, -0.5, "007", 2], [True, -0.5, "12", 4], [None, -0.5, "a", 6]]
    assert "--where true" in cli("annotate", store.path, "good", "true", code=1).stderr
    assert "did you mean 'length'" in cli("annotate", store.path, "x", "1", "--where", "lenght > 1", code=1).stderr


def test_times_since_1970_are_printed_whole(store):
    with store.writer() as writer:
        writer.add({"timestamp": 1.79e9 + np.arange(3) / 4, "force": [1 / 3, 1234567.0, np.inf]})
    for arguments in (["show", 0], ["query", "from steps"], ["info", "--stats"]):
        printed = cli(arguments[0], store.path, *arguments[1:]).stdout
        assert {"1790000000", "1790000000.25", "1790000000.5", "0.333333"} <= set(printed.split())
        assert "1.79e+09" not in printed


def test_a_film_lines_cameras_up_by_their_clocks(store, tmp_path):
    def flat(levels):
        return np.broadcast_to(np.uint8(levels)[:, None, None, None], (len(levels), 96, 96, 3))

    fields = {"side": rs.Field(axis="side"), "side/time": rs.Field(axis="side", clock=True)}
    side = {"time": [0.05, 0.08, 0.15, 0.18, 0.25, 0.4], "image": flat([10, 20, 30, 40, 50, 60])}
    with store.writer(fields, facts={"fps": 10}) as writer:
        writer.add({"top": flat([100, 110, 120, 130]), "side": side})
    store.render(0, tmp_path / "film.gif")
    with Image.open(tmp_path / "film.gif") as film:
        frames = [np.array(frame.convert("L")) for frame in ImageSequence.Iterator(film)]
    assert [sorted(frame[0, [0, -1]].tolist()) for frame in frames] == [[0, 100], [20, 110], [40, 120], [50, 130]]


def test_info_gives_no_rate_where_episodes_differ(store):
    with store.writer({"imu/time": rs.Field(axis="imu", clock=True)}) as writer:
        for fps, hertz in ((30, 200), (25, 100)):
            writer.add({"timestamp": np.arange(9) / fps, "imu": {"time": np.arange(9) / hertz}}, fps=fps)
    assert {field["rate"] for field in store.info()["fields"]} == {None}
