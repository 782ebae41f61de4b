"""Tells from any client's exception what went wrong, without importing the client."""

import errno
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

__all__ = ["Fault", "causes", "diagnose", "http_status"]

_FULL = re.compile(r"No space left on device|Disk quota exceeded|RESOURCE_EXHAUSTED")
_UNSTEADY = re.compile(r"Input/output error|Stale file handle")
_BUSY = re.compile(
    r"\b(SlowDown|Throttling|RequestTimeout|TooManyRequests|InternalError|TemporarilyUnavailable"
    r"|REQUEST_LIMIT_EXCEEDED|TEMPORARILY_UNAVAILABLE"  # MLflow's, by way of Databricks' client
    r"|ResponseParserError|XAmzContentSHA256Mismatch)\b"  # garbled on the way
)
_GAVE_UP = re.compile(r"Max retries exceeded|failed with timeout")  # MLflow keeps only the text of its failures
_FORBIDDEN = re.compile(r"^Forbidden|PERMISSION_DENIED|UNAUTHENTICATED")  # gcsfs and MLflow keep no status
# Class names, which the standard library, aiohttp, requests, botocore and the Azure SDK choose much alike.
_NETWORK = re.compile(r"Connect|Timeout|Incomplete|Payload|Chunked|Protocol|ServiceRe|gaierror|SSLEOF|HTTPClient")
_DENIED = re.compile(r"Permission|Credential|Authenticat|Unauth|RefreshError|ConfigFileNotFound")
_NETWORK_ERRNOS = (errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH)


class Fault(NamedTuple):
    cause: str
    fix: str
    transient: bool = False


def diagnose(error: BaseException) -> Fault:
    chain = list(causes(error))
    said = getattr(error, "strerror", None) or str(error)
    cause = str(said) or type(error).__name__
    text = " ".join(map(str, chain))
    kinds = " ".join(kind.__name__ for each in chain for kind in type(each).__mro__)
    numbers = {each.errno for each in chain if isinstance(each, OSError)}
    status = http_status(error) or 0
    if code := re.search(r"os_error_code='(\d+)'", text):  # TensorStore's, within a paragraph of its own details
        return diagnose(OSError(int(code[1]), os.strerror(int(code[1]))))

    if status in (401, 403) or _FORBIDDEN.search(text):
        return Fault(cause, "Check the credentials, and what they may do there.")
    if numbers & {errno.ENOSPC, errno.EDQUOT} or _FULL.search(text):
        return Fault(cause, "Free some space, or choose another place.", transient=True)
    if errno.EFBIG in numbers:
        return Fault(cause, "Raise `ulimit -f`, or choose a disk that takes larger files.")
    if status in (408, 429) or (status >= 500 and status != 501) or _BUSY.search(f"{kinds} {text}"):
        return Fault(cause, "The server is failing or busy. Try again later.", transient=True)
    if status >= 400:  # before the error numbers, since s3fs gives EIO to whatever it does not know
        return Fault(cause, "Check the address and the store's settings.")
    if "CERTIFICATE_VERIFY_FAILED" in text:
        return Fault(cause, "Check the address, or name its authority's certificate in SSL_CERT_FILE.")
    if _NETWORK.search(kinds) or _GAVE_UP.search(text) or numbers & {*_NETWORK_ERRNOS}:
        return Fault(cause, "Check the address and the network.", transient=True)
    if numbers & {errno.EIO, errno.ESTALE, errno.EBUSY, errno.EAGAIN} or _UNSTEADY.search(text):
        return Fault(cause, "Check the disk or its mount.", transient=True)
    if _DENIED.search(kinds) or errno.EROFS in numbers:
        return Fault(cause, "Check the permissions and credentials, or choose another place.")
    return Fault(cause if isinstance(error, OSError) else f"{type(error).__name__}: {said}", "Check the location.")


def causes(error: BaseException) -> Iterator[BaseException]:
    """`error`, and the errors that it wraps."""
    seen: list[BaseException] = []
    inner: object = error
    while isinstance(inner, BaseException) and inner not in seen:
        yield inner
        seen.append(inner)
        # Not `__context__`: that may be whatever the caller happens to be handling.
        held = (getattr(inner, "reason", None), getattr(inner, "inner_exception", None), *inner.args)
        inner = inner.__cause__ or next((each for each in held if isinstance(each, BaseException)), None)


def http_status(error: BaseException) -> int | None:
    """The status of the response that caused `error`, if a server answered at all."""
    for each in causes(error):
        response = getattr(each, "response", None)
        if isinstance(response, dict):  # botocore
            found = [response.get("ResponseMetadata", {}).get("HTTPStatusCode")]
        else:
            found = [getattr(of, name, None) for of in (each, response) for name in ("status_code", "status", "code")]
        if statuses := [status for status in found if isinstance(status, int) and 300 <= status < 600]:
            return statuses[0]
    return None
