"""A run's identity covers the user's own code."""

import importlib
import json
import sys
from pathlib import Path

import pytest

import lmexp
from lmexp.experiments.inputs import declared_inputs
from tests.plugins import forget_plugins, stop_at_step

FILES = {
    "my_conf/optimizer/mine.yaml": "_target_: my_package.optim.Mine\nlr: ${lr}\n",
    "my_package/__init__.py": "",
    "my_package/optim.py": (
        "import torch\n\nfrom . import rates\n\n\nclass Mine(torch.optim.SGD):\n"
        "    def __init__(self, params, lr):\n        import my_late\n\n"
        "        super().__init__(params, lr, momentum=rates.MOMENTUM)\n"
    ),
    "my_package/rates.py": "MOMENTUM = 0.5\n",
    "my_package/unused.py": "",
    "my_late.py": "import numpy\n",
    "my_plugin.py": "import importlib\n\nimportlib.import_module('my_spaces.deep.part')\n",
    "my_spaces/deep/part.py": "",
    "my_scorer.py": "def glossary(prediction, reference, prompt):\n    return 1.0\n",
}
NAMED = ["--config-dir=my_conf", "optimizer=mine", "plugins=[my_plugin]", "scorers=[my_scorer.glossary]"]
RUN = [name for name in FILES if name.endswith(".py") and "unused" not in name]


@pytest.fixture(autouse=True)
def files():
    for name, content in FILES.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)


def edit(name, line="EDITED = True"):
    Path(name).write_text(f"{Path(name).read_text()}{line}\n")
    forget_plugins()


def test_an_edit_of_any_file_that_runs_is_refused_by_name(script, quick):
    job = [*quick, *NAMED, "max_steps=4"]
    with stop_at_step(2):
        script("train", *job, folder="r")
    assert sorted(json.loads(Path("r/run.json").read_text())["code"]) == sorted(RUN)
    for name in RUN:
        edit(name)
        assert script("train", "resume=r", folder="r").refused(f"{name} has changed")
        Path(name).write_text(FILES[name])

    edit("my_package/unused.py")
    Path("my_package/rates.py").write_bytes(b"MOMENTUM = 0.5\r\n")  # as git checks it out on Windows
    assert script("train", "resume=r", folder="r").result["step"] == 4
    edit("my_package/optim.py")
    assert script("train", *job, folder="r").refused("my_package/optim.py has changed")


def test_a_sweep_runs_its_stale_jobs_again_and_ranks_no_earlier_code(script, quick):
    def results():
        return {file.parent.name: file.read_text() for file in Path("s").glob("*/result.json")}

    sweep = ["-m", "--config-dir=my_conf", *quick, "optimizer=mine,adamw", "lr=0.1"]
    script("train", *sweep, "seed=0,1", folder="s")
    before = results()
    edit("my_package/rates.py", "MOMENTUM = 0.0")
    again = script("train", *sweep, "seed=0", folder="s")
    [changed] = [name for name, result in results().items() if result != before[name]]
    assert "optimizer=mine" in changed and "seed=0" in changed and again.code == 0
    assert Path("s/.stale", f"{changed}.1", "result.json").read_text() == before[changed]
    assert "stale: it ran an earlier version of my_package/rates.py" in again.out

    compared = script("evaluate", "task=compare", "task.runs=s").result
    assert sorted(len(group["runs"]) for group in compared["groups"]) == [1, 1, 2]
    assert any("different versions of my_package/rates.py" in each for each in compared["warnings"])


def test_python_does_not_pass_a_module_that_it_has_not_read_again_for_the_new_one(quick):
    lmexp.train(*quick, *NAMED)
    Path("my_package/rates.py").write_text("MOMENTUM = 0.25\n")
    with pytest.raises(lmexp.UserError, match="my_package/rates.py has changed since Python imported it"):
        lmexp.train(*quick, *NAMED)
    importlib.reload(sys.modules["my_package.rates"])
    assert lmexp.train(*quick, *NAMED)["step"] == 2


def test_libraries_count_only_where_the_config_names_them():
    config = {"optimizer": {"_target_": "torch.optim.SGD"}, "model": {"_target_": "lmexp.Llama"}}
    assert declared_inputs(config).code == {}
    named = declared_inputs({"plugins": ["yaml.loader"]}).code
    assert list(named) == ["yaml/__init__.py", "yaml/loader.py"]
