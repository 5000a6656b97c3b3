"""Single pictures: decoding, letterboxing, video, tiles, drawing and selective search."""
