"""`task=grpo`, against TRL and as a user runs it."""

import json
import sys
from pathlib import Path

import jsonschema
import pytest
import torch
import transformers

from lmexp import load_model, save_model
from lmexp.inference.fast_steps.cpu_step import CpuStep
from lmexp.models.llama.model import Llama
from tests.other_architectures import SIZES
from tests.plugins import forget_plugins, stop_at_step
from tests.policies import SGD, TEMPLATE, weights
from tests.samples import SMALL, small_model, write_jsonl

REWARDS = """
calls = []

def text_of(completion):
    return completion if isinstance(completion, str) else completion[0]["content"]

def vowels(completions, **more):
    calls.append({"completions": completions, **more})
    return [sum(map(text_of(each).count, "aeiou")) / 4 for each in completions]

def odd_rows(completion_ids, number):
    return [None if n % 2 == 0 or ids[0] % 3 == 0 else ids[0] % 5 for n, ids in zip(number, completion_ids)]

def constant(prediction, reference, prompt):
    return 0.1

def first_row_only(completions, number):
    return [len(text_of(each)) * (n == 0) for each, n in zip(completions, number)]

async def brief(completions, log_metric, log_extra, **more):
    log_metric("longest", max(len(text_of(each)) for each in completions))
    log_extra("size", [len(text_of(each)) for each in completions])
    return [-len(text_of(each)) / 100 for each in completions]

def fragile(completions, number, trainer_state):
    if trainer_state.global_step == 2 and FRAGILE in number:
        return [FAULT if n == FRAGILE else 0 for n in number]
    return [len(text_of(each)) for each in completions]

FRAGILE = None
"""


def rows(numbers):
    return [{"prompt": [{"role": "user", "content": f"Say {n}" + "!" * n}], "number": n} for n in numbers]


@pytest.fixture
def job(tokenizer):
    chatty = tokenizer.with_template(TEMPLATE)
    for name in "llama", "xonelm":
        save_model(small_model(name, len(chatty)), chatty, name)
    Path("my_rewards.py").write_text(REWARDS)
    write_jsonl(Path("train.jsonl"), rows(range(3)))
    write_jsonl(Path("val.jsonl"), rows(range(5, 9)))
    return [
        *SMALL, "task=grpo", "model=pretrained", "model.path=llama", "data.path=train.jsonl", "data.val_path=val.jsonl",
        "task.rewards=[my_rewards.vowels]", "task.group_size=4", "task.max_new_tokens=6", "batch_size=3", "max_steps=4",
        "eval_interval=2", "lr=1e-2", "schedule=constant",
    ]  # fmt: skip


def calls():
    return sys.modules["my_rewards"].calls


