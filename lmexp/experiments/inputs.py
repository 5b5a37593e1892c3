"""A config's inputs, as its components declare them."""

import pkgutil
from contextlib import suppress
from typing import Any

from lmexp.components import components_in, targets_in
from lmexp.data.cleaning.settings import cleaning_keys
from lmexp.data.tokenizer_settings import TokenizerSettings
from lmexp.runtime.files import digest
from lmexp.tasks.settings import TaskSettings
from lmexp.tracking.comparability import SCORERS, scorer_names
from lmexp.tracking.inputs import Inputs
from lmexp.tracking.keys import RUNTIME_SECTIONS, KeyRoles, matches
from lmexp.tracking.user_code import code_fingerprints, files_fingerprint, names_in


def roles_of(config: dict[str, Any]) -> KeyRoles:
    roles = KeyRoles.declared_by(TaskSettings) | KeyRoles.declared_by(TokenizerSettings, "tokenizer.")
    for prefix, target in components_in(config):
        with suppress(ImportError, AttributeError, ValueError):  # whoever builds it says what is wrong
            component = pkgutil.resolve_name(target)
            roles |= KeyRoles.declared_by(component, prefix)
            if matches(prefix, ("data",)):
                roles |= _cleaning_roles(component, prefix)
    return roles


def _cleaning_roles(source_class: Any, prefix: str) -> KeyRoles:
    """The token store's fingerprint covers the excluded files."""
    prefixes = (prefix, f"{prefix}sources.*.")
    keys = {name: tuple(each + name for each in prefixes) for name in cleaning_keys(source_class)}
    return KeyRoles(location_keys=keys.get("exclude", ()), code_keys=keys.get("filters", ()))


def settings_of(config: dict[str, Any]) -> Inputs:
    """Without reading any file."""
    return Inputs(config, roles_of(config))


def declared_inputs(config: dict[str, Any]) -> Inputs:
    """With the user's code and the components' files. The task adds the data and the models as it reads them."""
    inputs = settings_of(config)
    experiment = {key: value for key, value in config.items() if key not in RUNTIME_SECTIONS}
    scorers = names_in(config.get("scorers"))
    named = [*names_in(config.get("plugins")), *scorers, *targets_in(experiment), *inputs.code_names()]
    inputs.code = code_fingerprints(named)
    for key, value in inputs.values.items():
        if value and matches(key, inputs.roles.file_keys):
            inputs.fingerprints[key] = files_fingerprint(key, value)
    for scorer, name in zip(scorers, scorer_names(inputs), strict=True):
        inputs.measured_on[f"{SCORERS} {name}"] = digest(code_fingerprints([scorer]))
    return inputs
