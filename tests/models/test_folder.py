import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from lmexp import InferenceEngine, load_model, load_tokenizer
from lmexp.checks import UserError
from lmexp.models.formats.folder import save_model
from lmexp.models.transforms import grow_embeddings
from tests.checkpoints import VARIANTS, checkpoint, edit
from tests.samples import ROOT, small_model


def assert_same_logits_and_greedy_tokens(path, theirs, prompt, tolerance):
    model, tokenizer = load_model(path), load_tokenizer(path)
    ids = AutoTokenizer.from_pretrained(path)(prompt, return_tensors="pt").input_ids
    assert tokenizer.encode(prompt) == ids[0].tolist()
    with torch.no_grad():
        assert (model(ids).logits - theirs(ids).logits).abs().max() < tolerance
    expected = theirs.generate(ids, max_new_tokens=24, do_sample=False)[0, ids.shape[1] :].tolist()
    assert InferenceEngine(model, tokenizer).generate(prompt, 24, temperature=0) == tokenizer.decode(expected)


@pytest.mark.parametrize("variant", VARIANTS)
def test_families_match_transformers_both_ways(variant, tokenizer):
    theirs = checkpoint(tokenizer, variant, max_shard_size="30KB")
    assert Path("theirs/model.safetensors.index.json").exists()
    assert_same_logits_and_greedy_tokens(
        "theirs", theirs, "The cat went to the river and sang a song. " * 3, 1e-4
    )
    save_model(load_model("theirs"), tokenizer, Path("ours"))
    x = torch.randint(320, (2, 60))
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained("ours")(x).logits, theirs(x).logits)


@pytest.mark.slow
def test_smollm2():
    name = "HuggingFaceTB/SmolLM2-135M"
    theirs = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    assert_same_logits_and_greedy_tokens(name, theirs, "In 1969, the first people to walk on the Moon", 1e-3)


def test_a_llama_trained_here_loads_in_transformers(trained):
    folder = trained("llama") / "best"
    theirs = AutoModelForCausalLM.from_pretrained(folder)
    assert theirs.lm_head.weight is theirs.model.embed_tokens.weight
    assert_same_logits_and_greedy_tokens(folder, theirs, "Story 7.\nThe café", 1e-4)


@pytest.mark.parametrize("name", ["xonelm", "llama"])
def test_round_trip_is_exact_and_keeps_weights_tied(name, tokenizer):
    model, x = small_model(name, 320), torch.randint(320, (1, 30))
    save_model(model, tokenizer, Path("a é=1"))
    state = torch.get_rng_state()
    loaded = load_model("a é=1")
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(loaded(x).logits, model(x).logits) and loaded.head.weight is loaded.embedding.weight


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "architecture 'gpt2'"),
        ({"model_type": "os.system"}, "architecture 'os.system'"),
        ({"hidden_act": "gelu"}, "hidden_act=gelu"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "'dynamic' is not supported"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"intermediate_size": 64}, "gate_proj.weight has shape"),
        ({"num_hidden_layers": 3}, "lacks model.layers.2"),
        ({"num_hidden_layers": 1}, "no place for"),
        ({"tie_word_embeddings": True}, "settings tie them"),
    ],
)
def test_configs_are_refused_by_name(changes, message, tokenizer):
    checkpoint(tokenizer)
    edit("theirs/config.json", **changes)
    with pytest.raises(UserError, match=message):
        load_model("theirs")


def test_damaged_pickled_and_future_folders(tokenizer):
    save_model(small_model("llama", 320), tokenizer, Path("m"))
    weights = Path("m/model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(UserError, match="model.safetensors is damaged or cut off"):
        load_model("m")
    weights.rename("m/pytorch_model.bin")
    with pytest.raises(UserError, match="only pickled weights"):
        load_model("m")
    edit("m/lmexp.json", format_version=2)
    with pytest.raises(UserError, match="format version 2"):
        load_model("m")


class NotFound(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(404)
        self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()


@pytest.mark.parametrize(
    ("listening", "message"), [(True, "Check the spelling"), (False, "network connection")]
)
def test_wrong_hub_id_and_no_network(listening, message, tmp_path):
    with HTTPServer(("127.0.0.1", 0), NotFound) as server, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        port = server.server_port if listening else deaf.getsockname()[1]
        environment = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": str(tmp_path)}
        command = [sys.executable, ROOT / "evaluate.py", "model.path=nobody/nothing"]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        server.shutdown()
    assert done.returncode == 1 and "nobody/nothing" in done.stderr and message in done.stderr, done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(("rows", "tied"), [(320, True), (320, False), (384, True)])
def test_embedding_growth(rows, tied, tokenizer):
    model, chat = small_model("llama", rows, tie_embeddings=tied, dim=256), tokenizer.for_chat()
    old = [layer.weight[:320].clone() for layer in (model.embedding, model.head)]
    grow_embeddings(model, tokenizer, chat, seed=0)
    assert model.vocab_size == max(rows, 324) and (model.head.weight is model.embedding.weight) == tied
    for layer, before in zip((model.embedding, model.head), old, strict=True):
        assert torch.equal(layer.weight[:320], before)
        assert torch.equal(layer.weight[chat.backend.token_to_id("<|endofturn|>")], before[tokenizer.end_id])
        noise = layer.weight[chat.backend.token_to_id("<|user|>")] - before.mean(0)
        assert (noise.std() / before.std()).item() == pytest.approx(0.1, rel=0.2)
