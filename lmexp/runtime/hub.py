"""Downloads from the Hugging Face Hub, with errors that say what to do."""

import errno
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lmexp.checks import UserError, first_line


class NoSuchRevision(UserError):
    pass


def download(name: str, patterns: Sequence[str], repo_type: str = "model") -> Path:
    """The cached folder of `owner/repo` or `owner/repo@revision`, with the files that match `patterns`."""
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils import tqdm

    class LateBar(tqdm):
        """A job asks for one model several times, and mostly finds it in the cache."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"delay": 1})

        def display(self, *arguments: Any, **options: Any) -> Any:
            if self.last_print_t < self.start_t + self.delay:  # a new description would draw it early
                return False
            return super().display(*arguments, **options)

    repo_id, _, revision = name.partition("@")
    try:
        folder = snapshot_download(
            repo_id,
            repo_type=repo_type,
            revision=revision or None,
            allow_patterns=list(patterns),
            tqdm_class=LateBar,
        )
    except errors.HFValidationError:
        raise UserError(f"{name} is neither a folder nor a Hub id of the form owner/name.") from None
    except errors.RevisionNotFoundError:
        raise NoSuchRevision(f"The Hub {repo_type} {repo_id!r} has no revision {revision!r}.") from None
    except Exception as error:  # the client passes on those of its HTTP library and its storage backend
        raise UserError(_explain(error, name, f"{repo_type} {repo_id!r}")) from None
    return Path(folder)


def _explain(error: Exception, name: str, what: str) -> str:
    from huggingface_hub import constants, errors

    causes: list[BaseException] = [error]
    while (earlier := causes[-1].__cause__) is not None:
        causes.append(earlier)
    statuses = {getattr(getattr(cause, "response", None), "status_code", None) for cause in causes}
    codes = {getattr(cause, "errno", None) for cause in causes}
    detail = first_line(causes[-1])
    if any(isinstance(cause, errors.GatedRepoError) for cause in causes):
        return f"The Hub {what} is gated. Accept its terms, then run `hf auth login`."
    if statuses & {401, 403, 404}:
        return (
            f"There is no folder {name}, and the Hub has no {what} that you can read. "
            "Check the spelling; for a private one, run `hf auth login`."
        )
    if 429 in statuses:
        return (
            f"The Hub is limiting your requests for the {what}. "
            "Wait a few minutes, or run `hf auth login` for a higher limit."
        )
    if codes & {errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.ENOSPC}:
        return (
            f"The Hub's cache {constants.HF_HUB_CACHE} cannot be written to ({detail}). "
            "Set the environment variable HF_HOME to a folder that can."
        )
    if not isinstance(error, errors.LocalEntryNotFoundError):  # which is raised before a download has begun
        return f"The download of the {what} broke off ({detail}). Repeat the command; whole files are kept."
    return (
        f"There is no folder {name}, and it could not be downloaded from the Hub ({detail}). "
        "Check the network connection, or give a local folder."
    )
