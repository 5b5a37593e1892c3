"""The Modelfile, in the Ollama that is on the PATH."""

import json
import os
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import pytest
import torch

from lmexp import InferenceEngine
from lmexp.quant.gguf.export import write_gguf
from lmexp.quant.gguf.modelfile import modelfile
from lmexp.quant.gguf.tokenizer import added_start
from tests.samples import small_model
from tests.templates import STYLES, with_template

TURNS = [
    {"role": role, "content": f"Turn {n}"} for n, role in enumerate(["system", "user", "assistant", "user"])
]


@pytest.mark.parametrize("style", STYLES)
def test_a_template_that_cannot_be_matched_is_said(style, capsys):
    lines = modelfile(with_template(STYLES[style]), "model.gguf", "Be brief.").splitlines()
    assert {'PARAMETER stop "<|shut|>"', 'SYSTEM """Be brief."""', "PARAMETER repeat_penalty 1"} <= set(lines)
    assert ("only comes close" in capsys.readouterr().err) == (style == "mistral")  # it moves the system text


def test_a_template_without_a_system_turn_still_opens_the_users(capsys):
    refusing = (
        "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + STYLES["chatml"]
    )
    assert '"start/system" }}{{ "<|open|>user\\n" }}' in modelfile(with_template(refusing), "model.gguf")
    assert "no system turn" in capsys.readouterr().err


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    if not shutil.which("ollama"):
        pytest.skip("needs Ollama on the PATH")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    own = {
        "OLLAMA_HOST": f"127.0.0.1:{port}",
        "HOME": str(tmp_path_factory.mktemp("ollama")),
        "OLLAMA_NO_CLOUD": "1",
    }
    with subprocess.Popen(["ollama", "serve"], env=os.environ | own) as server:
        for _ in range(300):
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.1)
        yield os.environ | own
        server.kill()


@pytest.mark.slow
@pytest.mark.parametrize("style", [None, *(style for style in STYLES if style != "mistral")])
def test_ollama_has_lmexps_prompt_tokens(style, ollama, tokenizer):
    chat = with_template(STYLES[style]) if style else tokenizer.for_chat()
    engine = InferenceEngine(small_model("llama", len(chat), dim=128, mlp_dim=96).half().float(), chat)
    write_gguf(engine.model, chat, Path("model.gguf"), torch.float16)
    Path("Modelfile").write_text(modelfile(chat, "model.gguf"))
    subprocess.run(["ollama", "create", style or "own", "-f", "Modelfile"], env=ollama, check=True)

    def ask(messages, **more):
        body = {"model": style or "own", "messages": messages, "stream": False, **more}
        with urllib.request.urlopen(
            f"http://{ollama['OLLAMA_HOST']}/api/chat", json.dumps(body).encode(), 60
        ) as reply:
            return json.load(reply)

    for messages in TURNS, TURNS[1:], TURNS[:2], TURNS[1:2]:
        prompt = engine.encode_chat(messages)
        rendered = ask(messages, _debug_render_only=True)["_debug_info"]["rendered_template"]
        assert chat.template.encode([added_start(chat) + rendered]) == [prompt]
        reply = ask(messages, options={"temperature": 0, "num_predict": 1})
        assert reply["prompt_eval_count"] == len(prompt)
