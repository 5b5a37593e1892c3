import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import openai
import pytest

from lmexp import InferenceEngine, load_model, load_tokenizer
from tests.samples import ROOT


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
def test_the_command_serves_until_ctrl_c_and_writes_nothing(trained):
    models = {"model.path": "llama", "task.baseline": "xonelm", "task.draft": "xonelm"}
    words = [f"{key}={trained(name)}" for key, name in models.items()]
    with subprocess.Popen(
        [sys.executable, ROOT / "evaluate.py", "task=serve", "task.port=0", "task.max_new_tokens=5", *words],
        env=os.environ | {"LMEXP_API_KEY": "secret"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        preexec_fn=lambda: signal.signal(
            signal.SIGINT, signal.SIG_DFL
        ),  # a shell's background jobs ignore it
    ) as server:
        try:
            url = next(line.split()[-1] for line in server.stdout if line.strip().startswith("API"))
            client = openai.OpenAI(base_url=url, api_key="secret", max_retries=0)
            for model, name in zip(client.models.list(), ("llama", "xonelm"), strict=True):
                engine = InferenceEngine(load_model(trained(name)), load_tokenizer(trained(name)))
                reply = client.completions.create(
                    model=model.id, prompt="The cat", temperature=0, max_tokens=99
                )
                assert reply.choices[0].text == engine.generate("The cat", 5, temperature=0)
            with pytest.raises(openai.BadRequestError, match="no chat template"):
                client.chat.completions.create(model="", messages=[{"role": "user", "content": "Hi"}])
        finally:
            server.send_signal(signal.SIGINT)
        said = server.stdout.read()
    assert server.returncode == 0 and "secret" not in said and "Traceback" not in said
    assert not list(Path().glob("*/*"))


def test_an_open_host_needs_a_key_and_a_taken_port_is_named(trained, script, monkeypatch):
    monkeypatch.delenv("LMEXP_API_KEY", raising=False)
    serve = "evaluate", "task=serve", f"model.path={trained('llama')}"
    assert script(*serve, "task.host=0.0.0.0").refused("needs a key", "LMEXP_API_KEY")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert script(*serve, f"task.port={taken.getsockname()[1]}").refused("task.port")
