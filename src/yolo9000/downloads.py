"""Downloads: where they are cached, whether they are allowed, and the pretrained weights.

The weights come from huggingface.co, or the mirror in `HF_ENDPOINT`, at pinned revisions, and are
downloaded once.
"""

import errno
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from platformdirs import user_cache_path

from yolo9000.errors import InputError

_FILE = "model.safetensors"
_PUBLIC_HUB = "https://huggingface.co"
_DISK_FULL = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
_LONGEST_TIMEOUT = 24 * 3600  # seconds


def get_cache_directory() -> Path:
    return Path(os.environ.get("YOLO9000_CACHE") or user_cache_path("yolo9000"))


def is_offline() -> bool:
    return os.environ.get("YOLO9000_OFFLINE", "0").lower() not in ("", "0", "false")


@dataclass(frozen=True)
class HubModel:
    """One repository on the hub. Its file is kept in the hub library's own cache."""

    name: str
    revision: str

    def fetch(self) -> Path:
        """The file, which is downloaded with a progress bar unless it is cached."""
        from huggingface_hub import constants, hf_hub_download, logging

        constants.HF_HUB_DISABLE_TELEMETRY = True  # or it calls the hub even for a cached file
        # A huge timeout in the environment means "never", but it overflows the client's `poll`.
        constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _LONGEST_TIMEOUT)
        # The models are public, so only a mirror may need the user's token. None sends it, if any.
        token = False if constants.ENDPOINT == _PUBLIC_HUB or is_offline() else None
        verbosity = logging.get_verbosity()
        logging.set_verbosity_error()  # it would warn of every retry
        try:
            return Path(
                hf_hub_download(
                    self.name,
                    _FILE,
                    revision=self.revision,
                    local_files_only=is_offline(),
                    token=token,
                    headers={"user-agent": "yolo9000"},  # the default lists installed libraries
                )
            )
        except Exception as error:  # its HTTP client's errors share no base with its own
            # Not chained, as the client's messages may quote the password of a mirror or a proxy.
            raise InputError(
                f"{self.name} is not cached, and {_describe_failure(error)}."
            ) from None
        finally:
            logging.set_verbosity(verbosity)

    def load_weights(self) -> dict[str, Any]:
        from safetensors import SafetensorError
        from safetensors.numpy import load_file

        path = self.fetch()
        try:
            return dict(load_file(path))
        except SafetensorError:
            raise InputError(
                f"{path.resolve()} is damaged. Remove it, and {self.name} is downloaded again."
            ) from None


def _describe_failure(error: BaseException) -> str:
    """Why a download from the hub failed, its URL, and a hint."""
    from huggingface_hub import constants

    if is_offline():
        return "YOLO9000_OFFLINE forbids downloading it. Unset that for one run"
    if constants.HF_HUB_OFFLINE:
        variable = "HF_HUB_OFFLINE" if os.environ.get("HF_HUB_OFFLINE") else "TRANSFORMERS_OFFLINE"
        return f"{variable} forbids downloading it. Unset that for one run"
    causes = [error]  # the hub's library wraps most of them in a LocalEntryNotFoundError
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)
    for cause in causes:
        if isinstance(cause, OSError) and (cause.filename or cause.errno in _DISK_FULL):
            return (
                f"it cannot be stored in {constants.HF_HUB_CACHE} ({cause.strerror}). "
                "Fix that, or name another directory in HF_HUB_CACHE"
            )
    is_mirror, proxy = constants.ENDPOINT != _PUBLIC_HUB, _find_proxy(constants.ENDPOINT)
    responses = (getattr(cause, "response", None) for cause in causes)
    status = next((response.status_code for response in responses if response is not None), None)
    reason = f"HTTP {status}" if status else str(causes[-1]) or type(causes[-1]).__name__
    suspects = ["the network", *["the proxy"] * bool(proxy), *["HF_ENDPOINT"] * is_mirror]
    hint = f"Check {' and '.join(suspects)}, and try again"
    if is_mirror and status in (401, 403):
        hint = "Set HF_TOKEN to a token that this mirror accepts"
    route = constants.ENDPOINT + (f" through the proxy {proxy}" if proxy else "")
    return f"its download from {route} failed ({' '.join(reason.split())}). {hint}"


def _find_proxy(url: str) -> str | None:
    """The host and port of the proxy that the environment sets for this URL."""
    from urllib.request import getproxies, proxy_bypass

    address, proxies = urlsplit(url), getproxies()
    proxy = proxies.get(address.scheme) or proxies.get("all")
    if not proxy or proxy_bypass(address.hostname or ""):
        return None
    return proxy.rpartition("@")[2]


DINOV2 = HubModel("facebook/dinov2-small", "ed25f3a31f01632728cabb09d1542f84ab7b0056")
MOBILENET = HubModel(
    "timm/mobilenetv4_conv_small.e2400_r224_in1k", "331fb803779522b685cf942e15f914fb6741c1eb"
)
RESNET18 = HubModel("timm/resnet18.a1_in1k", "491b427b45c94c7fb0e78b5474cc919aff584bbf")
DETR = HubModel("facebook/detr-resnet-50", "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b")
CONVNEXT = HubModel("timm/convnext_tiny.fb_in22k", "342f2588bb2ea79d793d0712c9be16ec6ae0149a")
BASE_SOURCES = (DETR, CONVNEXT)
