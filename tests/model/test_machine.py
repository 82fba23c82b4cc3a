"""Random interleavings of everything that a store can do agree with a model in plain Python.

For a longer search, which also shrinks what it finds: ROLLSTORE_MODEL_EXAMPLES=500 pytest tests/model
"""

import os

from hypothesis import HealthCheck, Phase, settings
from hypothesis.stateful import run_state_machine_as_test

from tests.model.machine import REACHED, StoreMachine
from tests.model.operations import OPERATIONS

EXAMPLES = int(os.environ.get("ROLLSTORE_MODEL_EXAMPLES", 0))
SETTINGS = settings(
    max_examples=EXAMPLES or 8,
    stateful_step_count=50,
    phases=[Phase.generate, Phase.shrink] if EXAMPLES else [Phase.generate],
    derandomize=True,
    database=None,
    deadline=None,
    report_multiple_bugs=False,
    suppress_health_check=list(HealthCheck),
)


def test_a_store_agrees_with_the_model():
    run_state_machine_as_test(StoreMachine, settings=SETTINGS)
    assert min(REACHED[name] for name in OPERATIONS) >= 3, f"some operations were hardly tried: {REACHED}"
