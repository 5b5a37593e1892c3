"""llama.cpp's programs, which must be on the PATH. The GGUF tests run them through this too."""

import re
import subprocess


def llama_cpp(program: str, *arguments: object) -> subprocess.CompletedProcess:
    done = subprocess.run([program, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{program} exited with {done.returncode}:\n{done.stderr}")
    return done


def llama_cpp_perplexity(*arguments: object) -> float:
    for _ in range(3):  # about one run in 100 exits before its last log lines are written
        done = llama_cpp("llama-perplexity", *arguments)
        if found := re.search(r"PPL = ([\d.]+)", done.stdout + done.stderr):
            return float(found[1])
    raise RuntimeError(f"llama-perplexity printed no perplexity:\n{done.stderr}")
