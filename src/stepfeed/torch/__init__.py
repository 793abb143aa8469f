"""The training step in PyTorch."""

from stepfeed.torch.losses import Loss, causal_lm_loss, sum_by_sample
from stepfeed.torch.lr import ScheduleLR, set_lr
from stepfeed.torch.means import MeanLoss
from stepfeed.torch.training import accumulate

__all__ = [
    "Loss",
    "MeanLoss",
    "ScheduleLR",
    "accumulate",
    "causal_lm_loss",
    "set_lr",
    "sum_by_sample",
]
