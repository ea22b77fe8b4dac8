"""The model owner's side: class-incremental training and ONNX export.

Its functions are reached through `saecli`, whose `__all__` is the public API.
"""

__all__: list[str] = []
