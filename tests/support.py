"""Making stores and running programs, for all tests."""

import contextlib
import inspect
import io
import json
import os
import shutil
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import httpx
import lance
import ml_dtypes
import numpy as np
import pyarrow as pa
import pytest
from lance.fragment import write_fragments
from PIL import Image

import rollstore as rs
from rollstore.store import database_of
from tests.services import ROOT, free_ports

DTYPES = [
    "bool",
    "int8",
    "uint8",
    "int16",
    "uint16",
    "int32",
    "uint32",
    "int64",
    "uint64",
    "float16",
    "float32",
    "float64",
]
DTYPES = [*map(np.dtype, DTYPES), np.dtype(ml_dtypes.bfloat16)]


def fill(store, lengths, final=True, **attributes):
    """Episode e observes 10e, 10e + 1, ... and takes the same numbers as actions."""
    with store.writer() as writer:
        for episode, length in enumerate(lengths):
            counting = 10 * episode + np.arange(length + final)
            writer.add({"observation": counting, "action": counting[:length], "reward": np.ones(length)}, **attributes)
    return store.select()


def add_variant_as_released(store, fps):
    """An episode of another frame rate, which only the store's facts mention."""
    with store.writer() as writer:
        writer.add({"action": np.arange(9)})
    facts = store.facts | {"variants": [{"fps": fps}]}
    database_of(store).episodes.set_metadata({"rollstore.facts": json.dumps(facts)})


def random_values(rng, count, dtype, shape):
    return rng.integers(0, 2 if dtype == np.bool_ else 100, (count, *shape)).astype(dtype)


def random_store(store, seed, count=14):
    """Episodes with a random schema, in several commits. Returns what was given, as `store.episode` should give it."""
    rng = np.random.default_rng(seed)
    shapes = [(), (1,), (3,), (2, 5)]
    schema = {
        name: (DTYPES[rng.integers(len(DTYPES))], shapes[rng.integers(len(shapes))])
        for name in ("observation/state", "action", "extra", "late", "prompt")
    }
    schema |= {"observation/camera": (np.dtype("uint8"), (5, 7, 3)), "reward": (np.dtype("float32"), ())}
    given = []
    with store.writer(fields={"prompt": rs.Field(axis="prompt")}) as writer:
        for number in range(count):
            length, final = int(rng.choice([1, 2, 3, 9, 40])), rng.random() < 0.7
            counts = {
                "observation/state": length + final,
                "observation/camera": length + final,
                "prompt": rng.integers(6),
            }
            fields = {name: random_values(rng, counts.get(name, length), *kind) for name, kind in schema.items()}
            fields["note"] = ["é" * int(rng.integers(4)) + str(step) for step in range(length)]
            if rng.random() < 0.3:
                del fields["extra"]
            if number < count // 2:
                del fields["late"]
            attributes = {"terminated": bool(rng.random() < 0.5), "task": f"task {number % 3}"}
            if number % 4:
                attributes["level"] = number
            given.append({"id": writer.add(fields, **attributes), "length": length, **fields, **attributes})
            if rng.random() < 0.3:
                writer.flush()
    return given


SPARSE_FIELDS = {
    "observation/points": rs.Field(ragged=True),
    "boxes": rs.Field(ragged=True),
    "words": rs.Field(ragged=True),
    "scan": rs.Field(axis="scan", ragged=True),
}


