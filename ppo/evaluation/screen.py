"""Show an environment's frames in a window, or record them, or both."""

import base64
import contextlib
import ctypes.util
import functools
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from gymnasium.envs.registration import load_env_creator

from ppo.errors import InputError, RunError, describe, notice
from ppo.evaluation.playing import Watch
from ppo.evaluation.saved_env import EnvSettings
from ppo.evaluation.video import AddFrame, open_video
from ppo.interfaces import PathLike
from ppo.report.progress import in_notebook
from ppo.utils.files import output_file
from ppo.utils.importing import accepts
from ppo.vector.making.factory import EnvFactory
from ppo.vector.making.registry import find_env
from ppo.vector.parallel import parallelEnv

DEFAULT_FPS = 30
SMALLEST_WINDOW = 400
UNSEEN = "offscreen"  # the SDL driver for videos, which keeps SDL from looking for a display
USE_VIDEO = "Use --video policy.gif instead."
NO_FRAMES = (
    "the environment draws nothing to show: its render() must return an RGB array when it is "
    'made with render_mode="rgb_array".'
)


class WindowClosedError(Exception):
    """The user has seen enough."""


class NothingToShowError(InputError):
    """The environment has no frames, or the display no windows."""


def has_display() -> bool:
    if sys.platform in ("darwin", "win32"):
        return "SSH_CONNECTION" not in os.environ
    return any(os.environ.get(name) for name in ("DISPLAY", "WAYLAND_DISPLAY"))


class Screen:
    def __init__(self, window: bool, video: PathLike | None) -> None:
        self._viewer = (_inline_gif if in_notebook() else _window) if window else None
        can_show = has_display() or os.environ.get("SDL_VIDEODRIVER", UNSEEN) != UNSEEN
        if self._viewer is _window and not can_show:
            raise InputError(f"there is no display for --render. {USE_VIDEO}")
        self.video = output_file(video, (".gif", ".mp4"), "--video") if video else None
        self.failure: str | None = None
        self._size: tuple[int, ...] | None = None

    @contextlib.contextmanager
    def showing(self, envs: parallelEnv) -> Iterator[Watch]:
        """Yields the function that captures a frame."""
        env_info = envs.stepper.env_info
        fps = env_info.metadata.get("render_fps") or DEFAULT_FPS
        with contextlib.ExitStack() as windows, contextlib.ExitStack() as videos:
            film = videos.enter_context(open_video(self.video, fps)) if self.video else None
            show = None
            if self._viewer and env_info.render_mode != "human":
                show = windows.enter_context(self._viewer(fps))
            yield functools.partial(self._capture, envs, film, show)
            with self._noting_failure():
                videos.close()

    def _capture(self, envs: parallelEnv, film: AddFrame | None, show: AddFrame | None) -> None:
        if not (film or show):
            return
        frame = self._as_rgb(_rendered(envs))
        if film and not self.failure:
            with self._noting_failure():
                film(frame)
        if show:
            show(frame)

    def _as_rgb(self, frame: np.ndarray) -> np.ndarray:
        """uint8 (H, W, 3), of the first frame's size."""
        if frame.dtype.kind == "f" and frame.max() <= 1:
            frame = frame * 255
        frame = np.atleast_3d(frame).astype(np.uint8, copy=False)
        frame = frame[..., :3] if frame.shape[2] >= 3 else frame[..., :1].repeat(3, axis=2)
        self._size = self._size or frame.shape[1::-1]
        if frame.shape[1::-1] != self._size:
            from PIL import Image

            frame = np.asarray(Image.fromarray(frame).resize((self._size[0], self._size[1])))
        return np.ascontiguousarray(frame)

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        """The episodes are still played and scored when the video can't be written."""
        try:
            yield
        except Exception as error:
            self.failure = self.failure or f"{self.video} could not be written: {describe(error)}"


