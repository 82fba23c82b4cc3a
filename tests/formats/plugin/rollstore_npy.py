"""A folder for each episode, with a .npy file for each field."""

from functools import partial

import numpy as np


def detect(path):
    return any(path.glob("*/action.npy"))


def read(path):
    for folder in sorted(file.parent for file in path.glob("*/action.npy")):
        yield partial(load, folder)


def load(folder):
    fields = {file.stem: np.load(file, mmap_mode="r") for file in folder.glob("*.npy")}
    return fields, {"recording": folder.name}
