"""Photos and video, as frames."""
