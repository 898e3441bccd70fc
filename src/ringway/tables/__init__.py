"""Reads tables as people and spreadsheets save them: any delimiter, number and date format."""

from ringway.tables.table import LIMIT, Table, parse_table, read_table

__all__ = ["LIMIT", "Table", "parse_table", "read_table"]
