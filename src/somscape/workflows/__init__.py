"""Runs over many files, the results folder that they write, and its report."""
