"""MCAP and ROS bags, as `rosbags` and `mcap` write them."""

import base64
import io
import json
import shutil
import sqlite3
import struct
from contextlib import closing

import av
import numpy as np
import pytest
from google.protobuf import descriptor_pb2, type_pb2
from mcap.reader import make_reader
from mcap.writer import CompressionType
from mcap.writer import Writer as McapWriter
from PIL import Image
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

import rollstore as rs
from rollstore.formats import rows
from rollstore.formats.bags import reader, ros
from rollstore.formats.interface import Request, Shard
from rollstore.formats.progress import Progress
from rollstore.store import database_of
from tests.support import sample

ROS1, ROS2 = get_typestore(Stores.ROS1_NOETIC), get_typestore(Stores.ROS2_HUMBLE)
for each in (ROS1, ROS2):
    each.register(get_types_from_msg("uint8 A=1 # one\nuint8 mode\nfloat64[2] pair\nstring[] tags", "my/msg/Own"))
ZERO, MS = 1_700_000_000 * 10**9, 10**6
FRAMES = np.random.default_rng(0).integers(0, 256, (4, 8, 10, 3), np.uint8)


def make(types, kind, given):
    """A message with zeros for all that is not given."""

    def value(node, about, found):
        if node.name == "NAME":
            return make(types, about, found or {})
        if node.name == "BASE":
            return found or ("" if about[0] == "string" else 0)
        (inner, part), size = about
        found = [None] * size if found is None else found
        entries = [value(inner, part, each) for each in found]
        return entries if inner.name == "NAME" or part[0] == "string" else np.array(entries, part[0])

    return types.types[kind](**{name: value(*about, given.get(name)) for name, about in types.fielddefs[kind][1]})


def header(ms):
    seconds, rest = divmod(ZERO + ms * MS, 10**9)
    return {"header": {"stamp": {"sec": seconds, "nanosec": rest}, "frame_id": "base"}}


def write(path, messages, storage="MCAP", compression=None, little_endian=True):
    """messages: topic, type, log time in milliseconds, and members, or None for an empty topic."""
    types, connections = ROS1 if path.suffix == ".bag" else ROS2, {}
    if types is ROS1:
        writer = rosbag1.Writer(path)
        if compression:
            writer.set_compression(writer.CompressionFormat[compression])
    else:
        writer = rosbag2.Writer(path, version=9, storage_plugin=rosbag2.StoragePlugin[storage])
        if compression:
            writer.set_compression(rosbag2.CompressionMode[compression], rosbag2.CompressionFormat.ZSTD)
    with writer:
        for topic, kind, ms, members in messages:
            kind = kind.replace("/", "/msg/")
            if topic not in connections:
                connections[topic] = writer.add_connection(topic, kind, typestore=types)
            if members is not None:
                message = make(types, kind, members)
                if types is ROS1:
                    data = types.serialize_ros1(message, kind)
                else:
                    data = types.serialize_cdr(message, kind, little_endian=little_endian)
                writer.write(connections[topic], ZERO + ms * MS, data)
    return path


def image(pixels, encoding, padding=0, **more):
    lines = [line.tobytes() + b"\xee" * padding for line in pixels]
    size = {"height": len(pixels), "width": pixels.shape[1], "step": len(lines[0])}
    return size | {"encoding": encoding, "data": b"".join(lines), "is_bigendian": pixels.dtype.byteorder == ">"} | more


def file_of(pixels, format="PNG"):
    Image.fromarray(pixels).save(file := io.BytesIO(), format)
    return file.getvalue()


def robot(shift=0):
    """A camera at 10 Hz that arrives 30 ms late, joints at 20 Hz in either order, and commands from 110 ms on."""
    found = [("/idle", "std_msgs/String", 0, None)]
    for at, frame in enumerate(FRAMES):
        found += [("/cam", "sensor_msgs/Image", 100 * at + 30, image(frame[..., ::-1], "bgr8", 2, **header(100 * at)))]
        found += [("/own", "my/Own", 100 * at, {"mode": at, "pair": [at, shift], "tags": ["é"] * at})]
    for at in range(8):
        order = slice(None, None, -1 if at % 2 else 1)
        joints = {"name": ["j10", "j2"][order], "position": [-at, at][order]} | header(50 * at)
        found += [("/joints", "sensor_msgs/JointState", 50 * at, joints)]
    found += [("/cmd", "geometry_msgs/Twist", ms, {"linear": {"x": ms}}) for ms in (110, 150, 210)]
    return sorted(found, key=lambda message: message[2])


def notes(summary):
    return "\n".join(summary.notes)


