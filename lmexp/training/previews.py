"""A few generations at each evaluation. They use their own generators, and cannot end the run."""

import itertools
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from lmexp.checks import Count
from lmexp.data.examples import held_out_examples, shortened
from lmexp.data.store.corpus import Corpus
from lmexp.data.tokenizer import Tokenizer
from lmexp.inference.engine import InferenceEngine
from lmexp.inference.requests import Request
from lmexp.inference.sampling import Sampling
from lmexp.models.base import LanguageModel
from lmexp.runtime.files import write_json
from lmexp.runtime.seeds import derive_seed
from lmexp.tracking import console
from lmexp.tracking.run import Run

SAMPLING = Sampling(temperature=0.7, top_p=0.9, top_k=0)
FEWEST, MOST = 3, 8  # by default there is one for each domain
COLUMNS = ("step", "label", "prompt", "text")
LATEST, FIRST = "previews.json", "previews_before.json"

Row = tuple[int, str, str, str]
ShowPreviews = Callable[[LanguageModel, int], None]  # with the step


@dataclass(frozen=True)
class Preview:
    prompt: str
    label: str = ""
    length: Count = 48

    __pydantic_config__ = {"extra": "forbid", "coerce_numbers_to_str": True}  # noqa: RUF012


def show_previews(
    previews: list[Preview] | None,
    tokenizer: Tokenizer,
    corpus: Corpus,
    run: Run,
    model: LanguageModel,
    step: int,
) -> None:
    try:
        if rows := _generate(InferenceEngine(model, tokenizer), previews, corpus, run, step):
            report_previews(rows, run, is_chat=corpus.kind == "chat")
    except Exception as error:
        console.warn(f"The previews failed ({type(error).__name__}: {error}). Training goes on.")


def report_previews(rows: list[Row], run: Run, is_chat: bool) -> None:
    """In the terminal, wandb and the run's folder."""
    step = rows[0][0]
    _print(rows, is_chat)
    run.wandb.table("previews/samples", COLUMNS, rows, step)
    for name in [LATEST] if step else [LATEST, FIRST]:
        write_json(run.folder / name, [dict(zip(COLUMNS, row, strict=True)) for row in rows])


def _print(rows: list[Row], is_chat: bool) -> None:
    for _, label, prompt, text in rows:
        asked = shortened(" ".join(prompt.split()), 120) + (" → " if is_chat else "")
        console.say_parts([(f"  {label}: ", "bold"), (asked, "dim"), (text.replace("\n", "↵"), "")])


def show_last_previews(run: Path, is_chat: bool) -> None:
    """A chat model's stand beside the source model's, which had the same prompts and random numbers."""
    if not (run / LATEST).exists():
        return
    latest = json.loads((run / LATEST).read_bytes())
    if not (is_chat and (run / FIRST).exists()):
        console.say("\nPreviews", "bold")
        _print([tuple(row[column] for column in COLUMNS) for row in latest], is_chat)
        return
    first_answers = {row["prompt"]: row["text"] for row in json.loads((run / FIRST).read_bytes())}
    for row in latest[:FEWEST]:
        answers = {"before": first_answers.get(row["prompt"], ""), "after": row["text"]}
        asked = shortened(" ".join(row["prompt"].split()), 200)
        console.facts(
            f"{row['label']}: {asked}", {when: text.replace("\n", "↵") for when, text in answers.items()}
        )


def _generate(
    engine: InferenceEngine, previews: list[Preview] | None, corpus: Corpus, run: Run, step: int
) -> list[Row]:
    system, seed = run.config["data"].get("system"), run.config["seed"]
    is_chat = corpus.kind == "chat" and bool(engine.tokenizer.chat_template)
    if previews is None:
        count = min(max(len(set(corpus.val.domains.tolist())), FEWEST), MOST)
        examples = list(itertools.islice(held_out_examples(corpus), count))
        before, after = _around_a_question(engine, system) if is_chat else ("", "")
        previews = [
            Preview(
                engine.tokenizer.decode(each.prompt).removeprefix(before).removesuffix(after), each.domain
            )
            for each in examples
        ]
        prompts = [example.prompt for example in examples]
    else:
        prompts = [engine.encode(preview.prompt, is_chat, system) for preview in previews]
    requests = [
        Request(prompt, preview.length, SAMPLING, derive_seed(seed, "preview", index))
        for index, (preview, prompt) in enumerate(zip(previews, prompts, strict=True))
    ]
    generations = zip(previews, engine.complete(requests), strict=True)
    return [
        (step, preview.label or "preview", preview.prompt, generation.text)
        for preview, generation in generations
    ]


def _around_a_question(engine: InferenceEngine, system: str | None) -> tuple[str, str]:
    """What the template writes before and after every question, which would crowd the question out of a line."""
    mark = "the question"
    before, _, after = engine.tokenizer.decode(engine.encode(mark, True, system)).rpartition(mark)
    return before, after
