"""The table that `echomq.outbox.table` describes."""

from django.db import models


class Row(models.Model):  # type: ignore[misc]
    number = models.BigAutoField(primary_key=True)
    key = models.CharField(max_length=22)
    created = models.BigIntegerField()
    queue = models.TextField()
    task = models.TextField()
    body = models.BinaryField()
    destination = models.CharField(max_length=200)
    ordered = models.BooleanField()
    due = models.BigIntegerField()
    sent = models.BooleanField()
    failures = models.IntegerField()
    error = models.TextField()

    class Meta:
        db_table = "echomq_outbox"
        default_permissions = ()
        indexes = (
            models.Index(fields=["destination", "due", "number"], name="echomq_outbox_due"),
            # Not a partial index, which MySQL lacks.
            models.Index(fields=["failures"], name="echomq_outbox_failing"),
        )
