"""The register of what the machine can do."""

OPERATIONS = {}


def operation(when=lambda machine: True):
    """Register a method, which takes a `random.Random`, to be chosen `when` it has something to do."""

    def register(method):
        OPERATIONS[method.__name__] = when
        return method

    return register


def some(random, values):
    values = list(values)
    return random.sample(values, random.randint(1, min(len(values), 3)))


def listed(ids):
    return ", ".join(map(str, ids))
