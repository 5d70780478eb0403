import polytape as pt


def counted(function):
    """The function under jit, and a list that grows each time it is recorded."""
    recordings = []
    return pt.jit(
        lambda *args, **kwargs: recordings.append(1) or function(*args, **kwargs)
    ), recordings
