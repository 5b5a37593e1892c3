"""`task=draft`: is a draft coherent, how often does it agree with its target, and does it pay here?"""

import itertools
import zlib
from dataclasses import dataclass
from typing import Any, Literal

import torch

from lmexp.checks import Count, NonNegative, Share, UserError
from lmexp.data.examples import held_out_examples
from lmexp.data.readers.find import find_files
from lmexp.data.readers.prompts import read_prompts
from lmexp.evaluation.drafts.agreement import Pair
from lmexp.evaluation.drafts.assessment import assess
from lmexp.evaluation.drafts.report import show
from lmexp.inference.requests import Request
from lmexp.inference.sampling import Sampling
from lmexp.inference.speech.pair import fits_in_fp32, load_speech_pair, speech_family, speech_folders
from lmexp.models.formats.adapter_base import model_fingerprint
from lmexp.models.formats.locate import locate
from lmexp.runtime.files import digest
from lmexp.runtime.seeds import derive_seed
from lmexp.tasks.job import Job
from lmexp.tasks.task import Task
from lmexp.tracking import console
from lmexp.tracking.commands import command
from lmexp.tracking.metric import Metric

Inputs = list[tuple[str, list[int], Any]]  # name, prompt, audio


@dataclass(frozen=True)
class Draft(Task):
    draft: str | None
    prompts: list[str] | str | None
    chat: bool
    samples: Count
    audio: str | None
    language: str
    max_new_tokens: Count
    draft_length: Count | None
    temperature: float
    top_p: float | None
    top_k: int | None
    timing_seconds: NonNegative
    min_agreement: Share | None

    headline = Metric("top1_agreement", higher_is_better=True)
    location_keys = ("draft",)
    measuring_keys = ("prompts", "samples", "audio")

    @property
    def reads_data(self) -> Literal["any", "chat"] | None:
        if self.prompts or self.audio:
            return None
        return "chat" if self.chat else "any"

    def run(self, job: Job) -> dict[str, Any]:
        if not self.draft:
            raise UserError("task=draft needs task.draft=<a model folder, a run, a sweep or a Hub id>.")
        sampling = Sampling.of(self.temperature, self.top_p, self.top_k)
        paths = {"model": str(job.model.path), "draft": self.draft}
        pair, inputs = self._speech(job, self.audio, **paths) if self.audio else self._text(job, **paths)
        cases = []
        for index, (name, prompt, audio) in enumerate(inputs):
            seed = derive_seed(job.settings.seed, "draft", index)
            request = Request(prompt, self.max_new_tokens, sampling, seed, audio=audio)
            cases.append((name, pair.fitted(request)))
        fingerprints = {role: model_fingerprint(locate(path)) for role, path in paths.items()}
        fingerprints["input"] = digest(
            [(prompt, None if audio is None else zlib.crc32(audio.tobytes())) for _, prompt, audio in inputs]
        )
        job.run.start(fingerprints)

        report = assess(pair, cases, self.draft_length, self.timing_seconds)
        show(report, job.run)
        if report["recommended"] and not self.audio:
            used = {"task.draft": self.draft, "task.draft_length": str(report["draft_length"])}
            used["task.temperature"] = f"{self.temperature:g}"
            if self.chat:
                used["task.chat"] = "true"
            overrides = {"task": "generate", "model.path": paths["model"], **used}
            console.say(command("evaluate", overrides, job.run.inputs.plugins()))
        agreement = report["top1_agreement"]
        passed = None if self.min_agreement is None else agreement >= self.min_agreement
        return {"passed": passed, **report}

    def report(self, job: Job, result: dict[str, Any]) -> None:
        if result["passed"] is False:
            raise UserError(
                f"The agreement of {result['top1_agreement']:.4f} is below task.min_agreement={self.min_agreement}."
            )

    def _text(self, job: Job, model: str, draft: str) -> tuple[Pair, Inputs]:
        if family := speech_family(model):
            raise UserError(f"{model} is a {family.title()} model. Add task.audio=<a file or a folder>.")
        data, prompts = job.config["data"], self.prompts
        if isinstance(prompts, str):
            prompts = [each.text for each in read_prompts(prompts, data.get("encoding"))]
        engine, tokenizer = job.engine(draft), job.tokenizer
        assert engine.draft is not None
        pair = Pair(engine.target, engine.draft, tokenizer)
        if prompts:
            return pair, [
                (each, engine.encode(each, self.chat, data.get("system")), None) for each in prompts
            ]

        if self.chat:
            job.data.expect("chat")
        console.say(f"No task.prompts were given, so they are held-out ones of {job.data}.")
        room = min(pair.target.context, pair.draft.context) - 2
        fitting = (each.prompt for each in held_out_examples(job.corpus()) if len(each.prompt) <= room)
        if held_out := list(itertools.islice(fitting, self.samples)):
            return pair, [(tokenizer.decode(prompt), prompt, None) for prompt in held_out]
        raise UserError(f"{job.data} has no held-out prompt that fits both models. Give task.prompts.")

    def _speech(self, job: Job, audio: str, model: str, draft: str) -> tuple[Pair, Inputs]:
        if self.prompts or self.chat:
            raise UserError("task.audio takes the place of task.prompts and task.chat. Drop either.")
        family, folders = speech_folders(model, draft)
        # Imported only now that the speech extra is known to be installed.
        from lmexp.data.readers.audio import AUDIO_SUFFIXES, read_audio

        files = [each.file for each in find_files(audio, "task.audio", AUDIO_SUFFIXES)]
        device = job.hardware.device
        dtype: torch.dtype | None = job.hardware.inference_dtype
        unforced = dtype == torch.float32 and job.config["hardware"].get("precision") != "fp32"
        if unforced and not fits_in_fp32(folders, device):
            console.say("The models would not fit in fp32, so they keep the types of their checkpoints.")
            dtype = None
        target, drafter, vocabulary = load_speech_pair(family, folders, self.language, device, dtype)
        limit = min(target.max_seconds, drafter.max_seconds)
        clips = [(str(file), read_audio(file, target.sample_rate, limit)) for file in files]
        return Pair(target, drafter, vocabulary), [(name, target.prompt(clip), clip) for name, clip in clips]
