"""Its importers are moving to app.config.listen."""

from app.config.listen import exposure_warnings as exposure_warnings
from app.config.listen import ip_address as ip_address
from app.config.listen import is_local as is_local
from app.config.listen import is_loopback as is_loopback
