"""One module for each library, so that each loads only in its own environment.

A contender is a function of the data's folder. It returns `step`, which is timed, and `check`, which runs a step
and asserts that the values are the source's.
"""
