import json
import shutil

import gguf
import pytest

from lmexp import load_model
from lmexp.models.quantized import quantized_layers
from lmexp.quant.scheme import TYPES
from lmexp.runtime.files import file_digest
from lmexp.tracking.services.wandb_run import WandbRun

QUICK = ["hardware=cpu", "calibration.samples=8", "calibration.seq_len=64"]


def contents(folder):
    return {file: file_digest(file) for file in folder.rglob("*") if file.is_file()}


@pytest.fixture
def quantize(script, trained):
    def run(*arguments, model="llama", **options):
        return script("quantize", *QUICK, *arguments, f"model.path={trained(model)}", **options)

    return run


def test_a_sweep_runs_every_type_on_xonelm_and_leaves_the_source_alone(quantize, trained):
    before = contents(trained("xonelm"))
    sweep = quantize("-m", f"quant={','.join(TYPES)}", "quant.embeddings=true", model="xonelm")
    assert sweep.code == 0 and contents(trained("xonelm")) == before
    results = {
        json.loads((job / "run.json").read_text())["choices"]["quant"]: json.loads(
            (job / "result.json").read_text()
        )
        for job in sweep.folder.glob("*/")
        if (job / "model").exists()
    }
    assert set(results) == set(TYPES)
    for result in results.values():
        assert result["task"] == "quantize" and result["after"]["bytes"] < result["before"]["bytes"]
        assert result["after"]["perplexity"] == pytest.approx(result["before"]["perplexity"], rel=0.1)
        assert 0.7 < result["top1_agreement"] <= 1 and result["after"]["tokens_per_second"] > 0
    assert 0 < results["int8_dynamic"]["kl"] < results["int4_gptq"]["kl"] < results["int4_rtn"]["kl"]
    assert [name for name, result in results.items() if "size only" in str(result["notes"])] == ["fp8"]
    assert "blocks.*.attention.latent_up" in sweep.out and "Only lmexp loads" in sweep.out


def test_the_bare_script_takes_the_newest_run_and_evaluate_agrees_with_it(
    script, trained, tmp_path, monkeypatch
):
    tables = {}
    monkeypatch.setattr(WandbRun, "table", lambda _, name, columns, rows, step: tables.update({name: rows}))
    shutil.copytree(trained("llama"), tmp_path / "outputs" / "newest")
    run = script("quantize")
    result = run.result
    order = [
        "newest training",
        "Estimated sizes",
        "Left in float",
        "Worst layers",
        "top-1 agreement",
        "Next, try",
    ]
    assert sorted(order, key=run.out.index) == order and "Only lmexp" not in run.out
    assert "fewer than the 65,536 asked for" in run.err
    assert tables["quantization/before_and_after"][1] == ["KL", None, result["kl"]]
    assert tables["quantization/worst_layers"][0][1] == max(each["error"] for each in result["worst_layers"])

    for side, path in ("before", trained("llama")), ("after", run.folder):
        measured = script("evaluate", f"model.path={path}").result
        assert measured["perplexity"] == pytest.approx(result[side]["perplexity"], rel=1e-4)
    generated = script("evaluate", "task=generate", f"model.path={run.folder}", "task.prompts=[The]")
    assert generated.result["generations"][0]["text"]


def test_validation_text_never_reaches_calibration(quantize, text_file, tmp_path):
    runs = []
    for word in "cat", "dog":
        (tmp_path / f"{word}.txt").write_text(f"The {word} sang a song. " * 20)
        runs.append(quantize("data=text", f"data.path={text_file}", f"data.val_path={word}.txt"))
    assert runs[0].result["kl"] != runs[1].result["kl"] and runs[0].result["calibration_tokens"] == 512
    assert len({file_digest(run.folder / "model" / "model.safetensors") for run in runs}) == 1


@pytest.mark.parametrize(("kind", "stored_as"), [("bf16", "BF16"), ("fp16", "F16")])
def test_a_float_type_is_exported_as_that_type_with_a_modelfile(kind, stored_as, quantize):
    folder = quantize("export=gguf", f"quant={kind}").folder / "model"
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(folder / "model.gguf").tensors}
    assert {(len(each.shape), each.tensor_type.name) for each in tensors.values()} == {
        (1, "F32"),
        (2, stored_as),
    }
    down = tensors["blk.0.ffn_down.weight"]
    assert (
        gguf.dequantize(down.data, down.tensor_type).tolist()
        == load_model(folder).blocks[0].mlp.down_proj.weight.tolist()
    )
    assert (
        (folder / "Modelfile").read_text().startswith('FROM ./model.gguf\nPARAMETER stop "<|endoftext|>"\n')
    )


def test_gguf_export_brings_its_group_size_and_its_command(quantize):
    run = quantize("export=gguf")
    assert f"llama-completion -m {run.folder.name}/model/model.gguf" in run.out
    kinds = {
        tensor.tensor_type.name for tensor in gguf.GGUFReader(run.folder / "model" / "model.gguf").tensors
    }
    assert kinds == {"Q4_0", "F32"}
    assert {layer.grid.group_size for layer in quantized_layers(load_model(run.folder)).values()} == {32}


def test_a_finished_run_is_not_repeated_and_its_model_is_final(quantize, script, text_file):
    first = quantize("quant=int8_dynamic", "quant.symmetric=false", folder="done")
    result = first.result
    assert "applies to the int4 types only" in first.err
    again = quantize("quant=int8_dynamic", "quant.symmetric=false", folder="done")
    assert "finished this experiment already" in again.out and again.result == result
    assert quantize("quant=fp8", folder="done").refused("another experiment", "quant.type")
    assert script("quantize", f"model.path={first.folder}").refused("quantized already")
    training = "model=pretrained", f"model.path={first.folder}", "data=text", f"data.path={text_file}"
    assert script("train", *training).refused("cannot be trained", "float model")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["quant=int3"], "int4_awq"),
        (["quant.group_size=100"], "quant.group_size=100"),
        (["+quant.bits=3"], "quant.bits is not a setting"),
        (["quant.skip=[lm_tail]"], "lm_tail"),
        (["calibration.samples=0"], "needs calibration data"),
        (["calibration.seq_len=many"], "calibration.seq_len=many"),
        (["export=onnx"], "export=onnx"),
        (["export=gguf", "quant=fp8"], "cannot hold fp8"),
        (["data.val_fraction=1"], "data.val_fraction"),
        (["seq_len=999"], "beyond the model's context"),
    ],
    ids=str,
)
def test_bad_requests_are_refused_before_the_work(arguments, words, quantize):
    run = quantize(*arguments)
    assert run.refused(words) and not list(run.folder.glob("*"))


def test_the_source_folder_cannot_be_the_run_folder(script, trained, tmp_path):
    source = shutil.copytree(trained("llama") / "best", tmp_path / "source")
    before = contents(source)
    assert script("quantize", f"model.path={source}", folder="source").refused("never changed")
    assert contents(source) == before


@pytest.mark.slow
def test_a_hub_model(script):
    arguments = (
        "model.path=HuggingFaceTB/SmolLM2-135M",
        "quant=int8_static",
        "seq_len=256",
        "eval_max_tokens=1024",
    )
    result = script("quantize", *arguments, "calibration.samples=4", "data.max_documents=200").result
    assert result["after"]["perplexity"] < 1.1 * result["before"]["perplexity"]
    assert result["after"]["bytes"] < 0.62 * result["before"]["bytes"]
