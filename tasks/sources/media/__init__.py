"""Audio and video files, which are decoded as streams."""
