"""Episodes for people to look at: conversations and films."""
