"""What train.py tells its user before and after training."""

import math
from typing import Any

from lmexp.data.findings import show_by_domain
from lmexp.data.mixture import Mixture
from lmexp.data.sampler import Sampler
from lmexp.data.store.corpus import Corpus
from lmexp.data.store.overlap import validation_overlap
from lmexp.evaluation.benchmarks.scores import show_benchmarks
from lmexp.models.formats.folder import saved_format
from lmexp.optim.combined import name_of
from lmexp.runtime import processes
from lmexp.tasks.job import Job
from lmexp.tracking import console, runs
from lmexp.tracking.commands import command
from lmexp.tracking.keys import EXTENSIBLE, flatten
from lmexp.tracking.run import Run
from lmexp.training.memory import Estimate, trained_parameters
from lmexp.training.previews import show_last_previews
from lmexp.training.trainer import Trainer


def _shortfall(corpus: Corpus) -> str:
    counts = corpus.metadata["counts"]["train"]
    return "".join(f", {counts[key]:,} {key}" for key in ("dropped", "truncated") if counts[key])


def show_start(
    job: Job, trainer: Trainer, sampler: Sampler, corpus: Corpus, steps: int, memory: Estimate | None
) -> None:
    hardware, model, settings, data = trainer.hardware, trainer.model, trainer.settings, job.data
    count = processes.count()
    step_tokens = sampler.tokens_per_epoch / sampler.steps_per_epoch
    unit = "pairs of at most" if corpus.train.documents_per_example == 2 else "conversations of at most"
    if sampler.is_stream:
        step_tokens = min(sampler.batch_size * sampler.seq_len, sampler.tokens_per_epoch)
        unit = "sequences of"
    micro_batches = math.ceil(step_tokens / count / trainer.micro_batch_tokens)
    facts = {
        "device": hardware.name + (f" × {count} processes ({hardware.parallel})" if count > 1 else ""),
        "tier": hardware.tier,
        "precision": hardware.precision + (", activation checkpointing" if trainer.recompute else ""),
        "model": f"{model.model_type}, {model.num_parameters():,} parameters, "
        f"from {job.source.path or 'random weights'}",
        "adapter": f"LoRA, {trained_parameters(model):,} trained parameters" if model.adapter_base else None,
        "saved in": saved_format(model),
        "memory": str(memory) if memory else None,
        "optimizer": f"{name_of(trainer.optimizer)}, lr {settings.lr:g}",
        "data": str(data),
        "train": f"{len(corpus.train):,} documents, {sampler.tokens_per_epoch:,} tokens{_shortfall(corpus)}",
        "validation": f"{len(corpus.val):,} documents, {len(corpus.val.tokens) - len(corpus.val):,} tokens, "
        f"of which {validation_overlap(corpus):.1%} also occur in training",
        "batch": f"{sampler.batch_size} {unit} {sampler.seq_len:,} tokens, in about {micro_batches} "
        f"micro-batch(es) of up to {trainer.micro_batch_tokens:,} on each process",
        "steps": f"{steps:,} ({steps / sampler.steps_per_epoch:.2f} epochs)",
    }
    if trainer.batch_source is not sampler:
        facts["batch"] = str(trainer.batch_source)
    console.facts("Training", {name: value for name, value in facts.items() if value})
    if settings.schedule in EXTENSIBLE and settings.warmup_ratio:
        fixed = f"warmup_ratio=0 min_warmup_steps={settings.warmup_steps(steps)}"
        console.say(f"\nTo extend this run later without starting over, keep its warm-up: add {fixed} then.")
    if isinstance(data, Mixture):
        weights = corpus.weights or [None] * len(data.sources)
        rows = [
            [name, weight, f"{passes:.2f}"]
            for name, weight, passes in zip(data.sources, weights, sampler.passes(steps), strict=True)
        ]
        console.table("Sources", ["source", "weight", "times seen"], rows)
    console.say()


def _compute(result: dict[str, Any]) -> str:
    if "flops" not in result:
        return "not counted by the release that made this run"
    share = f", {result['mfu']:.0%} of the device's peak" if "mfu" in result else ""
    return f"{result['flops']:.3g} FLOPs at {result['flops'] / result['seconds']:.3g} FLOP/s{share}"


def show_result(run: Run, result: dict[str, Any], is_chat: bool) -> None:
    if (
        run.config.get("diagnostics")
        and processes.is_main()
        and not runs.read_config(run.folder).get("diagnostics")
    ):
        console.warn("This run finished without diagnostics. To get them, repeat it in another folder.")
    show_last_previews(run.folder, is_chat)
    if len(result.get("domain_loss", ())) > 1:
        show_by_domain("Validation loss by domain", "loss", result["domain_loss"])
    if "benchmarks" in result:
        show_benchmarks(result)
    facts = {}
    if {"val_loss", "val_bits_per_byte"} <= result.keys():
        facts["validation loss"] = (
            f"{console.cell(result['val_loss'])} ({console.cell(result['val_bits_per_byte'])} bits per byte)"
        )
    if "val_reward_before" in result:
        facts["val_reward_before"] = console.cell(result["val_reward_before"])
    if headline := runs.headline_of(result):
        facts[headline.name] = console.cell(dict(flatten(result))[headline.name])
    facts |= {
        "best step": str(result["best_step"]),
        "tokens": f"{result['tokens']:,} at {result['tokens_per_second']:,.0f} tokens/s",
        "compute": _compute(result),
        "peak memory": console.size(result["peak_memory_bytes"]),
        "model": f"{run.path}/best",
    }
    if result["skipped_steps"]:
        facts["skipped"] = f"{result['skipped_steps']} steps with a non-finite loss or gradient"
    if result.get("loss_spikes"):
        facts["loss spikes"] = str(result["loss_spikes"])
    if result["schedule_changed"]:
        facts["schedule"] = "lengthened on the way, so it differs from a straight run's"
    console.facts(
        f"{'Stopped early' if result['stopped_early'] else 'Finished'} at step {result['step']}", facts
    )
    if not run.launch.sweep:
        overrides = {"task": "generate", "model.path": run.path} | ({"task.chat": "true"} if is_chat else {})
        console.say(f"\nNext, try it: {command('evaluate', overrides, run.inputs.plugins())}")
