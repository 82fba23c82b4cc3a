"""Which kind of chat or agent log a record belongs to."""

from collections.abc import Collection

MARKER = "_rollstore"  # in an exported record: what it takes to give its values their columns again
CHAT, VERIFIERS, TRACES, NEMO, ATIF = "chat", "verifiers", "verifiers traces", "NeMo Gym", "ATIF"


def kind_of(keys: Collection[str]) -> str | None:
    """keys: those of a record, or the columns of a table of records."""
    if MARKER in keys:
        return CHAT
    if {"schema_version", "agent", "steps"}.issubset(keys):
        return ATIF
    if {"responses_create_params", "response"}.issubset(keys):
        return NEMO
    if "task" in keys and ("traces" in keys or {"nodes", "agent"}.issubset(keys)):
        return TRACES
    if "prompt" in keys and ("example_id" in keys or {"id", "task", "answer", "completion"}.issubset(keys)):
        return VERIFIERS if "completion" in keys or "reward" in keys else None
    return CHAT if "messages" in keys or {"prompt", "completion"}.issubset(keys) else None
