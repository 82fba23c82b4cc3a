"""The Atropos rollout API's routes, over an `Exchange`."""

import gc
import json
import socket
import uuid
from collections import Counter
from typing import Any

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.middleware.gzip import GZipMiddleware
from fastapi.responses import JSONResponse, PlainTextResponse
from fastapi.routing import APIRoute

from rollstore import listening
from rollstore.schema.errors import InputError, RollstoreError
from rollstore.server import bodies, matrices, plain
from rollstore.server.exchange import Exchange, log
from rollstore.store import Store, database_of
from rollstore.write.recovery import patiently

LEAST_WEIGHT = 0.01
_INLINE_BYTES = 1 << 20  # A larger body is read on a thread, so that it holds up no other request.
_PREDECESSOR_SECONDS = 3.0  # One that is shutting down lets go of the port before it lets go of the store.
_EMPTY = ("tokens", "masks", "scores", "advantages", "ref_logprobs", "generation_params", "inference_logprobs")


def run(store: Store, listener: socket.socket) -> None:
    folder = database_of(store).writable().folder
    with patiently(lambda: folder.sole("serve"), _PREDECESSOR_SECONDS) as is_free:
        if not is_free:
            raise RollstoreError(f"another server is already serving {store.path}")
        matrices.prepare()
        exchange = Exchange(store)
        gc.freeze()  # Otherwise every full collection walks through all that the libraries have loaded.
        try:
            url, step, waiting = listening.url_of(listener), exchange.state["step"], exchange.waiting.total()
            log.info(f"serving run {exchange.run} at {url}: step {step}, {waiting} groups wait")
            names = {"localhost", "host.docker.internal"} if listening.is_loopback(listener) else None
            listening.run(listening.guarded(_with_shortcut(_app(exchange), "/scored_data"), names), listener)
        finally:
            gc.unfreeze()
            exchange.close()


def _json(value: Any) -> Response:
    """With NaN and infinity written bare, as clients post them and as Python reads them."""
    return Response(json.dumps(value, separators=(",", ":")), media_type="application/json")


def _whole(group: dict[str, Any]) -> dict[str, Any]:
    return dict.fromkeys(bodies.Scored.model_fields) | group


async def _body(request: Request, model: type[bodies.Model]) -> bodies.Model:
    return bodies.checked(model, bodies.parsed(await bodies.received(request)))


async def _post(exchange: Exchange, body: bytes, is_list: bool) -> list[int | None]:
    is_quick = len(body) < _INLINE_BYTES
    posted = plain.groups(body, is_list) if is_quick else await run_in_threadpool(plain.groups, body, is_list)
    results = await exchange.post_plain(posted) if posted else None
    return results or await run_in_threadpool(_post_any, exchange, body, is_list)


def _post_any(exchange: Exchange, body: bytes, is_list: bool) -> list[int | None]:
    posted = bodies.parsed(body)
    if not is_list:
        return exchange.post([bodies.group(posted)])
    if not isinstance(posted, list):
        raise InputError("expected a list of groups")
    groups = [bodies.group(each, (at,), may_be_empty=True) for at, each in enumerate(posted)]
    filled = [group for group in groups if group["tokens"]]
    results = exchange.post(filled)
    if empty := len(groups) - len(filled):
        log.warning(f"{empty} of a list's {len(groups)} groups had no rollouts; the others are stored")
    return results + [None] * empty


def _failed(error: RollstoreError) -> Response:
    log.error(str(error))
    return JSONResponse({"detail": ascii(str(error))[1:-1]}, 422 if isinstance(error, InputError) else 503)


def _with_shortcut(app: FastAPI, path: str) -> listening.App:
    """FastAPI's middleware and routing take longer than it does to store a small group."""
    (route,) = (each.endpoint for each in app.routes if isinstance(each, APIRoute) and each.path == path)

    async def dispatch(scope: Any, receive: Any, send: Any) -> None:
        if scope["path"] != path or scope["method"] != "POST":
            return await app(scope, receive, send)
        try:
            response = await route(Request(scope, receive))
        except HTTPException as refusal:
            response = JSONResponse({"detail": refusal.detail}, refusal.status_code)
        except RollstoreError as error:
            response = _failed(error)
        await response(scope, receive, send)

    return dispatch


