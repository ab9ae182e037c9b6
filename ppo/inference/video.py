"""Write frames to a GIF or an MP4."""

import contextlib
import math
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from ppo.errors import InputError, notice
from ppo.interfaces import PathLike
from ppo.utils.files import check_writable, replacing

# Browsers slow a quicker GIF down, and its frames are held in memory until the end.
GIF_FPS, GIF_FRAMES = 25, 1500

AddFrame = Callable[[np.ndarray], None]


def check_video_path(video: PathLike) -> Path:
    path = Path(video).expanduser()
    if path.suffix.lower() not in (".gif", ".mp4"):
        raise InputError(f"--video needs a name that ends in .gif or .mp4, not {str(video)!r}.")
    check_writable(path)
    return path


@contextlib.contextmanager
def open_video(path: Path, fps: float) -> Iterator[AddFrame]:
    writer = _gif if path.suffix.lower() == ".gif" else _mp4
    with replacing(path) as temporary, writer(temporary, fps) as add_frame:
        yield add_frame


@contextlib.contextmanager
def _gif(path: Path, fps: float) -> Iterator[AddFrame]:
    from PIL import Image

    every, seen = math.ceil(fps / GIF_FPS), 0
    frames: list[Image.Image] = []

    def add_frame(frame: np.ndarray) -> None:
        nonlocal seen
        if seen % every == 0 and len(frames) < GIF_FRAMES:
            frames.append(Image.fromarray(frame).quantize(method=Image.Quantize.FASTOCTREE))
        seen += 1

    yield add_frame
    if seen > every * GIF_FRAMES:
        notice(f"note: the GIF holds the first {every * GIF_FRAMES:,} steps. An MP4 has no limit.")
    duration = 1000 * every / fps
    frames[0].save(path, "GIF", save_all=True, append_images=frames[1:], duration=duration, loop=0)


@contextlib.contextmanager
def _mp4(path: Path, fps: float) -> Iterator[AddFrame]:
    import imageio_ffmpeg

    writer = None

    def add_frame(frame: np.ndarray) -> None:
        nonlocal writer
        # H.264 needs even sides.
        frame = np.pad(frame, [(0, frame.shape[0] % 2), (0, frame.shape[1] % 2), (0, 0)], "edge")
        if writer is None:
            options = {"fps": fps, "macro_block_size": 1, "output_params": ["-f", "mp4"]}
            writer = imageio_ffmpeg.write_frames(str(path), frame.shape[1::-1], **options)
            writer.send(None)
        writer.send(frame)

    try:
        yield add_frame
    finally:
        if writer:
            writer.close()
