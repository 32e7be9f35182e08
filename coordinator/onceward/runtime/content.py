"""Making text and images from users, models and tools fit to store, within the stated limits."""

from collections.abc import Iterable

from onceward.core.calls import Result
from onceward.core.history import clip
from onceward.runtime.errors import LimitExceeded
from onceward_eventlog.values import ImageRef, Outcome, digest_of
from onceward_tools import Image, Rendered

MAX_PROMPT_CHARS = 8_000_000
MAX_RESULT_CHARS = 64_000_000
SHOWN_RESULT_CHARS = 50_000  # unless the agent says otherwise
MAX_NAME_CHARS = 200
MAX_IMAGES = 100


def clean(text: str) -> str:
    """Join surrogates that a stream split, and spell out those that have no partner."""
    if type(text) is str and text.isascii():
        return text
    joined = text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "surrogatepass")
    return joined.encode("utf-8", "backslashreplace").decode()


def checked_text(text: str, what: str, limit: int = MAX_PROMPT_CHARS, *, blank: bool = False) -> str:
    if not isinstance(text, str):
        raise TypeError(f"{what} must be a str, not {type(text).__name__}")
    if len(text) > limit:
        raise LimitExceeded(f"{what} has {len(text):,} characters, and the limit is {limit:,}")
    if not blank and (not text or text.isspace()):
        raise ValueError(f"{what} must not be empty")
    return clean(text)


def store_images(images: Iterable[Image], blobs: dict[str, bytes]) -> tuple[ImageRef, ...]:
    references = []
    for image in images:
        if not isinstance(image, Image):
            raise TypeError(f"an image must be an onceward.Image, not {type(image).__name__}")
        digest = digest_of(image.data)
        blobs[digest] = image.data
        references.append(ImageRef(image.media_type, digest))
    return tuple(references)


def pack(outcome: Outcome, rendered: Rendered, shown_chars: int) -> Result:
    """The model and the log's readers get a bounded text. The whole of a longer one is stored once."""
    text = clean(clip(rendered.text, MAX_RESULT_CHARS))
    if len(text) <= shown_chars and not rendered.images:
        return Result(outcome, text)
    blobs: dict[str, bytes] = {}
    images = store_images(rendered.images[:MAX_IMAGES], blobs)
    digest = None
    if len(text) > shown_chars:
        whole = text.encode()
        blobs[digest := digest_of(whole)] = whole
    text = clip(text, shown_chars)
    if len(rendered.images) > MAX_IMAGES:
        text += f"\n[{len(rendered.images) - MAX_IMAGES} images past the limit of {MAX_IMAGES} were left out]"
    return Result(outcome, text, digest, images, blobs)
