"""lm-eval on a file of questions, with lmexp as its model and with its own `hf` model, both in fp32."""

import tempfile
import time
from pathlib import Path

import yaml
from lm_eval import evaluate
from lm_eval.models.huggingface import HFLM
from timing import parser

from lmexp import InferenceEngine, load_model, load_tokenizer
from lmexp.evaluation.benchmarks.examinee import Examinee
from lmexp.evaluation.benchmarks.harness import SHOTS_SEED, HarnessModel, HarnessSuite

TUNING_QUESTIONS = {True: 48, False: 8}  # without shots, and with


def load_task(file: Path, shots: int) -> dict:
    """With the wording of lm-eval's arc_easy. The shots are other questions of the file."""
    task = {
        "task": "questions", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(file)}},
        "test_split": "test", "output_type": "multiple_choice", "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "{{choices}}", "doc_to_target": "answer",
        "metric_list": [{"metric": name, "aggregation": "mean"} for name in ("acc", "acc_norm")],
    }  # fmt: skip
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "questions.yaml").write_text(yaml.safe_dump(task))
        return HarnessSuite(f"{folder}/questions.yaml", shots, None).loaded


def timed(model, loaded: dict, questions: range) -> tuple[float, list[dict]]:
    loaded["tasks"]["questions"].set_fewshot_seed(SHOTS_SEED + questions.start)
    started = time.perf_counter()
    found = evaluate(model, loaded, samples={"questions": list(questions)}, bootstrap_iters=0)
    return time.perf_counter() - started, found["samples"]["questions"]


def fastest_batch_size(peer: HFLM, loaded: dict, sizes: list[int], questions: range) -> int:
    seconds = {}
    for size in [sizes[0], *sizes]:  # the first run warms up
        peer.batch_size_per_gpu = size
        seconds[size] = timed(peer, loaded, questions)[0]
    print("hf, seconds by batch size:", {size: round(taken, 1) for size, taken in seconds.items()})
    return min(seconds, key=seconds.get)


def main() -> None:
    arguments = parser(__doc__, rounds=2)
    arguments.add_argument(
        "data", type=Path, help="JSON Lines with question, choices, and answer as an index"
    )
    arguments.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    arguments.add_argument("--shots", type=int, default=0)
    arguments.add_argument("--samples", type=int, help="the first so many questions")
    arguments.add_argument(
        "--batch-sizes", type=int, nargs="+", default=[4, 16, 64], help="hf gets the fastest"
    )
    args = arguments.parse_args()

    loaded = load_task(args.data, args.shots)
    count = args.samples or len(loaded["tasks"]["questions"].eval_docs)
    models = {
        "lmexp": HarnessModel(
            Examinee(InferenceEngine(load_model(args.model, args.device), load_tokenizer(args.model)))
        ),
        "hf": HFLM(args.model, device=str(args.device), dtype="float32"),
    }
    trial = range(min(TUNING_QUESTIONS[not args.shots], count))
    timed(models["lmexp"], loaded, trial)
    models["hf"].batch_size_per_gpu = fastest_batch_size(models["hf"], loaded, args.batch_sizes, trial)

    seconds, samples = dict.fromkeys(models, 0.0), {name: [] for name in models}
    for turn in range(args.rounds):  # a part of the questions each
        for name, model in models.items():
            taken, found = timed(
                model, loaded, range(count * turn // args.rounds, count * (turn + 1) // args.rounds)
            )
            seconds[name] += taken
            samples[name] += found
    print(f"{args.model} on {args.device}: {count:,} questions, {args.shots} shots")
    for name, found in samples.items():
        scores = "  ".join(
            f"{key} {sum(each[key] for each in found) / count:.4f}" for key in ("acc", "acc_norm")
        )
        print(f"{name:<6} {scores}  {seconds[name]:7.1f} s  {seconds['hf'] / seconds[name]:.2f}× hf")
    ours, theirs = (
        [each[0] for sample in found for each in sample["filtered_resps"]] for found in samples.values()
    )
    print(
        f"The log-probabilities differ by at most {max(abs(a - b) for a, b in zip(ours, theirs, strict=True)):.1e}."
    )


if __name__ == "__main__":
    main()
