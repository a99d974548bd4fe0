"""Collectives: their table, checking arguments, agreeing on a call, and plans."""
