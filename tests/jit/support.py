import polytape as pt


class Box:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def counted(function):
    """Return the function under jit, and a list that grows each time it is recorded."""
    recordings = []
    return pt.jit(
        lambda *args, **kwargs: recordings.append(1) or function(*args, **kwargs)
    ), recordings
