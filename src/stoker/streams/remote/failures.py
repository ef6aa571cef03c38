"""Which failures are tried again, for how long, and what the user is told.

No text from a client's exception is passed on, since it may quote a signed URL or a header.
"""

from __future__ import annotations

import asyncio
import enum
import math
import os
import random
import re
import time
from collections.abc import Awaitable, Callable, Iterator
from http import HTTPStatus
from typing import Any, NamedTuple, TypeVar

from stoker.errors import FetchError

T = TypeVar("T")

DEFAULT_SECONDS = 300.0
_STALL_SECONDS, _LONGEST_PAUSE, _FIRST_PAUSE = 20.0, 10.0, 0.05
_UNREACHABLE_SECONDS = 5.0
"""When shards are listed, a host that cannot be reached is most likely a mistake in the URL."""

# By name, so that no client has to be imported: aiohttp's, botocore's, Azure's, httpx's and those of requests.
_BROKEN = {
    *("TimeoutError", "ConnectionError", "ClientConnectionError", "ClientPayloadError", "HTTPClientError"),
    *("IncompleteReadError", "ResponseParserError", "ServiceRequestError", "ServiceResponseError", "TransportError"),
    *("HttpProcessingError", "Timeout"),
}
_NO_CREDENTIALS = {
    *("PermissionError", "NoCredentialsError", "PartialCredentialsError", "CredentialRetrievalError", "SSOError"),
    *("TokenRetrievalError", "ClientAuthenticationError", "DefaultCredentialsError", "RefreshError"),
}
_UNKNOWN_OPTION = re.compile(r"unexpected keyword argument ('\w+')")


class Kind(enum.Enum):
    MISSING = "{name} does not exist{detail}. Check the path, or leave it out. A private store may need credentials."
    DENIED = (
        "Access to {name} is denied{detail}. Check the credentials in storage_options, the environment or the URL, "
        "and that they have not expired. For a public bucket, pass storage_options={{'anon': True}}."
    )
    CHANGED = "{name} has changed since the stream was made{detail}. Call stoker.stream() again."
    REFUSED = "{name} cannot be fetched{detail}. Check its URL and storage_options."
    UNREACHABLE = "The store of {name} cannot be reached{detail}. Check the URL, the endpoint and the network."
    TRANSIENT = (
        "The store keeps failing to send {name}{detail}. Check the store and the network, or allow more time with the "
        "environment variable STOKER_FETCH_SECONDS."
    )


class Trouble(Exception):
    """A failure in our own words, which hold no secret."""

    def __init__(self, kind: Kind, detail: str = "", pause: float = 0.0) -> None:
        self.kind, self.detail, self.pause = kind, detail, pause

    def about(self, name: str) -> FetchError:
        return FetchError(self.kind.value.format(name=name, detail=f" ({self.detail})" if self.detail else ""))


class Patience(NamedTuple):
    seconds: float
    """For which a request is tried again while no byte arrives."""

    @classmethod
    def from_environment(cls) -> Patience:
        text = os.environ.get("STOKER_FETCH_SECONDS", "").strip()
        try:
            seconds = float(text or DEFAULT_SECONDS)
        except ValueError:
            seconds = math.nan
        if not 0 < seconds < math.inf:
            raise ValueError(f"STOKER_FETCH_SECONDS must be a positive number of seconds, not {text!r}.")
        return cls(seconds)

    @property
    def stall(self) -> float:
        """A connection that is silent for this long is given up."""
        return min(_STALL_SECONDS, self.seconds / 4)

    async def ask(self, request: Callable[[], Awaitable[T]]) -> T:
        """For listings."""
        return await self.retry(lambda: asyncio.wait_for(request(), self.seconds), unreachable=_UNREACHABLE_SECONDS)

    async def retry(
        self, attempt: Callable[[], Awaitable[T]], progress: Callable[[], int] = int, unreachable: float = math.inf
    ) -> T:
        """Raises nothing but ``Trouble``. The deadline and the pauses start anew whenever ``progress()`` has grown."""
        since, reached, pause = time.monotonic(), progress(), _FIRST_PAUSE
        while True:
            try:
                return await attempt()
            except Exception as error:
                trouble = diagnose(error)
            if trouble.kind not in (Kind.TRANSIENT, Kind.UNREACHABLE):
                raise trouble
            if progress() > reached:
                since, reached, pause = time.monotonic(), progress(), _FIRST_PAUSE
            allowed = min(self.seconds, unreachable) if trouble.kind is Kind.UNREACHABLE else self.seconds
            if (left := since + allowed - time.monotonic()) <= 0:
                raise Trouble(trouble.kind, f"{trouble.detail}, after trying for {allowed:g} s")
            await asyncio.sleep(min(left, max(trouble.pause, random.uniform(pause / 2, pause))))
            pause = min(2 * pause, _LONGEST_PAUSE)


def of_status(status: int, pause: float = 0.0) -> Trouble:
    kinds = {401: Kind.DENIED, 403: Kind.DENIED, 404: Kind.MISSING, 410: Kind.MISSING, 412: Kind.CHANGED}
    kinds |= {416: Kind.CHANGED, 408: Kind.TRANSIENT, 429: Kind.TRANSIENT, 501: Kind.REFUSED}
    phrase = next((f" {each.phrase}" for each in HTTPStatus if each == status), "")
    return Trouble(
        kinds.get(status, Kind.TRANSIENT if status >= 500 else Kind.REFUSED), f"HTTP {status}{phrase}", pause
    )


def diagnose(error: BaseException) -> Trouble:
    chain = list(_chain(error))
    for each in chain:
        if isinstance(each, Trouble):
            return each
    names = {kind.__name__ for each in chain for kind in type(each).__mro__}
    if "SSLCertVerificationError" in names:
        return Trouble(Kind.REFUSED, "its server's certificate is not trusted")
    if names & {"ConnectionRefusedError", "gaierror", "ClientConnectorError"}:
        return Trouble(Kind.UNREACHABLE, "its host is unknown" if "gaierror" in names else "no connection")
    if "HttpProcessingError" not in names:  # aiohttp gives status 400 to an answer that it cannot parse.
        for each in chain:
            if trouble := _of_answer(each):
                return trouble
    if names & _BROKEN:
        return Trouble(Kind.TRANSIENT, "it stalls" if any("Timeout" in each for each in names) else "it hangs up")
    if isinstance(error, FileNotFoundError):
        return Trouble(Kind.MISSING)
    if names & _NO_CREDENTIALS or str(error).startswith("Forbidden"):  # The latter is from gcsfs.
        return Trouble(Kind.DENIED, type(error).__name__)
    if isinstance(error, TypeError) and (option := _UNKNOWN_OPTION.search(str(error))):
        return Trouble(Kind.REFUSED, f"its client has no option {option[1]}")
    return Trouble(Kind.REFUSED, f"its client raised {type(error).__name__}")


def _of_answer(error: BaseException) -> Trouble | None:
    response: Any = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore's. S3 gives status 400 to all of these.
        code = response.get("Error", {}).get("Code")
        if code in ("ExpiredToken", "InvalidToken", "TokenRefreshRequired", "RequestTimeout"):
            return Trouble(Kind.TRANSIENT if code == "RequestTimeout" else Kind.DENIED, code)
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    else:
        status = getattr(response, "status_code", None) or vars(error).get("status") or vars(error).get("code")
    return of_status(status) if isinstance(status, int) and status >= 300 else None


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(8):  # A chain can be a loop.
        if error is not None:
            yield error
            error = error.__cause__ or error.__context__