def trl_weights(sampled, lr, **settings):
    """After a step of SGD on each of these sets of answers."""
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    class Replaying(GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            left = list(sampled[self.state.global_step])
            answers = []
            for text in self.processing_class.batch_decode(prompt_ids):
                index = next(i for i, (prompt, _) in enumerate(left) if f"\n{prompt[0]['content']}<" in text)
                answers.append(left.pop(index)[1])
            return answers, None, None

    config = GRPOConfig(
        "trl", per_device_train_batch_size=12, num_generations=4, max_steps=len(sampled), learning_rate=lr, optim="sgd",
        lr_scheduler_type="constant", max_grad_norm=0, loss_type="dapo", scale_rewards="none", bf16=False, use_cpu=True,
        gradient_checkpointing=False, save_strategy="no", report_to="none", disable_tqdm=True, **settings,
    )  # fmt: skip
    module = sys.modules["my_rewards"]
    rewards = [
        module.vowels,
        lambda completion_ids, number, **_: module.odd_rows(completion_ids, number),
    ]
    trainer = Replaying("llama", rewards, config, Dataset.from_list(rows(range(3))))
    trainer.train()
    return trainer.model.state_dict()


@pytest.mark.parametrize(("beta", "temperature"), [(0.0, 1.0), (0.5, 0.7)])
def test_the_gradient_is_trls(beta, temperature, job, script, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    lr, rewards = 0.2, "task.rewards=[my_rewards.vowels,my_rewards.odd_rows]"
    settings = [f"task.beta={beta}", f"task.temperature={temperature}", f"lr={lr}", "max_steps=2"]
    run = script("train", *job, *SGD, rewards, *settings, "hardware.micro_batch_tokens=64")
    sampled = [list(zip(call["prompts"], call["completion_ids"], strict=True)) for call in calls()[1:3]]
    first, ours = (
        transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()
        for folder in ("llama", run.folder / "final")
    )
    for name, theirs in trl_weights(sampled, lr, beta=beta, temperature=temperature).items():
        expected = (first[name] - theirs) / lr
        assert expected.abs().max() > 1e-3, name
        torch.testing.assert_close((first[name] - ours[name]) / lr, expected, atol=2e-5, rtol=1e-4)
    if beta:  # so the second step had a KL to differentiate
        assert run.metrics[1]["train_kl"] == pytest.approx(0, abs=1e-6) and run.metrics[2]["train_kl"] > 0.01


@pytest.mark.parametrize(
    "settings",
    [
        ["task.temperature=0.3", "adapter=lora", "task.beta=0.1"],
        ["task.temperature=2.5", "model.path=xonelm"],
        ["task.temperature=0.7", "task.schema=schema.json", "task.max_new_tokens=30", "task.beta=0.1"],
    ],
)
def test_sampled_and_trained_log_probabilities_agree(settings, job, script):
    schema = {"type": "array", "items": {"enum": ["one", "three", 5]}, "minItems": 2, "maxItems": 2}
    Path("schema.json").write_text(json.dumps(schema))
    run = script("train", *job, *settings)
    trained = [row for row in run.metrics[1:] if row["grad_norm"]]
    assert len(trained) > 1 and all(row["log_prob_gap"] < 1e-5 and row["entropy"] > 0.01 for row in trained)
    if "task.schema=schema.json" in settings:
        answers = [
            each[0]["content"]
            for call in calls()
            for each in call["completions"]
            if "]" in each[0]["content"]
        ]
        assert len(answers) > 20
        for answer in answers:
            jsonschema.validate(json.loads(answer), schema)


def test_a_built_in_reward_takes_a_schemas_quoted_label_for_the_label(job, script):
    for name, numbers in ("train", range(3)), ("val", range(5, 9)):
        write_jsonl(Path(f"{name}.jsonl"), [row | {"answer": "one"} for row in rows(numbers)])
    Path("schema.json").write_text('{"enum": ["one"]}')
    run = script(
        "train", *job, "task.rewards=[exact_match]", "task.schema=schema.json", "task.max_new_tokens=20"
    )
    assert run.result["val_reward_before"] == 1


def test_the_reward_rises_and_picks_the_best_model(job, script):
    rewards = "task.rewards=[my_rewards.vowels,my_rewards.brief]"
    run = script(
        "train", *job, rewards, "max_steps=30", "eval_interval=10", "task.group_size=8", "previews=null"
    )
    result, validated = run.result, [row for row in run.metrics if "val_reward" in row]
    assert result["headline"] == {"name": "best_val_reward", "higher_is_better": True}
    assert result["val_reward_before"] == validated[0]["val_reward"] < result["best_val_reward"] - 1
    assert result["best_val_reward"] == max(row["val_reward"] for row in validated)
    assert result["train_reward"] == run.metrics[-1]["train_reward"] > run.metrics[1]["train_reward"] + 1
    parts = result["val_rewards"]
    assert parts["vowels"] + parts["brief"] == pytest.approx(result["val_reward"]) and parts["longest"] > 0
    assert {"entropy", "no_signal", "train_cut_off", "train_answer_length", "train_rewards"} <= run.metrics[
        1
    ].keys()
    [shown, *_] = json.loads((run.folder / "previews.json").read_text())
    assert shown["label"].startswith("reward ") and ", size " in shown["label"] and shown["prompt"] in run.out


def test_a_prompt_is_read_once_and_a_group_without_signal_not_at_all(job, script, monkeypatch):
    trained, plain, fast = [], [], []  # the tokens of each pass
    run_blocks, fast_step = Llama.run_blocks, CpuStep.__call__

    def counted(self, x, *more):
        (trained if self.training else plain).append(len(x))
        return run_blocks(self, x, *more)

    def counted_step(self, batch, *more):
        fast.append(len(batch.tokens))
        return fast_step(self, batch, *more)

    monkeypatch.setattr(Llama, "run_blocks", counted)
    monkeypatch.setattr(CpuStep, "__call__", counted_step)
    rewards = "task.rewards=[my_rewards.vowels,my_rewards.first_row_only]"
    write_jsonl(Path("train.jsonl"), rows([0]))
    alone = script("train", *job, rewards, "max_steps=1", "adapter=lora")
    answers = sum(map(len, calls()[1]["completion_ids"]))
    prompt = (alone.result["tokens"] - answers) / 4 + 1
    assert trained[0] <= prompt + answers and prompt > 10 and len(fast) > 5
    assert (plain + fast).count(prompt) == 1  # which of the two reads it depends on the CPU

    write_jsonl(Path("train.jsonl"), rows(range(3)))
    one_group = script("train", *job, "task.rewards=[my_rewards.first_row_only]", "max_steps=1")
    assert one_group.metrics[1]["no_signal"] == pytest.approx(2 / 3)
    assert one_group.result["tokens"] <= 4 * (prompt + 5)


def test_a_run_without_signal_warns_and_changes_nothing(job, script):
    run = script("train", *job, "task.rewards=[my_rewards.constant]", "task.group_size=3", "diagnostics=true")
    assert run.err.count("no group had any signal") == run.err.count("most answers were cut off") == 1
    assert run.result["tokens"] == 0 and weights(run) == Path("llama/model.safetensors").read_bytes()
    assert "collapsed" not in run.err
    Path("same.json").write_text('{"const": 1}')
    same = script("train", *job, "task.schema=same.json")
    assert "the answers have collapsed" in same.err and "cut off" not in same.err and same.code == 0


def test_it_resumes_exactly(job, script):
    job = [*job, "adapter=lora", "task.beta=0.1"]
    straight = script("train", *job)
    with stop_at_step(3):
        assert script("train", *job, folder="r").code == 143
    resumed = script("train", "resume=r", folder="r")
    assert weights(resumed) == weights(straight)
    for key in "val_reward_before", "best_val_reward", "train_reward", "train_kl":
        assert resumed.result.get(key) == straight.result.get(key)


@pytest.mark.parametrize(
    ("number", "fault", "words"),
    [
        (1, "1 / 0", ["train.jsonl, line 2", "fragile raised ZeroDivisionError in my_rewards.py, line"]),
        (6, "float('nan')", ["val.jsonl, line 2", "fragile gave nan"]),
    ],
)
def test_a_failing_reward_is_named_and_the_run_goes_on_once_it_is_mended(number, fault, words, job, script):
    job = [*job, "task.rewards=[my_rewards.fragile]", "save_interval=100"]
    straight = script("train", *job)
    forget_plugins()
    Path("my_rewards.py").write_text(REWARDS.replace("FAULT", fault) + f"FRAGILE = {number}")
    assert script("train", *job, folder="r").refused(*words, "resume=r")
    forget_plugins()
    Path("my_rewards.py").write_text(REWARDS)
    resumed = script("train", "resume=r", folder="r")
    assert "Continuing from step 2" in resumed.out and "my_rewards.py was edited" in resumed.err
    assert weights(resumed) == weights(straight) and weights(resumed, "best") == weights(straight, "best")
    assert [(row["step"], row.get("val_reward")) for row in resumed.metrics] == [
        (row["step"], row.get("val_reward")) for row in straight.metrics
    ]
    forget_plugins()
    Path("my_rewards.py").write_text(REWARDS + "# edited after the end")
    assert script("train", "resume=r", "max_steps=6", folder="r").refused("my_rewards.py has changed")


def test_rewards_get_the_rows_as_their_files_have_them(job, script, tokenizer):
    Path("sums.csv").write_text(
        "Question;Answer;Label\n1+1?;2;false\n2+2?;4;\n3+3?;6;x\n", encoding="utf-8-sig"
    )
    mapped = [row | {"question": "Old", "answer": {"a": [1]}} for row in rows(range(3))]
    write_jsonl(Path("mapped.jsonl"), mapped)
    data = ["data.path=[sums.csv,mapped.jsonl]", "data.val_path=null", "batch_size=4", "max_steps=1"]
    run = script("train", *job, *data, "task.rewards=[my_rewards.vowels,final_number]", "score_samples=2")
    seen = {}
    for call in calls():
        for index, prompt in enumerate(call["prompts"]):
            assert isinstance(call["completions"][index], type(prompt))
            seen[json.dumps(prompt)] = [call[name][index] for name in ("Answer", "Label", "number", "answer")]
    assert seen['"1+1?"'] == ["2", "false", None, None] and len(seen) == 6
    assert seen[json.dumps(mapped[1]["prompt"])] == [None, None, 1, {"a": [1]}]
    assert "not read" not in run.err and run.result["scored"] == 2

    save_model(small_model("llama", len(tokenizer)), tokenizer, "plain")
    plain = script("train", *job, *data, "model.path=plain", "task.rewards=final_number")
    assert "'label'" in plain.err and "task.chat" not in plain.out and plain.code == 0
    assert json.loads((plain.folder / "final/config.json").read_text())["vocab_size"] == len(tokenizer)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("task.rewards=null", "needs rewards"),
        ("task.rewards=[my_rewards.none]", "cannot be imported"),
        ("task.rewards=[final_number]", "No held-out answer was judged by final_number"),
        ("task.group_size=1", "task.group_size"),
        ("task.temperature=0", "task.temperature"),
        ("max_tokens=100", "max_steps or epochs"),
        ("data=text", "needs prompts"),
        ("seq_len=8", "seq_len"),
    ],
)
def test_what_cannot_work_is_refused(words, message, job, script):
    assert script("train", *job, words).refused(message)


