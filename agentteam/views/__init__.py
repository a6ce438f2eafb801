"""What the user sees. Views only read the store."""
