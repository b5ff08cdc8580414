"""The one error family."""


class UserError(Exception):
    """A mistake the user can fix. Its message says what, where and how; the CLI exits with status 2."""
