"""Checks that stop a job which would otherwise go wrong unnoticed."""
