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


class Sparse:
    """The same for ragged and missing entries. An item's entry is a pair of a value or None, and whether it is real."""

    def __init__(self, episodes, ragged):
        self.episodes, self.ragged = episodes, ragged

    def entry(self, episode, name, step):
        entries = episode.get(name, [None])
        value = entries[min(max(step, 0), len(entries) - 1)]
        return value, value is not None and 0 <= step < len(entries)

    def transitions(self, names, n_step, gamma, frame_stack):
        items = []
        for episode in self.episodes:
            length = episode["length"]
            last = length if len(episode["observation/points"]) > length or episode["terminated"] else length - 1
            for step in range(last):
                ahead = min(n_step, last - step)
                item = {name: self.entry(episode, name, step) for name in names}
                for name in (name for name in names if name.startswith("observation")):
                    for key, at in ((name, step), (f"next_{name}", step + ahead)):
                        frames = [self.entry(episode, name, max(at - back, 0)) for back in reversed(range(frame_stack))]
                        item[key] = frames if frame_stack > 1 else frames[0]
                rewards, item["reward"] = episode["reward"][step : step + ahead], (None, False)
                if all(reward is not None for reward in rewards):
                    item["reward"] = np.float32(sum(gamma**k * float(each) for k, each in enumerate(rewards))), True
                items.append(item)
        return items

    def windows(self, offsets):
        return [
            {name: [self.entry(episode, name, step + offset) for offset in each] for name, each in offsets.items()}
            for episode in self.episodes
            for step in range(episode["length"])
        ]

    def arrays(self, name, pairs, fill=0):
        """The values and the mask of a list of pairs, or of a list of lists of them."""
        shape = (len(pairs), len(pairs[0])) if isinstance(pairs[0], list) else (len(pairs),)
        flat = [pair for row in pairs for pair in row] if len(shape) > 1 else pairs
        example = next(value for value in self.episodes[0][name] if name not in self.ragged or len(value))
        mask = np.array([is_real for _, is_real in flat]).reshape(shape)
        if isinstance(example, str | list):
            return [[value for value, _ in row] if len(shape) > 1 else row[0] for row in pairs], mask
        if name not in self.ragged:
            values = [np.full_like(example, fill) if value is None else value for value, _ in flat]
            return np.stack(values).reshape(*shape, *example.shape), mask
        longest = max(0 if value is None else len(value) for value, _ in flat)
        values = np.full((*shape, longest, *example.shape[1:]), fill, example.dtype)
        mask = np.zeros((*shape, longest), bool)
        for place, (value, is_real) in zip(np.ndindex(shape), flat, strict=True):
            if value is not None:
                values[place][: len(value)], mask[place][: len(value)] = value, is_real
        return values, mask

    def batch(self, items, indices):
        batch = {}
        for key in items[0]:
            pairs = [items[index][key] for index in indices]
            batch[key], batch[f"{key}_mask"] = self.arrays(key.removeprefix("next_"), pairs)
        return batch
