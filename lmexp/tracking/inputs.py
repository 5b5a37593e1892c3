"""Everything that a run's result depends on, and how the inputs of two runs differ.

Whatever reads an old result asks this module whether it still holds: a run folder, a sweep, a search and a comparison.
"""

from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from lmexp.checks import listed
from lmexp.runtime.files import digest
from lmexp.tracking import older_runs
from lmexp.tracking.keys import ROUNDING_KEYS, KeyRoles, flatten, matches

# The config keys that decide what each of lmexp's fingerprints is taken from. The fingerprint of a file key is
# named after that key, and any other belongs to the task.
TOKENIZER_KEYS = ("tokenizer", "data", "model.path", "task.target", "task._target_")
TAKEN_FROM = {
    "model": ("model.path",),
    "source model": ("model.path", "init_weights"),
    "target model": ("task.target",),
    "draft": ("task.draft",),
    "baseline": ("task.baseline",),
    "benchmark": ("benchmarks",),
    "data source": ("data",),
    "tokenizer": TOKENIZER_KEYS,
}
TASK_KEYS = (*TOKENIZER_KEYS, "task", "seq_len")


@dataclass
class Inputs:
    config: dict[str, Any]
    roles: KeyRoles
    code: dict[str, str] = field(default_factory=dict)  # a fingerprint of each of the user's files
    fingerprints: dict[str, str] = field(default_factory=dict)  # of the content that the run reads, by name
    data_source: str | None = None  # the data's fingerprint before it is tokenized
    measured_on: dict[str, str] = field(default_factory=dict)  # what comparability.py looks at
    precision: str | None = None  # what hardware.precision came to on the machine

    @classmethod
    def from_record(cls, config: dict[str, Any], record: dict[str, Any]) -> "Inputs":
        """Of a saved run. Its classes are not imported, since run.json has what they declared."""
        roles = {role: tuple(keys) for role, keys in record.get("roles", {}).items()}
        return cls(
            config,
            KeyRoles(**roles) if roles else older_runs.ROLES,
            record.get("code", {}),
            record.get("fingerprints", {}),
            record.get("data_source"),
            record.get("measured_on") or older_runs.measured_on(config, record),
            record.get("precision"),
        )

    def to_record(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "config"}

    @cached_property
    def values(self) -> dict[str, Any]:
        """By dotted key. A key that the run's release lacked has the value that gives that release's behaviour."""
        return older_runs.ADDED_KEYS | dict(flatten(self.config))

    def settings(self, roles: KeyRoles | None = None) -> dict[str, Any]:
        """The values that decide the result. Of a location, only whether there is one counts."""
        roles = roles or self.roles
        settings = {}
        for key, value in self.values.items():
            if roles.is_location(key):
                value = True if value else None
            if value is not None and not roles.is_runtime(key):
                settings[key] = value
        return settings

    def code_names(self, prefix: str = "") -> list[str]:
        """The classes and functions that the code keys name. A built-in name, such as relu2, has no module."""
        names = []
        for key, value in self.values.items():
            if key.startswith(prefix) and matches(key, self.roles.code_keys):
                names += [each for each in listed(value) if isinstance(each, str) and module_of(each)]
        return names

    def plugins(self) -> list[str]:
        """What a later command has to import to load the run's model, since loading imports nothing itself."""
        modules = [str(each) for each in listed(self.config.get("plugins")) if each]
        for name in self.values.get("model._target_", ""), *self.code_names("model."):
            if module_of(name).partition(".")[0] not in ("", "lmexp", "torch"):
                modules.append(module_of(name))
        return list(dict.fromkeys(modules))

    def rounding(self, key: str) -> Any:
        """The value of one of ROUNDING_KEYS, with `auto` resolved if the run recorded that."""
        if key == "hardware.precision" and self.precision:
            return self.precision
        return self.values.get(key)

    def versions(self) -> dict[tuple[str, str], str]:
        """Each fingerprint, under its name and a digest of the config values that say where it was taken.

        Two runs that have different fingerprints under one such pair found different things in the same place.
        """
        versions = {(file, "code"): fingerprint for file, fingerprint in self.code.items()}
        source = {"data source": self.data_source} if self.data_source else {}
        for name, fingerprint in (source | self.fingerprints).items():
            keys = (name,) if name in self.values else TAKEN_FROM.get(name, TASK_KEYS)
            place = {key: str(value) for key, value in flatten(self.config) if value and matches(key, keys)}
            place.pop("task.name", None)  # only a label
            if name in ("data", "tokenizer"):
                place |= self.code  # the user's code may have made the tokens
            if place:
                versions[name, digest(place)] = fingerprint
        return versions


def module_of(name: str) -> str:
    """Of `module.Class` or `module:function`."""
    return name.rpartition(":" if ":" in name else ".")[0]


class Difference(NamedTuple):
    kind: Literal["setting", "rounding", "code", "content"]
    name: str  # a config key, a file of the user's, or the name of a fingerprint
    old: Any
    new: Any


def differences(saved: Inputs, now: Inputs) -> list[Difference]:
    """Empty if both are the same experiment. A fingerprint that only one of them has is no difference."""
    roles = saved.roles | now.roles
    old, new = saved.settings(roles), now.settings(roles)
    found = []
    for key in old | new:
        if old.get(key) != new.get(key):
            found.append(Difference("setting", key, old.get(key), new.get(key)))
    for key in ROUNDING_KEYS:
        if saved.values.get(key) != now.values.get(key) and saved.rounding(key) != now.rounding(key):
            found.append(Difference("rounding", key, saved.rounding(key), now.rounding(key)))
    for file, fingerprint in now.code.items():
        if saved.code.get(file, fingerprint) != fingerprint:
            found.append(Difference("code", file, saved.code[file], fingerprint))
    for name, fingerprint in now.fingerprints.items():
        if saved.fingerprints.get(name, fingerprint) != fingerprint:
            found.append(Difference("content", name, saved.fingerprints[name], fingerprint))
    return found
