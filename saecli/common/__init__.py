"""What the other packages share."""

VERSION = "0.2.6"
