"""Error responses in the shape that OpenAI's clients expect."""

from typing import Any

from fastapi.responses import JSONResponse

from trueup.configs.errors import UserError

_ERROR_TYPES = {429: "rate_limit_error", 500: "server_error"}
_HEADERS = {
    401: {"WWW-Authenticate": 'Basic realm="trueup: the password is the API key"'},
    429: {"Retry-After": "1"},
}


class ApiError(UserError):
    """An error with its HTTP status. `code` and `param` are the fields of OpenAI's error object."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param

    def body(self) -> dict[str, Any]:
        error_type = _ERROR_TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": error_type, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status, _HEADERS.get(self.status))
