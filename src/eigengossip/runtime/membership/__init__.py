"""Knowing who is there, and that all mean the same job."""
