"""Draw text in any script, with whichever installed font has its letters."""

import contextlib
import os
import unicodedata
from collections.abc import Iterator

from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.text import Text

from ppo.errors import notice_once

PLACEHOLDERS = "LastResort"  # a font that has a box for every character


def add_fallback_fonts(figure: Figure) -> None:
    """Matplotlib takes each letter from the first of a text's families that has it."""
    texts = [text for text in figure.findobj(Text) if not text.get_text().isascii()]
    for text in texts:
        usual = font_manager.findfont(text.get_fontproperties())
        families, missing = _families_for(_missing(usual, set(text.get_text())))
        text.set_fontfamily([*text.get_fontfamily(), *families])
        if missing:
            letters = "".join(sorted(missing))
            notice_once(f"note: no installed font has {letters:.20}. Google's Noto fonts may.")


def _families_for(letters: set[str]) -> tuple[list[str], set[str]]:
    """Families that have the letters between them, and the letters that none has."""
    families: list[str] = []
    for family, path in _installed() if letters else ():
        if (rest := _missing(path, letters)) != letters:
            families, letters = [*families, family], rest
        if not letters:
            break
    return families, letters


def _missing(path: str, letters: set[str]) -> set[str]:
    font = font_manager.get_font(path)
    drawn = (c for c in letters if unicodedata.category(c) not in ("Cc", "Cf"))
    return {letter for letter in drawn if not font.get_char_index(ord(letter))}


def _installed() -> Iterator[tuple[str, str]]:
    """Each family with one of its files, the plainest first."""
    manager = font_manager.fontManager
    # Matplotlib lists the fonts once for good, and so lacks any that was installed since.
    for path in set(font_manager.findSystemFonts()) - {font.fname for font in manager.ttflist}:
        with contextlib.suppress(OSError, RuntimeError, ValueError):  # such as one of bitmaps
            manager.addfont(path)
    files: dict[str, str] = {}
    for font in sorted(manager.ttflist, key=_preference):
        if PLACEHOLDERS not in font.name.replace(" ", ""):
            files.setdefault(font.name, font.fname)
    return ((name, path) for name, path in files.items() if os.path.isfile(path))


def _preference(font: font_manager.FontEntry) -> tuple[bool, bool, str]:
    is_regular = font.style == "normal" and font.weight in (400, "normal")
    return not is_regular, "Sans" not in font.name, font.name
