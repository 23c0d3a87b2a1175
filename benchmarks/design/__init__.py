"""Designed gossip beside what is usual."""