@pytest.mark.filterwarnings("ignore:field .image/image. takes")
def test_the_real_recording(store):
    path = sample("public/mcap-ros2")
    summary = rs.ingest(store, path, map={"step": "joint_state"})
    episode = store.episode(0)
    assert (summary.episodes, summary.steps) == (1, 15)
    assert [len(episode[f"{topic}/time"]) for topic in ("battery_state", "image", "compressed_image")] == [10, 1, 1]
    assert "no messages on" in notes(summary)
    with next(path.glob("*.mcap")).open("rb") as file:
        found = list(make_reader(file).iter_messages())
    assert {each.topic[1:] for _, each, _ in found} == {"joint_state"} | {n[:-5] for n in episode if n[-5:] == "/time"}
    theirs = [ROS2.deserialize_cdr(m.data, s.name) for s, c, m in found if c.topic == "/battery_state"]
    assert episode["battery_state/voltage"].tolist() == [each.voltage for each in theirs]
    assert len(rs.Transitions(store.select())) == 14
    assert rs.Windows(store.select(), {"battery_state/voltage": [0]}, unit="seconds")[0]["battery_state/voltage"].any()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.bag", {}),
        ("a.bag", {"compression": "BZ2"}),
        ("a.bag", {"compression": "LZ4"}),
        ("a", {"compression": "STORAGE", "little_endian": False}),
        ("a", {"storage": "SQLITE3", "compression": "FILE"}),
        ("a", {"storage": "SQLITE3", "compression": "MESSAGE"}),
    ],
)
def test_every_container_gives_the_same(store, tmp_path, name, options):
    summary = rs.ingest(store, write(tmp_path / name, robot(), **options))
    episode = store.episode(0)
    np.testing.assert_array_equal(episode["observation/cam/image"], FRAMES)
    assert episode["timestamp"].tolist() == [0, 0.1, 0.2, 0.3]
    assert (episode["info/cam/log_time"] - episode["info/cam/header/stamp"]).tolist() == [30 * MS] * 4
    assert episode["joints/position"].tolist() == [[at, -at] for at in range(8)]
    assert episode["own/pair"].tolist() == [[at, 0] for at in range(4)]
    assert list(map(list, episode["own/tags"])) == [["é"] * at for at in range(4)]
    assert (episode["cmd/time"].tolist(), episode["start_time_ns"]) == ([0.11, 0.15, 0.21], ZERO)
    assert "no messages on /idle" in notes(summary)


def test_mapped_fields_lie_on_the_steps(store, tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "BLOCK_BYTES", 500)  # so that the frames go in blocks, as a long bag's do
    rewards = [("/reward", "std_msgs/Float32", ms, {"data": 1}) for ms in (10, 20, 250)]
    path = write(tmp_path / "a", robot() + rewards)
    rules = {"action": "/cmd/linear/x,/cmd/angular/z", "observation/state": "/joints/position"}
    options = {"map": rules | {"reward": "/reward/data"}, "without": ["/own"]}
    assert rs.ingest(store, path, **options, dry_run=True).steps == 4
    rs.ingest(store, path, **options)
    episode = store.episode(0)
    assert episode["action"][:, 0].tolist() == [None, 110, 210, 210]
    assert episode["reward"].tolist() == [2, None, 1, None]
    assert episode["cmd/linear/x"].tolist() == [110, 150, 210]
    assert not any(name.startswith("own") for name in episode)
    item = rs.Transitions(store.select())[1]
    assert (item["action"].tolist(), item["next_observation/state"].tolist()) == ([110, 0], [4, -4])
    np.testing.assert_array_equal(item["next_observation/cam/image"], FRAMES[2])
    window = rs.Windows(store.select(), {"joints/position": [-0.05, 0, 0.05]}, unit="seconds")[1]
    assert window["joints/position"][:, 0].tolist() == [1, 2, 3]
    assert rs.ingest(store, path).episodes == 0


def test_steps_follow_the_busiest_topic_without_a_camera(store, tmp_path):
    path = write(tmp_path / "a", robot())
    with pytest.raises(rs.InputError, match=r"map={'step': '/joint'} finds no topic.*'/joints'"):
        rs.ingest(store, path, map={"step": "/joint"})
    assert rs.ingest(store, path, without="/cam").steps == 8
    assert store.episode(0)["observation/joints/position"].shape == (8, 2)