def sparse_store(store, seed, count=12, fields=SPARSE_FIELDS):
    """As `random_store`, with ragged and missing entries. Each field is a list, with None for a missing one."""
    rng = np.random.default_rng(seed)
    shapes = [(), (3,), (2, 2)]
    names = ("observation/points", "observation/state", "boxes", "scan", "action")
    schema = {name: (DTYPES[rng.integers(len(DTYPES))], shapes[rng.integers(len(shapes))]) for name in names}
    schema |= {"observation/wrist": (np.dtype("uint8"), (5, 7, 3)), "reward": (np.dtype("float32"), ())}

    def entry(name):
        size = int(rng.integers(6)) if name in fields else 1
        values = random_values(rng, size, *schema[name]) if name in schema else [f"é{rng.integers(9)}"] * size
        return values if name in fields else values[0]

    given = []
    with store.writer(fields=fields) as writer:
        for number in range(count):
            length, final = int(rng.choice([1, 2, 3, 9, 20]) if number else 9), rng.random() < 0.7
            episode = {}
            for name in [*schema, "note", "words"]:
                entries = int(rng.integers(1, 5)) if name == "scan" else length + (final and "observation" in name)
                dropped = rng.choice([0, 0, 0.3, 1]) if number and name != "action" else 0
                episode[name] = [None if rng.random() < dropped else entry(name) for _ in range(entries)]
            if number % 4 == 3:
                del episode["boxes"], episode["observation/state"]
            terminated = bool(rng.random() < 0.5)
            id = writer.add(episode, terminated=terminated)
            given.append({"id": id, "length": length, "terminated": terminated, **episode})
            if not number or rng.random() < 0.3:
                writer.flush()
    return given


def rewrite(store, version):
    """Write the tables again with plain Lance: in a format that cannot be mapped, or in 2.0 with tiny pages."""
    for path in Path(store.path).glob("*.lance"):
        old = lance.dataset(path)
        table, metadata = old.to_table(), old.metadata
        shutil.rmtree(path)
        shutil.rmtree(f"{store.path}/_rollstore/copies/{path.stem}", ignore_errors=True)  # the old table's
        new = lance.write_dataset(table.schema.empty_table(), path, data_storage_version=version)
        reader = pa.RecordBatchReader.from_batches(table.schema, table.to_batches(max_chunksize=3))
        can_size_pages = "max_page_bytes" in inspect.signature(write_fragments).parameters  # Older releases cannot.
        tiny_pages = {"data_cache_bytes": 64, "max_page_bytes": 48} if can_size_pages else {}
        fragments = write_fragments(reader, new, max_rows_per_file=9, **tiny_pages)
        new = lance.LanceDataset.commit(new, lance.LanceOperation.Append(fragments), read_version=new.version)
        new.update_metadata(metadata)


def as_numpy(value):
    if str(getattr(value, "dtype", "")) == "torch.bfloat16":
        return value.float().numpy().astype(ml_dtypes.bfloat16)
    return value.numpy() if hasattr(value, "numpy") else value


def assert_same(got, expected, place=""):
    """Equal in structure, dtype, shape and value."""
    got, expected = as_numpy(got), as_numpy(expected)
    if isinstance(expected, dict):
        assert sorted(got) == sorted(expected), place
        for key in expected:
            assert_same(got[key], expected[key], f"{place}/{key}")
    elif isinstance(expected, list):
        assert isinstance(got, list) and len(got) == len(expected), place
        for pair in zip(got, expected, strict=True):
            assert_same(*pair, place)
    elif isinstance(expected, np.ndarray):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape), place
        assert got.tobytes() == expected.tobytes(), f"{place}: {got.ravel()[:20]} != {expected.ravel()[:20]}"
    else:
        assert got == expected, place


def assert_holds(episode, given):
    assert_same({name: episode.get(name) for name in given}, given)


def picture(colour=(200, 30, 30), size=(12, 8), format="PNG"):
    file = io.BytesIO()
    Image.new("RGB", size, colour).save(file, format)
    return file.getvalue()


def environment():
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))}


def run_python(code, *arguments, check=True, timeout=300):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, env=environment(), timeout=timeout)
    assert result.returncode == 0 or not check, result.stderr
    return result


def command(*arguments):
    return [sys.executable, "-m", "rollstore_cli", *map(str, arguments)]


def cli(*arguments, code=0, **options):
    result = subprocess.run(
        command(*arguments), capture_output=True, text=True, env=environment(), timeout=300, **options
    )
    assert "Traceback" not in result.stderr, result.stderr
    assert result.returncode == code, result.stderr
    return result


