"""MCAP recordings, and the bags of ROS 1 and 2."""
