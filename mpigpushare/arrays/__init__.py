"""Reading and making arrays of any library."""
