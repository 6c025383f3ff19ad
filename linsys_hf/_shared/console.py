"""Error handling for the commands: user errors print one line, and bugs keep their traceback."""

import os
import re
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from linsys_hf._shared.errors import UserError

# safetensors, tokenizers and torch.save report a failed write as a generic exception instead of an OSError.
_IO_ERROR_MESSAGE = re.compile(
    r"\(os error \d+\)|iostream error|PytorchStreamWriter failed|inline_container\.cc.*unexpected pos"
)


@contextmanager
def convert_to_user_error(context: str, *error_types: type[Exception]) -> Iterator[None]:
    """Re-raise a ValueError, or one of `error_types`, from a library call that validates the user's input."""
    converted_types: tuple[type[Exception], ...] = ValueError, *error_types
    try:
        yield
    except UserError:
        raise
    except converted_types as error:
        raise UserError(f"{context}: {error}") from error


def run(main: Callable[[], object]) -> None:
    """Call `main`, and exit with a one-line message on a UserError or an I/O error, unless KURAMOTO_DEBUG=1."""
    # SIGTERM becomes an exception, so that temporary files are removed.
    previous_handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        main()
    except Exception as error:
        message = " ".join(line.strip() for line in str(error).splitlines() if line.strip())
        # By name, because a model's remote code has its own copy of UserError.
        is_user_error = any(base.__name__ in ("UserError", "OSError") for base in type(error).__mro__)
        if os.environ.get("KURAMOTO_DEBUG") == "1" or not (is_user_error or _IO_ERROR_MESSAGE.search(message)):
            raise
        hint = "" if is_user_error else " Check the free disk space and the file permissions."
        print(f"error: {message}{hint}", file=sys.stderr)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
