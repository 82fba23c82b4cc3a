import base64
import datetime
import io
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import lancedb
import numpy as np
import pytest
import torch
from PIL import Image

import rollstore as rs
from tests.support import DTYPES, assert_holds, assert_same, fill, picture, random_values, run_python


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_comes_back_as_given(store, dtype):
    rng = np.random.default_rng(0)
    fields = {"scalar": random_values(rng, 4, dtype, ()), "matrix": random_values(rng, 4, dtype, (2, 3))}
    with store.writer() as writer:
        writer.add(fields, one=fields["scalar"][0], vector=fields["matrix"][0, 0])
        episode = writer.begin()
        for step in range(4):
            episode.step({name: values[step] for name, values in fields.items()})
        episode.end()
    assert_holds(store.episode(0), fields | {"one": fields["scalar"][0], "vector": fields["matrix"][0, 0]})
    assert_holds(store.episode(1), fields)
    batch = rs.Episodes(store.select()).batch([0])
    assert_same([batch["matrix"][0], batch["one"]], [fields["matrix"], fields["scalar"][:1]])
    row = store.sql("select scalar, one, vector, matrix[1] as first from episodes where id = 0").to_pylist()[0]
    expected = [fields["scalar"], fields["scalar"][0], fields["matrix"][0, 0], fields["matrix"][0].ravel()]
    assert list(row.values()) == [value.tolist() for value in expected]


def test_tensors_are_taken_even_with_gradients(store):
    values = torch.tensor([1.5, -2.0], dtype=torch.bfloat16, requires_grad=True)
    with store.writer() as writer:
        writer.add({"whole": values, "listed": list(values)})
        episode = writer.begin()
        episode.step({"whole": values[0]})
        episode.end()
    batch = rs.Episodes(store.select()).batch([0, 1])
    assert batch["whole"].dtype == batch["listed"].dtype == torch.bfloat16
    assert batch["whole"].tolist() == [[1.5, -2], [1.5, 0]]


def test_nested_values_flatten_and_dots_become_slashes(store):
    with store.writer() as writer:
        episode = writer.begin(config={"lr": 0.1})
        episode.step({"observation": {"arm": (1, [2.0]), "cam.left": "text"}, "action": 0})
        episode.end(final_observation={"arm": (3, [4.0]), "cam.left": "more"})
    given = {"observation/arm/0": np.array([1, 3]), "observation/arm/1": np.array([[2.0], [4.0]]), "config/lr": 0.1}
    assert_holds(store.episode(0), given | {"observation/cam/left": ["text", "more"]})


def test_what_is_given_is_copied(store):
    vector, frame = np.zeros(2), np.zeros((8, 8), np.uint8)
    with store.writer() as writer:
        writer.add({"vector": vector[None], "frame": frame[None]}, goal=vector)
        episode = writer.begin()
        episode.step({"vector": vector, "frame": frame})
        vector += 1
        frame += 1
        episode.end()
    assert not any(episode[name].any() for episode in store.select() for name in ("vector", "frame"))
    assert not store.episode(0)["goal"].any()


def test_built_in_attributes(store):
    when = datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC)
    with store.writer() as writer:
        writer.add({"reward": [1, 2]}, metadata={"a": [1, None]}, created_at=when, group_id=np.int8(4), source="x")
        writer.add({"reward": [1, 2]}, total_reward=-1, truncated=True)
        episode = writer.begin(policy_version=3)
        episode.step({"action": 1})
        episode.end(policy_version=5)
    assert_holds(store.episode(0), {"total_reward": 3, "metadata": {"a": [1, None]}, "created_at": when, "group_id": 4})
    assert_holds(store.episode(1), {"total_reward": -1, "truncated": True, "terminated": False, "group_id": None})
    assert_holds(store.episode(2), {"total_reward": None, "policy_version": 3})


def test_group_ids_may_be_text(store):
    fill(store, [1], group_id="prompt-7")
    assert store.select("group_id = 'prompt-7'")[0]["group_id"] == "prompt-7"


