"""Collectives: describe, agree, choose, prepare, run."""
