"""What goes wrong between a file and the process that it is given."""


class WrongProcess(ValueError):
    """The process that was passed in is not the one that was saved, or none was."""
