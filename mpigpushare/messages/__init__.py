"""Messages between two ranks: the sender copies to its eager buffer and posts a header, and the receiver pulls."""
