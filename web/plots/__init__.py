"""Figures for Plotly's script, as plain JSON."""
