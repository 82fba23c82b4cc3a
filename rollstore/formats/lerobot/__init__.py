"""LeRobot datasets. LeRobot itself is not needed."""
