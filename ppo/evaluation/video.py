"""Write frames to a GIF or an MP4."""

import contextlib
import math
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, cast

import numpy as np

from ppo.errors import RunError, notice
from ppo.utils.files import replacing

# Browsers slow a quicker GIF down, and its frames are held in memory until the end.
GIF_FPS, GIF_FRAMES = 25, 1500
# A frame with both sides below the first, such as a pixel for each cell, grows to the second.
TINY_SIDE, ENLARGED_SIDE = 128, 400

AddFrame = Callable[[np.ndarray], None]


@contextlib.contextmanager
def open_video(path: Path, fps: float) -> Iterator[AddFrame]:
    writer = _gif if path.suffix.lower() == ".gif" else _mp4
    with replacing(path) as temporary, writer(temporary, fps) as add_frame:
        yield lambda frame: add_frame(_enlarged(frame))


def _enlarged(frame: np.ndarray) -> np.ndarray:
    side = max(frame.shape[:2])
    if side >= TINY_SIDE:
        return frame
    times = ENLARGED_SIDE // side
    return frame.repeat(times, axis=0).repeat(times, axis=1)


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
    with contextlib.ExitStack() as stack:
        encode: Callable[[bytes], object] | None = None

        def add_frame(frame: np.ndarray) -> None:
            nonlocal encode
            # H.264 needs even sides.
            margins = [(0, frame.shape[0] % 2), (0, frame.shape[1] % 2), (0, 0)]
            frame = np.pad(frame, margins, "edge")
            encode = encode or stack.enter_context(_ffmpeg(path, fps, *frame.shape[:2]))
            encode(frame.tobytes())

        yield add_frame


@contextlib.contextmanager
def _ffmpeg(path: Path, fps: float, height: int, width: int) -> Iterator[Callable[[bytes], object]]:
    """Not through imageio-ffmpeg's writer, which never looks at the exit status."""
    import imageio_ffmpeg

    source = f"-f rawvideo -pix_fmt rgb24 -s {width}x{height} -r {fps} -i -"
    options = f"-y -v error {source} -pix_fmt yuv420p -crf 25 -f mp4".split()
    words = [imageio_ffmpeg.get_ffmpeg_exe(), *options, str(path.absolute())]
    with tempfile.TemporaryFile() as log:
        # In a session of its own, so that Ctrl-C reaches us alone.
        encoder = subprocess.Popen(
            words, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True
        )
        pipe = cast(IO[bytes], encoder.stdin)

        def encode(data: bytes) -> None:
            with contextlib.suppress(BrokenPipeError):  # its exit status will say why
                pipe.write(data)

        try:
            yield encode
        finally:
            encoder.communicate()
        if encoder.returncode:
            log.seek(0)
            said = log.readline().decode(errors="replace").strip()
            raise RunError(f"ffmpeg ended with status {encoder.returncode}. {said}".strip())
