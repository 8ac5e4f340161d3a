"""Comparisons with peers."""
