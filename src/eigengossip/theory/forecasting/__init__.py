"""The loss of a run, from the moments of a linear recurrence."""
