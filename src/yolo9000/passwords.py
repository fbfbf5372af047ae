"""Removing users, passwords and parameters from the addresses in names, messages and logs."""

import os
import re

FFMPEG_LOG_LEVEL, _FFMPEG_QUIET = "OPENCV_FFMPEG_LOGLEVEL", "-8"
# These also match mistyped addresses: `rtps://host`, `rtsp:/host`, `me:secret@host`. A `Path` makes
# the second form of any address, with a backslash on Windows.
_SCHEME = r"[a-zA-Z][\w+.-]+:[/\\]+"
_ADDRESS = re.compile(rf"(?s)({_SCHEME}|(?=[^/\\:]+:(?![/\\]).*@))(.*)")
_ADDRESS_IN_TEXT = re.compile(
    rf"""(?x)
    (?: (?<![\w+.-]){_SCHEME}
        (?: [^\s/:@]*:(?!\d+[.,:]?(?:/|\s|$)) [^@\n]*@ )?  # unlike a port, a password has spaces
      | (?<![^\s=/\\'"(]) [^\s=/\\'"(:]+:(?![/\\])\S*@
    ) \S*? (?=[.,:;)'"]*(?:\s|$))"""
)


def redact_credentials(text: str) -> str:
    """An address without its user, password and parameters. Any other text is unchanged."""
    if not (address := _ADDRESS.match(text)):
        return text
    scheme, rest = address.groups()
    user, _, host_and_path = rest.rpartition("@")
    if re.search("[/?#]", user):  # the password may lie on either side of that @
        return f"{scheme}..."
    # Cameras also take a password as `/user=admin&password=secret`, or after a `?`.
    return scheme + re.sub(r"(?s)([?#;&]|[^/?#;&]*=).*", "", host_and_path)


def disable_ffmpeg_log_for(source: str) -> None:
    """Switch FFmpeg's log off if it could show a password in `source`.

    The variable stays set, since OpenCV reads it again whenever it opens any video. On Windows it
    has effect only before OpenCV is imported.
    """
    if redact_credentials(source) != source:
        os.environ[FFMPEG_LOG_LEVEL] = _FFMPEG_QUIET


def redact_addresses(message: str) -> str:
    """Apply `redact_credentials` to every address in a message."""
    return _ADDRESS_IN_TEXT.sub(lambda address: redact_credentials(address[0]), message)
