"""Logs of language models and agents: chat JSONL, verifiers, NeMo Gym and ATIF."""
