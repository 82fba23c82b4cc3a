"""Request bodies: read within a limit, unpacked, and checked against the Atropos protocol."""

from typing import Annotated, Any, TypeVar

from fastapi import HTTPException, Request
from isal import isal_zlib  # It unpacks twice as quickly as zlib.
from pydantic import BaseModel, Field, FiniteFloat, ValidationError, field_validator

from rollstore.formats import atropos
from rollstore.formats.files import parse
from rollstore.schema.errors import InputError

MAX_BODY = 128 << 20
Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]
Count = Annotated[int, Field(ge=1, le=1 << 20)]
Name = Annotated[str, Field(max_length=4096)]
Model = TypeVar("Model", bound=BaseModel)


class Trainer(BaseModel):
    wandb_group: Name
    wandb_project: Name
    batch_size: Count
    max_token_len: Int64
    checkpoint_dir: Name
    save_checkpoint_interval: Int64
    starting_step: Annotated[int, Field(ge=-(2**62), lt=2**62)]
    num_steps: Int64


class Env(BaseModel):
    max_token_length: Int64
    desired_name: Name
    weight: FiniteFloat
    group_size: Count
    min_batch_allocation: Annotated[FiniteFloat, Field(ge=0, le=1e6)] | None = None


class EnvId(BaseModel):
    env_id: Int64


class Scored(BaseModel):
    """What upstream accepts, and what its own files hold besides: no score, and messages as plain text."""

    tokens: list[list[Int64]]
    masks: list[list[int]]
    scores: list[float | None]
    advantages: list[list[float]] | None = None
    ref_logprobs: list[list[float]] | None = None
    messages: list[list[dict[str, Any]] | str] | None = None
    generation_params: dict[str, Any] | None = None
    inference_logprobs: list[list[float]] | None = None
    overrides: list[dict] | None = None
    group_overrides: dict | None = None
    images: Any = None
    env_id: Int64 | None = None
    distill_token_ids: list[list[list[int]]] | None = None
    distill_logprobs: list[list[list[float]]] | None = None

    @field_validator("messages")
    @classmethod
    def _have_roles(cls, conversations: Any) -> Any:
        turns = (turn for each in conversations or () if isinstance(each, list) for turn in each)
        if not all("role" in turn and "content" in turn for turn in turns):
            raise ValueError("a message needs a 'role' and a 'content'")
        return conversations


def _too_large() -> HTTPException:
    return HTTPException(413, f"the body is over the limit of {MAX_BODY:,} bytes, packed or unpacked")


async def received(request: Request) -> bytes:
    headers = dict(reversed(request.scope["headers"]))
    if int(headers.get(b"content-length", 0)) > MAX_BODY:
        raise _too_large()
    is_packed = b"gzip" in headers.get(b"content-encoding", b"").lower()
    unpacker, pieces, size, sent = isal_zlib.decompressobj(31), [], 0, 0
    try:
        async for piece in request.stream():
            sent += len(piece)
            while piece and size <= MAX_BODY:
                if is_packed:
                    unpacker = isal_zlib.decompressobj(31) if unpacker.eof else unpacker  # gzip files can be joined
                    pieces.append(unpacker.decompress(piece, MAX_BODY + 1 - size))
                else:
                    pieces.append(piece)
                size, piece = size + len(pieces[-1]), unpacker.unused_data
            if max(sent, size) > MAX_BODY:
                raise _too_large()
        if is_packed and sent and not unpacker.eof:
            raise ValueError("it is cut short")
    except (ValueError, isal_zlib.error) as error:  # type: ignore[misc]  # Its stubs take the class for an instance.
        raise HTTPException(400, f"Invalid gzip payload: {error}") from None
    return b"".join(pieces)


def _refusal(place: tuple[Any, ...], message: str, kind: str = "value_error") -> HTTPException:
    return HTTPException(422, [{"type": kind, "loc": ["body", *place], "msg": message}])


def parsed(body: bytes) -> Any:
    try:
        return parse(body.decode("utf-8-sig", "surrogateescape"))
    except InputError as error:
        raise _refusal((), str(error), "json_invalid") from None


def checked(model: type[Model], value: Any, place: tuple[Any, ...] = ()) -> Model:
    try:
        return model.model_validate(value)
    except ValidationError as error:
        first = error.errors(include_input=False, include_url=False)[0]
        raise _refusal((*place, *first["loc"]), first["msg"], first["type"]) from None


def group(value: Any, place: tuple[Any, ...] = (), may_be_empty: bool = False) -> dict[str, Any]:
    """A posted group with every key that it came with."""
    scored = checked(Scored, value, place)
    if not scored.tokens and not may_be_empty:
        raise _refusal((*place, "tokens"), "the group has no rollouts")
    return dict(value) | {
        name: getattr(scored, name) for name in (*atropos.PER_TOKEN, "scores", "env_id") if name in value
    }
