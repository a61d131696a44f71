"""Rendering results as HTML, plots, LaTeX and Markdown."""
