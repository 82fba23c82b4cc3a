"""What a program can name: functions, members, commands and routes, described as JSON."""

import contextlib
import inspect
from pathlib import Path

import gymnasium
import typer

import rollstore as rs
from rollstore_cli.main import app
from tests.support import Server, fill

TRAINER = {
    "wandb_group": "group",
    "wandb_project": "project",
    "batch_size": 4,
    "max_token_len": 8,
    "checkpoint_dir": "checkpoints",
    "save_checkpoint_interval": 5,
    "starting_step": 3,
    "num_steps": 10,
}
ENV = {"max_token_length": 8, "desired_name": "sums", "weight": 1.0, "group_size": 2}
GROUP = {"tokens": [[1, 2, 3], [1, 4]], "masks": [[-100, 2, 3], [-100, 4]], "scores": [1.0, -0.5], "env_id": 0}
REQUESTS = [
    ("GET", "/", None),
    ("GET", "/info", None),
    ("GET", "/latest_example", None),
    ("POST", "/register-env", ENV),
    ("POST", "/register", TRAINER),
    ("GET", "/batch", None),
    ("POST", "/register-env", ENV),
    ("GET", "/wandb_info", None),
    ("GET", "/info", None),
    ("POST", "/scored_data", GROUP),
    ("POST", "/scored_data_list", [GROUP | {"scores": [0.0, 2.0]}, GROUP]),
    ("GET", "/status", None),
    ("GET", "/status-env", {"env_id": 0}),
    ("GET", "/latest_example", None),
    ("GET", "/batch", None),
    ("POST", "/disconnect-env", {"env_id": 0}),
    ("GET", "/reset_data", None),
    ("GET", "/status", None),
]


def parameters(function):
    """Each parameter as its name, its kind, and the repr of its default or None."""
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def _damage(folder):
    store = rs.open(folder / "damaged", create=True)
    fill(store, [3])
    for file in Path(store.path).glob("episodes.lance/data/*"):
        file.write_bytes(b"")
    return store.verify()[0]


@contextlib.contextmanager
def objects(folder):
    """One object of every kind that the API gives, by the name of its class or of the call that returns it."""
    store = rs.open(folder / "store", create=True)
    summary, snapshot = rs.ingest(store, "CartPole-v1", episodes=1, seed=0), store.select()
    steps, episodes = rs.Transitions(snapshot), rs.Episodes(snapshot)
    with (
        store.writer() as writer,
        rs.record(gymnasium.make("CartPole-v1"), store) as env,
        rs.record(gymnasium.make_vec("CartPole-v1", 2, "sync"), store) as envs,
        rs.ReplayBuffer(store, 100) as buffer,
    ):
        yield {
            "rollstore": rs,
            "Store": store,
            "Writer": writer,
            "Snapshot": snapshot,
            "Field": rs.Field(),
            "Pad": rs.Pad(),
            "Transitions": steps,
            "Windows": rs.Windows(snapshot, [0]),
            "Episodes": episodes,
            "ClipStream": rs.ClipStream(snapshot, 1),
            "EpisodeAwareSampler": rs.EpisodeAwareSampler(steps, 1),
            "PrioritizedSampler": rs.PrioritizedSampler(steps, 1),
            "TokenBudgetSampler": rs.TokenBudgetSampler(episodes, 999),
            "SumTree": rs.SumTree(1),
            "MiniBatchIterator": rs.MiniBatchIterator([], 1, 1),
            "ReplayBuffer": buffer,
            "begin()": writer.begin(),
            "record()": env,
            "record() of a vector": envs,
            "ingest()": summary,
            "export()": rs.export(snapshot, folder / "steps.parquet", "parquet"),
            "stats()": snapshot.stats("reward"),
            "verify()": _damage(folder),
        }


def info_keys(store):
    info = store.info()
    return {"store": list(info), "field": list(info["fields"][0])}


def commands():
    """Each command's arguments in order, and its options by flag. The command "" is `rollstore` itself."""
    root = typer.main.get_command(app)
    return {name: _command(command) for name, command in {"": root, **root.commands}.items()}


def _command(command):
    arguments, options = [], {}
    for each in command.params:
        described = {
            "required": each.required,
            "default": getattr(each.default, "value", each.default),
            "values": 0 if getattr(each, "is_flag", False) else each.nargs,
        }
        if each.param_type_name == "argument":
            arguments.append(described)
        else:
            options |= dict.fromkeys(each.opts, described)
    return {"arguments": arguments, "options": options}


def replies(folder):
    """What a real server answers to `REQUESTS`, with the type in place of the random `uuid`."""
    answers = []
    with Server("serve", rs.open(folder / "served", create=True).path, folder / "log") as server:
        for method, route, body in REQUESTS:
            reply = server.client.request(method, route, json=body)
            said = reply.json() if "json" in reply.headers["content-type"] else {"text": reply.text}
            if "uuid" in said:
                said["uuid"] = type(said["uuid"]).__name__
            answers.append({"request": f"{method} {route}", "status": reply.status_code, "body": said})
    return answers