def test_other_rewards_are_compared_by_a_common_scorer_only(job, script):
    sweep = ["-m", *job, "max_steps=2", "score_samples=4", "scorers=[my_rewards.constant]"]
    rates = script("train", *sweep, "lr=1e-3,1e-2")
    assert "winner" in rates.out and "not comparable" not in rates.err
    rewards = script("train", *sweep, "task.rewards=[my_rewards.vowels],[my_rewards.brief]")
    assert "differ in their rewards" in rewards.err and "there is no winner" in rewards.out
    assert script("evaluate", "task=compare", f"task.runs={rewards.folder}", "task.metric=rouge_l").result[
        "winner"
    ]
    report = (rates.folder / "report.html").read_text(encoding="utf-8")
    assert 'id="curves"' in report and "different numbers of tokens" not in rates.err + report


def test_a_contest_with_fine_tuning_needs_a_common_scorer(job, script, chat_file):
    words = [word for word in job if not word.startswith(("task", "data"))]
    Path("conf/experiment").mkdir(parents=True)
    tasks = {"sft": "", "grpo": "rewards: my_rewards.vowels, max_new_tokens: 3"}
    for task, keys in tasks.items():
        text = f"# @package _global_\ndefaults: [{{override /task: {task}}}]\ntask: {{{keys}}}"
        Path(f"conf/experiment/{task}.yaml").write_text(text)
    words += ["data=chat", f"data.path={chat_file}", "max_steps=1", "search=contest", "search.tune=[]"]
    contest = script("train", "--config-dir=conf", "-m", *words, "experiment=sft,grpo")
    assert contest.refused("search.metric", "score_samples")


def test_a_model_run_through_transformers_goes_on_training_beside_its_reference(job, script, tokenizer):
    chatty = tokenizer.with_template(TEMPLATE)
    config = transformers.AutoConfig.for_model("olmo2", **SIZES | {"vocab_size": len(chatty)})
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained("olmo")
    chatty.save(Path("olmo"))
    run = script("train", *job, "model.path=olmo", "task.beta=0.1")
    first, last = (load_model(folder).blocks[0].state_dict() for folder in ("olmo", run.folder / "final"))
    assert all(not torch.equal(first[name], last[name]) for name in first)
    assert run.metrics[-1]["train_kl"] > 1e-3 and run.metrics[-1]["log_prob_gap"] < 1e-4


def test_a_model_that_learned_from_prompts_alone_can_be_measured_and_mixed(job, script):
    Path("prompts.csv").write_text("prompt,solution\n" + "".join(f"Say {n},{n}\n" for n in range(9)))
    words = [word for word in job if not word.startswith("data")]
    run = script("train", *words, "data=mix", "data.sources={a: {path: prompts.csv}}", "max_steps=1")
    measured = script("evaluate", f"model.path={run.folder}", "data.max_documents=20")
    assert "prompts alone" in measured.out and measured.result["loss"] > 1
