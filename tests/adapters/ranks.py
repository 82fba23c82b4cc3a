"""One rank of a GRPO run whose groups of four span two ranks: ranks.py MODEL STORE"""

import sys

import datasets
import trl

from rollstore.adapters.trl import log_rollouts
from tests.adapters import tiny


def first_token(completion_ids, **_):
    return [float(ids[0]) for ids in completion_ids]


model, store = sys.argv[1:]
config = tiny.grpo_config(f"{store}-out", per_device_train_batch_size=6, num_generations=4, ddp_backend="gloo")
data = datasets.Dataset.from_dict({"prompt": list("abcdef")})
trainer = trl.GRPOTrainer(model, first_token, config, data)
log_rollouts(trainer, store, rank=trainer.accelerator.process_index)
trainer.train()
