"""Generates images."""
