"""Server URLs. No error here repeats any part of one, since that part might be a password."""

from __future__ import annotations

import ipaddress
import os
import re
from dataclasses import dataclass, field
from typing import Any, Literal
from urllib.parse import parse_qsl, unquote, urlsplit

from echomq.errors import InvalidInput

Address = tuple[str, int]  # A host and port, or a socket's path and 0.
Durability = Literal["off", "replica", "fsync"]

_SCHEME = re.compile(r"(?:valkey|redis)(s?)(?:\+(cluster|sentinel))?|(?:valkey\+|redis\+)?(unix)")
_NAME = r"(?:[\w-]{1,63}\.)*[\w-]{0,63}"
_HOST = re.compile(rf"(?:\[([0-9A-Fa-f:.]+)\]|({_NAME}))(?::(\d{{1,5}}))?", re.ASCII)
_PREFIX = re.compile(r"[A-Za-z0-9._:-]{1,256}")
TLS_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_TLS_OPTIONS = (*TLS_FILES, "ssl_cert_reqs", "ssl_check_hostname")
_OPTIONS = ("db", "username", "password", "prefix", "durability", "timeout", "sentinel_password")
_ENCODE = "if the password has any of @ : / ? # % [ ], percent-encode it with urllib.parse.quote"


@dataclass(frozen=True)
class Target:
    kind: str  # "single", "unix", "cluster" or "sentinel".
    addresses: tuple[Address, ...]
    service: str = ""
    db: int = 0
    username: str | None = None
    password: str | None = field(default=None, repr=False)
    sentinel_password: str | None = field(default=None, repr=False)
    tls: dict[str, Any] | None = None
    prefix: str = "echomq"
    durability: Durability = "replica"
    timeout: float = 8.0

    def __str__(self) -> str:
        return ",".join(f"{host}:{port}" if port else host for host, port in self.addresses)

    @property
    def socket_timeout(self) -> float:
        """A server that says nothing for so many seconds is taken to be gone."""
        return min(3.0, self.timeout)

    @property
    def channel(self) -> bytes:
        """Channels are shared by all of a server's databases, so this one names its own."""
        return f"{self.prefix}:events:{self.db}".encode()

    def key(self, queue: str, name: str) -> bytes:
        # No queue's name has a "#", so the registry shares its key with none.
        return f"{self.prefix}:{{{queue or '#'}}}:{name}".encode()

    def scrub(self, error: BaseException) -> str:
        """An error's text without the passwords, which some servers repeat back."""
        text = str(error) or type(error).__name__
        for secret in (self.password, self.sentinel_password):
            text = text.replace(secret, "***") if secret else text
        return text


def parse(url: str, **overrides: Any) -> Target:
    """Keyword arguments that are not None win over the URL's own options."""
    scheme = _SCHEME.fullmatch(url.partition("://")[0].lower()) if "://" in url else None
    if not scheme:
        raise InvalidInput(
            "the URL must start with valkey://, valkeys://, valkey+cluster://, valkey+sentinel://, "
            "unix:// or memory://; redis may stand for valkey"
        )
    try:
        parts = urlsplit("//" + url.partition("://")[2])
    except ValueError:
        parts = None
    kind = scheme[2] or scheme[3] or "single"
    if parts is None or "#" in url or (kind != "unix" and "@" in parts.path + parts.query):
        raise InvalidInput(f"the URL is malformed; {_ENCODE}")
    credentials, _, hosts = parts.netloc.rpartition("@")
    username, _, password = credentials.partition(":")
    options: dict[str, Any] = {"username": unquote(username), "password": unquote(password)}
    path = unquote(parts.path)
    if kind == "unix":
        if hosts or not path:
            raise InvalidInput("a socket's URL is unix:// and then its absolute path")
        addresses = [(path, 0)]
    else:
        addresses = [_address(host, kind) for host in hosts.split(",")]
        if kind == "single" and len(addresses) > 1:
            raise InvalidInput("several hosts need valkey+cluster:// or valkey+sentinel://")
        options["db"] = path.strip("/")
    service = ""
    if kind == "sentinel":
        service, _, options["db"] = options["db"].partition("/")
        if not service:
            raise InvalidInput("a Sentinel URL names its service: valkey+sentinel://HOSTS/SERVICE")
    options.update(parse_qsl(parts.query))
    options.update((name, value) for name, value in overrides.items() if value is not None)
    tls = _tls(options) if scheme[1] else None
    return Target(kind, tuple(addresses), service, tls=tls, **_checked(options, kind))


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _address(text: str, kind: str) -> Address:
    match = _HOST.fullmatch(text)
    port = int(match[3] or (26379 if kind == "sentinel" else 6379)) if match else 0
    if not match or not 0 < port < 65536:
        raise InvalidInput(f"the URL's host or port is not valid; {_ENCODE}")
    return match[1] or match[2] or "localhost", port


def _tls(options: dict[str, Any]) -> dict[str, Any]:
    tls = {name: options.pop(name) for name in _TLS_OPTIONS if name in options}
    unchecked = tls.get("ssl_check_hostname", "").lower() in ("false", "0", "no")
    tls["ssl_check_hostname"] = not unchecked
    for name in TLS_FILES:
        if name in tls and not os.path.isfile(tls[name]):
            raise InvalidInput(f"the URL's {name} is not the path of a file")
    if tls.get("ssl_cert_reqs", "none") not in ("none", "optional", "required"):
        raise InvalidInput("ssl_cert_reqs must be none, optional or required")
    return tls


def _checked(options: dict[str, Any], kind: str) -> dict[str, Any]:
    if not options.keys() <= {*_OPTIONS}:
        raise InvalidInput(
            f"the URL has an unknown option. It takes {', '.join(_OPTIONS)} and, "
            f"with valkeys://, {', '.join(_TLS_OPTIONS)}"
        )
    options = {name: value for name, value in options.items() if value != ""}
    if not re.fullmatch(r"[0-9]{1,9}", str(options.setdefault("db", 0))):
        raise InvalidInput("the URL's database must be a number, as in valkey://localhost:6379/0")
    options["db"] = int(options["db"])
    if options["db"] and kind == "cluster":
        raise InvalidInput("a cluster has only database 0; keep apps apart with ?prefix=")
    if not _PREFIX.fullmatch(options.get("prefix", "echomq")):
        raise InvalidInput("prefix must be 1 to 256 of the characters A-Z a-z 0-9 . _ : -")
    if options.get("durability", "off") not in ("off", "replica", "fsync"):
        raise InvalidInput("durability must be off, replica or fsync")
    if "timeout" in options:
        if not re.fullmatch(r"\d{1,4}(\.\d+)?", str(options["timeout"])):
            raise InvalidInput("timeout must be a number of seconds under 10,000")
        options["timeout"] = max(float(options["timeout"]), 0.01)
    return options
