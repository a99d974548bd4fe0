"""What all calls share: reading arrays, making results, requests, and the worker that advances them."""
