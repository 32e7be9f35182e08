"""Neutral values, put into the forms that every provider accepts."""

import json
import re
from base64 import b64encode
from contextlib import suppress
from typing import Any

import msgspec

from onceward.models.protocol import Message, Request
from onceward_eventlog.values import ImageRef

Json = dict[str, Any]

_OBJECT = msgspec.json.Decoder(dict)
_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_-]")


def encode(body: Json) -> bytes:
    try:
        return msgspec.json.encode(body)
    except UnicodeEncodeError:
        # An opaque part holds half a surrogate pair. It goes back as the escape that it came as.
        return json.dumps(body).encode()


def well_formed(text: str) -> str:
    """Join the surrogate pairs that a stream split between events, and replace lone halves."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def not_blank(text: str) -> str:
    return text if text and not text.isspace() else "(empty)"


def call_name(name: str) -> str:
    """A model can invent a name that its own provider refuses to take back."""
    return _NOT_IN_A_NAME.sub("_", name)[:64] or "_"


def arguments_object(raw: str) -> Json:
    """A call's arguments. Broken ones are wrapped, because servers fail on them for ever."""
    with suppress(ValueError, RecursionError):
        return _OBJECT.decode(raw)
    return {"invalid_json": raw} if raw.strip() else {}


def arguments_text(raw: str) -> str:
    """As `arguments_object`, but sound arguments keep the model's own spelling."""
    try:
        _OBJECT.decode(raw)
    except (ValueError, RecursionError):
        return json.dumps(arguments_object(raw))
    return raw


def is_cut_off(raw: str) -> bool:
    """Whether this is the sound beginning of a JSON object, and no more."""
    for text in (raw, raw + "0"):  # the second finishes a number that breaks off at "-", "." or "e"
        try:
            _OBJECT.decode(text)
        except (ValueError, RecursionError) as error:
            if "truncated" in str(error):
                return raw.lstrip().startswith("{")
    return False


def image_base64(request: Request, image: ImageRef) -> str:
    return b64encode(request.images[image.digest]).decode()


def image_url(request: Request, image: ImageRef) -> str:
    return f"data:{image.media_type};base64,{image_base64(request, image)}"


def own_payload(message: Message, origin: str) -> Any:
    """The message's opaque part if it came from `origin`, or else None."""
    if message.opaque is None or message.opaque.origin != origin:
        return None
    return json.loads(message.opaque.payload)
