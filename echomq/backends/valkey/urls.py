"""Server URLs. No error here repeats any part of one, since that part might be a password."""

from __future__ import annotations

import ipaddress
import os
import re
from dataclasses import dataclass, field
from typing import Any, Literal
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

from echomq.backends.valkey.credentials import Credentials
from echomq.errors import InvalidInput

Address = tuple[str, int]  # A host and port, or a socket's path and 0.
Durability = Literal["off", "replica", "fsync"]

_SCHEME = re.compile(
    r"(?:valkey|redis)(?P<tls>s?)(?:\+(?P<kind>cluster|sentinel))?"
    r"|(?P<sentinel>sentinel)|(?:valkey\+|redis\+)?(?P<unix>unix|socket)"
)
_NAME = r"(?:[\w-]{1,63}\.)*[\w-]{0,63}"
_HOST = re.compile(rf"(?:\[([0-9A-Fa-f:.]+)\]|({_NAME}))(?::(\d{{1,5}}))?", re.ASCII)
_PREFIX = re.compile(r"[A-Za-z0-9._:-]{1,256}")
TLS_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_TLS_OPTIONS = (*TLS_FILES, "ssl_cert_reqs", "ssl_check_hostname")
_OPTIONS = (
    *("db", "username", "password", "prefix", "durability", "timeout", "max_connections"),
    *("credential_provider", "sentinel_password"),
)
# They tune other clients. None bears on security, or on where data goes.
_IGNORED = (
    *("socket_timeout", "socket_connect_timeout", "socket_keepalive", "socket_read_size"),
    *("retry_on_timeout", "retry_on_error", "health_check_interval", "protocol", "family"),
    *("decode_responses", "encoding", "encoding_errors", "legacy_responses"),
    *("client_name", "lib_name", "lib_version"),
    *("abortconnect", "connecttimeout", "synctimeout", "asynctimeout", "connectretry", "keepalive"),
)
_CERT_REQS = {"0": "none", "1": "optional", "2": "required"}  # The values of `ssl.CERT_*`.
_ENCODE = "if the password has any of @ : / ? # % [ ], percent-encode it with urllib.parse.quote"


@dataclass(frozen=True)
class Target:
    kind: str  # "single", "unix", "cluster" or "sentinel".
    addresses: tuple[Address, ...]
    service: str = ""  # With none, the only one that the Sentinels watch.
    db: int = 0
    username: str | None = None
    password: str | None = field(default=None, repr=False)
    sentinel_password: str | None = field(default=None, repr=False)
    credentials: Credentials | None = field(default=None, repr=False)  # They replace `password`.
    tls: dict[str, Any] | None = None
    prefix: str = "echomq"
    durability: Durability | None = None  # With none, "replica" if the server allows it.
    timeout: float = 8.0
    max_connections: int = 4

    def __str__(self) -> str:
        return ",".join(f"{host}:{port}" if port else host for host, port in self.addresses)

    @property
    def address(self) -> str:
        """The same for URLs that differ only in their options, or in the order of their hosts."""
        places = {f"{host}:{port}" if port else host for host, port in self.addresses}
        hosts = sorted(re.sub(r"^(127\.0\.0\.1|::1):", "localhost:", each) for each in places)
        return "/".join(filter(None, [",".join(hosts), self.service, str(self.db), self.prefix]))

    @property
    def signs_in(self) -> bool:
        return bool(self.credentials or self.username or self.password)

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
    if re.match(r"[\w.-]+(:\d+)?,\s*\w+=", url):
        url = _from_connection_string(url)
    # Celery joins the URLs of several Sentinels, or servers, with semicolons.
    first, *others = re.split(r";\s*(?=[a-z+]+://)", re.sub(r"^(sentinel:.*);$", r"\1", url))
    kind, addresses, options = _split(first)
    for other_kind, more, more_options in map(_split, others):
        if other_kind != kind:
            raise InvalidInput("URLs that are joined by semicolons must all be of one kind")
        for name, value in more_options.items():
            if options.setdefault(name, value) != value:
                raise InvalidInput("URLs that are joined by semicolons may differ only in host")
        addresses += more
    if kind in ("single", "unix") and len(addresses) > 1:
        raise InvalidInput("several hosts need valkey+cluster:// or valkey+sentinel://")
    service = options.pop("master_name", "") if kind == "sentinel" else ""
    options.update((name, value) for name, value in overrides.items() if value is not None)
    tls = _tls(options) if options.pop("ssl", False) else None
    if tls and kind == "unix":
        raise InvalidInput("a socket's URL cannot use TLS")
    options = _checked(options, kind)
    if "credential_provider" in options:
        timeout = options.get("timeout", Target.timeout)
        options["credentials"] = Credentials(options.pop("credential_provider"), timeout)
    return Target(kind, tuple(addresses), service, tls=tls, **options)


