"""Scoring virtual stains against real sections."""
