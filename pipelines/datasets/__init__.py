"""Labelled datasets: reading, checking, splitting and converting them."""
