"""Errors in the shape that OpenAI's clients expect."""

from fastapi.responses import JSONResponse

from trueup.configs.errors import UserError

_HEADERS = {
    401: {"WWW-Authenticate": 'Basic realm="trueup: the password is the API key"'},
    429: {"Retry-After": "1"},
}


class ApiError(UserError):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.details = (status, message, code, param)


def refusal(status: int, message: str, code: str | None = None, param: str | None = None) -> JSONResponse:
    kind = {429: "rate_limit_error", 500: "server_error"}.get(status, "invalid_request_error")
    error = {"message": message, "type": kind, "param": param, "code": code}
    return JSONResponse({"error": error}, status, _HEADERS.get(status))
