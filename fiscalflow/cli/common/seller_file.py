"""Reads the file that `--seller` names."""

from pathlib import Path

from domain.errors import CommandError
from domain.parsing import MalformedRequestError, parse_request
from domain.zatca.parties import Seller
from fiscalflow.cli.common.json_files import open_text
from fiscalflow.escaping import escape_control_characters


def load_seller(file: Path) -> Seller:
    with open_text(file) as text:
        try:
            return parse_request(Seller, text.read())
        except MalformedRequestError as error:
            messages = (
                ": ".join(filter(None, (".".join(map(str, field_error.loc[1:])), field_error.msg)))
                for field_error in error.field_errors
            )
            raise CommandError(
                escape_control_characters(f"{file} is not a seller. {'; '.join(messages)}")
            ) from None
