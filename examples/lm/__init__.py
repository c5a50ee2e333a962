"""The parts of the language-model demo that train_lm.py puts together."""


class DemoError(Exception):
    """A problem that the user can fix, with a message of one line."""