def test_pictures_depth_and_points(store, tmp_path):
    depth, jpeg = np.arange(80, dtype=np.uint16).reshape(8, 10) * 700, file_of(FRAMES[0], "JPEG")
    rgba = np.dstack([FRAMES[0], FRAMES[1, ..., 0]])
    raw = {
        "a": (image(depth.astype(">u2"), "16UC1", 3), "depth", depth),
        "b": (image(depth.astype("f4"), "32FC1"), "depth", depth),
        "c": (image(rgba[..., [2, 1, 0, 3]], "bgra8"), "image", rgba),
        "d": (image(FRAMES[0, ..., 0], "bayer_rggb8", 1), "image", FRAMES[0, ..., 0]),
        "e": (image(FRAMES[0, ..., :2], "yuv422"), "image", FRAMES[0, ..., :2]),
        "f": (image(depth, "mono16"), "image", depth),
        "g": (image(FRAMES[0, ..., 0], "nv12"), "data", FRAMES[0, ..., 0].ravel()),
    }
    metres, start = np.where(depth, np.float32(100) / (depth.astype("f4") + 2), np.nan), struct.pack("<iff", 0, 100, -2)
    packed = {
        "h": ({"format": "16UC1; compressedDepth png", "data": start + file_of(depth)}, "depth", depth),
        "i": ({"format": "32FC1; compressedDepth", "data": start + file_of(depth)}, "depth", metres),
        "j": ({"format": "png", "data": file_of(FRAMES[1])}, "image", FRAMES[1]),
        "k": ({"format": "jpeg", "data": jpeg}, "image", np.asarray(Image.open(io.BytesIO(jpeg)))),
    }
    found = [(f"/{topic}", "sensor_msgs/Image", 0, each[0]) for topic, each in raw.items()]
    found += [(f"/{topic}", "sensor_msgs/CompressedImage", 0, each[0]) for topic, each in packed.items()]
    found += [("/k", "sensor_msgs/CompressedImage", 1, {"format": "jpeg"})]
    fields = [{"name": name, "offset": 4 * at, "datatype": 7, "count": 1} for at, name in enumerate([*"xyz", "rgb"])]
    for at, height in enumerate((2, 0, 3)):
        data = b"".join(struct.pack(">fffI6x", row, 1, 2, 0x0A0B0C) for row in range(height))
        cloud = {"height": height, "width": 1, "point_step": 20, "row_step": 22, "is_bigendian": True}
        found += [("/cloud", "sensor_msgs/PointCloud2", at, cloud | {"fields": fields, "data": data})]
    summary = rs.ingest(store, write(tmp_path / "a", found))
    episode = store.episode(0)
    for topic, (_, leaf, pixels) in (raw | packed).items():
        np.testing.assert_array_equal(episode[f"{'observation/' * (topic == 'c')}{topic}/{leaf}"][0], pixels)
    assert np.ma.getmaskarray(episode["k/image"][1]).all()
    assert [each.tolist() for each in episode["cloud/points"]] == [[[r, 1, 2] for r in range(n)] for n in (2, 0, 3)]
    assert episode["cloud/point_rgb"][0].tolist() == [[10, 11, 12]] * 2
    assert [database_of(store).specs()[name].codec for name in ("a/depth", "k/image")] == ["lossless", "jpeg"]
    assert "'nv12', so its pictures are kept as bytes" in notes(summary)


def test_clocks_lists_and_joints_that_come_apart(store, tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "BLOCK_BYTES", 16)
    found = []
    for at, (stamp, name) in enumerate([(0, "b"), (20, "a"), (10, "b")]):
        found += [("/joints", "sensor_msgs/JointState", 20 + at, {"name": [name], "position": [at]} | header(stamp))]
        found += [("/sim", "sensor_msgs/Temperature", 20 + at, {"header": {"stamp": {"sec": at}}})]
        points = [{"positions": [at] * (point + 1)} for point in range(at)]
        found += [("/path", "trajectory_msgs/JointTrajectory", 20 + at, {"points": points})]
        found += [("/step", "std_msgs/Int32MultiArray", 20 + at, {"data": range(at)})]
    summary = rs.ingest(store, write(tmp_path / "a", found))
    episode = store.episode(0)
    assert (episode["timestamp"].tolist(), episode["sim/time"].tolist()) == ([-0.02, -0.01, 0], [0, 0.001, 0.002])
    np.testing.assert_array_equal(episode["observation/joints/position"], [[np.nan, 0], [np.nan, 2], [1, np.nan]])
    assert [each.tolist() for each in episode["path/points/positions"]] == [[], [1], [2, 2, 2]]
    assert [each.tolist() for each in episode["path/points/positions_sizes"]] == [[], [1], [1, 2]]
    assert [each.tolist() for each in episode["source/step/data"]] == [list(range(n)) for n in range(3)]
    assert all(text in notes(summary) for text in ("sorted by time", "/sim goes by its log times", "NaN"))
    other = [("/joints", "sensor_msgs/JointState", 0, {"name": ["a", "c"], "position": [1, 2]})]
    with pytest.raises(rs.InputError, match=r"stored with the names \['a', 'b'\], and has \['a', 'c'\]"):
        rs.ingest(store, write(tmp_path / "b", other))


