"""What an operator raises for a form of it that isn't rebuilt."""


class Unsupported(Exception):
    """Its text completes "saecli doesn't rebuild …"."""


def refuse_any(**given: object) -> None:
    """For inputs and attributes that must be left out."""
    names = [name for name, value in given.items() if value is not None]
    if names:
        raise Unsupported(", ".join(names))
