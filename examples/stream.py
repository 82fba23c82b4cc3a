"""Stream one epoch of shuffled transitions from a store: python examples/stream.py STORE"""

import sys
import time

from torch.utils.data import DataLoader

import rollstore as rs

data = rs.Transitions(rs.open(sys.argv[1]).select(), n_step=3, frame_stack=4)
loader = DataLoader(data, batch_size=32, shuffle=True)
for name, values in next(iter(loader)).items():
    print(f"{name:17} {tuple(values.shape)!s:24} {values.dtype}")
start = time.perf_counter()
count = sum(len(batch["key"]) for batch in loader)
print(f"{count:,} transitions, {count / (time.perf_counter() - start):,.0f} a second")
