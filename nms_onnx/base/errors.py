"""The two failures that users see. Each message names the cause and the next step."""


class InputError(ValueError):
    """A file, model or option cannot be used. The command line exits with status 2."""


class VerificationError(RuntimeError):
    """A model's results differ from what they should be. The command line exits with status 1."""
