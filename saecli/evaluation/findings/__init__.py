"""What each sanity check looks for. A function gives its finding in words, or None."""
