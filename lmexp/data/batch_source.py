"""The contract between the trainer and whatever makes its batches."""

from typing import Any

from lmexp.data.batch import Batch


class BatchSource:
    """A subclass has `batch`. One that remembers anything between steps also has the two state methods."""

    # Whether the next batch may be made on another thread while this step trains. It then gets no model.
    reads_ahead = False

    def batch(self, step: int, model: Any) -> Batch:
        """All that `step` trains on; steps count from 1. It is called once for each, in order, on every process.

        The model has the current weights, in eval mode and without gradients. torch's random numbers are seeded
        from the run's seed and the step, so every process makes the same batch, also after a resume.
        After a batch without documents, the step changes nothing.
        """
        raise NotImplementedError

    def __str__(self) -> str:
        """What a run says of its batches when it starts."""
        return f"made by {type(self).__name__}"

    def metrics(self) -> dict[str, Any]:
        """Numbers about the latest batch, which are logged with its step."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint must keep. Anything that `torch.save` takes will do."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Called before the first step of a continued run."""