def test_a_known_source_key_is_not_added_again(store):
    for _ in range(2):
        with store.writer() as writer:
            assert [writer.add({"action": [1]}, source_key=key) for key in "aba"] == [0, 1, 0]
    assert len(store) == 2


def test_writers_that_take_turns_leave_no_gaps(store):
    for _ in range(3):
        fill(store, [1] * 7)
    assert store.select().ids.tolist() == list(range(21))


def test_open_episodes_interleave_and_survive_close(store):
    with store.writer() as writer:
        first, dropped, last, _ = (writer.begin() for _ in range(4))
        for episode in (first, dropped, last, first):
            episode.step({"action": episode.id})
        dropped.discard()
        last.end(terminated=True)
        with pytest.raises(rs.InputError, match="already ended"):
            last.step({"action": 0})
    rows = store.sql("select id, action, terminated or truncated as ended from episodes").to_pydict()
    assert rows == {"id": [0, 2], "action": [[0, 0], [2]], "ended": [False, True]}
    with pytest.raises(rs.InputError, match="closed"):
        writer.add({"action": [1]})


def test_plain_numbers_take_the_fields_dtype(store):
    with store.writer(fields={"half": rs.Field(dtype=torch.float16)}) as writer:
        episode = writer.begin(seed=2**64 - 1)
        episode.step({"half": 0.1, "reward": 0, "speed": 0})
        episode.step({"half": 2, "reward": 1, "speed": 0.5})
        episode.end()
    given = {"half": np.float16([0.1, 2]), "reward": np.float64([0, 1]), "speed": np.float64([0, 0.5])}
    assert_holds(store.episode(0), given | {"seed": 2**64 - 1})


GOOD = {"observation": np.zeros((3, 2), np.float32), "action": np.zeros(2, np.int8)}


@pytest.mark.parametrize(
    ("fields", "attributes", "message"),
    [
        ({"observation": np.zeros((3, 5))}, {}, r"field 'observation': expected shape \(2,\), got \(5,\)"),
        ({"observation": np.full((3, 2), 0.1)}, {}, "expected dtype float32, got float64"),
        ({"observation": [[1e300, 0]] * 3}, {}, "cannot hold"),
        ({"action": [300, 0]}, {}, "value 300"),
        ({"action": [0.5, 0]}, {}, "value 0.5"),
        ({"action": np.uint8([200, 0])}, {}, "value 200"),
        ({"action": ["a", "b"]}, {}, "got text"),
        ({"new": [[1], [1, 2]]}, {}, "different shapes"),
        ({"new": [[1, None], [1, 2]]}, {}, "got None"),
        ({"new": np.ma.array([[1, 2], [3, 4]], mask=[[0, 1], [0, 0]])}, {}, "masked entries"),
        ({"new": [[1.0, 2.0], np.ma.array([2.0, 3.0], mask=[1, 0])]}, {}, "masked entries"),
        ({}, {"new": np.ma.masked}, "masked entries"),
        ({"new": [2**53 + 1, 0.5]}, {}, "no dtype holds both the integer 9007199254740993"),
        ({"new": [np.nan, np.int64(2**53 + 1)]}, {}, "no dtype holds"),
        ({"new": [np.int64([2**53 + 1]), np.float32([1])]}, {}, "no dtype holds"),
        ({"new": [-1, 2**63 + 1]}, {}, "no dtype holds"),
        ({"new": [1, 2**64]}, {}, "a larger int"),
        ({"new": {1, 2}}, {}, "got one set"),
        ({"new": np.zeros(2, complex)}, {}, "complex"),
        ({"new": np.zeros(5)}, {}, r"'new' has 5 entries.*Field\(axis=\.\.\.\)"),
        ({"observation": np.zeros((5, 2))}, {}, "needs 3 or 2"),
        ({"new": 3}, {}, "keyword argument"),
        ({"length": [1, 2]}, {}, "reserved"),
        ({"terminated": [False, True]}, {}, "reserved"),
        ({}, {"id": 3}, "reserved"),
        ({}, {"Start": 3}, "reserved"),
        ({"Action": [1, 2]}, {}, "clashes with 'action'"),
        ({"r": [1, 2], "R": [1, 2]}, {}, "clashes with"),
        ({"a.b": [1, 2], "a": {"b": [1, 2]}}, {}, "clash"),
        ({"new": [1, 2]}, {"new": 1}, "clashes"),
        ({"a`b": [1, 2]}, {}, "cannot be a name"),
        ({"new": ["\ud800", ""]}, {}, "not valid Unicode"),
        ({"new": [b"no picture", b""]}, {}, "PNG, JPEG or WebP"),
        ({"new": [picture()[:45]] * 2}, {}, "whole PNG"),
        ({"new": [1, 2]}, {"task": 3}, "attribute 'task': expected text"),
        ({}, {"terminated": 2}, "terminated"),
        ({}, {"group_id": 0.5}, "integer or text"),
        ({}, {"metadata": {"x": object()}}, "JSON"),
    ],
)
def test_a_bad_episode_changes_nothing_and_the_writer_goes_on(store, fields, attributes, message):
    with store.writer({name: rs.Field(dtype=values.dtype) for name, values in GOOD.items()}) as writer:
        writer.add(GOOD, task="a")
        columns = store.sql("from episodes").column_names
        with pytest.raises(rs.InputError, match=message):
            writer.add(GOOD | fields, **attributes)
        assert writer.add(GOOD) == 1
    assert len(store) == 2
    assert store.sql("from episodes").column_names == columns


