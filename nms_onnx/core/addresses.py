"""Keeping passwords out of messages and results. A camera's address may hold one anywhere after its scheme."""

import os
import re

from nms_onnx.core.errors import InputError

_SCHEME = r"[a-z][a-z0-9+]+"  # one letter is a Windows drive
# An address anywhere in a text, even after Path has made one slash of its two, or one that lacks its scheme.
_SIGN = re.compile(rf"(?P<scheme>{_SCHEME}):(?=[/\\])|^[a-z][\w.-]*:(?![/\\]).*@|[?&_](?:password|passwd|pwd)=", re.I)
_PORT = r"(?::\d{1,5})?"
_IP_ADDRESS = r"\d{1,3}(?:\.\d{1,3}){3}|\[[0-9a-fA-F:.]+\]"
_HOST_NAME = r"[\w.-]+"


def is_address(source: object) -> bool:
    """Return whether `source` is an address that FFmpeg can be given, such as rtsp://camera/1."""
    return isinstance(source, str) and re.match(f"{_SCHEME}://", source, re.I) is not None


def redact_address(address: str) -> str:
    """Return only the scheme, host and port. The last two become "..." where they could be parts of a password."""
    scheme, _, rest = address.partition(":")
    authority, *others = re.split(r"[/\\?#]", rest.lstrip("/\\"))
    host = authority.rpartition("@")[2]
    # With a later @, what looks like the host may be a user and half a password, as in rtsp://admin:12/34@camera.
    hosts = _IP_ADDRESS if "@" in "".join(others) else f"{_IP_ADDRESS}|{_HOST_NAME}"
    return f"{scheme}://{host if re.fullmatch(f'(?:{hosts}){_PORT}', host) else '...'}"


def refuse_address(*paths: object) -> None:
    """Raise if an address stands where a path should, before any other error can quote it. Other types pass."""
    for text in (str(path) for path in paths if isinstance(path, str | os.PathLike)):
        sign = _SIGN.search(text)
        if sign and ("://" in text or not (os.path.lexists(text) or os.path.lexists(text[: sign.end()]))):
            name = f"the address {redact_address(text[sign.start() :])}" if sign["scheme"] else "an address"
            raise InputError(
                f"{name} cannot be used here. Only `nms-onnx detect MODEL ADDRESS` and Detector.video read one, as "
                "text that starts with its scheme, such as rtsp://. For anything else, record or download a file."
            )
