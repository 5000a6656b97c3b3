"""Readers for the formats of benchmarks and training frameworks."""
