"""Connections, tables and what every query needs."""
