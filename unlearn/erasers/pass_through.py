"""Requests for a model with binary labels or a custom loss."""

import torch

from otk.proxy.pass_through import PassThroughProxy
from otk.unlearn.erasers.base import ErasedData, Eraser
from otk.unlearn.receipt import Check


class PassThroughEraser(Eraser[PassThroughProxy], proxy_type=PassThroughProxy):
    """An erased label must never be predicted, however large its logit."""

    def verify_erasure(self, after: PassThroughProxy, erased: ErasedData) -> Check:
        logits = after.mask_logits(torch.full((1, len(erased.class_mask)), torch.inf))[0, erased.class_mask]
        return Check("the masked outputs", len(logits), float((logits < 0).double().mean()))
