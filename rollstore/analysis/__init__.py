"""Figures about a snapshot: sizes, statistics, signs of bad data and advantages."""
