"""Logistic and ridge regression: the loss, its minimiser, and the data's layout."""
