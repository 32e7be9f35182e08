"""Where a model is served and how to sign in there. Every secret lives in this module's `Endpoint`."""

import os
import re
from base64 import b64encode
from collections.abc import Callable, Mapping
from types import ModuleType
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from attrs import frozen

from onceward.models.faults import unusable

_ACCOUNT_HEADER = re.compile(r"auth|key|organization|project|workspace")
_SHORTEST_SECRET = 4  # blanking a value such as "1" would only garble messages


@frozen
class Provider:
    """An official SDK, and its conventions."""

    package: str
    load: Callable[[], ModuleType]  # holds a plain import statement, which application freezers can see
    client_class: str
    default_url: str
    url_variable: str
    key_variables: tuple[str, ...]


def check_url(url: str, source: str) -> None:
    try:
        parts = urlsplit(url)
        # An "@" past the host means that a "/", "?" or "#" in a password has cut the host short.
        misread = parts.port is not None and re.search(r"[^/]@", parts.path + parts.query + parts.fragment)
        valid = parts.scheme in ("http", "https") and parts.hostname and url.isprintable() and not misread
    except ValueError:
        valid = False
    if not valid:  # The URL may hold a password, so it is not quoted.
        raise ValueError(f"{source} must be an http or https URL, such as http://localhost:8080/v1")


class Endpoint:
    """A model's settings, completed from the environment."""

    def __init__(
        self, provider: Provider, base_url: str | None, api_key: str | None, headers: Mapping[str, str]
    ) -> None:
        url = base_url or os.environ.get(provider.url_variable)
        if api_key is None:
            api_key = next(filter(None, map(os.environ.get, provider.key_variables)), "")
        self.key = api_key.strip()
        if not url and not self.key:
            raise unusable(f"no API key: set {provider.key_variables[0]} or pass api_key=")
        url = url or provider.default_url
        try:
            check_url(url, provider.url_variable)
        except ValueError as error:
            raise unusable(str(error)) from None
        self.headers = {name.lower(): value.strip() for name, value in headers.items()}
        # The HTTP library would refuse these too, with an error that quotes them.
        if not all(text.isascii() and text.isprintable() for text in (self.key, *self.headers.values())):
            raise unusable("the API key or a header holds a line break or a character outside ASCII")

        parts = urlsplit(url)
        self.host = parts.netloc.rpartition("@")[2]
        self.url = f"{parts.scheme}://{self.host}{parts.path.rstrip('/')}"
        self.query = dict(parse_qsl(parts.query))
        user, password = unquote(parts.username or ""), unquote(parts.password or "")
        if user or password:  # moved out of the URL, which the HTTP library logs
            self.headers["authorization"] = "Basic " + b64encode(f"{user}:{password}".encode()).decode()

        # The SDK itself adds these headers, a `Name: value` a line.
        added = re.findall(":(.*)", os.environ.get(f"{provider.package.upper()}_CUSTOM_HEADERS", ""))
        words = [word for value in (*self.headers.values(), *added) for word in value.split()]
        secrets = {self.key, password or user, *self.query.values(), *words}
        secrets |= {quote(secret, safe="") for secret in secrets}
        self._secrets = sorted((s for s in secrets if len(s) >= _SHORTEST_SECRET), key=len, reverse=True)
        if parts.scheme == "http":
            # Local servers drop a kept connection just as it is reused, and a new one needs no handshake.
            self.headers.setdefault("connection", "close")

    def fingerprint(self, settings: object) -> str:
        """Tells URLs, accounts and `settings` apart. Too short to identify a key, and slow to guess at."""
        from hashlib import pbkdf2_hmac

        headers = sorted(item for item in self.headers.items() if _ACCOUNT_HEADER.search(item[0]))
        identity = ascii((self.url, self.key, sorted(self.query.items()), headers, settings))
        return pbkdf2_hmac("sha256", identity.encode(), b"onceward origin", 10_000, 3).hex()

    def redact(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "[redacted]")
        return text
