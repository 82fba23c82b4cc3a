"""A persistent store for reinforcement-learning rollouts.

The names in `__init__.pyi` are the public API. Every module below is internal, but for those in `adapters`.
"""

import lazy_loader

__version__ = "0.1.0"
# Each name loads on first use, so that a program which only records or queries never waits for torch or numba.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
