"""Failures that the user can mend. The command prints them without a traceback."""


class InputError(ValueError):
    """A call, recipe or file that cannot be used. The message gives the cause and the remedy."""


class TrainingError(InputError):
    """Training that cannot go on, such as after a loss that is not finite."""


class UnreadableError(InputError):
    """One file that cannot be used, among others that may be fine."""

    def __init__(self, path: str, cause: str) -> None:
        super().__init__(path, cause)
        self.path, self.cause = path, cause

    def __str__(self) -> str:
        return f"{self.path}: {self.cause}"
