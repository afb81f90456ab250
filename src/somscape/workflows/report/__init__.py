"""report.html: one page that contains its figures, runs no script and loads nothing.

A section is a module with a `build_sections` function and a template, listed in `page.py`.
"""