def run_script(path, *arguments, **options):
    command = [sys.executable, *map(str, (path, *arguments))]
    result = subprocess.run(command, capture_output=True, text=True, env=environment(), timeout=400, **options)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result


def tiny_language_model(folder):
    """An untrained GPT-2 with a token for each printable character, saved as the Hugging Face hub would have it."""
    import string

    import tokenizers
    import torch
    import transformers

    vocabulary = {token: at for at, token in enumerate(["<eos>", *string.printable])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>").save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"n_embd": 256, "n_layer": 1, "n_head": 2, "n_positions": 64, "vocab_size": len(vocabulary)}
    transformers.GPT2LMHeadModel(transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **sizes)).save_pretrained(
        folder
    )
    return folder


def distilgpt2():
    """The folder of a real pretrained model. Another process downloads it, since this one is offline."""
    name, files = "distilbert/distilgpt2", ["*.json", "model.safetensors"]
    code = f"import huggingface_hub as hub; print(hub.snapshot_download({name!r}, allow_patterns={files}))"
    online = os.environ | {"HF_HUB_OFFLINE": "0"}
    done = subprocess.run([sys.executable, "-c", code], env=online, capture_output=True, text=True, timeout=600)
    if done.returncode:
        assert not os.environ.get("CI"), done.stderr
        pytest.skip(f"{name} could not be downloaded")
    return done.stdout.splitlines()[-1]


def sample(name):
    """Public data that is kept beside the checkout."""
    path = ROOT.parent / "shared/data" / name
    if not path.exists():
        assert not os.environ.get("CI"), f"CI needs the sample data {name} in ../shared/data"
        pytest.skip(f"the sample data {name} is not in ../shared/data")
    return path


def ramp_frames(count, shape=(48, 64, 3), first=0):
    """Frame n is the grey level 10 + 6n, so that it can be told from its neighbours after lossy coding."""
    levels = (10 + 6 * np.arange(first, first + count)) % 246
    return np.broadcast_to(levels.astype(np.uint8).reshape(-1, *[1] * len(shape)), (count, *shape)).copy()


def assert_ramp(frames, numbers):
    levels = np.asarray(frames).reshape(len(frames), -1).mean(1)
    np.testing.assert_allclose(levels, (10 + 6 * np.asarray(numbers)) % 246, atol=2.6)


class Server:
    """`rollstore serve` or `rollstore view` in a process of its own, with a client for it."""

    def __init__(self, name, path, log):
        self._arguments, self.log, self.port = (name, path), log, free_ports(1)[0]
        self.url = f"http://127.0.0.1:{self.port}"
        self.client = httpx.Client(base_url=self.url, timeout=60, trust_env=False)
        self.process = self.start()
        self.wait()

    def start(self):
        with open(self.log, "a") as log:
            return subprocess.Popen(
                command(*self._arguments, "--port", self.port), env=environment(), stderr=log, stdout=log
            )

    def wait(self):
        while self.process.poll() is None:
            with contextlib.suppress(httpx.TransportError):
                return self.client.get("/")
            time.sleep(0.05)
        raise AssertionError(self.log.read_text())

    def kill_and_restart(self, overlap=0):
        """overlap: for how many seconds the successor is already waiting for the port."""
        old, self.process = self.process, self.start()
        time.sleep(overlap)
        old.kill()
        old.wait()
        self.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.close()
        self.process.terminate()
        self.process.wait()
        assert "Traceback" not in self.log.read_text(), self.log.read_text()


def depth_frames(count, height=24, width=32):
    """uint16 millimetres: a slanted wall with a sensor's noise, a box that moves, and a corner with no reading."""
    rows, columns = np.mgrid[:height, :width]
    frames = 1500 + 7 * rows + 3 * columns + np.random.default_rng(0).integers(4, size=(count, height, width))
    for at, frame in enumerate(frames):
        frame[height // 3 : height // 2, at % width :][:, : width // 4] -= 700
    frames[:, : height // 4, : width // 4] = 0
    return frames.astype(np.uint16)
