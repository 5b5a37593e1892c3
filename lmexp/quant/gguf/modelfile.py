"""Ollama's Modelfile. Ollama runs Go templates, not Jinja, so one is built from what the chat template writes."""

import itertools
import json
import re
from contextlib import suppress

from lmexp.data.records import BadRow
from lmexp.data.tokenizer import Tokenizer
from lmexp.inference.sampling import Sampling
from lmexp.quant.gguf.tokenizer import added_start
from lmexp.tracking import console

CONVERSATIONS = (["user"], ["user", "assistant", "user"], ["system", "user"])
LONGER = (["user", "assistant"] * 2 + ["user"], ["system", *["user", "assistant"] * 2, "user"])
CONTENT = re.compile(r"probe\d+")

Joints = dict[tuple[str, str], str]  # the text between two roles' contents; "start" and "end" count as roles


def modelfile(tokenizer: Tokenizer, weights_file: str, system: str | None = None) -> str:
    lines = [f"FROM ./{weights_file}"]
    if tokenizer.chat_template:
        lines.append(f'TEMPLATE """{_go_template(_joints(tokenizer))}"""')
    if tokenizer.chat_template and system:
        if '"""' in system or system.endswith('"'):
            console.warn(
                "A Modelfile cannot hold the quotes of this model's system text. Send it with each request."
            )
        else:
            lines.append(f'SYSTEM """{system}"""')
    stops = (tokenizer.decode([stop], skip_special_tokens=False) for stop in sorted(tokenizer.stop_ids))
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if stop.isprintable() and stop and '"' not in stop]
    # Those of task=generate. Ollama's own include a repetition penalty.
    sampling = Sampling()
    settings = {
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k,
        "repeat_penalty": 1,
    }
    return "\n".join([*lines, *(f"PARAMETER {name} {value}" for name, value in settings.items()), ""])


def _joints(tokenizer: Tokenizer) -> Joints:
    joints: Joints = {}
    for roles in CONVERSATIONS:
        joints = _joints_in(tokenizer, roles) | joints
    is_faithful = all(
        _joints_in(tokenizer, roles).items() <= joints.items() for roles in (*CONVERSATIONS, *LONGER)
    )
    if ("start", "user") in joints and ("start", "system") not in joints:
        console.warn(
            "This chat template has no system turn. In Ollama, a system text goes before the user's first."
        )
        joints |= {("start", "system"): joints["start", "user"], ("system", "user"): "\n\n"}
    start = added_start(tokenizer)  # by Ollama itself
    for pair in [pair for pair in joints if pair[0] == "start"]:
        is_faithful &= joints[pair].startswith(start)
        joints[pair] = joints[pair].removeprefix(start)
    if not (is_faithful and ("assistant", "user") in joints):
        console.warn(
            "The Modelfile's template only comes close to this chat template. llama-server runs the real one."
        )
    return joints


def _joints_in(tokenizer: Tokenizer, roles: list[str]) -> Joints:
    """Empty if the template refuses such a conversation, or does not show each turn once and in order."""
    messages = [{"role": role, "content": f"probe{index}"} for index, role in enumerate(roles)]
    with suppress(BadRow):
        text = tokenizer.template.render(messages, {}, add_generation_prompt=True)
        if CONTENT.findall(text) == [message["content"] for message in messages]:
            # Of two texts between the same roles, the later one stays. The longer conversations test that.
            return dict(zip(itertools.pairwise(["start", *roles, "end"]), CONTENT.split(text), strict=True))
    return {}


def _go_template(joints: Joints) -> str:
    """JSON spells a text as Go does, and leaves no line break or triple quote to end the Modelfile's value."""
    lines = ['{{- $last := "start" }}', "{{- range .Messages }}", '{{- $joint := print $last "/" .Role }}']
    for (before, after), text in joints.items():
        if after != "end":
            lines.append('{{- if eq $joint "' + f"{before}/{after}" + '" }}' + _printed(text) + "{{ end }}")
    lines += ["{{- .Content }}{{ $last = .Role }}", "{{- end }}"]
    return "\n".join(
        [*lines, '{{- if eq $last "user" }}' + _printed(joints.get(("user", "end"), "")) + "{{ end }}"]
    )


def _printed(text: str) -> str:
    return "{{ " + json.dumps(text, ensure_ascii=False) + " }}"
