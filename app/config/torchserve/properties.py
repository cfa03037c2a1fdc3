"""Its importers are moving to app.config.torchserve.files."""

from app.config.torchserve.files import format_properties as format_properties
from app.config.torchserve.files import parse_properties as parse_properties
