"""Readers for the own formats of labelling tools and dataset hosts."""
