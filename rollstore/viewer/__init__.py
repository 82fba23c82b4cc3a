"""The web page for browsing, playing and marking episodes."""
