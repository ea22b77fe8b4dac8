"""What the other packages share."""

VERSION = "0.3.0"
