"""The best schedules, random or periodic."""
