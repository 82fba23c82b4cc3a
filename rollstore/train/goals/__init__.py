"""Hindsight goals for transitions."""
