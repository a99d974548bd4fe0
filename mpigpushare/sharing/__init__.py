"""Memory that other processes can map, and how long it lives."""

from . import references

references.register()
