"""Where a store lies: in a folder or in a bucket."""