def _split(url: str) -> tuple[str, list[Address], dict[str, Any]]:
    """One URL's kind, addresses and options, each under its usual name."""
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
    kind = scheme["kind"] or scheme["sentinel"] or ("unix" if scheme["unix"] else "single")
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
        options["db"] = path.strip("/")
    if scheme["kind"] == "sentinel":
        options["master_name"], _, options["db"] = options["db"].partition("/")
    options.update(pair for pair in parse_qsl(parts.query) if pair[0] not in _IGNORED)
    if scheme["kind"] == "sentinel" and not options["master_name"]:
        raise InvalidInput("a Sentinel URL names its service: valkey+sentinel://HOSTS/SERVICE")
    if "virtual_host" in options:
        options["db"] = options.pop("virtual_host").strip("/")
    options["ssl"] = _flag(options, "ssl", bool(scheme["tls"]))
    if scheme["tls"] and not options["ssl"]:
        raise InvalidInput("the URL's scheme asks for TLS, and its ssl option for none")
    return kind, addresses, {name: value for name, value in options.items() if value}


def _from_connection_string(text: str) -> str:
    """Azure's portal gives `host:6380,password=KEY,ssl=True,abortConnect=False`."""
    host, *parts = text.split(",")
    options = {name.strip().lower(): value for name, _, value in (p.partition("=") for p in parts)}
    for theirs, ours in {"user": "username", "defaultdatabase": "db"}.items():
        if theirs in options:
            options[ours] = options.pop(theirs)
    port = ":6380" if ":" not in host and _flag(options, "ssl", False) else ""
    return f"valkey://{host}{port}?{urlencode(options)}"


def _flag(options: dict[str, Any], name: str, default: bool) -> bool:
    text = options.get(name, str(default)).lower()
    if text not in ("true", "1", "yes", "on", "false", "0", "no", "off"):
        raise InvalidInput(f"{name} must be true or false")
    return text in ("true", "1", "yes", "on")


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
    tls["ssl_check_hostname"] = _flag(tls, "ssl_check_hostname", True)
    if "ssl_cert_reqs" in tls:  # Celery's are spelt CERT_NONE and so on.
        level = tls["ssl_cert_reqs"].lower().removeprefix("ssl.").removeprefix("cert_")
        tls["ssl_cert_reqs"] = _CERT_REQS.get(level, level)
    for name in TLS_FILES:
        if name in tls and not os.path.isfile(tls[name]):
            raise InvalidInput(f"the URL's {name} is not the path of a file")
    if tls.get("ssl_cert_reqs", "none") not in ("none", "optional", "required"):
        raise InvalidInput("ssl_cert_reqs must be none, optional or required")
    return tls


def _checked(options: dict[str, Any], kind: str) -> dict[str, Any]:
    if unused := options.keys() & {*_TLS_OPTIONS}:
        raise InvalidInput(f"{min(unused)} needs TLS: start the URL with valkeys:// or rediss://")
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
    if "max_connections" in options:
        if not re.fullmatch(r"[1-9][0-9]{0,5}", str(options["max_connections"])):
            raise InvalidInput("max_connections must be a whole number from 1 to 999,999")
        options["max_connections"] = int(options["max_connections"])
    if "timeout" in options:
        if not re.fullmatch(r"\d{1,4}(\.\d+)?", str(options["timeout"])):
            raise InvalidInput("timeout must be a number of seconds under 10,000")
        options["timeout"] = max(float(options["timeout"]), 0.01)
    return options
