"""What has been released: the interface, and files that users may have stored."""
