"""The part of an error's traceback that lies in the user's own code."""

import traceback

from tensorprep.errors import TensorprepError
from tensorprep.hiding import without_known_secrets
from tensorprep.tasks.core.runtime.imports import is_library_file


def own_traceback(error: BaseException | None) -> str | None:
    """Format the traceback of an error's cause, from where it enters the user's code.

    Return None if it never does.
    """
    while isinstance(error, TensorprepError):
        if error.told_traceback:
            return error.told_traceback
        error = error.__cause__
    step = error.__traceback__ if error else None
    while error and step:
        module, file = step.tb_frame.f_globals.get("__name__", ""), step.tb_frame.f_code.co_filename
        if module.partition(".")[0] != "tensorprep" and not is_library_file(file):
            lines = traceback.format_exception(type(error), error, step)
            return without_known_secrets("".join(lines).rstrip())
        step = step.tb_next
    return None
