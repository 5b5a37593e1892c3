"""For the tests of tasks that train on preferences or on sampled answers."""

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


SGD = ["optimizer._target_=torch.optim.SGD", "~optimizer.betas", "~optimizer.eps", "grad_clip=0"]


def weights(run, name="final"):
    [file] = (run.folder / name).glob("*.safetensors")
    return file.read_bytes()
