"""Comparisons, pages, tables, tags and the webhook."""
