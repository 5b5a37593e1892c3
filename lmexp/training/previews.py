"""A few generations at each evaluation. They use their own generators, and cannot end the run."""

import itertools
import json
from pathlib import Path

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
from lmexp.training.settings import Preview, Settings

SAMPLING = Sampling(temperature=0.7, top_p=0.9, top_k=0)
FEWEST, MOST = 3, 8  # by default there is one for each domain
COLUMNS = ("step", "label", "prompt", "text")
LATEST, FIRST = "previews.json", "previews_before.json"


def show_previews(
    tokenizer: Tokenizer, corpus: Corpus, settings: Settings, run: Run, model: LanguageModel, step: int
) -> None:
    try:
        if rows := _generate(
            InferenceEngine(model, tokenizer), corpus, settings, step, run.config["data"].get("system")
        ):
            for _, label, prompt, text in rows:
                asked = shortened(" ".join(prompt.split()), 120) + (" → " if corpus.kind == "chat" else "")
                console.say_parts([(f"  {label}: ", "bold"), (asked, "dim"), (text.replace("\n", "↵"), "")])
            run.wandb.table("previews/samples", COLUMNS, rows, step)
            for name in [LATEST] if step else [LATEST, FIRST]:
                write_json(run.folder / name, [dict(zip(COLUMNS, row, strict=True)) for row in rows])
    except Exception as error:
        console.warn(f"The previews failed ({type(error).__name__}: {error}). Training goes on.")


def show_before_and_after(run: Path) -> None:
    """The same prompts and random numbers, with the source model and with the last step's."""
    if not ((run / FIRST).exists() and (run / LATEST).exists()):
        return
    before, after = (json.loads((run / name).read_bytes()) for name in (FIRST, LATEST))
    first_answers = {row["prompt"]: row["text"] for row in before}
    for row in [row for row in after if row["prompt"] in first_answers][:FEWEST]:
        answers = {"before": first_answers[row["prompt"]], "after": row["text"]}
        asked = shortened(" ".join(row["prompt"].split()), 200)
        console.facts(asked, {when: text.replace("\n", "↵") for when, text in answers.items()})


def _generate(
    engine: InferenceEngine, corpus: Corpus, settings: Settings, step: int, system: str | None
) -> list[tuple[int, str, str, str]]:
    if settings.previews is None:
        count = min(max(len(set(corpus.val.domains.tolist())), FEWEST), MOST)
        examples = list(itertools.islice(held_out_examples(corpus), count))
        previews = [Preview(engine.tokenizer.decode(example.prompt), example.domain) for example in examples]
        prompts = [example.prompt for example in examples]
    else:
        previews = settings.previews
        prompts = [engine.encode(preview.prompt, corpus.kind == "chat", system) for preview in previews]
    requests = [
        Request(prompt, preview.length, SAMPLING, derive_seed(settings.seed, "preview", index))
        for index, (preview, prompt) in enumerate(zip(previews, prompts, strict=True))
    ]
    generations = zip(previews, engine.complete(requests), strict=True)
    return [
        (step, preview.label or "preview", preview.prompt, generation.text)
        for preview, generation in generations
    ]