def test_an_old_database_in_two_files(store, tmp_path):
    path = write(tmp_path / "a", robot(), "SQLITE3")
    shutil.copy(path / "a.db3", path / "b.db3")
    for name, others in (("a.db3", ">="), ("b.db3", "<")):
        with closing(sqlite3.connect(path / name)) as database, database:
            database.execute("DROP TABLE message_definitions")
            database.execute(f"DELETE FROM messages WHERE timestamp {others} {ZERO + 200 * MS}")
    listing = "rosbag2_bagfile_information:\n  relative_file_paths: [old/a.db3, b.db3]\n  custom_data: {task: wipe}"
    (path / "metadata.yaml").write_text(listing)
    summary = rs.ingest(store, path)
    np.testing.assert_array_equal(store.episode(0)["observation/cam/image"], FRAMES)
    assert (store.episode(0)["task"], len(store.episode(0)["joints/position"])) == ("wipe", 8)
    assert "/own was left out, since the bag has no .msg definition of my/msg/Own" in notes(summary)
    (path / "b.db3").rename(tmp_path / "b.db3")
    with pytest.raises(rs.InputError, match=r"lists b.db3, which the folder does not have"):
        rs.ingest(store, path)
    (path / "b.db3").symlink_to(tmp_path / "b.db3")
    with pytest.raises(rs.InputError, match="leads outside"):
        rs.ingest(store, path)


def test_a_folder_of_bags(store, tmp_path):
    (folder := tmp_path / "bags").mkdir()
    for number in (10, 2):
        write(folder / f"run{number}", robot(number))
    (folder / "run3.bag").write_bytes(write(tmp_path / "whole.bag", robot()).read_bytes()[:6000])
    (folder / "notes.txt").write_text("")
    with pytest.raises(rs.InputError, match=r"run3.bag.*cut short.*rosbag reindex"):
        rs.ingest(store, folder)
    with pytest.warns(UserWarning, match="run3.bag"):
        summary = rs.ingest(store, folder, skip_bad=True)
    assert summary.episodes == 1 and "notes.txt is no bag" in notes(summary)
    assert [store.episode(id)["episode_index"] for id in store.select().ids] == [0, 2]
    shards = [reader.read(folder, Request(store, Progress(), shard=Shard(number, 2))) for number in range(2)]
    assert [[each.place[-4:] for each in shard.records] for shard in shards] == [["run2", "un10"], [".bag"]]


def mcap(path, channels, compression=CompressionType.LZ4):
    """channels: for each topic its type, the definition's language, the definition, the encoding and the messages."""
    with path.open("wb") as file:
        writer = McapWriter(file, compression=compression)
        writer.start()
        for topic, (kind, language, definition, encoding, messages) in channels.items():
            channel = writer.register_channel(topic, encoding, writer.register_schema(kind, language, definition))
            for at, data in enumerate(messages):
                writer.add_message(channel, at * MS, data, at * MS)
        writer.add_metadata("session", {"operator": "kim"})
        writer.add_attachment(0, 0, "robot.urdf", "text/xml", b"<robot/>")
        writer.finish()
    return path


def test_json_and_protobuf(store, tmp_path):
    files = descriptor_pb2.FileDescriptorSet()
    for each in (type_pb2.DESCRIPTOR, *type_pb2.DESCRIPTOR.dependencies):
        each.CopyToProto(files.file.add())
    record = type_pb2.Type(name="n", fields=[{"number": 3}, {"number": 4}], oneofs=["a"]).SerializeToString()
    picture = json.dumps({"format": "png", "data": base64.b64encode(file_of(FRAMES[0])).decode()}).encode()
    channels = {
        "state": ("State", "jsonschema", b"{}", "json", [b'{"x":1,"v":[1,2]}', b'{"x":1.5,"v":[3,4.5],"say":"hi"}']),
        "cam": ("foxglove.CompressedImage", "jsonschema", b"{}", "json", [picture]),
        "proto": ("google.protobuf.Type", "protobuf", files.SerializeToString(), "protobuf", [record]),
        "flat": ("Flat", "flatbuffer", b"x", "flatbuffer", [b"x"]),
        "code": ("a/msg/B", "ros2msg", b"__import__('os').abort() x", "cdr", [b"\0\1\0\0"]),
    }
    summary = rs.ingest(store, mcap(tmp_path / "a.mcap", channels))
    episode = store.episode(0)
    np.testing.assert_array_equal(episode["observation/cam/image"], FRAMES[:1])
    assert (episode["state/x"].tolist(), episode["state/v"].tolist()) == ([1, 1.5], [[1, 2], [3, 4.5]])
    assert list(episode["state/say"]) == [None, "hi"]
    assert (list(episode["proto/name"]), episode["proto/fields/number"][0].tolist()) == (["n"], [3, 4])
    assert "kim" in str(episode["metadata"])
    assert all(text in notes(summary) for text in ("flat was left out", "code was left out", "robot.urdf"))


