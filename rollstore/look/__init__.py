"""Episodes for people to look at: conversations, films, and signs of bad data."""
