"""Slow, obvious versions of the datasets, over episodes given as dicts. Each returns a list of items."""

import itertools
import statistics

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


def clock(episode, axis):
    """The times of an axis and its period, or None."""
    name = "timestamp" if axis == "step" else f"{axis}/time"
    if name not in episode:
        return (
            ([step / episode["fps"] for step in range(episode["length"])], 1 / episode["fps"])
            if axis == "step"
            else None
        )
    times = [float(time) for time in episode[name]]
    gaps = [later - earlier for earlier, later in itertools.pairwise(times) if later > earlier]
    if gaps:
        long = max(sorted(gaps)[: -3 - len(gaps) // 50], default=min(gaps))
        return times, statistics.median_low(gap for gap in gaps if gap >= long / 20)
    return times, 1 / episode["fps"] if axis == "step" else clock(episode, "step")[1]


def matched(times, period, now, target, match, tolerance):
    """The entry for a time, or None for a blank, and whether it is near enough."""
    earlier = max((at for at, time in enumerate(times) if time <= target), default=None)
    later = min((at for at, time in enumerate(times) if time > target), default=None)
    if match == "before" and earlier is None:
        return 0 if times[0] <= now else None, False
    choices = [earlier] if match == "before" else [at for at in (earlier, later) if at is not None]
    entry = min(choices, key=lambda at: abs(times[at] - target))
    distance = abs(times[entry] - target)
    if tolerance is not None:
        return entry, distance <= tolerance
    is_in_ordinary_gap = None not in (earlier, later) and times[later] - times[earlier] <= 1.5 * period
    return entry, is_in_ordinary_gap or (distance < period if match == "before" else distance <= period / 2)


def timed_window(episodes, episode, name, step, seconds, match, tolerance):
    """Fields named `imu/...` lie on that axis. The entries, and their mask."""
    axis = "imu" if name.startswith("imu/") else "step"
    if name not in episode or not len(episode[name]) or not clock(episode, axis):
        return [blank(episodes, name)] * len(seconds), [False] * len(seconds)
    (times, period), now = clock(episode, axis), clock(episode, "step")[0][step]
    times = [*times, times[-1] + period][: len(episode[name])]
    found = [
        (step, True) if axis == "step" and not offset else matched(times, period, now, now + offset, match, tolerance)
        for offset in seconds
    ]
    return [blank(episodes, name) if at is None else episode[name][at] for at, _ in found], [ok for _, ok in found]


def timed_windows(episodes, offsets, pad, match, tolerance):
    items = []
    for episode in episodes:
        own, fitting = [], {name: [] for name in offsets}
        for step in range(episode["length"]):
            own.append(item := {"key": np.array([episode["id"], step])})
            for name, seconds in offsets.items():
                values, mask = timed_window(episodes, episode, name, step, seconds, match, tolerance)
                item[name], item[f"{name}_mask"] = stack(values), np.array(mask)
                if pad or all(mask) or name not in episode:
                    fitting[name].append(step)
        if all(fitting.values()):
            items += own[max(map(min, fitting.values())) : min(map(max, fitting.values())) + 1]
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


def mixed(parts, numbers, indices):
    """The batch whose rows are item `indices[i]` of part `numbers[i]`. An item's arrays all have their masks."""
    rows = [parts[number][index] for number, index in zip(numbers, indices, strict=True)]
    keys = [row["key"] + [number * 10**12, 0] for number, row in zip(numbers, rows, strict=True)]
    found = {"dataset": np.array(numbers, np.int64), "key": np.stack(keys)}
    examples = [part[0] for part in parts]
    for name in {name for item in examples for name in item if name != "key" and not name.endswith("_mask")}:
        having = [item for item in examples if name in item]
        shapes = {np.shape(item[name]) for item in having}
        shape = tuple(map(max, zip(*shapes, strict=True)))
        rank = len(shape) if len(shapes) > 1 else max(np.ndim(item.get(f"{name}_mask", True)) for item in having)
        values = np.zeros((len(rows), *shape), np.result_type(*(item[name] for item in having)))
        mask = np.zeros((len(rows), *shape[:rank]), bool)
        for at, row in enumerate(rows):
            own = np.asarray(row.get(f"{name}_mask", True))
            for place in np.ndindex(np.shape(row[name])) if name in row else ():
                values[at, *place], mask[at, *place[:rank]] = row[name][place], own[place[: own.ndim]]
        found[name], found[f"{name}_mask"] = values, mask
    return found


def shuffled(key, total, place):
    """What a sampler's shuffle of range(total) holds at a place: a Feistel network over SplitMix64."""

    def bits(position):
        value = (key + (position + 1) * 0x9E3779B97F4A7C15) % 2**64
        value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        value = (value ^ value >> 27) * 0x94D049BB133111EB % 2**64
        return value ^ value >> 31

    side = next(2**half for half in range(3, 32) if 4**half >= total)
    while True:
        left, right = divmod(place, side)
        for turn in range(6):
            left, right = right, left ^ bits(right * 8 + turn) % side
        if (place := left * side + right) < total:
            return place
