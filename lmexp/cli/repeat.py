"""`repeat=RUN`: the command of an earlier run, with the overrides that were typed now."""

from pathlib import Path

from lmexp.checks import UserError
from lmexp.tracking import runs
from lmexp.tracking.commands import quoted, short_path
from lmexp.tracking.keys import LENGTH_KEYS, override_key

# A new run must not take the old one's place, in a folder, in wandb or on the Hub.
NOT_REPEATED = ("repeat", "resume", "wandb.name", "hub.repo_id")


def repeated_command(script: str, path: str, typed: list[str]) -> tuple[list[str], str | None]:
    """The overrides of the new run, and the `--config-dir` of the old one."""
    folder = Path(path).expanduser().absolute()
    if not runs.is_run(folder):
        hint = "For a sweep, name one of its runs." if any(folder.glob("*/run.json")) else "Check the path."
        raise UserError(f"repeat: {path} is not the folder of a run. {hint}")
    record = runs.read_record(folder)
    if record["script"] != script:
        raise UserError(f"repeat: {path} was made by {record['script']}.py. Use that script.")
    if not record["choices"].get("hardware"):
        raise UserError(
            f"repeat: {path} was started from a saved config, so it has no command. "
            f"Use --config-path {quoted([str(folder)])} --config-name config."
        )

    earlier = {override_key(word): word for word in record["overrides"]}
    now = {override_key(word): word for word in typed}
    has_new_length = any(key in now for key in LENGTH_KEYS)
    if has_new_length or record["earlier_lengths"]:
        earlier = {key: word for key, word in earlier.items() if key not in LENGTH_KEYS}
    if record["earlier_lengths"] and not has_new_length:  # resume= made it longer than its command says
        earlier["max_steps"] = f"max_steps={record['steps']}"
    if record["sweep"] and "experiment" in earlier:  # whose file may ask for the whole sweep
        earlier["hydra.mode"] = "hydra.mode=RUN"
    left_out = [key for key, word in now.items() if word == f"~{key}" and key in earlier]

    words = {key: word for key, word in earlier.items() if key not in NOT_REPEATED} | now
    overrides = [word for key, word in words.items() if key != "repeat" and key not in left_out]
    print(f"Repeating {short_path(folder)} as: {quoted(overrides)}")
    return overrides, record.get("config_dir")
