"""The audio formats that we name, and the way in which libsndfile opens them."""

from pathlib import Path

import soundfile

# For each suffix: libsndfile's name for the format, and the encoding that loses least in it.
FORMATS = {
    ".wav": ("WAV", "FLOAT"),
    ".w64": ("W64", "FLOAT"),
    ".rf64": ("RF64", "FLOAT"),
    ".aif": ("AIFF", "FLOAT"),
    ".aiff": ("AIFF", "FLOAT"),
    ".au": ("AU", "FLOAT"),
    ".caf": ("CAF", "FLOAT"),
    ".flac": ("FLAC", "PCM_24"),
    ".ogg": ("OGG", "VORBIS"),
    ".opus": ("OGG", "OPUS"),
    ".mp3": ("MP3", "MPEG_LAYER_III"),
}
BLOCK = 1 << 14  # Vorbis's encoder keeps a whole write on the stack.


def is_audio(path: str | Path) -> bool:
    return Path(path).suffix.lower() in FORMATS


class Sequential(soundfile.SoundFile):  # type: ignore[misc]
    def seekable(self) -> bool:
        """Else soundfile seeks after every read, which makes MP3's decoder drop samples."""
        return False
