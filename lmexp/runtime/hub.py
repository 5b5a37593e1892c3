"""Downloads from the Hugging Face Hub, with errors that say what to do."""

from collections.abc import Sequence
from pathlib import Path

from lmexp.checks import UserError


def download(name: str, patterns: Sequence[str], repo_type: str = "model") -> Path:
    """The cached folder of `owner/repo` or `owner/repo@revision`, with the files that match `patterns`."""
    from huggingface_hub import errors, snapshot_download

    repo_id, _, revision = name.partition("@")
    what = f"{repo_type} {repo_id!r}"
    try:
        folder = snapshot_download(
            repo_id, repo_type=repo_type, revision=revision or None, allow_patterns=list(patterns)
        )
    except errors.HFValidationError:
        raise UserError(f"{name} is neither a folder nor a Hub id of the form owner/name.") from None
    except errors.RevisionNotFoundError:
        raise UserError(f"The Hub {what} has no revision {revision!r}.") from None
    except errors.GatedRepoError:
        raise UserError(f"The Hub {what} is gated. Accept its terms, then run `hf auth login`.") from None
    except (OSError, errors.HfHubHTTPError) as error:
        response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        if response is not None and response.status_code in (401, 403, 404):
            raise UserError(
                f"There is no folder {name}, and the Hub has no {what} that you can read. "
                "Check the spelling; for a private one, run `hf auth login`."
            ) from None
        raise UserError(
            f"There is no folder {name}, and it could not be downloaded from the Hub "
            f"({str(error).splitlines()[0]}). Check the network connection, or give a local folder."
        ) from None
    return Path(folder)
