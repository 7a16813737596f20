"""One evaluation over several Fabric ranks. They meet once, after the rollout."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from protomotions_eval.results.result import Effort

if TYPE_CHECKING:
    from lightning.fabric import Fabric


class Share(NamedTuple):
    """What one rank played."""

    jobs: np.ndarray
    rows: dict[str, np.ndarray]
    effort: Effort
    repeatable: bool


def exchange(fabric: "Fabric | None", share: Share | None) -> list[Share | None]:
    """Every rank's share, with None for a rank whose evaluation failed. Each rank calls it once an evaluation."""
    if fabric is None or fabric.world_size == 1:
        return [share]
    shares: list[Share | None] = [None] * fabric.world_size
    torch.distributed.all_gather_object(shares, share)
    return shares


def merged(shares: list[Share | None]) -> Share:
    """All jobs in order. One that two ranks played, as pinned clips can be, counts once."""
    if failed := [rank for rank, share in enumerate(shares) if share is None]:
        raise RuntimeError(f"the evaluation failed on rank {failed[0]}")
    whole = [share for share in shares if share is not None]
    jobs, first = np.unique(np.concatenate([share.jobs for share in whole]), return_index=True)
    rows = {name: np.concatenate([share.rows[name] for share in whole])[first] for name in whole[0].rows}
    effort = Effort(
        seconds=max(share.effort.seconds for share in whole),
        scored_steps=sum(share.effort.scored_steps for share in whole),
        simulated_steps=sum(share.effort.simulated_steps for share in whole),
        episodes_redone=sum(share.effort.episodes_redone for share in whole),
    )
    return Share(jobs, rows, effort, all(share.repeatable for share in whole))
