"""Pushing a model folder to the Hugging Face Hub. The client finds the token; lmexp never holds it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lmexp.checks import UserError, first_line
from lmexp.runtime.files import read_json, to_json
from lmexp.tracking import console
from lmexp.tracking.commands import command, short_path
from lmexp.tracking.runs import ADAPTER_CONFIG, is_model_file
from lmexp.tracking.services.model_card import model_card, without_local_paths


@dataclass(frozen=True)
class HubSettings:
    repo_id: str | None = None
    private: bool = True


def check_access(hub: HubSettings) -> None:
    """Create the repository, which proves the right to write, or else ask for that right on the existing one."""
    from huggingface_hub import HfApi, errors, get_token

    api, name = HfApi(), str(hub.repo_id)
    if name.count("/") != 1:
        raise UserError(f"hub.repo_id={hub.repo_id or 'null'} is not valid. Give it as owner/name.")
    if not get_token():
        raise UserError("hub.repo_id needs a login to the Hub. Run `hf auth login`, or set HF_TOKEN.")
    try:
        try:
            api.create_repo(name, private=hub.private)
            return
        except errors.HfHubHTTPError as error:
            # A token for one repository may write there, though it may create none.
            if error.response.status_code not in (403, 409):
                raise
        api.auth_check(name, write=True)
        private = api.model_info(name).private
    except errors.HFValidationError as error:
        raise UserError(f"hub.repo_id is not valid: {error}") from None
    except Exception as error:
        raise UserError(f"hub.repo_id: {name} cannot be written to. {_reason(error)}") from None
    if hub.private and not private:
        raise UserError(f"hub.repo_id: {name} exists and is public. To push there, add hub.private=false.")


def push_model(folder: Path, hub: HubSettings) -> str:
    """One commit that replaces the repository's model and card. `folder` is only read. Gives the address."""
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

    api, name = HfApi(), str(hub.repo_id)
    files: dict[str, Path | bytes] = {
        file.name: file for file in folder.iterdir() if is_model_file(file.name)
    }
    for described in files.keys() & {"lmexp.json", ADAPTER_CONFIG}:
        content = read_json(folder / described)
        content.get("base", {}).pop("relative_path", None)
        shared = without_local_paths(content)
        if described == ADAPTER_CONFIG and shared != content:
            console.warn(
                f"The adapter's base is a local folder. Push that too, and name it in the Hub's {described}."
            )
        files[described] = to_json(shared, indent=2).encode()
    files["README.md"] = model_card(folder, name).encode()
    console.say(f"\nPushing {short_path(folder)} to {name}")
    try:
        # An earlier model's chat template or shards would be loaded with this one.
        stale = [path for path in api.list_repo_files(name) if is_model_file(path) and path not in files]
        operations: list[Any] = [
            *(CommitOperationAdd(path, content) for path, content in sorted(files.items())),
            *map(CommitOperationDelete, stale),
        ]
        api.create_commit(name, operations, commit_message="Upload a model made with lmexp")
    except Exception as error:
        again = {"task": "push", "model.path": short_path(folder), "hub.repo_id": name}
        raise UserError(
            f"The upload to {name} failed. {_reason(error)} The model is intact. Repeat the upload alone with: "
            + command("evaluate", again | ({} if hub.private else {"hub.private": "false"}))
        ) from None
    console.say(f"Pushed: {api.endpoint}/{name}")
    return f"{api.endpoint}/{name}"


def _reason(error: Exception) -> str:
    """The client raises the errors of its HTTP library and of its storage backend as well as its own."""
    status = getattr(getattr(error, "response", None), "status_code", None)
    detail = first_line(getattr(error, "server_message", None) or error)
    if status in (401, 403, 404):
        return f"The Hub says: {detail} ({status}). Check the owner, and that your token may write there."
    return f"{type(error).__name__}: {detail}. Check the network connection."
