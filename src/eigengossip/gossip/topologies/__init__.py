"""The built-in graphs and schedules."""