def test_a_bad_step_or_end_leaves_the_episode_as_it_was(store):
    def step(value):
        return {"observation": np.full((8, 8), value, np.uint8), "action": np.full(6, value)}

    with store.writer() as writer:
        episode = writer.begin()
        for value in range(256):  # the refusals fall on the edge of a chunk
            episode.step(step(value))
        with pytest.raises(
            rs.InputError, match=r"field 'action': expected shape \(6,\), got \(7,\) at step 256 of episode 0"
        ):
            episode.step(step(1) | {"action": np.zeros(7)})
        with pytest.raises(rs.InputError, match="'action' is missing at step 256"):
            episode.step({"observation": step(1)["observation"]})
        with pytest.raises(rs.InputError, match="'new' was not in the earlier steps"):
            episode.step(step(1) | {"new": 1})
        with pytest.raises(rs.InputError, match="expected shape"):
            episode.end(np.zeros(3), task="lost")
        episode.end(step(9)["observation"])
    assert store.episode(0)["observation"][:, 0, 0].tolist() == [*range(256), 9]
    assert "task" not in store.episode(0)


@pytest.mark.parametrize("field", [rs.Field(axis="prompt"), rs.Field(dtype="float32"), rs.Field(codec="jpeg")])
def test_a_field_is_never_retyped(store, field):
    fill(store, [1])
    with pytest.raises(rs.InputError, match="cannot change"):
        store.writer(fields={"action": field})


def test_a_clash_between_two_writers_is_found_before_the_episode_is_accepted(store):
    with store.writer() as one, store.writer() as two:
        episode = two.begin()
        episode.step({"new": [1, 2]})
        one.add({"new": [1.5]})
        with pytest.raises(rs.InputError, match="is stored as float64"):
            episode.end()
        episode.discard()
    assert len(store) == 1


def test_pictures_keep_their_bytes_and_are_stored_once(store):
    png, jpeg, webp = (picture(format=format) for format in ("PNG", "JPEG", "WEBP"))
    text = base64.b64encode(png).decode()
    forms = [png, text, f"data:image/png;base64,{text}", Image.open(io.BytesIO(png)), jpeg, webp]
    with store.writer(fields={"images": rs.Field(axis="image", codec="encoded")}) as writer:
        for _ in range(16):
            writer.add({"tokens": [1], "images": forms})
            writer.flush()
    stored = lancedb.connect(store.path).open_table("media").to_arrow()["data"].to_pylist()
    assert stored == [png, jpeg, webp]
    assert [image.shape for image in store.episode(15)["images"]] == [(8, 12, 3)] * 6


