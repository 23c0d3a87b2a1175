"""The user's own optimisers: how they are wrapped, saved and kept to the job's schedule."""
