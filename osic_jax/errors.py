"""The error that users can mend."""


class OsicError(Exception):
    """Bad input or a bad environment. The message names the cause and the mend; the CLI exits with 2."""
