"""LeRobot's Lance layout."""

import json
import shutil

import lance
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rollstore as rs
from tests.formats.test_lerobot import CAMERA, assert_counts_up, dataset


def write_videos(root, blob, **options):
    columns = {"video_key": [CAMERA], "chunk_index": [0], "file_index": [0], "video_bytes": lance.blob_array([blob])}
    lance.write_dataset(
        pa.table(columns), root / "videos.lance", mode="overwrite", data_storage_version="2.2", **options
    )


def as_lance(root):
    """Turn what `dataset` has made into the tables that LeRobot's converter writes."""
    rows, info = pq.read_table(root / "data/chunk-000/file-000.parquet"), root / "meta/info.json"
    rows = rows.rename_columns([name.replace(".", "_") for name in rows.column_names])
    lance.write_dataset(rows, root / "frames.lance", max_rows_per_file=10)
    padding = (100_000).to_bytes(4) + b"free" + bytes(99_992)  # Lance gives a larger blob a file of its own.
    write_videos(root, (root / f"videos/{CAMERA}/0-0.mp4").read_bytes() + padding)
    described = json.loads(info.read_text()) | {"storage_format": "lance"}
    described["features"]["next.reward"] = {"dtype": "float32", "shape": [1]}
    info.write_text(json.dumps(described))
    shutil.rmtree(root / "data")
    shutil.rmtree(root / "videos")
    return root


@pytest.mark.parametrize("overrides", [{}, {"dataset_from_index": [3, 0, 99]}])
def test_it_gives_the_episodes_of_the_dataset_that_it_was_made_of(store, tmp_path, overrides):
    root = as_lance(shutil.copytree(plain := dataset(tmp_path / "plain", [7, 12, 5], **overrides), tmp_path / "lance"))
    assert rs.ingest(store, root, only=[0]).layouts == ["LeRobot v3.0 (Lance)"]
    assert rs.ingest(store, root).episodes == 2
    assert_counts_up(store, [7, 12, 5])
    assert store.episode(1)["total_reward"] == 12
    assert {each["name"]: each["codec"] for each in store.info()["fields"]}["observation/images/cam"] == "video"
    (plain / "meta/info.json").write_text((root / "meta/info.json").read_text().replace('"lance"', "null"))
    assert rs.ingest(store, plain).episodes == 0


def test_it_imports_without_its_table_of_videos(store, tmp_path):
    shutil.rmtree((root := as_lance(dataset(tmp_path / "source", [4, 5]))) / "videos.lance")
    with pytest.raises(rs.InputError, match=rf"such as videos.lance; .*without=\['{CAMERA}"):
        rs.ingest(store, root)
    assert rs.ingest(store, root, without=CAMERA).steps == 9


def clone(root, outside):
    lance.dataset(shutil.move(root / "frames.lance", outside)).shallow_clone(str(root / "frames.lance"), 1)


def climb(root, outside):
    table = lance.dataset(root / "frames.lance")
    fragment = table.get_fragments()[0].metadata.to_json()
    shutil.move(root / "frames.lance/data" / fragment["files"][0]["path"], outside)
    fragment["files"][0]["path"] = "../../../outside"
    fragments = [lance.FragmentMetadata.from_json(json.dumps(fragment))]
    lance.LanceDataset.commit(table, lance.LanceOperation.Overwrite(table.schema, fragments))


def point(root, outside):
    outside.write_bytes(b"private")
    write_videos(root, outside.as_uri(), allow_external_blob_outside_bases=True)


def link(root, outside):
    (file := next(root.glob("frames.lance/data/*"))).symlink_to(shutil.move(file, outside))


@pytest.mark.parametrize("harm", [clone, climb, point, link])
def test_nothing_outside_the_folder_is_read(store, tmp_path, harm):
    harm(root := as_lance(dataset(tmp_path / "source", [4, 5])), tmp_path / "outside")
    with pytest.raises(rs.InputError, match=r"(lies|leads) outside"):
        rs.ingest(store, root, skip_bad=True)
    assert not len(store)


@pytest.mark.parametrize(
    "pattern", ["frames.lance/data/*", "frames.lance/_versions/*.manifest", "videos.lance/**/*.blob"]
)
def test_a_cut_file_is_an_error_that_names_its_table(store, tmp_path, pattern):
    root = as_lance(dataset(tmp_path / "source", [4, 5]))
    for path in filter(lambda path: path.is_file(), root.glob(pattern)):
        path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(rs.InputError, match=f"cannot read .*{pattern.split('/')[0]}"):
        rs.ingest(store, root)
