"""Pictures in prompts and tool results."""

import os
import re
from typing import Self

import attrs

MAX_IMAGE_BYTES = 5 * 1024 * 1024

_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"(?s)RIFF....WEBP",
}


def _media_type(data: bytes) -> str | None:
    return next((name for name, signature in _SIGNATURES.items() if re.match(signature, data)), None)


@attrs.frozen(repr=False)
class Image:
    """A PNG, JPEG, GIF or WebP picture of at most 5 MiB."""

    data: bytes
    media_type: str

    def __attrs_post_init__(self) -> None:
        # An image stays in history, so one that a provider refuses would fail every later request.
        if not isinstance(self.data, bytes):
            raise TypeError(f"image data must be bytes, not {type(self.data).__name__}")
        if self.media_type not in _SIGNATURES:
            raise ValueError(f"media type must be one of {', '.join(_SIGNATURES)}, not {self.media_type!r}")
        if len(self.data) > MAX_IMAGE_BYTES:
            raise ValueError(f"the image is larger than the limit of {MAX_IMAGE_BYTES:,} bytes")
        if _media_type(self.data) != self.media_type:
            raise ValueError(f"the data is not {self.media_type}")

    def __repr__(self) -> str:
        return f"Image({self.media_type}, {len(self.data):,} bytes)"

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Self:
        """Read a picture. Its first bytes give the media type, whatever the file is called."""
        with open(path, "rb") as file:
            data = file.read(MAX_IMAGE_BYTES + 1)
        media_type = _media_type(data)
        if media_type is None:
            raise ValueError(f"{os.fspath(path)} is not a PNG, JPEG, GIF or WebP image")
        return cls(data, media_type)
