"""Mixtures of experts, and their parts."""
