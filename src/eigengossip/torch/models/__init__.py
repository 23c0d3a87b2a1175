"""Modules and losses as problems."""
