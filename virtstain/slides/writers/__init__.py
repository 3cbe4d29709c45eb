"""Resumable pyramid writing."""