def _rendered(envs: parallelEnv) -> np.ndarray:
    try:
        frame = np.asarray(envs.call("render")[0])
    except (RunError, ValueError, IndexError) as error:
        # A render() that fails keeps its traceback. From a worker only the text arrives.
        if isinstance(error, RunError) and "NotImplementedError" not in str(error):
            raise
        raise NothingToShowError(NO_FRAMES) from None
    if frame.dtype.kind not in "iuf" or frame.ndim not in (2, 3) or not frame.size:
        raise NothingToShowError(NO_FRAMES)
    return frame


def renderable(settings: EnvSettings, screen: Screen) -> EnvSettings:
    """Have the environment draw frames, or else open its own window."""
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    if not has_display() and sys.platform == "linux":
        os.environ.setdefault("SDL_VIDEODRIVER", UNSEEN)
        # MuJoCo draws through a window unless it is told of a library that needs none.
        for library in filter(ctypes.util.find_library, ("OSMesa", "EGL")):
            os.environ.setdefault("MUJOCO_GL", library.lower())
    if settings.backend != "subprocess":
        if _backend_draws(settings):
            return _in_mode(settings, "rgb_array")
        notice(
            f"note: --backend {settings.backend} can't draw {settings.env}, so these episodes are "
            "played on the subprocess backend, where they may score differently."
        )
        settings = settings._replace(backend="subprocess")
    modes = EnvFactory(settings.env).render_modes()
    if modes is None:
        return settings
    if "human" in modes and "rgb_array" not in modes and not screen.video:
        return _in_mode(settings, "human")
    settings = _in_mode(settings, "rgb_array")
    if modes and "rgb_array" not in modes:  # some draw all the same, and others refuse to be made
        try:
            settings.open(1, 0).close()
        except RunError as error:
            reason = str(error).splitlines()[-1]
            raise NothingToShowError(f"{NO_FRAMES} It lists {list(modes)}, and {reason}") from None
    return settings


def _in_mode(settings: EnvSettings, mode: str) -> EnvSettings:
    return settings._replace(env_kwargs={**settings.env_kwargs, "render_mode": mode})


def _backend_draws(settings: EnvSettings) -> bool:
    if settings.backend == "envpool":
        return True
    creator = getattr(find_env(settings.env), "vector_entry_point", None)
    creator = load_env_creator(creator) if isinstance(creator, str) else creator
    return creator is not None and accepts(creator, "render_mode")


@contextlib.contextmanager
def _inline_gif(fps: float) -> Iterator[AddFrame]:
    """In a notebook, whose kernel may be on another machine than its reader."""
    with tempfile.TemporaryDirectory() as folder:
        with open_video(path := Path(folder, "episode.gif"), fps) as add_frame:
            yield add_frame
        source = f"data:image/gif;base64,{base64.b64encode(path.read_bytes()).decode()}"
    shown = {"text/html": f'<img src="{source}" alt="the episodes">', "text/plain": "<episodes>"}
    sys.modules["IPython"].display.display(shown, raw=True)


@contextlib.contextmanager
def _window(fps: float) -> Iterator[AddFrame]:
    """Our own window and not the environment's, most of which ignore their close button."""
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    import pygame

    try:
        pygame.display.init()
    except pygame.error as error:
        raise NothingToShowError(f"can't open a window: {error}. {USE_VIDEO}") from None
    clock, window = pygame.time.Clock(), None

    def show(frame: np.ndarray) -> None:
        nonlocal window
        picture = pygame.surfarray.make_surface(frame.swapaxes(0, 1))
        picture = pygame.transform.scale_by(picture, max(1, SMALLEST_WINDOW // max(frame.shape)))
        if window is None:
            window = pygame.display.set_mode(picture.get_size())
            pygame.display.set_caption("ppo evaluate (Esc closes)")
        window.blit(picture, (0, 0))
        pygame.display.flip()
        for event in pygame.event.get():
            if event.type == pygame.QUIT or getattr(event, "key", None) == pygame.K_ESCAPE:
                raise WindowClosedError
        clock.tick(fps)

    try:
        yield show
    finally:
        pygame.display.quit()
