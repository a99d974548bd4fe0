"""The ranks of one node: how they find, wait for and watch each other."""