def _app(exchange: Exchange) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.add_middleware(GZipMiddleware, minimum_size=1000, compresslevel=1)

    @app.exception_handler(RollstoreError)
    async def failed(_: Request, error: RollstoreError) -> Response:
        return _failed(error)

    @app.get("/")
    async def root() -> Response:
        return _json({"message": "AtroposLib API"})

    @app.post("/register")
    async def register(request: Request) -> Response:
        await run_in_threadpool(exchange.register_trainer, (await _body(request, bodies.Trainer)).model_dump())
        return _json({"uuid": uuid.uuid4().int})

    @app.post("/register-env")
    async def register_env(request: Request) -> Response:
        env, state = await _body(request, bodies.Env), exchange.state
        if not state["started"]:
            return _json({"status": "wait for trainer to start"})
        number = await run_in_threadpool(exchange.register_env, env.model_dump())
        return _json(
            {
                "status": "success",
                "env_id": number,
                "wandb_name": (exchange.env(number) or {}).get("name"),
                "checkpoint_dir": state["trainer"]["checkpoint_dir"],
                "starting_step": state["step"],
                "checkpoint_interval": state["trainer"]["save_checkpoint_interval"],
                "num_steps": state["trainer"]["num_steps"],
            }
        )

    @app.post("/disconnect-env")
    async def disconnect_env(request: Request) -> Response:
        number = (await _body(request, bodies.EnvId)).env_id
        if exchange.env(number) is None:
            return _json({"status": "failure", "error": f"there is no environment {number}"})
        await run_in_threadpool(exchange.disconnect, number)
        return _json({"status": "success"})

    @app.get("/wandb_info")
    async def wandb_info() -> Response:
        trainer = exchange.state["trainer"] or {}
        return _json({"group": trainer.get("wandb_group"), "project": trainer.get("wandb_project")})

    @app.get("/info")
    async def info() -> Response:
        return _json({key: (exchange.state["trainer"] or {}).get(key, -1) for key in ("batch_size", "max_token_len")})

    @app.get("/batch")
    def batch() -> Response:
        if not exchange.state["trainer"]:
            return _json({"status": "error", "message": "Trainer not registered. Call /register first.", "batch": []})
        groups = exchange.batch()
        return _json({"batch": groups and [_whole(group) for group in groups]})

    @app.get("/latest_example")
    def latest_example() -> Response:
        group = exchange.latest()
        return _json(_whole(group) if group else {key: [] for key in (*_EMPTY, "messages", "images")})

    received = _json({"status": "received"})

    @app.post("/scored_data")
    async def scored_data(request: Request) -> Response:
        (buffered,) = await _post(exchange, await bodies.received(request), is_list=False)
        return received if buffered is None else _json({"status": "buffered", "buffer_size": buffered})

    @app.post("/scored_data_list")
    async def scored_data_list(request: Request) -> Response:
        results = await _post(exchange, await bodies.received(request), is_list=True)
        odd = [size for size in results if size is not None]
        reply = {"status": "received", "groups_processed": len(results)}
        return _json(reply | ({"buffered": len(odd), "last_buffer_size": odd[-1]} if odd else {}))

    @app.get("/status")
    async def status() -> Response:
        return _json({"current_step": exchange.state["step"], "queue_size": exchange.waiting.total()})

    @app.get("/status-env")
    async def status_env(request: Request) -> Response:
        number = (await _body(request, bodies.EnvId)).env_id
        if exchange.env(number) is None:
            raise HTTPException(404, f"there is no environment {number} in this run; register it with /register-env")
        return _json(env_status(exchange.state, exchange.waiting, number))

    @app.get("/reset_data")
    def reset_data() -> Response:
        exchange.reset()
        return PlainTextResponse("Reset successful")

    return app


def env_status(state: dict[str, Any], waiting: Counter[tuple[int | None, int]], number: int) -> dict[str, Any]:
    """The figures by which an environment paces itself. Others' rollouts count only beyond their minimum shares."""
    own, connected = state["envs"][number], {at: env for at, env in enumerate(state["envs"]) if env["connected"]}
    total = sum(env["max_token_length"] * max(env["weight"], 0) for env in connected.values())
    shares = {at: env["min_batch_allocation"] or 0 for at, env in connected.items()}
    largest = max((size for _, size in waiting), default=1)
    group_size = max([own["group_size"], *(size for env, size in waiting if env == number)])
    rollouts = Counter[int | None]()
    for (env, size), count in waiting.items():
        rollouts[env] += size * count
    mine, others = rollouts.pop(number, 0), 0
    for env, count in rollouts.items() if largest > 1 else ():
        owed = 0 if env is None else int(state["trainer"]["batch_size"] * shares.get(env, 0))
        others += max(-(-count // largest) * largest - owed, 0)
    return {
        "current_step": state["step"],
        "queue_size": (mine + others) // group_size,
        "unallocated_fraction": 1.0 - min(sum(shares.values()), 1.0),
        "self_queue_size": mine // group_size,
        "max_group_size": largest,
        "env_weight": max(own["max_token_length"] * own["weight"] / total if total else 0, LEAST_WEIGHT),
    }