def test_noise_is_kept_exactly_with_one_piece_of_advice(store):
    frames = np.random.default_rng(0).integers(256, size=(70, 96, 96, 3), dtype=np.uint8)
    with pytest.warns(UserWarning, match="codec='jpeg'") as caught, store.writer() as writer:
        writer.add({"camera": frames})
    assert len(caught) == 1
    assert_same(store.episode(0)["camera"], frames)


def test_episodes_are_committed_in_groups_and_by_time(store):
    with store.writer(flush_seconds=0.3) as writer:
        writer.add({"action": [0]})
        writer.flush()
        before = store.table().version
        for _ in range(50):
            writer.add({"action": [0]})
        deadline = time.monotonic() + 60
        while len(store) < 51 and time.monotonic() < deadline:
            time.sleep(0.05)
        assert len(store) == 51
        assert store.table().version - before < 25


def test_threads_share_a_writer(store):
    def work(name):
        for number in range(20):
            writer.add({"action": [number], name: [1]})
            writer.flush()

    with store.writer() as writer:
        threads = [threading.Thread(target=work, args=(name,)) for name in "abcd"]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    assert store.select().ids.tolist() == list(range(80))


def test_a_long_camera_episode_takes_bounded_memory(store):
    code = """
        import resource, sys, numpy as np, rollstore as rs
        frame = np.random.default_rng(0).integers(256, size=(240, 320, 3), dtype=np.uint8)
        with rs.open(sys.argv[1]).writer({"camera": rs.Field(codec="jpeg", quality=100)}) as writer:
            episode = writer.begin()
            for step in range(6000):
                frame[0, :16] = np.random.randint(256, size=(16, 3))
                episode.step({"camera": frame})
                if step in (2000, 5999):
                    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)
            episode.end()
    """
    early, late = map(int, run_python(code, store.path).stdout.split())
    assert store.info()["bytes"] > 800e6
    assert late - early < 200


def test_a_program_that_forgets_to_close_loses_nothing(store):
    run_python("import sys, rollstore as rs; rs.open(sys.argv[1]).writer().add({'action': [1]})", store.path)
    assert len(store) == 1


def test_flushed_episodes_survive_a_kill_during_the_next(store):
    code = """
        import os, sys, numpy as np, rollstore as rs
        writer = rs.open(sys.argv[1]).writer()
        for _ in range(3):
            writer.add({"action": [1], "camera": np.ones((1, 8, 8), np.uint8)})
        writer.flush()
        episode = writer.begin()
        for _ in range(600):
            episode.step({"action": 1, "camera": np.ones((8, 8), np.uint8)})
        os.kill(os.getpid(), 9)
    """
    assert run_python(code, store.path, check=False).returncode == -9
    assert len(store) == 3
    assert len(fill(store, [1])) == 4


def test_every_add_that_returns_while_another_thread_closes_is_stored(store):
    writer, added = store.writer(), []

    def add():
        with pytest.raises(rs.InputError, match="closed"):
            while True:
                added.append(writer.add({"action": [1]}))

    with ThreadPoolExecutor(3) as pool:
        adding = [pool.submit(add) for _ in range(3)]
        while len(added) < 100:
            time.sleep(0.001)
        writer.close()
    assert [each.result() for each in adding] == [None] * 3
    assert store.select().ids.tolist() == sorted(added)


def test_a_misspelt_declaration_is_pointed_out(store):
    fields = {"camm": rs.Field(codec="jpeg"), "photos": rs.Field(axis="image"), "observation": rs.Field(codec="raw")}
    with pytest.warns(UserWarning, match="declares 'camm'.*mean 'cam'") as warned, store.writer(fields) as writer:
        writer.add({"cam": np.zeros((1, 8, 8), np.uint8), "observation": {"a": [1]}})
    assert len(warned) == 1
