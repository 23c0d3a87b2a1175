"""The loss of language models, and the fit of `loss_gap` to it."""
