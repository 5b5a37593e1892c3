"""Chat templates in the styles of the well-known families, a tokenizer for them, and random conversations."""

import re

import tokenizers
from transformers import PreTrainedTokenizerFast

from lmexp.data.chat.answers import Conversation, encode_examples
from lmexp.data.tokenizer import Tokenizer
from tests.samples import stories

EACH = "{% for m in messages %}"
CALLS = "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
TOOLS = "{% if tools %}<|open|>tools\n{{ tools | tojson }}<|shut|>\n{% endif %}"
OPENING = "{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"
SYSTEM = "{% set rule = messages[0].content if messages[0].role == 'system' else '' %}"
STYLES = {
    "chatml": TOOLS + EACH + "<|open|>{{ m.role }}\n{{ m.content }}" + CALLS + "<|shut|>\n{% endfor %}" + OPENING,
    # Trims, parts the header by a blank line, and ends a tool call with a token of its own.
    "llama3": "{{ bos_token }}" + TOOLS + EACH + "<|open|>{{ m.role }}<|mid|>\n\n{{ m.content | trim }}" + CALLS
    + "{{ '<|call|>' if m.tool_calls else '<|shut|>' }}{% endfor %}"
    "{% if add_generation_prompt %}<|open|>assistant<|mid|>\n\n{% endif %}",
    # No generation prompt. The system text and the tools go with the last user's turn, while it is the last.
    "mistral": SYSTEM + "{{ bos_token }}" + EACH + "{% if m.role == 'user' %}<|open|>"
    "{% if loop.last %}{{ rule }} {{ tools | tojson if tools else '' }}\n\n{% endif %}{{ m.content }}<|mid|>"
    "{% elif m.role == 'tool' %}<|call|>{{ m.content }}<|call|>"
    "{% elif m.role == 'assistant' %} {{ m.content | trim }}" + CALLS + "{{ eos_token }}{% endif %}{% endfor %}",
    # No system role, and no place for tools.
    "gemma": SYSTEM + "{{ bos_token }}{% for m in messages if m.role != 'system' %}"
    "<|open|>{{ 'model' if m.role == 'assistant' else 'user' }}\n{{ rule + '\n\n' if rule and loop.first else '' }}"
    "{{ m.content | trim }}" + CALLS + "<|shut|>\n{% endfor %}{% if add_generation_prompt %}<|open|>model\n{% endif %}",
    # Reasoning stays only after the last user's turn, and a last answer without any gets an empty block.
    "qwen3": TOOLS + "{% set n = namespace(asked=0) %}" + EACH
    + "{% if m.role == 'user' %}{% set n.asked = loop.index %}{% endif %}{% endfor %}" + EACH + "<|open|>{{ m.role }}\n"
    "{% set parts = (m.content or '').rpartition('</think>') %}"
    "{% set thought = m.reasoning_content or parts[0].replace('<think>', '') | trim %}"
    "{% if m.role == 'assistant' and loop.index > n.asked and (thought or loop.last) %}"
    "<think>\n{{ thought }}\n</think>\n\n{% endif %}{{ parts[2].lstrip('\n') }}" + CALLS + "<|shut|>\n{% endfor %}"
    + OPENING + "{% if add_generation_prompt and enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}",
    # Never shows reasoning, but its prompt opens a block of it.
    "r1": "{{ bos_token }}" + TOOLS + EACH + "{% if m.role == 'assistant' %}<|mid|>"
    "{{ (m.content or '').split('</think>')[-1] }}" + CALLS
    + "{{ eos_token }}{% else %}<|open|>{{ m.content }}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|mid|><think>\n{% endif %}",
}  # fmt: skip
MARKERS = ["<|open|>", "<|shut|>", "<|mid|>", "<|call|>"]
TOOL = {
    "type": "function",
    "function": {
        "name": "find",
        "description": "Finds an animal",
        "parameters": {
            "type": "object",
            "properties": {"animal": {"type": "string", "description": "Which"}},
        },
    },
}


def with_template(template, metaspace=False, markers=MARKERS, eos="<|shut|>"):
    texts = [*stories(30), *["a\n\nb \n\n\nc", "".join(map(chr, range(32, 127)))] * 20]
    if metaspace:
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        backend.decoder = tokenizers.decoders.Metaspace(prepend_scheme="never")
        trainer = tokenizers.trainers.BpeTrainer(
            vocab_size=200, special_tokens=["<unk>", "<|endoftext|>"], show_progress=False
        )
        backend.train_from_iterator(texts, trainer)
    else:
        backend = Tokenizer.train(texts, 400).backend
    backend.add_special_tokens(list(markers))
    return Tokenizer(backend, {"bos_token": "<|endoftext|>", "eos_token": eos}, template)


def peer_of(tokenizer):
    backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=tokenizer.chat_template, **tokenizer.named_tokens
    )


def random_conversation(pick, tools=True):
    """Messages and their tools. Each answer and each piece of reasoning has a word of its own."""

    def text(word):
        return (
            pick.choice(["", "", " ", "\n"])
            + f"The {word} went to the river"
            + pick.choice([".", "?", " ", "\n"])
        )

    messages = [{"role": "system", "content": text("keeper")}] * pick.randint(0, 1)
    has_tools = tools and pick.random() < 0.4
    for number in range(pick.randint(1, 3)):
        messages.append({"role": "user", "content": text("cat")})
        if has_tools and pick.random() < 0.7:
            function = {"name": "find", "arguments": {"animal": f"answer{number}x"}}
            call = {"id": f"call0000{number}", "type": "function", "function": function}
            messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
            messages.append(
                {"role": "tool", "tool_call_id": call["id"], "name": "find", "content": "Upstream"}
            )
        answer = {"role": "assistant", "content": text(f"answer{number}y")}
        thought = f"thought{number}z is mine"
        inline = {"content": f"<think>\n{thought}\n</think>\n\n{answer['content']}"}
        messages.append(answer | pick.choice([{}, {}, inline, {"reasoning_content": thought}]))
    return messages, [TOOL] if has_tools else None


def trained_examples(tokenizer, messages, **arguments):
    conversation = Conversation(tokenizer.template, messages, arguments)
    answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    encoded = encode_examples(tokenizer.template, conversation.examples(answers))
    return [sequence for each in encoded for sequence in each], conversation.notes


def trained_answers(tokenizer, messages, **arguments):
    """For each run of supervised tokens: the ids before it, and its text."""
    examples, notes = trained_examples(tokenizer, messages, **arguments)
    found = []
    for ids, supervised in examples:
        for run in re.finditer("1+", "".join(map(str, supervised.astype(int)))):
            text = tokenizer.decode(ids[run.start() : run.end()].tolist(), skip_special_tokens=False)
            found.append((ids[: run.start()].tolist(), text))
    return found, notes
