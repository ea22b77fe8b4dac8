"""Not read from the installed package, since a bare checkout has none."""

VERSION = "0.1.0"
