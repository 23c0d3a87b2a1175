"""Splitting one data set among the sites of a job, and among their ranks."""
