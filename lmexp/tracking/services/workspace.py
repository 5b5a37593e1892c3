"""The saved wandb workspace, with a section for each prefix that wandb_run.py logs under."""

from typing import Any

from lmexp.checks import UserError, first_line
from lmexp.tracking.services.wandb_run import RANKED_BY_LOWEST, WandbSettings

CURVES = {
    "train": ("loss", "z_loss", "lr", "grad_norm"),
    "validation": ("loss", "bits_per_byte", "perplexity"),
    "speed": ("tokens_per_second", "peak_memory_bytes"),
}
REWARD_CURVES = (
    "validation/reward", "train/reward", "train/answer_length", "train/entropy", "train/no_signal", "train/cut_off",
)  # fmt: skip
SCALING_CHARTS = ("scaling", "multipliers", "best_lr")
DIAGNOSTICS = ("grad_norm", "update_ratio", "activation_rms", "max_attention_logit")


def build_workspace(entity: str, project: str, name: str) -> Any:
    import wandb_workspaces.reports.v2 as panels
    import wandb_workspaces.workspaces as workspaces

    def lines(section: str) -> list[Any]:
        return [panels.LinePlot(title=y, x="step", y=[f"{section}/{y}"]) for y in CURVES[section]]

    costs = {
        "loss by tokens": "train/tokens",
        "loss by FLOPs": "train/flops",
        "loss by seconds": "speed/seconds",
    }
    sections = {
        "train": lines("train"),
        "validation": lines("validation")
        + [panels.LinePlot(title=title, x=x, y=["validation/loss"]) for title, x in costs.items()],
        "domains": [panels.LinePlot(title="loss by domain", x="step", metric_regex="^domains/")],
        "layers": [panels.LinePlot(title=y, x="step", metric_regex=f"^layers/{y}/") for y in DIAGNOSTICS],
        "speed": lines("speed"),
        "rewards": [panels.LinePlot(title=y, x="step", y=[y]) for y in REWARD_CURVES],
        "scaling": [panels.MediaBrowser(media_keys=[f"scaling/{name}_chart"]) for name in SCALING_CHARTS],
        "previews": [panels.WeavePanelSummaryTable(table_name="previews/samples")],
    }
    lowest = [f"{metric}.min" for metric in RANKED_BY_LOWEST]
    return workspaces.Workspace(
        entity,
        project,
        name,
        [workspaces.Section(title, shown, is_open=True) for title, shown in sections.items()],
        settings=workspaces.WorkspaceSettings(x_axis="step"),
        runset_settings=workspaces.RunsetSettings(
            order=[workspaces.Ordering(workspaces.Summary(lowest[0]), ascending=True)],
            pinned_columns=[f"summary:{key}" for key in (*lowest, "speed/tokens_per_second")],
        ),
    )


def require_login() -> None:
    import wandb

    if not wandb.login(prompt=False, verify=False):
        raise UserError(
            "A workspace lives on wandb's server, and there is no key. Run `wandb login`. "
            "Without an account, task=compare writes report.html."
        )


def save_workspace(settings: WandbSettings, name: str) -> str:
    """Gives its address."""
    import wandb

    try:
        entity = settings.entity or wandb.Api().default_entity
        return build_workspace(str(entity), settings.project, name).save().url
    except Exception as error:  # the server's refusals come as several unrelated classes
        reason = first_line(error)
        raise UserError(
            f"wandb did not save the workspace ({reason}). Check wandb.entity, wandb.project and the network."
        ) from None
