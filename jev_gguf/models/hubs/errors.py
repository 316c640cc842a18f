"""Translate a hub client's exception into a one-line error with a hint."""

from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub import errors

from jev_gguf.errors import ModelError
from jev_gguf.models.hubs.huggingface import HuggingFace
from jev_gguf.models.hubs.modelscope import ModelScope
from jev_gguf.models.hubs.transfer import get_http_status
from jev_gguf.models.names import HubRejectedError, HubUnreachableError


@contextmanager
def translate_hub_errors(hub: HuggingFace | ModelScope, repo: str, revision: str) -> Iterator[None]:
    try:
        yield
    except errors.OfflineModeIsEnabled as error:
        raise HubUnreachableError(f"{repo} is not in the cache and HF_HUB_OFFLINE is set; unset it") from error
    except errors.GatedRepoError as error:
        raise HubRejectedError(
            f"{repo} is gated; accept its terms on {hub.display_name}, then {hub.login_hint}"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise HubRejectedError(
            f"{repo} has no revision {revision!r} on {hub.display_name}; check --revision"
        ) from error
    except Exception as error:  # besides httpx2's errors: OSError, hf_xet's errors, and those of a malformed response
        status = get_http_status(error)
        if status == 404 or isinstance(error, errors.RepositoryNotFoundError):
            raise HubRejectedError(
                f"{repo} is not a local directory, and was not found on {hub.display_name}; "
                f"check the name, or {hub.login_hint} if it is private"
            ) from error
        if status in (401, 403):
            raise HubRejectedError(
                f"{hub.display_name} denied access to {repo} (HTTP {status}); {hub.login_hint}, or {hub.mirror_hint}"
            ) from error
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
            raise ModelError(
                f"cannot save {repo}: {error.strerror}; free disk space or set {hub.home_variable}, and try again"
            ) from error
        first_line = str(error).strip().partition("\n")[0] or type(error).__name__
        detail = f"HTTP {status}" if status else first_line
        raise HubUnreachableError(
            f"cannot get {repo} from {hub.display_name} ({detail}); "
            f"check the network and try again, or {hub.mirror_hint}"
        ) from error
