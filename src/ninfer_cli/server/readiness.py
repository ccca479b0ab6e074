"""Whether there is a model to serve."""

from typing import Protocol

from ninfer_cli.server.http.errors import ApiError

RETRY_SECONDS = 2


def unavailable(code: str, message: str) -> ApiError:
    """A 503 that tells the client when to retry."""
    return ApiError(503, code, message, headers={"retry-after": str(RETRY_SECONDS)})


def still_loading(phase: str, done: int, total: int, unit: str) -> ApiError:
    share = f", {100 * done // total}%" if total else ""
    error = unavailable("model_loading", f"the model is loading ({phase}{share}); try again shortly")
    error.details["progress"] = {"stage": phase, "done": done, "total": total, "unit": unit}
    return error


class Serving(Protocol):
    """A `ServedModel`, a `ReplicaPool` or a `ModelPool`."""

    @property
    def busy(self) -> bool: ...

    def close(self, error: ApiError) -> None: ...


class Readiness:
    def __init__(self) -> None:
        self.serving: Serving | None = None
        self.closed: ApiError | None = None
        self._progress = "starting", 0, 0, ""

    def report(self, phase: str, done: int, total: int, unit: str) -> None:
        """A `Progress` for the loading thread."""
        self._progress = phase, done, total, unit

    def require(self) -> Serving:
        if self.closed is not None:
            raise self.closed
        if self.serving is not None:
            return self.serving
        raise still_loading(*self._progress)

    def close(self, error: ApiError) -> None:
        """From now on every request, open or new, gets `error`."""
        if self.closed is None:
            self.closed = error
            if self.serving is not None:
                self.serving.close(error)
