"""Exception types shared by both packages."""


class UserError(ValueError):
    """Invalid arguments or input data.

    Commands print the message as one line, without a traceback.
    """