def test_damage_is_named(store, tmp_path):
    channels = {"/a": ("a/msg/B", "ros2msg", b"int32 x", "cdr", [b"\0\1\0\0MARK"])}
    whole = mcap(path := tmp_path / "a.mcap", channels, CompressionType.NONE).read_bytes()
    for content, cause in [
        (whole[:-60], "cut short"),
        (whole.replace(b"MARK", b"DARK"), "checksum"),
        (whole[:9] + struct.pack("<Q", 1 << 50) + whole[17:], "over the limit"),
        (b"hello", "is no MCAP file"),
    ]:
        path.write_bytes(content)
        with pytest.raises(rs.InputError, match=f"a.mcap.*{cause}"):
            rs.ingest(store, path)
    with pytest.raises(rs.InputError, match=r"message 0 of /a.*too short; without='/a'"):
        rs.ingest(store, mcap(path, {"/a": ("a/msg/B", "ros2msg", b"string[] x", "cdr", [b"\0\1\0\0MARK"])}))
    assert not len(store.select())


@pytest.mark.parametrize("definition", ["B inner", "E[4000000000] many\n===\nMSG: a/E"])
def test_a_definition_without_an_end_is_refused(definition):
    with pytest.raises(rs.InputError, match="nested more than"):
        ros.decode(ros.parse("a/B", definition, True), "a/B", True, b"")


def test_bags_that_differ_only_in_the_middle_are_two_episodes(store, tmp_path):
    for value in (1, 2):
        blank = image(np.zeros((1100, 1000), np.uint8), "mono8")
        found = [("/cam", "sensor_msgs/Image", ms, blank) for ms in (0, 2)]
        found.insert(1, ("/label", "std_msgs/Int32", 1, {"data": value}))
        rs.ingest(store, write(tmp_path / f"{value}.bag", found))
    assert [each["label/data"].tolist() for each in store.select()] == [[1], [2]]


def test_databases_that_differ_only_in_their_logs_are_two_episodes(store, tmp_path):
    path = write(tmp_path / "a", [("/label", "std_msgs/Int32", 0, {"data": 0})], "SQLITE3")
    with closing(sqlite3.connect(path / "a.db3", isolation_level=None)) as recorder:
        recorder.execute("PRAGMA journal_mode = WAL")
        for value in (1, 2):
            recorder.execute("UPDATE messages SET data = ?", [b"\0\1\0\0" + struct.pack("<i", value)])
            rs.ingest(store, shutil.copytree(path, tmp_path / str(value)))
    assert [each["observation/label/data"].tolist() for each in store.select()] == [[1], [2]]
    assert rs.ingest(store, tmp_path / "2").episodes == 0


def test_doubtful_colours_and_deep_ones_are_named(store, tmp_path):
    deep = av.CodecContext.create("png", "w")
    deep.width, deep.height, deep.pix_fmt = 10, 8, "rgb48be"
    (packet,) = deep.encode(av.VideoFrame.from_ndarray(FRAMES[0].astype(np.uint16) * 257, "rgb48be"))
    files = {"a": ("rgb8; png compressed rgb8", file_of(FRAMES[0])), "c": ("png", bytes(packet))}
    files["b"] = "rgb8; png compressed bgr8", file_of(FRAMES[0])
    found = [(f"/{key}", "sensor_msgs/CompressedImage", 0, {"format": a, "data": b}) for key, (a, b) in files.items()]
    summary = rs.ingest(store, write(tmp_path / "a", found))
    assert [note.split()[2] for note in summary.notes if "red and blue" in note] == ["/a"]
    assert [note.split()[2] for note in summary.notes if "upper 8" in note] == ["/c"]
    for name in ("observation/a/image", "b/image", "c/image"):
        np.testing.assert_array_equal(store.episode(0)[name][0], FRAMES[0])
