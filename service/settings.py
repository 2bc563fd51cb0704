"""The service's settings that come from the environment."""

from typing import Literal

from pydantic import Field, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from warptune.errors import InvalidInput


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="WARPTUNE_", env_ignore_empty=True)

    token: SecretStr | None = None
    read_token: SecretStr | None = None
    code_token: SecretStr | None = None
    log_format: Literal["text", "json"] = "text"
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    # Within the 30 s that `Client` waits.
    request_timeout: float = Field(default=25, gt=0, le=3600)

    @field_validator("log_format", "log_level", mode="before")
    @classmethod
    def _in_any_case(cls, word: str) -> str:
        return word.strip().lower()

    @field_validator("token", "read_token", "code_token")
    @classmethod
    def _fit_for_a_header(cls, token: SecretStr | None) -> SecretStr | None:
        # A token read from a file often ends in a newline.
        text = token.get_secret_value().strip() if token else ""
        if not (text.isascii() and text.isprintable()):
            raise ValueError("must be printable ASCII")
        return SecretStr(text) if text else None

    @property
    def wants_token(self) -> bool:
        return bool(self.token or self.read_token)


def load_settings(accept_code: bool = False) -> Settings:
    try:
        settings = Settings()
    except ValidationError as error:
        first = error.errors()[0]
        name = f"WARPTUNE_{str(first['loc'][0]).upper()}"
        raise InvalidInput(f"{name}: {first['msg'].removeprefix('Value error, ')}", name) from None
    if settings.token and settings.token == settings.read_token:
        raise InvalidInput("WARPTUNE_READ_TOKEN must differ from WARPTUNE_TOKEN", "WARPTUNE_READ_TOKEN")
    if accept_code and not settings.code_token:
        message = "--accept-code lets a sender run code on the workers, so it needs a token of its own"
        raise InvalidInput(f"{message}. Set WARPTUNE_CODE_TOKEN to a secret.", "WARPTUNE_CODE_TOKEN")
    if accept_code and settings.code_token in (settings.token, settings.read_token):
        raise InvalidInput("WARPTUNE_CODE_TOKEN must differ from the other tokens", "WARPTUNE_CODE_TOKEN")
    # Without the flag the token grants nothing: a sender's shell may well start a service too.
    return settings if accept_code else settings.model_copy(update={"code_token": None})
