"""Figures, tables and pages, from records and arrays alone."""
