"""Slow, obvious versions of the datasets, over episodes given as dicts. Each returns a list of items."""

import numpy as np


def blank(episodes, name):
    entries = next(episode[name] for episode in episodes if name in episode)
    return None if isinstance(entries, list) else np.zeros(entries.shape[1:], entries.dtype)


def stack(values):
    return np.stack(values) if isinstance(values[0], np.ndarray | np.generic) else values


def batch(items, indices):
    return {name: stack([items[index][name] for index in indices]) for name in items[0]}


def clamped(episodes, episode, name, steps):
    if name not in episode:
        return stack([blank(episodes, name)] * len(steps)), np.zeros(len(steps), bool)
    last = len(episode[name]) - 1
    return stack([episode[name][min(max(step, 0), last)] for step in steps]), np.array(
        [0 <= step <= last for step in steps]
    )


def transitions(episodes, names, n_step, gamma, frame_stack):
    items = []
    for episode in episodes:
        length = episode["length"]
        final = all(len(value) > length for name, value in episode.items() if name.startswith("observation"))
        last = length if final or episode["terminated"] else length - 1
        for step in range(last):
            ahead = min(n_step, last - step)
            ended = episode["terminated"] and step + ahead == length
            item = {"key": np.array([episode["id"], step]), "terminated": np.bool_(ended)}
            item["discount"] = np.float32(0 if ended else gamma**ahead)
            for name in names:
                places = {name: step, f"next_{name}": step + ahead} if name.startswith("observation") else {name: step}
                depth = frame_stack if name.startswith("observation") else 1
                for key, at in places.items():
                    values, mask = clamped(episodes, episode, name, range(at - depth + 1, at + 1))
                    item[key], item[f"{key}_mask"] = values if depth > 1 else values[0], mask[-1]
            rewards = episode["reward"]
            item["reward"] = rewards.dtype.type(sum(gamma**k * float(rewards[step + k]) for k in range(ahead)))
            items.append(item)
    return items


def windows(episodes, offsets, pad):
    items = []
    for episode in episodes:
        for step in range(episode["length"]):
            item, fits = {"key": np.array([episode["id"], step])}, True
            for name, each in offsets.items():
                steps = [step + offset for offset in each]
                item[name], item[f"{name}_mask"] = clamped(episodes, episode, name, steps)
                fits &= min(steps) >= 0 and max(steps) < len(episode.get(name, range(episode["length"])))
            if pad or fits:
                items.append(item)
    return items


def padded(episodes, chosen, name, width, value=0, side="right"):
    """One field of the chosen episodes and its mask."""
    rows, masks = [], []
    for episode in chosen:
        filler = blank(episodes, name)
        entries = episode.get(name, [] if filler is None else filler[None][:0])
        sides = (0, width - len(entries)) if side == "right" else (width - len(entries), 0)
        masks.append(np.pad(np.ones(len(entries), bool), sides))
        if filler is not None:
            before, after = (np.full((count, *filler.shape), value, filler.dtype) for count in sides)
            entries = np.concatenate([before, entries, after])
        rows.append(entries)
    return stack(rows), np.stack(masks)


def without_full_masks(values):
    """A mask that is true throughout says nothing, so a dataset may leave it out."""
    return {name: value for name, value in values.items() if not (name.endswith("_mask") and value.all())}
