"""What the tests share: starting jobs, the table of worlds, and kits for array libraries."""
