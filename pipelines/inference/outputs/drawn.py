"""Pictures and videos with the boxes drawn."""

from contextlib import ExitStack
from pathlib import Path

import numpy as np

from kdet.pipelines.images.drawing import save_picture
from kdet.pipelines.images.video import video_writer
from kdet.pipelines.inference.outputs.job import (
    Passed,
    Stream,
    by_file,
    dispensable,
    growing,
    with_pixels,
)


def saving_pictures(predictions: Stream, folder: Path) -> Passed:
    """A picture of each image and an MP4 of each video, with the boxes drawn."""
    for first, group in by_file(predictions):
        if first.frame is None or isinstance(video := first.image, np.ndarray):
            with dispensable(first.image):
                save_picture(first.draw(), folder, first.stem_with_folders)
            yield first
            continue
        with ExitStack() as stack:
            write = None
            with dispensable(video), ExitStack() as opening:
                name = f"{Path(first.name).name}.mp4"
                path = opening.enter_context(growing(folder.joinpath(*first.folders, name), []))
                like = video if isinstance(video, Path) else video.rate
                write = opening.enter_context(video_writer(path, like, first.size))
                stack.push(opening.pop_all())
            for prediction, pixels in with_pixels(first, group):
                if write is not None:
                    write(np.asarray(prediction.draw(pixels)))
                yield prediction
            with dispensable(video):
                stack.close()
