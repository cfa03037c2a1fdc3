"""The store's format, which is the same in SQLite and in PostgreSQL.

Stored jobs must open in every later release. A change here needs a new `FORMAT` and a migration in `set_up`.
"""

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Connection,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    inspect,
    text,
)

from workers.errors import Unavailable

FORMAT = 1

_metadata = MetaData()

about = Table("relight_job_format", _metadata, Column("format", Integer, nullable=False))

# `StoredJob` explains the columns.
jobs = Table(
    "relight_jobs",
    _metadata,
    Column("number", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("id", Text, nullable=False, unique=True),
    Column("owner", Text, nullable=False),
    Column("queue", Text, nullable=False),
    Column("request_id", Text, nullable=False),
    Column("size", BigInteger, nullable=False),
    Column("created", Double, nullable=False),
    Column("status", Text, nullable=False),
    Column("started", Double),
    Column("ended", Double),
    Column("version", Text),
    Column("error", JSON(none_as_null=True)),
    Column("attempts", Integer, nullable=False),
    Column("runner", Text),
    Column("repeatable", Boolean, nullable=False),
    Column("idempotency", Text),
    Column("fingerprint", Text),
    Column("webhook", Text),
    Column("webhook_due", Double),
    Column("webhook_attempts", Integer, nullable=False),
    Column("webhook_error", Text),
    Index("relight_jobs_in_order", "status", "queue", "number"),
    Index("relight_jobs_by_age", "ended", "created"),
    *(
        Index(f"relight_jobs_by_{name}", name, sqlite_where=is_set, postgresql_where=is_set)
        for name in ("idempotency", "webhook_due")
        for is_set in [text(f"{name} IS NOT NULL")]
    ),
)

# A job's request until it ends, and then its reply. They are apart so that a change of status copies neither.
messages = Table(
    "relight_job_messages",
    _metadata,
    Column("number", BigInteger().with_variant(Integer, "sqlite"), primary_key=True, autoincrement=False),
    Column("head", Text, nullable=False),  # JSON, with all but the body.
    Column("body", LargeBinary, nullable=False),
)

# The totals of `jobs`, so that neither a limit nor a metric reads every row.
totals = Table(
    "relight_job_totals",
    _metadata,
    Column("queue", Text, primary_key=True),
    Column("status", Text, primary_key=True),
    Column("jobs", BigInteger, nullable=False),
    Column("size", BigInteger, nullable=False),
)

# The servers that may have jobs in hand. Each counts its beat up, so that no two clocks need to agree.
runners = Table(
    "relight_job_runners",
    _metadata,
    Column("id", Text, primary_key=True),
    Column("beat", BigInteger, nullable=False),
)


def set_up(connection: Connection) -> None:
    """Create the tables if there are none. Raises Unavailable if a later release wrote them."""
    if not inspect(connection).has_table(about.name):
        _metadata.create_all(connection)
        connection.execute(about.insert().values(format=FORMAT))
    if (found := connection.scalar(about.select())) != FORMAT:
        raise Unavailable(
            f"The store of jobs has format {found}, and this release reads format {FORMAT}; upgrade relight"
        )
